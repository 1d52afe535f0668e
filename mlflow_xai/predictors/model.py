"""A model as a function from the engine's tensor to scores, which is all that removal and noise need of it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mlflow_xai.config import Options
from mlflow_xai.core.errors import Need, Skip
from mlflow_xai.data.outcomes import decide
from mlflow_xai.inputs.background import REMOVED, Background, with_background
from mlflow_xai.inputs.features import Features
from mlflow_xai.inputs.reader import Reader

NO_MODEL = Skip(
    Need.MODEL, "It needs a PyTorch model, or any model of a table.", "Pass the model, or the URI of a logged one."
)
WITHOUT_GRADIENTS = "Use shapley, feature_ablation, occlusion, lime or kernel_shap."
GRADIENT_COST = 2.5
"""A forward and a backward pass, in forward passes."""
_MOST_PASS_ROWS = 2**14


@dataclass
class PassCounter:
    """What all forms of one model share: the memory that a pass may fill, and a count of the work done."""

    budget: int
    bytes_per_value: float
    """The activations' bytes for each value of the input."""
    passes: float = 0
    on_pass: Callable[[], None] | None = None
    _last: tuple[int, int] = (1, 1)

    def count(self, rows: int) -> None:
        if self.on_pass:
            self.on_pass()
        self.passes += rows * (GRADIENT_COST if torch.is_grad_enabled() else 1)

    def rows(self, values: int) -> int:
        """How many rows of so many values go through the model at once: whole eights, as kernels take them."""
        rows = min(_MOST_PASS_ROWS, int(self.budget / (self.bytes_per_value * values)))
        self._last = rows - rows % 8 or max(1, rows), values
        return self._last[0]

    def halve(self) -> bool:
        """Makes passes half as large as the last, and says whether that was possible."""
        rows, values = self._last
        self.budget = min(self.budget, int(rows * self.bytes_per_value * values)) // 2
        return rows > 1


@dataclass(frozen=True, kw_only=True)
class Model:
    is_module: ClassVar[bool] = True
    """Whether its owner may expect it to have gradients."""

    reader: Reader
    forward: Callable[[Sequence[Tensor]], Tensor]
    """From the model's inputs to (rows, classes): f for each class."""
    width: int
    """The number of classes, or 1 for a regressor."""
    threshold: float
    counter: PassCounter
    embeddings: Any = None
    """Where the model looks its codes up, if it does so and has gradients."""
    shift: Tensor | None = None
    """An amount that has been added to the inputs, and is taken off again."""
    stands_in: bool = False
    """Whether `forward` takes other inputs than the model as it was given, so that each row must be checked."""

    def lacks(self, need: Need) -> Skip | None:
        """Why it does not meet a need, or None if it does."""
        if need in (Need.GRADIENTS, Need.LAYERS, Need.WEIGHTS):
            remedy = "Read faithfulness_correlation." if need is Need.WEIGHTS else WITHOUT_GRADIENTS
            return Skip(need, "It needs the inside of a PyTorch model, and this one gives only scores.", remedy)
        return None

    def suits(self, explainer: str) -> bool:
        """Whether a default explainer of its kind of input is worth trying on it."""
        return False

    def arguments(self, inputs: Tensor, features: Features) -> list[Tensor]:
        return features.arguments(inputs if self.shift is None else inputs - self.shift)

    def function(self, features: Features) -> Callable[[Tensor], Tensor]:
        """f for each class, as a function of a batch of that layout or of several copies of it."""
        if features.background is None:
            return lambda inputs: self.forward(self.arguments(inputs, features))
        return partial(self._averaged, features.background, features)

    def reference_rows(self, background: Background) -> Tensor:
        return background.rows if self.shift is None else background.rows.to(self.shift) + self.shift

    def _averaged(self, background: Background, features: Features, inputs: Tensor) -> Tensor:
        """The mean of f, as each reference row in turn gives its values to the removed elements."""
        plain, removed = copy.replace(features, background=None), inputs == REMOVED
        marked: Any = removed.flatten(1).any(1)
        if not marked.any():
            return self.function(plain)(inputs)
        total = inputs.new_zeros(len(inputs), self.width, dtype=torch.float64)
        if not marked.all():
            total[~marked] = self.scores(inputs[~marked], plain.at(~marked, len(inputs))).double()
        plain, inputs, removed = plain.at(marked, len(inputs)), inputs[marked], removed[marked]
        step, first = max(1, self.pass_rows(features) // len(inputs)), None
        for rows, weights in zip(self.reference_rows(background).split(step), background.weights.split(step)):
            filled = torch.where(removed, rows[:, None].to(inputs), inputs).flatten(0, 1)
            scores = self.function(plain)(filled).unflatten(0, (len(rows), -1)).double()
            if first is None:  # summed about the first, so that equal scores have just that mean
                total[marked] = first = scores[0].nan_to_num(0, 0, 0)
            total[marked] += (weights.to(scores)[:, None, None] * (scores - first)).sum(0)
        return total.to(inputs.dtype)

    def pass_rows(self, features: Features) -> int:
        """How many rows go through the model at once. Padding and fixed inputs go through it too."""
        restored = sum(values[0].numel() for values in features.originals if values is not None)
        return self.counter.rows(max(torch.Size(features.shape).numel(), restored))

    def scores(self, inputs: Tensor, features: Features) -> Tensor:
        size = self.pass_rows(features)
        if len(inputs) <= size:
            return self.function(features)(inputs)
        places = (slice(start, start + size) for start in range(0, len(inputs), size))
        return torch.cat([self.function(features.at(place, len(inputs)))(inputs[place]) for place in places])

    def probabilities(self, scores: Tensor) -> Tensor:
        return scores.sigmoid() if self.width == 2 else scores.softmax(-1)

    def predicted(self, scores: Tensor) -> Tensor:
        return decide(scores, self.threshold)

    def with_background(self, options: Options) -> Model:
        return copy.replace(self, reader=with_background(self.reader, options))

    def shifted(self, amount: Tensor) -> Model:
        """The model for inputs to which that amount has been added."""
        return copy.replace(self, shift=amount)

    def for_users(self, inputs: Tensor, features: Features) -> nn.Module:
        """The model as users' own explainers and metrics get it, for these inputs and others like them."""
        return UserModel(self.forward, self, features, nn.Identity())

    def to(self, device: torch.device) -> Model:
        return copy.replace(self, reader=self.reader.to(device))


class UserModel(nn.Module):
    """Takes the user's own inputs, gives f for each class, and has the user's layers as its attributes."""

    def __init__(self, scores: Callable[..., Tensor], model: Model, features: Features, layers: nn.Module) -> None:
        super().__init__()
        self._layers, self.training = layers, False
        self._scores, self._keys = scores, features.keys
        self._shift = None if model.shift is None else features.unpack(model.shift.expand(1, *features.shape))

    def forward(self, *inputs: Any, **named: Tensor) -> Tensor:
        if self._keys and (named or isinstance(inputs[0], dict)):
            inputs = tuple((named or inputs[0])[key] for key in self._keys)
        if self._shift:
            inputs = tuple(x - shift if x.is_floating_point() else x for x, shift in zip(inputs, self._shift))
        return self._scores(inputs)

    def __getitem__(self, index: Any) -> Any:
        layers: Any = self._layers
        return layers[index]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return getattr(self._layers, name)


def rows_agree(found: Tensor, expected: Tensor, tolerance: float = 1e-3) -> Tensor:
    """For each row, whether two forms of a model give the same scores, up to rounding."""
    size = expected.nan_to_num(0, 0, 0).abs().masked_fill(expected <= -1e4, 0).amax(1, keepdim=True).clamp(min=1)
    return (((found - expected).abs() <= tolerance * size) | torch.isclose(found, expected, equal_nan=True)).all(1)
