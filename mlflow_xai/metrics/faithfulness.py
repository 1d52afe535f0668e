"""Does the model depend on the features that the map points to?"""

import math
from functools import partial
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from mlflow_xai.core.errors import Need
from mlflow_xai.core.parameters import MOST_REPEATS, Count, Fraction, Fractions, NotNegative, Positive
from mlflow_xai.core.ranking import pearson
from mlflow_xai.metrics.registry import Curve, metric
from mlflow_xai.passes import noise, removal
from mlflow_xai.passes.batch import Batch, Explanation, counts
from mlflow_xai.passes.imputation import impute

_TENTHS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_ERASER_SHARES = (0.01, 0.05, 0.1, 0.2, 0.5)
_CLASSIFIER = {Need.MODEL, Need.CLASSES}

_area_metric = partial(
    metric, "faithfulness", needs=_CLASSIFIER, bounds=(0, 1), logs_gain=True, calls=lambda steps: steps
)
_curve_metric = partial(_area_metric, for_patches={"steps": 10})
_road_metric = partial(
    _area_metric,
    needs=_CLASSIFIER | {Need.GRID},
    paper="Rong et al. 2022",
    calls=lambda fractions, **_: 2 * len(fractions),
)
_eraser_metric = partial(
    _area_metric, bounds=(-1, 1), paper="DeYoung et al. 2020", calls=lambda fractions: len(fractions)
)


@metric(
    "faithfulness",
    better="higher",
    needs={Need.MODEL},
    bounds=(-1, 1),
    paper="Bhatt et al. 2020",
    default=True,
    calls=lambda runs, **_: runs,
    for_patches={"runs": 48, "fraction": 0.3},  # a tenth of the patches often moves nothing
    shared=True,
)
def faithfulness_correlation(
    batch: Batch,
    explanation: Explanation,
    *,
    runs: Annotated[int, Field(ge=2, le=MOST_REPEATS)] = 100,
    fraction: Fraction = 0.1,
) -> Tensor:
    """When random features are removed, does the output fall by as much as the map says they are worth?"""
    return pearson(*removal.subsets(batch, explanation, runs, fraction))


def _area(shares: np.ndarray, heights: Tensor) -> Curve:
    return Curve(torch.trapezoid(heights.double(), torch.from_numpy(shares).to(heights.device)), shares, heights)


def _reversed(places: Tensor) -> Tensor:
    return places.shape[1] - 1 - places


@_curve_metric(better="lower", paper="Bach et al. 2015", default=True)
def pixel_flipping(batch: Batch, explanation: Explanation, *, steps: Count = 20) -> Curve:
    """How much confidence is left as the most relevant features are removed first?"""
    return _area(*removal.curve(batch, explanation.patch_places, steps))


@_curve_metric(better="higher", paper="Samek et al. 2017")
def pixel_flipping_lerf(batch: Batch, explanation: Explanation, *, steps: Count = 20) -> Curve:
    """How much confidence is left as the least relevant features are removed first?"""
    return _area(*removal.curve(batch, _reversed(explanation.patch_places), steps))


@_curve_metric(better="higher", paper="Petsiuk et al. 2018")
def insertion(batch: Batch, explanation: Explanation, *, steps: Count = 20) -> Curve:
    """How soon does confidence return as the most relevant features are put back into the baseline?"""
    return _area(*removal.curve(batch, explanation.patch_places, steps, keep=True))


def _road(batch: Batch, places: Tensor, fractions: tuple[float, ...], spread: float) -> Curve:
    request, features = batch.request, batch.features
    levels = counts(features.count, fractions, places.device)
    grain = batch.remember("road", lambda: request.stream("road").normal(features.shape)[0] * request.scale)

    def change(draws: range) -> Tensor:
        gone = features.spread(places < levels[draws.start : draws.stop, None, None])
        return impute(request.inputs, gone).addcmul_(gone.to(grain.dtype), grain, value=spread)

    held = batch.sweep(len(levels), change, lambda scores: (request.model.predicted(scores) == batch.target).double())
    return Curve(held.mean(1), np.array(fractions), held)


@_road_metric(better="lower", default=True)
def road(batch: Batch, explanation: Explanation, *, fractions: Fractions = _TENTHS, noise: NotNegative = 0.01) -> Curve:
    """How often does the prediction survive when the most relevant parts are filled in from their neighbours?"""
    return _road(batch, explanation.places, fractions, noise)


@_road_metric(better="higher")
def road_lerf(
    batch: Batch, explanation: Explanation, *, fractions: Fractions = _TENTHS, noise: NotNegative = 0.01
) -> Curve:
    """How often does the prediction survive when the least relevant parts are filled in from their neighbours?"""
    return _road(batch, _reversed(explanation.places), fractions, noise)


def _mean_fall(batch: Batch, explanation: Explanation, fractions: tuple[float, ...], keep: bool) -> Tensor:
    top = counts(batch.patch_count, fractions, batch.target.device)
    return batch.probability(batch.scores) - removal.probabilities(batch, explanation.patch_places, top, keep).mean(1)


@_eraser_metric(better="higher")
def comprehensiveness(batch: Batch, explanation: Explanation, *, fractions: Fractions = _ERASER_SHARES) -> Tensor:
    """How much confidence is lost without the top features?"""
    return _mean_fall(batch, explanation, fractions, keep=False)


@_eraser_metric(better="lower")
def sufficiency(batch: Batch, explanation: Explanation, *, fractions: Fractions = _ERASER_SHARES) -> Tensor:
    """How much confidence is lost with the top features alone?"""
    return _mean_fall(batch, explanation, fractions, keep=True)


@metric(
    "faithfulness",
    better="lower",
    needs={Need.MODEL, Need.CONTINUOUS},
    bounds=(0, math.inf),
    paper="Yeh et al. 2019",
    calls=lambda draws, **_: draws,
    shared=True,
)
def infidelity(
    batch: Batch, explanation: Explanation, *, radius: Positive = 0.1, draws: Count = 50, normalize: bool = True
) -> Tensor:
    """Read as a gradient, how badly does the map predict the output's response to small noise?"""
    gradients = explanation.packed
    parts = ((noise.offsets(batch, radius, some) * gradients).flatten(2).sum(2) for some in batch.request.draws(draws))
    foretold, falls = torch.cat(list(parts)).T.double(), noise.falls(batch, radius, draws).double()
    if normalize:
        foretold = foretold * ((foretold * falls).sum(1) / foretold.square().sum(1))[:, None]
    return (foretold - falls).square().mean(1)
