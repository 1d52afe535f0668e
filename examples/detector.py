"""A detector: what makes DETR call the pet that it finds a cat, or a dog?

    python examples/detector.py path/to/pets

The folder is that of pets.py. The model comes from huggingface.co, and needs the `transformers` extra.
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

# The checkpoint's backbone is timm's ResNet. These names load it into transformers' own, which spares us timm.
NAMES = {
    r"\.model\.conv1": ".model.embedder.embedder.convolution",
    r"\.model\.bn1": ".model.embedder.embedder.normalization",
}
for stage in range(4):
    old, new = rf"\.layer{stage + 1}\.(\d+)\.", rf".encoder.stages.{stage}.layers.\1."
    NAMES |= {f"{old}downsample.0": f"{new}shortcut.convolution", f"{old}downsample.1": f"{new}shortcut.normalization"}
    for n in range(3):
        NAMES |= {
            f"{old}conv{n + 1}": f"{new}layer.{n}.convolution",
            f"{old}bn{n + 1}": f"{new}layer.{n}.normalization",
        }
detector = transformers.AutoModelForObjectDetection.from_pretrained(
    "facebook/detr-resnet-50", backbone_config=transformers.ResNetConfig(out_features=["stage4"]), key_mapping=NAMES
)
pets = [detector.config.label2id[name] for name in ("cat", "dog")]


def surest_box(output):
    """(rows, 2): the logits of cat and dog, in the box that is most likely to hold either."""
    box = output.logits.softmax(-1)[..., pets].sum(-1).argmax(1)
    return output.logits[range(len(box)), box][:, pets]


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
        output=surest_box,
        classes=["cat", "dog"],
        image={"size": 256, "crop": 224, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
        explainers=["gradcam", "attnlrp"],
        metrics=["localisation"],
    )
