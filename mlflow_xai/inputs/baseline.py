"""What "removed" means."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mlflow_xai.core.errors import InputError, listing
from mlflow_xai.data.sources import as_array
from mlflow_xai.inputs.background import REMOVED, Background
from mlflow_xai.inputs.features import Features
from mlflow_xai.inputs.kind import Input
from mlflow_xai.inputs.profile import Profile


@dataclass(frozen=True)
class Baseline:
    values: tuple[Tensor, ...] | None
    """For each input, (1 or all rows, channels, *grid) or what broadcasts to it. None stands for a blurred copy."""
    follows_data: bool = False
    """Whether it would move with a shift of the whole data set."""
    shift: Tensor | None = None
    background: Background | None = None
    """The reference rows that the values stand for."""

    @classmethod
    def over(cls, background: Background, features: Features) -> Baseline:
        """Its values are marks, in whose place the model puts each reference row in turn."""
        marks = torch.full_like(background.mean, REMOVED)
        marks = marks if background.varies is None else torch.where(background.varies, marks, background.mean)
        return cls(tuple(features.split(marks)), follows_data=True, background=background)

    def at_mean(self, features: Features) -> Baseline:
        """For methods that follow a gradient from one point."""
        return copy.replace(self, values=tuple(features.split(self.background.mean))) if self.background else self

    def at_typical(self, features: Features) -> Baseline:
        """For users' own code, which gets one row that the model can take."""
        return Baseline(tuple(features.split(self.background.typical)), True) if self.background else self

    def of(self, features: Features, inputs: Tensor, rows: np.ndarray) -> Tensor:
        """The baseline of each of these inputs, which are those rows of the data."""
        if self.values is None:
            return blurred(inputs)
        parts = []
        for part, values, share in zip(features.inputs, self.values, features.split(inputs)):
            values = (values[rows] if len(values) > 1 else values).to(inputs)
            if values.shape[-1] > 1:
                values = features.unpadded(part, values.expand(len(share), *values.shape[1:]))
            parts.append(values.expand_as(share))
        return features.join(parts) if self.shift is None else features.join(parts) + self.shift

    @property
    def same_for_all_rows(self) -> bool:
        return self.values is not None and all(len(values) == 1 for values in self.values)

    def shifted(self, shift: Tensor) -> Baseline:
        return copy.replace(self, shift=shift) if self.follows_data else self


def baseline(given: Any, features: Features, profiles: Sequence[Profile] | None, size: int) -> Baseline:
    """The `baseline` option, for so many rows. `profiles` are those of the reference rows, if there are any."""
    if isinstance(given, str) and given == "blur":
        if features.flat or features.inputs[0].codes or not features.inputs[0].removes_to_mean:
            raise InputError("baseline='blur' needs images or series. Use 'mean', a number or an array.")
        return Baseline(None, follows_data=True)
    if isinstance(given, str) and given != "mean":
        raise InputError(f"`baseline` cannot be {given!r}. Give 'mean', 'blur', a number or an array.")
    if given is None or isinstance(given, str):
        if features.background:
            return Baseline.over(features.background, features)
        known: Sequence[Profile | None] = profiles or [None] * len(features.inputs)
        values = [_default(part, profile, given) for part, profile in zip(features.inputs, known)]
        return Baseline(tuple(map(_for_channels, values, features.inputs)), follows_data=bool(profiles))
    each = _for_each_input(given, features)
    return Baseline(tuple(_checked(values, part, size) for values, part in zip(each, features.inputs)))


def _default(part: Input, profile: Profile | None, given: str | None) -> Tensor:
    if profile and part.removes_to_mean:
        return profile.typical
    found = None if given and part.removes_to_mean else part.constant(None)
    if found is None:
        raise InputError(
            "This explainer needs `baseline` or `background`, since the mean of the rows that are explained would make "
            "each row's explanation depend on the others. Give reference rows such as 100 of the training rows as "
            "`background`, or one row such as training_inputs.mean(0) as `baseline`."
        )
    return found


def _for_channels(values: Tensor, part: Input) -> Tensor:
    return values.reshape(1, -1, *[1] * len(part.grid))


def _for_each_input(given: Any, features: Features) -> list[Any]:
    inputs = features.inputs
    if isinstance(given, Mapping):
        named = {str(name): values for name, values in given.items()}
        if all(part.name in named for part in inputs) and features.keys:
            return [named[part.name] for part in inputs]
        if missing := [name for part in inputs for name in part.columns or [part.name] if name not in named]:
            raise InputError(f"`baseline` has no value for {listing(missing)}. Name each, or give an array.")
        return [np.array([named[column] for column in part.columns]).T for part in inputs]
    if isinstance(given, int | float | np.number) or len(features.originals) == 1:
        return [given] * len(inputs)
    if isinstance(given, tuple | list) and len(given) == len(features.originals):
        return [given[part.number] for part in inputs]
    if len(inputs) == 1:
        return [given]
    if not isinstance(given, tuple | list) or len(given) != len(inputs):
        raise InputError(f"`baseline` needs a number or an array for each of the {len(inputs)} inputs.")
    return list(given)


def _checked(given: Any, part: Input, size: int) -> Tensor:
    values = torch.tensor(as_array(given, "`baseline`").astype(float))
    if not values.isfinite().all():
        raise InputError("`baseline` must be finite, but holds NaN or an infinite value.")
    if values.ndim == 0 and (constant := part.constant(float(values))) is not None:
        return _for_channels(constant, part)
    if values.shape == part.shape[:1]:
        return _for_channels(values, part)
    if values.ndim <= len(part.given) + 1:
        values = part.channels_first(values[(None,) * (len(part.given) + 1 - values.ndim)])
    fits = values.ndim == len(part.shape) + 1 and all(n in (1, m) for n, m in zip(values.shape, (size, *part.shape)))
    if not fits or part.vocabulary is not None:
        raise InputError(
            f"`baseline` has shape {np.shape(given)}. It must be a number, or fit one sample of shape {part.given}, "
            f"its channels, or all {size} rows."
        )
    return values


def blurred(inputs: Tensor) -> Tensor:
    """A Gaussian blur whose standard deviation is a twentieth of each side, or one step at least."""
    for axis in range(2, inputs.ndim):
        lines = inputs.movedim(axis, -1)
        sigma = max(1.0, lines.shape[-1] / 20)
        reach = round(3 * sigma)
        bell = (-0.5 * (torch.arange(-reach, reach + 1).to(inputs) / sigma) ** 2).softmax(0)
        padded = functional.pad(lines.reshape(-1, 1, lines.shape[-1]), (reach, reach), mode="replicate")
        inputs = functional.conv1d(padded, bell[None, None]).reshape(lines.shape).movedim(-1, axis)
    return inputs.contiguous()
