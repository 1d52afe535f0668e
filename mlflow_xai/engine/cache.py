"""Finished batches on disk, under a fingerprint of all that their scores depend on."""

import contextlib
import hashlib
import inspect
import json
import logging
import os
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from mlflow_xai.core.errors import InputError, first_line
from mlflow_xai.core.results import Picture, plain
from mlflow_xai.engine.job import Done, Job
from mlflow_xai.engine.plan import trial

_logger = logging.getLogger("mlflow_xai")
HARMLESS = {
    "accept",
    "batch_size",
    "device",
    "progress",
    "metric_prefix",
    "step",
    "time_budget",
    "cache_dir",
    "workers",
    "ray_address",
}
"""The options that change no score."""


class Cache:
    def __init__(self, root: Path, job: Job, data_digest: str) -> None:
        self.folder = root / fingerprint(job, data_digest)
        self._warned = False
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"`cache_dir` cannot be used ({first_line(error)}). Give a writable folder.") from error

    def __iter__(self) -> Iterator[Done]:
        for path in sorted(self.folder.glob("*.npz")):
            try:
                with np.load(path, allow_pickle=False) as archive:
                    arrays = {
                        tuple(key): archive[f"arr_{place}"] for place, key in enumerate(json.loads(archive["keys"][()]))
                    }
            except OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile:
                continue  # a damaged file is work that is not done
            yield _from_arrays(arrays)

    def add(self, done: Done) -> None:
        """The file appears whole or not at all, whenever the process dies."""
        arrays, unfinished = _as_arrays(done), self.folder / f"{uuid.uuid4().hex}.part"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)  # it may have been deleted since
            with unfinished.open("wb") as file:
                np.savez(file, *arrays.values(), keys=json.dumps(list(arrays)))
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(self.folder / f"{done.phase}-{done.rows[0]}-{len(done.rows)}.npz")
        except OSError as error:
            if not self._warned:
                _logger.warning("The run goes on, but `cache_dir` cannot keep its work (%s).", first_line(error))
            self._warned = True


def _as_arrays(done: Done) -> dict[tuple[Any, ...], np.ndarray]:
    arrays: dict[tuple[Any, ...], np.ndarray] = {("rows", done.phase): done.rows}
    arrays |= {("values", *key): values for key, values in done.values.items()}
    arrays |= {("totals", *key): values for key, values in done.totals.items()}
    for row, pictures in done.pictures.items():
        for picture in pictures:
            where = ("picture", row, id(picture))
            arrays |= {(*where, "inputs"): picture.inputs, (*where, "labels"): np.array(picture.labels, dtype=str)}
            arrays |= {(*where, "map", label): values for label, values in picture.maps.items()}
            arrays |= {} if picture.mask is None else {(*where, "mask"): picture.mask}
    return arrays


def _from_arrays(arrays: dict[tuple[Any, ...], np.ndarray]) -> Done:
    (_, phase), rows = next(iter(arrays.items()))
    done = Done(phase, rows)
    for (kind, *key), values in arrays.items():
        if kind in ("values", "totals"):
            getattr(done, kind)[tuple(key)] = values
        elif kind == "picture" and key[2] == "inputs":
            where = (kind, *key[:2])
            maps = {name[4]: found for name, found in arrays.items() if name[:4] == (*where, "map")}
            picture = Picture(values, maps, arrays.get((*where, "mask")), arrays[*where, "labels"].tolist())
            done.pictures.setdefault(key[0], []).append(picture)
    return done


def fingerprint(job: Job, data_digest: str) -> str:
    """Covers the data, the options, the model's weights and code, users' own functions, and this package's code."""
    digest = hashlib.sha256()

    def add(*values: Any) -> None:
        for value in values:
            if isinstance(value, torch.Tensor):
                digest.update(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
            else:
                digest.update(value if isinstance(value, bytes) else json.dumps(plain(value)).encode())

    plan, model = job.plan, job.subject.model
    add(data_digest, torch.__version__, {k: v for k, v in job.options if k not in HARMLESS}, plan.tasks)
    add(*(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))))
    if model is not None:
        module = model.plain.module
        add(repr(module), model.probe, model.plain(model.probe), *module.parameters(), *module.buffers())
        for part in module.modules():
            add([(k, v) for k, v in vars(part).items() if isinstance(v, int | float | str | tuple)])
            add(*(value for value in vars(part).values() if isinstance(value, torch.Tensor)))
        add(sorted(_source(kind) for kind in {type(part) for part in module.modules()}))
    own = [metric.function for metric in plan.metrics.values() if not metric.builtin]
    for explainer in plan.explainers.values():
        if explainer.method.declaring:
            own.append(explainer.method.declaring)
            add(explainer(trial(job.subject, job.options.seed)))
    for function in own:
        add(_source(function), _pickled(function))
    return digest.hexdigest()[:32]


def _source(code: Any) -> str:
    with contextlib.suppress(OSError, TypeError):
        own = not code.__module__.startswith("torch.")
        return inspect.getsource(inspect.getmodule(code) or code if own and code.__module__ != "__main__" else code)
    return repr(getattr(code, "__qualname__", type(code)))


def _pickled(function: Any) -> bytes:
    """The function with the values that it closes over. One that cannot be written down is never taken for another."""
    try:
        return cloudpickle.dumps(function)
    except TypeError, ValueError, RuntimeError:
        return uuid.uuid4().bytes
