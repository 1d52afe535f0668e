"""Two layers for which torch's CPU kernels are several times slower than the same arithmetic, arranged otherwise."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_VECTOR = 16
"""The channels that a convolution works on at once, however few it has."""


class HalvingPool(nn.Module):
    """A 2x2 max pool. Without a gradient it need not find where each maximum is."""

    def __init__(self, pool: Any) -> None:
        super().__init__()
        self.pool = pool

    @staticmethod
    def fits(layer: Any) -> bool:
        if type(layer) is not nn.MaxPool2d or layer.ceil_mode or layer.return_indices:
            return False
        settings = layer.kernel_size, layer.stride, layer.padding, layer.dilation
        return all(given in (wanted, (wanted, wanted)) for given, wanted in zip(settings, (2, 2, 0, 1)))

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad:
            return self.pool(inputs)
        rows = torch.maximum(inputs[..., :-1:2, :], inputs[..., 1::2, :])
        return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


class FirstConvolution(nn.Module):
    """A convolution of up to four channels, whose input gradient fills the vectors with blocks of pixels."""

    def __init__(self, convolution: Any) -> None:
        super().__init__()
        self.convolution = convolution
        weight, stride, padding = convolution.weight, convolution.stride[0], convolution.padding[0]
        self.block = block = 4 if weight.shape[1] * 16 <= _VECTOR else 2
        # The input at block * a + i gets its gradient from the outputs at (block / stride) * a + u,
        # through the weights at i + padding - stride * u.
        size = weight.shape[2]
        self.first = -((size - 1 - padding) // stride)
        offsets = torch.arange(self.first, (block - 1 + padding) // stride + 1)
        taps = torch.arange(block)[:, None] + padding - stride * offsets
        taps = taps.masked_fill((taps < 0) | (taps >= size), size)
        blocks = functional.pad(weight, (0, 1, 0, 1))[:, :, taps[:, None, :, None], taps[None, :, None, :]]
        self.backward_weight = (
            blocks.permute(1, 2, 3, 0, 4, 5).flatten(0, 2).contiguous(memory_format=torch.channels_last)
        )

    @staticmethod
    def fits(layer: Any) -> bool:
        if type(layer) is not nn.Conv2d or layer.in_channels > 4 or layer.padding_mode != "zeros":
            return False
        square = all(
            isinstance(pair, tuple) and len(set(pair)) == 1 for pair in (layer.kernel_size, layer.stride, layer.padding)
        )
        return (
            square
            and layer.stride[0] <= 2
            and int(layer.padding[0]) < layer.kernel_size[0]
            and layer.groups == max(layer.dilation) == 1
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return (
            _ThroughBlocks.apply(inputs, self)
            if inputs.requires_grad and inputs.ndim == 4
            else self.convolution(inputs)
        )

    def input_gradient(self, gradient: Tensor, grid: tuple[int, ...]) -> Tensor:
        step, reach = self.block // self.convolution.stride[0], self.backward_weight.shape[2]
        counts = [-(-side // self.block) for side in grid]
        after = [step * (count - 1) + self.first + reach - side for count, side in zip(counts, gradient.shape[2:])]
        if max(after) > -self.first:
            gradient = functional.pad(gradient, (0, max(0, after[1] + self.first), 0, max(0, after[0] + self.first)))
        blocks = functional.conv2d(gradient, self.backward_weight, stride=step, padding=-self.first)
        return functional.pixel_shuffle(blocks.contiguous(), self.block)[:, :, : grid[0], : grid[1]]


class _ThroughBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: FirstConvolution) -> Tensor:
        ctx.layer, ctx.grid = layer, inputs.shape[2:]
        return layer.convolution(inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.input_gradient(gradient, ctx.grid), None
