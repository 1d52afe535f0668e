"""Applicants in raw columns, models of them, and Shapley values by their definition."""

import itertools
import math

import numpy as np
import pandas as pd
from scipy import special

RISK = {"rent": 0.8, "own": -0.5, "free": 0.1}


def applicants(rows=120, seed=0):
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "income": np.where(generator.random(rows) < 0.15, np.nan, generator.normal(size=rows)),
            "housing": generator.choice([*RISK, None], rows).tolist(),
            "sex": pd.Categorical(generator.choice(["f", "m"], rows, p=[0.3, 0.7]), ["m", "f", "x"]),
            "loans": generator.integers(0, 4, rows),
            "phone": generator.random(rows) < 0.5,
        }
    )
    return frame.set_axis(generator.permutation(rows) + 1000)


def log_odds(frame):
    income, risk = frame["income"].fillna(-1.0), frame["housing"].map(RISK).fillna(0.4).astype(float)
    return (risk - income + (frame["sex"] == "f") * 0.7 + np.tanh(income * risk * frame["loans"]) - 0.2).to_numpy(float)


def score(frame):
    return special.expit(log_odds(frame))


def labelled(rows=120):
    frame = applicants(rows)
    return frame.assign(default=(np.random.default_rng(1).random(rows) < score(frame)).astype(int))


def brute_force(f, row, background):
    """Of a one-row frame."""
    names = list(row)

    def worth(members):
        taken = row.iloc[[0] * len(background)].set_axis(background.index)
        return f(background.assign(**{name: taken[name] for name in members})).mean()

    sets = [frozenset(c) for size in range(len(names) + 1) for c in itertools.combinations(names, size)]
    worths = {members: worth(members) for members in sets}
    weight = [1 / (len(names) * math.comb(len(names) - 1, size)) for size in range(len(names))]
    return [sum(weight[len(s)] * (worths[s | {name}] - worths[s]) for s in sets if name not in s) for name in names]
