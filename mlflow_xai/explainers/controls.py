"""Maps that know nothing of the model. An explainer that cannot beat them has shown nothing."""

import torch
from torch import Tensor
from torch.nn import functional

from mlflow_xai.explainers.registry import Method
from mlflow_xai.explainers.request import Request


def random(request: Request) -> Tensor:
    """An independent uniform number for each feature."""
    values = (request.stream("control").uniform((request.features.count,))[0] + 1) / 2
    return request.features.share(values.to(request.inputs.dtype))


def edges(request: Request) -> Tensor:
    """The size of the image's Sobel gradient."""
    across = torch.tensor([[-1.0, 0, 1], [-2, 0, 2], [-1, 0, 1]]).to(request.inputs)
    planes = functional.pad(request.inputs.flatten(0, 1)[:, None].double(), (1, 1, 1, 1), mode="replicate")
    changes = functional.conv2d(planes, torch.stack([across, across.T])[:, None].double())
    return changes.square().sum(1).unflatten(0, request.inputs.shape[:2]).sum(1, keepdim=True).sqrt().to(across.dtype)


def centre(request: Request) -> Tensor:
    """A bell over the middle of the image, with a quarter of each side as its standard deviation."""
    down, along = (
        (torch.arange(side).to(request.inputs) - (side - 1) / 2) / (side / 4) for side in request.features.grid
    )
    return (-(down[:, None] ** 2 + along**2) / 2).exp().expand(len(request.inputs), 1, -1, -1)


CONTROLS = {
    control.__name__: Method(control.__name__, control, signed=False, cost=lambda request: 0)
    for control in (random, edges, centre)
}
