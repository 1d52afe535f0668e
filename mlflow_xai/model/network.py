"""A module between the engine's tensor and its scores."""

import copy
import itertools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mlflow_xai.core.features import Features
from mlflow_xai.model.calls import Replace, Watch
from mlflow_xai.model.head import SQUASHES, Head

GRADIENT_COST = 2.5
"""A forward and a backward pass, in forward passes."""


@dataclass
class Meter:
    """What all forms of one model share: the memory that a pass may fill, and a count of the work done."""

    budget: int = 0
    passes: float = 0
    watch: Callable[[], None] | None = None

    def count(self, rows: int) -> None:
        if self.watch:
            self.watch()
        self.passes += rows * (GRADIENT_COST if torch.is_grad_enabled() else 1)

    def __deepcopy__(self, memo: Any) -> Meter:
        return self


@dataclass(frozen=True)
class Calling:
    """How a module must be called."""

    features: Features
    dtypes: tuple[torch.dtype, ...]
    copies: bool = True
    """Whether it writes to its input, and so needs a copy."""
    fewest: int = 1
    most: int | None = None
    """The most rows in one call, where the batch size is frozen."""
    mended: frozenset[str] = frozenset()
    """The calls that are to run as `MENDS` has them."""

    def arguments(self, inputs: Tensor) -> list[Tensor]:
        parts = zip(self.features.unpack(inputs), self.dtypes)
        return [
            (part if dtype.is_floating_point else part.round()).to(dtype, copy=self.copies).contiguous()
            for part, dtype in parts
        ]


class Shift(nn.Module):
    """Takes a constant off the input."""

    amount: Tensor

    def __init__(self, amount: Tensor) -> None:
        super().__init__()
        self.register_buffer("amount", amount)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs - self.amount


class Network(nn.Module):
    """Gives (rows, classes): f for each class. With two classes those are the log-odds; a regressor has one column."""

    def __init__(self, module: nn.Module, calling: Calling, head: Head, meter: Meter, shift: Shift | None = None):
        super().__init__()
        self.module, self.calling, self.head, self.meter, self.shift = module, calling, head, meter, shift
        # A layer, and not a product, so that LRP finds it.
        self.mix = None if head.mix is None else linear(head.mix, None)
        self.training = False

    def but(self, **changes: Any) -> Network:
        parts = {name: getattr(self, name) for name in ("module", "calling", "head", "meter", "shift")}
        return Network(**parts | changes)

    def forward(self, inputs: Tensor) -> Tensor:
        self.meter.count(len(inputs))
        if self.shift is not None:
            inputs = self.shift(inputs)
        most = self.calling.most
        logits = torch.cat([self._logits(part) for part in inputs.split(most)]) if most else self._logits(inputs)
        return self.mixed(logits)

    def mixed(self, logits: Tensor) -> Tensor:
        return logits if self.mix is None else self.mix(logits)

    def _logits(self, inputs: Tensor) -> Tensor:
        rows, fewest = len(inputs), self.calling.fewest
        arguments = self.calling.arguments(padded(inputs, fewest))
        squashes = Watch(SQUASHES)
        mends = {name: MENDS[name] for name in self.calling.mended}
        with squashes if self.head.squash else nullcontext(), Replace(mends) if mends else nullcontext():
            returned = self.module(*arguments)
        logits = self.head.logits(returned, squashes.calls, max(rows, fewest)).to(inputs.dtype)
        return logits[:rows] if rows < fewest else logits


def _without_cudnn(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        return function(*args, **kwargs)
    finally:
        torch.backends.cudnn.enabled = enabled


# cuDNN has no backward pass for a recurrent layer in eval mode, and a channels-last tensor has no flat view.
RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
MENDS: dict[str, Callable[..., Any]] = dict.fromkeys(RECURRENT, _without_cudnn)
MENDS["view"] = lambda _, tensor, *shape: tensor.reshape(*shape)


def padded(inputs: Tensor, rows: int) -> Tensor:
    """The inputs, repeated until there are that many rows at least."""
    return inputs if len(inputs) >= rows else inputs[torch.arange(rows, device=inputs.device) % len(inputs)]


def frozen(values: Tensor | None) -> Any:
    """The values as a parameter that takes no gradient. A parameter stays the same object."""
    return values if values is None or isinstance(values, nn.Parameter) else nn.Parameter(values, requires_grad=False)


def linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = frozen(weight), frozen(bias)
    return layer


def twin[M: nn.Module](module: M, replaced: Mapping[int, Tensor] | None = None) -> M:
    """A copy of the structure that shares the tensors, except for those replaced, which are given by their `id`."""
    shared: dict[int, Any] = {id(tensor): tensor for tensor in itertools.chain(module.parameters(), module.buffers())}
    return copy.deepcopy(module, shared | dict(replaced or {}))


def slopes(network: Network, probe: Tensor) -> tuple[Tensor, Tensor]:
    """The scores, and the largest size that the gradient of each element reaches in the probe."""
    with torch.enable_grad():
        inputs = probe.clone().requires_grad_()
        scores = network(inputs)
        total = (scores * torch.linspace(1, 2, scores.shape[1]).to(scores) ** 3).sum()
        found = torch.autograd.grad(total, inputs, allow_unused=True)[0] if total.requires_grad else None
    return scores.detach(), torch.zeros_like(probe[0]) if found is None else found.abs().amax(0)


def agree(found: Tensor, expected: Tensor, tolerance: float = 1e-4) -> bool:
    """Whether two forms of a model give the same scores, up to rounding."""
    return found.shape == expected.shape and bool(
        (found - expected).abs().max() <= tolerance * expected.abs().max().clamp(min=1e-2)
    )
