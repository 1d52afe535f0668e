"""What it takes to draw one input of one sample."""

from dataclasses import dataclass
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class Picture:
    style: Literal["bars", "lines", "pixels", "words"]
    inputs: np.ndarray
    maps: dict[str, np.ndarray]
    """Explainer to its relevance for each position."""
    mask: np.ndarray | None
    labels: list[str]
    """The names of the bars, or the words."""
