"""Maps that know nothing of the model. An explainer that cannot beat them has shown nothing."""

import torch
from torch import Tensor
from torch.nn import functional

from mlflow_xai.explainers.query import Query
from mlflow_xai.explainers.registry import Method


def random(query: Query) -> Tensor:
    """An independent uniform number for each feature."""
    values = (query.stream("control").uniform((query.features.count,))[0] + 1) / 2
    return query.features.share(values.to(query.inputs.dtype))


def edges(query: Query) -> Tensor:
    """The size of the image's Sobel gradient."""
    across = torch.tensor([[-1.0, 0, 1], [-2, 0, 2], [-1, 0, 1]]).to(query.inputs)
    planes = functional.pad(query.inputs.flatten(0, 1)[:, None].double(), (1, 1, 1, 1), mode="replicate")
    slopes = functional.conv2d(planes, torch.stack([across, across.T])[:, None].double())
    return slopes.square().sum(1).unflatten(0, query.inputs.shape[:2]).sum(1, keepdim=True).sqrt().to(across.dtype)


def centre(query: Query) -> Tensor:
    """A bell over the middle of the image, with a quarter of each side as its standard deviation."""
    down, along = ((torch.arange(side).to(query.inputs) - (side - 1) / 2) / (side / 4) for side in query.features.grid)
    return (-(down[:, None] ** 2 + along**2) / 2).exp().expand(len(query.inputs), 1, -1, -1)


CONTROLS = {
    control.__name__: Method(control.__name__, control, signed=False, cost=lambda query: 0)
    for control in (random, edges, centre)
}
