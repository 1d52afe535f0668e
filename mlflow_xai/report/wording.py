"""Intervals, p-values and skips in words, for the terminal, the figures and the page alike."""

import math

from mlflow_xai.analyses.explanation_quality import ExplanationQuality
from mlflow_xai.core.results import Results, Row
from mlflow_xai.core.statistics import ALPHA
from mlflow_xai.core.wording import number, series

ARROWS = {"higher": "↑", "lower": "↓"}


def span(low: float | None, high: float | None) -> str:
    return "" if low is None or high is None or math.isnan(low) else f"{number(low)} to {number(high)}"


def chance(p_value: float | None) -> str:
    if p_value is None or math.isnan(p_value):
        return ""
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"


def chance_in_words(p_value: float | None) -> str:
    if p_value is None or math.isnan(p_value):
        return ""
    if p_value >= ALPHA:
        return "Could be chance"
    return "Very unlikely to be chance" if p_value < 0.001 else "Unlikely to be chance, taken alone"


def shortened(text: object, most: int) -> str:
    """One line, cut in the middle, since names tend to differ at their ends."""
    line = "".join(character if character.isprintable() else " " for character in str(text))
    return line if len(line) <= most else f"{line[: most // 2]}…{line[1 - most // 2 :]}"


def skips(results: Results) -> list[Row]:
    """The skips that share a reason, together: `what`, `reason` and `remedy`."""
    by_reason: dict[tuple[str, str], list[Row]] = {}
    for row in results.run.skipped:
        by_reason.setdefault((row["reason"], row["remedy"]), []).append(row)
    graded = set(results[ExplanationQuality].graded)
    found = []
    for (reason, remedy), rows in by_reason.items():
        metrics = dict.fromkeys(row["metric"] for row in rows)
        whom = dict.fromkeys(filter(None, (row["attribute"] or row["explainer"] for row in rows)))
        if whom and len(metrics) > 2 and metrics.keys() == results[ExplanationQuality].about.keys():
            what = series(whom)
        else:
            what = series(metrics) + (f" for {series(whom, 4)}" if whom and whom.keys() != graded else "")
        found.append({"what": what, "reason": reason, "remedy": remedy})
    return found
