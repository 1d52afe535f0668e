"""The one faster form: convolutions whose weights, and so whose outputs, lie in memory with the channels last."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from mlflow_xai.predictors.pytorch.calls import Interceptor
from mlflow_xai.predictors.pytorch.copying import clone_module

_VIEWS = frozenset({"view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous"})
_SEE_THE_LAYOUT = frozenset({"as_strided", "stride", "is_contiguous", "data_ptr", "untyped_storage", "numpy"})


def with_channels_last(module: nn.Module, weights: Collection[str]) -> nn.Module:
    """A clone that has those parameters channels last. `contiguous` would leave those of one channel as they are."""
    replaced = {
        id(weight): nn.Parameter(torch.empty_like(weight, memory_format=torch.channels_last).copy_(weight), False)
        for weight in map(module.get_parameter, weights)
    }
    return clone_module(module, replaced)


class LayoutGuard(Interceptor):
    """Proves of each pass that the layout made no difference, or raises so that the plain model takes over.

    Code can tell the layout only by asking for it, or by writing to what it takes for a view or for a copy.
    """

    names = _VIEWS | _SEE_THE_LAYOUT

    def __init__(self) -> None:
        super().__init__()
        self._unwritten: list[tuple[Tensor, int]] = []

    def on_call(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in _SEE_THE_LAYOUT:
            raise RuntimeError(f"The model calls {name}, which depends on the memory layout.")
        given = args[0] if args else kwargs["input"]
        if given.is_contiguous() and given.ndim < 3:
            return function(*args, **kwargs)
        try:
            found = function(*args, **kwargs)
        except RuntimeError:
            found = function(given.contiguous(), *args[1:], **kwargs)
        self._unwritten += [(tensor, tensor._version) for tensor in (given, found)]
        return found

    def __exit__(self, kind: Any, *error: Any) -> None:
        super().__exit__(kind, *error)
        if kind is None and any(tensor._version != version for tensor, version in self._unwritten):
            raise RuntimeError("The model writes to a tensor that is a view in one memory layout and not in the other.")
