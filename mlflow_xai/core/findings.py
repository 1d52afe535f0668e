"""A finding: one answer about the model, with how sure it is."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

Topic = Literal["shortcut", "object", "fairness", "performance", "explainer", "explanation_gap"]
Level = Literal["problem", "unclear", "unchecked", "ok"]
TOPICS, LEVELS = get_args(Topic), get_args(Level)
MODEL = "model"
"""The subject of a finding that is about no single group, class or explainer."""


@dataclass(frozen=True)
class Finding:
    topic: Topic
    level: Level
    """A problem is both clear of chance and large enough to matter. Ok needs an interval that rules that out."""
    subject: str
    claim: str
    """One sentence for a reader who knows no metric."""
    evidence: str
    size: float = 0
    """Orders the findings of one level and topic, the largest first."""
    accepted: bool = False

    @property
    def label(self) -> str:
        return "accepted" if self.accepted else self.level

    def rank(self) -> tuple[int, int, float]:
        return LEVELS.index(self.level), TOPICS.index(self.topic), -self.size


def rows_to_settle(rows: int, reach: float, distance: float, unit: str = "rows") -> str:
    """How many rows would shrink an interval's reach from its value to that distance, as a sentence."""
    factor = (reach / distance) ** 2 if distance > 0 else math.nan
    # With no interval yet there is nothing to scale, and 100 rows give one.
    needed = rows * max(factor, 1.2) if math.isfinite(factor) else max(100, 4 * rows)
    step = 10 ** max(0, len(str(int(needed))) - 2)
    return f"About {math.ceil(needed / step) * step:,} {unit} would settle it."
