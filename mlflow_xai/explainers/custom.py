"""Users' own explainers: callables `(model, inputs, target) -> attributions`, and maps that were made elsewhere."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mlflow_xai.core.errors import InputError, Need
from mlflow_xai.core.isolation import next_draws, seed_globals
from mlflow_xai.core.parameters import accepts
from mlflow_xai.data.sources import Source
from mlflow_xai.explainers.controls import CONTROLS
from mlflow_xai.explainers.registry import METHODS, Method
from mlflow_xai.explainers.request import Request
from mlflow_xai.inputs.attributions import packed_attributions


@dataclass
class UserFunction:
    """Runs a user's callable. One that draws random numbers runs a row at a time, seeded for that row."""

    label: str
    function: Callable[..., Any]
    random: bool | None = None

    def __call__(self, request: Request, *baseline: Tensor, **parameters: Any) -> Tensor:
        seeded = accepts(self.function, "generator")
        seeds = request.stream("callable").seeds()[0]

        def attribute(part: Request, place: slice) -> Tensor:
            features = part.features
            extra = {"baseline": features.as_given(baseline[0][place])} if baseline else {}
            model = part.model.for_users(part.inputs, features)
            if self.random:
                seed_globals(int(seeds[place][0]))
            if seeded:
                extra["generator"] = torch.Generator(part.inputs.device).manual_seed(int(seeds[place][0]))
            with torch.enable_grad():
                found = self.function(model, features.as_given(part.inputs), part.target.clone(), **extra, **parameters)
            return packed_attributions(found, features, part.inputs, self.label)

        if self.random is None:
            # Whether it draws shows in the first number after it, against the first number without it.
            draws = []
            for run in (False, True):
                seed_globals(0)
                if run:
                    attribute(request.part(slice(1)), slice(1))
                draws.append(next_draws(request.inputs.device))
            self.random = seeded or draws[0] != draws[1]
        return request.in_passes(attribute, size=1 if self.random else None)


@dataclass(frozen=True)
class Stored:
    """Reads attributions that came with the data."""

    label: str
    source: Source

    def __call__(self, request: Request) -> Tensor:
        parts = self.source.read(request.rows)
        found = dict(zip(self.source.keys, parts)) if self.source.keys else tuple(parts)
        return packed_attributions(found, request.features, request.inputs, self.label)


def from_callable(label: str, function: Callable[..., Any], signed: bool | None = None, paper: str = "") -> Method:
    return Method(label, UserFunction(label, function), frozenset({Need.MODEL}), signed, paper, declaring=function)


def explainer(
    function: Callable[..., Any] | None = None, *, name: str | None = None, signed: bool | None = None, paper: str = ""
) -> Any:
    """Registers `function(model, inputs, target) -> attributions` as an explainer, under its own name.

    It also gets `baseline` and `generator` if it names them. Keyword-only arguments with defaults are its parameters.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        label = name or function.__name__
        if label in CONTROLS or (label in METHODS and METHODS[label].declaring is None):
            raise InputError(f"There is a built-in explainer named {label!r}. Choose another name.")
        METHODS[label] = from_callable(label, function, signed, paper)
        return function

    return register if function is None else register(function)
