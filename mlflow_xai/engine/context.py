"""All that an analysis can read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlflow_xai.config import Options
from mlflow_xai.core.errors import Need, Skip
from mlflow_xai.core.progress import OutOfTime
from mlflow_xai.core.results import Row
from mlflow_xai.data.outcomes import Outcomes
from mlflow_xai.data.samples import Samples
from mlflow_xai.engine.catalogue import Wanted
from mlflow_xai.engine.draw import shuffled_rows
from mlflow_xai.engine.job import Job
from mlflow_xai.engine.plan import Plan, unmet
from mlflow_xai.engine.summary import Summary
from mlflow_xai.fairness.attributes import Attribute
from mlflow_xai.fairness.audit import groupings
from mlflow_xai.fairness.buckets import Buckets, Secret
from mlflow_xai.fairness.population import Population
from mlflow_xai.fairness.withholding import exposed
from mlflow_xai.passes.pool import Pool
from mlflow_xai.predictors.model import Model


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
    favorable: tuple[int, ...] | None
    model: Model | Skip
    """The model as a function of its features, or why it has no such form."""
    job: Job | None
    """The fitted model, its inputs, baseline and masks. None for an audit that runs no PyTorch model."""
    summary: Summary | None
    """The scores of the explanations, if any were graded."""
    proxies: list[Row]
    deadline: float | None
    """When `time_budget` runs out, by `time.monotonic`."""
    stopped: bool
    """Whether an error, a signal or `time_budget` has cut the work short."""
    errors: list[BaseException]
    """The errors and signals so far."""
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

    def before_calling_model(self) -> None:
        """Ends the analysis if an error or a signal has stopped the run."""
        if self.errors:
            raise OutOfTime

    def pool(self, need: Need, among: np.ndarray | None = None) -> Pool:
        """Rows of two predicted classes or more, among those marked. Raises `Skip` if there are none."""
        if isinstance(self.model, Skip):
            raise self.model
        reader, options = self.model.reader, self.options
        if skip := unmet(need, self.model, reader, among is not None) or unmet(Need.CLASSES, self.model, reader):
            raise Skip(skip.need, skip.reason, "Read the heatmaps.")
        if reader.lengths is not None:
            raise Skip(need, "It needs rows of one length.", "Cut them to one length, with no padding.")
        self.before_calling_model()
        order = shuffled_rows(self.samples.size, options.seed)
        known = self.outcomes.predicted if self.outcomes.logits is not None and self.counted.all() else None
        pool = Pool.of(self.model, order if among is None else order[among[order]], known, options, self.deadline)
        if len(set(pool.classes)) < 2:
            reason = "The model gives one class to all of these rows, so no decision can be turned."
            raise Skip(Need.DEFINED, reason, "Give rows of several classes.")
        return pool

    def masks(self, pool: Pool) -> Tensor:
        """(rows, positions): true on the object. A row with no mask is all false."""
        assert isinstance(self.model, Model)
        reader, request, masks = self.model.reader, pool.request, self.samples.masks
        if masks is None:
            return torch.zeros(len(request.rows), request.features.count, dtype=torch.bool, device=reader.device)
        masks.check_values(request.rows[masks.present[request.rows]], self.options.mask_values)
        objects = masks.read(request.rows, reader.features.grid, self.options.mask_values, reader.source)
        return request.features.mask(torch.from_numpy(objects).to(reader.device))

    def name_of(self, row: int) -> Any:
        return row if self.samples.ids is None else self.samples.ids[row]
