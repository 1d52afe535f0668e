"""Image files, read when they are needed."""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from mlflow_xai.config import ImageOptions
from mlflow_xai.core.errors import InputError, first_line, listing
from mlflow_xai.data.sources import Source, as_array

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif", ".jfif")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_MOST_KEPT_BYTES = 2**28
_MOST_THREADS = 16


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
        ImageOps.exif_transpose(image, in_place=True)  # it loads the pixels too
        return image


def file_digest(path: Path, row: int) -> bytes:
    with _naming(path, row), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _deep(image: Image.Image) -> bool:
    return image.mode[0] in "IF"


def _unit_range(image: Image.Image) -> Image.Image:
    """A 16-bit or floating-point image as floats from 0 to 1. Pillow's own conversions clip it at 255."""
    return Image.fromarray(np.asarray(image, dtype=np.float32) / (1 if image.mode == "F" else 65535))


@dataclass(frozen=True)
class Resizing:
    """The `image` option: resize the picture, crop its centre, scale it to between 0 and 1, and standardise it."""

    size: int | tuple[int, int] | None
    channels: int
    options: ImageOptions

    def _shaped(self, image: Image.Image, resampling: Image.Resampling) -> Image.Image:
        """It rounds as torchvision's `Resize` and `CenterCrop` do."""
        size, crop = self.size, self.options.crop
        if crop and isinstance(size, int):
            size = size * image.height // min(image.size), size * image.width // min(image.size)
        image = image.resize(_sides(size)[::-1], resampling) if size else image
        height, width = _sides(crop or image.size[::-1])
        left, top = round((image.width - width) / 2), round((image.height - height) / 2)
        return image.crop((left, top, left + width, top + height))

    def pixels(self, image: Image.Image) -> np.ndarray:
        deep = _deep(image)
        if "transparency" in image.info and not deep:
            image = image.convert("RGBA")
        image = _unit_range(image) if deep else image.convert(_MODES[self.channels])
        image = self._shaped(image, Image.Resampling.BILINEAR)
        planes = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
        values = np.broadcast_to(planes, (self.channels, *planes.shape[1:])).astype(np.float32, order="C")
        values /= 1 if deep else 255
        values -= np.array(self.options.mean, dtype=np.float32)[:, None, None]
        values /= np.array(self.options.std, dtype=np.float32)[:, None, None]
        return values

    def mask(self, mask: Image.Image, image: Callable[[], Image.Image]) -> np.ndarray:
        return np.asarray(self._shaped(mask, Image.Resampling.NEAREST)) != 0


def _sides(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


@dataclass(frozen=True)
class Transforming:
    """The model's own preprocessing: any function of a Pillow image, or a Hugging Face processor."""

    transform: Callable[[Image.Image], Any]
    channels: int

    def _converted(self, image: Image.Image) -> Image.Image:
        if _deep(image):
            image = Image.fromarray((np.asarray(_unit_range(image)).clip(0, 1) * 255).round().astype(np.uint8))
        return image.convert(_MODES[self.channels])

    def pixels(self, image: Image.Image) -> np.ndarray:
        remedy = "It must take a Pillow image and return a tensor of (channels, height, width)."
        try:
            found = self.transform(self._converted(image))
        except Exception as error:  # the user's code
            raise InputError(f"The function in `image` fails ({first_line(error)}). {remedy}") from error
        found = found["pixel_values"][0] if isinstance(found, Mapping) and "pixel_values" in found else found
        if getattr(found, "ndim", 0) != 3:
            shown = f"shape {tuple(found.shape)}" if hasattr(found, "shape") else f"a {type(found).__name__}"
            raise InputError(f"The function in `image` returns {shown}. {remedy}")
        return as_array(found, "The images")

    def mask(self, mask: Image.Image, image: Callable[[], Image.Image]) -> np.ndarray | None:
        """Where the mask lands when it goes through as a picture, or None if the object does not land there too."""
        whole = self._converted(image())
        black, white = (Image.new(whole.mode, whole.size, colour) for colour in ("black", "white"))
        pictures = black, white, mask, whole, Image.composite(whole, black, mask)
        found = [self.pixels(picture).astype(np.float32) for picture in pictures]
        if len({values.shape for values in found}) > 1:
            return None
        span, drawn, everything, cut_out = (values - found[0] for values in found[1:])
        weight = np.square(span).sum(0)  # 0 in a margin that the function adds
        share = (drawn * span).sum(0) / np.where(weight > 0, weight, np.inf)
        error = np.abs(cut_out - share * everything).sum() / max(np.abs(cut_out).sum(), np.abs(span).sum() / 100, 1e-30)
        return share > 0.5 if weight.any() and error < 0.1 else None


class _Decoded:
    """Images that are ready or on their way. The first are kept, since an evaluation reads each several times."""

    def __init__(self) -> None:
        self.kept: dict[int, np.ndarray] = {}
        self.coming: dict[int, Future[np.ndarray]] = {}
        self.following: dict[bytes, np.ndarray] = {}
        """The batch after each batch, which is decoded while the model works on that one."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Decoded, ()

    def read(self, rows: np.ndarray, decode: Callable[[int], np.ndarray]) -> list[np.ndarray]:
        now, later = rows.tolist(), self.following.pop(rows.tobytes(), rows[:0]).tolist()
        pool = ThreadPoolExecutor(min(_MOST_THREADS, os.process_cpu_count() or 1))
        wanted = [row for row in dict.fromkeys(now + later) if row not in self.kept]
        self.coming = {row: self.coming.get(row) or pool.submit(decode, row) for row in wanted}
        pool.shutdown(wait=False)
        images = [self.kept[row] if row in self.kept else self.coming[row].result() for row in now]
        room = _MOST_KEPT_BYTES // images[0].nbytes - len(self.kept)
        self.kept |= itertools.islice(zip(now, images), max(0, room))
        return images


@dataclass(frozen=True)
class ImageFiles(Source):
    paths: Sequence[Path]
    geometry: Resizing | Transforming | None = None
    classes: Sequence[str] = ()
    """The names of the folders, if there is one for each class."""
    _decoded: _Decoded = field(default_factory=_Decoded, init=False, repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.paths)

    def settings(self) -> Any:
        return self.geometry

    def resized(self, given: ImageOptions | None, channels: int | None, size: tuple[int, int] | None) -> ImageFiles:
        """These files under the `image` option. `channels` and `size` are what the model is known to take."""
        given = given or ImageOptions()
        if given.transform is not None:
            geometry, first = (
                Transforming(given.transform, channels if channels in _MODES else 3),
                upright(self.paths[0], 0),
            )
            tries = [geometry.pixels(first) for _ in range(12)]
            if not all(np.array_equal(tries[0], again, equal_nan=True) for again in tries):
                raise InputError("The function in `image` gives other values each time. Remove its random transforms.")
            return replace(self, geometry=geometry)
        counts = {len(given.mean), len(given.std)} - {1}
        if not channels:
            modes = {_mode(path, row) for row, path in enumerate(self.paths)}
            channels = max(counts, default=1 if modes <= {"1", "L", "LA", "I", "I;16", "I;16B", "F"} else 3)
        if counts - {channels} or channels not in _MODES:
            raise InputError(f"`image` needs one mean and std, or one for each of the model's {channels} channels.")
        return replace(self, geometry=Resizing(given.size or (None if given.crop else size), channels, given))

    def batches(self, rows: np.ndarray, size: int) -> list[np.ndarray]:
        found = super().batches(rows, size)
        self._decoded.following = {batch.tobytes(): following for batch, following in itertools.pairwise(found)}
        return found

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        images = self._decoded.read(rows, self._pixels)
        for row, image in zip(rows, images):
            if image.shape != images[0].shape:
                raise InputError(
                    f"The image of row {row}, {self.paths[row]}, is {image.shape[1:]} and that of row {rows[0]} is "
                    f"{images[0].shape[1:]}. Give the model's size, mean and std in `image`, or its own preprocessing."
                )
        return [np.stack(images)]

    def _pixels(self, row: int) -> np.ndarray:
        assert self.geometry is not None
        return self.geometry.pixels(upright(self.paths[row], row))

    def size_of(self, row: int) -> tuple[int, int]:
        """The width and the height of the file when it is upright, from its header."""
        with _naming(self.paths[row], row), Image.open(self.paths[row]) as image:
            size, is_turned = image.size, image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return size[::-1] if is_turned and image.format != "TIFF" else size  # Pillow turns a TIFF's size itself

    def placed(self, mask: np.ndarray, row: int) -> np.ndarray:
        """A mask in the file's proportions, with the geometry that the image gets."""
        assert self.geometry is not None
        drawn = Image.fromarray(mask.astype(np.uint8) * 255).resize(self.size_of(row), Image.Resampling.NEAREST)
        found = self.geometry.mask(drawn, lambda: upright(self.paths[row], row))
        if found is None:
            raise InputError(
                f"The mask of row {row} cannot follow the function in `image`, since what that does to a pixel depends "
                "on the rest of the picture. Give `masks` as one array in the size that the model takes."
            )
        return found

    def digest(self) -> str:
        return hashlib.sha256(b"".join(file_digest(path, row) for row, path in enumerate(self.paths))).hexdigest()


def read_folder(folder: Path) -> tuple[ImageFiles, list[str] | None]:
    """The images and their labels, from a folder for each class, in the order of torchvision's `ImageFolder`."""
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Give a folder of images, or a list of files or of texts.")

    def is_stray(name: str) -> bool:
        return name.startswith((".", "__MACOSX", "@eaDir"))

    def images_in(top: Path) -> list[Path]:
        found = []
        for parent, folders, files in top.absolute().walk(follow_symlinks=True):
            folders[:] = itertools.filterfalse(is_stray, folders)
            found += [parent / name for name in files if is_path(name) and not is_stray(name)]
        return sorted(found, key=lambda path: (str(path.parent), path.name))

    classes = sorted(path.name for path in folder.iterdir() if path.is_dir() and not is_stray(path.name))
    files = {name: images_in(folder / name) for name in classes}
    paths = [path for found in files.values() for path in found] if classes else images_in(folder)
    if not paths:
        where = f"The folders {listing(classes)} in {folder} hold" if classes else f"{folder} holds"
        raise InputError(f"{where} no images. Give a folder with one folder of images for each class.")
    return ImageFiles(paths, classes=classes), [name for name, found in files.items() for _ in found] or None


def _mode(path: Path, row: int) -> str:
    with _naming(path, row), Image.open(path) as image:
        return image.mode
