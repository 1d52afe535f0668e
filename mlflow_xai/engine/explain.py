"""One explainer's attributions, without grading them."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mlflow_xai.config import by_column, parse
from mlflow_xai.core.errors import InputError, Need, Skip, listing
from mlflow_xai.core.isolation import choose_device, isolated
from mlflow_xai.data.labels import explained_classes
from mlflow_xai.data.samples import Samples
from mlflow_xai.engine import catalogue
from mlflow_xai.engine.plan import ready_explainer
from mlflow_xai.engine.reasons import COLUMNS, ranked
from mlflow_xai.explainers.request import Request
from mlflow_xai.inputs.frame import FrameReader
from mlflow_xai.inputs.reader import Reader
from mlflow_xai.predictors.model import WITHOUT_GRADIENTS, rows_agree
from mlflow_xai.predictors.module import with_own_task
from mlflow_xai.predictors.predictor import Predictor, open_predictor

OPTIONS = (
    "task",
    "classes",
    "threshold",
    "output",
    "background",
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


def attributions(
    model: Any, samples: Samples, explainer: Any, target: Any, parameters: dict[str, Any], columns: list[str] | None
) -> Any:
    """`columns` are those of the table as it was given. A model of a DataFrame may read fewer, or in another order."""
    _, reader, found = _explained(model, samples, explainer, target, parameters, for_reasons=False)
    if isinstance(reader, FrameReader) and columns and set(reader.frame.columns) <= set(columns):
        places = torch.tensor([columns.index(name) for name in reader.frame.columns])
        found = [found[0].new_zeros(samples.size, len(columns)).index_copy_(1, places, found[0])]
    return reader.features.bundled(found)


def reasons(
    model: Any, samples: Samples, explainer: Any, target: Any, k: int, parameters: dict[str, Any]
) -> pd.DataFrame:
    if not isinstance(k, int | np.integer) or k < 1:
        raise InputError(f"`k` is the number of reasons for each row, and cannot be {k!r}. Give 1 or more.")
    predictor, reader, found = _explained(model, samples, explainer, target, parameters, for_reasons=True)
    features, table = reader.features, predictor.table(samples)
    if table is None:
        parts = cast(Any, reader.source).read(np.arange(samples.size))
        table = pd.concat([pd.DataFrame(parts[part.number]) for part in features.inputs], axis=1)
    relevance = features.total(features.pack(found).to(reader.device)).cpu().numpy()
    rows = list(ranked(features, table, relevance, range(samples.size) if samples.ids is None else samples.ids, k))
    values = pd.Series([row["value"] for row in rows], dtype=object)  # or 3 would become 3.0 beside 0.5
    return pd.DataFrame(rows, columns=COLUMNS).assign(value=values)


def _explained(
    model: Any, samples: Samples, explainer: Any, target: Any, parameters: dict[str, Any], for_reasons: bool
) -> tuple[Predictor, Reader, list[Tensor]]:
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
        model = predictor.explainable(samples, options, is_reference=False).with_background(options)
        reader = model.reader
        if for_reasons and not reader.features.tabular:
            raise InputError("Reasons are the columns of a table, and these inputs have none. Use `explain`.")
        ready = ready_explainer(choice, model, reader, Request.of(model, reader, np.arange(1), options.seed), baseline)
        named = predictor.class_names if isinstance(target, str) and target in (predictor.class_names or ()) else None
        options = options.model_copy(update={"classes": options.classes or named})
        targets = explained_classes(predictor.outcomes(samples, options), options, samples.size)
        found: list[Any] = [None] * samples.size
        explain_rows = ready if for_reasons or reader.features.inputs[0].sums_channels else ready.raw
        for rows in reader.batches(np.arange(samples.size), options.batch_size or model.pass_rows(reader.features)):
            request = Request.of(model, reader, rows, options.seed)
            scores = predictor.predict(rows) if targets is None or model.stands_in else None
            chosen = torch.from_numpy(targets[rows]) if targets is not None else model.predicted(cast(Tensor, scores))
            maps = explain_rows(replace(request, target=chosen.to(request.target)))
            wrong = maps.flatten(1).isnan().any(1)
            if scores is not None and model.stands_in:
                wrong |= ~rows_agree(request.scores(request.inputs).to(scores), scores)
            if wrong.any():
                reason = f"This method cannot follow the model in rows {listing(rows[wrong.cpu().numpy()])}."
                raise Skip(Need.DEFINED, reason, f"Leave those rows out, or try another method. {WITHOUT_GRADIENTS}")
            for row, parts in zip(rows, zip(*request.features.unpack(maps))):
                found[row] = [part.cpu() for part in parts]
    return predictor, reader, predictor.as_attributions([list(parts) for parts in zip(*found)])
