import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image

import mlflow_xai
from mlflow_xai.cli import main
from tests import zoo
from tests.conftest import ROOT
from tests.predictors.test_forms import TwoInputs

X = zoo.normal(80, 6)


@pytest.fixture
def table(store):
    pd.DataFrame(X).add_prefix("x").assign(y=np.arange(80) % 2, sex=X[:, 0] > 0).to_csv("data.csv", index=False)
    Path("config.yaml").write_text(
        "targets: y\nsensitive: [sex]\nfavorable_label: 1\nmetrics: [sparseness]\nheatmaps: 0\n"
    )
    return zoo.log_model(zoo.linear(np.eye(6)[0]), X)


@pytest.mark.parametrize(
    ("requirement", "status", "message"),
    [
        ("xai/sparseness/input_x_gradient>0.8", 0, "Logged to run"),
        ("fairness/sex/disparate_impact>=0.8", 1, "fails: it is 0."),
        ("fairness/sex/disparate_impakt>=0", 1, "missing"),
    ],
)
def test_the_gate_decides_the_exit_status_after_all_is_logged(requirement, status, message, table, store):
    done = CliRunner().invoke(
        main, ["evaluate", table.model_uri, "data.csv", "-c", "config.yaml", "-o", "seed=3", "--require", requirement]
    )
    assert (done.exit_code, message in done.output) == (status, True)
    stored = mlflow_xai.load(mlflow.last_active_run().info.run_id)
    assert stored.record["options"]["seed"] == 3
    assert {entry.key for entry in store.get_logged_model(table.model_id).metrics} == set(stored.metrics)


def test_a_partial_run_meets_no_requirement(table):
    frame = pd.read_csv("data.csv")
    frame.assign(p=frame["y"]).to_csv("data.csv", index=False)
    arguments = ["evaluate", table.model_uri, "data.csv", "-c", "config.yaml", "-o", "predictions=p"]
    arguments += ["--require", "model/accuracy>=1"]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    done = CliRunner().invoke(main, [*arguments, "-o", "time_budget=0.000000001"])
    assert (done.exit_code, "The run is partial" in done.output) == (1, True)


def test_bad_input_exits_with_2_and_makes_no_run(table):
    runs = len(mlflow.search_runs())
    for arguments, message in (
        ([table.model_uri, "data.csv", "-o", "targets=Y"], "Did you mean 'y'"),
        ([table.model_uri, "data.csv", "--require", "accuracy=1"], "not a requirement"),
        (["models:/nothing/1", "data.csv"], "There is no model"),
    ):
        done = CliRunner().invoke(main, ["evaluate", *arguments])
        assert (done.exit_code, message in done.output) == (2, True), done.output
    assert len(mlflow.search_runs()) == runs


def test_a_table_of_image_paths_is_read_from_its_own_folder(store):
    Path("set").mkdir()
    for row in range(2):
        Image.fromarray(zoo.boxes(2)[row]).save(f"set/{row}.png")
    Path("set/index.csv").write_text("image,mask,label\n0.png,0.png,2\n1.png,,0\n")
    uri = zoo.log_model(zoo.cnn(), zoo.normal(2, 3, 12, 12)).model_uri
    options = [
        "-o",
        "targets=label",
        "-o",
        "masks=mask",
        "-o",
        "explainers=input_x_gradient",
        "-o",
        "metrics=localisation",
    ]
    assert CliRunner().invoke(main, ["evaluate", uri, "set/index.csv", *options]).exit_code == 0
    assert mlflow.last_active_run().data.metrics["xai/relevance_mass_accuracy/input_x_gradient"] == 1


def test_a_pt2_model_of_several_inputs_runs_on_an_archive(store):
    inputs = zoo.normal(4, 3, 12, 12), X[:4]
    np.savez("data.npz", image=inputs[0], table=inputs[1])
    specs = [mlflow.types.TensorSpec(np.dtype("float32"), (-1, *x.shape[1:]), str(n)) for n, x in enumerate(inputs)]
    signature = mlflow.models.ModelSignature(mlflow.types.Schema(specs))
    mlflow.pytorch.save_model(
        TwoInputs().eval(), "model", input_example=inputs, signature=signature, pip_requirements=[]
    )
    done = CliRunner().invoke(
        main, ["evaluate", "model", "data.npz", "-o", "inputs=[image, table]", "-o", "metrics=completeness"]
    )
    assert done.exit_code == 0, done.output
    assert mlflow.last_active_run().data.metrics["xai/completeness/integrated_gradients"] < 0.05


def test_help_loads_no_heavy_library():
    script = "import sys, mlflow_xai.cli; assert not {'torch', 'mlflow', 'numpy', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture
def project(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    return lambda entry, **given: mlflow.projects.run(str(ROOT), entry, parameters=given, env_manager="local").run_id


def test_the_projects_evaluate_entry_point_logs_into_the_projects_run(table, project, store):
    run_id = project("evaluate", model=table.model_uri, data="data.csv", config="config.yaml")
    assert store.get_run(run_id).data.metrics == mlflow_xai.load(run_id).metrics != {}


def test_in_the_demo_accuracy_prefers_the_cheat_and_the_search_exposes_it(store, project, capfd):
    project("main")
    runs, ending = mlflow.search_runs().set_index("tags.mlflow.runName"), capfd.readouterr().out.split("== The")[-1]
    accuracy = runs["metrics.model/accuracy"]
    assert accuracy["cheat"] > accuracy["honest"] > 0.8
    honest, cheat = (mlflow_xai.load(runs.loc[name, "run_id"]) for name in ("honest", "cheat"))
    assert "masks" not in cheat.run.data.parts
    assert cheat.findings.iloc[0][["topic", "level"]].tolist() == ["shortcut", "problem"]
    assert honest.findings.query("topic == 'shortcut' and level == 'problem'").empty
    assert "Keep “honest”" in ending and "viewStateShareKey" in ending
    assert 0 < runs.loc["diabetes-fairness", "metrics.fairness/sex/disparate_impact"] <= 1
