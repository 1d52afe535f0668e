"""How well does the model do, and is that better than a guess?"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from mlflow_xai.core.findings import MODEL, Finding, Level, rows_to_settle
from mlflow_xai.core.results import Analysis, Results, Row
from mlflow_xai.core.wording import number, percent

if TYPE_CHECKING:
    from mlflow_xai.engine.context import Context

_FEWEST_ROWS = 10
"""With fewer, the intervals do not hold."""
_GAIN = 0.1
"""The gain over a guess that matters, in balanced accuracy or in R²."""


@dataclass(frozen=True)
class Figure:
    """A value with its 95% interval."""

    value: float | None
    ci_low: float | None = None
    ci_high: float | None = None

    def numbers(self) -> list[float]:
        return [math.nan if part is None else part for part in (self.value, self.ci_low, self.ci_high)]


@dataclass(frozen=True)
class Guessing:
    """The model against always guessing the commonest class, or the mean."""

    rows: int
    gain: Figure
    """In accuracy, or as R²."""
    balanced_gain: Figure | None = None
    """In balanced accuracy, which credits a model that gives up accuracy to find a rare class."""


@dataclass(frozen=True)
class Performance(Analysis):
    position = 10

    performance: dict[str, Figure] = field(default_factory=dict)
    """Accuracy, balanced accuracy and ROC AUC, or else RMSE."""
    performance_buckets: Row | None = None
    guessing: Guessing | None = None

    @classmethod
    def run(cls, context: Context) -> Self:
        from mlflow_xai.fairness import performance

        population = context.reportable
        truth, classes = population.outcomes.truth, population.outcomes.classes
        figures, means = performance.overall(population.outcomes, population.weights, population.buckets)
        if means is None or truth is None:
            return cls()
        guessing = None
        if performance.OVER_GUESS in means.columns:
            guessing = Guessing(len(truth), Figure(*means.estimate(performance.OVER_GUESS)))
        if guessing and classes:
            sizes = np.bincount(truth)
            sizes, (value, _, high) = sizes[sizes > 0], means.estimate("balanced_accuracy")
            # A few rows of a class can all be right, or all wrong, by chance, and then show no spread.
            lead, reach = value - 1 / len(sizes), np.maximum(high - value, 2 / len(sizes) / (sizes.min() + 2))
            guessing = replace(guessing, balanced_gain=Figure(lead, lead - reach, lead + reach))
        return cls({name: Figure(value) for name, value in figures.items()}, means.stored(), guessing)

    def metrics(self, results: Results) -> dict[str, float | None]:
        return {f"model/{name}": figure.value for name, figure in self.performance.items()}

    def findings(self, results: Results) -> Iterator[Finding]:
        if self.guessing is None:
            why = "It needs predictions, and labels that are not all the same."
            if "balanced_accuracy" in self.performance and not self.performance_buckets:
                why = "The run does not hold the share of the commonest class. Evaluate it again."
            yield Finding("performance", "unchecked", MODEL, "The model was not compared with a plain guess.", why)
            return
        rows, balanced = self.guessing.rows, self.guessing.balanced_gain
        gain, low, high = self.guessing.gain.numbers()
        lead, lead_low, lead_high = balanced.numbers() if balanced else (gain, low, high)
        if balanced:
            guess, order, accuracy = (
                "the commonest class",
                "columns and classes",
                self.performance["accuracy"].numbers()[0],
            )
            evidence = (
                f"On {rows:,} rows its accuracy is {percent(accuracy)}, and the guess's {percent(accuracy - gain)}"
            )
            evidence += (
                f" (95% interval of the gain: {100 * low:.1f} to {100 * high:.1f} points)." * (low <= high) or "."
            )
            both = self.performance["balanced_accuracy"].numbers()[0]
            evidence += f" With each class counted alike, it is {percent(both)} against {percent(both - lead)}." * (
                not low > 0
            )
        else:
            guess, order = "the mean", "columns, and their scale"
            evidence = f"On {rows:,} rows its R² is {number(gain)} (95% interval {number(low)} to {number(high)})."
        level: Level
        if rows < _FEWEST_ROWS:
            low = high = lead_low = lead_high = math.nan
        if low > 0 and lead_low > 0:
            level, claim = "ok", f"The model is clearly better than always guessing {guess}."
        elif lead_low > 0 and lead >= _GAIN:
            level, claim = (
                "ok",
                f"The model finds the rarer classes, but is not clearly more accurate than guessing {guess}.",
            )
        elif not low > 0 and (lead_high < _GAIN or (high < 0 and lead < _GAIN)):
            level, claim = (
                "problem",
                f"The model is no better than always guessing {guess}, so check the order of the {order}.",
            )
        else:
            level, claim = (
                "unclear",
                f"There are too few rows to tell whether the model is better than always guessing {guess}.",
            )
            evidence += f" {rows_to_settle(rows, lead_high - lead, max(lead, _GAIN - lead))}"
        yield Finding("performance", level, MODEL, claim, evidence)
