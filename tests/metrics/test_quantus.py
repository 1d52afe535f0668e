"""Quantus as an oracle for our metrics, and the bridge to its others."""

import sys

import numpy as np
import pytest
import torch

import mlflow_xai
from mlflow_xai.metrics import quantus as bridge
from mlflow_xai.passes.imputation import impute
from tests import zoo
from tests.metrics import formulas

quantus = pytest.importorskip("quantus")
X, MASKS = zoo.normal(5, 1, 12, 12), zoo.boxes(5)
MODEL = zoo.cnn(channels=1)
TARGETS = MODEL(torch.from_numpy(X)).argmax(1).numpy()
QUICK = {
    "FaithfulnessCorrelation": {"nr_runs": 5, "subset_size": 2},
    "MonotonicityCorrelation": {"nr_samples": 1, "features_in_step": 2},
    "TopKIntersection": {"k": 3},
    "Continuity": {"nr_steps": 4},
}
OFFERED = [name for name in bridge.classes() if name not in bridge.REPLACED | bridge.REFUSED]


def explain(model, inputs, targets, **_):
    return mlflow_xai.explain(MODEL, inputs, "input_x_gradient", target=targets, device="cpu").numpy()


def theirs(name, maps=None, **given):
    metric = getattr(quantus, name)(disable_warnings=True, return_aggregate=False, **given)
    maps = explain(None, X, TARGETS) if maps is None else maps
    return np.array(metric(MODEL, X, TARGETS, maps, MASKS[:, None], explain_func=explain, channel_first=True))


def ours(name, given=None, **options):
    data = mlflow_xai.dataset(X, masks=MASKS)
    return zoo.evaluate(MODEL, data, explainers="input_x_gradient", metrics={name: given}, baseline=0, **options)


def streamed(purpose):
    return formulas.Stream(0, purpose, np.arange(len(X)), torch.device("cpu"))


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("sparseness", "Sparseness"),
        ("complexity", "Complexity"),
        ("pointing_game", "PointingGame"),
        ("relevance_rank_accuracy", "RelevanceRankAccuracy"),
        ("relevance_mass_accuracy", "RelevanceMassAccuracy"),
    ],
)
def test_metrics_of_the_map_alone_equal_quantus(name, oracle):
    np.testing.assert_allclose(zoo.scores(ours(name, pooling="sum,abs"), name), theirs(oracle, abs=True), rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "oracle"), [("max_sensitivity", "MaxSensitivity"), ("avg_sensitivity", "AvgSensitivity")]
)
def test_sensitivity_equals_quantus_given_the_same_noise(name, oracle):
    noise = iter(streamed("noise").uniform((144,), range(10)).numpy() * 0.1 * X.std())
    expected = theirs(oracle, nr_samples=10, perturb_func=lambda arr, **_: (arr + next(noise)).astype(np.float32))
    np.testing.assert_allclose(zoo.scores(ours(name), name), expected, rtol=1e-3)


def test_faithfulness_correlation_agrees_with_quantus_over_many_subsets():
    np.random.seed(0)
    expected = theirs("FaithfulnessCorrelation", nr_runs=1500, subset_size=14, perturb_baseline=0.0, normalise=False)
    found = ours("faithfulness_correlation", {"runs": 1500})
    np.testing.assert_allclose(zoo.scores(found, "faithfulness_correlation"), expected, atol=0.07)


def test_the_removal_curve_equals_quantus_after_the_intact_point():
    curve = ours("pixel_flipping", {"steps": 12}).record["curves"][0]["heights"]
    expected = theirs("PixelFlipping", features_in_step=12, perturb_baseline=0.0, normalise=False)
    np.testing.assert_allclose(curve[1:], expected.mean(0), atol=1e-5)


def test_the_imputation_equals_quantus():
    image, gone = zoo.normal(3, 20, 20), zoo.normal(20, 20, seed=1) > -0.5
    gone[:, [0, -1]] = False  # Quantus takes the end of one row for a neighbour of the start of the next
    expected = quantus.noisy_linear_imputation(image, np.flatnonzero(gone), noise=0)
    found = impute(torch.from_numpy(image[None]), torch.from_numpy(gone[None, None, None]))
    np.testing.assert_allclose(found[0, 0], expected, atol=1e-3)


def test_all_37_classes_are_accounted_for():
    assert len(OFFERED) + len(bridge.REPLACED) + len(bridge.REFUSED) == len(bridge.classes()) == 37


@pytest.mark.parametrize("name", [*bridge.REPLACED, *bridge.REFUSED])
def test_a_class_that_is_not_offered_says_why(name):
    with pytest.raises(mlflow_xai.InputError, match=f"not offered: .* {bridge.REPLACED.get(name, ['Leave'])[0]}"):
        ours(f"quantus.{name}")


@pytest.fixture(scope="module")
def logged():
    rgb, table = np.abs(zoo.normal(3, 3, 12, 12)).cumsum(2) / 15, zoo.normal(3, 6)
    return {
        "rgb": (zoo.pt2(zoo.cnn(), rgb), mlflow_xai.dataset(rgb, masks=zoo.boxes(3))),
        "table": (zoo.pt2(zoo.mlp(2), table), mlflow_xai.dataset(table, masks=np.eye(3, 6) + np.eye(3, 6, 2))),
    }


@pytest.mark.parametrize("kind", ["rgb", "table"])
@pytest.mark.parametrize("name", OFFERED)
def test_an_offered_class_gives_the_same_scores_at_any_batch_size(name, kind, logged):
    repeats = {"nr_samples": 3} if "nr_samples" in bridge.inspect.signature(bridge.classes()[name]).parameters else {}
    repeats |= {"return_nan_when_prediction_changes": False} if "Stability" in name else {}
    options = {
        "explainers": "input_x_gradient",
        "metrics": {f"quantus.{name}": QUICK.get(name, repeats)},
        "controls": False,
    }
    results = zoo.evaluate(*logged[kind], **options)
    if kind == "table" and name in ("IROF", "Continuity"):
        assert list(results.skipped["need"]) == ["image"]
        return
    assert results.samples["value"].notna().sum() == 3
    zoo.assert_same_scores(results, zoo.evaluate(*logged[kind], **options, batch_size=2), 1e-2)


@pytest.mark.parametrize("name", ["EffectiveComplexity", "AUC", "AttributionLocalisation", "FaithfulnessEstimate"])
def test_the_bridge_gives_quantus_own_numbers(name):
    expected = theirs(name, normalise=False)
    np.testing.assert_allclose(
        zoo.scores(ours(f"quantus.{name}", {"normalise": False}), f"quantus.{name}"), expected, atol=1e-4
    )


def test_monotonicity_and_sensitivity_n_tell_a_true_map_from_a_false_one():
    x, weights = np.abs(zoo.normal(6, 8)) + 0.1, np.array([0.1, -0.2, 0.3, -0.4] * 2)
    data = mlflow_xai.dataset(x, attributions={"true": x * weights, "false": -x * weights})
    metrics = {f"quantus.{name}": {"perturb_baseline": 0.0} for name in ("Monotonicity", "SensitivityN")}
    found = zoo.evaluate(zoo.linear(weights), data, metrics=metrics, target=1).metrics
    assert found["xai/quantus.SensitivityN/true"] > 0.99
    assert found["xai/quantus.SensitivityN/false"] < -0.99
    assert found["xai/quantus.Monotonicity/true"] == 0  # half of the features lower the output
    assert (
        zoo.evaluate(zoo.linear(abs(weights)), data, metrics=metrics, target=1).metrics["xai/quantus.Monotonicity/true"]
        == 1
    )


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "quantus", None)
    with pytest.raises(mlflow_xai.InputError, match=r"mlflow-xai\[quantus\]"):
        ours("quantus.AUC")
