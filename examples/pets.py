"""A pretrained image classifier on a folder of photos with trimaps.

    python examples/pets.py path/to/pets [--model google/vit-base-patch16-224]

The folder holds images/<name>.jpg and trimaps/<name>.png (or annotations/trimaps) of the Oxford-IIIT Pet Dataset
(Parkhi et al., 2012): https://www.robots.ox.ac.uk/~vgg/data/pets/. The model comes from huggingface.co, and needs the
`transformers` extra.
"""

import argparse
from pathlib import Path

import fitting
import mlflow
import transformers

import mlflow_xai

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--model", default="microsoft/resnet-50")
parser.add_argument("--samples", type=int, default=16)
given = parser.parse_args()

photos = sorted(given.folder.glob("images/*.jpg"))
trimaps = {path.stem: path for path in given.folder.glob("**/trimaps/*.png")}
data = mlflow_xai.dataset(
    photos, masks=[trimaps.get(photo.stem) for photo in photos], ids=[photo.stem for photo in photos]
)
with mlflow.start_run(run_name="pets"):
    pipeline = transformers.pipeline("image-classification", given.model)
    logged = mlflow.transformers.log_model(pipeline, name="model", pip_requirements=["transformers"])
    fitting.evaluate(
        logged.model_uri,
        data,
        mask_values=[1, 3],  # the pet and its border; 2 is the background
        explainers=["gradcam", "guided_gradcam", "saliency", "input_x_gradient"],
        metrics={"localisation": {}, "pixel_flipping": {"steps": 5}, "sparseness": {}},
        max_samples=given.samples,
    )
