"""Tables in text files, as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, listing
from mlflow_xai.data.names import tidy

_SEPARATORS = ",;\t|"
_ONE_HEADER = "The header must be the first line, and one row only."
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|mean|average):?", re.IGNORECASE)


def as_table(rows: Any) -> Any:
    """One row as a Series or a dict, or a list of dicts, as a DataFrame. Anything else stays as it is."""
    records = [dict(rows)] if isinstance(rows, pd.Series | Mapping) else rows
    are_records = isinstance(records, list) and all(isinstance(record, Mapping) for record in records)
    if are_records and all(np.ndim(cell) == 0 for row in records for cell in row.values()):
        return pd.DataFrame(records)
    return rows


def parse_table(text: str, path: Path, options: Options) -> tuple[pd.DataFrame, dict[str, pd.Series]]:
    """The table with its numbers, and the text of each column of names that numbers would change, as 7 does 07."""
    cells = _cells(text, path)
    numbers = pd.DataFrame({name: text_to_numbers(column) for name, column in cells.items()})
    _check_first_and_last_row(cells, numbers, path)
    naming = set(map(tidy, [*options.attributes, options.clusters, options.ids]))
    unused = set(map(tidy, cells)) - set(map(tidy, options.inputs or cells))
    unused -= set(map(tidy, [options.targets, options.predictions, options.weights]))
    frame, written = cells.copy(deep=False), {}
    for name, column in cells.items():
        if numbers[name].count() < column.count():
            if column.str.lower().dropna().isin(["true", "false"]).all():
                frame[name] = column.str.lower().map({"true": True, "false": False})
            elif tidy(name) not in naming | unused:
                _check_commas(column.dropna(), path)
            continue
        frame[name] = numbers[name]
        if tidy(name) in naming:
            # pandas saves whole numbers as 1.0 in a column with a gap.
            shown = numbers[name].dropna().astype(str).str.removesuffix(".0")
            if (shown != column.dropna().str.removesuffix(".0")).any():
                written[name] = column
        elif tidy(name) == tidy(options.targets) and options.task == "classification":
            labels = column.dropna().drop_duplicates().str.replace(r"[.,]0+$", "", regex=True).drop_duplicates()
            if len(alike := labels[numbers[name][labels.index].duplicated(keep=False)]):
                raise InputError(
                    f"The labels {listing(alike)} in {path} are equal as numbers. Write each class one way, or start "
                    "their names with a letter."
                )
    return frame, written


def _cells(text: str, path: Path) -> pd.DataFrame:
    """Each cell's text. Only an empty cell is missing, since "None" and "NA" are names of groups too."""
    lines = [line for line in text[: 2**20].splitlines()[:100] if line.strip(_SEPARATORS + ' "')]
    if not lines:
        raise InputError(f"{path} is empty.")
    separator = max(_SEPARATORS, key=lambda mark: len(next(csv.reader(lines[:1], delimiter=mark))))
    header, *rows = csv.reader(lines, delimiter=separator)
    names = [name.strip() for name in header if name.strip()]
    if len(names) < 2 and any(len(row) > 1 or any(mark in "".join(row) for mark in ";\t|") for row in rows[:5]):
        raise InputError(f"{path} starts with {lines[0]!r:.80}, which is no header. Remove the lines above the header.")
    if len(set(names)) < len(names):
        raise InputError(f"The header of {path} names a column twice: {listing(names)}. {_ONE_HEADER}")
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
            raise InputError(f"Column {place + 1} of {path} has values but no name. Name it. {_ONE_HEADER}")
    # What has no name is a row index that was saved along, or a separator at the end of each line.
    frame = frame[titles.dropna().index].set_axis(list(titles.dropna()), axis=1)
    if len(frame) and (frame == frame.columns.to_numpy()).all(axis=1).any():
        raise InputError(f"{path} repeats its header among the rows. Remove the repeat.")
    return frame


def text_to_numbers(column: pd.Series) -> pd.Series:
    """NaN for a cell that is no number. A comma is a decimal mark in a column where it cannot mark thousands."""
    commas = column[column.str.contains(",", regex=False)]
    thousands = commas.str.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+").all()
    if not thousands and not column.str.contains(".", regex=False).any():
        column = column.str.replace(",", ".")
    codes, texts = pd.factorize(column, use_na_sentinel=False)
    return pd.Series(np.asarray(pd.to_numeric(texts, errors="coerce"))[codes])


def _check_commas(column: pd.Series, path: Path) -> None:
    commas = column[column.str.contains(",", regex=False)]
    if len(commas) and column.str.fullmatch(r"[-+]?[\d.,]+").all():
        raise InputError(
            f"Column {column.name!r} of {path} holds {commas.iloc[0]!r}, whose comma may be a decimal comma or may "
            "mark thousands. Save the numbers with a decimal point and no thousands separator."
        )


def _check_first_and_last_row(cells: pd.DataFrame, numbers: pd.DataFrame, path: Path) -> None:
    """Refuses units, a second header and totals, which would turn numbers into text or count as a sample."""
    if len(cells) < 3:
        return
    first, last = cells.iloc[0].dropna(), cells.iloc[-1].dropna()
    inner = numbers.iloc[1:-1].count()
    numeric = cells.columns[(inner > 0) & (inner == cells.iloc[1:-1].count())]
    words = numbers.iloc[0].isna().all() and first.index.isin(numeric).any()
    if words and all((cells[name] == cell).sum() == 1 for name, cell in first.items()):
        raise InputError(
            f"The first row under the header of {path} holds {listing(first)}, above columns of numbers. If it is a "
            "row of units or a second header row, remove it."
        )
    above = numbers[numeric].iloc[:-1].astype(float)
    sums = np.isclose(above.sum(), numbers[numeric].iloc[-1].astype(float), rtol=1e-6) & ((above.abs() > 0).sum() > 2)
    titled = any(_TOTAL.fullmatch(cell) and (cells[name] == cell).sum() == 1 for name, cell in last.head(1).items())
    if titled or sums.sum() >= max(2, len(numeric) / 2):
        raise InputError(f"The last row of {path}, {listing(last)}, is a row of totals. Remove it.")
