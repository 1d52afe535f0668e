"""A faster form of a convolutional network, at the same precision and checked against the original."""

from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from mlflow_xai.model import kernels
from mlflow_xai.model.layers import Operation
from mlflow_xai.model.network import Network, agree, frozen, slopes, twin

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_POOLS = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)
Pairs = list[tuple[str, str]]
Built = dict[tuple[Any, ...], dict[str, Any]]
"""What each convolution became, by its name and its tensors. Variants of a model share those that they have alike."""


class Recipe(NamedTuple):
    joined: Pairs
    mended: frozenset[str]


class Faster(NamedTuple):
    network: Network
    recipe: Recipe | None = None
    slopes: Tensor | None = None
    """The gradient that its check took."""


def faster(network: Network, probe: Tensor, built: Built) -> Faster:
    """The first form that gives the same scores: with neighbouring layers joined, only channels last, or as it is."""
    if not any(type(layer) in _CONVOLUTIONS for layer in network.modules()):
        return Faster(network)
    expected, pairs = _neighbours(network, probe[-1:])
    for joined in [pairs, []] if pairs else [[]]:
        for mended in (network.calling.mended, network.calling.mended | {"view"}):
            candidate = following(Recipe(joined, mended), network, built)
            try:
                # The backward pass raises if a layer that now works in place overwrites what it needs.
                scores, gradient = slopes(candidate, probe[-1:])
            except (RuntimeError, TypeError, AttributeError):
                continue  # the model's own code depends on the layout, or on a layer that has changed
            if agree(scores, expected):
                return Faster(candidate, Recipe(joined, mended), gradient)
    return Faster(network)


def following(recipe: Recipe | None, network: Network, built: Built) -> Network:
    """The form that the recipe gives, unchecked."""
    if recipe is None:
        return network
    module = twin(network.module)
    layers: dict[str, Any] = dict(module.named_modules())
    norms = _join(module, recipe.joined)
    for name, layer in layers.items():
        if type(layer) in _CONVOLUTIONS and _plain(layer):
            norm = norms.get(name)
            key = name, *map(id, (*layer.parameters(), *((*norm.parameters(), norm.running_mean) if norm else ())))
            if key not in built:
                built[key] = _convolution(layer, norm)
            for attribute, value in built[key].items():
                setattr(layer, attribute, value)
        elif _plain(layer) and kernels.halves(layer) and all(weight.is_cpu for weight in module.parameters()):
            layer.forward = kernels.halve
    return network.but(module=module, calling=replace(network.calling, mended=recipe.mended))


def _plain(layer: nn.Module) -> bool:
    hooks = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
    return not hooks and "forward" not in vars(layer)


def _neighbours(network: Network, probe: Tensor) -> tuple[Tensor, Pairs]:
    """The scores, and the names of each two layers of which one reads the other, where both run once."""
    runs: list[tuple[str, Any, Any]] = []
    hooks = [
        layer.register_forward_hook(lambda _, inputs, output, name=name: runs.append((name, inputs[:1], output)))
        for name, layer in network.module.named_modules()
        if name and type(layer) in (*_CONVOLUTIONS, *_NORMS, *_POOLS, nn.ReLU, Operation) and _plain(layer)
    ]
    try:
        scores = network(probe)
    finally:
        for hook in hooks:
            hook.remove()
    uses, makers, pairs = Counter(name for name, _, _ in runs), dict[int, str](), []
    for name, inputs, output in runs:
        maker = makers.pop(id(inputs[0]), None) if inputs else None
        if uses[name] == 1:
            makers[id(output)] = name
            pairs += [(maker, name)] if maker else []
    return scores, pairs


def _join(module: nn.Module, pairs: Pairs) -> dict[str, Any]:
    """Has ReLU work in place, after a max pool if one follows. Takes out the batch norms that can be folded."""
    layers: dict[str, Any] = dict(module.named_modules())
    norms = {}
    for first_name, second_name in pairs:
        first, second = layers[first_name], layers[second_name]
        if type(first) in _CONVOLUTIONS and getattr(second, "running_mean", None) is not None:
            norms[first_name] = second
            module.set_submodule(second_name, nn.Identity())
        elif type(first) is nn.ReLU and type(second) in _POOLS and not second.return_indices:
            module.set_submodule(first_name, nn.Identity())
            module.set_submodule(second_name, nn.Sequential(second, nn.ReLU(inplace=True)))
        elif type(second) is nn.ReLU and (type(first) is not Operation or first.name.startswith("aten.add.")):
            second.inplace = True
    return norms


def _convolution(layer: Any, norm: Any) -> dict[str, Any]:
    """Its attributes with the norm folded in. Weights that are channels last lead all later layers to be so."""
    weight, bias = layer.weight, layer.bias
    if norm:
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        weight, bias = (frozen(values.detach()) for values in fuse_conv_bn_weights(weight, bias, *statistics))
    if weight.ndim == 4:
        weight = torch.empty_like(weight, memory_format=torch.channels_last).copy_(weight)
    forward = kernels.convolution(layer, weight, bias)
    return {"weight": frozen(weight), "bias": frozen(bias)} | ({"forward": forward} if forward else {})
