"""Calls a model that takes a DataFrame: with the types that it expects, and naming the row on which it fails."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from mlflow_xai.core.errors import InputError, first_line, listing, unknown

MOST_ROWS, MOST_CELLS = 2**16, 2**21
"""In one frame."""
_MOST_TRIED_COLUMNS = 500
_SUSPECTS = 8


@dataclass
class FrameCall:
    function: Callable[[Any], Any]
    names: list[Any] | None
    """The columns as the model knows them, or None if it takes an array."""
    output: str | Callable[[Any], Any] | None
    header: list[Any] | None = None
    """The names of the columns that it last returned, if it names them."""

    def answers(self, inputs: Any) -> np.ndarray:
        """(rows,) or (rows, outputs): what the model returns. Its own errors pass through."""
        rows = len(inputs)
        if isinstance(inputs, pd.DataFrame):
            inputs = inputs.reset_index(drop=True)
            inputs = inputs.to_numpy(copy=True) if self.names is None else inputs.set_axis(self.names, axis=1)
        found = self._chosen(self.function(inputs))
        found = np.asarray(found.detach().cpu() if isinstance(found, torch.Tensor) else found)
        found = found.reshape(1) if rows == 1 and not found.ndim else found
        if found.shape[:1] != (rows,) or found.ndim > 2:
            raise InputError(f"The model returned shape {found.shape} for {rows} rows. Return one answer for each row.")
        found = np.asarray(pd.DataFrame(found).infer_objects()) if found.dtype == object else found
        return found[:, 0] if found.shape[1:] == (1,) else found

    def _chosen(self, found: Any) -> Any:
        if callable(self.output):
            return self.output(found)
        if isinstance(found, list) and found and isinstance(found[0], Mapping):
            found = pd.DataFrame(found)
        if not isinstance(found, Mapping | pd.DataFrame | tuple):
            return found
        parts = {str(name): part for name, part in (enumerate(found) if isinstance(found, tuple) else found.items())}
        if self.output is not None and self.output not in parts and len(parts) > 1:
            raise unknown("output", self.output, parts)
        if self.output is not None or len(parts) == 1:
            return parts.get(self.output or "", next(iter(parts.values())))
        if isinstance(found, tuple) or any(np.ndim(p) > 1 or np.asarray(p).dtype.kind != "f" for p in parts.values()):
            raise InputError(f"The model returns {listing(parts)}. Name the one that holds its scores in `output`.")
        self.header = list(found)
        return np.column_stack(list(parts.values()))

    def __call__(self, frame: pd.DataFrame, where: Callable[[int], str], sound: pd.DataFrame | None = None) -> Any:
        """The answers, or an error that names the row, as `where` does, and if it can the column.

        `sound` are rows that the model is likely to take.
        """
        size, found = max(1, min(MOST_ROWS, MOST_CELLS // frame.shape[1])), []
        for start in range(0, len(frame), size):
            answers = self.attempt(part := frame.iloc[start : start + size])
            if isinstance(answers, Exception):
                raise self._blame(part, answers, where, start, frame if sound is None else sound) from answers
            found.append(answers)
        return np.concatenate(found)

    def attempt(self, frame: pd.DataFrame) -> np.ndarray | Exception:
        try:
            found = self.answers(frame)
        except InputError, MemoryError:
            raise
        except Exception as error:  # the user's model, which may fail in any way
            return error
        missing = ~np.isfinite(found) if found.dtype.kind == "f" else pd.isna(found)
        return ValueError("its output is NaN or infinite") if missing.any() else found

    def _fails(self, frame: pd.DataFrame) -> bool:
        return isinstance(self.attempt(frame), Exception)

    def _blame(
        self, frame: pd.DataFrame, error: Exception, where: Callable[[int], str], start: int, others: pd.DataFrame
    ) -> InputError:
        others = others.iloc[np.unique(np.linspace(0, len(others) - 1, _SUSPECTS).astype(int))]
        good = next((row for n in range(len(others)) if not self._fails(row := others.iloc[[n]])), None)
        while len(frame) > 1:
            half = len(frame) // 2
            frame, start = (frame[:half], start) if self._fails(frame[:half]) else (frame[half:], start + half)
        if good is None or not isinstance(own := self.attempt(frame), Exception):
            return InputError(
                f"The model does not run on this data ({first_line(error)}). It was given the columns "
                f"{listing(frame.columns, 50)}. Add those that it lacks, or list its columns in `inputs`."
            )
        frame, good = frame.reset_index(drop=True), good.reset_index(drop=True)
        tried = frame.columns[:_MOST_TRIED_COLUMNS]
        causes = [f"{n!r} is {listing(frame[n])}" for n in tried if self._fails(good.assign(**{n: frame[n]}))]
        cause = f", where {' and '.join(causes[:3])}" if causes else ""
        return InputError(
            f"The model fails on {where(start)}{cause} ({first_line(own)}). Let it take such values, or correct or "
            "drop the rows that hold them."
        )


def as_declared(frame: pd.DataFrame, specs: Sequence[Any]) -> pd.DataFrame:
    """Numbers in the types of the signature. MLflow refuses the int64 that a file gives where a double is declared."""
    frame = frame.copy(deep=False)
    for spec in (spec for spec in specs if str(spec.name) in frame and hasattr(spec.type, "to_numpy")):
        name, dtype = str(spec.name), spec.type.to_numpy()
        if dtype.kind in "biuf" and frame[name].dtype.kind in "biuf" and frame[name].dtype != dtype:
            frame[name] = frame[name].astype(dtype) if dtype.kind == "f" else without_loss(frame[name], dtype)
    return frame


def in_common_types(frame: pd.DataFrame, other: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Both, with one type for each column. One applicant's row has seldom the types of a whole table."""
    first, second = frame.copy(deep=False), other.copy(deep=False)
    for name in frame.columns[frame.dtypes != other.dtypes]:
        sides = [frame[name], other[name]]
        kinds = [side.dtype for side in sides[::-1] if isinstance(side.dtype, pd.CategoricalDtype)]
        if kinds:
            values = pd.Index(pd.concat([side.astype(object) for side in sides]).dropna().unique().tolist())
            dtype = pd.CategoricalDtype(kinds[0].categories.union(values, sort=False), kinds[0].ordered)
        elif (cast := without_loss(sides[0], sides[1].dtype)).dtype == sides[1].dtype:
            dtype = cast.dtype
        else:
            dtype = pd.concat(
                [side.astype(float) if side.isna().all() else side.infer_objects() for side in sides]
            ).dtype
        first[name], second[name] = (side.astype(dtype) for side in sides)
    return first, second


def without_loss(values: pd.Series, dtype: Any) -> pd.Series:
    """The column in that type, if that changes no value. Else it stays as it is."""
    try:
        cast = values.astype(dtype)
    except TypeError, ValueError:
        return values
    same = cast.isna().equals(values.isna()) and cast.dropna().tolist() == values.dropna().tolist()
    return cast if same else values
