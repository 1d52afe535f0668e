"""The classes, each row's label and stored prediction, and the class that is explained."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, listing
from mlflow_xai.data.names import check_spellings, folded, positions_among, tidy
from mlflow_xai.data.outcomes import (
    Outcomes,
    check_filled,
    decide,
    encode,
    from_scores,
    holds_scores,
    numbers,
    one_column,
    position_of,
)
from mlflow_xai.data.samples import Samples
from mlflow_xai.data.sources import by_name


def suggested_width(samples: Samples, options: Options) -> int | None:
    """How many outputs the labels suggest that the model has."""
    if options.classes or samples.targets is None:
        return len(options.classes) if options.classes else None
    if samples.targets.ndim == 2 or options.task != "classification":
        return samples.targets[0].size
    whole = samples.targets.dtype.kind in "biuf"
    return max(2, int(samples.targets.max()) + 1 if whole else len(_distinct(samples.targets)))


def _distinct(labels: np.ndarray) -> list[Any]:
    found = pd.unique(labels).tolist()
    return found if labels.dtype.kind in "biuf" else list(dict.fromkeys(map(tidy, found)))


def labelled(samples: Samples, options: Options, width: int | None, named: list[Any] | None = None) -> Outcomes:
    """The classes and the labels, with the stored predictions if there are any.

    `width` is the model's number of classes, and `named` its own names for them.
    """
    headers = samples.headers
    order = options.classes or named or headers.get("targets") or headers.get("predictions") or []
    targets, stored = (
        values if values is None or values.ndim == 1 else values[:, by_name(headers.get(part, []), order)]
        for part, values in (("targets", samples.targets), ("predictions", samples.predictions))
    )
    named = named or (order if width is None and stored is not None and stored.ndim == 2 else None)
    if options.task != "classification":
        targets, stored = (None if values is None else one_column(values, options) for values in (targets, stored))
    if options.task == "regression":
        return Outcomes(None, *(None if v is None else numbers(v, "The values") for v in (targets, stored)))
    present = [] if targets is None or targets.ndim > 1 else _distinct(targets)
    scored = stored is not None and holds_scores(stored, options.classes or present)
    guessed = [] if stored is None or scored else _distinct(stored)
    if not (options.classes or named):
        for what, found in (("The labels", present), ("The predictions", guessed)):
            check_filled(found, what)
            check_spellings(found, what, "If they are different classes, list all classes in `classes`.")
    if stored is not None and scored:
        width = width or (2 if stored.ndim == 1 else stored.shape[1])
    elif present and guessed and not (options.classes or width):
        _check_vocabulary(present, guessed)
        check_spellings(present + guessed, "The labels and predictions", "Or list all classes in `classes`.")
    present = list(dict.fromkeys(present + guessed))
    classes = [0, 1] if options.task == "multilabel" else options.classes or _classes(present, width, named, targets)
    if len(set(map(str, classes))) != len(classes) or len(classes) != (width or len(classes)):
        raise InputError(
            f"`classes` is {listing(classes)}, but must name each of the {width or len(classes)} classes once."
        )
    if options.threshold != 0.5 and len(classes) != 2:
        raise InputError(f"`threshold` is for two classes, and there are {len(classes)}. Leave it out.")
    outcomes = Outcomes(classes, None if targets is None else encode(targets, classes, "The labels"))
    if stored is None:
        return outcomes
    if not scored:
        return replace(outcomes, predicted=encode(stored, classes, "The predictions"))
    logits = from_scores(stored)
    if logits.shape[1] != len(classes):
        raise InputError(f"The predictions are scores for {logits.shape[1]} classes, but there are {len(classes)}.")
    return with_logits(outcomes, logits, options)


def _check_vocabulary(labels: list[Any], guessed: list[Any]) -> None:
    """Predictions in other words than the labels would never be the favourable one, which looks like perfect parity."""
    both = {*labels, *guessed}
    a_rare_class = set(labels) <= set(guessed) and len(labels) != 2 and len(both) <= 2 * len(labels)
    if len(both) > len(labels) and both != {0, 1} and not a_rare_class:
        raise InputError(
            f"The predictions hold {listing(value for value in guessed if value not in labels)}, but the labels hold "
            f"{listing(labels)}. Write both alike, give scores from 0 to 1, or list all classes in `classes`."
        )


def _classes(present: list[Any], width: int | None, named: list[Any] | None, targets: np.ndarray | None) -> list[Any]:
    if named and present:
        are_positions = None not in positions_among(present, range(len(named)), by_value=False)
        in_words = any(isinstance(label, str) for label in present) and not are_positions
        if in_words or set(map(folded, present)) <= set(map(folded, named)):
            counts = Counter(named)  # ImageNet has two classes called "crane"
            return [name if counts[name] == 1 else f"{name} ({place})" for place, name in enumerate(named)]
    if targets is not None and targets.ndim == 2:
        width = width or targets.shape[1]
    if width or set(present) <= {0, 1}:
        return list(range(width or 2))
    if any(isinstance(label, float) and not label.is_integer() for label in present) and len(present) > 20:
        raise InputError("The labels are not classes. For numbers, set task='regression' or model_type='regressor'.")
    return sorted(present, key=lambda label: (isinstance(label, str), label))


def with_logits(outcomes: Outcomes, scores: np.ndarray, options: Options) -> Outcomes:
    if not np.isfinite(scores.max(1)).all():
        rows = np.flatnonzero(~np.isfinite(scores.max(1)))
        raise InputError(f"The model's output is NaN or infinite for {len(rows)} rows. Check the scale of its inputs.")
    if outcomes.classes is None:
        return replace(outcomes, predicted=scores[:, 0].astype(float))
    return replace(outcomes, predicted=decide(scores, options.threshold), logits=scores)


def explained_classes(outcomes: Outcomes, options: Options, size: int) -> np.ndarray | None:
    """The class that is explained in each row, or None for the predicted one."""
    target = options.target
    if outcomes.classes is None:
        return np.zeros(size, dtype=np.int64)
    if options.task == "multilabel" or (isinstance(target, str) and target == "predicted"):
        return None
    if isinstance(target, str) and target == "label":
        if outcomes.truth is None:
            raise InputError("target='label' needs labels. Give `targets`.")
        return outcomes.truth
    given = np.asarray(target.cpu() if hasattr(target, "cpu") else target)
    if given.ndim == 0:
        return np.full(size, position_of(given.item(), outcomes.classes, "target class"))
    if given.shape != (size,):
        raise InputError(f"`target` has shape {given.shape}. Give one class, or one for each of the {size} rows.")
    return encode(given, outcomes.classes, "The classes in `target`")
