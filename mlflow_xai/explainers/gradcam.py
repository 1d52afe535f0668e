"""Grad-CAM, on the model as it was given."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from mlflow_xai.core.errors import Need, Skip, unknown
from mlflow_xai.explainers.registry import method
from mlflow_xai.explainers.request import Request
from mlflow_xai.inputs.attributions import upsampled
from mlflow_xai.predictors.pytorch.feature_maps import MapCatcher, announcing
from mlflow_xai.predictors.pytorch.model import WITHOUT_LAYERS


def _activations_and_gradients(request: Request, layer: str | None) -> tuple[Tensor, Tensor]:
    """Both as (rows, channels, *positions), from one pass."""
    model, grid, rows = request.model, request.features.grid, len(request.inputs)
    network = model.forward
    hooked = announcing(network.modules, layer) if layer and not model.is_exported else nullcontext()
    with torch.enable_grad(), hooked:
        logits, catcher = network.one_pass(
            model.arguments(request.leaf, request.features),
            lambda: MapCatcher(layer, max(rows, network.convention.fewest_rows), grid),
        )
        total = network.head.scores(logits).gather(1, request.target[:, None]).sum()
    maps = [
        found for found in (catcher.later, catcher.found) if found and found.on_grid(found.values, grid) is not None
    ]
    if not maps and layer:
        raise Skip(Need.LAYERS, f"The output of {layer!r} does not lie over the input.", "Choose an earlier `layer`.")
    if not maps:
        raise Skip(Need.LAYERS, "The model has no feature map that lies over its input.", WITHOUT_LAYERS)
    for found in maps:  # where only the class token is read, the patches have no gradient after the last attention
        values = found.values.detach()
        own = torch.autograd.grad(total, found.edge, allow_unused=True, retain_graph=True) if total.grad_fn else [None]
        gradients = found.on_grid(0 * values if own[0] is None else own[0], grid)[:rows]
        if gradients.any():
            break
    return found.on_grid(values, grid)[:rows], gradients


def check_gradcam(request: Request, layer: str | None = None, **_: Any) -> None:
    if layer is not None and layer not in request.model.layer_names:
        raise unknown("layer", layer, request.model.layer_names)
    _activations_and_gradients(request, layer)


@method(Need.SPATIAL, Need.GRADIENTS, signed=False, paper="Selvaraju et al. 2017", check=check_gradcam)
def gradcam(
    request: Request, *, layer: str | None = None, relu_attributions: bool = True, interpolate_mode: str | None = None
) -> Tensor:
    """The last spatial block's activations, weighted by their mean gradient and upsampled bilinearly."""

    def attribute(part: Request, _: slice) -> Tensor:
        activations, gradients = _activations_and_gradients(part, layer)
        coarse = (activations * gradients.mean(tuple(range(2, gradients.ndim)), keepdim=True)).sum(1, keepdim=True)
        return upsampled(coarse.relu() if relu_attributions else coarse, request.features.grid, interpolate_mode)

    most = request.model.forward.convention.most_rows
    return request.in_passes(attribute, most and min(most, request.pass_rows)).to(request.inputs.dtype)
