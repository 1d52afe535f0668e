"""Does a small mark decide, in place of what the image shows?"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from mlflow_xai.core.errors import Need, Skip
from mlflow_xai.core.findings import LEVELS, MODEL, Finding, Level, rows_to_settle
from mlflow_xai.core.results import Analysis, Measure, Results, Row, Section
from mlflow_xai.core.statistics import wilson
from mlflow_xai.core.wording import percent

if TYPE_CHECKING:
    from torch import Tensor

    from mlflow_xai.engine.context import Context
    from mlflow_xai.passes.pool import Pool
    from mlflow_xai.passes.windows import Paste

_MATTERS = 0.3
"""The flip rate, above its control's, that matters."""
_ON_THE_OBJECT = 0.25
"""A window with this share of it in the mask lies on the object."""
_MOSTLY = 0.8
_RECIPIENTS, _SHOWN = 32, 3
_BLIND_SPOTS = "The search cannot see what is spread over the whole input, such as a tint, a texture or the background."


@dataclass(frozen=True)
class Shortcut:
    """A window of one sample, and the share of other classes' rows that take its class when it is pasted into them."""

    target: Any
    sample: Any
    box: list[int]
    """(left, top, right, bottom) in the model's input, or (start, stop) in a series."""
    flip_rate: float
    ci_low: float
    ci_high: float
    control_rate: float
    rows: int
    border: int
    """The thickness of a frame along the box's edges, or 0 for the whole box."""
    copies: int
    """In how many other rows it recurs almost value for value."""
    on_object: bool | None
    """None where the sample has no mask."""
    image: str | None

    def lead(self) -> tuple[float, float, float]:
        """The flip rate less the control's, with its 95% interval (Newcombe, 1998)."""
        lead, (low, high) = self.flip_rate - self.control_rate, wilson(self.control_rate, self.rows)
        down = np.hypot(self.flip_rate - self.ci_low, high - self.control_rate)
        return lead, lead - down, lead + np.hypot(self.ci_high - self.flip_rate, self.control_rate - low)

    @property
    def turns(self) -> bool:
        lead, low, _ = self.lead()
        return lead >= _MATTERS and low > 0

    @property
    def level(self) -> Level:
        if self.on_object or self.lead()[2] < _MATTERS:
            return "ok"
        return "problem" if self.turns and (self.copies or self.on_object is False) else "unclear"

    @property
    def place(self) -> str:
        if self.border:
            return f"the frame, {self.border} {'pixel' if self.border == 1 else 'pixels'} wide,"
        if len(self.box) == 2:
            return f"steps {self.box[0]} to {self.box[1] - 1}"
        left, top, right, bottom = self.box
        return f"the {right - left} by {bottom - top} pixels at left {left}, top {top}"

    def evidence(self) -> str:
        return (
            f"Pasting {self.place} of sample {self.sample} into {self.rows} rows of other classes turns "
            f"{percent(self.flip_rate)} of them into {self.target} (95% interval {percent(self.ci_low)} to "
            f"{percent(self.ci_high)}), against {percent(self.control_rate)} for windows from random places."
        )

    def finding(self) -> Finding:
        evidence, (lead, low, high) = self.evidence(), self.lead()
        if self.level == "problem":
            what = "frame" if self.border else "small mark" if self.copies else "small region outside the object"
            claim = f"The model takes a shortcut: a {what} is enough to make it say {self.target}."
            evidence += f" The same mark is in {self.copies} of the other rows that were searched." * bool(self.copies)
        elif self.level == "ok":
            claim = f"A small region decides for {self.target}, and it lies on the object."
        elif self.turns:
            claim = "This region decides. Is it the object?"
            evidence += " It differs from row to row, as a true object does. Look at its picture, or give `masks`."
        else:
            claim = f"It is unclear whether a small region is enough to make the model say {self.target}."
            if self.rows < _RECIPIENTS:
                evidence += (
                    f" {rows_to_settle(self.rows, (high - low) / 2, abs(lead - _MATTERS), 'rows of other classes')}"
                )
            evidence += " Its picture in the report shows whether it is a mark or a part of the object." * bool(
                self.image
            )
        return Finding("shortcut", self.level, f"class={self.target}", claim, evidence, lead)


@dataclass(frozen=True)
class Shortcuts(Analysis):
    position = 50
    tables = (("shortcuts", "target sample box flip_rate ci_low ci_high control_rate"),)

    windows: list[Shortcut] = field(default_factory=list)
    """The strongest windows, worst first."""
    why_no_shortcuts: str | None = None

    @classmethod
    def run(cls, context: Context) -> Self:
        from mlflow_xai.passes.windows import strongest_windows

        if "shortcut" not in context.wanted.searches:
            return cls(why_no_shortcuts="Add `shortcut` to `metrics`.")
        try:
            pool = context.pool(Need.GRID)
        except Skip as skip:
            context.skipped.extend([skip.row("shortcut")] if context.options.metrics else [])
            return cls(why_no_shortcuts=str(skip))
        masks, images = context.masks(pool).unflatten(1, pool.request.features.grid), dict[str, bytes]()
        found = [_tried(context, pool, paste, masks, images) for paste in strongest_windows(pool)]
        found.sort(key=lambda shortcut: (LEVELS.index(shortcut.level), not shortcut.copies, -shortcut.lead()[0]))
        return cls(found, images=images)

    @property
    def shortcuts(self) -> list[Row]:
        return [{name: value for name, value in vars(found).items() if name != "image"} for found in self.windows]

    def metrics(self, results: Results) -> dict[str, float | None]:
        rates = [shortcut.flip_rate for shortcut in self.windows if not shortcut.on_object]
        return {"xai/headline/shortcut": max(rates, default=None)}

    def measures(self, results: Results) -> dict[str, Measure]:
        """A small true object turns decisions too, so a problem is judged by the windows that cannot be one."""
        if not self.windows:
            return {}
        suspects = [found for found in self.windows if not found.on_object]
        marks = [found for found in suspects if found.level == "problem" or found.flip_rate < _MATTERS or found.copies]

        def strongest(about: str, windows: list[Shortcut]) -> Measure:
            rate, rows = max(((found.flip_rate, found.rows) for found in windows), default=(0, self.windows[0].rows))
            return Measure(about, "lower", rate, *wilson(rate, rows))

        return {
            "xai/headline/shortcut": strongest("withstanding pasted windows", suspects),
            "marks": strongest("", marks),
        }

    def deciding(self, finding: Finding) -> list[str]:
        return ["marks"]

    def findings(self, results: Results) -> Iterator[Finding]:
        if not self.windows:
            if results.run.data.kind not in (None, "table"):
                why = self.why_no_shortcuts or "The run did not get to the search. Evaluate the model again."
                yield Finding("shortcut", "unchecked", MODEL, "No search for shortcuts was made.", why)
            return
        if shown := self._worth_showing():
            yield from (shortcut.finding() for shortcut in shown)
        else:
            where = ", which lies on the object" * bool(self.windows[0].on_object)
            evidence = f"The strongest window{where}: {self.windows[0].evidence()} {_BLIND_SPOTS}"
            yield Finding("shortcut", "ok", MODEL, "No small mark or frame was found.", evidence)

    def _worth_showing(self) -> list[Shortcut]:
        """The worst window of each class. Beside a mark, other windows often only show that mark erased."""
        telling = [shortcut for shortcut in self.windows if shortcut.turns or shortcut.level != "ok"]
        problems = [shortcut for shortcut in telling if shortcut.level == "problem"]
        worst: dict[str, Shortcut] = {}
        for shortcut in [problem for problem in problems if problem.copies] or problems or telling:
            worst.setdefault(str(shortcut.target), shortcut)
        return list(worst.values())

    def section(self, results: Results) -> Section | None:
        captions = {shortcut.image: shortcut.evidence() for shortcut in self._worth_showing() if shortcut.image}
        text = (
            "On the left is the window in its own sample. Beside it are rows of other classes whose decision it turned."
        )
        return Section("Windows that turn decisions", text, captions) if captions else None


def _tried(context: Context, pool: Pool, found: Paste, masks: Tensor, images: dict[str, bytes]) -> Shortcut:
    """The window's rates on other rows than the one on which it was found. Its picture is added to `images`."""
    from mlflow_xai.engine.exhibits import exhibit
    from mlflow_xai.passes import recurrence
    from mlflow_xai.passes.windows import Paste, scores_of

    source, window, grid = found.source, found.window, pool.request.features.grid
    inside, row = window.mask(grid), int(pool.request.rows[source])
    on_object = _lies_on(masks[source], inside)
    others = (pool.others(source)[1:].tolist() or [found.into])[:_RECIPIENTS]
    generator = np.random.default_rng(pool.request.stream("shortcut").seeds()[0, source])
    pastes = [Paste(source, window, into) for into in others]
    controls = [Paste(source, window.at_random(grid, generator), into) for into in others]

    def turns(spared: Tensor | None) -> np.ndarray:
        return (pool.decisions(scores_of(pool, pastes + controls, spared)) == pool.classes[source]).reshape(2, -1)

    turned, control = turns(spared := None)
    copies = recurrence.copies(pool, found) if turned.mean() >= _MATTERS else {}
    if on_object is False and not copies:
        # Any piece of background would turn a decision by covering that row's own object.
        turned, control = turns(spared := masks)
    # A stamp may happen to cover the object in this sample, and shows what it is by lying beside it in others.
    elsewhere = [lies for other, there in copies.items() if (lies := _lies_on(masks[other], there)) is not None]
    on_object = on_object and not (elsewhere and np.mean(elsewhere) <= _MOSTLY)
    name = None
    if context.options.heatmaps and turned.any() and context.job:
        shown = [pool.inputs[source], *(pastes[n].result(pool, spared) for n in np.flatnonzero(turned)[:_SHOWN])]
        images[name := f"shortcut-{len(images) + 1}.png"] = exhibit(context.job.reader, shown, [inside] * len(shown))
    assert context.class_names is not None
    return Shortcut(
        context.class_names[pool.classes[source]],
        context.name_of(row),
        [*window.start[::-1], *window.stop[::-1]],
        turned.mean(),
        *wilson(turned.mean(), len(others)),
        control.mean(),
        len(others),
        window.border,
        len(copies),
        on_object,
        name,
    )


def _lies_on(mask: Tensor, inside: Tensor) -> bool | None:
    return bool(mask.cpu()[inside].float().mean() >= _ON_THE_OBJECT) if mask.any() else None
