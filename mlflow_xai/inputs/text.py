"""Texts, as the embeddings of their tokens. A feature is a token."""

import numpy as np
from torch import Tensor

from mlflow_xai.core.errors import InputError
from mlflow_xai.core.picture import Picture
from mlflow_xai.inputs.kind import Drawing
from mlflow_xai.inputs.tokens import Tokens


class Text(Tokens):
    kind = "text"
    offers = frozenset()
    sums_channels = True

    def fits(self) -> bool:
        return self.vocabulary is not None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.given[::-1]

    def constant(self, number: float | None) -> Tensor | None:
        if number is not None and (number % 1 or not 0 <= number < self.vocabulary.size):
            raise InputError(f"For text, a number as `baseline` is a token's id, below {self.vocabulary.size}.")
        return self.vocabulary.vector(self.blank_token if number is None else int(number)).double()

    def picture(self, drawing: Drawing) -> Picture:
        """Whole words, each with the sum over its pieces."""
        words, owners = self.vocabulary.words(drawing.row)
        maps = {label: np.bincount(owners, found).astype(np.float32) for label, found in drawing.relevance().items()}
        return Picture("words", np.zeros(0), maps, None, words)
