"""Chooses the samples that are drawn as heatmaps, and keeps what it takes to draw them."""

from collections.abc import Collection

import numpy as np
import torch

from mlflow_xai.core.picture import Picture
from mlflow_xai.engine.plan import Plan
from mlflow_xai.inputs.kind import Drawing
from mlflow_xai.inputs.reader import Reader
from mlflow_xai.passes.batch import Batch, Explanation

_LEADS = ("relevance_mass_accuracy", "faithfulness_correlation")


def lead_task(plan: Plan) -> tuple[str, str]:
    """The explainer and the metric by which samples are the worst or the best."""
    own = [task for task in plan.tasks if task[0] not in plan.controls]
    return next((task for name in _LEADS for task in own if task[1] == name), own[0])


def extremes(scores: np.ndarray, heatmaps: int) -> tuple[np.ndarray, np.ndarray]:
    """The places of the lowest and of the highest scores, as many as could be drawn. Ties go to the earlier."""
    count = min(heatmaps // 3 + typical_count(heatmaps), np.count_nonzero(~np.isnan(scores)))
    return np.argsort(scores, kind="stable")[:count], np.argsort(-scores, kind="stable")[:count]


def typical_count(heatmaps: int) -> int:
    return heatmaps - 2 * (heatmaps // 3)


def roles_of(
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


def of_rows(
    reader: Reader, batch: Batch, explanations: list[Explanation], places: np.ndarray
) -> dict[int, list[Picture]]:
    """Each of these rows' pictures, one for each input."""
    features, inputs = batch.features, batch.request.inputs
    known = features.without_blanks(torch.ones_like(inputs)) > 0
    shares = features.split(inputs.masked_fill(~known | (reader.source is None), torch.nan)[places].cpu())
    maps = {e.explainer.label: features.split(e.packed[places].cpu()) for e in explanations}
    masks = None if batch.masks is None else features.unflattened(batch.masks)[places].cpu().numpy()
    found: dict[int, list[Picture]] = {row: [] for row in batch.request.rows[places].tolist()}
    for number, (part, values) in enumerate(zip(features.inputs, shares)):
        ends = reader.range(number)
        for place, row in enumerate(found):
            mask = None if masks is None or number or not masks[place].any() else masks[place]
            own = {label: split[number][place] for label, split in maps.items()}
            found[row].append(part.picture(Drawing(row, values[place], own, mask, *ends)))
    return found
