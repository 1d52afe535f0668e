"""Does the model treat some group worse than another?"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from mlflow_xai.core.findings import MODEL, Finding, rows_to_settle
from mlflow_xai.core.results import Analysis, Results, Row
from mlflow_xai.core.statistics import wilson
from mlflow_xai.core.wording import percent
from mlflow_xai.fairness.findings import GAP, all_pairs, harms, rates_of, without_harms
from mlflow_xai.fairness.withholding import FEWEST_ROWS, WITHHELD

if TYPE_CHECKING:
    from mlflow_xai.engine.context import Context

_FALSE_ALARMS = 0.03
"""The share of fair models that may get a problem. It leaves room below 5%, since the tests are approximate."""


@dataclass(frozen=True)
class Fairness(Analysis):
    position = 30
    tables = (("groups", "attribute group n small"),)

    fairness: list[Row] = field(default_factory=list)
    """The gaps."""
    groups: list[Row] = field(default_factory=list)
    buckets: list[Row] = field(default_factory=list)
    subgroup: Row | None = None
    """What AIF360's scan found."""

    @classmethod
    def run(cls, context: Context) -> Self:
        from mlflow_xai.engine.groups import audited

        tables, subgroup = audited(context)
        context.skipped.extend(tables.skipped)
        return cls(tables.fairness, tables.groups, tables.buckets, subgroup)

    def metrics(self, results: Results) -> dict[str, float | None]:
        return {row["key"].removeprefix(results.run.metric_prefix): row["value"] for row in self.fairness}

    def findings(self, results: Results) -> Iterator[Finding]:
        options, positive = results.run.options, results.run.data.positive_class
        tables = {row["attribute"]: row for row in self.groups}
        alpha, favorable = (
            _FALSE_ALARMS / (len(tables) + bool(self.subgroup) or 1),
            options["favorable_label"] is not None,
        )
        if not tables:
            why = (
                "No row was predicted."
                if results.partial and any(part.startswith("sensitive/") for part in results.run.data.parts)
                else "Give each row's group in `sensitive`."
            )
            yield Finding("fairness", "unchecked", MODEL, "Fairness was not checked.", why)
        subjects = set()
        for name, row in tables.items():
            groups, withheld = self.listed(name)
            # Format version 1 has the figures of groups that are now withheld.
            withheld += sum(group["n"] for group in groups if group["n"] < FEWEST_ROWS)
            groups = [group for group in groups if group["n"] >= FEWEST_ROWS]
            tested = all_pairs(groups, rates_of(groups, positive, favorable), alpha)
            found = list(harms(row.get("of", name), tested, options["privileged"].get(row.get("of", name))))
            if "slice" not in row:
                subjects |= {finding.subject for finding in found}
                yield from found or [without_harms(name, tested, withheld, favorable)]
                continue
            within = f"{options['slice_by']}={row['slice']}"
            for finding in (finding for finding in found if finding.subject not in subjects):
                claim = f"{finding.claim.removesuffix('.')}, where {options['slice_by']} is “{row['slice']}”."
                yield replace(finding, subject=f"{finding.subject} | {within}", claim=claim)
        if self.subgroup:
            yield _of_subgroup(self.subgroup, results.run.data.rows, alpha)

    @property
    def attributes(self) -> list[str]:
        """With their crossings, and without their slices."""
        return list(dict.fromkeys(row["attribute"] for row in self.groups if "slice" not in row))

    def listed(self, attribute: str) -> tuple[list[Row], int]:
        """An attribute's groups that have figures, and the number of rows of data that are withheld."""
        rows = [row for row in self.groups if row["attribute"] == attribute]
        listed = [row for row in rows if row["group"] != WITHHELD]
        return listed, sum(row["n"] for row in rows if row["group"] == WITHHELD)


def _of_subgroup(found: Row, rows: int, alpha: float) -> Finding:
    who = " and ".join(f"{name} is {' or '.join(values)}" for name, values in found["subgroup"].items())
    subject = " & ".join(f"{name}={' or '.join(values)}" for name, values in found["subgroup"].items())
    inside, gap = found["error_rate"], found["error_rate"] - found["error_rate_elsewhere"]
    low, high = wilson(inside, found["n"])
    evidence = f"On {found['n']:,} such rows that the search did not see, it errs {percent(inside)} of the time"
    evidence += f" (95% interval {percent(low)} to {percent(high)}), against {percent(inside - gap)} elsewhere."
    if gap >= GAP and found["p_value"] is not None and found["p_value"] < alpha:
        return Finding("fairness", "problem", subject, f"The model errs more often where {who}.", evidence, gap / GAP)
    if gap + high - inside < GAP:
        return Finding("fairness", "ok", subject, "The search found no subgroup with many more errors.", evidence)
    evidence += f" {rows_to_settle(rows, high - inside, max(gap if gap >= GAP else GAP - gap, GAP / 4))}"
    return Finding("fairness", "unclear", subject, f"The model may err more often where {who}.", evidence, gap / GAP)
