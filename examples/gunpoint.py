"""Time series, as (rows, channels, steps).

    python examples/gunpoint.py path/to/GunPoint

The folder holds GunPoint_TRAIN.txt and GunPoint_TEST.txt (Ratanamahatana and Keogh) from the UCR archive:
https://www.timeseriesclassification.com/description.php?Dataset=GunPoint
"""

import sys
from pathlib import Path

import fitting
import mlflow
import numpy as np
import torch
from torch import nn

import mlflow_xai

train, test = (np.loadtxt(Path(sys.argv[1], f"GunPoint_{part}.txt"), np.float32) for part in ("TRAIN", "TEST"))
torch.manual_seed(0)
model = nn.Sequential(
    *(nn.Conv1d(1, 16, 9, padding=4), nn.BatchNorm1d(16), nn.ReLU(), nn.MaxPool1d(2)),
    *(
        nn.Conv1d(16, 16, 9, padding=4),
        nn.BatchNorm1d(16),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(16, 2),
    ),
)
fitting.fit(model, train[:, None, 1:], train[:, 0] - 1, 300)
with mlflow.start_run(run_name="gunpoint"):
    fitting.evaluate(
        fitting.log(model, train[:, None, 1:]),
        mlflow_xai.dataset(test[:, None, 1:], test[:, 0]),
        classes=[1, 2],
        baseline="blur",  # the mean would put steps into a smooth curve
        explainers=["integrated_gradients", "deeplift", "gradcam", "occlusion"],
        max_samples=64,
    )
