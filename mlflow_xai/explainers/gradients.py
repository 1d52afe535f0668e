"""Explainers that need only the gradient.

The two that add noise draw it from the row's own stream and hand the noisy inputs to Captum, whose own draws come from
the global generators and so depend on the batch.
"""

from collections.abc import Callable
from typing import Literal

import torch
from captum.attr import IntegratedGradients
from torch import Tensor

from mlflow_xai.core.errors import Need, Skip
from mlflow_xai.core.parameters import Count, NotNegative
from mlflow_xai.explainers.registry import method as explainer
from mlflow_xai.explainers.request import Request, with_summed_gradient
from mlflow_xai.predictors.model import GRADIENT_COST

Rule = Literal["gausslegendre", "riemann_left", "riemann_right", "riemann_middle", "riemann_trapezoid"]


def _gradients(parameter: str) -> Callable[..., float]:
    return lambda request, **given: GRADIENT_COST * given[parameter]


@explainer(Need.GRADIENTS, signed=False, paper="Simonyan et al. 2014", at_inputs=True)
def saliency(request: Request, *, abs: bool = True) -> Tensor:
    """The size of the gradient."""
    return request.gradient.abs() if abs else request.gradient


@explainer(Need.GRADIENTS, signed=True, paper="Shrikumar et al. 2016", at_inputs=True)
def input_x_gradient(request: Request) -> Tensor:
    """The input times the gradient."""
    return request.inputs * request.gradient


@explainer(Need.GRADIENTS, signed=True, paper="Sundararajan et al. 2017", cost=_gradients("n_steps"))
def integrated_gradients(
    request: Request, baseline: Tensor, *, n_steps: Count = 50, method: Rule = "gausslegendre"
) -> Tensor:
    """The gradient, integrated along the straight path from the baseline."""
    size = request.pass_rows

    def attribute(part: Request, place: slice) -> Tensor:
        return with_summed_gradient(IntegratedGradients(part.forward)).attribute(
            part.leaf, baseline[place], part.target, n_steps=n_steps, method=method, internal_batch_size=size
        )

    return request.in_passes(attribute).to(request.inputs.dtype)


def _check_noise(request: Request, stdevs: float | None, **_: object) -> None:
    if not (request.scale if stdevs is None else request.continuous).any():
        reason = "No feature has a spread from which to size the noise, so this would be plain saliency."
        raise Skip(Need.CONTINUOUS, reason, "Give `stdevs`.")


@explainer(Need.GRADIENTS, signed=False, paper="Smilkov et al. 2017", check=_check_noise, cost=_gradients("nt_samples"))
def smoothgrad(
    request: Request,
    *,
    nt_samples: Count = 20,
    stdevs: NotNegative | None = None,
    nt_type: Literal["smoothgrad", "smoothgrad_sq", "vargrad"] = "smoothgrad",
) -> Tensor:
    """Saliency, averaged over noisy copies. Without `stdevs`, the noise is half a standard deviation of the data."""
    total, squares = torch.zeros_like(request.inputs), torch.zeros_like(request.inputs)
    for draws in request.draws(nt_samples):
        noisy = request.inputs + _noise(request, "smoothgrad", stdevs, draws)
        sizes = request.repeated(noisy).gradient.abs().reshape(noisy.shape)
        total += sizes.sum(0)
        squares += sizes.square().sum(0)
    mean, mean_square = total / nt_samples, squares / nt_samples
    return {"smoothgrad": mean, "smoothgrad_sq": mean_square, "vargrad": mean_square - mean**2}[nt_type]


@explainer(Need.GRADIENTS, signed=True, paper="Lundberg and Lee 2017", cost=_gradients("n_samples"))
def gradient_shap(request: Request, baseline: Tensor, *, n_samples: Count = 20, stdevs: NotNegative = 0.0) -> Tensor:
    """The distance from the baseline times the gradient, at random points between the two."""
    total = torch.zeros_like(request.inputs)
    for draws in request.draws(n_samples):
        distance = request.inputs + _noise(request, "gradient_shap", stdevs, draws) - baseline
        along = (request.stream("gradient_shap/path").uniform((1,) * (baseline.ndim - 1), draws) + 1) / 2
        points = baseline + along * distance
        total += (distance * request.repeated(points).gradient.reshape(points.shape)).sum(0)
    return total / n_samples


def _noise(request: Request, purpose: str, stdevs: float | None, draws: range) -> Tensor:
    size = request.scale / 2 if stdevs is None else stdevs * request.continuous
    return request.stream(purpose).normal(tuple(request.inputs.shape[1:]), draws) * size
