"""What a data set says about each column or channel: its mean, its spread, its range and how often each code occurs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mlflow_xai.inputs.kind import Input


@dataclass(frozen=True)
class Profile:
    """One input's values for each channel, in double precision. Blanks and padding do not count."""

    mean: Tensor
    scale: Tensor
    """The standard deviation, in which noise is measured. It is 0 where noise would make a value that cannot occur."""
    low: Tensor
    high: Tensor
    continuous: Tensor
    """1 where noise may be added, and 0 in a channel of codes or a column of two values."""
    tallies: dict[tuple[int, ...], Counter[tuple[float, ...]]]
    """For each channel of codes and each block of columns, how often each of its values occurs."""

    @property
    def typical(self) -> Tensor:
        """The mean, or for a channel of codes the commonest value, since their mean may be no code."""
        typical = self.mean.clone()
        for block, tally in self.tallies.items():
            if len(block) == 1:
                typical[block] = max(sorted(tally), key=tally.__getitem__, default=(0,))[0]  # ties go to the lowest
        return typical


def profiles(inputs: Sequence[Input], chunks: Iterable[Sequence[Tensor]]) -> list[Profile]:
    """From one pass over the data. A chunk holds (channels, values) for each input."""
    moments: list[list[np.ndarray]] = [[] for _ in inputs]
    tallies = [{block: Counter[tuple[float, ...]]() for block in _coded_blocks(part)} for part in inputs]
    for chunk in chunks:
        for part, values, found, by_block in zip(inputs, chunk, moments, tallies):
            found.append(_moments(values, columns=not part.grid))
            for block, tally in by_block.items():
                codes = values[list(block)].T
                tally.update(map(tuple, codes[codes.isfinite().all(1)].tolist()))
    merged = [_merged(np.stack(found, axis=1)) for found in moments]
    for part, (_, scale, _, _, continuous) in zip(inputs, merged):
        scale[list(part.codes)] = continuous[list(part.codes)] = 0
    return [Profile(*torch.from_numpy(fields), by_block) for fields, by_block in zip(merged, tallies)]  # type: ignore[call-arg]


def _coded_blocks(part: Input) -> list[tuple[int, ...]]:
    blocks = [columns for _, columns in part.blocks]
    alone = set(part.codes).difference(*blocks) if part.removes_to_mean else ()
    return blocks + [(channel,) for channel in alone]


def _moments(values: Tensor, columns: bool) -> np.ndarray:
    low, high = values.amin(1), values.amax(1)
    if not (low.isfinite() & high.isfinite()).all():
        if len(values) > 1:
            return np.concatenate([_moments(channel, columns) for channel in values.split(1)], axis=1)
        known = values[values.isfinite()][None]
        return _moments(known, columns) if known.numel() else np.array([[0, 0, 0, np.inf, -np.inf, 1]]).T
    mean = values.mean(1, dtype=torch.float64) if columns else values.mean(1)
    squares = (values - mean[:, None].to(values.dtype)).square_().sum(1)
    count = torch.full_like(mean, values.shape[1])
    ends = ((values == low[:, None]) | (values == high[:, None])).all(1) if columns else count < 0
    return torch.stack([found.double() for found in (count, mean, squares, low, high, ends)]).cpu().numpy().copy()


def _merged(moments: np.ndarray) -> np.ndarray:
    counts, means, squares, lows, highs, ends = moments
    total = counts.sum(0).clip(min=1)
    mean, (low, high) = (means * counts).sum(0) / total, np.nan_to_num([lows.min(0), highs.max(0)], posinf=0, neginf=0)
    variance = (squares + counts * (means - mean) ** 2).sum(0) / total
    at_the_ends = (ends > 0) & ((lows == low) | (lows == high)) & ((highs == low) | (highs == high))
    two_valued = (at_the_ends | (counts == 0)).all(0) & (total > 2)  # in two rows, every column has two values
    return np.stack([mean, np.where(two_valued | (low == high), 0, np.sqrt(variance)), low, high, ~two_valued])
