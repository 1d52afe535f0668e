"""Would the decision change with only the group changed?"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mlflow_xai.core.streams import seed_for
from mlflow_xai.fairness.attributes import Attribute
from mlflow_xai.fairness.gaps import Gap
from mlflow_xai.fairness.population import Population, too_few_groups
from mlflow_xai.fairness.resampling import Rows
from mlflow_xai.fairness.withholding import listed
from mlflow_xai.inputs.layout import chosen

MOST_SWAPS = 2**20
"""Rows times groups. Past it, the rate is that of a seeded draw of the rows."""
_FIRST_LOOK = 500


def swap_rate(
    attribute: Attribute,
    population: Population,
    usable: np.ndarray,
    table: pd.DataFrame,
    block: Sequence[Any] | None,
    decisions: Callable[[pd.DataFrame], np.ndarray],
) -> Gap | None:
    """The share of rows whose decision changes under some other group's value. None if no column holds the groups.

    `block` is the attribute's entry in the `features` option.
    """
    rows, generator = (
        np.flatnonzero(listed(attribute.codes, usable)),
        np.random.default_rng(seed_for(population.seed, "swaps")),
    )
    groups = np.unique(attribute.codes[rows])
    columns = _columns_of(attribute, rows, table, block)
    if not columns:
        return None
    if len(groups) < 2:
        raise too_few_groups(0)
    # A bin holds several values, and its middle one stands for it.
    values = [_middle(table[columns].iloc[rows[attribute.codes[rows] == group]]) for group in groups]
    rows = np.sort(generator.permutation(rows)[: MOST_SWAPS // len(groups)])
    table, codes = table.iloc[rows].reset_index(drop=True), attribute.codes[rows]
    before, changed = decisions(table), np.zeros(len(rows), dtype=bool)
    for group, value in zip(groups, values):
        others = np.flatnonzero(codes != group)
        swapped = table.iloc[others].assign(**dict(value.iloc[0 * others].set_axis(others).items()))
        changed[others] |= decisions(swapped) != before[others] if len(others) else False
    drawn = population.at(rows)
    rate = Rows(0 * codes, 1, drawn.weights, drawn.clusters, generator).mean(changed.astype(float), tested=False)
    return Gap(*(float(part[0]) for part in (rate.value, *rate.interval())))


def _columns_of(attribute: Attribute, rows: np.ndarray, table: pd.DataFrame, block: Sequence[Any] | None) -> list[str]:
    """The columns of the attribute's name, or else those that have one value in each group, as one-hot columns do."""
    names = list(table.columns)
    if block or attribute.name in names:
        return [names[place] for place in chosen(block or [attribute.name], names, "input column")]
    for some in (rows[:_FIRST_LOOK], rows):
        by_group = table[names].iloc[some].groupby(attribute.codes[some])
        names = [name for name, most in by_group.nunique(dropna=False).max().items() if most == 1]
    return [name for name in names if table[name].iloc[rows].nunique(dropna=False) > 1]


def _middle(rows: pd.DataFrame) -> pd.DataFrame:
    ordered = rows.sort_values([name for name, dtype in rows.dtypes.items() if dtype.kind in "biuf"])
    return ordered.iloc[[len(rows) // 2]]
