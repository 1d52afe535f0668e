"""Training and logging, for the examples."""

import mlflow
import numpy as np
import torch
from torch.nn import functional


def epochs(model, inputs, labels, count, weights=None, rate=0.003):
    """Trains the model, and yields each epoch's number as it ends."""
    inputs, labels = torch.tensor(np.asarray(inputs)), torch.tensor(np.asarray(labels)).long()
    weights = torch.ones(len(labels)) if weights is None else torch.tensor(weights).float()
    optimiser = torch.optim.Adam(model.parameters(), rate)
    for epoch in range(1, count + 1):
        for rows in torch.randperm(len(labels)).split(128):
            optimiser.zero_grad()
            losses = functional.cross_entropy(model.train()(inputs[rows]), labels[rows], reduction="none")
            (losses * weights[rows]).mean().backward()
            optimiser.step()
        yield epoch


def fit(model, inputs, labels, count, **settings):
    for _ in epochs(model, inputs, labels, count, **settings):
        pass
    return model.eval()


def log(model, inputs):
    """The model's URI. An example of two rows leaves the batch size free."""
    example = np.array(inputs[:2])
    return mlflow.pytorch.log_model(model, name="model", input_example=example, pip_requirements=["torch"]).model_uri


def evaluate(model, data, **options):
    return mlflow.models.evaluate(
        model, data, model_type="classifier", evaluators=["xai"], evaluator_config={"xai": options}
    )
