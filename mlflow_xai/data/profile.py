"""What the whole data set says about each column or channel: its mean, its spread, and what "removed" means."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mlflow_xai.core.errors import InputError, listing
from mlflow_xai.core.features import Features
from mlflow_xai.data.sources import as_array

type Chunks = Iterable[tuple[np.ndarray, Tensor]]


@dataclass(frozen=True)
class Profile:
    """Each field broadcasts against a sample."""

    mean: Tensor
    scale: Tensor
    """The standard deviation, in which noise is measured. It is 0 where noise would make a value that cannot occur."""
    low: Tensor
    high: Tensor
    continuous: Tensor
    """1 where noise may be added, and 0 in a column of codes or of two values."""


def profile(chunks: Chunks, features: Features) -> Profile:
    """One pass over the data, which also refuses values that are not finite."""
    moments: list[list[np.ndarray]] = [[] for _ in features.shapes]
    for rows, inputs in chunks:
        for found, part in zip(moments, features.split(inputs)):
            values = part.transpose(0, 1).reshape(part.shape[1], -1).contiguous()
            low, high = values.amin(1), values.amax(1)
            if not (low.isfinite() & high.isfinite()).all():
                raise _not_finite(rows, inputs, features)
            mean = values.mean(1, dtype=torch.float64) if part.ndim == 2 else values.mean(1)
            squares = (values - mean[:, None]).square_().sum(1)
            count = torch.full_like(mean, values.shape[1])
            ends = ((values == low[:, None]) | (values == high[:, None])).all(1) if part.ndim == 2 else count < 0
            found.append(
                torch.stack([v.double() for v in (count, mean, squares, low, high, ends)]).cpu().numpy().copy()
            )
    parts = [_merged(np.stack(found, axis=1)) for found in moments]
    shaped = [
        torch.from_numpy(part).to(inputs).reshape(5, -1, *[1] * (len(s) - 1)) for part, s in zip(parts, features.shapes)
    ]
    if features.flat:
        shaped = [torch.cat([part.expand(5, *shape).flatten(1) for part, shape in zip(shaped, features.shapes)], dim=1)]
    return Profile(*shaped[0])


def _merged(moments: np.ndarray) -> np.ndarray:
    counts, means, squares, lows, highs, ends = moments
    mean, low, high = np.average(means, 0, counts), lows.min(0), highs.max(0)
    variance = (squares + counts * (means - mean) ** 2).sum(0) / counts.sum(0)
    two_valued = ((ends > 0) & ((lows == low) | (lows == high)) & ((highs == low) | (highs == high))).all(0)
    two_valued &= counts.sum(0) > 2  # in two rows, every column has two values
    return np.stack([mean, np.where(two_valued | (low == high), 0, np.sqrt(variance)), low, high, ~two_valued])


def _not_finite(rows: np.ndarray, inputs: Tensor, features: Features) -> InputError:
    bad = ~inputs.isfinite().flatten(1).cpu().numpy()
    columns = dict.fromkeys(np.array(features.columns)[bad.any(0)]) if features.columns else ()
    where = f"rows {listing(rows[bad.any(1)])}" + (f", columns {listing(columns)}" if columns else "")
    return InputError(f"The inputs hold NaN or infinite values in {where}. Fill them in or drop those rows.")


def commonest(chunks: Chunks, blocks: Sequence[list[int]]) -> dict[int, float]:
    """Column to its value in the commonest pattern of its block. Ties go to the lowest."""
    tallies: list[Counter[tuple[float, ...]]] = [Counter() for _ in blocks]
    for _, inputs in chunks if blocks else ():
        for tally, block in zip(tallies, blocks):
            tally.update(map(tuple, inputs[:, block].tolist()))
    winners = [max(sorted(tally), key=tally.__getitem__) for tally in tallies]
    return {column: value for block, winner in zip(blocks, winners) for column, value in zip(block, winner)}


@dataclass(frozen=True)
class Baseline:
    """What a removed feature is replaced by."""

    values: Tensor | None
    """(1 or all rows, ...), broadcasting against the inputs. None stands for a blurred copy of the input."""
    follows_data: bool
    """Whether it would move with a shift of the whole data set."""

    def of(self, inputs: Tensor, rows: np.ndarray) -> Tensor:
        if self.values is None:
            return blurred(inputs)
        return (self.values[rows] if len(self.values) > 1 else self.values).to(inputs).expand_as(inputs)

    def shifted(self, shift: Tensor) -> Baseline:
        moves = self.follows_data and self.values is not None
        return replace(self, values=self.values + shift) if moves and self.values is not None else self

    def to(self, device: torch.device) -> Baseline:
        return self if self.values is None or len(self.values) > 1 else replace(self, values=self.values.to(device))


def baseline(given: Any, mean: Tensor, codes: dict[int, float], features: Features, size: int) -> Baseline:
    """The `baseline` option. Columns in `codes` take that value, unless an array says otherwise."""
    if isinstance(given, str):
        if given not in ("mean", "blur"):
            raise InputError(f"`baseline` cannot be {given!r}. Give 'mean', 'blur', a number or an array.")
        if given == "blur":
            if features.flat or features.kind == "text":
                raise InputError("baseline='blur' needs images or series. Use 'mean', a number or an array.")
            return Baseline(None, follows_data=True)
    elif not isinstance(given, int | float | np.number):
        return Baseline(_array_baseline(given, features, size).to(mean.dtype), follows_data=False)
    elif not np.isfinite(given):
        raise InputError(f"`baseline` must be finite, but is {given}.")
    values = mean.clone() if isinstance(given, str) else torch.full_like(mean, float(given))
    for column, code in codes.items():
        values[column] = code
    return Baseline(values[None], follows_data=isinstance(given, str))


def _array_baseline(given: Any, features: Features, size: int) -> Tensor:
    if isinstance(given, Mapping):
        named = {str(name): values for name, values in given.items()}
        if missing := [column for column in features.columns if column not in named]:
            raise InputError(
                f"`baseline` has no value for the columns {listing(missing)}. Name each, or give an array."
            )
        given = np.array([named[column] for column in features.columns]).T
    parts = []
    several = len(features.shapes) > 1
    if several and (not isinstance(given, tuple | list) or len(given) != len(features.shapes)):
        raise InputError(f"`baseline` needs a number or an array for each of the {len(features.shapes)} inputs.")
    for values, shape in zip(given if several else [given], features.shapes):
        part = torch.tensor(as_array(values, "`baseline`").astype(float))
        if part.shape == shape[:1]:
            part = part.reshape(1, -1, *[1] * (len(shape) - 1))
        else:
            part = part[(None,) * (len(shape) + 1 - part.ndim)]
            part = part.movedim(-1, 1) if features.channels_last else part
        fits = part.ndim == len(shape) + 1 and all(have in (1, need) for have, need in zip(part.shape, (size, *shape)))
        if not fits or not part.isfinite().all():
            raise InputError(
                f"`baseline` has shape {np.shape(values)}. It must be finite, and fit one sample of shape {shape}, "
                f"its channels, or all {size} rows."
            )
        parts.append(part)
    rows = max(len(part) for part in parts)
    if not features.flat:
        return parts[0]
    return torch.cat([part.expand(rows, *shape).flatten(1) for part, shape in zip(parts, features.shapes)], dim=1)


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
