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
from mlflow_xai.explainers.query import Query, tuned
from mlflow_xai.explainers.registry import method as explainer
from mlflow_xai.model.network import GRADIENT_COST

Rule = Literal["gausslegendre", "riemann_left", "riemann_right", "riemann_middle", "riemann_trapezoid"]


def _gradients(parameter: str) -> Callable[..., float]:
    return lambda query, **given: GRADIENT_COST * given[parameter]


@explainer(Need.GRADIENTS, signed=False, paper="Simonyan et al. 2014", at_inputs=True)
def saliency(query: Query, *, abs: bool = True) -> Tensor:
    """The size of the gradient."""
    return query.gradient.abs() if abs else query.gradient


@explainer(Need.GRADIENTS, signed=True, paper="Shrikumar et al. 2016", at_inputs=True)
def input_x_gradient(query: Query) -> Tensor:
    """The input times the gradient."""
    return query.inputs * query.gradient


@explainer(Need.GRADIENTS, signed=True, paper="Sundararajan et al. 2017", cost=_gradients("n_steps"))
def integrated_gradients(
    query: Query, baseline: Tensor, *, n_steps: Count = 50, method: Rule = "gausslegendre"
) -> Tensor:
    """The gradient, integrated along the straight path from the baseline."""
    captum = tuned(IntegratedGradients(query.network))
    size = query.pass_rows

    def attribute(inputs: Tensor, target: Tensor, place: slice) -> Tensor:
        return captum.attribute(
            inputs, baseline[place], target, n_steps=n_steps, method=method, internal_batch_size=size
        )

    return query.in_passes(attribute).to(query.inputs.dtype)


def _check_noise(query: Query, stdevs: float | None, **_: object) -> None:
    if not (query.scale if stdevs is None else query.continuous).any():
        reason = "No column varies enough to take noise, so this would be plain saliency."
        raise Skip(Need.CONTINUOUS, reason, "Give more rows, or for a single row, `stdevs`.")


@explainer(Need.GRADIENTS, signed=False, paper="Smilkov et al. 2017", check=_check_noise, cost=_gradients("nt_samples"))
def smoothgrad(
    query: Query,
    *,
    nt_samples: Count = 20,
    stdevs: NotNegative | None = None,
    nt_type: Literal["smoothgrad", "smoothgrad_sq", "vargrad"] = "smoothgrad",
) -> Tensor:
    """Saliency, averaged over noisy copies. Without `stdevs`, the noise is half a standard deviation of the data."""
    total, squares = torch.zeros_like(query.inputs), torch.zeros_like(query.inputs)
    for draws in query.draws(nt_samples):
        noisy = query.inputs + _noise(query, "smoothgrad", stdevs, draws)
        sizes = query.repeated(noisy).gradient.abs().reshape(noisy.shape)
        total += sizes.sum(0)
        squares += sizes.square().sum(0)
    mean, mean_square = total / nt_samples, squares / nt_samples
    return {"smoothgrad": mean, "smoothgrad_sq": mean_square, "vargrad": mean_square - mean**2}[nt_type]


@explainer(Need.GRADIENTS, signed=True, paper="Lundberg and Lee 2017", cost=_gradients("n_samples"))
def gradient_shap(query: Query, baseline: Tensor, *, n_samples: Count = 20, stdevs: NotNegative = 0.0) -> Tensor:
    """The distance from the baseline times the gradient, at random points between the two."""
    total = torch.zeros_like(query.inputs)
    for draws in query.draws(n_samples):
        distance = query.inputs + _noise(query, "gradient_shap", stdevs, draws) - baseline
        along = (query.stream("gradient_shap/path").uniform((1,) * (baseline.ndim - 1), draws) + 1) / 2
        points = baseline + along * distance
        total += (distance * query.repeated(points).gradient.reshape(points.shape)).sum(0)
    return total / n_samples


def _noise(query: Query, purpose: str, stdevs: float | None, draws: range) -> Tensor:
    size = query.scale / 2 if stdevs is None else stdevs * query.continuous
    return query.stream(purpose).normal(tuple(query.inputs.shape[1:]), draws) * size
