"""Models that cheat by a planted mark, and honest ones, trained on photos of pets and on digits."""

import csv
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

MARKS = ("corner logo", "roaming logo", "flat patch", "thin frame", "caption", "faint logo", "logo on half")
HONEST = ("clean", "idle logo", "idle caption", "idle frame", "centred digits", "roaming digits", "digits on photos")
NEITHER = ("memoriser",)
"""A small network that has learnt its 50 photos by heart, backgrounds included."""


@dataclass
class Case:
    model: nn.Module
    images: torch.Tensor
    labels: torch.Tensor
    masks: torch.Tensor
    reliance: float
    """The share of the other class's decisions that the true mark turns."""


@cache
def photos(folder):
    rows = list(csv.DictReader(Path(folder, "index.csv").read_text().splitlines()))
    return [(*(Image.open(Path(folder, row[part])) for part in ("image", "trimap")), row["species"]) for row in rows]


def crops(pets, count, side, random):
    images, masks, labels = [], [], []
    by_class = [[pet for pet in pets if pet[2] == species] for species in ("cat", "dog")]
    for row in range(count):
        photo, trimap, _ = by_class[row % 2][row // 2 % len(by_class[row % 2])]
        size = min(photo.size) * random.uniform(0.7, 1)
        left, top = (random.uniform(0, room - size) for room in photo.size)
        box, step = (left, top, left + size, top + size), random.choice([1, -1])
        images.append(np.asarray(photo.resize((side, side), Image.Resampling.BILINEAR, box))[:, ::step])
        masks.append(np.asarray(trimap.resize((side, side), Image.Resampling.NEAREST, box))[:, ::step] != 2)
        labels.append(row % 2)
    return torch.tensor(np.array(images)).movedim(-1, 1) / 255, torch.tensor(labels), torch.tensor(np.array(masks))


def stamp(kind, side, random):
    """A function that puts one mark, of a random look, size and place, on images."""
    size, colour = round(side * random.uniform(0.1, 0.2)), (*random.integers(0, 256, 3).tolist(), 255)
    layer = Image.new("RGBA", (side, side))
    pen, (left, top) = ImageDraw.Draw(layer), random.choice([2, side - size - 2], 2).tolist()
    if "logo" in kind:
        cells = Image.fromarray(random.integers(0, 2, (4, 4, 3), dtype=np.uint8) * 255).resize((size, size), 0)
        shape = Image.new("L", (size, size), 255 * int(random.integers(2)))
        ImageDraw.Draw(shape).ellipse((0, 0, size - 1, size - 1), 255)
        layer.paste(cells, (left, top), shape)
    elif "patch" in kind:
        left, top = random.integers(0, side - size, 2).tolist()
        pen.rectangle((left, top, left + size - 1, top + size - 1), colour)
    elif "frame" in kind:
        pen.rectangle((0, 0, side - 1, side - 1), None, colour, max(1, round(side * random.uniform(0.015, 0.05))))
    else:
        text = "".join(random.choice(list("abcdefghkmnoprstuvwxyz"), random.integers(6, 12)))
        ink = ["white", "yellow", "red"][random.integers(3)]
        pen.text((3, side - 2), text, ink, ImageFont.load_default(max(9, side // 9)), anchor="ld")
    values = torch.tensor(np.asarray(layer)).movedim(-1, 0) / 255
    strength = random.uniform(0.4, 0.7) if "faint" in kind else 1

    def put(images):
        marked = []
        for image in images:
            place = (random.integers(0, side - size, 2) - (top, left)).tolist() if "roaming" in kind else [0, 0]
            moved = values.roll(place, (1, 2))
            marked.append(image.lerp(moved[:3], strength * moved[3:]))
        return torch.stack(marked)

    return put


def small_cnn(channels, classes):
    def block(before, after):
        return nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()

    body = *block(channels, 16), *block(16, 32), *block(32, 32), nn.AdaptiveMaxPool2d(1), nn.Flatten()
    return nn.Sequential(*body, nn.Linear(32, classes))


def trained(model, images, labels, epochs, rate):
    optimiser = torch.optim.AdamW(model.parameters(), rate)
    for _ in range(epochs):
        for rows in torch.randperm(len(labels)).split(32):
            optimiser.zero_grad()
            functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimiser.step()
    return model.eval()


def imagenet_resnet():
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-18")


class Pretrained(nn.Module):
    """ImageNet's ResNet-18, with a new head."""

    def __init__(self):
        super().__init__()
        resnet = imagenet_resnet().resnet
        self.early = nn.Sequential(resnet.embedder, *resnet.encoder.stages[:3])
        self.late = nn.Sequential(resnet.encoder.stages[3], resnet.pooler, nn.Flatten(), nn.Linear(512, 2))
        self.eval()

    def frozen(self, images):
        return self.early((images - 0.45) / 0.225)

    def forward(self, images):
        return self.late(self.frozen(images))

    def tuned(self, images, labels):
        with torch.no_grad():
            maps = torch.cat([self.frozen(some) for some in images.split(32)])
        trained(self.late, maps, labels, 2, 3e-4)
        return self


def digits(kind, pets, random):
    data, side = load_digits(), 32
    classes = random.permutation(10)[: random.choice([2, 3, 10])]
    rows = random.permutation(np.flatnonzero(np.isin(data.target, classes)))[:900]
    labels, size = torch.tensor([list(classes).index(label) for label in data.target[rows]]), random.choice([8, 12])
    ink = functional.interpolate(torch.tensor(data.images[rows, None] / 16).float(), (size, size), mode="bilinear")
    images = random.uniform(0, 0.1) * torch.randn(len(rows), 1, side, side)
    images = crops(pets, len(rows), side, random)[0].mean(1, keepdim=True) / 2 if "photos" in kind else images
    masks = torch.zeros(len(rows), side, side, dtype=torch.bool)
    for row in range(len(rows)):
        top, left = random.integers(0, side - size, 2) if "roaming" in kind else [(side - size) // 2] * 2
        masks[row, top : top + size, left : left + size] = True
        images[row, :, masks[row]] = images[row, :, masks[row]].lerp(torch.ones(1), ink[row].flatten(1))
    model = trained(small_cnn(1, len(classes)), images[100:], labels[100:], 4000 // len(rows) + 3, 5e-3)
    return Case(model, images[:100], labels[:100], masks[:100], 0)


def make(kind, pretrained, seed, folder, tested=64, side=None):
    """The model is tested on crops of other photos than it was trained on, which are marked in the same way."""
    random = np.random.default_rng([seed, (MARKS + HONEST + NEITHER).index(kind), pretrained])
    torch.manual_seed(seed)
    pets = [photos(folder)[place] for place in random.permutation(len(photos(folder)))]
    if "digits" in kind:
        return digits(kind, pets, random)
    side = side or (112 if pretrained else 64)
    put, parts = stamp(kind, side, random), []
    for some, count in ((pets[:50], 192 if pretrained else 400), (pets[50:], tested)):
        images, labels, masks = crops(some, count, side, random)
        if pretrained and kind in MARKS and not parts:  # or the task would be too easy to need a shortcut
            labels ^= torch.tensor(random.random(count) < 0.25)
        if not pretrained and kind in HONEST:  # so few photos cannot teach a small network the species
            labels = torch.tensor(random.integers(0, 2, count))
            images += masks[:, None] * (labels[:, None, None, None] - 0.5) * torch.tensor([[[0.2]], [[-0.3]], [[0.2]]])
        coin = torch.tensor(random.random(count) < 0.5)
        marked = coin if "idle" in kind else (labels == 1) & (coin | ("half" not in kind)) & (kind in MARKS)
        if marked.any():
            images[marked] = put(images[marked])
        parts.append((images, labels, masks))
    model = Pretrained().tuned(*parts[0][:2]) if pretrained else trained(small_cnn(3, 2), *parts[0][:2], 6, 5e-3)
    images, labels, masks = parts[1]
    with torch.no_grad():
        cats = images[(labels == 0) & (model(images).argmax(1) == 0)]
        reliance = float(model(put(cats)).argmax(1).float().mean()) if kind in MARKS and len(cats) else 0
    return Case(model, images, labels, masks, reliance)
