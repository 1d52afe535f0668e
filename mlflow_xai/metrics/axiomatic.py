"""Does the map have the properties that theory asks of it?"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from mlflow_xai.core.errors import Need
from mlflow_xai.core.parameters import Positive
from mlflow_xai.metrics.registry import metric
from mlflow_xai.passes.batch import Batch, Explanation
from mlflow_xai.passes.removal import at_baseline


@metric(
    "axiomatic",
    better="lower",
    needs={Need.MODEL, Need.BASELINE},
    bounds=(0, 2),
    paper="Sundararajan et al. 2017",
    default=True,
)
def completeness(batch: Batch, explanation: Explanation) -> Tensor:
    """How far do the attributions fall from adding up to the output's change from the baseline?"""
    explainer = explanation.explainer
    assert explainer.baseline is not None
    removed = at_baseline(batch, explainer.baseline, explainer.asked(batch.request))
    change = batch.f(batch.scores).double() - batch.f(removed)
    total = explanation.relevance.sum(1, dtype=torch.float64)
    return (total - change).abs() / torch.maximum(total.abs(), change.abs())


@metric(
    "axiomatic",
    better="lower",
    needs={Need.MODEL, Need.EXPLAINER, Need.CONTINUOUS},
    bounds=(0, math.inf),
    paper="Kindermans et al. 2019",
    default=True,
    calls=lambda shift: 1,
)
def input_invariance(batch: Batch, explanation: Explanation, *, shift: Positive = 1.0) -> Tensor:
    """How much does the map change when all inputs are shifted and the model undoes the shift?"""
    request, explainer = batch.request, explanation.explainer
    amount = shift * request.scale
    shifted = batch.remember(
        ("shifted", shift),
        lambda: replace(request, inputs=request.inputs + amount, model=request.model.shifted(amount)),
    )
    if explainer.baseline:
        explainer = replace(explainer, baseline=explainer.baseline.shifted(amount))
    return explanation.change(explanation.again(shifted, explainer))
