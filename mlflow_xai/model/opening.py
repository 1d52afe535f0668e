"""Copies a user's module, and tries it on a few rows to learn how to call it and how to read it."""

import copy
import dis
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, first_line, foreign_bytecode
from mlflow_xai.core.features import Features
from mlflow_xai.model import exported
from mlflow_xai.model.calls import Call, Watch
from mlflow_xai.model.head import SQUASHES, find_head, named_outputs
from mlflow_xai.model.model import FREE_THE_BATCH, Model
from mlflow_xai.model.network import RECURRENT, Calling, Meter, Network, agree, padded

_STRONGER = 1024
_FIRST_INSTRUCTIONS = ("RESUME", "COPY_FREE_VARS", "MAKE_CELL", "EXTENDED_ARG", "INSTRUMENTED", "ENTER_EXECUTOR")
_IN_EVAL_MODE = "Call model.eval() before you log it."


@dataclass
class Copy:
    """A module that the engine may change."""

    module: nn.Module
    graph: fx.GraphModule | None
    dtype: torch.dtype
    notes: list[str]
    half: nn.Module | None = None
    """The module at its own half precision, for code that insists on it."""

    def image_shape(self) -> tuple[int | None, tuple[int, int] | None]:
        """The channels and the size of the images that the model takes, as far as they can be told."""
        if self.graph is not None and (example := exported.placeholders(self.graph)[0]).ndim == 4:
            _, channels, height, width = (side if isinstance(side, int) else None for side in example.shape)
            return channels, (height, width) if height and width else None
        first = next((layer.in_channels for layer in self.module.modules() if isinstance(layer, nn.Conv2d)), None)
        return first if first in (1, 3, 4) else None, None


def copy_of(module: Any, device: torch.device) -> Copy:
    """The module in eval mode on the device, with frozen parameters, in single precision at least."""
    if isinstance(module, torch.export.ExportedProgram):
        module = module.module()
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(module, "_orig_mod"):
        module = getattr(module, "_orig_mod", None) or module.module
    _check_bytecode(module)
    tensors = itertools.chain(module.parameters(), module.buffers())
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)
    widen, graph, half, notes = dtype in exported.HALVES, None, None, []
    if exported.is_exported(module):
        graph, training = exported.tidy(module, widen=widen)
        module = _private(exported.Program(graph), device)
        exported.share_tensors(module.float() if widen else module, graph)
        if training:
            notes.append(f"The model was exported in train mode, and is evaluated here in eval mode. {_IN_EVAL_MODE}")
    else:
        module = _private(module, device)
        module.eval()
        if widen:
            half, module = module, _private(module, device).float()
    return Copy(module, graph, torch.float32 if widen else dtype, notes, half)


def _check_bytecode(module: nn.Module) -> None:
    """A module that its owner has unpickled does not say which Python made it, but its first instruction does."""
    codes = (getattr(kind.forward, "__code__", None) for kind in {type(part) for part in module.modules()})
    # `co_code` would interpret the bytes, and this gives them as they are.
    if any(code and not dis.opname[code._co_code_adaptive[0]].startswith(_FIRST_INSTRUCTIONS) for code in codes):
        raise foreign_bytecode("an older Python")


def _private(module: Any, device: torch.device) -> Any:
    # A tensor that a training step left on a module cannot be copied with its history.
    left = _pytree.tree_leaves([list(vars(part).values()) for part in module.modules()])
    memo = {id(value): value.detach().clone() for value in left if isinstance(value, Tensor) and not value.is_leaf}
    try:
        module = copy.deepcopy(module, memo).to(device)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"The model cannot be copied ({first_line(error)}). Pass a module that can.") from error
    for parameter in module.parameters():
        parameter.detach_().grad = None
    return module


def open_model(
    source: Copy, features: Features, probe: Tensor, whole: Sequence[bool], options: Options, labels: int | None
) -> Model:
    """The model. `whole` marks inputs that the user holds as integers, and `labels` counts the classes in the data."""
    failure: Exception | None = None
    for module, calling in _attempts(source, features, whole):
        trial = padded(probe, max(2, calling.fewest))[: calling.most]
        try:
            returned, calls, writes = _try(module, calling, trial)
            break
        except Exception as error:  # the user's code, which may fail in any way on the wrong input
            failure = failure or error
    else:
        assert failure is not None
        raise InputError(_misfit(features, first_line(failure))) from failure
    stack = _stack(module, calls)
    head = find_head(returned, calls, len(trial), options, labels, partial(_extremes, module, calling, trial, stack))
    if head.form != "logits" and head.mix is None:
        source.notes.append(
            "The model's logits are hidden behind its probabilities, so f is the log-probability. Log a model that "
            "returns logits to compare it with others."
        )
    meter = Meter(pass_budget(module, probe.device))
    operations = {call.name for call in calls}
    plain = Network(module, replace(calling, copies=writes, mended=RECURRENT & operations), head, meter)
    squashes = [call for call in calls if call.name in SQUASHES]
    scores = plain.mixed(head.logits(returned, squashes, len(trial)).to(probe.dtype))
    scores = plain(probe) if len(scores) < len(probe) else scores[: len(probe)].detach()
    plain = _row_by_row(plain, probe, scores, 0.05 if module is source.half else 1e-3)
    graph = source.graph
    if graph is not None and calling.most:
        source.notes.append(f"The model's batch size is frozen at {calling.most}, which can be slow. {FREE_THE_BATCH}")
        # The recurrent kernels do not check the size of their state, and write past it if the guess is wrong.
        if not any(name.startswith(tuple(RECURRENT)) for name in operations):
            plain, graph = _thaw(plain, graph, probe, scores)
    made = {id(c.result.untyped_storage()): c.result.nbytes for c in calls if isinstance(c.result, Tensor)}
    footprint = max(sum(made.values()) / trial.numel(), probe.element_size() * 8)
    return Model(plain, probe, scores.shape[1], options.threshold, footprint, stack, frozenset(operations), graph)


def _attempts(source: Copy, features: Features, whole: Sequence[bool]) -> Iterator[tuple[nn.Module, Calling]]:
    if source.graph is not None:
        examples, rows = exported.placeholders(source.graph), exported.frozen_rows(source.graph)
        takes = [tuple(side if isinstance(side, int) else -1 for side in example.shape[1:]) for example in examples]
        given = features.given
        if [len(shape) for shape in takes] != [len(shape) for shape in given] or any(
            side not in (-1, have) for pair in zip(takes, given) for side, have in zip(*pair)
        ):
            raise InputError(_misfit(features, f"it was logged for {', '.join(map(str, takes))}"))
        dtypes = tuple(source.dtype if example.dtype in exported.HALVES else example.dtype for example in examples)
        yield source.module, Calling(features, dtypes, fewest=rows or 1, most=rows)
        return
    for module in [source.module] if source.half is None else [source.module, source.half]:
        dtype = next(module.parameters()).dtype if module is source.half else source.dtype
        yield module, Calling(features, (dtype,) * len(whole))
        if any(whole):
            yield module, Calling(features, tuple(torch.int64 if integers else dtype for integers in whole))


def _try(module: nn.Module, calling: Calling, trial: Tensor) -> tuple[Any, list[Call], bool]:
    """What the module returns, the calls that it makes, and whether it writes to its input."""
    with torch.enable_grad():
        arguments = calling.arguments(trial.clone().requires_grad_())
        versions = [argument._version for argument in arguments]
        with Watch() as watch:
            returned = module(*arguments)
    return returned, watch.calls, versions != [argument._version for argument in arguments]


def _extremes(module: nn.Module, calling: Calling, trial: Tensor, stack: list[list[str]], output: str) -> Tensor:
    def run(inputs: Tensor) -> Tensor:
        return named_outputs(module(*calling.arguments(inputs)))[output]

    usual, parameters = run(trial), dict(module.named_parameters())
    for layer in reversed(stack):
        kept, found = {name: parameters[name].clone() for name in layer}, []
        for factor in (_STRONGER, -_STRONGER, 1):
            for name, values in kept.items():
                parameters[name].data.copy_(values * factor)
            found += [run(trial)] if factor != 1 else []
        if any(not torch.equal(values, usual) for values in found):
            return torch.stack(found)
    # No layer moves the output, so the inputs must. One that nothing moves shows no bound, and passes for a logit.
    return usual.new_tensor(torch.inf) if stack else torch.stack([run(trial * sign * _STRONGER) for sign in (1, -1)])


def _misfit(features: Features, cause: str) -> str:
    shapes = ", ".join(map(str, features.given))
    if features.channels_last:
        remedy = "The data is channels-last; if the model takes channels first, pass inputs.transpose(0, 3, 1, 2)."
    elif features.kind == "table":
        remedy = (
            f"It was given the columns {', '.join(features.columns[:30])}. Columns that other options name, such as "
            "`sensitive`, are left out unless `inputs` lists them."
        )
    else:
        remedy = "Give the inputs as the model takes them; images are (rows, channels, height, width)."
    return f"The model does not run on samples of shape {shapes}: {cause}. {remedy}"


def _row_by_row(network: Network, probe: Tensor, scores: Tensor, tolerance: float) -> Network:
    """Checks that a row's scores are its own, and finds out whether the model can take one row alone."""
    try:
        alone = network(probe[-1:])
    except RuntimeError, IndexError, ValueError:  # as after squeeze(), which takes the axis of the rows with it
        network = network.but(calling=replace(network.calling, fewest=2))
        alone = network(probe[-1:])
    if not agree(torch.cat([network(probe[:-1]), alone]) if len(probe) > 1 else alone, scores, tolerance):
        raise InputError(
            "The model's output for a row changes from call to call, or with the other rows in its batch. Look for "
            f"dropout, noise or batch statistics that stay on, or dynamic quantisation. {_IN_EVAL_MODE}"
        )
    return network


def _thaw(network: Network, graph: fx.GraphModule, probe: Tensor, scores: Tensor) -> tuple[Network, fx.GraphModule]:
    free = exported.thawed(graph)
    candidate = network.but(module=exported.Program(free), calling=replace(network.calling, fewest=1, most=None))
    rows = len(probe) + (network.calling.most or 0)
    try:
        if len(probe) > 1 and agree(candidate(padded(probe, rows)), padded(scores, rows)):
            return candidate, free
    except RuntimeError, IndexError:
        pass  # the batch size is written into more of the graph than its shapes
    return network, graph


def _stack(module: nn.Module, calls: list[Call]) -> list[list[str]]:
    names = {id(tensor): name for name, tensor in module.named_parameters() if tensor.is_floating_point()}
    used = [id(value) for call in calls if call.name != "__get__" for value in _pytree.tree_leaves(call.arguments)]
    layers: dict[str, list[str]] = {}
    for identity in dict.fromkeys(used):
        if identity in names:
            layers.setdefault(names[identity].rpartition(".")[0], []).append(names[identity])
    return list(layers.values())


def pass_budget(module: nn.Module, device: torch.device) -> int:
    """The bytes of activations for one pass. On a CPU they should stay in the cache, but must outweigh the weights."""
    if device.type == "cuda":
        return min(2**33, torch.cuda.mem_get_info(device)[0] // 6)
    return min(2**29, max(2**25, 4 * sum(parameter.nbytes for parameter in module.parameters())))
