"""Layers are joined only where nothing else can tell."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import mlflow_xai
from tests import zoo
from tests.model.test_forms import calls, opened
from tests.model.test_kernels import gradient, wide_cnn


class Wired(nn.Module):
    """Its scores are mostly its bias, so they do not show a wrong join."""

    def __init__(self, wiring):
        super().__init__()
        self.first, self.norm, self.relu, self.pool = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
        self.mean, self.flatten, self.out = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.1, 0.5)
        self.wiring = wiring

    def forward(self, x):
        return self.wiring(self, x) + torch.tensor([0, 0, -1e9])

    def head(self, maps):
        return self.out(self.flatten(self.mean(maps)))


def around_the_norm(net, x):
    return net.head(net.norm(maps := net.first(x)) + maps)


def around_the_relu(net, x):
    return net.head(net.relu(maps := net.first(x)) * 2 + maps)


def around_the_pool(net, x):
    return net.head(functional.interpolate(net.pool(maps := net.relu(net.first(x))), scale_factor=2.0) + maps)


def through_a_view(net, x):
    return net.out(net.relu(net.flatten(maps := net.mean(net.first(x)))) + maps[:, :, 0, 0])


def tied_weights(net, x):
    return net.head(net.norm(net.first(x)) + functional.conv2d(x * x, net.first.weight))


def cosine_head(net, x):
    return net.out(flat := net.flatten(net.mean(net.first(x)))) / flat.norm(dim=1, keepdim=True)


def asserted_shape(net, x):
    maps = net.relu(net.first(x))
    assert maps.shape[2:] == (10, 10)
    return net.head(net.pool(maps))


def viewed_by_channel(net, x):
    return net.out(net.first(x).view(-1, 100).square().mean(1).view(-1, 8))


def routed(net, x):
    maps, rare = x.new_zeros(len(x), 8, 10, 10), x[:, 0, 0, 0] > 9
    maps[rare] = net.first(x[rare])
    return net.head(maps + x[..., 2:, 2:] ** 2)


GRAPHS = around_the_norm, around_the_relu, around_the_pool, through_a_view, tied_weights, cosine_head, viewed_by_channel


@pytest.mark.parametrize(
    ("wiring", "exported"), [*((w, False) for w in (*GRAPHS, asserted_shape, routed)), *((w, True) for w in GRAPHS)]
)
def test_a_tensor_with_a_second_reader_keeps_its_gradient_in_the_model_and_its_randomised_ones(wiring, exported):
    source, images = zoo.seeded(lambda: Wired(wiring)), zoo.normal(5, 1, 12, 12)
    model = opened(zoo.pt2(source, images) if exported else source, images)
    inputs, signal = torch.from_numpy(images), torch.from_numpy(zoo.normal(5, 3))
    torch.testing.assert_close(gradient(model.fast, inputs, signal), gradient(source, inputs, signal))
    for stage in model.randomised(2, 0):
        torch.testing.assert_close(gradient(stage.fast, inputs, signal), gradient(stage.plain, inputs, signal))


class LeNet(nn.Module):
    def __init__(self, ending):
        super().__init__()
        first = nn.Conv2d(1, 6, 5, padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)
        self.maps = nn.Sequential(*first, nn.Conv2d(6, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
        self.out, self.ending = nn.Linear(16 * 2 * 3, 3), ending
        first[1].running_mean.normal_()

    def forward(self, x):
        flat = self.maps(x)
        return self.ending(self.out(flat), flat)


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("ending", [lambda z, _: z, lambda z, flat: z + flat[:, 7:10]])
def test_joined_layers_give_the_same_scores_and_gradients_whatever_else_reads_them(ending, exported):
    source, images = zoo.seeded(lambda: LeNet(ending)), zoo.normal(5, 1, 15, 19)
    fast = opened(zoo.pt2(source, images) if exported else source, images).fast
    inputs, signal = torch.from_numpy(images), torch.from_numpy(zoo.normal(5, 3))
    torch.testing.assert_close(fast(inputs), source(inputs))
    torch.testing.assert_close(gradient(fast, inputs, signal), gradient(source, inputs, signal))
    assert not {"batch_norm", "max_pool2d"} & {call.name for call in calls(fast, images)}


def test_a_branch_that_the_probe_does_not_take_keeps_its_gradient():
    def branching(net, x):
        maps = net.first(x)
        return net.head(net.norm(maps) + maps) if x.max() > 9 else net.head(net.norm(maps))

    source, images = zoo.seeded(lambda: Wired(branching)), zoo.normal(2, 1, 12, 12)
    inputs, signal = torch.from_numpy(images) + 20, torch.ones(2, 3)
    torch.testing.assert_close(gradient(opened(source, images).fast, inputs, signal), gradient(source, inputs, signal))


def test_randomised_models_share_their_kernels_and_keep_their_own_scores():
    images = torch.from_numpy(zoo.normal(3, 1, 8, 8))
    model = opened(zoo.seeded(lambda: (made := wide_cnn(nn.MaxPool2d(2)).eval(), made(images))[0]), images.numpy())
    stages = model.randomised(100, 0)
    for stage in stages:
        torch.testing.assert_close(stage.fast(images), stage.plain(images), atol=1e-4, rtol=1e-4)
    assert len({id(stage.fast.module[0].forward) for stage in [model, *stages]}) == 2


def test_a_users_metric_gets_layers_that_it_can_hook_and_differentiate_twice():
    images = zoo.normal(2, 3, 12, 12)

    def curvature(model, inputs):
        with torch.enable_grad():
            slope = torch.autograd.grad(model(inputs.requires_grad_())[:, 0].sum(), inputs, create_graph=True)[0]
            return torch.autograd.grad(slope.square().sum(), inputs)[0].abs().sum((1, 2, 3))

    @mlflow_xai.metric("robustness", better="lower", needs={"model"})
    def curved(batch, explanation):
        assert isinstance(batch.model[1], nn.BatchNorm2d)
        return curvature(batch.model, batch.inputs)

    results = zoo.evaluate(zoo.cnn(), images, explainers="saliency", metrics="curved")
    found = results.samples.sort_values("sample")["value"]
    np.testing.assert_allclose(found, curvature(zoo.cnn(), torch.from_numpy(images)), rtol=1e-4)
