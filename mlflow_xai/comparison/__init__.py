"""Evaluations of the same data, each against the first."""

from functools import cached_property

import pandas as pd

from mlflow_xai.comparison.compatibility import differences
from mlflow_xai.comparison.verdicts import COLUMNS, judged_changes
from mlflow_xai.core.errors import InputError
from mlflow_xai.core.results import Results
from mlflow_xai.report import markdown, page, terminal
from mlflow_xai.report.decision import Challenger, Outcome, decide


class Comparison:
    """`table` has a row for each later run and key. A difference is that run less the first."""

    def __init__(self, runs: list[tuple[str, str, Results]]) -> None:
        """Each run is its id, its name and its results."""
        self.runs = runs
        for run, _, results in runs[1:]:
            if found := list(differences(runs[0][2], results)):
                raise InputError(
                    f"The runs {runs[0][0]} and {run} cannot be compared: {'; '.join(found)}. Evaluate both on "
                    "the same data with the same options."
                )

    @cached_property
    def challengers(self) -> list[Challenger]:
        """Each later run, with its changes of keys and of problems."""
        first = self.runs[0][2]
        return [Challenger(run, *judged_changes(first, results)) for run, _, results in self.runs[1:]]

    @cached_property
    def table(self) -> pd.DataFrame:
        """`p_value` is for its row alone. `verdict` allows for the number of rows that a run has."""
        return pd.DataFrame([{"run": it.run} | row for it in self.challengers for row in it.rows], columns=COLUMNS)

    @property
    def problems(self) -> pd.DataFrame:
        """Each problem of the first run or a later one, whether it is new or gone, and whether that is clear."""
        rows = [
            {"run": it.run, "change": problem.change, "clear": problem.clear} | vars(problem.finding)
            for it in self.challengers
            for problem in it.problems
        ]
        return pd.DataFrame(rows, columns=["run", "topic", "subject", "claim", "change", "clear"])

    @property
    def decision(self) -> str:
        """Which run to take and why, in words."""
        return terminal.decisions(self._outcome)

    @cached_property
    def _outcome(self) -> Outcome:
        return decide(self.runs, self.challengers)

    @property
    def worse(self) -> pd.DataFrame:
        """The rows of a significant change for the worse."""
        return self.table[self.table["verdict"] == "worse"]

    def html(self) -> str:
        """A page with the decision, the differences, and the same samples' heatmaps side by side."""
        return page.comparison(self.runs, self._outcome)

    def markdown(self) -> str:
        """The decision and the clear changes, for a pull request."""
        return markdown.comparison(self._outcome)

    def __repr__(self) -> str:
        return f"{self.decision}\n\n{terminal.differences(self._outcome)}"

    def _repr_html_(self) -> str:
        return page.framed(self.html())
