"""Interventional Shapley values.

They are the mean of the Shapley values against each single reference row. In such a pair, a feature on which the two
rows agree changes nothing, so no call of the model is spent on it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from scipy import special
from torch import Tensor

from mlflow_xai.core.parameters import Count
from mlflow_xai.core.streams import Stream
from mlflow_xai.explainers.perturbation import removed_together
from mlflow_xai.explainers.registry import method
from mlflow_xai.explainers.request import Request
from mlflow_xai.inputs.background import DRAWN_ROWS, REMOVED

_ALWAYS_EXACT, _MOST_EXACT_CALLS = 8, 2**16
_ORDERS = 200
_PASSES_AT_A_TIME = 4


def _loops(features: int, references: int, n_samples: int | None) -> int:
    """How many orders, each with its reverse, go with each reference row. 0 stands for the exact values."""
    if n_samples is None and (features <= _ALWAYS_EXACT or references << features <= _MOST_EXACT_CALLS):
        return 0
    return -(-(n_samples or _ORDERS) // (2 * references))


def _cost(request: Request, n_samples: int | None = None, feature_mask: Any = None) -> float:
    background, count = request.features.background, int(removed_together(request, feature_mask).max()) + 1
    given = background is not None and background.varies is None
    references = len(background.rows) if background and given else DRAWN_ROWS if request.features.tabular else 1
    return references * (2 * count * _loops(count, references, n_samples) or 2**count)


@method(signed=True, paper="Štrumbelj and Kononenko 2014", cost=_cost, needs_real_rows=True)
def shapley(request: Request, baseline: Tensor, *, n_samples: Count | None = None, feature_mask: Any = None) -> Tensor:
    """Shapley values over the reference rows: exact for few features, and else from `n_samples` orders of them."""
    background, blocks = request.features.background, removed_together(request, feature_mask)
    shared = background is not None and bool((baseline == REMOVED).any())
    references = request.model.reference_rows(background).to(baseline) if shared else baseline
    plain = replace(request, features=replace(request.features, background=None))
    game = _Game(plain, references, shared, blocks[0], int(blocks.max()) + 1)
    loops = _loops(game.count, game.size, n_samples)
    values = (_sampled(game, loops) if loops else _exact(game)) / game.size
    blocks = blocks.expand_as(baseline[:1])[0]
    return (values / blocks.flatten().bincount())[:, blocks].to(baseline.dtype)


@dataclass(frozen=True)
class _Game:
    """The rows against their references. Pairs of a row and a reference are numbered row by row."""

    request: Request
    references: Tensor
    shared: bool
    """Whether each row meets all references, and not just its own."""
    blocks: Tensor
    """The feature that each element belongs to."""
    count: int

    @property
    def size(self) -> int:
        return len(self.references) if self.shared else 1

    def chunks(self, repeats: int, calls: int) -> Iterator[Tensor]:
        """Numbers for so many repeats of each pair, in as many at a time as fill a few passes."""
        inputs, step = self.request.inputs, max(1, _PASSES_AT_A_TIME * self.request.pass_rows // calls)
        total = len(inputs) * self.size * repeats
        return (torch.arange(start, min(total, start + step), device=inputs.device) for start in range(0, total, step))

    def sides(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        rows = pairs // self.size
        references = pairs % self.size if self.shared else rows
        return self.request.inputs.index_select(0, rows), self.references.index_select(0, references)

    def differ(self, pairs: Tensor) -> Tensor:
        """(pairs, features): where the row and the reference differ."""
        apart = torch.ne(*self.sides(pairs))
        found = torch.zeros(len(pairs), self.count, device=pairs.device)
        return found.index_add_(1, self.blocks.expand_as(apart[0]).flatten(), apart.flatten(1).float()) > 0

    def f(self, pairs: Tensor, kept: Callable[[slice], Tensor]) -> Tensor:
        """f of each pair's reference with the row's own values put in, where `kept(place)` marks the elements."""
        request, passes = self.request, -(-len(pairs) // self.request.pass_rows)
        found, step = pairs.new_empty(len(pairs), dtype=torch.float64), -(-len(pairs) // max(1, passes))
        for place in (slice(number * step, (number + 1) * step) for number in range(passes)):
            rows: Any = pairs[place] // self.size
            own, mixed = self.sides(pairs[place])
            torch.where(kept(place), own, mixed, out=mixed)
            scores = request.model.scores(mixed, request.features.at(rows, len(request.inputs)))
            found[place] = scores.gather(1, request.target[rows, None])[:, 0]
        return found


def _exact(game: _Game) -> Tensor:
    """A set of features is a number, with a bit for each."""
    count, device = game.count, game.blocks.device
    sets, bits = torch.arange(2**count, device=device), 2 ** torch.arange(count, device=device)
    members = (sets[:, None] & bits) > 0
    sizes = members.sum(1).clamp(max=count - 1).cpu().numpy()
    weights = torch.from_numpy(1 / (count * special.comb(count - 1, sizes))).to(device)
    total = weights.new_zeros(len(game.request.inputs), count)
    for pairs in game.chunks(1, len(sets)):
        alike = sets & (game.differ(pairs) * bits).sum(1, keepdim=True)
        pair, chosen = (alike == sets).nonzero(as_tuple=True)
        values = weights.new_empty(alike.shape)
        values[pair, chosen] = game.f(pairs[pair], lambda at, chosen=chosen: members[chosen[at]][:, game.blocks])  # type: ignore[misc]
        rows, place = (pairs // game.size).unique(return_inverse=True)
        values = values.new_zeros(len(rows), len(sets)).index_add_(0, place, values.gather(1, alike))
        for feature, bit in enumerate(bits):
            without = sets[~members[:, feature]]
            total[rows, feature] += (values[:, without + bit] - values[:, without]) @ weights[without]
    return total


def _sampled(game: _Game, loops: int) -> Tensor:
    """A loop puts the row's values in, one by one, and then takes them out in the same order.

    That is an order and its reverse, which together are exact for all interactions of two features. Each reference has
    orders of its own, so that their errors cancel. All rows share them, so a row's values do not depend on its place.
    """
    request, count = game.request, game.count
    total = game.references.new_zeros(len(request.inputs) * count, dtype=torch.float64)
    for numbers in game.chunks(loops, 2 * count):
        pairs, draws = numbers // loops, (numbers % (game.size * loops)).cpu().numpy()
        orders = Stream(request.seed, "shapley", draws, numbers.device).permutation(count)
        turns = orders.argsort(1).int()[:, game.blocks]
        moves = game.differ(pairs).gather(1, orders).repeat(1, 2)
        loop, step = moves.nonzero(as_tuple=True)
        turn, leaving = (values.view(-1, *[1] * game.blocks.ndim) for values in ((step % count).int(), step >= count))

        def kept(
            at: slice, loop: Tensor = loop, turns: Tensor = turns, turn: Tensor = turn, out: Tensor = leaving
        ) -> Tensor:
            return (turns.index_select(0, loop[at]) <= turn[at]) ^ out[at]

        values, lengths = game.f(pairs[loop], kept), moves.sum(1)
        before, ends = values.roll(1), lengths.cumsum(0)[lengths > 0]
        before[ends - lengths[lengths > 0]] = values[ends - 1]  # a loop starts where it ends, at the reference
        gains = torch.where(step < count, values - before, before - values)
        total.index_add_(0, pairs[loop] // game.size * count + orders[loop, step % count], gains)
    return total.view(-1, count) / (2 * loops)
