"""The call with no options: its cost in forward passes, and whether it gives the full run's advice.

python -m benchmarks.plain_call cost [table "small CNN" ResNet-18 ViT-B/16 DistilBERT]
python -m benchmarks.plain_call advice path/to/pets
python -m benchmarks.plain_call precision path/to/pets
"""

import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import mlflow_xai
from benchmarks import models, planted
from benchmarks.timing import header, row, times
from mlflow_xai.engine import row_counts

evaluate = partial(mlflow_xai.evaluate, progress=False)


def forward_pass(model, inputs):
    """The processor time for one row, through the model as it is written, at the better of two batch sizes."""
    found = []
    with torch.no_grad():
        for size in (8, 32 if inputs[0].size > 10_000 else 256):
            batch, repeats = torch.from_numpy(inputs[:size]), 0
            model(batch)
            started = time.process_time()
            while time.process_time() - started < 2:
                model(batch)
                repeats += 1
            found.append((time.process_time() - started) / repeats / len(batch))
    return min(found)


def cost(*kinds):
    header(
        "The call with no options, on 256 rows", "Model", "Rows", "Fewest rows", "Processor time", "In forward passes"
    )
    evaluate(*models.make("small CNN", 4))  # imports
    for kind in kinds or ("table", "small CNN", "ResNet-18", "ViT-B/16", "DistilBERT"):
        model, inputs = models.make(kind, 256)
        with torch.no_grad():  # so that the random model has several classes for the shortcut search
            last = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)][-1]
            last.bias -= model(torch.from_numpy(inputs[:8])).mean(0)
        before, started = forward_pass(model, inputs), time.process_time()
        results = evaluate(model, mlflow_xai.dataset(inputs, np.arange(256) % 2), channels_last=False)
        spent, counts = time.process_time() - started, results.summary["n"] + results.summary["undefined"]
        row(
            kind,
            counts.max(),
            counts.min(),
            spent,
            f"{round(2 * spent / (before + forward_pass(model, inputs)), -2):,.0f}",
        )


def _advice(results):
    """The explainers that are recommended, the best first, and the problems."""
    findings = results.findings
    trusted = findings.query("topic == 'explainer' and level == 'ok'")["subject"]
    problems = findings.query("level == 'problem'")
    return trusted.iloc[0].split(", ") if len(trusted) else [], set(zip(problems["topic"], problems["subject"]))


def advice(folder):
    """Small networks get ResNet-18's numbers of rows, so that the full run is affordable."""
    header("The cheap call against 256 rows", "Model", "Explainer", "Problems", "Only cheap", "Only full")
    for kind in (*planted.MARKS, *planted.HONEST[:5]):
        case = planted.make(kind, False, 200, folder, tested=256, side=32)
        data = mlflow_xai.dataset(case.images, case.labels)
        with mock.patch.object(row_counts, "operations", return_value=3.9e9):
            named, problems = _advice(evaluate(case.model, data, patch=4, heatmaps=0))
        best, expected = _advice(evaluate(case.model, data, patch=4, heatmaps=0, max_samples=256))
        same = named[0] in best if named else not best
        row(
            kind,
            "same" if same else f"{named} for {best}",
            "same" if problems == expected else "other",
            problems - expected or "",
            expected - problems or "",
        )


def precision(folder):
    header("bfloat16 against float32, on ResNet-18", "Metric", "Largest change of a mean", "Of a sample", "Speed")
    model, files = planted.imagenet_resnet(), sorted(Path(folder).glob("images/*.jpg"))
    options = {"image": {"size": 112, "mean": 0.45, "std": 0.225}, "max_samples": 8, "controls": False}
    for name in ("faithfulness_correlation", "pixel_flipping", "road", "model_parameter_randomisation"):
        found = []
        for setting in ("float32", "bfloat16"):
            started = time.process_time()
            results = evaluate(
                model,
                mlflow_xai.dataset(files),
                explainers=["saliency", "gradcam"],
                metrics=name,
                precision=setting,
                **options,
            )
            found.append(
                (time.process_time() - started, np.stack([scores.values for scores in results.scores.values()]))
            )
        change = found[1][1] - found[0][1]
        row(
            name,
            f"{np.abs(np.nanmean(change, 1)).max():.3f}",
            f"{np.nanmax(np.abs(change)):.3f}",
            times(found[0][0] / found[1][0]),
        )


if __name__ == "__main__":
    {"cost": cost, "advice": advice, "precision": precision}[sys.argv[1]](*sys.argv[2:])
