"""Finished batches on disk, under a fingerprint of all that their scores depend on."""

import json
import logging
import os
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mlflow_xai.core.content import content_digest
from mlflow_xai.core.errors import InputError, first_line
from mlflow_xai.core.picture import Picture
from mlflow_xai.engine.job import FinishedBatch, Job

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

    def __iter__(self) -> Iterator[FinishedBatch]:
        for path in sorted(self.folder.glob("*.npz")):
            try:
                with np.load(path, allow_pickle=False) as archive:
                    arrays = {
                        tuple(key): archive[f"arr_{place}"] for place, key in enumerate(json.loads(archive["keys"][()]))
                    }
            except OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile:
                continue  # a damaged file is work that is not done
            yield _from_arrays(arrays)

    def add(self, done: FinishedBatch) -> None:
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


def _as_arrays(done: FinishedBatch) -> dict[tuple[Any, ...], np.ndarray]:
    arrays: dict[tuple[Any, ...], np.ndarray] = {("rows", done.phase): done.rows}
    arrays |= {("values", *key): values for key, values in done.values.items()}
    arrays |= {("totals", *key): values for key, values in done.totals.items()}
    for row, pictures in done.pictures.items():
        for picture in pictures:
            where = ("picture", row, id(picture))
            arrays[*where, "style"] = np.array(picture.style)
            arrays |= {(*where, "inputs"): picture.inputs, (*where, "labels"): np.array(picture.labels, dtype=str)}
            arrays |= {(*where, "map", label): values for label, values in picture.maps.items()}
            arrays |= {} if picture.mask is None else {(*where, "mask"): picture.mask}
    return arrays


def _from_arrays(arrays: dict[tuple[Any, ...], np.ndarray]) -> FinishedBatch:
    (_, phase), rows = next(iter(arrays.items()))
    done = FinishedBatch(phase, rows)
    for (kind, *key), values in arrays.items():
        if kind in ("values", "totals"):
            getattr(done, kind)[tuple(key)] = values
        elif kind == "picture" and key[2] == "inputs":
            where = (kind, *key[:2])
            maps = {name[4]: found for name, found in arrays.items() if name[:4] == (*where, "map")}
            picture = Picture(
                arrays[*where, "style"].item(),
                values,
                maps,
                arrays.get((*where, "mask")),
                arrays[*where, "labels"].tolist(),
            )
            done.pictures.setdefault(key[0], []).append(picture)
    return done


def fingerprint(job: Job, data_digest: str) -> str:
    """Covers the data, the options, the model, users' own functions, and this package's code."""
    plan, options = job.plan, {name: value for name, value in job.options if name not in HARMLESS}
    code = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    own: list[Any] = [metric.function for metric in plan.metrics.values() if not metric.builtin]
    own += [explainer.method.declaring for explainer in plan.explainers.values()]
    return content_digest([data_digest, torch.__version__, options, plan.tasks, code, own, *job.predictor.identity()])
