"""Sensitive attributes: each row's group, after binning and crossing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, listing, unknown
from mlflow_xai.data.names import check_spellings, tidy
from mlflow_xai.data.outcomes import position_of
from mlflow_xai.data.tables import text_to_numbers

MOST_GROUPS = 199
MISSING = "missing"


@dataclass(frozen=True)
class Attribute:
    name: str
    codes: np.ndarray
    groups: list[str]
    privileged: int | None = None

    def at(self, rows: np.ndarray) -> Attribute:
        """The attribute on those rows, with the groups that they hold."""
        codes = self.codes[rows]
        present = np.flatnonzero(np.bincount(codes, minlength=len(self.groups))).tolist()
        renumbered = np.zeros(len(self.groups), dtype=np.intp)
        renumbered[present] = np.arange(len(present))
        privileged = present.index(self.privileged) if self.privileged in present else None
        return Attribute(self.name, renumbered[codes], [self.groups[code] for code in present], privileged)

    @property
    def pair(self) -> tuple[int, int] | None:
        """The other group and the privileged one, if there are just those two. Gaps then have a sign."""
        return (1 - self.privileged, self.privileged) if self.privileged is not None and len(self.groups) == 2 else None


def attributes(sensitive: Mapping[str, pd.Categorical], options: Options) -> list[Attribute]:
    """The attributes and their crossings, with every option on them checked."""
    for name in options.bins:
        if name not in sensitive:
            raise unknown("attribute in `bins`", name, sensitive)
    found: dict[str, Attribute] = {}
    for name, values in sensitive.items():
        values = _binned(name, values, options.bins[name]) if name in options.bins else _tidied(name, values)
        found[name] = _limited(
            grouped(name, values), f"Group its values with `bins`, as in bins={{{name!r}: [0, 30, 60]}}."
        )
        if name in options.privileged:
            known = [*values.categories.tolist(), *found[name].groups[len(values.categories) :]]
            found[name] = replace(
                found[name], privileged=position_of(options.privileged[name], known, f"group of {name}")
            )
    for names in options.intersect:
        if len(set(names)) < 2:
            raise InputError(f"`intersect` crosses two attributes or more, but has {listing(names)}.")
        crossing = _limited(crossed([found[name] for name in names]), "Cross fewer attributes, or use wider `bins`.")
        if crossing.name in sensitive:
            raise InputError(f"The crossing {crossing.name!r} has the name of an attribute. Rename the attribute.")
        if crossing.name in options.privileged:
            place = position_of(options.privileged[crossing.name], crossing.groups, f"group of {crossing.name}")
            crossing = replace(crossing, privileged=place)
        found[crossing.name] = crossing
    for name in options.privileged:
        if name not in found:
            raise unknown("attribute in `privileged`", name, found)
    return list(found.values())


def grouped(name: str, values: pd.Categorical) -> Attribute:
    """Rows with no value form a group of their own."""
    values = _tidied(name, values)
    known = values.categories.tolist()
    groups = [_shown(value) for value in known]
    if len(set(groups)) < len(groups):
        groups = [repr(value) for value in known]
    codes = values.codes.astype(np.intp)
    if values.codes.min() < 0:
        codes[codes < 0] = len(groups)
        groups.append(MISSING if MISSING not in groups else f"{MISSING} (no value)")
    return Attribute(name, codes, groups)


def _tidied(name: str, values: pd.Categorical) -> pd.Categorical:
    """One group for the spellings that look alike. A blank is no value."""
    if values.categories.dtype.kind != "O":
        return values
    known = values.categories.tolist()
    names = [None if (text := tidy(value)) == "" else text for value in known]
    if len(set(names)) <= MOST_GROUPS:
        check_spellings(names, f"The groups of {name!r}", "If they are different groups, rename one.")
    if names == known:
        return values
    merged = pd.Categorical(names)
    return pd.Categorical.from_codes(np.append(merged.codes, [-1])[values.codes], merged.categories)


def crossed(parts: Sequence[Attribute]) -> Attribute:
    codes = np.zeros_like(parts[0].codes)
    combinations: list[tuple[Any, ...]] = [()]
    for part in parts:
        codes, present = pd.factorize(codes * len(part.groups) + part.codes, sort=True)
        combinations = [(*combinations[code // len(part.groups)], code % len(part.groups)) for code in present]
    named = [[part.groups[code] for part, code in zip(parts, combination)] for combination in combinations]
    groups = [" & ".join(names) for names in named]
    if len(set(groups)) < len(groups):
        groups = [" & ".join(map(repr, names)) for names in named]
    reference = tuple(part.privileged for part in parts)
    privileged = combinations.index(reference) if reference in combinations else None
    return Attribute(" x ".join(part.name for part in parts), codes, groups, privileged)


def _limited(attribute: Attribute, remedy: str) -> Attribute:
    if len(attribute.groups) > MOST_GROUPS:
        raise InputError(
            f"The attribute {attribute.name!r} has {len(attribute.groups):,} distinct values, and may have "
            f"{MOST_GROUPS}. {remedy}"
        )
    return attribute


def _shown(value: Any) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _binned(name: str, values: pd.Categorical, edges: list[float]) -> pd.Categorical:
    """Each bin holds its lower edge, and the last its upper one too. Values outside get bins of their own."""
    if not edges or not all(low < high for low, high in pairwise(edges)):
        raise InputError(f"The `bins` of {name!r} must be rising edges, but are {edges}.")
    read = text_to_numbers if values.categories.dtype == "str" else partial(pd.to_numeric, errors="coerce")
    numbers = read(pd.Series(values.categories)).to_numpy(float)
    if np.isnan(numbers).any():
        raise InputError(f"`bins` need numbers, but {name!r} holds {listing(values.categories[np.isnan(numbers)])}.")
    shown = [_shown(edge) for edge in edges]
    inner = [f"{low} to under {high}" for low, high in pairwise(shown)]
    places = np.searchsorted(edges, numbers, side="right")
    if inner:
        inner[-1] = f"{shown[-2]} to {shown[-1]}"
        places[numbers == edges[-1]] -= 1
    names = [f"below {shown[0]}", *inner, f"above {shown[-1]}" if inner else f"{shown[0]} and above"]
    return pd.Categorical.from_codes(np.append(places, -1)[values.codes], names).remove_unused_categories()
