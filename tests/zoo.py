"""Small models and data that many tests use."""

import io

import numpy as np
import torch
from torch import nn

import mlflow_xai
from mlflow_xai.config import Options
from mlflow_xai.core.isolation import isolated
from mlflow_xai.predictors.predictor import open_predictor


def seeded(make, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return make().eval()


def mlp(classes=3, columns=6, seed=0):
    return seeded(lambda: nn.Sequential(nn.Linear(columns, 16), nn.Tanh(), nn.Linear(16, classes)), seed)


def cnn(classes=3, channels=3, seed=0):
    def make():
        model = nn.Sequential(
            *(nn.Conv2d(channels, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(6, 8, 3, padding=1), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, classes)),
        )
        model[1].running_mean.normal_(0, 0.2)
        model[1].running_var.uniform_(0.5, 1.5)
        model[-1].weight.data *= 10
        return model

    return seeded(make, seed)


def linear(weights, bias=0.0):
    weights = torch.as_tensor(np.atleast_2d(weights), dtype=torch.float32)
    layer = seeded(lambda: nn.Linear(weights.shape[1], len(weights)))
    layer.weight.data, layer.bias.data = weights, torch.full((len(weights),), bias)
    return nn.Sequential(nn.Flatten(), layer).eval()


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def boxes(rows, side=12, seed=0):
    masks = np.zeros((rows, side, side), dtype=bool)
    for mask, (top, left) in zip(masks, np.random.default_rng(seed).integers(0, side - 4, (rows, 2))):
        mask[top : top + 5, left : left + 4] = True
    return masks


def image_data(rows=8, channels=3, **parts):
    return mlflow_xai.dataset(normal(rows, channels, 12, 12), np.arange(rows) % 3, masks=boxes(rows), **parts)


def pt2(model, *inputs, rows=2):
    """The model as MLflow saves and loads it by default."""
    example = tuple(torch.as_tensor(values[:rows]) for values in inputs)
    free = [{0: torch.export.Dim.AUTO} for _ in example]
    torch.export.save(torch.export.export(model, example, dynamic_shapes=free), file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file).module()


def log_model(model, inputs, rows=2, **settings):
    import mlflow

    with mlflow.start_run(nested=True):
        example = np.array(inputs[:rows])
        return mlflow.pytorch.log_model(model, name="model", input_example=example, pip_requirements=[], **settings)


def evaluate(model, data, **options):
    return mlflow_xai.evaluate(model, data, **{"progress": False, "device": "cpu"} | options)


def scores(results, metric, explainer=None):
    explainer = explainer or next(iter(results.record["explainers"]))
    return results.scores[explainer, metric].values


def assert_same_scores(first, second, tolerance=2e-4):
    assert first.scores.keys() == second.scores.keys()
    assert first.scores
    for task, found in first.scores.items():
        np.testing.assert_array_equal(found.samples, second.scores[task].samples)
        np.testing.assert_allclose(found.values, second.scores[task].values, tolerance, tolerance, err_msg=str(task))


def opened(model, inputs, **options):
    """The engine's form of the model."""
    samples, options = mlflow_xai.dataset(inputs).samples, Options(**options)
    with isolated():
        return open_predictor(model, samples, options, torch.device("cpu")).explainable(samples, options)
