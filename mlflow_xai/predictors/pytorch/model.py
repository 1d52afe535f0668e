"""A PyTorch model, with the forms and variants of it that explainers and metrics ask for."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from mlflow_xai.core.errors import Need, Skip, first_line
from mlflow_xai.core.streams import seed_for
from mlflow_xai.inputs.features import Features, tiled
from mlflow_xai.predictors.model import WITHOUT_GRADIENTS, Model, UserModel, rows_agree
from mlflow_xai.predictors.pytorch import exported
from mlflow_xai.predictors.pytorch.channels_last import with_channels_last
from mlflow_xai.predictors.pytorch.copying import clone_module
from mlflow_xai.predictors.pytorch.embeddings import Embeddings
from mlflow_xai.predictors.pytorch.gradients import input_gradients
from mlflow_xai.predictors.pytorch.head import Head
from mlflow_xai.predictors.pytorch.layers import Layers, as_layers, frozen, linear
from mlflow_xai.predictors.pytorch.network import Network
from mlflow_xai.predictors.pytorch.trial import FREE_THE_BATCH

WITHOUT_LAYERS = "Use integrated_gradients, saliency or occlusion."


@dataclass(frozen=True, kw_only=True)
class TorchModel(Model):
    forward: Network
    probe_rows: np.ndarray
    parameter_layers: list[list[str]]
    """The names of the parameters, layer by layer in the order in which they run."""
    convolution_weights: frozenset[str]
    has_convolutions: bool
    has_attention: bool
    layer_names: tuple[str, ...]
    is_exported: bool
    graph: fx.GraphModule | None
    """The graph of an exported model. It stays behind when the model is sent to a worker."""
    embeddings: Embeddings | None = None
    no_gradient: Skip | None
    quantised: bool
    _derived: dict[Any, Any] = field(default_factory=dict)
    """Forms that are made when they are first asked for."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"graph": None, "_derived": {k: v for k, v in self._derived.items() if k == "layers"}}

    def _once(self, name: Any, make: Callable[[], Any]) -> Any:
        if name not in self._derived:
            with torch.no_grad():
                self._derived[name] = make()
        return self._derived[name]

    def lacks(self, need: Need) -> Skip | None:
        if need is Need.WEIGHTS and self.quantised:
            return Skip(need, "A quantised model's weights cannot be made random.", "Evaluate it before quantising.")
        if need is Need.NO_CODES and any(part.codes for part in self.reader.features.inputs) and self.embeddings:
            return Skip(
                need, "It would change codes into values that the model has no embedding for.", "Use our own metrics."
            )
        if need is Need.LAYERS and self.embeddings:
            return Skip(need, "This method cannot attribute through an embedding.", "Use integrated_gradients.")
        return self.no_gradient if need in (Need.GRADIENTS, Need.LAYERS) else None

    def suits(self, explainer: str) -> bool:
        needed = {"gradcam": self.has_convolutions or self.has_attention, "attnlrp": self.has_attention}
        return needed.get(explainer, True)

    @property
    def layers(self) -> Layers:
        """The model with a module for each operation. Raises `Skip` if that cannot be right."""
        found = self._once("layers", self._rewrite)
        if isinstance(found, Skip):
            raise found
        return found

    def _rewrite(self) -> Layers | Skip:
        convention, probe = self.forward.convention, self.reader.load(self.probe_rows)
        if self.reader.lengths is not None:
            return Skip(Need.LAYERS, "This method needs inputs of one length.", WITHOUT_LAYERS)
        if convention.most_rows:
            return Skip(
                Need.LAYERS, "The model's batch size is frozen, so its layers cannot be hooked.", FREE_THE_BATCH
            )
        arguments = convention.typed(probe.features.arguments(tiled(probe.inputs, max(2, len(probe.inputs)))))
        try:
            graph = self.graph or exported.export(self.forward.module, convention.call, arguments)
        except Exception as error:  # tracing runs the user's code, and fails in many ways
            return Skip(Need.LAYERS, f"torch.export cannot trace the model ({first_line(error)}).", WITHOUT_LAYERS)
        if self.graph is None and exported.frozen_rows(graph):
            return Skip(
                Need.LAYERS, "The model's code depends on the batch size, so it has no one graph.", WITHOUT_LAYERS
            )
        layers = as_layers(graph, self.forward.head)
        if not self._faithful_rows(layers, probe.inputs, probe.features).any():
            reason = "The model gives other outputs or gradients once each operation has its own module."
            return Skip(Need.LAYERS, reason, WITHOUT_LAYERS)
        return layers

    def _layered_network(self, layers: Layers) -> Network:
        head, convention = self.forward.head, self.forward.convention
        head = Head(head.output, mix=head.activation.mix) if head.activation else head
        convention = copy.replace(convention, keywords=None, output=None)
        return Network(layers.module, convention, head, self.counter)

    def layered(self, features: Features, clone: bool = False) -> nn.Module:
        """`function(features)` as a module, in which Captum's hooks find every operation."""
        layers = copy.replace(self.layers, module=clone_module(self.layers.module)) if clone else self.layers
        return _Hookable(self._layered_network(layers), features, self.shift)

    def layered_is_faithful(self, inputs: Tensor, features: Features) -> Tensor:
        """For each row, whether the layered form gives the model's own scores and gradients."""
        return self._faithful_rows(self.layers, inputs, features)

    def _faithful_rows(self, layers: Layers, inputs: Tensor, features: Features) -> Tensor:
        (scores, gradients), (own_scores, own_gradients) = (
            input_gradients(copy.replace(self, forward=network).function(features), inputs)
            for network in (self._layered_network(layers), copy.replace(self.forward, faster=None))
        )
        distance, size = ((gradients - own_gradients).flatten(1).norm(dim=1), own_gradients.flatten(1).norm(dim=1))
        return rows_agree(scores, own_scores) & (distance <= 1e-2 * size + 1e-12)

    def for_users(self, inputs: Tensor, features: Features) -> nn.Module:
        """An exported model has no layers to hook, so it comes in its layered form wherever that is the same."""
        network = copy.replace(self.forward, faster=None)
        layered = (
            self.is_exported and not self.lacks(Need.LAYERS) and isinstance(self._once("layers", self._rewrite), Layers)
        )
        if layered and self.layered_is_faithful(inputs, features).all():
            network = self._layered_network(self.layers)
        return UserModel(network, self, features, network.module)

    def randomised(self, stages: int, seed: int) -> list[TorchModel]:
        """Models in which more and more layers, from the output down, have random parameters."""
        made = "layers" in self._derived
        return self._once(("randomised", stages, seed, made), lambda: self._randomise(stages, seed))

    def _randomise(self, stages: int, seed: int) -> list[TorchModel]:
        module, stack = self.forward.module, self.parameter_layers
        replaced: dict[int, Tensor] = {}
        variants = []
        for group in np.array_split(np.arange(len(stack))[::-1], min(stages, len(stack))):
            for depth in group:
                for name in stack[depth]:
                    purpose = f"randomise/{depth}/{name.rpartition('.')[2]}"
                    parameter = module.get_parameter(name)
                    replaced[id(parameter)] = _noise_like(parameter, seed_for(seed, purpose))
            random = clone_module(module, replaced)
            faster = None if self.forward.faster is None else with_channels_last(random, self.convolution_weights)
            layers = self._derived.get(
                "layers", Skip(Need.LAYERS, "The model's layers were not traced.", WITHOUT_GRADIENTS)
            )
            if isinstance(layers, Layers):
                layers = copy.replace(layers, module=clone_module(layers.module, replaced))
            network = copy.replace(self.forward, module=random, faster=faster)
            variants.append(copy.replace(self, forward=network, graph=None, _derived={"layers": layers}))
        return variants

    def to(self, device: torch.device) -> Model:
        if isinstance(layers := self._derived.get("layers"), Layers):
            layers.module.to(device)
        return copy.replace(self, reader=self.reader.to(device), forward=self.forward.to(device))


class _Shift(nn.Module):
    def __init__(self, amount: Tensor) -> None:
        super().__init__()
        self.amount = amount

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs - self.amount


class _Hookable(nn.Module):
    """The shift and the head's mix are layers here, so that LRP finds them."""

    def __init__(self, network: Network, features: Features, shift: Tensor | None) -> None:
        super().__init__()
        self.network, self.features, self.layers, self.training = network, features, network.module, False
        self.shift = None if shift is None else _Shift(shift)
        self.mix = None if network.head.mix is None else linear(network.head.mix, None)

    def forward(self, inputs: Tensor) -> Tensor:
        logits = self.network.logits(self.features.arguments(inputs if self.shift is None else self.shift(inputs)))
        return logits if self.mix is None else self.mix(logits)


def _noise_like(parameter: Tensor, seed: int) -> Tensor:
    """Normal noise as large as the parameter's own values, so that signals neither die nor explode."""
    noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(seed))
    size = float(parameter.float().square().mean().sqrt()) or 0.01
    return frozen(torch.empty_like(parameter).copy_(noise * size))
