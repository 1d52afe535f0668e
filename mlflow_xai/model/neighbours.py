"""Finds the layers of a network whose output goes to one other layer and nowhere else."""

import math
from collections import Counter, defaultdict
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils import _pytree

from mlflow_xai.model.calls import Watch
from mlflow_xai.model.layers import Operation
from mlflow_xai.model.network import Network

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
POOLS = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_WATCHED = (*CONVOLUTIONS, *POOLS, *_NORMS, nn.ReLU, nn.Flatten, nn.Linear, Operation)
_BRANCHING = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist"}
"""Calls by which a model's path can depend on its input, so that one pass does not show who reads what."""


class Pair(NamedTuple):
    """The names of two layers that each run once, of which the second alone reads the first."""

    first: str
    second: str
    flattened: tuple[int, ...] | None
    """The shape of a row of maps, if the first layer flattens those."""


class _Run(NamedTuple):
    name: str
    given: Tensor
    output: Tensor
    calls: range
    """The places of its torch calls among those of the pass."""


def untouched(layer: nn.Module) -> bool:
    """Whether the layer does just what its class says."""
    hooks = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
    return not hooks and "forward" not in vars(layer)


def neighbours(network: Network, probe: Tensor) -> tuple[Tensor, list[Pair]]:
    """The scores, and the pairs in the order in which they run."""
    scores, watch, runs = _watched(network, probe)
    if any(call.name in _BRANCHING for call in watch.calls):
        return scores, []
    reads = defaultdict(list)
    for place, call in enumerate(watch.calls):
        for value in () if "dropout" in call.name and call.result is call.arguments[0] else call.arguments:
            for leaf in _pytree.tree_leaves(value) if isinstance(value, list | tuple) else [value]:
                reads[id(leaf)].append(place)
    makers, pairs = dict[int, _Run](), []
    for run in runs:
        if maker := makers.pop(id(run.given), None):
            # After a layer that works in place, those who read the tensor read that layer's output.
            held = range(maker.calls.stop, run.calls.stop if run.output is run.given else len(watch.calls))
            if all(place in run.calls for place in reads[id(run.given)] if place in held):
                pairs.append(Pair(maker.name, run.name, _flattened(maker)))
        makers[id(run.output)] = run
    return scores, pairs


def _watched(network: Network, probe: Tensor) -> tuple[Tensor, Watch, list[_Run]]:
    """The scores, the calls of the pass, and the layers that ran once in it."""
    watch, starts, runs = Watch(), dict[str, int](), list[_Run]()

    def begin(name: str, *_: Any) -> None:
        starts[name] = len(watch.calls)

    def end(name: str, _: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        runs.append(_Run(name, inputs[0] if inputs else output, output, range(starts[name], len(watch.calls))))

    hooks = [
        hook
        for name, layer in network.module.named_modules()
        if name and type(layer) in _WATCHED and untouched(layer)
        for hook in (
            layer.register_forward_pre_hook(partial(begin, name)),
            layer.register_forward_hook(partial(end, name)),
        )
    ]
    try:
        with watch:
            scores = network(probe)
    finally:
        for hook in hooks:
            hook.remove()
    uses = Counter(run.name for run in runs)
    return scores, watch, [run for run in runs if uses[run.name] == 1]


def _flattened(run: _Run) -> tuple[int, ...] | None:
    shape = run.given.shape
    return shape[1:] if len(shape) == 4 and run.output.shape == (shape[0], math.prod(shape[1:])) else None
