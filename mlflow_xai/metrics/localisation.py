"""Does the map lie on the object?"""

from functools import partial

from torch import Tensor

from mlflow_xai.core import overlap
from mlflow_xai.core.errors import Need
from mlflow_xai.metrics.registry import metric
from mlflow_xai.passes.batch import Batch, Explanation

_localisation = partial(metric, "localisation", better="higher", needs={Need.MASKS}, bounds=(0, 1), default=True)


@_localisation(paper="Zhang et al. 2018")
def pointing_game(batch: Batch, explanation: Explanation) -> Tensor:
    """Is the most relevant feature on the object?"""
    return overlap.pointing(explanation.pooled(), batch.masks)


@_localisation(paper="Arras et al. 2022")
def relevance_rank_accuracy(batch: Batch, explanation: Explanation) -> Tensor:
    """Of as many top features as the object has, what share is on it?"""
    return overlap.rank_accuracy(explanation.pooled(), batch.masks)


@_localisation(paper="Arras et al. 2022")
def relevance_mass_accuracy(batch: Batch, explanation: Explanation) -> Tensor:
    """What share of all relevance is on the object?"""
    return overlap.mass_accuracy(explanation.pooled(), batch.masks)
