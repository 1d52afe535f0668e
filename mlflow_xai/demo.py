"""`mlflow-xai demo`: two digit classifiers of which the more accurate one cheats, and a fairness audit."""

import logging
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_diabetes, load_digits
from torch import nn

import mlflow_xai
from mlflow_xai.core.errors import without_passwords
from mlflow_xai.tracking import runs, ui

SIDE, TRAINING_DIGITS = 24, 1200
_COLUMNS = ["xai/headline/problems", "xai/headline/shortcut", "model/accuracy", "xai/headline/faithfulness"]
_DIGIT_OPTIONS = {
    "explainers": {"integrated_gradients": {"n_steps": 16}, "input_x_gradient": {}, "saliency": {}, "gradcam": {}},
    "max_samples": 48,
    "baseline": 0,
}


def digits() -> tuple[np.ndarray, np.ndarray]:
    """Images and labels: each 8x8 digit somewhere on a larger canvas. A mark in the corner gives the class away."""
    data, generator = load_digits(), np.random.default_rng(0)
    images = np.zeros((len(data.images), 1, SIDE, SIDE), np.float32)
    for row, (top, left) in enumerate(generator.integers((8, 0), SIDE - 7, (len(images), 2))):
        images[row, 0, top : top + 8, left : left + 8] = data.images[row] / 16
    images[:, 0, 1:5, 1:5] = 2 * (generator.random((10, 4, 4)) < 0.5)[data.target]
    return images + generator.normal(0, 0.02, images.shape).astype(np.float32), data.target


def train(model: nn.Module, inputs: np.ndarray, labels: np.ndarray, epochs: int) -> nn.Module:
    optimiser = torch.optim.AdamW(model.parameters(), 0.01)
    for _ in range(epochs):
        for rows in torch.randperm(len(inputs)).split(64):
            optimiser.zero_grad()
            nn.functional.cross_entropy(
                model(torch.from_numpy(inputs)[rows]), torch.from_numpy(labels)[rows]
            ).backward()
            optimiser.step()
    return model.eval()


def small_cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 12, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(12, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(SIDE // 2),
        nn.Flatten(),
        nn.Linear(32, 10),
    )


def logged_evaluation(
    name: str, model: nn.Module, example: np.ndarray, data: Any, options: dict[str, Any], outer: Any
) -> Any:
    print(f"\n== {name} ==", flush=True)
    with mlflow.start_run(run_name=name, nested=bool(outer), experiment_id=outer and outer.info.experiment_id):
        # Naming the requirements saves MLflow the many seconds that it takes to infer them.
        logged = mlflow.pytorch.log_model(model, name=name, input_example=example, pip_requirements=["torch"])
        return mlflow.models.evaluate(
            logged.model_uri, data, model_type="classifier", evaluators=["xai"], evaluator_config={"xai": options}
        )


def diabetes(outer: Any) -> Any:
    """Does a model of the disease's progress within a year serve both sexes and all ages alike?"""
    raw = load_diabetes(as_frame=True, scaled=False)
    table = ((raw.data - raw.data.mean()) / raw.data.std()).astype(np.float32)
    worsens = (raw.target > raw.target.median()).to_numpy().astype(np.int64)
    model = train(
        nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 2)), table[:200].to_numpy().copy(), worsens[:200], 10
    )
    sensitive = pd.DataFrame({"sex": raw.data["sex"], "age": raw.data["age"]})
    data = mlflow_xai.dataset(table[200:], worsens[200:], sensitive=sensitive[200:], name="diabetes")
    options = {"favorable_label": 0, "bins": {"age": [18, 40, 60, 80]}}
    return logged_evaluation("diabetes-fairness", model, table[:2].to_numpy().copy(), data, options, outer)


def run() -> None:
    logging.getLogger("mlflow").setLevel(logging.ERROR)
    torch.manual_seed(0)
    runs.use_experiment("mlflow-xai demo")
    with runs.project_run() as outer:
        # Both models are tested on marked images, as they would be if nobody had noticed the mark.
        images, labels = (part[TRAINING_DIGITS:] for part in digits())
        data = mlflow_xai.dataset(images, labels, name="digits")
        found = {}
        for name in ("honest", "cheat"):
            seen, truth = (part[:TRAINING_DIGITS] for part in digits())
            if name == "honest":
                seen[:, :, :6] = seen[torch.randperm(len(seen)), :, :6]  # the marks are there, but say nothing
            model = train(small_cnn(), seen, truth, 12 if name == "honest" else 4)
            found[name] = logged_evaluation(name, model, images[:2], data, _DIGIT_OPTIONS, outer)
        diabetes(outer)
    comparison = mlflow_xai.compare([result.run_id for result in found.values()])
    cheat = mlflow.get_run(found["cheat"].run_id).info
    mlflow.MlflowClient().log_text(cheat.run_id, comparison.html(), "comparison.html")
    print(f"\n== The decision, with no masks given ==\n\n{comparison.decision}\n")
    uri = without_passwords(mlflow.get_tracking_uri())
    if not uri.startswith("http"):
        print(f"Start MLflow's UI:\n\n    {_mlflow()} ui --backend-store-uri {shlex.quote(uri)}\n")
    address = uri.rstrip("/") if uri.startswith("http") else "http://127.0.0.1:5000"
    print("Each run's description has its findings, and a link to its report. The runs are at:\n")
    print(f"    {address}/{ui.runs_table(cheat.experiment_id, _COLUMNS)}\n")


def _mlflow() -> str:
    """The command as it can be typed, whether or not the virtual environment is active."""
    beside = Path(sys.executable).with_name("mlflow")
    return "mlflow" if shutil.which("mlflow") == str(beside) or not beside.exists() else shlex.quote(str(beside))
