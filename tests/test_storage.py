"""What each format version stored still opens, whole."""

import json
import re
from pathlib import Path

import pytest

import mlflow_xai
from mlflow_xai.comparison import Comparison
from mlflow_xai.core.results import FORMAT_VERSION


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_opens_whole(version):
    folder = Path(__file__).parent / "stored" / str(version)
    results, stored = mlflow_xai.load(folder), json.loads((folder / "summary.json").read_text())
    assert results.metrics == stored["metrics"]
    means = results.samples.groupby(["metric", "explainer"])["value"].mean()
    assert {f"xai/{metric}/{explainer}": mean for (metric, explainer), mean in means.items()} == pytest.approx(
        {key: value for key, value in results.metrics.items() if re.match("xai/(?!headline|object|.*_gain/)", key)}
    )
    gaps = stored["fairness"] + stored.get("explanation_gaps", [])
    assert (len(results.fairness), len(results.groups)) == (len(gaps), 2)
    assert "Fairness by g" in results._repr_html_()
    assert (Comparison([("a", "a", results), ("b", "b", results)]).table["difference"] == 0).all()
