"""Fits a model, a data set and the options to each other. All bad input is refused here, before the long work."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mlflow_xai.config import Options
from mlflow_xai.core.errors import Need, Skip, first_line
from mlflow_xai.core.isolation import choose_device
from mlflow_xai.data.outcomes import Outcomes
from mlflow_xai.data.samples import Samples
from mlflow_xai.engine import catalogue
from mlflow_xai.engine.cluster import require_ray
from mlflow_xai.engine.plan import Plan, default_explainers, make_plan
from mlflow_xai.inputs.attributions import reader_without_model
from mlflow_xai.inputs.reader import Reader
from mlflow_xai.predictors.model import NO_MODEL, Model
from mlflow_xai.predictors.predictor import Predictor, open_predictor


@dataclass(frozen=True)
class Prepared:
    predictor: Predictor
    outcomes: Outcomes
    model: Model | Skip
    """The model as a function of its features, or why it has no such form."""
    reader: Reader | None
    plan: Plan


def prepare(given: Any, samples: Samples, options: Options, wanted: catalogue.Wanted) -> Prepared:
    choices = [catalogue.choose_explainer(label, entry) for label, entry in (options.explainers or {}).items()]
    remote = bool(options.workers or options.ray_address) and require_ray()
    device = torch.device("cpu") if remote else choose_device(options.device)
    predictor = open_predictor(given, samples, options, device)
    outcomes = predictor.outcomes(samples, options)
    model: Model | Skip = NO_MODEL
    if wanted.explanation or wanted.searches:
        try:
            model = _running_on_the_baseline(predictor.explainable(samples, options).with_background(options), options)
        except Skip as skip:
            if skip is not NO_MODEL and not (samples.sensitive or predictor.last_resort):
                raise
            model = skip  # a fairness audit does not depend on whether the model can be explained
    reader = model.reader if isinstance(model, Model) else None
    if reader is None and samples.attributions and wanted.explanation:
        reader = reader_without_model(samples, options, device)
    if reader and 1 not in (reader.features.patch(None), reader.features.patch(options.patch)):
        wanted.use_defaults_for_patches(options)
    if options.explainers is None and (given is not None or samples.inputs is not None):
        choices = default_explainers(model, samples)
    return Prepared(
        predictor, outcomes, model, reader, make_plan(model, reader, samples, choices, wanted.explanation, options)
    )


def _running_on_the_baseline(model: Model, options: Options) -> Model:
    """A model may refuse a row of nothing but padding, or a code that is given as the baseline."""
    reader, rows = model.reader, np.arange(1)
    if any(part.codes for part in reader.features.inputs):
        features, inputs, *_ = reader.load(rows)
        removed = reader.baseline(options.baseline).of(features, inputs, rows)
        try:
            model.scores(removed, features)
        except (RuntimeError, IndexError, ValueError) as error:
            reason = f"The model does not run when every feature is removed ({first_line(error)})."
            remedy = "Give `baseline` a value that it takes, such as the id of its unknown token."
            raise Skip(Need.BASELINE, reason, remedy) from error
    return model
