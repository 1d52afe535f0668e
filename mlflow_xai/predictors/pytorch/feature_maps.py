"""Catches the feature map that Grad-CAM reads, in a pass through the model as it was given."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from mlflow_xai.predictors.pytorch.calls import Interceptor, layer_output, tensors_in
from mlflow_xai.predictors.pytorch.roles import FUSED_ATTENTION

_MOVES_AXES = ("permute", "transpose", "movedim", "moveaxis", "swapaxes")
_RESIZES = ("pool", "upsample", "interpolate", "pad")


class FeatureMap(NamedTuple):
    values: Tensor
    edge: GradientEdge
    channel_axis: int | None
    """None where no convolution has shown it."""
    patches: tuple[int, ...] | None
    """The grid of the last convolution, from which tokens are made."""
    first_patch: int | None
    """The place of the first patch among the tokens, if others were seen to join them."""

    def on_grid(self, values: Tensor, grid: tuple[int, ...]) -> Tensor | None:
        """Values of this map's shape as (rows, channels, *positions) over an input of that grid, if they lie on one."""
        if values.ndim == len(grid) + 2:
            fits_last = _proportional(values.shape[1:-1], grid) and not _proportional(values.shape[2:], grid)
            return values.movedim(self.channel_axis or (-1 if fits_last else 1), 1)
        sides = self._token_grid(values.shape[1], grid) if values.ndim == 3 and len(grid) > 1 else None
        if sides is None or (count := math.prod(sides)) < 2:
            return None
        first = values.shape[1] - count if self.first_patch is None else self.first_patch
        return values[:, first : first + count].unflatten(1, sides).movedim(-1, 1)

    def _token_grid(self, tokens: int, grid: tuple[int, ...]) -> tuple[int, ...] | None:
        """The patches lie in reading order, beside any class and register tokens."""
        sides = self.patches
        if sides and len(sides) == len(grid):
            if self.first_patch is not None:
                return sides
            while math.prod(sides) > tokens:  # neighbours have been merged, as in Swin
                sides = tuple(-(-side // 2) for side in sides)
            return sides if tokens - math.prod(sides) <= 1 else None
        height = math.isqrt(tokens * grid[0] // grid[1])
        sides = height, height * grid[1] // grid[0]
        return sides if _proportional(sides, grid) else None


def _proportional(sides: tuple[int, ...], grid: tuple[int, ...]) -> bool:
    return len(sides) == len(grid) and all(n * grid[0] == sides[0] * m for n, m in zip(sides, grid))


class MapCatcher(Interceptor):
    """Keeps the last output of the layer of that name, or by default the last map that still has its positions.

    After attention there are two: the normalised input of the last attention, and the last normalisation after it.
    """

    def __init__(self, layer: str | None, rows: int, grid: tuple[int, ...]) -> None:
        super().__init__()
        self.layer, self.rows, self.grid = layer, rows, grid
        self.found: FeatureMap | None = None
        self.later: FeatureMap | None = None
        self._channel_axes: dict[int, tuple[Tensor, int]] = {}
        self._normalised: FeatureMap | None = None
        self._attended = False
        self._patches: tuple[int, ...] | None = None
        self._first_patches: dict[int, int] = {}
        """By the number of tokens."""

    def on_call(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "layer_output":
            if args[1] == self.layer:
                self.found = self._caught(args[0], copy=True)  # a later layer may work in place
            return None
        result = function(*args, **kwargs)
        first = next(tensors_in(result), None)
        if first is None or first.ndim < 3 or not first.requires_grad:
            return result
        axis = self._channel_axis(name, function, args, kwargs, first)
        if axis is not None:
            self._channel_axes[id(first)] = first, axis
        if name.startswith("conv"):
            self._patches, self._first_patches = tuple(first.shape[2:]), {}
        elif name in ("cat", "concat") and first.ndim == 3:
            self._note_patches(list(tensors_in([args, list(kwargs.values())])), first.shape[1])
        if self.layer is None:
            if name in FUSED_ATTENTION or (name == "softmax" and first.ndim == 4 and axis is None):
                self.found, self.later, self._attended = self._normalised or self.found, None, True
            elif (
                name in ("layer_norm", "rms_norm")
                and (caught := self._caught(first))
                and caught.on_grid(first.detach(), self.grid) is not None  # a detector's queries lie on none
            ):
                self._normalised, self.later = caught, caught if self._attended else None
            if axis is not None and not name.startswith("adaptive") and first[0].numel() > first.shape[axis]:
                self.found, self.later = self._caught(first), None
        return result

    def _note_patches(self, joined: list[Tensor], tokens: int) -> None:
        """Follows the patches where other tokens are put before or behind them."""
        known = self._first_patches | ({math.prod(self._patches): 0} if self._patches else {})
        sizes = [part.shape[1] for part in joined if part.ndim == 3]
        for place, size in enumerate(sizes if sum(sizes) == tokens else ()):
            if size in known and size < tokens and joined[place].requires_grad:
                self._first_patches[tokens] = sum(sizes[:place]) + known[size]

    def _caught(self, output: Tensor, copy: bool = False) -> FeatureMap | None:
        if not output.requires_grad or len(output) != self.rows:
            return None
        axis = self._channel_axes.get(id(output), (None, None))[1]
        first = self._first_patches.get(output.shape[1]) if output.ndim == 3 else None
        return FeatureMap(output.clone() if copy else output, get_gradient_edge(output), axis, self._patches, first)

    def _channel_axis(self, name: str, function: Any, args: Any, kwargs: Any, result: Tensor) -> int | None:
        """The axis of the channels, if the result comes from a convolution or from another such map."""
        if name.startswith("conv"):
            return 1
        for operand in tensors_in([args, list(kwargs.values())]):
            axis = self._channel_axes.get(id(operand), (None, None))[1]
            if axis is None or operand.ndim != result.ndim:
                continue
            if name in _MOVES_AXES:
                marker = torch.empty([1 + (n == axis) for n in range(operand.ndim)], device="meta")
                return function(marker, *args[1:], **kwargs).shape.index(2)
            positions = [tensor.shape[1:axis] + tensor.shape[axis + 1 :] for tensor in (operand, result)]
            if positions[0] == positions[1] or any(word in name for word in _RESIZES):
                return axis
        return None


@contextmanager
def announcing(modules: list[nn.Module], layer: str) -> Iterator[None]:
    """Has the layer of that name announce its output, as an exported model's layers do."""

    def announce(_: nn.Module, __: Any, output: Any) -> None:
        for tensor in list(tensors_in(output))[:1]:
            layer_output(tensor, layer)

    hooks = [module.get_submodule(layer).register_forward_hook(announce) for module in modules]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
