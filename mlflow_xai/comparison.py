"""Evaluations of the same data, each against the first."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mlflow_xai.core.errors import InputError
from mlflow_xai.core.keys import key
from mlflow_xai.core.results import RANDOM, Results, Row, Scores
from mlflow_xai.core.statistics import holm, oriented, verdict
from mlflow_xai.fairness.metrics import FAIRNESS
from mlflow_xai.fairness.resampling import interval
from mlflow_xai.fairness.stored import metric_draws

SETTINGS = [
    "task",
    "threshold",
    "target",
    "baseline",
    "pooling",
    "relevance",
    "features",
    "categorical",
    "image",
    "mask_values",
    "channels_last",
    "privileged",
    "favorable_label",
    "min_group_size",
    "bins",
    "slice_by",
    "seed",
]
"""The options that change a score, besides the parameters of explainers and metrics."""
COLUMNS = ["run", "key", "difference", "ci_low", "ci_high", "p_value", "before", "after", "verdict"]
NO_CHANGE = "no clear change"


class Comparison:
    """`table` has a row for each later run and key. A difference is that run less the first."""

    def __init__(self, runs: list[tuple[str, str, Results]]) -> None:
        """Each run is its id, its name and its results."""
        self.runs = runs
        for run, _, results in runs[1:]:
            if differences := list(_differences(runs[0][2].record, results.record)):
                raise InputError(
                    f"The runs {runs[0][0]} and {run} cannot be compared: {'; '.join(differences)}. Evaluate both on "
                    "the same data with the same options."
                )

    @cached_property
    def table(self) -> pd.DataFrame:
        """`p_value` is for its row alone. `verdict` allows for the number of rows that a run has."""
        first, rows = self.runs[0][2], []
        for run, _, results in self.runs[1:]:
            before, after = _unprefixed(first), _unprefixed(results)
            found = dict([*_explanations(first, results), *_fairness(first, results, before, after)])
            judged = [row for row in found.values() if "gain" in row]
            for row, p_value in zip(judged, holm([row.get("p_of_gain", row["p_value"]) for row in judged])):
                row["verdict"] = verdict(row["gain"], p_value, NO_CHANGE)
            for name in (name for name in before if name in after):
                row = {"run": run, "key": first.record["options"]["metric_prefix"] + name, "verdict": ""}
                row |= {"before": before[name], "after": after[name], "difference": after[name] - before[name]}
                rows.append(row | found.get(name, {}))
        return pd.DataFrame(rows, columns=COLUMNS)

    @property
    def worse(self) -> pd.DataFrame:
        """The rows of a significant change for the worse."""
        return self.table[self.table["verdict"] == "worse"]

    def html(self) -> str:
        """A page with the differences, and the same samples' heatmaps side by side."""
        from mlflow_xai.report.page import comparison

        return comparison(self)

    def __repr__(self) -> str:
        from mlflow_xai.report.terminal import differences

        return differences(self)

    def _repr_html_(self) -> str:
        from mlflow_xai.report.page import framed

        return framed(self.html())


def _differences(first: Row, other: Row) -> Iterator[str]:
    parts = first["data"]["parts"], other["data"]["parts"]
    for name in dict.fromkeys([*parts[0], *parts[1]]):
        ours, theirs = (found.get(name) for found in parts)
        optional = name == "masks" or name.startswith("sensitive/")
        if (
            ours != theirs
            and not name.startswith(("predictions", "attributions/"))
            and (not optional or (ours and theirs))
        ):
            yield f"the data differ in `{name}`"
    if first["data"]["rows"] != other["data"]["rows"]:
        yield f"the data have {first['data']['rows']} rows against {other['data']['rows']}"
    options = first["options"], other["options"]
    pairs: dict[str, Any] = {name: [found[name] for found in options] for name in SETTINGS}
    for kind in ("explainers", "metrics"):
        pairs |= {
            f"{kind}.{name}": [given, options[1][kind][name]]
            for name, given in options[0][kind].items()
            if name in options[1][kind]
        }
    for name, (ours, theirs) in pairs.items():
        if ours != theirs:
            yield f"`{name}` is {ours!r:.100} against {theirs!r:.100}"


def _unprefixed(results: Results) -> dict[str, float]:
    return {
        name.removeprefix(results.record["options"]["metric_prefix"]): value for name, value in results.metrics.items()
    }


def _paired(before: Scores, after: Scores, better: str | None) -> Row:
    found = after.less(before).mean()
    row = {"difference": found.mean, "ci_low": found.ci_low, "ci_high": found.ci_high, "p_value": found.p_value}
    return row | ({"gain": oriented(found.mean, better)} if better and found.n else {})


def _explanations(first: Results, other: Results) -> Iterator[tuple[str, Row]]:
    for label, name in (task for task in first.scores if task in other.scores):
        about, own = first.record["about"][name], not first.record["explainers"][label]["control"]
        gains = about["logs_gain"] and label != RANDOM and all((RANDOM, name) in run.scores for run in (first, other))
        # The raw area favours an unsure model, so where there is a gain over the control, that alone is judged.
        better = about["better"] if own and not gains else None
        yield key("xai", name, label), _paired(first.scores[label, name], other.scores[label, name], better)
        if gains:
            pairs = [(run.scores[label, name], run.scores[RANDOM, name]) for run in (first, other)]
            before, after = (a.less(b) if about["better"] == "higher" else b.less(a) for a, b in pairs)
            yield key("xai", f"{name}_gain", label), _paired(before, after, "higher" if own else None)


def _fairness(
    first: Results, other: Results, before: dict[str, float], after: dict[str, float]
) -> Iterator[tuple[str, Row]]:
    """From the two runs' counts, drawn apart. That ignores their shared rows, so intervals err on the wide side."""
    generator = np.random.default_rng(0)
    draws = [
        {stored["attribute"]: metric_draws(stored, generator) for stored in run.record["counts"]}
        for run in (first, other)
    ]
    prefix = first.record["options"]["metric_prefix"]
    wanted = [(row["key"].removeprefix(prefix), row["attribute"], row["metric"]) for row in first.record["fairness"]]
    wanted += [("model/accuracy", stored["attribute"], "accuracy") for stored in first.record["counts"][:1]]
    for name, attribute, metric in wanted:
        both = [found.get(attribute, {}).get(metric) for found in draws]
        if name not in before or name not in after or both[0] is None or both[1] is None:
            continue
        # Each run's draws are centred on its value, which the draws of a largest gap would lie above.
        old, new = (
            found - np.median(found) + value for found, value in ((both[0], before[name]), (both[1], after[name]))
        )
        low, high = interval(np.array(after[name] - before[name]), new - old)
        gains = (
            new - old if metric == "accuracy" else FAIRNESS[metric].unfairness(old) - FAIRNESS[metric].unfairness(new)
        )
        row = {"ci_low": float(low), "ci_high": float(high), "p_value": _p_value(new - old)}
        # A gap that changes its sign has changed, but may be no nearer to parity.
        yield name, row | {"gain": np.median(gains), "p_of_gain": max(row["p_value"], _p_value(gains))}


def _p_value(draws: np.ndarray) -> float:
    """Past the last draw the normal tail goes on, so that a plain change survives the correction for many rows."""
    beyond = min((draws <= 0).mean(), (draws >= 0).mean())
    return float(min(1, 2 * beyond)) or math.erfc(abs(np.median(draws)) / draws.std() / math.sqrt(2))
