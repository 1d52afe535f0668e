"""No model: the data holds the predictions, or only labels or attributions."""

from typing import Any

import torch

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError
from mlflow_xai.data.samples import Samples
from mlflow_xai.predictors.predictor import Predictor


class StoredPredictions(Predictor):
    @classmethod
    def accepts(cls, model: Any) -> bool:
        return model is None

    def __init__(self, model: None, samples: Samples, options: Options, device: torch.device) -> None:
        audits_labels = samples.sensitive and samples.targets is not None
        if samples.predictions is None and not samples.attributions and not audits_labels:
            raise InputError("There is nothing to evaluate. Give a model, or data with attributions or predictions.")
