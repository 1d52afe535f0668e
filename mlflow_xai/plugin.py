"""The MLflow evaluator. MLflow imports it for everybody, and runs it for everybody who leaves `evaluators` unset."""

import inspect
import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import wraps
from typing import Any

import mlflow
from mlflow.models.evaluation import EvaluationResult, ModelEvaluator

from mlflow_xai.core.errors import without_passwords

_logger = logging.getLogger("mlflow_xai")
_TASKS = {"classifier": "classification", "regressor": "regression", None: "classification"}
_COMMON_KEYS = {"metric_prefix", "seed", "batch_size", "device", "threshold", "step", "workers", "task", "progress"}
"""Options of ours that could as well be meant for another evaluator."""


def _checked(load: Any) -> Any:
    """MLflow loads the model before it calls any evaluator, which is too late for a model that crashes Python."""

    @wraps(load)
    def checked_load(model_uri: str, env_manager: str, *args: Any, **kwargs: Any) -> Any:
        from mlflow_xai.tracking import compatibility

        # A model in an environment of its own runs on the Python that logged it.
        flavours = mlflow.models.Model.load(model_uri).flavors if env_manager == "local" else {}
        with compatibility.loading(model_uri, flavours):
            return load(model_uri, env_manager, *args, **kwargs)

    return checked_load


mlflow.pyfunc._load_model_or_server = _checked(mlflow.pyfunc._load_model_or_server)


class _Logged(dict[str, float]):
    """Metrics that are logged already.

    For some forms of model URI, MLflow logs `items()` again, always at step 0. Its caller gets a plain copy.
    """

    def items(self) -> Any:
        return ()


class XaiEvaluator(ModelEvaluator):
    _inquiries = 0
    """MLflow asks an evaluator that was named once whether it can evaluate. It asks twice if `evaluators` is unset."""

    def can_evaluate(self, *, model_type: str | None, evaluator_config: Any, **_: Any) -> bool:
        self._inquiries += 1
        return model_type in _TASKS

    def evaluate(
        self, *, model_type: str | None, dataset: Any, run_id: str, evaluator_config: Any, **given: Any
    ) -> Any:
        from mlflow_xai.tracking import models

        others = _other_configs()
        config, asked = _own_config(evaluator_config or {}, others, named=self._inquiries == 1)
        if asked or hasattr(dataset, "xai_samples"):
            return _evaluate(model_type, dataset, run_id, config, alone=not others, **given)
        try:
            if model_type and models.is_pytorch(models.unwrap(given.get("model"))):
                return _evaluate(model_type, dataset, run_id, config, alone=False, **given)
        except Exception as error:  # nobody asked for us, so nothing of ours may end their evaluation
            _logger.warning("The xai evaluator stepped aside: %s", without_passwords(str(error)))
        return None


def _other_configs() -> list[Any]:
    """The configs of the evaluators that run beside ours. MLflow does not pass them, so its frame is read."""
    frame = inspect.currentframe()
    while frame and "evaluator_name_to_conf_map" not in frame.f_code.co_varnames:
        frame = frame.f_back
    configs = frame.f_locals.get("evaluator_name_to_conf_map") if frame else None
    return [{}] if configs is None else [config for name, config in configs.items() if name != "xai"]


def _own_config(config: Mapping[str, Any], others: list[Any], named: bool) -> tuple[dict[str, Any], bool]:
    """Our options, and whether the caller means us to run."""
    if any(config is other for other in others):
        from mlflow_xai.config import Options

        ours = {name: value for name, value in config.items() if name in Options.model_fields}
        asked = bool(ours.keys() - _COMMON_KEYS)
        return {name: value for name, value in ours.items() if asked or name == "metric_prefix"}, asked
    return dict(config["xai"] if list(config) == ["xai"] else config), named or bool(config)


def _evaluate(
    model_type: str | None, dataset: Any, run_id: str, config: dict[str, Any], alone: bool, **given: Any
) -> Any:
    from mlflow_xai import api
    from mlflow_xai.config import parse
    from mlflow_xai.tracking import runs, store
    from mlflow_xai.tracking.dataset import samples_of

    model, named = given.get("model"), given.get("predictions")
    if named is not None:
        config = {"predictions" if named in dataset.feature_names else "output": named} | config
    options = parse({"task": _TASKS[model_type]} | config)
    unused = [name for name in ("extra_metrics", "custom_artifacts") if given.get(name)]
    store.check(run_id)
    results = api.run(*api.fitted(model, samples_of(dataset), options))
    if unused and alone:
        note = f"The xai evaluator does not run {' or '.join(unused)}. "
        note += "Add 'default' to `evaluators`, or use `mlflow_xai.metric`."
        results = replace(results, run=replace(results.run, notes=[*results.run.notes, note]))
        _logger.warning(note)
    artifacts = runs.log(results, run_id, given.get("model_id") or getattr(model, "model_id", None), dataset)
    return EvaluationResult(_Logged(results.metrics), artifacts, run_id)
