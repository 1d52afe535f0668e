"""Models that an older Python or torch logged."""

import platform
import zipfile
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from torch import nn

import mlflow_xai
from mlflow_xai.cli import main
from tests import zoo

X = zoo.normal(8, 6)
FRAME = pd.DataFrame(X).add_prefix("x").assign(y=np.arange(8) % 2)
QUICK = {"metrics": "sparseness", "heatmaps": 0}


def by_python(model):
    return mlflow_xai.evaluate(model, FRAME, targets="y", **QUICK).metrics


def by_mlflow(model):
    given = {"targets": "y", "model_type": "classifier", "evaluators": "xai", "evaluator_config": QUICK}
    return mlflow.models.evaluate(model, FRAME, **given).metrics


def by_command(model):
    FRAME.to_csv("data.csv", index=False)
    done = CliRunner().invoke(main, ["evaluate", model, "data.csv", "-o", "targets=y"])
    if done.exit_code == 2:
        raise mlflow_xai.InputError(done.output)


def by_explain(model):
    return mlflow_xai.explain(model, X, "saliency")


def saved_by_python_3_11(model, form="pickle"):
    if isinstance(model, nn.Module):
        mlflow.pytorch.save_model(model, "model", serialization_format=form, input_example=X[:2], pip_requirements=[])
    else:
        mlflow.pyfunc.save_model("model", python_model=model, pip_requirements=[])
    description = Path("model/MLmodel")
    description.write_text(description.read_text().replace(platform.python_version(), "3.11.7"))
    Path("ran").unlink(missing_ok=True)
    return "model"


def scripts_own_module():
    class Net(nn.Linear):
        def train(self, mode=True):
            Path("ran").touch()
            return super().train(mode)

    return Net(6, 2).eval()


def scripts_own_pyfunc():
    class Rule(mlflow.pyfunc.PythonModel):
        def load_context(self, context):
            Path("ran").touch()

        def predict(self, context, model_input, params=None):
            return np.zeros(len(model_input))

    return Rule()


@pytest.mark.parametrize("make", [scripts_own_module, scripts_own_pyfunc])
def test_another_pythons_bytecode_is_refused_before_any_of_it_runs(make, store):
    uri, message = saved_by_python_3_11(make()), f"Python 3.11.7, which Python {platform.python_version()} .* log it"
    for door in (by_python, by_mlflow, by_command, by_explain):
        with pytest.raises(mlflow_xai.InputError, match=message):
            door(uri)
    assert not Path("ran").exists()
    for door in (by_python, by_mlflow):
        with pytest.raises(mlflow_xai.InputError, match=message):
            door(mlflow.pyfunc.load_model(uri))


def test_a_bare_module_with_another_pythons_bytecode_is_refused():
    class Net(nn.Module):
        def forward(self, x):
            return x

    resume_in_3_11 = bytes([151, 0])
    Net.forward.__code__ = Net.forward.__code__.replace(co_code=resume_in_3_11 + Net.forward.__code__.co_code[2:])
    with pytest.raises(mlflow_xai.InputError, match="bytecode of an older Python"):
        by_python(nn.Sequential(Net()))


@pytest.mark.parametrize("form", ["pickle", "pt2"])
def test_a_model_without_bytecode_works_whichever_python_logged_it(form, store):
    uri, expected = saved_by_python_3_11(zoo.mlp(2), form), pytest.approx(by_python(zoo.mlp(2)), abs=1e-5)
    assert by_python(uri) == expected
    assert by_mlflow(uri) == expected
    assert by_python(mlflow.pyfunc.load_model(uri)) == expected


def test_torchscript_gets_an_error_that_says_how_to_log_the_model_anew(store):
    uri = saved_by_python_3_11(zoo.mlp(2))
    with zipfile.ZipFile("model/data/model.pth", "a") as archive:
        archive.writestr("model/constants.pkl", b"")  # by which torch tells a TorchScript archive
    for door in (by_python, by_mlflow, by_command):
        with pytest.raises(mlflow_xai.InputError, match=r"TorchScript.*log it anew"):
            door(uri)
