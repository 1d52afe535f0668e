"""Every metric goes through the same checks."""

import numpy as np
import pytest
import torch
from torch import nn

import mlflow_xai
from mlflow_xai.core.errors import Need
from mlflow_xai.metrics.registry import METRICS
from tests import zoo
from tests.metrics import formulas

NAMES = [name for name, metric in METRICS.items() if metric.builtin]
ON_STORED_MAPS = [name for name in NAMES if not METRICS[name].needs & {Need.EXPLAINER, Need.BASELINE}]
ROWS = 6
EXPLAINERS = {"own": formulas.explainer, "smoothgrad": {"nt_samples": 2}, "integrated_gradients": {"n_steps": 4}}
X, MASKS = zoo.normal(ROWS, 3, 12, 12) * [[[1.0]], [[2.0]], [[0.5]]] + 0.3, zoo.boxes(ROWS)
DATA = mlflow_xai.dataset(X, masks=MASKS)


@pytest.fixture(scope="module")
def suite():
    return zoo.evaluate(zoo.cnn(), DATA, explainers=EXPLAINERS, metrics=NAMES)


@pytest.fixture(scope="module")
def samples():
    randomised = [variant.forward.module for variant in zoo.opened(zoo.cnn(), X).randomised(5, 0)]
    moments = X.mean((0, 2, 3))[:, None, None], X.std((0, 2, 3))[:, None, None]
    return [formulas.Sample(zoo.cnn(), X[row], MASKS[row], row, *moments, randomised) for row in range(ROWS)]


def test_the_default_is_the_fourteen_in_six_categories():
    about = zoo.evaluate(zoo.mlp(), zoo.normal(4, 6)).record["about"]
    assert (len(about), len({metric["category"] for metric in about.values()})) == (14, 6)


@pytest.mark.parametrize("name", NAMES)
def test_it_equals_its_plain_formula(name, suite, samples):
    expected = [getattr(formulas, name)(sample) for sample in samples]
    np.testing.assert_allclose(zoo.scores(suite, name, "own"), expected, rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_it_scores_the_same_alone_as_in_the_suite(name, suite):
    label = "own" if name == "completeness" else "smoothgrad"
    alone = zoo.evaluate(zoo.cnn(), DATA, explainers={label: EXPLAINERS[label]}, metrics=[name], controls=False)
    np.testing.assert_allclose(zoo.scores(alone, name), zoo.scores(suite, name, label), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_no_score_depends_on_the_batch_size(batch_size, suite):
    zoo.assert_same_scores(
        suite, zoo.evaluate(zoo.cnn(), DATA, explainers=EXPLAINERS, metrics=NAMES, batch_size=batch_size)
    )


def test_a_sample_scores_the_same_in_a_smaller_draw(suite):
    fewer = zoo.evaluate(zoo.cnn(), DATA, explainers=EXPLAINERS, metrics=NAMES, max_samples=2)
    for task, found in fewer.scores.items():
        np.testing.assert_allclose(found.values, suite.scores[task].values[found.samples], rtol=1e-3, atol=1e-5)


def test_a_zero_map_is_undefined_counted_and_not_logged():
    def zero(model, inputs, target, baseline):
        return torch.zeros_like(inputs)

    results = zoo.evaluate(zoo.cnn(), DATA, explainers=[zero], metrics=NAMES, controls=False)
    assert results.samples["value"].isna().all()
    assert set(results.summary["undefined"]) == {ROWS}
    assert set(results.skipped["metric"]) == set(NAMES)
    assert not [key for key in results.metrics if key.endswith("/zero")]


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.Sigmoid])
@pytest.mark.parametrize("rows", [3, 33])
def test_rounding_does_not_pass_for_the_effect_of_a_removal(rows, activation):
    model = zoo.seeded(lambda: nn.Sequential(nn.Linear(30, 50), activation(), nn.Linear(50, 3)))
    inputs, options = zoo.normal(rows, 30), {"metrics": "faithfulness_correlation", "baseline": 0.3}
    inputs[::2] = 0.3
    explainers = ["saliency", "feature_ablation", "occlusion"] + (["kernel_shap"] if rows == 3 else [])
    found = zoo.evaluate(model, inputs, explainers=explainers, **options).samples
    assert (found["value"].isna() == (found["sample"] % 2 == 0)).all()
    for explainer in explainers[1:]:
        assert not mlflow_xai.explain(model, inputs, explainer, baseline=0.3)[::2].any()

    model[0].weight.data[:, 1:] = 0
    inputs[:, 0], inputs[:, 1] = 0.3, 1  # it differs from the baseline only where the model does not look
    assert zoo.evaluate(model, inputs, explainers="saliency", **options).samples["value"].isna().all()


def test_a_masked_class_does_not_make_real_effects_look_like_rounding():
    model, inputs = zoo.linear(zoo.normal(3, 6)), zoo.normal(8, 6)
    model[1].bias.data[2] = -1e9
    results = zoo.evaluate(model, inputs, explainers="input_x_gradient", metrics="faithfulness_correlation", baseline=0)
    np.testing.assert_allclose(zoo.scores(results, "faithfulness_correlation"), 1, atol=1e-5)


def test_a_flat_map_scores_what_chance_does():
    data = mlflow_xai.dataset(X, masks=MASKS, attributions={"flat": np.full((ROWS, 12, 12), 0.3)})
    results = zoo.evaluate(zoo.cnn(), data, metrics=ON_STORED_MAPS)
    for name in ("pointing_game", "relevance_rank_accuracy", "relevance_mass_accuracy"):
        np.testing.assert_allclose(zoo.scores(results, name), 20 / 144)
    np.testing.assert_allclose(zoo.scores(results, "sparseness"), 0, atol=1e-7)
    np.testing.assert_allclose(zoo.scores(results, "complexity"), np.log(144), rtol=1e-6)
    assert np.isnan(zoo.scores(results, "faithfulness_correlation")).all()


def test_ties_are_removed_in_a_seeded_order_and_not_by_position():
    data = mlflow_xai.dataset(np.ones((400, 10)), attributions={"flat": np.ones((400, 10))})
    first, last = (
        zoo.evaluate(zoo.linear(np.eye(10)[column] * 8), data, metrics="pixel_flipping", baseline=0, max_samples=None)
        for column in (0, 9)
    )
    assert first.metrics["xai/pixel_flipping/flat"] == pytest.approx(last.metrics["xai/pixel_flipping/flat"], abs=0.04)


@pytest.mark.parametrize("seed", range(4))
def test_scores_stay_in_bounds_and_ignore_the_maps_scale(seed):
    maps = zoo.normal(ROWS, 3, 12, 12, seed=seed) ** (1 + 2 * seed) * (zoo.normal(ROWS, 1, 12, 12, seed=9) > seed - 2)
    scaled = {"plain": maps, "tiny": maps * 2.0**-70, "huge": maps * 2.0**60}
    data = mlflow_xai.dataset(X, masks=MASKS, attributions=scaled)
    results = zoo.evaluate(zoo.cnn(seed=seed), data, metrics=ON_STORED_MAPS, controls=False, seed=seed)
    for name in ON_STORED_MAPS:
        found, (low, high) = zoo.scores(results, name, "plain"), METRICS[name].bounds
        assert ((low <= found) & (found <= high)).all(), name
        for label in ("tiny", "huge"):
            np.testing.assert_allclose(zoo.scores(results, name, label), found, rtol=1e-4, atol=1e-6, err_msg=name)


def test_a_linear_models_true_explanation_gets_the_ideal_scores():
    results = zoo.evaluate(
        zoo.linear(zoo.normal(3, 20)), zoo.normal(30, 20, seed=1) + 1, explainers=["integrated_gradients", "saliency"]
    )
    np.testing.assert_allclose(zoo.scores(results, "faithfulness_correlation"), 1, atol=1e-5)
    np.testing.assert_allclose(zoo.scores(results, "completeness"), 0, atol=1e-4)
    np.testing.assert_allclose(zoo.scores(results, "input_invariance"), 0, atol=1e-5)
    np.testing.assert_allclose(zoo.scores(results, "max_sensitivity", "saliency"), 0, atol=1e-6)
    verdicts = results.summary.set_index(["explainer", "metric"])["verdict"]
    assert verdicts["integrated_gradients", "pixel_flipping"] == "better"
    assert results.metrics["xai/pixel_flipping_gain/integrated_gradients"] == pytest.approx(
        results.metrics["xai/pixel_flipping/random"] - results.metrics["xai/pixel_flipping/integrated_gradients"]
    )


def test_verdicts_tell_a_reversed_map_and_a_random_one():
    weights, x = zoo.normal(20), zoo.normal(60, 20, seed=1)
    true = (x - x.mean(0)) * weights
    data = mlflow_xai.dataset(x, attributions={"true": true, "reversed": -true, "noise": zoo.normal(60, 20, seed=5)})
    results = zoo.evaluate(zoo.linear(weights), data, metrics="faithfulness", target=1)
    verdicts = results.summary.groupby("explainer")["verdict"].agg(set).to_dict()
    assert verdicts == {"true": {"better"}, "reversed": {"worse"}, "noise": {"no better"}, "random": {""}}
    against = results.versus("true").set_index(["other", "metric"]).loc["reversed", "faithfulness_correlation"]
    assert (against["difference"], against["verdict"]) == (pytest.approx(2), "better")


@pytest.mark.parametrize(("relevance", "expected"), [("signed", 0.9), ("abs", 0.9), ("positive", 0)])
def test_relevance_is_applied_to_every_map_first(relevance, expected):
    data = mlflow_xai.dataset(attributions={"a": np.array([[[-3.0, 1.0]]])}, masks=np.array([[[True, False]]]))
    assert zoo.evaluate(None, data, relevance=relevance).metrics["xai/relevance_mass_accuracy/a"] == pytest.approx(
        expected
    )
