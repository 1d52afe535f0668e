"""Refuses logged models that this Python or this torch cannot run, before any of their code does."""

import gc
import pickletools
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import mlflow

from mlflow_xai.core.errors import InputError, foreign_bytecode


@contextmanager
def loading(uri: str, flavours: Mapping[str, Any]) -> Iterator[None]:
    """Surrounds the loading of the model at that URI. Unpickling a model already runs some of its methods."""
    version = _other_python(flavours)
    if version and any(map(_holds_bytecode, Path(mlflow.artifacts.download_artifacts(uri)).rglob("*"))):
        raise foreign_bytecode(f"Python {version}")
    try:
        yield
    except RuntimeError as error:
        if "TorchScript" not in str(error):
            raise
        raise InputError(
            f"The model at {uri!r} was logged as TorchScript, which torch no longer loads. With torch 2.13, save its "
            "state_dict(). Load that into the model's class here, and log it anew with "
            "mlflow.pytorch.log_model(model.eval(), input_example=rows[:2])."
        ) from None


def check_loaded(pyfunc: Any) -> None:
    """The same check of a pyfunc that is loaded already, and no longer knows its files."""
    version = _other_python(getattr(getattr(pyfunc, "metadata", None), "flavors", {}))
    if version and any(map(_was_unpickled, _own_functions(pyfunc))):
        raise foreign_bytecode(f"Python {version}")


def _other_python(flavours: Mapping[str, Any]) -> str | None:
    """The Python that logged the model, if its bytecode is not this one's."""
    version = str(flavours.get("python_function", {}).get("python_version", ""))
    return version if version and version.split(".")[:2] != list(map(str, sys.version_info[:2])) else None


def _holds_bytecode(path: Path) -> bool:
    """Whether the file is a pickle in which cloudpickle has stored a function by value."""
    if path.suffix not in (".pkl", ".pth", ".pt") or not path.is_file():
        return False
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            pickles = [archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")]
    else:
        pickles = [path.read_bytes()]
    suspects = (content for content in pickles if b"CodeType" in content)
    return any(argument == "CodeType" for content in suspects for _, argument, _ in pickletools.genops(content))


def _own_functions(root: Any) -> Iterator[FunctionType]:
    """The functions that an object holds, other than through a module or a class that can be imported."""
    waiting, seen = [root], set()
    while waiting:
        item = waiting.pop()
        if id(item) in seen or isinstance(item, ModuleType) or (isinstance(item, type) and _importable(item)):
            continue
        seen.add(id(item))
        if isinstance(item, FunctionType):
            yield item
        else:
            waiting += gc.get_referents(item)


def _importable(kind: type) -> bool:
    return getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind


def _was_unpickled(function: FunctionType) -> bool:
    """cloudpickle gives a function globals that have its module's name, but are not that module's."""
    names = function.__globals__
    return "__package__" in names and getattr(sys.modules.get(names.get("__name__", "")), "__dict__", None) is not names
