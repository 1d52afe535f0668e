"""The work on one batch of rows. A job holds all that it needs, so it can be sent to a worker."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlflow_xai.config import Options
from mlflow_xai.core import overlap
from mlflow_xai.core.errors import InputError, Need
from mlflow_xai.core.picture import Picture
from mlflow_xai.data.masks import Masks
from mlflow_xai.engine import pictures
from mlflow_xai.engine.plan import Plan
from mlflow_xai.explainers.request import Request
from mlflow_xai.inputs.baseline import Baseline
from mlflow_xai.inputs.reader import Reader
from mlflow_xai.metrics.registry import Curve
from mlflow_xai.passes.batch import Batch, Explanation
from mlflow_xai.predictors.model import Model, rows_agree
from mlflow_xai.predictors.predictor import Predictor

type Phase = Literal["predict", "main", "masked", "top_up"]
type Key = tuple[str, ...]
POOLED_METRICS = {"relevance_rank_accuracy": overlap.rank_accuracy, "relevance_mass_accuracy": overlap.mass_accuracy}
_COMMON_SHARES = np.linspace(0, 1, 21)
"""Where the curves of rows of different lengths are averaged."""


class Work(NamedTuple):
    phase: Phase
    rows: np.ndarray
    scores: np.ndarray | None = None
    """The model's scores for those rows, if they are known."""


@dataclass
class FinishedBatch:
    phase: Phase
    rows: np.ndarray
    values: dict[Key, np.ndarray] = field(default_factory=dict)
    """For each row."""
    totals: dict[Key, np.ndarray] = field(default_factory=dict)
    """Sums over the rows, with the number of rows in each as the last entry."""
    pictures: dict[int, list[Picture]] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    predictor: Predictor
    model: Model | None
    reader: Any
    """A `Reader`, unless nothing is explained."""
    size: int
    plan: Plan
    options: Options
    removed: Baseline | None
    masks: Masks | None
    targets: np.ndarray | None
    shown: np.ndarray
    """The rows that are drawn as heatmaps whatever their scores."""
    watched: dict[Key, list[int]]
    """(kind, attribute) to the features whose share of the attribution is kept."""
    only_on: dict[tuple[str, str], np.ndarray]
    """The tasks that get only the first few rows, with those rows."""

    def tasks(self, phase: Phase, rows: np.ndarray | None = None) -> list[tuple[str, str]]:
        """The tasks of that phase, or those of them that these rows get."""
        if phase == "masked":
            return [task for task in self.plan.tasks if Need.MASKS in self.plan.metrics[task[1]].needs]
        tasks = [] if phase == "predict" else self.plan.tasks
        tasks = [task for task in tasks if rows is None or task not in self.only_on or rows[0] in self.only_on[task]]
        return [task for task in tasks if phase == "main" or task[0] not in self.plan.controls]

    def stretches(self, phase: Phase, rows: np.ndarray) -> list[np.ndarray]:
        """The rows, cut wherever their tasks change."""
        if phase == "predict" or not self.only_on:
            return [rows]
        tasks = np.sum([np.isin(rows, given) for given in self.only_on.values()], axis=0)
        return np.split(rows, np.flatnonzero(np.diff(tasks)) + 1)

    def to(self, device: torch.device) -> Job:
        model = self.model and self.model.to(device)
        reader: Reader | None = model.reader if model else self.reader and self.reader.to(device)
        return replace(self, predictor=self.predictor.to(device), model=model, reader=reader)

    def run(self, work: Work) -> list[FinishedBatch]:
        """The work's results. When the device runs out of memory, passes and batches are halved until they fit."""
        try:
            if work.phase == "predict":
                return [FinishedBatch(work.phase, work.rows, {("scores",): _host(self.predictor.predict(work.rows))})]
            return [self._explain(work)]
        except torch.OutOfMemoryError:
            counter = self.predictor.counter
            if not (counter and counter.halve()) and len(work.rows) == 1:
                raise
        halves = np.array_split(np.arange(len(work.rows)), min(2, len(work.rows)))
        parts = [
            Work(work.phase, work.rows[half], None if work.scores is None else work.scores[half]) for half in halves
        ]
        return [done for part in parts for done in self.run(part)]

    def batch(self, work: Work) -> Batch:
        reader, options, rows = self.reader, self.options, work.rows
        request, masks = Request.of(self.model, reader, rows, options.seed), None
        request, scores = (
            self._scored(request, work) if self.model else (request, request.inputs.new_zeros(len(rows), 0))
        )
        if self.masks is not None:
            objects = self.masks.read(rows, reader.features.grid, options.mask_values, reader.source)
            masks = request.features.mask(torch.from_numpy(objects).to(reader.device))
        again = {
            label
            for label, name in self.tasks(work.phase, work.rows)
            if Need.EXPLAINER in self.plan.metrics[name].needs
        }
        rerun = [explainer for label, explainer in self.plan.explainers.items() if label in again]
        pooling = overlap.DEFAULT_POOLING if options.pooling == "all" else options.pooling
        assert self.removed is not None
        return Batch(
            request, scores, masks, self.removed, pooling, options.relevance, options.patch, options.precision, rerun
        )

    def _scored(self, request: Request, work: Work) -> tuple[Request, Tensor]:
        """The request with its targets, and the scores of its inputs: NaN where they are not the model's own."""
        model, known = request.model, None if work.scores is None else torch.from_numpy(work.scores).to(request.inputs)
        if known is None and model.stands_in:
            known = self.predictor.predict(work.rows).to(request.inputs)

        def choose(scores: Tensor) -> Tensor:
            if self.targets is None:
                return model.predicted(scores if known is None else known)
            return torch.from_numpy(self.targets[work.rows]).to(request.target)

        metrics = {
            name for label, name in self.tasks(work.phase, work.rows) if self.plan.explainers[label].method.at_inputs
        }
        if metrics and not model.embeddings and len(work.rows) <= request.pass_rows:
            request, scores = request.with_gradient(choose, other="random_logit" in metrics)
        else:
            scores = request.scores(request.inputs)
            request = replace(request, target=choose(scores))
        if known is not None and model.stands_in:
            scores = scores.masked_fill(~rows_agree(scores, known.to(scores))[:, None], torch.nan)
        return request, scores

    def _explain(self, work: Work) -> FinishedBatch:
        batch, done = self.batch(work), FinishedBatch(work.phase, work.rows)
        try:
            tasks = self.tasks(work.phase, work.rows)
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

    def _grade(self, batch: Batch, explanation: Explanation, name: str, done: FinishedBatch) -> None:
        metric, label = self.plan.metrics[name], explanation.explainer.label
        found: Any = metric.function(batch, explanation, **metric.parameters)
        scores = torch.as_tensor(found.scores if isinstance(found, Curve) else found).detach()
        if scores.shape != (len(done.rows),):
            raise InputError(
                f"The metric {name!r} gave shape {tuple(scores.shape)} for {len(done.rows)} rows. Give one score a row."
            )
        undefined = explanation.blank | batch.scores.isnan().any(1) | ~scores.to(explanation.blank.device).isfinite()
        if Need.MASKS in metric.needs and batch.masks is not None:
            undefined = undefined | ~batch.masks.any(1)
        kept = ~_host(undefined)
        done.values["score", label, name] = np.where(kept, _host(scores).astype(float), np.nan)
        if isinstance(found, Curve) and done.phase == "main":
            shares, heights = found.shares, _host(found.heights)[kept].sum(0, dtype=float)
            if self.reader.lengths is not None:
                shares, heights = _COMMON_SHARES, np.interp(_COMMON_SHARES, shares, heights)
            done.totals["curve", label, name] = np.concatenate([shares * kept.sum(), heights, [kept.sum()]])

    def _describe(self, batch: Batch, explanation: Explanation, done: FinishedBatch) -> None:
        """What is kept of an explanation besides its scores."""
        label = explanation.explainer.label
        done.values["blank", label] = blank = _host(explanation.blank)
        if self.options.pooling == "all" and batch.masks is not None:
            for pooling in overlap.POOLINGS:
                for name, formula in POOLED_METRICS.items():
                    done.values["pooled", label, name, pooling] = _host(
                        formula(explanation.pooled(pooling), batch.masks)
                    )
        if batch.features.tabular and done.phase == "main":
            sizes = _host(explanation.relevance.abs())
            with np.errstate(invalid="ignore"):
                shares = sizes / sizes.sum(1, keepdims=True)
            done.totals["importance", label] = np.append(np.nansum(shares, 0, dtype=float), (~blank).sum())
            for key, features in self.watched.items():
                done.values["share", label, *key] = shares[:, features].sum(1, dtype=float)

    def _picture(self, batch: Batch, explanations: list[Explanation], done: FinishedBatch) -> None:
        if not self.options.heatmaps or not explanations:
            return
        lead = pictures.lead_task(self.plan)
        extremes = pictures.extremes(done.values.get(("score", *lead), np.zeros(0)), self.options.heatmaps)
        places = np.union1d(np.concatenate(extremes), np.flatnonzero(np.isin(done.rows, self.shown))).astype(int)
        done.pictures = pictures.of_rows(self.reader, batch, explanations, places)
        done.values["target",] = _host(batch.target)


def _host(values: Tensor) -> np.ndarray:
    """A copy, since a small tensor that is kept pins the large freed blocks around it, and the heap grows."""
    return values.cpu().numpy().copy()
