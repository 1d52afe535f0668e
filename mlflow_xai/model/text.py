"""A Hugging Face text classifier as a function of its tokens' embeddings."""

from typing import Any

import torch
from torch import Tensor, nn

from mlflow_xai.core.errors import InputError, first_line
from mlflow_xai.model.network import agree

LONGEST_TEXT = 512


class OnEmbeddings(nn.Module):
    """Takes (rows, tokens, width), and puts the special tokens around it, where no method can touch them."""

    before: Tensor
    after: Tensor

    def __init__(self, classifier: Any, tokenizer: Any) -> None:
        super().__init__()
        self.classifier = classifier
        encoded = tokenizer("a good example", return_special_tokens_mask=True)
        ids = torch.tensor(encoded["input_ids"], device=classifier.device)
        words = [place for place, special in enumerate(encoded["special_tokens_mask"]) if not special]
        self.register_buffer("before", ids[: words[0]])
        self.register_buffer("after", ids[words[-1] + 1 :])
        limit = min(tokenizer.model_max_length, getattr(classifier.config, "max_position_embeddings", LONGEST_TEXT))
        self.longest = limit - len(self.before) - len(self.after)
        blanks = (tokenizer.mask_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id, 0)
        self.blank = next(token for token in blanks if token is not None)
        try:
            same = agree(self(self.embed(ids[None, words])), classifier(input_ids=ids[None]).logits)
        except (ValueError, TypeError, NotImplementedError) as error:
            raise InputError(f"This text model cannot run on embeddings ({first_line(error)}).") from error
        if not same:
            raise InputError(
                "This text model gives other logits on embeddings than on tokens, so it cannot be explained."
            )

    def embed(self, ids: Tensor) -> Tensor:
        return self.classifier.get_input_embeddings()(ids)

    def forward(self, embeddings: Tensor) -> Tensor:
        before, after = (self.embed(ids).expand(len(embeddings), -1, -1) for ids in (self.before, self.after))
        return self.classifier(inputs_embeds=torch.cat([before, embeddings, after], dim=1)).logits
