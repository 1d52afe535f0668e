import itertools

import torch
from torch import nn

from mlflow_xai.model.kernels import FirstConvolution, HalvingPool


def test_the_first_convolutions_gradient_equals_torchs_for_every_geometry():
    torch.manual_seed(0)
    for channels, size, stride, padding, grid in itertools.product(
        (1, 3), (1, 2, 3, 4, 7), (1, 2), (0, 1, 3), ((9, 12), (8, 7))
    ):
        layer = nn.Conv2d(channels, 5, size, stride, padding).double().requires_grad_(False)
        assert FirstConvolution.fits(layer) == (padding < size)
        if padding < size:
            inputs = torch.randn(2, channels, *grid, dtype=torch.float64, requires_grad=True)
            signal = torch.randn_like(layer(inputs))
            found, expected = (
                torch.autograd.grad(form(inputs), inputs, signal)[0] for form in (FirstConvolution(layer), layer)
            )
            torch.testing.assert_close(found, expected)


def test_the_halving_pool_equals_torchs_on_odd_sides():
    inputs = torch.randn(2, 3, 7, 10)
    assert torch.equal(HalvingPool(nn.MaxPool2d(2))(inputs), nn.MaxPool2d(2)(inputs))
    assert not HalvingPool.fits(nn.MaxPool2d(2, ceil_mode=True))
