"""Logged models, and the PyTorch module inside what MLflow hands over. Nothing here imports torch."""

import inspect
import sys
from contextlib import nullcontext
from typing import Any

import mlflow

from mlflow_xai.core.errors import InputError
from mlflow_xai.tracking import compatibility, store


def load(uri: str) -> tuple[Any, str | None]:
    """The model at a URI, and its id in the store that logged it, which need not be ours."""
    stored = store.using() if uri.startswith(("models:", "runs:")) else nullcontext()
    with stored, store.refusing(f"There is no model at {uri!r}", "Check it and the tracking URI."):
        info = mlflow.models.Model.load(uri)
    # A pt2 model of several inputs has no pyfunc flavour.
    flavour = mlflow.pyfunc if "python_function" in info.flavors else mlflow.pytorch
    problem = f"The model at {uri!r} cannot be loaded"
    remedy = "Check its files, and install the packages in its requirements.txt."
    with store.refusing(problem, remedy, patient=True), compatibility.loading(uri, info.flavors):
        return flavour.load_model(uri), info.model_id


def unwrap(model: Any) -> Any:
    """The module or Hugging Face pipeline inside a pyfunc. Any other model comes back as it is."""
    compatibility.check_loaded(model)
    flavours = getattr(getattr(model, "metadata", None), "flavors", {})
    if "pytorch" in flavours or "transformers" in flavours:
        try:
            return model.get_raw_model()
        except NotImplementedError:
            raise InputError("A model in another process cannot be explained. Use env_manager='local'.") from None
    # MLflow wraps a callable, as a module is, in a model whose `predict` closes over it.
    predict = getattr(getattr(model, "python_model", None), "predict", None)
    return inspect.getclosurevars(inspect.unwrap(predict)).nonlocals.get("fn", model) if predict else model


def is_pytorch(model: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and any(
        isinstance(found, torch.nn.Module) for found in (model, getattr(model, "model", None))
    )


def signature_columns(model: Any) -> list[str]:
    """The columns that a pyfunc's signature names, in its order."""
    schema = model.metadata.get_input_schema() if hasattr(model, "get_raw_model") else None
    return list(map(str, schema.input_names())) if schema and schema.has_input_names() else []
