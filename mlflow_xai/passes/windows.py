"""Finds the small windows that carry a decision with them when they are pasted into rows of another class."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mlflow_xai.passes.pool import Pool, margins

_FEWEST_SOURCES, _MOST_SOURCES, _FINALISTS = 12, 24, 4
_KEPT_EFFECT = 0.85
"""A window is cut down for as long as it keeps this share of its effect."""


@dataclass(frozen=True)
class Window:
    """A box of positions, or with `border`, a frame of that thickness along the box's edges."""

    start: tuple[int, ...]
    stop: tuple[int, ...]
    border: int = 0

    @property
    def sides(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in zip(self.start, self.stop))

    def mask(self, grid: tuple[int, ...]) -> Tensor:
        inside = torch.zeros(grid, dtype=torch.bool)
        inside[tuple(map(slice, self.start, self.stop))] = True
        if self.border:
            inside[tuple(slice(a + self.border, b - self.border) for a, b in zip(self.start, self.stop))] = False
        return inside

    def moved_to(self, start: Sequence[int], grid: tuple[int, ...]) -> Window:
        start = tuple(int(np.clip(at, 0, room - side)) for at, room, side in zip(start, grid, self.sides))
        return Window(start, tuple(at + side for at, side in zip(start, self.sides)))

    def cut(self, axis: int, from_start: bool, share: float) -> Window:
        """With that share of its length taken off one end, or of its border."""
        if self.border:
            return replace(self, border=max(1, self.border - math.ceil(share * self.border)))
        amount, ends = min(self.sides[axis] - 1, math.ceil(share * self.sides[axis])), [[*self.start], [*self.stop]]
        ends[not from_start][axis] += amount if from_start else -amount
        return Window(tuple(ends[0]), tuple(ends[1]))

    def at_random(self, grid: tuple[int, ...], generator: np.random.Generator) -> Window:
        """Its control: the same box somewhere else, or for a frame, a box of the same area."""
        box = self
        if self.border:
            share = float(self.mask(grid).float().mean()) ** (1 / len(grid))
            box = Window(self.start, tuple(max(1, round(share * room)) for room in grid))
        return box.moved_to([int(generator.integers(room - side + 1)) for room, side in zip(grid, box.sides)], grid)


def candidates(grid: tuple[int, ...]) -> Iterator[Window]:
    """Squares of a quarter of each side that overlap, a strip along each edge, and the frame."""
    origin = (0,) * len(grid)
    square = Window(origin, tuple(-(-room // 4) for room in grid))
    for steps in (range(0, 7, 2), range(1, 7, 2)):
        for place in itertools.product(steps, repeat=len(grid)):
            yield square.moved_to([round(step * room / 8) for step, room in zip(place, grid)], grid)
    if len(grid) > 1 and min(grid) >= 8:
        for axis, from_start in itertools.product(range(len(grid)), (False, True)):
            yield Window(origin, grid).cut(axis, from_start, 5 / 6)
        yield Window(origin, grid, -(-min(grid) // 16))


@dataclass(frozen=True)
class Paste:
    """A window of one row, in its own place in another row."""

    source: int
    window: Window
    into: int

    def result(self, pool: Pool, spared: Tensor | None = None) -> Tensor:
        """`spared` marks the positions of each row that are never covered."""
        inside = self.window.mask(pool.request.features.grid).to(pool.inputs.device)
        inside = inside if spared is None else inside & ~spared[self.into]
        return torch.where(inside, pool.inputs[self.source], pool.inputs[self.into])


def scores_of(pool: Pool, pastes: Sequence[Paste], spared: Tensor | None = None) -> Tensor:
    return pool.changed([paste.into for paste in pastes], lambda number: pastes[number].result(pool, spared))


def _effects(pool: Pool, pastes: Sequence[Paste]) -> np.ndarray:
    """How far each paste moves the scores toward the class of its source."""
    classes = pool.classes[[paste.source for paste in pastes]]
    return margins(scores_of(pool, pastes), classes) - margins(pool.scores[[paste.into for paste in pastes]], classes)


def _best(pool: Pool, choices: list[list[Paste]]) -> list[tuple[Paste, float]]:
    """Of each list, which are all equally long, the paste with the largest effect."""
    effects = _effects(pool, list(itertools.chain(*choices))).reshape(len(choices), -1)
    return [(pastes[found.argmax()], float(found.max())) for pastes, found in zip(choices, effects)]


def strongest_windows(pool: Pool) -> list[Paste]:
    """The few windows that move the scores most, each cut down to what matters in it.

    Pasting takes the place of blanking, which would miss a mark of the blank's own colour.
    """
    grid, classes = pool.request.features.grid, pool.classes
    count = min(_MOST_SOURCES, max(_FEWEST_SOURCES, 2 * len(set(classes))))
    # A mark makes its rows the surest of their class, so those go first.
    sources = _in_turns(np.argsort(-margins(pool.scores, classes), kind="stable"), classes)[:count]
    windows = list(dict.fromkeys(candidates(grid)))
    found = _best(pool, [[Paste(s, window, int(pool.others(s)[0])) for window in windows] for s in sources])
    order = sorted(range(len(found)), key=lambda place: -found[place][1])
    finalists = list(dict.fromkeys([*order[: _FINALISTS // 2], *_in_turns(order, classes[sources])]))[:_FINALISTS]
    steps = list(itertools.product((0, -1, 1), repeat=len(grid)))
    nudged = [[_nudged(found[place][0], step, grid) for step in steps] for place in finalists]
    return _trimmed(pool, _best(pool, nudged))


def _in_turns(order: Sequence[int] | np.ndarray, classes: np.ndarray) -> list[int]:
    """That order, with each class's first before any class's second."""
    taken: dict[int, itertools.count[int]] = {}
    turns = {int(place): next(taken.setdefault(classes[place], itertools.count())) for place in order}
    return sorted(turns, key=turns.__getitem__)


def _nudged(paste: Paste, step: tuple[int, ...], grid: tuple[int, ...]) -> Paste:
    window = paste.window
    start = [at + sign * -(-side // 3) for at, sign, side in zip(window.start, step, window.sides)]
    return paste if window.border else replace(paste, window=window.moved_to(start, grid))


def _trimmed(pool: Pool, found: list[tuple[Paste, float]]) -> list[Paste]:
    pastes, effects = [paste for paste, _ in found], np.array([effect for _, effect in found])
    ends = list(itertools.product(range(len(pastes[0].window.start)), (True, False)))
    for share, (axis, from_start) in itertools.product((1 / 2, 1 / 3, 1 / 4, 1 / 6, 1 / 8), ends):
        smaller = [replace(paste, window=paste.window.cut(axis, from_start, share)) for paste in pastes]
        left = _effects(pool, smaller)
        kept = (left >= _KEPT_EFFECT * effects) & (effects > 0)
        pastes, effects = (
            [new if keep else old for new, old, keep in zip(smaller, pastes, kept)],
            np.maximum(effects, left),
        )
    return pastes
