"""Chooses the samples that are drawn as heatmaps, and keeps what it takes to draw them."""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
import torch

from mlflow_xai.core.errors import InputError, listing
from mlflow_xai.core.picture import Picture
from mlflow_xai.data.samples import Samples
from mlflow_xai.engine.plan import Plan
from mlflow_xai.inputs.kind import Drawing
from mlflow_xai.inputs.reader import Reader
from mlflow_xai.passes.batch import Batch, Explanation

_LEADS = ("relevance_mass_accuracy", "faithfulness_correlation")


def lead_task(plan: Plan) -> tuple[str, str]:
    """The explainer and the metric by which samples are the worst or the best."""
    own = [task for task in plan.tasks if task[0] not in plan.controls]
    return next((task for name in _LEADS for task in own if task[1] == name), own[0])


def named_rows(samples: Samples, names: Sequence[object]) -> np.ndarray:
    """The rows that have these ids, or these positions where there are no ids."""
    wanted = list(dict.fromkeys(map(str, names)))
    known = (range(samples.size) if samples.ids is None else samples.ids) if wanted else ()
    rows = pd.Index(map(str, known)).get_indexer(wanted)
    if missing := [name for name, row in zip(wanted, rows) if row < 0]:
        remedy = (
            f"Give positions below {samples.size}, or set `ids`." if samples.ids is None else "Give values of `ids`."
        )
        raise InputError(f"`show` names {listing(missing)}, which no sample is called. {remedy}")
    return rows


def extremes(scores: np.ndarray, heatmaps: int) -> tuple[np.ndarray, np.ndarray]:
    """The places of the lowest and of the highest scores, as many as could be drawn. Ties go to the earlier."""
    count = min(heatmaps // 3, np.count_nonzero(~np.isnan(scores)))
    return np.argsort(scores, kind="stable")[:count], np.argsort(-scores, kind="stable")[:count]


def roles_of(
    rows: np.ndarray, gains: np.ndarray, shown: np.ndarray, kept: Collection[int], heatmaps: int
) -> dict[int, str]:
    """Row to "worst", "best" or "typical". Typical ones come in the seed's order, so runs share most of them."""
    drawable = np.isin(rows, list(kept))
    worst, best = (
        rows[drawable][places].tolist() for places in extremes(gains[drawable], min(heatmaps, len(rows) // 2 * 3))
    )
    chosen = dict.fromkeys(worst, "worst") | {row: "best" for row in best if row not in worst}
    spare = [row for row in shown.tolist() if row in kept and row not in chosen]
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
