"""Leaves the caller's random generators and torch's switches as they were."""

import ctypes
import platform
import random
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

# The generators and switches belong to the process, so evaluations in threads take turns.
_TURN = threading.RLock()
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


@contextmanager
def kept_generators(gpus: int = 0) -> Iterator[None]:
    """Restores the global generators of Python, NumPy and torch, and of so many GPUs, on the way out."""
    with _TURN, torch.random.fork_rng(range(gpus), device_type="cuda"):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def isolated() -> Iterator[None]:
    """The engine's surroundings: full float32 on a GPU, gradients only where asked for, and a quiet Captum."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    with kept_generators(gpus), warnings.catch_warnings(), torch.inference_mode(False), torch.no_grad():
        warnings.filterwarnings("ignore", r"Setting (forward, )?backward hooks|Input Tensor \d+ did not already")
        with _without_tf32(), _keeping_memory():
            yield


@contextmanager
def _without_tf32() -> Iterator[None]:
    """cuDNN rounds to 10 bits by default. torch has an old and a new switch for that, which must agree."""
    cudnn: Any = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.allow_tf32 = before == ("tf32", "tf32")
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before


@contextmanager
def _keeping_memory() -> Iterator[None]:
    """glibc gives each pass's memory back to the system, and getting it again can take as long as the pass.

    Afterwards its limits are those to which it would have risen by itself.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 2**25)
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    mallopt(_M_MMAP_MAX, 0)
    try:
        yield
    finally:
        mallopt(_M_TRIM_THRESHOLD, 2**26)
        mallopt(_M_MMAP_MAX, 2**16)


def seed_globals(seed: int) -> None:
    """Seeds the global generators, for code that knows no others. Call it inside `isolated`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def next_draws(device: torch.device) -> tuple[float, ...]:
    """A number from each global generator."""
    return random.random(), np.random.random(), float(torch.rand(())), float(torch.rand((), device=device))
