"""The figures of a run: scores by category, removal curves, importance, rates by group and gaps by slice."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import offset_copy

from mlflow_xai.analyses.explanation_quality import ExplanationQuality
from mlflow_xai.analyses.fairness import Fairness
from mlflow_xai.core.keys import safe
from mlflow_xai.core.results import Results, Row
from mlflow_xai.core.wording import number
from mlflow_xai.report.style import GREY, INK, LIGHT, PALETTE, legible

_STYLE: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "text.color": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.limits": (-3, 5),
    "axes.formatter.useoffset": False,
    "grid.color": LIGHT,
}
RATES = (
    "accuracy",
    "selection_rate",
    "true_positive_rate",
    "false_positive_rate",
    "roc_auc",
    "calibration_bias",
    "mae",
    "rmse",
    "mean_error",
    "base_rate",
)
_SLICED = (
    "worst_group_accuracy",
    "statistical_parity_difference",
    "equal_opportunity_difference",
    "equalized_odds_difference",
    "mae_difference",
)
_MOST_FEATURES, _MOST_GROUPS, _ACROSS = 15, 40, 3


class Panel(NamedTuple):
    title: str
    values: Sequence[Sequence[float | None]]
    """For each label: the value, and the ends of its interval."""
    subtitle: str = ""


class Chart(NamedTuple):
    """A bar with its interval for each label, in each panel. It is stored as a PNG, and is HTML in the report."""

    title: str
    labels: Sequence[str]
    colours: Sequence[str]
    panels: Sequence[Panel]


def charts(results: Results) -> dict[str, Chart]:
    quality = results[ExplanationQuality]
    return dict([*_scores(quality), *_importance(quality), *_rates(results), *_slices(results)])


def draw(results: Results) -> dict[str, bytes]:
    """Each figure's file name to its PNG."""
    with matplotlib.style.context(["default", _STYLE]):
        figures = [(name, bars(*chart)) for name, chart in charts(results).items()]
        return {f"{name}.png": png(figure) for name, figure in [*figures, *_curves(results[ExplanationQuality])]}


def in_percent(panel: Panel) -> list[Row]:
    """For each label: its `text`, and where its bar and its interval lie, in percent of the panel's width."""
    values = np.array(panel.values, dtype=float)
    known = np.nan_to_num(values)
    least = min(0, known.min())
    scale = 100 / ((max(0, known.max()) - least) or 1)
    zero, places = -least * scale, (known - least) * scale
    return [
        {
            "text": number(given[0]) if given[0] is not None or given[1] is None else "",
            "bar": (min(zero, value), abs(value - zero)),
            "interval": (low, high - low) if np.isfinite(raw).all() else None,
        }
        for given, raw, (value, low, high) in zip(panel.values, values, places)
    ]


def png(figure: Figure) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png", dpi=110, pil_kwargs={"compress_level": 3})
    return file.getvalue()


def _text(where: Any, x: float, y: float, text: str, most: int, size: float = 9, **style: Any) -> None:
    shown, font = legible(text, most)
    where.text(x, y, shown, fontproperties=FontProperties(fname=Path(font), size=size), parse_math=False, **style)


def _grid(title: str, panels: int, left: float, height: float, right: float = 0.1) -> tuple[Figure, list[Axes]]:
    """Panels in rows of three, laid out in inches, since Matplotlib's own layout draws everything twice."""
    across = 2 if panels == 4 else min(panels, _ACROSS)
    down, wide = -(-panels // across), 2.9 if across > 1 else 4.2
    size = left + across * wide + right, 0.4 + down * (height + 0.95)
    figure = Figure(size)
    _text(figure, 0.1 / size[0], 1 - 0.12 / size[1], title, 90, 11, va="top")
    corners = [
        (left + (n % across) * wide, size[1] - 0.9 - height - (n // across) * (height + 0.95)) for n in range(panels)
    ]
    return figure, [
        figure.add_axes((x / size[0], y / size[1], (wide - 0.3) / size[0], height / size[1])) for x, y in corners
    ]


def _heading(axes: Axes, title: str, subtitle: str) -> None:
    for text, lift, size, colour in ((title, 0.22 if subtitle else 0.08, 9.5, INK), (subtitle, 0.06, 8, GREY)):
        moved = offset_copy(axes.transAxes, axes.get_figure(root=True), 0, lift)
        _text(axes, 0, 1, text, 38, size, transform=moved, color=colour)


def bars(title: str, labels: Sequence[str], colours: Sequence[str], panels: Sequence[Panel]) -> Figure:
    left = 0.3 + 0.075 * max(len(legible(label, 36)[0]) for label in labels)
    figure, all_axes = _grid(title, len(panels), left, 0.27 * len(labels) + 0.1)
    places = range(len(labels))
    for axes, panel in zip(all_axes, panels):
        value, low, high = np.array(panel.values, dtype=float).T
        axes.barh(places, np.nan_to_num(value), 0.62, color=colours)
        axes.hlines(places, low, high, INK, linewidth=1.2)
        ends = np.nan_to_num(np.fmax(value, high)).clip(min=0)
        least = min(0, np.nan_to_num(np.fmin(value, low)).min())
        room = (ends.max() - least) or 1
        for place, end, found, given in zip(places, ends, value, panel.values):
            shown = number(found) if given[0] is not None or given[1] is None else ""
            axes.text(end + 0.02 * room, place, shown, va="center", size=8, color="#4a5158")
        axes.set(xlim=(least * 1.05, ends.max() + 0.3 * room), ylim=(len(labels) - 0.4, -0.6), yticks=[])
        axes.xaxis.set_major_locator(MaxNLocator(4, prune="upper"))
        axes.spines["left"].set_position("zero")
        _heading(axes, panel.title, panel.subtitle)
        if axes.get_position().x0 == all_axes[0].get_position().x0:
            for place, label in zip(places, labels):
                _text(axes, -0.03, place, label, 36, transform=axes.get_yaxis_transform(), ha="right", va="center")
    return figure


_ABSENT = (None, np.nan, np.nan)


def _cells(row: Row | None, name: str, interval: str = "ci") -> Sequence[float | None]:
    return _ABSENT if row is None else (row.get(name), row.get(f"{interval}_low"), row.get(f"{interval}_high"))


def colours_of(quality: ExplanationQuality) -> dict[str, str]:
    about = quality.explainers
    return {label: GREY if about[label].control else PALETTE[n % len(PALETTE)] for n, label in enumerate(about)}


def _scores(quality: ExplanationQuality) -> Iterator[tuple[str, Chart]]:
    about, colours = quality.about, colours_of(quality)
    for category in dict.fromkeys(about[row["metric"]].category for row in quality.summary):
        rows = {(r["metric"], r["explainer"]): r for r in quality.summary if about[r["metric"]].category == category}
        labels = [label for label in colours if any(label == graded for _, graded in rows)]
        panels = [
            Panel(
                name,
                [_cells(rows.get((name, label)), "mean") for label in labels],
                f"{about[name].better} is better",
            )
            for name in dict(list(rows))
        ]
        named = [f"{label} (control)" if quality.explainers[label].control else label for label in labels]
        title = f"{category.capitalize()}: means with 95% intervals"
        yield f"scores-{category}", Chart(title, named, [colours[label] for label in labels], panels)


def _curves(quality: ExplanationQuality) -> Iterator[tuple[str, Figure]]:
    metrics, colours = list(dict.fromkeys(curve["metric"] for curve in quality.curves)), colours_of(quality)
    if not metrics:
        return
    figure, all_axes = _grid("Removal curves", len(metrics), 0.5, 2.3, right=1.9)
    dashes = {
        label: ("-", "--", ":", "-.")[n % 4 if colours[label] == GREY else n // len(PALETTE) % 4]
        for n, label in enumerate(colours)
    }
    lines = {}
    for axes, name in zip(all_axes, metrics):
        for curve in (curve for curve in quality.curves if curve["metric"] == name):
            label = curve["explainer"]
            (lines[label],) = axes.plot(
                curve["shares"], curve["heights"], dashes[label], color=colours[label], linewidth=1.7
            )
        height = "share still predicted" if name.startswith("road") else "target's probability"
        _heading(axes, name, f"{height}; {quality.about[name].better} is better")
        axes.set(xlim=(0, 1), ylim=(-0.02, 1.02), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
        axes.tick_params(labelleft=all_axes[0].get_position().x0 == axes.get_position().x0)
        axes.set_xlabel(f"share of features {'put back' if name == 'insertion' else 'removed'}", labelpad=1, size=8)
    legend = figure.legend(lines.values(), ["label"] * len(lines), loc="center right", frameon=False)
    for text, label in zip(legend.get_texts(), lines):
        shown, font = legible(label, 24)
        text.set(text=shown, fontproperties=FontProperties(fname=Path(font), size=8.5))
    yield "removal-curves", figure


def _importance(quality: ExplanationQuality) -> Iterator[tuple[str, Chart]]:
    shares: dict[str, list[float | None]] = {}
    for row in quality.importance:
        shares.setdefault(row["explainer"], []).append(row["share"])
    if shares:
        top = np.argsort(-np.nansum(np.array(list(shares.values()), dtype=float), 0), kind="stable")[:_MOST_FEATURES]
        names = [quality.importance[feature]["feature"] for feature in top]
        panels = [Panel(label, [(values[feature], None, None) for feature in top]) for label, values in shares.items()]
        yield "importance", Chart("Global importance: mean share of the attribution", names, PALETTE[:1], panels)


def _rates(results: Results) -> Iterator[tuple[str, Chart]]:
    positive = results.run.data.positive_class
    for attribute in results[Fairness].attributes:
        rows, _ = results[Fairness].listed(attribute)
        rows = rows if len(rows) <= _MOST_GROUPS else sorted(rows, key=lambda row: -row["n"])[:_MOST_GROUPS]
        rates = [rate for rate in RATES if rows and rate in rows[0]][:6]
        panels = [Panel(rate.replace("_", " "), [_cells(row, rate, f"{rate}_ci") for row in rows]) for rate in rates]
        labels = [f"{row['group']} ({row['n']:,}{', small' * row['small']})" for row in rows]
        title = f"By {attribute}, with 95% intervals" + ("" if positive is None else f"; positive is {positive}")
        if panels:
            yield (
                f"rates-{safe(attribute)}",
                Chart(title, labels, [GREY if row["small"] else PALETTE[0] for row in rows], panels),
            )


def _slices(results: Results) -> Iterator[tuple[str, Chart]]:
    sliced = [row for row in results[Fairness].fairness if "slice" in row]
    for attribute in dict.fromkeys(row["of"] for row in sliced):
        rows = {(row["metric"], row["slice"]): row for row in sliced if row["of"] == attribute}
        labels, metrics = list(dict.fromkeys(group for _, group in rows)), list(dict(list(rows)))
        panels = [
            Panel(name, [_cells(rows.get((name, group)), "value") for group in labels])
            for name in [name for name in _SLICED if name in metrics] or metrics[:4]
        ]
        title = f"Gaps by {attribute} within each group of {results.run.options['slice_by']}"
        yield f"slices-{safe(attribute)}", Chart(title, labels, PALETTE[:1], panels)
