"""Has neighbouring layers do their work together, and gives layers their faster kernels."""

import copy
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from mlflow_xai.model import kernels
from mlflow_xai.model.layers import Operation
from mlflow_xai.model.neighbours import CONVOLUTIONS, POOLS, Pair, untouched

_MOST_REORDERED = 2**22
"""Weights of a linear layer. With more, their copy would cost more than it saves."""
Built = dict[tuple[Any, ...], kernels.Kernel]
"""Each convolution's kernel, by its name and its tensors. Variants of a model share those that they have alike."""


def join(module: nn.Module, pairs: list[Pair], built: Built) -> None:
    """Joins the pairs in place, and gives each layer its faster kernel. The caller checks the outcome."""
    layers: dict[str, Any] = {name: layer for name, layer in module.named_modules() if untouched(layer)}
    after = {layers[pair.first]: layers[pair.second] for pair in pairs}
    on_cpu = all(weight.is_cpu for weight in module.parameters())
    for name, layer in layers.items():
        if type(layer) in CONVOLUTIONS:
            _join_convolution(name, layer, after, built)
        elif on_cpu and kernels.halves(layer) and untouched(layer):
            layer.forward = kernels.halve
    for first_name, second_name, flattened in pairs:
        first, second = layers[first_name], layers[second_name]
        if type(first) is nn.ReLU and type(second) in POOLS and not second.return_indices:
            vars(first)["forward"] = _unchanged
            module.set_submodule(second_name, nn.Sequential(second, nn.ReLU(inplace=True)))
        elif type(second) is nn.ReLU and _gives_its_own(first):
            second.inplace = True
        elif flattened and type(second) is nn.Linear and second.weight.numel() <= _MOST_REORDERED:
            first.forward, vars(second)["forward"] = _unchanged, kernels.flattening(second, flattened)


def _join_convolution(name: str, layer: Any, after: dict[nn.Module, Any], built: Built) -> None:
    """Folds in the batch norm that follows, and the pool after that, where there are such."""
    norm: Any = after[layer] if getattr(after.get(layer), "running_mean", None) is not None else None
    key = name, *map(id, (*layer.parameters(), *((*norm.parameters(), norm.running_mean) if norm else ())))
    if key not in built:
        built[key] = _convolution(layer, norm)
    layer.forward = built[key]
    if norm:
        norm.forward = _unchanged
    pool: Any = after.get(norm or layer)
    pool = after.get(pool) if type(pool) is nn.ReLU else pool
    if kernels.halves(pool) and isinstance(layer.forward, kernels.Slim):
        layer.forward, pool.forward = layer.forward.pooled, _unchanged


def _convolution(layer: Any, norm: Any) -> kernels.Kernel:
    """Weights that are channels last lead all later layers to be so."""
    weight, bias = layer.weight, layer.bias
    if norm:
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        weight, bias = (values.detach() for values in fuse_conv_bn_weights(weight, bias, *statistics))
    weight = kernels.channels_last(weight) if weight.ndim == 4 else weight
    return kernels.convolution(layer, weight, bias) or partial(copy.copy(layer)._conv_forward, weight=weight, bias=bias)


def _gives_its_own(layer: Any) -> bool:
    """Whether its output is new memory, and no view of its input."""
    return layer.name.startswith("aten.add.") if type(layer) is Operation else type(layer) is not nn.Flatten


def _unchanged(inputs: Tensor, **_: Any) -> Tensor:
    return inputs
