"""The options as they are stored: with no value for each row, and no name of a withheld group."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from mlflow_xai.core.results import Row, digest
from mlflow_xai.data.samples import Samples
from mlflow_xai.fairness.attributes import Attribute
from mlflow_xai.fairness.withholding import FEWEST_ROWS, WITHHELD
from mlflow_xai.inputs.background import given_rows
from mlflow_xai.inputs.reader import Reader


def _background(given: Any, reader: Reader | None) -> Any:
    """A number or a file's name stays as it is."""
    if isinstance(given, int | str | os.PathLike | None):
        return given
    return f"sha256:{given_rows(given, reader.features.columns if reader else []).digest()[:32]}"


def redacted(options: Row, samples: Samples, attributes: list[Attribute], reader: Reader | None) -> Row:
    shapes = [part.given for part in reader.features.inputs] if reader else [()]

    def for_each_row(given: Any, axes: int) -> bool:
        """Whether it has more than one sample's axes, and the first of them runs over the rows."""
        inner = given
        for _ in range(axes + 1):
            if not (isinstance(inner, list | tuple) or getattr(inner, "ndim", 0) > 0) or not len(inner):
                return False
            inner = next(iter(inner))
        return len(given) == samples.size > 1

    def baseline(given: Any) -> Any:
        if isinstance(given, Mapping):
            rows = any(for_each_row(values, 0) for values in given.values())
        elif len(shapes) > 1 and isinstance(given, list | tuple):
            rows = any(for_each_row(part, len(shape)) for part, shape in zip(given, shapes))
        else:
            rows = for_each_row(given, len(shapes[0]))
        return digest(given) if rows else given

    explainers = {
        label: given | {"baseline": baseline(given["baseline"])}
        for label, given in options["explainers"].items()
        if isinstance(given, dict) and "baseline" in given
    }
    counted = np.True_ if samples.weights is None else samples.weights > 0
    withheld = {
        attribute.name: WITHHELD
        for attribute in attributes
        if attribute.name in options["privileged"]
        and np.count_nonzero((attribute.codes == attribute.privileged) & counted) < FEWEST_ROWS
    }
    return options | {
        "baseline": baseline(options["baseline"]),
        "background": _background(options["background"], reader),
        "target": digest(options["target"]) if for_each_row(options["target"], 0) else options["target"],
        "explainers": options["explainers"] | explainers,
        "privileged": options["privileged"] | withheld,
    }
