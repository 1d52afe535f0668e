"""Do the explanations serve all groups alike, and how much of them falls on the sensitive columns?"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from mlflow_xai.analyses.explanation_quality import ExplanationQuality
from mlflow_xai.analyses.fairness import Fairness
from mlflow_xai.core.findings import MODEL, Finding, rows_to_settle
from mlflow_xai.core.results import Analysis, Results, Row
from mlflow_xai.core.statistics import ALPHA, holm
from mlflow_xai.core.wording import number, series
from mlflow_xai.fairness.resampling import DRAWS

if TYPE_CHECKING:
    from mlflow_xai.engine.context import Context

_ROUNDING = 1e-5
_NEGLIGIBLE = 1e-3
_SPREADS, _SHARE = 0.5, 0.2
"""A gap matters if it is both this many of the scores' standard deviations, and this share of the larger mean."""


@dataclass(frozen=True)
class QualityGap:
    """A row of the gaps, with the two groups that set it."""

    row: Row
    worse: Row
    better: Row
    matters: float

    @property
    def size(self) -> float:
        return self.row["value"] / self.matters

    @property
    def reach(self) -> float:
        return math.inf if self.row["ci_high"] is None else self.row["ci_high"] - self.row["value"]

    def __str__(self) -> str:
        sides = [
            f"{number(row['mean'])} for “{row['group']}” ({row['n']:,} samples)" for row in (self.worse, self.better)
        ]
        value, low, high = (number(self.row[name]) for name in ("value", "ci_low", "ci_high"))
        what = f"The {self.worse['metric']} of {self.worse['explainer']}"
        return f"{what} is {sides[0]} against {sides[1]}, a gap of {value} (95% interval {low} to {high})."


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

    def findings(self, results: Results) -> Iterator[Finding]:
        gaps, clear = list(self._gaps(results)), self.clear()
        if not gaps:
            why = "It needs explanations and `sensitive`."
            if results[ExplanationQuality].graded and results[Fairness].groups:
                why = "It needs two groups of `min_group_size` rows, and a metric such as faithfulness_correlation."
            yield Finding("explanation_gap", "unchecked", MODEL, "Explanations were not compared between groups.", why)
        for name in results[Fairness].attributes if gaps else ():
            own = sorted((gap for gap in gaps if gap.row["attribute"] == name), key=lambda gap: -gap.size)
            problems = [gap for gap in own if gap.size >= 1 and gap.row in clear]
            for group in dict.fromkeys(gap.worse["group"] for gap in problems):
                first, *others = (gap for gap in problems if gap.worse["group"] == group)
                claim = f"By {name}, the explanations are poorer for “{group}” than for “{first.better['group']}”."
                more = series(f"{gap.worse['metric']} of {gap.worse['explainer']}" for gap in others)
                evidence = f"{first} They are also poorer in {more}." if others else str(first)
                yield Finding("explanation_gap", "problem", f"{name}={group}", claim, evidence, first.size)
            if not problems:
                yield _without_problems(name, own)

    def _gaps(self, results: Results) -> Iterator[QualityGap]:
        """Without the scores that differ by group even where the explanations are equally good.

        Axioms and removal curves follow the model's confidence and the size of its gradients, and a text's complexity
        follows its length. Under random weights, a similarity below zero is no better than one of zero.
        """
        quality, is_text = results[ExplanationQuality], results.run.data.kind in ("text", "tokens")
        left_out = ("axiomatic", "randomisation", *["complexity"] * is_text)
        spreads = {(row["explainer"], row["metric"]): row["std"] or 0 for row in quality.summary}
        groups: dict[tuple[str, str], list[Row]] = {}
        for row in self.explanation_groups:
            about = quality.about[row["metric"]]
            if row["mean"] is None or about.logs_gain or about.category in left_out:
                continue
            groups.setdefault((row["attribute"], f"explanation_gap/{row['metric']}/{row['explainer']}"), []).append(row)
        for row in self.explanation_gaps:
            ranked = sorted(groups.get((row["attribute"], row["metric"]), ()), key=lambda group: group["mean"])
            if len(ranked) > 1:
                # Small groups may take no part in the gap, so its two groups are found by their distance.
                pairs = itertools.combinations(ranked, 2)
                low, high = min(pairs, key=lambda pair: abs(pair[1]["mean"] - pair[0]["mean"] - row["value"]))
                spread, largest = spreads[low["explainer"], low["metric"]], max(abs(low["mean"]), abs(high["mean"]))
                worse, better = (low, high) if quality.about[low["metric"]].better == "higher" else (high, low)
                yield QualityGap(row, worse, better, max(_SPREADS * spread, _SHARE * largest, _NEGLIGIBLE))

    def clear(self) -> list[Row]:
        """The gaps that are significant, allowing for their number."""
        rows = [row for row in self.explanation_gaps if row["p_value"] is not None]
        corrected = holm([_p_value(row) for row in rows])
        return [row for row, p_value in zip(rows, corrected) if p_value < ALPHA and row["value"] > _ROUNDING]


def _p_value(row: Row) -> float:
    """The least p-value that shuffles can give would not survive many tests, so below it the interval takes over."""
    if row["p_value"] > 1 / DRAWS or not row["ci_low"] or row["ci_low"] >= row["value"]:
        return row["p_value"]
    return min(row["p_value"], math.erfc(1.96 * row["value"] / (row["value"] - row["ci_low"]) / math.sqrt(2)))


def _without_problems(name: str, gaps: list[QualityGap]) -> Finding:
    if not gaps:
        claim = f"By {name}, explanations were not compared between groups."
        return Finding("explanation_gap", "unchecked", name, claim, "It needs two groups of `min_group_size` rows.")
    doubts = [gap for gap in gaps if gap.row["value"] + gap.reach > gap.matters]
    if not doubts:
        return Finding(
            "explanation_gap", "ok", name, f"By {name}, the explanations serve the groups alike.", str(gaps[0])
        )
    gap = doubts[0]
    distance = gap.row["value"] / 2 if gap.size >= 1 else max(gap.matters - gap.row["value"], gap.matters / 4)
    needed = rows_to_settle(min(gap.worse["n"], gap.better["n"]), gap.reach, distance, "samples of each group")
    claim = f"By {name}, there are too few samples to tell whether the explanations serve the groups alike."
    return Finding("explanation_gap", "unclear", name, claim, f"{gap} {needed} Raise `max_samples`.", gap.size)
