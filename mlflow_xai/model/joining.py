"""Finds the layers of a network that read one another, and has such neighbours do their work together."""

from collections import Counter
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from mlflow_xai.model import kernels
from mlflow_xai.model.layers import Operation
from mlflow_xai.model.network import Network, frozen

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_POOLS = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)
_JOINED = (*CONVOLUTIONS, *_NORMS, *_POOLS, nn.ReLU, nn.Flatten, nn.Linear, Operation)
_MOST_REORDERED = 2**22
"""Weights of a linear layer. With more, their copy would cost more than it saves."""
Built = dict[tuple[Any, ...], dict[str, Any]]
"""What each convolution became, by its name and its tensors. Variants of a model share those that they have alike."""


class Pair(NamedTuple):
    """The names of two layers that each run once, of which the second reads the first."""

    first: str
    second: str
    flattened: tuple[int, ...] | None = None
    """The shape of a row of maps, if the first layer flattens those."""


def neighbours(network: Network, probe: Tensor) -> tuple[Tensor, list[Pair]]:
    """The scores, and the pairs in the order in which they run."""
    runs: list[tuple[str, Any, Any]] = []
    hooks = [
        layer.register_forward_hook(lambda _, inputs, output, name=name: runs.append((name, inputs[:1], output)))
        for name, layer in network.module.named_modules()
        if name and type(layer) in _JOINED and _plain(layer)
    ]
    try:
        scores = network(probe)
    finally:
        for hook in hooks:
            hook.remove()
    uses, makers, pairs = Counter(name for name, _, _ in runs), dict[int, Pair](), []
    for name, inputs, output in runs:
        given = inputs[0] if inputs else None
        maker = makers.pop(id(given), None)
        if uses[name] == 1 and isinstance(given, Tensor) and isinstance(output, Tensor):
            flattens = given.ndim == 4 and output.shape == (len(given), given[0].numel())
            makers[id(output)] = Pair(name, "", given.shape[1:] if flattens else None)
            pairs += [maker._replace(second=name)] if maker else []
    return scores, pairs


def join(module: nn.Module, pairs: list[Pair], built: Built) -> None:
    """Joins the pairs in place, and gives each layer its faster kernel. The caller checks the outcome."""
    layers: dict[str, Any] = {name: layer for name, layer in module.named_modules() if _plain(layer)}
    after = {layers[pair.first]: layers[pair.second] for pair in pairs}
    on_cpu = all(weight.is_cpu for weight in module.parameters())
    for name, layer in layers.items():
        if type(layer) in CONVOLUTIONS:
            _join_convolution(name, layer, after, built)
        elif on_cpu and kernels.halves(layer) and _plain(layer):
            layer.forward = kernels.halve
    for first_name, second_name, flattened in pairs:
        first, second = layers[first_name], layers[second_name]
        if type(first) is nn.ReLU and type(second) in _POOLS and not second.return_indices:
            vars(first)["forward"] = _unchanged
            module.set_submodule(second_name, nn.Sequential(second, nn.ReLU(inplace=True)))
        elif type(second) is nn.ReLU and (type(first) is not Operation or first.name.startswith("aten.add.")):
            second.inplace = True
        elif flattened and type(second) is nn.Linear and second.weight.numel() <= _MOST_REORDERED:
            first.forward, vars(second)["forward"] = _unchanged, kernels.flattening(second, flattened)


def _join_convolution(name: str, layer: Any, after: dict[nn.Module, Any], built: Built) -> None:
    """Folds in the batch norm that follows, and the pool after that, where there are such."""
    norm: Any = after[layer] if getattr(after.get(layer), "running_mean", None) is not None else None
    key = name, *map(id, (*layer.parameters(), *((*norm.parameters(), norm.running_mean) if norm else ())))
    if key not in built:
        built[key] = _convolution(layer, norm)
    for attribute, value in built[key].items():
        setattr(layer, attribute, value)
    if norm:
        norm.forward = _unchanged
    pool: Any = after.get(norm or layer)
    pool = after.get(pool) if type(pool) is nn.ReLU else pool
    if kernels.halves(pool) and isinstance(layer.forward, kernels.Narrow) and layer.forward.leaves_room:
        layer.forward, pool.forward = layer.forward.pooled, _unchanged


def _convolution(layer: Any, norm: Any) -> dict[str, Any]:
    """Its new attributes. Weights that are channels last lead all later layers to be so."""
    weight, bias = layer.weight, layer.bias
    if norm:
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        weight, bias = (frozen(values.detach()) for values in fuse_conv_bn_weights(weight, bias, *statistics))
    weight = kernels.channels_last(weight) if weight.ndim == 4 else weight
    forward = kernels.convolution(layer, weight, bias)
    return {"weight": frozen(weight), "bias": frozen(bias)} | ({"forward": forward} if forward else {})


def _unchanged(inputs: Tensor, **_: Any) -> Tensor:
    return inputs


def _plain(layer: nn.Module) -> bool:
    hooks = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
    return not hooks and "forward" not in vars(layer)
