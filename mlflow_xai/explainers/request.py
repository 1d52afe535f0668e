"""What an explainer is asked to explain."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mlflow_xai.core.streams import Stream
from mlflow_xai.inputs.baseline import Baseline
from mlflow_xai.inputs.features import Features
from mlflow_xai.inputs.reader import Reader
from mlflow_xai.predictors.model import Model
from mlflow_xai.predictors.pytorch.gradients import gradient_of


@dataclass(frozen=True)
class Request:
    """Inputs, each with its target and with the row of the data whose random draws it gets."""

    model: Any
    """A `Model`, which has all that the plan has found an explainer or a metric to need."""
    features: Features
    inputs: Tensor
    target: Tensor
    rows: np.ndarray
    scale: Tensor
    """The standard deviation of each column or channel; 0 for codes."""
    continuous: Tensor
    """1 where noise may be added, and 0 for codes."""
    seed: int

    @classmethod
    def of(cls, model: Model | None, reader: Reader, rows: np.ndarray, seed: int) -> Request:
        """Those rows of the data, for class 0."""
        features, inputs, scale, continuous = reader.load(rows)
        target = torch.zeros(len(rows), dtype=torch.long, device=inputs.device)
        return cls(model, features, inputs, target, rows, scale, continuous, seed)

    def forward(self, inputs: Tensor) -> Tensor:
        """(rows, classes): f in one pass, for these rows or for several changed copies of them."""
        return self.model.function(self.features)(inputs)

    def scores(self, inputs: Tensor) -> Tensor:
        """The same, in as many passes as it takes."""
        return self.model.scores(inputs, self.features)

    @cached_property
    def pass_rows(self) -> int:
        return self.model.pass_rows(self.features)

    def stream(self, purpose: str) -> Stream:
        return Stream(self.seed, purpose, self.rows, self.inputs.device)

    def repeated(self, inputs: Tensor) -> Request:
        """The same question of (draws, rows, ...) other inputs."""
        draws = len(inputs)
        return replace(
            self, inputs=inputs.flatten(0, 1), target=self.target.repeat(draws), rows=np.tile(self.rows, draws)
        )

    def part(self, place: slice) -> Request:
        features = self.features.at(place, len(self.inputs))
        return replace(
            self, features=features, inputs=self.inputs[place], target=self.target[place], rows=self.rows[place]
        )

    def draws(self, count: int) -> Iterator[range]:
        """The draws, in as many at a time as fill a pass."""
        step = max(1, self.pass_rows // len(self.inputs))
        step = -(-count // -(-count // step))
        return (range(start, min(count, start + step)) for start in range(0, count, step))

    def in_passes(self, work: Callable[[Request, slice], Tensor], size: int | None = None) -> Tensor:
        """`work(part, place)` over a pass's worth of rows at a time."""
        size = size or self.pass_rows
        if len(self.inputs) <= size:
            return work(self, slice(0, size)).detach()
        places = [slice(start, start + size) for start in range(0, len(self.inputs), size)]
        return torch.cat([work(self.part(place), place).detach() for place in places])

    @property
    def leaf(self) -> Tensor:
        """The inputs, ready to take a gradient."""
        return self.inputs.detach().requires_grad_()

    @cached_property
    def gradient(self) -> Tensor:
        """The gradient of f, which every explainer that is built on it shares."""
        return self.in_passes(lambda part, _: _gradients(part.forward, (part.leaf,), part.target)[0])

    @cached_property
    def other(self) -> Request:
        """The same question of another class, drawn at random."""
        width = self.model.width
        steps = (self.stream("random_logit").seeds()[0] % (width - 1)).astype(np.int64) + 1
        return replace(self, target=(self.target + torch.from_numpy(steps).to(self.target)) % width)

    def with_gradient(self, choose: Callable[[Tensor], Tensor], other: bool) -> tuple[Request, Tensor]:
        """The request for the targets `choose(scores)`, and the scores, from one pass that gives its gradient too.

        With `other`, the pass also gives the gradient for the other class.
        """
        with torch.enable_grad():
            scores = self.forward(inputs := self.leaf)
            request = replace(self, target=choose(scores.detach()))
            for asked in [request.other, request] if other else [request]:
                total = scores.gather(1, asked.target[:, None]).sum()
                vars(asked)["gradient"] = gradient_of(total, inputs, retain_graph=asked is not request)
        return request, scores.detach()

    @property
    def for_gradients(self) -> Request:
        """The request whose gradient means something: this one, or for a model with codes, one at their embeddings."""
        # A request that cached itself would keep its tensors until the garbage collector came.
        return self if self.model.embeddings is None else self._at_embeddings

    @cached_property
    def _at_embeddings(self) -> Request:
        more = (0, self.model.embeddings.size)
        scale, continuous = (
            functional.pad(values.expand_as(self.inputs).flatten(1), more) for values in (self.scale, self.continuous)
        )
        inputs = self._embedded(self.inputs)
        return _AtEmbeddings(self.model, self.features, inputs, self.target, self.rows, scale, continuous, self.seed)

    def _embedded(self, inputs: Tensor) -> Tensor:
        vectors = self.model.embeddings.vectors(self.model.forward, self.model.arguments(inputs, self.features))
        return torch.cat([inputs.flatten(1), vectors.to(inputs.dtype)], dim=1)

    def to_features(self, attributions: Tensor) -> Tensor:
        """Attributions of `inputs`, in the engine's layout."""
        return attributions

    def is_at(self, baseline: Tensor) -> Tensor:
        """The rows that equal their baseline, so that removing features changes nothing."""
        return (self.features.without_blanks(self.inputs - baseline) == 0).flatten(1).all(1)

    def reference(self, baseline: Baseline) -> Tensor:
        """The baseline of each input."""
        return baseline.of(self.features, self.inputs, self.rows)


class _AtEmbeddings(Request):
    """Its inputs are (rows, values): the engine's tensor, followed by the vectors that its codes look up."""

    def forward(self, inputs: Tensor) -> Tensor:
        own, vectors = self.model.embeddings.split(inputs, self.features)
        return self.model.embeddings.scores(self.model.forward, self.model.arguments(own, self.features), vectors)

    def scores(self, inputs: Tensor) -> Tensor:
        return self.in_passes(lambda part, place: part.forward(inputs[place]))

    def to_features(self, attributions: Tensor) -> Tensor:
        return self.model.embeddings.lower(attributions, self.features)

    def reference(self, baseline: Baseline) -> Tensor:
        """Token ids stay as they are while their vectors move, since the model may read lengths and masks off them."""
        features = self.features
        own = self.model.embeddings.split(self.inputs, features)[0]
        removed = baseline.of(features, own, self.rows)
        pairs = zip(features.inputs, features.split(own), features.split(removed))
        kept = features.join(
            [ids if part.whole or part.blank_token is not None else other for part, ids, other in pairs]
        )
        if baseline.background is None:
            vectors = self._embedded(removed)
        else:  # codes have no mean, but their vectors do
            each = self._embedded(self.model.reference_rows(baseline.background).to(own))
            vectors = (baseline.background.weights.to(each) @ each).expand(len(own), -1)
        return torch.cat([kept.flatten(1), vectors[:, kept[0].numel() :]], dim=1)


def with_summed_gradient(method: Any) -> Any:
    """A Captum method that takes one gradient of the summed scores. Its own takes one graph node for each row."""
    method.gradient_func = _gradients
    return method


def _gradients(
    forward_fn: Any, inputs: tuple[Tensor, ...], target_ind: Tensor | None = None, additional_forward_args: Any = None
) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        scores = forward_fn(*inputs)
        assert target_ind is not None
        targets = target_ind.reshape(-1, 1).expand(len(scores), 1)  # Captum leaves a single target unrepeated
        return (gradient_of(scores.gather(1, targets).sum(), inputs[0]),)
