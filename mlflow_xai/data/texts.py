"""Texts, and their tokens."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlflow_xai.core.errors import InputError
from mlflow_xai.data.sources import Source


@dataclass(frozen=True)
class Texts(Source):
    texts: Sequence[str]

    def __len__(self) -> int:
        return len(self.texts)

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        raise InputError(
            "The inputs are strings, which need a text classifier logged with mlflow.transformers, or its pipeline. "
            "If they are image files, give paths that end in .png, .jpg or the like."
        )

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(list(self.texts)).encode()).hexdigest()


class Tokens(Source):
    """Token ids without the special ones. A batch holds texts of one length, so that nothing is ever padded."""

    lengths: np.ndarray

    def __init__(self, texts: Texts, tokenizer: Any, longest: int) -> None:
        self.tokenizer, self.longest = tokenizer, longest
        whole = tokenizer(list(texts.texts), add_special_tokens=False, verbose=False)["input_ids"]
        self.ids = [np.array(ids[:longest]) for ids in whole]
        self.truncated = sum(len(ids) > longest for ids in whole)
        self.lengths = np.array([len(ids) for ids in self.ids])
        if not self.lengths.all():
            raise InputError(f"The text of row {self.lengths.argmin()} is empty. Remove the row.")

    def __len__(self) -> int:
        return len(self.ids)

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        return [np.stack([self.ids[row] for row in rows])]

    def settings(self) -> Any:
        return self.ids

    def words(self, row: int) -> list[str]:
        return [token.lstrip("Ġ▁") or " " for token in self.tokenizer.convert_ids_to_tokens(self.ids[row].tolist())]
