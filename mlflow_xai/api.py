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
    """Bundles inputs of any shape with what else is known of each row, for `evaluate` or `mlflow.models.evaluate`.

        data = dataset(image_files, labels, masks=mask_files, sensitive={"sex": sex})

    Every part is optional, and has one entry for each row. Rows are matched by position. A plain table needs no
    dataset, since the options can name its columns.

    Args:
        inputs: An array, tensor, memory map, DataFrame, torch Dataset or DataLoader, a list of image paths or of
            texts or pairs of texts, a folder with a folder of images for each class, or a tuple or a dict for a model
            of several inputs. With a DataFrame, the other arguments may name columns.
        targets: The true labels or values.
        masks: Where the object is: an array, or for each row an array, an image file or None.
        boxes: In place of masks, for each row a list of (left, top, right, bottom) in the file's own pixels.
        sensitive: The groups of the fairness audit, as a dict from each attribute's name to its values, or a DataFrame.
        attributions: A dict from a name to maps that were made elsewhere, which are then graded.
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
    """Explains the model, grades the explanations and measures fairness. Nothing is logged until you call `log`.

        results = evaluate(model, table, targets="label", sensitive=["sex"], favorable_label=1)
        results.findings

    Args:
        model: A PyTorch module, a model URI, a loaded pyfunc, a Hugging Face pipeline, or a pipeline or function that
            takes a DataFrame. None if the data brings its own attributions or predictions.
        data: What `dataset` returns, a DataFrame, an array, or the path of a CSV, Parquet or .npz file or a folder.
        options: Those that most calls need are below. `docs/options.md` has all of them.

    Options:
        targets: The column of true labels.
        classes: The labels in the order of the model's outputs, unless they are output positions.
        task: "classification" by default, or "regression" or "multilabel".
        sensitive: The columns that form the groups of the fairness audit.
        favorable_label: The good outcome, or a list of good outcomes.
        explainers: Names, or each name with its parameters. By default they are chosen to suit the model.
        metrics: Names or categories. ["fairness"] runs the audit alone, and ["shortcut"] the search for shortcuts.
        max_samples: How many rows are explained, or None for all. By default it is fitted to the model's cost.
        image: How files become inputs, as in {"size": 224, "mean": 0.5, "std": 0.5}, or the model's own function.

    Returns:
        `Results`, which a notebook shows as the report. What could not be computed is listed in its `skipped`.

    Raises:
        InputError: The model, the data or an option cannot be used. The message says what to change.
    """
    parsed = parse(options)
    samples = as_samples(data, parsed)
    return run(*fitted(model, samples, parsed))


def explain(model: Any, inputs: Any, explainer: Any, *, target: Any = None, **parameters: Any) -> Any:
    """Each row's attributions, with no grading. A row's map never depends on the other rows.

        maps = explain(model, images, "gradcam", target=1)
        maps = explain(model, rows, "integrated_gradients", background=training_rows)

    Args:
        model: A module, a model URI, or a pyfunc, pipeline or function that takes a DataFrame.
        inputs: As for `dataset`.
        explainer: A function, or a name such as "integrated_gradients", "gradcam", "attnlrp" or "shapley".
            `mlflow-xai list` prints every name with its parameters.
        target: One class, or one for each row. By default each row's predicted class.
        parameters: The explainer's own, and options that describe the model or the data. If the explainer uses a
            baseline, a table or a series needs `background` (reference rows) or `baseline`. Images default to 0.

    Returns:
        A tensor of the inputs' shape, or a tuple or a dict of them for a model of several inputs. Grad-CAM has one
        channel, and text has a value for each of the tokenizer's positions.

    Raises:
        Skip: The method cannot be right on this model. The message names one that can.
    """
    from mlflow_xai.engine.explain import attributions

    given = as_samples(inputs, Options())
    module, samples, _ = fitted(model, given, Options())
    return attributions(module, samples, explainer, target, parameters, given.columns)


def reasons(
    model: Any, rows: Any, *, background: Any, target: Any = None, k: int = 4, explainer: Any = None, **parameters: Any
) -> pd.DataFrame:
    """Why each row of a table got its decision: the features that most push it toward the target.

        reasons(model, applicants[:1], background=training_rows, target="denied")

    Args:
        model: As for `explain`. It must read a table.
        rows: A DataFrame, an array, what `dataset` returns, one row as a Series or a dict, or a list of dicts.
        background: The rows that these are compared with, such as 100 of the training rows.
        target: One class, or one for each row. By default each row's predicted class.
        k: The most reasons for one row. A feature that pushes the other way is no reason, so there may be fewer.
        explainer: A name or a function. By default `shapley`.
        parameters: As for `explain`, such as `classes` if the model does not name its own.

    Returns:
        A row for each reason: `sample` (the position in `rows`, or its `ids`), `rank` (1 is the strongest), `feature`,
        `value` (as the row has it) and `attribution`, which for two classes is in log-odds.
    """
    from mlflow_xai.data.tables import as_table
    from mlflow_xai.engine import explain

    module, samples, _ = fitted(model, as_samples(as_table(rows), Options()), Options())
    return explain.reasons(module, samples, explainer or "shapley", target, k, parameters | {"background": background})


def log(results: Results, *, run_id: str | None = None, model_id: str | None = None) -> str:
    """Logs the metrics, the report and the other artifacts to MLflow, and returns the run's id.

    Args:
        results: What `evaluate` or `load` returned.
        run_id: The run to log to. By default the active run, or else a new one.
        model_id: The logged model to which the metrics are linked.
    """
    from mlflow_xai.tracking import runs

    return runs.log_to_run(results, run_id, None, model_id)


def load(run_id: str | os.PathLike[str], *, metric_prefix: str | None = None, step: int | None = None) -> Results:
    """The `Results` of an earlier evaluation. It needs neither the model nor the data.

    Args:
        run_id: An MLflow run's id, or the folder in which a stopped evaluation saved its work.
        metric_prefix: Chooses among several evaluations in one run. The last one that fits is returned.
        step: Likewise.
    """
    from mlflow_xai import storage

    if (Path(run_id) / storage.SUMMARY).is_file():
        return storage.read(Path(run_id).joinpath)
    from mlflow_xai.tracking import runs

    return runs.load(str(run_id), metric_prefix, step)


def compare(run_ids: Sequence[str], *, metric_prefix: str | None = None) -> Comparison:
    """Says which of several logged evaluations of the same data to take. Each is tested against the first.

        print(compare([champion_run_id, candidate_run_id]).decision)

    Args:
        run_ids: The ids of two MLflow runs or more, as `log` returns them.
        metric_prefix: Chooses among several evaluations in one run. By default the last is taken.

    Returns:
        A comparison, which a notebook shows as a page. It has the `decision` in words, the `problems` that came and
        went, a `table` of each key's change, the rows that are `worse`, and `html()` and `markdown()`.

    Raises:
        InputError: The runs differ in their data, or in an option that changes a score. The message names it.
    """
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
