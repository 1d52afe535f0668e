"""The command line's files: a table, an .npz archive or a folder of images, and a YAML config. Nothing is unpickled."""

import csv
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from mlflow_xai.config import Ambiguous, Options
from mlflow_xai.core.errors import InputError, first_line, listing, unknown
from mlflow_xai.data.images import is_path
from mlflow_xai.data.samples import COLUMN_OPTIONS, Samples, gather
from mlflow_xai.data.tables import parse_table

MOST_CONFIG_BYTES = 2**24
MOST_CONFIG_DEPTH = 16
MOST_CONFIG_VALUES = 2_000_000


class _Loader(yaml.SafeLoader):
    """Keeps the spelling of a value that would be written back differently."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        plain = not isinstance(node, yaml.ScalarNode) or value is None or isinstance(value, str)
        if plain or (isinstance(value, int | float) and str(value).lower() == node.value.lower()):
            return value
        return Ambiguous(node.value, value)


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
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{where} is not plain YAML: {' '.join(str(error).split())}") from None


def read_data(path: Path, options: Options) -> Samples:
    if path.is_dir():
        return gather(path, name=path.resolve().name)
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError(f"The data file {path} does not exist.")
    if suffix == ".npz":
        return _archive(path, options)
    if suffix not in (".csv", ".tsv", ".txt", ".parquet"):
        raise InputError(f"{path} is not a .csv, .tsv, .parquet or .npz file. Save the data as one of those.")
    try:
        frame, written = (
            (pd.read_parquet(path), {}) if suffix == ".parquet" else parse_table(read_text(path), path, options)
        )
    except InputError:
        raise
    except (csv.Error, OSError, ValueError) as error:
        remedy = " Put each cell that holds the separator, such as a decimal comma, in quotes."
        raise InputError(
            f"{path} cannot be read as a table ({first_line(error)}).{remedy if suffix != '.parquet' else ''}"
        ) from None
    for name, column in frame.items():
        if is_path(next(iter(column.dropna()), None)):
            frame[name] = column.map(lambda file: str(path.parent / file), na_action="ignore")
    return replace(gather(frame, name=path.name), written=written)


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
