"""The same batches over Ray. Only the driver talks to MLflow."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError
from mlflow_xai.core.isolation import choose_device, isolated
from mlflow_xai.core.progress import Progress
from mlflow_xai.engine.job import FinishedBatch, Job, Work

_RETRIES = 3
_LOCAL_ONLY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class Worker:
    def __init__(self, job: Job, threads: int) -> None:
        torch.set_num_threads(threads)
        self.job = job.to(choose_device(job.options.device))

    def run(self, work: Work) -> list[FinishedBatch]:
        # Ray hands arrays over read-only.
        work = Work(work.phase, work.rows.copy(), None if work.scores is None else work.scores.copy())
        with isolated():
            return self.job.run(work)


def require_ray() -> Any:
    try:
        import ray
    except ImportError:
        remedy = "Install the `ray` extra of mlflow-xai."
        if sys.version_info >= (3, 15):
            remedy = "Ray needs Python 3.14 for now. Use that with the `ray` extra, or leave these options out."
        raise InputError(f"`workers` and `ray_address` need Ray. {remedy}") from None
    return ray


@contextmanager
def local_only() -> Iterator[None]:
    """A Ray that is started in here listens on loopback and calls nobody.

    Even with the dashboard and usage statistics off, Ray starts an API server whose one job is to ask the cloud
    providers' metadata addresses where it runs. It has no switch for that, so the server is kept from starting.
    """
    with (
        mock.patch.dict(os.environ, _LOCAL_ONLY),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


class Cluster:
    """Workers that each get the job once, and are started again with it if they die."""

    def __init__(self, job: Job, options: Options) -> None:
        self.ray = ray = require_ray()
        self.ours = not ray.is_initialized()
        on_sigterm = signal.getsignal(signal.SIGTERM)
        if self.ours and options.ray_address:
            ray.init(options.ray_address, logging_level="warning")
        elif self.ours:
            with local_only():
                ray.init("local", num_cpus=options.workers, include_dashboard=False, logging_level="warning")
        if signal.getsignal(signal.SIGTERM) != on_sigterm:  # Ray puts its own handler there, for good
            signal.signal(signal.SIGTERM, on_sigterm)
        resources = ray.cluster_resources()
        cpus = int(resources.get("CPU", 1))
        gpus = 0 if options.device == "cpu" else int(resources.get("GPU", 0))
        count = options.workers or gpus or cpus
        local = self.ours and not options.ray_address
        threads = max(1, torch.get_num_threads() // count) if local else 1
        share = 0 if not gpus else 1 / -(-count // gpus)
        self.shipped = ray.put(job)
        actor = ray.remote(
            num_cpus=min(1, cpus / count), num_gpus=share, max_restarts=_RETRIES, max_task_retries=_RETRIES
        )
        self.workers = [actor(Worker).remote(self.shipped, threads) for _ in range(count)]

    def run(self, works: Iterator[Work], progress: Progress) -> Iterator[FinishedBatch]:
        """Each worker has one batch in hand and one waiting."""
        idle, pending = self.workers * 2, {}
        while True:
            while idle and (work := next(works, None)):
                worker = idle.pop(0)
                pending[worker.run.remote(work)] = worker
            if not pending:
                return
            for ready in self.ray.wait(list(pending), timeout=0.2)[0]:
                idle.append(pending.pop(ready))
                yield from self.ray.get(ready)
            progress.show()
            progress.check()

    def close(self) -> None:
        for worker in self.workers:
            self.ray.kill(worker)
        if self.ours:
            self.ray.shutdown()
