"""How good is each explainer on this model?"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from mlflow_xai.core.keys import key
from mlflow_xai.core.results import RANDOM, Analysis, Results, Row

if TYPE_CHECKING:
    from mlflow_xai.engine.context import Context


@dataclass(frozen=True)
class ExplainerInfo:
    signed: bool | None
    control: bool


@dataclass(frozen=True)
class MetricInfo:
    category: str
    better: str
    question: str
    paper: str
    logs_gain: bool


@dataclass(frozen=True)
class ExplanationQuality(Analysis):
    position = 20
    tables = (
        ("summary", "explainer metric n mean ci_low ci_high std median undefined why_undefined gain p_value verdict"),
        ("importance", "explainer feature share"),
    )

    explainers: dict[str, ExplainerInfo] = field(default_factory=dict)
    about: dict[str, MetricInfo] = field(default_factory=dict)
    summary: list[Row] = field(default_factory=list)
    curves: list[Row] = field(default_factory=list)
    importance: list[Row] = field(default_factory=list)
    poolings: list[Row] = field(default_factory=list)
    heatmaps: list[Row] = field(default_factory=list)
    """The index of `Results.pictures`."""

    @classmethod
    def run(cls, context: Context) -> Self:
        plan, summary = context.plan, context.summary
        about = {
            name: MetricInfo(metric.category, metric.better, metric.question, metric.paper, metric.logs_gain)
            for name, metric in plan.metrics.items()
        }
        if summary is None:
            return cls(about=about)
        explainers = {
            label: ExplainerInfo(explainer.method.signed, label in plan.controls)
            for label, explainer in plan.explainers.items()
            if label in dict(plan.tasks)
        }
        table, heatmaps = summary.table(context.skipped), summary.heatmaps(context.outcomes, context.class_names)
        return cls(explainers, about, table, *summary.totals(), summary.poolings(), heatmaps)

    def metrics(self, results: Results) -> dict[str, float | None]:
        found = {}
        for row in self.summary:
            found[key("xai", row["metric"], row["explainer"])] = row["mean"]
            if self.about[row["metric"]].logs_gain and row["explainer"] != RANDOM:
                found[key("xai", f"{row['metric']}_gain", row["explainer"])] = row["gain"]
        return found

    @property
    def graded(self) -> list[str]:
        """The explainers that are not controls."""
        return [label for label, explainer in self.explainers.items() if not explainer.control]
