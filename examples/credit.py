"""A credit model as it is deployed: its audit, one applicant's reasons, and a choice of threshold.

    python examples/credit.py path/to/german.data

The data is German Credit (Hofmann, 1994): https://archive.ics.uci.edu/dataset/144/statlog+german+credit+data
"""

import sys

import fitting
import mlflow
import numpy as np
import pandas as pd
import torch
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn

import mlflow_xai

COLUMNS = ["checking", "months", "history", "purpose", "amount", "savings", "employed", "instalment", "sex"]
COLUMNS += ["guarantor", "residence", "property", "age", "other_plans", "housing", "credits", "job", "dependants"]
COLUMNS += ["phone", "foreign", "risk"]
WORDS = {
    "A11": "overdrawn", "A12": "under 200 DM", "A13": "200 DM or more", "A14": "no account",
    "A30": "no credits", "A31": "all paid here", "A32": "paid so far", "A33": "paid late", "A34": "critical",
    "A40": "new car", "A41": "used car", "A42": "furniture", "A43": "television", "A44": "appliances",
    "A45": "repairs", "A46": "education", "A48": "retraining", "A49": "business", "A410": "other",
    "A61": "under 100 DM", "A62": "100 to 500 DM", "A63": "500 to 1000 DM", "A64": "1000 DM or more", "A65": None,
    "A71": "unemployed", "A72": "under 1 year", "A73": "1 to 4 years", "A74": "4 to 7 years", "A75": "7 years or more",
    "A91": "male", "A92": "female", "A93": "male", "A94": "male",
    "A101": "none", "A102": "co-applicant", "A103": "guarantor",
    "A121": "real estate", "A122": "life insurance", "A123": "car or other", "A124": None,
    "A141": "bank", "A142": "stores", "A143": "none", "A151": "rents", "A152": "owns", "A153": "free",
    "A171": "unskilled, abroad", "A172": "unskilled", "A173": "skilled", "A174": "management",
    "A191": "no", "A192": "yes", "A201": "yes", "A202": "no",
}  # fmt: skip


def read(path):
    """The applicants in words, with a blank where savings or property are unknown."""
    people = pd.read_csv(path, sep=" ", names=COLUMNS)
    words = {name: people[name].map(WORDS) for name in people.select_dtypes(exclude="number")}
    return people.assign(**words, risk=people["risk"].map({1: "good", 2: "bad"}))


class Scorer(mlflow.pyfunc.PythonModel):
    """Takes the raw columns, and returns the probability of a bad risk."""

    def __init__(self, applicants, bad):
        numbers, words = make_column_selector(dtype_include="number"), make_column_selector(dtype_exclude="number")
        self.encoder = make_column_transformer((StandardScaler(), numbers), (OneHotEncoder(sparse_output=False), words))
        inputs = self.encoder.fit_transform(applicants).astype(np.float32)
        network = nn.Sequential(nn.Linear(inputs.shape[1], 16), nn.ReLU(), nn.Linear(16, 2))
        self.network = fitting.fit(network, inputs, bad, 15)

    @torch.no_grad()
    def predict(self, context, model_input):
        return self.network(torch.tensor(self.encoder.transform(model_input)).float()).softmax(1)[:, 1].numpy()


if __name__ == "__main__":
    torch.manual_seed(0)
    people = read(sys.argv[1])
    training, test = people[:600].drop(columns="risk"), people[600:]
    background, classes = training.sample(50, random_state=0), ["good", "bad"]
    with mlflow.start_run(run_name="credit") as run:
        scorer, signature = Scorer(training, people["risk"][:600] == "bad"), mlflow.models.infer_signature(training)
        uri = mlflow.pyfunc.log_model(
            name="model", python_model=scorer, signature=signature, pip_requirements=["torch", "scikit-learn"]
        ).model_uri
        options = {"classes": classes, "favorable_label": "good", "background": background, "max_samples": 64}
        options |= {"sensitive": ["sex", "age"], "bins": {"age": [26]}}
        options |= {"privileged": {"sex": "male", "age": "26 and above"}}
        fitting.evaluate(uri, mlflow.data.from_pandas(test, targets="risk"), **options)

    denied = test[scorer.predict(None, test) >= 0.5]
    print(mlflow_xai.reasons(uri, denied[:1], background=background, classes=classes, target="bad"))

    thresholds = mlflow_xai.load(run.info.run_id).thresholds
    ratios = thresholds.filter(like="disparate_impact")
    fair = thresholds[((ratios >= 0.8) & (ratios <= 1.25)).all(axis=1)]
    print("The deployed threshold, and the most accurate one whose ratios are within four fifths:")
    print(
        pd.concat([thresholds[thresholds["deployed"]], fair.nlargest(1, "accuracy")])[
            ["threshold", "accuracy", *ratios]
        ]
    )
