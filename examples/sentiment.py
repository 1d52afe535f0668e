"""Text: DistilBERT's sentiment, with tokens as features.

    python examples/sentiment.py path/to/SST-2/dev.tsv

The data is SST-2 (Socher et al., 2013) as GLUE lays it out: https://gluebenchmark.com/tasks. The model comes from
huggingface.co, and needs the `transformers` extra.
"""

import argparse
import csv

import fitting
import mlflow
import pandas as pd
import transformers

import mlflow_xai

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("--samples", type=int, default=16)
given = parser.parse_args()

reviews = pd.read_csv(given.file, sep="\t", quoting=csv.QUOTE_NONE)
with mlflow.start_run(run_name="sentiment"):
    pipeline = transformers.pipeline(
        "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    logged = mlflow.transformers.log_model(pipeline, name="model", pip_requirements=["transformers"])
    fitting.evaluate(
        logged.model_uri,
        mlflow_xai.dataset(reviews["sentence"], reviews["label"].map({0: "NEGATIVE", 1: "POSITIVE"})),
        explainers=["attnlrp", "integrated_gradients", "occlusion"],
        metrics=["pixel_flipping", "comprehensiveness", "sufficiency", "completeness"],
        max_samples=given.samples,
    )
