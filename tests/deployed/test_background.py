"""Shapley values, and what a removed column of a table becomes."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import mlflow_xai
from tests import zoo
from tests.deployed.credit import brute_force

WIDE = pd.DataFrame(zoo.normal(60, 10).round(1)).add_prefix("x").astype(float)


def shapley(model, rows, background, **parameters):
    return mlflow_xai.explain(model, rows, "shapley", background=background, task="regression", **parameters).numpy()


def tangled(rows):
    return np.tanh(rows.to_numpy()[:, :9] @ zoo.normal(9, 4, seed=1) / 2).sum(1)


def test_sampled_values_add_up_near_the_exact_ones_and_ignore_the_other_rows():
    rows, background, sizes = WIDE[:5], WIDE[10:], []
    exact = shapley(tangled, rows, background)
    sampled = shapley(lambda frame: sizes.append(len(frame)) or tangled(frame), rows, background, n_samples=1000)
    np.testing.assert_allclose(sampled, exact, atol=0.03)
    for found in (exact, sampled):
        np.testing.assert_allclose(found.sum(1), tangled(rows) - tangled(background).mean(), atol=1e-9)
        assert not found[:, 9].any()
    np.testing.assert_allclose(shapley(tangled, rows[3:4], background, n_samples=1000)[0], sampled[3], atol=1e-12)
    assert len(sizes) <= 6 and max(sizes) <= 2**16


def test_two_orders_are_exact_for_interactions_of_two_features():
    def pairs(rows):
        return (rows.to_numpy() @ zoo.normal(10, 10) * rows.to_numpy()).sum(1)

    np.testing.assert_allclose(shapley(pairs, WIDE[:2], WIDE[5:9], n_samples=2), shapley(pairs, WIDE[:2], WIDE[5:9]))


def test_a_module_has_the_values_of_the_definition_over_its_own_rows_by_default():
    model, table, found = zoo.mlp(3, 4), WIDE.iloc[:30, :4].astype("float32"), {}

    @mlflow_xai.metric(better="higher", name="kept_attributions")
    def keep(batch, explanation):
        found.update(zip(batch.request.rows, explanation.attributions))
        return batch.target

    try:
        results = zoo.evaluate(
            model, table, explainers="shapley", metrics=["kept_attributions", "completeness"], target=2
        )
    finally:
        del mlflow_xai.metrics.registry.METRICS["kept_attributions"]
    expected = brute_force(lambda rows: model(torch.tensor(rows.to_numpy()))[:, 2].detach().numpy(), table[:1], table)
    np.testing.assert_allclose(found[0], expected, atol=1e-6)
    assert results.metrics["xai/completeness/shapley"] < 1e-4


def test_an_image_is_explained_in_blocks_against_its_baseline():
    model, images = zoo.cnn(), torch.tensor(zoo.normal(2, 3, 12, 12))
    quarters = torch.arange(4).view(2, 2).repeat_interleave(6, 0).repeat_interleave(6, 1)
    for parameters in ({}, {"n_samples": 4}):
        found = mlflow_xai.explain(model, images, "shapley", target=0, feature_mask=quarters, **parameters)
        torch.testing.assert_close(found.sum((1, 2, 3)), (model(images) - model(0 * images))[:, 0].detach())


class Additive(nn.Module):
    """Of a number, a flag, a one-hot block of three, a code that is looked up, and a code that is read as it is."""

    def __init__(self):
        super().__init__()
        self.job, self.weights = nn.Embedding(5, 3), nn.Parameter(torch.randn(7))

    def terms(self, x):
        found = x * self.weights
        return torch.stack(
            [found[:, 0], found[:, 1], found[:, 2:5].sum(1), self.job(x[:, 5].long()).sum(1), found[:, 6]], 1
        )

    def forward(self, x):
        return self.terms(x).sum(1)


def people(rows=400):
    generator = np.random.default_rng(0)
    block = np.eye(3)[generator.choice(3, rows, p=[0.7, 0.2, 0.1])]
    codes = generator.choice(5, (rows, 2), p=[0.6, 0.1, 0.1, 0.1, 0.1])
    return np.column_stack([zoo.normal(rows), generator.random(rows) < 0.8, block, codes]).astype(np.float32)


MODEL, PEOPLE = zoo.seeded(Additive), people()
TERMS = MODEL.terms(torch.tensor(PEOPLE)).detach().numpy()
LAYOUT = {"features": {"block": [2, 3, 4]}, "categorical": [6], "target": 1}


@pytest.mark.parametrize("background", [None, PEOPLE[:30]], ids=["default", "given"])
def test_a_linear_model_gives_each_feature_its_distance_from_the_mean_and_the_metrics_agree(background):
    explainers = ["integrated_gradients", "gradient_shap", "feature_ablation", "occlusion"]
    explainers += [] if background is None else ["shapley"]
    metrics = ["faithfulness_correlation", "completeness", "input_invariance"]
    results = zoo.evaluate(
        MODEL, PEOPLE, explainers=explainers, metrics=metrics, max_samples=20, background=background, **LAYOUT
    )
    expected = TERMS - TERMS[: None if background is None else 30].mean(0)
    for explainer in explainers:
        for entry in results.record["heatmaps"]:
            (picture,) = results.pictures[entry["file"]]
            np.testing.assert_allclose(picture.maps[explainer], expected[entry["sample"]], atol=1e-5, err_msg=explainer)
        scores = [results.metrics[f"xai/{name}/{explainer}"] for name in metrics]
        assert scores == pytest.approx([1, 0, 0], abs=1e-4)


@pytest.mark.parametrize("explainer", [None, "integrated_gradients", "feature_ablation"])
def test_a_module_gives_reasons_with_a_block_as_one(explainer):
    found = mlflow_xai.reasons(MODEL, PEOPLE[:20], background=PEOPLE[20:50], explainer=explainer, k=5, **LAYOUT)
    expected, block = TERMS[:20] - TERMS[20:50].mean(0), found.query("feature == 'block'")
    assert len(found) == (expected > 0).sum() and len(block)
    np.testing.assert_allclose(block["attribution"], expected[block["sample"], 2], atol=1e-5)
    assert list(block["value"]) == [f"feature_{2 + PEOPLE[row, 2:5].argmax()}" for row in block["sample"]]


def test_users_own_code_gets_one_row_that_the_model_can_take():
    def distance(model, inputs, target, baseline):
        return inputs - baseline

    found = mlflow_xai.explain(MODEL, PEOPLE[:1], distance, background=PEOPLE, **LAYOUT)
    np.testing.assert_allclose(PEOPLE[0] - found[0].numpy(), [*PEOPLE.mean(0)[:5], 0, 0], atol=1e-6)


def test_a_series_takes_reference_rows_of_its_own_shape():
    weights, series = zoo.normal(16), zoo.normal(9, 2, 8, seed=1)
    model = zoo.linear(weights)
    for explainer in ("integrated_gradients", "feature_ablation", "shapley"):
        found = mlflow_xai.explain(model, series[:2], explainer, background=series[2:], target=1)
        expected = (weights.reshape(2, 8) * (series[:2] - series[2:].mean(0))).sum(1)
        np.testing.assert_allclose(
            found[:, 0] if explainer == "feature_ablation" else found.sum(1), expected, atol=1e-5
        )
    with pytest.raises(mlflow_xai.InputError, match="A row of `background` has shape"):
        mlflow_xai.explain(model, series, "shapley", background=series[:, :1])
