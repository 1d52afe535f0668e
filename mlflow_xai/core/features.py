"""How a model's inputs become one tensor, and how that tensor's elements form features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

type Kind = Literal["table", "series", "image", "volume", "text", "mixed"]


@dataclass(frozen=True)
class Features:
    """The layout of a sample. A feature is what can be removed: a pixel, a column, a time step, a token.

    The engine holds a batch as one tensor: (N, columns) for a table, (N, channels, *grid) for a series, an image or
    embedded text, and (N, elements) for several inputs, each flattened in turn.
    """

    kind: Kind
    shapes: tuple[tuple[int, ...], ...]
    """Each input's shape without the rows, channels first."""
    names: tuple[str, ...] = ()
    """A table's features, or the inputs of a model that takes several."""
    columns: tuple[str, ...] = ()
    owners: Tensor | None = None
    """In a flat layout, the feature that each element belongs to. None when each is its own."""
    channels_last: bool = False
    """Whether the user's arrays and model have the channels on the last axis."""
    vectors: tuple[int, ...] = ()
    """The inputs that the user holds as (rows,). Here each is a table of one column."""

    @property
    def flat(self) -> bool:
        return self.kind in ("table", "mixed")

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(map(math.prod, self.shapes)),) if self.flat else self.shapes[0]

    @property
    def grid(self) -> tuple[int, ...]:
        """The shape of a mask: the first input's positions."""
        return self.shapes[0][1:] or self.shapes[0]

    @cached_property
    def count(self) -> int:
        if self.owners is not None:
            return int(self.owners.max()) + 1
        return math.prod(self.shape if self.flat else self.grid)

    def to(self, device: torch.device) -> Features:
        return self if self.owners is None else replace(self, owners=self.owners.to(device))

    def fitted(self, inputs: Tensor) -> Features:
        """The layout of this batch. Only text differs from batch to batch."""
        return replace(self, shapes=(tuple(inputs.shape[1:]),)) if self.kind == "text" else self

    def pack(self, parts: Sequence[Tensor]) -> Tensor:
        """The user's inputs as the engine's tensor."""
        parts = [part[:, None] if part.ndim == 1 else part for part in parts]
        parts = [part.movedim(-1, 1) if self.channels_last else part for part in parts]
        return parts[0] if len(parts) == 1 else torch.cat([part.flatten(1) for part in parts], dim=1)

    def split(self, packed: Tensor) -> list[Tensor]:
        """Each input's share of the engine's tensor, channels first."""
        if len(self.shapes) == 1:
            return [packed]
        pieces = packed.split([math.prod(shape) for shape in self.shapes], dim=1)
        return [piece.unflatten(1, shape) for piece, shape in zip(pieces, self.shapes)]

    def unpack(self, packed: Tensor) -> list[Tensor]:
        """The engine's tensor as the user's inputs."""
        parts = [part.movedim(1, -1) if self.channels_last else part for part in self.split(packed)]
        return [part[:, 0] if number in self.vectors else part for number, part in enumerate(parts)]

    @cached_property
    def given(self) -> list[tuple[int, ...]]:
        """Each input's shape without the rows, as the user holds it."""
        return [tuple(part.shape[1:]) for part in self.unpack(torch.empty(0, *self.shape))]

    def total(self, attributions: Tensor) -> Tensor:
        """(N, features): the sum over each feature's elements."""
        if not self.flat:
            return (attributions.sum(1) if attributions.shape[1] > 1 else attributions).flatten(1)
        if self.owners is None:
            return attributions
        return attributions.new_zeros(len(attributions), self.count).index_add_(1, self.owners, attributions)

    def spread(self, values: Tensor) -> Tensor:
        """Values of shape (..., features), repeated so that they broadcast against the inputs."""
        if not self.flat:
            return values.unflatten(-1, (1, *self.grid))
        return values if self.owners is None else values[..., self.owners]

    def share(self, values: Tensor) -> Tensor:
        """Attributions whose `total` is these (N, features) values."""
        return self.spread(values if self.owners is None else values / self.owners.bincount())

    def channels(self, attributions: Tensor) -> Tensor:
        """(N, channels, positions) of the first input, for pooling. A block's columns are its channels."""
        first = self.split(attributions)[0]
        if first.ndim > 2:
            return first.flatten(2)
        if self.kind == "mixed" or self.owners is None:
            return first[:, None]
        members = self.owners[:, None] == torch.arange(self.count, device=first.device)
        depth = members.cumsum(0).gather(1, self.owners[:, None])[:, 0] - 1
        stacked = first.new_zeros(len(first), int(depth.max()) + 1, self.count)
        stacked[:, depth, self.owners] = first
        return stacked
