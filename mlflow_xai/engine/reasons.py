"""A row's largest attributions, as the columns and values that its subject would know."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from mlflow_xai.core.results import Row
from mlflow_xai.inputs.features import Features

COLUMNS = ["sample", "rank", "feature", "value", "attribution"]
_ROUNDING = 1e-6
"""An attribution under this share of the row's largest is no reason."""


def ranked(features: Features, values: pd.DataFrame, relevance: np.ndarray, samples: Any, k: int) -> Iterator[Row]:
    """For each row, the k features of (rows, features) that push it most toward its target. Others are no reasons."""
    owners = np.arange(features.count) if features.owners is None else features.owners.cpu().numpy()
    for row, (sample, worth) in enumerate(zip(samples, relevance)):
        top = np.argsort(-worth, kind="stable")[:k]
        for rank, feature in enumerate(top[worth[top] > _ROUNDING * np.abs(worth).max()], start=1):
            cells = {features.columns[column]: values.iat[row, column] for column in np.flatnonzero(owners == feature)}
            yield dict(zip(COLUMNS, (sample, rank, features.names[feature], _value(cells), float(worth[feature]))))


def _value(cells: dict[str, Any]) -> Any:
    """A one-hot block's value is the name of its column that is set. Another block has all of its values."""
    cells = {name: cell.item() if isinstance(cell, np.number | np.bool) else cell for name, cell in cells.items()}
    if len(cells) == 1:
        return next(iter(cells.values()))
    hot = [name for name, cell in cells.items() if pd.isna(cell) or cell != 0]
    return hot[0] if len(hot) == 1 and pd.notna(cells[hot[0]]) and cells[hot[0]] == 1 else cells
