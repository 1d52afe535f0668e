"""Does the map depend on the model, and on the class, at all?"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mlflow_xai.core.errors import Need
from mlflow_xai.core.parameters import Count
from mlflow_xai.metrics.registry import metric
from mlflow_xai.passes.batch import Batch, Explanation
from mlflow_xai.passes.precision import lowered

_NEEDS = {Need.MODEL, Need.EXPLAINER}
_randomisation = partial(metric, "randomisation", better="lower", bounds=(-1, 1), default=True)


@_randomisation(needs=_NEEDS | {Need.WEIGHTS}, paper="Adebayo et al. 2018", calls=lambda stages: stages)
def model_parameter_randomisation(batch: Batch, explanation: Explanation, *, stages: Count = 5) -> Tensor:
    """How alike does the map stay when the model's layers are made random?"""
    request = batch.request
    if not request.model.parameter_layers:
        return explanation.size[:, 0] * np.nan
    requests = batch.remember(
        ("randomised", stages),
        lambda: [replace(request, model=model) for model in request.model.randomised(stages, request.seed)],
    )
    # Other methods check their form of the model, or take small differences, which rounding would spoil.
    with lowered(batch.precision if Need.GRADIENTS in explanation.explainer.method.needs else "float32", request.model):
        found = [explanation.again(stage) for stage in requests]
    return torch.stack([explanation.rank_correlation(relevance) for relevance in found]).nanmean(0)


@_randomisation(needs=_NEEDS | {Need.THREE_CLASSES}, paper="Sixt et al. 2020", calls=lambda: 1)
def random_logit(batch: Batch, explanation: Explanation) -> Tensor:
    """How alike is the map for another class, drawn at random?"""
    return explanation.rank_correlation(explanation.again(batch.request.other))
