"""A stand-in for a GPU. Its tensors stay on the CPU, but say "cuda" and follow CUDA's rules on what may meet what.

It cannot show that CUDA's kernels work, nor anything of memory or speed.
"""

import contextlib
import traceback
import weakref
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from mlflow_xai.predictors.pytorch import exported
from mlflow_xai.predictors.pytorch.network import Network

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
STORAGES = weakref.WeakSet()  # they outlive a test in the engine's caches
ACROSS = {"copy_", "type_as", "expand_as", "view_as", "reshape_as", "_has_compatible_shallow_copy_type", "__set__"}
TO_THE_HOST = {"cpu", "item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "equal"}


class Misplaced(BaseException):
    """Not an Exception, so that no fallback hides it."""


def names_cuda(value):
    return isinstance(value, torch.device | str) and str(value).startswith("cuda")


def inside_transformers():
    """Its models look at their attention mask on the host."""
    return any(frame.f_globals["__name__"].startswith("transformers.") for frame, _ in traceback.walk_stack(None))


class Pretend(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.in_a_pass = self.paused = False

    def holds(self, tensor):
        return tensor.untyped_storage() in STORAGES

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        if self.paused or name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        there = any(map(self.holds, tensors))
        if name == "__get__":
            told = {"device": CUDA, "is_cpu": False, "is_cuda": True} if there else {}
            return told[key] if (key := func.__self__.__name__) in told else func(*args)
        if there:
            self.check(name, tensors)
        if name in ("to", "type_as"):
            there = self.holds(tensors[-1])
        if any(isinstance(leaf, torch.device) or (name == "to" and isinstance(leaf, str)) for leaf in leaves):
            there = any(map(names_cuda, leaves))
        there = name != "cpu" and (there or names_cuda(kwargs.get("device")))
        if any(map(names_cuda, leaves)):
            args, kwargs = tree_map(lambda leaf: CPU if names_cuda(leaf) else leaf, (args, kwargs))
        found = func(*args, **kwargs)
        if name in ("to", "type_as", "cpu", "as_tensor") and (not tensors or self.holds(tensors[0]) != there):
            found = found.clone()
        if there and name not in ACROSS - {"type_as"}:
            STORAGES.update(leaf.untyped_storage() for leaf in tree_leaves(found) if torch.is_tensor(leaf))
        return found

    def check(self, name, tensors):
        here = [tensor for tensor in tensors if not self.holds(tensor) and tensor.ndim]
        if name in ("__getitem__", "__setitem__") and self.holds(tensors[0]):
            here = []  # indices and assigned values may come from the host
        if name in ("numpy", "__array__") or (here and name not in ACROSS | {"to"}):
            raise Misplaced(f"{name} cannot take these tensors, of which some are on the GPU")
        if self.in_a_pass and name in TO_THE_HOST and not inside_transformers():
            raise Misplaced(f"{name} waits for the GPU inside a pass")

    def during(self, function, flag):
        def run(*args, **kwargs):
            with mock.patch.object(self, flag, True):
                return function(*args, **kwargs)

        return run


@contextlib.contextmanager
def pretended_gpu():
    with (
        Pretend() as mode,
        mock.patch("torch.cuda.mem_get_info", return_value=(2**30, 2**30)),
        mock.patch("torch.nn.RNNBase.flatten_parameters"),
        mock.patch.object(exported, "export", mode.during(exported.export, "paused")),
        mock.patch.object(Network, "one_pass", mode.during(Network.one_pass, "in_a_pass")),
    ):
        yield
