"""A faster form of a convolutional network, at the same precision and checked against the original."""

from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from mlflow_xai.model.kernels import FirstConvolution, HalvingPool
from mlflow_xai.model.layers import Operation
from mlflow_xai.model.network import Network, agree, frozen, twin

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_POOLS = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)
Pairs = list[tuple[str, str]]


class Recipe(NamedTuple):
    joined: Pairs
    mended: frozenset[str]


def faster(network: Network, probe: Tensor, known: Recipe | None = None) -> tuple[Network, Recipe | None]:
    """The first form that gives the same scores: with neighbouring layers joined, only channels last, or as it is.

    `known` is the recipe that suited the same layers with other weights, and is tried first.
    """
    if not any(type(layer) in _CONVOLUTIONS for layer in network.modules()):
        return network, None
    probe = probe[-1:]
    expected, pairs = _neighbours(network, probe)
    mends = network.calling.mended, network.calling.mended | {"view"}
    recipes = [Recipe(joined, mended) for joined in ([pairs, []] if pairs else [[]]) for mended in mends]
    for recipe in [known, *recipes] if known else recipes:
        module = _laid_out(_joined(twin(network.module), recipe.joined), probe.device)
        candidate = network.but(module=module, calling=replace(network.calling, mended=recipe.mended))
        try:
            if agree(candidate(probe) if recipe is known else _backpropagated(candidate, probe), expected):
                return candidate, recipe
        except (RuntimeError, TypeError, AttributeError):
            continue  # the model's own code depends on the layout, or on a layer that has changed
    return network, None


def _backpropagated(network: Network, inputs: Tensor) -> Tensor:
    """The scores. Raises if a layer that now works in place overwrites what the backward pass needs."""
    with torch.enable_grad():
        scores = network(inputs := inputs.clone().requires_grad_())
        if scores.requires_grad:
            torch.autograd.grad(scores.sum(), inputs, allow_unused=True)
    return scores.detach()


def _plain(layer: nn.Module) -> bool:
    return not (layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks)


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


def _joined(module: nn.Module, pairs: Pairs) -> nn.Module:
    """Batch norm folded into its convolution, and ReLU done in place, after a max pool if one follows."""
    layers: dict[str, Any] = dict(module.named_modules())
    for first_name, second_name in pairs:
        first, second = layers[first_name], layers[second_name]
        if type(first) in _CONVOLUTIONS and getattr(second, "running_mean", None) is not None:
            norm = second.running_mean, second.running_var, second.eps, second.weight, second.bias
            first.weight, first.bias = (
                frozen(p.detach()) for p in fuse_conv_bn_weights(first.weight, first.bias, *norm)
            )
            module.set_submodule(second_name, nn.Identity())
        elif type(first) is nn.ReLU and type(second) in _POOLS and not second.return_indices:
            module.set_submodule(first_name, nn.Identity())
            module.set_submodule(second_name, nn.Sequential(second, nn.ReLU(inplace=True)))
        elif type(second) is nn.ReLU and (type(first) is not Operation or first.name.startswith("aten.add.")):
            second.inplace = True
    return module


def _laid_out(module: nn.Module, device: torch.device) -> nn.Module:
    """A convolution whose weights are channels last gives its output so, and the layers after it follow."""
    for name, layer in list(module.named_modules()):
        if type(layer) is nn.Conv2d and isinstance(layer.weight, nn.Parameter):
            layer.weight = frozen(torch.empty_like(layer.weight, memory_format=torch.channels_last).copy_(layer.weight))
        for kind in (FirstConvolution, HalvingPool):
            if name and device.type == "cpu" and _plain(layer) and kind.fits(layer):
                module.set_submodule(name, kind(layer))
    return module
