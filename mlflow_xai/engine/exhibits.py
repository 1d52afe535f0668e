"""Changed inputs side by side, as the evidence for a finding."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage
from torch import Tensor

from mlflow_xai.inputs.kind import Drawing
from mlflow_xai.inputs.reader import Reader

_SIDE, _GAP, _OUTLINE = 168, 8, (255, 40, 120)


def exhibit(reader: Reader, rows: Sequence[Tensor], outlined: Sequence[Tensor]) -> bytes:
    """A PNG of images or series in the engine's layout, each with a line around the positions that are true."""
    panels: list[np.ndarray] = []
    for values, inside in zip(rows, outlined):
        picture = reader.features.inputs[0].picture(Drawing(0, values.cpu(), {}, None, *reader.range(0)))
        panel = np.array(_photo(picture.inputs) if picture.style == "pixels" else _lines(picture.inputs))
        region = inside.cpu().numpy()
        region = np.atleast_2d(region.any(0) if region.ndim > 2 else region)
        region = np.asarray(Image.fromarray(region).resize(panel.shape[1::-1], Image.Resampling.NEAREST))
        panel[ndimage.binary_dilation(region, iterations=2) & ~region] = _OUTLINE
        panels.append(np.pad(panel, ((0, 0), (_GAP * bool(panels), 0), (0, 0)), constant_values=255))
    Image.fromarray(np.concatenate(panels, axis=1)).save(file := io.BytesIO(), "PNG", compress_level=3)
    return file.getvalue()


def _photo(pixels: np.ndarray) -> Image.Image:
    height, width = pixels.shape[1:]
    image = Image.fromarray(np.broadcast_to(pixels, (3, height, width)).transpose(1, 2, 0))
    return image.resize((_SIDE, max(24, min(2 * _SIDE, round(_SIDE * height / width)))), Image.Resampling.NEAREST)


def _lines(channels: np.ndarray) -> Image.Image:
    image = Image.new("RGB", (_SIDE, _SIDE // 2), "#f6f7f8")
    for line in channels[:8]:
        heights = (image.height - 6) - (line - line.min()) / (np.ptp(line) or 1) * (image.height - 12)
        ImageDraw.Draw(image).line(list(zip((np.arange(len(line)) + 0.5) * _SIDE / len(line), heights)), "#1c2126")
    return image
