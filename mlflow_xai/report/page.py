"""The HTML pages: one file each, with nothing fetched."""

import base64
import html
import io
import math
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import jinja2
import pandas as pd
import yaml
from PIL import Image

from mlflow_xai.analyses.explanation_quality import ExplanationQuality
from mlflow_xai.analyses.fairness import Fairness
from mlflow_xai.analyses.performance import Performance
from mlflow_xai.core.findings import Finding
from mlflow_xai.core.keys import safe
from mlflow_xai.core.results import Results, Row, Section
from mlflow_xai.fairness.withholding import FEWEST_ROWS, WITHHELD
from mlflow_xai.report import figures, gaps, heatmaps, wording
from mlflow_xai.report.decision import Outcome

_LARGEST_PNG = 16_000
_LONGEST_CONFIG = 20_000
_MOST_HEATMAPS = 24
_MOST_SCORES = 100_000
"""In the table of samples, where they take about a megabyte."""


class _Templates(jinja2.Environment):
    """On a dict, `row.clear` is its entry or an error. Jinja's own lookup would find the method, which is true."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        return self.getitem(obj, attribute) if isinstance(obj, Mapping) else super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if not isinstance(obj, Mapping):
            return super().getitem(obj, argument)
        return obj[argument] if argument in obj else self.undefined(obj=obj, name=argument)


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("mlflow_xai.report")
    templates = _Templates(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    words = ("number", "span", "chance", "chance_in_words", "series", "ARROWS")
    own: dict[str, Any] = {"embedded": _embedded, "title": heatmaps.title, "panels": heatmaps.panels}
    own |= {"in_percent": figures.in_percent, "safe_name": safe, "FEWEST_ROWS": FEWEST_ROWS}
    templates.globals |= own | {name: getattr(wording, name) for name in words}
    return templates


def _embedded(picture: bytes | Image.Image) -> str:
    """The image as a data URI. A large one is mostly photograph, and is far smaller as a JPEG."""
    image = Image.open(io.BytesIO(picture)) if isinstance(picture, bytes) else picture
    image.save(file := io.BytesIO(), "PNG", compress_level=3)
    forms = [("png", file.getvalue())]
    if file.tell() > _LARGEST_PNG:
        image.convert("RGB").save(file := io.BytesIO(), "JPEG", quality=85, subsampling=0)
        forms.append(("jpeg", file.getvalue()))
    kind, content = min(forms, key=lambda form: len(form[1]))
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def report(results: Results, origin: Mapping[str, str] | None = None) -> str:
    """The report. `origin` has what the tracking store knows: the run's `name` and `id`, its `model` and `date`."""
    options, quality = results.run.options, results[ExplanationQuality]
    given = {name: value for name, value in options.items() if value not in (None, {}, [], "")}
    config = yaml.safe_dump(given, sort_keys=False, default_flow_style=None, allow_unicode=True)
    unsigned = [label for label in quality.graded if quality.explainers[label].signed is False]
    signed = any(explainer.signed for explainer in quality.explainers.values())
    sections: list[tuple[str, Section, dict[str, bytes], bool]] = []
    anchors: dict[str, str] = {}
    for analysis in results.analyses:
        if section := analysis.section(results):
            anchor, claims = type(analysis).__name__.lower(), [found.claim for found in analysis.findings(results)]
            sections.append((anchor, section, analysis.images | analysis.figures, bool(claims)))
            anchors |= dict.fromkeys(claims, anchor)
    return (
        _templates()
        .get_template("report.html")
        .render(
            run=results.run,
            origin={"model": results.run.model} | dict(origin or {}),
            quality=quality,
            performance=results[Performance].performance,
            findings=[(each, anchors.get(each.claim) or _anchor(each, results)) for each in results.ranked_findings],
            sections=sections,
            scores=_by_category(quality),
            unsigned=unsigned if signed and options["relevance"] == "signed" else [],
            charts=figures.charts(results),
            colours=figures.colours_of(quality),
            drawn=heatmaps.index(results),
            heatmaps=heatmaps.draw(results),
            samples=_samples(results),
            attributes=gaps.by_attribute(results),
            redacted=bool(re.search(rf"\bsha256:|: {WITHHELD}\b", config)),
            skips=wording.skips(results),
            config=config if len(config) < _LONGEST_CONFIG else "",
        )
    )


def _anchor(finding: Finding, results: Results) -> str | None:
    """The part of the report that has the finding's evidence, if there is more than the finding itself holds."""
    if finding.topic in ("fairness", "explanation_gap"):
        names = results[Fairness].attributes
        named = [name for name in names if f"{finding.subject}=".startswith(f"{name}=")] or names[:1]
        return f"fairness-{names.index(max(named, key=len))}" if named else None
    if finding.topic == "performance" and results[Performance].performance:
        return "performance"
    if finding.topic == "explainer" and finding.level != "unchecked":
        return "explanations"
    return "skipped" if finding.level == "unchecked" and results.run.skipped else None


def _samples(results: Results) -> Row | None:
    """Every explained sample's scores. A large run keeps its leading columns, and a huge one its first rows."""
    quality = results[ExplanationQuality]
    tasks = [task for task, scores in results.scores.items() if task[0] in quality.graded and len(scores.samples)]
    if not tasks:
        return None
    lead = tuple(quality.heatmaps[0]["lead"]) if quality.heatmaps else tasks[0]
    tasks.sort(key=lambda task: (task[1] != lead[1], list(quality.about).index(task[1]), task != lead))
    shown = tasks[: max(1, _MOST_SCORES // max(len(results.scores[task].samples) for task in tasks))]
    columns = [pd.Series(results.scores[task].values, results.scores[task].samples) for task in shown]
    cells = pd.concat([column[:_MOST_SCORES].map(wording.number) for column in columns], axis=1).fillna("")
    whole = len(shown) == len(tasks) and len(columns[0]) <= _MOST_SCORES
    return {"columns": shown, "rows": list(cells.itertuples(name=None)), "whole": whole}


def _by_category(quality: ExplanationQuality) -> dict[str, dict[str, dict[str, Row]]]:
    found: dict[str, dict[str, dict[str, Row]]] = {}
    for row in quality.summary:
        category = found.setdefault(quality.about[row["metric"]].category, {})
        category.setdefault(row["metric"], {})[row["explainer"]] = row
    return found


def comparison(runs: list[tuple[str, str, Results]], outcome: Outcome) -> str:
    shown = [{entry["sample"]: entry for entry in heatmaps.index(results)} for _, _, results in runs]
    images = [heatmaps.draw(results) for _, _, results in runs]
    samples = [sample for sample in shown[0] if all(sample in entries for entries in shown)]
    shared = [
        [(entries[sample], drawn[entries[sample]["file"]]) for entries, drawn in zip(shown, images)]
        for sample in samples[: max(1, _MOST_HEATMAPS // len(runs))]
    ]
    placed = [(place, rank) for place, rank in enumerate(outcome.ranking, 1) if math.isfinite(rank.score + rank.gap)]
    return _templates().get_template("comparison.html").render(runs=runs, outcome=outcome, shared=shared, placed=placed)


def framed(page: str) -> str:
    """The page in a frame, which keeps its styles out of a notebook's."""
    style = "width:100%;height:80vh;border:0"
    return f'<iframe sandbox="allow-scripts" srcdoc="{html.escape(page)}" style="{style}"></iframe>'
