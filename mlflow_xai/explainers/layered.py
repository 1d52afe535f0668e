"""Explainers that hook into layers. They run on the layered form, and only where each operation has a rule."""

from typing import Any

from captum.attr import LRP, Deconvolution, DeepLift, GuidedBackprop, LayerAttribution, LayerGradCam
from captum.attr._utils.lrp_rules import EpsilonRule
from torch import Tensor, nn

from mlflow_xai.core.errors import Need, Skip, unknown
from mlflow_xai.core.parameters import Positive
from mlflow_xai.explainers.query import Query, tuned
from mlflow_xai.explainers.registry import method
from mlflow_xai.model.model import WITHOUT_LAYERS
from mlflow_xai.model.network import GRADIENT_COST, twin

_DEEPLIFT_RULES = {"relu", "leaky_relu", "elu", "sigmoid", "tanh", "softplus", "max_pool"}
_LRP_RULES = {"relu", "tanh", "max_pool"}
# Guided methods change ReLU's gradient and keep all others, so another rectifier would go unguided.
_OTHER_RECTIFIERS = ("elu", "silu", "mish", "softplus", "hardtanh", "hardswish", "clamp", "threshold", "maximum")


def _refuse(operations: set[str] | frozenset[str]) -> None:
    if operations:
        raise Skip(
            Need.LAYERS, f"This method has no rule for the model's {', '.join(sorted(operations))}.", WITHOUT_LAYERS
        )


def _check_guided(query: Query, **_: Any) -> None:
    found = query.model.layers.nonlinear
    others = {name for name in found if name.split()[0] != "relu"}
    _refuse({name for name in others if name.endswith("_") or any(word in name for word in _OTHER_RECTIFIERS)})
    if "relu" not in found:
        raise Skip(Need.LAYERS, "The model has no ReLU, so this would be the plain gradient.", WITHOUT_LAYERS)


def _cam_layer(query: Query, layer: str | None = None, **_: Any) -> nn.Module:
    layers = query.model.layers
    if layer is not None and layers.spatial and layer not in layers.spatial:
        raise unknown("layer with a spatial output", layer, layers.spatial)
    found = layers.spatial.get(layer) if layer else layers.last_block
    if found is None:
        raise Skip(Need.LAYERS, "The model does not end in a convolutional block.", WITHOUT_LAYERS)
    return layers.module.get_submodule(found)


def _check_guided_cam(query: Query, **given: Any) -> None:
    _check_guided(query)
    _cam_layer(query, **given)


@method(
    Need.LAYERS,
    signed=True,
    paper="Shrikumar et al. 2017",
    check=lambda query, **_: _refuse(query.model.layers.nonlinear - _DEEPLIFT_RULES),
    cost=lambda query, **_: 2 * GRADIENT_COST,
)
def deeplift(query: Query, baseline: Tensor, *, eps: Positive = 1e-10) -> Tensor:
    """Each input's share of the change from the baseline, by the Rescale rule."""
    captum = DeepLift(query.model.layered, eps=eps)
    size = max(1, query.pass_rows // 2)
    return query.in_passes(lambda inputs, target, place: captum.attribute(inputs, baseline[place], target), size)


def _modified_gradient(query: Query, kind: type) -> Tensor:
    captum = tuned(kind(query.model.layered))
    return query.in_passes(lambda inputs, target, _: captum.attribute(inputs, target))


@method(Need.LAYERS, signed=False, paper="Springenberg et al. 2015", check=_check_guided)
def guided_backprop(query: Query) -> Tensor:
    """The gradient, with negative signals stopped at each active ReLU."""
    return _modified_gradient(query, GuidedBackprop)


@method(Need.LAYERS, signed=False, paper="Zeiler and Fergus 2014", check=_check_guided)
def deconvolution(query: Query) -> Tensor:
    """The gradient, with each ReLU applied to the backward signal alone."""
    return _modified_gradient(query, Deconvolution)


@method(Need.GRID, Need.LAYERS, signed=False, paper="Selvaraju et al. 2017", check=_cam_layer)
def gradcam(
    query: Query, *, layer: str | None = None, relu_attributions: bool = True, interpolate_mode: str | None = None
) -> Tensor:
    """The last spatial block's activations, weighted by their mean gradient and upsampled bilinearly."""
    captum = LayerGradCam(query.model.layered, _cam_layer(query, layer))
    grid = query.features.grid

    def attribute(inputs: Tensor, target: Tensor, _: slice) -> Tensor:
        coarse = captum.attribute(inputs, target, relu_attributions=relu_attributions)[: len(inputs)]
        if coarse.ndim != inputs.ndim:
            raise Skip(Need.LAYERS, "The model's convolutions do not run over the grid of its input.", WITHOUT_LAYERS)
        mode = interpolate_mode or ("linear", "bilinear", "trilinear")[len(grid) - 1]
        return LayerAttribution.interpolate(coarse, grid, mode)

    return query.in_passes(attribute)


@method(
    Need.GRID,
    Need.LAYERS,
    signed=False,
    paper="Selvaraju et al. 2017",
    check=_check_guided_cam,
    cost=lambda query, **_: 2 * GRADIENT_COST,
)
def guided_gradcam(query: Query, *, layer: str | None = None, interpolate_mode: str | None = None) -> Tensor:
    """Guided backprop times Grad-CAM."""
    return guided_backprop(query) * gradcam(query, layer=layer, interpolate_mode=interpolate_mode)


@method(
    Need.LAYERS,
    signed=True,
    paper="Bach et al. 2015",
    check=lambda query, **_: _refuse(query.model.layers.nonlinear - _LRP_RULES),
    cost=lambda query, **_: 2 * GRADIENT_COST,
)
def lrp(query: Query, *, epsilon: Positive = 1e-9) -> Tensor:
    """Layer-wise relevance propagation, by the epsilon rule."""
    network = twin(query.model.layered)
    ruled = [part for part in network.modules() if not list(part.children()) and type(part) not in (nn.ReLU, nn.Tanh)]
    for part in ruled:
        # Captum hooks a layer's input tensor, which is right only if no other layer reads the same one.
        part.register_forward_pre_hook(lambda _, inputs: tuple(tensor.clone() for tensor in inputs))

    def attribute(inputs: Tensor, target: Tensor, _: slice) -> Tensor:
        for part in ruled:
            part.rule = EpsilonRule(epsilon)
        return tuned(LRP(network)).attribute(inputs, target)

    return query.in_passes(attribute)
