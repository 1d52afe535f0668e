"""The gate: which explainer is graded on which metric, and why the others are skipped."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, Need, Skip, listing
from mlflow_xai.core.results import RANDOM, Row
from mlflow_xai.data.samples import Samples
from mlflow_xai.data.sources import Table, by_name
from mlflow_xai.engine.catalogue import Choice, choose_explainer
from mlflow_xai.explainers.controls import CONTROLS
from mlflow_xai.explainers.custom import Stored
from mlflow_xai.explainers.registry import Explainer, Method
from mlflow_xai.explainers.request import Request
from mlflow_xai.inputs.background import drawn
from mlflow_xai.inputs.baseline import Baseline
from mlflow_xai.inputs.reader import Reader
from mlflow_xai.metrics.registry import Metric
from mlflow_xai.predictors.model import Model

_CONTROLLED = {
    RANDOM: ("faithfulness", "localisation"),
    "edges": ("faithfulness", "localisation"),
    "centre": ("localisation",),
}
_OF_THE_DATA = {
    Need.GRID: "It needs one image or series of numbers for each sample.",
    Need.SPATIAL: "It needs one image, volume or series of numbers for each sample.",
    Need.IMAGE: "It needs one image for each sample.",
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


def unmet(
    need: Need, model: Model | Skip, reader: Reader, masked: bool = False, explainer: Explainer | None = None
) -> Skip | None:
    """Why a need is not met, or None if it is. `model` may be the reason why there is none."""
    if need is Need.MASKS:
        if not reader.features.offers(need):
            return Skip(need, "It needs masks, which this kind of data cannot have.", "Read faithfulness_correlation.")
        remedy = "Give `masks` for some rows or all."
        return None if masked else Skip(need, "It needs masks of where the object is.", remedy)
    if need in _OF_THE_DATA:
        met = reader.features.offers(need)
        return None if met else Skip(need, _OF_THE_DATA[need], "Use another method for this kind of data.")
    if isinstance(model, Skip):
        return model
    if need is Need.CLASSES and model.width < 2:
        return Skip(need, "It needs a classifier.", "For a regressor, read faithfulness_correlation.")
    if need is Need.THREE_CLASSES and model.width < 3:
        other = "faithfulness_correlation" if model.lacks(Need.WEIGHTS) else "model_parameter_randomisation"
        return Skip(need, "It needs three classes or more.", f"Read {other}.")
    if need is Need.CONTINUOUS and not reader.takes_noise:
        return Skip(
            need, "Every feature is a code or has two values at most, so none takes noise.", "Read faithfulness."
        )
    if need is Need.EXPLAINER and explainer and isinstance(explainer.method.function, Stored):
        return Skip(
            need, "Stored attributions cannot be made again for other inputs.", "Give the explainer as a callable."
        )
    if need is Need.BASELINE and explainer and explainer.baseline is None:
        return Skip(need, "The explainer has no baseline.", "Use one that has, such as integrated_gradients.")
    return model.lacks(need)


def ready_explainer(choice: Choice, model: Model | Skip, reader: Reader, request: Request, baseline: Any) -> Explainer:
    """The explainer, with `baseline` unless it has its own. Raises `Skip` if it cannot be right here."""
    method = choice.method
    for need in (Need.MODEL, *sorted(method.needs, reverse=True)):
        if skip := unmet(need, model, reader):
            raise skip
    if method.check:
        method.check(request, **choice.parameters)
    given = baseline if choice.baseline is None else choice.baseline
    return Explainer(choice.label, method, choice.parameters, _baseline(method, given, reader, request.seed))


def _baseline(method: Method, given: Any, reader: Reader, seed: int) -> Baseline | None:
    if not method.takes_baseline:
        return None
    found, features = reader.baseline(given), reader.features
    if method.declaring:
        return found.at_typical(features)
    if method.needs & {Need.GRADIENTS, Need.LAYERS}:
        return found.at_mean(features)
    of_means = found.follows_data and (found.background is None or found.background.varies is not None)
    real = method.needs_real_rows and features.tabular and of_means
    return Baseline.over(drawn(reader, seed), features) if real else found


def default_explainers(model: Model | Skip, samples: Samples) -> list[Choice]:
    if samples.attributions:
        return []
    names = ["integrated_gradients", "input_x_gradient"]
    if isinstance(model, Model):
        names += filter(model.suits, (*model.reader.features.default_explainers, "attnlrp"))
        if "attnlrp" in names:  # through attention, input times gradient is worse than a random map
            names.remove("input_x_gradient")
        if model.lacks(Need.GRADIENTS):
            names = [*names, "feature_ablation"] if model.is_module else []
            names += ["shapley"] if model.reader.features.tabular else []
    return [choose_explainer(name, {}) for name in names]


def make_plan(
    model: Model | Skip,
    reader: Reader | None,
    samples: Samples,
    choices: list[Choice],
    metrics: dict[str, Metric],
    options: Options,
) -> Plan:
    plan = Plan(metrics=metrics, choices=choices)
    if twice := [choice.label for choice in choices if choice.label in samples.attributions]:
        raise InputError(f"{listing(twice)} names both an explainer and stored attributions. Rename one.")
    if reader is None:
        assert isinstance(model, Skip)
        plan.skipped = [model.row(name, choice.label) for choice in choices for name in metrics]
        return plan
    request = Request.of(model if isinstance(model, Model) else None, reader, np.arange(1), options.seed)
    for choice in choices if metrics else ():
        try:
            explainer = ready_explainer(choice, model, reader, request, options.baseline)
            if choice.method.declaring:
                explainer(request)  # a user's callable shows its faults now, and not after the long work
            plan.explainers[choice.label] = explainer
        except Skip as skip:
            plan.skipped += [skip.row(name, choice.label) for name in metrics]
    plan.explainers |= {label: _stored(label, samples, request) for label in samples.attributions}
    if options.controls and plan.explainers:
        _add_controls(plan, reader)

    masked = samples.masks is not None and bool(samples.masks.present.any())
    for name, metric in metrics.items():
        for label, explainer in plan.explainers.items():
            control = label in plan.controls
            if control and (metric.category not in _CONTROLLED[label] or Need.EXPLAINER in metric.needs):
                continue
            needs = [need for need in Need if need in metric.needs]
            reason = next(filter(None, (unmet(need, model, reader, masked, explainer) for need in needs)), None)
            if reason is None:
                plan.tasks.append((label, name))
            elif not control:
                plan.skipped.append(reason.row(name, label))
    plan.costs = {label: e.method.cost(request, **e.parameters) for label, e in plan.explainers.items()}
    return plan


def _stored(label: str, samples: Samples, request: Request) -> Explainer:
    source = samples.attributions[label]
    if isinstance(source, Table):
        source = Table(source.frame.iloc[:, by_name(source.original_names, request.features.columns)])
    for rows, parts in source.chunks():
        bad = ~np.all([np.isfinite(part).reshape(len(rows), -1).all(1) for part in parts], axis=0)
        if bad.any():
            raise InputError(f"The attributions {label!r} hold NaN or infinite values in rows {listing(rows[bad])}.")
    explainer = Explainer(label, Method(label, Stored(label, source), cost=lambda request: 0))
    explainer(request)  # refuses maps of another shape
    return explainer


def _add_controls(plan: Plan, reader: Reader) -> None:
    for name in [RANDOM, *(name for name in reader.features.controls if reader.source or name != "edges")]:
        if name not in plan.explainers:
            plan.explainers[name] = Explainer(name, CONTROLS[name])
            plan.controls.append(name)
        elif plan.explainers[name].method is not CONTROLS[name]:
            raise InputError(f"{name!r} is the name of a control. Rename yours, or set controls=False.")
