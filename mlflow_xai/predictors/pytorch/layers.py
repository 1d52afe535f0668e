"""The graph step: every use of an activation, a pool or a layer becomes a module of its own.

Captum's DeepLift, guided backprop, deconvolution and LRP work by hooks on modules. Without this step they
silently return another method's map on exported graphs, functional activations and modules that are used twice.
"""

import math
import operator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from mlflow_xai.predictors.pytorch.calls import name_of
from mlflow_xai.predictors.pytorch.exported import Program, arguments_of, copied, placeholders
from mlflow_xai.predictors.pytorch.head import FINAL_ACTIVATIONS, Head

# fmt: off
_ALWAYS_LINEAR = {
    "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "t", "contiguous",
    "clone", "alias", "expand", "repeat", "select", "slice", "narrow", "cat", "concat", "stack", "pad",
    "constant_pad_nd", "add", "sub", "rsub", "neg", "mean", "sum", "to", "type_as", "split", "chunk", "unbind",
    "split_with_sizes", "getitem", "avg_pool1d", "avg_pool2d", "avg_pool3d", "adaptive_avg_pool1d",
    "adaptive_avg_pool2d", "adaptive_avg_pool3d", "upsample_nearest2d", "upsample_bilinear2d", "pixel_shuffle",
    "movedim", "flip", "roll",
}
_LINEAR_IN_ONE = {
    "linear", "matmul", "mm", "bmm", "addmm", "mul", "conv1d", "conv2d", "conv3d", "conv_transpose1d",
    "conv_transpose2d", "conv_transpose3d",
}
# fmt: on
_ACTIVATIONS: dict[str, Any] = {
    "relu": lambda _: nn.ReLU(),
    "leaky_relu": lambda given: nn.LeakyReLU(given["negative_slope"]),
    "elu": lambda given: nn.ELU(given["alpha"]) if given["scale"] == given["input_scale"] == 1 else None,
    "sigmoid": lambda _: nn.Sigmoid(),
    "tanh": lambda _: nn.Tanh(),
    "softplus": lambda given: nn.Softplus(given["beta"], given["threshold"]),
}


@dataclass(frozen=True)
class Layers:
    module: nn.Module
    nonlinear: frozenset[str]
    """The operations on the way from input to output that are not linear."""


class _Slot(NamedTuple):
    position: int


class Operation(nn.Module):
    """One ATen call. What depends on the input comes by position, so that hooks see that and nothing else."""

    def __init__(self, node: fx.Node, operands: list[fx.Node]) -> None:
        super().__init__()
        self.name = str(node.target)
        slots = {operand: _Slot(position) for position, operand in enumerate(operands)}
        self.template = _filled((node.args, node.kwargs), fx.Node, slots.__getitem__)

    def forward(self, *flowing: Tensor, fixed: tuple[Any, ...] = ()) -> Tensor:
        operands = flowing + fixed
        args, kwargs = _filled(self.template, _Slot, lambda slot: operands[slot.position])
        return _aten(self.name)(*args, **kwargs)


@cache
def _aten(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def _filled(template: Any, kind: type, fill: Any) -> Any:
    if isinstance(template, kind):
        return fill(template)
    if isinstance(template, dict):
        return {name: _filled(item, kind, fill) for name, item in template.items()}
    return [_filled(item, kind, fill) for item in template] if isinstance(template, list | tuple) else template


def as_layers(source: fx.GraphModule, head: Head) -> Layers:
    """The graph in modules, cut off at the logits. The caller checks that it still gives the original's outputs."""
    module = copied(source)
    graph = module.graph
    _cut(graph, head)
    for node in list(graph.nodes):
        _simplify(node)
    graph.eliminate_dead_code()

    rows = str(placeholders(module)[0].shape[0])
    flowing = set(graph.find_nodes(op="placeholder"))
    nonlinear: set[str] = set()
    for node in list(graph.nodes):
        value, name = node.meta.get("val"), name_of(node.target)
        operands = [operand for operand in node.all_input_nodes if operand in flowing]
        if node.op != "call_function" or not operands or not isinstance(value, Tensor | list | tuple):
            continue
        flowing.add(node)
        layer = _layer(node, module) if len(operands) == 1 else None
        if name in _ACTIVATIONS and (layer is None or str(node.meta["val"].shape[0]) != rows):
            nonlinear.add(f"{name} in this form")
        elif not _is_linear(node, operands):
            nonlinear.add("max_pool" if "max_pool" in name and layer else name)
        if not isinstance(value, Tensor) or not hasattr(node.target, "_schema"):
            continue
        target = f"step_{node.name}"
        fixed = [operand for operand in node.all_input_nodes if operand not in flowing]
        module.add_module(target, layer or Operation(node, operands + fixed))
        node.op, node.target, node.args = "call_module", target, tuple(operands)
        node.kwargs = {"fixed": tuple(fixed)} if fixed and not layer else {}
    graph.eliminate_dead_code()
    module.recompile()
    return Layers(Program(module), frozenset(nonlinear))


def _cut(graph: fx.Graph, head: Head) -> None:
    output = graph.output_node()
    returned: Any = output.args[0]
    logits = returned[head.output]
    for node in graph.nodes:
        name, shape = name_of(node.target), getattr(node.meta.get("val"), "shape", ())
        if (
            head.activation
            and name in FINAL_ACTIVATIONS
            and ("softmax" in name, math.prod(shape[1:])) == head.activation[:2]
        ):
            logits = node.args[0]
    output.args = ({head.output: logits},)


def _simplify(node: fx.Node) -> None:
    """Drops dropout and `detach`, and makes in-place calls and views into their plain forms."""
    name, aten = name_of(node.target), torch.ops.aten
    target: Any = node.target
    if name == "detach" or ("dropout" in name and arguments_of(node).get("train") is False):
        source: Any = node.args[0]
        node.replace_all_uses_with(source)
        node.graph.erase_node(node)
    elif target is aten.view.default:
        node.target = aten.reshape.default
    elif name.endswith("_") and node.users and hasattr(target, "_schema") and name != "copy_":
        node.target = getattr(getattr(aten, name[:-1], None), target._overloadname, target)
    elif (
        name == "getitem"
        and node.args[1] == 0
        and name_of(getattr(node.args[0], "target", None)).startswith("adaptive_max")
    ):
        pool: Any = node.args[0]
        sizes = list(zip(pool.args[0].meta["val"].shape[2:], pool.args[1]))
        if all(isinstance(before, int) and before % after == 0 for before, after in sizes):
            window = [before // after for before, after in sizes]
            node.target, node.args = getattr(aten, f"max_pool{len(window)}d").default, (pool.args[0], window, window)


def _is_linear(node: fx.Node, operands: list[fx.Node]) -> bool:
    name = name_of(node.target)
    if name in _LINEAR_IN_ONE:
        return sum(argument in operands for argument in node.args if isinstance(argument, fx.Node)) == 1
    if name in ("div", "batch_norm"):
        given = arguments_of(node)
        return operands == [node.args[0]] and node.args[1] not in operands and not given.get("training")
    return name in _ALWAYS_LINEAR and (name != "to" or node.meta["val"].is_floating_point())


def _layer(node: fx.Node, module: fx.GraphModule) -> nn.Module | None:
    """The torch.nn module that does what the node does, if there is one."""
    name, given = name_of(node.target), arguments_of(node)
    if name in _ACTIVATIONS:
        return _ACTIVATIONS[name](given)
    first, *others = node.all_input_nodes
    if first is not node.args[0] or any(other.op != "get_attr" for other in others):
        return None
    given = {
        key: operator.attrgetter(str(value.target))(module) if value in others else value
        for key, value in given.items()
    }
    layer: Any = None
    if name in ("max_pool1d", "max_pool2d", "max_pool3d"):
        window = [given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"], given["dilation"]]
        layer = getattr(nn, f"MaxPool{name[-2:]}")(*map(_sides, window), ceil_mode=given["ceil_mode"])
    elif name == "linear" and given["weight"].ndim == 2:
        layer = linear(given["weight"], given["bias"])
    elif name in ("conv1d", "conv2d", "conv3d"):
        weight, settings = given["weight"], [_sides(given[key]) for key in ("stride", "padding", "dilation", "groups")]
        shape = weight.shape[1] * given["groups"], len(weight), tuple(weight.shape[2:])
        layer = getattr(nn, f"Conv{name[-2:]}")(*shape, *settings, device="meta")
        layer.weight, layer.bias = frozen(weight), frozen(given["bias"])
    elif name == "batch_norm" and not given["training"]:
        kind = getattr(nn, f"BatchNorm{max(1, node.meta['val'].ndim - 2)}d")
        layer = kind(len(given["running_mean"]), given["eps"], affine=False).to(given["running_mean"].device)
        layer.weight, layer.bias = frozen(given["weight"]), frozen(given["bias"])
        layer.running_mean, layer.running_var = given["running_mean"], given["running_var"]
    return layer


def frozen(values: Tensor | None) -> Any:
    """The values as a parameter that takes no gradient. A parameter stays the same object."""
    return values if values is None or isinstance(values, nn.Parameter) else nn.Parameter(values, requires_grad=False)


def linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = frozen(weight), frozen(bias)
    return layer


def _sides(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    return value[0] if len(value) == 1 else tuple(value)
