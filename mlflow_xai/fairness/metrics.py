"""The fairness metrics: which rates each compares, and how."""

import re
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from mlflow_xai.fairness.gaps import Form, Pair


@dataclass(frozen=True)
class GapMetric:
    rates: tuple[str, ...]
    question: str = ""
    form: Form = "difference"
    favorable: Literal["always", "for its sign", "no"] = "no"
    """Whether, with two classes, its value depends on which is the good outcome."""
    signed: bool = True
    parity: float = 0
    """The best value."""
    pooled: bool = False
    """Whether it is a figure of all rows together."""
    any_rate: bool = False
    """Whether a small group takes part in it once it takes part in any gap."""

    def pair(self, pair: Pair) -> Pair:
        return pair if self.signed else None

    def unfairness(self, values: np.ndarray) -> np.ndarray:
        """The distance from parity. A ratio and its inverse are equally far."""
        return np.abs(self.parity - (values / values.clip(min=1) ** 2 if self.form == "ratio" else values))


THEIL, SWAP, VERSUS = "theil_index", "swap_rate", "versus_privileged"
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
FAIRNESS[SWAP] = GapMetric((SWAP,), "How many decisions change with only the group changed?", signed=False, pooled=True)
_AIF360_RATES = {
    "recall": "true_positive_rate",
    "sensitivity": "true_positive_rate",
    "specificity": "true_negative_rate",
    "positive_predictive_value": "precision",
}


def judged_as(name: str) -> GapMetric | None:
    """How a comparison reads the metric of a model/ or fairness/ key. None if neither direction is the better one."""
    if name.startswith("explanation_gap/"):
        return GapMetric((name,))
    if name.startswith(f"{VERSUS}/"):
        return FAIRNESS[name.rpartition("/")[2]]
    method = name.removeprefix("aif360.")
    rate = _AIF360_RATES.get(method, method)
    if method == THEIL or re.search(
        "entropy|_theil|variation|amplification|^rmse$|^(generalized_)?false_.*_rate$", rate
    ):
        return GapMetric((rate,), pooled=True)
    if method in FAIRNESS:
        return replace(FAIRNESS[method], any_rate=method != name)
    if method.endswith("_difference"):
        return GapMetric((method.removesuffix("_difference"),), any_rate=True)
    if method.endswith("_ratio"):
        return GapMetric((method.removesuffix("_ratio"),), form="ratio", parity=1, any_rate=True)
    if re.fullmatch(
        "(balanced_)?accuracy|roc_auc|precision|negative_predictive_value|(generalized_)?true_.*_rate", rate
    ):
        return GapMetric((rate,), parity=1, pooled=True)
    return GapMetric((rate,), pooled=True) if rate == "error_rate" else None


def four_fifths(low: float, high: float, all_groups: bool) -> str:
    """Whether the lower selection rate is at least four fifths of the higher, given the ratio's interval."""
    if low >= 0.8 and high <= 1.25:
        return "met" if all_groups else "not checked for every group"
    return "not met" if high < 0.8 or low > 1.25 else "too close to call"
