"""Random numbers that depend on the seed, the purpose and the row, and on nothing else."""

import hashlib
import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from mlflow_xai.core.ranking import argsort


def seed_for(seed: int, purpose: str) -> int:
    """A 63-bit seed for one purpose."""
    return int.from_bytes(hashlib.blake2b(f"{seed}/{purpose}".encode(), digest_size=8).digest()) >> 1


@dataclass(frozen=True)
class Stream:
    """A counter-based generator: any draws of any rows come in one call, the same on every device."""

    seed: int
    purpose: str
    rows: np.ndarray
    device: torch.device

    def seeds(self, draws: range = range(1)) -> np.ndarray:
        """(draws, rows) unsigned 64-bit keys, mixed as SplitMix64 does (Steele et al., 2014)."""
        counters = self.rows.astype(np.uint64) + (np.array(draws, dtype=np.uint64)[:, None] << 40)
        keys = counters * 0x9E3779B97F4A7C15 + seed_for(self.seed, self.purpose)
        keys = (keys ^ (keys >> 30)) * 0xBF58476D1CE4E5B9
        keys = (keys ^ (keys >> 27)) * 0x94D049BB133111EB
        return keys ^ (keys >> 31)

    def bits(self, size: int, draws: range = range(1)) -> Tensor:
        """(draws, rows, size) 32-bit integers, none twice within a row."""
        keys = torch.from_numpy(self.seeds(draws).astype(np.uint32).view(np.int32)).to(self.device)
        return _scramble(keys[..., None] ^ _position_keys(size, self.device))

    def uniform(self, shape: tuple[int, ...], draws: range = range(1)) -> Tensor:
        """(draws, rows, *shape), uniform between -1 and 1."""
        return self.bits(math.prod(shape), draws).float().mul_(2.0**-31).unflatten(-1, shape)

    def normal(self, shape: tuple[int, ...], draws: range = range(1)) -> Tensor:
        """(draws, rows, *shape), standard normal."""
        return self.uniform(shape, draws).mul_(1 - 2.0**-23).erfinv_().mul_(math.sqrt(2))

    def permutation(self, size: int) -> Tensor:
        """(rows, size): a shuffle of the positions for each row."""
        return argsort(self.bits(size)[0])


def _scramble(bits: Tensor) -> Tensor:
    """A one-to-one multiply, shift, multiply mix, in place. The products wrap around."""
    bits *= 0x7FEB352D
    bits ^= (bits >> 15).bitwise_and_(0x1FFFF)
    bits *= 0x2C1B3C6D
    return bits


@lru_cache(maxsize=16)
def _position_keys(size: int, device: torch.device) -> Tensor:
    return _scramble(_scramble(torch.arange(1, size + 1, dtype=torch.int32, device=device)))
