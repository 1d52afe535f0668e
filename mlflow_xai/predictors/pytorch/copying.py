"""A copy of the user's module that the engine may change."""

import copy
import dis
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from mlflow_xai.core.errors import foreign_bytecode
from mlflow_xai.predictors.pytorch import exported
from mlflow_xai.predictors.pytorch.calls import tensors_in

IN_EVAL_MODE = "Call model.eval() before you log it."
_FIRST_INSTRUCTIONS = ("RESUME", "COPY_FREE_VARS", "MAKE_CELL", "EXTENDED_ARG", "INSTRUMENTED", "ENTER_EXECUTOR")


@dataclass(frozen=True)
class PrivateCopy:
    """In eval mode, on the device, and with frozen parameters."""

    module: nn.Module
    graph: fx.GraphModule | None
    """The graph of an exported model."""
    dtype: torch.dtype
    notes: tuple[str, ...] = ()

    @property
    def half(self) -> bool:
        return self.dtype in exported.HALVES

    @property
    def tolerance(self) -> float:
        """How far rounding may move its scores."""
        return 0.05 if self.half else 1e-3

    def widened(self) -> PrivateCopy:
        """The same in single precision at least, which noise and small removals need."""
        if not self.half:
            return self
        tensors = itertools.chain(self.module.parameters(), self.module.buffers())
        singles = {
            id(t): type(t)(t.float(), False) if isinstance(t, nn.Parameter) else t.float()
            for t in tensors
            if t.is_floating_point()
        }
        module = clone_module(self.module, singles)
        if self.graph is None:
            return PrivateCopy(module, None, torch.float32)
        graph = exported.in_single_precision(self.graph)
        exported.share_tensors(module, graph)
        return PrivateCopy(exported.Program(graph), graph, torch.float32)

    def image_shape(self) -> tuple[int | None, tuple[int, int] | None]:
        """The channels and the size of the images that the model takes, as far as they can be told."""
        if self.graph is not None and (example := exported.placeholders(self.graph)[0]).ndim == 4:
            _, channels, height, width = (side if isinstance(side, int) else None for side in example.shape)
            return channels, (height, width) if height and width else None
        first = next((layer.in_channels for layer in self.module.modules() if isinstance(layer, nn.Conv2d)), None)
        return first if first in (1, 3, 4) else None, None


def private_copy(module: Any, device: torch.device) -> PrivateCopy:
    if isinstance(module, torch.export.ExportedProgram):
        module = module.module()
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(module, "_orig_mod"):
        module = getattr(module, "_orig_mod", None) or module.module
    _check_bytecode(module)
    tensors = itertools.chain(module.parameters(), module.buffers())
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)
    if exported.is_exported(module):
        graph, training = exported.tidy(module)
        module = _frozen(exported.Program(graph), device)
        exported.share_tensors(module, graph)
        note = f"The model was exported in train mode, and is evaluated here in eval mode. {IN_EVAL_MODE}"
        return PrivateCopy(module, graph, dtype, (note,) * training)
    module = _frozen(module, device)
    module.eval()
    for part in module.modules():
        # GPT-2 and its kin refuse a batch without a pad token. No token has this id, so a row scores as it does alone.
        if (
            type(part).__name__.endswith("ForSequenceClassification")
            and getattr(part.config, "pad_token_id", 0) is None
        ):
            part.config.pad_token_id = -1
    return PrivateCopy(module, None, dtype)


def clone_module[M: nn.Module](module: M, replaced: Mapping[int, Tensor] | None = None) -> M:
    """A copy of the structure that shares the tensors, except for those replaced, which are given by their `id`."""
    shared = {id(tensor): tensor for tensor in itertools.chain(module.parameters(), module.buffers())}
    return _deep_copy(module, shared | dict(replaced or {}))


def _frozen(module: Any, device: torch.device) -> Any:
    # A tensor that a training step left on a module cannot be copied with its history.
    left = tensors_in(
        [list(v.values()) if isinstance(v, dict) else v for m in module.modules() for v in vars(m).values()]
    )
    module = _deep_copy(module, {id(value): value.detach().clone() for value in left if not value.is_leaf}).to(device)
    for parameter in module.parameters():
        parameter.detach_().grad = None
    return module


def _deep_copy(module: Any, memo: dict[int, Any]) -> Any:
    """What cannot be copied, such as a lock or an open file, is shared."""
    try:
        return copy.deepcopy(module, dict(memo))
    except TypeError, RuntimeError:
        modules = {id(part): part for part in module.modules()}
        for value in (v for part in module.modules() for name, v in vars(part).items() if name != "_modules"):
            try:
                copy.deepcopy(value, memo | modules)
            except TypeError, RuntimeError:
                memo[id(value)] = value
        return copy.deepcopy(module, memo)


def _check_bytecode(module: nn.Module) -> None:
    """A module that its owner has unpickled does not say which Python made it, but its first instruction does."""
    codes = (getattr(kind.forward, "__code__", None) for kind in {type(part) for part in module.modules()})
    # `co_code` would interpret the bytes, and this gives them as they are.
    if any(code and not dis.opname[code._co_code_adaptive[0]].startswith(_FIRST_INSTRUCTIONS) for code in codes):
        raise foreign_bytecode("an older Python")
