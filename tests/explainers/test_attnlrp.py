"""AttnLRP against its rules written out by hand, in each form that attention takes."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import mlflow_xai
from mlflow_xai.predictors.pytorch.relevance import GammaRule
from tests import zoo

WIDTH, HEADS = 8, 2
STEPS = torch.from_numpy(zoo.normal(3, 5, WIDTH))


def share(values, part):
    return part * values + (1 - part) * values.detach()


def held(values):
    return values.detach()


def eager(q, k, v):
    return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v


def by_einsum(q, k, v):
    return torch.einsum("bhij,bhjd->bhid", (torch.einsum("bhid,bhjd->bhij", q, k) / 2).softmax(-1), v)


def long_gelu(x, hold=lambda gate: gate):
    return 0.5 * x * hold(1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def identity_rule(function):
    return lambda x: x * held(function(x) / x)


def layer_norm_rule(x):
    return (x - x.mean(-1, keepdim=True)) / held(x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()


def rms_rule(x):
    return x * held(x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()


def attention_rule(q, k, v):
    return share(share(q @ k.mT / math.sqrt(q.shape[-1]), 0.5).softmax(-1) @ v, 0.5)


class Block(nn.Module):
    def __init__(self, attend=eager, norm=lambda x: x, activation=torch.relu):
        super().__init__()
        self.attend, self.norm, self.activation = attend, norm, activation
        self.qkv, self.up, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.attend(q, k, v).transpose(1, 2).flatten(2)
        return self.out(self.activation(self.up(self.norm(x))).mean(1))


def times_gradient(function, inputs):
    leaf = inputs.clone().requires_grad_()
    return inputs * torch.autograd.grad(function(leaf)[:, 1].sum(), leaf)[0]


def explained(model, inputs=STEPS):
    return mlflow_xai.explain(model, inputs, "attnlrp", target=1, channels_last=True)


PARTS = {
    "eager": ("attend", eager, attention_rule),
    "einsum": ("attend", by_einsum, attention_rule),
    "fused": ("attend", functional.scaled_dot_product_attention, attention_rule),
    "constant queries": (
        "attend",
        lambda q, k, v: functional.scaled_dot_product_attention(torch.ones_like(q), k, v),
        lambda q, k, v: share((torch.ones_like(q) @ k.mT / 2).softmax(-1) @ v, 0.5),
    ),
    "layer norm": ("norm", lambda x: functional.layer_norm(x, (WIDTH,)), layer_norm_rule),
    "layer norm by hand": (
        "norm",
        lambda x: (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt(),
        layer_norm_rule,
    ),
    "group norm": (
        "norm",
        lambda x: functional.group_norm(x, 5, torch.arange(1.0, 6)),
        lambda x: layer_norm_rule(x) * torch.arange(1.0, 6)[:, None],
    ),
    "rms norm": ("norm", lambda x: functional.rms_norm(x, (WIDTH,), eps=1e-5), rms_rule),
    "rms norm by hand": ("norm", lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5), rms_rule),
    "unit length": ("norm", lambda x: functional.normalize(x, dim=-1), lambda x: x / held(x.norm(dim=-1)[..., None])),
    "gelu by hand": ("activation", long_gelu, identity_rule(long_gelu)),
    "quick gelu": ("activation", lambda x: x * (1.702 * x).sigmoid(), lambda x: x * held(1.702 * x).sigmoid()),
    "swiglu": (
        "activation",
        lambda x: functional.silu(x) * x.flip(-1),
        lambda x: share(identity_rule(functional.silu)(x) * x.flip(-1), 0.5),
    ),
} | {
    name: ("activation", getattr(functional, name), identity_rule(getattr(functional, name)))
    for name in ("gelu", "mish", "hardswish", "elu", "relu6", "tanh")
}


@pytest.mark.parametrize("case", PARTS)
def test_each_part_follows_its_rule(case):
    part, plain, ruled = PARTS[case]
    model = zoo.seeded(lambda: Block(**{part: plain}))
    by_hand = zoo.seeded(lambda: Block(**{"attend": attention_rule, part: ruled}))
    torch.testing.assert_close(model(STEPS), by_hand(STEPS))
    torch.testing.assert_close(explained(model), times_gradient(by_hand, STEPS), atol=1e-6, rtol=1e-4)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 16, activation="gelu", batch_first=True)
        self.encoder, self.out = nn.TransformerEncoder(layer, 1), nn.Linear(WIDTH, 3)

    def forward(self, x):
        return self.out(self.encoder(x)[:, 0]).softmax(-1)

    def by_hand(self, x):
        layer = self.encoder.layers[0]
        projected = functional.linear(x, layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias)
        mixed = attention_rule(*projected.unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4))
        x = layer_norm_rule(x + layer.self_attn.out_proj(mixed.transpose(1, 2).flatten(2)))
        return self.out(layer_norm_rule(x + layer.linear2(identity_rule(functional.gelu)(layer.linear1(x))))[:, 0])


@pytest.mark.parametrize("exported", [False, True])
def test_torchs_own_encoder_behind_a_softmax(exported):
    model = zoo.seeded(Encoder)
    found = explained(zoo.pt2(model, STEPS) if exported else model)
    torch.testing.assert_close(found, times_gradient(model.by_hand, STEPS), atol=1e-6, rtol=1e-4)


def gamma_rule(x, weight, bias, linear=functional.linear):
    """Each contribution is written out, and those of the output's sign count a quarter more."""
    parts = torch.cat([x[..., None, :] * weight, bias[:, None].expand(*x.shape[:-1], -1, 1)], dim=-1)
    output = linear(x, weight, bias)
    favoured = (parts * (1 + 0.25 * (parts.sign() == output.sign()[..., None]))).sum(-1)
    return favoured * held(output / favoured)


class OnPatches(Encoder):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, 2, 2)

    def forward(self, x):
        return super().forward(self.patches(x).flatten(2).mT)


@pytest.mark.parametrize("exported", [False, True])
def test_images_get_the_gamma_rule_in_every_layer_and_keep_their_scores(exported, monkeypatch):
    model, images = zoo.seeded(OnPatches), torch.from_numpy(zoo.normal(2, 3, 4, 6))
    found = mlflow_xai.explain(zoo.pt2(model, images) if exported else model, images, "attnlrp", target=1)
    plain = model(images)
    with GammaRule(0.25):
        assert torch.equal(model(images), plain)

    def by_hand(x):
        patches = functional.unfold(x, 2, stride=2).mT
        return model.by_hand(gamma_rule(patches, model.patches.weight.flatten(1), model.patches.bias))

    monkeypatch.setattr(functional, "linear", gamma_rule)
    torch.testing.assert_close(found, times_gradient(by_hand, images), atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("family", ["Bert", "GPT2", "Llama"])
def test_hugging_faces_models_agree_across_kernels_and_conserve_relevance(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": 1, "intermediate_size": 8}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=12, pad_token_id=0, bos_token_id=1, eos_token_id=2, num_labels=3, initializer_range=0.5, **sizes
    )
    model = zoo.seeded(lambda: getattr(transformers, f"{family}ForSequenceClassification")(config))
    ids = torch.tensor([[3, 4, 5, 6], [7, 8, 0, 0]])
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    found = {}
    for attention in ("eager", "sdpa"):
        model.set_attn_implementation(attention)
        found[attention] = mlflow_xai.explain(model, inputs, "attnlrp", target=1)["input_ids"]
    torch.testing.assert_close(found["eager"], found["sdpa"], atol=1e-5, rtol=1e-3)
    assert torch.equal(found["eager"] != 0, ids > 0)

    # Biases, positions and softmax each absorb relevance, so they are silenced.
    absorbing = ("bias", "position_embeddings", "token_type", "wpe", "c_attn", "self.value", "v_proj")
    for name, parameter in model.named_parameters():
        if any(word in name for word in absorbing):
            parameter.data.zero_()
    total = mlflow_xai.explain(model, inputs, "attnlrp", target=1)["input_ids"].sum(1)
    torch.testing.assert_close(total, model(**inputs).logits[:, 1].detach(), atol=1e-4, rtol=1e-3)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return 3 * context.saved_tensors[0] ** 2 * gradient


def sine_of_a_part(x):
    x = x.clone()
    x[..., :2].sin_()
    return x


@pytest.mark.parametrize(
    ("name", "activation"),
    [("sin", torch.sin), ("sin", sine_of_a_part), ("cube", Cube.apply), ("div", lambda x: x / (9 + x.flip(-1)))],
)
def test_an_operation_without_a_rule_is_named(name, activation):
    with pytest.raises(mlflow_xai.Skip, match=f"no rule for the model's {name}\\."):
        explained(zoo.seeded(lambda: Block(activation=activation)))


def test_a_row_that_alone_meets_such_an_operation_is_undefined():
    class Branching(Block):
        def forward(self, x):
            return super().forward(torch.where(x[:, :1, :1] > 50, x.sin(), x))

    inputs = STEPS.clone()
    inputs[2, 0, 0] = 99
    options = {"explainers": ["attnlrp"], "metrics": ["sparseness"], "channels_last": True}
    found = zoo.scores(zoo.evaluate(zoo.seeded(Branching), mlflow_xai.dataset(inputs), **options), "sparseness")
    assert np.isnan(found).tolist() == [False, False, True]


def test_it_is_a_default_only_where_there_is_attention():
    for model, inputs in ((zoo.seeded(Block), STEPS), (zoo.seeded(Encoder), STEPS), (zoo.mlp(3), zoo.normal(4, 6))):
        results = zoo.evaluate(model, mlflow_xai.dataset(inputs), metrics=["sparseness"], channels_last=True)
        assert ("xai/sparseness/attnlrp" in results.metrics) == (inputs is STEPS)
        assert "xai/sparseness/integrated_gradients" in results.metrics
        assert ("xai/sparseness/input_x_gradient" in results.metrics) == (inputs is not STEPS)
        assert not len(results.skipped)
    with pytest.raises(mlflow_xai.Skip, match="no attention"):
        mlflow_xai.explain(model, inputs, "attnlrp")
