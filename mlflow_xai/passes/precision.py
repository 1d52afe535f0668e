"""The `precision` option, for the passes that rounding does not spoil."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mlflow_xai.core.errors import InputError, Need, first_line
from mlflow_xai.core.isolation import float32_precision
from mlflow_xai.predictors.model import Model


@contextmanager
def lowered(precision: str, model: Model) -> Iterator[None]:
    """Passes in here run at that precision, if the model is a torch module with weights of its own."""
    if precision == "float32" or model.lacks(Need.WEIGHTS):
        yield
    elif precision == "tf32":
        with float32_precision("tf32"):
            yield
    else:
        try:
            with torch.autocast(model.reader.device.type, getattr(torch, precision)):
                yield
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"The model does not run in {precision} ({first_line(error)}). Leave `precision` out."
            ) from error
