"""Pretrained transformers: how good their explanations are, what they cost, and whether data keeps up with them.

    python -m benchmarks.attention path/to/data [text images reading lxt]

The data folder holds sst2/dev.tsv and pets/, as the examples take them. Times are CPU seconds, with the sides in turns.
The last part needs `pip install --no-deps lxt`.
"""

import csv
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
import transformers
from PIL import Image

import mlflow_xai
from benchmarks.timing import header, row
from mlflow_xai.config import Options
from mlflow_xai.explainers.registry import METHODS, Explainer
from mlflow_xai.explainers.request import Request
from mlflow_xai.predictors.predictor import open_predictor

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def cpu_seconds(*works, rounds=2):
    def timed(work):
        before = time.process_time()
        work()
        return time.process_time() - before

    return np.min([[timed(work) for work in works] for _ in range(rounds)], axis=0).tolist()


def sentences(folder, count):
    reviews = pd.read_csv(folder / "sst2/dev.tsv", sep="\t", quoting=csv.QUOTE_NONE)
    return reviews["sentence"].sample(count, random_state=1).tolist()


def ready(model, inputs, name):
    """The work of one explainer on those rows, without the checks that come once in a run."""
    samples = mlflow_xai.dataset(inputs).samples
    with torch.no_grad():
        opened = open_predictor(model, samples, Options(), torch.device("cpu")).explainable(
            samples, Options(progress=False)
        )
    batches = opened.reader.batches(np.arange(samples.size), 8)
    return [
        lambda own=own: [Explainer(own, METHODS[own])(Request.of(opened, opened.reader, rows, 0)) for rows in batches]
        for own in (name, "input_x_gradient")
    ]


def graded(model, data, metric, explainers, inputs, **options):
    results = mlflow_xai.evaluate(model, data, explainers=explainers, metrics=[metric], progress=False, **options)
    header(f"{metric}, {model.model.name_or_path}", "Explainer", "Rows", "Mean", "95% interval")
    for found in results.summary.itertuples():
        row(found.explainer, found.n, f"{found.mean:.2f}", f"{found.ci_low:.2f} to {found.ci_high:.2f}")
    ours, gradient = cpu_seconds(*ready(model, inputs, "attnlrp"))
    print(f"\nattnlrp costs {ours / gradient:.2f} gradients ({ours:.2f} s against {gradient:.2f} s).", flush=True)


def text(folder):
    pipeline, texts = transformers.pipeline("text-classification", SENTIMENT), sentences(folder, 40)
    graded(pipeline, texts, "faithfulness_correlation", ["attnlrp", "input_x_gradient"], texts[:20])


def images(folder):
    pets = pd.read_csv(folder / "pets/index.csv").sample(20, random_state=1)
    photos, trimaps = ([folder / "pets" / name for name in pets[column]] for column in ("image", "trimap"))
    pipeline = transformers.pipeline("image-classification", "google/vit-base-patch16-224")
    data, explainers = mlflow_xai.dataset(photos, masks=trimaps), ["attnlrp", "gradcam"]
    graded(pipeline, data, "relevance_mass_accuracy", explainers, photos[:2], mask_values=[1, 3])


def reading(folder):
    def predict(model, inputs, **options):
        data = mlflow_xai.dataset(inputs, [0] * len(inputs))
        return lambda: mlflow_xai.evaluate(model, data, metrics=["fairness"], progress=False, **options)

    header("Predictions", "Rows", "Ours", "Against", "Its time")
    pipeline, texts = transformers.pipeline("text-classification", SENTIMENT), sentences(folder, 200)
    tokens = sum(map(len, pipeline.tokenizer(texts)["input_ids"]))
    alike = ["good " * (round(tokens / len(texts)) - 2)] * len(texts)
    works = predict(pipeline, texts), predict(pipeline, alike), lambda: pipeline(texts, batch_size=32)
    ours, *others = cpu_seconds(*works)
    for name, seconds in zip(("as many tokens in texts of one length", "the pipeline, in batches of 32"), others):
        row("200 sentences", ours, name, seconds)
    photos = sorted(folder.glob("pets/images/*.jpg"))
    pipeline = transformers.pipeline("image-classification", "microsoft/resnet-18")
    pixels = pipeline.image_processor([Image.open(photo) for photo in photos], return_tensors="np")["pixel_values"]
    works = predict(pipeline.model, photos, image={"size": 256, "crop": 224}), predict(pipeline.model, pixels)
    ours, arrays = cpu_seconds(*works, rounds=1)
    row(f"{len(photos)} JPEG files, ResNet-18", ours, "the same from an array", arrays)


def lxt(folder):
    """LXT patches classes for the whole process, so it runs last."""
    # LXT 2.1's copy of BERT does not import under transformers 5, and it has no rules for DistilBERT.
    for name in ("bert", "vit_torch"):
        sys.modules[f"lxt.efficient.models.{name}"] = mock.Mock()
    from lxt.efficient import monkey_patch
    from transformers.models.gpt2 import modeling_gpt2

    name, settings = "distilbert/distilgpt2", {"attn_implementation": "eager", "use_cache": False}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **settings).requires_grad_(False)
    ids = torch.tensor([found[:16] for found in tokenizer(sentences(folder, 40))["input_ids"] if len(found) >= 16][:8])
    endings = tokenizer(" good bad and")["input_ids"]
    ours = mlflow_xai.explain(model, ids, "attnlrp", target=0, output=lambda output: output.logits[:, -1, endings])
    with mock.patch.object(modeling_gpt2, "ALL_ATTENTION_FUNCTIONS", modeling_gpt2.ALL_ATTENTION_FUNCTIONS):
        monkey_patch(modeling_gpt2)  # it makes a plain dict of those, which transformers 5 cannot use
    vectors = model.get_input_embeddings()(ids).requires_grad_()
    model(inputs_embeds=vectors).logits[:, -1, endings[0]].sum().backward()
    theirs = (vectors * vectors.grad).sum(2).detach()
    gap = (ours - theirs).abs().max() / theirs.abs().max()
    print(f"\nOn {name}, we differ from LXT by {gap:.1e} of its largest value.")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    for part in sys.argv[2:] or ["text", "images", "reading", "lxt"]:
        {"text": text, "images": images, "reading": reading, "lxt": lxt}[part](Path(sys.argv[1]))
