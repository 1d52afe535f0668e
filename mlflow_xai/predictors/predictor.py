"""What gives the predictions. Each kind of model is a subclass, in a module of its own in this package."""

import copy
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mlflow_xai.config import Options
from mlflow_xai.core.discovery import subclasses
from mlflow_xai.core.errors import InputError, first_line
from mlflow_xai.data.labels import labelled
from mlflow_xai.data.outcomes import Outcomes, decide
from mlflow_xai.data.samples import Samples
from mlflow_xai.data.sources import Source, Table
from mlflow_xai.predictors.model import NO_MODEL, Model, PassCounter


class Predictor:
    """The model as it was given. Accuracy and fairness rest on this alone, whether or not it can be explained."""

    last_resort: ClassVar[bool] = False
    """Whether it is asked only after all other kinds."""

    width: int | None = None
    """The number of classes, or 1 for a regressor, if `predict` gives scores. Else `outcomes` has the predictions."""
    class_names: list[Any] | None = None
    """The model's own names for its classes."""
    notes: tuple[str, ...] = ()
    counter: PassCounter | None = None
    source: Source
    """Where `predict` reads its rows."""

    def __init__(self, model: Any, samples: Samples, options: Options, device: torch.device) -> None:
        """Refuses a model that does not run on the data."""

    @classmethod
    def accepts(cls, model: Any) -> bool:
        raise NotImplementedError

    def outcomes(self, samples: Samples, options: Options) -> Outcomes:
        """The classes and the labels, with the predictions that are not left to `predict`."""
        return labelled(samples, options, self.width, self.class_names)

    def predict(self, rows: np.ndarray) -> Tensor:
        """(rows, classes): f for each class, from the inputs as the data holds them."""
        raise NotImplementedError

    def batches(self, rows: np.ndarray, most: int) -> list[np.ndarray]:
        """The rows, in groups that `predict` takes."""
        raise NotImplementedError

    def table(self, samples: Samples) -> pd.DataFrame | None:
        """The columns that the model reads, if it reads one table and `decisions` can be had for another."""
        return samples.frame if self.width else None

    def decisions(self, table: pd.DataFrame, threshold: float) -> np.ndarray:
        """The model's decision for each row of a table like its own."""
        other = copy.copy(self)
        other.source = Table(table)
        batches = other.batches(np.arange(len(table)), len(table))
        return np.concatenate([decide(other.predict(rows), threshold).cpu().numpy() for rows in batches])

    def explainable(self, samples: Samples, options: Options, is_reference: bool = True) -> Model:
        """The model as a function of its features. Raises `Skip` if it has no such form."""
        raise NO_MODEL

    def as_attributions(self, by_input: list[list[Tensor]]) -> list[Tensor]:
        """What `explain` returns, from each input's attributions for each row."""
        return [torch.stack(rows) for rows in by_input]

    def to(self, device: torch.device) -> Self:
        return self

    def identity(self) -> Iterator[Any]:
        """All that its scores depend on, for the cache's key."""
        yield from ()


def open_predictor(model: Any, samples: Samples, options: Options, device: torch.device) -> Predictor:
    kinds = sorted(subclasses(Predictor), key=lambda kind: kind.last_resort)
    kind = next(kind for kind in kinds if kind.accepts(model))
    try:
        return kind(model, samples, options, device)
    except (InputError, RuntimeError) as error:
        if options.device or device.type == "cpu":
            raise
        cause = first_line(error.__cause__ or error)
    # Nobody asked for the GPU, and a model that is quantised or makes its own tensors may never have met one.
    predictor = kind(model, samples, options, torch.device("cpu"))
    predictor.notes += (f"The model does not run on the GPU ({cause}), so it ran on the CPU.",)
    return predictor
