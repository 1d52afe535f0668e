"""A model of another flavour: a pyfunc, a pipeline or a function. On a table it is explained in its own columns."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import special
from torch import Tensor

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, Need, Skip, first_line, listing
from mlflow_xai.data.labels import labelled
from mlflow_xai.data.outcomes import Outcomes, chosen_output, decide, deployed_threshold, encode, holds_scores
from mlflow_xai.data.samples import Samples
from mlflow_xai.data.sources import Table, by_name, in_batches
from mlflow_xai.data.tables import text_to_numbers
from mlflow_xai.inputs.background import given_rows
from mlflow_xai.inputs.frame import read_frame
from mlflow_xai.predictors.frame_calls import MOST_CELLS, FrameCall, as_declared, in_common_types
from mlflow_xai.predictors.frame_model import FrameModel, FrameScores, Reading, changed_row, spare_from_noise
from mlflow_xai.predictors.model import NO_MODEL, Model, PassCounter, rows_agree
from mlflow_xai.predictors.predictor import Predictor

_ONLY_LABELS = Skip(
    Need.MODEL,
    "The model returns labels, and an explanation needs scores.",
    "Return one probability, or a column for each class, as `predict_proba` does. If it returns several things, "
    "name the scores in `output`. If its labels are amounts, set task='regression'.",
)
_NOT_ROW_BY_ROW = Skip(
    Need.MODEL,
    "The model's output for a row changes from call to call, or with the other rows in its frame.",
    "Look for dropout, or for an encoding or a scaling that it fits anew to each frame.",
)


class Pyfunc(Predictor):
    last_resort = True

    @classmethod
    def accepts(cls, model: Any) -> bool:
        return True

    def __init__(self, model: Any, samples: Samples, options: Options, device: torch.device) -> None:
        self.model, self.samples, self.options = model, samples, options
        self.counter = PassCounter(8 * MOST_CELLS, 8)
        self.reading: Reading | None = None
        self.background: pd.DataFrame | None = None
        try:
            self.raw = model.get_raw_model() if hasattr(model, "get_raw_model") else model
        except NotImplementedError:
            self.raw = model
        self.estimates = options.task == "classification" and hasattr(self.raw, "predict_proba")
        if self.estimates and hasattr(self.raw, "classes_"):
            self.class_names = np.asarray(self.raw.classes_).tolist()

    @cached_property
    def answers(self) -> np.ndarray:
        """What the model returns for every row. It is run on all of them before anything else is done."""
        samples, model = self.samples, self.model
        function = self.raw.predict_proba if self.estimates else getattr(model, "predict", model)
        if samples.inputs is None or not callable(function):
            raise InputError(
                f"A {type(model).__name__} cannot be run on this data. Give a module or a model URI, and inputs."
            )
        self.call = FrameCall(function, None, self.options.output)
        if samples.frame is None:
            self.inputs = samples.inputs.read(np.arange(samples.size))[0]
            try:
                found = both = self.call.answers(self.inputs)
            except Exception as error:  # the user's model, which may fail in any way on the wrong inputs
                raise InputError(f"The model does not run on this data ({first_line(error)}).") from error
        else:
            self._choose_columns(samples.frame)
            found = both = self.call(self.inputs, self._name_of, self.background)
            if self.background is not None:
                both = np.concatenate([found, self.call(self.background, "row {} of `background`".format, self.inputs)])
        self.reading = self._reading(both)
        self.width = self.reading.scores(both[:1]).shape[1] if self.reading else None
        return found

    def _name_of(self, row: int) -> str:
        return f"row {row}" if self.samples.ids is None else f"row {listing(self.samples.ids[[row]])}"

    def _choose_columns(self, frame: pd.DataFrame) -> None:
        """Takes the columns that the model declares, in their types. A column of groups is its input if it needs it."""
        samples, options = self.samples, self.options
        schema = self.model.metadata.get_input_schema() if hasattr(self.model, "get_raw_model") else None
        specs = schema.inputs if schema and schema.has_input_names() and not schema.is_tensor_spec() else []
        given = samples.inputs.original_names if isinstance(samples.inputs, Table) else None
        groups = {name: np.asarray(values) for name, values in samples.sensitive.items()}
        groups |= {name: text_to_numbers(text).to_numpy() for name, text in samples.written.items()}
        offered = frame.assign(**{name: values for name, values in groups.items() if name not in frame})
        declared = [spec.name for spec in specs if spec.required or str(spec.name) in offered]
        declared = declared or list(getattr(self.raw, "feature_names_in_", []))
        if declared and given is not None:
            if missing := [name for name in declared if str(name) not in offered]:
                raise InputError(f"The model reads the columns {listing(missing)}, which the data lacks. Add them.")
            frame, given = offered[list(map(str, declared))], declared
        elif given is not None and not options.inputs and offered.shape[1] > frame.shape[1]:
            wider = [*given, *offered.columns[len(given) :]]
            attempts = (replace(self.call, names=n).attempt(f[:8]) for n, f in ((given, frame), (wider, offered)))
            if isinstance(next(attempts), Exception) and not isinstance(next(attempts), Exception):
                frame, given = offered, wider
        self.call.names = given
        if not isinstance(options.background, int | None):
            source = given_rows(options.background, list(frame.columns))
            other = source.frame if isinstance(source, Table) else source.read(np.arange(len(source)))[0]
            if other.shape[1:] != frame.shape[1:]:
                raise InputError(f"`background` has shape {other.shape}, but the model reads {frame.shape[1]} columns.")
            frame, other = in_common_types(frame, pd.DataFrame(other).set_axis(frame.columns, axis=1))
            self.background = as_declared(other, specs)
        self.inputs = as_declared(frame, specs)

    def _reading(self, answers: np.ndarray) -> Reading | None:
        """None for a model that returns labels."""
        samples, options = self.samples, self.options
        columns: Any = by_name(self.call.header or [], options.classes or [])
        if options.task != "classification" and answers.ndim == 2:
            columns = np.arange(answers.shape[1])[columns][chosen_output(answers.shape[1], options)]
        values = answers[:, columns] if answers.ndim == 2 else answers
        if values.dtype.kind not in "biuf":
            return None
        if options.task == "regression":
            return Reading(columns, "number")
        labels = options.classes or ([] if samples.targets is None else pd.unique(samples.targets.ravel()).tolist())
        if not (self.estimates or holds_scores(values, labels)):
            return None
        if self.call.header and not options.classes and options.task == "classification":
            self.class_names = self.class_names or self.call.header
        if values.min() >= 0 and values.max() <= 1 and (values.ndim == 1 or np.allclose(values.sum(1), 1, atol=1e-2)):
            return Reading(columns, "probabilities")
        unset = isinstance(options.target, str) and options.target == "predicted"
        if values.ndim == 1 and unset and not (labels or samples.sensitive):
            return Reading(columns, "number")
        if values.ndim == 1 and not (values.min() < 0 < values.max() and len(labels) <= 2):
            raise InputError(
                f"The model returns numbers from {values.min():.3g} to {values.max():.3g}, which are neither labels "
                "nor probabilities. Return one of those, or set task='regression'."
            )
        return Reading(columns, "logits")

    def outcomes(self, samples: Samples, options: Options) -> Outcomes:
        if self.estimates and self.class_names:
            options = options.model_copy(update={"classes": self.class_names})
        if samples.predictions is not None:
            return labelled(samples, options, None)
        found, reading = self.answers, self.reading
        if reading and reading.form == "number":
            options = options.model_copy(update={"task": "regression"})
        if reading and options.task == "classification":
            found = found[:, reading.columns] if found.ndim == 2 else found
        if reading and reading.form == "logits":
            found = reading.scores(self.answers)
            found = found if found.shape[1] > 2 else special.expit(found[:, 1])
        outcomes = labelled(replace(samples, predictions=found), options, None, self.class_names)
        own = self._own_labels(self.inputs)
        if own is None or outcomes.classes is None:
            return outcomes
        return replace(outcomes, predicted=encode(own, outcomes.classes, "The predictions"))

    def _own_labels(self, inputs: Any) -> np.ndarray | None:
        """An estimator decides for itself, perhaps at a threshold of its own, unless `threshold` is given."""
        if not (self.estimates and self.class_names and self.options.threshold == 0.5 and hasattr(self.raw, "predict")):
            return None
        call = replace(self.call, function=self.raw.predict)
        return call(inputs, self._name_of) if isinstance(inputs, pd.DataFrame) else call.answers(inputs)

    @cached_property
    def _scores(self) -> Tensor:
        assert self.reading is not None
        return torch.from_numpy(self.reading.scores(self.answers))

    def predict(self, rows: np.ndarray) -> Tensor:
        return self._scores[rows]

    def batches(self, rows: np.ndarray, most: int) -> list[np.ndarray]:
        return in_batches(rows, most)

    def table(self, samples: Samples) -> pd.DataFrame | None:
        return self.inputs if samples.frame is not None and len(self.answers) else None

    def decisions(self, table: pd.DataFrame, threshold: float) -> np.ndarray:
        if (own := self._own_labels(table)) is not None:
            return own
        found = self.call(table, changed_row, self.inputs)
        return decide(self.reading.scores(found), threshold) if self.reading else found

    def explainable(self, samples: Samples, options: Options, is_reference: bool = True) -> Model:
        try:
            frame = self.table(samples)
        except InputError as error:
            if samples.predictions is None:
                raise
            raise Skip(Need.MODEL, str(error), "Its stored predictions were audited all the same.") from error
        if frame is None:
            raise NO_MODEL
        if self.reading is None or self.width is None or self.counter is None:
            raise _ONLY_LABELS
        reader = read_frame(frame, self.background, options, is_reference)
        forward = FrameScores(self.call, self.reading, reader.frame, self.counter, frame[:8])
        for rows in (np.array([reader.size - 1]), np.arange(min(reader.size, 8))):
            if not rows_agree(forward([reader.load(rows).inputs]), self.predict(rows)).all():
                raise _NOT_ROW_BY_ROW
        threshold = options.threshold
        if is_reference:
            spare_from_noise(self.call, reader)
            if self.estimates and samples.predictions is None:
                threshold = deployed_threshold(self.outcomes(samples, options), threshold) or threshold
        return FrameModel(
            reader=reader, forward=forward, width=self.width, threshold=threshold, counter=self.counter, stands_in=True
        )

    def __getstate__(self) -> dict[str, Any]:
        """A worker needs only the scores, since the model travels in its explainable form."""
        return {"counter": self.counter} | ({"_scores": self._scores} if self.reading else {})

    def identity(self) -> Iterator[Any]:
        yield from (self.model, vars(self).get("answers"))
