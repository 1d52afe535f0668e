"""Equal to AIF360 and Fairlearn where they are right, and right where they are not."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from fairlearn import metrics as fairlearn
from sklearn import metrics as sklearn

import mlflow_xai
from mlflow_xai.fairness.metrics import CLASSIFICATION
from tests import zoo


def rows(n=900, groups="ab", classes=2, seed=0):
    generator = np.random.default_rng(seed)
    codes = generator.integers(len(groups), size=n)
    truth = generator.binomial(classes - 1, 0.3 + 0.15 * codes)
    guess = np.where(generator.random(n) < 0.85 - 0.1 * codes, truth, generator.integers(classes, size=n))
    return truth, guess, np.array(list(groups))[codes]


def audit(truth, guess, groups, weights=None, **options):
    data = mlflow_xai.dataset(targets=truth, predictions=guess, sensitive={"g": groups}, weights=weights)
    return zoo.evaluate(None, data, **options)


def values(results):
    return results.fairness.set_index("metric")["value"]


def aif360(truth, guess, groups, favorable, weights=None):
    from aif360.datasets import BinaryLabelDataset
    from aif360.metrics import BinaryLabelDatasetMetric, ClassificationMetric

    frame = pd.DataFrame({"g": groups == "b", "y": truth}).astype(float)
    true = BinaryLabelDataset(favorable, 1 - favorable, df=frame, label_names=["y"], protected_attribute_names=["g"])
    true.instance_weights = true.instance_weights if weights is None else weights
    predicted = true.copy()
    predicted.labels = guess[:, None].astype(float)
    sides = [{"g": 0}], [{"g": 1}]
    return ClassificationMetric(true, predicted, *sides), BinaryLabelDatasetMetric(true, *sides)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("favorable", [0, 1])
def test_two_groups_equal_aif360_sign_included(favorable, weighted):
    weights = np.random.default_rng(1).uniform(0.2, 3, 900) if weighted else None
    found = values(audit(*rows(), weights, favorable_label=favorable, privileged={"g": "b"}))
    model, labels = aif360(*rows(), favorable, weights)
    for name in CLASSIFICATION.keys() - {"label_mean_difference", "worst_group_accuracy", weighted and "theil_index"}:
        assert found[name] == pytest.approx(getattr(model, name)()), name
    assert found["label_mean_difference"] == pytest.approx(labels.mean_difference())
    assert found["worst_group_accuracy"] == pytest.approx(min(model.accuracy(True), model.accuracy(False)))


def test_several_groups_equal_fairlearn():
    truth, guess, groups = rows(groups="abcd")
    results, given = (
        audit(truth, guess, groups, favorable_label=1, privileged={"g": "b"}),
        {"sensitive_features": groups},
    )
    for name, theirs in {
        "statistical_parity_difference": fairlearn.demographic_parity_difference,
        "disparate_impact": fairlearn.demographic_parity_ratio,
        "equal_opportunity_difference": fairlearn.equal_opportunity_difference,
        "equalized_odds_difference": fairlearn.equalized_odds_difference,
        "false_negative_rate_difference": fairlearn.false_negative_rate_difference,
        "false_positive_rate_difference": fairlearn.false_positive_rate_difference,
        "worst_group_accuracy": fairlearn.accuracy_score_group_min,
    }.items():
        assert values(results)[name] == pytest.approx(theirs(truth, guess, **given)), name
    assert results.metrics["model/balanced_accuracy"] == pytest.approx(sklearn.balanced_accuracy_score(truth, guess))


def test_a_favoured_third_group_hides_no_disfavoured_one():
    guess = np.concatenate([np.arange(100) < share for share in (10, 50, 90)])
    results = audit(guess, guess, np.repeat(list("abc"), 100), favorable_label=1, privileged={"g": "b"})
    assert values(results)[["statistical_parity_difference", "disparate_impact"]].tolist() == pytest.approx(
        [0.8, 1 / 9]
    )
    assert results.groups["selection_rate_gap"].tolist() == pytest.approx([-0.4, 0, 0.4])
    assert results.fairness["four_fifths"].dropna().item() == "not met"


def test_rows_with_no_group_form_their_own():
    truth, guess, groups = rows(groups="abc")
    results = audit(truth, guess, np.where(groups == "c", None, groups), favorable_label=1)
    assert list(results.groups["group"]) == ["a", "b", "missing"]
    assert results.metrics == audit(truth, guess, groups, favorable_label=1).metrics


def test_a_group_without_positives_has_no_true_positive_rate():
    truth, guess, groups = rows()
    results = audit(truth * (groups == "a"), guess, groups, favorable_label=1)
    assert np.isnan(results.groups.set_index("group").loc["b", "true_positive_rate"])
    assert "fairness/g/equal_opportunity_difference" not in results.metrics
    assert "no denominator in 'b'" in results.skipped.set_index("metric").loc["equal_opportunity_difference", "reason"]


def with_a_third_group(guesses, **options):
    """Two large groups that are right and approved eight times in ten, and a third that all deserve approval."""
    guess = np.r_[np.arange(2000) % 5 > 0, guesses]
    groups = np.repeat(list("abc"), [1000, 1000, len(guesses)])
    return audit(np.ones_like(guess), guess, groups, favorable_label=1, **options)


def test_a_small_group_that_may_be_like_the_others_is_listed_sets_no_gap_and_keeps_the_rule_from_being_met():
    results = with_a_third_group([1, 1, 1, 0, 0])
    assert results.groups["small"].tolist() == [False, False, True]
    assert values(results)[["worst_group_accuracy", "disparate_impact"]].tolist() == [0.8, 1]
    assert results.fairness["four_fifths"].dropna().item() == "not checked for every group"
    assert with_a_third_group([0]).fairness["four_fifths"].dropna().item() == "not checked for every group"
    assert with_a_third_group([]).fairness["four_fifths"].dropna().item() == "met"


@pytest.mark.parametrize("size", [5, 12, 29])
def test_a_small_group_that_is_clearly_apart_sets_the_gap(size):
    results = with_a_third_group([0] * size, metrics=["fairness", "aif360.disparate_impact"])
    names = ["worst_group_accuracy", "disparate_impact", "aif360.disparate_impact", "statistical_parity_difference"]
    assert values(results)[names].tolist() == [0, 0, 0, 0.8]
    assert results.fairness["four_fifths"].dropna().item() == "not met"
    assert results.fairness.set_index("metric").loc["disparate_impact", "p_value"] < 0.01


def test_two_small_groups_that_are_clear_of_each_other_have_a_gap():
    guess = np.arange(40) < 20
    assert values(audit(guess, guess, guess, favorable_label=1))["statistical_parity_difference"] == 1


def test_a_small_group_with_large_errors_sets_the_gap_of_a_regression():
    groups, truth = np.repeat(list("abc"), [200, 200, 8]), zoo.normal(408)
    guess = truth + 0.1 * zoo.normal(408, seed=1) + 5 * (groups == "c")
    assert values(audit(truth, guess, groups, task="regression"))["mae_difference"] == pytest.approx(4.9, abs=0.1)


def test_small_groups_that_are_like_the_others_seldom_set_a_gap():
    generator, groups, apart = np.random.default_rng(0), np.repeat(np.arange(8), [300, 300, 5, 6, 8, 12, 20, 29]), []
    for _ in range(40):
        truth = generator.integers(2, size=len(groups))
        found = audit(truth, 0.3 * truth + 0.7 * generator.random(len(groups)), groups, favorable_label=1)
        apart += [rate for rates in found.groups["apart_in"] for rate in rates]
    assert max(map(apart.count, apart), default=0) <= 0.05 * 40


def test_the_good_outcome_is_never_guessed():
    results = audit(*rows(), privileged={"g": "a"})
    assert set(values(results).index) == {"equalized_odds_difference", "worst_group_accuracy"}
    assert set(results.skipped["need"]) == {"favorable_label"}
    unsigned = values(audit(*rows()))
    for favorable in (0, 1):
        pd.testing.assert_series_equal(values(audit(*rows(), favorable_label=favorable))[unsigned.index], unsigned)


def test_several_classes_have_recall_by_group_and_one_class_against_the_rest():
    truth, guess, groups = rows(classes=3)
    words = np.array(["low", "mid", "top"])
    results = audit(words[truth], pd.Categorical(words[guess]), groups, favorable_label="mid")
    two = audit(truth == 1, guess == 1, groups, favorable_label=True)
    assert values(results).drop("worst_group_accuracy").to_dict() == pytest.approx(
        values(two).drop("worst_group_accuracy").to_dict()
    )
    first, mine = results.groups.iloc[0], groups == "a"
    assert first["accuracy"] == pytest.approx((truth == guess)[mine].mean())
    assert list(first[[f"recall_{word}" for word in words]]) == pytest.approx(
        sklearn.recall_score(truth[mine], guess[mine], average=None)
    )
    assert list(values(audit(truth, guess, groups)).index) == ["worst_group_accuracy"]


def test_scores_give_auc_and_calibration_by_group_at_the_threshold():
    truth, _, groups = rows()
    generator = np.random.default_rng(2)
    scores, weights = (0.25 * truth + 0.75 * generator.random(900)).round(2), generator.uniform(0.5, 2, 900)
    results, mine = audit(truth, scores, groups, weights, threshold=0.3), groups == "a"
    first, own = results.groups.iloc[0], {"sample_weight": weights[mine]}
    assert results.metrics["model/roc_auc"] == pytest.approx(
        sklearn.roc_auc_score(truth, scores, sample_weight=weights)
    )
    assert first["roc_auc"] == pytest.approx(sklearn.roc_auc_score(truth[mine], scores[mine], **own))
    assert first["accuracy"] == pytest.approx(sklearn.accuracy_score(truth[mine], scores[mine] >= 0.3, **own))
    assert first["calibration_bias"] == pytest.approx(np.average((scores - truth)[mine], weights=weights[mine]))
    assert first["calibration_error_ci_low"] <= first["calibration_error"] >= abs(first["calibration_bias"])


def test_a_regression_has_its_errors_by_group():
    groups, truth = rows()[2], zoo.normal(900)
    results = audit(truth, truth + np.where(groups == "a", -3, 1), groups, task="regression", privileged={"g": "b"})
    assert values(results).to_dict() == pytest.approx(
        {"mae_difference": 2, "rmse_difference": 2, "mean_error_difference": -4}
    )


@pytest.mark.parametrize("seed", range(5))
def test_order_names_and_repeats_for_weights_change_nothing(seed):
    truth, guess, groups = rows(groups="abc", classes=2 + seed % 2, seed=seed)
    generator = np.random.default_rng(seed)
    weights, order = generator.integers(0, 4, 900), generator.permutation(900)
    expected = audit(truth, guess, groups, weights, favorable_label=1).metrics
    repeated = np.repeat(order, weights[order])
    renamed = pd.Series(groups).map({"a": 9, "b": -1.5, "c": 0})
    found = audit(truth[repeated], guess[repeated], renamed[repeated], favorable_label=1).metrics
    # Repeats are more observations than weights are, so they can make a gap clear.
    del expected["xai/headline/problems"], found["xai/headline/problems"]
    assert found == pytest.approx(expected)


def test_bins_lose_no_row_and_crossings_and_slices_equal_audits_by_hand():
    truth, guess, groups = rows()
    age = np.resize([-1, 0, 10, 19.9, 20, 60, 61, np.nan], 900)
    frame = pd.DataFrame({"y": truth, "p": guess, "g": groups, "age": age})
    options = {"bins": {"age": [0, 20, 60]}, "intersect": ["g", "age"], "slice_by": "age", "favorable_label": 1}
    results = zoo.evaluate(None, frame, targets="y", predictions="p", sensitive=["g", "age"], **options)
    sizes = results.groups.query("attribute == 'age'").set_index("group")["n"].to_dict()
    assert sizes == {"below 0": 113, "0 to under 20": 339, "20 to 60": 224, "above 60": 112, "missing": 112}
    assert results.groups.query("attribute == 'g x age'")["n"].sum() == 900
    young = (age >= 0) & (age < 20)
    sliced = results.fairness.query("of == 'g' and slice == '0 to under 20'").set_index("metric")
    assert (
        sliced["value"].to_dict()
        == values(audit(truth[young], guess[young], groups[young], favorable_label=1)).to_dict()
    )
    assert set(sliced["key"]) <= set(results.metrics)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"privileged": {"g": "z"}}, "Unknown group of g 'z'.*'a', 'b'"),
        ({"privileged": {"h": "a"}}, "Unknown attribute"),
        ({"favorable_label": "good"}, "Unknown favorable_label 'good'.*0, 1"),
        ({"weights": np.r_[-1, np.ones(899)]}, "none negative"),
        ({"guess": rows()[1] + 1}, "predictions hold 2, but the labels hold"),
        ({"truth": np.array(["no", "yes"] * 450), "guess": np.array(["No", "Yes"] * 450)}, "predictions hold 'No'"),
        ({"guess": np.arange(900) % 101}, "scores from 0 to 1"),
        ({"truth": pd.Series(rows()[0]), "groups": pd.Series(rows()[2])[::-1]}, "same row labels in another order"),
        ({"groups": np.arange(900)}, "900 distinct values.*`bins`"),
        ({"bins": {"g": [0, 1]}}, "`bins` need numbers"),
        ({"metrics": ["aif360.disparate_impakt"]}, "Did you mean 'aif360.disparate_impact'"),
    ],
)
def test_bad_input_is_named(given, message):
    with pytest.raises(mlflow_xai.InputError, match=message):
        audit(**dict(zip(("truth", "guess", "groups"), rows())) | given)


def test_aif360s_metrics_come_by_name_and_see_a_third_group():
    metrics = {"aif360.false_discovery_rate_ratio": {}, "aif360.generalized_entropy_index": {"alpha": 3}}
    found = values(audit(*rows(), favorable_label=1, privileged={"g": "b"}, metrics=metrics))
    theirs = aif360(*rows(), 1)[0]
    assert list(found[list(metrics)]) == pytest.approx(
        [theirs.false_discovery_rate_ratio(), theirs.generalized_entropy_index(3)]
    )
    names = ["disparate_impact", "equal_opportunity_difference", "theil_index"]
    three = values(audit(*rows(groups="abc"), favorable_label=1, metrics=names + [f"aif360.{name}" for name in names]))
    assert list(three[:3]) == pytest.approx(list(three[3:]))
    weighted = audit(*rows(), np.arange(900), favorable_label=1, metrics="aif360.theil_index")
    assert "ignores row weights" in weighted.skipped["reason"].item()


def test_the_scan_names_a_subgroup_that_nobody_asked_about():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({name: generator.choice(list("xyz"), 3000) for name in ("city", "plan", "noise")})
    truth, poor = generator.integers(2, size=3000), (frame["city"] == "y") & (frame["plan"] == "z")
    data = mlflow_xai.dataset(frame, truth, predictions=truth ^ (generator.random(3000) < np.where(poor, 0.6, 0.1)))
    found = zoo.evaluate(None, data, metrics="aif360.bias_scan").record["subgroup"]
    assert found["subgroup"] == {"city": ["y"], "plan": ["z"]}
    assert (found["error_rate"], found["p_value"]) == (pytest.approx(0.6, abs=0.1), pytest.approx(0, abs=1e-6))


def test_a_scan_that_finds_nothing_says_so():
    truth = np.arange(400) % 2
    results = audit(truth, truth ^ (np.arange(400) % 5 == 0), np.arange(400) // 200, metrics="aif360.bias_scan")
    assert results.record["subgroup"] is None
    assert "no subgroup" in results.skipped.set_index("metric").loc["aif360.bias_scan", "reason"]


def test_reweighing_evens_out_any_number_of_groups():
    truth, _, groups = rows(groups="abc", classes=3)
    frame = pd.DataFrame({"y": truth, "g": groups, "one": 1})
    expected = [frame.groupby(by)["one"].transform("sum") for by in ("y", "g", ["y", "g"])]
    np.testing.assert_allclose(
        mlflow_xai.reweigh(truth, np.where(groups == "c", None, groups)), expected[0] * expected[1] / expected[2] / 900
    )
    assert np.isfinite(mlflow_xai.reweigh(truth * (groups != "a"), {"g": groups, "h": truth % 2})).all()


def test_the_bridge_is_lazy_and_quiet():
    script = (
        "import logging, sys, mlflow_xai as x\n"
        "d = x.dataset(targets=[0, 1] * 40, predictions=[1, 1, 0, 0] * 20, sensitive={'g': [0] * 40 + [1] * 40})\n"
        "x.evaluate(None, d, progress=False); assert 'aif360' not in sys.modules\n"
        "x.evaluate(None, d, progress=False, favorable_label=1, metrics='aif360.accuracy'); x.reweigh([0, 1], [0, 0])\n"
        "assert not logging.getLogger().handlers"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_compas_gives_propublicas_table(shared):
    frame = pd.read_csv(shared / "compas" / "compas.csv").query("race in ['African-American', 'Caucasian']")
    given = frame["two_year_recid"], frame["decile_score"] >= 5, frame["race"]
    rates = audit(*given, favorable_label=1).groups[["false_positive_rate", "false_negative_rate"]]
    np.testing.assert_allclose(rates, [[0.4485, 0.2799], [0.2345, 0.4772]], atol=5e-5)
    found = values(audit(*given, favorable_label=0, privileged={"g": "Caucasian"}))
    np.testing.assert_allclose(
        found.iloc[[0, 1, 2, 3, 7]], [-0.240200, 0.631593, -0.213925, -0.205649, 0.256381], atol=1e-6
    )


def test_german_credit_is_even_after_reweighing(shared):
    frame = pd.read_csv(shared / "german" / "german.data", sep=" ", header=None)
    labels, sex = frame[20], np.where(frame[8].isin(["A92", "A95"]), "female", "male")
    for weights, expected in ((None, -0.074801), (mlflow_xai.reweigh(labels, sex), 0)):
        found = audit(labels, None, sex, weights, favorable_label=1, privileged={"g": "male"})
        assert found.metrics == {"fairness/g/label_mean_difference": pytest.approx(expected, abs=1e-6)}
