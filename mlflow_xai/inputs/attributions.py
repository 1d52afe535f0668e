"""Attributions that users' code has made, and the layout that they give where there is no model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError
from mlflow_xai.data.images import ImageFiles
from mlflow_xai.data.samples import Samples
from mlflow_xai.data.texts import Texts
from mlflow_xai.inputs.features import Features
from mlflow_xai.inputs.layout import Usage, layout
from mlflow_xai.inputs.reader import Reader


def upsampled(maps: Tensor, grid: tuple[int, ...], mode: str | None = None) -> Tensor:
    return functional.interpolate(maps, grid, mode=mode or ("linear", "bilinear", "trilinear")[len(grid) - 1])


def _is_coarse(sides: Sequence[int], grid: Sequence[int]) -> bool:
    """Whether a map has the grid's proportions, at half of its size at most, as a network's last layers have."""
    if len(sides) != len(grid) or not all(sides) or 2 * max(sides) > max(grid):
        return False
    return all(abs(side - full * max(sides) / max(grid)) <= 1 for side, full in zip(sides, grid))


def packed_attributions(found: Any, features: Features, inputs: Tensor, label: str) -> Tensor:
    """A user's attributions in the engine's layout. They may have one channel or none, and then be coarser."""
    rows, count = len(inputs), len(features.originals)
    if isinstance(found, dict) and found.keys() >= {part.name for part in features.inputs}:
        found = [found[part.name] for part in features.inputs]
    given = list(found) if isinstance(found, tuple | list) and len(found) in (count, len(features.inputs)) else [found]
    given = [given[part.number] for part in features.inputs] if len(given) == count else given
    parts = [(p.detach() if isinstance(p, Tensor) else torch.tensor(np.asarray(p))).to(inputs) for p in given]
    wanted = [features.unpack(inputs)[part.number].shape for part in features.inputs]
    if [part.shape for part in parts] == wanted:
        return features.pack({part.number: values for part, values in zip(features.inputs, parts)})
    first, shape = features.inputs[0], tuple(parts[0].shape)
    if not features.flat and shape[:1] == (rows,):
        grid = tuple(first.channels_first(torch.empty(wanted[0], device="meta")).shape[2:])
        for sides in (shape[1:], shape[2:] * (shape[1:2] == (1,)), shape[1:-1] * (shape[-1] == 1)):
            if sides == grid or _is_coarse(sides, grid):
                maps = parts[0].reshape(rows, 1, *sides)
                return features.unpadded(first, maps if sides == grid else upsampled(maps, grid))
    if features.tabular and shape == (rows, features.count):
        return features.share(parts[0])
    shapes = [", ".join(str(tuple(shape[1:])) for shape in side) for side in ([p.shape for p in parts], wanted)]
    raise InputError(
        f"The attributions of {label!r} have shape {shapes[0]} for each of {len(parts[0])} samples, but the inputs "
        f"have {shapes[1]} for each of {rows}. Give them in the inputs' shape, or with one channel."
    )


def reader_without_model(samples: Samples, options: Options, device: torch.device) -> Reader:
    """The inputs give the layout, or else the attributions and the masks do."""
    source = None if isinstance(samples.inputs, Texts) else samples.inputs
    maps = [maps.read(np.arange(1)) for maps in samples.attributions.values()]
    dtype = torch.float64 if any(parts[0].dtype == np.float64 for parts in maps) else torch.float32
    shapes = [part.shape[1:] for part in max(maps, key=lambda parts: sum(part.size for part in parts))]
    if isinstance(source, ImageFiles):
        source = source.resized(options.image, shapes[0][0] if len(shapes[0]) == 3 else None, shapes[0][-2:])
    if source is not None:
        shapes = [part.shape[1:] for part in source.read(np.arange(1))]
    else:
        masks = samples.masks
        grid = masks.raw(int(masks.present.argmax())).shape[-2:] if masks and masks.present.any() else None
        if grid and len(grid) == 2 and shapes[0][:-2] in ((), (1,)) and _is_coarse(shapes[0][-2:], grid):
            shapes = [(1, *grid)]
        elif len(shapes[0]) == 2 and grid in (None, shapes[0]):
            shapes = [(1, *shapes[0])]
    keys = source.keys if source else None
    usages = [Usage(keys[number] if keys else f"input {number}", shape) for number, shape in enumerate(shapes)]
    features = layout(usages, keys, samples.columns, options)
    if source is None:
        return Reader(None, samples.size, features, device, dtype, [])
    return Reader.of(source, features, device, dtype, shown=options.progress)
