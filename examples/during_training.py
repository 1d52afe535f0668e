"""Explanation quality and fairness every few epochs, which MLflow's UI draws over time. Then a release gate.

    python examples/during_training.py path/to/adult.data

The data is Adult (Kohavi and Becker, 1996): https://archive.ics.uci.edu/dataset/2/adult
"""

import sys

import adult
import fitting
import mlflow
import torch
from mlflow.models import MetricThreshold

import mlflow_xai

people, inputs, options = adult.read(sys.argv[1])
split, rich = len(people) * 7 // 10, people["income"] == ">50K"
data = mlflow_xai.dataset(inputs[split:], rich[split:], sensitive=people[["sex"]][split:])
options |= {"favorable_label": True, "metrics": ["faithfulness", "fairness"], "heatmaps": 0, "progress": False}
torch.manual_seed(0)
model = adult.Income(inputs.shape[1])

with mlflow.start_run(run_name="during-training"):
    for epoch in fitting.epochs(model, inputs[:split], rich[:split], 6):
        if epoch % 2 == 0:
            # The model is evaluated as a copy, so training goes on as if nothing had happened.
            result = fitting.evaluate(model, data, step=epoch, **options)

gate = {
    "xai/faithfulness_correlation/integrated_gradients": MetricThreshold(threshold=0.5, greater_is_better=True),
    "fairness/sex/disparate_impact": MetricThreshold(threshold=0.8, greater_is_better=True),
}
try:
    mlflow.validate_evaluation_results(gate, result)
    print("The model may be released.")
except mlflow.MlflowException as failure:
    print(f"The model is held back. {failure}")
