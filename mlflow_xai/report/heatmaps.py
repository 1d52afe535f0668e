"""One PNG for each sample that is shown: the input, and each explainer beside it with its scores.

They are drawn with Pillow, which takes a tenth of Matplotlib's time. Each PNG also lists its panels in a text chunk,
so that a page can lay them out as HTML, for a stored run as for a fresh one.
"""

import io
import json
from collections.abc import Iterator
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin
from scipy import ndimage

from mlflow_xai.analyses.explanation_quality import ExplanationQuality
from mlflow_xai.analyses.named_samples import NamedSamples
from mlflow_xai.core.picture import Picture
from mlflow_xai.core.results import Results, Row
from mlflow_xai.report.style import AGAINST, FOR, GREY, INK, OUTLINE, legible
from mlflow_xai.report.wording import number, shortened

SIDE, GAP, LINE, WIDEST = 192, 10, 17, 1020
WIDE = 720
_MOST_BARS, _MOST_TOKENS = 10, 200
_CAPTIONS = {
    "relevance_mass_accuracy": "on the object",
    "faithfulness_correlation": "faithfulness",
    "max_sensitivity": "max sensitivity",
}
_PANELS = "mlflow-xai panels"
type Panel = tuple[str, Image.Image, Row | None]
"""A label, its picture, and what a page shows for it: its `bars` or `words`, the picture if empty, or nothing."""


def index(results: Results) -> list[Row]:
    """An entry for each sample that is drawn."""
    return results[NamedSamples].named_samples + results[ExplanationQuality].heatmaps


def draw(results: Results) -> dict[str, bytes]:
    """Each heatmap's file name to its PNG."""
    drawn = {}
    for entry in index(results):
        found = results.pictures[entry["file"]]
        drawn[entry["file"]] = results.pictures[entry["file"]] = (
            found if isinstance(found, bytes) else _sheet(results, entry, found)
        )
    return drawn


def panels(png: bytes) -> list[Row]:
    """Each panel's `label` and `scores`, with its `image`, `bars` or `words`. An older PNG is one panel."""
    sheet = Image.open(io.BytesIO(png))
    whole: Row = {"label": "", "scores": [], "box": (0, 0, *sheet.size)}
    found = json.loads(sheet.info[_PANELS]) if _PANELS in sheet.info else [whole]
    return [panel | {"image": sheet.crop(panel["box"])} if "box" in panel else panel for panel in found]


def title(entry: Row) -> str:
    facts = [
        f"{word} {entry[name]}" for name, word in (("label", "label"), ("explained", "explaining")) if name in entry
    ]
    return ", ".join([f"Sample {entry['sample']} ({entry['role']})", *facts])


@cache
def _font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)


def _measure(text: str, size: int = 12, most: int = 200) -> float:
    text, font = legible(text, most)
    return _font(font, size).getlength(text)


@cache
def _lettering(text: str, size: int, most: int) -> Image.Image:
    shown, font = legible(text, most)
    mask = Image.new("L", (int(_measure(text, size, most)) + 2, size + 6))
    ImageDraw.Draw(mask).text((0, 0), shown, 255, _font(font, size))
    return mask


def _write(
    image: Image.Image, x: float, y: float, text: str, size: int = 12, colour: str = INK, most: int = 200
) -> None:
    image.paste(colour, (int(x), int(y)), _lettering(text, size, most))


def _captions(results: Results, label: str, entry: Row) -> list[str]:
    """The score that ranks the samples comes first."""
    own = (
        entry["scores"].get(label, {})
        if "scores" in entry
        else {
            name: value
            for (explainer, name), scores in results.scores.items()
            if explainer == label
            for value in scores.values[scores.samples == entry["sample"]]
        }
    )
    names = [name for name in dict.fromkeys([*entry.get("lead", ())[1:], *_CAPTIONS]) if name in own]
    return [f"{_CAPTIONS.get(name, name)} {number(own[name])}" for name in names or list(own)[:2]]


def _sheet(results: Results, entry: Row, pictures: list[Picture]) -> bytes:
    placed, listed, y, width = [], [], GAP + LINE + 8, 0
    for picture in pictures:
        x = height = 0
        for label, image, content in _panels(picture):
            scores = _captions(results, label, entry) if picture is pictures[-1] else []
            lines = [",  ".join(scores)] if image.width == WIDE and scores else scores
            if x and x + image.width > WIDEST:
                x, y, height = 0, y + height, 0
            placed.append((x + GAP, y, label, image, lines))
            if content is not None:
                box = (x + GAP, y + LINE + 2, x + GAP + image.width, y + LINE + 2 + image.height)
                listed.append({"label": label, "scores": scores} | (content or {"box": box}))
            x, height = x + image.width + GAP, max(height, image.height + LINE * (1 + len(lines)) + GAP + 4)
            width = max(width, x + GAP)
        y += height
    heading = title(entry)
    legend = "Orange: for the target. Blue: against." + " Outline: the mask." * (pictures[0].mask is not None)
    sheet = Image.new("RGB", (int(max(width, _measure(heading, 14, 110) + 2 * GAP, 400)), y + LINE + 4), "white")
    _write(sheet, GAP, GAP - 2, heading, 14, most=110)
    _write(sheet, GAP, y - 2, legend, 11, GREY)
    for x, top, label, image, lines in placed:
        _write(sheet, x, top, label, 13, most=image.width // 7)
        sheet.paste(image, (x, top + LINE + 2))
        for place, line in enumerate(lines):
            _write(sheet, x, top + image.height + LINE * (place + 1) + 5, line, colour="#4a5158", most=image.width // 6)
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text(_PANELS, json.dumps(listed))
    sheet.save(file := io.BytesIO(), "PNG", compress_level=3, pnginfo=chunks)
    return file.getvalue()


def _panels(picture: Picture) -> Iterator[Panel]:
    return {"bars": _bars, "lines": _series, "pixels": _images, "words": _text}[picture.style](picture)


def _strength(values: np.ndarray) -> np.ndarray:
    """From -1 to 1. On a large map the top half percent saturates, so that one pixel cannot pale all others."""
    sizes = np.abs(values)
    top = (np.quantile(sizes[sizes > 0], 0.995) if sizes.size > 400 else sizes.max()) if sizes.any() else 1
    return np.clip(values / top, -1, 1)


def _tinted(ground: np.ndarray, strength: np.ndarray) -> np.ndarray:
    weight = np.abs(strength)[..., None].astype(np.float32)
    colours = np.array([AGAINST, FOR], dtype=np.float32)[(strength > 0).astype(int)]
    return (ground * (1 - weight) + colours * weight).astype(np.uint8)


def _images(picture: Picture) -> Iterator[Panel]:
    height, width = picture.inputs.shape[1:]
    size = (SIDE, max(24, min(2 * SIDE, round(SIDE * height / width))))
    resampling = Image.Resampling.NEAREST if width <= SIDE else Image.Resampling.BOX
    pixels = np.broadcast_to(picture.inputs, (3, height, width)).transpose(1, 2, 0)
    edge = None
    if picture.mask is not None:
        inside = np.asarray(Image.fromarray(picture.mask).resize(size, Image.Resampling.NEAREST))
        edge = inside & ~ndimage.binary_erosion(inside), ndimage.binary_dilation(inside) & ~inside
    faded = 255 - 0.22 * (255 - pixels.mean(2, keepdims=True, dtype=np.float32))
    for label, values in {
        "input": pixels,
        **{k: _tinted(faded, _strength(v)) for k, v in picture.maps.items()},
    }.items():
        shown = np.array(Image.fromarray(values).resize(size, resampling))
        if edge is not None:
            shown[edge[0]], shown[edge[1]] = OUTLINE, 255
        yield label, Image.fromarray(shown), {}


def _bars(picture: Picture) -> Iterator[Panel]:
    strengths = {label: values / (np.abs(values).max() or 1) for label, values in picture.maps.items()}
    top = np.argsort(-np.abs(list(strengths.values())).sum(0), kind="stable")[:_MOST_BARS]
    step, height = LINE + 2, len(top) * (LINE + 2)
    lines = []
    for feature in top:
        value = picture.inputs[feature]
        marked = " (in mask)" if picture.mask is not None and picture.mask[feature] else ""
        lines.append(shortened(picture.labels[feature], 48) + ("" if np.isnan(value) else f" = {value:.4g}") + marked)
    names = Image.new("RGB", (int(max(100, *map(_measure, lines))) + 4, height), "white")
    for place, line in enumerate(lines):
        _write(names, 0, place * step + 2, line)
    yield "input", names, None
    for label, strength in strengths.items():
        image = Image.new("RGB", (SIDE + 40, height), "#f6f7f8")
        pen, middle = ImageDraw.Draw(image), image.width // 2
        for place, feature in enumerate(top):
            end, text = middle + float(strength[feature]) * (middle - 4), f"{picture.maps[label][feature] + 0:.2g}"
            pen.rectangle(
                (min(middle, end), place * step + 3, max(middle, end), (place + 1) * step - 4),
                FOR if end > middle else AGAINST,
            )
            _write(
                image,
                middle - 5 - _measure(text, 11) if end >= middle else middle + 5,
                place * step + 3,
                text,
                11,
                "#4a5158",
            )
        pen.line((middle, 0, middle, height), GREY)
        values = [f"{value + 0:.2g}" for value in picture.maps[label][top]]
        yield label, image, {"bars": list(zip(lines, strength[top].tolist(), values))}


def _series(picture: Picture) -> Iterator[Panel]:
    height, steps = 84, picture.inputs.shape[1]
    lines = picture.inputs[:8]
    low, high = lines.min(1, keepdims=True), lines.max(1, keepdims=True)
    across = (np.arange(steps) + 0.5) * WIDE / steps
    heights = (height - 8) - (lines - low) / np.where(high > low, high - low, 1) * (height - 16)
    for label, values in picture.maps.items():
        ground = _tinted(np.float32(248) * np.ones((1, steps, 1)), 0.85 * _strength(values)[None])
        image = Image.fromarray(ground).resize((WIDE, height), Image.Resampling.BOX)
        pen = ImageDraw.Draw(image)
        for line in heights:
            pen.line(list(zip(across, line)), INK, 2 if len(lines) == 1 else 1)
        if picture.mask is not None:
            ends = np.flatnonzero(np.diff(picture.mask, prepend=False, append=False)) * (WIDE - 1) / steps
            for start, stop in ends.reshape(-1, 2):
                pen.rectangle((start, 0, stop, height - 1), outline=OUTLINE)
        yield label, image, {}


def _text(picture: Picture) -> Iterator[Panel]:
    boxes, x, y = [], 0.0, 0
    for token in picture.labels[:_MOST_TOKENS]:
        word = token.removeprefix("##") or token
        width = _measure(word, 14) + 4
        x += 0 if word != token or not x else 3
        if x + width > WIDE:
            x, y = 0, y + 24
        boxes.append((word, x, y, width))
        x += width
    rest = len(picture.labels) - _MOST_TOKENS
    for label, values in picture.maps.items():
        image = Image.new("RGB", (WIDE, y + 24 + LINE * (rest > 0)), "white")
        pen = ImageDraw.Draw(image)
        for (word, left, top, width), tint in zip(boxes, _tinted(np.full(1, 255.0), 0.75 * _strength(values))):
            pen.rectangle((left, top, left + width, top + 21), tuple(tint.tolist()))
            _write(image, left + 2, top + 2, word, 14)
        if rest > 0:
            _write(image, 0, y + 24, f"and {rest} more tokens", colour=GREY)
        yield (
            label,
            image,
            {"words": list(zip(picture.labels[:_MOST_TOKENS], _strength(values).tolist())), "rest": rest},
        )
