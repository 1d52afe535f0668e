"""Do the decisions follow the object, or its background?"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from mlflow_xai.core.errors import Need, Skip
from mlflow_xai.core.findings import MODEL, Finding, Level, rows_to_settle
from mlflow_xai.core.results import Analysis, Measure, Results, Section
from mlflow_xai.core.statistics import ALPHA, mean_of, wilson
from mlflow_xai.core.wording import percent

if TYPE_CHECKING:
    from torch import Tensor

    from mlflow_xai.engine.context import Context

_BACKGROUNDS, _SHOWN = 2, 4
_IMAGE = "object-test.png"


@dataclass(frozen=True)
class Exchanges:
    """Objects on the backgrounds of other classes, and the shares of the decisions that follow each."""

    objects: int
    pairs: int
    follows_object: float
    follows_background: float
    ci_low: float | None
    ci_high: float | None
    p_value: float | None
    """Of the first share less the second."""


@dataclass(frozen=True)
class ObjectTest(Analysis):
    position = 60

    exchanges: Exchanges | None = None
    why_no_exchanges: str | None = None

    @classmethod
    def run(cls, context: Context) -> Self:
        import torch

        from mlflow_xai.engine.exhibits import exhibit

        given, job = context.samples.masks, context.job
        if given is None or not given.present.any():
            return cls(why_no_exchanges="It needs masks of where the object is. Give `masks` for some rows or all.")
        if not any(metric.category == "localisation" for metric in context.plan.metrics.values()):
            return cls(why_no_exchanges="Add `localisation` to `metrics`.")
        try:
            pool = context.pool(Need.MASKS, given.present)
        except Skip as skip:
            return cls(why_no_exchanges=str(skip))
        features, masks, classes = pool.request.features, context.masks(pool), pool.classes
        usable = (masks.any(1) & ~masks.all(1)).cpu().numpy()
        rows, pairs = np.flatnonzero(usable), list[tuple[int, int]]()
        for turn, row in enumerate(rows):
            others = np.roll(rows[classes[rows] != classes[row]], -turn * _BACKGROUNDS)
            pairs += [(int(row), other) for other in others[:_BACKGROUNDS].tolist()]
        if not pairs or len(features.inputs) > 1:
            why = "It needs a model of one input, and rows of two predicted classes whose masks leave a background."
            return cls(why_no_exchanges=why)
        assert job is not None and job.removed is not None
        inside, blank = features.spread(masks), pool.request.reference(job.removed)

        def exchanged(number: int) -> Tensor:
            row, other = pairs[number]
            return torch.where(
                inside[row], pool.inputs[row], torch.where(inside[other], blank[other], pool.inputs[other])
            )

        objects, backgrounds = np.array(pairs).T
        decisions = pool.decisions(pool.changed(backgrounds, exchanged))
        follows = [decisions == classes[rows] for rows in (objects, backgrounds)]
        # Pairs that share a background are as alike as those that share an object, so the wider interval counts.
        leads = [mean_of(1.0 * follows[0] - follows[1], rows, (-1, 1)) for rows in (objects, backgrounds)]
        lead = max(leads, key=lambda found: np.nan_to_num(found.p_value, nan=2))
        if lead.ci_low == lead.ci_high:  # objects that all do alike show no spread, yet the next one may differ
            low, high = wilson((1 + lead.mean) / 2, len(set(objects)))
            lead = lead._replace(ci_low=2 * low - 1, ci_high=2 * high - 1)
        images = {}
        if context.options.heatmaps and features.offers(Need.SPATIAL):
            shown = np.argsort(~follows[lead.mean < 0], kind="stable")[::_BACKGROUNDS][:_SHOWN]
            images[_IMAGE] = exhibit(job.reader, [*map(exchanged, shown)], inside[objects[shown], 0].unbind())
        shares = float(follows[0].mean()), float(follows[1].mean())
        return cls(Exchanges(len(set(objects)), len(pairs), *shares, *lead[2:]), images=images)

    def metrics(self, results: Results) -> dict[str, float | None]:
        found = self.exchanges
        return (
            {
                "xai/object/follows_object": found.follows_object,
                "xai/object/follows_background": found.follows_background,
            }
            if found
            else {}
        )

    def measures(self, results: Results) -> dict[str, Measure]:
        """The pairs of one object are alike, so the intervals count objects."""
        objects = self.exchanges.objects if self.exchanges else 0
        return {
            name: Measure(
                "following the object",
                "higher" if name.endswith("_object") else "lower",
                share,
                *wilson(share, objects),
            )
            for name, share in self.metrics(results).items()
            if share is not None
        }

    def findings(self, results: Results) -> Iterator[Finding]:
        found, data = self.exchanges, results.run.data
        if found is None:
            if data.kind in ("image", "volume") or "masks" in data.parts:
                why = self.why_no_exchanges or "The run did not get to this test. Evaluate the model again."
                yield Finding("object", "unchecked", MODEL, "Whether decisions follow the object was not checked.", why)
            return
        lead = found.follows_object - found.follows_background
        evidence = (
            f"With {found.objects} objects pasted onto backgrounds of other classes, {percent(found.follows_object)} "
            f"of {found.pairs} decisions follow the object, and {percent(found.follows_background)} the background"
        )
        reach = 1.0
        if found.ci_low is not None and found.ci_high is not None:
            evidence += f" (95% interval of the lead: {100 * found.ci_low:.0f} to {100 * found.ci_high:.0f} points)"
            reach = (found.ci_high - found.ci_low) / 2
        level: Level
        if found.p_value is None or found.p_value >= ALPHA:
            level, claim = "unclear", "It is unclear whether the model decides by the object or by its background."
            evidence += (
                f". {rows_to_settle(found.objects, reach, max(abs(lead), 0.1), 'masks')}"[:-1]
                if found.objects < 64
                else ""
            )
        elif lead > 0:
            level, claim = "ok", "The model decides by the object more than by its background."
        else:
            level, claim = "problem", "The model decides by the background more than by the object."
        yield Finding("object", level, MODEL, claim, f"{evidence}.", -lead)

    def section(self, results: Results) -> Section | None:
        if self.exchanges is None or _IMAGE not in self.images:
            return None
        text = "Each outlined object is pasted onto a row of another class, whose own object is blanked."
        return Section("Object or background", text, {_IMAGE: next(self.findings(results)).evidence})
