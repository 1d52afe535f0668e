"""Stores that cannot be used, models from other stores, and passwords."""

import shutil
import socket
import traceback
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import mlflow_xai
from mlflow_xai import InputError
from mlflow_xai.cli import main
from mlflow_xai.core.errors import without_passwords
from mlflow_xai.tracking import runs
from tests import zoo

X = zoo.normal(20, 6)
FRAME = pd.DataFrame(X, columns=list("abcdef")).assign(label=np.arange(20) % 2)
QUICK = {"metrics": "sparseness", "heatmaps": 0}
STORED = ["evaluate", "none", "data.csv", "-o", "targets=label", "-o", "predictions=guess"]
PASSWORD = "hunter2"


@pytest.fixture
def stored():
    frame = FRAME.assign(guess=1)
    frame.to_csv("data.csv", index=False)
    return zoo.evaluate(None, frame, targets="label", predictions="guess")


@pytest.fixture
def deaf(monkeypatch):
    """An address of our own on which nothing listens."""
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def refusal(call, *arguments):
    with pytest.raises(InputError) as caught:
        call(*arguments)
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "uri",
    [
        "http://ann:{password}@{deaf}",
        "http://ann:{password}@{deaf}:x",
        "postgresql+nodriver://ann:{password}@{deaf}/runs",
        "unheard-of://ann:{password}@{deaf}",
        "sqlite:///data.csv",
        "sqlite:///data.csv/store.db",
        "sqlite:///.",
    ],
)
def test_an_unusable_store_is_bad_input_and_its_password_is_not_shown(uri, store, stored, deaf):
    mlflow.set_tracking_uri(uri.format(password=PASSWORD, deaf=deaf))
    shown = [refusal(mlflow_xai.load, "a"), refusal(mlflow_xai.compare, ["a", "b"]), refusal(mlflow_xai.log, stored)]
    shown.append(refusal(mlflow_xai.evaluate, "models:/net/1", FRAME))
    for command in (STORED, ["demo"], ["compare", "a", "b", "--fail-on-worse"], ["compare", "--experiment", "a"]):
        done = CliRunner().invoke(main, command)
        assert (done.exit_code, done.stdout) == (2, ""), done.output
        shown.append(done.output)
    assert [text for text in shown if PASSWORD in text or "tracking" not in text] == []


def test_the_password_of_a_model_uri_is_not_shown(store, deaf):
    shown = refusal(mlflow_xai.evaluate, f"http://ann:{PASSWORD}@{deaf}/model", FRAME)
    assert f"http://ann:***@{deaf}/model" in shown
    assert PASSWORD not in shown


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("mysql://ann@site:p@ss:w/rd@db/runs", "mysql://ann@site:***@db/runs"),
        ("http://ann:abc/def@db (Bad port 'abc')", "http://ann:***@db (Bad port '***')"),
        ("mysql://db/runs?user=ann&password=abc&ssl=1", "mysql://db/runs?user=ann&password=***&ssl=1"),
        ("https:/ann:abc@site/data.csv", "https:/ann:***@site/data.csv"),
        ("models:/net@best on http://site:5000", "models:/net@best on http://site:5000"),
    ],
)
def test_only_passwords_are_hidden(text, shown):
    assert without_passwords(text) == str(InputError(text)) == shown


def test_an_unusable_artifact_root_is_refused_before_the_work_and_makes_no_run(store, stored):
    Path("artifacts").write_text("a file where the folder should be")
    done = CliRunner().invoke(main, STORED)
    assert (done.exit_code, done.stdout, "artifact root" in done.stderr) == (2, "", True)
    assert "artifact root" in refusal(mlflow_xai.log, stored)
    assert mlflow.search_runs().empty
    model = zoo.mlp(2)
    model.register_forward_hook(lambda *_: pytest.fail("The model ran."))
    with pytest.raises(InputError, match="artifact root"):
        mlflow.models.evaluate(model, FRAME, targets="label", model_type="classifier", evaluators="xai")


@pytest.mark.parametrize("kind", ["store", "server"])
def test_the_check_leaves_nothing_behind(kind, request, tmp_path_factory):
    request.getfixturevalue(kind)
    runs.use_experiment(None)
    assert mlflow.search_runs().empty
    assert list(tmp_path_factory.getbasetemp().rglob("xai-check-*")) == []


def test_a_deleted_experiment_and_lost_artifacts_are_bad_input(store, stored):
    run_id = mlflow_xai.log(stored)
    shutil.rmtree("artifacts")
    assert "artifacts in" in refusal(mlflow_xai.load, run_id)
    store.delete_experiment(store.get_run(run_id).info.experiment_id)
    assert "is deleted" in refusal(runs.use_experiment, None)


def test_a_model_folder_from_another_store_is_evaluated_and_logged(store, empty_database):
    mlflow.artifacts.download_artifacts(zoo.log_model(zoo.mlp(2), X).model_uri, dst_path="model")
    shutil.copy(empty_database, "other.db")
    mlflow.set_tracking_uri(f"sqlite:///{Path('other.db').absolute()}")
    mlflow.set_experiment(experiment_id=mlflow.create_experiment("other", Path("others").absolute().as_uri()))
    expected = zoo.evaluate("model", FRAME, targets="label", **QUICK).metrics
    assert expected == pytest.approx(zoo.evaluate(zoo.mlp(2), FRAME, targets="label", **QUICK).metrics)
    given = {"targets": "label", "model_type": "classifier", "evaluators": "xai", "evaluator_config": QUICK}
    assert mlflow.get_run(mlflow.models.evaluate("model", FRAME, **given).run_id).data.metrics == expected
    FRAME.to_csv("data.csv", index=False)
    options = ["-o", "targets=label", "-o", "metrics=sparseness", "-o", "heatmaps=0"]
    done = CliRunner().invoke(main, ["evaluate", "model", "data.csv", *options])
    assert done.exit_code == 0, done.output
    assert mlflow.last_active_run().data.metrics == pytest.approx(expected)
