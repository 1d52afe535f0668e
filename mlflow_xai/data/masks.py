"""Where the object is, for all rows or some."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from mlflow_xai.core.errors import InputError, listing
from mlflow_xai.data.images import ImageFiles, file_digest, upright
from mlflow_xai.data.sources import Array, Source, as_array


class Masks:
    """An array, or for each row an array, a file or None. In an array, a row of NaN has no mask."""

    def __init__(self, given: Any, size: int) -> None:
        self.stack: Array | None = None
        self.items: list[Any] = []
        if isinstance(given, Mapping):
            if not all(isinstance(row, int | np.integer) and 0 <= row < size for row in given):
                raise InputError(f"The keys of `masks` must be row positions, from 0 to {size - 1}.")
            given = [given.get(row) for row in range(size)]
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
    assert files.geometry is not None
    width, height = upright(files.paths[row], row).size
    if abs(mask.shape[0] * width / (mask.shape[1] * height) - 1) <= 0.02:
        drawn = Image.fromarray(mask.astype(np.uint8) * 255).resize((width, height), Image.Resampling.NEAREST)
        return files.geometry.mask(drawn) != 0
    if mask.shape != grid:
        raise InputError(
            f"The mask of row {row} is {mask.shape}, but its image, {files.paths[row]}, is {(height, width)} when "
            "upright. Give a mask of the same proportions."
        )
    return mask
