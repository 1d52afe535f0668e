"""How well the model does: overall, and in the measures by group that need more than counts."""

import numpy as np
from scipy import special

from mlflow_xai.core.statistics import ALPHA
from mlflow_xai.data.outcomes import Outcomes
from mlflow_xai.fairness.resampling import Estimate, Rows, divide

_CALIBRATION_BINS = 10


def overall(outcomes: Outcomes, weights: np.ndarray | None) -> dict[str, float]:
    truth, predicted = outcomes.truth, outcomes.predicted
    if truth is None or predicted is None:
        return {}
    if outcomes.classes is None:
        return {"rmse": float(np.sqrt(np.average((predicted - truth) ** 2, weights=weights)))}
    table = np.bincount(2 * truth + (truth == predicted), weights, 2 * len(outcomes.classes)).reshape(-1, 2)
    present = np.flatnonzero(table.sum(1))
    found = {
        "accuracy": table[:, 1].sum() / table.sum(),
        "balanced_accuracy": np.mean(table[present, 1] / table[present].sum(1)),
    }
    if outcomes.logits is not None and len(present) > 1:
        weights = np.ones(len(truth)) if weights is None else weights
        against_rest = present[1:] if len(outcomes.classes) == 2 else present
        areas = [_auc_shares(outcomes.score(which), truth == which, weights) for which in against_rest.tolist()]
        found["roc_auc"] = np.mean([np.average(shares, weights=weights) for shares in areas])
    return {name: float(value) for name, value in found.items()}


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


def from_scores(rows: Rows, outcomes: Outcomes, positive: int | None) -> dict[str, Estimate]:
    """ROC AUC and calibration for the positive class. Without one, the calibration of the predicted class."""
    assert outcomes.truth is not None and outcomes.predicted is not None
    which = outcomes.predicted if positive is None else positive
    happened, probability = np.equal(outcomes.truth, which), outcomes.probability(which)
    rates = {"calibration_bias": rows.mean(probability - happened)}
    rates["calibration_error"] = _calibration_error(rows, probability, happened)
    if positive is not None:
        scores, shares = outcomes.score(positive), np.empty(len(probability))
        for group in range(len(rows.sets_gaps)):
            members = rows.groups == group
            shares[members] = _auc_shares(scores[members], happened[members], rows.weights[members])
        area = rows.mean(shares)
        rates["roc_auc"] = area._replace(draws=area.draws.clip(0, 1))
    return rates


def _calibration_error(rows: Rows, probability: np.ndarray, happened: np.ndarray) -> Estimate:
    """The expected calibration error over ten bins of equal width."""
    bins = np.minimum(probability * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    values, draws = rows.means_by(bins, _CALIBRATION_BINS, probability - happened)
    value = np.abs(values).sum(-1)
    # Noise alone makes the error positive. It is off by no more than the bins' summed errors, to either side.
    reach = np.abs(draws - values).sum(-1) * np.resize([1, -1], (len(draws), 1))
    return Estimate(value, (value + reach).clip(0, 1), np.full_like(reach, np.nan))


def errors(rows: Rows, outcomes: Outcomes) -> dict[str, Estimate]:
    assert outcomes.predicted is not None
    error = outcomes.predicted - outcomes.truth
    return {
        "mae": rows.mean(np.abs(error)).map(lambda values: values.clip(min=0)),
        "rmse": rows.mean(error**2).map(lambda values: np.sqrt(values.clip(min=0))),
        "mean_error": rows.mean(error),
    }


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
