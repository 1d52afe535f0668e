"""The model's outputs when patches are replaced by the baseline. On small inputs each feature is a patch."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from mlflow_xai.core.streams import seed_for
from mlflow_xai.explainers.request import Request
from mlflow_xai.inputs.baseline import Baseline
from mlflow_xai.passes.batch import Batch, Explanation


def without(batch: Batch, gone: Tensor) -> Tensor:
    """The inputs, less the patches that are 1 in (draws, rows, patches)."""
    inputs = batch.request.inputs
    gone = gone.to(inputs.dtype) if batch.patches is None else gone.to(inputs.dtype).index_select(2, batch.patches)
    return torch.lerp(inputs, batch.reference, batch.features.spread(gone))


def at_baseline(batch: Batch, baseline: Baseline, request: Request) -> Tensor:
    """(rows, classes): the scores with every feature removed."""

    def run() -> Tensor:
        reference = request.reference(baseline)
        if baseline.same_for_all_rows and all(values is None for values in request.features.originals):
            return request.part(slice(1)).scores(reference[:1]).expand(len(reference), -1)
        return request.scores(reference)

    return batch.remember(("baseline", id(baseline), id(request)), run)


def probabilities(batch: Batch, places: Tensor, counts: Tensor, keep: bool = False) -> Tensor:
    """(rows, counts): the target's probability with the first so many places removed, or with only those kept."""

    def change(draws: range) -> Tensor:
        first = places < counts[draws.start : draws.stop, None, None]
        return without(batch, ~first if keep else first)

    return batch.sweep(len(counts), change, batch.probability)


def curve(batch: Batch, places: Tensor, steps: int, keep: bool = False) -> tuple[np.ndarray, Tensor]:
    """The shares from 0 to 1, and the target's probability at each. The two ends are the same for every explainer."""
    total = batch.patch_count
    counts = np.linspace(0, total, min(steps, total) + 1).round()
    ends = [
        batch.probability(scores)[:, None]
        for scores in (batch.scores, at_baseline(batch, batch.removed, batch.request))
    ]
    inner = torch.tensor(counts[1:-1], dtype=torch.int32, device=places.device)
    middle = [probabilities(batch, places, inner, keep)] if len(inner) else []
    return counts / total, torch.cat([ends[keep], *middle, ends[not keep]], dim=1)


def subsets(batch: Batch, explanation: Explanation, runs: int, fraction: float) -> tuple[Tensor, Tensor]:
    """(rows, runs) twice: the summed relevance of random subsets, and the fall in f when each is removed.

    All rows share one design of subsets, which each sees through its own shuffle of the features. So a row's subsets
    are uniform draws, and a subset that the design repeats is run once.
    """
    request, total = batch.request, batch.patch_count
    members, repeats = _design(request.seed, total, max(1, round(fraction * total)), runs, request.inputs.device)
    shuffle = batch.remember("subset shuffle", lambda: request.stream("subsets").permutation(total))

    def change(draws: range) -> Tensor:
        chosen = request.inputs.new_zeros(len(draws), total).scatter_(1, members[draws.start : draws.stop], 1)
        shape = len(draws), *shuffle.shape
        return without(batch, chosen[:, None].expand(shape).gather(2, shuffle.expand(shape)))

    def run() -> Tensor:
        falls = batch.f(batch.scores)[:, None] - batch.sweep(len(members), change, batch.f, exact=batch.patches is None)
        # The same input rounds differently at another place in a pass, which must not pass for an effect.
        size = torch.maximum(batch.f(batch.scores).abs(), batch.scores.amax(1).abs())
        rounding = 4 * torch.finfo(falls.dtype).eps * size
        level = (falls.amax(1) - falls.amin(1) <= rounding) | request.is_at(batch.reference)
        return falls.masked_fill(level[:, None], 0)

    falls = batch.remember(("subsets", runs, fraction), run)
    shuffled = (
        torch.empty_like(explanation.patch_relevance).scatter_(1, shuffle, explanation.patch_relevance).T.contiguous()
    )
    sums = torch.nn.functional.embedding_bag(members, shuffled, mode="sum").T
    return sums[:, repeats], falls[:, repeats]


@lru_cache(maxsize=8)
def _design(seed: int, total: int, size: int, runs: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The distinct subsets, and which of them each run has."""
    generator = np.random.default_rng(seed_for(seed, "subsets"))
    distinct: dict[bytes, int] = {}
    draws = (np.sort(generator.choice(total, size, replace=False)).astype(np.int64) for _ in range(runs))
    repeats = [distinct.setdefault(subset.tobytes(), len(distinct)) for subset in draws]
    members = np.stack([np.frombuffer(subset, np.int64) for subset in distinct])
    return torch.from_numpy(members).to(device), torch.tensor(repeats, device=device)
