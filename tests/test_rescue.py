"""Finished work outlives whatever stops the run."""

import re
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import mlflow_xai
from mlflow_xai.fairness import performance
from mlflow_xai.report import figures, heatmaps
from tests import zoo
from tests.engine.test_schedule import stopped

X = zoo.normal(40, 6)
DATA = mlflow_xai.dataset(X, np.arange(40) % 3, sensitive={"g": np.arange(40) % 2})
OPTIONS = {"explainers": "saliency", "batch_size": 4, "heatmaps": 1, "controls": False}


def saved(capsys):
    (folder,) = re.findall(r"saved in (.*?)\. Open it", capsys.readouterr().err)
    return Path(folder), mlflow_xai.load(folder)


def fail(*_):
    raise ZeroDivisionError("in row 13")


def in_the_fourth_batch(action):
    calls = []

    @mlflow_xai.metric(better="higher")
    def late(batch, explanation):
        calls.append(len(batch.target))
        if sum(calls) > 12:
            action()
        return explanation.relevance.sum(1)

    return OPTIONS | {"metrics": "late"}


def test_a_late_error_is_raised_as_it_is_once_the_finished_rows_are_saved(capsys):
    with pytest.raises(ZeroDivisionError, match="saved in"):
        zoo.evaluate(zoo.mlp(), DATA, **in_the_fourth_batch(fail))
    _, results = saved(capsys)
    assert results.partial == "Stopped by an error (ZeroDivisionError), with 12 of 40 rows explained."
    assert len(results.samples) == 12
    assert "model/accuracy" in results.metrics
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_sigterm_saves_the_finished_work_and_still_ends_the_process(tmp_path):
    printed = stopped(tmp_path, "", signal.SIGTERM)
    (folder,) = tmp_path.glob("xai-saved-*")
    assert str(folder) in printed
    assert mlflow_xai.load(folder).partial == "Interrupted, with 12 of 40 rows explained."


def test_ctrl_c_while_summing_up_loses_nothing(monkeypatch, capsys):
    whole = zoo.evaluate(zoo.mlp(), DATA, metrics="sparseness", **OPTIONS)

    def interrupt(*_):
        monkeypatch.setattr(performance, "overall", overall)
        raise KeyboardInterrupt

    overall = performance.overall
    monkeypatch.setattr(performance, "overall", interrupt)
    with pytest.raises(KeyboardInterrupt):
        zoo.evaluate(zoo.mlp(), DATA, metrics="sparseness", **OPTIONS)
    assert saved(capsys)[1].metrics == whole.metrics


@pytest.mark.parametrize("broken", [figures, heatmaps])
def test_a_picture_that_fails_leaves_the_numbers(broken, store, monkeypatch, capsys):
    results = zoo.evaluate(zoo.mlp(), DATA, metrics="sparseness", **OPTIONS)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(broken, "draw", fail)
        mlflow_xai.log(results)
    assert store.get_run(mlflow_xai.log(saved(capsys)[1])).data.metrics == pytest.approx(results.metrics)


def test_a_run_goes_on_when_its_cache_is_deleted_or_cannot_be_written(caplog):
    def block():
        shutil.rmtree("blocked", ignore_errors=True)
        Path("blocked").touch()

    for name, action in (("gone", lambda: shutil.rmtree("gone")), ("blocked", block)):
        results = zoo.evaluate(zoo.mlp(), DATA, cache_dir=name, **in_the_fourth_batch(action))
        assert (results.partial, len(results.samples)) == (None, 40)
    assert caplog.text.count("`cache_dir` cannot keep") == 1


def test_an_audit_is_saved_in_a_new_cache_dir(store, tmp_path, capsys):
    data = mlflow_xai.dataset(targets=X[:, 0] > 0, predictions=X[:, 1] > 0)
    with pytest.raises(mlflow_xai.InputError):
        mlflow_xai.log(zoo.evaluate(None, data, cache_dir="new/cache"), run_id="nothing")
    assert saved(capsys)[0].parent == tmp_path / "new" / "cache"


def test_a_working_folder_that_cannot_be_written_gives_way_to_the_temporary_one(tmp_path, monkeypatch, capsys):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def lose_the_folder():
        (tmp_path / "work").rmdir()  # unlike a read-only folder, this stops root too
        fail()

    with pytest.raises(ZeroDivisionError):
        zoo.evaluate(zoo.mlp(), DATA, **in_the_fourth_batch(lose_the_folder))
    assert saved(capsys)[0].parent == tmp_path


def test_one_nan_prediction_is_refused_before_anything_is_explained(tmp_path):
    class Fragile(nn.Sequential):
        def forward(self, x):
            return super().forward(x) + 0 * (x[:, :1] - float(X[29, 0])).abs().log()

    explained = []
    with pytest.raises(mlflow_xai.InputError, match="NaN or infinite in rows 29"):
        zoo.evaluate(Fragile(*zoo.mlp()), DATA, **in_the_fourth_batch(lambda: explained.append(1)))
    assert not explained
    assert not list(tmp_path.glob("xai-saved-*"))
