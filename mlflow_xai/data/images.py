"""Image files, read when they are needed."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image, ImageOps

from mlflow_xai.config import ImageOptions
from mlflow_xai.core.errors import InputError, first_line
from mlflow_xai.data.sources import Source

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")


def is_path(value: object) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and value.lower().endswith(SUFFIXES))


@contextmanager
def _naming(path: Path, row: int) -> Iterator[None]:
    try:
        yield
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"The image of row {row}, {path}, cannot be read ({first_line(error)}). Mend it or remove the row."
        ) from None


def upright(path: Path, row: int) -> Image.Image:
    """The image as a viewer shows it."""
    with _naming(path, row), Image.open(path) as image:
        return ImageOps.exif_transpose(image)


def file_digest(path: Path, row: int) -> bytes:
    with _naming(path, row), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _deep(image: Image.Image) -> bool:
    return image.mode[0] in "IF"


def _unit_range(image: Image.Image) -> Image.Image:
    """A 16-bit or floating-point image as floats from 0 to 1. Pillow's own conversions clip it at 255."""
    return Image.fromarray(np.asarray(image, dtype=np.float32) / (1 if image.mode == "F" else 65535))


class Geometry(Protocol):
    """Brings an image and its mask to the model's size in the same way."""

    def pixels(self, image: Image.Image) -> np.ndarray: ...

    def mask(self, mask: Image.Image) -> np.ndarray: ...


@dataclass(frozen=True)
class Resizing:
    """The `image` option: resize the whole picture, scale it to between 0 and 1, and standardise it."""

    size: tuple[int, int] | None
    channels: int
    options: ImageOptions

    def pixels(self, image: Image.Image) -> np.ndarray:
        deep = _deep(image)
        if "transparency" in image.info and not deep:
            image = image.convert("RGBA")
        image = _unit_range(image) if deep else image.convert({1: "L", 4: "RGBA"}.get(self.channels, "RGB"))
        if self.size:
            image = image.resize(self.size[::-1], Image.Resampling.BILINEAR)
        values = np.atleast_3d(np.asarray(image, dtype=np.float32)).transpose(2, 0, 1) / (1 if deep else 255)
        mean, std = (np.array(v, dtype=np.float32)[:, None, None] for v in (self.options.mean, self.options.std))
        return (np.broadcast_to(values, (self.channels, *values.shape[1:])) - mean) / std

    def mask(self, mask: Image.Image) -> np.ndarray:
        return np.asarray(mask.resize(self.size[::-1], Image.Resampling.NEAREST) if self.size else mask)


@dataclass(frozen=True)
class Processing:
    """A Hugging Face pipeline's own image processor."""

    processor: Any

    def pixels(self, image: Image.Image) -> np.ndarray:
        if _deep(image):
            image = Image.fromarray((np.asarray(_unit_range(image)) * 255).round().astype(np.uint8))
        return np.asarray(self.processor(image.convert("RGB"))["pixel_values"][0])

    def mask(self, mask: Image.Image) -> np.ndarray:
        shaped = self.processor(mask.convert("RGB"), do_rescale=False, do_normalize=False)
        return np.asarray(shaped["pixel_values"][0])[0] > 127


@dataclass(frozen=True)
class ImageFiles(Source):
    paths: Sequence[Path]
    geometry: Geometry | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def settings(self) -> Any:
        return self.geometry

    def resized(self, given: ImageOptions | None, channels: int | None, size: tuple[int, int] | None) -> ImageFiles:
        """These files under the `image` option. `channels` and `size` are what the model is known to take."""
        given = given or ImageOptions()
        counts = {len(given.mean), len(given.std)} - {1}
        if not channels:
            modes = {_mode(path, row) for row, path in enumerate(self.paths)}
            channels = max(counts, default=1 if modes <= {"1", "L", "LA", "I", "I;16", "I;16B", "F"} else 3)
        if counts - {channels} or channels not in (1, 3, 4):
            raise InputError(f"`image` needs one mean and std, or one for each of the model's {channels} channels.")
        size = (given.size, given.size) if isinstance(given.size, int) else given.size or size
        return replace(self, geometry=Resizing(size, channels, given))

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        with ThreadPoolExecutor(min(len(rows), os.cpu_count() or 1)) as pool:
            images = list(pool.map(self._pixels, rows.tolist()))
        for row, image in zip(rows, images):
            if image.shape != images[0].shape:
                raise InputError(
                    f"The image of row {row}, {self.paths[row]}, is {image.shape[1:]} and that of row {rows[0]} is "
                    f"{images[0].shape[1:]}. Give the model's size, as in image={{'size': 224}}."
                )
        return [np.stack(images)]

    def _pixels(self, row: int) -> np.ndarray:
        assert self.geometry is not None
        return self.geometry.pixels(upright(self.paths[row], row))

    def digest(self) -> str:
        return hashlib.sha256(b"".join(file_digest(path, row) for row, path in enumerate(self.paths))).hexdigest()


def _mode(path: Path, row: int) -> str:
    with _naming(path, row), Image.open(path) as image:
        return image.mode
