"""What a metric is given: a batch of samples, and one explainer's explanation of it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlflow_xai.core import ranking
from mlflow_xai.core.overlap import POOLINGS
from mlflow_xai.explainers.registry import Explainer
from mlflow_xai.explainers.request import Request
from mlflow_xai.inputs.baseline import Baseline
from mlflow_xai.inputs.features import Features
from mlflow_xai.passes.precision import lowered


@dataclass(eq=False)
class Batch:
    request: Request
    scores: Tensor
    """(rows, classes): f of the intact inputs. It has no columns if there is no model."""
    masks: Tensor | None
    """(rows, positions): true on the object."""
    removed: Baseline
    pooling: str
    transform: str
    """The `relevance` option."""
    patch: int | None
    precision: str
    rerun: Sequence[Explainer]
    """The explainers that a shared pass runs again on changed inputs."""
    _remembered: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def features(self) -> Features:
        return self.request.features

    @property
    def target(self) -> Tensor:
        """The position of the class that is explained, for each row."""
        return self.request.target

    @property
    def inputs(self) -> Any:
        """A copy of the inputs, as the user's model takes them."""
        return self.features.as_given(self.request.inputs)

    @property
    def baseline(self) -> Any:
        """What removed features are replaced by, in the shape of `inputs`."""
        return self.features.as_given(self.reference)

    @cached_property
    def reference(self) -> Tensor:
        """The baseline of each row, in the engine's layout."""
        return self.request.reference(self.removed)

    @property
    def model(self) -> nn.Module:
        """Gives (rows, classes), f for each class, for inputs like `inputs`."""
        return self.request.model.for_users(self.request.inputs, self.features)

    def remember[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """The result of `make()`, worked out once for this batch."""
        if key not in self._remembered:
            self._remembered[key] = make()
        return self._remembered[key]

    def forget(self) -> None:
        self._remembered.clear()

    def explanation(self, explainer: Explainer) -> Explanation:
        return self.remember(("explanation", explainer.label), lambda: Explanation(self, explainer))

    def f(self, scores: Tensor) -> Tensor:
        """The target's column of (..., rows, classes)."""
        return scores.gather(-1, self.target.expand(scores.shape[:-1])[..., None])[..., 0]

    def probability(self, scores: Tensor) -> Tensor:
        return self.f(self.request.model.probabilities(scores))

    def sweep(
        self, count: int, change: Callable[[range], Tensor], read: Callable[[Tensor], Tensor], exact: bool = False
    ) -> Tensor:
        """(rows, count): `read(scores)` for each of the (draws, rows, ...) inputs that `change(draws)` makes.

        `exact` keeps the passes in float32, for changes so small that rounding would drown them.
        """
        request, found = self.request, []
        for draws in request.draws(count):
            changed = change(draws).flatten(0, 1)
            with lowered("float32" if exact else self.precision, request.model):
                scores = request.scores(changed)
            found.append(read(scores.to(self.scores.dtype).unflatten(0, (len(draws), -1))))
        return torch.cat(found).T

    @cached_property
    def shuffle(self) -> Tensor:
        """(rows, features): the order in which ties fall."""
        return self.request.stream("ties").permutation(self.features.count)

    @cached_property
    def patches(self) -> Tensor | None:
        """Each feature's patch, or None where every feature is removed by itself."""
        if self.features.patch(self.patch) == 1:
            return None
        return self.features.grouped(lambda part: part.patches(self.patch), self.target.device)

    @cached_property
    def patch_count(self) -> int:
        return self.features.count if self.patches is None else int(self.patches.max()) + 1

    def attribute(self, explainer: Explainer, request: Request) -> Tensor:
        found = explainer(request)
        return found if self.transform == "signed" else found.abs() if self.transform == "abs" else found.clamp(min=0)


class Explanation:
    def __init__(self, batch: Batch, explainer: Explainer) -> None:
        self.batch, self.explainer = batch, explainer
        found = batch.attribute(explainer, batch.request).contiguous()
        size = found.abs().flatten(1).amax(1)
        self.blank = ~(size.isfinite() & (size > 0))
        """Rows whose map is all zero or not finite. Their scores are undefined."""
        self.packed = found.nan_to_num(0, 0, 0)
        self.size = size.masked_fill(self.blank, 1)[:, None]
        """(rows, 1): the largest absolute attribution, by which squares are kept from underflowing."""

    @property
    def attributions(self) -> Any:
        """A copy of the attributions, in the shape of the inputs or with one channel."""
        return self.batch.features.bundled(self.batch.features.unpack(self.packed))

    @cached_property
    def relevance(self) -> Tensor:
        """(rows, features): the attributions summed over channels."""
        return self.batch.features.total(self.packed)

    @cached_property
    def places(self) -> Tensor:
        """(rows, features): each feature's place by signed relevance, 0 being the highest."""
        return ranking.places(self.relevance, self.batch.shuffle)

    @cached_property
    def patch_relevance(self) -> Tensor:
        """(rows, patches): the relevance summed over each."""
        patches, relevance = self.batch.patches, self.relevance
        if patches is None:
            return relevance
        return relevance.new_zeros(len(relevance), self.batch.patch_count).index_add_(1, patches, relevance)

    @cached_property
    def patch_places(self) -> Tensor:
        if self.batch.patches is None:
            return self.places
        return ranking.places(
            self.patch_relevance, self.batch.request.stream("ties").permutation(self.batch.patch_count)
        )

    @cached_property
    def ranks(self) -> Tensor:
        return ranking.ranks(self.relevance.abs())

    def pooled(self, pooling: str | None = None) -> Tensor:
        """(rows, positions) in double precision, none negative: relevance for localisation."""
        pool = POOLINGS[pooling or self.batch.pooling]
        return self.batch.remember(
            ("pooled", self.explainer.label, pool), lambda: pool(self.batch.features.channels(self.packed).double())
        )

    def again(self, request: Request, explainer: Explainer | None = None) -> Tensor:
        """(rows, features): the relevance for another request."""
        return request.features.total(self.batch.attribute(explainer or self.explainer, request))

    def change(self, relevance: Tensor) -> Tensor:
        """The relative L2 distance of (..., rows, features) from this relevance."""
        return (relevance - self.relevance).div_(self.size).norm(dim=-1) / self._length

    @cached_property
    def _length(self) -> Tensor:
        return (self.relevance / self.size).norm(dim=-1)

    def rank_correlation(self, relevance: Tensor) -> Tensor:
        """Spearman's correlation of the absolute relevances."""
        found = ranking.pearson(self.ranks, ranking.ranks(relevance.abs()))
        return found.masked_fill(~relevance.sum(-1).isfinite(), np.nan)


def counts(features: int, fractions: Sequence[float], device: torch.device) -> Tensor:
    """How many features each share is: one at least, and never all."""
    return torch.tensor(
        [min(max(1, round(share * features)), max(1, features - 1)) for share in fractions], device=device
    )
