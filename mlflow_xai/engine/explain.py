"""One explainer's attributions, without grading them."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from mlflow_xai.config import by_column, parse
from mlflow_xai.core.errors import Need, Skip, listing
from mlflow_xai.core.isolation import choose_device, isolated
from mlflow_xai.data.labels import explained_classes
from mlflow_xai.data.samples import Samples
from mlflow_xai.engine import catalogue
from mlflow_xai.engine.plan import ready_explainer
from mlflow_xai.explainers.request import Request
from mlflow_xai.predictors.model import WITHOUT_GRADIENTS, rows_agree
from mlflow_xai.predictors.module import with_own_task
from mlflow_xai.predictors.predictor import open_predictor

OPTIONS = (
    "task",
    "classes",
    "threshold",
    "output",
    "features",
    "categorical",
    "fixed",
    "image",
    "channels_last",
    "seed",
    "batch_size",
    "device",
)
"""The options of `evaluate` that bear on attributions."""


def attributions(model: Any, samples: Samples, explainer: Any, target: Any, parameters: dict[str, Any]) -> Any:
    options = parse({name: parameters.pop(name) for name in OPTIONS if name in parameters} | {"target": target})
    baseline = by_column(parameters.pop("baseline", None))  # as in `evaluate`, an explainer may have no use for it
    if callable(explainer):
        choice = catalogue.choose_explainer(
            getattr(explainer, "__name__", "explainer"), parameters | {"method": explainer}
        )
    else:
        choice = catalogue.choose_explainer(explainer, parameters)
    options = with_own_task(model, options)
    with isolated():
        predictor = open_predictor(model, samples, options, choose_device(options.device))
        model = predictor.explainable(samples, options, is_reference=False)
        reader = model.reader
        ready = ready_explainer(choice, model, reader, Request.of(model, reader, np.arange(1), options.seed), baseline)
        named = predictor.class_names if isinstance(target, str) and target in (predictor.class_names or ()) else None
        options = options.model_copy(update={"classes": options.classes or named})
        targets = explained_classes(predictor.outcomes(samples, options), options, samples.size)
        found: list[Any] = [None] * samples.size
        for rows in reader.batches(np.arange(samples.size), options.batch_size or model.pass_rows(reader.features)):
            request = Request.of(model, reader, rows, options.seed)
            scores = predictor.predict(rows) if targets is None or model.stands_in else None
            chosen = torch.from_numpy(targets[rows]) if targets is not None else model.predicted(cast(Tensor, scores))
            maps = ready.raw(replace(request, target=chosen.to(request.target)))
            wrong = maps.flatten(1).isnan().any(1)
            if scores is not None and model.stands_in:
                wrong |= ~rows_agree(request.scores(request.inputs).to(scores), scores)
            if wrong.any():
                reason = f"This method cannot follow the model in rows {listing(rows[wrong.cpu().numpy()])}."
                raise Skip(Need.DEFINED, reason, f"Leave those rows out, or try another method. {WITHOUT_GRADIENTS}")
            for row, parts in zip(rows, zip(*request.features.unpack(maps))):
                found[row] = [part.cpu() for part in parts]
    return reader.features.bundled(predictor.as_attributions([list(parts) for parts in zip(*found)]))
