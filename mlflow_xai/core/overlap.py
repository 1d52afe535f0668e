"""How much of a map lies in a mask (Arras et al., 2022).

These take NumPy arrays or tensors, so that the evaluator stays on its device and `ground-truth` starts without torch.
Maps are (N, channels, positions) before pooling and (N, positions) after it. NaN means undefined.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

type Array = Any


def _largest(values: Array, axis: int) -> Array:
    return values.max(axis) if isinstance(values, np.ndarray) else values.amax(axis)


def _count(flags: Array) -> Array:
    return np.array([np.count_nonzero(row) for row in flags]) if isinstance(flags, np.ndarray) else flags.sum(1)


POOLINGS: dict[str, Callable[[Array], Array]] = {
    "sum,abs": lambda maps: abs(maps.sum(1)),
    "sum,pos": lambda maps: maps.sum(1).clip(min=0),
    "max-norm": lambda maps: _largest(abs(maps), 1),
    "l1-norm": lambda maps: abs(maps).sum(1),
    "l2-norm": lambda maps: (maps * maps).sum(1) ** 0.5,
    "l2-norm,sq": lambda maps: (maps * maps).sum(1),
}
DEFAULT_POOLING = "l2-norm,sq"
STATISTICS: dict[str, Callable[[np.ndarray], Any]] = {
    "mean": np.mean,
    "std": np.std,
    "min": np.min,
    "max": np.max,
    "median": np.median,
    "perc-80": lambda scores: np.percentile(scores, 80),
    "perc-20": lambda scores: np.percentile(scores, 20),
}


def describe(scores: np.ndarray) -> dict[str, float | None]:
    """The seven statistics of the defined scores."""
    defined = scores[~np.isnan(scores)]
    return {name: float(statistic(defined)) if len(defined) else None for name, statistic in STATISTICS.items()}


def mass_accuracy(relevance: Array, masks: Array) -> Array:
    """The share of all relevance that is in the mask."""
    with np.errstate(invalid="ignore"):
        return _where_defined((relevance * masks).sum(1) / relevance.sum(1), relevance, masks)


def rank_accuracy(relevance: Array, masks: Array) -> Array:
    """The share of the top K positions that is in the mask, K being its size."""
    size = _count(masks)
    return _top_share(relevance, masks, size, _kth_largest(relevance, size.clip(min=1)))


def pointing(relevance: Array, masks: Array) -> Array:
    """Whether the top position is in the mask."""
    return _top_share(relevance, masks, 1, _largest(relevance, 1))


def _top_share(relevance: Array, masks: Array, size: Array, last: Array) -> Array:
    """Positions tied with the `last` one in share the places left, which is a fair draw's expected value."""
    above, tied = relevance > last[:, None], relevance == last[:, None]
    left = size - _count(above) + 0 * last  # takes the precision of the relevance
    with np.errstate(invalid="ignore"):
        hits = _count(above & masks) + left * _count(tied & masks) / _count(tied)
        return _where_defined(hits / size, relevance, masks)


def _kth_largest(values: Array, k: Array) -> Array:
    if isinstance(values, np.ndarray):
        return np.array([_select(row, place) for row, place in zip(values, k)])
    from mlflow_xai.core.ranking import sort

    return sort(values).gather(1, values.shape[1] - k[:, None])[:, 0]


def _select(values: np.ndarray, k: int) -> float:
    """Partitions only what is above a bound from every 31st value, which is most often enough and far less."""
    sample = np.sort(values[::31])
    above = values[values > sample[-min(len(sample), k // 24 + 16)]]
    return np.partition(above if len(above) >= k else values, -k)[-k]


def _where_defined(scores: Array, relevance: Array, masks: Array) -> Array:
    scores[(_largest(relevance, 1) == 0) | ~masks.any(1)] = np.nan
    return scores
