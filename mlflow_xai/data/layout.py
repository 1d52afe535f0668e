"""Works out the features of a sample from the shapes of the data and the options."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, listing, unknown
from mlflow_xai.core.features import Features, Kind
from mlflow_xai.data.samples import column_names

MOST_ELEMENTS = 2**26
_KINDS: dict[int, Kind] = {1: "table", 2: "series", 3: "image", 4: "volume"}


def layout(shapes: Sequence[tuple[int, ...]], names: Sequence[str] | None, options: Options) -> Features:
    """The features of samples whose inputs have these shapes, as the user holds them."""
    vectors = tuple(number for number, shape in enumerate(shapes) if not shape)
    shapes = [shape or (1,) for shape in shapes]
    for shape in shapes:
        if len(shape) not in _KINDS or not 0 < math.prod(shape) <= MOST_ELEMENTS:
            raise InputError(
                f"A sample has shape {shape}. It needs one to four axes, and from 1 to {MOST_ELEMENTS:,} values."
            )
    last = _channels_last(shapes, options.channels_last)
    shapes = tuple((shape[-1], *shape[:-1]) if last else tuple(shape) for shape in shapes)
    kind = _KINDS[len(shapes[0])] if len(shapes) == 1 else "mixed"
    width = sum(shape[0] for shape in shapes if len(shape) == 1)
    if not width and (options.features or options.categorical):
        raise InputError("`features` and `categorical` name columns of a table, and these inputs have none.")
    if kind not in ("table", "mixed"):
        return Features(kind, shapes, channels_last=last)
    if names and (len(names) != width or len(set(names)) != width):
        raise InputError(
            f"The inputs have {width} columns, and need as many different `feature_names`, not {len(names)}."
        )

    # One entry for each element of the flat layout: the name of its column, or its position in a grid.
    remaining, columns, keys = iter(names or column_names(width)), [], []
    for number, shape in enumerate(shapes):
        if len(shape) == 1:
            columns += [next(remaining) for _ in range(shape[0])]
            keys.append(np.arange(len(columns) - shape[0], len(columns)))
        else:
            keys.append(np.tile(np.arange(math.prod(shape[1:])), shape[0]) + len(columns))
            columns += [f"input {number}"] * math.prod(shape)
    leaders, labels = np.concatenate(keys), dict(enumerate(columns))
    claimed: set[int] = set()
    for name, members in options.features.items():
        block = positions(members, columns)
        if not block or claimed & set(block):
            raise InputError(f"The feature {name!r} must have columns of its own, but has {listing(members)}.")
        claimed |= set(block)
        leaders[block], labels[min(block)] = min(block), name
    firsts, owners = np.unique(leaders, return_inverse=True)
    grouped = None if len(firsts) == len(leaders) else torch.from_numpy(owners)
    return Features(
        kind, shapes, tuple(labels[first] for first in firsts.tolist()), tuple(columns), grouped, last, vectors
    )


def positions(given: Sequence[Any], columns: Sequence[str]) -> list[int]:
    """The positions of columns that are given by name or by position."""
    found = []
    for column in given:
        if str(column) in columns:
            found.append(columns.index(str(column)))
        elif isinstance(column, int) and 0 <= column < len(columns):
            found.append(column)
        else:
            raise unknown("input column", column, dict.fromkeys(columns))
    return found


def _channels_last(shapes: Sequence[tuple[int, ...]], given: bool | None) -> bool:
    if given is not None:
        return given
    for shape in shapes:
        if len(shape) == 2 and shape[0] > 2 * shape[1]:
            raise InputError(
                f"A sample has shape {shape}, which would be {shape[0]} channels of {shape[1]} time steps. Set "
                "channels_last=True if it is (steps, channels), or channels_last=False if it is as read."
            )
    return any(len(shape) == 3 and shape[2] in (1, 3, 4) and shape[0] > 4 for shape in shapes)
