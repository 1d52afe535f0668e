"""The rows that are audited, and why a figure may not be had from them."""

from dataclasses import dataclass, replace

import numpy as np

from mlflow_xai.core.errors import Need, Skip
from mlflow_xai.data.outcomes import Outcomes
from mlflow_xai.fairness.attributes import Attribute
from mlflow_xai.fairness.buckets import Buckets
from mlflow_xai.fairness.withholding import FEWEST_ROWS, WITHHELD, listed

NO_FAVORABLE_LABEL = Skip(
    Need.FAVORABLE_LABEL,
    "It depends on which outcome is the good one, and that is never guessed.",
    "Set `favorable_label`.",
)
NO_LABELS = Skip(
    Need.LABELS, "It needs both true labels and predictions.", "Give `targets`, and a model or `predictions`."
)


@dataclass(frozen=True)
class Population:
    """The rows that are audited."""

    outcomes: Outcomes
    weights: np.ndarray | None
    clusters: np.ndarray | None
    favorable: tuple[int, ...] | None
    min_group_size: int
    seed: int
    buckets: Buckets

    def at(self, rows: np.ndarray) -> Population:
        weights, clusters = (None if part is None else part[rows] for part in (self.weights, self.clusters))
        buckets = self.buckets.at(rows)
        return replace(self, outcomes=self.outcomes.at(rows), weights=weights, clusters=clusters, buckets=buckets)

    @property
    def positive(self) -> tuple[int, ...] | None:
        """The classes that rates count: the favourable ones, or else the second of two."""
        return (1,) if self.favorable is None and len(self.outcomes.classes or ()) == 2 else self.favorable


def too_few_groups(least: int, remedy: str = "Evaluate more rows") -> Skip:
    return Skip(
        Need.GROUPS,
        f"Too few groups have {max(least, FEWEST_ROWS)} rows or more and a value for the rate.",
        f"{remedy}, merge groups, or lower `min_group_size`.",
    )


def only_listed(attribute: Attribute, population: Population, usable: np.ndarray) -> tuple[Attribute, Population]:
    """Both without the rows that are not usable, and without the groups that are then too small to be named."""
    shown = listed(attribute.codes, None if usable.all() else usable)
    if not shown.all():
        attribute, population = attribute.at(np.flatnonzero(shown)), population.at(np.flatnonzero(shown))
    return replace(attribute, groups=group_names(attribute)), population


def group_names(attribute: Attribute) -> list[str]:
    """A group of the user's own that is called `withheld` must not pass for ours."""
    return [f"{name} (as given)" if name == WITHHELD else name for name in attribute.groups]
