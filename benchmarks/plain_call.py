"""The call with no options: its cost in forward passes, and whether it gives the full run's advice.

python -m benchmarks.plain_call cost [table "small CNN" ResNet-18 ViT-B/16 DistilBERT]
python -m benchmarks.plain_call advice path/to/pets
python -m benchmarks.plain_call precision path/to/pets [bfloat16]
"""

import copy
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import mlflow_xai
from benchmarks import models, planted
from benchmarks.timing import DEVICE, fastest, header, inside_the_model, now, row, times
from mlflow_xai.engine import row_counts
from mlflow_xai.metrics.registry import METRICS
from mlflow_xai.predictors.model import PassCounter

evaluate = partial(mlflow_xai.evaluate, progress=False)


@contextmanager
def bare_passes(model, inputs):
    """Gives a list of (seconds, rows): passes through the model as it is written, at the best of three batch sizes.

    They take turns with our own passes, because a shared machine's speed drifts.
    """
    model, large = copy.deepcopy(model).to(DEVICE), DEVICE == "cpu" and inputs[0].size > 10_000
    batches = [torch.from_numpy(inputs[:size]).to(DEVICE) for size in ((4, 8, 16) if large else (32, 128, 256))]
    forward, count, timed = torch.no_grad()(model), PassCounter.count, []
    batch = min(batches, key=lambda batch: fastest(partial(forward, batch), seconds=1)[0] / len(batch))
    opened = now()

    def take_a_turn(counter, rows):
        if sum(seconds for seconds, _ in timed) < 0.05 * (now() - opened):
            started = now()
            forward(batch)
            timed.append((now() - started, len(batch)))
        count(counter, rows)

    with mock.patch.object(PassCounter, "count", take_a_turn):
        yield timed


def cost(*kinds):
    columns = "Rows", "Fewest rows", "Time", "In forward passes", "Outside the model"
    header("The call with no options, on 256 rows", "Model", *columns)
    for kind in ("table", "small CNN"):  # imports
        model, inputs = models.make(kind, 16)
        evaluate(model, mlflow_xai.dataset(inputs, np.arange(16) % 2))
    for kind in kinds or ("table", "small CNN", "ResNet-18", "ViT-B/16", "DistilBERT"):
        model, inputs = models.make(kind, 256)
        with torch.no_grad():  # so that the random model has several classes for the shortcut search
            last = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)][-1]
            last.bias -= model(torch.from_numpy(inputs[:8])).mean(0)
        with bare_passes(model, inputs) as timed, inside_the_model() as inside:
            started = now()
            results = evaluate(model, mlflow_xai.dataset(inputs, np.arange(256) % 2), channels_last=False)
        (bare, rows), counts = np.sum(timed, axis=0), results.summary["n"] + results.summary["undefined"]
        spent = float(now() - started - bare)
        passes, outside = float(f"{spent * rows / bare:.3g}"), 1 - (inside[0] - bare) / spent
        row(kind, counts.max(), counts.min(), spent, f"{passes:,.0f}", f"{outside:.0%}")


def _advice(results):
    """The explainers that are recommended, the best first, and the problems."""
    findings = results.findings
    trusted = findings.query("topic == 'explainer' and level == 'ok'")["subject"]
    problems = findings.query("level == 'problem'")
    return trusted.iloc[0].split(", ") if len(trusted) else [], set(zip(problems["topic"], problems["subject"]))


def advice(folder, *kinds):
    """On a GPU each model is a ResNet-18 that is tuned on the pets. On a CPU, where those full runs would take a day,
    it is a small network that gets ResNet-18's numbers of rows.
    """
    header("The cheap call against 256 rows", "Model", "Explainer", "Problems", "Only cheap", "Only full")
    side = 224 if DEVICE == "cuda" else 32
    metrics = {name: metric.for_patches for name, metric in METRICS.items() if metric.default} | {"shortcut": {}}
    for kind in kinds or (*planted.MARKS, *planted.HONEST[: 4 if DEVICE == "cuda" else None]):
        case = planted.make(kind, DEVICE == "cuda", 200, folder, tested=256, side=side)
        data = mlflow_xai.dataset(case.images, case.labels)
        run = partial(evaluate, case.model, data, heatmaps=0, patch=side // 8, metrics=metrics)
        with mock.patch.object(row_counts, "operations", return_value=3.9e9):
            (named, problems), (best, expected) = _advice(run()), _advice(run(max_samples=256))
        same = named[0] in best if named else not best
        verdicts = "same" if same else f"{named} for {best}", "same" if problems == expected else "other"
        row(kind, *verdicts, problems - expected or "", expected - problems or "")


def precision(folder, setting="bfloat16"):
    header(f"{setting} against float32, on ResNet-18", "Metric", "Largest change of a mean", "Of a sample", "Speed")
    model, files = planted.imagenet_resnet(), sorted(Path(folder).glob("images/*.jpg"))
    options = {"image": {"size": 224, "mean": 0.45, "std": 0.225}, "max_samples": 8 if DEVICE == "cpu" else 100}
    run = partial(evaluate, model, mlflow_xai.dataset(files), explainers=["saliency", "gradcam"], **options)
    for name in ("faithfulness_correlation", "pixel_flipping", "road", "model_parameter_randomisation"):
        (slow, exact), (quick, rounded) = (
            fastest(partial(run, metrics=name, precision=each), most=2, seconds=10) for each in ("float32", setting)
        )
        change = np.stack([rounded.scores[task].values - scores.values for task, scores in exact.scores.items()])
        largest = np.abs(np.nanmean(change, 1)).max(), np.nanmax(np.abs(change))
        row(name, *(f"{value:.3f}" for value in largest), times(slow / quick))


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False  # the bare passes at full precision too
    {"cost": cost, "advice": advice, "precision": precision}[sys.argv[1]](*sys.argv[2:])
