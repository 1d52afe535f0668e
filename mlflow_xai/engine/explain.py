"""One explainer's attributions, without grading them."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlflow_xai.config import parse
from mlflow_xai.core.errors import InputError
from mlflow_xai.core.isolation import isolated
from mlflow_xai.data.samples import Samples
from mlflow_xai.engine import catalogue, predictions
from mlflow_xai.engine.plan import NO_MODEL, admitted, trial
from mlflow_xai.engine.runner import class_names
from mlflow_xai.engine.subject import Subject, choose_device, find_codes, is_torch, with_model

OPTIONS = (
    "task",
    "classes",
    "threshold",
    "output",
    "features",
    "categorical",
    "image",
    "channels_last",
    "seed",
    "batch_size",
    "device",
)
"""The options of `evaluate` that bear on attributions."""


def attributions(model: Any, samples: Samples, explainer: Any, target: Any, parameters: dict[str, Any]) -> Any:
    options = parse({name: parameters.pop(name) for name in OPTIONS if name in parameters} | {"target": target})
    if callable(explainer):
        choice = catalogue.choose_explainer(
            getattr(explainer, "__name__", "explainer"), parameters | {"method": explainer}
        )
    else:
        choice = catalogue.choose_explainer(explainer, parameters)
    if not is_torch(model):
        raise NO_MODEL
    with isolated():
        subject = with_model(
            model, samples, options, choose_device(options.device), predictions.suggested_width(samples, options)
        )
        assert subject.model is not None
        find_codes(subject, options)
        ready = admitted(choice, subject, trial(subject, options.seed), options)
        by_mean = ready.baseline and ready.baseline.follows_data and subject.features.kind == "table"
        if by_mean and samples.size == 1:
            raise InputError("The mean of one row is that row, so nothing can be attributed. Give `baseline`.")
        named = class_names(model) if isinstance(target, str) and target in (class_names(model) or ()) else None
        options = options.model_copy(update={"classes": options.classes or named})
        targets = predictions.explained_classes(
            predictions.labelled(samples, options, subject.model.width), options, samples.size
        )
        found: dict[int, Tensor] = {}
        for rows in subject.batches(
            np.arange(samples.size), options.batch_size or subject.model.pass_rows(subject.model.probe)
        ):
            query = trial(subject, options.seed, rows)
            chosen = (
                subject.model.predicted(subject.model.scores(query.inputs))
                if targets is None
                else torch.from_numpy(targets[rows])
            )
            found |= zip(rows.tolist(), ready.raw(replace(query, target=chosen.to(query.target))).cpu())
    return _for_the_user([found[row] for row in range(samples.size)], subject)


def _for_the_user(rows: list[Tensor], subject: Subject) -> Any:
    if subject.text is not None:
        around = len(subject.text.before), len(subject.text.after)
        tokens = [torch.nn.functional.pad(row.sum(0), around) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True)
    parts = tuple(part.contiguous() for part in subject.features.unpack(torch.stack(rows)))
    return parts[0] if len(parts) == 1 else parts
