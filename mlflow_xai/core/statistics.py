"""Intervals and tests for means of per-sample scores."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

ALPHA = 0.05


class Mean(NamedTuple):
    """A mean with its 95% interval, and the two-sided p-value of its being zero."""

    n: int
    mean: float
    ci_low: float
    ci_high: float
    p_value: float


def mean_of(
    values: np.ndarray, clusters: np.ndarray | None = None, bounds: tuple[float, float] = (-math.inf, math.inf)
) -> Mean:
    """Student's t over the defined values, with whole clusters as the units. Hits and misses get Wilson's interval."""
    defined = ~np.isnan(values)
    values = values[defined]
    n = len(values)
    if n == 0:
        return Mean(0, math.nan, math.nan, math.nan, math.nan)
    mean = float(values.mean())
    residuals = values - mean
    if clusters is not None:
        residuals = np.bincount(np.unique(clusters[defined], return_inverse=True)[1], residuals)
    units = len(residuals)
    if units < 2:
        return Mean(n, mean, math.nan, math.nan, math.nan)
    error = math.sqrt(float(np.square(residuals).sum()) * units / (units - 1)) / n
    critical = float(special.stdtrit(units - 1, 1 - ALPHA / 2))
    low, high = mean - critical * error, mean + critical * error
    if bounds == (0, 1) and ((values == 0) | (values == 1)).all():
        low, high = wilson(mean, min(n, mean * (1 - mean) / error**2) if error else units, critical)
    p_value = 2 * float(special.stdtr(units - 1, -abs(mean) / error)) if error else float(mean == 0)
    # However alike the differences are, so many units cannot give a smaller p-value than all of one sign do.
    return Mean(n, mean, max(low, bounds[0]), min(high, bounds[1]), max(p_value, 2.0 ** (1 - units)))


def wilson(share: float, n: float, critical: float = 1.959964) -> tuple[float, float]:
    """The interval of a share of n trials (Wilson, 1927)."""
    pull = critical**2 / n
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return min(share, (share + pull / 2 - reach) / (1 + pull)), max(share, (share + pull / 2 + reach) / (1 + pull))


def holm(p_values: list[float]) -> list[float]:
    """The p-values corrected for their number (Holm, 1979). NaN stays NaN and does not count."""
    values = np.array(p_values, dtype=float)
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
    values[order] = np.minimum(1, np.maximum.accumulate(values[order] * np.arange(len(order), 0, -1)))
    return values.tolist()


def verdict(gain: float, p_value: float, neither: str = "no better") -> str:
    """What a paired test says of a gain, higher being better."""
    if not p_value < ALPHA or gain == 0:
        return neither
    return "better" if gain > 0 else "worse"


def oriented(difference: float, better: str) -> float:
    """The difference as a gain."""
    return difference if better == "higher" else -difference
