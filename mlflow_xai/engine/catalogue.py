"""From the names in the options to explainers and metrics with their parameters."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from mlflow_xai.config import Options, by_column
from mlflow_xai.core import parameters
from mlflow_xai.core.errors import InputError, Need, unknown
from mlflow_xai.explainers.controls import CONTROLS
from mlflow_xai.explainers.custom import from_callable
from mlflow_xai.explainers.registry import METHODS, Method
from mlflow_xai.fairness import aif360
from mlflow_xai.fairness.metrics import FAIRNESS
from mlflow_xai.metrics import quantus
from mlflow_xai.metrics.registry import CATEGORIES, METRICS, SEARCHES, Metric

_SPELLINGS = {"localization": "localisation", "randomization": "randomisation"}


@cache
def load_plugins() -> None:
    """Imports the modules of the entry point group, whose decorators register their metrics and explainers."""
    for plugin in entry_points(group="mlflow_xai.plugins"):
        plugin.load()


@dataclass(frozen=True)
class Choice:
    """An explainer as the options give it."""

    label: str
    method: Method
    parameters: dict[str, Any]
    baseline: Any = None

    def as_option(self) -> Any:
        if self.method.declaring and self.method is not METHODS.get(self.method.name):
            return self.method.declaring
        own = {} if self.baseline is None else {"baseline": self.baseline}
        return ({} if self.label == self.method.name else {"method": self.method.name}) | self.parameters | own


def choose_explainer(label: str, given: Any) -> Choice:
    if callable(given):
        given = {"method": given}
    if not isinstance(given, Mapping):
        raise InputError(
            f"The explainer {label!r} must map to its parameters or to a callable, but maps to {given!r}. A file "
            "cannot name code: register the explainer, and give its name."
        )
    given = dict(given)
    name, baseline = label, by_column(given.pop("baseline", given.pop("baselines", None)))
    # Integrated gradients has a parameter named `method` too: its rule of integration.
    if not str(given.get("method", "riemann")).startswith(("riemann", "gausslegendre")):
        name = given.pop("method")
    if callable(name):
        method = from_callable(label, name)
    else:
        if name not in METHODS:
            load_plugins()
        if name not in METHODS and name not in CONTROLS:
            raise unknown("explainer", name, METHODS)
        method = METHODS.get(name) or CONTROLS[name]
    if baseline is not None and not method.takes_baseline:
        raise InputError(f"The explainer {label!r} has no baseline. Leave `baseline` out.")
    return Choice(label, method, parameters.resolve(label, method.declaring or method.function, given), baseline)


@dataclass
class Wanted:
    """What the `metrics` option asks for."""

    explanation: dict[str, Metric] = field(default_factory=dict)
    fairness: list[str] = field(default_factory=list)
    """Empty for all that apply."""
    aif360: dict[str, dict[str, Any]] = field(default_factory=dict)
    searches: list[str] = field(default_factory=list)
    """Analyses that call the model themselves, and are named among the metrics."""

    def use_defaults_for_patches(self, options: Options) -> None:
        for name, metric in self.explanation.items():
            if metric.for_patches:
                self.explanation[name] = _configured(
                    metric, {**metric.for_patches, **(options.metrics or {}).get(name, {})}
                )


def choose_metrics(options: Options) -> Wanted:
    wanted = Wanted()
    asked = {name: {} for name in (*_defaults(), *SEARCHES)} if options.metrics is None else options.metrics
    for name, given in asked.items():
        # `complexity` is a category too, except in a list that spells its metrics out, as a stored config does.
        category = None if name in METRICS and asked.keys() & METRICS.keys() - {name} else _SPELLINGS.get(name, name)
        if given and (category in (*CATEGORIES, *SEARCHES, "fairness") or name in FAIRNESS):
            raise InputError(f"{name!r} takes no parameters. Name the metric that they are for.")
        if category in CATEGORIES:
            load_plugins()
            for member in _defaults(category):
                wanted.explanation.setdefault(member, _configured(METRICS[member], {}))
        elif name in SEARCHES:
            wanted.searches.append(name)
        elif name in FAIRNESS:
            wanted.fairness += [] if "fairness" in asked else [name]
        elif name.startswith(aif360.PREFIX):
            aif360.check(name, given)
            wanted.aif360[name] = given
        elif name.startswith(quantus.PREFIX):
            wanted.explanation[name] = quantus.bridged(name, given)
        elif name != "fairness":
            if name not in METRICS:
                load_plugins()
            if name not in METRICS:
                raise unknown("metric", name, [*METRICS, *CATEGORIES, *SEARCHES, *FAIRNESS])
            wanted.explanation[name] = _configured(METRICS[name], given)
    return wanted


def _defaults(category: str | None = None) -> Iterator[str]:
    for name, metric in METRICS.items():
        if category in (None, metric.category) and (metric.default or category == "custom"):
            yield name


def _configured(metric: Metric, given: Mapping[str, Any]) -> Metric:
    return replace(metric, parameters=parameters.resolve(metric.name, metric.function, given))


def tables() -> dict[str, list[list[str]]]:
    """Every metric and explainer, for `mlflow-xai list` and the docs. Each table starts with its header."""
    load_plugins()

    def needs(found: frozenset[Need]) -> str:
        return ", ".join(need for need in Need if need in found)

    def defaults(function: Any) -> str:
        shown = {name: parameter.default for name, parameter in parameters.declared(function).items()}
        shown |= {
            name: f"{value[0]}…{value[-1]}" for name, value in shown.items() if isinstance(value, tuple) and value
        }
        return ", ".join(name if value is None else f"{name}={value}" for name, value in shown.items())

    metrics = [["metric", "category", "default", "better", "range", "needs", "parameters", "paper"]]
    for m in METRICS.values():
        facts = ["yes" if m.default else "", m.better, "{:g} to {:g}".format(*m.bounds), needs(m.needs)]
        metrics.append([m.name, m.category, *facts, defaults(m.function), m.paper])
    explainers = [["explainer", "signed", "needs", "parameters", "paper"]]
    for e in METHODS.values():
        wants = e.needs | {Need.MODEL} | ({Need.BASELINE} if e.takes_baseline else set())
        sign = {True: "yes", False: "no", None: ""}[e.signed]
        explainers.append([e.name, sign, needs(wants), defaults(e.declaring or e.function), e.paper])
    fairness = [["fairness metric", "at parity", "needs favorable_label", "asks"]]
    fairness += [
        [name, "" if m.form == "lowest" else f"{m.parity:g}", m.favorable, m.question] for name, m in FAIRNESS.items()
    ]
    return {"metrics": metrics, "explainers": explainers, "fairness": fairness}
