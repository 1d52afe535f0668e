"""How well the model does: overall, and in the measures by group that need more than counts."""

import numpy as np
from scipy import special

from mlflow_xai.core.statistics import ALPHA
from mlflow_xai.data.outcomes import Outcomes
from mlflow_xai.fairness.buckets import BucketMeans, Buckets
from mlflow_xai.fairness.counts import among
from mlflow_xai.fairness.resampling import Estimate, Rows, divide

type Measured = tuple[dict[str, Estimate], dict[str, np.ndarray]]
"""Rates by group, and each row's values of which they are the means."""
OVER_GUESS = "over_guess"
"""The column with the gain over always guessing the commonest class, or the mean."""
_CALIBRATION_BINS = 10


def overall(
    outcomes: Outcomes, weights: np.ndarray | None, buckets: Buckets
) -> tuple[dict[str, float], BucketMeans | None]:
    """The model's figures on all rows, and each as a mean by bucket, of values whose spread is the figure's own."""
    truth, predicted = outcomes.truth, outcomes.predicted
    if truth is None or predicted is None or not len(truth):
        return {}, None
    if outcomes.classes is None:
        squares = (predicted - truth) ** 2
        sums = {"squared_error": buckets.sums(0, 1, squares if weights is None else weights * squares)}
        rmse = float(np.sqrt(np.average(squares, weights=weights)))
        sizes, spread = buckets.sums(0, 1, weights), (truth - np.average(truth, weights=weights)) ** 2
        if np.ptp(truth):
            # R², with the spread that a ratio of two means has.
            variance = np.average(spread, weights=weights)
            pulls = (spread * rmse**2 / variance - squares) / variance
            sums[OVER_GUESS] = sizes * (1 - rmse**2 / variance) + buckets.sums(
                0, 1, pulls if weights is None else weights * pulls
            )
        return {"rmse": rmse}, buckets.means([], sizes, sums)
    table = buckets.sums(2 * truth + (truth == predicted), 2 * len(outcomes.classes), weights)
    table = table.reshape(buckets.count, -1, 2)
    present = np.flatnonzero(table.sum((0, 2)))
    right, rows = table[:, present, 1], table[:, present].sum(2)
    sizes, recall = rows.sum(1, keepdims=True), right.sum(0) / rows.sum(0)
    pulls = ((right - rows * recall) / rows.sum(0)).mean(1, keepdims=True) * sizes.sum()
    found = {"accuracy": right.sum() / rows.sum(), "balanced_accuracy": recall.mean()}
    sums = {"accuracy": right.sum(1, keepdims=True), "balanced_accuracy": sizes * recall.mean() + pulls}
    if len(present) > 1:
        sums[OVER_GUESS] = sums["accuracy"] - rows[:, [rows.sum(0).argmax()]]
    if outcomes.logits is not None and len(present) > 1:
        weights = np.ones(len(truth)) if weights is None else weights
        against_rest = (present[1:] if len(outcomes.classes) == 2 else present).tolist()
        shares = sum(_auc_shares(outcomes.score(which), truth == which, weights) for which in against_rest)
        found["roc_auc"] = np.average(shares, weights=weights) / len(against_rest)
        sums["roc_auc"] = buckets.sums(0, 1, weights * shares / len(against_rest))
    return {name: float(value) for name, value in found.items()}, buckets.means([], sizes, sums)


def _auc_shares(scores: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A value for each row whose mean is the ROC AUC and whose spread is DeLong's. NaN without both classes."""
    level = np.unique(scores, return_inverse=True)[1]
    above, below = (np.bincount(level, weights * side) for side in (positive, ~positive))
    if not (above.any() and below.any()):
        return np.full(len(scores), np.nan)
    beats = ((below.cumsum() - below / 2) / below.sum())[level]
    beaten = 1 - ((above.cumsum() - above / 2) / above.sum())[level]
    area, share = np.average(beats, weights=weights * positive), above.sum() / weights.sum()
    return area + np.where(positive, (beats - area) / share, (beaten - area) / (1 - share))


def from_scores(rows: Rows, outcomes: Outcomes, positive: tuple[int, ...] | None) -> Measured:
    """ROC AUC and calibration for the positive classes. Without one, the calibration of the predicted class."""
    assert outcomes.truth is not None and outcomes.predicted is not None
    happened = among(outcomes.truth, positive) if positive else outcomes.truth == outcomes.predicted
    probability = outcomes.probability(positive or outcomes.predicted)
    values = {"calibration_bias": probability - happened}
    rates = {"calibration_bias": rows.mean(values["calibration_bias"])}
    rates["calibration_error"] = _calibration_error(rows, probability, happened)
    if positive is not None:
        scores, shares = outcomes.score(*positive), np.empty(len(probability))
        for group in range(rows.count):
            members = rows.groups == group
            shares[members] = _auc_shares(scores[members], happened[members], rows.weights[members])
        area, values["roc_auc"] = rows.mean(shares), shares
        rates["roc_auc"] = area._replace(draws=area.draws.clip(0, 1))
    return rates, values


def _calibration_error(rows: Rows, probability: np.ndarray, happened: np.ndarray) -> Estimate:
    """The expected calibration error over ten bins of equal width."""
    bins = np.minimum(probability * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    values, draws = rows.means_by(bins, _CALIBRATION_BINS, probability - happened)
    value = np.abs(values).sum(-1)
    # Noise alone makes the error positive. It is off by no more than the bins' summed errors, to either side.
    reach = np.abs(draws - values).sum(-1) * np.resize([1, -1], (len(draws), 1))
    return Estimate(value, (value + reach).clip(0, 1), np.full_like(reach, np.nan))


def errors(rows: Rows, outcomes: Outcomes) -> Measured:
    assert outcomes.predicted is not None
    error = outcomes.predicted - outcomes.truth
    values = {"mae": np.abs(error), "squared_error": error**2, "mean_error": error}
    return {
        "mae": rows.mean(values["mae"]).map(lambda means: means.clip(min=0)),
        "rmse": rows.mean(values["squared_error"]).map(lambda means: np.sqrt(means.clip(min=0))),
        "mean_error": rows.mean(error),
    }, values


def recalls(by_label: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(groups, classes) thrice: recall, and Jeffreys' interval on as many rows as the weights or clusters are worth."""
    total = by_label.sum(-1)
    value, worth = divide(by_label[..., 1], total), divide(total**2, variances.sum(-1))
    low, high = (
        special.betaincinv(value * worth + 0.5, (1 - value) * worth + 0.5, q) for q in (ALPHA / 2, 1 - ALPHA / 2)
    )
    return value, np.minimum(low, value), np.maximum(high, value)


def recall_gaps(reference: int, value: np.ndarray, low: np.ndarray, high: np.ndarray) -> list[np.ndarray]:
    """Each group's gap to the reference, with the interval that the two groups' own give (Newcombe, 1998)."""
    gap, down, up = value - value[reference], value - low, high - value
    other = np.arange(len(value)) != reference
    return [gap, gap - other * np.hypot(down, up[reference]), gap + other * np.hypot(up, down[reference])]
