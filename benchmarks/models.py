"""The models and data that the benchmarks share. Speed does not depend on the weights, so they are random."""

import io
from functools import partial

import numpy as np
import torch
from torch import nn


def table(columns=30):
    return nn.Sequential(nn.Linear(columns, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))


def small_cnn(first=8, second=16, channels=1, side=28):
    return nn.Sequential(
        *(nn.Conv2d(channels, first, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(first, second, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(second * (side // 4) ** 2, 10)),
    )


def series():
    return nn.Sequential(
        *(nn.Conv1d(1, 32, 9, padding=4), nn.ReLU(), nn.Conv1d(32, 32, 5, padding=2), nn.ReLU()),
        *(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, 2)),
    )


def _convolution(before, after, size, stride):
    return nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.body = nn.Sequential(
            *_convolution(before, after, 3, stride), nn.ReLU(True), *_convolution(after, after, 3, 1)
        )
        self.skip = nn.Sequential(*_convolution(before, after, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x):
        y = self.body(x)
        y += self.skip(x)
        return y.relu_()


def resnet18():
    """He et al., 2016."""
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = (*_convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
    blocks = map(Block, widths, widths[1:])
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))


class DistilBert(nn.Module):
    """Sanh et al., 2019. It takes (rows, embedding, tokens), which is as near as our peers come to text."""

    def __init__(self):
        import transformers

        super().__init__()
        self.model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(num_labels=3))

    def forward(self, embeddings):
        return self.model(inputs_embeds=embeddings.mT).logits


class VisionTransformer(nn.Module):
    """Dosovitskiy et al., 2021."""

    def __init__(self):
        import transformers

        super().__init__()
        self.model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))

    def forward(self, images):
        return self.model(images).logits


KINDS = {
    "ViT-B/16": (VisionTransformer, (3, 224, 224)),
    "table": (table, (30,)),
    "wide table": (partial(table, 80), (80,)),
    "colour CNN": (partial(small_cnn, channels=3, side=64), (3, 64, 64)),
    "small CNN": (small_cnn, (1, 28, 28)),
    "wider CNN": (partial(small_cnn, 32, 64), (1, 28, 28)),
    "ResNet-18": (resnet18, (3, 224, 224)),
    "DistilBERT": (DistilBert, (768, 20)),
}


def make(kind, rows):
    """A model in eval mode, and that many inputs."""
    torch.manual_seed(0)
    model, shape = KINDS[kind]
    return model().eval(), np.random.default_rng(0).standard_normal((rows, *shape), dtype=np.float32)


def pt2(model, inputs):
    """The model as MLflow saves and loads it by default."""
    program = torch.export.export(model, (torch.from_numpy(inputs[:2]),), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file).module()
