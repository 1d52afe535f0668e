"""One input of a model. Each kind of input is a subclass, in a module of its own in this package."""

import copy
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from mlflow_xai.core.discovery import subclasses
from mlflow_xai.core.errors import Need, Skip
from mlflow_xai.core.picture import Picture

_MOST_SINGLE_POSITIONS, _PATCHES = 256, 64


@dataclass(frozen=True)
class Drawing:
    """One sample's share of an input, channels first and on the CPU, with all that its picture may show."""

    row: int
    values: Tensor
    maps: dict[str, Tensor]
    mask: np.ndarray | None
    low: Tensor
    high: Tensor
    """The range of each channel."""

    def relevance(self) -> dict[str, np.ndarray]:
        return {label: found.sum(0).float().numpy() for label, found in self.maps.items()}


@dataclass(frozen=True)
class Input:
    """An input that has features. The engine holds it as (rows, channels, *grid), and a column counts as a channel."""

    kind: ClassVar[str] = ""
    offers: ClassVar[frozenset[Need]] = frozenset()
    """The needs of metrics and explainers that it meets when it is the only input."""
    explainers: ClassVar[tuple[str, ...]] = ()
    """Default explainers, besides those that every kind gets."""
    controls: ClassVar[tuple[str, ...]] = ()
    """Controls, besides the random one."""
    longest_without_patches: ClassVar[float] = _MOST_SINGLE_POSITIONS
    sums_channels: ClassVar[bool] = False
    """Whether users see only the sum over its channels, which must then count a position's worth once."""

    number: int
    """Its position among the model's inputs."""
    name: str
    given: tuple[int, ...]
    """Its shape as the user holds it, without the rows."""
    channels_last: bool = False
    columns: tuple[str, ...] = ()
    blocks: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """Each name in the `features` option, with its columns in this input."""
    codes: tuple[int, ...] = ()
    """The channels that hold codes."""
    whole: bool = False
    """Whether the model takes it as whole numbers."""
    blank_token: int | None = None
    """What replaces a removed token, if all of its values are tokens of one vocabulary."""
    vocabulary: Any = None
    """For embedded text: gives `words(row)` and `vector(token)`."""

    def fits(self) -> bool:
        """Whether this kind is the right one for an input that is described so."""
        raise NotImplementedError

    def recognised(self) -> Input:
        """The same input, as the most special kind that fits it."""
        for kind in subclasses(Input):
            if (found := kind(**vars(self))).fits():
                return found
        raise Skip(Need.GRID, f"A sample has shape {self.given}, and may have four axes.", "Join some of its axes.")

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.given[-1], *self.given[:-1]) if self.channels_last else self.given

    @property
    def grid(self) -> tuple[int, ...]:
        return self.shape[1:]

    @property
    def channel_names(self) -> tuple[str, ...]:
        count = self.shape[0]
        return self.columns or (
            (self.name,) if count == 1 else tuple(f"channel {n} of {self.name}" for n in range(count))
        )

    def with_length(self, length: int) -> Input:
        """A sequence with another number of positions."""
        given = (length, *self.given[1:]) if self.channels_last else (*self.given[:-1], length)
        return copy.replace(self, given=given)

    def channels_first(self, part: Tensor) -> Tensor:
        if len(self.given) < len(self.shape):
            return part[:, None]
        return part.movedim(-1, 1) if self.channels_last else part

    def as_given(self, part: Tensor) -> Tensor:
        if len(self.given) < len(self.shape):
            return part[:, 0]
        return part.movedim(1, -1) if self.channels_last else part

    def constant(self, number: float | None) -> Tensor | None:
        """Each channel's value for a number that is given as the baseline.

        For None it is the value that stands for "removed" whatever the data, or None if this kind has no such value.
        """
        return None if number is None else torch.full(self.shape[:1], number, dtype=torch.float64)

    @property
    def removes_to_mean(self) -> bool:
        """Whether the default baseline comes from the data set, where there is one."""
        return True

    def blocks_to_ablate(self) -> Tensor:
        """For each position, the number of what an explainer removes with it: itself, or on a large grid its block."""
        positions = torch.arange(int(np.prod(self.grid)))
        if len(positions) <= _MOST_SINGLE_POSITIONS:
            return positions
        across, numbers = round(_PATCHES ** (1 / len(self.grid))), torch.zeros((), dtype=torch.long)
        for side in self.grid:
            numbers = numbers[..., None] * across + torch.arange(side) * across // side
        return numbers.flatten()

    @property
    def patch(self) -> int:
        """The side of what the faithfulness metrics remove. A network hardly notices scattered single positions."""
        if max(self.grid, default=0) <= self.longest_without_patches:
            return 1
        return math.ceil((math.prod(self.grid) / _PATCHES) ** (1 / len(self.grid)) - 1e-9)

    def patches(self, side: int | None) -> Tensor:
        """For each position, the number of its patch."""
        side, numbers = side or self.patch, torch.zeros((), dtype=torch.long)
        for length in self.grid:
            numbers = numbers[..., None] * -(-length // side) + torch.arange(length) // side
        return numbers.flatten()

    def window(self) -> tuple[int, ...]:
        """The sides of occlusion's default window."""
        return tuple(-(-side // 8) for side in self.grid)

    def picture(self, drawing: Drawing) -> Picture:
        raise NotImplementedError
