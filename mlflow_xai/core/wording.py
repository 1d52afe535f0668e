"""Numbers and lists as a sentence shows them."""

import math
from collections.abc import Iterable


def number(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "undefined"
    if value and not 0.001 <= abs(value) < 1e5:
        return f"{value:.1e}"
    return f"{value + 0:.3f}" if abs(value) < 100 else f"{value:.0f}"


def series(names: Iterable[object], most: int = 8) -> str:
    """As in "a, b and c"."""
    words = list(map(str, names))
    words = [*words[:most], f"{len(words) - most} more"] if len(words) > most + 1 else words
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def percent(share: float) -> str:
    """With a decimal only where a whole number would hide much of it."""
    return "undefined" if math.isnan(share) else f"{share:.1%}" if 0 < abs(share) < 0.0995 else f"{share + 0:.0%}"
