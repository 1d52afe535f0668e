"""A detector: what makes DETR sure that there is a cat or a dog?

    python examples/detector.py path/to/pets

The folder is that of pets.py. The model comes from huggingface.co, and needs the `transformers` extra and timm.
"""

import argparse
from pathlib import Path

import fitting
import mlflow
import numpy as np
import transformers
from PIL import Image

import mlflow_xai

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--samples", type=int, default=8)
given = parser.parse_args()

detector = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
pets = [detector.config.label2id[name] for name in ("cat", "dog")]


def surest_boxes(output):
    """(rows, 2): for each kind of pet, the log-probability of the box that is most likely to hold one."""
    return output.logits.log_softmax(-1)[..., pets].amax(1)


trimaps = sorted(given.folder.glob("**/trimaps/[!.]*.png"))
trimaps = trimaps[:: max(1, len(trimaps) // given.samples)][: given.samples]
data = mlflow_xai.dataset(
    [given.folder / "images" / f"{path.stem}.jpg" for path in trimaps],
    ["cat" if path.stem[0].isupper() else "dog" for path in trimaps],  # as the data set names its files
    boxes=[[Image.fromarray(np.array(Image.open(path)) == 1).getbbox()] for path in trimaps],
)
with mlflow.start_run(run_name="detector"):
    fitting.evaluate(
        detector,
        data,
        output=surest_boxes,
        classes=["cat", "dog"],
        image={"size": 256, "crop": 224, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
        explainers=["attnlrp", "gradcam", "saliency"],
        metrics=["localisation"],
    )
