"""Does the model treat some group worse than another?"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from mlflow_xai.core.results import Analysis, Results, Row
from mlflow_xai.fairness.withholding import WITHHELD

if TYPE_CHECKING:
    from mlflow_xai.engine.context import Context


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

    @property
    def attributes(self) -> list[str]:
        """With their crossings, and without their slices."""
        return list(dict.fromkeys(row["attribute"] for row in self.groups if "slice" not in row))

    def listed(self, attribute: str) -> tuple[list[Row], int]:
        """An attribute's groups that have figures, and the number of rows of data that are withheld."""
        rows = [row for row in self.groups if row["attribute"] == attribute]
        listed = [row for row in rows if row["group"] != WITHHELD]
        return listed, sum(row["n"] for row in rows if row["group"] == WITHHELD)
