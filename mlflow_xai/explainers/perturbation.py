"""Explainers that need only the model's outputs."""

import math
from typing import Any

import torch
from captum.attr import FeatureAblation, KernelShap, Lime, Occlusion
from torch import Tensor

from mlflow_xai.core.errors import InputError
from mlflow_xai.core.isolation import seed_globals
from mlflow_xai.core.parameters import Count
from mlflow_xai.explainers.registry import method
from mlflow_xai.explainers.request import Request

Window = tuple[Count, ...] | Count | None


def removed_together(request: Request, feature_mask: Any = None, **_: Any) -> Tensor:
    """(1, ...): numbers from 0 for what is removed together. Each feature, or on a large grid one of 64 patches."""
    features, device = request.features, request.inputs.device
    if feature_mask is not None:
        given = torch.as_tensor(feature_mask, device=device)
        if len(features.inputs) == 1:
            given = features.inputs[0].channels_first(given[(None,) * (1 + len(features.inputs[0].given) - given.ndim)])
        else:
            given = given[(None,) * (request.inputs.ndim - given.ndim)]
        if given.ndim != request.inputs.ndim or any(n not in (1, m) for n, m in zip(given.shape, (1, *features.shape))):
            raise InputError(f"`feature_mask` has shape {tuple(given.shape)}, but a sample has {features.shape}.")
        return given.unique(return_inverse=True)[1]
    return features.spread(features.grouped(lambda part: part.blocks_to_ablate(), device)[None])


def _count(request: Request, **given: Any) -> int:
    return int(removed_together(request, **given).max()) + 1


def _samples(request: Request, n_samples: int | None = None, **given: Any) -> int:
    """Enough samples to determine each block's weight, which Captum's default of 25 is often not."""
    return n_samples or 2 * _count(request, **given) + 64


def _windows(request: Request, sliding_window_shapes: Window = None, strides: Window = None) -> list[tuple[int, ...]]:
    """The window and the strides, over the channels and the grid."""
    features = request.features
    shape, first = features.shape, features.inputs[0]

    def sides(given: Window, default: tuple[int, ...]) -> tuple[int, ...]:
        if given is None or isinstance(given, int):
            return default if given is None else (given,) if features.flat else (shape[0], *[given] * len(shape[1:]))
        if len(given) != len(shape):
            raise InputError(f"Occlusion's window and strides need {len(shape)} sides each, for samples of {shape}.")
        return (given[-1], *given[:-1]) if first.channels_last else given

    window = sides(sliding_window_shapes, (1,) if features.flat else (shape[0], *first.window()))
    halves = (shape[0], *(-(-side // 2) for side in window[1:]))
    steps = sides(strides, sides(1, ()) if features.flat or sliding_window_shapes else halves)
    if any(side > room or (step > side < room) for side, step, room in zip(window, steps, shape)):
        raise InputError(f"Occlusion's window {window} must fit in a sample of {shape}, and cover its strides {steps}.")
    return [window, steps]


def _occlusions(request: Request, **given: Any) -> int:
    window, steps = _windows(request, **given)
    return math.prod(-(-(room - side) // step) + 1 for side, step, room in zip(window, steps, request.features.shape))


def _without_rounding(found: Tensor, request: Request, baseline: Tensor) -> Tensor:
    """Zero for a row that equals its baseline. Its outputs differ only in how each place in a pass rounds."""
    return found.masked_fill(request.is_at(baseline).view(-1, *[1] * (found.ndim - 1)), 0)


def _ablate(kind: Any, request: Request, baseline: Tensor, **settings: Any) -> Tensor:
    def attribute(part: Request, place: slice) -> Tensor:
        together = max(1, request.pass_rows // len(part.inputs))
        return kind(part.forward).attribute(
            part.inputs, baselines=baseline[place], target=part.target, perturbations_per_eval=together, **settings
        )

    return _without_rounding(request.in_passes(attribute).to(request.inputs.dtype), request, baseline)


@method(signed=True, paper="Zeiler and Fergus 2014", cost=_occlusions, check=_windows)
def occlusion(
    request: Request, baseline: Tensor, *, sliding_window_shapes: Window = None, strides: Window = None
) -> Tensor:
    """The fall in f as a window slides over the input. By default it is an eighth of each side, or one feature."""
    if request.features.owners is not None and sliding_window_shapes is None:
        blocks = removed_together(request)
        return feature_ablation(request, baseline) / blocks.flatten().bincount()[blocks]
    window, steps = _windows(request, sliding_window_shapes, strides)
    found = _ablate(Occlusion, request, baseline, sliding_window_shapes=window, strides=steps)
    return found / window[0] if request.features.inputs[0].sums_channels else found


@method(signed=True, paper="Kokhlikyan et al. 2020", cost=_count, blocks=removed_together)
def feature_ablation(request: Request, baseline: Tensor, *, feature_mask: Any = None) -> Tensor:
    """The fall in f when one feature or patch is removed."""
    return _ablate(FeatureAblation, request, baseline, feature_mask=removed_together(request, feature_mask))


def _surrogate(kind: Any, request: Request, baseline: Tensor, n_samples: int | None, feature_mask: Any) -> Tensor:
    """One row at a time, because Captum draws from the global generator, which is seeded for each."""
    blocks, seeds = removed_together(request, feature_mask), request.stream(kind.__name__).seeds()[0]
    if not blocks.any():
        return feature_ablation(request, baseline, feature_mask=feature_mask)
    settings = {"n_samples": _samples(request, n_samples, feature_mask=feature_mask), "return_input_shape": False}
    settings["perturbations_per_eval"] = request.pass_rows

    def attribute(part: Request, place: slice) -> Tensor:
        seed_globals(int(seeds[place][0]))
        weights = kind(part.forward).attribute(part.inputs, baseline[place], int(part.target), None, blocks, **settings)
        return weights.flatten().to(part.inputs)[blocks].expand_as(part.inputs)

    return _without_rounding(request.in_passes(attribute, size=1), request, baseline)


@method(signed=True, paper="Ribeiro et al. 2016", cost=_samples, blocks=removed_together)
def lime(request: Request, baseline: Tensor, *, n_samples: Count | None = None, feature_mask: Any = None) -> Tensor:
    """The weights of a sparse linear model fitted to random removals."""
    return _surrogate(Lime, request, baseline, n_samples, feature_mask)


@method(signed=True, paper="Lundberg and Lee 2017", cost=_samples, blocks=removed_together)
def kernel_shap(
    request: Request, baseline: Tensor, *, n_samples: Count | None = None, feature_mask: Any = None
) -> Tensor:
    """Shapley values, estimated by a weighted regression on random removals."""
    return _surrogate(KernelShap, request, baseline, n_samples, feature_mask)
