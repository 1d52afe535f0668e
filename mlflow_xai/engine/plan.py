"""The gate: which explainer is graded on which metric, and why the others are skipped."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, Need, Skip, listing
from mlflow_xai.core.results import RANDOM, Row
from mlflow_xai.data.samples import Samples
from mlflow_xai.data.sources import Table, by_name
from mlflow_xai.engine.catalogue import Choice, choose_explainer
from mlflow_xai.engine.subject import Subject
from mlflow_xai.explainers.controls import CONTROLS
from mlflow_xai.explainers.custom import Stored, as_engines
from mlflow_xai.explainers.query import Query
from mlflow_xai.explainers.registry import Explainer, Method
from mlflow_xai.metrics.registry import Metric

NO_MODEL = Skip(Need.MODEL, "It needs a PyTorch model.", "Pass a module, or the URI of a logged PyTorch model.")
_CONTROLLED = {
    RANDOM: ("faithfulness", "localisation"),
    "edges": ("faithfulness", "localisation"),
    "centre": ("localisation",),
}


@dataclass
class Plan:
    explainers: dict[str, Explainer] = field(default_factory=dict)
    metrics: dict[str, Metric] = field(default_factory=dict)
    tasks: list[tuple[str, str]] = field(default_factory=list)
    """The (explainer, metric) pairs that are graded."""
    controls: list[str] = field(default_factory=list)
    costs: dict[str, float] = field(default_factory=dict)
    """Each explainer's forward passes for one sample."""
    skipped: list[Row] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)

    def passes(self, tasks: list[tuple[str, str]]) -> float:
        """Roughly how many forward passes one sample takes."""
        work: dict[Any, float] = {label: self.costs[label] for label, _ in tasks}
        for label, name in tasks:
            metric = self.metrics[name]
            calls = metric.calls(**metric.parameters)
            each = self.costs[label] if Need.EXPLAINER in metric.needs else 1
            work[metric.calls, calls, None if metric.shared else label] = calls * each
        return 1 + sum(work.values())


def trial(subject: Subject, seed: int, rows: np.ndarray | None = None) -> Query:
    """A query of those rows, by default the first, for class 0."""
    rows = np.arange(1) if rows is None else rows
    inputs = subject.load(rows)
    found = subject.profile
    scale, continuous = (found.scale, found.continuous) if found else inputs.new_zeros(2)
    target = torch.zeros(len(rows), dtype=torch.long, device=subject.device)
    model: Any = subject.model  # the gate keeps all that needs a model from running without one
    return Query(model, subject.features.fitted(inputs), inputs, target, rows, scale, continuous, seed)


def lacking(need: Need, subject: Subject, masked: bool = False, explainer: Explainer | None = None) -> Skip | None:
    """Why a need is not met, or None if it is."""
    model, kind = subject.model, subject.features.kind
    if need is Need.MASKS and (not masked or kind == "text"):
        return Skip(need, "It needs masks of where the object is.", "Give `masks` for some rows or all.")
    if need is Need.GRID and kind not in ("image", "series"):
        return Skip(need, "It needs one image or series for each sample.", "Use another method for this kind of data.")
    if need is Need.IMAGE and kind != "image":
        return Skip(need, "It needs one image for each sample.", "Use another method for this kind of data.")
    if need in (Need.MASKS, Need.GRID, Need.IMAGE):
        return None
    if model is None or subject.profile is None:
        return NO_MODEL
    if need is Need.CLASSES and model.width < 2:
        return Skip(need, "It needs a classifier.", "For a regressor, read faithfulness_correlation.")
    if need is Need.THREE_CLASSES and model.width < 3:
        return Skip(need, "It needs three classes or more.", "Read model_parameter_randomisation.")
    if need is Need.CONTINUOUS and not subject.profile.scale.any():
        return Skip(
            need, "Every column is a code or has two values at most, so none takes noise.", "Read faithfulness."
        )
    if need is Need.NO_CODES and model.embedded:
        return Skip(
            need, "It would change codes into values that the model has no embedding for.", "Use our own metrics."
        )
    if need is Need.EXPLAINER and explainer and isinstance(explainer.method.function, Stored):
        return Skip(
            need, "Stored attributions cannot be made again for other inputs.", "Give the explainer as a callable."
        )
    if need is Need.BASELINE and explainer and explainer.baseline is None:
        return Skip(need, "The explainer has no baseline.", "Use one that has, such as integrated_gradients.")
    if need is Need.LAYERS and model.embedded:
        return Skip(need, "This method cannot attribute through an embedding.", "Use integrated_gradients.")
    return model.no_gradient if need in (Need.GRADIENTS, Need.LAYERS) else None


def admitted(choice: Choice, subject: Subject, query: Query, options: Options) -> Explainer:
    """The explainer, ready to run. Raises `Skip` if it cannot be right here."""
    method = choice.method
    for need in (Need.MODEL, *sorted(method.needs)):
        if skip := lacking(need, subject):
            raise skip
    if method.check:
        method.check(query, **choice.parameters)
    given = options.baseline if choice.baseline is None else choice.baseline
    return Explainer(
        choice.label, method, choice.parameters, subject.baseline(given) if method.takes_baseline else None
    )


def default_explainers(subject: Subject | None, samples: Samples) -> list[Choice]:
    if samples.attributions:
        return []
    names = ["integrated_gradients", "input_x_gradient"]
    if subject and subject.model:
        if subject.features.kind == "image":
            names += ["saliency", "gradcam"] if subject.model.convolutional else ["saliency"]
        if subject.model.no_gradient:
            names.append("feature_ablation")
    return [choose_explainer(name, {}) for name in names]


def make_plan(
    subject: Subject | None, samples: Samples, choices: list[Choice], metrics: dict[str, Metric], options: Options
) -> Plan:
    plan = Plan(metrics=metrics, choices=choices)
    if twice := [choice.label for choice in choices if choice.label in samples.attributions]:
        raise InputError(f"{listing(twice)} names both an explainer and stored attributions. Rename one.")
    if subject is None:
        plan.skipped = [NO_MODEL.row(name, choice.label) for choice in choices for name in metrics]
        return plan
    query = trial(subject, options.seed)
    for choice in choices if metrics else ():
        try:
            explainer = admitted(choice, subject, query, options)
            if choice.method.declaring:
                explainer(query)  # a user's callable shows its faults now, and not after the long work
            plan.explainers[choice.label] = explainer
        except Skip as skip:
            plan.skipped += [skip.row(name, choice.label) for name in metrics]
    for label, source in samples.attributions.items():
        if isinstance(source, Table):
            source = Table(source.frame.iloc[:, by_name(source.original_names, subject.features.columns)])
        for rows, parts in source.chunks():
            bad = ~np.all([np.isfinite(part).reshape(len(rows), -1).all(1) for part in parts], axis=0)
            if bad.any():
                raise InputError(
                    f"The attributions {label!r} hold NaN or infinite values in rows {listing(rows[bad])}."
                )
        as_engines(tuple(source.read(query.rows)), query, label)
        plan.explainers[label] = Explainer(label, Method(label, Stored(label, source), cost=lambda query: 0))
    if options.controls and plan.explainers:
        _add_controls(plan, subject)

    masked = samples.masks is not None and bool(samples.masks.present.any())
    for name, metric in metrics.items():
        for label, explainer in plan.explainers.items():
            control = label in plan.controls
            if control and (metric.category not in _CONTROLLED[label] or Need.EXPLAINER in metric.needs):
                continue
            needs = [need for need in Need if need in metric.needs]
            skip_ = next(filter(None, (lacking(need, subject, masked, explainer) for need in needs)), None)
            if skip_ is None:
                plan.tasks.append((label, name))
            elif not control:
                plan.skipped.append(skip_.row(name, label))
    plan.costs = {label: e.method.cost(query, **e.parameters) for label, e in plan.explainers.items()}
    return plan


def _add_controls(plan: Plan, subject: Subject) -> None:
    image = subject.features.kind == "image"
    for name in [RANDOM, *(["edges"] if image and subject.source else []), *(["centre"] if image else [])]:
        if name not in plan.explainers:
            plan.explainers[name] = Explainer(name, CONTROLS[name])
            plan.controls.append(name)
        elif plan.explainers[name].method is not CONTROLS[name]:
            raise InputError(f"{name!r} is the name of a control. Rename yours, or set controls=False.")
