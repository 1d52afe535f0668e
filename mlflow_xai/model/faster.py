"""A faster form of a convolutional network, at the same precision and checked against the original."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from mlflow_xai.model.network import Network, agree, frozen, twin

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def faster(network: Network, probe: Tensor) -> Network:
    """The first form that gives the same scores: batch norm folded and channels last, one of the two, or neither."""
    if not any(type(layer) in _CONVOLUTIONS for layer in network.modules()):
        return network
    expected, pairs = _norms_after_convolutions(network, probe)
    for folded in [pairs, []] if pairs else [[]]:
        module = _channels_last(_folded(twin(network.module), folded))
        for mended in (network.calling.mended, network.calling.mended | {"view"}):
            candidate = network.but(module=module, calling=replace(network.calling, mended=mended))
            try:
                if agree(candidate(probe), expected):
                    return candidate
                break
            except (RuntimeError, TypeError, AttributeError):
                continue  # the model's own code depends on the layout, or on a layer that is gone
    return network


def _norms_after_convolutions(network: Network, probe: Tensor) -> tuple[Tensor, list[tuple[str, str]]]:
    """The scores, and the names of each convolution and the batch norm that reads it, where both run once."""
    runs: list[tuple[str, Any, Any]] = []
    hooks = [
        layer.register_forward_hook(lambda _, inputs, output, name=name: runs.append((name, inputs[:1], output)))
        for name, layer in network.module.named_modules()
        if type(layer) in _CONVOLUTIONS + _NORMS and not layer._forward_hooks and not layer._forward_pre_hooks
    ]
    try:
        scores = network(probe)
    finally:
        for hook in hooks:
            hook.remove()
    layers, uses = dict(network.module.named_modules()), Counter(name for name, _, _ in runs)
    once = [run for run in runs if uses[run[0]] == 1]
    makers = {id(output): name for name, _, output in once if type(layers[name]) in _CONVOLUTIONS}
    return scores, [
        (makers.pop(id(inputs[0])), name)
        for name, inputs, _ in once
        if getattr(layers[name], "running_mean", None) is not None and inputs and id(inputs[0]) in makers
    ]


def _folded(module: nn.Module, pairs: list[tuple[str, str]]) -> nn.Module:
    for convolution_name, norm_name in pairs:
        convolution, norm = (module.get_submodule(name) for name in (convolution_name, norm_name))
        parts: list[Any] = [getattr(norm, name) for name in ("running_mean", "running_var", "eps", "weight", "bias")]
        own: list[Any] = [convolution.weight, convolution.bias]
        convolution.weight, convolution.bias = (frozen(part.detach()) for part in fuse_conv_bn_weights(*own, *parts))
        module.set_submodule(norm_name, nn.Identity())
    return module


def _channels_last(module: nn.Module) -> nn.Module:
    """A convolution whose weights are channels last gives its output so, and the layers after it follow."""
    for layer in module.modules():
        if type(layer) is nn.Conv2d and isinstance(layer.weight, nn.Parameter):
            layer.weight = frozen(torch.empty_like(layer.weight, memory_format=torch.channels_last).copy_(layer.weight))
    return module
