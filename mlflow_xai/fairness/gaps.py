"""One number for how far apart the groups are, with its interval and its test."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

from mlflow_xai.core.statistics import ALPHA
from mlflow_xai.fairness.resampling import Estimate, divide, interval

type Form = Literal["difference", "ratio", "lowest"]
type Pair = tuple[int, int] | None


class Gap(NamedTuple):
    value: float = math.nan
    ci_low: float = math.nan
    ci_high: float = math.nan
    p_value: float = math.nan


def statistic(form: Form, rates: Sequence[np.ndarray], pair: Pair) -> np.ndarray:
    """Over the last axis: the first of the pair against the second, or else the two groups furthest apart."""
    if form == "lowest":
        return rates[0].min(-1)
    if pair is not None:
        other, privileged = (rates[0][..., group] for group in pair)
        return other - privileged if form == "difference" else divide(other, privileged)
    if form == "ratio":
        return divide(rates[0].min(-1), rates[0].max(-1))
    return np.max([np.ptp(rate, axis=-1) for rate in rates], axis=0)


def sets_gaps(estimate: Estimate, sizes: np.ndarray, large: np.ndarray) -> np.ndarray:
    """The groups that take part in a rate's gaps: the large ones, and the small ones that lie clear of those.

    The intervals allow for the number of groups. Where no group is large, two that lie clear of each other take part.
    """
    value, large = estimate.value, large & ~np.isnan(estimate.value)
    spreads = estimate.draws.std(0) * np.sqrt(sizes)
    if large.all() or np.isnan(spreads).all():
        return large
    alpha = ALPHA / len(value)
    low, high = interval(value, estimate.draws, alpha)
    # A few rows can agree by chance and show no spread, so a group is taken to vary at least as the large ones do.
    typical = np.nanmedian(spreads[large] if np.isfinite(spreads[large]).any() else spreads)
    reach = ~large * special.ndtri(1 - alpha / 2) * typical / np.sqrt(sizes)
    below = np.maximum(high, value + reach)[:, None] < np.minimum(low, value - reach)
    clear = below | below.T
    return large | (clear[:, large].all(1) if large.any() else clear.any(1))


def gap(form: Form, estimates: Sequence[Estimate], chosen: Sequence[np.ndarray], pair: Pair = None) -> Gap:
    """`chosen` has, for each estimate, the groups that take part."""
    if any(groups.sum() < (1 if form == "lowest" else 2) for groups in chosen):
        return Gap()
    parts = [[part[..., groups] for part in estimate] for estimate, groups in zip(estimates, chosen)]
    values, draws, nulls = zip(*parts)
    value = statistic(form, values, pair)
    if np.isnan(value):
        return Gap()
    if form == "lowest":
        low, high = (ends.min() for ends in interval(values[0], draws[0], ALPHA / len(values[0])))
    elif pair is not None:
        low, high = interval(value, statistic(form, draws, pair))
    elif form == "ratio":
        high, low = np.exp(-_largest_gap([np.log(draws[0].clip(min=1e-12))]))
        tail = ALPHA / (len(values[0]) * (len(values[0]) - 1))
        if value == 0 and tail > 1 / len(draws[0]):
            # The logarithm of a rate of zero has so long a tail below that the bound above would say nothing.
            ratios = divide(draws[0][:, values[0].argmin()], draws[0][:, values[0].argmax()])
            high = np.fmin(high, np.quantile(ratios, 1 - tail))
    else:
        low, high = _largest_gap(draws)
    observed, chance = statistic(form, values, None), statistic(form, nulls, None)
    excess = chance - observed if form == "difference" else observed - chance
    as_extreme = ~(excess < -1e-6 * abs(observed))
    tested = not np.isnan(nulls[0]).all() and len(values[0]) > 1
    p_value = (1 + as_extreme.sum()) / (1 + len(as_extreme)) if tested else math.nan
    return Gap(float(value), float(np.minimum(low, value)), float(np.maximum(high, value)), float(p_value))


def _largest_gap(draws: Sequence[np.ndarray]) -> np.ndarray:
    """Bounds on the largest gap, from intervals that hold for all pairs at once.

    The draws of the largest gap itself are never zero, so their percentiles would exclude zero for equal groups.
    """
    middles, spreads, furthest = [], [], np.zeros(len(draws[0]))
    for rate in draws:
        for group in range(1, rate.shape[1]):
            differences = rate[:, :group] - rate[:, [group]]
            middles.append(differences.mean(0))
            spreads.append(differences.std(0))
            furthest = np.maximum(furthest, (np.abs(differences - middles[-1]) / spreads[-1].clip(min=1e-300)).max(1))
    sizes, reach = np.abs(np.concatenate(middles)), np.quantile(furthest, 1 - ALPHA) * np.concatenate(spreads)
    return np.array([(sizes - reach).max().clip(min=0), (sizes + reach).max()])
