"""Numbers, lists and skips in words, for the terminal, the figures and the page alike."""

import math
from collections.abc import Iterable

from mlflow_xai.core.results import Row
from mlflow_xai.fairness.withholding import WITHHELD

ARROWS = {"higher": "↑", "lower": "↓"}


def number(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "undefined"
    if value and not 0.001 <= abs(value) < 1e5:
        return f"{value:.1e}"
    return f"{value + 0:.3f}" if abs(value) < 100 else f"{value:.0f}"


def span(low: float | None, high: float | None) -> str:
    return "" if low is None or high is None or math.isnan(low) else f"{number(low)} to {number(high)}"


def chance(p_value: float | None) -> str:
    if p_value is None or math.isnan(p_value):
        return ""
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"


def series(names: Iterable[object], most: int = 8) -> str:
    """As in "a, b and c"."""
    words = list(map(str, names))
    words = [*words[:most], f"{len(words) - most} more"] if len(words) > most + 1 else words
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def shortened(text: object, most: int) -> str:
    """One line, cut in the middle, since names tend to differ at their ends."""
    line = "".join(character if character.isprintable() else " " for character in str(text))
    return line if len(line) <= most else f"{line[: most // 2]}…{line[1 - most // 2 :]}"


def listed_groups(record: Row, attribute: str) -> tuple[list[Row], int]:
    """An attribute's rows of `Results.groups` that have figures, and the number of rows of data that are withheld."""
    rows = [row for row in record["groups"] if row["attribute"] == attribute]
    listed = [row for row in rows if row["group"] != WITHHELD]
    return listed, sum(row["n"] for row in rows if row["group"] == WITHHELD)


def skips(record: Row) -> list[Row]:
    """The skips that share a reason, together: `what`, `reason` and `remedy`."""
    by_reason: dict[tuple[str, str], list[Row]] = {}
    for row in record["skipped"]:
        by_reason.setdefault((row["reason"], row["remedy"]), []).append(row)
    graded = {label for label, about in record["explainers"].items() if not about["control"]}
    found = []
    for (reason, remedy), rows in by_reason.items():
        metrics = dict.fromkeys(row["metric"] for row in rows)
        whom = dict.fromkeys(
            row["explainer"] or row["attribute"] for row in rows if row["explainer"] or row["attribute"]
        )
        if whom and len(metrics) > 2 and metrics.keys() == record["about"].keys():
            what = series(whom)
        else:
            what = series(metrics) + (f" for {series(whom, 4)}" if whom and whom.keys() != graded else "")
        found.append({"what": what, "reason": reason, "remedy": remedy})
    return found
