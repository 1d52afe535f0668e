"""Nothing that is stored names or describes a group of under five rows."""

import numpy as np
import pandas as pd
import pytest

import mlflow_xai
from mlflow_xai import storage
from mlflow_xai.comparison import Comparison
from mlflow_xai.fairness.buckets import BucketMeans, Secret
from mlflow_xai.fairness.withholding import exposed
from tests import zoo
from tests.fairness.test_against_others import audit, rows


def stored_text(results, folder):
    storage.write(results, folder)
    return "".join(path.read_text() for path in folder.glob("*.*")) + repr(results) + repr(list(folder.rglob("*")))


@pytest.mark.parametrize("size", [1, 4])
def test_a_tiny_group_is_named_nowhere_and_its_rows_are_counted(size, tmp_path):
    x, race = zoo.normal(200, 6), np.where(np.arange(200) < size, "Lone Star", np.resize(["a", "b"], 200))
    data = mlflow_xai.dataset(x, x[:, 0] > 0, sensitive={"race": race, "sex": x[:, 1] > 0})
    metrics = ["fairness", "sparseness", "aif360.bias_scan", "aif360.accuracy", "aif360.disparate_impact"]
    options = {"intersect": ["race", "sex"], "slice_by": "race", "privileged": {"race": "Lone Star"}, "heatmaps": 0}
    results = zoo.evaluate(zoo.mlp(2), data, metrics=metrics, favorable_label=1, min_group_size=1, **options)
    assert "Lone Star" not in stored_text(results, tmp_path)
    groups = results.groups[results.groups["slice"].isna()]
    assert set(groups.groupby("attribute")["n"].sum()) == {200}
    withheld = groups[groups["group"] == "withheld"].dropna(axis=1, how="all")
    assert (list(withheld), set(withheld["n"])) == (["attribute", "group", "n", "small"], {size})
    assert results.explanation_groups["n"].min() >= 5


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("options", [{"intersect": ["g", "h"]}, {"slice_by": "h"}])
def test_no_figure_depends_on_the_one_row_of_a_crossing_or_a_slice(task, options):
    truth, _, groups = rows(300)
    sensitive = {"g": groups, "h": (groups != groups[0]) & (np.arange(300) % 2 == 0) | (np.arange(300) == 0)}
    scores, found = np.random.default_rng(0).random(300), []
    for label, score in ((0, 0.1), (1, 0.3), (1, 0.9)):
        truth[0], scores[0] = label, score
        data = mlflow_xai.dataset(targets=truth, predictions=scores, sensitive=sensitive)
        found.append(zoo.evaluate(None, data, task=task, **options))
    for results in found[1:]:
        assert results.metrics == pytest.approx(found[0].metrics, abs=1e-12)
        pd.testing.assert_frame_equal(results.groups, found[0].groups)
    assert "count in no model/ or fairness/ key" in repr(found[0])


def test_tiny_groups_that_hide_each_other_still_count_in_the_models_figures():
    truth, guess, groups = rows()
    groups[:9] = list("cccdddeee")
    results = audit(truth, guess, groups)
    assert results.metrics["model/accuracy"] == (truth == guess).mean()
    assert results.groups.set_index("group")["n"]["withheld"] == 9


@pytest.mark.parametrize("seed", range(20))
def test_no_sum_or_difference_of_listed_groups_gives_a_withheld_one(seed):
    generator = np.random.default_rng(seed)
    first, second = (generator.choice(5, 150, p=generator.dirichlet([1] * 5)) for _ in range(2))
    groupings = [first, second, 5 * first + second]
    kept = ~exposed(groupings, 150)
    members = np.array([codes[kept] == group for codes in groupings for group in np.unique(codes[kept])], dtype=float)
    known = np.vstack([members[members.sum(1) >= 5], np.ones(kept.sum())])
    for hidden in members[members.sum(1) < 5]:
        assert np.linalg.matrix_rank(np.vstack([known, hidden])) > np.linalg.matrix_rank(known)


@pytest.mark.parametrize("undefined", [False, True])
def test_the_scores_of_the_samples_less_the_groups_means_do_not_single_out_a_row(undefined):
    maps, groups = zoo.normal(100, 4), np.resize(["a", "b"], 100)
    groups[: 8 if undefined else 1] = "c"
    maps[1 : 8 * undefined] = 0
    results = zoo.evaluate(
        None, mlflow_xai.dataset(attributions={"m": maps}, sensitive={"g": groups}), metrics="sparseness"
    )
    by_group = results.explanation_groups
    assert list(by_group["group"]) == ["a", "b"]
    assert results.samples["value"].count() - by_group["n"].sum() == 5


def test_data_in_which_every_group_is_tiny_gives_a_report(tmp_path):
    for size in (3, 8):
        x = zoo.normal(size, 6)
        data = mlflow_xai.dataset(x, x[:, 0] > 0, sensitive={"g": [f"Person {row // 2}" for row in range(size)]})
        metrics = ["fairness", "sparseness", "aif360.accuracy", "aif360.bias_scan"]
        results = zoo.evaluate(zoo.mlp(2), data, favorable_label=1, metrics=metrics, heatmaps=0)
        assert "Person" not in stored_text(results, tmp_path)
        assert ("model/accuracy" in results.metrics) == (size >= 5)


def test_a_group_that_is_called_withheld_keeps_its_figures():
    truth, guess, groups = rows()
    found = audit(truth, guess, np.where(groups == "a", "withheld", groups)).groups
    assert list(found["group"]) == ["b", "withheld (as given)"]


def test_the_buckets_show_no_row_and_their_key_needs_every_label_and_group(tmp_path):
    errors, groups = zoo.normal(60).astype(float), np.arange(60) % 2
    results = audit(np.zeros(60), errors, groups, task="regression")
    means = BucketMeans.read(results.record["buckets"][0])
    pulls, own = means.deviations[:, 0, means.columns.index("mean_error")], errors[groups == 0]
    assert (pulls**2).sum() == pytest.approx(own.var() / 30)
    assert not np.isclose(pulls[:, None], (own - own.mean()) / 30, rtol=1e-5, atol=0).any()
    given = [(np.zeros(60), groups), (np.eye(60)[59], groups), (np.zeros(60), groups * (np.arange(60) < 59))]
    keys = [Secret.of(labels, {"g": pd.Categorical(codes)}).key.hex() for labels, codes in given]
    assert len(set(keys)) == 3
    assert keys[0][:16] not in stored_text(results, tmp_path)


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, lambda x: pd.DataFrame(x).add_prefix("feature_")])
def test_a_baseline_or_target_for_each_row_is_stored_as_a_digest(form, tmp_path):
    x, baseline = zoo.normal(20, 6), np.full((20, 6), 123.25)
    explainers = {"integrated_gradients": {"baseline": form(baseline + 1)}}
    options = {"explainers": explainers, "metrics": "completeness", "heatmaps": 0, "target": np.arange(20) % 3}
    first, other = (zoo.evaluate(zoo.mlp(), x, baseline=form(baseline + more), **options) for more in (0, 2))
    text = stored_text(first, tmp_path)
    assert "123.25" not in text and "124.25" not in text
    assert first.record["options"]["target"].startswith("sha256:")
    with pytest.raises(mlflow_xai.InputError, match="`baseline` is 'sha256:"):
        Comparison([("a", "a", first), ("b", "b", other)])


def test_a_baseline_for_one_sample_is_stored_whole():
    found = zoo.evaluate(zoo.mlp(), zoo.normal(6, 6), baseline=np.ones(6), metrics="sparseness", heatmaps=0)
    assert found.record["options"]["baseline"] == [1] * 6
