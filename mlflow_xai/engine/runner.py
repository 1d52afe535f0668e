"""One evaluation from start to end: check everything, do the work, and sum it up."""

import logging
import re
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.metadata import version
from typing import Any

import numpy as np

from mlflow_xai import __version__
from mlflow_xai.config import Options
from mlflow_xai.core.errors import Need, stopped_by
from mlflow_xai.core.isolation import isolated
from mlflow_xai.core.progress import OutOfTime
from mlflow_xai.core.results import Analysis, DataInfo, Results, Row, RunInfo, digest, plain
from mlflow_xai.data import labels
from mlflow_xai.data.outcomes import favorable_positions
from mlflow_xai.data.samples import Samples
from mlflow_xai.engine import catalogue, groups
from mlflow_xai.engine.cache import Cache
from mlflow_xai.engine.context import Context
from mlflow_xai.engine.draw import draw, shuffled_rows
from mlflow_xai.engine.job import Job, Phase
from mlflow_xai.engine.pictures import named_rows
from mlflow_xai.engine.preparation import Prepared, prepare
from mlflow_xai.engine.redaction import redacted
from mlflow_xai.engine.row_counts import MOST_ROWS, row_counts
from mlflow_xai.engine.schedule import FinishedWork, Schedule
from mlflow_xai.engine.summary import Summary
from mlflow_xai.fairness.attributes import attributes
from mlflow_xai.predictors.model import Model
from mlflow_xai.predictors.module import with_own_task

_logger = logging.getLogger("mlflow_xai")


def run(
    model: Any, samples: Samples, options: Options, kinds: Sequence[type[Analysis]]
) -> tuple[Results, BaseException | None]:
    """The results of the work that was finished, and the first error or signal, which the caller must raise."""
    with isolated():
        evaluation = Evaluation(model, samples, with_own_task(model, options))
        finished = evaluation.work()
        errors = [finished.error] if finished.error else []
        context = _despite_a_signal(partial(evaluation.context, finished, errors), errors)
        found, missing = [], []
        for kind in kinds:
            try:
                analysis = _despite_a_signal(partial(_analysed, kind, context), errors)
            except OutOfTime:
                analysis = None
            except Exception as error:  # it is raised once the other analyses are saved
                analysis = None
                errors.append(error)
            found.append(analysis or kind())
            missing += [] if analysis else [re.sub("(?<=.)(?=[A-Z])", " ", kind.__name__).lower()]
        why_partial = finished.partial
        if missing:
            why_partial = why_partial or f"{stopped_by(errors[0]) if errors else 'Stopped by `time_budget`'}."
            why_partial += f" Left out: {', '.join(missing)}."
        info = evaluation.describe(context, finished, why_partial)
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


def _analysed(kind: type[Analysis], context: Context) -> Analysis:
    """It passes through its stored form, so that a fresh result is the same as one that is loaded."""
    analysis = kind.run(context)
    return kind.read(analysis.stored(), analysis.images)


class Evaluation:
    def __init__(self, model: Any, samples: Samples, options: Options) -> None:
        """Refuses all bad input, before any long work."""
        self.deadline = options.time_budget and time.monotonic() + options.time_budget
        self.options, self.wanted = options, catalogue.choose_metrics(options)
        self.samples = samples
        self.model_class = None if model is None else type(model).__name__
        named_rows(samples, options.show)
        self.attributes = attributes(samples.sensitive, options)
        prepared = prepare(model, samples, options, self.wanted)
        self.outcomes, self.plan, self.reader = prepared.outcomes, prepared.plan, prepared.reader
        self.model = prepared.model
        own_names = prepared.predictor.class_names if options.task == "classification" and not options.classes else None
        self.shown_classes = own_names if len(own_names or ()) > 1 else self.outcomes.classes
        self.favorable = favorable_positions(options.favorable_label, self.outcomes.classes)

        self.proxies: list[Row] = []
        self.job = self._job(prepared)
        self.notes = list(prepared.predictor.notes)
        for note in self.notes:
            _logger.warning(note)

    def _job(self, prepared: Prepared) -> Job:
        samples, options, plan, reader = self.samples, self.options, self.plan, self.reader
        model = prepared.model if isinstance(prepared.model, Model) else None
        masks = samples.masks if reader and plan.tasks and reader.features.offers(Need.MASKS) else None
        most, fewer = options.max_samples, dict[tuple[str, str], int]()
        if most == "auto":
            most, fewer = row_counts(plan, model) if model and plan.tasks else (MOST_ROWS, {})
        unknown = prepared.predictor.width and self.outcomes.predicted is None
        predicts = unknown and (samples.targets is not None or self.attributes)
        order = shuffled_rows(samples.size if predicts or plan.tasks else 0, options.seed)
        self.phases: dict[Phase, np.ndarray] = {"predict": order} if predicts else {}
        main, watched = order[:0], dict[Any, list[int]]()
        if reader and plan.tasks:
            localised = [Need.MASKS in plan.metrics[name].needs for _, name in plan.tasks]
            present = masks.present if masks and any(localised) else None
            main, masked, top_up = draw(order, present, all(localised), self.attributes, most, options)
            self.phases |= {"main": main, "masked": masked, "top_up": top_up}
            watched, self.proxies = groups.features_that_reveal(reader, self.attributes, order)
            if masks:
                rows = np.concatenate([main, masked, top_up])
                masks.check_values(rows[masks.present[rows]], options.mask_values)
                for some in reader.batches(rows[: 1 if masks.stack else None], 64):
                    masks.read(some, reader.features.grid, options.mask_values, reader.source)
        targets = labels.explained_classes(self.outcomes, options, samples.size) if prepared.predictor.width else None
        removed = reader.baseline(options.baseline if model else "mean") if reader else None
        shown = main[: options.heatmaps]
        return Job(
            prepared.predictor,
            model,
            reader,
            samples.size,
            plan,
            options,
            removed,
            masks,
            targets,
            shown,
            watched,
            {task: main[:count] for task, count in fewer.items()},
        )

    def work(self) -> FinishedWork:
        if not self.phases:
            return FinishedWork()
        stored = Cache(self.options.cache_dir, self.job, self.samples.digest) if self.options.cache_dir else None
        return Schedule(self.job, self.phases, stored, self.deadline or None).run()

    def context(self, finished: FinishedWork, errors: list[BaseException]) -> Context:
        samples, outcomes = self.samples, self.outcomes
        counted = np.ones(samples.size, dtype=bool) if samples.weights is None else samples.weights > 0
        if "predict" in self.phases:
            rows, found = finished.rows("predict"), finished.values(("scores",), "predict")
            counted &= np.bincount(rows, minlength=samples.size) > 0
            if len(rows):
                scores = np.zeros((samples.size, found.shape[1]), found.dtype)
                scores[rows] = found
                outcomes = labels.with_logits(outcomes, scores, self.options)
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
            model=self.model,
            job=self.job,
            summary=Summary(self.job, finished, samples) if self.plan.tasks else None,
            proxies=self.proxies,
            deadline=self.deadline or None,
            stopped=bool(finished.partial or finished.error),
            errors=errors,
            skipped=list(self.plan.skipped),
        )

    def describe(self, context: Context, finished: FinishedWork, why_partial: str | None) -> RunInfo:
        samples, classes, positive = self.samples, context.outcomes.classes, context.audited[1].positive
        counted = [classes[place] for place in positive or ()] if classes else []
        data = DataInfo(
            name=samples.name,
            digest=samples.digest,
            parts=samples.digests,
            rows=samples.size,
            columns=None if samples.frame is None else digest([f"{name!r}" for name in samples.frame]),
            explained=len(finished.rows("main")),
            kind=self.reader.features.kind if self.reader else None,
            roles=self.reader.features.roles() if self.reader else None,
            positive_class=plain(counted[0]) if len(counted) == 1 else " or ".join(map(str, counted)) or None,
        )
        options = plain(redacted(self._resolved(), samples, self.attributes, self.reader))
        # An analysis that was interrupted and taken again may have listed a skip twice.
        skipped = list({repr(row): row for row in context.skipped}.values())
        return RunInfo(why_partial, list(self.notes), data, _versions(), options, skipped, self.model_class)

    def _resolved(self) -> Row:
        """Every option, with the explainers and the metrics spelled out."""
        wanted, options = self.wanted, self.options
        metrics = {name: metric.parameters for name, metric in wanted.explanation.items()}
        return dict(options) | {
            "explainers": {choice.label: choice.as_option() for choice in self.plan.choices},
            "metrics": metrics | {name: {} for name in [*wanted.fairness, *wanted.searches]} | wanted.aif360,
            "patch": self.reader.features.patch(options.patch) if self.reader else options.patch,
            "image": options.image and dict(options.image),
        }


@cache
def _versions() -> dict[str, str]:
    return {"mlflow-xai": __version__} | {name: version(name) for name in ("mlflow", "torch", "captum", "numpy")}
