"""The public functions. Each imports the heavy libraries that it needs when it is called."""

# Strings, so that a notebook can show signatures whose types are imported only for the type checker.
from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlflow_xai.config import Options, parse
from mlflow_xai.core.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from mlflow_xai.comparison import Comparison
    from mlflow_xai.data.samples import Samples
    from mlflow_xai.results import Results
    from mlflow_xai.tracking.dataset import XaiDataset


def dataset(
    inputs: Any = None,
    targets: Any = None,
    *,
    masks: Any = None,
    boxes: Any = None,
    sensitive: Any = None,
    attributions: Any = None,
    predictions: Any = None,
    weights: Any = None,
    clusters: Any = None,
    ids: Any = None,
    feature_names: Sequence[str] | None = None,
    name: str | None = None,
) -> XaiDataset:
    """An MLflow dataset of inputs of any shape, with all else that is known of each row.

    Args:
        inputs: An array, tensor, memory map, DataFrame, torch Dataset or DataLoader, a list of image paths or of
            texts or pairs of texts, a folder with a folder of images for each class, or a tuple or a dict for a model
            of several inputs. With a DataFrame, the other arguments may name columns.
        targets: The true labels or values.
        masks: Where the object is: an array, or for each row an array, an image file or None.
        boxes: In place of masks, for each row a list of (left, top, right, bottom) in the file's own pixels.
        sensitive: Each attribute's name to its values, or a DataFrame.
        attributions: Each name to maps that were made elsewhere.
        predictions: Labels or probabilities that stand in for the model's in accuracy and fairness.
        weights: Each row's weight in accuracy and fairness.
        clusters: Marks rows that are not independent, such as one patient's images.
        ids: Each row's name in the results. By default its position.
        feature_names: The names of an array's columns.
        name: The data set's name in MLflow.
    """
    from mlflow_xai.data.samples import gather, with_columns
    from mlflow_xai.tracking.dataset import XaiDataset

    parts = {"targets": targets, "masks": masks, "boxes": boxes, "sensitive": sensitive, "predictions": predictions}
    parts |= {"weights": weights, "clusters": clusters, "ids": ids}
    columns: dict[str, Any] = {role: given for role, given in parts.items() if isinstance(given, str)}
    if isinstance(sensitive, list) and hasattr(inputs, "columns") and set(sensitive) <= set(inputs.columns):
        columns["sensitive"] = sensitive
    values = {role: given for role, given in parts.items() if role not in columns}
    samples = gather(inputs, attributions=attributions, feature_names=feature_names, name=name, **values)
    return XaiDataset(with_columns(samples, parse(columns)))


def evaluate(model: Any, data: Any, **options: Any) -> Results:
    """Explains the model, grades the explanations and measures fairness, with no tracking.

    Args:
        model: A module, a model URI, a loaded pyfunc, or None where the data holds attributions or predictions.
        data: What `dataset` returns, a DataFrame, an array, or the path of a CSV, Parquet or .npz file or a folder.
        options: As in `evaluator_config`; see `docs/options.md`.
    """
    parsed = parse(options)
    samples = as_samples(data, parsed)
    return run(*fitted(model, samples, parsed))


def explain(model: Any, inputs: Any, explainer: Any, *, target: Any = None, **parameters: Any) -> Any:
    """The attributions as a tensor of the inputs' shape, or a tuple for a model of several inputs.

    Grad-CAM has one channel, and text has a value for each of the tokenizer's positions. Raises `Skip` if the method
    cannot be right on this model.

    Args:
        model: A module, a model URI, or a pyfunc, pipeline or function that takes a DataFrame.
        inputs: As for `dataset`.
        explainer: A name or a callable.
        target: One class or one for each row. By default the predicted class.
        parameters: The explainer's, `baseline` or `background`, and options that describe the model or the data.
    """
    from mlflow_xai.engine.explain import attributions

    given = as_samples(inputs, Options())
    module, samples, _ = fitted(model, given, Options())
    return attributions(module, samples, explainer, target, parameters, given.columns)


def reasons(
    model: Any, rows: Any, *, background: Any, target: Any = None, k: int = 4, explainer: Any = None, **parameters: Any
) -> pd.DataFrame:
    """The features that most push each row toward the target: `sample`, `rank`, `feature`, `value`, `attribution`.

    A feature that pushes the other way is no reason, so a row may have fewer than `k`.

    Args:
        model: As for `explain`. It must read a table.
        rows: A DataFrame, an array, or what `dataset` returns. A row is named by its position, or by its `ids`.
        background: The reference rows, such as 100 of the training rows.
        target: One class or one for each row. By default the predicted class.
        k: The most reasons for one row.
        explainer: A name or a callable. By default `shapley`.
        parameters: As for `explain`.
    """
    from mlflow_xai.engine import explain

    module, samples, _ = fitted(model, as_samples(rows, Options()), Options())
    return explain.reasons(module, samples, explainer or "shapley", target, k, parameters | {"background": background})


def log(results: Results, *, run_id: str | None = None, model_id: str | None = None) -> str:
    """Logs results to that run, or the active one, or a new one. Returns the run's id."""
    from mlflow_xai.tracking import runs

    return runs.log_to_run(results, run_id, None, model_id)


def load(run_id: str | os.PathLike[str], *, metric_prefix: str | None = None, step: int | None = None) -> Results:
    """The results that a run stored, or that were saved in a folder. Of several, the last that fits."""
    from mlflow_xai import storage

    if (Path(run_id) / storage.SUMMARY).is_file():
        return storage.read(Path(run_id).joinpath)
    from mlflow_xai.tracking import runs

    return runs.load(str(run_id), metric_prefix, step)


def compare(run_ids: Sequence[str], *, metric_prefix: str | None = None) -> Comparison:
    """Logged evaluations against the first, from what the runs stored."""
    from mlflow_xai.comparison import Comparison
    from mlflow_xai.tracking import runs

    run_ids = [run_ids] if isinstance(run_ids, str) else list(run_ids)
    if len(run_ids) < 2:
        raise InputError("A comparison needs two runs or more.")
    return Comparison([(run, runs.name_of(run), runs.load(run, metric_prefix, None)) for run in run_ids])


def run(model: Any, samples: Samples, options: Options, show: Callable[[Results], None] | None = None) -> Results:
    """The engine, with the table at its end, or else `show`. Whatever stops it, the finished work is saved."""
    from mlflow_xai import analyses
    from mlflow_xai.engine import runner
    from mlflow_xai.rescue import rescuing
    from mlflow_xai.results import Results

    with rescuing() as rescue:
        found, error = runner.run(model, samples, options, analyses.kinds())
        results = rescue.results = Results(found.run, found.analyses, found.scores, found.pictures)
        if error:
            raise error
        if show:
            show(results)
        elif options.progress:
            print(results, file=sys.stderr)
    return results


def as_samples(data: Any, options: Options) -> Samples:
    from mlflow_xai.data.files import read_data
    from mlflow_xai.data.samples import Samples, gather

    if isinstance(getattr(data, "samples", None), Samples):
        return data.samples
    if hasattr(data, "to_evaluation_dataset"):
        from mlflow_xai.tracking.dataset import samples_of

        return samples_of(data.to_evaluation_dataset())
    return read_data(Path(data), options) if isinstance(data, str | os.PathLike) else gather(data)


def fitted(model: Any, samples: Samples, options: Options) -> tuple[Any, Samples, Options]:
    """The module behind a URI or a pyfunc, and the samples with their columns put to use.

    Where the model's signature names its columns, they are taken in that order, as MLflow's own `predict` does.
    """
    from mlflow_xai.data.samples import with_columns

    if "mlflow" in sys.modules or isinstance(model, str | os.PathLike):
        from mlflow_xai.tracking import models

        model = models.load(str(model))[0] if isinstance(model, str | os.PathLike) else model
        named = models.signature_columns(model)
        if named and not options.inputs and samples.frame is not None and set(named) <= set(samples.frame.columns):
            options = options.model_copy(update={"inputs": named})
        model = models.unwrap(model)
    return model, with_columns(samples, options), options
