"""Exported (pt2) graphs, made fit to run: in eval mode, on any device, at any batch size."""

import copy
import io
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree

from mlflow_xai.predictors.pytorch.calls import layer_output, name_of
from mlflow_xai.predictors.pytorch.gradients import ConnectedGradients
from mlflow_xai.predictors.pytorch.head import named_outputs

HALVES = (torch.float16, torch.bfloat16)


class _Code:
    """The `forward` that FX has written for a graph. It travels to a worker as text."""

    def __init__(self, text: str, names: dict[str, Any]) -> None:
        self.text, self.names = text, names
        exec(text, scope := dict(names))
        self.forward = scope["forward"]

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return _Code, (self.text, self.names)

    def __deepcopy__(self, memo: Any) -> _Code:
        return self


class Program(nn.Module):
    """A graph's code and tensors without the graph, which would be traced again whenever it is copied or pickled."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__()
        share_tensors(graph, self)
        written = graph.graph.python_code("self")
        self._code = _Code(written.src, written.globals)
        self.eval()

    def forward(self, *inputs: Tensor) -> Any:
        return self._code.forward(self, *inputs)


def share_tensors(giver: nn.Module, taker: nn.Module) -> None:
    taker._modules, taker._parameters, taker._buffers = giver._modules, giver._parameters, giver._buffers


def is_exported(module: nn.Module) -> bool:
    return isinstance(module, fx.GraphModule) and getattr(module, "_out_spec", None) is not None


def export(module: nn.Module, call: Callable[..., Any], arguments: Sequence[Tensor]) -> fx.GraphModule:
    """The graph of `call(module, arguments)`, sharing the module's tensors. The arguments need two rows or more."""
    free = [{0: torch.export.Dim.AUTO} for _ in arguments]
    # A failure prints the partial graph, and recurrent layers warn of their own bookkeeping.
    with redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"), torch.enable_grad():
        program = torch.export.export(_Named(module, call), (tuple(arguments),), dynamic_shapes=(tuple(free),))
    graph: Any = program.module()
    for name, parameter in module.named_parameters(prefix="module", remove_duplicate=False):
        owner, _, attribute = name.rpartition(".")
        setattr(graph.get_submodule(owner), attribute, parameter)
    return tidy(graph, inside="module")[0]


class _Named(nn.Module):
    """Returns a plain dict, since export refuses classes that it does not know."""

    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.call = module, call

    def forward(self, inputs: tuple[Tensor, ...]) -> dict[str, Tensor]:
        with ConnectedGradients():
            return named_outputs(self.call(self.module, inputs))


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """An ATen call's arguments by name, defaults included."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return {}
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    return defaults | dict(zip(defaults, node.args)) | dict(node.kwargs)


def _set(node: fx.Node, name: str, value: Any) -> None:
    position = list(arguments_of(node)).index(name)
    if position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)


def placeholders(graph: fx.GraphModule) -> list[Tensor]:
    """Stand-ins for the inputs, with their shapes and types."""
    return [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]


def frozen_rows(graph: fx.GraphModule) -> int | None:
    rows = placeholders(graph)[0].shape[0]
    return rows if isinstance(rows, int) else None


def copied(module: fx.GraphModule) -> fx.GraphModule:
    """A graph that can be edited, over the same tensors."""
    found = fx.GraphModule(module, copy.deepcopy(module.graph))
    found.meta = dict(module.meta)
    return found


def tidy(exported: Any, inside: str = "") -> tuple[fx.GraphModule, bool]:
    """The graph without guards, train mode or a fixed device, and whether it was in train mode.

    It takes its inputs by position, returns a dict of its outputs, and announces the output of each named layer.
    """
    graph = fx.Graph()
    returned: Any = graph.graph_copy(exported.graph, {})
    outputs = named_outputs(_pytree.tree_unflatten(list(returned), exported._out_spec), fx.Node)
    graph.output(outputs)
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_after(inputs[-1]):
        device = graph.call_function(getattr, (inputs[0], "device"))

    def portable(value: Any) -> Any:
        return device if isinstance(value, torch.device) else value

    training = False
    for node in list(graph.nodes):
        name = name_of(node.target)
        counts_batches = name == "add_" and str(getattr(node.args[0], "target", "")).endswith("num_batches_tracked")
        if node.target == "_guards_fn" or name.startswith(("_assert", "sym_constrain")) or counts_batches:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif node.op == "call_function":
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), portable)
            training |= _leave_training(node)
            paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
            node.meta["layers"] = [path.removeprefix(f"{inside}.") for path in paths if path not in ("", inside)]
    graph.owning_module = exported
    graph.eliminate_dead_code()
    tidied = fx.GraphModule(exported, graph)
    last = {name: node for node in graph.nodes for name in node.meta.get("layers", ())}
    for name, node in last.items():
        if isinstance(node.meta.get("val"), Tensor) and node.meta["val"].ndim > 2:
            with graph.inserting_after(node):
                graph.call_function(layer_output, (node, name))
    tidied.recompile()
    paths = _pytree.tree_leaves_with_path(_pytree.tree_unflatten(inputs, exported._in_spec))
    tidied.meta["input_names"] = [str(getattr(path[-1], "key", node.name)) for path, node in paths]
    names = {node: name for name, node in outputs.items()}
    tidied.meta["returns"] = [names.get(leaf) for leaf in returned], exported._out_spec
    return tidied, training


def on_own_output(graph: fx.GraphModule, function: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    """A function of what a model returned before it was tidied, as one of the dict that it returns now."""
    names, structure = graph.meta["returns"]
    return lambda outputs: function(_pytree.tree_unflatten([outputs.get(name) for name in names], structure))


def in_single_precision(module: fx.GraphModule) -> fx.GraphModule:
    def widened(value: Any) -> Any:
        return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value

    module = copied(module)
    for node in module.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), widened)
    module.recompile()
    return module


def _leave_training(node: fx.Node) -> bool:
    arguments = arguments_of(node)
    if "running_mean" in arguments and arguments["running_mean"] is None:
        return False  # a normalisation without running statistics is the same in both modes
    switches = {"train": False, "training": False, "use_input_stats": False, "dropout_p": 0.0}
    active = [name for name in switches if arguments.get(name)]
    for name in active:
        _set(node, name, switches[name])
    return bool(active)


def thawed(module: fx.GraphModule) -> fx.GraphModule:
    """A guess at a frozen graph for any batch size. The caller must check it on every row that it serves."""
    rows, module = frozen_rows(module), copied(module)
    inputs = module.graph.find_nodes(op="placeholder")
    with module.graph.inserting_after(inputs[-1]):
        size = module.graph.call_function(torch.ops.aten.sym_size.int, (inputs[0], 0))
    for node in module.graph.nodes:
        if name_of(node.target) in ("view", "reshape", "expand") and list(node.args[1])[:1] == [rows]:
            node.update_arg(1, [size, *node.args[1][1:]])
    module.recompile()
    return module


def layer_names(module: fx.GraphModule) -> tuple[str, ...]:
    return tuple(str(node.args[1]) for node in module.graph.find_nodes(op="call_function", target=layer_output))
