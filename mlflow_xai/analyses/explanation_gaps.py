"""Do the explanations serve all groups alike, and how much of them falls on the sensitive columns?"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from mlflow_xai.core.results import Analysis, Results, Row
from mlflow_xai.core.statistics import ALPHA, holm

if TYPE_CHECKING:
    from mlflow_xai.engine.context import Context

_ROUNDING = 1e-5


@dataclass(frozen=True)
class ExplanationGaps(Analysis):
    position = 40
    tables = (("explanation_groups", "attribute group explainer metric n mean ci_low ci_high"),)

    explanation_gaps: list[Row] = field(default_factory=list)
    """The largest gaps and the shares, as rows of `Results.fairness`."""
    explanation_groups: list[Row] = field(default_factory=list)
    proxies: list[Row] = field(default_factory=list)

    @classmethod
    def run(cls, context: Context) -> Self:
        from mlflow_xai.engine.groups import explanations_by_group

        if context.summary is None:
            return cls()
        tables = explanations_by_group(context.summary, context.attributes)
        context.skipped.extend(tables.skipped)
        return cls(tables.fairness, tables.groups, context.proxies)

    def metrics(self, results: Results) -> dict[str, float | None]:
        return {row["key"].removeprefix(results.run.metric_prefix): row["value"] for row in self.explanation_gaps}

    def clear(self) -> list[Row]:
        """The gaps that are significant, allowing for their number."""
        rows = [row for row in self.explanation_gaps if row["p_value"] is not None]
        corrected = holm([row["p_value"] for row in rows])
        return [row for row, p_value in zip(rows, corrected) if p_value < ALPHA and row["value"] > _ROUNDING]
