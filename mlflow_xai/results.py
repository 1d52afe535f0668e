"""Results as users read them: as DataFrames, in a terminal and in a notebook."""

import math
from functools import cached_property

import numpy as np
import pandas as pd

from mlflow_xai.analyses.explanation_gaps import ExplanationGaps
from mlflow_xai.analyses.explanation_quality import ExplanationQuality
from mlflow_xai.analyses.fairness import Fairness
from mlflow_xai.core import results
from mlflow_xai.core.errors import unknown
from mlflow_xai.core.results import Row
from mlflow_xai.core.statistics import holm, oriented, verdict
from mlflow_xai.report import terminal


class Results(results.Results):
    """What an evaluation found. A notebook shows it as the report, and a terminal as text. Start with `findings`.

    These are DataFrames, which are empty where a question was not asked:
        findings: The answers in words, worst first.
        skipped: What was not computed, why, and how to enable it.
        shortcuts: The windows that most change decisions when they are pasted into other rows.
        groups, fairness: Each group's rates, and the gaps between groups, with 95% intervals.
        thresholds: For two classes, accuracy and the gaps at each threshold.
        summary, samples: Each explainer's mean on each metric, and each sample's score.
        explanation_groups: Those means by group.
        importance, reasons: For a table, each feature's share of the attribution, and the reasons for three rows.

    `metrics` is the dict that is logged to MLflow, and `record` is all of `summary.json`. `partial` says why the work
    stopped early, or is None. `versus` tests one explainer against the others.
    """

    summary: pd.DataFrame
    """Each explainer's mean on each metric, its 95% interval, and the verdict against the random control."""
    importance: pd.DataFrame
    """For a table, each feature's mean share of the absolute attribution."""
    groups: pd.DataFrame
    """Each group's rates, with 95% intervals and signed gaps to the privileged group."""
    explanation_groups: pd.DataFrame
    """Each explanation metric by group."""

    def __getattr__(self, name: str) -> pd.DataFrame:
        """The tables that the analyses declare."""
        for analysis in vars(self).get("analyses", ()):
            if name in dict(analysis.tables):
                return _frame(getattr(analysis, name), dict(analysis.tables)[name])
        return object.__getattribute__(self, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(name for analysis in self.analyses for name, _ in analysis.tables)]

    @property
    def findings(self) -> pd.DataFrame:
        """What the run found, worst first: `topic`, `level`, `subject`, `claim` and `evidence`."""
        columns = ["topic", "level", "subject", "claim", "evidence"]
        return pd.DataFrame([vars(finding) for finding in self.ranked_findings], columns=columns)

    @property
    def fairness(self) -> pd.DataFrame:
        """Each attribute's gaps, with 95% intervals and p-values."""
        rows = self[Fairness].fairness + self[ExplanationGaps].explanation_gaps
        return _frame(rows, "attribute metric value ci_low ci_high p_value")

    @property
    def skipped(self) -> pd.DataFrame:
        """What was not computed, why, and how to enable it."""
        return _frame(self.run.skipped, "explainer metric reason remedy need attribute")

    @cached_property
    def samples(self) -> pd.DataFrame:
        """`sample`, `explainer`, `metric`, `value`: a row for each score."""
        if not self.scores:
            return pd.DataFrame(columns=["sample", "explainer", "metric", "value"])
        owner = np.repeat(np.arange(len(self.scores)), [len(scores.values) for scores in self.scores.values()])
        explainers, metrics = (pd.Series(names).array.take(owner) for names in zip(*self.scores))
        samples, values, _ = zip(*self.scores.values())
        columns = {"sample": np.concatenate(samples), "explainer": explainers, "metric": metrics}
        return pd.DataFrame(columns | {"value": np.concatenate(values)})

    def versus(self, explainer: str) -> pd.DataFrame:
        """Tests that explainer against each other one, on the samples where both are defined.

        There is a row for each other explainer and metric. `difference` is this explainer's mean less the other's,
        `p_value` has Holm's correction, and `verdict` says whether this one is better, no better or worse.
        """
        graded = dict.fromkeys(name for name, _ in self.scores)
        if explainer not in graded:
            raise unknown("explainer", explainer, graded)
        rows = [
            (explainer, other, metric, *self.scores[explainer, metric].less(scores).mean())
            for (other, metric), scores in self.scores.items()
            if other != explainer and (explainer, metric) in self.scores
        ]
        columns = ["explainer", "other", "metric", "n", "difference", "ci_low", "ci_high", "p_value"]
        table = pd.DataFrame(rows, columns=columns)
        table["p_value"] = holm(list(table["p_value"]))
        table["verdict"] = [
            verdict(oriented(row.difference, self[ExplanationQuality].about[row.metric].better), row.p_value)
            for row in table.itertuples()
        ]
        return table

    def __repr__(self) -> str:
        return terminal.table(self)

    def _repr_html_(self) -> str:
        from mlflow_xai.report import page

        return page.framed(page.report(self))


def _frame(rows: list[Row], first_columns: str) -> pd.DataFrame:
    columns = dict.fromkeys([*first_columns.split(), *(column for row in rows for column in row)])
    filled = [{column: math.nan if cell is None else cell for column, cell in row.items()} for row in rows]
    return pd.DataFrame(filled, columns=list(columns))
