"""How a model's inputs become one tensor, and how that tensor's elements form features."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mlflow_xai.core.errors import Need
from mlflow_xai.inputs.background import REMOVED, Background
from mlflow_xai.inputs.kind import Input


def tiled(values: Tensor, rows: int) -> Tensor:
    """The rows over and over, until there are that many."""
    return values if len(values) == rows else values[torch.arange(rows, device=values.device) % len(values)]


@dataclass(frozen=True)
class Features:
    """The layout of a batch. A feature is what can be removed: a pixel, a column, a time step, a token.

    The engine holds a batch as one tensor: (rows, channels, *grid) for one input that has a grid, and else (rows,
    elements), each input flattened in turn. Fixed inputs, padding and blanks are no part of that tensor. They wait
    here, and `arguments` puts them back, also where the tensor holds the batch several times over.
    """

    inputs: tuple[Input, ...]
    """The inputs that are not fixed."""
    originals: tuple[Tensor | None, ...]
    """For each of the model's inputs, the batch's own values if any of them must be put back."""
    input_names: tuple[str, ...]
    as_dict: bool = False
    """Whether the model's inputs came as a dict."""
    names: tuple[str, ...] = ()
    """In a flat layout, each feature's name."""
    owners: Tensor | None = None
    """In a flat layout, the feature that each element belongs to. None when each is its own."""
    padded: frozenset[int] = frozenset()
    """The numbers of the inputs whose padding is left out."""
    positions: Tensor | None = None
    """(rows, length): the positions in those inputs that are not padding."""
    background: Background | None = None
    """The rows whose values take the place of the elements that are marked as removed."""

    @property
    def flat(self) -> bool:
        return len(self.inputs) > 1 or not self.inputs[0].grid

    @property
    def tabular(self) -> bool:
        """Whether every feature is a column, or a block of them."""
        return not any(part.grid for part in self.inputs)

    @property
    def kind(self) -> str:
        return self.inputs[0].kind if len(self.inputs) == 1 else "mixed"

    @property
    def keys(self) -> tuple[str, ...] | None:
        return self.input_names if self.as_dict else None

    def roles(self) -> dict[str, str]:
        """Each input's role, and that of each column or channel of codes in an input that has numbers too."""
        found = dict.fromkeys(self.input_names, "fixed")
        for part in self.inputs:
            if len(part.codes) == part.shape[0] or part.blank_token is not None:
                found[part.name] = "code"
            else:
                found |= {part.name: "continuous"} | {part.channel_names[code]: "code" for code in part.codes}
        return found

    @property
    def default_explainers(self) -> tuple[str, ...]:
        return self.inputs[0].explainers if len(self.inputs) == 1 else ()

    @property
    def controls(self) -> tuple[str, ...]:
        return self.inputs[0].controls if len(self.inputs) == 1 else ()

    def offers(self, need: Need) -> bool:
        """Masks refer to the first input. All else needs one input, in which any value may be put."""
        first = self.inputs[0]
        return need in first.offers and (need is Need.MASKS or (len(self.inputs) == 1 and not first.codes))

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(math.prod(part.shape) for part in self.inputs),) if self.flat else self.inputs[0].shape

    @property
    def grid(self) -> tuple[int, ...]:
        """The shape of a mask: the first input's positions."""
        return self.inputs[0].grid or self.inputs[0].shape

    @property
    def columns(self) -> list[str]:
        return [column for part in self.inputs for column in part.columns]

    @property
    def count(self) -> int:
        return len(self.names) if self.flat else math.prod(self.grid)

    def at(self, place: slice | list[int] | Tensor, rows: int) -> Features:
        """The layout of some rows of a tensor that has so many rows."""
        if all(values is None for values in self.originals):
            return self
        originals = tuple(None if values is None else tiled(values, rows)[place] for values in self.originals)
        positions = None if self.positions is None else tiled(self.positions, rows)[place]
        return copy.replace(self, originals=originals, positions=positions)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Each input's share, channels first, as the engine's tensor."""
        return parts[0] if len(parts) == 1 else torch.cat([part.flatten(1) for part in parts], dim=1)

    def split(self, packed: Tensor) -> list[Tensor]:
        """Each input's share of the engine's tensor, channels first."""
        if len(self.inputs) == 1:
            return [packed]
        pieces = packed.split([math.prod(part.shape) for part in self.inputs], dim=1)
        return [piece.unflatten(1, part.shape) for piece, part in zip(pieces, self.inputs)]

    def unpadded(self, part: Input, values: Tensor) -> Tensor:
        """(rows, channels, *grid) of that input, without the padding."""
        return values.gather(2, self._index(values)) if part.number in self.padded else values

    def _index(self, values: Tensor) -> Tensor:
        assert self.positions is not None
        return tiled(self.positions, len(values))[:, None].expand(-1, values.shape[1], -1)

    def pack(self, parts: Sequence[Tensor] | Mapping[int, Tensor]) -> Tensor:
        """Tensors in the shapes of the model's inputs, as the engine's tensor."""
        return self.join([self.unpadded(part, part.channels_first(parts[part.number])) for part in self.inputs])

    def arguments(self, packed: Tensor) -> list[Tensor]:
        """The engine's tensor as the model's inputs."""
        found: list[Any] = [None if values is None else tiled(values, len(packed)) for values in self.originals]
        for part, values in zip(self.inputs, self.split(packed)):
            if found[part.number] is not None:
                values = self._restored(part, values, part.channels_first(found[part.number]))
            found[part.number] = part.as_given(values)
        return found

    def _restored(self, part: Input, values: Tensor, original: Tensor) -> Tensor:
        rounded = original.to(values.dtype)
        if part.number in self.padded:
            values = rounded.scatter(2, self._index(values), values)
        if part.whole:  # even double precision does not hold every id
            return torch.where(values == rounded, original.long(), values.round().long())
        return torch.where(rounded.isfinite(), values, rounded)

    def without_blanks(self, attributions: Tensor) -> Tensor:
        """The attributions, with 0 for each blank, since a blank is never changed."""
        shares = self.split(attributions)
        for place, (part, share) in enumerate(zip(self.inputs, shares)):
            original = self.originals[part.number]
            if original is not None and original.is_floating_point():
                blank = ~self.unpadded(part, part.channels_first(tiled(original, len(share)))).isfinite()
                shares[place] = share.masked_fill(blank if blank.shape == share.shape else blank.all(1, True), 0)
        return attributions if all(values is None for values in self.originals) else self.join(shares)

    def unpack(self, attributions: Tensor) -> list[Tensor]:
        """Attributions in the shapes of the model's inputs, with 0 for all that is fixed."""
        rows = len(attributions)
        found: list[Any] = [None if v is None else attributions.new_zeros(rows, *v.shape[1:]) for v in self.originals]
        for part, values in zip(self.inputs, self.split(attributions)):
            if part.number in self.padded:
                length = part.channels_first(found[part.number]).shape[2]
                values = values.new_zeros(*values.shape[:2], length).scatter_(2, self._index(values), values)
            found[part.number] = part.as_given(values)
        return found

    def as_given(self, packed: Tensor) -> Any:
        """A copy of the engine's tensor as the user holds the inputs, fixed ones included."""
        if self.background:
            packed = torch.where(packed == REMOVED, self.background.typical.to(packed), packed)
        return self.bundled(self.arguments(packed))

    def bundled(self, parts: Sequence[Tensor]) -> Any:
        """Copies of the parts, held as the user holds the inputs: a tensor, a tuple or a dict."""
        copies = tuple(part.detach().clone(memory_format=torch.contiguous_format) for part in parts)
        return dict(zip(self.keys, copies)) if self.keys else copies[0] if len(copies) == 1 else copies

    def per_element(self, channels: Sequence[Tensor]) -> Tensor:
        """A value for each channel of each input, shaped to broadcast against a row of the engine's tensor."""
        shaped = [values.view(1, -1, *[1] * len(part.grid)) for values, part in zip(channels, self.inputs)]
        if len(shaped) > 1:
            shaped = [values.expand(1, *part.shape) for values, part in zip(shaped, self.inputs)]
        return self.join(shaped)[0]

    def total(self, attributions: Tensor) -> Tensor:
        """(rows, features): the sum over each feature's elements."""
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
        """Attributions whose `total` is these (rows, features) values."""
        return self.spread(values if self.owners is None else values / self.owners.bincount())

    def grouped(self, groups: Callable[[Input], Tensor], device: torch.device) -> Tensor:
        """For each feature, a number from 0 that it shares with the others in its group of a grid's positions."""
        numbers, start = torch.arange(self.count, device=device), 0
        for part in self.inputs:
            if part.grid:
                first = 0 if not start else start if self.owners is None else int(self.owners[start])
                numbers[first : first + math.prod(part.grid)] = first + groups(part).to(device)
            start += math.prod(part.shape)
        return numbers.unique(return_inverse=True)[1]

    def patch(self, given: int | None) -> int | None:
        """The side of a patch, or None where the inputs have different ones."""
        sides = {given or part.patch for part in self.inputs if part.grid} or {1}
        return sides.pop() if len(sides) == 1 else None

    def channels(self, attributions: Tensor) -> Tensor:
        """(rows, channels, positions) of the first input, for pooling. A block's columns are its channels."""
        first = self.split(attributions)[0]
        if first.ndim > 2:
            return first.flatten(2)
        if len(self.inputs) > 1 or self.owners is None:
            return first[:, None]
        members = self.owners[:, None] == torch.arange(self.count, device=first.device)
        depth = members.cumsum(0).gather(1, self.owners[:, None])[:, 0] - 1
        stacked = first.new_zeros(len(first), int(depth.max()) + 1, self.count)
        stacked[:, depth, self.owners] = first
        return stacked

    def mask(self, objects: Tensor) -> Tensor:
        """Masks of the first input's whole grid, as (rows, positions) in the order of `channels`."""
        objects = self.unpadded(self.inputs[0], objects[:, None]).flatten(1)
        return self.total(objects.float()) > 0 if self.flat and len(self.inputs) == 1 else objects

    def unflattened(self, masks: Tensor) -> Tensor:
        """What `mask` gives, on the first input's grid or for each of its columns."""
        return self.spread(masks) if self.flat and len(self.inputs) == 1 else masks.unflatten(1, self.grid)
