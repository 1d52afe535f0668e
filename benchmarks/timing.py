"""Clocks, and tables in Markdown."""

import time
from contextlib import contextmanager
from unittest import mock

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def fastest(*works, seconds=3.0, most=7):
    """The shortest time of any of the ways of doing one piece of work, each tried once at least, and its result."""
    best, started = (float("inf"), None), now()
    for turn in range(most * len(works)):
        if turn >= len(works) and now() - started > seconds:
            break
        before = now()
        result = works[turn % len(works)]()
        best = min(best, (now() - before, result), key=lambda timed: timed[0])
    return best


def in_turns(*sides, rounds=2):
    """`fastest` for each side's ways. The sides take turns, because a shared machine's speed drifts."""
    timed = [[fastest(*works, seconds=1) for works in sides] for _ in range(rounds)]
    return [min(side, key=lambda found: found[0]) for side in zip(*timed)]


@contextmanager
def inside_the_model():
    """Gives a list whose one entry is the time in forward and backward passes so far."""
    from mlflow_xai.predictors.pytorch.network import Network

    spent = [0.0]

    def timed(function):
        def run(*args, **kwargs):
            before = now()
            try:
                return function(*args, **kwargs)
            finally:
                spent[0] += now() - before

        return run

    with (
        mock.patch.object(Network, "one_pass", timed(Network.one_pass)),
        mock.patch("torch.autograd.grad", timed(torch.autograd.grad)),
    ):
        yield spent


def header(title, *columns):
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{' --- |' * len(columns)}", flush=True)


def row(*cells):
    print(f"| {' | '.join(f'{cell:.3g} s' if isinstance(cell, float) else str(cell) for cell in cells)} |", flush=True)


def times(ratio):
    return f"{ratio:.0f}x" if ratio >= 10 else f"{ratio:.1f}x"
