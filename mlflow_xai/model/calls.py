"""Watches or changes the torch calls of a forward pass, in eager and exported models alike."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch.overrides import TorchFunctionMode


def name_of(function: Any) -> str:
    """The name that `torch.relu`, `Tensor.relu` and `aten.relu.default` share."""
    return getattr(function, "__name__", "").partition(".")[0]


class Call(NamedTuple):
    name: str
    arguments: tuple[Any, ...]
    result: Any


class Watch(TorchFunctionMode):
    """Keeps the calls of the given names, or all of them."""

    def __init__(self, names: frozenset[str] | None = None) -> None:
        super().__init__()
        self.names = names
        self.calls: list[Call] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.names is None or name_of(func) in self.names:
            self.calls.append(Call(name_of(func), (*args, *(kwargs or {}).values()), result))
        return result


class Replace(TorchFunctionMode):
    """Runs `handler(function, *args, **kwargs)` in place of the calls of each name."""

    def __init__(self, handlers: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__()
        self.handlers = handlers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = self.handlers.get(name_of(func))
        return handler(func, *args, **(kwargs or {})) if handler else func(*args, **(kwargs or {}))
