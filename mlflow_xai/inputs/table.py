"""Rows of columns. A feature is a column, or a block of columns."""

from functools import cached_property

import numpy as np

from mlflow_xai.core.errors import Need
from mlflow_xai.core.picture import Picture
from mlflow_xai.inputs.kind import Drawing, Input


class Table(Input):
    kind = "table"
    offers = frozenset({Need.MASKS})

    def fits(self) -> bool:
        return len(self.given) <= 1 and self.blank_token is None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.given or (1,)

    @cached_property
    def _bars(self) -> tuple[list[str], np.ndarray, np.ndarray]:
        """Each bar's name, the columns bar by bar, and how many each bar has."""
        in_blocks = {column for _, columns in self.blocks for column in columns}
        alone = [(name, (column,)) for column, name in enumerate(self.columns) if column not in in_blocks]
        names, columns = zip(*sorted([*alone, *self.blocks], key=lambda bar: min(bar[1])))
        return list(names), np.concatenate(columns), np.array(list(map(len, columns)))

    def picture(self, drawing: Drawing) -> Picture:
        names, order, sizes = self._bars

        def summed(values: np.ndarray) -> np.ndarray:
            return np.add.reduceat(values[order], sizes.cumsum() - sizes)

        maps = {label: summed(found.float().numpy()) for label, found in drawing.maps.items()}
        mask = None if drawing.mask is None else summed(drawing.mask.astype(int)) > 0
        values = np.where(sizes > 1, np.nan, summed(drawing.values.numpy()))
        return Picture("bars", values, maps, mask, names)
