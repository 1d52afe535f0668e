"""Is the map simple enough to read?"""

import math

import torch
from torch import Tensor

from mlflow_xai.core.ranking import sort
from mlflow_xai.metrics.registry import metric
from mlflow_xai.passes.batch import Batch, Explanation


def _shares(explanation: Explanation) -> Tensor:
    sizes = explanation.relevance.abs()
    return sizes.div_(sizes.sum(1, keepdim=True))


@metric("complexity", better="higher", bounds=(0, 1), paper="Chalasani et al. 2020", default=True)
def sparseness(batch: Batch, explanation: Explanation) -> Tensor:
    """Is the relevance held by few features (its Gini index)?"""
    shares = sort(_shares(explanation)).double()
    count = shares.shape[1]
    return (shares * torch.arange(1 - count, count, 2).to(shares)).sum(1).clamp_(min=0) / count


@metric("complexity", better="lower", bounds=(0, math.inf), paper="Bhatt et al. 2020", default=True)
def complexity(batch: Batch, explanation: Explanation) -> Tensor:
    """How widely is the relevance spread (its entropy, in nats)?"""
    shares = _shares(explanation)
    return 0 - (shares * shares.clamp(min=torch.finfo(shares.dtype).tiny).log_()).sum(1)
