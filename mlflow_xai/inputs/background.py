"""Reference rows. A removed feature takes each one's value in turn, and the model's outputs are averaged."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, listing
from mlflow_xai.core.streams import seed_for
from mlflow_xai.data.files import read_data
from mlflow_xai.data.samples import gather
from mlflow_xai.data.sources import Source, Table

if TYPE_CHECKING:
    from mlflow_xai.inputs.reader import Reader

REMOVED = -(2.0**100)
"""Marks a removed element in the engine's tensor. It is so large that no shift of the inputs changes it."""
DRAWN_ROWS = 100
_MOST_CODE_ROWS = 256


@dataclass(frozen=True, eq=False)
class Background:
    rows: Tensor
    """(rows, ...) in the engine's layout."""
    weights: Tensor
    """They add up to 1."""
    mean: Tensor
    """(1, ...): where the path of a gradient method starts."""
    typical: Tensor
    """(1, ...): one row that the model can take, for users' own code. It is the mean, but for codes."""
    varies: Tensor | None = None
    """The elements in which the rows differ, if the rows only summarise a data set."""

    @classmethod
    def of(cls, rows: Tensor, reader: Reader) -> Background:
        rows = rows.to(reader.device, reader.dtype)
        mean = rows.double().nanmean(0, keepdim=True).nan_to_num().to(rows)
        rows = torch.where(rows.isnan(), mean, rows)
        features = reader.features
        alone = [set(part.codes).difference(*dict(part.blocks).values()) for part in features.inputs]
        marks = [torch.tensor([n in codes for n in range(p.shape[0])]) for p, codes in zip(features.inputs, alone)]
        coded = features.per_element(marks).to(rows.device) | (mean.abs() > 2.0**64)  # or a frame's blanks
        commonest = rows.cpu().mode(0, keepdim=True).values.to(rows) if coded.any() else mean
        weights = torch.full((len(rows),), 1 / len(rows), dtype=torch.float64)
        return cls(rows, weights, mean, torch.where(coded, commonest, mean))


def with_background(reader: Reader, options: Options) -> Reader:
    """The reader, with the reference rows that were given, or else with those that a table's codes need."""
    features = reader.features
    if features.background is not None:
        return reader
    if isinstance(options.background, int):
        found = drawn(reader, options.seed, options.background)
    elif options.background is not None:
        found = Background.of(_packed(given_rows(options.background, features.columns), reader), reader)
    elif reader.is_reference and features.tabular and any(part.codes for part in features.inputs):
        found = _summary(reader)
    else:
        return reader
    return copy.replace(reader, features=copy.replace(features, background=found))


def drawn(reader: Reader, seed: int, count: int = DRAWN_ROWS) -> Background:
    """So many rows of the data set, chosen by the seed."""
    if not reader.is_reference:
        raise InputError("Here `background` must be the reference rows themselves, such as 100 of the training rows.")
    _check_one_length(reader)
    rows = np.random.default_rng(seed_for(seed, "background")).choice(reader.size, min(count, reader.size), False)
    features, inputs, *_ = reader.load(np.sort(rows))
    known = features.without_blanks(torch.ones_like(inputs)) > 0
    return Background.of(inputs.masked_fill(~known, torch.nan), reader)


def given_rows(given: Any, columns: list[str]) -> Source:
    """The `background` option as a source. A table is matched to the model's columns by name."""
    if isinstance(given, str | os.PathLike):
        if str(given).startswith("sha256:"):
            raise InputError("`background` is the digest that a run stored in its place. Give its rows again.")
        source = read_data(Path(given), Options()).inputs
    else:
        try:
            source = (getattr(given, "samples", None) or gather(given)).inputs
        except InputError as error:
            raise InputError(f"`background` must be rows like the model's inputs. {error}") from None
    if source is None:
        raise InputError("`background` has no inputs. Give rows like the model's inputs.")
    if not isinstance(source, Table) or not columns or (_unnamed(columns) and len(columns) == source.frame.shape[1]):
        return source
    if missing := [name for name in columns if name not in source.frame]:
        raise InputError(f"`background` lacks the columns {listing(missing)}. Give it each of the model's columns.")
    return Table(source.frame[columns])


def _unnamed(columns: list[str]) -> bool:
    return columns == [f"feature_{place}" for place in range(len(columns))]


def _check_one_length(reader: Reader) -> None:
    if reader.lengths is not None:
        raise InputError("`background` needs rows of one length, without padding. Give `baseline` in its place.")


def _packed(source: Source, reader: Reader) -> Tensor:
    _check_one_length(reader)
    features, parts = reader.features, source.read(np.arange(len(source)))
    if source.keys and features.keys and set(source.keys) == set(features.keys):
        parts = [parts[source.keys.index(key)] for key in features.keys]
    shapes, wanted = [part.shape[1:] for part in parts], [part.given for part in features.inputs]
    if len(parts) != len(features.originals) or [shapes[part.number] for part in features.inputs] != wanted:
        raise InputError(f"A row of `background` has shape {listing(shapes)}, but a sample has {listing(wanted)}.")
    return features.pack([torch.from_numpy(part).to(reader.dtype) for part in parts])


def _summary(reader: Reader) -> Background:
    """A few weighted rows that hold the means of the numbers, and each code as often as the whole data set does.

    Each code gets its share of the line from 0 to 1, and each stretch on which no feature changes is one row.
    """
    features, profiles = reader.features, reader.profiles
    starts = np.cumsum([0, *(part.shape[0] for part in features.inputs)])
    tallies = {
        tuple(start + np.array(block)): pd.Series(tally).sort_index()
        for start, profile in zip(starts, profiles)
        for block, tally in profile.tallies.items()
        if tally
    }
    shares = {block: tally.to_numpy().cumsum() / tally.sum() for block, tally in tallies.items()}
    edges = np.unique(np.concatenate([[0, 1], *shares.values()]))
    edges = edges if len(edges) <= _MOST_CODE_ROWS else np.linspace(0, 1, _MOST_CODE_ROWS + 1)
    mean, typical = (torch.cat([getattr(p, name) for p in profiles])[None] for name in ("mean", "typical"))
    rows, varies = mean.repeat(len(edges) - 1, 1), torch.zeros_like(mean, dtype=torch.bool)
    for block, tally in tallies.items():
        places = np.searchsorted(shares[block], (edges[:-1] + edges[1:]) / 2)
        rows[:, list(block)], varies[:, list(block)] = rows.new_tensor(tally.index[places].tolist()), True
    rows, mean, typical = (values.to(reader.device, reader.dtype) for values in (rows, mean, typical))
    return Background(rows, torch.from_numpy(np.diff(edges)), mean, typical, varies.to(reader.device))
