"""A model of another flavour: a pyfunc, an estimator or a function."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, first_line
from mlflow_xai.data.labels import labelled
from mlflow_xai.data.outcomes import Outcomes, encode
from mlflow_xai.data.samples import Samples
from mlflow_xai.data.sources import Table
from mlflow_xai.data.tables import text_to_numbers
from mlflow_xai.predictors.predictor import Predictor


class Pyfunc(Predictor):
    last_resort = True

    @classmethod
    def accepts(cls, model: Any) -> bool:
        return True

    def __init__(self, model: Any, samples: Samples, options: Options, device: torch.device) -> None:
        self.model = model

    def outcomes(self, samples: Samples, options: Options) -> Outcomes:
        return (
            super().outcomes(samples, options)
            if samples.predictions is not None
            else _run(self.model, samples, options)
        )

    def __getstate__(self) -> dict[str, Any]:
        return {}


def _run(model: Any, samples: Samples, options: Options) -> Outcomes:
    if samples.inputs is None or not (hasattr(model, "predict") or callable(model)):
        raise InputError(
            f"A {type(model).__name__} cannot be run on this data. Give a module or a model URI, and inputs."
        )
    try:
        raw = model.get_raw_model() if hasattr(model, "get_raw_model") else model
    except NotImplementedError:
        raw = model
    inputs: Any
    if isinstance(samples.inputs, Table):
        inputs = samples.inputs.frame.set_axis(samples.inputs.original_names, axis=1)
        trained = [str(name) for name in getattr(raw, "feature_names_in_", [])]
        if trained and set(trained) <= {*samples.inputs.frame.columns, *samples.sensitive}:
            taken = {name: np.asarray(values) for name, values in samples.sensitive.items()}
            taken |= {name: text_to_numbers(text).to_numpy() for name, text in samples.written.items()}
            inputs = samples.inputs.frame.assign(**taken)[trained]
    else:
        inputs = samples.inputs.read(np.arange(samples.size))[0]
    try:
        predicted = np.asarray(getattr(model, "predict", model)(inputs))
        scores = np.asarray(raw.predict_proba(inputs)) if hasattr(raw, "predict_proba") else None
    except Exception as error:  # the user's model, which may fail in any way on the wrong columns
        raise InputError(
            f"The model does not run on this data ({first_line(error)}). List its columns in `inputs`."
        ) from error
    predicted = predicted[:, 0] if predicted.shape[1:] == (1,) else predicted
    if options.task != "classification" or scores is None or not hasattr(raw, "classes_"):
        return labelled(replace(samples, predictions=predicted), options, None)
    own = options.model_copy(update={"classes": raw.classes_.tolist()})
    outcomes = labelled(replace(samples, predictions=scores), own, None)
    if options.threshold != 0.5:
        return outcomes
    return replace(outcomes, predicted=encode(predicted, raw.classes_.tolist(), "The predictions"))
