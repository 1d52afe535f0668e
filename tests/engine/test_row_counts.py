"""The call with no options fits its cost to the model."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import mlflow_xai
from mlflow_xai.comparison import Comparison
from mlflow_xai.engine import row_counts
from tests import zoo

X = zoo.normal(300, 6)


@pytest.fixture
def as_costly_as_resnet_18(monkeypatch):
    monkeypatch.setattr(row_counts, "operations", lambda model: 3.9e9)


def counts(results):
    return results.summary.set_index(["explainer", "metric"])["n"]


@pytest.mark.parametrize("exported", [False, True])
def test_the_operations_are_what_torch_counts(exported):
    layers = lambda: [nn.Conv2d(3, 256, 3), nn.Conv2d(256, 256, 3), nn.Flatten(), nn.Linear(256 * 64, 3)]  # noqa: E731
    model, images = zoo.seeded(lambda: nn.Sequential(*layers())), zoo.normal(2, 3, 12, 12)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(torch.from_numpy(images[:1]))
    found = row_counts.operations(zoo.opened(zoo.pt2(model, images) if exported else model, images))
    assert found == pytest.approx(counter.get_total_flops(), rel=0.05)


def test_a_small_model_keeps_256_rows_for_all():
    assert set(counts(zoo.evaluate(zoo.mlp(), X))) == {256}


@pytest.mark.usefixtures("as_costly_as_resnet_18")
def test_a_large_model_gets_the_first_rows_of_the_full_run_and_the_two_pair():
    cheap, full = zoo.evaluate(zoo.mlp(), X), zoo.evaluate(zoo.mlp(), X, max_samples=256)
    assert set(counts(full)) == {256}
    assert counts(cheap)["integrated_gradients", "faithfulness_correlation"] == 32
    assert counts(cheap)[:, "max_sensitivity"].to_dict() == {"integrated_gradients": 2, "input_x_gradient": 4}
    assert not cheap.summary["undefined"].any()
    assert cheap.scores.keys() == full.scores.keys()
    for task, found in cheap.scores.items():
        np.testing.assert_allclose(found.less(full.scores[task]).values, np.zeros(len(found.values)), atol=1e-4)
    assert "worse" not in set(Comparison([("a", "a", full), ("b", "b", cheap)]).table["verdict"])
    assert set(counts(zoo.evaluate(zoo.mlp(), X, max_samples=None))) == {300}


@pytest.mark.usefixtures("as_costly_as_resnet_18")
def test_the_counts_hold_with_groups_a_cache_and_the_stored_options(tmp_path):
    data = mlflow_xai.dataset(X, np.arange(300) % 3, sensitive={"g": np.arange(300) % 2})
    first = zoo.evaluate(zoo.mlp(), data, cache_dir=tmp_path)
    zoo.assert_same_scores(first, zoo.evaluate(zoo.mlp(), data, cache_dir=tmp_path), 0)
    zoo.assert_same_scores(first, zoo.evaluate(zoo.mlp(), data, **first.record["options"] | {"cache_dir": None}), 0)
    assert set(first.explanation_groups.query("metric == 'sparseness'")["n"]) == {30}
