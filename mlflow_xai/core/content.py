"""A digest of all that an object holds and runs, which is the same in every process."""

import functools
import hashlib
import inspect
import sys
import sysconfig
import types
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PLAIN = (type(None), int, float, complex, str, bytes, torch.dtype, torch.device, torch.qscheme)


def content_digest(value: Any) -> str:
    """Pickles would not do: they depend on which strings happen to be shared, and leave out the code of classes."""
    digest, waiting = hashlib.sha256(), [value]
    seen: dict[int, tuple[int, Any]] = {}
    while waiting:
        item = waiting.pop()
        digest.update(type(item).__name__.encode())
        if isinstance(item, bytes | memoryview):
            digest.update(item)
        elif isinstance(item, _PLAIN):
            digest.update(repr(item).encode(errors="replace"))
        elif id(item) in seen and not isinstance(item, tuple):
            digest.update(str(seen[id(item)][0]).encode())
        else:
            if not isinstance(item, tuple):  # equal tuples are shared by chance
                seen[id(item)] = len(seen), item
            parts = list(_parts(item))
            waiting += [len(parts), *parts]
    return digest.hexdigest()[:32]


def _parts(item: Any) -> Iterator[Any]:
    if isinstance(item, torch.Tensor):
        values = item.detach().cpu().dequantize() if item.is_quantized else item.detach().cpu().to_dense()
        yield from (item.dtype, tuple(item.shape), values.contiguous().flatten().view(torch.uint8).numpy().data)
    elif isinstance(item, np.ndarray):
        yield from (str(item.dtype), item.shape, item.tolist() if item.dtype.hasobject else item.tobytes())
    elif type(item) in (list, tuple):
        yield from item
    elif type(item) in (dict, types.MappingProxyType):
        yield from item.items()
    elif isinstance(item, set | frozenset):
        yield from sorted(map(content_digest, item))
    elif isinstance(item, types.CodeType):
        yield from (item.co_code, item.co_consts, item.co_names)
    elif isinstance(item, type | types.ModuleType | types.FunctionType):
        yield from _code(item)
    elif isinstance(item, staticmethod | classmethod | property | functools.cached_property):
        yield from (getattr(item, name, None) for name in ("__func__", "fget", "func"))
    elif type(item).__module__ in ("_thread", "_io", "logging", "weakref", "torch._ops"):
        yield str(item) if type(item).__module__ == "torch._ops" else None
    else:
        try:
            reduced = item.__reduce_ex__(4)
        except Exception:  # any object's own code; one that cannot be written down is never taken for another
            reduced = uuid.uuid4().hex
        parts = [reduced] if isinstance(reduced, str) else reduced
        yield from (list(part) if isinstance(part, Iterator) else part for part in parts)


def _code(item: Any) -> Iterator[Any]:
    """An installed library's code by its name and version, and the user's own with all that it refers to."""
    home = item if inspect.ismodule(item) else inspect.getmodule(item)
    name, file = getattr(home, "__name__", ""), getattr(home, "__file__", None)
    yield getattr(item, "__qualname__", name)
    if inspect.isfunction(item):
        yield from (item.__defaults__, item.__kwdefaults__)
        yield from (cell.cell_contents for cell in item.__closure__ or () if cell != types.CellType())
    if name and name != "__main__" and (file is None or file.startswith(_INSTALLED) or name.startswith("mlflow_xai")):
        yield from (name, str(getattr(sys.modules.get(name.partition(".")[0]), "__version__", "")))
    elif inspect.isfunction(item):
        yield item.__code__
        yield {name: item.__globals__[name] for name in _names(item.__code__) if name in item.__globals__}
    else:
        yield getattr(item, "__bases__", ())
        hidden = ("__dict__", "__weakref__", "__builtins__", "__spec__", "__loader__", "__slotnames__", "_abc_impl")
        yield {name: value for name, value in vars(item).items() if name not in hidden and "annotat" not in name}


def _names(code: types.CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if inspect.iscode(constant) for name in _names(constant))
    return [*code.co_names, *inner]
