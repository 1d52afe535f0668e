"""The positions of a sequence that only fill it up."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from mlflow_xai.inputs.features import Features


@dataclass(frozen=True)
class Padding:
    inputs: frozenset[int]
    """The numbers of the inputs that have it."""
    length: int
    told_by: int
    """The number of the input that says where it is."""
    form: Literal["mask", "inverted mask", "lengths", "token"]
    token: int = 0

    def real(self, arguments: Sequence[Tensor]) -> Tensor:
        """(rows, length): true where there is no padding. A row of padding alone keeps its first position."""
        told = arguments[self.told_by].reshape(len(arguments[0]), -1)
        if self.form == "lengths":
            real = torch.arange(self.length, device=told.device) < told
        else:
            real = told == 0 if self.form == "inverted mask" else told != self.token
        real[:, 0] |= ~real.any(1)
        return real


def conventions(features: Features, arguments: Sequence[Tensor]) -> Iterator[Padding]:
    """The ways in which the fixed inputs could mark padding. Only the model can say whether they do."""
    explained = {part.number for part in features.inputs}
    for length in dict.fromkeys(part.grid[0] for part in features.inputs if len(part.grid) == 1):
        sequences = [part.number for part in features.inputs if part.grid == (length,)]
        for inputs in dict.fromkeys([frozenset(sequences), frozenset(sequences[:1])]):
            for number, told in enumerate(arguments):
                if number not in explained and told[0].numel() == length and ((told == 0) | (told == 1)).all():
                    yield from (Padding(inputs, length, number, form) for form in ("mask", "inverted mask"))
                elif number not in explained and told[0].numel() == 1 and ((told > 0) & (told <= length)).all():
                    yield Padding(inputs, length, number, "lengths")
