"""Layers for which torch's CPU kernels are slower than the same arithmetic, arranged otherwise."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from mlflow_xai.model.network import agree
from mlflow_xai.model.winograd import Winograd, repeating

Kernel = Callable[[Tensor], Tensor]


def halves(layer: Any) -> bool:
    """Whether the layer is a plain 2x2 max pool."""
    if type(layer) is not nn.MaxPool2d or layer.ceil_mode or layer.return_indices:
        return False
    settings = layer.kernel_size, layer.stride, layer.padding, layer.dilation
    return all(given in (wanted, (wanted, wanted)) for given, wanted in zip(settings, (2, 2, 0, 1)))


def halve(inputs: Tensor) -> Tensor:
    """A 2x2 max pool. Without a gradient it need not find where each maximum is."""
    if inputs.requires_grad:
        return functional.max_pool2d(inputs, 2)
    rows = torch.maximum(inputs[..., :-1:2, :], inputs[..., 1::2, :])
    return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


def flattening(layer: Any, shape: tuple[int, ...]) -> Kernel:
    """A linear layer that reads maps of this shape channels last, as they lie, where flattening would copy them."""
    weight, bias = layer.weight.unflatten(1, shape).movedim(1, -1).flatten(1), layer.bias
    return lambda maps: functional.linear(maps.movedim(1, -1).flatten(1), weight, bias)


def channels_last(weight: Tensor) -> Tensor:
    """`contiguous` would leave the weights of one channel as they are, and torch would not take them for this."""
    return torch.empty_like(weight, memory_format=torch.channels_last).copy_(weight)


def convolution(layer: Any, weight: Tensor, bias: Tensor | None) -> Kernel | None:
    """A faster `forward` for the layer with these weights, if there is one."""
    plain = type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and layer.groups == max(layer.dilation) == 1
    if not plain or isinstance(layer.padding, str) or not weight.is_cpu:
        return None
    (stride, *_), (padding, *_), (size, *_) = settings = layer.stride, layer.padding, layer.kernel_size
    if any(len(set(pair)) > 1 for pair in settings):
        return None
    if stride == padding == 1 and Winograd.suits(weight):
        return Wide(weight, bias)
    if layer.in_channels > 8 or stride > 2 or padding >= size:
        return None
    slim = layer.in_channels == stride == 1 and layer.out_channels <= 8
    return Slim(weight, bias, padding) if slim else Narrow(weight, bias, stride, padding)


class _Convolution(ABC):
    def __init__(self, weight: Tensor, bias: Tensor | None, stride: int = 1, padding: int = 1) -> None:
        self.weight, self.bias, self.stride, self.padding = weight, bias, stride, padding

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.ndim != 4 or not len(inputs) or torch.is_autocast_enabled("cpu"):
            return self.direct(inputs)
        wanted = inputs.requires_grad and torch.is_grad_enabled()
        return _Differentiable.apply(inputs, self) if wanted else self.output(inputs, keep_ties=False)

    def direct(self, inputs: Tensor) -> Tensor:
        return functional.conv2d(inputs, self.weight, self.bias, self.stride, self.padding)

    def output(self, inputs: Tensor, keep_ties: bool) -> Tensor:
        """A gradient depends on whether a ReLU gets exactly 0, and on which of two equals a pool picks."""
        return self.direct(inputs)

    @abstractmethod
    def input_gradient(self, gradient: Tensor, grid: torch.Size) -> Tensor: ...


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: _Convolution) -> Tensor:
        ctx.layer, ctx.grid = layer, inputs.shape[2:]
        return layer.output(inputs, keep_ties=True).detach()  # not as a view, which the next layer could not write to

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.input_gradient(gradient, ctx.grid), None


class Wide(_Convolution):
    """A 3x3 convolution of many channels, by Winograd's method in both directions."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        self._tiled: dict[torch.Size, Kernel] = {}

    def output(self, inputs: Tensor, keep_ties: bool) -> Tensor:
        if not Winograd.pays(self.weight, inputs.shape):
            return self.direct(inputs)
        if not keep_ties or not (tied := repeating(inputs)).any():
            return self._winograd(inputs)
        if tied.all():
            return self.direct(inputs)
        both = torch.cat([self._winograd(inputs[~tied]), self.direct(inputs[tied])])
        return both[tied.argsort(stable=True).argsort()]

    def _winograd(self, inputs: Tensor) -> Tensor:
        grid = inputs.shape[2:]
        if grid in self._tiled:
            return self._tiled[grid](inputs)
        with suppress(AttributeError, RuntimeError):  # it leans on calls that torch does not promise to keep
            found = (tiled := Winograd(self.weight, self.bias, grid))(inputs)
            if agree(found[:1, :, :5, :5], self.direct(inputs[:1, :, :6, :6])[..., :5, :5]):
                self._tiled[grid] = tiled
                return found
        self._tiled[grid] = self.direct
        return self.direct(inputs)

    def input_gradient(self, gradient: Tensor, grid: torch.Size) -> Tensor:
        return self._transposed.output(gradient, keep_ties=True)

    @cached_property
    def _transposed(self) -> Wide:
        return Wide(channels_last(self.weight.transpose(0, 1).flip(2, 3)), None)


class Narrow(_Convolution):
    """A convolution of up to eight channels, whose input gradient fills the vectors with blocks of pixels."""

    def __init__(self, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> None:
        super().__init__(weight, bias, stride, padding)
        channels, size = weight.shape[1:3]
        self.block = (4, 4) if channels == 1 else (2, 2) if channels <= 4 else (stride, 2)
        # The input at block * a + i gets its gradient from the outputs at (block / stride) * a + u,
        # through the weights at i + padding - stride * u.
        self.first, taps = -((size - 1 - padding) // stride), []
        for side in self.block:
            offsets = torch.arange(self.first, (side - 1 + padding) // stride + 1)
            along = torch.arange(side)[:, None] + padding - stride * offsets
            taps.append(along.masked_fill((along < 0) | (along >= size), size))
        blocks = functional.pad(weight, (0, 1, 0, 1))[:, :, taps[0][:, None, :, None], taps[1][None, :, None, :]]
        self.backward = channels_last(blocks.permute(2, 3, 1, 0, 4, 5).flatten(0, 2))

    def input_gradient(self, gradient: Tensor, grid: torch.Size) -> Tensor:
        steps, paddings, kept = [], [], []
        for block, side, have, reach in zip(self.block, grid, gradient.shape[2:], self.backward.shape[2:]):
            step = block // self.stride
            short = step * ((side - 1) // block) + reach + 2 * self.first - have
            spare = max(0, -(-short // step))  # blocks on each side, so that the gradient needs no padded copy
            steps.append(step)
            paddings.append(spare * step - self.first)
            kept.append(slice(spare * block, spare * block + side))
        blocks = functional.conv2d(gradient, self.backward, stride=steps, padding=paddings).permute(0, 2, 3, 1)
        pixels = blocks.unflatten(3, (*self.block, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        return pixels[:, *kept].permute(0, 3, 1, 2)


class Slim(Narrow):
    """A convolution of one channel by up to eight filters, which fills the vectors with neighbouring outputs."""

    def __init__(self, weight: Tensor, bias: Tensor | None, padding: int) -> None:
        super().__init__(weight, bias, 1, padding)
        self._blocks = {}
        for down in (1, 2):
            shifted = [functional.pad(weight, (j, 1 - j, i, down - 1 - i)) for i in range(down) for j in (0, 1)]
            self._blocks[down] = channels_last(torch.cat(shifted)), None if bias is None else bias.repeat(2 * down)

    def _in_blocks(self, inputs: Tensor, down: int, spare: int = 0) -> Tensor:
        """The outputs of each block, two wide and so many high, as channels. oneDNN's own padding is slower."""
        inputs = functional.pad(inputs, (self.padding, self.padding + spare, self.padding, self.padding))
        return functional.conv2d(inputs, *self._blocks[down], (down, 2))

    def output(self, inputs: Tensor, keep_ties: bool) -> Tensor:
        width = inputs.shape[3] + 2 * self.padding - self.weight.shape[3] + 1
        pairs = self._in_blocks(inputs, 1, width % 2).permute(0, 2, 3, 1)
        return pairs.reshape(*pairs.shape[:2], -1, len(self.weight))[:, :, :width].permute(0, 3, 1, 2)

    def pooled(self, inputs: Tensor) -> Tensor:
        """The output after a 2x2 max pool."""
        if inputs.requires_grad:
            return halve(self(inputs))
        rows = torch.maximum(*self._in_blocks(inputs, 2).chunk(2, -3))
        return torch.maximum(*rows.chunk(2, -3))
