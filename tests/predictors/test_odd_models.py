"""The model as it was given is the reference: for its predictions, and for its gradients on every row."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import mlflow_xai
from tests import zoo


class Wired(nn.Module):
    """Its scores are mostly its bias, so they do not show a wrong gradient."""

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


def written_through_a_view(net, x):
    maps = net.first(x)
    maps.reshape(len(x), -1)[:, :50] *= 3
    return net.head(maps)


def assert_autograds(model, reference, inputs):
    inputs = torch.as_tensor(inputs).requires_grad_()
    (expected,) = torch.autograd.grad(reference(inputs)[:, 1].sum(), inputs)
    found = mlflow_xai.explain(model, inputs.detach(), "saliency", target=1, abs=False)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


GRAPHS = around_the_norm, around_the_relu, around_the_pool, through_a_view, tied_weights, cosine_head, viewed_by_channel
EAGER = *GRAPHS, asserted_shape, routed, written_through_a_view


@pytest.mark.parametrize(("wiring", "exported"), [*((w, False) for w in EAGER), *((w, True) for w in GRAPHS[-3:])])
def test_the_memory_layout_changes_no_gradient(wiring, exported):
    source, images = zoo.seeded(lambda: Wired(wiring)), zoo.normal(5, 1, 12, 12)
    assert_autograds(zoo.pt2(source, images) if exported else source, source, images)


class Doubled(torch.autograd.Function):
    """The identity, with a gradient of its own."""

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def in_no_grad(layer, h):
    with torch.no_grad():
        return layer(h)


def in_inference_mode(layer, h):
    with torch.inference_mode():
        found = layer(h)
    return found.clone()


def rare_rows(layer, h):
    found, rare = h.clone(), h[:, 0] > 1.2
    if rare.any():
        found[rare] = layer(h[rare])
    return found


def plain(layer, h):
    return layer(h)


# Each as the model has it, and as autograd needs it.
STEPS = [
    (in_no_grad, plain),
    (in_inference_mode, plain),
    (lambda layer, h: layer(h.detach()) + h, lambda layer, h: layer(h) + h),
    (lambda layer, h: layer(h.data), plain),
    *((step, step) for step in (plain, rare_rows, lambda layer, h: Doubled.apply(layer(h)))),
    *((step, step) for step in [lambda layer, h: layer(h).relu_(), lambda layer, h: layer(layer(h).tanh())]),
    *((step, step) for step in [lambda layer, h: h + (layer(h).round() - h).detach()]),
]
ENDINGS = [
    lambda z, x: z,
    lambda z, x: z.softmax(1),
    lambda z, x: torch.where(x[:, :1] > 1.5, torch.tensor([0.0, 0, 1]), z.softmax(1)),
    lambda z, x: (z.softmax(1) + (3 * z.roll(1, 1)).softmax(1)) / 2,
    lambda z, x: torch.where(x[:, 1:2] > 1.5, -z, z).log_softmax(1),
]


class Generated(nn.Module):
    def __init__(self, steps, ending):
        super().__init__()
        self.layers, self.out = nn.ModuleList(nn.Linear(6, 6) for _ in steps), nn.Linear(6, 3)
        self.steps, self.ending = steps, ending

    def forward(self, x):
        h = x
        for step, layer in zip(self.steps, self.layers):
            h = step(layer, h)
        return self.ending(4 * self.out(h), x)


@pytest.mark.parametrize("seed", range(20))
def test_a_generated_model_has_its_own_predictions_and_autograds_gradients(seed):
    steps = [STEPS[place] for place in (seed % len(STEPS), *np.random.default_rng(seed).integers(len(STEPS), size=2))]
    given, connected = zip(*steps)
    inputs, ending = torch.from_numpy(zoo.normal(300, 6, seed=seed)), ENDINGS[seed // 4]
    model = zoo.seeded(lambda: Generated(given, ending), seed)
    results = zoo.evaluate(model, mlflow_xai.dataset(inputs, model(inputs).argmax(1)), max_samples=4)
    assert results.metrics["model/accuracy"] == 1
    logits = [zoo.seeded(lambda form=form: Generated(form, ENDINGS[0]), seed) for form in (given, connected)]
    assert_autograds(*logits, inputs)


def test_a_rule_after_the_sigmoid_decides_the_few_rows_that_it_touches():
    class Ruled(nn.Module):
        def forward(self, x):
            return torch.where(x[:, 0] > 2, 0, (x[:, 1] + 3).sigmoid())

    inputs = torch.from_numpy(zoo.normal(2000, 2))
    data = mlflow_xai.dataset(inputs, Ruled()(inputs) >= 0.5)
    for model in (Ruled(), zoo.pt2(Ruled(), inputs)):
        assert zoo.evaluate(model, data, max_samples=4).metrics["model/accuracy"] == 1


def test_a_layered_method_is_undefined_on_rows_where_its_form_is_not_the_model():
    model = zoo.seeded(lambda: Generated([lambda layer, h: layer(h).relu()], ENDINGS[2]))
    inputs = zoo.normal(100, 6)
    results = zoo.evaluate(model, inputs, explainers="deeplift", metrics="sparseness", target=1)
    np.testing.assert_array_equal(np.isnan(zoo.scores(results, "sparseness")), inputs[:, 0] > 1.5)
    with pytest.raises(mlflow_xai.Skip, match="in rows"):
        mlflow_xai.explain(model, inputs, "deeplift", baseline=0)


def test_a_custom_gradient_is_kept_or_the_layered_method_is_skipped():
    model = zoo.seeded(lambda: Generated([lambda layer, h: Doubled.apply(layer(h)).relu()], ENDINGS[0]))
    with pytest.raises(mlflow_xai.Skip, match="other outputs or gradients"):
        mlflow_xai.explain(model, zoo.normal(4, 6), "guided_backprop")


def test_a_part_outside_torch_skips_the_gradient_methods_and_the_remedy_works():
    step = lambda layer, h: layer(h) + torch.from_numpy(np.tanh(h.detach().numpy()))  # noqa: E731
    results = zoo.evaluate(zoo.seeded(lambda: Generated([step], ENDINGS[0])), zoo.normal(20, 6))
    assert "outside torch" in results.skipped.query("explainer == 'integrated_gradients'")["reason"].iloc[0]
    assert results.metrics["xai/faithfulness_correlation/feature_ablation"] == pytest.approx(1, abs=1e-3)


def test_a_quantised_model_gets_all_that_needs_no_gradient():
    model = torch.ao.quantization.quantize_dynamic(zoo.mlp(), {nn.Linear})
    inputs = torch.from_numpy(zoo.normal(40, 6))
    labels = torch.cat([model(row[None]) for row in inputs]).argmax(1)
    results = zoo.evaluate(model, mlflow_xai.dataset(inputs, labels), max_samples=3)
    assert results.metrics["model/accuracy"] == 1
    assert results.metrics["xai/faithfulness_correlation/feature_ablation"] > 0.99
    assert set(results.skipped.query("need == 'weights'")["metric"]) == {"model_parameter_randomisation"}


@pytest.mark.parametrize("ending", [lambda z, x: z.argmax(1), lambda z, x: z + 1e-1 * z.mean(0)])
def test_fairness_does_not_depend_on_whether_the_model_can_be_explained(ending):
    model, inputs = zoo.seeded(lambda: Generated([plain], ending)), torch.from_numpy(zoo.normal(200, 6))
    groups, found = np.arange(200) % 2, model(inputs)
    chosen = (found if found.ndim == 1 else found.argmax(1)).numpy() == 1
    results = zoo.evaluate(model, mlflow_xai.dataset(inputs, sensitive={"g": groups}), favorable_label=1)
    expected = abs(chosen[groups == 0].mean() - chosen[groups == 1].mean())
    assert results.metrics["fairness/g/statistical_parity_difference"] == pytest.approx(expected)
    assert set(results.skipped.query("explainer == 'integrated_gradients'")["need"]) == {"model"}


SCALE = {"value": 1.0}


class Tempered(nn.Module):
    """Its settings touch only rows that no trial sees."""

    def __init__(self, setting):
        super().__init__()
        self.model, self.setting = zoo.mlp(), setting

    def forward(self, x):
        setting = self.setting() if callable(self.setting) else max(self.setting)
        return self.model(x) * torch.where(x[:, :1] > 2.5, setting * SCALE["value"], 1)


@pytest.mark.parametrize("held", [lambda v: [v], lambda v: {v}, lambda v: {v: "a"}, lambda v: lambda: v])
def test_models_that_differ_in_a_plain_attribute_share_no_cache(held, tmp_path, monkeypatch):
    def entries(setting):
        zoo.evaluate(Tempered(held(setting)), zoo.normal(6, 6), metrics="sparseness", cache_dir=tmp_path / "cache")
        return len(list((tmp_path / "cache").iterdir()))

    assert [entries(2.0), entries(2.0), entries(3.0)] == [1, 1, 2]
    monkeypatch.setitem(SCALE, "value", 2.0)
    assert entries(3.0) == 3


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
