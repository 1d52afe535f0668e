"""Explainers that hook into layers. They run on the layered form, and only where each operation has a rule."""

from collections.abc import Callable
from typing import Any

import torch
from captum.attr import LRP, Deconvolution, DeepLift, GuidedBackprop
from captum.attr._utils.lrp_rules import EpsilonRule
from torch import Tensor, nn

from mlflow_xai.core.errors import Need, Skip
from mlflow_xai.core.parameters import Positive
from mlflow_xai.explainers.gradcam import check_gradcam, gradcam
from mlflow_xai.explainers.registry import method
from mlflow_xai.explainers.request import Request, with_summed_gradient
from mlflow_xai.predictors.model import GRADIENT_COST
from mlflow_xai.predictors.pytorch.model import WITHOUT_LAYERS

_DEEPLIFT_RULES = {"relu", "leaky_relu", "elu", "sigmoid", "tanh", "softplus", "max_pool"}
_LRP_RULES = {"relu", "tanh", "max_pool"}
# Guided methods change ReLU's gradient and keep all others, so another rectifier would go unguided.
_OTHER_RECTIFIERS = ("elu", "silu", "mish", "softplus", "hardtanh", "hardswish", "clamp", "threshold", "maximum")


def _refuse(operations: set[str] | frozenset[str]) -> None:
    if operations:
        raise Skip(
            Need.LAYERS, f"This method has no rule for the model's {', '.join(sorted(operations))}.", WITHOUT_LAYERS
        )


def _check_guided(request: Request, **_: Any) -> None:
    found = request.model.layers.nonlinear
    others = {name for name in found if name.split()[0] != "relu"}
    _refuse({name for name in others if name.endswith("_") or any(word in name for word in _OTHER_RECTIFIERS)})
    if "relu" not in found:
        raise Skip(Need.LAYERS, "The model has no ReLU, so this would be the plain gradient.", WITHOUT_LAYERS)


def _check_guided_cam(request: Request, **given: Any) -> None:
    _check_guided(request)
    check_gradcam(request, **given)


def _checked(request: Request, attribute: Callable[[Request, slice], Tensor], size: int | None = None) -> Tensor:
    """The attributions, with NaN for each row on which the layered form is not the model."""

    def work(part: Request, place: slice) -> Tensor:
        found, faithful = attribute(part, place), part.model.layered_is_faithful(part.inputs, part.features)
        return found.masked_fill(~faithful.view(-1, *[1] * (found.ndim - 1)), torch.nan)

    return request.in_passes(work, size)


def _cost(gradients: int) -> Callable[..., float]:
    """Checking the layered form takes two gradients more."""
    return lambda request, **_: (gradients + 2) * GRADIENT_COST


@method(
    Need.LAYERS,
    signed=True,
    paper="Shrikumar et al. 2017",
    check=lambda request, **_: _refuse(request.model.layers.nonlinear - _DEEPLIFT_RULES),
    cost=_cost(2),
)
def deeplift(request: Request, baseline: Tensor, *, eps: Positive = 1e-10) -> Tensor:
    """Each input's share of the change from the baseline, by the Rescale rule."""

    def attribute(part: Request, place: slice) -> Tensor:
        return DeepLift(part.model.layered(part.features), eps=eps).attribute(part.leaf, baseline[place], part.target)

    return _checked(request, attribute, max(1, request.pass_rows // 2))


def _modified_gradient(request: Request, kind: type) -> Tensor:
    def attribute(part: Request, _: slice) -> Tensor:
        return with_summed_gradient(kind(part.model.layered(part.features))).attribute(part.leaf, part.target)

    return _checked(request, attribute)


@method(Need.LAYERS, signed=False, paper="Springenberg et al. 2015", check=_check_guided, cost=_cost(1))
def guided_backprop(request: Request) -> Tensor:
    """The gradient, with negative signals stopped at each active ReLU."""
    return _modified_gradient(request, GuidedBackprop)


@method(Need.LAYERS, signed=False, paper="Zeiler and Fergus 2014", check=_check_guided, cost=_cost(1))
def deconvolution(request: Request) -> Tensor:
    """The gradient, with each ReLU applied to the backward signal alone."""
    return _modified_gradient(request, Deconvolution)


@method(
    Need.SPATIAL,
    Need.LAYERS,
    signed=False,
    paper="Selvaraju et al. 2017",
    check=_check_guided_cam,
    cost=_cost(2),
)
def guided_gradcam(request: Request, *, layer: str | None = None, interpolate_mode: str | None = None) -> Tensor:
    """Guided backprop times Grad-CAM."""
    return guided_backprop(request) * gradcam(request, layer=layer, interpolate_mode=interpolate_mode)


@method(
    Need.LAYERS,
    signed=True,
    paper="Bach et al. 2015",
    check=lambda request, **_: _refuse(request.model.layers.nonlinear - _LRP_RULES),
    cost=_cost(2),
)
def lrp(request: Request, *, epsilon: Positive = 1e-9) -> Tensor:
    """Layer-wise relevance propagation, by the epsilon rule."""

    def attribute(part: Request, _: slice) -> Tensor:
        network = part.model.layered(part.features, clone=True)
        for layer in network.modules():
            if not list(layer.children()) and type(layer) not in (nn.ReLU, nn.Tanh):
                # Captum hooks a layer's input tensor, which is right only if no other layer reads the same one.
                layer.register_forward_pre_hook(lambda _, inputs: tuple(tensor.clone() for tensor in inputs))
                layer.rule = EpsilonRule(epsilon)
        return with_summed_gradient(LRP(network)).attribute(part.leaf, part.target)

    return _checked(request, attribute)
