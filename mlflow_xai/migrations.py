"""Brings the `summary.json` of an earlier format version up to the present one."""

import numpy as np

from mlflow_xai.core.errors import InputError
from mlflow_xai.core.results import FORMAT_VERSION, Row
from mlflow_xai.core.statistics import wilson
from mlflow_xai.fairness.metrics import FAIRNESS, THEIL


def migrated(record: Row) -> Row:
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"These results have format version {record['format_version']}, and this mlflow-xai reads up to "
            f"{FORMAT_VERSION}. Upgrade mlflow-xai."
        )
    for step in (_from_version_1,)[record["format_version"] - 1 :]:
        record = step(record)
    return record


def _from_version_1(record: Row) -> Row:
    options, prefix = record["options"], f"{record['options']['metric_prefix']}model/"
    figures = {name.removeprefix(prefix): value for name, value in record["metrics"].items() if name.startswith(prefix)}
    performance = {name: _with_interval(record, name, value) for name, value in figures.items()}
    signed = {row["attribute"]: row["groups"][row["pair"][1]] for row in record["counts"] if row["pair"]}
    gaps = [row for row in record["fairness"] if "/" not in row["metric"]]
    for row in gaps:
        pair = sum(group["attribute"] == row["attribute"] for group in record["groups"]) == 2
        against = signed.get(row["attribute"], options["privileged"].get(row["attribute"]) if pair else None)
        if against is not None and (metric := FAIRNESS.get(row["metric"])) and metric.signed and row["metric"] != THEIL:
            row["against"] = str(against)
    return record | {
        "data": record["data"] | {"columns": options["inputs"]},
        "performance": performance,
        "guessing": _guessing(record, performance),
        "fairness": gaps,
        "images": {},
        "options": options | {"patch": 1},
        "explanation_gaps": [row for row in record["fairness"] if "/" in row["metric"]],
    }


def _with_interval(record: Row, metric: str, value: float) -> Row:
    """Balanced accuracy and ROC AUC are at least as sure as a rate in the rarer class."""
    rows = 0 if {"weights", "clusters"} & record["data"]["parts"].keys() else record["data"]["rows"]
    sizes = [rows * (metric == "accuracy")]
    for counts in record["counts"][:1]:
        weights, variances = (np.sum(counts[name], axis=0) for name in ("weights", "variances"))
        parts = [slice(None)] if metric == "accuracy" else [[0, 1, 4], [2, 3]]
        sizes = [weights[cells].sum() ** 2 / (variances[cells].sum() or 1) for cells in parts]
    return dict(zip(("value", "ci_low", "ci_high"), (value, *(wilson(value, min(sizes)) if min(sizes) else ()))))


def _guessing(record: Row, performance: Row) -> Row | None:
    """The counts by group give the commonest class, where there are two classes."""
    balanced, counts = performance.get("balanced_accuracy", {}), next(iter(record["counts"]), None)
    if "ci_low" not in balanced or not counts or counts["possible"][-1]:
        return None
    weights, variances = (np.sum(counts[name], axis=0) for name in ("weights", "variances"))
    # The model differs from the guess on the rows for which it predicts the rarer class.
    won, lost = (3, 1) if weights[:2].sum() > weights[2:].sum() else (0, 2)
    gain, reach = np.array([weights[won] - weights[lost], 1.96 * np.sqrt(variances[[won, lost]].sum())]) / weights.sum()
    return {
        "rows": record["data"]["rows"],
        "gain": {"value": gain, "ci_low": gain - reach, "ci_high": gain + reach},
        "balanced_gain": {name: value - 0.5 for name, value in balanced.items()},
    }
