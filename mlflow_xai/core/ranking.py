"""Sorting and correlation along the last axis. On the CPU, NumPy's sort is faster than torch's."""

import numpy as np
import torch
from torch import Tensor

_LOW_BITS = 0xFFFFFFFF


def sort(values: Tensor) -> Tensor:
    if values.is_cpu:
        return torch.from_numpy(np.sort(values.numpy()))
    return values.sort().values


def _sorted_keys(values: Tensor) -> Tensor:
    """Sorted 64-bit keys: the value in the high half, its position in the low half."""
    if values.is_floating_point():
        bits = (values.float() + 0.0).view(torch.int32)  # adding zero makes -0.0 equal to 0.0
        values = bits ^ (bits >> 31).bitwise_and_(0x7FFFFFFF)
    positions = torch.arange(values.shape[-1], device=values.device)
    return sort(values.long().bitwise_left_shift_(32).bitwise_or_(positions))


def argsort(values: Tensor) -> Tensor:
    """The stable ascending order of 32-bit values."""
    return _sorted_keys(values).bitwise_and_(_LOW_BITS)


def places(values: Tensor, shuffle: Tensor) -> Tensor:
    """Each value's place from the highest, which is 0. Ties fall in the order of `shuffle`."""
    order = shuffle.gather(-1, argsort(-values.gather(-1, shuffle)))
    counting = torch.arange(values.shape[-1], device=values.device, dtype=torch.int32).expand_as(order)
    return torch.empty_like(order, dtype=torch.int32).scatter_(-1, order, counting)


def ranks(values: Tensor) -> Tensor:
    """Ranks from 0, with ties given their mean."""
    keys = _sorted_keys(values)
    ordered = keys >> 32
    closes = ordered[..., 1:] - ordered[..., :-1]
    tied = closes.amin(-1) == 0 if closes.shape[-1] else closes.any(-1)
    middles = torch.arange(keys.shape[-1], device=keys.device, dtype=torch.float32).expand_as(keys).contiguous()
    middles[tied] = _middles(closes[tied] != 0)
    return torch.empty_like(middles).scatter_(-1, keys.bitwise_and_(_LOW_BITS), middles)


def _middles(closes: Tensor) -> Tensor:
    """The middle place of the tie that each place is in, given after which places a tie ends."""
    tie = torch.nn.functional.pad(closes, (1, 0)).cumsum(-1)
    sizes = torch.zeros_like(tie).scatter_add_(-1, tie, tie.new_ones(()).expand_as(tie))
    return (2 * sizes.cumsum(-1) - sizes - 1).float().div_(2).gather(-1, tie)


def pearson(first: Tensor, second: Tensor) -> Tensor:
    """Pearson's r; NaN where either side is constant."""
    first, second = (side.double() - side[..., :1] for side in (first, second))
    first, second = (side.sub_(side.mean(-1, keepdim=True)) for side in (first, second))
    return (torch.linalg.vecdot(first, second) / (first.norm(dim=-1) * second.norm(dim=-1))).clamp_(-1, 1)
