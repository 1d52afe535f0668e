"""What an explainer is asked to explain."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlflow_xai.core.features import Features
from mlflow_xai.core.streams import Stream
from mlflow_xai.data.profile import Baseline
from mlflow_xai.model.codes import Lifted
from mlflow_xai.model.model import Model


@dataclass(frozen=True)
class Query:
    """Inputs, each with its target and with the row of the data whose random draws it gets."""

    model: Model
    features: Features
    inputs: Tensor
    target: Tensor
    rows: np.ndarray
    scale: Tensor
    """The standard deviation of each column or channel; 0 for codes."""
    continuous: Tensor
    """1 where noise may be added, and 0 for codes."""
    seed: int
    embeds: bool = False
    """Whether the inputs are followed by the embeddings of their codes."""

    @property
    def network(self) -> nn.Module:
        return Lifted(self.model.fast, self.model.embedded) if self.embeds and self.model.embedded else self.model.fast

    @property
    def pass_rows(self) -> int:
        return self.model.pass_rows(self.inputs)

    def stream(self, purpose: str) -> Stream:
        return Stream(self.seed, purpose, self.rows, self.inputs.device)

    def repeated(self, inputs: Tensor) -> Query:
        """The same question of (draws, rows, ...) other inputs."""
        draws = len(inputs)
        return replace(
            self, inputs=inputs.flatten(0, 1), target=self.target.repeat(draws), rows=np.tile(self.rows, draws)
        )

    def part(self, place: slice) -> Query:
        return replace(self, inputs=self.inputs[place], target=self.target[place], rows=self.rows[place])

    def draws(self, count: int) -> Iterator[range]:
        """The draws, in as many at a time as fill a pass."""
        step = max(1, self.pass_rows // len(self.inputs))
        step = -(-count // -(-count // step))
        return (range(start, min(count, start + step)) for start in range(0, count, step))

    def in_passes(self, work: Callable[[Tensor, Tensor, slice], Tensor], size: int | None = None) -> Tensor:
        """`work(inputs, target, place)` over a pass's worth of rows at a time. It may take the inputs' gradient."""
        size = size or self.pass_rows
        places = [slice(start, start + size) for start in range(0, len(self.inputs), size)]
        parts = [work(self.inputs[at].detach().requires_grad_(), self.target[at], at).detach() for at in places]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    @cached_property
    def gradient(self) -> Tensor:
        """The gradient of f, which every explainer that is built on it shares."""
        return self.in_passes(lambda inputs, target, _: _gradients(self.network, (inputs,), target)[0])

    @cached_property
    def other(self) -> Query:
        """The same question of another class, drawn at random."""
        width = self.model.width
        steps = (self.stream("random_logit").seeds()[0] % (width - 1)).astype(np.int64) + 1
        return replace(self, target=(self.target + torch.from_numpy(steps).to(self.target)) % width)

    def traced(self, choose: Callable[[Tensor], Tensor], other: bool) -> tuple[Query, Tensor]:
        """The query for the targets `choose(scores)`, and the scores, from one pass that gives its gradient too.

        With `other`, the pass also gives the gradient for the other class.
        """
        with torch.enable_grad():
            scores = self.network(inputs := self.inputs.detach().requires_grad_())
            query = replace(self, target=choose(scores.detach()))
            for asked in [query.other, query] if other else [query]:
                total = scores.gather(1, asked.target[:, None]).sum()
                (vars(asked)["gradient"],) = torch.autograd.grad(total, inputs, retain_graph=asked is not query)
        return query, scores.detach()

    @cached_property
    def lifted(self) -> Query:
        """The query at the embeddings of the model's codes."""
        assert self.model.embedded is not None
        inputs = self.model.embedded.lift(self.model.fast, self.inputs)
        more = (0, inputs.shape[1] - len(self.scale))
        scale, continuous = (nn.functional.pad(values, more) for values in (self.scale, self.continuous))
        return replace(self, inputs=inputs, scale=scale, continuous=continuous, embeds=True)

    def is_at(self, baseline: Tensor) -> Tensor:
        """The rows that equal their baseline, so that removing features changes nothing."""
        return (self.inputs == baseline).flatten(1).all(1)

    def reference(self, baseline: Baseline) -> Tensor:
        """The baseline of each input."""
        if not (self.embeds and self.model.embedded):
            return baseline.of(self.inputs, self.rows)
        own = self.inputs[:, : -len(self.model.embedded.owners)]
        return self.model.embedded.lift(self.model.fast, baseline.of(own, self.rows))


def tuned(method: Any) -> Any:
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
        return torch.autograd.grad(scores.gather(1, targets).sum(), inputs)
