"""Explainers that need only the model's outputs."""

import math
from typing import Any

import torch
from captum.attr import FeatureAblation, KernelShap, Lime, Occlusion
from torch import Tensor

from mlflow_xai.core.errors import InputError
from mlflow_xai.core.isolation import seed_globals
from mlflow_xai.core.parameters import Count
from mlflow_xai.explainers.query import Query
from mlflow_xai.explainers.registry import method

MOST_SINGLE_POSITIONS = 256
PATCHES = 64
Window = tuple[Count, ...] | Count | None


def _blocks(query: Query, feature_mask: Any = None, **_: Any) -> Tensor:
    """(1, ...): numbers from 0 for what is removed together. Each feature, or on a large grid one of 64 patches."""
    features, device = query.features, query.inputs.device
    if feature_mask is not None:
        given = torch.as_tensor(feature_mask, device=device)
        given = given[(None,) * (query.inputs.ndim - given.ndim)]
        given = features.pack([given]) if len(features.shapes) == 1 else given
        if given.ndim != query.inputs.ndim or any(n not in (1, m) for n, m in zip(given.shape, (1, *features.shape))):
            raise InputError(f"`feature_mask` has shape {tuple(given.shape)}, but a sample has {features.shape}.")
        return given.unique(return_inverse=True)[1]
    numbers = torch.arange(features.count, device=device)
    start = 0
    for shape in features.shapes:
        grid = shape[1:]
        count = math.prod(grid) if grid else 0
        if count > MOST_SINGLE_POSITIONS and features.kind != "text":
            first = int(features.owners[start]) if features.owners is not None else 0
            numbers[first : first + count] = first + _patches(grid, device)
        start += math.prod(shape)
    return features.spread(numbers.unique(return_inverse=True)[1][None])


def _patches(grid: tuple[int, ...], device: torch.device) -> Tensor:
    across, numbers = round(PATCHES ** (1 / len(grid))), torch.zeros((), dtype=torch.long, device=device)
    for side in grid:
        numbers = numbers[..., None] * across + torch.arange(side, device=device) * across // side
    return numbers.flatten()


def _count(query: Query, **given: Any) -> int:
    return int(_blocks(query, **given).max()) + 1


def _samples(query: Query, n_samples: int | None = None, **given: Any) -> int:
    """Enough samples to determine each block's weight, which Captum's default of 25 is often not."""
    return n_samples or 2 * _count(query, **given) + 64


def _windows(query: Query, sliding_window_shapes: Window = None, strides: Window = None) -> list[tuple[int, ...]]:
    """The window and the strides, over the channels and the grid."""
    features = query.features
    shape = features.shape

    def sides(given: Window, default: tuple[int, ...]) -> tuple[int, ...]:
        if given is None or isinstance(given, int):
            return default if given is None else (given,) if features.flat else (shape[0], *[given] * len(shape[1:]))
        if len(given) != len(shape):
            raise InputError(f"Occlusion's window and strides need {len(shape)} sides each, for samples of {shape}.")
        return (given[-1], *given[:-1]) if features.channels_last else given

    single = features.flat or features.kind == "text"
    window = sides(sliding_window_shapes, sides(1, ()) if single else (shape[0], *(-(-n // 8) for n in shape[1:])))
    steps = sides(
        strides, sides(1, ()) if single or sliding_window_shapes else (shape[0], *(-(-n // 2) for n in window[1:]))
    )
    if any(side > room or (step > side < room) for side, step, room in zip(window, steps, shape)):
        raise InputError(f"Occlusion's window {window} must fit in a sample of {shape}, and cover its strides {steps}.")
    return [window, steps]


def _occlusions(query: Query, **given: Any) -> int:
    window, steps = _windows(query, **given)
    return math.prod(-(-(room - side) // step) + 1 for side, step, room in zip(window, steps, query.features.shape))


def _without_rounding(found: Tensor, query: Query, baseline: Tensor) -> Tensor:
    """Zero for a row that equals its baseline. Its outputs differ only in how each place in a pass rounds."""
    return found.masked_fill(query.is_at(baseline).view(-1, *[1] * (found.ndim - 1)), 0)


def _ablate(captum: Any, query: Query, baseline: Tensor, **settings: Any) -> Tensor:
    def attribute(inputs: Tensor, target: Tensor, place: slice) -> Tensor:
        together = max(1, query.pass_rows // len(inputs))
        return captum.attribute(
            inputs.detach(), baselines=baseline[place], target=target, perturbations_per_eval=together, **settings
        )

    return _without_rounding(query.in_passes(attribute).to(query.inputs.dtype), query, baseline)


@method(signed=True, paper="Zeiler and Fergus 2014", cost=_occlusions, check=_windows)
def occlusion(
    query: Query, baseline: Tensor, *, sliding_window_shapes: Window = None, strides: Window = None
) -> Tensor:
    """The fall in f as a window slides over the input. By default it is an eighth of each side, or one feature."""
    if query.features.owners is not None and sliding_window_shapes is None:
        blocks = _blocks(query)
        return feature_ablation(query, baseline) / blocks.flatten().bincount()[blocks]
    window, steps = _windows(query, sliding_window_shapes, strides)
    return _ablate(Occlusion(query.network), query, baseline, sliding_window_shapes=window, strides=steps)


@method(signed=True, paper="Kokhlikyan et al. 2020", cost=_count, blocks=_blocks)
def feature_ablation(query: Query, baseline: Tensor, *, feature_mask: Any = None) -> Tensor:
    """The fall in f when one feature or patch is removed."""
    return _ablate(FeatureAblation(query.network), query, baseline, feature_mask=_blocks(query, feature_mask))


def _surrogate(kind: Any, query: Query, baseline: Tensor, n_samples: int | None, feature_mask: Any) -> Tensor:
    """One row at a time, because Captum draws from the global generator, which is seeded for each."""
    blocks, seeds = _blocks(query, feature_mask), query.stream(kind.__name__).seeds()[0]
    if not blocks.any():
        return feature_ablation(query, baseline, feature_mask=feature_mask)
    captum = kind(query.network)
    settings = {"n_samples": _samples(query, n_samples, feature_mask=feature_mask), "return_input_shape": False}

    def attribute(inputs: Tensor, target: Tensor, place: slice) -> Tensor:
        seed_globals(int(seeds[place][0]))
        weights = captum.attribute(
            inputs.detach(),
            baseline[place],
            int(target),
            None,
            blocks,
            perturbations_per_eval=query.pass_rows,
            **settings,
        )
        return weights.flatten().to(inputs)[blocks].expand_as(inputs)

    return _without_rounding(query.in_passes(attribute, size=1), query, baseline)


@method(signed=True, paper="Ribeiro et al. 2016", cost=_samples, blocks=_blocks)
def lime(query: Query, baseline: Tensor, *, n_samples: Count | None = None, feature_mask: Any = None) -> Tensor:
    """The weights of a sparse linear model fitted to random removals."""
    return _surrogate(Lime, query, baseline, n_samples, feature_mask)


@method(signed=True, paper="Lundberg and Lee 2017", cost=_samples, blocks=_blocks)
def kernel_shap(query: Query, baseline: Tensor, *, n_samples: Count | None = None, feature_mask: Any = None) -> Tensor:
    """Shapley values, estimated by a weighted regression on random removals."""
    return _surrogate(KernelShap, query, baseline, n_samples, feature_mask)
