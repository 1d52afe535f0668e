"""Which rows are explained."""

from typing import NamedTuple

import numpy as np

from mlflow_xai.config import Options
from mlflow_xai.core.streams import seed_for
from mlflow_xai.fairness.attributes import Attribute
from mlflow_xai.fairness.withholding import FEWEST_ROWS


class Draw(NamedTuple):
    """Rows in the order of one seeded shuffle, so that any first few of them are a fair draw too."""

    main: np.ndarray
    masked: np.ndarray
    """More rows with masks, for localisation alone."""
    top_up: np.ndarray
    """More rows of the smaller groups. They count in the explanation gaps, and nowhere else."""


def shuffled_rows(size: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed_for(seed, "rows")).permutation(size)


def draw(
    order: np.ndarray,
    has_mask: np.ndarray | None,
    only_masked: bool,
    groups: list[Attribute],
    most: int | None,
    options: Options,
) -> Draw:
    """`has_mask` is None where no metric needs masks, and `only_masked` says that all do."""
    pools = [order] if has_mask is None else [order, order[has_mask[order]]][only_masked:]
    taken = np.zeros(len(order), dtype=bool)

    def fresh(rows: np.ndarray) -> np.ndarray:
        rows = rows[~taken[rows]]
        taken[rows] = True
        return rows

    main, masked = fresh(pools[0][:most]), fresh(pools[-1][:most])
    needed = np.zeros(len(order), dtype=bool)
    for attribute in groups if not taken.all() else ():
        for pool in pools:
            codes = attribute.codes[pool]
            for group in range(len(attribute.groups)):
                needed[pool[codes == group][: max(options.min_group_size, FEWEST_ROWS)]] = True
    needed[main] = False
    return Draw(main, masked, order[needed[order]])
