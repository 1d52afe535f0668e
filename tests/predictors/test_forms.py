"""The same classifier scores the same however it is written."""

import collections
import random

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from captum import attr
from torch import nn

import mlflow_xai
from tests import zoo

X = zoo.normal(12, 6)
Pair = collections.namedtuple("Pair", "features logits")


class Ending(nn.Module):
    def __init__(self, model, ending):
        super().__init__()
        self.model, self.ending = model, ending

    def forward(self, x):
        return self.ending(self.model(x))


def odds(z):
    return z[:, 1] - z[:, 0]


ENDINGS = {
    "softmax": (3, lambda z: z.softmax(1)),
    "log_softmax": (3, lambda z: nn.functional.log_softmax(z, dim=-1)),
    "log of softmax": (3, lambda z: z.softmax(1).log()),
    "tuple": (3, lambda z: (z, z.repeat(1, 2))),
    "tuple with the logits last": (3, lambda z: (z.repeat(1, 2), z)),
    "dict": (3, lambda z: {"hidden": z * 2, "logits": z}),
    "one logit": (2, lambda z: odds(z)[:, None]),
    "one squeezed logit": (2, lambda z: odds(z).squeeze()),
    "one probability": (2, lambda z: odds(z).sigmoid()),
    "a sigmoid by hand": (2, lambda z: 1 / (1 + torch.exp(-odds(z)))),
    "a log-sigmoid by hand": (2, lambda z: -torch.log1p(torch.exp(-odds(z)))),
    "two probabilities": (2, lambda z: z.softmax(1)),
    "the second probability": (2, lambda z: z.softmax(1)[:, 1]),
    "two by hand": (2, lambda z: torch.stack([1 - odds(z).sigmoid(), odds(z).sigmoid()], 1)),
}


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("form", ENDINGS)
def test_each_kind_of_output_scores_as_the_logits_do(form, exported):
    classes, ending = ENDINGS[form]
    data, model = mlflow_xai.dataset(X, np.arange(12) % classes), Ending(zoo.mlp(classes), ending).eval()
    options = {"explainers": ["integrated_gradients", "saliency" if "sigmoid by hand" in form else "deeplift"]}
    expected, found = (
        zoo.evaluate(m, data, **options) for m in (zoo.mlp(classes), zoo.pt2(model, X) if exported else model)
    )
    zoo.assert_same_scores(expected, found, 2e-3)
    assert found.metrics["model/roc_auc"] == pytest.approx(expected.metrics["model/roc_auc"])


def test_saturated_probabilities_lose_nothing():
    weights = 60 * zoo.normal(3, 6)
    found = mlflow_xai.explain(nn.Sequential(zoo.linear(weights), nn.Softmax(1)), X, "input_x_gradient", target=2)
    np.testing.assert_allclose(found, X * weights[2], rtol=1e-5)


def test_a_logit_that_happens_to_lie_between_0_and_1_is_not_taken_for_a_probability():
    found = mlflow_xai.explain(zoo.linear([0.01] * 6, bias=0.5), X, "saliency")
    np.testing.assert_allclose(found, 0.01, rtol=1e-5)


@pytest.mark.parametrize(("ending", "main"), [(lambda z: {"main": z, "auxiliary": -z}, "main"), (lambda z: (-z, z), 1)])
def test_outputs_that_could_each_be_the_prediction_must_be_told_apart(ending, main):
    model = Ending(zoo.mlp(), ending)
    with pytest.raises(mlflow_xai.InputError, match="`output`"):
        zoo.evaluate(model, X)
    zoo.assert_same_scores(zoo.evaluate(model, X, output=main), zoo.evaluate(zoo.mlp(), X))


def test_a_finding_of_a_multilabel_model_is_a_task_of_two_classes():
    weights, labels = zoo.normal(4, 6), zoo.normal(12, 4, seed=3) > 0
    model, options = nn.Sequential(zoo.linear(weights), nn.Sigmoid()), {"metrics": "faithfulness"}
    found = zoo.evaluate(
        model, mlflow_xai.dataset(X, labels), task="multilabel", target="c", classes=list("abcd"), **options
    )
    expected = zoo.evaluate(zoo.linear(weights[2]), mlflow_xai.dataset(X, labels[:, 2]), **options)
    assert found.metrics == pytest.approx(expected.metrics, abs=1e-5)


def test_a_regressor_gets_its_rmse_and_skips_what_needs_classes():
    weights = zoo.normal(6)
    results = zoo.evaluate(zoo.linear(weights), mlflow_xai.dataset(X, X @ weights + 2), task="regression")
    assert results.metrics["model/rmse"] == pytest.approx(2)
    assert results.metrics["xai/faithfulness_correlation/integrated_gradients"] == pytest.approx(1)
    assert "pixel_flipping" in set(results.skipped["metric"])


def test_the_threshold_decides_the_predictions_and_the_explained_class():
    z = X @ np.ones(6)
    labels = 1 / (1 + np.exp(-z)) >= 0.8
    assert (
        zoo.evaluate(zoo.linear(np.ones(6)), mlflow_xai.dataset(X, labels), threshold=0.8).metrics["model/accuracy"]
        == 1
    )
    found = mlflow_xai.explain(zoo.linear(np.ones(6)), X, "input_x_gradient", threshold=0.8)
    np.testing.assert_allclose(found, np.where(labels[:, None], X, -X))


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_score_as_the_same_weights_do_in_single(dtype, exported):
    model = zoo.mlp().to(dtype)
    expected = zoo.evaluate(zoo.mlp().to(dtype).float(), X)
    zoo.assert_same_scores(
        expected, zoo.evaluate(zoo.pt2(model, torch.tensor(X, dtype=dtype)) if exported else model, X), 2e-3
    )


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.table = zoo.cnn(), zoo.mlp()

    def forward(self, image, table):
        return self.image(image) + self.table(table)


@pytest.mark.parametrize("exported", [False, True])
def test_a_model_of_several_inputs_is_explained_in_each(exported):
    inputs, model = (zoo.normal(12, 3, 12, 12), X), TwoInputs().eval()
    expected = attr.IntegratedGradients(model).attribute(tuple(map(torch.from_numpy, inputs)), target=1)
    model = zoo.pt2(model, *inputs) if exported else model
    found = mlflow_xai.explain(model, inputs, "integrated_gradients", target=1, baseline=0)
    torch.testing.assert_close(found, expected, check_dtype=False, atol=1e-5, rtol=1e-3)
    explainers = ["integrated_gradients", "feature_ablation", "occlusion", "gradcam"]
    metrics = ["completeness", "pixel_flipping", "pointing_game"]
    results = zoo.evaluate(
        model, mlflow_xai.dataset(inputs, masks=zoo.boxes(12)), explainers=explainers, metrics=metrics
    )
    assert results.metrics["xai/completeness/integrated_gradients"] < 0.05
    assert set(results.skipped["explainer"]) == {"gradcam"}
    assert "data:image/png" in results._repr_html_()


@pytest.mark.parametrize("exported", [False, True])
def test_a_table_that_is_split_over_several_inputs_scores_as_the_whole(exported):
    class Split(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = zoo.mlp()

        def forward(self, first, second, last):
            return self.model(torch.cat([first, second, last[:, None]], 1))

    parts = X[:, :3], X[:, 3:5], X[:, 5]
    found = zoo.evaluate(zoo.pt2(Split().eval(), *parts) if exported else Split(), mlflow_xai.dataset(parts))
    zoo.assert_same_scores(found, zoo.evaluate(zoo.mlp(), X))
    assert found.pictures and "&lt;figure" in found._repr_html_()


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(4, 3)  # declared first, and run last
        self.recurrent = nn.LSTM(2, 4, 2, dropout=0.3, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, x):
        return self.out(self.attention(self.recurrent(x)[0]).mean(1))


SERIES = zoo.normal(4, 9, 2)


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.parametrize(("rows", "training"), [(2, True), (1, False)])
def test_train_mode_and_a_frozen_batch_size_change_no_score_and_are_noted(rows, training):
    options = {"explainers": "input_x_gradient", "channels_last": True}
    found = zoo.evaluate(zoo.pt2(zoo.seeded(Sequence).train(training), SERIES, rows=rows), SERIES, **options)
    zoo.assert_same_scores(found, zoo.evaluate(zoo.seeded(Sequence), SERIES, **options), 2e-3)
    assert ("model.eval()" if training else "two rows or more") in found.record["notes"][0]


def test_randomisation_starts_at_the_output_and_reaches_every_parameter():
    source = zoo.seeded(Sequence)
    model = zoo.opened(source, SERIES, channels_last=True)
    changed = [
        {
            name
            for name, value in stage.forward.module.named_parameters()
            if not torch.equal(value, source.get_parameter(name))
        }
        for stage in model.randomised(100, 0)
    ]
    assert changed[0] == {"out.weight", "out.bias"}
    assert changed[-1] == set(dict(source.named_parameters()))


def test_a_model_that_stays_random_is_refused():
    with pytest.raises(mlflow_xai.InputError, match="changes from call to call"):
        zoo.evaluate(Ending(zoo.mlp(), lambda z: nn.functional.dropout(z, 0.5)), X)


def test_the_model_the_data_and_the_global_generators_are_left_as_they_were():
    model = nn.Sequential(nn.ReLU(inplace=True), zoo.cnn(), nn.Dropout()).train()
    model[1][0].weight.grad = torch.ones_like(model[1][0].weight)
    weights, images = {name: value.clone() for name, value in model.state_dict().items()}, zoo.normal(3, 3, 12, 12)
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    with torch.inference_mode():
        zoo.evaluate(model, images, explainers={"deeplift": {}, "gradcam": {}, "lime": {"n_samples": 4}})
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert all(part.training and not part._forward_hooks and not part._forward_pre_hooks for part in model.modules())
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert (model[1][0].weight.grad == 1).all()
    np.testing.assert_array_equal(images, zoo.normal(3, 3, 12, 12))


class Coded(nn.Module):
    def __init__(self, lookup):
        super().__init__()
        self.lookup, self.out = lookup, zoo.mlp(columns=6)

    def forward(self, x):
        return self.out(torch.cat([x[:, :2], self.lookup(x[:, 2].long())], 1))


CODED = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "city": [3, 0, 3, 1, 3, 2, 3, 1, 3, 0, 3, 2]})


@pytest.mark.parametrize("rows", [None, 2, 1])
def test_a_column_that_feeds_an_embedding_is_attributed_there(rows):
    model, x = Coded(zoo.seeded(lambda: nn.Embedding(4, 4))).eval(), torch.tensor(CODED.to_numpy(np.float32))
    baseline = torch.cat([x[:, :2].mean(0), model.lookup.weight[3]]).detach()[None]
    lifted = torch.cat([x[:, :2], model.lookup(x[:, 2].long())], 1).detach()
    expected = attr.IntegratedGradients(model.out).attribute(lifted, baseline, target=0)[:, 2:].sum(1)
    model = zoo.pt2(model, x, rows=rows) if rows else model
    found = mlflow_xai.explain(model, CODED, "integrated_gradients", target=0, baseline=[*x[:, :2].mean(0).tolist(), 3])
    torch.testing.assert_close(found[:, 2], expected, check_dtype=False)
    results = zoo.evaluate(model, CODED, explainers=["integrated_gradients", "smoothgrad", "gradient_shap", "deeplift"])
    assert results.metrics["xai/completeness/integrated_gradients"] < 1e-3
    assert "embedding" in results.skipped.query("explainer == 'deeplift'")["reason"].iloc[0]


def test_a_column_without_a_gradient_never_shows_as_unimportant():
    results = zoo.evaluate(Coded(lambda codes: nn.functional.one_hot(codes, 4).float()), CODED)
    assert "'city' without a gradient" in results.skipped.query("explainer == 'integrated_gradients'")["reason"].iloc[0]
    assert results.importance.set_index(["explainer", "feature"]).loc[("feature_ablation", "city"), "share"] > 0.05


def test_the_callers_autocast_changes_nothing():
    images = zoo.normal(3, 3, 12, 12)
    expected = zoo.evaluate(zoo.cnn(), images), mlflow_xai.explain(zoo.cnn(), images, "integrated_gradients")
    with torch.autocast("cpu"):
        found = zoo.evaluate(zoo.cnn(), images), mlflow_xai.explain(zoo.cnn(), images, "integrated_gradients")
        assert torch.is_autocast_enabled("cpu")
    zoo.assert_same_scores(found[0], expected[0], 0)
    assert torch.equal(found[1], expected[1])


def test_surrogate_models_are_not_autologged(store):
    mlflow.sklearn.autolog()
    try:
        mlflow_xai.explain(zoo.mlp(), X[:2], "lime", baseline=0)
        with mlflow.start_run() as run:
            zoo.evaluate(zoo.mlp(), X[:2], explainers="kernel_shap", metrics="sparseness")
    finally:
        mlflow.sklearn.autolog(disable=True)
    (only,) = store.search_runs([run.info.experiment_id])
    assert not only.data.params | only.data.metrics
