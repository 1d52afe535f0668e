"""Small uniform noise on the inputs, and what it does to explanations and outputs."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from mlflow_xai.passes.batch import Batch, Explanation


def offsets(batch: Batch, radius: float, draws: range) -> Tensor:
    """(draws, rows, ...): within `radius` standard deviations of each column or channel."""
    request = batch.request
    return (
        request.stream("noise")
        .uniform(batch.features.shape, draws)
        .to(request.inputs.dtype)
        .mul_(radius * request.scale)
    )


def compare(
    batch: Batch,
    explanation: Explanation,
    radius: float,
    draws: int,
    measure: Callable[..., Tensor],
    *settings: Hashable,
) -> Tensor:
    """(draws, rows): `measure(explanation, noisy relevance, *settings)`.

    One set of noisy inputs serves every explainer, so those that are built on the gradient take it once.
    """

    def run() -> dict[str, Tensor]:
        found: dict[str, list[Tensor]] = {explainer.label: [] for explainer in batch.rerun}
        for some in batch.request.draws(draws):
            request = batch.request.repeated(offsets(batch, radius, some).add_(batch.request.inputs))
            for other in map(batch.explanation, batch.rerun):
                noisy = other.again(request).unflatten(0, (len(some), -1))
                found[other.explainer.label].append(measure(other, noisy, *settings))
        return {label: torch.cat(parts) for label, parts in found.items()}

    return batch.remember(("noise", radius, draws, measure, settings), run)[explanation.explainer.label]


def falls(batch: Batch, radius: float, draws: int) -> Tensor:
    """(rows, draws): the fall in f when the noise is taken off the input."""

    def run() -> Tensor:
        noisy = batch.sweep(
            draws, lambda some: batch.request.inputs - offsets(batch, radius, some), batch.f, exact=True
        )
        return batch.f(batch.scores)[:, None] - noisy

    return batch.remember(("falls", radius, draws), run)
