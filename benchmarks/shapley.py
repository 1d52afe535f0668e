"""`shapley` against SHAP's model-agnostic explainers, at equal error.

    python -m benchmarks.shapley path/to/adult.data

Each side explains the log-odds of one model over the same reference rows. The error is the root mean square distance
from the true values, as a share of their size. Those are exact on Adult, and from many orders on 100 columns.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
import shap
import torch
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn

import mlflow_xai
from benchmarks.timing import header, row, times
from examples import fitting

NAMES = ["age", "workclass", "fnlwgt", "education", "schooling", "marital", "occupation", "relationship", "race"]
NAMES += ["sex", "gain", "loss", "hours", "country", "income"]
REFERENCES = 100


def deployed(frame, labels):
    """An encoder and a network, as a function from raw columns to log-odds."""
    words = list(frame.select_dtypes(exclude="number"))
    encoder = make_pipeline(
        make_column_transformer((OneHotEncoder(sparse_output=False), words), remainder=StandardScaler())
    )
    inputs = encoder.fit_transform(frame).astype(np.float32)
    layers = nn.Linear(inputs.shape[1], 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 2)
    network = fitting.fit(nn.Sequential(*layers), inputs, labels, 4).requires_grad_(False)
    return lambda rows: network(torch.from_numpy(encoder.transform(rows)).float()).diff()[:, 0].double().numpy()


def adult(path):
    people = pd.read_csv(path, names=NAMES, skipinitialspace=True)
    frame = people.drop(columns=["fnlwgt", "education", "income"])
    return frame, deployed(frame, people["income"] == ">50K")


def wide():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(20_000, 100))).add_prefix("x")
    signal = np.tanh(frame.to_numpy() @ generator.normal(size=(100, 6)) / 5)
    return frame, deployed(frame, signal[:, :3].sum(1) + signal[:, 3:].prod(1) > 0)


def ours(model, rows, background, **settings):
    return mlflow_xai.explain(model, rows, "shapley", background=background, task="regression", **settings).numpy()


def theirs(model, rows, background):
    """Each of SHAP's explainers as a function of its effort. They take numbers, so words go in as codes."""
    both = pd.concat([rows, background])
    words = {name: pd.factorize(both[name]) for name in both.select_dtypes(exclude="number")}
    numbers = both.assign(**{name: codes for name, (codes, _) in words.items()}).to_numpy(float)
    own, references, width = numbers[: len(rows)], numbers[len(rows) :], both.shape[1]

    def f(table):
        frame = pd.DataFrame(table, columns=both.columns)
        return model(frame.assign(**{n: levels.take(frame[n].to_numpy(int)) for n, (_, levels) in words.items()}))

    def permutation(effort):
        explainer = shap.PermutationExplainer(f, shap.maskers.Independent(references, len(references)), seed=0)
        return explainer(own, max_evals=effort * (2 * width + 1), batch_size=2**10, silent=True).values

    def kernel(effort):
        explainer = shap.KernelExplainer(f, references)
        return explainer.shap_values(own, nsamples=effort * 2 * width, l1_reg=False, silent=True)

    def sampling(effort):
        explainer = shap.SamplingExplainer(f, references)
        return explainer.shap_values(own, nsamples=effort * 2 * width * len(references), silent=True)

    return {"PermutationExplainer": permutation, "KernelExplainer": kernel, "SamplingExplainer": sampling}


def timed(truth, work, *arguments, **settings):
    started = time.process_time()
    found = work(*arguments, **settings)
    return time.process_time() - started, float(np.linalg.norm(found - truth) / np.linalg.norm(truth))


def compare(name, frame, model, count, longest):
    """SHAP's effort doubles until its error is down to ours, or it has taken `longest` times our time."""
    rows, background = frame[-count:], frame.sample(REFERENCES, random_state=0)
    if frame.shape[1] <= 12:  # the values over all reference rows are the mean of those over each few
        truth = np.mean([ours(model, rows, background[start : start + 10]) for start in range(0, REFERENCES, 10)], 0)
    else:
        truth = ours(model, rows, background, n_samples=6_000, seed=1)
    seconds, error = min(timed(truth, ours, model, rows, background) for _ in range(3))
    row(name, "`shapley`", f"{error:.2%}", seconds, "")
    for work in theirs(model, rows[:1], background).values():
        work(1)  # SHAP compiles on its first call
    for label, work in theirs(model, rows, background).items():
        effort = 1
        while (found := timed(truth, work, effort))[1] > error and found[0] < longest * seconds:
            effort, last = 2 * effort, found
        ratio = f"over {times(found[0] / seconds)}"
        if found[1] <= error:
            # Between the last two efforts, time and error lie on a power law.
            errors, spent = np.log([found[::-1], (last if effort > 1 else found)[::-1]]).T
            ratio = times(np.exp(np.interp(np.log(error), errors, spent)) / seconds)
        row(name, label, f"{found[1]:.2%}", found[0], ratio)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adult")
    parser.add_argument("--rows", type=int, default=10)
    parser.add_argument(
        "--longest", type=float, default=10, help="The most time that SHAP gets, as a multiple of ours."
    )
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    np.random.seed(0)
    header("Shapley values", "Data", "Explainer", "Error", "CPU time", "Its time for our error, over ours")
    compare("Adult", *adult(given.adult), given.rows, given.longest)
    compare("100 columns", *wide(), max(2, given.rows // 2), given.longest)
