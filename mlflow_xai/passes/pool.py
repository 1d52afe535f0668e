"""A few rows of every predicted class, between which parts are exchanged to see what the decisions follow."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mlflow_xai.config import Options
from mlflow_xai.core.progress import OutOfTime
from mlflow_xai.explainers.request import Request
from mlflow_xai.passes.precision import lowered
from mlflow_xai.predictors.model import Model

ROWS = 64
_MOST_VALUES = 2**26


@dataclass(frozen=True)
class Pool:
    request: Request
    """Its targets are the predicted classes."""
    scores: Tensor
    precision: str
    deadline: float | None

    @classmethod
    def of(
        cls, model: Model, order: np.ndarray, known: np.ndarray | None, options: Options, deadline: float | None
    ) -> Pool:
        """The first rows in that order, with the classes as even as they allow. `known` are all rows' predictions."""
        reader = model.reader
        size = max(4, min(ROWS, _MOST_VALUES // math.prod(reader.features.shape)))
        classes = np.zeros(0, dtype=np.int64) if known is None else known[order]
        # Without predictions, rows are read until enough of them lie outside the commonest class.
        for rows in reader.batches(order[: 4 * size], size) if known is None else ():
            request = Request.of(model, reader, rows, options.seed)
            classes = np.append(classes, model.predicted(scores := request.scores(request.inputs)).cpu())
            if len(classes) - np.bincount(classes).max() >= size // 4:
                break
        turn = pd.Series(classes).groupby(classes).cumcount().to_numpy()
        chosen = order[np.sort(np.argsort(turn, kind="stable")[:size])]
        if known is not None or len(classes) > size:
            request = Request.of(model, reader, chosen, options.seed)
            scores = request.scores(request.inputs)
        return cls(copy.replace(request, target=model.predicted(scores)), scores, options.precision, deadline)

    @property
    def inputs(self) -> Tensor:
        return self.request.inputs

    @property
    def classes(self) -> np.ndarray:
        return self.request.target.cpu().numpy()

    def others(self, place: int) -> np.ndarray:
        """The places of the rows that have another class than this one, beginning with the next."""
        turned = np.roll(np.arange(len(self.scores)), -place)
        return turned[self.classes[turned] != self.classes[place]]

    def changed(self, places: Sequence[int] | np.ndarray, change: Callable[[int], Tensor]) -> Tensor:
        """(len(places), classes): the scores of `change(n)`, which is a changed copy of the row at `places[n]`."""
        request, found = self.request, [self.scores[:0]]
        for start in range(0, len(places), request.pass_rows):
            if self.deadline is not None and time.monotonic() > self.deadline:
                raise OutOfTime
            some = list(places[start : start + request.pass_rows])
            inputs = torch.stack([change(start + number) for number in range(len(some))])
            with lowered(self.precision, request.model):
                found.append(
                    request.model.scores(inputs, request.features.at(some, len(request.inputs))).to(self.scores)
                )
        return torch.cat(found)

    def decisions(self, scores: Tensor) -> np.ndarray:
        return self.request.model.predicted(scores).cpu().numpy()


def margins(scores: Tensor, classes: np.ndarray) -> np.ndarray:
    """For each row, how far the score of its given class lies above the best of the others."""
    own = torch.as_tensor(classes, device=scores.device)[:, None]
    return (scores.gather(1, own)[:, 0] - scores.scatter(1, own, -torch.inf).amax(1)).nan_to_num().cpu().numpy()
