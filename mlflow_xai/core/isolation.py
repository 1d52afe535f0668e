"""The engine's surroundings: its device, and random generators and switches apart from the caller's."""

import random
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import numpy as np
import torch

from mlflow_xai.core.errors import InputError, first_line

# The generators and switches belong to the process, so evaluations in threads take turns.
_TURN = threading.RLock()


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
    """Full float32, gradients only where asked for, and a quiet Captum."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    on_gpu = torch.autocast("cuda", enabled=False) if gpus else nullcontext()
    with kept_generators(gpus), warnings.catch_warnings(), torch.inference_mode(False), torch.no_grad():
        warnings.filterwarnings("ignore", r"Setting (forward, )?backward hooks|Input Tensor \d+ did not already")
        with float32_precision("ieee"), _without_autologging(), torch.autocast("cpu", enabled=False), on_gpu:
            yield


@contextmanager
def float32_precision(precision: Literal["ieee", "tf32"]) -> Iterator[None]:
    """Whether a GPU may round float32 to 10 bits, as cuDNN does by default. torch's old and new switches must agree."""
    backends: Any = torch.backends
    cudnn, matmul = backends.cudnn, backends.cuda.matmul
    switches = cudnn.conv, cudnn.rnn, matmul, backends.mkldnn.matmul
    before = [switch.fp32_precision for switch in switches]
    cudnn.allow_tf32 = matmul.allow_tf32 = precision == "tf32"
    backends.mkldnn.matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.allow_tf32 = before[:2] == ["tf32", "tf32"]
        torch.set_float32_matmul_precision(
            "medium" if before[3] == "bf16" else "high" if before[2] == "tf32" else "highest"
        )
        for switch, setting in zip(switches, before):
            switch.fp32_precision = setting


def _without_autologging() -> AbstractContextManager[None]:
    """Captum's surrogate models are scikit-learn's, and MLflow would log a run for each."""
    autologging = sys.modules.get("mlflow.utils.autologging_utils")
    return autologging.disable_autologging() if autologging else nullcontext()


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


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        return torch.zeros(1, dtype=torch.float64, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"device={name!r} cannot be used ({first_line(error)}). Choose 'cpu' or a CUDA GPU.") from None
