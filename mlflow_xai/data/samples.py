"""A data set: inputs, and all else that is known of each row."""

import hashlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL.Image import Image
from scipy import sparse
from torch.utils.data import DataLoader, Dataset

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, listing, unknown
from mlflow_xai.core.isolation import kept_generators
from mlflow_xai.data.images import ImageFiles, is_path, read_folder
from mlflow_xai.data.masks import Boxes, Masks
from mlflow_xai.data.names import tidy
from mlflow_xai.data.sources import Array, Several, Source, Table, TorchRows, as_array
from mlflow_xai.data.texts import Texts, as_pair, pairs_of

COLUMN_OPTIONS = ("targets", "predictions", "masks", "boxes", "weights", "clusters", "ids")


@dataclass(frozen=True)
class Samples:
    size: int
    inputs: Source | None
    targets: np.ndarray | None
    masks: Masks | None
    sensitive: dict[str, pd.Categorical]
    attributions: dict[str, Source]
    predictions: np.ndarray | None
    weights: np.ndarray | None
    clusters: np.ndarray | None
    """Codes from 0."""
    ids: np.ndarray | None
    feature_names: list[str] | None
    name: str | None
    headers: dict[str, list[Any]]
    """The column names of targets or predictions that came as a DataFrame."""
    written: dict[str, pd.Series] = field(default_factory=dict)
    """The text of a file's columns that are numbers to the model, but codes such as 07 as names of groups or rows."""

    @cached_property
    def digests(self) -> dict[str, str]:
        """A digest of each part that is there."""
        names = ("inputs", *map(_field_of, COLUMN_OPTIONS))
        parts = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        parts |= {f"sensitive/{name}": groups for name, groups in self.sensitive.items()}
        parts |= {f"attributions/{name}": maps for name, maps in self.attributions.items()}
        with kept_generators():
            return {name: _digest(part)[:32] for name, part in parts.items()}

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr((sorted(self.digests.items()), self.feature_names)).encode()).hexdigest()[:32]

    @property
    def frame(self) -> pd.DataFrame | None:
        """The inputs with their column names, if they are a table in memory."""
        if isinstance(self.inputs, Array) and self.inputs.array.ndim == 2:
            names = self.feature_names or column_names(self.inputs.array.shape[1])
            return pd.DataFrame(self.inputs.array, columns=names, copy=False)
        return self.inputs.frame if isinstance(self.inputs, Table) else None

    @property
    def columns(self) -> list[str] | None:
        """The names that the user has given to the inputs' columns."""
        return self.feature_names or (list(self.inputs.frame.columns) if isinstance(self.inputs, Table) else None)


def _field_of(role: str) -> str:
    return "masks" if role == "boxes" else role


def column_names(count: int) -> list[str]:
    return [f"feature_{position}" for position in range(count)]


def gather(
    inputs: Any = None,
    targets: Any = None,
    *,
    masks: Any = None,
    boxes: Any = None,
    sensitive: Any = None,
    attributions: Any = None,
    predictions: Any = None,
    weights: Any = None,
    clusters: Any = None,
    ids: Any = None,
    feature_names: Any = None,
    name: str | None = None,
) -> Samples:
    """The parts, checked against each other."""
    given = {"targets": targets, "predictions": predictions}
    headers = {part: list(values.columns) for part, values in given.items() if isinstance(values, pd.DataFrame)}
    given |= {"inputs": inputs, "masks": masks, "boxes": boxes, "weights": weights, "clusters": clusters, "ids": ids}
    _check_row_order(given | {"sensitive": sensitive, "attributions": attributions})
    if boxes is not None and (masks is not None or inputs is None):
        raise InputError("`boxes` serve as the masks of images. Give `inputs` with them, and no `masks`.")
    with kept_generators():
        if isinstance(inputs, str | Path):
            inputs, folders = read_folder(Path(inputs))
            targets = folders if targets is None else targets
        source = inputs if inputs is None or isinstance(inputs, Source) else _source(inputs)
        if targets is None and isinstance(source, TorchRows):
            targets = source.labels()
    if isinstance(sensitive, pd.Series) and sensitive.name is not None:
        sensitive = sensitive.to_frame()
    groups = {key: _categories(values, f"sensitive[{key!r}]") for key, values in _named(sensitive, "sensitive").items()}
    maps = {
        key: _source(values, f"The attributions {key!r}")
        for key, values in _named(attributions, "attributions").items()
    }
    labels, guesses = _vector(targets, "targets"), _vector(predictions, "predictions")
    weights = None if weights is None else as_array(_vector(weights, "weights"), "`weights`").astype(float)
    units = None if clusters is None else _categories(_vector(clusters, "clusters"), "clusters").codes.astype(np.int64)
    ids = _vector(ids, "ids")

    parts = {"inputs": source, "targets": labels, "predictions": guesses, "weights": weights, "clusters": units}
    parts |= {"ids": ids} | {f"sensitive[{k!r}]": v for k, v in groups.items()}
    parts |= {f"attributions[{k!r}]": v for k, v in maps.items()}
    size = _common_length({part: len(values) for part, values in parts.items() if values is not None})
    where = Boxes(boxes, size) if boxes is not None else None if masks is None else Masks(masks, size)
    if where is not None:
        _common_length({"the data": size, "masks" if boxes is None else "boxes": len(where)})
    if weights is not None and not (weights.ndim == 1 and (weights >= 0).all() and 0 < weights.sum() < np.inf):
        raise InputError("`weights` must be one finite number for each row, none negative and not all zero.")
    if ids is not None:
        ids = ids if ids.dtype.kind in "iu" else ids.astype(str).astype(object)
        if ids.ndim > 1 or pd.Index(ids).has_duplicates:
            raise InputError("`ids` must hold one value for each row, none twice. For related rows, use `clusters`.")
    names = None if feature_names is None else [str(column) for column in feature_names]
    return Samples(size, source, labels, where, groups, maps, guesses, weights, units, ids, names, name, headers)


def with_columns(samples: Samples, options: Options) -> Samples:
    """The samples, with the columns that the options name taken out of the table and put to their use."""
    wanted = [name for name in options.attributes if name not in samples.sensitive]
    roles = {role: getattr(options, role) for role in COLUMN_OPTIONS if getattr(options, role) is not None}
    frame = samples.frame if wanted or roles or options.inputs else None
    known = [] if frame is None else list(frame.columns)
    asked = {tidy(name): name for name in [*wanted, *roles.values(), *(options.inputs or [])] if name not in known}
    written = {asked.get(tidy(name), name): text for name, text in samples.written.items()}
    known = [asked.get(tidy(name), name) for name in known]
    # The options may name an archive's arrays, or the columns that `dataset` has taken out already.
    roles = {
        role: column for role, column in roles.items() if column in known or getattr(samples, _field_of(role)) is None
    }
    for column in [*wanted, *roles.values(), *(options.inputs or [] if frame is not None else [])]:
        if column not in known:
            raise InputError(
                f"{unknown('column', column, [*known, *samples.sensitive])} MLflow's `feature_names` drops the columns "
                "that it does not list; the `inputs` option keeps them."
            )
    if frame is None:
        return replace(samples, inputs=_unboxed(samples.inputs)) if isinstance(samples.inputs, Table) else samples
    frame = frame.set_axis(known, axis=1)
    rest = frame[options.inputs] if options.inputs else frame.drop(columns=[*wanted, *roles.values()])
    taken = gather(
        rest if len(rest.columns) else None,
        sensitive={name: written.get(name, frame[name]) for name in wanted},
        **{
            role: written[column] if column in written and role in ("clusters", "ids") else frame[column]
            for role, column in roles.items()
        },
    )
    changes: dict[str, Any] = {name: getattr(taken, name) for name in map(_field_of, roles)} | {
        "inputs": _unboxed(taken.inputs)
    }
    return replace(
        samples, **changes, sensitive=samples.sensitive | taken.sensitive, feature_names=None, written=written
    )


def _unboxed(source: Source | None) -> Source | None:
    """A table whose one column holds paths, texts or arrays is those."""
    if isinstance(source, Table) and source.frame.shape[1] == 1:
        column = source.frame.iloc[:, 0]
        return _source(column) if isinstance(column.iloc[0], str | Path | np.ndarray | list | tuple | dict) else source
    return source


def _source(inputs: Any, what: str = "The inputs", axes: int = 2) -> Source:
    inputs = inputs.toarray() if sparse.issparse(inputs) else inputs
    if isinstance(inputs, tuple) and inputs and not isinstance(inputs[0], str | Path):
        return (
            Several([_source(part, what, axes=1) for part in inputs]) if len(inputs) > 1 else _source(inputs[0], what)
        )
    if isinstance(inputs, Mapping) and inputs:
        return Several(
            [_source(part, f"{what} {key!r}", axes=1) for key, part in inputs.items()], list(map(str, inputs))
        )
    if isinstance(inputs, Dataset | DataLoader):
        return TorchRows(inputs)
    if isinstance(inputs, str | Path | Mapping) or not hasattr(inputs, "__len__"):
        raise InputError(
            f"{what} cannot be a {type(inputs).__name__}. Give an array, a DataFrame, a torch Dataset, a list of "
            "image paths or of texts, or a tuple or a dict for a model of several inputs."
        )
    if not len(inputs):
        raise InputError("The data set is empty. Give one row or more.")
    if isinstance(inputs, pd.DataFrame):
        return Table(inputs)
    first = next(iter(inputs))
    if as_pair(first):
        return pairs_of(inputs)
    if isinstance(first, Image | Mapping):
        raise InputError(f"{what} hold {type(first).__name__} objects. Give image paths, an array or a DataFrame.")
    if not isinstance(first, str | Path):
        return Array(inputs, what, axes)
    for row, value in enumerate(inputs):
        if not isinstance(value, str | Path):
            raise InputError(f"Row {row} of the inputs is {value!r}, where the others are paths or texts. Remove it.")
    return ImageFiles([Path(path).absolute() for path in inputs]) if is_path(first) else Texts(list(map(str, inputs)))


def _check_row_order(parts: dict[str, Any]) -> None:
    """Rows are matched by position, which is a mistake where pandas objects have the same labels in another order."""
    indexes = [
        (what, values.index)
        for what, part in parts.items()
        for values in (part.values() if isinstance(part, Mapping) else part if isinstance(part, tuple) else [part])
        if isinstance(values, pd.Series | pd.DataFrame)
    ]
    for (first, ours), (second, theirs) in itertools.combinations(indexes, 2):
        alike = (len(ours), ours.nlevels) == (len(theirs), theirs.nlevels)
        if alike and not ours.equals(theirs) and ours.isin(theirs).all() and theirs.isin(ours).all():
            raise InputError(
                f"`{first}` and `{second}` have the same row labels in another order. Align them with .loc, or pass "
                ".to_numpy() to match them by position."
            )


def _named(given: Any, what: str) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping | pd.DataFrame):
        raise InputError(f"`{what}` must map each name to its values, as in {what}={{'name': values}}.")
    named = {str(name): values for name, values in given.items()}
    if len(named) < len(given.keys()):
        raise InputError(f"`{what}` has two entries of one name among {listing(given.keys())}. Rename one.")
    return named


def _vector(values: Any, what: str) -> np.ndarray | None:
    """A value or a row of values for each sample, none of them missing."""
    if values is None:
        return None
    array = as_array(values, what) if isinstance(values, torch.Tensor) else np.asarray(values)
    if array.ndim == 0:
        raise InputError(f"`{what}` must hold a value for each row, but is {values!r}.")
    if array.dtype == object and len(array) and np.ndim(array.flat[0]):
        array = as_array(array, f"`{what}`")
    array = array[:, 0] if array.shape[1:] == (1,) else array
    missing = ~np.isfinite(array) if array.dtype.kind == "f" else pd.isna(array)
    if missing.any():
        rows = np.unique(missing.nonzero()[0])
        raise InputError(f"`{what}` is missing (NaN) or infinite in rows {listing(rows)}. Fill those in or drop them.")
    return pd.Series(array).infer_objects().to_numpy() if array.dtype == object and array.ndim == 1 else array


def _categories(values: Any, what: str) -> pd.Categorical:
    values = as_array(values, what) if isinstance(values, torch.Tensor) else values
    if isinstance(values, str) or getattr(values, "ndim", 1) != 1:
        raise InputError(f"`{what}` must hold one value for each row.")
    if isinstance(getattr(values, "dtype", None), pd.CategoricalDtype):
        return pd.Categorical(values).remove_unused_categories()
    return pd.Categorical(values)


def _common_length(lengths: dict[str, int]) -> int:
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"{part} has {length}" for part, length in lengths.items())
        raise InputError(f"The lengths disagree: {counts} rows. Give each one entry for each sample.")
    if not any(lengths.values()):
        raise InputError("The data set is empty. Give one row or more of inputs, attributions or predictions.")
    return next(iter(lengths.values()))


def _digest(part: Any) -> str:
    if isinstance(part, Source | Masks):
        return part.digest()
    if isinstance(part, pd.Categorical):
        return hashlib.sha256(repr(part.categories.tolist()).encode() + part.codes.tobytes()).hexdigest()
    numbers = part if part.dtype.kind in "biuf" else pd.util.hash_array(part.astype(object).ravel())
    return hashlib.sha256(np.ascontiguousarray(numbers).data).hexdigest()
