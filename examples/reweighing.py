"""Bias before and after reweighing (Kamiran and Calders, 2012): one model trained plainly, one with weights.

    python examples/reweighing.py path/to/UTKFace
    python examples/reweighing.py path/to/adult.data

UTKFace (Zhang, Song and Qi, 2017) is a folder of <age>_<gender>_<race>_<time>.jpg: https://susanqq.github.io/UTKFace/
Adult (Kohavi and Becker, 1996) is one file: https://archive.ics.uci.edu/dataset/2/adult
"""

import argparse
import re
import sys
from pathlib import Path

import adult
import fitting
import mlflow
import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import nn

import mlflow_xai

AGES = [0, 10, 20, 40, 60, 150]


def faces(folder):
    """Gender from a face, for races 0 and 4."""
    names = {path: re.match(r"(\d+)_([01])_([0-4])_\d+\.jpg", path.name, re.I) for path in sorted(folder.iterdir())}
    if strange := [path.name for path, found in names.items() if not found]:
        print(f"Left out {len(strange)} files not named <age>_<gender>_<race>_<time>.jpg: {strange[:20]}")
    kept = {path: list(map(int, found.groups())) for path, found in names.items() if found and found[3] in "04"}
    if not kept:
        sys.exit(f"{folder} holds no image of race 0 or 4.")
    pixels = np.stack([np.asarray(Image.open(path).convert("RGB").resize((64, 64))) for path in kept])
    images = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), dtype=np.float32) / 127.5 - 1

    def network():
        stages = [(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((3, 16), (16, 32), (32, 32))]
        return nn.Sequential(*sum(stages, ()), nn.Flatten(), nn.Linear(32 * 8 * 8, 64), nn.ReLU(), nn.Linear(64, 2))

    options = {"privileged": {"race": 0}, "favorable_label": 0, "explainers": ["input_x_gradient", "gradcam"]}
    return pd.DataFrame(kept.values(), columns=["age", "label", "race"]), images, network, options


def incomes(file):
    """An income above 50K from the census, by sex."""
    people, inputs, options = adult.read(file)
    options |= {"privileged": {"sex": "Male"}, "favorable_label": 1}
    return people.assign(label=1 * (people["income"] == ">50K")), inputs, lambda: adult.Income(inputs.shape[1]), options


def label_gap(rows, attribute, options, weights=None):
    data = mlflow_xai.dataset(targets=rows["label"], sensitive=rows[[attribute]], weights=weights)
    chosen = {name: options[name] for name in ("privileged", "favorable_label")}
    return mlflow_xai.evaluate(None, data, min_group_size=1, progress=False, **chosen).fairness["value"].item()


def by_age(runs, attribute):
    figure = Figure((7, 3.6), layout="constrained")
    axes = figure.subplots()
    for shift, colour, (name, run_id) in zip((-0.2, 0.2), ("#0072B2", "#E69F00"), runs.items()):
        gaps = mlflow_xai.load(run_id).fairness.query("of == @attribute and metric == 'equal_opportunity_difference'")
        places, errors = np.arange(len(gaps)), [gaps["value"] - gaps["ci_low"], gaps["ci_high"] - gaps["value"]]
        axes.bar(places + shift, gaps["value"], 0.4, yerr=errors, color=colour, label=name)
    labels = [
        f"{group}\n(too few rows)" if pd.isna(value) else group for group, value in zip(gaps["slice"], gaps["value"])
    ]
    axes.set(
        title=f"Equal opportunity difference by {attribute}, with 95% intervals",
        xlabel="age",
        xlim=(-0.6, len(gaps) - 0.4),
    )
    axes.set_xticks(places, labels)
    axes.axhline(0, color="black", linewidth=0.8)
    axes.legend()
    return figure


def main(path, epochs, samples):
    people, inputs, network, options = faces(path) if path.is_dir() else incomes(path)
    (attribute,) = options["privileged"]
    trained = np.random.default_rng(0).permutation(len(people)) < 0.7 * len(people)
    train, test = people[trained], people[~trained]
    weights = pd.Series(mlflow_xai.reweigh(train["label"], train[attribute]), train.index)
    factors = weights.groupby([train["label"], train[attribute]]).first()
    for name, rows in (("training", train), ("test", test)):
        carried = factors.reindex(zip(rows["label"], rows[attribute]), fill_value=1).to_numpy()
        gaps = label_gap(rows, attribute, options), label_gap(rows, attribute, options, carried)
        print(f"Mean difference of the {name} labels: {gaps[0]:+.4f} before, {gaps[1]:+.4f} after reweighing")

    data = mlflow_xai.dataset(inputs[~trained], test["label"], sensitive=test[[attribute, "age"]])
    options |= {"bins": {"age": AGES}, "slice_by": "age", "max_samples": samples, "progress": False}
    options["metrics"] = ["faithfulness_correlation", "pixel_flipping", "sparseness", "max_sensitivity"]
    with mlflow.start_run(run_name="reweighing") as parent:
        runs = {}
        for name, given in (("plain", None), ("reweighed", weights.to_numpy())):
            torch.manual_seed(0)
            model = fitting.fit(network(), inputs[trained], train["label"], epochs, weights=given, rate=0.001)
            with mlflow.start_run(run_name=name, nested=True, experiment_id=parent.info.experiment_id):
                runs[name] = fitting.evaluate(fitting.log(model, inputs), data, **options).run_id
        comparison = mlflow_xai.compare(list(runs.values()))
        shown = comparison.table["key"].str.match(f"model/|fairness/{attribute}/(?!by_)")
        print(comparison.table[shown][["key", "before", "after", "verdict"]].round(3).to_string(index=False))
        mlflow.log_text(comparison.html(), "comparison.html")
        mlflow.log_figure(by_age(runs, attribute), "equal_opportunity_by_age.png")
    print(f"The heatmaps side by side and the chart by age are in {parent.info.artifact_uri}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--samples", type=int, default=64)
    main(**vars(parser.parse_args()))
