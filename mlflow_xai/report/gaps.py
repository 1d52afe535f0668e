"""An attribute's gaps as sentences: who is ahead of whom, in what, and whether that could be chance."""

from mlflow_xai.analyses.explanation_gaps import ExplanationGaps
from mlflow_xai.analyses.fairness import Fairness
from mlflow_xai.core.results import Results, Row
from mlflow_xai.core.wording import number, percent
from mlflow_xai.fairness.metrics import FAIRNESS, SWAP, THEIL
from mlflow_xai.report.figures import RATES

_SHARES = {
    "selection_rate": "{high} gets {outcome} more often than {low}",
    "base_rate": "In the labels themselves, {high} has {outcome} more often than {low}",
    "true_positive_rate": "Where the label is {outcome}, the model says so more often for {high} than for {low}",
    "false_positive_rate": "{high} is wrongly given {outcome} more often than {low}",
    "false_negative_rate": "{high} is wrongly denied {outcome} more often than {low}",
    "average_odds": "With either label counted alike, {high} gets {outcome} more often than {low}",
    "accuracy": "The model is right more often for {high} than for {low}",
}
_NUMBERS = {
    "roc_auc": "The scores tell the classes apart better for {high} than for {low}",
    "calibration_bias": "Set against what came true, the probabilities run higher for {high} than for {low}",
    "mae": "The mean error is larger for {high} than for {low}",
    "rmse": "The root mean squared error is larger for {high} than for {low}",
    "mean_error": "Set against the true values, the model runs higher for {high} than for {low}",
}


def by_attribute(results: Results) -> dict[str, Row]:
    """What the report shows of each attribute."""
    fairness, explained, found = results[Fairness], results[ExplanationGaps], {}
    clear, positive = explained.clear(), results.run.data.positive_class
    for name in fairness.attributes:
        groups, withheld = fairness.listed(name)
        gaps, columns = [row for row in fairness.fairness if row["attribute"] == name], groups[0] if groups else {}
        rows = [row for row in explained.explanation_gaps if row["attribute"] == name]
        told = [row | {"sentence": _sentence(row, groups, positive)} for row in gaps if row["value"] is not None]
        own, versus = [row for row in told if "group" not in row], dict[tuple[str, str], list[Row]]()
        for row in (row for row in told if "group" in row):
            versus.setdefault((row["group"], row["against"]), []).append(row)
        found[name] = {
            "groups": groups,
            "withheld": withheld,
            "against": next((row["against"] for row in own if "against" in row), None),
            "rates": [rate for rate in (*RATES, "calibration_error") if rate in columns],
            "recalls": [
                column
                for column in columns
                if column.startswith("recall_") and f"{column}_ci_low" in columns and not column.endswith("_gap")
            ],
            "gaps": own,
            "versus": versus,
            "some_undefined": len(told) < len(gaps),
            "explanation_gaps": [
                row | {"clear": row in clear} for row in rows if row["metric"].startswith("explanation_gap/")
            ],
            "shares": [row for row in rows if row["metric"].startswith(("sensitive_share/", "proxy_share/"))],
            "columns": next((row for row in explained.proxies if row["attribute"] == name), None),
        }
    return found


def _sentence(gap: Row, groups: list[Row], positive: object) -> str:
    """Empty for a metric that is not a gap between two groups' rates."""
    *where, name = gap["metric"].split("/")
    if name == SWAP:
        return f"With only the group changed, {percent(gap['value'])} of the decisions change."
    if name not in FAIRNESS or name == THEIL:
        return FAIRNESS[name].question if name in FAIRNESS else ""
    if where:
        groups = [row for row in groups if row["group"] in (gap.get("group"), gap.get("against"))]
    ends = []
    for rate in FAIRNESS[name].rates:
        counted = [row for row in groups if not row["small"] or rate in row.get("apart_in", ()) or len(groups) == 2]
        ranked = sorted(
            ((value, row) for row in counted if (value := _rate(row, rate)) is not None), key=lambda x: x[0]
        )
        ends += [(ranked[-1][0] - ranked[0][0], rate, ranked[0], ranked[-1])] if len(ranked) > 1 else []
    if not ends or not {end[1] for end in ends} <= (_SHARES | _NUMBERS).keys():
        return FAIRNESS[name].question
    _, rate, (least, low), (most, high) = max(ends, key=lambda end: end[0])
    shown = percent if rate in _SHARES else number
    if most == least:
        return f"The groups are level in {rate.replace('_', ' ')}, at {shown(most)}."
    words = (_SHARES | _NUMBERS)[rate].format(
        high=f"“{high['group']}”", low=f"“{low['group']}”", outcome=f"“{positive}”"
    )
    text = f"{words}: {shown(most)} against {shown(least)}."
    if rate == "selection_rate" and high.get("base_rate") is not None and low.get("base_rate") is not None:
        text += f" In the labels it is {percent(high['base_rate'])} against {percent(low['base_rate'])}."
    return text


def _rate(group: Row, rate: str) -> float | None:
    hits, mistakes = group.get("true_positive_rate"), group.get("false_positive_rate")
    if rate == "average_odds":
        return None if hits is None or mistakes is None else (hits + mistakes) / 2
    return group.get(rate)
