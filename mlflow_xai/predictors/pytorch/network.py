"""A module as a function from its inputs to its scores."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mlflow_xai.inputs.features import tiled
from mlflow_xai.predictors.model import PassCounter
from mlflow_xai.predictors.pytorch.calls import Interceptor, Recorder
from mlflow_xai.predictors.pytorch.channels_last import LayoutGuard
from mlflow_xai.predictors.pytorch.gradients import ConnectedGradients
from mlflow_xai.predictors.pytorch.head import FINAL_ACTIVATIONS, Head
from mlflow_xai.predictors.pytorch.lookups import CodesAsFloats


@dataclass(frozen=True)
class CallingConvention:
    dtypes: tuple[torch.dtype, ...]
    keywords: tuple[str, ...] | None = None
    """The inputs' names, if they are passed by name."""
    as_one_dict: bool = False
    order: tuple[int, ...] | None = None
    """Which input goes in each position, if they are in another order."""
    fewest_rows: int = 1
    most_rows: int | None = None
    codes_as_floats: bool = False
    """Whether whole numbers are passed as floats for their gradient's sake, though some of them are codes."""
    output: Callable[[Any], Tensor] | None = None
    """The user's function from what the module returns to its scores."""

    def typed(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Copies in the types that the module takes. On any row it may write to them."""
        return [
            (part.round() if part.is_floating_point() > dtype.is_floating_point else part).to(
                dtype, copy=True, memory_format=torch.contiguous_format
            )
            for part, dtype in zip(arguments, self.dtypes)
        ]

    def call(self, module: nn.Module, typed: Sequence[Tensor]) -> Any:
        if self.keywords is None:
            returned = module(*(typed if self.order is None else [typed[place] for place in self.order]))
        else:
            named = dict(zip(self.keywords, typed))
            returned = module(named) if self.as_one_dict else module(**named)
        return returned if self.output is None else self.output(returned)


@dataclass(frozen=True)
class Network:
    """Gives (rows, classes): f for each class. With two classes those are the log-odds; a regressor has one column."""

    module: nn.Module
    convention: CallingConvention
    head: Head
    counter: PassCounter
    faster: nn.Module | None = None
    """The module with its convolutions channels last."""

    def __call__(self, arguments: Sequence[Tensor]) -> Tensor:
        return self.head.scores(self.logits(arguments))

    @property
    def modules(self) -> list[nn.Module]:
        return [self.module] if self.faster is None else [self.module, self.faster]

    def logits(self, arguments: Sequence[Tensor], intercept: Callable[[], Interceptor] | None = None) -> Tensor:
        most = self.convention.most_rows
        if not most or len(arguments[0]) <= most:
            return self.one_pass(arguments, intercept)[0]
        parts = zip(*(values.split(most) for values in arguments))
        return torch.cat([self.one_pass(part, intercept)[0] for part in parts])

    def one_pass(
        self, arguments: Sequence[Tensor], intercept: Callable[[], Interceptor] | None = None
    ) -> tuple[Tensor, Any]:
        """The logits from one call of the module, and the interceptor that `intercept()` made for that call."""
        self.counter.count(len(arguments[0]))
        if self.faster is not None:
            try:
                return self._run(self.faster, arguments, [LayoutGuard()], intercept)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:
                pass  # the layout could have made a difference, so the plain module takes over
        return self._run(self.module, arguments, [], intercept)

    def _run(
        self, module: nn.Module, arguments: Sequence[Tensor], modes: list[Any], intercept: Callable[[], Any] | None
    ) -> tuple[Tensor, Any]:
        rows, convention = len(arguments[0]), self.convention
        typed = convention.typed([tiled(part, max(rows, convention.fewest_rows)) for part in arguments])
        activations, own = Recorder(FINAL_ACTIVATIONS), intercept and intercept()
        modes += [activations] if self.head.activation else []
        modes += [own] if own else []
        modes += [CodesAsFloats()] if convention.codes_as_floats else []
        modes += [ConnectedGradients()] if torch.is_grad_enabled() and not isinstance(own, ConnectedGradients) else []
        with ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode)
            returned = convention.call(module, typed)
        logits = self.head.logits(returned, activations.calls, len(typed[0]))
        return logits[:rows] if rows < len(logits) else logits, own

    def to(self, device: torch.device) -> Network:
        for module in self.modules:
            module.to(device)
        mix = self.head.mix
        return copy.replace(self, head=copy.replace(self.head, mix=None if mix is None else mix.to(device)))
