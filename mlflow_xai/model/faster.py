"""A faster form of a convolutional network, at the same precision and checked against the original."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from mlflow_xai.model.joining import Built, join
from mlflow_xai.model.neighbours import CONVOLUTIONS, Pair, neighbours
from mlflow_xai.model.network import Network, agree, padded, slopes, twin


class Recipe(NamedTuple):
    joined: list[Pair]
    mended: frozenset[str]


class Faster(NamedTuple):
    network: Network
    recipe: Recipe | None = None
    slopes: Tensor | None = None
    """The gradient that its check took."""


def faster(network: Network, probe: Tensor, built: Built) -> Faster:
    """The first form that gives the same scores: with neighbouring layers joined, only channels last, or as it is."""
    if not any(type(layer) in CONVOLUTIONS for layer in network.modules()):
        return Faster(network)
    probe = padded(probe, 2)[-2:]  # one row has views and broadcasts that more rows lack
    expected, pairs = neighbours(network, probe)
    for joined in [pairs, []] if pairs else [[]]:
        for mended in (network.calling.mended, network.calling.mended | {"view"}):
            candidate = following(recipe := Recipe(joined, mended), network, built)
            try:
                # The backward pass raises if a layer that now works in place overwrites what it needs.
                scores, gradient = slopes(candidate, probe)
            except Exception:  # the model's own code, which may depend on the layout in any way
                continue
            if agree(scores, expected):
                return Faster(candidate, recipe, gradient)
    return Faster(network)


def following(recipe: Recipe | None, network: Network, built: Built) -> Network:
    """The form that the recipe gives. A recipe rests on who reads what, so it holds for other weights too."""
    if recipe is None:
        return network
    join(module := twin(network.module), recipe.joined, built)
    return network.but(module=module, calling=replace(network.calling, mended=recipe.mended))
