"""Channels over time. A feature is a time step."""

from mlflow_xai.core.errors import Need
from mlflow_xai.core.picture import Picture
from mlflow_xai.inputs.kind import Drawing, Input


class Series(Input):
    kind = "series"
    offers = frozenset({Need.MASKS, Need.SPATIAL, Need.GRID})

    def fits(self) -> bool:
        return len(self.given) == 2

    def picture(self, drawing: Drawing) -> Picture:
        return Picture("lines", drawing.values.nan_to_num(0, 0, 0).numpy(), drawing.relevance(), drawing.mask, [])
