import numpy as np
import pytest
import torch

from mlflow_xai.passes.imputation import impute
from tests import zoo
from tests.metrics.formulas import imputed


@pytest.mark.parametrize("grid", [(2, 2), (1, 9), (7, 1), (3, 40), (33, 31)])
@pytest.mark.parametrize("pattern", ["scattered", "block", "all but one"])
def test_it_equals_a_dense_solve(grid, pattern):
    image, count = zoo.normal(2, *grid) * 50 + 100, grid[0] * grid[1]
    order = np.random.default_rng(0).permutation(count) if pattern == "scattered" else np.arange(count)
    pixels = order[: count - 1 if pattern == "all but one" else int(0.8 * count)]
    gone = torch.from_numpy(np.isin(np.arange(count), pixels).reshape(1, 1, 1, *grid))
    np.testing.assert_allclose(impute(torch.from_numpy(image[None]), gone)[0, 0], imputed(image, pixels), atol=0.1)


def test_a_series_is_filled_in_with_straight_lines():
    series, gone = zoo.normal(1, 1, 2000), zoo.normal(2000, seed=1).cumsum() < 0
    expected = np.interp(np.arange(2000), np.flatnonzero(~gone), series[0, 0, ~gone])
    np.testing.assert_allclose(
        impute(torch.from_numpy(series), torch.from_numpy(gone[None, None, None]))[0, 0, 0], expected, atol=5e-3
    )


def test_a_constant_image_stays_as_it_is():
    image, gone = torch.full((1, 1, 5, 5), 3.0), torch.eye(5, dtype=torch.bool)[None, None, None]
    assert torch.allclose(impute(image, gone)[0], image)
