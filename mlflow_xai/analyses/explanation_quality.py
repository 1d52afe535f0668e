"""How good is each explainer on this model?"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from mlflow_xai.core.findings import MODEL, Finding, rows_to_settle
from mlflow_xai.core.keys import key
from mlflow_xai.core.results import RANDOM, Analysis, Results, Row
from mlflow_xai.core.statistics import ALPHA, holm, oriented
from mlflow_xai.core.wording import number, series

if TYPE_CHECKING:
    from mlflow_xai.engine.context import Context

_GAIN = 0.5
"""The gain over a control that matters, in standard deviations of the samples' gains."""
_UNMOVED = 0.9
"""A map this alike under random weights shows the input, and not the model."""
_FAITHFULNESS, _LOCALISATION = "faithfulness_correlation", "relevance_mass_accuracy"
_ROUNDING, _FEWEST_SAMPLES = 1e-4, 10


@dataclass(frozen=True)
class Lead:
    """One explainer against another on one metric, paired by sample. Above zero is better."""

    metric: str
    other: str
    n: int
    gain: float
    reach: float
    """From the gain to either end of its 95% interval."""
    spread: float
    p_value: float

    @property
    def sign(self) -> int:
        """1 for a clear win, -1 for a clear loss, and else 0."""
        return int(math.copysign(1, self.gain)) if self.p_value < ALPHA else 0

    def __str__(self) -> str:
        span = f"{number(self.gain - self.reach)} to {number(self.gain + self.reach)}"
        return f"In {self.metric}, its gain over {self.other} is {number(self.gain)} (95% interval {span})."


@dataclass(frozen=True)
class ExplainerInfo:
    signed: bool | None
    control: bool


@dataclass(frozen=True)
class MetricInfo:
    category: str
    better: str
    question: str
    paper: str
    logs_gain: bool


@dataclass(frozen=True)
class ExplanationQuality(Analysis):
    position = 20
    tables = (
        ("summary", "explainer metric n mean ci_low ci_high std median undefined why_undefined gain p_value verdict"),
        ("importance", "explainer feature share"),
    )

    explainers: dict[str, ExplainerInfo] = field(default_factory=dict)
    about: dict[str, MetricInfo] = field(default_factory=dict)
    summary: list[Row] = field(default_factory=list)
    curves: list[Row] = field(default_factory=list)
    importance: list[Row] = field(default_factory=list)
    poolings: list[Row] = field(default_factory=list)
    heatmaps: list[Row] = field(default_factory=list)
    """The index of `Results.pictures`."""
    default_explainers: bool = False
    """Whether we chose them, and not the user."""

    @classmethod
    def run(cls, context: Context) -> Self:
        from mlflow_xai.engine.plan import default_explainers

        plan, summary = context.plan, context.summary
        about = {
            name: MetricInfo(metric.category, metric.better, metric.question, metric.paper, metric.logs_gain)
            for name, metric in plan.metrics.items()
        }
        if summary is None:
            return cls(about=about)
        explainers = {
            label: ExplainerInfo(explainer.method.signed, label in plan.controls)
            for label, explainer in plan.explainers.items()
            if label in dict(plan.tasks)
        }
        table, heatmaps = summary.table(context.skipped), summary.heatmaps(context.outcomes, context.class_names)
        defaults = {choice.label for choice in default_explainers(context.model, context.samples)}
        ours = bool(defaults) and defaults == {choice.label for choice in plan.choices}
        return cls(explainers, about, table, *summary.totals(), summary.poolings(), heatmaps, ours)

    def metrics(self, results: Results) -> dict[str, float | None]:
        found = {}
        for row in self.summary:
            found[key("xai", row["metric"], row["explainer"])] = row["mean"]
            if self.about[row["metric"]].logs_gain and row["explainer"] != RANDOM:
                found[key("xai", f"{row['metric']}_gain", row["explainer"])] = row["gain"]
        faithful = {label: found.get(key("xai", _FAITHFULNESS, label)) for label in self.graded}
        best = max(faithful, key=lambda label: np.nan_to_num(np.float64(faithful[label]), nan=-2), default="")
        headline = {"faithfulness": _FAITHFULNESS, "localisation": _LOCALISATION}
        return found | {
            f"xai/headline/{name}": found.get(key("xai", metric, best)) for name, metric in headline.items() if best
        }

    def findings(self, results: Results) -> Iterator[Finding]:
        if not self.graded:
            why = (
                _why_skipped(results, None)
                or "It needs a model or attributions, and an explanation metric in `metrics`."
            )
            yield Finding("explainer", "unchecked", MODEL, "No explanations were graded.", why)
            return
        means = {(row["explainer"], row["metric"]): row["mean"] for row in self.summary if row["mean"] is not None}
        strongest = {}
        for name, about in self.about.items():
            controls = [label for label in self.explainers if label not in self.graded and (label, name) in means]
            if about.category == "faithfulness" and controls:
                strongest[name] = max(controls, key=lambda label: oriented(means[label, name], about.better))
        leads = {label: self._leads(results, label, strongest) for label in self.graded}
        found = {label: self._verdict(results, label, leads[label]) for label in self.graded}
        good = sorted((label for label in found if found[label].level == "ok"), key=lambda label: -found[label].size)
        if len(good) > 1:
            tests = {label: self._leads(results, good[0], dict.fromkeys(strongest, label)) for label in good[1:]}
            tied = [label for label in tests if sum(lead.sign for lead in tests[label]) <= 0]
            claim = f"For this model, trust {series([good[0], *tied])} most"
            differ = any(lead.sign for label in tied for lead in tests[label])
            why = "the tests disagree on their order" if differ else "the data cannot tell them apart"
            claim += f", since {why}." if tied else "."
            evidence = " ".join(f"{label}: {found[label].evidence}" for label in [good[0], *tied])
            evidence += (
                f" {good[0]} is clearly ahead of {series(label for label in tests if label not in tied)}."
                if len(tied) < len(tests)
                else ""
            )
            found[good[0]] = replace(
                found[good[0]], subject=", ".join([good[0], *tied]), claim=claim, evidence=evidence
            )
            found = {label: finding for label, finding in found.items() if label not in tied}
        yield from _with_the_weak_as_advice(found) if self.default_explainers else found.values()
        for label in results.run.options["explainers"]:
            if label not in self.explainers and (why := _why_skipped(results, label)):
                yield Finding("explainer", "unchecked", label, f"{label} was not graded.", why)

    def _leads(self, results: Results, label: str, others: dict[str, str]) -> list[Lead]:
        """Against each metric's other explainer, with Holm's correction for the number of metrics."""
        found = []
        for name, other in others.items():
            if (label, name) not in results.scores or (other, name) not in results.scores:
                continue
            own = results.scores[label, name]
            differences = own.less(results.scores[other, name])
            if (mean := differences.mean()).n:
                # Two methods that are equal on this model still differ by rounding, and all to one side.
                equal = abs(mean.mean) <= _ROUNDING * np.nanmean(np.abs(own.values))
                gain, spread = oriented(mean.mean, self.about[name].better), float(np.nanstd(differences.values))
                found.append(
                    Lead(name, other, mean.n, gain, mean.ci_high - mean.mean, spread, 1 if equal else mean.p_value)
                )
        return [replace(lead, p_value=p) for lead, p in zip(found, holm([lead.p_value for lead in found]))]

    def _verdict(self, results: Results, label: str, leads: list[Lead]) -> Finding:
        for row in self.summary:
            clear = row["n"] > 1 and row["ci_low"] is not None and row["ci_low"] > _UNMOVED
            if (row["explainer"], row["metric"]) == (label, "model_parameter_randomisation") and clear:
                claim = f"Do not rely on {label}, whose maps hardly change when the model's weights are made random."
                evidence = f"On {row['n']:,} samples the maps stay {number(row['mean'])} alike"
                evidence += f" (95% interval {number(row['ci_low'])} to {number(row['ci_high'])})."
                return Finding("explainer", "problem", label, claim, evidence)
        if not leads:
            why = "It needs a model, `controls`, and maps that are not all zero."
            if all(about.category != "faithfulness" for about in self.about.values()):
                why = "Add `faithfulness` to `metrics`."
            return Finding(
                "explainer", "unchecked", label, f"Whether {label} is true to the model was not checked.", why
            )
        wins, losses = (sum(lead.sign == sign for lead in leads) for sign in (1, -1))
        gains, reaches = np.array([(lead.gain, lead.reach) for lead in leads]).T / [
            lead.spread or 1e-12 for lead in leads
        ]
        rows, gain, reach = max(lead.n for lead in leads), float(np.mean(gains.clip(-9, 9))), float(np.median(reaches))
        evidence = f"In tests of faithfulness against the strongest control, on {rows:,} samples, "
        evidence += f"it wins {wins} and loses {losses} of {len(leads)}."
        if wins > losses:
            claim = f"{label} points to what the model uses, better than maps that know nothing of the model."
            # Clear wins rank first, and the mean gain breaks ties.
            return Finding(
                "explainer", "ok", label, claim, f"{evidence} {leads[gains.argmax()]}", wins - losses + gain / 20
            )
        evidence += f" {leads[gains.argmin() if losses else gains.argmax()]}"
        if self.explainers[label].signed is False and results.run.options["relevance"] == "signed":
            evidence += ' Its maps have no sign, which these tests read. `relevance="abs"` compares sizes alone.'
        if losses > wins or (not wins and rows >= _FEWEST_SAMPLES and np.median(gains + reaches) < _GAIN):
            claim = f"Do not rely on {label}, which is no better than a map that knows nothing of the model."
            return Finding("explainer", "problem", label, claim, evidence, -gain)
        claim = f"It is unclear whether {label} is better than a map that knows nothing of the model."
        settle = rows_to_settle(max(rows, _FEWEST_SAMPLES), reach, max(gain, _GAIN - gain), "samples")
        return Finding(
            "explainer", "unclear", label, claim, f"{evidence} {'The tests disagree.' if wins else settle}", gain
        )

    @property
    def graded(self) -> list[str]:
        """The explainers that are not controls."""
        return [label for label, explainer in self.explainers.items() if not explainer.control]


def _with_the_weak_as_advice(found: dict[str, Finding]) -> list[Finding]:
    """We try several explainers to find a good one, so a weak one is no problem unless all are."""
    weak = {label: finding for label, finding in found.items() if finding.level == "problem"}
    others = sorted((finding for label, finding in found.items() if label not in weak), key=Finding.rank)
    best = next((finding for level in ("ok", "unclear") for finding in others if finding.level == level), None)
    if not weak or not best:
        return list(found.values())
    claim = f"{best.claim.removesuffix('.')}, but do not rely on {series(weak)}."
    evidence = " ".join([best.evidence, *(f"{label}: {finding.evidence}" for label, finding in weak.items())])
    return [replace(best, claim=claim, evidence=evidence) if finding is best else finding for finding in others]


def _why_skipped(results: Results, label: str | None) -> str:
    """The first skip of that explainer, or of any."""
    rows = [row for row in results.run.skipped if row["explainer"] and label in (None, row["explainer"])]
    return next((f"{row['reason']} {row['remedy']}" for row in rows), "")
