"""A GPU gives the CPU's scores."""

import pickle

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn

import mlflow_xai
from mlflow_xai.config import parse
from mlflow_xai.core.isolation import isolated
from mlflow_xai.core.streams import Stream
from mlflow_xai.engine.job import Work
from mlflow_xai.engine.runner import Evaluation
from mlflow_xai.metrics.registry import METRICS
from tests import zoo
from tests.explainers.test_against_captum import BUILT_IN, AsWritten
from tests.model.test_forms import CODED, SERIES, Coded, Sequence, TwoInputs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")
IMAGES, ALL = zoo.normal(8, 3, 12, 12), [name for name, metric in METRICS.items() if metric.builtin]
ON_DEVICE = [name for name in BUILT_IN if name not in ("lime", "kernel_shap")]
CASES = {
    "eager": lambda: (zoo.seeded(AsWritten), zoo.image_data(), {"explainers": ON_DEVICE[:6], "pooling": "all"}),
    "pt2": lambda: (
        zoo.pt2(zoo.seeded(AsWritten), IMAGES),
        zoo.image_data(),
        {"explainers": ON_DEVICE[6:], "baseline": "blur"},
    ),
    "recurrent": lambda: (zoo.pt2(zoo.seeded(Sequence), SERIES), SERIES, {"channels_last": True}),
    "codes": lambda: (Coded(zoo.seeded(lambda: nn.Embedding(4, 4))), CODED, {"features": {"ab": ["a"]}}),
    "blocks": lambda: (
        zoo.mlp(2),
        mlflow_xai.dataset(zoo.normal(8, 6), masks=np.eye(8, 6)),
        {"features": {"ab": [0, 1]}, "explainers": ["saliency", "lime", "kernel_shap"]},
    ),
    "two inputs": lambda: (TwoInputs(), mlflow_xai.dataset((IMAGES, zoo.normal(8, 6)), masks=zoo.boxes(8)), {}),
    "half": lambda: (zoo.mlp().half(), zoo.normal(8, 6), {}),
    "stored": lambda: (None, mlflow_xai.dataset(IMAGES, masks=zoo.boxes(8), attributions={"a": IMAGES**3}), {}),
}


def test_the_random_streams_are_the_same():
    cpu, gpu = (Stream(0, "test", np.arange(9), torch.device(name)) for name in ("cpu", "cuda"))
    assert torch.equal(cpu.bits(999, range(3)), gpu.bits(999, range(3)).cpu())
    assert torch.equal(cpu.permutation(999), gpu.permutation(999).cpu())


@pytest.mark.parametrize("case", CASES)
def test_the_scores_are_the_same(case):
    model, data, options = CASES[case]()
    cpu, gpu = (zoo.evaluate(model, data, metrics=ALL, device=device, **options) for device in ("cpu", "cuda"))
    assert cpu.scores.keys() == gpu.scores.keys()
    # Rounding can flip a ReLU or a near tie, which moves a single score by more than itself.
    close = np.isclose(cpu.samples["value"], gpu.samples["value"], rtol=5e-3, atol=5e-3, equal_nan=True)
    assert close.mean() > 0.98, cpu.samples[~close].value_counts(["explainer", "metric"])
    assert "data:image" in gpu._repr_html_()


def test_a_job_that_was_made_on_the_cpu_runs_on_a_workers_gpu():
    model, data, options = CASES["pt2"]()
    with isolated():
        job = Evaluation(model, data.samples, parse(options | {"device": "cpu"})).job
        sent = pickle.loads(cloudpickle.dumps(job)).to(torch.device("cuda"))
        (here,), (there,) = (each.run(Work("main", np.arange(8))) for each in (job, sent))
    for key in (key for key in here.values if "faithfulness_correlation" in key):
        np.testing.assert_allclose(there.values[key], here.values[key], atol=1e-3)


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
