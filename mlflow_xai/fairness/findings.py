"""Which groups the model harms, judged from each group's rates and their intervals.

It reads only what every format version has stored, and tests each pair of groups on each rate (Newcombe, 1998).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from scipy import special

from mlflow_xai.core.findings import Finding, rows_to_settle
from mlflow_xai.core.results import Row
from mlflow_xai.core.statistics import ALPHA
from mlflow_xai.core.wording import number, percent, series
from mlflow_xai.fairness.withholding import FEWEST_ROWS

GAP, RATIO = 0.1, 0.8
_BIAS = 0.25
"""The gap in a regressor's mean error that matters, as a share of its RMSE."""
_FEWEST_FOR_AUC = 10


@dataclass(frozen=True)
class Rate:
    name: str
    title: str
    claim: str
    """About the group with the `low` value and the one with the `high`."""
    harmed: Literal["low", "high", "further from zero", "unknown"] = "low"
    gap: float = GAP
    ratio: bool = False
    """Whether a ratio below four fifths matters too."""
    kind: Literal["count", "share", "number"] = "count"
    leading: bool = False
    """A gap that is not leading, and runs against one that is, is told as part of it."""
    needed: bool = True
    """Whether a gap in it must be ruled out for the attribute to be ok."""


def rates_of(groups: list[Row], positive: object, favorable: bool) -> list[Rate]:
    """The rates that these groups have, the most telling first."""
    columns = groups[0] if groups else {}
    if "mae" in columns:
        rmse = math.sqrt(np.average([row["rmse"] ** 2 for row in groups], weights=[row["n"] for row in groups]))
        bias, error = (
            "the model's values run lower for {low} than for {high}, given the true ones",
            "the model's errors are larger for {high} than for {low}",
        )
        return [
            Rate("mean_error", "Mean error", bias, "further from zero", _BIAS * rmse, kind="number", leading=True),
            Rate("mae", "Mean absolute error", error, "high", math.inf, True, "number", leading=True),
        ]
    outcome = f"the good outcome (“{positive}”)" if favorable else f"“{positive}”"
    outcome = outcome.replace("{", "{{").replace("}", "}}")
    side: Literal["low", "unknown"] = "low" if favorable else "unknown"
    gets = f"{{low}} gets {outcome} less often than {{high}}"
    missed = f"{{low}} is wrongly denied {outcome} more often than {{high}}"
    lucky = f"{{low}} gets {outcome} by mistake less often than {{high}}"
    rates = [
        Rate("selection_rate", "Selection rate", gets, side, ratio=favorable, leading=True),
        Rate("true_positive_rate", "True positive rate", missed, side, leading=favorable),
        Rate("accuracy", "Accuracy", "the model is wrong more often for {low} than for {high}", leading=not favorable),
        Rate("false_positive_rate", "False positive rate", lucky, side),
    ]
    ranks = "the model's scores tell the classes apart less well for {low} than for {high}"
    scores = f"the probabilities of {outcome} run lower for {{low}} than for {{high}}, given what came true"
    rates += [Rate("roc_auc", "ROC AUC", ranks, kind="number", needed=False)]
    rates += [Rate("calibration_bias", "Probability less outcome", scores, side, kind="share", needed=False)]
    for name in columns:
        if name.startswith("recall_") and f"{name}_ci_low" in columns and not name.endswith("_gap"):
            label = name.removeprefix("recall_")
            claim = (
                f"“{label}” is missed more often".replace("{", "{{").replace("}", "}}") + " for {low} than for {high}"
            )
            rates.append(Rate(name, f"Recall of “{label}”", claim, needed=False))
    return sorted((rate for rate in rates if rate.name in columns), key=lambda rate: not rate.leading)


class Pairs:
    """One rate's gaps. In each matrix, the row is the group taken as low, and the column the one taken as high."""

    def __init__(self, rate: Rate, groups: list[Row], alpha: float) -> None:
        self.rate, self.groups = rate, groups
        self.value, low, high = (
            np.array([row[rate.name + end] for row in groups], dtype=float) for end in ("", "_ci_low", "_ci_high")
        )
        self.down, self.up = self.value - low, high - self.value
        self.gap = self.value - self.value[:, None]
        np.fill_diagonal(self.gap, np.nan)
        self.below, self.above = np.hypot(self.up[:, None], self.down), np.hypot(self.down[:, None], self.up)
        # From a 95% interval to one that allows for all the pairs. A mean of few rows has Student's longer tails.
        tail = alpha / (len(groups) * (len(groups) - 1))
        freedom = np.array([1e9 if rate.kind == "count" else row["n"] - 1 for row in groups])
        stretch = special.stdtrit(freedom, tail) / special.stdtrit(freedom, ALPHA / 2)
        stretch[[not self._has_sound_interval(row) for row in groups]] = np.nan
        self.by_chance = np.hypot((stretch * self.up)[:, None], stretch * self.down)
        self.matters = np.minimum(rate.gap, (1 - RATIO) * self.value if rate.ratio else np.inf) + 0 * self.gap
        self.large = (self.gap > 0) & (self.gap >= self.matters)

    def _has_sound_interval(self, row: Row) -> bool:
        """A count's interval holds for any number of rows. A mean's needs enough of them."""
        if self.rate.name == "roc_auc" and min(row["base_rate"], 1 - row["base_rate"]) * row["n"] < _FEWEST_FOR_AUC:
            return False
        return self.rate.kind == "count" or not row["small"] or self.rate.name in row.get("apart_in", ())

    def problems(self, privileged: object) -> list[tuple[int, int]]:
        """The (low, high) pairs whose gap is large and clear, those with the privileged or the largest groups first."""

        def obscurity(pair: tuple[int, int]) -> tuple[bool, int]:
            groups = [self.groups[place] for place in pair]
            return all(row["group"] != str(privileged) for row in groups), -sum(row["n"] for row in groups)

        found = np.argwhere(self.large & (self.gap > self.by_chance)).tolist()
        return sorted(((low, high) for low, high in found), key=obscurity)

    @cached_property
    def open(self) -> np.ndarray:
        """Whether the interval leaves room for a gap that matters."""
        ruled_out = self.gap + self.above <= self.rate.gap if self.rate.gap < math.inf else np.True_
        if self.rate.ratio:
            reach = np.hypot(self.down[:, None], RATIO * self.up)
            ruled_out = ruled_out & ((RATIO * self.value + reach <= self.value[:, None]) | (self.value == 0))
        return ~np.isnan(self.gap) & ~ruled_out

    def harmed(self, low: int, high: int) -> int | None:
        if self.rate.harmed == "further from zero":
            # Where both are off by about as much, noise must not decide, so it leans to the underrated one.
            return high if self.value[high] > -2 * self.value[low] else low
        return {"low": low, "high": high}.get(self.rate.harmed)

    def size(self, low: int, high: int) -> float:
        return float(self.gap[low, high] / self.matters[low, high]) if self.matters[low, high] else 0

    def claim(self, low: int, high: int) -> str:
        names = {"low": f"“{self.groups[low]['group']}”", "high": f"“{self.groups[high]['group']}”"}
        opposite = (
            self.rate.name == "mean_error" and self.value[low] + self.up[low] < 0 < self.value[high] - self.down[high]
        )
        return ("the model underrates {low} and overrates {high}" if opposite else self.rate.claim).format(**names)

    def evidence(self, low: int, high: int) -> str:
        shown, gap = number if self.rate.kind == "number" else percent, self.gap[low, high]
        of_one_label = self.rate.kind == "count" and self.rate.name not in ("selection_rate", "accuracy")
        size = "a group of {:,}" if of_one_label else "{:,} rows"
        sides = [
            f"{shown(self.value[g])} for “{self.groups[g]['group']}” ({size.format(self.groups[g]['n'])})"
            for g in (low, high)
        ]
        span = [gap, gap - self.below[low, high], gap + self.above[low, high]]
        if self.rate.kind == "number":
            sizes = "{} (95% interval {} to {})".format(*map(number, span))
        else:
            sizes = "{} points (95% interval {} to {})".format(*(percent(end).rstrip("%") for end in span))
        text = f"{self.rate.title}: {sides[0]} against {sides[1]}, a gap of {sizes}"
        text += (
            f" and a ratio of {self.value[low] / self.value[high]:.2f}."
            if self.rate.ratio and self.value[high]
            else "."
        )
        if self.rate.name == "selection_rate" and "base_rate" in self.groups[low]:
            text += " In the labels it is {} against {}.".format(
                *(percent(self.groups[g]["base_rate"]) for g in (low, high))
            )
        return text


def all_pairs(groups: list[Row], rates: list[Rate], alpha: float) -> list[Pairs]:
    """The rates share the chance of a false alarm. However many recalls there are, they count as one rate."""
    recalls = sum(rate.name.startswith("recall_") for rate in rates)
    shares = len(rates) - recalls + bool(recalls)
    tested = (
        Pairs(rate, groups, alpha / shares / (recalls if rate.name.startswith("recall_") else 1))
        for rate in (rates if len(groups) > 1 else ())
    )
    # There can be a thousand recalls, so only those that have something to say are kept.
    return [pairs for pairs in tested if pairs.rate.needed or pairs.problems(None)]


def harms(attribute: str, tested: list[Pairs], privileged: object) -> Iterator[Finding]:
    """One problem for each harmed group, with all its gaps. If the harm is unknown, the attribute is the subject."""
    found: dict[str, Finding] = {}
    told: dict[frozenset[int], str] = {}
    for pairs in tested:
        by_subject: dict[str, list[tuple[int, int]]] = {}
        for pair in pairs.problems(privileged):
            harmed = pairs.harmed(*pair)
            subject = attribute if harmed is None else f"{attribute}={pairs.groups[harmed]['group']}"
            first_told = told.setdefault(frozenset(pair), subject)
            by_subject.setdefault(subject if pairs.rate.leading else first_told, []).append(pair)
        for subject, (pair, *others) in by_subject.items():
            evidence = pairs.evidence(*pair)
            if earlier := found.get(subject):
                found[subject] = replace(earlier, evidence=f"{earlier.evidence} {evidence}")
                continue
            more = series(("“{}” below “{}”".format(*(pairs.groups[g]["group"] for g in other)) for other in others), 4)
            evidence += f" Also clear: {more}." if others else ""
            claim = f"By {attribute}, {pairs.claim(*pair)}."
            size = max(pairs.size(*each) for each in (pair, *others))
            found[subject] = Finding("fairness", "problem", subject, claim, evidence, size)
    for subject, finding in found.items():
        hint = " Set `favorable_label` to learn which group this harms." * (subject == attribute)
        yield replace(finding, evidence=finding.evidence + hint)


def without_harms(attribute: str, tested: list[Pairs], withheld: int, favorable: bool) -> Finding:
    """What can be said of an attribute that has no problem."""
    needed = [pairs for pairs in tested if pairs.rate.needed and not np.isnan(pairs.gap).all()]
    left_out = f" Rows withheld for groups of under {FEWEST_ROWS}: {withheld:,}." * bool(withheld)
    if not needed:
        remedy = f"It needs two groups of {FEWEST_ROWS} rows or more, predictions, and labels or a good outcome."
        return Finding(
            "fairness", "unchecked", attribute, f"By {attribute}, fairness was not checked.", remedy + left_out
        )
    rows = sum(row["n"] for row in needed[0].groups) + withheld
    doubts = [(pairs, low, high) for pairs in needed for low, high in np.argwhere(pairs.open).tolist()]
    if doubts:
        # A large gap settles it by becoming clear. Otherwise the interval that has furthest to shrink decides.
        large = [doubt for doubt in doubts if doubt[0].large[doubt[1:]]]
        pairs, low, high = min(large, key=_shrinking) if large else max(doubts, key=_shrinking)
        doubt = "the model treats the groups alike"
        evidence = pairs.evidence(*((low, high) if pairs.gap[low, high] >= 0 else (high, low)))
        if large and pairs.gap[low, high] > pairs.below[low, high]:
            doubt = pairs.claim(low, high)
            evidence += " Among so many comparisons, that could be chance."
        claim = f"By {attribute}, there are too few rows to tell whether {doubt}."
        evidence += f" {rows_to_settle(rows, _shrinking((pairs, low, high)), 1)}{left_out}"
        return Finding("fairness", "unclear", attribute, claim, evidence, pairs.size(low, high))
    widest = max(needed, key=lambda pairs: np.nanmax(pairs.gap / pairs.matters.clip(min=1e-300)))
    low, high = np.argwhere(widest.gap == np.nanmax(widest.gap))[0].tolist()
    evidence = f"Checked: {series(pairs.rate.title.lower() for pairs in needed)}. {widest.evidence(low, high)}"
    evidence += " Set `favorable_label` to check the four-fifths rule too." * (
        not favorable and widest.rate.kind == "count"
    )
    if withheld:
        claim = f"By {attribute}, the model treats the listed groups alike, but some are too small to check."
        return Finding("fairness", "unchecked", attribute, claim, evidence + left_out)
    return Finding(
        "fairness", "ok", attribute, f"By {attribute}, no gap between groups is large enough to matter.", evidence
    )


def _shrinking(doubt: tuple[Pairs, int, int]) -> float:
    """By how much this pair's interval must shrink. A gap on the very line would need endless rows, hence a floor."""
    pairs, low, high = doubt
    gap, matters = pairs.gap[low, high], pairs.matters[low, high]
    needed = np.fmax(pairs.by_chance[low, high], pairs.below[low, high])
    reach = needed if pairs.large[low, high] else pairs.above[low, high]
    distance = gap if pairs.large[low, high] else max(matters - gap, matters / 4)
    return float(reach / distance) if distance > 0 and not math.isnan(reach) else math.inf
