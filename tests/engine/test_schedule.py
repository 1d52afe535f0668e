"""Stopping in time, and losing nothing."""

import gc
import signal
import subprocess
import sys
import time
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import mlflow_xai
from mlflow_xai.core import progress
from tests import zoo
from tests.conftest import ROOT

X, OPTIONS = zoo.normal(40, 6), {"metrics": ["pixel_flipping", "max_sensitivity"], "batch_size": 4}
DATA = mlflow_xai.dataset(X, np.arange(40) % 3)


class Slow(nn.Module):
    def __init__(self, seconds):
        super().__init__()
        self.model, self.seconds = zoo.mlp(), seconds

    def forward(self, x):
        time.sleep(self.seconds * len(x))
        return self.model(x)


def test_a_time_budget_gives_a_fair_draw_that_is_marked_as_partial():
    results = zoo.evaluate(Slow(0.004), DATA, explainers="saliency", time_budget=2.5, **OPTIONS)
    reached = results.record["data"]["explained"]
    assert results.partial == f"Stopped by `time_budget`, with {reached} of 40 rows explained."
    whole = zoo.evaluate(zoo.mlp(), DATA, explainers="saliency", max_samples=reached, **OPTIONS)
    zoo.assert_same_scores(results, whole)
    assert results.metrics["model/accuracy"] == whole.metrics["model/accuracy"]


def test_a_budget_that_allows_nothing_logs_no_number():
    results = zoo.evaluate(
        zoo.mlp(), mlflow_xai.dataset(X, np.arange(40) % 3, sensitive={"g": X[:, 0] > 0}), time_budget=1e-9
    )
    assert results.metrics == {}
    assert "partial" in results._repr_html_()


def test_long_work_shows_a_bar_and_an_early_estimate_with_advice(monkeypatch, capsys):
    for name in ("QUIET_SECONDS", "_ESTIMATE_AFTER", "_WORTH_AN_ESTIMATE"):
        monkeypatch.setattr(progress, name, 0)
    mlflow_xai.evaluate(zoo.mlp(), DATA)
    shown = capsys.readouterr().err
    assert " left" in shown
    assert "will take about" in shown
    assert "without robustness in `metrics`" in shown
    assert "without integrated_gradients in `explainers`" in shown


SCRIPT = """
import pathlib, signal, sys, time
import mlflow_xai
from tests import zoo
from tests.engine.test_schedule import DATA, OPTIONS
signal.signal(signal.SIGINT, signal.default_int_handler)

@mlflow_xai.metric(better="higher")
def spy(batch, explanation):
    with open("seen", "a") as file:
        file.write("." * len(batch.target))
    if pathlib.Path("stall").exists() and len(pathlib.Path("seen").read_text()) > 12:
        pathlib.Path("stalled").touch()
        time.sleep(600)
    return explanation.relevance.sum(1)

options = OPTIONS | {"metrics": [*OPTIONS["metrics"], "spy"], "explainers": "saliency"}
print(sorted(zoo.evaluate(zoo.mlp(), DATA, cache_dir=sys.argv[1] or None, **options).metrics.items()))
"""


def started(folder, cache):
    (folder / "script.py").write_text(f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{SCRIPT}")
    return subprocess.Popen(
        [sys.executable, "script.py", cache], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def stopped(folder, cache, how):
    """What a run prints when it gets that signal in its fourth batch."""
    (folder / "stall").touch()
    process = started(folder, cache)
    while not (folder / "stalled").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    process.send_signal(how)
    printed = process.communicate()[1]
    assert process.returncode == -how
    for name in ("stall", "seen"):
        (folder / name).unlink()
    return printed


def test_a_killed_run_resumes_from_its_finished_batches(tmp_path):
    stopped(tmp_path, "cache", signal.SIGKILL)
    resumed = started(tmp_path, "cache").communicate()[0]
    assert len((tmp_path / "seen").read_text()) == 40 - 12
    assert resumed == started(tmp_path, "").communicate()[0] != ""


def test_ctrl_c_saves_the_finished_work_and_says_where(tmp_path):
    printed = stopped(tmp_path, "", signal.SIGINT)
    (folder,) = tmp_path.glob("xai-saved-*")
    assert str(folder) in printed
    saved = mlflow_xai.load(folder)
    assert saved.partial == "Interrupted, with 12 of 40 rows explained."
    assert len(zoo.scores(saved, "max_sensitivity")) == 12


def scaled(factor):
    return {"explainers": {"own": lambda model, inputs, target: inputs.where(inputs < factor, 0)}}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"model": zoo.mlp(seed=1)}),
        ({}, {"model": nn.Sequential(zoo.mlp()[0], nn.ReLU(), zoo.mlp()[2])}),
        ({}, {"data": mlflow_xai.dataset(X + np.eye(40, 6, -34), np.arange(40) % 3)}),
        ({}, {"baseline": 1}),
        ({}, {"seed": 1}),
        ({}, {"metrics": {"pixel_flipping": {"steps": 2}, "max_sensitivity": {}}}),
        (scaled(2.0), scaled(9.0)),
    ],
)
def test_a_change_is_never_served_stale_results(first, second):
    def run(given, **more):
        return zoo.evaluate(**{"model": zoo.mlp(), "data": DATA} | OPTIONS | given | more).metrics

    before = run(first, cache_dir="cache")
    assert run(second, cache_dir="cache") == run(second) != before


def test_a_resumed_run_draws_the_same_heatmaps_and_survives_a_damaged_file(tmp_path):
    def run():
        return zoo.evaluate(
            zoo.cnn(), zoo.image_data(12), cache_dir="cache", heatmaps=3, explainers="saliency", batch_size=4
        )

    first = run()
    next(tmp_path.glob("cache/*/main-*.npz")).write_bytes(b"PK")
    second = run()
    assert second.metrics == first.metrics
    assert second._repr_html_() == first._repr_html_()


def test_a_device_that_runs_out_of_memory_gets_smaller_passes():
    class Small(nn.Sequential):
        def forward(self, x):
            if len(x) > 25:
                raise torch.OutOfMemoryError
            return super().forward(x)

    zoo.assert_same_scores(zoo.evaluate(Small(*zoo.mlp()), DATA), zoo.evaluate(zoo.mlp(), DATA))


def test_workers_without_ray_say_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(mlflow_xai.InputError, match="Python 3.14" if sys.version_info >= (3, 15) else "`ray` extra"):
        zoo.evaluate(zoo.mlp(), DATA, workers=2)


def test_a_batchs_tensors_are_freed_without_the_garbage_collector():
    inputs, alive = [], []

    @mlflow_xai.metric(better="higher")
    def watch(batch, explanation):
        alive.append(sum(earlier() is not None for earlier in inputs))
        inputs.append(weakref.ref(batch.request.inputs))
        return batch.target

    gc.disable()
    try:
        metrics = ["watch", "faithfulness", "robustness", "randomisation", "axiomatic"]
        zoo.evaluate(zoo.cnn(), zoo.image_data(), explainers="integrated_gradients", metrics=metrics, batch_size=2)
    finally:
        gc.enable()
    assert alive == [0, 0, 0, 0]
