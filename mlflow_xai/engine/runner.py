"""One evaluation from start to end: check everything, do the work, and sum it up."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from mlflow_xai import __version__
from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, Need, stopped_by
from mlflow_xai.core.isolation import isolated
from mlflow_xai.core.results import Analysis, DataInfo, Results, Row, RunInfo, digest, plain
from mlflow_xai.data.outcomes import position_of
from mlflow_xai.data.samples import Samples
from mlflow_xai.engine import catalogue, groups, predictions
from mlflow_xai.engine.cache import Cache
from mlflow_xai.engine.cluster import require_ray
from mlflow_xai.engine.context import Context
from mlflow_xai.engine.draw import draw, shuffled_rows
from mlflow_xai.engine.job import Job, Phase
from mlflow_xai.engine.plan import default_explainers, make_plan
from mlflow_xai.engine.redaction import redacted
from mlflow_xai.engine.schedule import Gathered, Schedule
from mlflow_xai.engine.subject import Subject, choose_device, find_codes, is_torch, with_model, without_model
from mlflow_xai.engine.summary import Summary
from mlflow_xai.fairness.attributes import attributes

_logger = logging.getLogger("mlflow_xai")


def run(
    model: Any, samples: Samples, options: Options, kinds: Sequence[type[Analysis]]
) -> tuple[Results, BaseException | None]:
    """The results of the work that was finished, and the first error or signal, which the caller must raise."""
    with isolated():
        evaluation = Evaluation(model, samples, options)
        gathered = evaluation.work()
        errors = [gathered.error] if gathered.error else []
        context = _despite_a_signal(partial(evaluation.context, gathered), errors)
        found, missing = [], []
        for kind in kinds:
            try:
                analysis = _despite_a_signal(partial(_analysed, kind, context, errors), errors)
            except Exception as error:  # it is raised once the other analyses are saved
                analysis = None
                errors.append(error)
            found.append(analysis or kind())
            missing += [] if analysis else [kind.__name__]
        reasons = [gathered.partial, missing and f"{stopped_by(errors[0])}, without {', '.join(missing)}."]
        info = evaluation.describe(context, gathered, " ".join(map(str, filter(None, reasons))) or None)
    scores, pictures = (context.summary.scores, context.summary.pictures) if context.summary else ({}, {})
    return Results(info, found, scores, pictures), next(iter(errors), None)


def _despite_a_signal[T](step: Callable[[], T], errors: list[BaseException]) -> T:
    """The first Ctrl-C or SIGTERM of a run is noted and the step is taken again. A second one ends the run."""
    try:
        return step()
    except BaseException as error:
        if isinstance(error, Exception) or not all(isinstance(earlier, Exception) for earlier in errors):
            raise
        errors.append(error)
        return step()


def _analysed(kind: type[Analysis], context: Context, errors: list[BaseException]) -> Analysis | None:
    """It passes through its stored form, so that a fresh result is the same as one that is loaded."""
    if errors and kind.calls_model:
        return None
    analysis = kind.run(context)
    return kind.read(analysis.stored(), analysis.images)


def class_names(model: Any) -> list[Any] | None:
    """A Hugging Face model's own names for its classes."""
    names = getattr(getattr(getattr(model, "model", model), "config", None), "id2label", None)
    return [names[position] for position in sorted(names)] if isinstance(names, dict) else None


class Evaluation:
    def __init__(self, model: Any, samples: Samples, options: Options) -> None:
        """Refuses all bad input, before any long work."""
        self.deadline = options.time_budget and time.monotonic() + options.time_budget
        self.options, self.wanted = options, catalogue.choose_metrics(options)
        choices = [catalogue.choose_explainer(label, given) for label, given in (options.explainers or {}).items()]
        self.samples = samples
        self.attributes = attributes(samples.sensitive, options)
        remote = bool(options.workers or options.ray_address) and require_ray()
        device = torch.device("cpu") if remote else choose_device(options.device)

        self.subject: Subject | None = None
        if is_torch(model):
            self.subject = with_model(model, samples, options, device, predictions.suggested_width(samples, options))
        elif samples.attributions:
            self.subject = without_model(samples, options, device)
        elif model is None and samples.predictions is None and not (self.attributes and samples.targets is not None):
            raise InputError("There is nothing to evaluate. Give a model, or data with attributions or predictions.")
        network = self.subject and self.subject.model
        if model is None or network or samples.predictions is not None:
            self.outcomes = predictions.labelled(
                samples, options, network.width if network else None, class_names(model)
            )
        else:
            self.outcomes = predictions.foreign(model, samples, options)
        own_names = class_names(model) if options.task == "classification" and not options.classes else None
        self.shown_classes = own_names if len(own_names or ()) > 1 else self.outcomes.classes
        self.favorable = None
        if options.favorable_label is not None and self.outcomes.classes:
            self.favorable = position_of(options.favorable_label, self.outcomes.classes, "favorable_label")

        if self.subject and self.wanted.explanation:
            find_codes(self.subject, options)
        if options.explainers is None and (model is not None or samples.inputs is not None):
            choices = default_explainers(self.subject, samples)
        self.plan = make_plan(self.subject, samples, choices, self.wanted.explanation, options)
        self.proxies: list[Row] = []
        self.job = self.subject and self._job(self.subject)
        self.notes = self.subject.notes if self.subject else []
        for note in self.notes:
            _logger.warning(note)

    def _job(self, subject: Subject) -> Job:
        samples, options, plan = self.samples, self.options, self.plan
        order = shuffled_rows(samples.size, options.seed)
        localised = [Need.MASKS in plan.metrics[name].needs for _, name in plan.tasks]
        masks = samples.masks if plan.tasks and subject.features.kind != "text" else None
        drawn = draw(
            order, masks.present if masks and any(localised) else None, all(localised), self.attributes, options
        )
        self.phases: dict[Phase, np.ndarray] = {}
        if subject.model and samples.predictions is None and (samples.targets is not None or self.attributes):
            self.phases["predict"] = order
        watched: dict[Any, list[int]] = {}
        if plan.tasks:
            self.phases |= {"main": drawn.main, "masked": drawn.masked, "top_up": drawn.top_up}
            watched, self.proxies = groups.telling_features(subject, self.attributes, order)
        if masks:
            rows = np.concatenate([drawn.main, drawn.masked, drawn.top_up])
            masks.check_values(rows[masks.present[rows]], options.mask_values)
            for some in subject.batches(rows[: 1 if masks.stack else None], 64):
                masks.read(some, subject.features.grid, options.mask_values, subject.source)
        targets = predictions.explained_classes(self.outcomes, options, samples.size) if subject.model else None
        if subject.model:
            _ = subject.model.fast  # built here, where the graph of an exported model is still at hand
        removed = subject.baseline(options.baseline if subject.model else "mean")
        return Job(subject, plan, options, removed, masks, targets, drawn.main[: options.heatmaps], watched)

    def work(self) -> Gathered:
        if not self.job:
            return Gathered()
        stored = Cache(self.options.cache_dir, self.job, self.samples.digest) if self.options.cache_dir else None
        return Schedule(self.job, self.phases, stored, self.deadline or None).run()

    def context(self, gathered: Gathered) -> Context:
        samples, outcomes = self.samples, self.outcomes
        counted = np.ones(samples.size, dtype=bool) if samples.weights is None else samples.weights > 0
        if self.job and "predict" in self.phases:
            rows, found = gathered.rows("predict"), gathered.values(("scores",), "predict")
            counted &= np.bincount(rows, minlength=samples.size) > 0
            if len(rows):
                scores = np.zeros((samples.size, found.shape[1]), found.dtype)
                scores[rows] = found
                outcomes = predictions.with_logits(outcomes, scores, self.options)
        return Context(
            options=self.options,
            wanted=self.wanted,
            plan=self.plan,
            samples=samples,
            attributes=self.attributes,
            outcomes=outcomes,
            counted=counted,
            class_names=self.shown_classes,
            favorable=self.favorable,
            job=self.job or None,
            summary=Summary(self.job, gathered, samples) if self.job and self.plan.tasks else None,
            proxies=self.proxies,
            deadline=self.deadline or None,
            skipped=list(self.plan.skipped),
        )

    def describe(self, context: Context, gathered: Gathered, why_partial: str | None) -> RunInfo:
        samples, classes, positive = self.samples, context.outcomes.classes, context.audited[1].positive
        data = DataInfo(
            name=samples.name,
            digest=samples.digest,
            parts=samples.digests,
            rows=samples.size,
            columns=None if samples.frame is None else digest([f"{name!r}" for name in samples.frame]),
            explained=len(gathered.rows("main")),
            kind=self.subject.features.kind if self.subject else None,
            positive_class=plain(classes[positive]) if classes and positive is not None else None,
        )
        options = plain(redacted(self._resolved(), samples, self.attributes, self.subject))
        # An analysis that was interrupted and taken again may have listed a skip twice.
        skipped = list({repr(row): row for row in context.skipped}.values())
        return RunInfo(why_partial, list(self.notes), data, _versions(), options, skipped)

    def _resolved(self) -> Row:
        """Every option, with the explainers and the metrics spelled out."""
        wanted, options = self.wanted, self.options
        metrics = {name: metric.parameters for name, metric in wanted.explanation.items()}
        return dict(options) | {
            "explainers": {choice.label: choice.as_option() for choice in self.plan.choices},
            "metrics": metrics | {name: {} for name in wanted.fairness} | wanted.aif360,
            "image": options.image and dict(options.image),
        }


@cache
def _versions() -> dict[str, str]:
    return {"mlflow-xai": __version__} | {name: version(name) for name in ("mlflow", "torch", "captum", "numpy")}
