"""Texts, and their tokens."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlflow_xai.core.errors import InputError
from mlflow_xai.data.sources import Several, Source, Table

_PAIR_KEYS = ("text", "text_pair")
# A run of anything but spaces, punctuation and the scripts that are written without spaces.
_LETTERS = r"[^\s!-/:-@\[-`{-~\u00a1-\u00bf\u2000-\u206f\u3000-\u9fff\uff00-\uffef]+"
_WORD = re.compile(rf"{_LETTERS}(?:['\u2019]{_LETTERS})*|\S")
_BETWEEN_TEXTS = "\N{DOUBLE VERTICAL LINE}"


@dataclass(frozen=True)
class Texts(Source):
    texts: Sequence[str]
    pairs: Sequence[str] | None = None
    """The second text of each row."""

    def __len__(self) -> int:
        return len(self.texts)

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        raise InputError(
            "The inputs are strings, which need a text classifier logged with mlflow.transformers, or its pipeline. "
            "If they are image files, give paths that end in .png, .jpg or the like."
        )

    def digest(self) -> str:
        return hashlib.sha256(json.dumps([*self.texts, *(self.pairs or ())]).encode()).hexdigest()

    def of_row(self, row: int) -> tuple[str, ...]:
        return (self.texts[row],) if self.pairs is None else (self.texts[row], self.pairs[row])


def as_pair(item: Any) -> tuple[str, str] | None:
    """The two texts of a tuple, or of a dict as a pipeline takes it."""
    if isinstance(item, Mapping) and item.keys() == set(_PAIR_KEYS):
        item = [item[key] for key in _PAIR_KEYS]
    is_pair = (isinstance(item, list | tuple) and len(item) == 2) or getattr(item, "shape", None) == (2,)
    return (str(item[0]), str(item[1])) if is_pair and all(isinstance(text, str) for text in item) else None


def pairs_of(items: Any) -> Texts:
    found = [as_pair(item) for item in items]
    if None in found:
        raise InputError(f"Row {found.index(None)} of the inputs is not a pair of texts. Fill it in or remove it.")
    return Texts(*map(list, zip(*found)))


def as_texts(source: Source) -> Texts | None:
    """The texts, where two columns or two lists of them are pairs."""
    if isinstance(source, Table) and source.frame.shape[1] == 2:
        names, rows = list(source.frame), source.frame.to_numpy().tolist()
    elif isinstance(source, Several) and [type(part) for part in source.sources] == [Texts, Texts]:
        names, rows = list(source.keys or ()), list(zip(*(vars(part)["texts"] for part in source.sources)))
    else:
        return source if isinstance(source, Texts) else None
    return pairs_of(row[::-1] if tuple(names[::-1]) == _PAIR_KEYS else row for row in rows)


class Tokens(Source):
    """What a tokenizer gives the model for each row. Rows that are read together are padded on the right."""

    keys: tuple[str, ...]
    lengths: np.ndarray

    def __init__(self, texts: Texts, tokenizer: Any, encode: Callable[..., Any], limit: int | None) -> None:
        """`encode(text, **settings)` is the pipeline's. Where it gives more than `limit` tokens, the text is cut."""
        self.texts, self.tokenizer, self.limit, self.truncated, self.pad_id = texts, tokenizer, limit, 0, 0
        self.planes: list[np.ndarray] = []
        """For each row (keys, positions)."""
        self.is_text: list[np.ndarray] = []
        """For each row, false at the special tokens."""
        self._spans: list[np.ndarray | None] = []
        for row in range(len(texts)):
            parts = texts.of_row(row)
            item = parts[0] if len(parts) == 1 else dict(zip(_PAIR_KEYS, parts))
            encoded = encode(item, return_special_tokens_mask=True, verbose=False)
            if limit and encoded["input_ids"].shape[1] > limit:
                encoded = encode(item, return_special_tokens_mask=True, truncation=True, max_length=limit)
                self.truncated += 1
            is_text = np.asarray(encoded.pop("special_tokens_mask")[0]) == 0
            if not is_text.any() or (len(parts) == 2 and not all(part.strip() for part in parts)):
                raise InputError(f"The text of row {row} is empty. Remove the row.")
            self.keys = ("input_ids", *(key for key in encoded if key != "input_ids"))
            self.planes.append(np.stack([np.asarray(encoded[key][0]) for key in self.keys]))
            self.is_text.append(is_text)
            self._spans.append(_spans(encoded.encodings[0], is_text) if encoded.encodings else None)
        self.lengths = np.array([len(marks) for marks in self.is_text])

    def __len__(self) -> int:
        return len(self.planes)

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        planes = np.zeros((len(self.keys), len(rows), self.lengths[rows].max()), dtype=np.int64)
        planes[0] = self.pad_id
        for place, row in enumerate(rows):
            planes[:, place, : self.lengths[row]] = self.planes[row]
        return list(planes)

    def settings(self) -> Any:
        return self.planes

    def ids(self, row: int) -> np.ndarray:
        """The tokens of the text, without the special ones."""
        return self.planes[row][0, self.is_text[row]]

    def words(self, row: int) -> tuple[list[str], np.ndarray]:
        """The whole words that the model reads, as they are written, and the word that each token is a piece of."""
        texts, spans = self.texts.of_row(row), self._spans[row]
        if spans is None:  # a tokenizer that is written in Python does not say where its tokens come from
            ids = self.ids(row).tolist()
            ends = [len(self.tokenizer.decode(ids[:count])) for count in range(len(ids) + 1)]
            texts, spans = (self.tokenizer.decode(ids),), np.array([[0] * len(ids), ends[:-1], ends[1:]]).T
        bounds = [np.array([word.span() for word in _WORD.finditer(text)] or [(0, 0)]) for text in texts]
        words, owners, last, reach = list[str](), list[int](), (0, 0), 0
        for part, start, end in spans.tolist():
            place = min(int(np.searchsorted(bounds[part][:, 1], start, "right")), len(bounds[part]) - 1)
            first, stop = bounds[part][place].tolist()
            if not words or (part, first) != last:
                words += [_BETWEEN_TEXTS, ""] if words and part != last[0] else [""]
                last, reach = (part, first), stop
            reach = max(reach, end)
            words[-1] = texts[part][first:reach].strip()
            owners.append(len(words) - 1)
        return words, np.array(owners)


def _spans(encoding: Any, is_text: np.ndarray) -> np.ndarray:
    """For each token, which of a row's texts it comes from, and its first and last character there."""
    spans = [(part or 0, *span) for part, span in zip(encoding.sequence_ids, encoding.offsets)]
    return np.array(spans, dtype=np.int32)[is_text]
