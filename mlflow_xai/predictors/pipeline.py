"""A Hugging Face pipeline that classifies texts or images."""

import copy
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, Need, Skip
from mlflow_xai.data.images import ImageFiles, Processing
from mlflow_xai.data.samples import Samples
from mlflow_xai.data.sources import Source
from mlflow_xai.data.texts import Texts, Tokens
from mlflow_xai.inputs.layout import Usage
from mlflow_xai.predictors.model import Model, rows_agree
from mlflow_xai.predictors.module import TorchModule
from mlflow_xai.predictors.pytorch.copying import PrivateCopy, private_copy
from mlflow_xai.predictors.pytorch.explaining import explainable
from mlflow_xai.predictors.pytorch.trial import run_trial

_LONGEST_TEXT = 512


class Pipeline(TorchModule):
    @classmethod
    def accepts(cls, model: Any) -> bool:
        inner = getattr(model, "model", None)
        return "transformers" in sys.modules and isinstance(inner, nn.Module) and hasattr(model, "task")

    def __init__(self, model: Any, samples: Samples, options: Options, device: torch.device) -> None:
        if not model.task.endswith(("text-classification", "sentiment-analysis", "image-classification")):
            raise InputError(f"A {model.task} pipeline cannot be evaluated. Text and image classifiers can.")
        super().__init__(model, samples, options, device)
        if isinstance(self.source, Tokens) and self.source.truncated:
            self.notes += (
                f"{self.source.truncated} texts are cut to the model's limit of {self.source.longest} tokens.",
            )

    def _prepared(
        self, model: Any, source: Source, options: Options, device: torch.device
    ) -> tuple[PrivateCopy, Source]:
        if isinstance(source, Texts):
            text = TextClassifier(model.model, model.tokenizer)
            return private_copy(text, device), Tokens(source, model.tokenizer, text.longest)
        if isinstance(source, ImageFiles) and options.image is None:
            source = copy.replace(source, geometry=Processing(model.image_processor))
            return private_copy(model.model, device), source
        return super()._prepared(model.model, source, options, device)

    def _probe_rows(self) -> np.ndarray:
        if not isinstance(self.source, Tokens):
            return super()._probe_rows()
        length = self.source.lengths[np.abs(self.source.lengths - 16).argmin()]
        return np.flatnonzero(self.source.lengths == length)[:2]

    def explainable(self, samples: Samples, options: Options, is_reference: bool = True) -> Model:
        if not isinstance(self.source, Tokens):
            return super().explainable(samples, options, is_reference)
        private, tokenizer = self.trial.private.widened(), self.source.tokenizer
        text: Any = private.module
        source = Embeddings(self.source, text.classifier.get_input_embeddings())
        probe = [torch.from_numpy(source.read(self.probe_rows)[0]).to(self.device)]
        remedy = "Give the model its tokenizer's output as the inputs, in place of the pipeline and the texts."
        try:
            trial = run_trial(private, probe, None, None, options, self.width, self.counter)
        except InputError as error:
            raise Skip(Need.MODEL, f"This text model cannot run on embeddings. {error}", remedy) from error
        if not rows_agree(trial.scores, self.trial.scores, self.trial.private.tolerance).all():
            raise Skip(Need.MODEL, "This text model gives other logits on embeddings than on tokens.", remedy)
        blanks = (tokenizer.mask_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id, tokenizer.eos_token_id, 0)
        blank = next(token for token in blanks if token is not None)
        usage = Usage("text", tuple(probe[0].shape[1:]), blank_token=blank, vocabulary=source)
        model = explainable(trial, source, self.probe_rows, None, options, is_reference, [usage])
        return copy.replace(model, stands_in=not self.trial.private.half)

    def as_attributions(self, by_input: list[list[Tensor]]) -> list[Tensor]:
        """A text has a value for each of the tokenizer's positions."""
        if not isinstance(self.source, Tokens):
            return super().as_attributions(by_input)
        text: Any = self.network.module
        tokens = [nn.functional.pad(row.sum(-1), (len(text.before), len(text.after))) for row in by_input[0]]
        return [nn.utils.rnn.pad_sequence(tokens, batch_first=True)]


class TextClassifier(nn.Module):
    """Takes a text's token ids or their embeddings, and adds the special tokens, so that nothing changes those."""

    before: Tensor
    after: Tensor

    def __init__(self, classifier: Any, tokenizer: Any) -> None:
        super().__init__()
        self.classifier = classifier
        encoded = tokenizer("a good example", return_special_tokens_mask=True)
        ids = torch.tensor(encoded["input_ids"])
        words = [place for place, special in enumerate(encoded["special_tokens_mask"]) if not special]
        self.register_buffer("before", ids[: words[0]])
        self.register_buffer("after", ids[words[-1] + 1 :])
        limit = min(tokenizer.model_max_length, getattr(classifier.config, "max_position_embeddings", _LONGEST_TEXT))
        self.longest = limit - len(self.before) - len(self.after)

    def forward(self, text: Tensor) -> Tensor:
        ends = [ids.expand(len(text), -1) for ids in (self.before, self.after)]
        if text.ndim == 2:
            return self.classifier(input_ids=torch.cat([ends[0], text, ends[1]], dim=1)).logits
        before, after = map(self.classifier.get_input_embeddings(), ends)
        return self.classifier(inputs_embeds=torch.cat([before, text, after], dim=1)).logits


class Embeddings(Source):
    """Texts as (rows, tokens, width)."""

    def __init__(self, tokens: Tokens, layer: Any) -> None:
        self.tokens, self.layer, self.lengths, self.size = tokens, layer, tokens.lengths, len(layer.weight)
        self.words = tokens.words

    def __len__(self) -> int:
        return len(self.tokens)

    def _embedded(self, ids: Any) -> Tensor:
        return self.layer(torch.as_tensor(ids, device=self.layer.weight.device)).cpu()

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        return [self._embedded(self.tokens.read(rows)[0]).numpy()]

    def vector(self, token: int) -> Tensor:
        return self._embedded([token])[0]
