"""Release gates: requirements such as `fairness/sex/disparate_impact>=0.8`, and no change for the worse.

A gate fails closed. It passes only what it could check in full.
"""

import difflib
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from mlflow_xai.comparison import Comparison
from mlflow_xai.core.errors import InputError
from mlflow_xai.core.results import PROBLEMS, Results, Row
from mlflow_xai.report.decision import NOT_JUDGED, VANISHED

_FAILING = {"worse": "is worse", VANISHED: "has vanished", NOT_JUDGED: NOT_JUDGED}
_SIGNS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_FORM = re.compile(r"\s*([^<>=]+?)\s*(>=|<=|>|<)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*")


@dataclass(frozen=True)
class Requirement:
    key: str
    sign: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> Requirement:
        found = _FORM.fullmatch(text)
        if not found:
            raise InputError(
                f"{text!r} is not a requirement. Write a key, one of >=, <=, > and <, and a number, in quotes."
            )
        return cls(found[1], found[2], float(found[3]))

    def failure(self, metrics: Mapping[str, float]) -> str | None:
        """Why it is not met, or None if it is. A metric that is missing fails."""
        wanted = f"{self.key} {self.sign} {self.bound:g}"
        if self.key not in metrics:
            nearest = "".join(
                f" The nearest key is {key}." for key in difflib.get_close_matches(self.key, metrics, n=1)
            )
            return f"{wanted} fails: the metric is missing. It is skipped, undefined or misspelled.{nearest}"
        return (
            None
            if _SIGNS[self.sign](metrics[self.key], self.bound)
            else f"{wanted} fails: it is {metrics[self.key]:.6g}."
        )


def unmet(requirements: Sequence[Requirement], results: Results) -> list[str]:
    """Why the results fail the requirements. Empty if they pass."""
    failures = [failure for requirement in requirements if (failure := requirement.failure(results.metrics))]
    if requirements and results.partial:
        failures.append(f"The run is partial, so it meets no requirement. {results.partial}")
    return failures


def regressions(comparison: Comparison, patterns: Sequence[str]) -> list[str]:
    """Why the later runs fail against the first, on the keys that match a pattern. Empty if they pass."""
    failures = [f"The run {run} is partial. {it.partial}" for run, _, it in comparison.runs if it.partial]
    count = comparison.runs[0][2].run.metric_prefix + PROBLEMS
    failures += [
        f"The run {challenger.run} has a new problem. {problem.finding.claim}"
        for challenger in comparison.challengers
        for problem in challenger.problems
        if problem.change == "new" and problem.clear
        if any(fnmatchcase(name, pattern) for name in [count, *problem.keys] for pattern in patterns)
    ]
    for challenger in comparison.challengers:
        run, rows = challenger.run, challenger.rows
        failures += [
            f"No key that matches {pattern!r} has a verdict in run {run}. It is missing, or has no better direction, "
            "or the runs read different input columns."
            for pattern in patterns
            if not _has_verdict([row for row in rows if fnmatchcase(row["key"], pattern)], count)
        ]
        failures += [
            f"{row['key']} {_FAILING[row['verdict']]} in run {run}. {row['reason']}".strip()
            for row in challenger.having(*_FAILING)
            if any(fnmatchcase(row["key"], pattern) for pattern in patterns)
        ]
    return failures


def _has_verdict(rows: list[Row], count: str) -> bool:
    """The count of problems always has one, so it must not vouch for other keys that could not be compared."""
    return any(row["verdict"] for row in [row for row in rows if row["key"] != count] or rows)
