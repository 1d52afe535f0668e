"""What MLflow's UI shows of a run before its artifacts are opened: its description, and the table of runs."""

import json
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from mlflow import MlflowClient

from mlflow_xai.core.keys import safe
from mlflow_xai.report import markdown
from mlflow_xai.results import Results

DESCRIPTION = "mlflow.note.content"
_VIEW = "xai-headline"
LONGEST_TAG = 5000
"""The shortest limit of any store."""


def description(run: Any, results: Results, folder: str) -> dict[str, str]:
    """The tag that adds the findings to the run's description, or replaces those of the same `metric_prefix`.

    All other text stays. If that leaves no room, there is no tag.
    """
    name = " ".join(["xai findings", *([safe(results.run.metric_prefix)] if results.run.metric_prefix else [])])
    start, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
    text = run.data.tags.get(DESCRIPTION, "")
    earlier = re.search(f"{re.escape(start)}(?:(?!{re.escape(start)}).)*?{re.escape(end)}", text, re.DOTALL)
    before, after = (text[: earlier.start()], text[earlier.end() :]) if earlier else (text and f"{text}\n\n", "")
    before, after = f"{before}{start}\n\n", f"\n\n{end}{after}"
    link = f"#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}/artifacts/{quote(folder)}/report.html"
    text = before + markdown.findings(results, link, LONGEST_TAG - len(before + after)) + after
    return {DESCRIPTION: text} if len(text) <= LONGEST_TAG else {}


def runs_table(experiment_id: str, keys: Sequence[str]) -> str:
    """Saves a view of the runs table with these metrics as its columns, and returns its path in the UI."""
    columns = [f"metrics.`{name}`" for name in keys]
    view = {"selectedColumns": columns, "columnOrder": columns, "columnWidths": dict.fromkeys(columns, 175)}
    MlflowClient().set_experiment_tag(experiment_id, f"mlflow.sharedViewState.{_VIEW}", json.dumps(view))
    # Without `workflowType`, a new browser opens the pages for language models.
    return f"#/experiments/{experiment_id}/runs?workflowType=machine_learning&viewStateShareKey={_VIEW}"
