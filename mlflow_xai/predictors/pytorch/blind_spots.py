"""Finds what moves a model's output without a gradient, which gradient methods would call unimportant."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from mlflow_xai.core.errors import Need, Skip, first_line, listing
from mlflow_xai.inputs.features import Features, tiled
from mlflow_xai.predictors.model import WITHOUT_GRADIENTS
from mlflow_xai.predictors.pytorch.gradients import ConnectedGradients, class_weights, input_gradients
from mlflow_xai.predictors.pytorch.model import TorchModel

_MOST_NAMED = 12
_PROBE_VALUES = 2**14


def why_no_gradient(model: TorchModel) -> Skip | None:
    rows = model.probe_rows[: max(1, _PROBE_VALUES // math.prod(model.reader.features.shape))]
    features, inputs, *_ = model.reader.load(rows)
    most, watchers = model.forward.convention.most_rows, list[ConnectedGradients]()

    def watched(values: Tensor) -> Tensor:
        watchers.append(watcher := ConnectedGradients())
        arguments = features.arguments(values)
        return (
            model.forward(arguments)
            if most
            else model.forward.head.scores(model.forward.one_pass(arguments, lambda: watcher)[0])
        )

    try:
        scores, gradient = input_gradients(watched, inputs)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, NotImplementedError) as error:
        return Skip(Need.GRADIENTS, f"The model has no gradient ({first_line(error)}).", WITHOUT_GRADIENTS)
    if watchers[0].has_left_torch and not _predicts_small_changes(model, features, inputs, gradient):
        return Skip(Need.GRADIENTS, "The model computes a part outside torch, with no gradient.", WITHOUT_GRADIENTS)
    silent = _largest_by_channel(gradient, features) == 0
    if model.embeddings:
        size = math.prod(features.shape) + model.embeddings.size
        marks = inputs.new_ones(len(inputs), size).index_fill_(
            1, torch.arange(math.prod(features.shape)).to(inputs.device), 0
        )
        silent &= _largest_by_channel(model.embeddings.lower(marks, features), features) == 0
    if not silent.any() or not _moves_unseen(model, features, inputs, scores, silent):
        return None
    names = [name for part in features.inputs for name in part.channel_names]
    each = torch.eye(len(silent), dtype=torch.bool, device=silent.device)[silent][: 10 * _MOST_NAMED]
    found = (
        []
        if silent.all()
        else [names[int(one.int().argmax())] for one in each if _moves_unseen(model, features, inputs, scores, one)]
    )
    reason = f"The model uses {listing(found)} without a gradient." if found else "The model's output has no gradient."
    return Skip(Need.GRADIENTS, reason, WITHOUT_GRADIENTS)


def _largest_by_channel(values: Tensor, features: Features) -> Tensor:
    """Over all columns and channels of all inputs."""
    return torch.cat([share.transpose(0, 1).flatten(1).abs().amax(1) for share in features.split(values)])


def _moves_unseen(model: TorchModel, features: Features, inputs: Tensor, scores: Tensor, channels: Tensor) -> bool:
    """Whether other values in these channels move the output while their gradient stays 0, unlike a dormant ReLU's."""
    where = features.per_element(channels.split([part.shape[0] for part in features.inputs]))
    moved = False
    for other in _other_values(model, features, inputs):
        try:
            found, gradient = input_gradients(model.function(features), torch.where(where, other, inputs))
        except IndexError, RuntimeError:  # a code that does not exist
            continue
        channels = channels & (_largest_by_channel(gradient, features) == 0)
        moved |= not torch.allclose(found, scores, 1e-5, 1e-7, equal_nan=True)
        if not channels.any():
            return False
    if moved and not torch.equal(
        where, narrower := features.per_element(channels.split([p.shape[0] for p in features.inputs]))
    ):
        return _moves_unseen(model, features, inputs, scores, channels) and bool(narrower.any())
    return moved


def _other_values(model: TorchModel, features: Features, inputs: Tensor) -> Iterator[Tensor]:
    """Each end of the data's range, and other rows' values. A row that is explained alone has only its neighbours."""
    profiles = model.reader.profiles
    for end in ("low", "high"):
        yield features.per_element([getattr(profile, end) for profile in profiles]).to(inputs)
    yield inputs.roll(1, 0).flip(-1) if not features.flat else inputs.roll(1, 0)
    if not model.reader.is_reference and inputs.is_cpu:  # on a GPU, a code that does not exist ends the process
        yield from (inputs - 1, inputs + 1)


def _predicts_small_changes(model: TorchModel, features: Features, inputs: Tensor, gradient: Tensor) -> bool:
    """Whether the gradient tells what small steps in a few directions do to the scores."""
    generator, rows = torch.Generator().manual_seed(0), len(inputs)
    steps = torch.randn(8 * rows, *features.shape, generator=generator).to(inputs)
    steps *= (
        1e-2
        * (inputs.abs().mean() or 1)
        * features.per_element([p.continuous for p in model.reader.profiles]).to(inputs)
    )
    ahead, behind = (model.scores(tiled(inputs, 8 * rows) + sign * steps, features) for sign in (1, -1))
    seen = ((ahead - behind) / 2 * class_weights(ahead)).sum(1)
    foretold = (steps * tiled(gradient, 8 * rows)).flatten(1).sum(1)
    return bool((seen - foretold).abs().median() <= 0.1 * seen.abs().median())
