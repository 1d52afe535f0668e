"""Swaps, each group against the reference, thresholds, and several good outcomes."""

import numpy as np
import pandas as pd
import pytest
from fairlearn import metrics as fairlearn
from scipy import special
from sklearn.metrics import roc_auc_score

import mlflow_xai
from mlflow_xai import storage
from mlflow_xai.comparison import Comparison
from mlflow_xai.gate import regressions
from tests import zoo
from tests.deployed.credit import labelled, score

GENERATOR = np.random.default_rng(0)
GROUPS = GENERATOR.choice(["a", "b/c", "d"], 600)
CHANCES = special.expit(zoo.normal(600) + (GROUPS == "a") - (GROUPS == "d")).astype(float).round(2)
TRUTH, WEIGHTS = (GENERATOR.random(600) < CHANCES).astype(int), GENERATOR.uniform(0.5, 2, 600)


def audit(model=None, **options):
    data = mlflow_xai.dataset(targets=TRUTH, predictions=CHANCES, sensitive={"g": GROUPS}, weights=WEIGHTS)
    return zoo.evaluate(model, data, **options)


@pytest.mark.parametrize("decide", [score, lambda rows: (score(rows) >= 0.5).astype(int)], ids=["scores", "labels"])
def test_the_swap_rate_counts_the_decisions_that_any_other_group_would_change(decide):
    data = labelled(300)
    results = zoo.evaluate(decide, data, targets="default", sensitive="sex", metrics="fairness")
    other = data.assign(sex=np.where(data["sex"] == "f", "m", "f"))
    expected = ((score(other) >= 0.5) != (score(data) >= 0.5)).mean()
    (row,) = results.fairness.query("metric == 'swap_rate'").itertuples()
    assert 0 < row.ci_low < results.metrics["fairness/sex/swap_rate"] == pytest.approx(expected)


def test_a_module_has_its_one_hot_columns_swapped_and_a_proxy_is_left_alone():
    table = np.column_stack([zoo.normal(600), GROUPS[:, None] == np.unique(GROUPS)]).astype(np.float32)
    data = mlflow_xai.dataset(table, TRUTH, sensitive={"g": GROUPS, "unread": TRUTH}, weights=WEIGHTS)
    results = zoo.evaluate(zoo.linear([1, 0.5, 0, -0.2]), data, metrics="swap_rate")
    expected = np.average((table[:, 0] + 0.5 >= 0) & (table[:, 0] - 0.2 < 0), weights=WEIGHTS)
    assert results.metrics["fairness/g/swap_rate"] == pytest.approx(expected)
    assert list(results.skipped["attribute"]) == ["unread"]
    frame = pd.DataFrame({"g": GROUPS, "proxy": GROUPS == "a", "y": TRUTH})
    options = {"targets": "y", "sensitive": "g", "inputs": ["g", "proxy"], "metrics": "fairness"}
    assert zoo.evaluate(lambda rows: 0.1 + 0.8 * rows["proxy"], frame, **options).metrics["fairness/g/swap_rate"] == 0


def test_a_bin_is_swapped_for_the_middle_value_of_another():
    frame = pd.DataFrame({"age": np.arange(18, 80), "y": np.arange(62) % 2})
    options = {
        "targets": "y",
        "sensitive": "age",
        "inputs": ["age", "y"],
        "bins": {"age": [25]},
        "metrics": "swap_rate",
    }
    results = zoo.evaluate(lambda rows: np.where(rows["age"] > 60, 0.9, 0.1), frame, **options)
    assert results.metrics["fairness/age/swap_rate"] == pytest.approx(19 / 62)


@pytest.mark.filterwarnings("ignore")
def test_each_group_against_the_reference_is_as_in_aif360():
    names = ["statistical_parity_difference", "disparate_impact", "equal_opportunity_difference"]
    names += ["average_odds_difference", "false_positive_rate_difference", "equalized_odds_difference"]
    results = audit(favorable_label=0, privileged={"g": "b/c"})
    rows = results.fairness.set_index("metric")
    for group in ("a", "d"):
        both = np.isin(GROUPS, [group, "b/c"])
        data = mlflow_xai.dataset(
            targets=TRUTH[both], predictions=CHANCES[both], sensitive={"g": GROUPS[both]}, weights=WEIGHTS[both]
        )
        theirs = zoo.evaluate(
            None, data, favorable_label=0, privileged={"g": "b/c"}, metrics=[f"aif360.{n}" for n in names]
        )
        for name in names:
            found, row = (
                results.metrics[f"fairness/g/versus_privileged/{group}/{name}"],
                rows.loc[f"versus_privileged/{group}/{name}"],
            )
            assert row.ci_low <= found == pytest.approx(theirs.metrics[f"fairness/g/aif360.{name}"])
            assert found < row.ci_high
    assert not any("versus" in key for key in audit(favorable_label=0).metrics)
    assert Comparison([("1", "old", results), ("2", "new", results)]).worse.empty


def test_a_group_that_falls_behind_the_reference_is_worse_though_the_widest_gap_stays():
    groups, luck = np.repeat(list("abc"), 600), np.tile(np.arange(600) / 600, 3)

    def approving(*shares):
        data = mlflow_xai.dataset(predictions=luck < np.repeat(shares, 600), sensitive={"g": groups})
        return zoo.evaluate(None, data, favorable_label=True, privileged={"g": "a"})

    old, new = approving(0.8, 0.78, 0.3), approving(0.8, 0.74, 0.3)
    comparison = Comparison([("1", "old", old), ("2", "new", new)])
    assert {key.rpartition("/")[0] for key in comparison.worse["key"]} == {"fairness/g/versus_privileged/b"}
    assert len(comparison.worse.query("ci_low < difference < ci_high < 0")) == 2
    assert "disparate impact for b" in " ".join(comparison.decision.split())
    assert "“a” gets “True” more often than “b”: 80% against 74%" in new._repr_html_().replace("“1”", "“True”")


def test_a_model_that_stops_reading_the_attribute_passes_the_gate_without_its_swap_rate():
    options = {"targets": "default", "sensitive": "sex", "metrics": "fairness", "favorable_label": 0}
    old = zoo.evaluate(score, labelled(), inputs=["income", "housing", "loans", "sex"], **options)
    new = zoo.evaluate(
        lambda rows: score(rows.assign(sex="m")), labelled(), inputs=["income", "housing", "loans"], **options
    )
    comparison = Comparison([("1", "old", old), ("2", "new", new)])
    assert comparison.table.set_index("key")["verdict"]["fairness/sex/swap_rate"] == ""
    assert regressions(comparison, ["fairness/*"]) == []


@pytest.mark.parametrize("favorable", [0, 1])
def test_the_thresholds_are_as_in_fairlearn_and_hold_the_deployed_figures(favorable, tmp_path):
    results = audit(favorable_label=favorable, threshold=0.333)
    storage.write(results, tmp_path)
    loaded = mlflow_xai.load(tmp_path)
    table = loaded.thresholds.set_index("threshold")
    for threshold in (0.2, 0.333, 0.7):
        given = {"y_true": favorable == TRUTH, "y_pred": (threshold <= CHANCES) == favorable}
        given |= {"sensitive_features": GROUPS, "sample_weight": WEIGHTS}
        row = table.loc[threshold]
        assert row["accuracy"] == pytest.approx(np.average(given["y_true"] == given["y_pred"], weights=WEIGHTS))
        assert row["g/statistical_parity_difference"] == pytest.approx(fairlearn.demographic_parity_difference(**given))
        assert row["g/disparate_impact"] == pytest.approx(fairlearn.demographic_parity_ratio(**given))
        assert row["g/equalized_odds_difference"] == pytest.approx(fairlearn.equalized_odds_difference(**given))
    deployed = table.query("deployed").filter(like="/").add_prefix("fairness/").loc[0.333].to_dict()
    assert len(deployed) == 6 and deployed == pytest.approx({key: results.metrics[key] for key in deployed})
    assert "another threshold" in loaded._repr_html_()


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_several_good_outcomes_count_as_one_but_not_in_accuracy(weights):
    truth, scores = np.arange(600) % 3, special.softmax(zoo.normal(600, 3) + np.eye(3)[np.arange(600) % 3], axis=1)
    parts = {"sensitive": {"g": GROUPS}, "weights": weights}
    several = zoo.evaluate(None, mlflow_xai.dataset(targets=truth, predictions=scores, **parts), favorable_label=[2, 1])
    merged = mlflow_xai.dataset(targets=truth > 0, predictions=scores.argmax(1) > 0, **parts)
    expected = zoo.evaluate(None, merged, favorable_label=1).metrics
    gaps = [key for key in expected if key.startswith("fairness/") and "accuracy" not in key]
    assert {key: several.metrics[key] for key in gaps} == pytest.approx({key: expected[key] for key in gaps})
    first, own = several.groups.iloc[0], GROUPS == "a"
    weights = None if weights is None else weights[own]
    assert first["accuracy"] == pytest.approx(np.average((scores.argmax(1) == truth)[own], weights=weights))
    assert first["roc_auc"] == pytest.approx(roc_auc_score(truth[own] > 0, 1 - scores[own, 0], sample_weight=weights))
    assert several.thresholds.empty
    with pytest.raises(mlflow_xai.InputError, match="not all or none"):
        audit(favorable_label=[0, 1])
