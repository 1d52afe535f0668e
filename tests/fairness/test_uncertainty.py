import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mlflow_xai
from benchmarks.calibration import WORLDS, simulate
from tests import zoo
from tests.fairness.test_against_others import audit, rows


@pytest.mark.parametrize("name", WORLDS)
def test_intervals_cover_and_equal_groups_seldom_raise_an_alarm(name):
    found = simulate(WORLDS[name], 150)
    assert found["covered"].min() >= 0.9
    assert found["alarm"][found["equal"] == 1].max() <= 0.1
    if name == "a real gap":
        assert found["alarm"]["equal_opportunity_difference"] > 0.9


def test_the_shuffle_gives_the_exact_tests_p_value():
    guess = np.r_[np.arange(50) < 20, np.arange(50) < 29]
    found = audit(guess, guess, np.repeat(["a", "b"], 50)).fairness.set_index("metric")
    exact = stats.fisher_exact([[20, 30], [29, 21]]).pvalue
    assert found.loc["statistical_parity_difference", "p_value"] == pytest.approx(exact, abs=0.025)


def test_copies_of_a_row_in_one_cluster_add_no_certainty():
    truth, guess, groups = rows(400)
    copies = np.arange(400).repeat(10)
    data = mlflow_xai.dataset(
        targets=truth[copies], predictions=guess[copies], sensitive={"g": groups[copies]}, clusters=copies
    )
    found, expected = zoo.evaluate(None, data, favorable_label=1), audit(truth, guess, groups, favorable_label=1)
    ends = ["value", "ci_low", "ci_high"]
    np.testing.assert_allclose(found.fairness[ends], expected.fairness[ends], atol=0.03)
    np.testing.assert_allclose(found.fairness["p_value"], expected.fairness["p_value"], atol=0.12)


@pytest.mark.parametrize(
    ("n", "share", "expected"), [(5000, 0.48, "met"), (40, 0.4, "too close to call"), (5000, 0.7, "not met")]
)
def test_the_four_fifths_rule_reads_the_interval(n, share, expected):
    guess = np.r_[np.arange(n) < n / 2, np.arange(n) < n * share]
    found = audit(guess, guess, np.repeat(["a", "b"], n), favorable_label=1, privileged={"g": "a"}).fairness
    assert found["four_fifths"].dropna().item() == expected


def test_explanation_gaps_top_small_groups_up_without_tilting_the_means_or_naming_their_rows():
    rare = np.arange(2000) < 40
    maps = np.where(rare[:, None], 1.0, np.eye(4)[0]) + 0.01 * zoo.normal(2000, 4)
    options = {"metrics": "sparseness", "max_samples": 64}
    results = zoo.evaluate(None, mlflow_xai.dataset(attributions={"a": maps}, sensitive={"rare": rare}), **options)
    zoo.assert_same_scores(results, zoo.evaluate(None, mlflow_xai.dataset(attributions={"a": maps}), **options))
    assert results.explanation_groups.set_index("group").loc["True", "n"] == 30
    assert results.metrics["fairness/rare/explanation_gap/sparseness/a"] == pytest.approx(0.73, abs=0.01)
    assert results.fairness["p_value"].item() < 0.001


def test_equal_groups_seldom_show_an_explanation_gap():
    maps = {str(seed): zoo.normal(200, 4, seed=seed) ** 3 for seed in range(100)}
    data = mlflow_xai.dataset(attributions=maps, sensitive={"g": np.arange(200) % 5 == 0})
    found = zoo.evaluate(None, data, metrics="sparseness", heatmaps=0).fairness
    assert (found["p_value"] < 0.05).mean() <= 0.1
    assert (found["ci_low"] > 0).mean() <= 0.1


def test_the_share_on_a_sensitive_column_and_on_its_proxy_is_measured():
    sex = np.arange(600) % 2
    frame = pd.DataFrame({"is_male": sex, "height": sex + 0.3 * zoo.normal(600), "constant": 1.0})
    data = mlflow_xai.dataset(frame, sensitive={"sex": sex}, attributions={"a": np.tile([1.0, -3, 6], (600, 1))})
    found = zoo.evaluate(None, data, metrics="sparseness").metrics
    assert (found["fairness/sex/sensitive_share/a"], found["fairness/sex/proxy_share/a"]) == pytest.approx((0.1, 0.3))
