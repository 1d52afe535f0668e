"""How well does the model do, and is that better than a guess?"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from mlflow_xai.core.results import Analysis, Results, Row

if TYPE_CHECKING:
    from mlflow_xai.engine.context import Context


@dataclass(frozen=True)
class Figure:
    """A value with its 95% interval."""

    value: float | None
    ci_low: float | None = None
    ci_high: float | None = None


@dataclass(frozen=True)
class Performance(Analysis):
    position = 10

    performance: dict[str, Figure] = field(default_factory=dict)
    """Accuracy, balanced accuracy and ROC AUC, or else RMSE."""
    performance_buckets: Row | None = None

    @classmethod
    def run(cls, context: Context) -> Self:
        from mlflow_xai.fairness import performance

        population = context.reportable
        figures, means = performance.overall(population.outcomes, population.weights, population.buckets)
        return cls({name: Figure(value) for name, value in figures.items()}, means and means.stored())

    def metrics(self, results: Results) -> dict[str, float | None]:
        return {f"model/{name}": figure.value for name, figure in self.performance.items()}
