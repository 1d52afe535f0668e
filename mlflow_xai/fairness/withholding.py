"""Keeps groups of a few rows out of all that is stored, since their figures would describe single people."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import linalg, sparse

FEWEST_ROWS = 5
WITHHELD = "withheld"
_MOST_LISTED_GROUPS = 2000


def listed(codes: np.ndarray, usable: np.ndarray | None = None) -> np.ndarray:
    """Whether each row is usable, and in a group with enough usable rows to be named."""
    enough = np.bincount(codes, usable) >= FEWEST_ROWS
    shown = np.ones(len(codes), dtype=bool) if enough.all() else enough[codes]
    return shown if usable is None else shown & usable


def exposed(groupings: Sequence[np.ndarray], size: int) -> np.ndarray:
    """The rows of unlisted groups that sums and differences of the listed groups and the total could single out.

    Each grouping holds every row's group. If such arithmetic gives the sum over k rows, each of them has a leverage
    of 1/k or more in the matrix that says who is in which listed group. That one test covers any chain of
    subtractions, across attributes, crossings and slices.
    """
    if all(listed(codes).all() for codes in groupings):
        return np.zeros(size, dtype=bool)
    # Rows that are in the same groups share their fate, so one of each kind stands for all.
    kinds = np.zeros(size, dtype=np.int64)
    for codes in groupings:
        kinds = pd.factorize(kinds * (codes.max() + 1) + codes)[0]
    counts = np.bincount(kinds)
    examples = np.empty(len(counts), dtype=np.intp)
    examples[kinds] = np.arange(size)
    starts = np.cumsum([1, *(codes.max() + 1 for codes in groupings)])
    groups = np.column_stack([0 * examples, *(start + codes[examples] for start, codes in zip(starts, groupings))])
    while True:
        enough = np.bincount(groups.ravel(), counts.repeat(groups.shape[1])) >= FEWEST_ROWS
        enough[0] = True  # the total is stored however few rows it has
        hidden = np.flatnonzero(~enough[groups].all(1) & (counts > 0))
        if len(hidden) and enough.sum() <= _MOST_LISTED_GROUPS:
            columns = np.where(enough, enough.cumsum(), 0)[groups]
            hidden = hidden[_leverage(columns, counts, hidden) > 1 / (FEWEST_ROWS - 1) - 1e-6]
        if not len(hidden):
            return counts[kinds] == 0
        counts[hidden] = 0


def _leverage(columns: np.ndarray, counts: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """`columns` numbers the listed groups of each kind of row from 1, and has 0 for the others."""
    kinds = np.arange(len(columns)).repeat(columns.shape[1])
    members = sparse.csr_array(((columns > 0).ravel().astype(float), (kinds, columns.ravel())))
    inverse = linalg.pinvh((members.T @ (members * counts[:, None])).toarray(), atol=1e-6, rtol=0)
    return inverse[columns[wanted, :, None], columns[wanted, None, :]].sum((1, 2))


def exposed_among_named(groupings: Sequence[np.ndarray], named: np.ndarray, luck: np.ndarray) -> np.ndarray:
    """As `exposed`, where the values of the `named` rows are stored one by one as well.

    The sum over the named rows that are left out can then be had, so rows of the largest groups join them, in the
    order of their secret `luck`, until they are too many to tell apart.
    """
    left_out, cover = np.zeros((2, len(named)), dtype=bool)
    smallest = np.min([np.bincount(codes)[codes] for codes in groupings], axis=0)
    order = np.lexsort((luck, -smallest.clip(max=4 * FEWEST_ROWS)))
    while not cover.all():
        rest = np.flatnonzero(~cover)
        left_out = cover.copy()
        left_out[rest] = exposed([codes[rest] for codes in (*groupings, named.astype(np.intp))], len(rest))
        spare = order[(named & ~left_out)[order]]
        lacking = FEWEST_ROWS - (named & left_out).sum()
        if not 0 < lacking < FEWEST_ROWS or not len(spare):
            return left_out
        cover[spare[:lacking]] = True
    return cover
