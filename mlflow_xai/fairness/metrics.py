"""The fairness metrics: which rates each compares, and how."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from mlflow_xai.fairness.gaps import Form, Pair


@dataclass(frozen=True)
class GapMetric:
    rates: tuple[str, ...]
    question: str
    form: Form = "difference"
    favorable: Literal["always", "for its sign", "no"] = "no"
    """Whether, with two classes, its value depends on which is the good outcome."""
    signed: bool = True
    parity: float = 0

    def pair(self, pair: Pair) -> Pair:
        return pair if self.signed else None

    def unfairness(self, values: np.ndarray) -> np.ndarray:
        """The distance from parity. A ratio and its inverse are equally far."""
        return np.abs(self.parity - (values / values.clip(min=1) ** 2 if self.form == "ratio" else values))


THEIL = "theil_index"
CLASSIFICATION = {
    "statistical_parity_difference": GapMetric(
        ("selection_rate",), "How much more often does one group get the good outcome?", favorable="for its sign"
    ),
    "disparate_impact": GapMetric(
        ("selection_rate",), "What is the ratio of the groups' good outcomes?", "ratio", "always", parity=1
    ),
    "equal_opportunity_difference": GapMetric(
        ("true_positive_rate",), "Of those who deserve the good outcome, who gets it more often?", favorable="always"
    ),
    "average_odds_difference": GapMetric(
        ("average_odds",), "What is the mean of the gaps in true and false positive rate?", favorable="for its sign"
    ),
    "equalized_odds_difference": GapMetric(
        ("true_positive_rate", "false_positive_rate"), "What is the larger of those two gaps?", signed=False
    ),
    "false_negative_rate_difference": GapMetric(
        ("false_negative_rate",), "Who is wrongly denied the good outcome more often?", favorable="always"
    ),
    "false_positive_rate_difference": GapMetric(
        ("false_positive_rate",), "Who is wrongly given the good outcome more often?", favorable="always"
    ),
    THEIL: GapMetric(
        ("true_positive_rate",), "How unevenly do the errors benefit and harm individuals?", favorable="always"
    ),
    "label_mean_difference": GapMetric(
        ("base_rate",), "In the labels themselves, who has the good outcome more often?", favorable="for its sign"
    ),
    "worst_group_accuracy": GapMetric(
        ("accuracy",), "How accurate is the model for the group that it serves worst?", "lowest", signed=False, parity=1
    ),
}
WITH_SCORES = {
    "roc_auc_difference": GapMetric(("roc_auc",), "For whom do the scores rank the rows better?"),
    "calibration_difference": GapMetric(
        ("calibration_bias",), "For whom are the probabilities too high, more than for others?", signed=False
    ),
}
REGRESSION = {
    "mae_difference": GapMetric(("mae",), "Whose mean absolute error is larger?"),
    "rmse_difference": GapMetric(("rmse",), "Whose root mean squared error is larger?"),
    "mean_error_difference": GapMetric(("mean_error",), "Who is overestimated more?"),
}
FAIRNESS = CLASSIFICATION | WITH_SCORES | REGRESSION


def four_fifths(low: float, high: float) -> str:
    """Whether the lower selection rate is at least four fifths of the higher, given the ratio's interval."""
    if low >= 0.8 and high <= 1.25:
        return "met"
    return "not met" if high < 0.8 or low > 1.25 else "too close to call"
