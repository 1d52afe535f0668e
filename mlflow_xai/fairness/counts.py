"""The table of weighted counts by group, and the rates that come from it."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from mlflow_xai.fairness.resampling import Estimate, Rows, divide, redrawn, shuffled

# A row is in one cell. The last holds the mistakes between two classes of which neither is the positive one.
CELLS = ("true_negative", "false_positive", "false_negative", "true_positive", "other_mistake")
_POSITIVE, _SELECTED, _RIGHT = np.array([[0, 0, 1, 1, 0], [0, 1, 0, 1, 0], [1, 0, 0, 1, 0]], dtype=bool)
_ALL = np.ones(len(CELLS), dtype=bool)

# A rate is the share of hits among its rows.
RATES = {
    "accuracy": (_RIGHT, _ALL),
    "selection_rate": (_SELECTED, _ALL),
    "base_rate": (_POSITIVE, _ALL),
    "true_positive_rate": (_SELECTED, _POSITIVE),
    "false_positive_rate": (_SELECTED, ~_POSITIVE),
    "precision": (_POSITIVE, _SELECTED),
}
_LISTED = list(RATES)
RATES |= {
    "error_rate": (~_RIGHT, _ALL),
    "false_negative_rate": (~_SELECTED, _POSITIVE),
    "true_negative_rate": (~_SELECTED, ~_POSITIVE),
    "false_discovery_rate": (~_POSITIVE, _SELECTED),
    "false_omission_rate": (_POSITIVE, ~_SELECTED),
    "negative_predictive_value": (~_POSITIVE, ~_SELECTED),
}


def among(classes: np.ndarray, chosen: tuple[int, ...] | None) -> np.ndarray:
    """Whether each row's class is a chosen one. For so few, this is far faster than `np.isin`."""
    return reduce(np.logical_or, (classes == each for each in chosen or (-1,)))


def cells_of(truth: np.ndarray | None, predicted: np.ndarray | None, positive: tuple[int, ...] | None) -> np.ndarray:
    """Each row's cell. Without labels or without predictions, the one stands in for the other."""
    truth, predicted = predicted if truth is None else truth, truth if predicted is None else predicted
    assert truth is not None and predicted is not None
    cells = 2 * among(truth, positive).view(np.uint8) + among(predicted, positive)
    return cells + 4 * ((cells == 0) & (truth != predicted)).view(np.uint8)


def rate_names(labelled: bool, predicted: bool, positive: bool) -> list[str]:
    if labelled and predicted:
        return _LISTED if positive else ["accuracy"]
    return ["base_rate" if labelled else "selection_rate"] if positive else []


@dataclass(frozen=True)
class Counts:
    weights: np.ndarray
    """(groups, cells): the summed weights."""
    variances: np.ndarray
    """(groups, cells): the summed squares of each row's, or each cluster's, weight."""
    possible: np.ndarray
    """The cells that can occur."""

    def redrawn(self, generator: np.random.Generator) -> np.ndarray:
        return redrawn(self.weights, self.variances, self.possible, generator)


def tally(
    groups: np.ndarray,
    count: int,
    cells: np.ndarray,
    width: int,
    weights: np.ndarray | None,
    clusters: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """(groups, cells) twice: the summed weights, and their variances."""
    places, size = groups * width + cells, count * width
    if clusters is not None:
        pieces, piece = np.unique(clusters * size + places, return_inverse=True)
        places, weights = pieces % size, np.bincount(piece, weights).astype(float)
    sums = np.bincount(places, weights, size).astype(float).reshape(count, width)
    return sums, sums if weights is None else np.bincount(places, weights**2, size).reshape(count, width)


def possible_cells(names: list[str], classes: int) -> np.ndarray:
    if len(names) > 1:
        return np.array([True] * 4 + [classes > 2])
    return np.array([True, False, False, names != ["accuracy"], names == ["accuracy"]])


def rate(table: np.ndarray, name: str) -> np.ndarray:
    hits, rows = RATES[name]
    return divide(table @ (hits & rows), table @ rows)


def theil_index(table: np.ndarray) -> np.ndarray:
    """The generalised entropy, with alpha 1, of the benefits 1 + predicted - true (Speicher et al., 2018)."""
    benefit = 1.0 + _SELECTED - _POSITIVE
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = table @ benefit / table.sum(-1)
        return table @ (benefit * np.log(benefit.clip(min=1))) / (table @ benefit) - np.log(mean)


def counted(
    counts: Counts, names: list[str], by_label: np.ndarray | None, generator: np.random.Generator
) -> dict[str, Estimate]:
    """The rates, by resampling the counts. Shuffles are exact for independent rows of equal weight.

    `by_label` is (groups, labels, wrong or right). Error rates are shuffled within each true label.
    """
    draws, table = counts.redrawn(generator), counts.weights
    rates = {}
    for name in names:
        hits, rows = RATES[name]
        value = rate(counts.weights, name)
        if by_label is None and name == "accuracy":
            strata = []
        elif by_label is not None and name == "accuracy":
            strata = [(label[:, 1], label.sum(1)) for label in by_label.swapaxes(0, 1)]
        else:
            strata = [(table @ (hits & rows), table @ rows)]
        null = divide(
            sum((shuffled(*stratum, generator) for stratum in strata), np.zeros(draws.shape[:2])), table @ rows
        )
        rates[name] = Estimate(value, rate(draws, name) + 0 * value, null)
    return with_derived(rates)


def resampled(rows: Rows, cells: np.ndarray, names: list[str], truth: np.ndarray | None) -> dict[str, Estimate]:
    """The rates, by resampling weighted rows or whole clusters."""
    rates = {}
    for name in names:
        hits, within = RATES[name]
        values, alike = np.where(within, hits, np.nan)[cells], None
        if name == "accuracy" and truth is not None:
            weights = rows.weights
            alike = np.nan_to_num(divide(np.bincount(truth, weights * values), np.bincount(truth, weights)))[truth]
        rates[name] = rows.mean(values, alike, tested=name != "precision")
    return with_derived(rates)


def with_derived(rates: dict[str, Estimate]) -> dict[str, Estimate]:
    if "true_positive_rate" in rates:
        true, false = rates["true_positive_rate"], rates["false_positive_rate"]
        rates["false_negative_rate"] = true.map(lambda values: 1 - values)
        rates["average_odds"] = Estimate(*((first + second) / 2 for first, second in zip(true, false)))
    return rates
