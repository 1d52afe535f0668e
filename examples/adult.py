"""A table with one-hot blocks and a column that feeds an embedding.

    python examples/adult.py path/to/adult.data

The data is Adult (Kohavi and Becker, 1996): https://archive.ics.uci.edu/dataset/2/adult
"""

import sys

import fitting
import mlflow
import pandas as pd
import torch
from torch import nn

import mlflow_xai

COLUMNS = ["age", "workclass", "fnlwgt", "education", "schooling", "marital", "occupation", "relationship", "race"]
COLUMNS += ["sex", "gain", "loss", "hours", "country", "income"]
NUMBERS, BLOCKS = ["age", "schooling", "gain", "loss", "hours"], ["workclass", "marital", "relationship", "sex"]


def read(path):
    """The file's rows, the model's inputs, and the options that describe those."""
    people = pd.read_csv(path, names=COLUMNS, skipinitialspace=True)
    numbers = (people[NUMBERS] - people[NUMBERS].mean()) / people[NUMBERS].std()
    blocks = {name: pd.get_dummies(people[name], prefix=name) for name in BLOCKS}
    codes = people["occupation"].astype("category").cat.codes.rename("occupation")
    inputs = pd.concat([codes, numbers, *blocks.values()], axis=1).astype("float32")
    return (
        people,
        inputs,
        {"features": {name: list(block) for name, block in blocks.items()}, "categorical": ["occupation"]},
    )


class Income(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.occupation = nn.Embedding(15, 4)
        self.layers = nn.Sequential(nn.Linear(columns + 3, 32), nn.ReLU(), nn.Linear(32, 2))

    def forward(self, x):
        return self.layers(torch.cat([self.occupation(x[:, 0].long()), x[:, 1:]], dim=1))


if __name__ == "__main__":
    people, inputs, options = read(sys.argv[1])
    split = len(people) * 7 // 10
    torch.manual_seed(0)
    model = fitting.fit(Income(inputs.shape[1]), inputs[:split], people["income"][:split] == ">50K", 4)
    data = mlflow_xai.dataset(inputs[split:], people["income"][split:], sensitive=people[["sex", "race"]][split:])
    with mlflow.start_run(run_name="adult"):
        fitting.evaluate(fitting.log(model, inputs), data, classes=["<=50K", ">50K"], favorable_label=">50K", **options)
