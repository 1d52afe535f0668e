"""Us and our peers on equal work, in one run. A ratio is printed only if the two sides' results agree.

python -m benchmarks.speed [suite single sensitivity road interfaces kinds fairness ground_truth]
"""

import json
import subprocess
import sys
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
import torch

import mlflow_xai
from benchmarks import audits, models
from benchmarks.peers import Peer
from benchmarks.timing import DEVICE, fastest, header, in_turns, inside_the_model, row, times

EXPLAINERS = ["saliency", "input_x_gradient"]
SENSITIVITIES = {"max_sensitivity": {}, "avg_sensitivity": {}}
SUITE = {
    "faithfulness_correlation": {"runs": 20},
    **SENSITIVITIES,
    "sparseness": {},
    "complexity": {},
    "random_logit": {},
}
LOCALISATION = ("pointing_game", "relevance_rank_accuracy", "relevance_mass_accuracy")
OPTIONS = {
    "explainers": EXPLAINERS,
    "metrics": SUITE,
    "controls": False,
    "max_samples": None,
    "baseline": 0,
    "channels_last": False,
    "progress": False,
}
ROWS = {"table": (256, 4096), "small CNN": (64, 2048), "ResNet-18": (8, 32)}
SUITE_ROWS = ROWS | {"wide table": (1024,), "colour CNN": (32,), "ResNet-18": (4,)}
SUITE_ROWS |= {"wider CNN": (512,), "DistilBERT": (16,)}
BATCHES = {
    "table": (256, 4096),
    "wide table": (256, 1024),
    "colour CNN": (32,),
    "small CNN": (128, 512),
    "wider CNN": (64, 256),
    "ResNet-18": (8,),
    "DistilBERT": (16,),
}
SINGLE_ROWS = {"table": 1024, "small CNN": 128, "ResNet-18": 8}
STEPS = {"table": 15, "small CNN": 14, "ResNet-18": 21}  # Quantus needs steps that divide the input
if DEVICE == "cuda":
    ROWS = SUITE_ROWS = {"table": (4096,), "small CNN": (1024,), "ResNet-18": (64,), "DistilBERT": (256,)}
    BATCHES = dict.fromkeys(ROWS, (1024,))


def ours(model, data, **options):
    return mlflow_xai.evaluate(model, data, **OPTIONS | options)


def check(results, theirs, inputs):
    """Exact where both sides are deterministic, and in the mean where they draw their own noise."""
    one_channel = inputs.ndim == 2 or inputs.shape[1] == 1  # Quantus removes single values, where we remove pixels
    for (explainer, name), expected in theirs.items():
        found = results.scores[explainer, name].values
        assert np.isfinite(found).all()
        if name in ("sparseness", "complexity"):
            np.testing.assert_allclose(found, expected, rtol=5e-3)
        elif name in LOCALISATION:
            np.testing.assert_allclose(found.mean(), np.mean(expected), atol=0.01)
        elif name in SENSITIVITIES or (name == "faithfulness_correlation" and one_channel):
            np.testing.assert_allclose(
                found.mean(), np.nanmean(expected), rtol=0.1, atol=1 / np.sqrt(len(found)) if "faith" in name else 0
            )


def bare(model, inputs, forwards, gradients, batch):
    """The time of that many plain passes for each row, through the model as the user wrote it."""
    model, x = Peer(model, inputs, batch, DEVICE).model, torch.from_numpy(inputs[:batch]).to(DEVICE)
    with torch.no_grad():
        forward = fastest(lambda: model(x), seconds=1)[0]
    gradient = fastest(lambda: torch.autograd.grad(model(x.requires_grad_())[:, 0].sum(), x), seconds=1)[0]
    return (forwards * forward + gradients * gradient) * len(inputs) / len(x)


def warm_up():
    for kind in ("table", "small CNN"):
        model, inputs = models.make(kind, 2)
        ours(models.pt2(model, inputs), inputs)
        Peer(model, inputs, 2, DEVICE).quantus(EXPLAINERS, SUITE)


def suite():
    header("The suite", "Model", "Rows", "Quantus", "Ours", "Ratio", "Ours on pt2", "Bare passes")
    for kind, sizes in SUITE_ROWS.items():
        for rows in sizes:
            model, inputs = models.make(kind, rows)
            peers = [partial(Peer(model, inputs, batch, DEVICE).quantus, EXPLAINERS, SUITE) for batch in BATCHES[kind]]
            forms = [[partial(ours, form, inputs)] for form in (model, models.pt2(model, inputs))]
            (slow, theirs), (eager, results), (logged, exported) = in_turns(peers, *forms)
            for found in (results, exported):
                check(found, theirs, inputs)
            row(kind, rows, slow, eager, times(slow / eager), logged, bare(model, inputs, 21, 12, BATCHES[kind][-1]))


def _alone(kind, name, given):
    """Quantus's time over ours for one metric and one explainer."""
    one_pass = not given and name not in SENSITIVITIES
    model, inputs = models.make(kind, SINGLE_ROWS[kind] * (8 if kind == "ResNet-18" and one_pass else 1))
    metric = {name: {"steps": STEPS[kind]} if name == "pixel_flipping" else given}
    masks = (inputs if kind == "table" else inputs[:, 0]) > 1 if name in LOCALISATION else None
    if masks is not None:
        masks[..., 0] = True
    peers = [
        partial(Peer(model, inputs, size, DEVICE, masks).quantus, EXPLAINERS[1:], metric) for size in BATCHES[kind]
    ]
    options = {"explainers": EXPLAINERS[1:], "metrics": metric, "pooling": "sum,abs", "heatmaps": 0}
    (slow, theirs), (quick, results) = in_turns(
        peers, [lambda: ours(model, mlflow_xai.dataset(inputs, masks=masks), **options)]
    )
    check(results, theirs, inputs)
    return times(slow / quick)


def single():
    header("One metric alone, against Quantus", "Metric", *(f"{kind}, {n} rows" for kind, n in SINGLE_ROWS.items()))
    wanted = {
        "pixel_flipping": {"steps": 14},
        "road": {},
        "model_parameter_randomisation": {"stages": 100},
    }
    for name, given in (wanted | SUITE | {name: {} for name in LOCALISATION}).items():
        # For ROAD a table has no grid, and Quantus fails on RGB.
        row(
            name, *("" if name == "road" and kind != "small CNN" else _alone(kind, name, given) for kind in SINGLE_ROWS)
        )


def sensitivity():
    header("Both sensitivities for two explainers", "Model", "Rows", "captum.metrics", "Ours", "Ratio")
    for kind, sizes in ROWS.items():
        model, inputs = models.make(kind, sizes[-1] // (2 if kind == "ResNet-18" else 1))
        peers = [
            partial(Peer(model, inputs, batch, DEVICE).captum_sensitivities, EXPLAINERS) for batch in BATCHES[kind]
        ]
        (slow, theirs), (quick, results) = in_turns(peers, [partial(ours, model, inputs, metrics=SENSITIVITIES)])
        if kind != "ResNet-18":  # Captum does not sum the channels
            check(results, theirs, inputs)
        row(kind, len(inputs), slow, quick, times(slow / quick))


def road():
    import quantus

    from mlflow_xai.passes.imputation import impute

    header("ROAD's imputation of one 224x224 RGB image at nine levels", "Map", "Quantus", "Ours", "Ratio")
    torch.manual_seed(0)
    image, blob = (
        torch.nn.functional.interpolate(torch.randn(1, *shape), 224, mode="bilinear")
        for shape in ((3, 56, 56), (1, 7, 7))
    )
    for name, relevance in {"scattered, as saliency": torch.rand(224, 224), "smooth, as Grad-CAM": blob[0, 0]}.items():
        relevance[:, [0, -1]] = -9  # Quantus takes the end of one row for a neighbour of the start of the next
        gone = torch.stack([relevance > relevance.quantile(1 - tenth / 10) for tenth in range(1, 10)])
        removed = [np.flatnonzero(level) for level in gone]
        slow, theirs = fastest(
            lambda removed=removed: [quantus.noisy_linear_imputation(image[0].numpy(), r, 0) for r in removed]
        )
        quick, found = fastest(partial(impute, image.to(DEVICE), gone[:, None, None].to(DEVICE)))
        np.testing.assert_allclose(found[:, 0].cpu(), theirs, atol=2e-3)
        row(name, slow, quick, times(slow / quick))


def _outside(name, model, data, **options):
    with inside_the_model() as spent:
        total, _ = fastest(partial(mlflow_xai.evaluate, model, data, progress=False, **options), most=1)
    row(name, total, spent[0], f"{1 - spent[0] / total:.0%}")


def kinds():
    import transformers
    from PIL import Image

    header("Each kind of data with the default options", "Work", "All", "In the model", "Outside")
    _outside("table, 256 rows", *models.make("table", 256))
    _outside(
        "series, 64 rows", models.series().eval(), np.random.default_rng(0).standard_normal((64, 1, 150), np.float32)
    )
    model, inputs = models.make("small CNN", 64)
    _outside("image arrays, 64 rows", model, inputs)
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.png") for number in range(64)]
        for file, image in zip(files, inputs):
            Image.fromarray((image[0] * 40 + 128).clip(0, 255).astype(np.uint8)).save(file)
        _outside("image files, 64 rows", model, mlflow_xai.dataset(files))
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = ["a gripping film, with two fine actors at its heart", "slow, dull and far too long for its thin plot"] * 2
    pipeline = transformers.pipeline("text-classification", name, device="cpu")
    _outside("DistilBERT, 4 rows, input_x_gradient", pipeline, mlflow_xai.dataset(texts), explainers="input_x_gradient")


def interfaces():
    import mlflow

    header(
        "The suite through each interface, on pt2",
        "Model",
        "Rows",
        "mlflow_xai.evaluate",
        "mlflow.evaluate",
        "Command line",
    )
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
        Path("config.yaml").write_text(json.dumps(OPTIONS))
        for kind, sizes in ROWS.items():
            model, inputs = models.make(kind, sizes[0 if kind == "ResNet-18" else -1])
            labels = np.zeros(len(inputs), dtype=int)
            np.savez("data.npz", inputs=inputs, targets=labels)
            with mlflow.start_run():
                uri = mlflow.pytorch.log_model(
                    model, name="model", input_example=inputs[:2], pip_requirements=[]
                ).model_uri
            data = mlflow_xai.dataset(inputs, labels)
            tracked = partial(
                mlflow.models.evaluate, uri, data, model_type="classifier", evaluators="xai", evaluator_config=OPTIONS
            )
            command = [sys.executable, "-m", "mlflow_xai", "evaluate", uri, "data.npz", "--config", "config.yaml"]
            works = partial(ours, uri, data), tracked, partial(subprocess.run, command, check=True, capture_output=True)
            row(kind, len(inputs), *(fastest(work)[0] for work in works))
    helping = partial(subprocess.run, [sys.executable, "-m", "mlflow_xai", "--help"], check=True, capture_output=True)
    row("`--help`", "", "", "", fastest(helping)[0])


SECTIONS = {
    work.__name__: work
    for work in (suite, single, sensitivity, road, kinds, interfaces, audits.fairness, audits.ground_truth)
}

if __name__ == "__main__":
    where = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"torch {torch.__version__} on {where}")
    torch.backends.cudnn.allow_tf32 = False  # both sides at full precision
    warm_up()
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
