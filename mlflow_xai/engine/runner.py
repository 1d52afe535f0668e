"""One evaluation from start to end: check everything, do the work, and sum it up."""

import logging
import math
import time
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from mlflow_xai import __version__
from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, Need
from mlflow_xai.core.isolation import isolated
from mlflow_xai.core.results import FORMAT_VERSION, Results, Row, digest, plain
from mlflow_xai.data.outcomes import Outcomes, position_of
from mlflow_xai.data.samples import Samples
from mlflow_xai.engine import catalogue, groups, predictions
from mlflow_xai.engine.cache import Cache
from mlflow_xai.engine.cluster import require_ray
from mlflow_xai.engine.draw import draw, shuffled_rows
from mlflow_xai.engine.job import Job, Phase
from mlflow_xai.engine.plan import default_explainers, make_plan
from mlflow_xai.engine.redaction import redacted
from mlflow_xai.engine.schedule import Gathered, Schedule
from mlflow_xai.engine.subject import Subject, choose_device, find_codes, is_torch, with_model, without_model
from mlflow_xai.engine.summary import Summary
from mlflow_xai.fairness.attributes import attributes
from mlflow_xai.fairness.audit import Population, Tables

_logger = logging.getLogger("mlflow_xai")
_TABLES = ("summary", "curves", "importance", "poolings", "heatmaps", "explanation_groups", "proxies")


def run(model: Any, samples: Samples, options: Options) -> tuple[Results, BaseException | None]:
    """The results of the work that was finished, and the error or the signal that stopped it, if any did."""
    with isolated():
        evaluation = Evaluation(model, samples, options)
        gathered = evaluation.work()
        try:
            return evaluation.results(gathered), gathered.error
        except BaseException as error:
            if gathered.error or isinstance(error, Exception):
                raise
            return evaluation.results(gathered), error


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

    def _population(self, gathered: Gathered) -> tuple[Population, np.ndarray | None]:
        """The rows that have a prediction and a weight, and their positions if those are not all."""
        samples, options, outcomes = self.samples, self.options, self.outcomes
        counted = np.ones(samples.size, dtype=bool) if samples.weights is None else samples.weights > 0
        if self.job and "predict" in self.phases:
            rows, found = gathered.rows("predict"), gathered.values(("scores",), "predict")
            counted &= np.bincount(rows, minlength=samples.size) > 0
            if len(rows):
                scores = np.zeros((samples.size, found.shape[1]), found.dtype)
                scores[rows] = found
                outcomes = predictions.with_logits(outcomes, scores, options)
        population = Population(
            outcomes, samples.weights, samples.clusters, self.favorable, options.min_group_size, options.seed
        )
        return (
            (population, None) if counted.all() else (population.at(np.flatnonzero(counted)), np.flatnonzero(counted))
        )

    def results(self, gathered: Gathered) -> Results:
        options, plan = self.options, self.plan
        population, rows = self._population(gathered)
        metrics, tables, subgroup = dict[str, float](), Tables(), None
        if rows is None or len(rows):
            metrics, tables, subgroup = groups.audited(
                self.attributes, population, rows, self.samples, self.wanted, options
            )
        found: Row = {name: [] for name in _TABLES} | {"proxies": self.proxies}
        results, skipped = Results({}, {}), plan.skipped
        if self.job and plan.tasks:
            summary = Summary(self.job, gathered, self.samples)
            found |= {"summary": summary.table(), "poolings": summary.poolings()} | summary.totals()
            found["heatmaps"], pictures = summary.heatmaps(self.outcomes, self.shown_classes)
            found["explanation_groups"] = groups.explanations_by_group(summary, self.attributes, tables)
            results, skipped = Results({}, summary.scores, pictures), skipped + summary.skipped
            metrics |= summary.metrics
        metrics = {options.metric_prefix + name: value for name, value in metrics.items()}
        metrics |= {row["key"]: row["value"] for row in groups.with_keys(tables.fairness, options)}
        found |= vars(tables) | {"skipped": skipped + tables.skipped, "subgroup": subgroup}
        defined = {name: value for name, value in metrics.items() if math.isfinite(value)}
        return replace(
            results, record=plain(self._heading(gathered, population.outcomes) | {"metrics": defined} | found)
        )

    def _heading(self, gathered: Gathered, outcomes: Outcomes) -> Row:
        samples, plan = self.samples, self.plan
        positive = Population(outcomes, None, None, self.favorable, 0, 0).positive
        return {
            "format_version": FORMAT_VERSION,
            "partial": gathered.partial,
            "notes": self.notes,
            "data": {
                "name": samples.name,
                "digest": samples.digest,
                "parts": samples.digests,
                "rows": samples.size,
                "columns": None if samples.frame is None else digest([f"{name!r}" for name in samples.frame]),
                "explained": len(gathered.rows("main")),
                "kind": self.subject.features.kind if self.subject else None,
                "positive_class": outcomes.classes[positive] if outcomes.classes and positive is not None else None,
            },
            "versions": _versions(),
            "options": redacted(self._resolved(), samples, self.attributes, self.subject),
            "explainers": {
                label: {"signed": explainer.method.signed, "control": label in plan.controls}
                for label, explainer in plan.explainers.items()
                if any(label == graded for graded, _ in plan.tasks)
            },
            "about": {
                name: {
                    field: getattr(metric, field) for field in ("category", "better", "question", "paper", "logs_gain")
                }
                for name, metric in plan.metrics.items()
            },
        }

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
