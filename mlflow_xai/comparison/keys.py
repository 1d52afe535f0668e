"""The change of each key between two runs, with its test."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlflow_xai.analyses.explanation_gaps import ExplanationGaps
from mlflow_xai.analyses.explanation_quality import ExplanationQuality
from mlflow_xai.analyses.fairness import Fairness
from mlflow_xai.analyses.performance import Performance
from mlflow_xai.comparison.compatibility import reads_other_columns
from mlflow_xai.core.findings import Finding
from mlflow_xai.core.keys import key
from mlflow_xai.core.results import PROBLEMS, RANDOM, Measure, Results, Row, Scores
from mlflow_xai.core.statistics import oriented
from mlflow_xai.fairness.buckets import BucketMeans
from mlflow_xai.fairness.changes import Change, Interval, Redrawn, paired, unpaired
from mlflow_xai.fairness.metrics import SWAP, VERSUS, GapMetric, judged_as

_HARMS = {"accuracy": "higher", "mae": "lower"}
_DENIALS = dict.fromkeys(("selection_rate", "true_positive_rate", "false_positive_rate"), "higher")
"""The direction in which a group gains on another. The second set needs a good outcome."""


@dataclass(frozen=True)
class KeyChange:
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


def unprefixed(results: Results) -> dict[str, float]:
    return {name.removeprefix(results.run.metric_prefix): value for name, value in results.metrics.items()}


def key_changes(first: Results, other: Results) -> dict[str, KeyChange]:
    """Runs that read other columns are compared on their decisions, and not on their explanations."""
    explained = not reads_other_columns(first, other)
    found = dict(_explanations(first, other) if explained else ())
    return found | dict(_audits(first, other, explained)) | _measures(first, other)


def harm_to_group(finding: Finding, first: Results, other: Results) -> Iterator[tuple[str, KeyChange]]:
    """The harmed group against the largest other one. An attribute's keys can stay level while the harm moves."""
    options = first.run.options
    for row in first[Fairness].groups if finding.topic == "fairness" else ():
        within = f" | {options['slice_by']}={row['slice']}" if "slice" in row else ""
        if finding.subject != f"{row.get('of', row['attribute'])}={row['group']}{within}":
            continue
        groups, _ = first[Fairness].listed(row["attribute"])
        largest = max((it for it in groups if it is not row), key=lambda it: it["n"], default=row)
        rates = _HARMS | (_DENIALS if options["favorable_label"] is not None else {})
        drawn = _two_groups(first, other, row["attribute"], (row["group"], largest["group"]))
        for rate, better in rates.items():
            if change := drawn and paired(GapMetric((rate,)), *drawn):
                gain = oriented((change.ci_low + change.ci_high) / 2, better)
                tested = replace(change, gain=gain, p_of_gain=change.p_value)
                yield f"{finding.subject}: {rate}", KeyChange(tested, unit=row.get(rate) or 1)


def _two_groups(first: Results, other: Results, attribute: str, names: tuple[str, str]) -> list[Redrawn] | None:
    """Each run's draws as if there were no other groups. None unless the runs share their buckets."""
    groups = [row["group"] for row in first[Fairness].listed(attribute)[0]]
    stored = [row for run in (first, other) for row in run[Fairness].buckets if row["attribute"] == attribute]
    if len(stored) < 2 or stored[0]["pairing"] != stored[1]["pairing"] or len({*names} & {*groups}) < 2:
        return None
    two, found = [groups.index(name) for name in names], []
    for means in map(BucketMeans.read, stored):
        parts: Row = {name: getattr(means, name)[two] for name in ("values", "weights", "units")}
        parts["sets_gaps"] = dict.fromkeys(means.sets_gaps, np.ones(2, dtype=bool))
        found.append(Redrawn(replace(means, **parts, deviations=means.deviations[:, two], pair=(0, 1))))
    return found


def _measures(first: Results, other: Results) -> dict[str, KeyChange]:
    """Those that the analyses declare."""
    before, after = (
        {name: measure for analysis in run.analyses for name, measure in analysis.measures(run).items()}
        for run in (first, other)
    )
    return {
        name: KeyChange(_by_intervals(old, after[name]) if name in after else None, about=old.about)
        for name, old in before.items()
    }


def _by_intervals(old: Measure, new: Measure) -> Change:
    # A best value beyond both intervals makes the distance from it follow the measure.
    best = max if old.better == "higher" else min
    metric = GapMetric((), parity=best(old.ci_low, old.ci_high, new.ci_low, new.ci_high))
    return unpaired(metric, (old.value, new.value), [(it.ci_low, it.ci_high) for it in (old, new)])


def _explanations(first: Results, other: Results) -> Iterator[tuple[str, KeyChange]]:
    logged, quality = unprefixed(first).keys() & unprefixed(other).keys(), first[ExplanationQuality]
    for (label, name), scores in first.scores.items():
        better, own = quality.about[name].better, label in quality.graded
        plain, gain = key("xai", name, label), key("xai", f"{name}_gain", label)
        if quality.about[name].logs_gain and gain in logged:
            pairs = [(run.scores[label, name], run.scores[RANDOM, name]) for run in (first, other)]
            before, after = (a.less(b) if better == "higher" else b.less(a) for a, b in pairs)
            yield gain, _by_sample(before, after, "higher", own)
        elif quality.about[name].logs_gain:
            yield gain, KeyChange(directed=own)
        if plain in logged:
            # The raw area favours an unsure model, so where there is a gain over the control, that decides.
            by = gain if quality.about[name].logs_gain and gain in logged else None
            yield plain, _by_sample(scores, other.scores[label, name], better, own, by)
        else:
            yield plain, KeyChange(directed=own)
    for name in unprefixed(first):
        # Such a key repeats the mean of the run's most faithful explainer, which need not be the other run's.
        if name.startswith("xai/headline/") and name != PROBLEMS and (old := _repeated(first, name)):
            new = _repeated(other, name)
            better = quality.about[old[1]].better
            yield name, _by_sample(first.scores[old], other.scores[new], better, True) if new else KeyChange()


def _repeated(results: Results, headline: str) -> tuple[str, str] | None:
    """The explainer and the metric whose mean that key has."""
    logged, quality = unprefixed(results), results[ExplanationQuality]
    tasks = [task for task in results.scores if task[0] in quality.graded and headline in logged]
    tasks = [task for task in tasks if quality.about[task[1]].category == headline.rpartition("/")[2]]
    return next((task for task in tasks if logged.get(key("xai", task[1], task[0])) == logged[headline]), None)


def _by_sample(before: Scores, after: Scores, better: str, directed: bool, judged_by: str | None = None) -> KeyChange:
    found = after.less(before).mean()
    defined = np.isfinite(before.values[np.isin(before.samples, after.samples)]).sum()
    if found.n <= defined / 2:
        why = f"It is defined on {found.n} of the {defined} shared samples on which it was defined before."
        return KeyChange(None, directed, judged_by=judged_by, why_untested=why)
    change = Change(oriented(found.mean, better), found.p_value, found.p_value, found.ci_low, found.ci_high)
    return KeyChange(change, directed, difference=found.mean, judged_by=judged_by)


def _audits(first: Results, other: Results, explained: bool) -> Iterator[tuple[str, KeyChange]]:
    """The model/ and fairness/ keys, one attribute at a time, since its draws are large."""
    runs, (before, after) = (first, other), (unprefixed(first), unprefixed(other))
    stored = [
        {None: run[Performance].performance_buckets} | {row["attribute"]: row for row in run[Fairness].buckets}
        for run in runs
    ]
    rows = [audit_rows(run) for run in runs]
    swaps_skipped = any(row["metric"] == SWAP for row in other.run.skipped)
    tables: dict[tuple[Any, ...], dict[str, GapMetric]] = {}
    for name, row in (rows[0] | rows[1]).items():
        groups = (row.get("group"), row.get("against")) if row["metric"].startswith(VERSUS) else ()
        if (metric := judged_as(row["metric"])) and (explained or groups or "/" not in row["metric"]):
            tables.setdefault((row["attribute"], *groups), {})[name] = metric
    for (attribute, *two), metrics in tables.items():
        if two:
            old, new = _two_groups(first, other, attribute, tuple(two)) or (None, None)
        else:
            old, new = (Redrawn(BucketMeans.read(means)) if (means := run.get(attribute)) else None for run in stored)
        for name, metric in metrics.items():
            if name.endswith(f"/{SWAP}") and name not in after and not explained and not swaps_skipped:
                yield name, KeyChange(directed=False)  # the model no longer reads the attribute
                continue
            change = paired(metric, old, new) if old and new and name in after else None
            if change is None and name in before and name in after:
                intervals = [_interval(metric, run[name], drawn) for run, drawn in zip(rows, (old, new))]
                change = unpaired(metric, (before[name], after[name]), intervals)
            in_units_of_labels = "model/rmse" in before and "/explanation_gap/" not in name
            about = _about(name, attribute, metric)
            yield name, KeyChange(change, unit=before["model/rmse"] if in_units_of_labels else 1, about=about)


def _about(name: str, attribute: str | None, metric: GapMetric) -> str:
    if attribute is None or "/explanation_gap/" in name:
        return "" if attribute else "accuracy"
    # These are no gaps. They rise and fall with the errors of all rows.
    of_errors = metric.form == "lowest" or (metric.pooled and not name.endswith(f"/{SWAP}"))
    return f"{'accuracy' if of_errors else 'fairness'} by {attribute.partition(' | ')[0]}"


def audit_rows(results: Results) -> dict[str, Row]:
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
