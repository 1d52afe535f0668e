"""Token ids, of (rows, tokens). A feature is a token."""

import numpy as np
import torch
from torch import Tensor

from mlflow_xai.core.errors import Need
from mlflow_xai.core.picture import Picture
from mlflow_xai.inputs.kind import Drawing
from mlflow_xai.inputs.series import Series


class Tokens(Series):
    kind = "tokens"
    offers = frozenset({Need.MASKS})
    longest_without_patches = np.inf

    def fits(self) -> bool:
        return self.blank_token is not None and len(self.given) == 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, *self.given)

    @property
    def removes_to_mean(self) -> bool:
        return False

    def constant(self, number: float | None) -> Tensor | None:
        return super().constant(self.blank_token if number is None else number)

    def blocks_to_ablate(self) -> Tensor:
        return torch.arange(self.grid[0])

    def window(self) -> tuple[int, ...]:
        return (1,)

    def picture(self, drawing: Drawing) -> Picture:
        ids = [f"{token:.0f}" for token in drawing.values[0].tolist()]
        return Picture("words", np.zeros(0), drawing.relevance(), None, ids)
