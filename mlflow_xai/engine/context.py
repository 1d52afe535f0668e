"""All that an analysis can read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mlflow_xai.config import Options
from mlflow_xai.core.results import Row
from mlflow_xai.data.outcomes import Outcomes
from mlflow_xai.data.samples import Samples
from mlflow_xai.engine.catalogue import Wanted
from mlflow_xai.engine.job import Job
from mlflow_xai.engine.plan import Plan
from mlflow_xai.engine.summary import Summary
from mlflow_xai.fairness.attributes import Attribute
from mlflow_xai.fairness.audit import Population, groupings
from mlflow_xai.fairness.buckets import Buckets, Secret
from mlflow_xai.fairness.withholding import exposed


@dataclass(frozen=True)
class Context:
    options: Options
    wanted: Wanted
    plan: Plan
    samples: Samples
    attributes: list[Attribute]
    outcomes: Outcomes
    """Every row's label and prediction."""
    counted: np.ndarray
    """Whether each row has a weight, and was predicted before the work stopped."""
    class_names: list[Any] | None
    """The classes as they are shown."""
    favorable: int | None
    job: Job | None
    """The fitted model, its inputs, baseline and masks. None for an audit that runs no PyTorch model."""
    summary: Summary | None
    """The scores of the explanations, if any were graded."""
    proxies: list[Row]
    deadline: float | None
    """When `time_budget` runs out, by `time.monotonic`."""
    skipped: list[Row]
    """An analysis adds here what it could not compute, as `Skip.row` gives it."""

    @cached_property
    def audited(self) -> tuple[list[Attribute], Population, np.ndarray]:
        """The attributes and outcomes of the counted rows, and whether each row may be part of a stored figure."""
        samples, options, attributes = self.samples, self.options, self.attributes
        buckets = Buckets.of(Secret.of(samples.targets, samples.sensitive), samples.size, samples.clusters)
        settings = self.favorable, options.min_group_size, options.seed
        population = Population(self.outcomes, samples.weights, samples.clusters, *settings, buckets)
        if not self.counted.all():
            rows = np.flatnonzero(self.counted)
            attributes, population = [each.at(rows) for each in attributes if len(rows)], population.at(rows)
        return attributes, population, ~exposed(groupings(attributes, options.slice_by), self.counted.sum())

    @cached_property
    def reportable(self) -> Population:
        """The counted rows, less those of tiny groups that a figure of all rows would give away."""
        _, population, usable = self.audited
        return population if usable.all() else population.at(np.flatnonzero(usable))
