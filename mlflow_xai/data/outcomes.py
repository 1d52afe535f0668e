"""Labels and predictions as positions among the classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, listing, unknown
from mlflow_xai.data.names import folded, nearest, positions_among

_NO_VALUE = {"", "-", "--", "?", "n/a", "n.a", "na", "nan", "null", "<na>", "#n/a", "#value!", "#ref!", "#div/0!"}


@dataclass(frozen=True)
class Outcomes:
    """What was true and what was predicted for every row: class positions, or numbers in a regression."""

    classes: list[Any] | None
    truth: np.ndarray | None
    predicted: np.ndarray | None = None
    logits: np.ndarray | None = None
    """(rows, classes), where there are scores. Two classes have the log-odds against and for the second."""

    def at(self, rows: np.ndarray) -> Outcomes:
        parts = (self.truth, self.predicted, self.logits)
        return Outcomes(self.classes, *(None if part is None else part[rows] for part in parts))

    @cached_property
    def _log_total(self) -> np.ndarray:
        assert self.logits is not None
        top = self.logits.max(1)
        return top + np.log(np.exp(self.logits - top[:, None], dtype=float).sum(1))

    def probability(self, position: int | np.ndarray | tuple[int, ...]) -> np.ndarray:
        """Each row's probability of that class, or of any in a tuple."""
        assert self.logits is not None
        if isinstance(position, tuple):
            return np.sum([self.probability(each) for each in position], axis=0)
        chosen = self.logits[np.arange(len(self.logits)), position].astype(float)
        two = self.logits.shape[1] == 2
        return special.expit(chosen) if two else np.exp(chosen - self._log_total)

    def score(self, *positions: int) -> np.ndarray:
        """A number that orders the rows by their probability of any of those classes."""
        assert self.logits is not None
        return np.logaddexp.reduce(self.logits[:, positions], axis=1) - (
            0 if self.logits.shape[1] == 2 else self._log_total
        )


def decide(logits: Any, threshold: float) -> Any:
    """The predicted class for each row of an array or a tensor."""
    if logits.shape[-1] != 2:
        return logits.argmax(-1)
    return 1 * (logits[..., 1] >= float(special.logit(threshold)))


def deployed_threshold(outcomes: Outcomes, threshold: float) -> float | None:
    """A threshold that gives the predictions between two classes: the given one, or an estimator's own. Else None."""
    if outcomes.logits is None or outcomes.logits.shape[1] != 2 or outcomes.predicted is None:
        return None
    if np.array_equal(decide(outcomes.logits, threshold), outcomes.predicted):
        return threshold
    chances, chosen = outcomes.probability(1), outcomes.predicted == 1
    below, above = chances[~chosen].max(initial=0), chances[chosen].min(initial=1)
    return float(below + above) / 2 if below < above else None


def favorable_positions(given: Any, classes: Sequence[Any] | None) -> tuple[int, ...] | None:
    """Where the one or several classes of `favorable_label` stand."""
    if given is None or not classes:
        return None
    labels = list(given) if pd.api.types.is_list_like(given) else [given]
    found = tuple(sorted({position_of(label, classes, "favorable_label") for label in labels}))
    if not found or (len(found) == len(classes) > 1):
        raise InputError(f"`favorable_label` must name some of the classes {listing(classes)}, but not all or none.")
    return found


def position_of(label: Any, known: Sequence[Any], what: str) -> int:
    """Where a label given in the options stands."""
    (position,) = positions_among([label], known)
    if position is None:
        raise unknown(what, label, known)
    return position


def check_filled(labels: Sequence[Any], what: str) -> None:
    """Refuses the words that people and spreadsheets write for a missing value."""
    words = _NO_VALUE - {"-"} if "+" in labels else _NO_VALUE
    if blanks := [label for label in labels if folded(label) in words]:
        raise InputError(
            f"{what} hold {listing(blanks)}, which stands for a missing value. Fill in or drop those rows, or list it "
            "in `classes` if it is a class."
        )


def encode(values: np.ndarray, classes: Sequence[Any], what: str) -> np.ndarray:
    """Each value's position among the classes."""
    if values.shape[1:] == (len(classes),) and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
        return values.argmax(1)
    if values.ndim != 1:
        raise InputError(f"{what} have shape {values.shape}. Give one label for each row, or set task='multilabel'.")
    numbered = values.dtype.kind == "i" and all(type(label) is int and label == n for n, label in enumerate(classes))
    if numbered and values.min(initial=0) >= 0 and values.max(initial=0) < len(classes):
        return values.astype(np.intp)
    codes, present = pd.factorize(values)
    # Which of a model's numbered outputs means "yes" is for the user to say.
    places = positions_among(present.tolist(), classes, by_value=any(type(label) is not int for label in classes))
    strangers = [label for label, place in zip(present.tolist(), places) if place is None]
    if strangers:
        check_filled(strangers, what)
        near = [f"{name!r} for {label!r}" for label in strangers[:3] if (name := nearest(label, classes))]
        raise InputError(
            f"{what} hold {listing(strangers)}, outside the {len(classes)} classes {listing(classes)}. Set `classes` "
            "to the labels in the order of the model's outputs" + f", or write {' and '.join(near)}" * bool(near) + "."
        )
    return np.array(places)[codes]


def chosen_output(width: int, options: Options) -> int | None:
    """The one finding or regression output that `target` picks, or None in plain classification."""
    if options.task == "classification":
        return None
    unset = isinstance(options.target, str) and options.target in ("predicted", "label")
    if width == 1 and unset:
        return 0
    if unset or np.ndim(options.target):
        raise InputError(f"This {options.task} task has {width} outputs. Pick one with `target`, as in target=0.")
    if options.classes and len(options.classes) != width:
        raise InputError(f"`classes` has {len(options.classes)} entries, but there are {width} outputs.")
    if options.classes and isinstance(options.target, int) and options.target not in options.classes:
        return position_of(options.target, range(width), "target")
    return position_of(options.target, options.classes or range(width), "target")


def one_column(values: np.ndarray, options: Options) -> np.ndarray:
    """The column that `target` picks, where each row has several findings or outputs."""
    column = chosen_output(values.shape[1], options) if values.ndim == 2 else None
    return values if column is None else values[:, column]


def numbers(values: np.ndarray, what: str) -> np.ndarray:
    if values.dtype.kind not in "biuf" or values.ndim != 1:
        words = pd.unique(values[pd.isna(pd.to_numeric(values, errors="coerce"))]) if values.ndim == 1 else []
        held = f", but hold {listing(words, 5)}" if len(words) else ""
        raise InputError(f"{what} of a regression must be one number for each row{held}.")
    return values.astype(float)


def holds_scores(predictions: np.ndarray, labels: Sequence[Any]) -> bool:
    """Whether stored predictions are scores, and not labels."""
    if predictions.ndim > 1 or predictions.dtype.kind != "f":
        return predictions.ndim > 1
    return bool((predictions != predictions.round()).any() and not set(pd.unique(predictions)) <= set(labels))


def from_scores(scores: np.ndarray) -> np.ndarray:
    """Stored scores as logits. One column is the second class's probability; several are probabilities or logits."""
    scores = scores.astype(float)
    probabilities = scores.min() >= 0 and scores.max() <= 1
    if scores.ndim == 1:
        if not probabilities:
            raise InputError(
                "The predictions are neither labels nor probabilities. Give one of those, or set task='regression'."
            )
        odds = special.logit(scores)
    else:
        if probabilities and np.allclose(scores.sum(1), 1, atol=1e-2):
            scores = np.log(scores.clip(min=1e-300))
        if scores.shape[1] > 2:
            return scores
        odds = scores[:, 1] - scores[:, 0]
    return np.stack([-odds, odds], axis=1).clip(-750, 750)
