"""A Hugging Face pipeline that classifies texts or images."""

import copy
import sys
from contextlib import suppress
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from mlflow_xai.config import ImageOptions, Options
from mlflow_xai.core.errors import InputError, Need, Skip
from mlflow_xai.data.images import ImageFiles
from mlflow_xai.data.samples import Samples
from mlflow_xai.data.sources import Source, in_batches
from mlflow_xai.data.texts import Tokens, as_texts
from mlflow_xai.inputs.layout import Usage
from mlflow_xai.predictors.embedded_texts import EmbeddedTexts, OnEmbeddings
from mlflow_xai.predictors.model import Model, rows_agree
from mlflow_xai.predictors.module import TorchModule
from mlflow_xai.predictors.pytorch.copying import PrivateCopy, private_copy
from mlflow_xai.predictors.pytorch.explaining import explainable
from mlflow_xai.predictors.pytorch.trial import run_trial

_TEXT_TASKS = ("text-classification", "sentiment-analysis")


def _task_of(model: Any) -> str | None:
    is_pipeline = "transformers" in sys.modules and isinstance(getattr(model, "model", None), nn.Module)
    return getattr(model, "task", None) if is_pipeline and not isinstance(model, nn.Module) else None


class Pipeline(TorchModule):
    """Its model, with its processor for image files."""

    @classmethod
    def accepts(cls, model: Any) -> bool:
        return _task_of(model) is not None and not TextPipeline.accepts(model)

    def _prepared(
        self, model: Any, source: Source, options: Options, device: torch.device
    ) -> tuple[PrivateCopy, Source]:
        if not model.task.endswith("image-classification") and not callable(options.output):
            raise InputError(
                f"A {model.task} pipeline cannot be evaluated. Text and image classifiers can, and so can a segmenter "
                "or a detector with a function as `output`."
            )
        if isinstance(source, ImageFiles) and options.image is None:
            options = options.model_copy(update={"image": ImageOptions(transform=model.image_processor)})
        return super()._prepared(model.model, source, options, device)


class TextPipeline(TorchModule):
    """Predicts from the tokens that the pipeline would make, and explains at their embeddings."""

    source: Tokens

    @classmethod
    def accepts(cls, model: Any) -> bool:
        return (_task_of(model) or "").endswith(_TEXT_TASKS)

    def __init__(self, model: Any, samples: Samples, options: Options, device: torch.device) -> None:
        super().__init__(model, samples, options, device)
        self.columns, self._pads = None, "attention_mask" in self.source.keys
        self._tolerance = self.trial.private.tolerance / 10
        self._bytes_per_token = self.counter.bytes_per_value * len(self.source.keys)
        if self.source.truncated:
            self.notes += (
                f"{self.source.truncated} texts are cut to the model's limit of {self.source.limit} tokens.",
            )

    def _prepared(
        self, model: Any, source: Source, options: Options, device: torch.device
    ) -> tuple[PrivateCopy, Source]:
        texts = as_texts(source)
        if texts is None:
            raise InputError(
                "A text pipeline takes a column of texts, or two for pairs. Name them in `inputs`, or for token ids, "
                "pass the pipeline's model."
            )
        private = private_copy(model.model, device)
        encode = partial(model.preprocess, **model._preprocess_params)
        tokens = Tokens(texts, model.tokenizer, encode, _most_tokens(model.model))
        config: Any = private.module.config
        if getattr(config, "pad_token_id", None) in (None, -1):  # a decoder reads its last token that is not this one
            used = np.concatenate([planes[0] for planes in tokens.planes])
            unused = np.setdiff1d(np.arange(len(model.model.get_input_embeddings().weight)), used)
            config.pad_token_id = int(unused[0]) if len(unused) else -1
        tokens.pad_id = max(0, config.pad_token_id)
        return private, tokens

    def _probe_rows(self) -> np.ndarray:
        lengths, counts = self.source.lengths, np.array([marks.sum() for marks in self.source.is_text])
        row = np.abs(lengths - 16).argmin()
        return np.flatnonzero((lengths == lengths[row]) & (counts == counts[row]))[:2]

    def batches(self, rows: np.ndarray, most: int) -> list[np.ndarray]:
        """Texts of similar lengths go together, longest first, so that little is padded."""
        found, rows = [], rows[np.argsort(-self.source.lengths[rows], kind="stable")]
        while len(rows):
            values = self.source.lengths[rows[0]] * self._bytes_per_token / self.counter.bytes_per_value
            size = min(most, self.counter.rows(max(1, int(values))))
            size = int(np.sum(self.source.lengths[rows[:size]] >= 0.75 * self.source.lengths[rows[0]]))
            found.append(rows[:size])
            rows = rows[size:]
        return found

    def predict(self, rows: np.ndarray) -> Tensor:
        """The row with the most padding is also run alone. Once that differs, the model gets no more padding."""
        lengths = self.source.lengths[rows]
        if self._pads and np.ptp(lengths):
            scores, shortest = self.network(self._read(rows)), lengths.argmin(keepdims=True)
            self._pads = bool(rows_agree(scores[shortest], super().predict(rows[shortest]), self._tolerance).all())
            if self._pads:
                return self._finite(scores, rows)
        groups = in_batches(np.arange(len(rows)), len(rows), lengths)
        return torch.cat([super().predict(rows[group]) for group in groups])[np.concatenate(groups).argsort()]

    def explainable(self, samples: Samples, options: Options, is_reference: bool = True) -> Model:
        given, tokenizer = self.trial.private.widened(), self.source.tokenizer
        source = EmbeddedTexts(self.source, cast(Any, given.module).get_input_embeddings())
        probe = [torch.from_numpy(part).to(self.device) for part in source.read(self.probe_rows)]
        ordinary = np.setdiff1d(np.arange(source.size), [*tokenizer.all_special_ids, self.source.pad_id])
        for placeholders in (None, ordinary[-self.source.lengths.max() :]):
            module = OnEmbeddings(given.module, self.source.keys, source.frames, placeholders).eval()
            with suppress(InputError):
                private = PrivateCopy(module, None, given.dtype)
                trial = run_trial(private, probe, None, None, options, self.width, self.counter)
                if rows_agree(trial.scores, self.trial.scores, self.trial.private.tolerance).all():
                    break
        else:
            remedy = "Give the model its tokenizer's output as the inputs, in place of the pipeline and the texts."
            raise Skip(Need.MODEL, "This text model does not give its own logits on embeddings.", remedy)
        blanks = (tokenizer.mask_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id, tokenizer.eos_token_id, 0)
        blank = next(token for token in blanks if token is not None)
        usages = [Usage("text", tuple(probe[0].shape[1:]), blank_token=blank, vocabulary=source)]
        usages += [Usage("special tokens", tuple(frame.shape[1:]), fixed=True) for frame in probe[1:]]
        model = explainable(trial, source, self.probe_rows, None, options, is_reference, usages)
        return copy.replace(model, stands_in=not self.trial.private.half)

    def as_attributions(self, by_input: list[list[Tensor]]) -> list[Tensor]:
        """A text has a value for each of the tokenizer's positions."""
        found = by_input[0][0].new_zeros(len(self.source), self.source.lengths.max())
        for row, values in enumerate(by_input[0]):
            found[row, np.flatnonzero(self.source.is_text[row]).tolist()] = values.sum(-1)
        return [found]


def _most_tokens(classifier: Any) -> int | None:
    """How many positions the model has a vector for. One with relative positions has no such limit."""
    positions, tokens = (
        getattr(classifier.config, "max_position_embeddings", None) or -1,
        classifier.get_input_embeddings(),
    )
    for layer in classifier.modules():
        tables = [layer.weight] if isinstance(layer, nn.Embedding) else layer.buffers(recurse=False)
        if layer is not tokens and any(table.ndim == 2 and 0 <= len(table) - positions <= 2 for table in tables):
            first = getattr(layer, "padding_idx", None)  # RoBERTa's positions start after its padding id
            return min(positions, len(layer.weight) - first - 1) if first is not None else positions
    return None
