"""Why did these few rows get their decision?"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from mlflow_xai.core.results import Analysis, Results, Row, Section
from mlflow_xai.fairness.withholding import FEWEST_ROWS, listed

if TYPE_CHECKING:
    from mlflow_xai.engine.context import Context

_ROWS, _REASONS = 3, 4


@dataclass(frozen=True)
class Reasons(Analysis):
    position = 25
    tables = (("reasons", "sample rank feature value attribution"),)

    reasons: list[Row] = field(default_factory=list)
    """Of rows that are drawn as heatmaps, so that they cost no call of the model."""

    @classmethod
    def run(cls, context: Context) -> Self:
        from mlflow_xai.engine.reasons import ranked

        job, summary, samples, plan = context.job, context.summary, context.samples, context.plan
        if not (job and job.model and summary and len(job.shown) and job.reader.features.kind == "table"):
            return cls()
        signed = [label for label in dict(plan.tasks) if plan.explainers[label].method.signed]
        table = job.predictor.table(samples)
        if not signed or table is None or context.options.relevance == "abs":
            return cls()
        drawn = {
            row: (found[0].maps[signed[0]], int(done.values["target",][done.rows == row][0]))
            for done in summary.finished.batches
            for row, found in done.pictures.items()
        }
        # A row's values would name its group, which may be a withheld one.
        named = np.all([np.ones(samples.size), *(listed(each.codes) for each in context.attributes)], axis=0)
        rows = [row for row in job.shown.tolist() if row in drawn and named[row]]
        found = []
        for row in sorted(rows, key=lambda row: drawn[row][1] in (context.favorable or ()))[:_ROWS]:
            (relevance, target), names = drawn[row], context.class_names
            sample = row if samples.ids is None else samples.ids[row]
            about = {"explained": names[target] if names else None, "explainer": signed[0]}
            for reason in ranked(job.reader.features, table.iloc[[row]], relevance[None], [sample], _REASONS):
                found.append(reason | {"value": _shown(reason["value"], table.get(reason["feature"]))} | about)
        return cls(found)

    def section(self, results: Results) -> Section | None:
        if not self.reasons:
            return None
        first = self.reasons[0]
        toward = "the model's output up" if first["explained"] is None else "each toward the class that is shown"
        text = f"For a few rows, the features that most push {toward}, according to {first['explainer']}."
        text += " Rows with a bad outcome come first." * (results.run.options["favorable_label"] is not None)
        table = [
            {"sample": row["sample"] if row["rank"] == 1 else ""}
            | ({} if row["explained"] is None else {"class": str(row["explained"]) if row["rank"] == 1 else ""})
            | {"reason": f"{row['feature']} = {row['value']}", "attribution": row["attribution"]}
            for row in self.reasons
        ]
        return Section("Why did these rows get their decision?", text, table=table)


def _shown(value: Any, column: pd.Series | None) -> str:
    """A word that few rows hold may be a person's name, so it is not stored."""
    if isinstance(value, dict):
        return ", ".join(_shown(each, None) for each in value.values())
    if pd.isna(value):
        return "(blank)"
    if isinstance(value, float):
        return f"{value:.10g}" if value.is_integer() else f"{value:.6g}"
    rare = column is not None and column.dtype.kind not in "biuf" and (column == value).sum() < FEWEST_ROWS
    return "(rare)" if rare else str(value)
