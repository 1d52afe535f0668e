"""The work on one batch of rows. A job holds all that it needs, so it can be sent to a worker."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlflow_xai.config import Options
from mlflow_xai.core import overlap
from mlflow_xai.core.errors import InputError, Need
from mlflow_xai.core.results import Picture
from mlflow_xai.data.masks import Masks
from mlflow_xai.data.profile import Baseline
from mlflow_xai.engine import showcase
from mlflow_xai.engine.plan import Plan, trial
from mlflow_xai.engine.subject import Subject
from mlflow_xai.explainers.query import Query
from mlflow_xai.metrics.registry import Curve
from mlflow_xai.passes.batch import Batch, Explanation

type Phase = Literal["predict", "main", "masked", "top_up"]
type Key = tuple[str, ...]
POOLED_METRICS = {"relevance_rank_accuracy": overlap.rank_accuracy, "relevance_mass_accuracy": overlap.mass_accuracy}
_TEXT_SHARES = np.linspace(0, 1, 21)


class Work(NamedTuple):
    phase: Phase
    rows: np.ndarray
    scores: np.ndarray | None = None
    """The model's scores for those rows, if they are known."""


@dataclass
class Done:
    phase: Phase
    rows: np.ndarray
    values: dict[Key, np.ndarray] = field(default_factory=dict)
    """For each row."""
    totals: dict[Key, np.ndarray] = field(default_factory=dict)
    """Sums over the rows, with the number of rows in each as the last entry."""
    pictures: dict[int, list[Picture]] = field(default_factory=dict)


@dataclass
class Job:
    subject: Subject
    plan: Plan
    options: Options
    removed: Baseline
    masks: Masks | None
    targets: np.ndarray | None
    shown: np.ndarray
    """The rows that are drawn as heatmaps whatever their scores."""
    watched: dict[Key, list[int]]
    """(kind, attribute) to the features whose share of the attribution is kept."""

    def tasks(self, phase: Phase) -> list[tuple[str, str]]:
        if phase == "masked":
            return [task for task in self.plan.tasks if Need.MASKS in self.plan.metrics[task[1]].needs]
        tasks = [] if phase == "predict" else self.plan.tasks
        return [task for task in tasks if phase == "main" or task[0] not in self.plan.controls]

    def to(self, device: torch.device) -> Job:
        moved = {
            label: replace(e, baseline=e.baseline and e.baseline.to(device))
            for label, e in self.plan.explainers.items()
        }
        plan = replace(self.plan, explainers=moved)
        return replace(self, subject=self.subject.to(device), plan=plan, removed=self.removed.to(device))

    def run(self, work: Work) -> list[Done]:
        """The work's results. When the device runs out of memory, passes and batches are halved until they fit."""
        model = self.subject.model
        try:
            return [self._run(work)]
        except torch.OutOfMemoryError:
            if model is None or (len(work.rows) == 1 and model.pass_rows(model.probe) == 1):
                raise
        meter = model.plain.meter
        meter.budget = int(model.pass_rows(model.probe) * model.footprint * model.probe[0].numel()) // 2
        halves = np.array_split(np.arange(len(work.rows)), min(2, len(work.rows)))
        parts = [
            Work(work.phase, work.rows[half], None if work.scores is None else work.scores[half]) for half in halves
        ]
        return [done for part in parts for done in self.run(part)]

    def batch(self, work: Work) -> Batch:
        subject, options, rows = self.subject, self.options, work.rows
        query, masks = trial(subject, options.seed, rows), None
        query, scores = self._scored(query, work) if subject.model else (query, query.inputs.new_zeros(len(rows), 0))
        if self.masks is not None and work.phase != "predict":
            masks = torch.from_numpy(self.masks.read(rows, query.features.grid, options.mask_values, subject.source))
            masks = masks.to(subject.device).flatten(1)
            masks = query.features.total(masks.float()) > 0 if query.features.kind == "table" else masks
        again = {label for label, name in self.tasks(work.phase) if Need.EXPLAINER in self.plan.metrics[name].needs}
        rerun = [explainer for label, explainer in self.plan.explainers.items() if label in again]
        pooling = overlap.DEFAULT_POOLING if options.pooling == "all" else options.pooling
        return Batch(query, scores, masks, self.removed, pooling, options.relevance, rerun)

    def _scored(self, query: Query, work: Work) -> tuple[Query, Tensor]:
        """The query with its targets, and the scores of its inputs."""
        model, known = query.model, None if work.scores is None else torch.from_numpy(work.scores).to(query.inputs)

        def choose(scores: Tensor) -> Tensor:
            if self.targets is None:
                return model.predicted(scores if known is None else known)
            return torch.from_numpy(self.targets[work.rows]).to(query.target)

        metrics = {name for label, name in self.tasks(work.phase) if self.plan.explainers[label].method.at_inputs}
        if metrics and not model.embedded and len(work.rows) <= query.pass_rows:
            return query.traced(choose, other="random_logit" in metrics)
        scores = model.scores(query.inputs) if known is None else known
        return replace(query, target=choose(scores)), scores

    def _run(self, work: Work) -> Done:
        batch, done = self.batch(work), Done(work.phase, work.rows)
        try:
            if work.phase == "predict":
                done.values["scores",] = _host(batch.scores)
                return done
            tasks = self.tasks(work.phase)
            for label, name in tasks:
                self._grade(batch, batch.explanation(self.plan.explainers[label]), name, done)
            own = [label for label in dict(tasks) if label not in self.plan.controls]
            explanations = [batch.explanation(self.plan.explainers[label]) for label in own]
            if work.phase != "top_up":
                for explanation in explanations:
                    self._describe(batch, explanation, done)
                self._picture(batch, explanations, done)
            return done
        finally:
            batch.forget()  # it and its explanations refer to each other, and would wait for the collector

    def _grade(self, batch: Batch, explanation: Explanation, name: str, done: Done) -> None:
        metric, label = self.plan.metrics[name], explanation.explainer.label
        found: Any = metric.function(batch, explanation, **metric.parameters)
        scores = torch.as_tensor(found.scores if isinstance(found, Curve) else found).detach()
        if scores.shape != (len(done.rows),):
            raise InputError(
                f"The metric {name!r} gave shape {tuple(scores.shape)} for {len(done.rows)} rows. Give one score a row."
            )
        undefined = explanation.blank | ~scores.to(explanation.blank.device).isfinite()
        if Need.MASKS in metric.needs and batch.masks is not None:
            undefined = undefined | ~batch.masks.any(1)
        kept = ~_host(undefined)
        done.values["score", label, name] = np.where(kept, _host(scores).astype(float), np.nan)
        if isinstance(found, Curve) and done.phase == "main":
            shares, heights = found.shares, _host(found.heights)[kept].sum(0, dtype=float)
            if batch.features.kind == "text":
                shares, heights = _TEXT_SHARES, np.interp(_TEXT_SHARES, shares, heights)
            done.totals["curve", label, name] = np.concatenate([shares * kept.sum(), heights, [kept.sum()]])

    def _describe(self, batch: Batch, explanation: Explanation, done: Done) -> None:
        """What is kept of an explanation besides its scores."""
        label = explanation.explainer.label
        done.values["blank", label] = blank = _host(explanation.blank)
        if self.options.pooling == "all" and batch.masks is not None:
            for pooling in overlap.POOLINGS:
                for name, formula in POOLED_METRICS.items():
                    done.values["pooled", label, name, pooling] = _host(
                        formula(explanation.pooled(pooling), batch.masks)
                    )
        if batch.features.kind == "table" and done.phase == "main":
            sizes = _host(explanation.relevance.abs())
            with np.errstate(invalid="ignore"):
                shares = sizes / sizes.sum(1, keepdims=True)
            done.totals["importance", label] = np.append(np.nansum(shares, 0, dtype=float), (~blank).sum())
            for key, features in self.watched.items():
                done.values["share", label, *key] = shares[:, features].sum(1, dtype=float)

    def _picture(self, batch: Batch, explanations: list[Explanation], done: Done) -> None:
        if not self.options.heatmaps or not explanations:
            return
        lead = showcase.lead(self.plan)
        extremes = showcase.extremes(done.values.get(("score", *lead), np.zeros(0)), self.options.heatmaps)
        places = np.union1d(np.concatenate(extremes), np.flatnonzero(np.isin(done.rows, self.shown))).astype(int)
        done.pictures = showcase.pictures(self.subject, batch, explanations, places)
        done.values["target",] = _host(batch.target)


def _host(values: Tensor) -> np.ndarray:
    """A copy, since a small tensor that is kept pins the large freed blocks around it, and the heap grows."""
    return values.cpu().numpy().copy()
