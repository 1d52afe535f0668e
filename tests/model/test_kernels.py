"""The faster kernels against torch's own."""

import itertools

import pytest
import torch
from captum import attr
from torch import nn

import mlflow_xai
from mlflow_xai.model import kernels
from mlflow_xai.model.winograd import Winograd, repeating
from tests import zoo

on_x86 = pytest.mark.skipif(not Winograd.suits(torch.empty(64, 64, 3, 3)), reason="Winograd's method is off here.")


def gradient(form, inputs, signal):
    inputs = inputs.detach().requires_grad_()
    return torch.autograd.grad(form(inputs), inputs, signal)[0]


def kernel(layer):
    return kernels.convolution(layer.requires_grad_(False), layer.weight, layer.bias)


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def test_a_narrow_convolution_and_its_gradient_equal_torchs_for_every_geometry():
    torch.manual_seed(0)
    for channels, size, stride, padding, grid in itertools.product(
        (1, 3, 6), (1, 2, 3, 4, 7), (1, 2), (0, 1, 3), ((9, 12), (8, 7))
    ):
        layer = nn.Conv2d(channels, 5, size, stride, padding).double()
        assert isinstance(kernel(layer), kernels.Narrow) == (padding < size)
        if padding < size:
            inputs = torch.randn(2, channels, *grid, dtype=torch.float64)
            signal = torch.randn_like(layer(inputs))
            torch.testing.assert_close(kernel(layer)(inputs), layer(inputs))
            torch.testing.assert_close(gradient(kernel(layer), inputs, signal), gradient(layer, inputs, signal))


@pytest.mark.parametrize(("filters", "size", "side"), [(8, 3, 28), (6, 5, 28), (4, 7, 45), (1, 2, 9)])
def test_a_slim_convolution_keeps_the_ties_of_a_flat_background(filters, size, side):
    slim = kernel(zoo.seeded(lambda: nn.Conv2d(1, filters, size)))
    found = slim(torch.from_numpy(zoo.normal(64, 1, 1, 1)).expand(-1, 1, side, side))
    assert isinstance(slim, kernels.Slim)
    assert (found == found[..., :1, :1]).all()


def test_the_halving_pool_equals_torchs_on_odd_sides():
    inputs = torch.randn(2, 3, 7, 10)
    assert torch.equal(kernels.halve(inputs), nn.MaxPool2d(2)(inputs))
    assert not kernels.halves(nn.MaxPool2d(2, ceil_mode=True))


@on_x86
@pytest.mark.parametrize(
    ("rows", "before", "after", "grid", "bias"),
    [
        (130, 64, 64, (4, 4), True),
        (5, 64, 72, (37, 30), False),
        (40, 100, 65, (5, 11), True),
        (9, 512, 512, (7, 7), True),
    ],
)
def test_winograd_is_within_two_millionths_of_double_precision(rows, before, after, grid, bias):
    layer = zoo.seeded(lambda: nn.Conv2d(before, after, 3, padding=1, bias=bias))
    inputs, signal = (torch.from_numpy(zoo.normal(rows, channels, *grid)) for channels in (before, after))
    wide = kernel(layer)
    found = wide(inputs), gradient(wide, inputs, signal)
    assert all(isinstance(side._tiled[grid], Winograd) for side in (wide, wide._transposed))
    assert torch.equal(wide(inputs.flip(0)), found[0].flip(0))
    exact = zoo.seeded(lambda: nn.Conv2d(before, after, 3, padding=1, bias=bias)).double().requires_grad_(False)
    assert error(found[0], exact(inputs.double())) < 2e-6
    assert error(found[1], gradient(exact, inputs.double(), signal.double())) < 2e-6


@on_x86
def test_a_layer_convolves_directly_if_torch_drops_the_packed_call(monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_convolution_pointwise", torch.ops.aten.relu)
    wide, inputs = kernel(layer := nn.Conv2d(64, 64, 3, padding=1)), torch.randn(2, 64, 56, 56)
    assert torch.equal(wide(inputs), layer(inputs))


def test_too_few_rows_to_fill_a_chunk_take_the_direct_way():
    wide = kernel(layer := nn.Conv2d(64, 64, 3, padding=1))
    for rows in (0, 3):
        inputs = torch.randn(rows, 64, 8, 8)
        assert torch.equal(wide(inputs), layer(inputs))


def test_rows_with_an_empty_or_a_repeated_neighbourhood_are_found():
    inputs = torch.from_numpy(zoo.normal(5, 64, 12, 12))
    inputs[0, :, :2, :2] = 0  # with the padding, the corner's neighbourhood
    inputs[1, :, 8:11, 5:8] = inputs[1, :, 1:4, 2:5]
    inputs[2, :, 4:7, 3:7] = 0.3
    inputs[3, :, 4:6] = 0
    assert repeating(inputs).tolist() == [True, True, True, False, False]


def wide_cnn(pool):
    layers = nn.Conv2d(1, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()
    return nn.Sequential(*layers, pool, nn.Flatten(), nn.LazyLinear(3))


@on_x86
@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("pool", [nn.MaxPool2d(2), nn.MaxPool2d(16)])
def test_flat_backgrounds_keep_captums_ties_and_zeros(pool, exported):
    images = zoo.normal(16, 1, 16, 16)
    images[::2, :, :, 5:] = 0.5
    model = zoo.seeded(lambda: (made := wide_cnn(pool).eval(), made(torch.from_numpy(images)))[0])
    expected = attr.Saliency(model).attribute(torch.from_numpy(images).requires_grad_(), target=1)
    found = mlflow_xai.explain(zoo.pt2(model, images) if exported else model, images, "saliency", target=1)
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-4)
    assert torch.equal(found == 0, expected == 0)
