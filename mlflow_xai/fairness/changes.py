"""Whether a figure changed between two runs: paired by bucket where they share buckets, else from its intervals."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from mlflow_xai.core.statistics import ALPHA
from mlflow_xai.fairness import counts
from mlflow_xai.fairness.buckets import BucketMeans
from mlflow_xai.fairness.gaps import statistic
from mlflow_xai.fairness.metrics import THEIL, GapMetric
from mlflow_xai.fairness.resampling import widening

type Interval = tuple[float, float]
_DRAWS = 4000
_CRITICAL = float(special.ndtri(1 - ALPHA / 2))


@dataclass(frozen=True)
class Change:
    gain: float
    """Above zero is for the better."""
    p_of_gain: float
    """NaN if there is no test. A gap that changes its sign has changed, but may be no nearer to parity."""
    p_value: float
    """Of the difference, as the interval is."""
    ci_low: float
    ci_high: float


class Redrawn:
    """A run's means, drawn again by giving each bucket a random weight."""

    def __init__(self, means: BucketMeans) -> None:
        self.means = means
        # One seed for all runs, so that a bucket has the same weight in both.
        generator, (buckets, groups, _) = np.random.default_rng(0), means.deviations.shape
        self.noise = np.tensordot(generator.normal(size=(_DRAWS, buckets)), means.deviations, 1)
        self.draws = means.values + self.noise * widening(means.units)[:, None]
        self.shifts = generator.normal(size=(_DRAWS, groups, 1)) / np.sqrt(means.units)[:, None]

    def interval(self, metric: GapMetric) -> Interval:
        return _central(_figure(metric, self.means, self.draws, [self.means]))


def paired(metric: GapMetric, old: Redrawn, new: Redrawn) -> Change | None:
    """None if the buckets do not give the figure.

    The p-value is that of swapping the two runs within buckets at random, which holds for small groups and for
    largest gaps too. The interval, and the certainty of the direction, come from resampling the buckets.
    """
    runs = [old.means, new.means]
    if runs[0].pairing != runs[1].pairing or runs[0].columns != runs[1].columns:
        return None

    def gains(*means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        before, after = (_figure(metric, run, values, runs) for run, values in zip(runs, means))
        return metric.unfairness(before) - metric.unfairness(after), after - before

    gain, difference = map(float, gains(*(run.values for run in runs)))
    drawn, differences = gains(old.draws, new.draws)
    if math.isnan(gain) or np.isnan(drawn).mean() > 0.5:
        return None
    middle, moved = (runs[0].values + runs[1].values) / 2, runs[1].values - runs[0].values
    swapped = (new.noise - old.noise + new.shifts * moved) / 2
    p_of_gain, p_value = map(_p_value, (gain, difference), gains(middle - swapped, middle + swapped))
    direction_is_clear = np.mean(drawn * gain <= 0) < ALPHA
    return Change(gain, max(p_of_gain, p_value) if direction_is_clear else 1, p_value, *_central(differences))


def unpaired(metric: GapMetric, values: tuple[float, float], intervals: list[Interval]) -> Change:
    """From the two 95% intervals (Newcombe, 1998). This ignores the shared rows, so it errs on the wide side."""
    reaches = [np.array([value - low, high - value]).clip(min=0) for value, (low, high) in zip(values, intervals)]
    # Were the models equal, their figures would be as uncertain, so one run's interval can stand in for the other's.
    old, new = (other if np.isnan(own).any() else own for own, other in (reaches, reaches[::-1]))
    before, after = (float(metric.unfairness(np.array(value))) for value in values)
    spans = [metric.unfairness(v + np.linspace(-down, up, 201)) for v, (down, up) in zip(values, (old, new))]
    (fairer, near), (other, far) = sorted(zip((before, after), spans), key=lambda run: run[0])
    moved, down, up = values[1] - values[0], math.hypot(new[0], old[1]), math.hypot(new[1], old[0])
    p_of_gain = _tail(before - after, math.hypot(near.max() - fairer, other - far.min()) / _CRITICAL)
    return Change(
        before - after, p_of_gain, _tail(moved, (down if moved > 0 else up) / _CRITICAL), moved - down, moved + up
    )


def _figure(metric: GapMetric, run: BucketMeans, values: np.ndarray, runs: list[BucketMeans]) -> np.ndarray:
    """The metric of (..., groups, columns) means. A group takes part if it does in any of the runs."""
    undefined = np.full(values.shape[:-2], np.nan)
    if metric.pooled:
        rate = _rate(metric.rates[0], run.columns, np.average(values, -2, run.weights))
        return undefined if rate is None else rate
    parts = []
    for name in metric.rates:
        rate, own = (_rate(name, run.columns, means) for means in (values, run.values))
        if rate is None or own is None or not run.sets_gaps:
            return undefined
        chosen = [groups for each in runs for of, groups in each.sets_gaps.items() if of == name or metric.any_rate]
        parts.append(rate[..., np.any(chosen, axis=0) & ~np.isnan(own)])
    if min(part.shape[-1] for part in parts) < (1 if metric.form == "lowest" else 2):
        return undefined
    return statistic(metric.form, parts, metric.pair(run.pair))


def _rate(name: str, columns: list[str], values: np.ndarray) -> np.ndarray | None:
    if name == "rmse" and "squared_error" in columns:
        return np.sqrt(values[..., columns.index("squared_error")].clip(min=0))
    if name in columns:
        return values[..., columns.index(name)]
    if columns[0] != counts.CELLS[0]:
        return None
    # A draw of a cell with few rows can fall below zero. It must not leave its rate without a denominator.
    cells = values[..., : len(counts.CELLS)]
    cells = np.where(cells < 0, 1e-9, cells)
    if name == "average_odds":
        return (counts.rate(cells, "true_positive_rate") + counts.rate(cells, "false_positive_rate")) / 2
    return counts.theil_index(cells) if name == THEIL else counts.rate(cells, name) if name in counts.RATES else None


def _central(draws: np.ndarray) -> Interval:
    low, high = np.nanquantile(draws, [ALPHA / 2, 1 - ALPHA / 2]) if np.isfinite(draws).any() else (math.nan, math.nan)
    return float(low), float(high)


def _p_value(observed: float, by_chance: np.ndarray) -> float:
    """Past the last draw the normal tail goes on, so that a plain change survives the correction for many keys."""
    beyond = float(np.mean(np.abs(by_chance) >= abs(observed) * (1 - 1e-9)))
    return max(beyond, _tail(observed, math.sqrt(np.nanmean(by_chance**2))))


def _tail(gain: float, error: float) -> float:
    return math.erfc(abs(gain) / error / math.sqrt(2)) if error else float(gain == 0)
