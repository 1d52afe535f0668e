"""Chooses the samples that are drawn as heatmaps, and keeps what it takes to draw them."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mlflow_xai.core.results import Picture
from mlflow_xai.data.texts import Tokens
from mlflow_xai.engine.plan import Plan
from mlflow_xai.engine.subject import Subject
from mlflow_xai.passes.batch import Batch, Explanation

LONGEST_SIDE = 224
_LEADS = ("relevance_mass_accuracy", "faithfulness_correlation")


def lead(plan: Plan) -> tuple[str, str]:
    """The explainer and the metric by which samples are the worst or the best."""
    own = [task for task in plan.tasks if task[0] not in plan.controls]
    return next((task for name in _LEADS for task in own if task[1] == name), own[0])


def extremes(scores: np.ndarray, heatmaps: int) -> tuple[np.ndarray, np.ndarray]:
    """The places of the lowest and of the highest scores, as many as could be drawn. Ties go to the earlier."""
    count = min(heatmaps // 3 + typical_count(heatmaps), np.count_nonzero(~np.isnan(scores)))
    return np.argsort(scores, kind="stable")[:count], np.argsort(-scores, kind="stable")[:count]


def typical_count(heatmaps: int) -> int:
    return heatmaps - 2 * (heatmaps // 3)


def roles(
    rows: np.ndarray, gains: np.ndarray, shown: np.ndarray, kept: Collection[int], heatmaps: int
) -> dict[int, str]:
    """Row to "typical", "worst" or "best". The typical ones are chosen by the seed alone, so runs share them."""
    shown_rows = [row for row in shown.tolist() if row in kept]
    chosen = dict.fromkeys(shown_rows[: typical_count(heatmaps)], "typical")
    for role, places in zip(("worst", "best"), extremes(gains, heatmaps)):
        fresh = [row for row in rows[places].tolist() if row not in chosen and row in kept]
        chosen |= dict.fromkeys(fresh[: heatmaps // 3], role)
    spare = [row for row in shown_rows if row not in chosen]
    return chosen | dict.fromkeys(spare[: heatmaps - len(chosen)], "typical")


def pictures(
    subject: Subject, batch: Batch, explanations: list[Explanation], places: np.ndarray
) -> dict[int, list[Picture]]:
    """Each of these rows' pictures, one for each input."""
    if not len(places):
        return {}
    features, rows = batch.features, batch.query.rows[places].tolist()
    inputs = batch.query.inputs[places]
    masks = None if batch.masks is None else batch.masks[places]
    if features.kind in ("table", "text"):
        maps = {e.explainer.label: e.relevance[places] for e in explanations}
        values = features.total(inputs)
        if features.owners is not None:
            values[:, features.owners.bincount() > 1] = np.nan
        words = subject.source.words if isinstance(subject.source, Tokens) else lambda _: list(features.names)
        values = values[:, :0] if features.kind == "text" or subject.source is None else values
        return {row: [p] for row, p in zip(rows, _each(values, maps, masks, [words(row) for row in rows]))}

    ends = (inputs.amin(), inputs.amax()) if subject.profile is None else (subject.profile.low, subject.profile.high)
    scaled = ((inputs - ends[0]) / (ends[1] - ends[0])).nan_to_num(0.5)
    names = iter(name for name in features.columns if not name.startswith("input "))
    by_input = []
    for number, part in enumerate(features.split(inputs)):
        maps = {e.explainer.label: features.split(e.packed[places])[number] for e in explanations}
        maps = {label: found.sum(1) if part.ndim > 2 else found for label, found in maps.items()}
        mask = None if masks is None or number else masks.unflatten(1, features.grid)
        if part.ndim > 3:
            part = (
                (_small(features.split(scaled)[number][:, : 3 if part.shape[1] in (3, 4) else 1]) * 255).round().byte()
            )
            maps = {label: _small(found[:, None])[:, 0] for label, found in maps.items()}
            mask = None if mask is None else _small(mask[:, None].float())[:, 0] >= 0.5
        labels = [next(names, "") for _ in range(part.shape[1])] if part.ndim == 2 else []
        by_input.append(_each(part, maps, mask, [labels] * len(rows)))
    return {row: list(parts) for row, parts in zip(rows, zip(*by_input))}


def _each(inputs: Tensor, maps: dict[str, Tensor], masks: Tensor | None, labels: list[list[str]]) -> list[Picture]:
    shown, found = (
        inputs.cpu().numpy(),
        {label: values.to("cpu", torch.float32).numpy() for label, values in maps.items()},
    )
    objects = [None] * len(shown) if masks is None else [mask if mask.any() else None for mask in masks.cpu().numpy()]
    return [
        Picture(shown[place], {label: values[place] for label, values in found.items()}, objects[place], labels[place])
        for place in range(len(shown))
    ]


def _small(images: Tensor) -> Tensor:
    """(rows, channels, height, width), small enough to keep. A volume becomes its mean over the depth."""
    images = images.mean(2) if images.ndim == 5 else images
    shrink = LONGEST_SIDE / max(images.shape[2:])
    height, width = (max(1, round(side * shrink)) for side in images.shape[2:])
    return images if shrink >= 1 else functional.adaptive_avg_pool2d(images, (height, width))
