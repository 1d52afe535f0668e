"""Evaluations of the same data, each against the first."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mlflow_xai.analyses.explanation_gaps import ExplanationGaps
from mlflow_xai.analyses.explanation_quality import ExplanationQuality
from mlflow_xai.analyses.fairness import Fairness
from mlflow_xai.analyses.performance import Performance
from mlflow_xai.core.errors import InputError
from mlflow_xai.core.findings import Finding
from mlflow_xai.core.keys import key
from mlflow_xai.core.results import PROBLEMS, RANDOM, Measure, Results, Row, Scores, digest
from mlflow_xai.core.statistics import holm, oriented, verdict
from mlflow_xai.fairness.buckets import BucketMeans
from mlflow_xai.fairness.changes import Change, Interval, Redrawn, paired, unpaired
from mlflow_xai.fairness.metrics import GapMetric, judged_as
from mlflow_xai.fairness.withholding import WITHHELD
from mlflow_xai.report import markdown, page, terminal
from mlflow_xai.report.decision import NO_CHANGE, NOT_JUDGED, VANISHED, Challenger, ChangedProblem, Outcome, decide

AUDIT_SETTINGS = ["task", "threshold", "favorable_label", "min_group_size"]
EXPLANATION_SETTINGS = ["target", "baseline", "pooling", "relevance", "features", "categorical", "seed"]
EXPLANATION_SETTINGS += ["image", "mask_values", "channels_last", "fixed", "patch"]
"""The options that change a score, besides those of single attributes, explainers and metrics."""
COLUMNS = ["run", "key", "difference", "ci_low", "ci_high", "p_value", "before", "after", "verdict", "reason"]
_HARMS = {"accuracy": "higher", "mae": "lower"}
_DENIALS = dict.fromkeys(("selection_rate", "true_positive_rate", "false_positive_rate"), "higher")
"""The direction in which a group gains on another. The second set needs a good outcome."""
_ROUNDING = 1e-5
"""One model's figures differ by less than this share between devices and batch sizes."""


@dataclass(frozen=True)
class _Key:
    """What is known of one key's change."""

    change: Change | None = None
    directed: bool = True
    """Whether one direction is the better one."""
    unit: float = 1
    """The size of figure whose rounding it inherits."""
    difference: float | None = None
    """On the samples that both runs have."""
    judged_by: str | None = None
    about: str = ""
    """What it says of the model's decisions, as in "better in accuracy". Empty for a score of the explanations."""
    why_untested: str = "The runs stored too little to tell its change from chance. Evaluate both again, on more rows."


class Comparison:
    """`table` has a row for each later run and key. A difference is that run less the first."""

    def __init__(self, runs: list[tuple[str, str, Results]]) -> None:
        """Each run is its id, its name and its results."""
        self.runs = runs
        for run, _, results in runs[1:]:
            if differences := list(_differences(runs[0][2], results)):
                raise InputError(
                    f"The runs {runs[0][0]} and {run} cannot be compared: {'; '.join(differences)}. Evaluate both on "
                    "the same data with the same options."
                )

    @cached_property
    def challengers(self) -> list[Challenger]:
        """Each later run, with its changes of keys and of problems."""
        first = self.runs[0][2]
        return [Challenger(run, *_changes(first, results)) for run, _, results in self.runs[1:]]

    @cached_property
    def table(self) -> pd.DataFrame:
        """`p_value` is for its row alone. `verdict` allows for the number of rows that a run has."""
        return pd.DataFrame([{"run": it.run} | row for it in self.challengers for row in it.rows], columns=COLUMNS)

    @property
    def problems(self) -> pd.DataFrame:
        """Each problem of the first run or a later one, whether it is new or gone, and whether that is clear."""
        rows = [
            {"run": it.run, "change": problem.change, "clear": problem.clear} | vars(problem.finding)
            for it in self.challengers
            for problem in it.problems
        ]
        return pd.DataFrame(rows, columns=["run", "topic", "subject", "claim", "change", "clear"])

    @property
    def decision(self) -> str:
        """Which run to take and why, in words."""
        return terminal.decisions(self._outcome)

    @cached_property
    def _outcome(self) -> Outcome:
        return decide(self.runs, self.challengers)

    @property
    def worse(self) -> pd.DataFrame:
        """The rows of a significant change for the worse."""
        return self.table[self.table["verdict"] == "worse"]

    def html(self) -> str:
        """A page with the decision, the differences, and the same samples' heatmaps side by side."""
        return page.comparison(self.runs, self._outcome)

    def markdown(self) -> str:
        """The decision and the clear changes, for a pull request."""
        return markdown.comparison(self._outcome)

    def __repr__(self) -> str:
        return f"{self.decision}\n\n{terminal.differences(self._outcome)}"

    def _repr_html_(self) -> str:
        return page.framed(self.html())


def _differences(first: Results, other: Results) -> Iterator[str]:
    parts, same_inputs = (first.run.data.parts, other.run.data.parts), not _other_columns(first, other)
    for name in dict.fromkeys([*parts[0], *parts[1]]):
        ours, theirs = (found.get(name) for found in parts)
        optional = name == "masks" or name.startswith("sensitive/")
        free = name.startswith(("predictions", "attributions/")) or (name == "inputs" and not same_inputs)
        if ours != theirs and not free and (not optional or (ours and theirs)):
            yield f"the data differ in `{name}`"
    if first.run.data.rows != other.run.data.rows:
        yield f"the data have {first.run.data.rows} rows against {other.run.data.rows}"
    options = first.run.options, other.run.options
    settings = AUDIT_SETTINGS + EXPLANATION_SETTINGS * same_inputs
    pairs = {name: [found.get(name) for found in options] for name in settings}
    attributes = [set(results[Fairness].attributes) for results in (first, other)]
    shared = dict.fromkeys(("privileged", "bins"), attributes[0] & attributes[1])
    shared |= {kind: options[0][kind].keys() & options[1][kind].keys() for kind in ("explainers", "metrics")}
    for kind in shared.keys() - ([] if same_inputs else ["explainers"]):
        pairs |= {f"{kind}.{name}": [found[kind].get(name) for found in options] for name in shared[kind]}
    for name, (ours, theirs) in sorted(pairs.items()):
        if not _same(ours, theirs):
            yield f"`{name}` is {ours!r:.100} against {theirs!r:.100}"


def _same(ours: Any, theirs: Any) -> bool:
    """Format version 1 stored options whole which later ones withhold, or store as a digest."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(_same(ours[name], theirs[name]) for name in ours)
    withheld = WITHHELD in (ours, theirs) and None not in (ours, theirs)
    return ours == theirs or withheld or digest(ours) == theirs or ours == digest(theirs)


def _other_columns(first: Results, other: Results) -> bool:
    """Whether the runs read other columns of the same people, whom their labels or their groups show to be the same."""
    ours, theirs = first.run.data.parts, other.run.data.parts
    known = any(name == "targets" or name.startswith("sensitive/") for name in ours.keys() & theirs.keys())
    other_names = first.run.data.columns != other.run.data.columns or ("inputs" in ours) != ("inputs" in theirs)
    return known and other_names and ours.get("inputs") != theirs.get("inputs")


def _unprefixed(results: Results) -> dict[str, float]:
    return {name.removeprefix(results.run.metric_prefix): value for name, value in results.metrics.items()}


def _changes(first: Results, other: Results) -> tuple[list[Row], list[ChangedProblem]]:
    """All tests of keys and of problems share one correction, and so one chance of a false alarm."""
    before, after, prefix = _unprefixed(first), _unprefixed(other), first.run.metric_prefix
    explained = not _other_columns(first, other)
    found = dict([*(_explanations(first, other) if explained else ()), *_audits(first, other, explained)])
    found |= _measures(first, other)
    old, new = (
        {(it.topic, it.subject): it for it in run.ranked_findings if it.label in ("problem", "accepted")}
        for run in (first, other)
    )
    deciding = {}
    for name, finding in (old | new).items():
        own = dict(_of_group(finding, first, other)) if (name in old) != (name in new) else {}
        found |= own
        deciding[name] = [*own, *_deciding(finding, other if name in new else first)]
    tests = {name: it.change for name, it in found.items() if it.change and it.directed and not it.judged_by}
    corrected = dict(zip(tests, holm([change.p_of_gain for change in tests.values()])))

    def judged(name: str) -> tuple[str, str]:
        if name not in found or not found[name].directed:
            return "", "" if explained else "The runs read different input columns."
        if name in before and name not in after and name not in tests:
            return VANISHED, "It is skipped, undefined or not asked for."
        known, change = found[name], tests.get(name)
        if known.judged_by:
            return judged(known.judged_by)[0], f"This is the verdict of {prefix}{known.judged_by}."
        rounding = _ROUNDING * max(abs(before.get(name, 0)), abs(after.get(name, 0)), known.unit)
        if change and abs(change.gain) <= rounding:
            return NO_CHANGE, ""
        if change and not math.isnan(change.p_of_gain):
            return verdict(change.gain, corrected[name], NO_CHANGE), ""
        # What moved for the better needs no test to show that it is not worse.
        return NO_CHANGE if change and change.gain > 0 else NOT_JUDGED, known.why_untested

    problems = []
    for name, finding in (new | old | new).items():
        if finding.level != "problem":
            continue
        verdicts = {judged(each)[0] for each in deciding[name] if each in tests}
        keys = [prefix + each for each in deciding[name]]
        if name in old and name in new:
            problems.append(ChangedProblem(finding, "stays", False, keys))
        elif name in new:
            problems.append(
                ChangedProblem(finding, "new" if verdicts else "unchecked before", "worse" in verdicts, keys)
            )
        else:
            problems.append(
                ChangedProblem(finding, "gone" if verdicts else "unchecked now", "better" in verdicts, keys)
            )
    rows = []
    # A key that only the later run has counts where it can be tested, since a small group may have come to set a gap.
    for name in [*before, *(name for name in after if name not in before and name in tests)]:
        was, now, known = before.get(name, math.nan), after.get(name, math.nan), found.get(name, _Key())
        row = dict.fromkeys(COLUMNS[1:], math.nan) | (vars(known.change) if known.change else {})
        row |= {"key": prefix + name, "before": was, "after": now, "about": known.about}
        row["difference"] = now - was if known.difference is None else known.difference
        outcome = _of_problems(problems, name in after) if name == PROBLEMS else judged(name)
        rows.append(row | dict(zip(("verdict", "reason"), outcome)))
    return rows, problems


def _of_problems(problems: list[ChangedProblem], counted: bool) -> tuple[str, str]:
    """The verdict of their count. No number of problems that are gone makes up for a new one."""
    clear = {problem.change for problem in problems if problem.clear}
    if not counted:
        return VANISHED, "The run is partial, or checked nothing."
    if "new" in clear:
        return "worse", "A problem is new."
    return ("better", "A problem is gone.") if clear else (NO_CHANGE, "")


def _deciding(finding: Finding, results: Results) -> list[str]:
    """The keys and measures whose change shows whether that problem came or went by more than chance."""
    for analysis in results.analyses:
        if (measures := analysis.measures(results)) and finding.claim in (
            it.claim for it in analysis.findings(results)
        ):
            return list(analysis.deciding(finding) or measures)
    if finding.topic == "explainer":
        about = results[ExplanationQuality].about
        names = [name for name in about if about[name].category in ("faithfulness", "randomisation")]
        return [key("xai", name + end, finding.subject) for name in names for end in ("", "_gain")]
    kinds = {"performance": None, "fairness": False, "explanation_gap": True}
    rows = {
        name: row.get("of", row["attribute"])
        for name, row in _audit_rows(results).items()
        if kinds.get(finding.topic, "") == (row["attribute"] and row["metric"].startswith("explanation_gap/"))
    }
    return [name for name, of in rows.items() if f"{finding.subject}=".startswith(f"{of}=")] or list(rows)


def _of_group(finding: Finding, first: Results, other: Results) -> Iterator[tuple[str, _Key]]:
    """The harmed group against the largest other one. An attribute's keys can stay level while the harm moves."""
    options = first.run.options
    for row in first[Fairness].groups if finding.topic == "fairness" else ():
        within = f" | {options['slice_by']}={row['slice']}" if "slice" in row else ""
        if finding.subject != f"{row.get('of', row['attribute'])}={row['group']}{within}":
            continue
        groups, _ = first[Fairness].listed(row["attribute"])
        stored = [it for run in (first, other) for it in run[Fairness].buckets if it["attribute"] == row["attribute"]]
        if len(stored) < 2 or len(groups) < 2 or row not in groups or stored[0]["pairing"] != stored[1]["pairing"]:
            return
        two = [groups.index(row), groups.index(max((it for it in groups if it is not row), key=lambda it: it["n"]))]
        rates = _HARMS | (_DENIALS if options["favorable_label"] is not None else {})
        old, new = (Redrawn(_narrowed(BucketMeans.read(means), two, list(rates))) for means in stored)
        for rate, better in rates.items():
            if change := paired(GapMetric((rate,)), old, new):
                gain = oriented((change.ci_low + change.ci_high) / 2, better)
                tested = replace(change, gain=gain, p_of_gain=change.p_value)
                yield f"{finding.subject}: {rate}", _Key(tested, unit=row.get(rate) or 1)


def _narrowed(means: BucketMeans, two: list[int], rates: list[str]) -> BucketMeans:
    parts: Row = {name: getattr(means, name)[two] for name in ("values", "weights", "units")}
    sets_gaps = {rate: np.ones(2, dtype=bool) for rate in rates}
    return replace(means, **parts, deviations=means.deviations[:, two], sets_gaps=sets_gaps, pair=(0, 1))


def _measures(first: Results, other: Results) -> dict[str, _Key]:
    """Those that the analyses declare."""
    before, after = (
        {name: measure for analysis in run.analyses for name, measure in analysis.measures(run).items()}
        for run in (first, other)
    )
    return {
        name: _Key(_by_intervals(old, after[name]) if name in after else None, about=old.about)
        for name, old in before.items()
    }


def _by_intervals(old: Measure, new: Measure) -> Change:
    # A best value beyond both intervals makes the distance from it follow the measure.
    best = max if old.better == "higher" else min
    metric = GapMetric((), parity=best(old.ci_low, old.ci_high, new.ci_low, new.ci_high))
    return unpaired(metric, (old.value, new.value), [(it.ci_low, it.ci_high) for it in (old, new)])


def _explanations(first: Results, other: Results) -> Iterator[tuple[str, _Key]]:
    logged, quality = _unprefixed(first).keys() & _unprefixed(other).keys(), first[ExplanationQuality]
    for (label, name), scores in first.scores.items():
        better, own = quality.about[name].better, label in quality.graded
        plain, gain = key("xai", name, label), key("xai", f"{name}_gain", label)
        if quality.about[name].logs_gain and gain in logged:
            pairs = [(run.scores[label, name], run.scores[RANDOM, name]) for run in (first, other)]
            before, after = (a.less(b) if better == "higher" else b.less(a) for a, b in pairs)
            yield gain, _by_sample(before, after, "higher", own)
        elif quality.about[name].logs_gain:
            yield gain, _Key(directed=own)
        if plain in logged:
            # The raw area favours an unsure model, so where there is a gain over the control, that decides.
            by = gain if quality.about[name].logs_gain and gain in logged else None
            yield plain, _by_sample(scores, other.scores[label, name], better, own, by)
        else:
            yield plain, _Key(directed=own)
    for name in _unprefixed(first):
        # Such a key repeats the mean of the run's most faithful explainer, which need not be the other run's.
        if name.startswith("xai/headline/") and name != PROBLEMS and (old := _repeated(first, name)):
            new = _repeated(other, name)
            better = quality.about[old[1]].better
            yield name, _by_sample(first.scores[old], other.scores[new], better, True) if new else _Key()


def _repeated(results: Results, headline: str) -> tuple[str, str] | None:
    """The explainer and the metric whose mean that key has."""
    logged, quality = _unprefixed(results), results[ExplanationQuality]
    tasks = [task for task in results.scores if task[0] in quality.graded and headline in logged]
    tasks = [task for task in tasks if quality.about[task[1]].category == headline.rpartition("/")[2]]
    return next((task for task in tasks if logged.get(key("xai", task[1], task[0])) == logged[headline]), None)


def _by_sample(before: Scores, after: Scores, better: str, directed: bool, judged_by: str | None = None) -> _Key:
    found = after.less(before).mean()
    defined = np.isfinite(before.values[np.isin(before.samples, after.samples)]).sum()
    if found.n <= defined / 2:
        why = f"It is defined on {found.n} of the {defined} shared samples on which it was defined before."
        return _Key(None, directed, judged_by=judged_by, why_untested=why)
    change = Change(oriented(found.mean, better), found.p_value, found.p_value, found.ci_low, found.ci_high)
    return _Key(change, directed, difference=found.mean, judged_by=judged_by)


def _audits(first: Results, other: Results, explained: bool) -> Iterator[tuple[str, _Key]]:
    """The model/ and fairness/ keys, one attribute at a time, since its draws are large."""
    runs, (before, after) = (first, other), (_unprefixed(first), _unprefixed(other))
    stored = [
        {None: run[Performance].performance_buckets} | {row["attribute"]: row for row in run[Fairness].buckets}
        for run in runs
    ]
    rows = [_audit_rows(run) for run in runs]
    by_attribute: dict[str | None, dict[str, GapMetric]] = {}
    for name, row in (rows[0] | rows[1]).items():
        if (metric := judged_as(row["metric"])) and (explained or "/" not in row["metric"]):
            by_attribute.setdefault(row["attribute"], {})[name] = metric
    for attribute, metrics in by_attribute.items():
        old, new = (Redrawn(BucketMeans.read(means)) if (means := run.get(attribute)) else None for run in stored)
        for name, metric in metrics.items():
            change = paired(metric, old, new) if old and new and name in after else None
            if change is None and name in before and name in after:
                intervals = [_interval(metric, run[name], drawn) for run, drawn in zip(rows, (old, new))]
                change = unpaired(metric, (before[name], after[name]), intervals)
            in_units_of_labels = "model/rmse" in before and not name.count("/explanation_gap/")
            about = _about(name, attribute, metric)
            yield name, _Key(change, unit=before["model/rmse"] if in_units_of_labels else 1, about=about)


def _about(name: str, attribute: str | None, metric: GapMetric) -> str:
    if attribute is None or "/explanation_gap/" in name:
        return "" if attribute else "accuracy"
    # These are no gaps. They rise and fall with the errors of all rows.
    of_errors = metric.form == "lowest" or (metric.pooled and not name.endswith("/swap_rate"))
    return f"{'accuracy' if of_errors else 'fairness'} by {attribute.partition(' | ')[0]}"


def _audit_rows(results: Results) -> dict[str, Row]:
    """Each model/ and fairness/ key's attribute, metric and stored interval."""
    figures, gaps = (
        results[Performance].performance,
        results[Fairness].fairness + results[ExplanationGaps].explanation_gaps,
    )
    rows = {f"model/{name}": {"attribute": None, "metric": name} | vars(figure) for name, figure in figures.items()}
    rows |= {row["key"].removeprefix(results.run.metric_prefix): row for row in gaps}
    return {name: row for name, row in rows.items() if row["value"] is not None}


def _interval(metric: GapMetric, row: Row, drawn: Redrawn | None) -> Interval:
    if row["ci_low"] is not None and row["ci_high"] is not None:
        return row["ci_low"], row["ci_high"]
    return drawn.interval(metric) if drawn else (math.nan, math.nan)
