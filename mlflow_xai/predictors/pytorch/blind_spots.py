"""Finds what moves a model's output without a gradient, which gradient methods would call unimportant."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from mlflow_xai.core.errors import Need, Skip, first_line, listing
from mlflow_xai.inputs.features import Features, tiled
from mlflow_xai.predictors.model import WITHOUT_GRADIENTS
from mlflow_xai.predictors.pytorch.gradients import ConnectedGradients, class_weights, input_gradients
from mlflow_xai.predictors.pytorch.model import TorchModel

_MOST_SUSPECTS = 120
_DIRECTIONS = 8
_PROBE_VALUES = 2**14


def why_no_gradient(model: TorchModel) -> Skip | None:
    reason = _reason(model)
    return None if reason is None else Skip(Need.GRADIENTS, reason, WITHOUT_GRADIENTS)


def _reason(model: TorchModel) -> str | None:
    rows = model.probe_rows[: max(1, _PROBE_VALUES // math.prod(model.reader.features.shape))]
    features, inputs, *_ = model.reader.load(rows)
    network, watcher = model.forward, ConnectedGradients()

    def watched(values: Tensor) -> Tensor:
        return network.head.scores(network.logits(features.arguments(values), lambda: watcher))

    try:
        probe = _Probe(model, features, inputs, *input_gradients(watched, inputs))
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, NotImplementedError) as error:
        return f"The model has no gradient ({first_line(error)})."
    if watcher.has_left_torch and not probe.gradient_predicts_small_changes():
        return "The model computes a part outside torch, with no gradient."
    silent = probe.all_zero(probe.gradient) & ~probe.embedded()
    if not probe.moves_unseen(silent):
        return None
    names = [name for part in features.inputs for name in part.channel_names]
    suspects = [] if silent.all() else silent.nonzero()[:_MOST_SUSPECTS, 0].tolist()
    numbers = torch.arange(len(silent), device=silent.device)
    found = [names[channel] for channel in suspects if probe.moves_unseen(numbers == channel)]
    return f"The model uses {listing(found)} without a gradient." if found else "The model's output has no gradient."


@dataclass(frozen=True)
class _Probe:
    """A few rows with their scores and gradient. Flags for channels run over all columns and channels of all inputs."""

    model: TorchModel
    features: Features
    inputs: Tensor
    scores: Tensor
    gradient: Tensor

    def all_zero(self, values: Tensor) -> Tensor:
        return torch.cat([(share == 0).transpose(0, 1).flatten(1).all(1) for share in self.features.split(values)])

    def embedded(self) -> Tensor:
        """The channels of codes that get their gradient at an embedding."""
        embeddings, marks = self.model.embeddings, torch.zeros_like(self.inputs)
        if embeddings:
            marks = embeddings.lower(functional.pad(marks.flatten(1), (0, embeddings.size), value=1), self.features)
        return ~self.all_zero(marks)

    def moves_unseen(self, channels: Tensor) -> bool:
        """Whether other values in these channels move the output while their gradient stays 0."""
        if not channels.any():
            return False
        where = self.features.per_element(channels.split([part.shape[0] for part in self.features.inputs]))
        moved = False
        for other in self._other_values():
            changed = torch.where(where, other, self.inputs)
            try:
                scores, gradient = input_gradients(self.model.function(self.features), changed)
            except IndexError, RuntimeError:  # a code that does not exist
                continue
            if not torch.equal(still_silent := channels & self.all_zero(gradient), channels):
                return self.moves_unseen(still_silent)  # the others lay behind a dormant ReLU
            moved |= not torch.allclose(scores, self.scores, 1e-5, 1e-7, equal_nan=True)
        return moved

    def _other_values(self) -> Iterator[Tensor]:
        """Each end of the data's range, and other rows' values. A row that is explained alone has its neighbours."""
        reader, inputs = self.model.reader, self.inputs
        yield self.features.per_element([profile.low for profile in reader.profiles]).to(inputs)
        yield self.features.per_element([profile.high for profile in reader.profiles]).to(inputs)
        yield inputs.roll(1, 0) if self.features.flat else inputs.roll(1, 0).flip(-1)
        if not reader.is_reference and inputs.is_cpu:  # on a GPU, a code that does not exist ends the process
            yield from (inputs - 1, inputs + 1)

    def gradient_predicts_small_changes(self) -> bool:
        """Whether the gradient tells what small steps in a few directions do to the scores."""
        inputs, features = tiled(self.inputs, _DIRECTIONS * len(self.inputs)), self.features
        continuous = features.per_element([profile.continuous for profile in self.model.reader.profiles])
        steps = torch.randn(inputs.shape, generator=torch.Generator().manual_seed(0)).to(inputs)
        steps *= 1e-2 * (inputs.abs().mean() or 1) * continuous.to(inputs)
        ahead, behind = (self.model.scores(inputs + sign * steps, features) for sign in (1, -1))
        seen = ((ahead - behind) / 2 * class_weights(ahead)).sum(1)
        foretold = (steps * tiled(self.gradient, len(inputs))).flatten(1).sum(1)
        return bool((seen - foretold).abs().median() <= 0.1 * seen.abs().median())
