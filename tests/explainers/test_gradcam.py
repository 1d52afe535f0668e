"""Grad-CAM against the formula, on each kind of feature map."""

import pytest
import torch
from torch import nn

import mlflow_xai
from tests import zoo


def by_hand(model, layer, inputs, to_grid=lambda maps: maps):
    kept = []
    with layer.register_forward_hook(lambda _, __, output: kept.append(output)):
        output = model(inputs.clone().requires_grad_())
    (gradients,) = torch.autograd.grad(getattr(output, "logits", output)[:, 1].sum(), kept[-1])
    maps, gradients = to_grid(kept[-1].detach()), to_grid(gradients)
    coarse = (maps * gradients.mean(tuple(range(2, maps.ndim)), keepdim=True)).sum(1, keepdim=True)
    return nn.functional.interpolate(coarse, inputs.shape[2:], mode=["linear", "bilinear", "trilinear"][maps.ndim - 3])


def assert_gradcam(model, inputs, expected, **options):
    found = mlflow_xai.explain(model, inputs, "gradcam", target=1, relu_attributions=False, **options)
    assert expected.abs().max() > 0
    torch.testing.assert_close(found, expected, atol=1e-4 * float(expected.abs().max()), rtol=0)


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("shape", [(2, 20), (11, 60, 1), (1, 6, 10, 8)])
def test_series_strips_and_volumes(shape, exported):
    convolution, pool = (getattr(nn, f"{name}{len(shape) - 1}d") for name in ("Conv", "AdaptiveAvgPool"))
    model = zoo.seeded(
        lambda: nn.Sequential(convolution(shape[0], 4, 3, 2, 1), nn.ReLU(), pool(1), nn.Flatten(), nn.Linear(4, 3))
    )
    inputs = torch.from_numpy(zoo.normal(3, *shape))
    assert_gradcam(zoo.pt2(model, inputs) if exported else model, inputs, by_hand(model, model[1], inputs))


class ChannelsLast(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.mix, self.out = (
            nn.Conv2d(3, 6, 2, 2),
            nn.Sequential(nn.Linear(6, 6), nn.GELU()),
            nn.Linear(6, 3),
        )

    def forward(self, x):
        return self.out(self.mix(self.stem(x).permute(0, 2, 3, 1)).mean((1, 2)))


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("layer", [None, "mix"])
def test_a_channels_last_layer_with_as_many_channels_as_rows_of_pixels(layer, exported):
    model, inputs = zoo.seeded(ChannelsLast), torch.from_numpy(zoo.normal(3, 3, 12, 12))
    expected = by_hand(model, model.mix, inputs, lambda maps: maps.movedim(-1, 1))
    assert_gradcam(zoo.pt2(model, inputs) if exported else model, inputs, expected, layer=layer)


@pytest.mark.parametrize(("family", "extra"), [("ViT", 1), ("DeiT", 2), ("Swin", 0)])
def test_a_token_grid_is_read_at_its_last_layer_with_a_gradient_without_its_class_tokens(family, extra):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "patch_size": 4,
        "hidden_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    if family == "Swin":
        sizes = {"patch_size": 2, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4}
    config = getattr(transformers, f"{family}Config")(image_size=16, num_labels=3, initializer_range=0.3, **sizes)
    model = zoo.seeded(lambda: getattr(transformers, f"{family}ForImageClassification")(config))
    name = [name for name, _ in model.named_modules() if name.endswith("layernorm_before")][-1]
    inputs = torch.from_numpy(zoo.normal(3, 3, 16, 16))
    expected = by_hand(
        model, model.get_submodule(name), inputs, lambda t: t[:, extra:].unflatten(1, (4, 4)).movedim(-1, 1)
    )
    assert_gradcam(model, inputs, expected, layer=name)
    if family == "Swin":  # it averages its tokens, so those after the last attention have a gradient too
        expected = by_hand(model, model.swin.layernorm, inputs, lambda t: t.unflatten(1, (4, 4)).movedim(-1, 1))
    assert_gradcam(model, inputs, expected)


class WithRegisters(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.patches, self.before = nn.Conv2d(3, 4, 4, 4), before
        self.others = nn.Parameter(torch.randn(1, before + after, 4))
        self.block = nn.TransformerEncoderLayer(4, 1, 8, batch_first=True, norm_first=True)
        self.out = nn.Linear(4, 3)

    def forward(self, x):
        others = self.others.expand(x.shape[0], -1, -1)
        tokens = torch.cat([others[:, : self.before], self.patches(x).flatten(2).mT], dim=1)
        tokens = torch.cat([tokens, others[:, self.before :]], dim=1)
        return self.out(self.block(tokens)[:, 0 if self.before else -1])


@pytest.mark.parametrize(("before", "after", "exported"), [(7, 0, False), (0, 1, False), (1, 20, True)])
def test_other_tokens_are_left_out_wherever_they_stand_and_however_many_they_are(before, after, exported):
    model, inputs = zoo.seeded(lambda: WithRegisters(before, after)), torch.from_numpy(zoo.normal(3, 3, 9, 14))
    expected = by_hand(
        model, model.block.norm1, inputs, lambda t: t[:, before : before + 6].unflatten(1, (2, 3)).movedim(-1, 1)
    )
    assert_gradcam(zoo.pt2(model, inputs) if exported else model, inputs, expected)


@pytest.mark.parametrize("with_inputs", [False, True])
def test_coarse_stored_maps_are_upsampled(with_inputs):
    coarse = torch.from_numpy(zoo.normal(8, 1, 3, 3)).abs()
    inputs = zoo.normal(8, 3, 12, 12) if with_inputs else None
    found, expected = (
        zoo.evaluate(None, mlflow_xai.dataset(inputs, masks=zoo.boxes(8), attributions={"cam": maps}))
        for maps in (coarse, nn.functional.interpolate(coarse, (12, 12), mode="bilinear"))
    )
    zoo.assert_same_scores(found, expected)
