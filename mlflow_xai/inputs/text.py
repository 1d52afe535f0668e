"""Texts, as the embeddings of their tokens. A feature is a token."""

from torch import Tensor

from mlflow_xai.core.errors import InputError
from mlflow_xai.inputs.kind import Drawing
from mlflow_xai.inputs.tokens import Tokens


class Text(Tokens):
    kind = "text"
    offers = frozenset()

    def fits(self) -> bool:
        return self.vocabulary is not None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.given[::-1]

    def constant(self, number: float | None) -> Tensor | None:
        if number is not None and (number % 1 or not 0 <= number < self.vocabulary.size):
            raise InputError(f"For text, a number as `baseline` is a token's id, below {self.vocabulary.size}.")
        return self.vocabulary.vector(self.blank_token if number is None else int(number)).double()

    def words(self, drawing: Drawing) -> list[str]:
        return self.vocabulary.words(drawing.row)
