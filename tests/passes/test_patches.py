"""On a large image the faithfulness metrics remove patches."""

import numpy as np
import pytest
import torch
from torch import nn

import mlflow_xai
from tests import zoo

REMOVALS = ["faithfulness_correlation", "pixel_flipping", "pixel_flipping_lerf", "insertion", "comprehensiveness"]


class Enlarged(nn.Module):
    """Reads the mean of each patch."""

    def __init__(self, side):
        super().__init__()
        self.side, self.model = side, zoo.mlp(columns=64)

    def forward(self, images):
        return self.model(nn.functional.avg_pool2d(images, self.side).flatten(1))


@pytest.mark.parametrize(("side", "given"), [(9, None), (3, 3)])
def test_patches_score_as_the_pixels_of_the_small_image_do(side, given):
    small = zoo.normal(4, 1, 8, 8)
    large = small.repeat(side, 2).repeat(side, 3)
    options = {"explainers": "input_x_gradient", "metrics": REMOVALS, "baseline": 0, "controls": False}
    found = zoo.evaluate(Enlarged(side), large, patch=given, **options)
    if given is None:  # a large image has other defaults
        options["metrics"] = {name: {"steps": 10} for name in REMOVALS}
        options["metrics"] |= {"faithfulness_correlation": {"runs": 48, "fraction": 0.3}, "comprehensiveness": {}}
    zoo.assert_same_scores(found, zoo.evaluate(Enlarged(1), small, **options), 1e-3)
    assert found.record["options"]["patch"] == side


@pytest.mark.parametrize(
    ("shape", "side"), [((1, 64, 64), 1), ((3, 224, 224), 28), ((1, 256), 1), ((1, 1000), 16), ((1, 32, 32, 32), 8)]
)
def test_the_default_cuts_a_large_grid_into_about_64_patches(shape, side):
    data = mlflow_xai.dataset(zoo.normal(1, *shape), attributions={"a": zoo.normal(1, *shape)})
    assert zoo.evaluate(None, data, metrics="sparseness").record["options"]["patch"] == side


def test_road_and_a_users_metric_stay_with_pixels():
    @mlflow_xai.metric(better="higher")
    def width(batch, explanation):
        return torch.full((len(batch.target),), explanation.places.shape[1])

    images = zoo.normal(2, 3, 12, 12)
    found, expected = (zoo.evaluate(zoo.cnn(), images, metrics=["road", "width"], patch=patch) for patch in (4, 1))
    zoo.assert_same_scores(found, expected, 0)
    np.testing.assert_array_equal(zoo.scores(found, "width"), 144)
