import numpy as np
import pytest
import torch
from scipy import stats

from mlflow_xai.core import ranking
from mlflow_xai.core.keys import safe
from mlflow_xai.core.statistics import holm, mean_of
from mlflow_xai.core.streams import Stream


def stream(rows, seed=0, purpose="test"):
    return Stream(seed, purpose, np.array(rows), torch.device("cpu"))


def test_a_rows_draws_do_not_depend_on_the_other_rows_or_draws():
    whole = stream(range(9)).uniform((5,), range(4))
    assert torch.equal(stream([7, 2]).uniform((5,), range(2, 4)), whole[2:, [7, 2]])
    assert not torch.equal(stream(range(9), seed=1).uniform((5,), range(4)), whole)


def test_draws_are_uniform_and_independent_along_every_axis():
    values = stream(range(300)).uniform((200,), range(20)).double().numpy()
    assert stats.kstest(values.ravel(), "uniform", (-1, 2)).pvalue > 0.01
    assert stats.kstest(stream(range(300)).normal((200,)).flatten(), "norm").pvalue > 0.01
    for axis in range(3):
        lines = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
        pairs = np.corrcoef(lines)[np.triu_indices(len(lines), 1)] * np.sqrt(lines.shape[1])
        assert 0.85 < pairs.std() < 1.15
        assert np.abs(pairs).max() < 6


def test_every_shuffle_is_equally_likely():
    counts = np.unique(stream(range(24_000)).permutation(4).numpy(), axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 0.01


def test_ranks_equal_scipys_with_ties_and_signed_zeros():
    values = torch.tensor(np.random.default_rng(0).integers(-3, 4, (5, 40)), dtype=torch.float32)
    values[:, 0] = -0.0
    np.testing.assert_array_equal(ranking.ranks(values) + 1, stats.rankdata(values, axis=1))


def test_the_interval_and_the_test_are_students():
    values = np.random.default_rng(0).normal(0.3, 1, 25)
    found, expected = mean_of(np.append(values, np.nan)), stats.ttest_1samp(values, 0)
    assert (found.n, found.ci_low, found.ci_high) == pytest.approx((25, *expected.confidence_interval()))
    assert found.p_value == pytest.approx(expected.pvalue)


def test_copies_within_a_cluster_add_no_certainty():
    values = np.random.default_rng(0).normal(size=25)
    assert mean_of(values.repeat(7), np.arange(25).repeat(7))[1:] == pytest.approx(mean_of(values)[1:])


def test_a_few_hits_in_a_row_prove_little():
    found = mean_of(np.ones(4), bounds=(0, 1))
    assert found.ci_low < 0.5
    assert found.p_value == 2 / 2**4


def test_holm_matches_a_worked_example():
    assert holm([0.01, 0.04, np.nan, 0.03]) == pytest.approx([0.03, 0.06, np.nan, 0.06], nan_ok=True)


def test_two_names_never_become_one_key():
    from mlflow.utils.validation import _validate_metric_name

    names = ["<=50K", ">50K", "_50K", "a/b", "a_b", "a,b", "..", ".", "", " ", "a ", "a", "性别", "x" * 300, "x" * 301]
    keys = [safe(name) for name in [*names, safe("a/b")]]
    assert len(set(keys)) == len(keys)
    for key in keys:
        _validate_metric_name(f"fairness/{key}/theil_index")
