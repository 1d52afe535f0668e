"""Fairness of the explanations: their quality by group, and how much of them falls on sensitive columns."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mlflow_xai.core.results import Row
from mlflow_xai.core.streams import seed_for
from mlflow_xai.fairness.attributes import Attribute
from mlflow_xai.fairness.audit import Tables
from mlflow_xai.fairness.gaps import Gap, gap, sets_gaps
from mlflow_xai.fairness.population import group_names, too_few_groups
from mlflow_xai.fairness.resampling import Rows
from mlflow_xai.fairness.withholding import listed
from mlflow_xai.inputs.features import Features

PROXIES = 3
_LEVELS = 10


def explanation_gaps(
    attribute: Attribute,
    usable: np.ndarray,
    scores: Iterable[tuple[str, str, np.ndarray, tuple[float, float]]],
    clusters: np.ndarray | None,
    least: int,
    seed: int,
    tables: Tables,
) -> list[Row]:
    """Each (explainer, metric, values, bounds) by group (Balagopalan et al., 2022; Dai et al., 2022).

    All arrays are over the explained rows, of which the usable ones count. The largest gaps are added to the tables.
    """
    rows, by_group = np.flatnonzero(listed(attribute.codes, usable)), []
    large = (np.bincount(attribute.codes) >= least)[np.unique(attribute.codes[rows])]
    shown, generator = attribute.at(rows), np.random.default_rng(seed_for(seed, "explanation gaps"))
    sizes, units = np.bincount(shown.codes), None if clusters is None else clusters[rows]
    resampler = Rows(shown.codes, len(sizes), None, units, generator) if len(rows) else None
    for explainer, metric, values, bounds in scores:
        largest = Gap()
        if resampler:
            estimate = resampler.mean(values[rows])
            estimate = estimate._replace(draws=estimate.draws.clip(*bounds))
            for group, n, *found in zip(group_names(shown), sizes, estimate.value, *estimate.interval()):
                where = {"attribute": attribute.name, "group": group, "explainer": explainer, "metric": metric, "n": n}
                by_group.append(where | dict(zip(("mean", "ci_low", "ci_high"), found)))
            largest = gap("difference", [estimate], [sets_gaps(estimate, sizes, large)])
        name = f"explanation_gap/{metric}/{explainer}"
        if np.isnan(largest.value):
            skip = too_few_groups(least, "Set `max_samples`, which then holds for every metric. Or give more rows")
            tables.skipped.append(skip.row(f"explanation_gap/{metric}", explainer, attribute.name))
        else:
            row = {"attribute": attribute.name, "metric": name} | largest._asdict()
            tables.fairness.append(row | {"path": ["explanation_gap", metric, explainer]})
    return by_group


@dataclass(frozen=True)
class RevealingFeatures:
    """The features of a table that give an attribute away."""

    sensitive: list[int]
    """Those that hold the attribute itself."""
    proxies: dict[int, float]
    """The others that best predict it, with Cramér's V."""


def revealing_features(
    attribute: Attribute, rows: np.ndarray, table: np.ndarray, features: Features
) -> RevealingFeatures:
    """From the (rows, columns) of some rows. A column that marks a withheld group would name it, so those are out."""
    shown = listed(attribute.codes)[rows]
    if not shown.any():
        return RevealingFeatures([], {})
    groups, table = attribute.at(rows[shown]).codes, table[shown]
    owners = np.arange(table.shape[1]) if features.owners is None else features.owners.cpu().numpy()
    sensitive, strength = [], {}
    for feature, name in enumerate(features.names):
        columns = np.flatnonzero(owners == feature)
        levels = _levels(table[:, columns])
        counts = np.zeros((levels.max() + 1, groups.max() + 1))
        np.add.at(counts, (levels, groups), 1)
        named = attribute.name in (name, *(features.columns[column] for column in columns))
        if named or (len(counts) > 1 and ((counts > 0).sum(0) == 1).all()):
            sensitive.append(feature)
        elif min(counts.shape) > 1:
            strength[feature] = _cramers_v(counts)
    best = sorted((feature for feature in strength if strength[feature] > 0), key=lambda feature: -strength[feature])
    return RevealingFeatures(sensitive, {feature: strength[feature] for feature in best[:PROXIES]})


def _levels(block: np.ndarray) -> np.ndarray:
    levels = np.unique(block, axis=0, return_inverse=True)[1] if block.shape[1] > 1 else pd.factorize(block[:, 0])[0]
    if levels.max() < 5 * _LEVELS:
        return levels.ravel()
    deciles = np.quantile(block[:, 0], np.linspace(0, 1, _LEVELS + 1)[1:-1])
    return pd.factorize(np.searchsorted(deciles, block[:, 0]))[0]


def _cramers_v(counts: np.ndarray) -> float:
    """Less what chance gives a table of this size (Bergsma, 2013)."""
    total = counts.sum()
    expected = np.outer(counts.sum(1), counts.sum(0)) / total
    chance = (counts.shape[0] - 1) * (counts.shape[1] - 1) / (total - 1)
    return float(
        np.sqrt(max(0, ((counts - expected) ** 2 / expected).sum() / total - chance) / (min(counts.shape) - 1))
    )
