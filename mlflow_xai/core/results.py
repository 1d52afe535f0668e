"""What an evaluation found."""

import hashlib
import json
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlflow_xai.core.errors import unknown
from mlflow_xai.core.statistics import Mean, holm, mean_of, oriented, verdict

FORMAT_VERSION = 2
RANDOM = "random"
"""The name of the control that explainers must beat."""
type Row = dict[str, Any]

_COLUMNS = {
    "summary": "explainer metric n mean ci_low ci_high std median undefined why_undefined gain p_value verdict",
    "skipped": "explainer metric reason remedy need attribute",
    "fairness": "attribute metric value ci_low ci_high p_value",
    "groups": "attribute group n small",
    "explanation_groups": "attribute group explainer metric n mean ci_low ci_high",
    "importance": "explainer feature share",
}


class Scores(NamedTuple):
    """One explainer's scores on one metric. NaN is undefined."""

    samples: np.ndarray
    values: np.ndarray
    clusters: np.ndarray | None = None

    def less(self, other: Scores) -> Scores:
        """The differences on the samples that both have."""
        if self.samples is other.samples:
            return self._replace(values=self.values - other.values)
        places = pd.Index(other.samples).get_indexer(self.samples)
        both = places >= 0
        clusters = None if self.clusters is None else self.clusters[both]
        return Scores(self.samples[both], self.values[both] - other.values[places[both]], clusters)

    def mean(self, bounds: tuple[float, float] = (-math.inf, math.inf)) -> Mean:
        return mean_of(self.values, self.clusters, bounds)


@dataclass
class Picture:
    """What it takes to draw one sample."""

    inputs: np.ndarray
    maps: dict[str, np.ndarray]
    """Explainer to its relevance for each position."""
    mask: np.ndarray | None
    labels: list[str]
    """The names of a table's features, or the tokens."""


@dataclass(repr=False, eq=False)
class Results:
    """An evaluation's scores and tables. It shows as the report in a notebook, and as a table in a terminal."""

    record: Row
    """The content of `summary.json`."""
    scores: dict[tuple[str, str], Scores]
    """(explainer, metric) to the per-sample scores."""
    pictures: dict[str, list[Picture] | bytes] = field(default_factory=dict)
    """A heatmap's file name to its pictures, one for each input, or to the PNG once it is drawn."""

    @property
    def metrics(self) -> dict[str, float]:
        """The flat dict that is logged to MLflow. An undefined value has no key."""
        return dict(self.record["metrics"])

    @property
    def partial(self) -> str | None:
        """Why the work stopped early, or None if it is whole."""
        return self.record["partial"]

    @cached_property
    def samples(self) -> pd.DataFrame:
        """`sample`, `explainer`, `metric`, `value`: a row for each score."""
        if not self.scores:
            return pd.DataFrame(columns=["sample", "explainer", "metric", "value"])
        owner = np.repeat(np.arange(len(self.scores)), [len(scores.values) for scores in self.scores.values()])
        explainers, metrics = (pd.Series(names).array.take(owner) for names in zip(*self.scores))
        samples, values, _ = zip(*self.scores.values())
        columns = {"sample": np.concatenate(samples), "explainer": explainers, "metric": metrics}
        return pd.DataFrame(columns | {"value": np.concatenate(values)})

    @property
    def summary(self) -> pd.DataFrame:
        """Each explainer's mean on each metric, its 95% interval, and the verdict against the random control."""
        return self._table("summary")

    @property
    def skipped(self) -> pd.DataFrame:
        """What was not computed, why, and how to enable it."""
        return self._table("skipped")

    @property
    def fairness(self) -> pd.DataFrame:
        """Each attribute's gaps, with 95% intervals and p-values."""
        return self._table("fairness")

    @property
    def groups(self) -> pd.DataFrame:
        """Each group's rates, with 95% intervals and signed gaps to the privileged group."""
        return self._table("groups")

    @property
    def explanation_groups(self) -> pd.DataFrame:
        """Each explanation metric by group."""
        return self._table("explanation_groups")

    @property
    def importance(self) -> pd.DataFrame:
        """For a table, each feature's mean share of the absolute attribution."""
        return self._table("importance")

    def versus(self, explainer: str) -> pd.DataFrame:
        """That explainer less each other one, paired on the samples where both are defined."""
        graded = dict.fromkeys(name for name, _ in self.scores)
        if explainer not in graded:
            raise unknown("explainer", explainer, graded)
        rows = [
            (explainer, other, metric, *self.scores[explainer, metric].less(scores).mean())
            for (other, metric), scores in self.scores.items()
            if other != explainer and (explainer, metric) in self.scores
        ]
        columns = ["explainer", "other", "metric", "n", "difference", "ci_low", "ci_high", "p_value"]
        table = pd.DataFrame(rows, columns=columns)
        table["p_value"] = holm(list(table["p_value"]))
        table["verdict"] = [
            verdict(oriented(row.difference, self.record["about"][row.metric]["better"]), row.p_value)
            for row in table.itertuples()
        ]
        return table

    def _table(self, name: str) -> pd.DataFrame:
        rows = self.record[name]
        columns = dict.fromkeys([*_COLUMNS[name].split(), *(column for row in rows for column in row)])
        filled = [{column: math.nan if cell is None else cell for column, cell in row.items()} for row in rows]
        return pd.DataFrame(filled, columns=list(columns))

    def __repr__(self) -> str:
        from mlflow_xai.report.terminal import table

        return table(self)

    def _repr_html_(self) -> str:
        from mlflow_xai.report.page import framed, report

        return framed(report(self))


def plain(value: Any) -> Any:
    """The value in the types of strict JSON. What is not finite becomes None."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, str):
        return str(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, dict):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return f"<{getattr(value, '__qualname__', type(value).__qualname__)}>" if callable(value) else str(value)


def digest(value: Any) -> str:
    """What is stored in place of an array, a list or a mapping. An array and its list have the same one."""
    try:
        content = np.asarray(value, dtype=float).tobytes()
    except TypeError, ValueError, RuntimeError:
        content = json.dumps(plain(value)).encode()
    return f"sha256:{hashlib.sha256(content).hexdigest()[:32]}"
