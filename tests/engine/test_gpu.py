"""A GPU gives the CPU's scores. Without one, a stand-in checks that each tensor is where CUDA would need it."""

import contextlib
import pickle

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn

import mlflow_xai
from mlflow_xai.api import as_samples, fitted
from mlflow_xai.config import parse
from mlflow_xai.core.isolation import isolated
from mlflow_xai.core.streams import Stream
from mlflow_xai.engine.job import Work
from mlflow_xai.engine.runner import Evaluation
from mlflow_xai.metrics.registry import METRICS
from tests import zoo
from tests.engine.pretend import Misplaced, pretended_gpu
from tests.explainers.test_against_captum import BUILT_IN, AsWritten
from tests.predictors.test_forms import CODED, SERIES, Coded, Sequence, TwoInputs

on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")
gpu = contextlib.nullcontext if torch.cuda.is_available() else pretended_gpu
IMAGES, ALL = zoo.normal(8, 3, 12, 12), [name for name, metric in METRICS.items() if metric.builtin]
ON_DEVICE = [name for name in BUILT_IN if name not in ("lime", "kernel_shap", "shapley", "attnlrp")]


def scaled(model, inputs, target, baseline):
    return (inputs - baseline) * model(inputs).gather(1, target[:, None])


def tiny_pipeline():
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film"]
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    config = transformers.DistilBertConfig(
        vocab_size=9, dim=8, n_layers=1, n_heads=2, hidden_dim=8, initializer_range=1.0
    )
    model = zoo.seeded(lambda: transformers.DistilBertForSequenceClassification(config))
    return transformers.pipeline("text-classification", model, tokenizer=tokenizer, device="cpu")


def tiny_vision_transformer():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=12, patch_size=4, num_labels=3, initializer_range=0.3, **sizes)
    return zoo.seeded(lambda: transformers.ViTForImageClassification(config))


CASES = {
    "eager": lambda: (zoo.seeded(AsWritten), zoo.image_data(), {"explainers": ON_DEVICE[:6], "pooling": "all"}),
    "pt2": lambda: (
        zoo.pt2(zoo.seeded(AsWritten), IMAGES),
        zoo.image_data(),
        {"explainers": ON_DEVICE[6:], "baseline": "blur"},
    ),
    "recurrent": lambda: (zoo.pt2(zoo.seeded(Sequence), SERIES), SERIES, {"channels_last": True}),
    "eager recurrent": lambda: (zoo.seeded(Sequence), SERIES, {"channels_last": True}),
    "attention": lambda: (tiny_vision_transformer(), zoo.image_data(), {}),
    "pt2 table": lambda: (zoo.pt2(zoo.mlp(), zoo.normal(8, 6)), zoo.normal(8, 6), {"explainers": "shapley"}),
    "codes": lambda: (Coded(zoo.seeded(lambda: nn.Embedding(4, 4))), CODED, {"features": {"ab": ["a"]}}),
    "blocks": lambda: (
        zoo.mlp(2),
        mlflow_xai.dataset(zoo.normal(8, 6), masks=np.eye(8, 6)),
        {
            "features": {"ab": [0, 1]},
            "explainers": {name: {"n_samples": 12} for name in ("lime", "kernel_shap")},
            "baseline": 0,
        },
    ),
    "two inputs": lambda: (TwoInputs(), mlflow_xai.dataset((IMAGES, zoo.normal(8, 6)), masks=zoo.boxes(8)), {}),
    "series": lambda: (
        zoo.seeded(lambda: nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(72, 1))),
        mlflow_xai.dataset(zoo.normal(8, 2, 20), np.arange(8) % 2, sensitive={"group": np.arange(8) // 4}),
        {"explainers": ["gradcam", "occlusion", "smoothgrad"], "baseline": zoo.normal(8, 2, 20, seed=1)},
    ),
    "callable": lambda: (zoo.mlp(1), zoo.normal(8, 6), {"explainers": {"own": scaled}, "task": "regression"}),
    "text": lambda: (tiny_pipeline(), mlflow_xai.dataset(["a good film", "a bad film", "bad bad a"] * 2), {}),
    "half": lambda: (zoo.mlp().half(), zoo.normal(8, 6), {}),
    "stored": lambda: (None, mlflow_xai.dataset(IMAGES, masks=zoo.boxes(8), attributions={"a": IMAGES**3}), {}),
}


def test_the_stand_in_refuses_what_cuda_does():
    with pretended_gpu():
        there = torch.ones(3, device="cuda")
        assert (there[torch.arange(2)] * torch.tensor(2)).device.type == "cuda"
        for wrong in (there.numpy, lambda: there + torch.ones(3), lambda: torch.ones(3)[there.long()]):
            with pytest.raises(Misplaced):
                wrong()


def test_the_random_streams_are_the_same():
    with gpu():
        here, there = (Stream(0, "test", np.arange(9), torch.device(name)) for name in ("cpu", "cuda"))
        assert torch.equal(here.bits(999, range(3)), there.bits(999, range(3)).cpu())
        assert torch.equal(here.permutation(999), there.permutation(999).cpu())


@pytest.mark.parametrize("case", CASES)
def test_the_scores_are_the_same(case):
    model, data, options = CASES[case]()
    here = zoo.evaluate(model, data, metrics=ALL, **options)
    with gpu():
        there = zoo.evaluate(model, data, metrics=ALL, device="cuda", **options)
    assert here.scores.keys() == there.scores.keys()
    # Rounding can flip a ReLU or a near tie, which moves a single score by more than itself.
    close = np.isclose(here.samples["value"], there.samples["value"], rtol=5e-3, atol=5e-3, equal_nan=True)
    assert close.mean() > 0.98, here.samples[~close].value_counts(["explainer", "metric"])
    assert there.pictures and "&lt;figure" in there._repr_html_()


@pytest.mark.parametrize("case", CASES)
def test_a_job_that_was_made_on_the_cpu_runs_on_a_workers_gpu(case):
    model, data, options = CASES[case]()
    with isolated():
        options = parse(options | {"device": "cpu", "metrics": ALL})
        job = Evaluation(*fitted(model, as_samples(data, options), options)).job
        sent, (here,) = pickle.loads(cloudpickle.dumps(job)), job.run(Work("main", np.arange(4)))
        with gpu():
            (there,) = sent.to(torch.device("cuda", 0)).run(Work("main", np.arange(4)))
    assert here.values.keys() == there.values.keys()
    for key in (key for key in here.values if "faithfulness_correlation" in key):
        np.testing.assert_allclose(there.values[key], here.values[key], atol=1e-3)


def test_the_searches_find_the_same():
    images, model = zoo.normal(16, 3, 12, 12), zoo.cnn(2)
    with torch.no_grad():
        model[-1].bias -= model(torch.as_tensor(images)).mean(0)
    data, options = mlflow_xai.dataset(images, masks=zoo.boxes(16)), {"metrics": ["shortcut", "pointing_game"]}
    here = zoo.evaluate(model, data, explainers="saliency", **options)
    with gpu():
        there = zoo.evaluate(model, data, explainers="saliency", device="cuda", **options)
    assert "xai/object/follows_object" in here.metrics
    assert there.metrics == pytest.approx(here.metrics)


class OnlyForTheCpu(nn.Sequential):
    def forward(self, x):
        if x.is_cuda:
            raise RuntimeError("Expected all tensors to be on the same device")
        return super().forward(x)


def test_a_model_that_was_written_for_the_cpu_stays_there_unless_a_gpu_is_asked_for(monkeypatch):
    model, table = OnlyForTheCpu(*zoo.mlp()), zoo.normal(8, 6)
    expected = zoo.evaluate(model, table)
    monkeypatch.setattr("mlflow_xai.engine.preparation.choose_device", lambda name: torch.device("cuda", 0))
    with gpu():
        found = zoo.evaluate(model, table, device=None)
        with pytest.raises(mlflow_xai.InputError, match="same device"):
            zoo.evaluate(model, table, device="cuda")
    zoo.assert_same_scores(found, expected, 0)
    assert "so it ran on the CPU" in found.record["notes"][0]


@on_a_gpu
def test_a_gpu_that_runs_out_gets_smaller_passes():
    images, options = (
        zoo.normal(64, 3, 96, 96),
        {"explainers": "integrated_gradients", "metrics": "completeness", "device": "cuda"},
    )
    expected = zoo.evaluate(zoo.cnn(), images, **options)
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 2**27
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        zoo.assert_same_scores(zoo.evaluate(zoo.cnn(), images, **options), expected, 5e-3)
        assert torch.cuda.memory_stats()["num_ooms"] > 0
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
