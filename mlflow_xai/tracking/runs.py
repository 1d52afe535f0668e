"""Writes results to an MLflow run, and reads them back."""

import itertools
import json
import logging
import os
import tempfile
import time
from contextlib import ExitStack, nullcontext
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import mlflow
from mlflow import MlflowClient
from mlflow.entities import DatasetInput, LoggedModelInput, Metric, RunTag
from mlflow.environment_variables import MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR
from mlflow.exceptions import MlflowException
from mlflow.models.evaluation.artifacts import ImageEvaluationArtifact, JsonEvaluationArtifact, TextEvaluationArtifact

from mlflow_xai import storage
from mlflow_xai.core.errors import InputError
from mlflow_xai.core.keys import safe
from mlflow_xai.rescue import rescuing
from mlflow_xai.results import Results
from mlflow_xai.tracking import store, ui

_logger = logging.getLogger("mlflow_xai")
ROOT = "xai"
_EVALUATION = "xai.evaluation."
"""A tag for each evaluation in a run, which is named for its folder."""
_TABLES = "mlflow.loggedArtifacts"


class Text(TextEvaluationArtifact):
    """MLflow's own reads and writes in the locale's encoding."""

    def _save(self, output_artifact_path: str) -> None:
        Path(output_artifact_path).write_text(self._content, encoding="utf-8")

    def _load_content_from_file(self, local_artifact_path: str) -> str:
        self._content: str = Path(local_artifact_path).read_text(encoding="utf-8")
        return self._content


class LargeTable(JsonEvaluationArtifact):
    """Read only when it is used, because it can hold millions of rows."""

    def _save(self, output_artifact_path: str) -> None:
        _ = self.content
        super()._save(output_artifact_path)


def use_experiment(name: str | None) -> None:
    """Sets the experiment, unless `mlflow run` has chosen the run already, and checks that it can take results."""
    run_id = os.environ.get("MLFLOW_RUN_ID")
    if name and not run_id:
        with store.using(writing=True):
            mlflow.set_experiment(name)
    store.check(run_id)


def project_run() -> Any:
    """A context that gives the run that `mlflow run` has made, or None outside a project."""
    return mlflow.start_run() if "MLFLOW_RUN_ID" in os.environ else nullcontext()


def log_to_run(
    results: Results, run_id: str | None, name: str | None, model_id: str | None, dataset: Any = None
) -> str:
    """Logs to that run, or the active one, or a new one of that name. Returns the run's id."""
    with rescuing(results), ExitStack() as stack:
        active = mlflow.active_run()
        run_id = run_id or (active and active.info.run_id)
        store.check(run_id or os.environ.get("MLFLOW_RUN_ID"), patient=True)
        with store.using(writing=True, patient=True):
            run_id = run_id or stack.enter_context(mlflow.start_run(run_name=name)).info.run_id
            model_id = _linkable(model_id)
            inputs = [] if dataset is None else [DatasetInput(dataset._to_mlflow_entity(), [])]
            MlflowClient().log_inputs(run_id, inputs, [LoggedModelInput(model_id)] if model_id else None)
        _log(results, run_id, model_id, dataset)
    return run_id


def log(results: Results, run_id: str, model_id: str | None, dataset: Any) -> dict[str, Any]:
    """Logs the metrics and the artifacts, and returns the artifacts."""
    with rescuing(results):
        with store.using(patient=True):
            model_id = _linkable(model_id)
        return _log(results, run_id, model_id, dataset)


def _linkable(model_id: str | None) -> str | None:
    """The id if this store holds that model. A model's folder keeps its id when it is copied from another store."""
    try:
        return model_id and MlflowClient().get_logged_model(model_id).model_id
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND"):
            raise
        _logger.warning("This tracking store has no model %s, so the metrics are logged to the run alone.", model_id)
        return None


def log_ground_truth(
    name: str, metric: str, statistics: dict[str, Any], undefined: dict[str, int], files: list[Path]
) -> str:
    with store.using(writing=True, patient=True), mlflow.start_run(run_name=name) as run:
        found = {(pooling, what): value for pooling, row in statistics.items() for what, value in row.items()}
        found |= {(pooling, "undefined"): count for pooling, count in undefined.items()}
        folder = f"ground_truth/relevance_{metric}_accuracy"
        mlflow.log_metrics(
            {f"{folder}/{p.replace(',', '_')}/{what}": v for (p, what), v in found.items() if v is not None}
        )
        for file in files:
            mlflow.log_artifact(str(file), "ground_truth")
    return run.info.run_id


def _log(results: Results, run_id: str, model_id: str | None, dataset: Any) -> dict[str, Any]:
    client, options = MlflowClient(), results.run.options
    writing = partial(store.using, writing=True, patient=True)
    with writing():
        run = client.get_run(run_id)
        origin = {"name": run.info.run_name or run_id, "id": run_id, "date": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"}
        origin |= {"model": f"{client.get_logged_model(model_id).name} (models:/{model_id})"} if model_id else {}
    folder = _free_folder(run, options["metric_prefix"], options["step"])
    artifacts = {}
    with tempfile.TemporaryDirectory() as temporary:
        storage.write(results, Path(temporary), origin)
        with writing():
            client.log_artifacts(run_id, temporary, folder)
        for path in sorted(path for path in Path(temporary).rglob("*") if path.is_file()):
            name = path.relative_to(temporary).as_posix()
            kind = {".png": ImageEvaluationArtifact, ".json": JsonEvaluationArtifact}.get(path.suffix, Text)
            large = path.stat().st_size > 2**24 and name == storage.SAMPLES
            artifacts[f"{folder}/{name}"] = artifact = (LargeTable if large else kind)(
                f"{run.info.artifact_uri}/{folder}/{name}"
            )
            if not large:
                artifact._load(str(path))
    now = int(time.time() * 1000)
    link = {"model_id": model_id, "run_id": run_id}
    link |= {"dataset_name": dataset.name, "dataset_digest": dataset.digest} if dataset is not None else {}
    tables = [*json.loads(run.data.tags.get(_TABLES, "[]")), {"path": f"{folder}/{storage.SAMPLES}", "type": "table"}]
    entry = {"metric_prefix": options["metric_prefix"], "step": options["step"], "time": now}
    tags = {_EVALUATION + folder: json.dumps(entry)} | ({"xai.partial": results.partial} if results.partial else {})
    if len(json.dumps(tables)) <= ui.LONGEST_TAG:
        tags[_TABLES] = json.dumps(tables)
    metrics = [Metric(key, value, now, options["step"] or 0, **link) for key, value in results.metrics.items()]
    with writing():
        tags |= ui.description(client.get_run(run_id), results, folder)
        client.log_batch(run_id, metrics, tags=[RunTag(*tag) for tag in tags.items()], synchronous=True)
    return artifacts


def _free_folder(run: Any, prefix: str, step: int | None) -> str:
    name = "-".join([*([safe(prefix.rstrip("_/-. "))] if prefix else []), *([] if step is None else [f"step-{step}"])])
    name = f"{name}-evaluation" if name in (storage.HEATMAPS, storage.FIGURES) or "." in name else name
    first = f"{ROOT}/{name}" if name else ROOT
    later = (f"{ROOT}/{name or 'evaluation'}-{number}" for number in itertools.count(2))
    taken = {folder.casefold() for folder in evaluations(run)}
    return next(folder for folder in itertools.chain([first], later) if folder.casefold() not in taken)


def evaluations(run: Any) -> dict[str, dict[str, Any]]:
    """Each evaluation's folder to its prefix, step and time."""
    tags = run.data.tags.items()
    return {name.removeprefix(_EVALUATION): json.loads(value) for name, value in tags if name.startswith(_EVALUATION)}


def _run(run_id: str) -> Any:
    problem = f"The run {run_id!r} cannot be read from {mlflow.get_tracking_uri()}"
    with store.using(), store.refusing(problem, "Check it and the tracking URI."):
        return MlflowClient().get_run(run_id)


def name_of(run_id: str) -> str:
    return _run(run_id).info.run_name or run_id


def load(run_id: str, metric_prefix: str | None, step: int | None) -> Results:
    run = _run(run_id)
    held = evaluations(run)
    fitting = [
        folder
        for folder, e in held.items()
        if metric_prefix in (None, e["metric_prefix"]) and step in (None, e["step"])
    ]
    reading = partial(store.refusing, f"The artifacts in {run.info.artifact_uri} cannot be read", "Check their store.")
    with reading():
        # A folder that was copied into a run has no tag.
        if not held and any(f.path == f"{ROOT}/{storage.SUMMARY}" for f in MlflowClient().list_artifacts(run_id, ROOT)):
            fitting = [ROOT]
    if not fitting:
        listed = "; ".join(f"metric_prefix={e['metric_prefix']!r}, step={e['step']}" for e in held.values())
        raise InputError(f"The run {run_id} holds no such xai evaluation. It holds: {listed or 'none'}.")
    folder = max(fitting, key=lambda folder: held.get(folder, {}).get("time", 0))
    with tempfile.TemporaryDirectory() as temporary, store.by_default(MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR, False):

        def fetch(name: str) -> Path:
            with reading():
                return Path(MlflowClient().download_artifacts(run_id, f"{folder}/{name}", temporary))

        return storage.read(fetch)


@store.using()
def in_experiment(name: str) -> list[str]:
    """The ids of an experiment's runs that hold an evaluation, oldest first."""
    client = MlflowClient()
    experiment = client.get_experiment_by_name(name)
    if experiment is None and not name.isdigit():
        raise InputError(f"There is no experiment named {name!r}. Check it and the tracking URI.")
    ids = [experiment.experiment_id if experiment else name]
    runs = mlflow.search_runs(ids, order_by=["start_time ASC"], output_format="list")
    return [run.info.run_id for run in runs if evaluations(run)]
