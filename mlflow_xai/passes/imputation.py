"""Linear imputation (Rong et al., 2022): each removed pixel becomes the weighted mean of its eight neighbours.

That is a sparse linear system for each image, channel and level of removal. All are solved together, on the batch's
device and on every core, by conjugate gradients with a multigrid preconditioner. Each system has its own step sizes and
stops by itself, so its solution does not depend on the others.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

TOLERANCE = 1e-4
"""The estimated error at which a system stops, as a share of its channel's largest distance from the mean."""
_MOST_ITERATIONS = 1000
_VALUES_AT_ONCE = {"cpu": 2**20}
_DAMPING = 0.9


def impute(inputs: Tensor, gone: Tensor) -> Tensor:
    """(levels, rows, channels, *grid): the series or images, filled in where (levels, rows, 1, *grid) is true."""
    shape = (len(gone), *inputs.shape)
    grid = (1, *shape[3:])[-2:]
    planes, unknown = (values.expand(shape).reshape(1, -1, *grid) for values in (inputs.float(), gone))
    together = max(16, _VALUES_AT_ONCE.get(inputs.device.type, 2**26) // planes[0, 0].numel() // 16 * 16)
    # Systems lie along the channel axis, channels last, which is the layout of the fast depthwise convolutions.
    solved = [
        _solve(*(part.to(torch.float32, memory_format=torch.channels_last, copy=True) for part in parts))
        for parts in zip(planes.split(together, dim=1), unknown.split(together, dim=1))
    ]
    return torch.where(gone, torch.cat([part.contiguous() for part in solved], dim=1).reshape(shape).to(inputs), inputs)


@dataclass(frozen=True)
class _Level:
    """The operator `diagonal * u - neighbours(u)` on one grid."""

    weights: Tensor
    diagonal: Tensor
    step: Tensor
    """Damped Jacobi's step, which is 0 where nothing is unknown."""

    def neighbours(self, values: Tensor) -> Tensor:
        return functional.conv2d(values, self.weights, padding=1, groups=values.shape[1])


def _levels(unknown: Tensor) -> list[_Level]:
    """The system itself, then ever coarser ones in which known pixels are a leak from each cell."""
    weights = unknown.new_tensor([[1, 2, 1], [2, 0, 2], [1, 2, 1]]).expand(unknown.shape[1], 1, 3, 3)
    weights = weights.contiguous(memory_format=torch.channels_last)
    known = 1 - unknown
    leak = functional.conv2d(known, weights, padding=1, groups=known.shape[1]).mul_(unknown)
    levels: list[_Level] = []
    while True:
        inside = functional.conv2d(torch.ones_like(leak[:, :1]), weights[:1], padding=1)
        diagonal = (inside + leak if levels else inside).clamp_(min=1e-12)
        levels.append(_Level(weights, diagonal, (_DAMPING if levels else _DAMPING * unknown) / diagonal))
        if max(leak.shape[2:]) <= 2:
            return levels
        leak = _coarsen(leak + 3 * known if len(levels) == 1 else 0.6 * leak)
        if 1 in leak.shape[2:]:
            weights = weights / 2  # along a line, the links between cells halve with each doubling


def _coarsen(values: Tensor) -> Tensor:
    window = [min(2, side) for side in values.shape[2:]]
    return functional.avg_pool2d(values, window, ceil_mode=True, divisor_override=1)


def _cycle(levels: list[_Level], residual: Tensor, unknown: Tensor | None = None) -> Tensor:
    """An approximate solution: smooth, correct on the coarser grids, smooth again."""
    level = levels[0]
    guess = residual * level.step
    if len(levels) > 1:
        left = level.neighbours(guess).add_(residual, alpha=1 - _DAMPING)
        coarse = _cycle(levels[1:], _coarsen(left if unknown is None else left.mul_(unknown)))
        finer = functional.interpolate(coarse, scale_factor=tuple(min(2.0, side) for side in guess.shape[2:]))
        finer = finer[:, :, : guess.shape[2], : guess.shape[3]]
        guess = guess.add_(finer) if unknown is None else guess.addcmul_(finer, unknown)
    return level.neighbours(guess).add_(residual).mul_(level.step).add_(guess, alpha=1 - _DAMPING)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum((2, 3), keepdim=True)


def _solve(planes: Tensor, unknown: Tensor) -> Tensor:
    mean = planes.mean((2, 3), keepdim=True)
    size = planes.sub_(mean).abs().amax((2, 3), keepdim=True).clamp_(min=1e-30)
    levels = _levels(unknown)
    residual = levels[0].neighbours(planes.div_(size).mul_(1 - unknown)).mul_(unknown)
    solution, direction = torch.zeros_like(planes), torch.zeros_like(planes)
    energy, active = torch.ones_like(mean), torch.ones_like(mean, dtype=torch.bool)
    for _ in range(_MOST_ITERATIONS):
        error = _cycle(levels, residual, unknown)
        active &= error.abs().amax((2, 3), keepdim=True) > TOLERANCE
        if not active.any():
            return solution.add_(error).mul_(size).add_(mean)
        before, energy = energy, _dot(residual, error)
        direction = error.addcmul_(direction, torch.where(active, energy / before, 0))
        pull = levels[0].neighbours(direction).mul_(unknown).addcmul_(direction, levels[0].diagonal, value=-1)
        step = torch.where(active, -energy / _dot(direction, pull), 0)
        solution.addcmul_(direction, step)
        residual.addcmul_(pull, step)
    raise ArithmeticError("The linear imputation did not converge.")
