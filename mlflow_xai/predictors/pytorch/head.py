"""Finds the logits in whatever a model returns."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, listing, unknown
from mlflow_xai.data.outcomes import chosen_output
from mlflow_xai.predictors.pytorch.calls import Call

type Form = Literal["logits", "probabilities", "log_probabilities", "labels"]
type Extremes = Callable[[Callable[[Any], Tensor]], Tensor]
"""Reads what the model returns when its last layer is made far stronger, and when it is also reversed."""
FINAL_ACTIVATIONS = frozenset({"softmax", "log_softmax", "sigmoid", "log_sigmoid", "special_expit", "special_softmax"})

_TWO_CLASSES = {"task": "classification"}


class Activation(NamedTuple):
    """The softmax or sigmoid that most rows' output comes from."""

    is_softmax: bool
    width: int
    mix: Tensor | None
    """As in `Head`, for its input."""


@dataclass(frozen=True)
class Head:
    output: str
    """Which of the model's outputs holds the prediction."""
    form: Form = "logits"
    separate: bool = False
    """Whether each column is a probability of its own, and not one of several that sum to 1."""
    activation: Activation | None = None
    mix: Tensor | None = None
    """(scores, columns): picks a finding, and turns one or two logits into the log-odds of two classes."""

    @property
    def gives_labels(self) -> bool:
        return self.form == "labels"

    @property
    def hides_logits(self) -> bool:
        return self.form.endswith("probabilities") and self.activation is None

    def scores(self, logits: Tensor) -> Tensor:
        return logits if self.mix is None else functional.linear(logits, self.mix.to(logits.dtype))

    def logits(self, returned: Any, calls: Sequence[Call], rows: int) -> Tensor:
        """The logits of what the model returned.

        Those from before its softmax or sigmoid are more exact, and serve each row whose output they give.
        """
        raw = named_outputs(returned)[self.output].reshape(rows, -1)
        if self.form in ("logits", "labels"):
            return raw if self.gives_labels else _wide(raw)
        tiny = torch.finfo(_wide(raw).dtype).tiny
        logs = _wide(raw) if self.form == "log_probabilities" else _wide(raw).clamp(min=tiny).log()
        found = logs - (-logs.expm1()).clamp(min=tiny).log() if self.separate else logs
        candidates = [
            behind
            for call in (calls if self.activation else ())
            if call.name in FINAL_ACTIVATIONS and (behind := _logits_behind(call, raw, self.form))
        ]
        if candidates and not self.separate:
            found = found + candidates[-1][0].logsumexp(1, keepdim=True)  # so that f does not jump where a rule sets in
        for logits, gives_the_output in candidates:
            found = torch.where(gives_the_output[:, None], logits, found)
        return found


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
    output = _pick_output(named_outputs(returned), rows, None if callable(options.output) else options.output, labels)
    raw = named_outputs(returned)[output].reshape(rows, -1)
    if not raw.is_floating_point():
        return Head(output, "labels")
    mix = _mix(raw, options)
    if options.task == "regression":
        return Head(output, mix=mix)
    forms: tuple[Form, ...] = ("probabilities", "log_probabilities")
    for call, form in itertools.product([call for call in calls[::-1] if call.name in FINAL_ACTIVATIONS], forms):
        if (behind := _logits_behind(call, raw, form)) and _most(behind[1]):
            given, is_softmax = call.operands[0].reshape(rows, -1), "softmax" in call.name
            separate = raw.shape[1] == 1 or (not is_softmax and given.shape == raw.shape)
            own_mix = mix if given.shape == raw.shape else _mix(given, options.model_copy(update=_TWO_CLASSES))
            return Head(output, form, separate, Activation(is_softmax, given.shape[1], own_mix), mix)
    values, separate = _wide(raw), raw.shape[1] == 1 or options.task == "multilabel"
    if separate:
        form = _separate_form(values, lambda: extremes(lambda again: named_outputs(again)[output]))
    else:
        form = _joint_form(values, max(1e-4, 4 * torch.finfo(raw.dtype).eps))
    return Head(output, form, separate, mix=mix)


def _most(flags: Tensor) -> bool:
    """A rule may change the output of some rows, and the others then show the form."""
    return bool(2 * flags.sum() >= len(flags))


def _pick_output(outputs: dict[str, Tensor], rows: int, asked: str | None, labels: int | None) -> str:
    by_row = {
        name: value
        for name, value in outputs.items()
        if value.shape[:1] == (rows,) and sum(n > 1 for n in value.shape[1:]) <= 1
    }
    usable = {name: value[0].numel() for name, value in by_row.items() if value.is_floating_point()}
    usable = usable or {name: 1 for name, value in by_row.items() if value[0].numel() == 1}
    if not usable:
        shapes = [f"{tuple(value.shape)} {value.dtype}" for value in outputs.values()]
        raise InputError(
            f"For {rows} rows the model returns {listing(shapes) or 'no tensor'}. It must return floating-point "
            "scores of shape (rows,) or (rows, classes), or `output` must be a function that makes those of it."
        )
    if asked is not None:
        if asked not in usable:
            raise unknown("output", asked, usable)
        return asked
    fitting = [name for name, width in usable.items() if labels in (None, width) or (labels, width) == (2, 1)]
    named = [name for name in usable if name.rpartition(".")[2] in ("logits", "logit")]
    choices = named or fitting or list(usable)
    if len(choices) > 1:
        raise InputError(
            f"The model's outputs {listing(choices)} could each be the prediction. Say which with `output`, as in "
            f"output={choices[0]!r}."
        )
    return choices[0]


def _logits_behind(call: Call, raw: Tensor, form: Form) -> tuple[Tensor, Tensor] | None:
    """The call's input as logits for the output's columns, and the rows whose output is what the call made of it."""
    if call.operands[0].shape[:1] != raw.shape[:1]:
        return None
    logits, is_softmax = _wide(call.operands[0]).reshape(len(raw), -1), "softmax" in call.name
    shares = logits.detach().softmax(1) if is_softmax else logits.detach().sigmoid()
    widths = logits.shape[1], raw.shape[1]
    if is_softmax and widths == (2, 1):
        logits, shares = logits.diff(dim=1), shares[:, 1:]
    elif not is_softmax and widths == (1, 2):
        logits, shares = functional.pad(logits, (1, 0)), torch.cat([1 - shares, shares], dim=1)
    elif widths[0] != widths[1]:
        return None
    limits, values = torch.finfo(raw.dtype), _wide(raw.detach())
    if form == "probabilities":
        return logits, torch.isclose(values, shares, 8 * limits.eps, limits.tiny).all(1)
    return logits, torch.isclose(values.exp(), shares, max(1e-4, 32 * limits.eps), limits.tiny).all(1)


def _joint_form(values: Tensor, tolerance: float) -> Form:
    """Reads the form off the values, where the softmax is written by hand or is one of several."""
    if not (values < 0).any() and _most((values.sum(1) - 1).abs() < tolerance):
        return "probabilities"
    return "log_probabilities" if _most(values.logsumexp(1).abs() < tolerance) and not (values > 0).any() else "logits"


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
    width, logits = logits.shape[1], _wide(logits)
    identity = torch.eye(width, dtype=logits.dtype, device=logits.device) if width <= 2 else None
    column = chosen_output(width, options)
    if column is not None:
        odds = (torch.arange(width, device=logits.device) == column).to(logits.dtype)
    elif identity is not None:
        odds = identity[0] if width == 1 else identity[1] - identity[0]
    else:
        return None
    return odds[None] if options.task == "regression" else torch.stack([-odds, odds])
