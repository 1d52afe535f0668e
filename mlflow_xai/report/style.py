"""Colours and fonts of the figures and the heatmaps."""

from functools import cache
from pathlib import Path

import matplotlib as mpl
from matplotlib import font_manager, ft2font

from mlflow_xai.report.wording import shortened

# Okabe and Ito's palette, which stays distinct under colour blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
FOR, AGAINST, OUTLINE = (213, 94, 0), (0, 114, 178), (0, 0, 0)
INK, GREY, LIGHT = "#1b1f23", "#8a9199", "#e3e6e9"
DEFAULT_FONT = str(Path(mpl.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


@cache
def _characters(font: str) -> frozenset[int]:
    try:
        return frozenset(ft2font.FT2Font(font).get_charmap())
    except OSError, RuntimeError:
        return frozenset()


@cache
def legible(text: str, most: int = 200) -> tuple[str, str]:
    """The text on one line, and a font that has all of its characters. If none has, they are spelled by number."""
    text = shortened(text, most)
    wanted = set(map(ord, text))
    installed = (font.fname for font in font_manager.fontManager.ttflist if "Last Resort" not in font.name)
    for font in (DEFAULT_FONT, *installed) if not text.isascii() else ():
        if wanted <= _characters(font):
            return text, font
    return "".join(
        c if c.isascii() or ord(c) in _characters(DEFAULT_FONT) else f"[{ord(c):X}]" for c in text
    ), DEFAULT_FONT
