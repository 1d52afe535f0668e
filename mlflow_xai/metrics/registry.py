"""The record that each metric declares. The gate, the options, the report and the docs all read it."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from mlflow_xai.core.errors import InputError, Need, unknown

CATEGORIES = ("faithfulness", "localisation", "robustness", "complexity", "randomisation", "axiomatic", "custom")
SEARCHES = ("shortcut",)
NEEDS = (
    "model",
    "explainer",
    "masks",
    "classes",
    "three_classes",
    "grid",
    "image",
    "continuous",
    "baseline",
    "weights",
)


class Curve(NamedTuple):
    """Scores, with the (rows, shares) curve that they sum up."""

    scores: Tensor
    shares: np.ndarray
    heights: Tensor


@dataclass(frozen=True)
class Metric:
    name: str
    function: Callable[..., Any]
    category: str
    better: str
    question: str
    """What it asks, in one line."""
    needs: frozenset[Need] = frozenset()
    bounds: tuple[float, float] = (-math.inf, math.inf)
    paper: str = ""
    default: bool = False
    logs_gain: bool = False
    """Whether the gain over the random control is logged too, because the raw score favours an unsure model."""
    calls: Callable[..., float] = lambda **_: 0
    """`calls(**parameters)`: runs of the explainer, if it needs one, or else of the model. It tells the time left."""
    shared: bool = False
    """Whether those runs of the model serve all explainers."""
    for_patches: Mapping[str, Any] = field(default_factory=dict)
    """Other defaults, for a large input that is cut into patches."""
    parameters: Mapping[str, Any] = field(default_factory=dict)

    @property
    def builtin(self) -> bool:
        return _ours(self.function)


def _ours(function: Callable[..., Any]) -> bool:
    return function.__module__.startswith("mlflow_xai.")


METRICS: dict[str, Metric] = {}


def metric[F: Callable[..., Any]](
    category: str = "custom",
    *,
    better: Literal["higher", "lower"],
    needs: Iterable[str] = (),
    bounds: tuple[float, float] = (-math.inf, math.inf),
    paper: str = "",
    name: str | None = None,
    **declared: Any,
) -> Callable[[F], F]:
    """Registers `function(batch, explanation) -> a score for each row` as a metric, under its own name.

    NaN is undefined. Keyword-only arguments with defaults are its parameters, and the docstring's first line is its
    question in the report.

    Args:
        category: The group that it is listed and selected under, such as "faithfulness".
        better: Which direction is the better one, for comparisons and gates.
        needs: What it cannot do without, such as "model" or "masks". Where one is missing, it is skipped.
        bounds: The lowest and the highest score, within which its intervals stay.
        paper: The source that the report names.
        name: Its name in `metrics` and in the keys, if not the function's.
    """
    needs = [needs] if isinstance(needs, str) else list(needs)
    checks = [("category", category, CATEGORIES), ("direction", better, ("higher", "lower"))]
    for what, given, known in checks + [("need", need, NEEDS) for need in needs]:
        if given not in known:
            raise unknown(what, given, known)

    def register(function: F) -> F:
        label = name or function.__name__
        own = [known for known, found in METRICS.items() if found.builtin]
        taken = {*own, *(f"{known}_gain" for known in own), *CATEGORIES, *SEARCHES, "fairness", "headline"}
        if label in taken and not _ours(function):
            raise InputError(f"The name {label!r} is taken by a built-in metric or its key. Choose another.")
        question = (inspect.getdoc(function) or "").partition("\n")[0]
        wanted = frozenset(map(Need, needs))
        METRICS[label] = Metric(label, function, category, better, question, wanted, bounds, paper, **declared)
        return function

    return register
