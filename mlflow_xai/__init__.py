"""Explain a PyTorch model, grade the explanations and measure fairness, in MLflow.

    data = mlflow_xai.dataset(images, labels, sensitive={"sex": sex})
    results = mlflow_xai.evaluate(model, data)  # or mlflow.models.evaluate(..., evaluators=["xai"])
    results.findings

`log` stores results in an MLflow run, `load` reopens them, and `compare` says which of several runs to take. `explain`
gives attributions alone, and `reasons` says why a row of a table got its decision. `explainer` and `metric` register
your own functions, and `reweigh` gives training weights that even out the labels between groups.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlflow_xai.api import compare, dataset, evaluate, explain, load, log, reasons
    from mlflow_xai.core.errors import InputError, Skip
    from mlflow_xai.explainers.custom import explainer
    from mlflow_xai.fairness.aif360 import reweigh
    from mlflow_xai.metrics.registry import metric
    from mlflow_xai.results import Results

__version__ = "0.2.0"
__all__ = [
    "InputError",
    "Results",
    "Skip",
    "compare",
    "dataset",
    "evaluate",
    "explain",
    "explainer",
    "load",
    "log",
    "metric",
    "reasons",
    "reweigh",
]

# MLflow imports this package for everybody, so each name loads its module on first use.
_HOMES = {
    "InputError": "core.errors",
    "Results": "results",
    "Skip": "core.errors",
    "explainer": "explainers.custom",
    "metric": "metrics.registry",
    "reweigh": "fairness.aif360",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
