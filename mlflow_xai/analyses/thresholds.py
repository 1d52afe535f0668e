"""What would another threshold cost in accuracy, and do to the gaps?"""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from scipy import special

from mlflow_xai.core.results import Analysis, Results, Row, Section

if TYPE_CHECKING:
    from mlflow_xai.engine.context import Context
    from mlflow_xai.fairness.population import Population

_STEPS = np.arange(1, 100) / 100
_DRAWN = ("statistical_parity_difference", "equal_opportunity_difference", "equalized_odds_difference")
_GAPS = (*_DRAWN, "disparate_impact", "average_odds_difference", "false_positive_rate_difference")
_MOST_PANELS = 5
_FILE = "thresholds.png"


@dataclass(frozen=True)
class Thresholds(Analysis):
    position = 35
    tables = (("thresholds", "threshold accuracy"),)

    thresholds: list[Row] = field(default_factory=list)
    """For two classes. A gap's column is named as in `sex/disparate_impact`, and `deployed` marks one row."""
    thresholded_class: Any = None
    """The second class, whose probability is held against the threshold."""

    @classmethod
    def run(cls, context: Context) -> Self:
        from mlflow_xai.data.outcomes import deployed_threshold
        from mlflow_xai.fairness.counts import rate

        logits, population = context.outcomes.logits, context.reportable
        if logits is None or logits.shape[1] != 2 or not context.audited[2].any():
            return cls()
        deployed = deployed_threshold(population.outcomes, context.options.threshold)
        steps = np.union1d(_STEPS, [deployed] if deployed else [])
        columns: Row = {"threshold": steps}
        if population.outcomes.truth is not None:
            columns["accuracy"] = rate(_counts(population, np.zeros(1, dtype=int), steps), "accuracy")[:, 0]
        columns |= {f"{attribute}/{name}": values for (attribute, name), values in _gaps(context, steps)}
        columns["deployed"] = steps == deployed
        rows = [dict(zip(columns, cells)) for cells in zip(*columns.values())]
        return cls(rows, (context.outcomes.classes or [None])[-1])

    @cached_property
    def figures(self) -> dict[str, bytes]:
        table = pd.DataFrame(self.thresholds, dtype=float)
        gaps = {tuple(name.rsplit("/", 1)): table[name] for name in table if "/" in name}
        if not gaps:
            return {}
        deployed = next((row["threshold"] for row in self.thresholds if row["deployed"]), None)
        return {_FILE: _figure(table["threshold"], table.get("accuracy"), gaps, deployed)}

    def section(self, results: Results) -> Section | None:
        if not self.figures:
            return None
        second = "the second class" if self.thresholded_class is None else f"“{self.thresholded_class}”"
        text = (
            f"A row is given {second} where its probability of that reaches the threshold. A threshold that is chosen "
            "on these rows will look better here than on new ones."
        )
        caption = "Accuracy and the gaps against the threshold. The dashed line is the deployed one."
        return Section("What would another threshold do?", text, {_FILE: caption})


def _counts(population: Population, groups: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """(thresholds, groups, cells), from one pass over the rows."""
    outcomes, count = population.outcomes, groups.max() + 1
    assert outcomes.logits is not None
    reached = np.searchsorted(special.logit(steps).astype(outcomes.logits.dtype), outcomes.logits[:, 1], side="right")
    places = (reached * count + groups) * 2 + (0 if outcomes.truth is None else outcomes.truth)
    below = np.bincount(places, population.weights, (len(steps) + 1) * count * 2).reshape(-1, count, 2).cumsum(0)
    cells = np.stack([below[:-1], below[-1] - below[:-1]], axis=-1).reshape(len(steps), count, 4)
    return np.pad(cells if population.positive == (1,) else cells[..., ::-1], ((0, 0), (0, 0), (0, 1)))


def _gaps(context: Context, steps: np.ndarray) -> Iterator[tuple[tuple[str, str], np.ndarray]]:
    """Among the groups that set each gap at the deployed threshold."""
    from mlflow_xai.fairness import counts
    from mlflow_xai.fairness.audit import Audit
    from mlflow_xai.fairness.gaps import statistic
    from mlflow_xai.fairness.metrics import FAIRNESS

    attributes, population, usable = context.audited
    for attribute in attributes:
        audit = Audit(attribute, population, usable, {"attribute": attribute.name}, with_scores=False)
        names = [name for name in _GAPS if name in (context.wanted.fairness or _GAPS) and not audit.lacking(name)]
        if not names:
            continue
        table = _counts(audit.population, audit.attribute.codes, steps)
        rates = {name: counts.rate(table, name) for name in counts.RATES}
        rates["average_odds"] = (rates["true_positive_rate"] + rates["false_positive_rate"]) / 2
        for name in names:
            metric = FAIRNESS[name]
            parts = [rates[rate][:, audit.sets_gaps[rate]] for rate in metric.rates]
            if min(part.shape[1] for part in parts) > 1:
                yield (attribute.name, name), statistic(metric.form, parts, metric.pair(audit.pair))


def _figure(steps: pd.Series, accuracy: pd.Series | None, gaps: dict[Any, pd.Series], deployed: float | None) -> bytes:
    import matplotlib.style
    from matplotlib.figure import Figure

    panels = {} if accuracy is None else {"Accuracy": {"": accuracy}}
    for (attribute, name), values in gaps.items():
        if name in _DRAWN or not any((attribute, other) in gaps for other in _DRAWN):
            panels.setdefault(f"Gaps by {' '.join(attribute.split()):.40}", {})[name] = values
    panels = dict(list(panels.items())[:_MOST_PANELS])
    style: Any = {"text.parse_math": False, "font.size": 10, "axes.spines.top": False, "axes.spines.right": False}
    colours = dict(zip(("", *_GAPS), ("#1b1f23", "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")))
    with matplotlib.style.context(["default", style]):
        height = 1.15 + 1.6 * len(panels)
        figure = Figure((4.1, height))  # as narrow as MLflow's pane, so that its text is not shrunk there
        margins = {"left": 0.14, "right": 0.96, "top": 1 - 0.3 / height, "bottom": 1.1 / height, "hspace": 0.35}
        column = figure.subplots(len(panels), sharex=True, squeeze=False, gridspec_kw=margins)[:, 0]
        lines: dict[str, Any] = {}
        for axes, (title, curves) in zip(column, panels.items()):
            lines |= {name: axes.plot(steps, values, color=colours[name])[0] for name, values in curves.items()}
            axes.set_title(title, loc="left", y=1)
            axes.grid(color="#e3e6e9")
            if deployed:
                lines[f"deployed at {deployed:.3g}"] = axes.axvline(deployed, color="#8a9199", linestyle="--")
        column[-1].set(xlabel="threshold", xlim=(0, 1))
        names = sorted(filter(None, lines), key=lambda name: name not in _GAPS)
        labels = [name.removesuffix("_difference").replace("_", " ") for name in names]
        figure.legend([lines[name] for name in names], labels, loc="lower center", ncols=2, frameon=False)
        figure.savefig(file := io.BytesIO(), format="png", dpi=110)
    return file.getvalue()
