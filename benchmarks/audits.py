"""The work that needs no model: fairness against AIF360 and Fairlearn, and ground truth against a NumPy loop."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import mlflow_xai
from benchmarks.timing import fastest, header, row, times
from mlflow_xai.fairness.metrics import CLASSIFICATION


def _frame(rows):
    generator = np.random.default_rng(0)
    group, truth = generator.integers(2, size=(2, rows))
    return pd.DataFrame({"g": group, "y": truth, "p": truth ^ (generator.random(rows) < 0.1 + 0.1 * group)})


def _ours(frame):
    options = {"sensitive": ["g"], "privileged": {"g": 1}, "favorable_label": 1, "progress": False}
    found = mlflow_xai.evaluate(None, frame, targets="y", predictions="p", **options)
    return found.fairness.set_index("metric")


def _aif360(frame):
    from aif360.datasets import BinaryLabelDataset
    from aif360.metrics import BinaryLabelDatasetMetric, ClassificationMetric

    true = BinaryLabelDataset(df=frame[["g", "y"]], label_names=["y"], protected_attribute_names=["g"])
    predicted, sides = true.copy(), ([{"g": 0}], [{"g": 1}])
    predicted.labels = frame[["p"]].to_numpy(float)
    model = ClassificationMetric(true, predicted, *sides)
    found = [getattr(model, name)() for name in list(CLASSIFICATION)[:8]]
    return [*found, BinaryLabelDatasetMetric(true, *sides).mean_difference(), min(map(model.accuracy, (True, False)))]


def _fairlearn(frame):
    from fairlearn import metrics

    rates = {
        rate.__name__: rate
        for rate in (metrics.selection_rate, metrics.true_positive_rate, metrics.false_positive_rate)
    }
    columns = {"y_true": frame["y"], "y_pred": frame["p"], "sensitive_features": frame["g"]}
    return metrics.MetricFrame(metrics=rates, **columns, n_boot=1000, ci_quantiles=[0.025, 0.975]).difference_ci()


def fairness():
    header("Fairness: ten metrics with all intervals and tests", "Peer", "Rows", "Theirs", "Ours", "Ratio")
    frame = _frame(1_000_000)
    _aif360(frame[:100])
    (slow, theirs), (quick, found) = fastest(partial(_aif360, frame)), fastest(partial(_ours, frame))
    np.testing.assert_allclose(found["value"], theirs)
    row("AIF360, without intervals", len(frame), slow, quick, times(slow / quick))
    frame = _frame(10_000)
    (slow, theirs), (quick, found) = fastest(partial(_fairlearn, frame)), fastest(partial(_ours, frame))
    ends = found.loc["equal_opportunity_difference", ["ci_low", "ci_high"]].astype(float)
    np.testing.assert_allclose(ends, [end["true_positive_rate"] for end in theirs], atol=0.005)
    row("Fairlearn, three rates with 1000 resamples", len(frame), slow, quick, times(slow / quick))


def _loop(folder, count):
    scores = []
    for index in range(count):
        a, mask = np.load(folder / "maps" / f"{index}.npy").astype(float), np.load(folder / "masks" / f"{index}.npy")
        pooled = [
            abs(a.sum(0)),
            a.sum(0).clip(min=0),
            abs(a).max(0),
            abs(a).sum(0),
            np.sqrt((a**2).sum(0)),
            (a**2).sum(0),
        ]
        scores.append([mask.ravel()[np.argsort(values.ravel())[-mask.sum() :]].mean() for values in pooled])
    return scores


def ground_truth():
    header("`mlflow-xai ground-truth`, its start included", "Pairs", "NumPy loop", "Ours", "Ratio")
    for count, side in ((4000, 128), (1500, 224)):
        with tempfile.TemporaryDirectory() as temporary:
            folder, generator = Path(temporary), np.random.default_rng(0)
            for name in ("maps", "masks"):
                (folder / name).mkdir()
            for index in range(count):
                np.save(folder / "maps" / f"{index}.npy", generator.standard_normal((3, side, side), np.float32))
                np.save(folder / "masks" / f"{index}.npy", generator.random((side, side)) < 0.05)
            command = [sys.executable, "-m", "mlflow_xai", "ground-truth", "maps", "masks", ".", "--name", "x"]
            slow, theirs = fastest(partial(_loop, folder, count))
            quick, _ = fastest(partial(subprocess.run, command, cwd=folder, check=True, capture_output=True), seconds=6)
            np.testing.assert_allclose(
                [list(s.values()) for s in json.loads((folder / "x_datapoint").read_text()).values()], theirs
            )
            row(f"{count} of 3x{side}x{side}", slow, quick, times(slow / quick))
