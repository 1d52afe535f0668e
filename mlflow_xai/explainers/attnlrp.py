"""Layer-wise relevance propagation through attention, on the model as it was given."""

import torch
from torch import Tensor

from mlflow_xai.core.errors import Need, Skip
from mlflow_xai.explainers.registry import method
from mlflow_xai.explainers.request import Request
from mlflow_xai.predictors.pytorch.relevance import Propagated, propagate


def _propagated(request: Request) -> Propagated:
    with torch.enable_grad():
        scores = request.forward(inputs := request.leaf)
        return propagate(scores.gather(1, request.target[:, None]).sum(), inputs)


def _check(request: Request) -> None:
    found = _propagated(request.for_gradients)
    if found.without_rule:
        reason = f"This method has no rule for the model's {', '.join(sorted(found.without_rule))}."
        raise Skip(Need.LAYERS, reason, "Use integrated_gradients or occlusion.")
    if not (found.met_attention or request.model.has_attention):
        raise Skip(Need.LAYERS, "The model has no attention.", "Use lrp, deeplift or integrated_gradients.")


@method(Need.GRADIENTS, signed=True, paper="Achtibat et al. 2024", check=_check)
def attnlrp(request: Request) -> Tensor:
    """The target's score, handed back through attention, normalisations and activations in one backward pass."""
    return request.inputs * request.in_passes(lambda part, _: _propagated(part).gradient)
