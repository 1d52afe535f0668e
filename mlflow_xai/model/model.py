"""A model, with the forms and variants of it that explainers and metrics ask for."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from mlflow_xai.core.errors import Need, Skip, first_line
from mlflow_xai.core.streams import seed_for
from mlflow_xai.data.outcomes import decide
from mlflow_xai.model import exported
from mlflow_xai.model.codes import Embedded
from mlflow_xai.model.faster import Faster, faster, following
from mlflow_xai.model.joining import Built
from mlflow_xai.model.layers import Layers, as_layers
from mlflow_xai.model.network import Network, Shift, agree, frozen, padded, slopes, twin

MOST_PASS_ROWS = 2**14
WITHOUT_LAYERS = "Use integrated_gradients, saliency or occlusion."
FREE_THE_BATCH = "Log the model with an input_example of two rows or more."


@dataclass
class Model:
    plain: Network
    """A private copy of the user's module, in eval mode."""
    probe: Tensor
    """A few real rows, on which each other form is checked."""
    width: int
    """The number of classes, or 1 for a regressor."""
    threshold: float
    footprint: float
    """Bytes of activations for each element of the input."""
    stack: list[list[str]]
    """The names of the parameters, layer by layer in the order in which they run."""
    operations: frozenset[str]
    graph: fx.GraphModule | None = None
    """The graph of an exported model."""
    no_gradient: Skip | None = None
    embedded: Embedded | None = None
    _built: Built = field(default_factory=dict)
    _made: dict[Any, Any] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: made for name, made in self._made.items() if name in ("layers", "hookable")}
        return vars(self) | {"graph": None, "_built": {}, "_made": kept}

    def _once(self, name: Any, make: Callable[[], Any]) -> Any:
        if name not in self._made:
            with torch.no_grad():
                self._made[name] = make()
        return self._made[name]

    @property
    def convolutional(self) -> bool:
        return any(name.startswith("conv") for name in self.operations)

    @property
    def fast(self) -> Network:
        """The form for methods that need scores and gradients only."""
        return self._once("fast", self._speed_up)

    def _speed_up(self) -> Network:
        if "recipe" in self._made:
            return following(self._made["recipe"], self._slow(), self._built)
        return self._faster().network

    def _slow(self) -> Network:
        return self.hookable if self.convolutional else self.plain

    def _faster(self) -> Faster:
        return self._once("faster", lambda: faster(self._slow(), self.probe, self._built))

    def slopes(self) -> Tensor:
        """The largest size that the gradient of each element reaches: in the whole probe, if elements are columns."""
        if self.plain.calling.features.flat:
            return slopes(self.fast, self.probe)[1]
        known = self._faster().slopes
        return slopes(self.fast, self.probe[:1])[1] if known is None else known

    @property
    def hookable(self) -> Network:
        """The user's own modules, or for an exported model, which has none, the layered form."""
        swap = self._once("hookable", lambda: self.graph is not None and isinstance(self._layers(), Layers))
        return self.layered if swap else self.plain

    @property
    def layers(self) -> Layers:
        """The outcome of the graph step. Raises `Skip` if it cannot be right on this model."""
        found = self._layers()
        if isinstance(found, Skip):
            raise found
        return found

    @property
    def layered(self) -> Network:
        """The form with a module for each operation."""
        return self._once("layered", lambda: self._around(self.layers))

    def _around(self, layers: Layers) -> Network:
        calling = replace(self.plain.calling, copies=True)
        return self.plain.but(module=layers.module, head=replace(self.plain.head, squash=None), calling=calling)

    def _layers(self) -> Layers | Skip:
        return self._once("layers", self._rewrite)

    def _rewrite(self) -> Layers | Skip:
        module, calling = self.plain.module, self.plain.calling
        if calling.features.kind == "text":
            return Skip(Need.LAYERS, "This method has no rule for the attention of a text model.", WITHOUT_LAYERS)
        if calling.most:
            return Skip(
                Need.LAYERS, "The model's batch size is frozen, so its layers cannot be hooked.", FREE_THE_BATCH
            )
        try:
            graph = self.graph or exported.export(module, calling.arguments(padded(self.probe, 2)))
        except Exception as error:  # tracing runs the user's code, and fails in many ways
            return Skip(Need.LAYERS, f"torch.export cannot trace the model ({first_line(error)}).", WITHOUT_LAYERS)
        if self.graph is None and exported.frozen_rows(graph):
            return Skip(
                Need.LAYERS, "The model's code depends on the batch size, so it has no one graph.", WITHOUT_LAYERS
            )
        layers = as_layers(graph, self.plain.head)
        if not agree(self._around(layers)(self.probe), self.plain(self.probe)):
            return Skip(
                Need.LAYERS, "The model gives other outputs once each operation has its own module.", WITHOUT_LAYERS
            )
        return layers

    def pass_rows(self, inputs: Tensor) -> int:
        """How many rows of this shape go through the model at once: whole eights, as kernels take them, if they fit."""
        rows = min(MOST_PASS_ROWS, int(self.plain.meter.budget / (self.footprint * inputs[0].numel())))
        return rows - rows % 8 or max(1, rows)

    def scores(self, inputs: Tensor) -> Tensor:
        """(rows, classes): f for every class."""
        parts = [self.fast(part) for part in inputs.split(self.pass_rows(inputs))]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def probabilities(self, scores: Tensor) -> Tensor:
        return scores.sigmoid() if self.width == 2 else scores.softmax(-1)

    def predicted(self, scores: Tensor) -> Tensor:
        return decide(scores, self.threshold)

    def shifted(self, amount: Tensor) -> Model:
        """The model for inputs to which that amount has been added."""
        shift = Shift(amount)
        variant = self._variant(self.plain.but(shift=shift), self._made.get("layers"))
        variant._made["fast"] = self.fast.but(shift=shift)
        return variant

    def randomised(self, stages: int, seed: int) -> list[Model]:
        """Models in which more and more layers, from the output down, have random parameters."""
        return self._once(("randomised", stages, seed), lambda: self._randomise(stages, seed))

    def _randomise(self, stages: int, seed: int) -> list[Model]:
        parameters = dict(self.plain.module.named_parameters())
        replaced: dict[int, Tensor] = {}
        variants = []
        for group in np.array_split(np.arange(len(self.stack))[::-1], min(stages, len(self.stack))):
            for depth in group:
                for name in self.stack[depth]:
                    purpose = f"randomise/{depth}/{name.rpartition('.')[2]}"
                    replaced[id(parameters[name])] = _noise_like(parameters[name], seed_for(seed, purpose))
            layers = self._made.get("layers")
            if isinstance(layers, Layers):
                layers = replace(layers, module=twin(layers.module, replaced))
            variants.append(self._variant(self.plain.but(module=twin(self.plain.module, replaced)), layers))
            variants[-1]._made["recipe"] = self._faster().recipe
        return variants

    def _variant(self, plain: Network, layers: Layers | Skip | None) -> Model:
        made = {"hookable": self._made.get("hookable", False)} | ({"layers": layers} if layers else {})
        return replace(self, plain=plain, graph=None, _made=made)

    def to(self, device: torch.device) -> Model:
        layers = self._made.get("layers")
        if isinstance(layers, Layers):
            layers.module.to(device)
        calling = replace(self.plain.calling, features=self.plain.calling.features.to(device))
        mix = self.plain.head.mix
        head = replace(self.plain.head, mix=None if mix is None else mix.to(device))
        plain = self.plain.but(module=self.plain.module.to(device), calling=calling, head=head)
        return replace(self._variant(plain, layers), probe=self.probe.to(device), _built={})


def _noise_like(parameter: Tensor, seed: int) -> Tensor:
    """Normal noise as large as the parameter's own values, so that signals neither die nor explode."""
    noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(seed))
    size = float(parameter.float().square().mean().sqrt()) or 0.01
    return frozen(torch.empty_like(parameter).copy_(noise * size))
