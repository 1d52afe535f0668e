"""The few plain sentences with which the report opens."""

from collections.abc import Iterator

from mlflow_xai.analyses.fairness import Fairness
from mlflow_xai.core.results import RANDOM, Results, Row
from mlflow_xai.core.statistics import ALPHA, holm, oriented
from mlflow_xai.fairness.withholding import FEWEST_ROWS
from mlflow_xai.report.wording import chance, number, series

_RATE_OF_GAP = {
    "disparate_impact": ("selection_rate", "gets the good outcome"),
    "false_negative_rate_difference": ("false_negative_rate", "is wrongly denied the good outcome"),
    "false_positive_rate_difference": ("false_positive_rate", "is wrongly given the good outcome"),
}
_ROUNDING = 1e-5
_UNMOVED = 0.9
"""A map this alike under random weights shows the input, and not the model."""


def findings(results: Results) -> list[tuple[str, str]]:
    """Pairs of a claim and the numbers behind it."""
    record = results.record
    ranked = _ranked(record)
    return [*_trust(results, ranked), *_object(record, ranked), *_groups(record), *_explanation_gaps(record)]


def _rows(record: Row, category: str) -> list[Row]:
    own = [row for row in record["summary"] if not record["explainers"][row["explainer"]]["control"]]
    return [row for row in own if record["about"][row["metric"]]["category"] == category and row["mean"] is not None]


def _ranked(record: Row) -> list[tuple[str, int, int]]:
    """Each explainer with its wins over the random control and its tests, the most faithful first."""
    rows = [row for row in _rows(record, "faithfulness") if row["verdict"]]
    wins: dict[str, list[bool]] = {}
    leads: dict[str, float] = {}
    for row in rows:
        wins.setdefault(row["explainer"], []).append(row["verdict"] == "better")
        widest = max(abs(other["gain"]) for other in rows if other["metric"] == row["metric"])
        leads[row["explainer"]] = leads.get(row["explainer"], 0) + row["gain"] / (widest or 1)
    order = sorted(wins, key=lambda label: (label in _unmoved(record), -sum(wins[label]), -leads[label]))
    return [(label, sum(wins[label]), len(wins[label])) for label in order]


def _unmoved(record: Row) -> list[str]:
    rows = _rows(record, "randomisation")
    return [
        row["explainer"] for row in rows if row["metric"] == "model_parameter_randomisation" and row["mean"] > _UNMOVED
    ]


def _trust(results: Results, ranked: list[tuple[str, int, int]]) -> Iterator[tuple[str, str]]:
    record, unmoved = results.record, _unmoved(results.record)
    good = [entry for entry in ranked if entry[1] and entry[0] not in unmoved]
    if good:
        label, wins, tests = good[0]
        detail = f"It beats a random map on {wins} of {tests} tests of faithfulness."
        if len(good) > 1:
            detail += _against(results, label, good[1][0])
        yield f"For this model, trust {label}{' most' if len(ranked) > 1 else ''}.", detail
    if poor := [label for label, wins, _ in ranked if not wins]:
        detail = (
            f"On {record['data']['explained']:,} samples, no test of faithfulness shows a clear gain over a random map."
        )
        yield f"{series(poor)} {'is' if len(poor) == 1 else 'are'} no better than random.", detail
    if unmoved:
        yield f"Do not rely on {series(unmoved)}.", "The maps hardly change when the model's weights are made random."


def _against(results: Results, label: str, second: str) -> str:
    leads = []
    for row in _rows(results.record, "faithfulness"):
        if row["explainer"] == second and (label, row["metric"]) in results.scores:
            paired = results.scores[label, row["metric"]].less(results.scores[second, row["metric"]]).mean()
            leads.append((oriented(paired.mean, results.record["about"][row["metric"]]["better"]), paired.p_value))
    clear = sum(gain > 0 and p_value < ALPHA for (gain, _), p_value in zip(leads, holm([p for _, p in leads])))
    return f" It is clearly ahead of {second} on {clear}." if clear else f" Its lead over {second} could be chance."


def _object(record: Row, ranked: list[tuple[str, int, int]]) -> Iterator[tuple[str, str]]:
    mass = {row["explainer"]: row for row in record["summary"] if row["metric"] == "relevance_mass_accuracy"}
    own = [row["explainer"] for row in _rows(record, "localisation") if row["metric"] == "relevance_mass_accuracy"]
    if not own:
        return
    label = next((label for label, _, _ in ranked if label in own), max(own, key=lambda label: mass[label]["mean"]))
    row, area = mass[label], mass.get(RANDOM, {}).get("mean")
    detail = f"{label} puts {row['mean']:.0%} of its relevance on the object" + (
        f"; a random map puts {area:.0%} there." if area else "."
    )
    if row["verdict"] in ("no better", "worse"):
        yield "The model does not look at the object more than chance would.", detail
    elif row["mean"] < 0.5:
        yield "The model looks mostly away from the object.", detail
    else:
        centre = mass.get("centre", {}).get("mean")
        caveat = f" A blob in the centre does as well, with {centre:.0%}." if centre and centre >= row["mean"] else ""
        yield "The model looks at the object.", detail + caveat


def _luck(p_value: float | None, what: str = "That gap") -> str:
    if p_value is None:
        return ""
    return f" {what} {'is unlikely to be' if p_value < ALPHA else 'could be'} chance ({chance(p_value)})."


def _taking_part(groups: list[Row], rate: str) -> list[Row]:
    """The groups that set the rate's gaps, from its lowest value to its highest."""
    rows = [
        row for row in groups if row.get(rate) is not None and (not row["small"] or rate in row.get("apart_in", ()))
    ]
    return sorted(rows, key=lambda row: row[rate])


def _groups(record: Row) -> Iterator[tuple[str, str]]:
    for attribute in dict.fromkeys(row["attribute"] for row in record["groups"] if "slice" not in row):
        groups, withheld = Fairness.read(record, {}).listed(attribute)
        gaps = {
            row["metric"]: row
            for row in record["fairness"]
            if row["attribute"] == attribute and row["value"] is not None
        }
        regression = any("mae" in row for row in groups)
        rate, metric = ("mae", "mae_difference") if regression else ("accuracy", "worst_group_accuracy")
        compared = _taking_part(groups, rate)[:: -1 if regression else 1]
        small = [row["group"] for row in groups if row["small"] and row not in compared]
        left_out = f" Left out as too small: {series(small)}." if small else ""
        left_out += f" Rows withheld for groups of under {FEWEST_ROWS}: {withheld:,}." if withheld else ""
        outcomes = list(_outcomes(attribute, groups, gaps))
        if len(compared) > 1:
            (worst, *_, best), name = compared, "mean absolute error" if regression else rate
            detail = f"Its {name} is {number(worst[rate])}, against {number(best[rate])} for “{best['group']}”."
            claim = f"“{worst['group']}” is served worst" + " of the groups that are compared" * bool(left_out)
            if worst[rate] == best[rate]:
                claim, detail = f"the groups that are compared have the same {name}", f"It is {number(best[rate])}."
            yield f"By {attribute}, {claim}.", detail + _luck(gaps.get(metric, {}).get("p_value")) + left_out
        elif sum(not row["small"] for row in groups) < 2 and not outcomes:
            yield f"By {attribute}, there are too few large groups to compare.", left_out.strip()
        yield from outcomes
    if subgroup := record["subgroup"]:
        who = "; ".join(f"{name} is {' or '.join(values)}" for name, values in subgroup["subgroup"].items())
        detail = f"On rows that the search did not see, it errs {subgroup['error_rate']:.0%} of the time there"
        detail += f", and {subgroup['error_rate_elsewhere']:.0%} elsewhere."
        yield f"The model errs most where {who}.", detail + _luck(subgroup["p_value"])


def _outcomes(attribute: str, groups: list[Row], gaps: dict[str, Row]) -> Iterator[tuple[str, str]]:
    for metric, (rate, verb) in _RATE_OF_GAP.items():
        gap, rule = gaps.get(metric), gaps.get(metric, {}).get("four_fifths")
        if gap and (rule or (gap["p_value"] or 1) < ALPHA / len(_RATE_OF_GAP)):
            low, *_, high = _taking_part(groups, rate)
            first, second = (low, high) if rule else (high, low)
            detail = (
                f"“{first['group']}” {verb} {first[rate]:.0%} of the time, and “{second['group']}” {second[rate]:.0%}."
            )
            claim = f"the four-fifths rule is {rule}" if rule else f"“{first['group']}” {verb} most often"
            yield f"By {attribute}, {claim}.", detail + _luck(gap["p_value"])


def clear_explanation_gaps(record: Row) -> list[Row]:
    """The gaps in explanation quality that are significant, allowing for their number."""
    rows = [
        row
        for row in record["explanation_gaps"]
        if row["metric"].startswith("explanation_gap/") and row["p_value"] is not None
    ]
    corrected = holm([row["p_value"] for row in rows])
    return [row for row, p_value in zip(rows, corrected) if p_value < ALPHA and row["value"] > _ROUNDING]


def _explanation_gaps(record: Row) -> Iterator[tuple[str, str]]:
    clear = clear_explanation_gaps(record)
    for attribute in dict.fromkeys(row["attribute"] for row in clear):
        metrics = dict.fromkeys(row["metric"].split("/")[1] for row in clear if row["attribute"] == attribute)
        yield (
            f"Explanations differ in quality by {attribute}.",
            f"The gaps in {series(metrics)} are unlikely to be chance.",
        )
