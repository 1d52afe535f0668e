"""Evaluations of the same data, each against the first."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mlflow_xai.analyses.explanation_gaps import ExplanationGaps
from mlflow_xai.analyses.explanation_quality import ExplanationQuality
from mlflow_xai.analyses.fairness import Fairness
from mlflow_xai.analyses.performance import Performance
from mlflow_xai.core.errors import InputError
from mlflow_xai.core.keys import key
from mlflow_xai.core.results import RANDOM, Results, Row, Scores, digest
from mlflow_xai.core.statistics import holm, oriented, verdict
from mlflow_xai.fairness.buckets import BucketMeans
from mlflow_xai.fairness.changes import Change, Interval, Redrawn, paired, unpaired
from mlflow_xai.fairness.metrics import GapMetric, judged_as
from mlflow_xai.fairness.withholding import WITHHELD
from mlflow_xai.report import page, terminal

AUDIT_SETTINGS = ["task", "threshold", "favorable_label", "min_group_size"]
EXPLANATION_SETTINGS = ["target", "baseline", "pooling", "relevance", "features", "categorical", "seed"]
EXPLANATION_SETTINGS += ["image", "mask_values", "channels_last", "fixed", "patch"]
"""The options that change a score, besides those of single attributes, explainers and metrics."""
COLUMNS = ["run", "key", "difference", "ci_low", "ci_high", "p_value", "before", "after", "verdict", "reason"]
NO_CHANGE, VANISHED, NOT_JUDGED = "no clear change", "vanished", "cannot be judged"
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
    def table(self) -> pd.DataFrame:
        """`p_value` is for its row alone. `verdict` allows for the number of rows that a run has."""
        first = self.runs[0][2]
        rows = [{"run": run} | row for run, _, results in self.runs[1:] for row in _rows(first, results)]
        return pd.DataFrame(rows, columns=COLUMNS)

    @property
    def worse(self) -> pd.DataFrame:
        """The rows of a significant change for the worse."""
        return self.table[self.table["verdict"] == "worse"]

    def html(self) -> str:
        """A page with the differences, and the same samples' heatmaps side by side."""
        return page.comparison(self.runs, self.table)

    def __repr__(self) -> str:
        return terminal.differences(self.runs, self.table)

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
    """Without the headline keys, which only sum up the others."""
    found = {name.removeprefix(results.run.metric_prefix): value for name, value in results.metrics.items()}
    return {name: value for name, value in found.items() if not name.startswith("xai/headline/")}


def _rows(first: Results, other: Results) -> Iterator[Row]:
    before, after, prefix = _unprefixed(first), _unprefixed(other), first.run.metric_prefix
    explained = not _other_columns(first, other)
    found = dict([*(_explanations(first, other) if explained else ()), *_audits(first, other, explained)])
    tests = {name: it.change for name, it in found.items() if it.change and it.directed and not it.judged_by}
    corrected = dict(zip(tests, holm([change.p_of_gain for change in tests.values()])))

    def judged(name: str) -> tuple[str, str]:
        if name not in found or not found[name].directed:
            return "", "" if explained else "The runs read different input columns."
        if name not in after:
            return VANISHED, "It is skipped, undefined or not asked for."
        known, change = found[name], tests.get(name)
        if known.judged_by:
            return judged(known.judged_by)[0], f"This is the verdict of {prefix}{known.judged_by}."
        rounding = _ROUNDING * max(abs(before.get(name, 0)), abs(after[name]), known.unit)
        if change and abs(change.gain) <= rounding:
            return NO_CHANGE, ""
        if change and not math.isnan(change.p_of_gain):
            return verdict(change.gain, corrected[name], NO_CHANGE), ""
        # What moved for the better needs no test to show that it is not worse.
        return NO_CHANGE if change and change.gain > 0 else NOT_JUDGED, known.why_untested

    # A key that only the later run has counts where it can be tested, since a small group may have come to set a gap.
    for name in [*before, *(name for name in after if name not in before and name in tests)]:
        old, new, known = before.get(name, math.nan), after.get(name, math.nan), found.get(name, _Key())
        row = {"key": prefix + name, "before": old, "after": new} | (vars(known.change) if known.change else {})
        row["difference"] = new - old if known.difference is None else known.difference
        yield row | dict(zip(("verdict", "reason"), judged(name)))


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
            yield name, _Key(change, unit=before["model/rmse"] if in_units_of_labels else 1)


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
