"""Whether a window recurs in other rows almost value for value, as a stamp does and a true object does not."""

import numpy as np
import torch
from torch import Tensor

from mlflow_xai.passes.pool import Pool
from mlflow_xai.passes.windows import Paste

_FEWEST_COPIES = 3
_SAME_VALUE, _SAME_SHARE = 0.06, 0.8
"""That share of a window must lie this near to its copy, in units of its contrast with what it covers."""
_SAME_DETAIL, _POSITIONS = 0.75, 1500
"""The correlation of fine detail that shows a faint or lettered mark. A window of n positions needs 1 - n / 1500 if
that is more, since small ones match by chance."""
_FEWEST_POSITIONS = 48
_SAME_SCENE = 0.25
_MORE_IN_ITS_CLASS = 4


def copies(pool: Pool, paste: Paste) -> dict[int, Tensor]:
    """The other scenes of its class in which the window recurs, each with its positions there.

    There are none if chance could explain them, or if other classes have the window too.
    """
    inputs, inside = pool.inputs.float().cpu(), paste.window.mask(pool.request.features.grid)
    own = pool.classes == pool.classes[paste.source]
    for match in (_same_values, _same_detail):
        alike, places = match(inputs, paste.source, inside, own)
        found = (alike & ~_is_same_scene(_aligned(inputs, places), inputs[paste.source])).numpy()
        if found[own].sum() >= _FEWEST_COPIES and found[own].mean() >= _MORE_IN_ITS_CLASS * found[~own].mean():
            there = _aligned(inside.expand(len(inputs), 1, *inside.shape), places, back=True)[:, 0]
            return {int(row): there[row] for row in np.flatnonzero(found & own)}
    return {}


def _same_values(inputs: Tensor, source: int, inside: Tensor, own: np.ndarray) -> tuple[Tensor, Tensor]:
    """For each row, whether it has the window's values anywhere, and where it comes nearest."""
    values = inputs[source][:, inside]
    contrast = (inputs[:, :, inside][~own] - values).square().mean((0, 1))
    products, energies = _sliding(inputs, inputs[source], inside)
    places = (2 * products - energies).argmax(1)
    same = (_aligned(inputs, places)[:, :, inside] - values).square().mean(1) <= _SAME_VALUE**2 * contrast.mean()
    return (same * contrast).sum(1) / contrast.sum() >= _SAME_SHARE, places


def _same_detail(inputs: Tensor, source: int, inside: Tensor, own: np.ndarray) -> tuple[Tensor, Tensor]:
    """The same for its fine detail, of which a mark's outline is a part."""
    detail, inside = _detail(inputs), inside | (_detail(inside[None, None].float())[0, 0] != 0)
    products, energies = _sliding(detail, detail[source], inside)
    energy, size = detail[source][:, inside].square().sum(), int(inside.sum())
    correlation, places = (products / (energy * energies.clamp(min=energy / 100)).sqrt()).max(1)
    return (correlation >= max(_SAME_DETAIL, 1 - size / _POSITIONS)) & (size >= _FEWEST_POSITIONS), places


def _sliding(inputs: Tensor, source: Tensor, inside: Tensor) -> tuple[Tensor, Tensor]:
    """(rows, shifts) twice: each row's product with the shifted window, and its own sum of squares under it."""
    axes = tuple(range(-inside.ndim, 0))

    def correlated(values: Tensor, window: Tensor) -> Tensor:
        spectra = torch.fft.rfftn(values, dim=axes) * torch.fft.rfftn(window, dim=axes).conj()
        return torch.fft.irfftn(spectra.sum(1), inside.shape, axes).flatten(1)

    return correlated(inputs, source * inside), correlated(inputs.square().sum(1, keepdim=True), inside.float())


def _aligned(inputs: Tensor, places: Tensor, back: bool = False) -> Tensor:
    """Each row shifted so that its match lies where the window does."""
    shifts, axes = torch.stack(torch.unravel_index(places, inputs.shape[2:]), 1), tuple(range(1, inputs.ndim - 1))
    return torch.stack([row.roll((shift if back else -shift).tolist(), axes) for row, shift in zip(inputs, shifts)])


def _is_same_scene(aligned: Tensor, source: Tensor) -> Tensor:
    """Another crop or frame of one scene repeats all of it, so it is far nearer than most rows are."""
    distances = (aligned - source).square().flatten(1).mean(1)
    return distances <= _SAME_SCENE * distances.quantile(0.25).minimum(source.flatten(1).var(1).mean())


def _detail(inputs: Tensor) -> Tensor:
    """The Laplacian, in which a scene's smooth shading is gone and a mark's sharp edges stay."""
    total = torch.zeros_like(inputs)
    for axis in range(2, inputs.ndim):
        first, last = inputs.narrow(axis, 0, 1), inputs.narrow(axis, inputs.shape[axis] - 1, 1)
        total += inputs.diff(2, axis, prepend=first, append=last)
    return total
