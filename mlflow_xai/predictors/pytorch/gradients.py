"""Keeps the gradient flowing through all that a model computes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mlflow_xai.predictors.pytorch.calls import Interceptor, tensors_in

RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
_ROUNDINGS = frozenset({"round", "floor", "ceil", "trunc", "sign", "argmax", "argmin", "gt", "ge", "lt", "le"})
_EXITS = frozenset({"numpy", "tolist", "__array__"})


class ConnectedGradients(Interceptor):
    """Undoes `no_grad`, `inference_mode` and `detach`, which keep a part from training but not from mattering.

    A custom `autograd.Function` keeps its own gradient, and so does a straight-through estimator.
    """

    def __init__(self) -> None:
        super().__init__()
        self.has_rounded = False
        self.has_left_torch = False
        """Whether values that depend on the input went to NumPy or Python, where no gradient can follow."""

    def on_call(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self.on_call(name, function, args, kwargs)
        if not torch.is_grad_enabled():  # inside an autograd.Function
            return function(*args, **kwargs)
        if name == "_set_grad_enabled":
            return None
        if name in RECURRENT:  # cuDNN has no backward pass for a recurrent layer in eval mode
            with torch.backends.cudnn.flags(enabled=False, allow_tf32=False):
                return function(*args, **kwargs)
        first = args[0] if args else None
        if isinstance(first, Tensor) and first.requires_grad:
            self.has_rounded |= name in _ROUNDINGS
            if name in ("detach", "detach_", "data"):
                straight_through = self.has_rounded and type(first.grad_fn).__name__.startswith("Sub")
                return first.detach() if straight_through else first
            if name in ("tensor", "__deepcopy__"):
                return first.to(kwargs.get("device"), kwargs.get("dtype"), copy=True)
            if name == "requires_grad_":
                return first
            if name in _EXITS:
                self.has_left_torch, args = True, (first.detach(), *args[1:])
        if kwargs.get("out") is not None and any(value.requires_grad for value in tensors_in(args)):
            return kwargs.pop("out").copy_(function(*args, **kwargs))
        return function(*args, **kwargs)


def input_gradients(function: Callable[[Tensor], Tensor], inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The scores, and the gradient of a mixture of them in which no class cancels another. It is 0 if there is none."""
    with torch.enable_grad():
        scores = function(inputs := inputs.detach().requires_grad_())
        return scores.detach(), gradient_of((scores * class_weights(scores)).sum(), inputs)


def class_weights(scores: Tensor) -> Tensor:
    return torch.linspace(1, 2, scores.shape[1], device=scores.device, dtype=scores.dtype) ** 3


def gradient_of(total: Tensor, inputs: Tensor, retain_graph: bool = False) -> Tensor:
    """The gradient, which is 0 where a pass takes a branch that ignores the inputs."""
    if not total.requires_grad:
        return torch.zeros_like(inputs)
    return torch.autograd.grad(total, inputs, retain_graph=retain_graph, materialize_grads=True)[0]
