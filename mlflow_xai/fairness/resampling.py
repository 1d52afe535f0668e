"""A mean for each group, with draws of how it might have come out and of how it would if the groups were alike."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from mlflow_xai.core.statistics import ALPHA

DRAWS = 2000
_MOST_UNITS = 1024
"""More clusters or rows than this are resampled in so many random bundles, which are just as independent."""
_MOST_NULL_UNITS = 1000


class Estimate(NamedTuple):
    value: np.ndarray
    """(groups,), NaN where there is no denominator."""
    draws: np.ndarray
    """(draws, groups), from a Bayesian bootstrap (Rubin, 1981)."""
    null: np.ndarray
    """(draws, groups), with the groups shuffled."""

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Estimate:
        return Estimate(*map(function, self))

    def interval(self) -> tuple[np.ndarray, np.ndarray]:
        return interval(self.value, self.draws)


def interval(value: np.ndarray, draws: np.ndarray, alpha: float = ALPHA) -> tuple[np.ndarray, np.ndarray]:
    """The central draws, widened to hold the value, as they must be for a count of zero."""
    low, high = np.quantile(draws, [alpha / 2, 1 - alpha / 2], axis=0)
    return np.minimum(low, value), np.maximum(high, value)


def divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.where(denominator > 0, numerator / denominator, np.nan)


def redrawn(
    counts: np.ndarray, variances: np.ndarray, possible: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """(draws, groups, cells): the table drawn again, with Jeffreys' half a row in each cell that can occur.

    A cell of n equal rows gets Gamma(n), which is what resampling its rows gives.
    """
    typical = np.nan_to_num(divide(variances.sum(1), counts.sum(1)), nan=1.0)[:, None]
    unit = np.where(counts > 0, divide(variances, counts), typical)
    return generator.standard_gamma(counts / unit + possible / 2, (DRAWS, *counts.shape)) * unit


def shuffled(hits: np.ndarray, trials: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """(draws, groups): each group's hits when the rows' groups are shuffled."""
    return generator.multivariate_hypergeometric(trials.astype(np.int64), round(hits.sum()), DRAWS)


class Rows:
    """Resamples whole clusters, or single rows where there are none, for means of any values under any weights."""

    def __init__(
        self,
        groups: np.ndarray,
        count: int,
        weights: np.ndarray | None,
        clusters: np.ndarray | None,
        generator: np.random.Generator,
    ) -> None:
        self.groups, self.count, self.generator = groups, count, generator
        self.weights = np.ones(len(groups)) if weights is None else weights
        units = np.arange(len(groups)) if clusters is None else np.unique(clusters, return_inverse=True)[1]
        bundles = (generator.permutation(units.max() + 1) % _MOST_UNITS)[units]
        self._cells, self._shape = bundles * count + groups, (int(bundles.max()) + 1, count)
        # A piece is a cluster's rows in one group.
        self._pieces, self._piece_groups = None, groups
        if clusters is not None:
            present, self._pieces = np.unique(units * count + groups, return_inverse=True)
            self._piece_groups = present % count

    @cached_property
    def _multipliers(self) -> np.ndarray:
        return self.generator.standard_exponential((DRAWS, self._shape[0]), dtype=np.float32)

    def _by_piece(self, values: np.ndarray) -> np.ndarray:
        return values if self._pieces is None else np.bincount(self._pieces, values)

    def _by_group(self, pieces: np.ndarray) -> np.ndarray:
        return np.bincount(self._piece_groups, pieces, minlength=self.count)

    def _resampled(self, values: np.ndarray) -> np.ndarray:
        sums = np.bincount(self._cells, values, minlength=math.prod(self._shape)).reshape(self._shape)
        return (self._multipliers @ sums.astype(np.float32)).astype(float)

    def mean(self, values: np.ndarray, alike: np.ndarray | None = None, tested: bool = True) -> Estimate:
        """The means of the values that are not NaN. `alike` is each row's expected value if groups do not matter."""
        weights = np.where(np.isnan(values), 0, self.weights)
        values = np.where(weights > 0, values, 0)
        sizes = self._by_piece(weights)
        total, squares = self._by_group(sizes), self._by_group(sizes**2)
        value = divide(self._by_group(self._by_piece(weights * values)), total)
        above = self._resampled(weights * (values - np.nan_to_num(value)[self.groups]))
        below = self._resampled(weights)
        binary = ((values == 0) | (values == 1)).all()
        if binary:
            # Jeffreys' prior. Without any hit or any miss, nothing shows that a cluster is worth more than one row.
            row = divide(np.bincount(self.groups, weights**2, minlength=len(total)), total)
            unit = np.where((value == 0) | (value == 1), divide(squares, total), row)
            hit, miss = self.generator.standard_gamma(0.5, (2, *above.shape)) * unit
            above, below = above + hit * (1 - value) - miss * value, below + hit + miss
        draws = value + divide(above, below) * widening(divide(total**2, squares))
        draws = draws.clip(0, 1) if binary else draws
        null = self._null(values, weights, sizes, alike) if tested else np.full_like(draws, np.nan)
        # In the order of the bootstrap's draws, the null draws take on their dependence between rates and groups.
        return Estimate(value, draws, np.take_along_axis(np.sort(null, 0), draws.argsort(0).argsort(0), 0))

    def means_by(self, kinds: np.ndarray, count: int, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(groups, kinds) and its draws: what the rows of each kind add to their group's mean."""
        places, size = self._cells * count + kinds, math.prod(self._shape) * count
        sums = np.bincount(places, self.weights * values, size).reshape(self._shape[0], -1, count)
        sizes = self._by_piece(self.weights)
        total = self._by_group(sizes)
        value = divide(sums.sum(0), total[:, None])
        draws = divide(np.tensordot(self._multipliers, sums, 1), self._resampled(self.weights)[..., None])
        return value, value + (draws - value) * widening(divide(total**2, self._by_group(sizes**2)))[:, None]

    def _null(self, values: np.ndarray, weights: np.ndarray, sizes: np.ndarray, alike: np.ndarray | None) -> np.ndarray:
        """Deals each group as many pieces as it has, from all groups' pieces, and rescales to its own spread.

        The rescaling keeps the test valid where groups differ in their weights or in the sizes of their clusters.
        """
        null = np.full((DRAWS, self.count), np.nan)
        if not weights.any():
            return null
        expected = np.average(values, weights=weights) if alike is None else alike
        residuals = self._by_piece(weights * (values - expected))
        total = self._by_group(sizes)
        centre = divide(self._by_group(self._by_piece(weights * expected)), total)
        spread = divide(np.sqrt(self._by_group(residuals**2)), total)
        pool = residuals[sizes > 0]
        pool = (pool / (np.abs(pool).max() or 1)).astype(np.float32)
        held = self._by_group(sizes > 0).astype(int)
        for group in np.flatnonzero(held):
            dealt = pool[
                self.generator.integers(len(pool), size=(DRAWS, min(held[group], _MOST_NULL_UNITS)), dtype=np.int32)
            ]
            score = divide(dealt.sum(1).astype(float), np.sqrt(np.einsum("ij,ij->i", dealt, dealt)))
            null[:, group] = centre[group] + spread[group] * np.nan_to_num(score)
        return null


def widening(units: np.ndarray) -> np.ndarray:
    """From the bootstrap's spread to Student's t, which matters for few units. One unit gives no interval."""
    freedom = np.where(units > 1 + 1e-9, np.maximum(units - 1, 1), np.nan)
    return special.stdtrit(freedom, 1 - ALPHA / 2) / special.ndtri(1 - ALPHA / 2) * np.sqrt((freedom + 2) / freedom)
