"""Names of classes, groups and columns as people spell them."""

import difflib
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from mlflow_xai.core.errors import InputError, listing

_INVISIBLE = dict.fromkeys(map(ord, "\0\u00ad\u200b\u200e\u200f\u2060\ufeff"))
_TYPESET = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2212", "''\"\"---")
_TRUTH = {"true": 1, "yes": 1, "on": 1, "false": 0, "no": 0, "off": 0}


def tidy(name: Any) -> Any:
    """A text without the differences that nobody can see: stray spaces, and the two ways to store an accent."""
    if not isinstance(name, str):
        return name
    return " ".join((name if name.isascii() else unicodedata.normalize("NFC", name).translate(_INVISIBLE)).split())


def folded(name: Any) -> Any:
    """A text without its case, typography and full stop too. These may be meant, as in the classes "a" and "A"."""
    if not isinstance(name, str):
        return name
    return unicodedata.normalize("NFKC", tidy(name)).casefold().translate(_TYPESET).removesuffix(".")


def check_spellings(names: Iterable[Any], what: str, remedy: str) -> None:
    """Refuses names that may be one name or several."""
    first: dict[Any, Any] = {}
    for name in names:
        if (other := first.setdefault(folded(name), name)) != name:
            raise InputError(f"{what} hold the spellings {listing([other, name])}. Write each name one way. {remedy}")


def positions_among(names: Sequence[Any], known: Sequence[Any], by_value: bool = True) -> list[int | None]:
    """Where each name stands among the known ones, or None. The closest spelling wins, and a tie finds nothing.

    `by_value` lets "01" find 1 and "yes" find True, since files and the command line blur text and values.
    """
    keys: list[Callable[[Any], Any]] = [
        lambda name: name if isinstance(name, Hashable) else str(name),
        lambda name: tidy(str(name)),
        lambda name: folded(str(name)),
    ]
    found: list[int | None] = [None] * len(names)
    for key in [*keys, _value] if by_value else keys:
        if None not in found:
            break
        places: dict[Any, int | None] = {}
        for position, other in enumerate(map(key, known)):
            places[other] = None if other in places else position
        found = [places.get(key(name)) if place is None else place for name, place in zip(names, found)]
    return found


def nearest(name: Any, known: Sequence[Any]) -> str | None:
    """The known name that was likely meant: one that holds this name, or else one that is spelled much like it."""
    spelled, others = folded(str(name)), {folded(other): other for other in known if isinstance(other, str)}
    holding = [other for other in others if spelled in other]
    found = difflib.get_close_matches(spelled, holding or others, 1, 0 if holding else 0.6)
    return others[found[0]] if found else None


def _value(name: Any) -> Any:
    text = folded(str(name))
    try:
        return int(text) if text.isdecimal() else float(text)  # a float would round a long code
    except ValueError:
        return _TRUTH.get(text, text)
