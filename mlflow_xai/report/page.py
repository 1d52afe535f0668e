"""The HTML pages: one file each, with nothing fetched."""

import base64
import html
import io
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import jinja2
import pandas as pd
import yaml
from PIL import Image

from mlflow_xai.analyses.explanation_gaps import ExplanationGaps
from mlflow_xai.analyses.explanation_quality import ExplanationQuality
from mlflow_xai.analyses.fairness import Fairness
from mlflow_xai.analyses.performance import Performance
from mlflow_xai.core.keys import safe
from mlflow_xai.core.results import Results, Row
from mlflow_xai.fairness.metrics import FAIRNESS
from mlflow_xai.fairness.withholding import FEWEST_ROWS, WITHHELD
from mlflow_xai.report import figures, heatmaps, wording

_LARGEST_PNG = 80_000
_LONGEST_CONFIG = 20_000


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
    words: dict[str, Any] = {name: getattr(wording, name) for name in ("number", "span", "chance", "series", "ARROWS")}
    templates.globals |= words | {
        "embedded": _embedded,
        "title": heatmaps.title,
        "safe_name": safe,
        "FEWEST_ROWS": FEWEST_ROWS,
    }
    return templates


def _embedded(png: bytes) -> str:
    """The image as a data URI. A large one is mostly photograph, and is far smaller as a JPEG."""
    forms = [("png", png)]
    if len(png) > _LARGEST_PNG:
        Image.open(io.BytesIO(png)).convert("RGB").save(file := io.BytesIO(), "JPEG", quality=85, subsampling=0)
        forms.append(("jpeg", file.getvalue()))
    kind, content = min(forms, key=lambda form: len(form[1]))
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def report(results: Results, drawn: Mapping[str, bytes] | None = None) -> str:
    """The report. `drawn` are its figures, if they are at hand."""
    options, quality = results.run.options, results[ExplanationQuality]
    given = {name: value for name, value in options.items() if value not in (None, {}, [], "")}
    config = yaml.safe_dump(given, sort_keys=False, default_flow_style=None, allow_unicode=True)
    unsigned = [label for label in quality.graded if quality.explainers[label].signed is False]
    signed = any(explainer.signed for explainer in quality.explainers.values())
    return (
        _templates()
        .get_template("report.html")
        .render(
            run=results.run,
            quality=quality,
            performance=results[Performance].performance,
            findings=results.ranked_findings,
            sections=[(section, each.images) for each in results.analyses if (section := each.section(results))],
            scores=_by_category(quality),
            unsigned=unsigned if signed and options["relevance"] == "signed" else [],
            figures=figures.draw(results) if drawn is None else drawn,
            heatmaps=heatmaps.draw(results),
            attributes=_by_attribute(results[Fairness], results[ExplanationGaps]),
            questions={name: metric.question for name, metric in FAIRNESS.items()},
            redacted=bool(re.search(rf"\bsha256:|: {WITHHELD}\b", config)),
            skips=wording.skips(results),
            config=config if len(config) < _LONGEST_CONFIG else "",
        )
    )


def _by_category(quality: ExplanationQuality) -> dict[str, dict[str, dict[str, Row]]]:
    found: dict[str, dict[str, dict[str, Row]]] = {}
    for row in quality.summary:
        category = found.setdefault(quality.about[row["metric"]].category, {})
        category.setdefault(row["metric"], {})[row["explainer"]] = row
    return found


def _by_attribute(fairness: Fairness, explained: ExplanationGaps) -> dict[str, Row]:
    found: dict[str, Row] = {}
    clear = explained.clear()
    for name in fairness.attributes:
        groups, withheld = fairness.listed(name)
        gaps, columns = [row for row in fairness.fairness if row["attribute"] == name], groups[0] if groups else {}
        rows = [row for row in explained.explanation_gaps if row["attribute"] == name]
        found[name] = {
            "groups": groups,
            "withheld": withheld,
            "against": next((row["against"] for row in gaps if "against" in row), None),
            "rates": [rate for rate in (*figures.RATES, "calibration_error") if rate in columns],
            "recalls": [
                column
                for column in columns
                if column.startswith("recall_") and f"{column}_ci_low" in columns and not column.endswith("_gap")
            ],
            "gaps": gaps,
            "explanation_gaps": [
                row | {"clear": row in clear} for row in rows if row["metric"].startswith("explanation_gap/")
            ],
            "shares": [row for row in rows if row["metric"].startswith(("sensitive_share/", "proxy_share/"))],
            "columns": next((row for row in explained.proxies if row["attribute"] == name), None),
        }
    return found


def comparison(runs: list[tuple[str, str, Results]], changes: pd.DataFrame) -> str:
    shown = [{entry["sample"]: entry for entry in results[ExplanationQuality].heatmaps} for _, _, results in runs]
    images = [heatmaps.draw(results) for _, _, results in runs]
    shared = {
        sample: [drawn[entries[sample]["file"]] for entries, drawn in zip(shown, images)]
        for sample in shown[0]
        if all(sample in entries for entries in shown)
    }
    rows = changes.to_dict("records")
    return _templates().get_template("comparison.html").render(runs=runs, rows=rows, shared=shared)


def framed(page: str) -> str:
    """The page in a frame, which keeps its styles out of a notebook's."""
    return f'<iframe sandbox srcdoc="{html.escape(page)}" style="width:100%;height:80vh;border:0"></iframe>'
