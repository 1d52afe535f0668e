"""Watches or changes the torch calls of a forward pass, in eager and exported models alike."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def name_of(function: Any) -> str:
    """The name that `torch.relu`, `Tensor.relu` and `aten.relu.default` share. A property has its own name too."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name.partition(".")[0]


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


class Call(NamedTuple):
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def operands(self) -> list[Tensor]:
        return list(tensors_in([self.args, list(self.kwargs.values())]))

    @property
    def results(self) -> list[Tensor]:
        return [self.args[0]] if self.name == "__setitem__" else list(tensors_in(self.result))


class Interceptor(TorchFunctionMode):
    """Sees one pass. `on_call` runs in place of each call whose name is in `names`, or of every call."""

    names: frozenset[str] | None = None

    def on_call(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if self.names is None or name in self.names:
            return self.on_call(name, func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


class Recorder(Interceptor):
    def __init__(self, names: frozenset[str] | None = None) -> None:
        super().__init__()
        self.names = names
        self.calls: list[Call] = []

    def on_call(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls.append(Call(name, function, args, kwargs, function(*args, **kwargs)))
        return self.calls[-1].result


def layer_output(output: Tensor, name: str) -> None:
    """Tells an interceptor that the layer of this name has given this output."""
    if torch.overrides.has_torch_function((output,)):
        torch.overrides.handle_torch_function(layer_output, (output,), output, name)
