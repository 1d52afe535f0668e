"""A faster form of a convolutional network, at the same precision and checked against the original."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from mlflow_xai.model.joining import CONVOLUTIONS, Built, Pair, join, neighbours
from mlflow_xai.model.network import Network, agree, slopes, twin


class Recipe(NamedTuple):
    joined: list[Pair]
    mended: frozenset[str]


class Faster(NamedTuple):
    network: Network
    recipe: Recipe | None = None
    slopes: Tensor | None = None
    """The gradient that its check took."""


def faster(network: Network, probe: Tensor, built: Built) -> Faster:
    """The first form that gives the same scores: with fewer and fewer layers joined, or else the network as it is."""
    if not any(type(layer) in CONVOLUTIONS for layer in network.modules()):
        return Faster(network)
    expected, pairs = neighbours(network, probe[-1:])
    for joined in dict.fromkeys([tuple(pairs), tuple(pair for pair in pairs if not pair.flattened), ()]):
        for mended in (network.calling.mended, network.calling.mended | {"view"}):
            candidate = following(recipe := Recipe(list(joined), mended), network, built)
            try:
                # The backward pass raises if a layer that now works in place overwrites what it needs.
                scores, gradient = slopes(candidate, probe[-1:])
            except (RuntimeError, TypeError, AttributeError, ValueError, IndexError):
                continue  # the model's own code depends on the layout, or on a layer that has changed
            if agree(scores, expected):
                return Faster(candidate, recipe, gradient)
    return Faster(network)


def following(recipe: Recipe | None, network: Network, built: Built) -> Network:
    """The form that the recipe gives, unchecked."""
    if recipe is None:
        return network
    join(module := twin(network.module), recipe.joined, built)
    return network.but(module=module, calling=replace(network.calling, mended=recipe.mended))
