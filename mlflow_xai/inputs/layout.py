"""Works out the features of a sample from the shapes of the data, what the model does with it, and the options."""

import copy
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, Need, Skip, listing, unknown
from mlflow_xai.data.samples import column_names
from mlflow_xai.inputs.features import Features
from mlflow_xai.inputs.kind import Input

MOST_ELEMENTS = 2**26


@dataclass(frozen=True)
class Usage:
    """What a model was seen to do with one of its inputs."""

    name: str
    given: tuple[int, ...]
    """The input's shape without the rows."""
    fixed: bool = False
    whole: bool = False
    looked_up: torch.Tensor | None = field(default=None, compare=False)
    """True for each element that is a code, in the shape `given`."""
    blank_token: int | None = None
    """The padding id or else 0, if every element is looked up as it is in one table."""
    channels_last: bool | None = None
    vocabulary: Any = None


def check_size(shape: tuple[int, ...]) -> None:
    if not 0 < math.prod(shape) <= MOST_ELEMENTS:
        raise InputError(f"A sample has shape {shape}. It needs from 1 to {MOST_ELEMENTS:,} values.")


def layout(
    usages: Sequence[Usage], keys: Sequence[str] | None, names: Sequence[str] | None, options: Options
) -> Features:
    """`keys` name the inputs if they came as a dict, and `names` the columns."""
    # Codes in columns that have names of their own are a table's, even where they share one embedding.
    named = options.features or options.categorical or not all(re.fullmatch(r"(feature_)?\d+", n) for n in names or ())
    as_table = bool(named) and len(usages) == 1
    inputs = [_described(n, usage, as_table, options) for n, usage in enumerate(usages) if not usage.fixed]
    if not inputs:
        raise Skip(
            Need.MODEL, "Every input is fixed, so there is nothing to explain.", "List the fixed ones in `fixed`."
        )
    tables = [part for part in inputs if not part.grid]
    if not tables and (options.features or options.categorical):
        raise InputError("`features` and `categorical` name columns of a table, and these inputs have none.")
    columns = _column_names(tables, names, bool(keys))
    blocks = {name: chosen(members, columns, "input column") for name, members in options.features.items()}
    claimed: set[int] = set()
    for name, block in blocks.items():
        if not block or claimed & set(block):
            raise InputError(
                f"The feature {name!r} must have columns of its own, but has {listing(options.features[name])}."
            )
        claimed |= set(block)
    codes, start = claimed | set(chosen(options.categorical, columns, "input column")), 0
    for table in tables:
        own = range(start, start := start + table.shape[0])
        inputs[inputs.index(table)] = copy.replace(
            table,
            columns=tuple(columns[own.start : own.stop]),
            codes=tuple(sorted({*table.codes, *(column - own.start for column in codes if column in own)})),
            blocks=tuple(
                (name, inside)
                for name, block in blocks.items()
                if (inside := tuple(column - own.start for column in block if column in own))
            ),
        )
    return features_of(inputs, Features((), (None,) * len(usages), tuple(u.name for u in usages), bool(keys)))


def features_of(inputs: Sequence[Input], like: Features) -> Features:
    """The layout of these inputs, with the features numbered and named where it is flat."""
    features = copy.replace(like, inputs=tuple(inputs), names=(), owners=None)
    if not features.flat:
        return features
    numbers: dict[Any, int] = {}
    names, owners = list[str](), list[np.ndarray]()
    for part in inputs:
        if part.grid:
            positions = math.prod(part.grid)
            owners.append(np.tile(np.arange(positions), part.shape[0]) + len(names))
            names += [part.name] * positions
            continue
        blocks = {column: name for name, columns in part.blocks for column in columns}
        identities = [blocks.get(column, (part.number, column)) for column in range(part.shape[0])]
        for column, identity in enumerate(identities):
            if numbers.setdefault(identity, len(names)) == len(names):
                names.append(blocks.get(column, part.columns[column]))
        owners.append(np.array([numbers[identity] for identity in identities]))
    grouped = None if len(names) == features.shape[0] else torch.from_numpy(np.concatenate(owners))
    return copy.replace(features, names=tuple(names), owners=grouped)


def chosen(given: Sequence[Any], known: Sequence[str], what: str) -> list[int]:
    """The positions of things that are given by name or by position."""
    places: Mapping[str, int] = {name: place for place, name in enumerate(known)}
    for item in given:
        if str(item) not in places and not (isinstance(item, int) and 0 <= item < len(known)):
            raise unknown(what, item, known)
    return [places.get(str(item), item) for item in given]


def _described(number: int, usage: Usage, as_table: bool, options: Options) -> Input:
    check_size(usage.given)
    last = len(usage.given) > 1 and _channels_last(usage, options.channels_last)
    token = None if as_table and usage.vocabulary is None else usage.blank_token
    found = Input(
        number, usage.name, usage.given, last, whole=usage.whole, blank_token=token, vocabulary=usage.vocabulary
    )
    found = found.recognised()
    if usage.looked_up is None:
        return found
    coded = found.channels_first(usage.looked_up[None])[0].reshape(found.shape[0], -1).any(1)
    return copy.replace(found, codes=tuple(coded.nonzero()[:, 0].tolist()))


def _column_names(tables: Sequence[Input], names: Sequence[str] | None, by_key: bool) -> list[str]:
    width = sum(table.shape[0] for table in tables)
    if names and tables and (len(names) != width or len(set(names)) != width):
        raise InputError(
            f"The inputs have {width} columns, and need as many different `feature_names`, not {len(names)}."
        )
    if names or not by_key:
        return list(names or column_names(width))
    return [t.name if t.shape == (1,) else f"{t.name}[{column}]" for t in tables for column in range(t.shape[0])]


def _channels_last(usage: Usage, given: bool | None) -> bool:
    if usage.vocabulary is not None:
        return True
    if (known := usage.channels_last if given is None else given) is not None:
        return known
    shape = usage.given
    if len(shape) == 2 and shape[0] > 2 * shape[1]:
        raise Skip(
            Need.GRID,
            f"A sample has shape {shape}, which would be {shape[0]} channels of {shape[1]} time steps.",
            "Set channels_last=True if it is (steps, channels), or channels_last=False if it is as read.",
        )
    return len(shape) == 3 and shape[2] in (1, 3, 4) and shape[0] > 4
