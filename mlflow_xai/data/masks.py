"""Where the object is, for all rows or some."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from mlflow_xai.core.errors import InputError, listing
from mlflow_xai.data.images import ImageFiles, file_digest, upright
from mlflow_xai.data.sources import Array, Source, as_array

_CORNERS = "(left, top, right, bottom)"


class Masks:
    """An array, or for each row an array, a file or None. In an array, a row of NaN has no mask."""

    def __init__(self, given: Any, size: int) -> None:
        self.stack: Array | None = None
        self.items: list[Any] = []
        given = _by_row(given, size, "masks")
        if getattr(given, "ndim", 1) > 1:
            self.stack = Array(given, "The masks")
            self.present = np.ones(len(self.stack), dtype=bool)
            if self.stack.array.dtype.kind == "f" and len(self.stack):
                for rows, (values,) in self.stack.chunks():
                    self.present[rows] = ~np.isnan(values.reshape(len(rows), -1)).all(1)
        else:
            self.items = [_item(item) for item in given]
            self.present = np.array([item is not None for item in self.items], dtype=bool)

    def __len__(self) -> int:
        return len(self.present)

    def digest(self) -> str:
        if self.stack is not None:
            return self.stack.digest()
        digest = hashlib.sha256(self.present.tobytes())
        for row in np.flatnonzero(self.present).tolist():
            item = self.items[row]
            digest.update(file_digest(item, row) if isinstance(item, Path) else item.tobytes())
        return digest.hexdigest()

    def raw(self, row: int, wanted: Sequence[float] | None = None) -> np.ndarray:
        item = self.items[row] if self.stack is None else self.stack.read(np.array([row]))[0][0]
        return _drawn(upright(item, row), wanted) if isinstance(item, Path) else item

    def check_values(self, rows: np.ndarray, wanted: Sequence[float] | None) -> None:
        """Refuses masks in which it is not plain which value is the object."""
        if not len(rows) or (wanted is None and self.stack is not None and self.stack.array.dtype == bool):
            return
        seen: set[float] = set()
        for row in rows:
            values = np.unique(self.raw(row, wanted))
            if np.isnan(values).any():
                raise InputError(f"The mask of row {row} holds NaN. Fill it in, or give None for a row with no mask.")
            seen.update(values[:256].tolist())
        if wanted is None and (len(seen) > 2 or (len(seen) == 2 and 0 not in seen)):
            raise InputError(
                f"The masks hold the values {listing(sorted(seen))}. Say which are the object, as in mask_values=[1]."
            )
        if wanted is not None and not seen & set(wanted):
            raise InputError(f"No mask holds any of mask_values={wanted}. They hold {listing(sorted(seen))}.")

    def read(
        self, rows: np.ndarray, grid: tuple[int, ...], wanted: Sequence[float] | None, inputs: Source | None
    ) -> np.ndarray:
        """(rows, *grid): true on the object. A row with no mask is all false."""
        if self.stack is not None and self.stack.array.shape[1:] == grid:
            return _objects(self.stack.read(rows)[0], wanted) & self.present[rows].reshape(-1, *[1] * len(grid))
        objects = np.zeros((len(rows), *grid), dtype=bool)
        for place in np.flatnonzero(self.present[rows]):
            row = int(rows[place])
            raw = self.raw(row, wanted)
            mask: Any = _objects(raw, wanted)
            if mask.ndim == len(grid) + 1:
                last = mask.shape[-1] < mask.shape[0] and mask.shape[1:] != grid
                channels = np.moveaxis(mask, -1 if last else 0, 0)
                # A channel that is full says nothing, be it an opaque alpha or the colour under a shape in alpha.
                mask = np.any([channel for channel in channels if not channel.all()] or channels, axis=0)
            if isinstance(inputs, ImageFiles) and mask.ndim == 2 and (self.stack is None or mask.shape != grid):
                mask = _like_its_image(mask, grid, inputs, row)
            if mask.shape != grid:
                raise InputError(
                    f"The mask of row {row} has shape {raw.shape}, but the features of a sample have shape {grid}. "
                    "Resize the masks, or check that the inputs are (rows, channels, height, width)."
                )
            objects[place] = mask
        return objects


class Boxes(Masks):
    """For each row any number of (left, top, right, bottom), in the pixels of its file or of its array."""

    def __init__(self, given: Any, size: int) -> None:
        self.stack = None
        self.items = [_boxes(item, row) for row, item in enumerate(_by_row(given, size, "boxes"))]
        self.present = np.array([len(boxes) > 0 for boxes in self.items], dtype=bool)
        if self.present.any() and (corners := np.concatenate(self.items)).max() <= 1 and (corners % 1).any():
            raise InputError("The boxes lie between 0 and 1. Multiply them by each image's width and height.")

    def check_values(self, rows: np.ndarray, wanted: Sequence[float] | None) -> None:
        """Inside a box is the object."""

    def read(
        self, rows: np.ndarray, grid: tuple[int, ...], wanted: Sequence[float] | None, inputs: Source | None
    ) -> np.ndarray:
        if len(grid) != 2:
            raise InputError(f"`boxes` are for images, but the features of a sample have shape {grid}. Give `masks`.")
        objects = np.zeros((len(rows), *grid), dtype=bool)
        for place in np.flatnonzero(self.present[rows]):
            row = int(rows[place])
            mask = np.zeros(inputs.size_of(row)[::-1] if isinstance(inputs, ImageFiles) else grid, dtype=bool)
            for box in self.items[row]:
                left, top, right, bottom = np.ceil(box - 0.5).clip(0, 2**31).astype(int)  # by the centres of pixels
                if left >= mask.shape[1] or top >= mask.shape[0]:
                    raise InputError(
                        f"The box {box.tolist()} of row {row} lies outside its image, which is {mask.shape[1]} wide "
                        f"and {mask.shape[0]} high. Give {_CORNERS} in the image's own pixels."
                    )
                mask[top:bottom, left:right] = True
            objects[place] = inputs.placed(mask, row) if isinstance(inputs, ImageFiles) else mask
        return objects


def _by_row(given: Any, size: int, what: str) -> Any:
    if not isinstance(given, Mapping):
        return given
    if not all(isinstance(row, int | np.integer) and 0 <= row < size for row in given):
        raise InputError(f"The keys of `{what}` must be row positions, from 0 to {size - 1}.")
    return [given.get(row) for row in range(size)]


def _boxes(item: Any, row: int) -> np.ndarray:
    """(boxes, 4). A table's cell may hold them as text, and an array may fill its rows up with NaN."""
    try:
        if isinstance(item, str):
            item = json.loads(f"[{item.replace('(', '[').replace(')', ']')}]")
        corners = as_array([] if item is None or item is pd.NA else item, "A box").astype(float)
        corners = np.zeros((0, 4)) if np.isnan(corners).all() else corners
        boxes = corners.reshape(-1, 4) if corners.shape[-1:] == (4,) else None
    except ValueError, RecursionError:
        boxes = None
    if boxes is not None:
        boxes = boxes[~np.isnan(boxes).all(1)]
        if np.isfinite(boxes).all() and (boxes[:, 2:] > boxes[:, :2]).all():
            return boxes
    raise InputError(
        f"The boxes of row {row} are {item!r:.80}. Give a list of {_CORNERS}, where right exceeds left and bottom "
        "exceeds top. For COCO's (x, y, width, height), add x and y to the last two."
    )


def _drawn(image: Image.Image, wanted: Sequence[float] | None) -> np.ndarray:
    """A file's values. What is transparent is background, and what is visible is the object, whatever its colour."""
    values = np.asarray(image.convert("L") if len(image.getbands()) > 1 else image)
    if not image.has_transparency_data:
        return values
    alpha = np.asarray(image.convert("RGBA").getchannel("A"))
    visible = alpha > alpha.max() // 2
    levels = np.unique(values[visible])
    # A few levels on a visible black background are a mask in themselves, which only has a transparent margin.
    in_colours = wanted is not None or visible.all() or (0 in levels and 1 < len(levels) <= 32)
    return values * visible if in_colours else visible * np.uint8(255)


def _objects(values: np.ndarray, wanted: Sequence[float] | None) -> np.ndarray:
    return values != 0 if wanted is None else np.isin(values, wanted)


def _item(item: Any) -> Path | np.ndarray | None:
    if isinstance(item, str | Path):
        return Path(item).absolute() if str(item).strip() else None
    return None if np.ndim(item) == 0 and pd.isna(item) else as_array(item, "A mask")


def _like_its_image(mask: np.ndarray, grid: tuple[int, ...], files: ImageFiles, row: int) -> np.ndarray:
    width, height = files.size_of(row)
    if abs(mask.shape[0] * width / (mask.shape[1] * height) - 1) <= 0.02:
        return files.placed(mask, row)
    if mask.shape != grid:
        raise InputError(
            f"The mask of row {row} is {mask.shape}, but its image, {files.paths[row]}, is {(height, width)} when "
            "upright. Give a mask of the same proportions."
        )
    return mask
