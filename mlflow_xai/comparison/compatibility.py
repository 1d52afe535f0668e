"""Whether two runs can be compared: the same data, and the same options wherever those change a score."""

from collections.abc import Iterator
from typing import Any

from mlflow_xai.analyses.fairness import Fairness
from mlflow_xai.core.results import Results, digest
from mlflow_xai.fairness.withholding import WITHHELD

AUDIT_SETTINGS = ["task", "threshold", "favorable_label", "min_group_size"]
EXPLANATION_SETTINGS = ["target", "baseline", "pooling", "relevance", "features", "categorical", "seed"]
EXPLANATION_SETTINGS += ["image", "mask_values", "channels_last", "fixed", "patch"]
"""The options that change a score, besides those of single attributes, explainers and metrics."""


def differences(first: Results, other: Results) -> Iterator[str]:
    parts, same_inputs = (first.run.data.parts, other.run.data.parts), not reads_other_columns(first, other)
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


def reads_other_columns(first: Results, other: Results) -> bool:
    """Whether the runs read other columns of the same people, whom their labels or their groups show to be the same."""
    ours, theirs = first.run.data.parts, other.run.data.parts
    known = any(name == "targets" or name.startswith("sensitive/") for name in ours.keys() & theirs.keys())
    other_names = first.run.data.columns != other.run.data.columns or ("inputs" in ours) != ("inputs" in theirs)
    return known and other_names and ours.get("inputs") != theirs.get("inputs")
