"""Memory and time as the data grows, and the share of the work that a cluster cannot take.

python -m benchmarks.scale [images table ground_truth cluster]
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

import mlflow_xai
from benchmarks import models
from benchmarks.timing import header, now, row, times

_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_IMAGES = """
import glob, numpy, torch, mlflow_xai
from torch import nn
model = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(128, 3))
metrics = {{"faithfulness_correlation": {{"runs": 20}}, "sparseness": {{}}}}
data = mlflow_xai.dataset({inputs}[:{count}], numpy.zeros({count}))
mlflow_xai.evaluate(model, data, explainers="saliency", metrics=metrics, max_samples=None, progress=False)
"""
_TABLE = """
import numpy, mlflow_xai
from benchmarks import models
model, x = models.make("table", 1_000_000)
data = mlflow_xai.dataset(x, (x[:, 0] > 0) * 1, sensitive={"g": x[:, 1] > 0})
mlflow_xai.evaluate(model, data, explainers="input_x_gradient", max_samples=None, progress=False)
"""


def measured(*arguments):
    """The seconds and the peak megabytes of a new Python process."""
    started = now()
    # A process inherits its parent's peak, so a small one stands between.
    done = subprocess.run([sys.executable, "-c", _PEAK, sys.executable, *arguments], check=True, capture_output=True)
    return now() - started, int(done.stdout.split()[-1]) / 1024


def _growth(name, small, large):
    row(
        name,
        small[0],
        large[0],
        times(large[0] / small[0]),
        f"{small[1]:.0f} MB",
        f"{large[1]:.0f} MB",
        f"{large[1] / small[1] - 1:+.0%}",
    )


_GROWTH = ("Input", "Time, small", "Time, large", "Growth", "Peak, small", "Peak, large", "Growth")


def images():
    header("From 1,000 to 10,000 images of 3x96x96, all explained", *_GROWTH)
    with tempfile.TemporaryDirectory() as folder:
        generator = np.random.default_rng(0)
        with Path(folder, "images.raw").open("wb") as file:
            for number in range(10_000):
                pixels = generator.integers(0, 255, (96, 96, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(Path(folder, f"{number}.jpg"))
                file.write((pixels.transpose(2, 0, 1) / np.float32(255)).tobytes())
        sources = {
            "files": f"glob.glob({folder + '/*.jpg'!r})",
            "memory map": f"numpy.memmap({folder + '/images.raw'!r}, 'float32', 'r', shape=(10000, 3, 96, 96))",
        }
        for name, inputs in sources.items():
            _growth(name, *(measured("-c", _IMAGES.format(inputs=inputs, count=count)) for count in (1000, 10_000)))


def table():
    header("A million rows of 30 columns, all explained by one explainer with all default metrics", "Time", "Peak")
    seconds, peak = measured("-c", _TABLE)
    row(seconds, f"{peak:.0f} MB")


def ground_truth():
    header("`ground-truth` from 100 to 10,000 pairs of 3x64x64", *_GROWTH)
    with tempfile.TemporaryDirectory() as folder:
        found, generator = [], np.random.default_rng(0)
        for name in ("maps", "masks"):
            Path(folder, name).mkdir()
        for count in (100, 10_000):
            for index in range(count):
                np.save(Path(folder, "maps", f"{index}.npy"), generator.standard_normal((3, 64, 64), np.float32))
                np.save(Path(folder, "masks", f"{index}.npy"), generator.random((64, 64)) < 0.1)
            found.append(
                measured("-m", "mlflow_xai", "ground-truth", f"{folder}/maps", f"{folder}/masks", folder, "--name", "x")
            )
        _growth("pairs", *found)


def cluster():
    from mlflow_xai.engine.job import Job

    header(
        "The driver's serial share, with the default options",
        "Work",
        "All",
        "Serial",
        "Share",
        "Most that 100 workers can give",
    )
    run = Job.run
    for kind, rows, options in (
        ("table", 20_000, {}),
        ("small CNN", 512, {}),
        ("ResNet-18", 4, {"explainers": "saliency"}),
    ):
        model, inputs = models.make(kind, rows)
        mlflow_xai.evaluate(model, inputs[:2], explainers="gradcam", metrics="sparseness", progress=False)  # imports
        batches = []

        def timed(job, work, batches=batches):
            started, done = now(), run(job, work)
            batches.append(now() - started)
            return done

        started = now()
        with mock.patch.object(Job, "run", timed):
            mlflow_xai.evaluate(
                model, mlflow_xai.dataset(inputs, np.zeros(rows)), max_samples=None, progress=False, **options
            )
        total = now() - started
        serial = 1 - sum(batches) / total
        row(f"{kind}, {rows} rows", total, total * serial, f"{serial:.1%}", times(1 / (serial + (1 - serial) / 100)))


if __name__ == "__main__":
    for section in sys.argv[1:] or ["images", "table", "ground_truth", "cluster"]:
        globals()[section]()
