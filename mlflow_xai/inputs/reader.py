"""Reads rows of a data set as the engine's tensor."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlflow_xai.core.errors import InputError
from mlflow_xai.core.progress import bar
from mlflow_xai.data.sources import Source, in_batches
from mlflow_xai.inputs.baseline import Baseline, baseline
from mlflow_xai.inputs.features import Features
from mlflow_xai.inputs.layout import features_of
from mlflow_xai.inputs.padding import Padding
from mlflow_xai.inputs.profile import Profile, profiles

_CHUNK_VALUES = 2**20
"""Read at a time. Larger chunks leave holes in the heap, and the peak then grows with the data."""
_EXACT_IN_SINGLE = 2**24


class Rows(NamedTuple):
    features: Features
    inputs: Tensor
    scale: Tensor
    continuous: Tensor
    """As in `Profile`, shaped to broadcast against the inputs."""


@dataclass(frozen=True)
class Reader:
    source: Source | None
    """None where the data holds attributions alone."""
    size: int
    features: Features
    """The layout of a row with all of its padding."""
    device: torch.device
    dtype: torch.dtype
    profiles: list[Profile]
    is_reference: bool = True
    """Whether the rows are a data set, whose means and spreads may go into a row's explanation."""
    padding: Padding | None = None
    lengths: np.ndarray | None = None
    """Each row's number of positions, where those differ. A batch holds rows of one length."""
    rows_with_blanks: tuple[int, ...] = ()
    """The first few."""
    _by_length: dict[int | None, Features] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls,
        source: Source,
        features: Features,
        device: torch.device,
        dtype: torch.dtype,
        padding: Padding | None = None,
        is_reference: bool = True,
        shown: bool = False,
    ) -> Reader:
        """Reads the data once, for its profile, its blanks and the lengths of its rows."""
        blanks: list[int] = []
        lengths = source.lengths if padding is None else np.zeros(len(source), dtype=int)

        def chunks() -> Iterator[list[Tensor]]:
            size = max(1, _CHUNK_VALUES // math.prod(features.shape))
            for rows in bar(source.batches(np.arange(len(source)), size), "Reading the data", shown):
                arguments, chunk = _tensors(source, features, rows, device), []
                for part in features.inputs:
                    values = part.channels_first(arguments[part.number]).to(torch.float64 if part.codes else dtype)
                    if len(blanks) < 16 and not values.sum().isfinite():
                        blanks.extend(rows[~values.isfinite().flatten(1).all(1).cpu().numpy()][:16].tolist())
                    values = values.transpose(0, 1)
                    if padding and lengths is not None and part.number in padding.inputs:
                        real = padding.real(arguments)
                        values, lengths[rows] = values[:, real], real.sum(1).cpu().numpy()
                    chunk.append(values.flatten(1).contiguous())
                yield chunk

        found = profiles(features.inputs, chunks())
        codes = [torch.maximum(-p.low, p.high)[list(part.codes)] for part, p in zip(features.inputs, found)]
        dtype = torch.float64 if (torch.cat(codes) > _EXACT_IN_SINGLE).any() else dtype
        return cls(source, len(source), features, device, dtype, found, is_reference, padding, lengths, tuple(blanks))

    @property
    def takes_noise(self) -> bool:
        return any(profile.scale.any() for profile in self.profiles)

    def batches(self, rows: np.ndarray, size: int) -> list[np.ndarray]:
        return in_batches(rows, size, self.lengths)

    def load(self, rows: np.ndarray) -> Rows:
        """Those rows, on the device."""
        features = self._layout(None if self.lengths is None else int(self.lengths[rows[0]]))
        if self.source is None:
            inputs = torch.zeros(len(rows), *features.shape, device=self.device, dtype=self.dtype)
            return Rows(features, inputs, *inputs.new_zeros(2))
        arguments = _tensors(self.source, self.features, rows, self.device)
        changed = {part.number for part in features.inputs if not (part.whole or self.rows_with_blanks)}
        originals = [None if n in changed - features.padded else values for n, values in enumerate(arguments)]
        positions = self.padding.real(arguments).nonzero()[:, 1].view(len(rows), -1) if self.padding else None
        features = copy.replace(features, originals=tuple(originals), positions=positions)
        inputs = features.pack([values.to(self.dtype) for values in arguments]).contiguous()
        inputs = inputs.nan_to_num(0, 0, 0) if self.rows_with_blanks else inputs
        return Rows(features, inputs, *self._noise_levels(features, inputs))

    def _layout(self, length: int | None) -> Features:
        if length not in self._by_length:
            features = self.features
            if length is not None:
                cut = self.padding.inputs if self.padding else frozenset({0})
                inputs = [part.with_length(length) if part.number in cut else part for part in features.inputs]
                features = features_of(inputs, copy.replace(features, padded=cut if self.padding else frozenset()))
            owners = None if features.owners is None else features.owners.to(self.device)
            self._by_length[length] = copy.replace(features, owners=owners)
        return self._by_length[length]

    def _noise_levels(self, features: Features, inputs: Tensor) -> tuple[Tensor, Tensor]:
        if self.is_reference:
            scale = features.per_element([profile.scale for profile in self.profiles])
            return scale.to(inputs), features.per_element([profile.continuous for profile in self.profiles]).to(inputs)
        # Each row is on its own, so its scale is the spread within its grid, and a table has none.
        numbers = [torch.tensor([n not in part.codes for n in range(part.shape[0])]) for part in features.inputs]
        continuous, shares = features.per_element(numbers).to(inputs), features.split(inputs)
        spreads = [s.std(tuple(range(2, s.ndim)), correction=0, keepdim=True) if s.ndim > 2 else 0 * s for s in shares]
        return features.join([v.expand_as(s) for v, s in zip(spreads, shares)]) * continuous, continuous

    def range(self, number: int) -> tuple[Tensor, Tensor]:
        """The lowest and the highest value of each channel of an input, shaped to broadcast against one sample."""
        if not self.profiles:
            return torch.zeros(()), torch.ones(())
        shape = (-1, *[1] * len(self.features.inputs[number].grid))
        return self.profiles[number].low.float().view(shape), self.profiles[number].high.float().view(shape)

    def baseline(self, given: Any) -> Baseline:
        known = self.is_reference and self.profiles
        return baseline(given if self.profiles else 0, self.features, known or None, self.size)

    def to(self, device: torch.device) -> Reader:
        return copy.replace(self, device=device)


def _tensors(source: Source, features: Features, rows: np.ndarray, device: torch.device) -> list[Tensor]:
    arguments = [torch.from_numpy(part).to(device) for part in source.read(rows)]
    for part in features.inputs if source.lengths is None else ():
        if (found := tuple(arguments[part.number].shape[1:])) != part.given:
            raise InputError(f"Row {rows[0]} has shape {found}, but row 0 has {part.given}. Give all one size.")
    return arguments
