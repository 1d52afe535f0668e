"""Finds the logits in whatever a model returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, listing, unknown
from mlflow_xai.data.outcomes import chosen_output
from mlflow_xai.model.calls import Call

type Form = Literal["logits", "probabilities", "log_probabilities"]
type Extremes = Callable[[str], Tensor]
"""Gives an output's values when the model's last layer is made far stronger, and when it is also reversed."""
SQUASHES = frozenset({"softmax", "log_softmax", "sigmoid", "log_sigmoid", "special_expit", "special_softmax"})


@dataclass(frozen=True)
class Head:
    output: str
    """Which of the model's outputs holds the prediction."""
    form: Form = "logits"
    squash: int | None = None
    """The softmax or sigmoid whose input is the logits, counted from the end as a negative index."""
    separate: bool = False
    """Whether each column is a probability of its own, and not one of several that sum to 1."""
    mix: Tensor | None = None
    """(scores, columns): picks a finding, and turns one or two logits into the log-odds of two classes."""

    def logits(self, returned: Any, squashes: Sequence[Call], rows: int) -> Tensor:
        found = named_outputs(returned)[self.output] if self.squash is None else squashes[self.squash].arguments[0]
        found = _wide(found).reshape(rows, -1)
        if self.form == "logits":
            return found
        tiny = torch.finfo(found.dtype).tiny
        logs = found if self.form == "log_probabilities" else found.clamp(min=tiny).log()
        return logs - (-logs.expm1()).clamp(min=tiny).log() if self.separate else logs


def _wide(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float64 else values.float()


def named_outputs(returned: Any, leaf: type = Tensor, path: str = "") -> dict[str, Any]:
    """Each tensor in a tuple, dict, dataclass or Hugging Face output, by its key or position."""
    if isinstance(returned, leaf):
        return {path: returned}
    if isinstance(returned, Mapping):
        items = list(returned.items())
    elif is_dataclass(returned):
        items = [(field.name, getattr(returned, field.name)) for field in fields(returned)]
    elif isinstance(returned, tuple | list):
        items = list(zip(getattr(returned, "_fields", range(len(returned))), returned))
    else:
        return {}
    inner = (named_outputs(item, leaf, f"{path}.{key}" if path else str(key)) for key, item in items)
    return {name: value for found in inner for name, value in found.items()}


def find_head(
    returned: Any, calls: Sequence[Call], rows: int, options: Options, labels: int | None, extremes: Extremes
) -> Head:
    """The head that fits a trial run. `labels` is the number of classes or findings that the data suggests."""
    output = _pick_output(named_outputs(returned), rows, options.output, labels)
    raw = named_outputs(returned)[output]
    values = _wide(raw.detach()).reshape(rows, -1)
    if not values.isfinite().all():
        raise InputError("The model's output is NaN or infinite on this data. Check its weights and the inputs' scale.")
    if options.task == "regression":
        return Head(output, mix=_mix(values, options))
    squashes = [call for call in calls if call.name in SQUASHES]
    tolerance = max(1e-4, 4 * torch.finfo(raw.dtype).eps)
    for place in range(-1, -len(squashes) - 1, -1):
        logits = _logits_behind(squashes[place], values, tolerance)
        if logits is not None:
            return Head(output, squash=place, mix=_mix(logits, options))
    separate = values.shape[1] == 1 or options.task == "multilabel"
    form = _separate_form(values, lambda: extremes(output)) if separate else _joint_form(values, tolerance)
    return Head(output, form, None, separate, _mix(values, options))


def _pick_output(outputs: dict[str, Tensor], rows: int, asked: str | None, labels: int | None) -> str:
    usable = {
        name: value.numel() // rows
        for name, value in outputs.items()
        if value.is_floating_point() and value.shape[:1] == (rows,) and sum(n > 1 for n in value.shape[1:]) <= 1
    }
    if not usable:
        shapes = [f"{tuple(value.shape)} {value.dtype}" for value in outputs.values()]
        raise InputError(
            f"For {rows} rows the model returns {listing(shapes) or 'no tensor'}. It must return floating-point "
            "scores of shape (rows,) or (rows, classes)."
        )
    if asked is not None:
        if asked not in usable:
            raise unknown("output", asked, usable)
        return asked
    fitting = [name for name, width in usable.items() if labels in (None, width) or (labels, width) == (2, 1)]
    named = [name for name in usable if name.rpartition(".")[2] in ("logits", "logit")]
    choices = named or fitting or list(usable)
    if len(usable) == 1 or len(choices) == 1 or (choices[0] == "0" and fitting):
        return choices[0]
    raise InputError(f"The model has the outputs {listing(usable)}. Say which is the prediction with `output`.")


def _logits_behind(call: Call, values: Tensor, tolerance: float) -> Tensor | None:
    """The call's input, if the output is the probabilities that it gives or their logarithms."""
    if call.arguments[0].shape[:1] != values.shape[:1]:
        return None
    logits = _wide(call.arguments[0].detach()).reshape(len(values), -1)
    shares = logits.softmax(1) if "softmax" in call.name else logits.sigmoid()
    forms = [shares, torch.cat([1 - shares, shares], dim=1) if shares.shape[1] == 1 else shares[:, 1:]]
    for form in forms[: 2 if shares.shape[1] <= 2 else 1]:
        if form.shape == values.shape and min((form - v).abs().max() for v in (values, values.exp())) < tolerance:
            return logits
    return None


def _joint_form(values: Tensor, tolerance: float) -> Form:
    """Reads the form off the values, where the softmax is written by hand."""
    if values.min() >= 0 and (values.sum(1) - 1).abs().max() < tolerance:
        return "probabilities"
    return "log_probabilities" if values.logsumexp(1).abs().max() < tolerance else "logits"


def _separate_form(values: Tensor, extremes: Callable[[], Tensor]) -> Form:
    """A logit may happen to lie between 0 and 1, but only a probability stays there whatever the last layer says."""
    ranges: dict[Form, tuple[float, float]] = {"probabilities": (0, 1), "log_probabilities": (-torch.inf, 0)}
    for form, (low, high) in ranges.items():
        if _within(values, low, high) and _within(extremes(), low, high):
            return form
    return "logits"


def _within(values: Tensor, low: float, high: float) -> bool:
    return not ((values < low) | (values > high)).any()


def _mix(logits: Tensor, options: Options) -> Tensor | None:
    width = logits.shape[1]
    identity = torch.eye(width, dtype=logits.dtype, device=logits.device) if width <= 2 else None
    column = chosen_output(width, options)
    if column is not None:
        odds = (torch.arange(width, device=logits.device) == column).to(logits.dtype)
    elif identity is not None:
        odds = identity[0] if width == 1 else identity[1] - identity[0]
    else:
        return None
    return odds[None] if options.task == "regression" else torch.stack([-odds, odds])
