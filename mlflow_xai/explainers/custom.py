"""Users' own explainers: callables `(model, inputs, target) -> attributions`, and maps that were made elsewhere."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlflow_xai.core.errors import InputError, Need
from mlflow_xai.core.features import Features
from mlflow_xai.core.isolation import next_draws, seed_globals
from mlflow_xai.core.parameters import accepts
from mlflow_xai.data.sources import Source
from mlflow_xai.explainers.controls import CONTROLS
from mlflow_xai.explainers.query import Query
from mlflow_xai.explainers.registry import METHODS, Method
from mlflow_xai.model.network import Network


class UserModel(nn.Module):
    """The model as users' code gets it: it takes their own inputs, gives f for each class, and has their layers."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.training = False

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.network(self.network.calling.features.pack(inputs))

    def __getitem__(self, index: Any) -> Any:
        layers: Any = self.network.module
        return layers[index]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "network":
                raise
            return getattr(self.network.module, name)


def as_users(features: Features, packed: Tensor) -> Any:
    """A copy in the user's layout: a tensor, or a tuple for a model of several inputs."""
    parts = tuple(part.detach().clone(memory_format=torch.contiguous_format) for part in features.unpack(packed))
    return parts[0] if len(parts) == 1 else parts


def as_engines(found: Any, query: Query, label: str) -> Tensor:
    """A user's attributions in the engine's layout. They may lack the channel axis, or have one channel."""
    features, rows = query.features, len(query.inputs)
    given = list(found) if isinstance(found, tuple | list) and len(found) == len(features.shapes) else [found]
    parts = [(p.detach() if isinstance(p, Tensor) else torch.tensor(np.asarray(p))).to(query.inputs) for p in given]
    wanted = [part.shape for part in features.unpack(query.inputs)]
    if [part.shape for part in parts] == wanted:
        return features.pack(parts)
    grid = features.grid
    if not features.flat and parts[0].shape in ((rows, *grid), (rows, 1, *grid), (rows, *grid, 1)):
        return parts[0].reshape(rows, 1, *grid)
    if features.kind == "table" and parts[0].shape == (rows, features.count):
        return features.share(parts[0])
    shapes = [", ".join(str(tuple(shape[1:])) for shape in side) for side in ([p.shape for p in parts], wanted)]
    raise InputError(
        f"The attributions of {label!r} have shape {shapes[0]} for each of {len(parts[0])} samples, but the inputs "
        f"have {shapes[1]} for each of {rows}. Give them in the inputs' shape, or with one channel."
    )


@dataclass
class Call:
    """Runs a user's callable. One that draws random numbers runs a row at a time, seeded for that row."""

    label: str
    function: Callable[..., Any]
    random: bool | None = None

    def __call__(self, query: Query, *baseline: Tensor, **parameters: Any) -> Tensor:
        seeded = accepts(self.function, "generator")
        model, features = UserModel(query.model.hookable), query.features
        seeds = query.stream("callable").seeds()[0]

        def attribute(inputs: Tensor, target: Tensor, place: slice) -> Tensor:
            extra = {"baseline": as_users(features, baseline[0][place])} if baseline else {}
            if self.random:
                seed_globals(int(seeds[place][0]))
            if seeded:
                extra["generator"] = torch.Generator(inputs.device).manual_seed(int(seeds[place][0]))
            with torch.enable_grad():
                found = self.function(model, as_users(features, inputs), target.clone(), **extra, **parameters)
            return as_engines(found, query.part(place), self.label)

        if self.random is None:
            # Whether it draws shows in the first number after it, against the first number without it.
            draws = []
            for run in (False, True):
                seed_globals(0)
                if run:
                    attribute(query.inputs[:1], query.target[:1], slice(1))
                draws.append(next_draws(query.inputs.device))
            self.random = seeded or draws[0] != draws[1]
        return query.in_passes(attribute, size=1 if self.random else None)


@dataclass(frozen=True)
class Stored:
    """Reads attributions that came with the data."""

    label: str
    source: Source

    def __call__(self, query: Query) -> Tensor:
        return as_engines(tuple(self.source.read(query.rows)), query, self.label)


def from_callable(label: str, function: Callable[..., Any], signed: bool | None = None, paper: str = "") -> Method:
    return Method(label, Call(label, function), frozenset({Need.MODEL}), signed, paper, declaring=function)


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
