"""Each finding says what is true of a model whose faults were planted."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats

import mlflow_xai
from benchmarks.findings import FAIR, flagged
from mlflow_xai.analyses.performance import Performance
from tests import zoo

PROBLEMS = "xai/headline/problems"
SEX = np.resize(["f", "m"], 2000)
TRUTH = np.arange(2000) // 2 % 2


def audit(guess, truth=TRUTH, groups=SEX, **options):
    data = mlflow_xai.dataset(targets=truth, predictions=guess, sensitive={"sex": groups})
    return zoo.evaluate(None, data, **options)


def on(topic, results):
    return list(results.findings.query("topic == @topic").itertuples())


def levels(topic, results):
    return {row.subject: row.level for row in on(topic, results)}


def test_the_subject_is_the_harmed_group_though_its_accuracy_is_the_highest():
    truth = np.where(SEX == "f", np.arange(2000) % 20 == 0, TRUTH)
    results = audit((SEX == "m") & ((truth == 1) ^ (np.arange(2000) % 14 < 4)), truth, favorable_label=1)
    (finding,) = on("fairness", results)
    assert (finding.level, finding.subject) == ("problem", "sex=f")
    assert all(rate in finding.evidence for rate in ("Selection rate: 0%", "True positive rate", "90% for “f”"))
    assert results.findings["level"].tolist() == sorted(
        results.findings["level"], key=["problem", "unclear", "unchecked", "ok"].index
    )


def test_the_harmed_group_follows_the_good_outcome_and_is_never_guessed():
    guess = np.arange(2000) // 2 % 100 < np.where(SEX == "f", 32, 68)
    found = [levels("fairness", audit(guess, None, favorable_label=label)) for label in (1, 0, None)]
    assert found == [{"sex=f": "problem"}, {"sex=m": "problem"}, {"sex": "problem"}]
    evidence = on("fairness", audit(guess, None))[0].evidence
    assert "32% for “f” (1,000 rows) against 68% for “m”" in evidence
    ends = [int(end) for end in re.search(r"interval (\d+) to (\d+)", evidence).groups()]
    assert ends == pytest.approx(36 + 196 * np.sqrt(2 * 0.32 * 0.68 / 1000) * np.array([-1, 1]), abs=1)


def test_each_harmed_group_and_each_harm_within_a_slice_is_reported():
    groups = np.repeat(list("abcd"), 500)
    guess = np.arange(2000) % 10 < np.select([groups == "a", groups == "b"], [2, 5], 8)
    assert list(levels("fairness", audit(guess, None, groups, favorable_label=1))) == ["sex=a", "sex=b"]
    frame = pd.DataFrame({"sex": SEX, "old": TRUTH, "guess": (SEX == "f") == TRUTH})
    results = zoo.evaluate(None, frame, predictions="guess", sensitive="sex", slice_by="old", favorable_label=1)
    assert levels("fairness", results) == {
        "sex=f | old=0": "problem",
        "sex=m | old=1": "problem",
        "sex": "ok",
        "old": "ok",
    }


def test_a_regressor_that_overrates_one_group_and_underrates_the_other_is_a_problem():
    truth = 20 * zoo.normal(2000)
    guess = truth + zoo.normal(2000, seed=1)
    (finding,) = on("fairness", audit(guess + np.where(SEX == "m", 5, -5), truth, task="regression"))
    assert (finding.subject, finding.claim) == ("sex=f", "By sex, the model underrates “f” and overrates “m”.")
    assert levels("fairness", audit(guess, truth, task="regression")) == {"sex": "ok"}


def test_a_clear_gap_that_is_too_small_to_matter_is_ok():
    groups = np.resize(["f", "m"], 40_000)
    results = audit(np.arange(40_000) // 2 % 100 < np.where(groups == "f", 60, 64), None, groups, favorable_label=1)
    assert results.fairness["p_value"].max() < 0.001
    assert levels("fairness", results) == {"sex": "ok"}


@pytest.mark.parametrize(("approved", "settled"), [((5, 5), "ok"), ((4, 6), "problem")])
def test_the_rows_that_an_unclear_finding_asks_for_settle_it(approved, settled):
    def finding(rows):
        groups = np.resize(["f", "m"], rows)
        guess = np.arange(rows) // 2 % 10 < np.where(groups == "f", *approved)
        return on("fairness", audit(guess, None, groups, favorable_label=1))[0]

    needed = int(re.search(r"About ([\d,]+) rows", finding(40).evidence)[1].replace(",", ""))
    assert (finding(needed // 40 * 20).level, finding(needed * 3 // 40 * 20).level) == ("unclear", settled)


def test_what_was_not_checked_is_said_and_is_never_ok():
    results = zoo.evaluate(None, mlflow_xai.dataset(predictions=TRUTH))
    assert results.findings["topic"].tolist() == ["fairness", "performance", "explainer", "explanation_gap"]
    assert (set(results.findings["level"]), results.metrics) == ({"unchecked"}, {})
    assert levels("fairness", audit(None)) == {"sex": "unchecked"}
    rare = np.where(np.arange(2000) < 4, "x", SEX)
    assert levels("fairness", audit(TRUTH, groups=rare, favorable_label=1)) == {"sex": "unchecked"}


def test_a_fair_model_seldom_has_a_problem():
    assert flagged(FAIR["six groups, three of them small"], 40) <= 0.05


@pytest.mark.parametrize(
    ("guess", "level"),
    [(TRUTH, "ok"), (1 - TRUTH, "problem"), (0 * TRUTH, "problem"), (zoo.normal(2000) > 0, "problem")],
)
def test_a_model_that_is_no_better_than_the_commonest_class_is_a_problem(guess, level):
    (finding,) = on("performance", audit(guess))
    assert (finding.level, "order of the columns and classes" in finding.claim) == (level, level == "problem")


def test_a_model_that_finds_a_rare_class_is_ok_and_a_few_rows_are_unclear():
    signal = zoo.normal(2000)
    assert levels("performance", audit(signal > 1, signal > 2)) == {"model": "ok"}
    assert levels("performance", audit(signal[:12] > 0, TRUTH[:12], SEX[:12])) == {"model": "unclear"}
    assert levels("performance", audit(1 - TRUTH[:6], TRUTH[:6], SEX[:6])) == {"model": "unclear"}


def test_the_gain_over_a_guess_has_the_interval_of_a_paired_test():
    signal, noise = zoo.normal(2, 80)
    truth, guess = signal > 0.4, signal + noise > 0.4
    gain = audit(guess, truth, SEX[:80])[Performance].guessing.gain
    paired = stats.ttest_rel((guess == truth) * 1.0, ~truth * 1.0)
    assert [gain.ci_low, gain.ci_high] == pytest.approx(list(paired.confidence_interval()), abs=1e-5)
    fit = audit(signal + noise / 2, signal, SEX[:80], task="regression")
    assert fit[Performance].guessing.gain.value == pytest.approx(1 - np.mean(noise**2) / 4 / signal.var(), abs=1e-5)
    assert levels("performance", audit(noise, signal, SEX[:80], task="regression")) == {"model": "problem"}


@pytest.mark.parametrize(
    "accept",
    [{"fairness": "sex=f"}, [("fairness", "sex=f")], [{"topic": "fairness", "subject": "sex=f"}], "fairness: sex=f"],
)
def test_an_accepted_problem_stays_listed_and_is_not_counted(accept):
    guess = TRUTH * (SEX == "m")
    before, after = (audit(guess, favorable_label=1, accept=given) for given in ({"explainer": "sex=f"}, accept))
    assert (before.metrics[PROBLEMS], after.metrics[PROBLEMS]) == (1, 0)
    assert on("fairness", before)[0].claim == on("fairness", after)[0].claim
    assert audit(guess, favorable_label=1, accept=after.record["options"]["accept"]).metrics == after.metrics


@pytest.mark.parametrize(
    ("accept", "message"), [({"fairnes": "a"}, "Did you mean 'fairness'"), (["sex=f"], "topic and subject")]
)
def test_accept_refuses_what_names_no_finding(accept, message):
    with pytest.raises(mlflow_xai.InputError, match=message):
        audit(TRUTH, accept=accept)


def test_explainers_that_cannot_be_told_apart_are_named_together_and_noise_is_a_problem():
    x, weights = zoo.normal(100, 24), zoo.normal(24, seed=1)
    true, noise = (x - x.mean(0)) * weights, zoo.normal(100, 24, seed=2)
    maps = {"noise": noise, "true": true, "same": 3 * true, "rough": true + noise}
    results = zoo.evaluate(zoo.linear(weights), mlflow_xai.dataset(x, attributions=maps), target=1)
    problem, best, other = on("explainer", results)
    assert (problem.subject, problem.level, other.subject, other.level) == ("noise", "problem", "rough", "ok")
    assert set(best.subject.split(", ")) == {"true", "same"}
    assert "cannot tell them apart" in best.claim


def test_a_weak_default_explainer_is_advice_and_one_that_was_asked_for_is_a_problem():
    table, model = zoo.normal(200, 6) + 100 * (-1) ** np.arange(6, dtype=np.float32), torch.nn.Linear(6, 1)
    with torch.no_grad():
        model.weight.fill_(1)
    options = {"metrics": "faithfulness_correlation", "task": "regression"}
    results = zoo.evaluate(model, table, **options)
    (finding,) = on("explainer", results)
    assert (finding.level, finding.subject, results.metrics[PROBLEMS]) == ("ok", "integrated_gradients", 0)
    assert finding.claim.endswith("but do not rely on input_x_gradient.")
    assert zoo.evaluate(model, table, explainers="input_x_gradient", **options).metrics[PROBLEMS] == 1


def test_an_explainer_that_beats_noise_but_loses_to_another_control_is_not_recommended():
    x = zoo.boxes(60)[:, None] * (1 + zoo.normal(60, 1, 12, 12) / 9)
    model = zoo.nn.Sequential(zoo.nn.Flatten(), zoo.linear(np.full(144, 0.1)))
    data = mlflow_xai.dataset(x, attributions={"blurred": x + 2 * zoo.normal(60, 1, 12, 12, seed=1)})
    results = zoo.evaluate(model, data, metrics="pixel_flipping", baseline=0, target=1, heatmaps=0)
    assert results.summary.set_index("explainer").loc["blurred", "verdict"] == "better"
    (finding,) = on("explainer", results)
    assert (finding.level, "over edges" in finding.evidence) == ("problem", True)


def test_the_group_with_the_poorer_explanations_is_the_subject():
    maps = zoo.normal(600, 4)

    def found(scales):
        data = mlflow_xai.dataset(attributions={"a": maps * scales}, sensitive={"sex": SEX[:600]})
        return levels("explanation_gap", zoo.evaluate(None, data, metrics="sparseness", max_samples=None, heatmaps=0))

    assert found(np.where(SEX[:600, None] == "m", [30, 1, 1, 1], 1)) == {"sex=f": "problem"}
    assert found(1) == {"sex": "ok"}


def test_longer_texts_do_not_count_as_more_poorly_explained():
    ids = np.where((SEX[:200, None] == "m") & (np.arange(12) > 2), 0, 1 + np.arange(2400).reshape(200, 12) % 19)
    layers = lambda: [zoo.nn.Embedding(20, 4, padding_idx=0), zoo.nn.Flatten(), zoo.nn.Linear(48, 2)]  # noqa: E731
    model, data = (
        zoo.seeded(lambda: zoo.nn.Sequential(*layers())),
        mlflow_xai.dataset(ids, sensitive={"sex": SEX[:200]}),
    )
    results = zoo.evaluate(model, data, explainers="input_x_gradient", metrics="complexity", heatmaps=0)
    assert results.metrics["fairness/sex/explanation_gap/complexity/input_x_gradient"] > 1
    assert levels("explanation_gap", results) == {"model": "unchecked"}


def test_on_compas_the_harm_to_black_defendants_is_told_against_the_largest_other_group(shared):
    people = pd.read_csv(shared / "compas" / "compas.csv")
    scores = special.expit(people["decile_score"] - 4.5)
    data = mlflow_xai.dataset(targets=people["two_year_recid"], predictions=scores, sensitive=people[["race"]])
    found = zoo.evaluate(None, data, favorable_label=0).findings.set_index("subject").loc["race=African-American"]
    assert (found["level"], "“Caucasian”" in found["claim"]) == ("problem", True)
