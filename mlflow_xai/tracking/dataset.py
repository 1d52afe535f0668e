"""Samples as an MLflow dataset, and MLflow's own datasets as samples."""

import json
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from mlflow.data.code_dataset_source import CodeDatasetSource
from mlflow.data.dataset import Dataset
from mlflow.data.evaluation_dataset import EvaluationDataset
from mlflow.data.pyfunc_dataset_mixin import PyFuncConvertibleDatasetMixin, PyFuncInputsOutputs

from mlflow_xai.data.samples import Samples, gather


class XaiDataset(Dataset, PyFuncConvertibleDatasetMixin):
    """MLflow takes only 2-D arrays, so it is shown the row numbers, and the samples travel beside them."""

    def __init__(self, samples: Samples) -> None:
        self.samples = samples
        super().__init__(CodeDatasetSource({}), samples.name, digest="when it is needed")

    @cached_property
    def digest(self) -> str:
        return self._compute_digest()

    def _compute_digest(self) -> str:
        return self.samples.digest

    @property
    def targets(self) -> np.ndarray:
        """MLflow insists on labels, which explanations do not need."""
        return np.full(self.samples.size, np.nan) if self.samples.targets is None else self.samples.targets

    @property
    def profile(self) -> dict[str, Any]:
        return {"num_rows": self.samples.size, "parts": list(self.samples.digests)}

    @property
    def schema(self) -> None:
        return None

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"schema": None, "profile": json.dumps(self.profile)}

    def to_pyfunc(self) -> Any:
        return PyFuncInputsOutputs(self._features(), self.targets)

    def _features(self) -> np.ndarray:
        """A table's own values, so that other evaluators can run beside ours."""
        frame = self.samples.frame
        return np.arange(self.samples.size)[:, None] if frame is None else frame.to_numpy()

    def to_evaluation_dataset(self, path: str | None = None, feature_names: Any = None) -> Any:
        shown = EvaluationDataset(self._features(), targets=self.targets, name=self.name, path=path, digest=self.digest)
        shown.xai_samples = self.samples
        return shown


def samples_of(dataset: Any) -> Samples:
    """The samples in what MLflow hands to an evaluator."""
    if hasattr(dataset, "xai_samples"):
        return dataset.xai_samples
    features, names = dataset.features_data, None
    if not isinstance(features, pd.DataFrame):
        names = dataset.feature_names
    elif not len(features.columns):
        features = None
    return gather(
        features, dataset.labels_data, predictions=dataset.predictions_data, feature_names=names, name=dataset.name
    )
