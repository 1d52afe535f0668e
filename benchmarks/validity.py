"""Do the metrics measure anything? The true map of an additive model is mixed with more and more noise.

A cell is the share of pairs of noise levels that the metric puts in the right order, sample by sample. Chance is 50%.

    python -m benchmarks.validity
"""

import itertools
from functools import partial

import numpy as np
import torch
from captum.attr import IntegratedGradients
from torch import nn

import mlflow_xai
from benchmarks.timing import header, row
from mlflow_xai.metrics.registry import METRICS

LEVELS = (0, 0.2, 0.4, 0.6, 0.8, 1)


class Additive(nn.Module):
    """A sum of one term for each feature in the mask, so that a term's change is the feature's true worth."""

    def __init__(self, mask, curve):
        super().__init__()
        self.weights, self.curve = nn.Parameter(torch.randn(3, *mask.shape) * 4 / mask.sum().sqrt()), curve
        self.register_buffer("mask", mask)

    def forward(self, x):
        return self.curve(x).flatten(1) @ (self.weights * self.mask).flatten(1).T


def mixed(level, model, inputs, target, baseline, generator):
    """Integrated gradients is exact on an additive model, and follows it when the model is made random."""
    true = IntegratedGradients(model).attribute(inputs, baseline, target, n_steps=8).float()
    noise = torch.randn(true.shape, generator=generator, device=true.device)
    return (1 - level) * true + level * noise * true.norm() / noise.norm()


def worlds(rows):
    torch.manual_seed(0)
    columns, square = torch.arange(24) < 8, torch.zeros(16, 16, dtype=torch.bool)
    square[3:10, 6:13] = True
    images = nn.functional.interpolate(torch.randn(rows, 1, 6, 6), 16, mode="bicubic") + 0.3 * torch.randn(
        rows, 1, 16, 16
    )
    yield "linear table", Additive(columns, nn.Identity()), torch.randn(rows, 24)
    yield "curved table", Additive(columns, nn.Tanh()), 1.5 * torch.randn(rows, 24)
    yield "image", Additive(square, nn.Tanh()), images


def orderings(rows):
    """World to metric to the share of pairs in the right order. Ties count half."""
    found, names = {}, [name for name, metric in METRICS.items() if metric.builtin]
    explainers = {str(level): partial(mixed, level) for level in LEVELS}
    for world, model, inputs in worlds(rows):
        data = mlflow_xai.dataset(inputs, masks=model.mask.expand(rows, *model.mask.shape))
        scores = mlflow_xai.evaluate(
            model, data, explainers=explainers, metrics=names, controls=False, progress=False
        ).scores
        found[world] = {}
        for name in (name for name in names if ("0", name) in scores):
            pairs = itertools.combinations([scores[label, name].values for label in explainers], 2)
            leads = np.array([cleaner - noisier for cleaner, noisier in pairs]) * (
                1 if METRICS[name].better == "higher" else -1
            )
            found[world][name] = np.nanmean(np.sign(leads * (np.abs(leads) > 1e-6))) / 2 + 0.5
    return found


if __name__ == "__main__":
    found = orderings(100)
    header("Pairs in the right order", "Metric", *found)
    for name in sorted(
        found["image"], key=lambda name: -np.mean([world[name] for world in found.values() if name in world])
    ):
        row(f"`{name}`", *(f"{world[name]:.0%}" if name in world else "" for world in found.values()))
