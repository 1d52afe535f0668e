"""A model that takes a DataFrame, as a function from the engine's tensor to scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import special
from torch import Tensor

from mlflow_xai.core.errors import Need, Skip
from mlflow_xai.inputs.features import Features
from mlflow_xai.inputs.frame import Frame, FrameReader
from mlflow_xai.predictors.frame_calls import MOST_CELLS, MOST_ROWS, FrameCall
from mlflow_xai.predictors.model import Model, PassCounter

CLIP = 1e-4
"""Probabilities are kept this far from 0 and 1, since a forest's are often 0 and would have no log-odds."""


@dataclass(frozen=True)
class Reading:
    """How a model's answers become f. It is settled once, on the data and the reference rows."""

    columns: Any
    """The outputs that count, in the order of the classes."""
    form: str
    """ "number", "probabilities" or "logits"."""

    def scores(self, answers: np.ndarray) -> np.ndarray:
        values = (answers[:, self.columns] if answers.ndim == 2 else answers).astype(float)
        if self.form == "number":
            return values[:, None]
        several = values.ndim == 2 and values.shape[1] > 2
        if self.form == "probabilities":
            values = values.clip(CLIP, 1 - CLIP)
            values = np.log(values) if several else special.logit(values if values.ndim == 1 else values[:, 1])
        odds = values if several or values.ndim == 1 else values[:, 1] - values[:, 0]
        return odds if several else np.stack([-odds, odds], axis=1)


def changed_row(_: int) -> str:
    return "a row that was put together from the values of several"


@dataclass(frozen=True)
class FrameScores:
    call: FrameCall
    reading: Reading
    frame: Frame
    counter: PassCounter
    sound: pd.DataFrame

    def __call__(self, arguments: Sequence[Tensor]) -> Tensor:
        (inputs,) = arguments
        self.counter.count(len(inputs))
        answers = self.call(self.frame.decode(inputs), changed_row, self.sound)
        return torch.from_numpy(self.reading.scores(answers)).to(inputs.device)


@dataclass(frozen=True, kw_only=True)
class FrameModel(Model):
    is_module = False

    def lacks(self, need: Need) -> Skip | None:
        if need is Need.NO_CODES and self.reader.features.inputs[0].codes:
            return Skip(need, "It would change categories into values that do not exist.", "Use our own metrics.")
        return super().lacks(need)

    def pass_rows(self, features: Features) -> int:
        return max(1, min(MOST_ROWS, MOST_CELLS // features.shape[0]))

    def to(self, device: torch.device) -> Model:
        return self  # the model reads frames, wherever it runs


def spare_from_noise(call: FrameCall, reader: FrameReader) -> None:
    """A column takes no noise if the model refuses values between or beyond those that occur."""
    (profile,), row = reader.profiles, reader.load(np.arange(1)).inputs

    def fails(columns: Tensor) -> bool:
        ends = torch.stack([profile.low - profile.scale / math.pi, profile.high + profile.scale / math.pi])
        probe = row.repeat(2, 1).index_copy_(1, columns, ends[:, columns])
        return isinstance(call.attempt(reader.frame.decode(probe)), Exception)

    noisy = profile.scale.nonzero()
    for column in noisy if fails(noisy[:, 0]) else ():
        if fails(column):
            profile.scale[column] = profile.continuous[column] = 0
