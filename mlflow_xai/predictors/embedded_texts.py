"""A text classifier as a function of its tokens' embeddings, and texts as those embeddings."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlflow_xai.data.sources import Source
from mlflow_xai.data.texts import Tokens


class OnEmbeddings(nn.Module):
    """Takes the embeddings of a text's tokens, and sets them in their frame, so that nothing changes special tokens."""

    def __init__(
        self, classifier: Any, keys: tuple[str, ...], frames: dict[int, np.ndarray], placeholders: np.ndarray | None
    ) -> None:
        """`placeholders` are for a model that insists on ids, as BART does: a token id for each position, ascending."""
        super().__init__()
        self.classifier, self.keys, self.frames, self.placeholders = classifier, keys, frames, placeholders

    def forward(self, text: Tensor, frame: Tensor | None = None) -> Any:
        if frame is None:
            frame = torch.tensor(self.frames[text.shape[1]], device=text.device).expand(len(text), -1, -1)
        ids, *rest = frame.unbind(1)
        is_text = ids < 0
        places, others = (is_text.cumsum(1) - 1).clamp(min=0), dict(zip(self.keys[1:], rest))
        table = self.classifier.get_input_embeddings()
        if self.placeholders is None:
            vectors = _set(table(ids.clamp(min=0)), is_text, text, places)
            return self.classifier(inputs_embeds=vectors, **others)
        placeholders = ids.new_tensor(self.placeholders[: text.shape[1]])
        with ExitStack() as hooks:  # an encoder and a decoder each look the tokens up
            for layer in self.classifier.modules():
                if isinstance(layer, nn.Embedding) and layer.weight is table.weight:
                    hooks.enter_context(layer.register_forward_hook(partial(_with_vectors, placeholders, text)))
            return self.classifier(input_ids=torch.where(is_text, placeholders[places], ids), **others)


def _with_vectors(placeholders: Tensor, text: Tensor, _: nn.Module, given: tuple[Tensor], found: Tensor) -> Tensor:
    """What a lookup found, with the text's own vector for each placeholder."""
    places = torch.searchsorted(placeholders, given[0].contiguous()).clamp(max=len(placeholders) - 1)
    return _set(found, placeholders[places] == given[0], text, places)


def _set(vectors: Tensor, where: Tensor, text: Tensor, places: Tensor) -> Tensor:
    """The vectors, with the text's at those places where it is true. Indexing by a mask would wait for a GPU."""
    return torch.where(where[..., None], text.gather(1, places[..., None].expand(-1, -1, text.shape[2])), vectors)


class EmbeddedTexts(Source):
    """Texts as (rows, tokens, width). A row's frame is its tokenizer's output with -1 for each token of the text."""

    def __init__(self, tokens: Tokens, layer: Any) -> None:
        self.tokens, self.layer, self.size, self.words = tokens, layer, len(layer.weight), tokens.words
        self.lengths = np.array([marks.sum() for marks in tokens.is_text])
        # Pairs of one length part in different places, so their frames are a second input.
        alike = () if tokens.texts.pairs else zip(*np.unique(self.lengths, return_index=True))
        self.frames = {int(length): self._frame(int(row)) for length, row in alike}

    def __len__(self) -> int:
        return len(self.tokens)

    def _frame(self, row: int) -> np.ndarray:
        frame = self.tokens.planes[row].copy()
        frame[0, self.tokens.is_text[row]] = -1
        return frame

    def _embedded(self, ids: Any) -> Tensor:
        return self.layer(torch.as_tensor(ids, device=self.layer.weight.device)).cpu()

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        vectors = self._embedded(np.stack([self.tokens.ids(row) for row in rows])).numpy()
        return [vectors] if self.frames else [vectors, np.stack([self._frame(row) for row in rows])]

    def vector(self, token: int) -> Tensor:
        return self._embedded([token])[0]
