"""Does the map stay the same when the input hardly changes?"""

import math
from functools import partial

from torch import Tensor

from mlflow_xai.core.errors import Need
from mlflow_xai.core.parameters import Count, Positive
from mlflow_xai.core.ranking import places
from mlflow_xai.metrics.registry import metric
from mlflow_xai.passes import noise
from mlflow_xai.passes.batch import Batch, Explanation

_robustness = partial(metric, "robustness", needs={Need.MODEL, Need.EXPLAINER, Need.CONTINUOUS})
# The two share one pass, which their sharing of `calls` tells the estimate of the time.
_sensitivity = partial(
    _robustness,
    better="lower",
    bounds=(0, math.inf),
    paper="Yeh et al. 2019",
    default=True,
    calls=lambda draws, **_: draws,
)


@_sensitivity()
def max_sensitivity(batch: Batch, explanation: Explanation, *, radius: Positive = 0.1, draws: Count = 10) -> Tensor:
    """How much does the map change, at worst, under small noise?"""
    return noise.compare(batch, explanation, radius, draws, Explanation.change).amax(0)


@_sensitivity()
def avg_sensitivity(batch: Batch, explanation: Explanation, *, radius: Positive = 0.1, draws: Count = 10) -> Tensor:
    """How much does the map change, on average, under small noise?"""
    return noise.compare(batch, explanation, radius, draws, Explanation.change).mean(0)


def _kept(explanation: Explanation, noisy: Tensor, k: int) -> Tensor:
    shuffle = explanation.batch.shuffle
    before = places(explanation.relevance.abs(), shuffle) < k
    return (before & (places(noisy.abs(), shuffle.expand_as(noisy)) < k)).sum(-1).double() / k


@_robustness(better="higher", bounds=(0, 1), paper="Ghorbani et al. 2019", calls=lambda draws, **_: draws)
def top_k_stability(
    batch: Batch, explanation: Explanation, *, k: Count = 3, radius: Positive = 0.1, draws: Count = 10
) -> Tensor:
    """What share of a decision's k largest reasons survives small noise?"""
    if k >= batch.features.count:
        return explanation.size[:, 0] * math.nan
    return noise.compare(batch, explanation, radius, draws, _kept, k).mean(0)
