"""What an evaluation found."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from pydantic import TypeAdapter

from mlflow_xai.core.findings import Finding
from mlflow_xai.core.picture import Picture
from mlflow_xai.core.statistics import Mean, mean_of

if TYPE_CHECKING:
    from mlflow_xai.engine.context import Context

FORMAT_VERSION = 2
PROBLEMS = "xai/headline/problems"
RANDOM = "random"
"""The name of the control that explainers must beat."""
type Row = dict[str, Any]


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


@dataclass(frozen=True)
class DataInfo:
    name: str | None
    digest: str
    parts: dict[str, str]
    """The digest of the inputs, of the labels, and of each other part."""
    rows: int
    columns: str | list[str] | None
    """A digest of a table's column names. Format version 1 has the names, if they were given."""
    explained: int
    kind: str | None
    positive_class: Any
    roles: dict[str, str] | None = None
    """Each input of the model, and each code within one, to "continuous", "code" or "fixed"."""


@dataclass(frozen=True)
class RunInfo:
    """What is known of a run apart from its analyses."""

    partial: str | None
    notes: list[str]
    data: DataInfo
    versions: dict[str, str]
    options: Row
    """As `config.yaml` has them."""
    skipped: list[Row]
    model: str | None = None
    """The name of the model's class."""

    @property
    def metric_prefix(self) -> str:
        return self.options["metric_prefix"]


@dataclass(frozen=True)
class Section:
    """A part of the report. All of its text is shown as text."""

    title: str
    text: str = ""
    captions: dict[str, str] = field(default_factory=dict)
    """The names of the analysis's `images` and `figures` to show, each with its caption."""
    table: list[Row] = field(default_factory=list)


class Measure(NamedTuple):
    """A figure with a better direction and a 95% interval, so that a comparison can judge its change."""

    about: str
    """What it says of the model, as in "better in accuracy"."""
    better: Literal["higher", "lower"]
    value: float
    ci_low: float
    ci_high: float


@dataclass(frozen=True)
class Analysis:
    """The answer to one question.

    A subclass is a frozen dataclass. Each field is stored in `summary.json` under its own name, with None for NaN,
    and is checked against its type when it is read. Each has a default, so that an instance with no arguments stands
    for "not run", which is also what an older run gives.
    """

    position: ClassVar[int] = 100
    """Lower ones run first."""
    tables: ClassVar[tuple[tuple[str, str], ...]] = ()
    """The fields that `Results` offers as DataFrames, each with the names of its first columns."""

    images: dict[str, bytes] = field(default_factory=dict, kw_only=True, repr=False)
    """PNG files by name, which are stored among the figures."""

    @classmethod
    def run(cls, context: Context) -> Self:
        raise NotImplementedError

    def metrics(self, results: Results) -> Mapping[str, float | None]:
        """Its keys, without `metric_prefix`. None is undefined."""
        return {}

    def findings(self, results: Results) -> Iterable[Finding]:
        """Derived from what is stored, so that old runs get them too. What was not checked is a finding as well."""
        return ()

    def measures(self, results: Results) -> Mapping[str, Measure]:
        """Those of its keys that have a better direction, by key. A name that is no key serves `deciding` alone."""
        return {}

    def deciding(self, finding: Finding) -> Iterable[str] | None:
        """The measures whose change shows that this problem came or went. By default all do."""
        return None

    def section(self, results: Results) -> Section | None:
        return None

    @property
    def figures(self) -> dict[str, bytes]:
        """More PNG files, which follow from what is stored, and are drawn only when they are wanted."""
        return {}

    def stored(self) -> Row:
        return plain({each.name: getattr(self, each.name) for each in fields(self) if each.name != "images"})

    @classmethod
    def read(cls, record: Row, images: dict[str, bytes]) -> Self:
        return typed(cls, record | {"images": images})


@dataclass(repr=False, eq=False)
class Results:
    """The set of a run's analyses. `results[Fairness]` gives the one of that class."""

    run: RunInfo
    analyses: list[Analysis]
    scores: dict[tuple[str, str], Scores]
    """(explainer, metric) to the per-sample scores."""
    pictures: dict[str, list[Picture] | bytes] = field(default_factory=dict)
    """A heatmap's file name to its pictures, one for each input, or to the PNG once it is drawn."""
    logged: dict[str, float] | None = None
    """A stored run keeps the metrics that it logged, whatever a later version would make of it."""

    def __getitem__[A: Analysis](self, kind: type[A]) -> A:
        return next((analysis for analysis in self.analyses if isinstance(analysis, kind)), None) or kind()

    @property
    def metrics(self) -> dict[str, float]:
        """The flat dict that is logged to MLflow. An undefined value has no key."""
        if self.logged is not None:
            return dict(self.logged)
        found = {name: value for analysis in self.analyses for name, value in analysis.metrics(self).items()}
        levels = [finding.level for finding in self.ranked_findings]
        # A run that was cut short, or checked nothing, must not pass a gate on the count.
        if not self.partial and set(levels) - {"unchecked"}:
            found[PROBLEMS] = float(levels.count("problem"))
        return {self.run.metric_prefix + name: value for name, value in found.items() if value is not None}

    @cached_property
    def ranked_findings(self) -> list[Finding]:
        """All analyses' findings, worst first. A problem that `accept` lists is ok, and says that it was accepted."""
        accepted = {(entry["topic"], entry["subject"]) for entry in self.run.options.get("accept", ())}
        found = [
            replace(finding, level="ok", evidence=f"Listed in `accept`. {finding.evidence}", accepted=True)
            if finding.level == "problem" and (finding.topic, finding.subject) in accepted
            else finding
            for analysis in self.analyses
            for finding in analysis.findings(self)
        ]
        return sorted(found, key=Finding.rank)

    @property
    def partial(self) -> str | None:
        """Why the work stopped early, or None if it is whole."""
        return self.run.partial

    @cached_property
    def record(self) -> Row:
        """The content of `summary.json`."""
        record = {"format_version": FORMAT_VERSION} | asdict(self.run) | {"metrics": self.metrics}
        record["images"] = {type(each).__name__: list(each.images) for each in self.analyses if each.images}
        return record | {name: value for each in self.analyses for name, value in each.stored().items()}


_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def typed[T](kind: type[T], record: Row) -> T:
    """The dataclass of that kind, from those entries of the record that it has fields for."""
    return _adapter(kind).validate_python(record)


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
    if is_dataclass(type(value)) and not callable(value):
        return {each.name: plain(getattr(value, each.name)) for each in fields(value)}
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
