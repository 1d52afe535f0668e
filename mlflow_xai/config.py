"""The options: one model for `evaluator_config`, `evaluate`, YAML files and the command line."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from mlflow_xai.core.errors import InputError, unknown, without_passwords
from mlflow_xai.core.findings import TOPICS
from mlflow_xai.core.overlap import DEFAULT_POOLING, POOLINGS

_NAMING = {"classes", "target", "favorable_label", "privileged", "features", "categorical", "output", "metric_prefix"}
_NAMING |= {"inputs", "targets", "predictions", "masks", "boxes", "sensitive", "weights", "clusters", "ids"}
_NAMING |= {"intersect", "slice_by", "accept", "show"}
"""The options that hold names of classes, groups or columns."""


@dataclass(frozen=True, repr=False)
class Ambiguous:
    """A word such as 010, 1.10 or no, which YAML reads as 8, 1.1 or False. In a name, the word is meant."""

    text: str
    value: Any

    def __repr__(self) -> str:
        return self.text


def _settled(given: Any, as_text: bool) -> Any:
    if type(given) is dict:
        return {_settled(key, True): _settled(value, as_text) for key, value in given.items()}
    if type(given) is list:
        return [_settled(value, as_text) for value in given]
    return (given.text if as_text else given.value) if isinstance(given, Ambiguous) else given


def _listed(value: Any) -> Any:
    """One value stands for a list of one, and an array for the list of its values."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [value] if isinstance(value, str | int | float) else value


def _by_name(value: Any) -> Any:
    """Names, callables and mappings, alone or in a list, as one mapping from name to parameters or callable."""
    if value is None:
        return None
    merged: dict[Any, Any] = {}
    entries: dict[Any, Any]
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, Mapping):
            entries = {name: {} if given is None else given for name, given in item.items()}
        elif callable(item):
            entries = {getattr(item, "__name__", type(item).__name__).strip("<>"): item}
        elif isinstance(item, str):
            entries = {item: {}}
        else:
            raise ValueError("give a list of names, or a mapping from name to parameters")
        for name, given in entries.items():
            if merged.setdefault(name, given) is not given and merged[name] != given:
                raise ValueError(f"{name!r} is given twice; give each its own label")
    return merged


def _accepted(value: Any) -> list[dict[str, Any]]:
    """Topics mapped to their subjects, pairs of both, or rows of the findings, as one list of such rows."""
    value = value.to_dict("records") if hasattr(value, "columns") else value
    pairs = []
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, Mapping) and {"topic", "subject"} <= item.keys():
            pairs.append((item["topic"], item["subject"]))
        elif isinstance(item, Mapping) and "topic" not in item:
            pairs += [(topic, subject) for topic, subjects in item.items() for subject in _listed(subjects) or [None]]
        elif isinstance(item, list | tuple) and len(item) == 2:
            pairs.append((item[0], item[1]))
        elif isinstance(item, str) and ":" in item:
            pairs.append((item.partition(":")[0].strip(), item.partition(":")[2].strip()))
        else:
            raise ValueError("give each finding's topic and subject, as in {'fairness': ['sex=f']}")
    for topic, _ in pairs:
        if topic not in TOPICS:
            raise unknown("topic", topic, TOPICS)
    return [{"topic": topic, "subject": subject} for topic, subject in pairs]


def by_column(baseline: Any) -> Any:
    """A Series or a DataFrame as a mapping, so that its names are kept wherever it is stored."""
    if hasattr(baseline, "columns"):
        return baseline.to_dict("list")
    return baseline.to_dict() if hasattr(baseline, "to_dict") else baseline


Names = Annotated[list[str], BeforeValidator(_listed)]
Values = Annotated[list[Any], BeforeValidator(_listed)]
Numbers = Annotated[list[float], BeforeValidator(_listed)]
Side = Annotated[int, Field(ge=1, le=8192)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class ImageOptions(_Strict):
    size: Side | tuple[Side, Side] | None = None
    crop: Side | tuple[Side, Side] | None = None
    mean: Numbers = [0.0]
    std: Annotated[list[Annotated[float, Field(gt=0)]], BeforeValidator(_listed)] = [1.0]
    transform: Callable[..., Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_function_stands_alone(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and callable(given.get("transform")) and len(given) > 1:
            raise ValueError("a function does all the preprocessing, so give it alone")
        return {"transform": given} if callable(given) else given


class Options(_Strict):
    """Every option. `docs/options.md` says what each means."""

    explainers: Annotated[dict[str, Any] | None, BeforeValidator(_by_name)] = None
    metrics: Annotated[dict[str, dict[str, Any]] | None, BeforeValidator(_by_name)] = None
    controls: bool = True

    task: Literal["classification", "regression", "multilabel"] = "classification"
    classes: Values | None = None
    threshold: float = Field(default=0.5, gt=0, lt=1)
    target: Any = "predicted"
    output: str | Callable[[Any], Any] | None = None

    baseline: Any = "mean"
    background: Any = None
    pooling: str = DEFAULT_POOLING
    relevance: Literal["signed", "abs", "positive"] = "signed"
    patch: Side | None = None
    features: dict[str, Values] = {}
    categorical: Values = []
    fixed: Values | None = None
    max_samples: Annotated[int, Field(ge=1)] | Literal["auto"] | None = "auto"

    inputs: Names | None = None
    targets: str | None = None
    predictions: str | None = None
    masks: str | None = None
    boxes: str | None = None
    sensitive: Names = []
    weights: str | None = None
    clusters: str | None = None
    ids: str | None = None
    image: ImageOptions | None = None
    mask_values: Numbers | None = None
    channels_last: bool | None = None

    privileged: dict[str, Any] = {}
    favorable_label: Any = None
    min_group_size: int = Field(default=30, ge=1)
    bins: dict[str, Numbers] = {}
    intersect: list[Names] = []
    slice_by: str | None = None
    accept: Annotated[list[dict[str, str]], BeforeValidator(_accepted)] = []

    seed: int = Field(default=0, ge=0)
    batch_size: int | None = Field(default=None, ge=1)
    device: Annotated[str | None, BeforeValidator(lambda value: value and str(value))] = None
    precision: Literal["float32", "tf32", "bfloat16", "float16"] = "float32"
    heatmaps: int = Field(default=12, ge=0, le=1000)
    show: Annotated[Names, Field(max_length=1000)] = []
    progress: bool = True
    metric_prefix: str = Field(default="", pattern=r"^([\w\-][\w.\- ]*/?)*$", max_length=40)
    step: int | None = Field(default=None, ge=0)
    time_budget: float | None = Field(default=None, gt=0)
    cache_dir: Path | None = None
    workers: int | None = Field(default=None, ge=1)
    ray_address: str | None = None

    @property
    def attributes(self) -> list[str]:
        """Every column that forms groups."""
        crossed = [name for names in self.intersect for name in names]
        return list(dict.fromkeys([*self.sensitive, *crossed, *([self.slice_by] if self.slice_by else [])]))

    @field_validator("intersect", mode="before")
    @classmethod
    def _one_crossing_or_several(cls, value: Any) -> Any:
        return [value] if value and all(isinstance(name, str) for name in value) else value

    @field_validator("baseline")
    @classmethod
    def _pandas_as_a_mapping(cls, value: Any) -> Any:
        return by_column(value)

    @field_validator("background")
    @classmethod
    def _rows_or_their_number(cls, value: Any) -> Any:
        if isinstance(value, bool | float) or (isinstance(value, int) and value < 1):
            raise ValueError("give reference rows, a file of them, or how many to draw from the data")
        return value

    @field_validator("pooling")
    @classmethod
    def _known_pooling(cls, value: str) -> str:
        if value != "all" and value not in POOLINGS:
            raise unknown("pooling", value, [*POOLINGS, "all"])
        return value


def parse(given: Mapping[str, Any]) -> Options:
    """The options, checked. None stands for the default, except in `max_samples`, where it means every row."""
    for name in given:
        if name not in Options.model_fields:
            raise unknown("option", name, Options.model_fields)
    given = {name: _settled(value, name in _NAMING) for name, value in given.items()}
    try:
        return Options(**{name: value for name, value in given.items() if value is not None or name == "max_samples"})
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] == "extra_forbidden":
            raise unknown("key of `image`", problem["loc"][-1], ImageOptions.model_fields) from None
        cause = problem["msg"].removeprefix("Value error, ").rstrip(".")
        shown = without_passwords(repr(problem["input"]))
        raise InputError(f"Option `{problem['loc'][0]}` cannot be {shown:.80}: {cause}.") from None
