"""Whether the tracking store and its artifacts can be used. One that cannot is bad input."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import mlflow
from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_MAX_RETRIES
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.tracking.fluent import _get_experiment_id

from mlflow_xai.core.errors import InputError, first_line


@contextmanager
def by_default(variable: Any, value: object) -> Iterator[None]:
    """Sets one of MLflow's environment variables for a while, unless the user has set it."""
    with ExitStack() as stack:
        if not variable.is_set():
            variable.set(value)
            stack.callback(variable.unset)
        yield


@contextmanager
def refusing(problem: str, remedy: str, patient: bool = False) -> Iterator[None]:
    """Surrounds calls to MLflow. Unless it is patient, a server that is down costs seconds, and not four minutes."""
    with nullcontext() if patient else by_default(MLFLOW_HTTP_REQUEST_MAX_RETRIES, 3):
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # each database driver and cloud library has exceptions of its own
            # The cause is not chained, since a traceback would show the password in its URI.
            raise InputError(f"{problem} ({first_line(error)}). {remedy}") from None


@contextmanager
def using(writing: bool = False, patient: bool = False) -> Iterator[None]:
    """Surrounds calls to the tracking store."""
    uri = mlflow.get_tracking_uri()
    problem = f"The tracking store at {uri} cannot be {'written to' if writing else 'read'}"
    with refusing(problem, "Mend it, or set MLFLOW_TRACKING_URI to another.", patient):
        if uri.startswith("sqlite:///"):
            _check_database(Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0])).absolute(), writing)
        yield


def _check_database(path: Path, writing: bool) -> None:
    """MLflow tries for minutes to open a file that cannot be made, and notices a read-only one only when it logs."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder")
    if writing or not path.exists():
        tempfile.TemporaryFile(dir=next(folder for folder in path.parents if folder.exists())).close()
    if path.exists() and not os.access(path, os.W_OK if writing else os.R_OK):
        raise PermissionError(f"no permission for {path}")


def check(run_id: str | None = None, patient: bool = False) -> None:
    """Refuses a store that could not take the results, in that run or else a new one. Leaves nothing behind."""
    with using(writing=True, patient=patient):
        if run_id:
            owner = mlflow.get_run(run_id).info
            root = owner.artifact_uri
        else:
            owner = mlflow.get_experiment(_get_experiment_id())
            root = owner.artifact_location
        if owner.lifecycle_stage != "active":
            raise InputError(f"The run or experiment {run_id or owner.name!r} is deleted. Restore it, or use another.")
    if root.startswith("dbfs:") and not run_id:  # Databricks grants access to artifacts by run
        return
    remedy = "Mend it, or use an experiment with another artifact location."
    with refusing(f"The artifact root {root} cannot be written to", remedy, patient):
        repository, name = get_artifact_repository(root), f"xai-check-{uuid.uuid4().hex}"
        try:
            repository.delete_artifacts(name)
        except Exception:  # without the right to delete, a trial file would stay for good
            repository.list_artifacts(name)
            return
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, name).write_text(name, encoding="utf-8")
            repository.log_artifact(str(Path(folder, name)))
        repository.delete_artifacts(name)
