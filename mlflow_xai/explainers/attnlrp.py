"""Layer-wise relevance propagation through attention, on the model as it was given."""

from contextlib import nullcontext

import torch
from torch import Tensor

from mlflow_xai.core.errors import Need, Skip
from mlflow_xai.core.parameters import NotNegative
from mlflow_xai.explainers.registry import method
from mlflow_xai.explainers.request import Request
from mlflow_xai.predictors.model import GRADIENT_COST
from mlflow_xai.predictors.pytorch.relevance import GammaRule, Propagated, propagate

_GAMMA_FOR_IMAGES = 0.25


def _gamma(request: Request, given: float | None) -> float:
    """Without the gamma rule a vision transformer's map is noise, while a text model's needs none."""
    is_picture = any(len(part.grid) > 1 for part in request.features.inputs)
    return _GAMMA_FOR_IMAGES * is_picture if given is None else given


def _propagated(request: Request, gamma: float) -> Propagated:
    with torch.enable_grad():
        with GammaRule(gamma) if gamma else nullcontext():
            scores = request.forward(inputs := request.leaf)
        return propagate(scores.gather(1, request.target[:, None]).sum(), inputs)


def _check(request: Request, **_: object) -> None:
    found = _propagated(request.for_gradients, 0)
    if found.without_rule:
        reason = f"This method has no rule for the model's {', '.join(sorted(found.without_rule))}."
        raise Skip(Need.LAYERS, reason, "Use integrated_gradients or occlusion.")
    if not (found.met_attention or request.model.has_attention):
        raise Skip(Need.LAYERS, "The model has no attention.", "Use lrp, deeplift or integrated_gradients.")


@method(
    Need.GRADIENTS,
    signed=True,
    paper="Achtibat et al. 2024",
    check=_check,
    cost=lambda request, gamma: GRADIENT_COST * (2 if _gamma(request, gamma) else 1),
)
def attnlrp(request: Request, *, gamma: NotNegative | None = None) -> Tensor:
    """The target's score, handed back through attention, normalisations and activations in one backward pass."""
    gamma = _gamma(request, gamma)
    size = max(1, request.pass_rows // 3) if gamma else None  # the rule keeps more of each layer
    return request.inputs * request.in_passes(lambda part, _: _propagated(part, gamma).gradient, size)
