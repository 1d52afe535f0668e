"""The release gate fails what is worse or unknown, and passes what is as good."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.linear_model import LogisticRegression

import mlflow_xai
from benchmarks.gate import EQUAL, failed
from mlflow_xai.analyses.performance import Performance
from mlflow_xai.comparison import Comparison
from mlflow_xai.gate import regressions
from tests import zoo

X, GROUPS = zoo.normal(400, 6), np.arange(400) % 2
TRUTH, WEIGHTS = X[:, 0] > 0, [3, 0.5, 0.1, 0.1, 0.1, 0]


def audit(predictions, truth=TRUTH, sensitive=None, **options):
    data = mlflow_xai.dataset(targets=truth, predictions=predictions, sensitive=sensitive)
    return zoo.evaluate(None, data, **options)


def compared(*runs):
    return Comparison([(str(place), str(place), results) for place, results in enumerate(runs)])


def verdicts(*runs):
    return compared(*runs).table.set_index("key")["verdict"].drop("xai/headline/problems", errors="ignore").to_dict()


def failures(*runs, only="*"):
    return "\n".join(regressions(compared(*runs), [only]))


def test_the_models_own_figures_are_judged_without_any_groups():
    good, poor = audit(special.expit(X[:, 0])), audit(special.expit(X[:, 1]))
    keys = ["model/accuracy", "model/balanced_accuracy", "model/roc_auc"]
    assert (verdicts(good, poor), verdicts(poor, good)) == (dict.fromkeys(keys, "worse"), dict.fromkeys(keys, "better"))
    assert failures(good, poor, only="model/accuracy").endswith("model/accuracy is worse in run 1.")
    assert verdicts(good, audit(special.expit(-X[:, 0])))["model/roc_auc"] == "worse"


def test_the_paired_test_and_interval_of_accuracy_are_mcnemars():
    generator = np.random.default_rng(0)
    truth, luck = generator.integers(2, size=5000), generator.random(5000)
    wrong = luck < 0.2, (luck > 0.02) & (luck < 0.226)
    row = compared(*(audit(truth ^ errors, truth) for errors in wrong)).table.iloc[0]
    changed, lost = (wrong[0] != wrong[1]).sum(), wrong[1].sum() - wrong[0].sum()
    assert stats.norm.isf(row["p_value"] / 2) == pytest.approx(abs(lost) / changed**0.5, rel=0.2)
    assert row["ci_high"] - row["ci_low"] == pytest.approx(2 * 1.96 * changed**0.5 / 5000, rel=0.2)


def test_a_regressors_error_and_its_gaps_are_judged_in_any_unit():
    for unit in (1, 1e-8):
        guess = X[:, 0] + 0.1 * X[:, 1]
        runs = (
            audit(unit * values, unit * X[:, 0], {"g": GROUPS}, task="regression")
            for values in (guess, guess + 10 * GROUPS)
        )
        assert list(verdicts(*runs).values()) == ["worse"] * 4


def test_gaps_in_scores_slices_and_aif360s_metrics_are_judged():
    metrics = ["fairness", "aif360.error_rate_difference", "aif360.recall", "aif360.false_omission_rate_difference"]
    options = {"sensitive": {"g": GROUPS, "s": X[:, 5] > 0}, "slice_by": "s", "favorable_label": 1, "metrics": metrics}
    runs = [audit(special.expit(3 * x), **options) for x in (X[:, 0], np.where(GROUPS, X[:, 1] - 1, X[:, 0]))]
    found = verdicts(*runs)
    names = ["roc_auc_difference", "calibration_difference", "by_s/True/equalized_odds_difference", *metrics[1:]]
    assert [found[f"fairness/g/{name}"] for name in names] == ["worse"] * len(names)
    assert set(found.values()) <= {"worse", "no clear change"}


def test_a_small_group_that_comes_to_set_a_gap_fails_the_gate():
    groups, truth = np.arange(400) < 29, np.ones(400, dtype=bool)
    old = np.arange(400) % 5 > 0
    runs = [audit(guess, truth, {"g": groups}, favorable_label=1) for guess in (old, old & ~groups)]
    assert "fairness/g/disparate_impact" not in runs[0].metrics
    assert "fairness/g/disparate_impact is worse" in failures(*runs)


def explained(model, **options):
    data = mlflow_xai.dataset(X, TRUTH, sensitive={"g": GROUPS, "rare": np.arange(400) < 2})
    return zoo.evaluate(model, data, max_samples=60, heatmaps=0, favorable_label=1, **options)


def test_the_same_model_passes_whatever_is_measured_and_however_it_is_batched():
    names = ["between_group_theil_index", "coefficient_of_variation", "generalized_true_positive_rate", "accuracy"]
    for metrics in (None, ["fairness", "sparseness", *(f"aif360.{name}" for name in names)]):
        runs = [explained(zoo.mlp(2), metrics=metrics, batch_size=size) for size in (None, 7)]
        assert failures(*runs) == ""
        undirected = [key for key, verdict in verdicts(*runs).items() if not verdict]
        assert all(key.endswith("/random") or "_share/" in key for key in undirected)


def test_a_dead_model_a_partial_run_and_a_pattern_without_a_verdict_fail_with_the_reason():
    metrics = ["sparseness", "pixel_flipping"]
    good, dead = (explained(zoo.linear(weights), metrics=metrics) for weights in (WEIGHTS, [0] * 6))
    assert "xai/sparseness/input_x_gradient has vanished" in failures(good, dead, only="xai/*")
    partial = replace(good, run=replace(good.run, partial="Stopped."))
    assert failures(good, partial).startswith("The run 1 is partial. Stopped.")
    assert failures(partial, good) == "The run 0 is partial. Stopped."
    assert "No key that matches" in failures(good, good, only="xai/*/random")
    mostly_undefined = {
        task: s._replace(values=np.where(np.arange(60) < 9, s.values, np.nan)) for task, s in good.scores.items()
    }
    assert "cannot be judged in run 1. It is defined on 9 of the 60" in failures(
        good, replace(good, scores=mostly_undefined)
    )


def test_a_key_that_has_no_test_fails_only_if_it_moved_for_the_worse():
    options = {"sensitive": {"g": GROUPS}, "favorable_label": 1, "metrics": "aif360.coefficient_of_variation"}
    runs = [audit(X[:, 0] + noise * X[:, 1] > 0, **options) for noise in (0.1, 0.5)]
    assert "coefficient_of_variation cannot be judged" in failures(*runs)
    assert failures(*runs[::-1]) == ""


def test_runs_with_other_group_columns_compare_unpaired():
    options = {"favorable_label": 1, "privileged": {"g": 0}}
    old = audit(TRUTH, sensitive={"g": GROUPS}, **options)
    options = {"favorable_label": 1, "privileged": {"g": 0, "h": True}, "sensitive": {"g": GROUPS, "h": X[:, 3] > 0}}
    found = verdicts(old, audit(TRUTH & (GROUPS == 0), **options))
    assert found["model/accuracy"] == found["fairness/g/disparate_impact"] == "worse"
    assert failures(old, audit(TRUTH, **options)) == ""
    assert "fairness/h/disparate_impact has vanished" in failures(audit(TRUTH, **options), old)


def test_runs_of_format_version_1_compare_unpaired():
    folder = Path(__file__).parent / "stored" / "1"
    stored = mlflow_xai.load(folder)
    assert failures(stored, stored) == ""

    def as_version_1(accuracy):
        record = json.loads((folder / "summary.json").read_text())
        for table in ("weights", "variances"):
            record["counts"][0][table] = np.multiply(record["counts"][0][table], 100).tolist()
        record["metrics"] |= {"model/accuracy": accuracy, "model/roc_auc": accuracy}
        shutil.copytree(folder, "edited", dirs_exist_ok=True)
        Path("edited/summary.json").write_text(json.dumps(record))
        return mlflow_xai.load("edited")

    assert failures(as_version_1(0.9), as_version_1(0.89)) == ""
    assert failures(as_version_1(0.9), as_version_1(0.8)).count("model/") == 2
    new = audit(special.expit(X[:, 1]))
    old = audit(special.expit(X[:, 0]))
    old.analyses = [Performance(as_version_1(0.99)[Performance].performance)]
    assert set(verdicts(old, new).values()) == {"worse"}


def test_models_that_read_other_columns_of_the_same_people_compare_on_their_decisions():
    frame = pd.DataFrame(X).add_prefix("x").assign(y=TRUTH, g=GROUPS)
    options = {"targets": "y", "sensitive": "g", "favorable_label": 1, "metrics": ["fairness", "sparseness"]}
    old = zoo.evaluate(zoo.linear([3, 1]), frame, inputs=["x0", "x1"], **options)
    same, poor = (zoo.evaluate(zoo.linear([3, 1, 0]), frame, inputs=[x, "x1", "x2"], **options) for x in ("x0", "x3"))
    assert failures(old, same) == ""
    assert "model/accuracy is worse" in failures(old, poor)
    assert "different input columns" in failures(old, same, only="xai/*")


@pytest.mark.parametrize("name", ["two groups without one", "six groups, three of them small", "30 clusters"])
def test_a_model_that_is_as_good_seldom_fails(name):
    assert failed(EQUAL[name], 40) <= 0.05


@pytest.mark.parametrize("seed", range(3))
def test_on_adult_turning_down_three_in_ten_approved_women_is_worse(seed, shared):
    people = pd.read_csv(shared / "adult" / "adult.data", header=None, skipinitialspace=True).sample(
        9000, random_state=seed
    )
    numbers = people[[0, 4, 10, 11, 12]]
    inputs = np.hstack([(numbers - numbers.mean()) / numbers.std(), pd.get_dummies(people[[5, 6, 7]])])
    rich, sex = (people[14] == ">50K").to_numpy(), people[9].to_numpy()[:3000]
    old = LogisticRegression(max_iter=500).fit(inputs[3000:], rich[3000:]).predict(inputs[:3000])
    approved, new = np.flatnonzero(old & (sex == "Female")), old.copy()
    new[approved[: round(0.3 * len(approved))]] = False
    options = {"favorable_label": True, "privileged": {"sex": "Male"}}
    found = verdicts(*(audit(guess, rich[:3000], {"sex": sex}, **options) for guess in (old, new)))
    assert found["fairness/sex/statistical_parity_difference"] == found["fairness/sex/disparate_impact"] == "worse"
