"""A DataFrame of any types. It travels as numbers and codes, and is rebuilt before the model sees it."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, Need, Skip, listing
from mlflow_xai.core.picture import Picture
from mlflow_xai.data.sources import Array
from mlflow_xai.inputs.background import DRAWN_ROWS, Background, drawn
from mlflow_xai.inputs.baseline import Baseline
from mlflow_xai.inputs.kind import Drawing
from mlflow_xai.inputs.layout import Usage, layout
from mlflow_xai.inputs.reader import Reader
from mlflow_xai.inputs.table import Table

BLANK = 2.0**100
"""A blank among numbers. It is a value like any other, but so large that no noise changes it."""
_FEWEST_ROWS = 5


class Column:
    """The way from one column's values to numbers, and back."""

    def __init__(self, values: pd.Series) -> None:
        self.dtype: Any = values.dtype
        self.levels: pd.Series | None = None
        """The value of each code, unless the column holds numbers."""
        self.whole: np.ndarray | None = None
        """The sorted values, if all are whole numbers."""
        numbers = values.dropna().to_numpy(float) if self.dtype.kind in "biuf" else None
        self.has_blanks = numbers is not None and len(numbers) < len(values)
        if numbers is None or not len(numbers) or np.abs(numbers).max() >= 2**53:
            self.levels = values[:0]
        elif (numbers == numbers.round()).all():
            self.whole = np.unique(numbers)

    def encode(self, values: pd.Series) -> np.ndarray:
        """Numbers with NaN for blanks, or codes. A value that is new gets the next code."""
        if self.levels is None:
            self.has_blanks |= values.hasnans
            return values.to_numpy(float, na_value=np.nan)
        both = pd.concat([self.levels, values.astype(self.dtype)], ignore_index=True)
        codes, start = pd.factorize(pd.factorize(both)[0])[0], len(self.levels)
        self.levels = both[~pd.Index(codes).duplicated()]
        return codes[start:]

    def decode(self, numbers: np.ndarray) -> Any:
        if self.levels is not None:
            codes = numbers.round().clip(0, len(self.levels) - 1).astype(np.intp)
            return pd.Series(self.levels.array.take(codes), dtype=self.dtype, copy=False)
        if self.whole is not None and (between := numbers != numbers.round()).any():
            # Whole numbers may be codes to the model, so noise leads only to values that occur.
            nearest = self.whole[np.searchsorted((self.whole[1:] + self.whole[:-1]) / 2, numbers)]
            numbers = np.where(between, nearest, numbers)
        numbers = np.where(numbers == BLANK, np.nan, numbers) if self.has_blanks else numbers
        plain = isinstance(self.dtype, np.dtype)
        return numbers.astype(self.dtype, copy=False) if plain else pd.Series(numbers).astype(self.dtype)


@dataclass(frozen=True)
class Frame(Table):
    coding: tuple[Column, ...] = field(default=(), compare=False)
    common: tuple[frozenset[int], ...] = ()
    """For each column of codes, those that enough rows hold to be named. A rare one may name a withheld group."""

    def fits(self) -> bool:
        return False  # only the predictor can tell that a model takes a DataFrame

    def encode(self, frame: pd.DataFrame) -> np.ndarray:
        numbers = np.empty(frame.shape)
        for place, column in enumerate(self.coding):
            numbers[:, place] = column.encode(frame.iloc[:, place])
        return numbers

    def decode(self, inputs: Tensor) -> pd.DataFrame:
        rows = inputs.detach().T.to("cpu", torch.float64, copy=True, memory_format=torch.contiguous_format).numpy()
        columns = {name: column.decode(values) for name, column, values in zip(self.columns, self.coding, rows)}
        return pd.DataFrame(columns)

    def picture(self, drawing: Drawing) -> Picture:
        picture, places = super().picture(drawing), {name: place for place, name in enumerate(self.columns)}
        values, labels = picture.inputs.copy(), list(picture.labels)
        for bar, name in enumerate(picture.labels):
            if np.isnan(values[bar]) or name in dict(self.blocks):
                values[bar] = np.nan
            elif (levels := self.coding[places[name]].levels) is not None:
                level, named = levels.iloc[int(values[bar])], int(values[bar]) in self.common[places[name]]
                labels[bar] += f" = {'(blank)' if pd.isna(level) else level if named else '(rare)'}"
                values[bar] = np.nan
            elif values[bar] == BLANK:
                values[bar], labels[bar] = np.nan, f"{name} = (blank)"
        return copy.replace(picture, inputs=values, labels=labels)


@dataclass(frozen=True)
class FrameReader(Reader):
    @property
    def frame(self) -> Frame:
        (found,) = self.features.inputs
        assert isinstance(found, Frame)
        return found

    def baseline(self, given: Any) -> Baseline:
        """It takes the columns' own values."""
        coding = dict(zip(self.frame.columns, self.frame.coding))
        words = [name for name, column in coding.items() if column.levels is not None]
        if isinstance(given, Mapping):
            given = {str(name): _encoded(str(name), coding, values) for name, values in given.items()}
        elif words and not isinstance(given, str | None):
            raise InputError(
                f"Columns {listing(words)} are not numbers, so `baseline` must map each column to a value. Or give "
                "reference rows as `background`."
            )
        return super().baseline(given)


def _encoded(name: str, coding: dict[str, Column], given: Any) -> Any:
    if name not in coding:
        return given
    values, dtype = pd.Series(given if pd.api.types.is_list_like(given) else [given]), coding[name].dtype
    try:
        if isinstance(dtype, pd.CategoricalDtype) and not values.dropna().isin(dtype.categories).all():
            raise ValueError
        numbers = np.nan_to_num(coding[name].encode(values).astype(float), nan=BLANK)
    except TypeError, ValueError:
        raise InputError(f"`baseline` has {listing(values)} for the column {name!r}, which cannot hold that.") from None
    return numbers if len(numbers) > 1 else numbers[0]


def read_frame(
    frame: pd.DataFrame, background: pd.DataFrame | None, options: Options, is_reference: bool
) -> FrameReader:
    """The reader of a DataFrame, with its reference rows. `background` has the frame's columns and types."""
    both = frame if background is None else pd.concat([frame, background], ignore_index=True)
    coding = tuple(Column(values) for _, values in both.items())
    coded = torch.tensor([column.levels is not None for column in coding])
    features = layout([Usage("input", (len(coding),), looked_up=coded)], None, list(frame.columns), options)
    kind = Frame(**vars(features.inputs[0]), coding=coding)
    try:
        numbers = kind.encode(both)
    except TypeError:
        reason = "A column holds lists or other containers, which cannot be told apart."
        raise Skip(Need.MODEL, reason, "Give each of their values a column of its own.") from None
    own, others = numbers[: len(frame)], numbers[len(frame) :]
    counts = [np.bincount(values.astype(int)) if code else np.zeros(0) for values, code in zip(own.T, coded)]
    common = tuple(frozenset(np.flatnonzero(count >= _FEWEST_ROWS).tolist()) for count in counts)
    features = copy.replace(features, inputs=(copy.replace(kind, common=common),))
    reader: Any = FrameReader.of(Array(own), features, torch.device("cpu"), torch.float64, None, is_reference)
    np.nan_to_num(numbers, copy=False, nan=BLANK)  # only now, since blanks have no part in a column's profile
    reader = copy.replace(reader, rows_with_blanks=())
    if background is not None:
        found = Background.of(torch.from_numpy(others), reader)
    elif is_reference or options.background is not None:
        found = drawn(reader, options.seed, options.background or DRAWN_ROWS)
    else:
        return reader
    return copy.replace(reader, features=copy.replace(features, background=found))
