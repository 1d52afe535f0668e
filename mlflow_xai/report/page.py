"""The HTML pages: one file each, with nothing fetched."""

import base64
import html
import io
import re
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import jinja2
import yaml
from PIL import Image

from mlflow_xai.core.keys import safe
from mlflow_xai.core.results import Results, Row
from mlflow_xai.fairness.metrics import FAIRNESS
from mlflow_xai.fairness.withholding import FEWEST_ROWS, WITHHELD
from mlflow_xai.report import figures, heatmaps, wording
from mlflow_xai.report.findings import clear_explanation_gaps, findings
from mlflow_xai.report.terminal import is_model_key
from mlflow_xai.report.wording import listed_groups

if TYPE_CHECKING:
    from mlflow_xai.comparison import Comparison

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
    record = results.record
    config = yaml.safe_dump(
        {k: v for k, v in record["options"].items() if v not in (None, {}, [], "")},
        sort_keys=False,
        default_flow_style=None,
        allow_unicode=True,
    )
    unsigned = [
        label for label, about in record["explainers"].items() if about["signed"] is False and not about["control"]
    ]
    signed = any(about["signed"] for about in record["explainers"].values())
    return (
        _templates()
        .get_template("report.html")
        .render(
            record=record,
            performance={
                name.rpartition("/")[2]: v for name, v in results.metrics.items() if is_model_key(name, record)
            },
            findings=findings(results),
            scores=_by_category(record),
            unsigned=unsigned if signed and record["options"]["relevance"] == "signed" else [],
            figures=figures.draw(results) if drawn is None else drawn,
            heatmaps=heatmaps.draw(results),
            attributes=_by_attribute(record),
            questions={name: metric.question for name, metric in FAIRNESS.items()},
            redacted=bool(re.search(rf"\bsha256:|: {WITHHELD}\b", config)),
            skips=wording.skips(record),
            config=config if len(config) < _LONGEST_CONFIG else "",
        )
    )


def _by_category(record: Row) -> dict[str, dict[str, dict[str, Row]]]:
    found: dict[str, dict[str, dict[str, Row]]] = {}
    for row in record["summary"]:
        category = found.setdefault(record["about"][row["metric"]]["category"], {})
        category.setdefault(row["metric"], {})[row["explainer"]] = row
    return found


def _by_attribute(record: Row) -> dict[str, Row]:
    found: dict[str, Row] = {}
    clear = clear_explanation_gaps(record)
    for name in dict.fromkeys(row["attribute"] for row in record["groups"] if "slice" not in row):
        groups, withheld = listed_groups(record, name)
        rows, columns = [row for row in record["fairness"] if row["attribute"] == name], groups[0] if groups else {}
        # Format version 1 did not store whom its signed gaps are against.
        privileged = record["options"]["privileged"].get(name) if "counts" in record and len(groups) == 2 else None
        found[name] = {
            "groups": groups,
            "withheld": withheld,
            "against": next((row["against"] for row in rows if "against" in row), privileged),
            "rates": [rate for rate in (*figures.RATES, "calibration_error") if rate in columns],
            "recalls": [
                column
                for column in columns
                if column.startswith("recall_") and f"{column}_ci_low" in columns and not column.endswith("_gap")
            ],
            "gaps": [row for row in rows if "/" not in row["metric"]],
            "explanation_gaps": [
                row | {"clear": row in clear} for row in rows if row["metric"].startswith("explanation_gap/")
            ],
            "shares": [row for row in rows if row["metric"].startswith(("sensitive_share/", "proxy_share/"))],
            "tells": next((row for row in record["proxies"] if row["attribute"] == name), None),
        }
    return found


def comparison(compared: Comparison) -> str:
    shown = [{entry["sample"]: entry for entry in results.record["heatmaps"]} for _, _, results in compared.runs]
    images = [heatmaps.draw(results) for _, _, results in compared.runs]
    shared = {
        sample: [drawn[entries[sample]["file"]] for entries, drawn in zip(shown, images)]
        for sample in shown[0]
        if all(sample in entries for entries in shown)
    }
    rows = compared.table.to_dict("records")
    return _templates().get_template("comparison.html").render(runs=compared.runs, rows=rows, shared=shared)


def framed(page: str) -> str:
    """The page in a frame, which keeps its styles out of a notebook's."""
    return f'<iframe sandbox srcdoc="{html.escape(page)}" style="width:100%;height:80vh;border:0"></iframe>'
