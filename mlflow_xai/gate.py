"""Requirements on metrics, such as `fairness/sex/disparate_impact>=0.8`."""

import difflib
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass

from mlflow_xai.core.errors import InputError

_SIGNS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_FORM = re.compile(r"\s*([^<>=]+?)\s*(>=|<=|>|<)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*")


@dataclass(frozen=True)
class Requirement:
    key: str
    sign: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> Requirement:
        found = _FORM.fullmatch(text)
        if not found:
            raise InputError(
                f"{text!r} is not a requirement. Write a key, one of >=, <=, > and <, and a number, in quotes."
            )
        return cls(found[1], found[2], float(found[3]))

    def failure(self, metrics: Mapping[str, float]) -> str | None:
        """Why it is not met, or None if it is. A metric that is missing fails."""
        wanted = f"{self.key} {self.sign} {self.bound:g}"
        if self.key not in metrics:
            nearest = "".join(
                f" The nearest key is {key}." for key in difflib.get_close_matches(self.key, metrics, n=1)
            )
            return f"{wanted} fails: the metric is missing. It is skipped, undefined or misspelled.{nearest}"
        return (
            None
            if _SIGNS[self.sign](metrics[self.key], self.bound)
            else f"{wanted} fails: it is {metrics[self.key]:.6g}."
        )
