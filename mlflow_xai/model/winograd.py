"""A 3x3 convolution in a quarter of the multiplications, by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016).

The grid is cut into overlapping tiles of 6x6. Each tile and each kernel is evaluated at 36 points, where convolving is
a product over the channels, and the tile's 4x4 outputs are interpolated from the products.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from mlflow_xai.core.ranking import sort
from mlflow_xai.model.network import padded

_POINTS = (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)
"""Besides infinity. They round half as much as the usual 0, 1, -1, 2 and -2."""
_TILE, _SPAN = 4, 6
_CHUNK_VALUES = 600_000
"""Transformed inputs at a time, few enough to stay in the cache."""


def _powers(count: int) -> np.ndarray:
    """Evaluates a polynomial of so many coefficients at the points."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


def _along(side: int) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Along one axis, the matrices from the inputs to the tiles' points, and from those to the outputs."""
    count = -(-side // _TILE)
    into, one = np.zeros((count, _SPAN, count * _TILE + 2)), np.linalg.inv(_powers(_SPAN)).T.round(12)
    for place in range(count):
        into[place, :, place * _TILE : place * _TILE + _SPAN] = one
    back = np.kron(np.eye(count), _powers(_TILE).T)
    return sparse.csr_array(into[:, :, 1 : side + 1].reshape(-1, side)), sparse.csr_array(back[:side])


def _times(matrix: sparse.csr_array) -> Callable[[Tensor], Tensor]:
    """The matrix times a dense one. torch's quickest routine for that is the one for embeddings."""
    matrix = matrix.sorted_indices()
    columns, offsets = (torch.from_numpy(values).int() for values in (matrix.indices, matrix.indptr[:-1]))
    weights = torch.from_numpy(matrix.data).float()
    return partial(functional.embedding_bag, columns, offsets=offsets, mode="sum", per_sample_weights=weights)


@lru_cache(maxsize=16)
def _transforms(rows: int, height: int, width: int) -> list[Callable[[Tensor], Tensor]]:
    """From (positions, channels) to (tiles * points, channels), and back."""
    into, back = (
        sparse.kron(sparse.eye_array(rows), sparse.kron(down, across, "csr"), "csr")
        for down, across in zip(_along(height), _along(width))
    )
    by_tile = np.arange(into.shape[0]).reshape(-1, _SPAN, -(-width // _TILE), _SPAN).swapaxes(1, 2).ravel()
    return [_times(into[by_tile]), _times(back[:, by_tile])]


def _tiles(grid: Sequence[int]) -> int:
    return math.prod(-(-side // _TILE) for side in grid)


def _chunk_rows(channels: int, grid: Sequence[int]) -> int:
    """A power of two, which passes are likely to be a multiple of."""
    return 2 ** int(math.log2(max(1, _CHUNK_VALUES / (_tiles(grid) * _SPAN**2 * channels))))


class Winograd:
    """A convolution with a stride and a padding of 1, on one grid. It has no gradient."""

    def __init__(self, weight: Tensor, bias: Tensor | None, grid: Sequence[int]) -> None:
        self.width, channels = weight.shape[:2]
        points, tiles = _SPAN**2, _tiles(grid)
        # The layout that oneDNN wants for the weights depends on the number of tiles, so that never changes.
        self.rows = _chunk_rows(channels, grid)
        self.shape, self.settings = (1, points * channels, self.rows * tiles, 1), ((0, 0), (1, 1), (1, 1), points)
        self.into, self.back = _transforms(self.rows, *grid)
        evaluate = torch.from_numpy(np.kron(_powers(3), _powers(3))).to(weight)
        at_points = (evaluate @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(-1, channels, 1, 1)
        self.weight = torch.ops.mkldnn._reorder_convolution_weight(at_points, *self.settings, self.shape)
        shares = np.linalg.pinv(_powers(_TILE).T).sum(1)  # of a bias, such that each output gets the whole
        self.bias = None if bias is None else torch.kron(torch.from_numpy(np.kron(shares, shares)), bias).to(bias)

    @staticmethod
    def suits(weight: Tensor) -> bool:
        """Whether the layer is wide enough to gain, and the CPU is of the kind on which that is measured."""
        onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        wide = all(64 <= channels <= 512 for channels in weight.shape[:2])
        return bool(onednn and x86 and wide and weight.shape[2:] == (3, 3) and weight.dtype == torch.float32)

    @staticmethod
    def pays(weight: Tensor, shape: Sequence[int]) -> bool:
        """Whether such inputs fill the tiles and half a chunk, and the products outweigh the transforms."""
        rows, channels, *grid = shape
        filled = min(grid) >= _TILE and 2 * rows >= _chunk_rows(channels, grid)
        return filled and math.prod(grid) <= min(128, *weight.shape[:2]) ** 2

    def __call__(self, inputs: Tensor) -> Tensor:
        parts = [self._chunk(some) for some in inputs.permute(0, 2, 3, 1).split(self.rows)]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).permute(0, 3, 1, 2)

    def _chunk(self, inputs: Tensor) -> Tensor:
        tiles = self.into(padded(inputs, self.rows).flatten(0, 2).contiguous())
        tiles = tiles.view(1, -1, 1, self.shape[1]).permute(0, 3, 1, 2)
        products = torch.ops.mkldnn._convolution_pointwise(
            tiles, self.weight, self.bias, *self.settings, "none", [], ""
        )
        found = self.back(products.permute(0, 2, 3, 1).reshape(-1, self.width))
        return found.view(-1, *inputs.shape[1:3], self.width)[: len(inputs)]


def repeating(inputs: Tensor) -> Tensor:
    """The rows in which a 3x3 neighbourhood is empty, or the same as another.

    There a direct convolution gives exact zeros and ties. Winograd's does not, since it rounds by the place in a tile.
    The neighbourhoods are hashed, so a few other rows are among these by chance.
    """
    keys = functional.pad(inputs.sum(1).view(torch.int32), (1, 1, 1, 1))
    for odd in (0x7FEB352D, 0x2C1B3C6D):
        keys = ((keys[..., :-2] * odd + keys[..., 1:-1]) * odd + keys[..., 2:]).mT
    ordered = sort(functional.pad(keys.flatten(1), (0, 1)))
    return (ordered[:, 1:] == ordered[:, :-1]).any(1)
