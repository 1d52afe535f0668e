"""A segmenter: what makes it call so much of the picture a pet?

    python examples/segmenter.py path/to/pets

The folder is that of pets.py. The segmenter is a pretrained ResNet-18 whose classifier runs at every position. It comes
from huggingface.co, and needs the `transformers` extra.
"""

import argparse
from pathlib import Path

import fitting
import mlflow
import torch
import transformers

import mlflow_xai

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--samples", type=int, default=8)
given = parser.parse_args()
PETS = [*range(151, 269), *range(281, 286)]  # ImageNet's dogs and cats


class Segmenter(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        classifier = transformers.AutoModelForImageClassification.from_pretrained(name)
        self.body, self.head = classifier.resnet, classifier.classifier[-1]

    def forward(self, images):
        """(rows, classes, height, width)"""
        return self.head(self.body(images).last_hidden_state.movedim(1, -1)).movedim(-1, 1)


def pet_area(logits):
    """(rows,): the share of the picture that is a pet."""
    return logits.softmax(1)[:, PETS].sum(1).mean((1, 2))


photos = sorted(given.folder.glob("images/*.jpg"))
trimaps = {path.stem: path for path in given.folder.glob("**/trimaps/*.png")}
with mlflow.start_run(run_name="segmenter"):
    fitting.evaluate(
        Segmenter("microsoft/resnet-18"),
        mlflow_xai.dataset(photos, masks=[trimaps.get(photo.stem) for photo in photos]),
        output=pet_area,
        task="regression",
        image=transformers.AutoImageProcessor.from_pretrained("microsoft/resnet-18"),
        mask_values=[1, 3],
        explainers=["saliency", "input_x_gradient"],
        metrics=["localisation"],
        max_samples=given.samples,
    )
