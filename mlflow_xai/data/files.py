"""The command line's files: a table or an .npz archive of arrays, and a YAML config. Nothing is unpickled."""

import csv
import io
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, first_line, listing, unknown
from mlflow_xai.data.images import is_path
from mlflow_xai.data.samples import COLUMN_OPTIONS, Samples, gather

MOST_CONFIG_BYTES = 2**24
MOST_CONFIG_DEPTH = 16
MOST_CONFIG_VALUES = 2_000_000
_SEPARATORS = ",;\t|"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


def read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"The config file {path} does not exist.")
    if path.stat().st_size > MOST_CONFIG_BYTES:
        raise InputError(f"{path} is larger than a config may be, {MOST_CONFIG_BYTES >> 20} MiB.")
    options = parse_yaml(read_text(path), str(path)) or {}
    if not isinstance(options, dict):
        raise InputError(f"{path} must hold one `option: value` on each line.")
    return options["xai"] if list(options) == ["xai"] and isinstance(options["xai"], dict) else options


def parse_yaml(text: str, where: str) -> Any:
    """Plain YAML values. Tags that build objects, keys given twice and runaway nesting or aliases are refused."""
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MOST_CONFIG_DEPTH:
                raise InputError(f"{where} is nested more than {MOST_CONFIG_DEPTH} levels deep.")
        waiting, seen = [yaml.compose(text, yaml.SafeLoader)], 0
        while waiting:
            node = waiting.pop()
            if (seen := seen + 1) + len(waiting) > MOST_CONFIG_VALUES:
                raise InputError(f"{where} expands to more than {MOST_CONFIG_VALUES:,} values.")
            if isinstance(node, yaml.MappingNode):
                names = [str(key.value) for key, _ in node.value]
                if len(set(names)) < len(names):
                    raise InputError(f"{where} gives a key twice among {listing(names)}. Keep one.")
                waiting += [value for _, value in node.value]
            elif isinstance(node, yaml.SequenceNode):
                waiting += node.value
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise InputError(f"{where} is not plain YAML: {' '.join(str(error).split())}") from None


def read_data(path: Path, options: Options) -> Samples:
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError(f"The data file {path} does not exist.")
    if suffix == ".npz":
        return _archive(path, options)
    if suffix not in (".csv", ".tsv", ".txt", ".parquet"):
        raise InputError(f"{path} is not a .csv, .tsv, .parquet or .npz file. Save the data as one of those.")
    try:
        frame = pd.read_parquet(path) if suffix == ".parquet" else _delimited(path)
    except (csv.Error, pd.errors.ParserError, pd.errors.EmptyDataError, OSError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{path} cannot be read as a table ({first_line(error)}).") from None
    for name, column in frame.items():
        if is_path(next(iter(column.dropna()), None)):
            frame[name] = column.map(lambda file: str(path.parent / file), na_action="ignore")
    return gather(frame, name=path.name)


def _delimited(path: Path) -> pd.DataFrame:
    text = read_text(path)
    lines = [line for line in text[: 2**20].splitlines()[:100] if line.strip(_SEPARATORS + ' "')]
    if not lines:
        raise InputError(f"{path} is empty.")
    separator = max(_SEPARATORS, key=lambda mark: len(next(csv.reader(lines[:1], delimiter=mark))))
    header, *rows = csv.reader(lines, delimiter=separator)
    names = [name.strip() for name in header if name.strip()]
    if len(names) < 2 and any(len(row) > 1 or any(mark in "".join(row) for mark in ";\t|") for row in rows[:5]):
        raise InputError(f"{path} starts with {lines[0]!r:.80}, which is no header. Remove the lines above the header.")
    if len(set(names)) < len(names):
        raise InputError(f"The header of {path} names a column twice: {listing(names)}. Is its first line the header?")
    # Only an empty cell is missing, since "None" and "NA" are names of groups too.
    frame = pd.read_csv(
        io.StringIO(text[text.index(lines[0]) :]),
        sep=separator,
        quoting=csv.QUOTE_NONE if path.suffix.lower() == ".tsv" and '\t"' not in lines[0] else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        keep_default_na=False,
        dtype=str,
        header=None,
    )
    frame = frame.apply(lambda column: column.str.strip()).replace("", None).dropna(how="all")
    titles, frame = frame.iloc[0], frame.iloc[1:].reset_index(drop=True)
    for place in titles.index[titles.isna()]:
        if place and frame[place].notna().any():
            raise InputError(f"Column {place + 1} of {path} has values but no name. Name it in the header.")
    # What has no name is a row index that was saved along, or a separator at the end of each line.
    frame = frame[titles.dropna().index].set_axis(list(titles.dropna()), axis=1)
    if len(frame) and (frame == frame.columns.to_numpy()).all(axis=1).any():
        raise InputError(f"{path} repeats its header among the rows. Remove the repeat.")
    return frame.apply(_typed)


def _typed(column: pd.Series) -> pd.Series:
    """Numbers or truth values if every cell is one, else the text."""
    present = column.notna()
    truth = column.str.lower().map({"true": True, "false": False})
    for converted in (pd.to_numeric(column, errors="coerce"), truth):
        if converted[present].notna().all():
            return converted
    return column


def _archive(path: Path, options: Options) -> Samples:
    """Arrays named as the arguments of `dataset` are, with `sensitive/<name>` and `attributions/<name>`."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, MemoryError) as error:
        raise InputError(
            f"{path} cannot be read as plain arrays ({first_line(error)}). Objects are never unpickled: save "
            "numbers and strings with numpy.savez."
        ) from None

    def take(name: str) -> np.ndarray:
        if name not in arrays:
            raise unknown(f"array in {path.name}", name, arrays)
        return arrays[name]

    def under(folder: str) -> dict[str, np.ndarray]:
        return {name.split("/", 1)[1]: values for name, values in arrays.items() if name.startswith(f"{folder}/")}

    parts = {role: take(name) if (name := getattr(options, role)) else arrays.get(role) for role in COLUMN_OPTIONS}
    columns = arrays.get("feature_names")
    named = [name for name in options.sensitive if name in arrays]
    inputs = tuple(map(take, options.inputs)) if options.inputs and columns is None else arrays.get("inputs")
    if inputs is None and parts["predictions"] is None and not under("attributions"):
        raise InputError(f"{path} holds {listing(arrays)}, but no `inputs`. Name the array with the `inputs` option.")
    sensitive = under("sensitive") | {name: arrays[name] for name in named}
    return gather(
        inputs, sensitive=sensitive, attributions=under("attributions"), feature_names=columns, name=path.name, **parts
    )
