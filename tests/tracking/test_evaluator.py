"""Through `mlflow.evaluate`, on real stores."""

import json
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from mlflow.models import EvaluationResult, MetricThreshold
from sklearn.linear_model import LogisticRegression

import mlflow_xai
from tests import zoo

X = zoo.normal(80, 6)
FRAME = pd.DataFrame(X, columns=list("abcdef")).assign(label=np.arange(80) % 2)
QUICK = {"metrics": "sparseness", "heatmaps": 0}


def run(model, data=FRAME, **config):
    targets = {"targets": "label"} if isinstance(data, pd.DataFrame) else {}
    return mlflow.models.evaluate(
        model, data, model_type="classifier", evaluators=["xai"], evaluator_config={"xai": config}, **targets
    )


def files(store, run_id):
    return Path(store.download_artifacts(run_id, "xai"))


@pytest.mark.filterwarnings("ignore:The `mlflow.evaluate` API")
def test_a_table_needs_no_config_and_logs_everything(store, capsys):
    logged = zoo.log_model(zoo.mlp(2), X)
    result = mlflow.evaluate(logged.model_uri, FRAME, targets="label", model_type="classifier", evaluators=["xai"])
    assert result.metrics == store.get_run(result.run_id).data.metrics
    assert result.metrics == pytest.approx(zoo.evaluate(zoo.mlp(2), FRAME, targets="label").metrics, abs=1e-4)
    assert all(type(value) is float for value in result.metrics.values())
    assert "Skipped road" in capsys.readouterr().err
    folder = files(store, result.run_id)
    assert len(list(folder.glob("heatmaps/*.png"))) == 12
    assert {path.stem for path in folder.glob("figures/*")} >= {"scores-faithfulness", "scores-axiomatic", "importance"}
    for name in ("summary.json", "samples.json"):
        json.loads((folder / name).read_text(), parse_constant=pytest.fail)
    table = mlflow.load_table("xai/samples.json", [result.run_id])
    assert table.groupby(["metric", "explainer"])["value"].mean()["sparseness", "input_x_gradient"] == pytest.approx(
        result.metrics["xai/sparseness/input_x_gradient"]
    )
    result.save("saved")
    again = EvaluationResult.load("saved")
    assert again.metrics == result.metrics
    assert again.artifacts["xai/report.html"].content == (folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("form", ["id", "run", "version", "alias", "pyfunc", "pickle"])
def test_each_metric_is_logged_once_and_linked_for_any_form_of_model(form, store):
    pickled = {"serialization_format": "pickle"} if form == "pickle" else {}
    logged = zoo.log_model(zoo.mlp(2), X, registered_model_name="net", **pickled)
    store.set_registered_model_alias("net", "best", 1)
    uris = {"run": f"runs:/{logged.run_id}/model", "version": "models:/net/1", "alias": "models:/net@best"}
    uri = uris.get(form, logged.model_uri)
    result = run(mlflow.pyfunc.load_model(uri) if form == "pyfunc" else uri, step=3, **QUICK)
    for key in result.metrics:
        assert [entry.step for entry in store.get_metric_history(result.run_id, key)] == [3]
    linked = store.get_logged_model(logged.model_id).metrics
    assert {entry.key for entry in linked} == set(result.metrics)
    assert {entry.dataset_digest for entry in linked} == {
        store.get_run(result.run_id).inputs.dataset_inputs[0].dataset.digest
    }


def test_a_module_an_array_and_a_config_that_is_not_nested_work(store):
    result = mlflow.models.evaluate(
        zoo.mlp(2),
        X,
        targets=FRAME["label"].to_numpy(),
        model_type="classifier",
        evaluators="xai",
        evaluator_config=QUICK,
    )
    assert result.metrics == zoo.evaluate(zoo.mlp(2), FRAME, targets="label", **QUICK).metrics


def test_columns_are_taken_in_the_order_of_the_models_signature(store):
    signature = mlflow.models.infer_signature(FRAME.drop(columns="label"))
    uri = zoo.log_model(zoo.mlp(2), X, serialization_format="pickle", signature=signature).model_uri
    assert run(uri, FRAME.iloc[:, ::-1].assign(note="text"), **QUICK).metrics == run(uri, **QUICK).metrics


def test_a_run_reopens_whole_and_its_config_reproduces_it(store):
    data = zoo.image_data(8, sensitive={"g": list("aabb") * 2}, ids=list("stuvwxyz"), clusters=np.arange(8) // 2)
    options = {
        "pooling": "all",
        "min_group_size": 2,
        "baseline": np.array([0.1, 0.2, 0.3]),
        "heatmaps": 3,
        "max_samples": 6,
    }
    result = run(zoo.log_model(zoo.cnn(), zoo.normal(2, 3, 12, 12)).model_uri, data, **options)
    stored, folder = mlflow_xai.load(result.run_id), files(store, result.run_id)
    again = mlflow_xai.evaluate(zoo.cnn(), data, **yaml.safe_load((folder / "config.yaml").read_text()))
    zoo.assert_same_scores(stored, again, 2e-3)
    for table in ("samples", "summary", "skipped", "fairness", "groups"):
        pd.testing.assert_frame_equal(
            *(getattr(found, table).drop(columns="p_value", errors="ignore") for found in (stored, again)), atol=2e-3
        )
    assert stored.record["options"] == again.record["options"]
    assert stored._repr_html_().count("data:image") == again._repr_html_().count("data:image") > 3
    pooled = pd.read_json(folder / "poolings.json", orient="split").set_index(["explainer", "metric", "pooling"])[
        "mean"
    ]
    assert len(pooled) == 4 * 2 * 6
    assert pooled["saliency", "relevance_mass_accuracy", "l2-norm,sq"] == pytest.approx(
        result.metrics["xai/relevance_mass_accuracy/saliency"]
    )


def test_a_newer_format_gets_a_clear_error(store):
    result = run(zoo.mlp(2), **QUICK)
    store.log_dict(result.run_id, {"format_version": 99}, "xai/summary.json")
    with pytest.raises(mlflow_xai.InputError, match=r"format version 99.*Upgrade"):
        mlflow_xai.load(result.run_id)


def test_several_evaluations_in_one_run_keep_their_own_artifacts(store):
    settings = [{}, {}, {"metric_prefix": "val_"}, {"step": 1}, {"metric_prefix": "heatmaps/", "step": 1}]
    with mlflow.start_run() as active:
        results = [run(zoo.mlp(2, seed=seed), **QUICK, **given) for seed, given in enumerate(settings)]
    tables = [json.loads(path.read_text())["data"] for path in files(store, active.info.run_id).rglob("samples.json")]
    assert [len(table) for table in tables] == [160] * 5
    assert len({table[0][-1] for table in tables}) == 5
    assert mlflow_xai.load(active.info.run_id, metric_prefix="val_").metrics == results[2].metrics
    assert mlflow_xai.load(active.info.run_id).metrics == results[4].metrics
    assert "val_model/accuracy" in results[2].metrics


def test_stored_predictions_need_no_model_and_mlflows_gate_reads_the_result(store):
    frame = pd.DataFrame(
        {"label": ["no", "yes"] * 50, "guess": ["yes"] * 75 + ["no"] * 25, "sex": ["m"] * 50 + ["f"] * 50}
    )
    config = {"sensitive": "sex", "favorable_label": "yes"}
    result = mlflow.models.evaluate(
        data=frame,
        targets="label",
        predictions="guess",
        model_type="classifier",
        evaluators="xai",
        evaluator_config=config,
    )
    key = "fairness/sex/disparate_impact"
    mlflow.validate_evaluation_results({key: MetricThreshold(threshold=0.5, greater_is_better=True)}, result)
    with pytest.raises(mlflow.MlflowException, match="disparate_impact"):
        mlflow.validate_evaluation_results({key: MetricThreshold(threshold=0.8, greater_is_better=True)}, result)


def test_another_flavour_gets_fairness_and_all_that_needs_scores_alone(store):
    frame = FRAME.assign(sex=np.arange(80) // 40, label=np.where(X[:, 0] > 0, "yes", "no"))
    model = LogisticRegression().fit(frame.drop(columns="label"), frame["label"])
    with mlflow.start_run():
        uri = mlflow.sklearn.log_model(model, name="model", pip_requirements=[]).model_uri
    result = run(uri, frame, sensitive=["sex"], favorable_label="yes")
    assert result.metrics["model/accuracy"] == model.score(frame.drop(columns="label"), frame["label"])
    assert "fairness/sex/roc_auc_difference" in result.metrics
    assert result.metrics["xai/faithfulness_correlation/shapley"] == pytest.approx(1, abs=1e-3)


def test_a_model_from_lightnings_autolog_is_graded(store):
    lightning = pytest.importorskip("lightning")

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(zoo.mlp(2), torch.nn.Dropout())

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return self(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    model = Lit()
    mlflow.pytorch.autolog(checkpoint=False, silent=True)
    try:
        trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, accelerator="cpu")
        trainer.fit(model, torch.utils.data.DataLoader(torch.from_numpy(X), 40))
    finally:
        mlflow.pytorch.autolog(disable=True)
    found = run(mlflow.last_logged_model().model_uri, explainers=["deeplift"], **QUICK).metrics
    assert found == pytest.approx(zoo.evaluate(model, FRAME, targets="label", explainers=["deeplift"], **QUICK).metrics)


def test_bad_input_is_refused_before_anything_is_logged(store):
    with mlflow.start_run() as active, pytest.raises(mlflow_xai.InputError, match="NaN"):
        run(zoo.mlp(2), FRAME.assign(a=np.nan))
    assert store.get_run(active.info.run_id).data.metrics == {}
    assert store.list_artifacts(active.info.run_id) == []


def test_extra_metrics_are_not_dropped_without_a_word(store, caplog):
    extra = mlflow.models.make_metric(eval_fn=lambda predictions, targets: 1, greater_is_better=True, name="one")
    mlflow.models.evaluate(
        zoo.mlp(2),
        FRAME,
        targets="label",
        model_type="classifier",
        evaluators="xai",
        evaluator_config=QUICK,
        extra_metrics=[extra],
    )
    assert "does not run extra_metrics" in caplog.text


def test_with_evaluators_unset_another_flavour_is_left_alone_and_torch_is_not_imported(store):
    script = """
        import sys, mlflow, numpy as np, pandas as pd
        frame = pd.DataFrame({"a": np.arange(9.0), "label": np.arange(9.0)})
        config = {"log_model_explainability": False, "metric_prefix": "val_", "seed": "theirs"}
        given = {"targets": "label", "model_type": "regressor", "evaluator_config": config}
        result = mlflow.models.evaluate(lambda x: x["a"], frame, **given)
        assert result.metrics["val_mean_squared_error"] == 0 and not [key for key in result.metrics if "/" in key]
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)


def test_with_evaluators_unset_we_run_beside_mlflows_own_and_never_raise(store, caplog):
    uri, frame = zoo.log_model(zoo.mlp(1).append(torch.nn.Flatten(0)), X).model_uri, FRAME.astype(np.float32)
    given = {"targets": "label", "model_type": "regressor", "evaluator_config": {"log_model_explainability": False}}
    model = mlflow.pyfunc.load_model(uri)
    assert {"r2_score", "model/rmse"} <= set(
        mlflow.models.evaluate(model, X, **given | {"targets": frame["label"].to_numpy()}).metrics
    )
    noisy = zoo.mlp(1).append(torch.nn.Flatten(0))
    noisy.register_forward_hook(lambda module, inputs, output: output + torch.rand_like(output))
    uri = zoo.log_model(noisy, X).model_uri
    assert "r2_score" in mlflow.models.evaluate(uri, X, **given | {"targets": frame["label"].to_numpy()}).metrics
    assert "stepped aside: The model's output for a row changes" in caplog.text


def test_a_store_that_fails_at_the_end_loses_nothing(store, tmp_path):
    def breaks_the_store(model, inputs, targets):
        if (tmp_path / "artifacts").is_dir():
            shutil.rmtree(tmp_path / "artifacts")
            (tmp_path / "artifacts").write_text("a file where the folder should be")
        return inputs

    options = QUICK | {"explainers": breaks_the_store}
    with pytest.raises(mlflow_xai.InputError, match="cannot be written to") as caught:
        run(zoo.mlp(2), **options)
    (saved,) = tmp_path.glob("xai-saved-*")
    assert str(saved) in caught.value.__notes__[0]
    (tmp_path / "artifacts").unlink()
    run_id = mlflow_xai.log(mlflow_xai.load(saved))
    assert mlflow_xai.load(run_id).metrics == mlflow_xai.load(saved).metrics != {}


@pytest.mark.parametrize("config", [None, {"default": {"log_model_explainability": False}}])
def test_named_beside_mlflows_own_evaluator_we_count_as_asked(config, store):
    frame = pd.DataFrame({"label": [1.0, 2.0, 3.0, 4.0], "guess": [1.0, 2.0, 3.0, 6.0]})
    given = {"targets": "label", "predictions": "guess", "model_type": "regressor", "evaluator_config": config}
    assert mlflow.models.evaluate(data=frame, evaluators=["default", "xai"], **given).metrics["model/rmse"] == 1
    assert "model/rmse" not in mlflow.models.evaluate(data=frame, **given).metrics
    with pytest.raises(mlflow_xai.InputError, match="NaN"):
        mlflow.models.evaluate(data=frame.assign(guess=np.nan), evaluators=["xai", "default"], **given)
