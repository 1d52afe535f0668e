import numpy as np
import pytest
import torch

import mlflow_xai
from tests import zoo
from tests.predictors.test_forms import Ending

EXACT = ["max_sensitivity", "completeness", "input_invariance", "infidelity", "faithfulness_correlation", "sparseness"]


def test_a_lower_precision_touches_only_what_it_does_not_spoil():
    options = {"metrics": [*EXACT, "pixel_flipping"], "explainers": "integrated_gradients", "controls": False}
    expected, found = (zoo.evaluate(zoo.cnn(), zoo.image_data(), precision=p, **options) for p in (None, "bfloat16"))
    assert found.metrics["model/roc_auc"] == expected.metrics["model/roc_auc"]
    for name in EXACT:
        np.testing.assert_array_equal(zoo.scores(found, name), zoo.scores(expected, name))
    assert 0 < np.abs(zoo.scores(found, "pixel_flipping") - zoo.scores(expected, "pixel_flipping")).max() < 0.02


def test_a_model_that_cannot_run_at_it_is_told_so():
    model = Ending(zoo.mlp(), lambda z: torch.from_numpy(z.detach().numpy()))
    with pytest.raises(mlflow_xai.InputError, match="Leave `precision` out"):
        zoo.evaluate(model, zoo.normal(4, 6), precision="bfloat16")


@pytest.mark.parametrize("callers", ["highest", "high", "medium"])
def test_the_callers_tf32_switches_do_not_apply_and_are_left_as_they_were(callers):
    seen = set()
    model = Ending(zoo.mlp(), lambda z: seen.add(torch.backends.cuda.matmul.fp32_precision) or z)
    torch.set_float32_matmul_precision(callers)
    try:
        zoo.evaluate(model, zoo.normal(4, 6), metrics="pixel_flipping")
        assert seen == {"ieee"}
        zoo.evaluate(model, zoo.normal(4, 6), metrics="pixel_flipping", precision="tf32")
        assert seen == {"ieee", "tf32"}
        assert torch.get_float32_matmul_precision() == callers
    finally:
        torch.set_float32_matmul_precision("highest")
