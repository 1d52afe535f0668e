"""A torch module or an exported program."""

import copy
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, Need, Skip, listing
from mlflow_xai.data.images import ImageFiles
from mlflow_xai.data.labels import labelled, suggested_width
from mlflow_xai.data.names import folded
from mlflow_xai.data.outcomes import Outcomes
from mlflow_xai.data.samples import Samples
from mlflow_xai.data.sources import Source
from mlflow_xai.inputs.layout import check_size
from mlflow_xai.predictors.model import Model, PassCounter
from mlflow_xai.predictors.predictor import Predictor
from mlflow_xai.predictors.pytorch.copying import PrivateCopy, private_copy
from mlflow_xai.predictors.pytorch.explaining import explainable
from mlflow_xai.predictors.pytorch.trial import pass_budget, run_trial

_PROBE_VALUES = 2**14


def _config_of(model: Any) -> Any:
    """A Hugging Face model's or pipeline's config."""
    return getattr(model, "config", None) or getattr(getattr(model, "model", None), "config", None)


def _own_names(model: Any) -> list[str] | None:
    names = getattr(_config_of(model), "id2label", None)
    return [names[position] for position in sorted(names)] if isinstance(names, dict) else None


def with_own_task(model: Any, options: Options) -> Options:
    """The options, with the task and the names of the outputs where a Hugging Face config says what its head is."""
    tasks = {"multi_label_classification": "multilabel", "regression": "regression"}
    task, names = tasks.get(getattr(_config_of(model), "problem_type", None) or ""), _own_names(model) or []
    # MLflow's model_type="classifier" sets the task to classification for several findings too.
    is_open = "task" not in options.model_fields_set or (task, options.task) == ("multilabel", "classification")
    if callable(options.output) or not task or not (is_open or task == options.task):
        return options
    return options.model_copy(update={"task": task, "classes": options.classes or (names if len(names) > 1 else None)})


class TorchModule(Predictor):
    counter: PassCounter

    @classmethod
    def accepts(cls, model: Any) -> bool:
        return isinstance(model, nn.Module | torch.export.ExportedProgram)

    def __init__(self, model: Any, samples: Samples, options: Options, device: torch.device) -> None:
        if samples.inputs is None:
            raise InputError("There is a model but the data has no inputs. Give `inputs`, or pass None as the model.")
        if options.image and not isinstance(samples.inputs, ImageFiles):
            raise InputError("`image` is for image files. Arrays reach the model as they are, so scale them yourself.")
        private, self.source = self._prepared(model, samples.inputs, options, device)
        self.device, self.columns = device, samples.columns
        self.probe_rows = self._probe_rows()
        probe = self._read(self.probe_rows)
        self.trial = run_trial(
            private, probe, self.source.keys, self.columns, options, suggested_width(samples, options)
        )
        self.network, self.counter, self.notes = self.trial.network, self.trial.network.counter, self.trial.notes
        if not self.network.head.gives_labels:
            self.width = self._finite(self.trial.scores, self.probe_rows).shape[1]
        self.class_names = self._class_names(None if callable(options.output) else _own_names(model), options)

    def _class_names(self, own: list[str] | None, options: Options) -> list[str] | None:
        """The names of the folders, unless the model has names of its own among which they are."""
        folders = list(self.source.classes) if isinstance(self.source, ImageFiles) else []
        if not folders or options.classes or set(map(folded, folders)) <= set(map(folded, own or ())):
            return own
        return folders if len(folders) == (self.width or len(folders)) else own

    def _prepared(
        self, model: Any, source: Source, options: Options, device: torch.device
    ) -> tuple[PrivateCopy, Source]:
        """A copy of the model, and the data in the form that it takes."""
        private = private_copy(model, device)
        if isinstance(source, ImageFiles):
            source = source.resized(options.image, *private.image_shape())
        return private, source

    def _probe_rows(self) -> np.ndarray:
        """A few rows from all over the data, on which the model is tried."""
        first = self.source.read(np.arange(1))
        for part in first:
            check_size(part.shape[1:])
        count = min(len(self.source), 16, max(2, _PROBE_VALUES // sum(part.size for part in first)))
        return np.linspace(0, len(self.source) - 1, count).astype(int)

    def _read(self, rows: np.ndarray) -> list[Tensor]:
        return [torch.from_numpy(part).to(self.device) for part in self.source.read(rows)]

    def outcomes(self, samples: Samples, options: Options) -> Outcomes:
        if self.width or samples.predictions is not None:
            return super().outcomes(samples, options)
        batches = self.batches(np.arange(samples.size), samples.size)
        found = torch.cat([self.network(self._read(rows))[:, 0].long() for rows in batches]).cpu().numpy()
        found = np.array(options.classes, dtype=object)[found] if options.classes else found
        return labelled(copy.replace(samples, predictions=found), options, None)

    def batches(self, rows: np.ndarray, most: int) -> list[np.ndarray]:
        longest = np.arange(1) if self.source.lengths is None else self.source.lengths.argmax(keepdims=True)
        return self.source.batches(rows, min(most, self.counter.rows(sum(p.size for p in self.source.read(longest)))))

    def predict(self, rows: np.ndarray) -> Tensor:
        return self._finite(self.network(self._read(rows)), rows)

    def _finite(self, scores: Tensor, rows: np.ndarray) -> Tensor:
        """The scores. A class may be ruled out by minus infinity, as long as another is left."""
        bad = np.sort(rows[~scores.amax(1).isfinite().cpu().numpy()])
        if not len(bad):
            return scores
        blanks = np.concatenate([~np.isfinite(part).reshape(len(bad), -1) for part in self.source.read(bad)], axis=1)
        if not blanks.any():
            raise InputError(
                f"The model's output is NaN or infinite in rows {listing(bad)}. Check its weights and inputs."
            )
        named = len(self.columns or ()) == blanks.shape[1]
        columns = f", columns {listing(np.array(self.columns)[blanks.any(0)])}" if named else ""
        raise InputError(
            f"The inputs hold NaN or infinite values in rows {listing(bad[blanks.any(1)])}{columns}, and so does the "
            "model's output. Fill them in or drop those rows."
        )

    def explainable(self, samples: Samples, options: Options, is_reference: bool = True) -> Model:
        if not self.width:
            raise Skip(Need.MODEL, "The model returns labels, and no scores.", "Return its logits or probabilities.")
        model = explainable(self.trial, self.source, self.probe_rows, self.columns, options, is_reference)
        if model.reader.rows_with_blanks:
            self.predict(np.array(model.reader.rows_with_blanks))  # a model that cannot take them is refused now
        return model

    def __getstate__(self) -> dict[str, Any]:
        """A worker needs no trial, and an exported graph cannot be sent."""
        return {name: value for name, value in vars(self).items() if name != "trial"}

    def to(self, device: torch.device) -> Self:
        moved = copy.copy(self)
        moved.device, moved.network = device, self.network.to(device)
        self.counter.budget = pass_budget(self.network.module, device)
        return moved

    def identity(self) -> Iterator[Any]:
        yield from (self.network.module, self.network.head, self.network.convention.output, self.source.settings())
