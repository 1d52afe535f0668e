"""Each explainer equals Captum's on a twin that is written with a module for each use."""

import numpy as np
import pytest
import torch
from captum import attr
from torch import nn
from torch.nn import functional

import mlflow_xai
from mlflow_xai.explainers.registry import METHODS
from tests import zoo

X = torch.from_numpy(zoo.normal(4, 3, 12, 12))
TARGET = torch.tensor([0, 1, 2, 1])
ZERO = torch.zeros_like(X)
BUILT_IN = [name for name, method in METHODS.items() if method.declaring is None]
pytestmark = pytest.mark.filterwarnings("ignore:Setting|Input Tensor")


class AsWritten(nn.Module):
    """Functional and in-place activations, modules used twice, a skip, dropout and `.view`."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 4, 3, padding="same"), nn.BatchNorm2d(4)
        self.second, self.third = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 5, 3, padding=1)
        self.pool, self.act, self.out = nn.MaxPool2d(2), nn.ReLU(inplace=True), nn.Linear(45, 3)
        self.norm.running_mean.normal_(0, 0.3)

    def forward(self, x):
        x = self.pool(self.act(self.norm(self.first(x))))
        y = self.second(functional.relu(self.second(x)))
        y += x
        x = self.third(self.pool(self.act(y))).relu_()
        return self.out(functional.dropout(x.view(x.size(0), -1), 0.5, self.training))


class Twin(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.relus, self.pools = (
            nn.ModuleList(nn.ReLU() for _ in range(4)),
            nn.ModuleList(nn.MaxPool2d(2) for _ in "ab"),
        )

    def forward(self, x):
        m = self.model
        x = self.pools[0](self.relus[0](m.norm(m.first(x))))
        x = self.pools[1](self.relus[2](m.second(self.relus[1](m.second(x))) + x))
        return m.out(self.relus[3](m.third(x)).flatten(1))


def cam(twin, layer):
    coarse = attr.LayerGradCam(twin, layer).attribute(X, TARGET, relu_attributions=True)
    return attr.LayerAttribution.interpolate(coarse, (12, 12), "bilinear")


PIXELS = torch.arange(144).reshape(1, 1, 12, 12)
CASES = {
    "saliency": ({}, lambda twin: attr.Saliency(twin).attribute(X, TARGET)),
    "input_x_gradient": ({}, lambda twin: attr.InputXGradient(twin).attribute(X, TARGET)),
    "integrated_gradients": (
        {"baseline": 0, "n_steps": 7, "method": "riemann_middle"},
        lambda twin: attr.IntegratedGradients(twin).attribute(X, ZERO, TARGET, n_steps=7, method="riemann_middle"),
    ),
    "deeplift": ({"baseline": 0}, lambda twin: attr.DeepLift(twin).attribute(X, ZERO, TARGET)),
    "guided_backprop": ({}, lambda twin: attr.GuidedBackprop(twin).attribute(X, TARGET)),
    "deconvolution": ({}, lambda twin: attr.Deconvolution(twin).attribute(X, TARGET)),
    "gradcam": ({}, lambda twin: cam(twin, twin.relus[3])),
    "guided_gradcam": ({}, lambda twin: attr.GuidedGradCam(twin, twin.relus[3]).attribute(X, TARGET, None, "bilinear")),
    # On a ReLU network, the epsilon rule is the input times the gradient (Ancona et al., 2018).
    "lrp": ({}, lambda twin: attr.InputXGradient(twin).attribute(X, TARGET)),
    "occlusion": (
        {"baseline": 0, "sliding_window_shapes": (3, 4, 4), "strides": (3, 2, 2)},
        lambda twin: attr.Occlusion(twin).attribute(X, (3, 4, 4), (3, 2, 2), 0, TARGET),
    ),
    "feature_ablation": (
        {"baseline": 0},
        lambda twin: attr.FeatureAblation(twin).attribute(X, 0, TARGET, None, PIXELS),
    ),
}


@pytest.fixture(scope="module")
def forms():
    model = zoo.seeded(AsWritten)
    return {
        "eager": model,
        "pt2": zoo.pt2(model, X),
        "pt2 in train mode": zoo.pt2(zoo.seeded(AsWritten).train(), X),
        "pt2 of one row": zoo.pt2(model, X, rows=1),
        "pt2 with softmax": zoo.pt2(nn.Sequential(model, nn.Softmax(1)), X),
    }


@pytest.mark.parametrize("name", CASES)
def test_it_equals_captum_on_every_form_of_the_model(name, forms):
    parameters, captum = CASES[name]
    expected = captum(Twin(zoo.seeded(AsWritten))).detach()
    for form, model in forms.items():
        found = mlflow_xai.explain(model, X.detach(), name, target=TARGET, **parameters)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-6, msg=lambda text, form=form: f"{form}: {text}")


@pytest.mark.parametrize("form", ["eager", "pt2"])
def test_gradcam_takes_a_layer_by_the_users_name(form, forms):
    twin = Twin(zoo.seeded(AsWritten))
    found = mlflow_xai.explain(forms[form], X.detach(), "gradcam", target=TARGET, layer="norm")
    torch.testing.assert_close(found, cam(twin, twin.model.norm).detach())
    with pytest.raises(mlflow_xai.InputError, match="Did you mean 'third'"):
        mlflow_xai.explain(forms[form], X.detach(), "gradcam", layer="thrid")


def test_lrp_equals_captum_where_it_is_not_the_gradient():
    model, x = zoo.mlp(), torch.from_numpy(zoo.normal(4, 6))
    expected = attr.LRP(zoo.mlp()).attribute(x.clone(), TARGET).detach()
    torch.testing.assert_close(mlflow_xai.explain(zoo.pt2(model, x), x, "lrp", target=TARGET), expected)


@pytest.mark.parametrize(
    "name", ["deeplift", "lrp", "gradient_shap", "kernel_shap", "feature_ablation", "occlusion", "lime"]
)
def test_on_a_linear_model_of_two_classes_it_gives_each_terms_share_of_the_log_odds(name):
    weights, x = zoo.normal(2, 5), zoo.normal(3, 5, seed=1)
    baseline = {} if name == "lrp" else {"baseline": 0}
    found = mlflow_xai.explain(zoo.linear(weights, 0.5), x, name, target=0, **baseline)
    np.testing.assert_allclose(found, x * (weights[0] - weights[1]), atol=0.1 if name == "lime" else 1e-3)


def test_smoothgrad_has_the_expected_value_of_captums():
    model, x = zoo.mlp(), torch.from_numpy(zoo.normal(4, 6))
    torch.manual_seed(0)
    expected = attr.NoiseTunnel(attr.Saliency(model)).attribute(x, nt_samples=2000, stdevs=0.7, target=TARGET)
    found = mlflow_xai.explain(model, x, "smoothgrad", target=TARGET, nt_samples=2000, stdevs=0.7)
    torch.testing.assert_close(found, expected, atol=4e-3, rtol=0)


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "attnlrp"])
def test_no_explainers_scores_depend_on_the_batch_size_or_the_form(name, forms):
    quick = {"n_samples": 20, "feature_mask": PIXELS // 36} if name in ("lime", "kernel_shap", "shapley") else {}
    metrics = {"max_sensitivity": {"draws": 2}, "model_parameter_randomisation": {"stages": 2}, "input_invariance": {}}
    options = {"explainers": {name: quick}, "metrics": metrics | {"completeness": {}}}
    eager = zoo.evaluate(forms["eager"], X.detach(), **options)
    zoo.assert_same_scores(eager, zoo.evaluate(forms["pt2"], X.detach(), batch_size=3, **options), 2e-2)


@pytest.mark.parametrize("rows", [1, 2])
def test_smoothgrad_on_a_row_or_two_is_never_plain_saliency(rows):
    x = zoo.normal(rows, 6)
    plain = mlflow_xai.explain(zoo.mlp(), x, "saliency")
    assert not torch.allclose(mlflow_xai.explain(zoo.mlp(), x, "smoothgrad", stdevs=1.0), plain, atol=1e-3)
    with pytest.raises(mlflow_xai.Skip, match="stdevs"):
        mlflow_xai.explain(zoo.mlp(), x[:1], "smoothgrad")


def with_activation(activation):
    return zoo.seeded(lambda: nn.Sequential(nn.Conv2d(3, 2, 3), nn.ReLU(), activation, nn.Flatten(), nn.Linear(200, 3)))


class Gate(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


class Branch(nn.Module):
    def forward(self, x):
        return x if x.min() >= 0 else -x


@pytest.mark.parametrize(
    ("model", "name", "reason"),
    [
        (with_activation(nn.GELU()), "deeplift", "no rule for the model's gelu"),
        (with_activation(Gate()), "deeplift", "no rule for the model's mul"),
        (with_activation(nn.LeakyReLU()), "guided_backprop", "leaky_relu"),
        (with_activation(nn.Sigmoid()), "lrp", "sigmoid"),
        (with_activation(Branch()), "deconvolution", "cannot trace"),
        (zoo.linear(zoo.normal(3, 432)), "guided_backprop", "no ReLU"),
        (zoo.linear(zoo.normal(3, 432)), "gradcam", "no feature map"),
    ],
)
def test_a_method_that_cannot_be_right_is_skipped_and_explain_raises(model, name, reason):
    with pytest.raises(mlflow_xai.Skip, match=reason):
        mlflow_xai.explain(model, X.detach(), name)
    results = zoo.evaluate(model, X.detach(), explainers=[name, "saliency"], metrics="sparseness")
    assert list(results.metrics) == ["xai/sparseness/saliency"]
    assert reason in results.skipped["reason"].item()


def test_shapley_values_of_patches_count_once_towards_completeness():
    results = zoo.evaluate(zoo.cnn(), zoo.normal(2, 3, 24, 24), explainers="kernel_shap", metrics="completeness")
    assert results.metrics["xai/completeness/kernel_shap"] < 1e-3
