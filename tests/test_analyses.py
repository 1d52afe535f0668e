"""A new analysis is one file."""

import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import mlflow_xai
from mlflow_xai import analyses, storage
from mlflow_xai.core.results import RunInfo
from tests import zoo

SOURCE = """
import io
from dataclasses import dataclass, field
from PIL import Image
from mlflow_xai.core.results import Analysis, Row, Section

@dataclass(frozen=True)
class Votes(Analysis):
    tables = (("votes", "target n"),)
    votes: list[Row] = field(default_factory=list)

    @classmethod
    def run(cls, context):
        if context.options.seed == 13:
            raise ZeroDivisionError
        Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "PNG")
        votes = [{"target": "<b>", "n": (context.outcomes.predicted == 0).sum()}]
        return cls(votes, images={"votes.png": file.getvalue()})

    def metrics(self, results):
        return {"xai/votes": row["n"] for row in self.votes}

    def section(self, results):
        return Section("Who won?", "<script>", {name: "A <caption>" for name in self.images}, self.votes)
"""
TRUTH = zoo.normal(50) > 0
DATA = mlflow_xai.dataset(targets=TRUTH, predictions=TRUTH)
VERSION_1 = Path(__file__).parent / "stored" / "1"


@pytest.fixture
def _votes(tmp_path, monkeypatch):
    (tmp_path / "added").mkdir()
    (tmp_path / "added" / "votes.py").write_text(SOURCE)
    monkeypatch.setattr(analyses, "__path__", [*analyses.__path__, str(tmp_path / "added")])
    yield
    del sys.modules["mlflow_xai.analyses.votes"]


@pytest.mark.usefixtures("_votes")
def test_one_file_gives_keys_a_table_images_and_a_section_that_a_run_keeps(store):
    results = zoo.evaluate(None, DATA, metric_prefix="val_")
    run_id = mlflow_xai.log(results)
    loaded = mlflow_xai.load(run_id)
    assert store.get_run(run_id).data.metrics["val_xai/votes"] == loaded.votes["n"].item() == (~TRUTH).sum()
    assert loaded.analyses == results.analyses
    page = loaded._repr_html_()
    assert page == results._repr_html_()
    assert "Who won?" in page and "data:image/png" in page and "&amp;lt;script&amp;gt;" in page
    assert list(mlflow_xai.load(VERSION_1).votes) == ["target", "n"]


@pytest.mark.usefixtures("_votes")
def test_an_analysis_that_fails_does_not_take_the_others_with_it(tmp_path):
    with pytest.raises(ZeroDivisionError):
        zoo.evaluate(None, DATA, seed=13)
    saved = mlflow_xai.load(next(tmp_path.glob("xai-saved-*")))
    assert saved.partial == "Stopped by an error (ZeroDivisionError). Left out: votes."
    assert saved.metrics["model/accuracy"] == 1


def test_no_two_analyses_store_under_one_name():
    names = [name for kind in analyses.kinds() for name in kind().stored()]
    names += [field.name for field in fields(RunInfo)] + ["format_version", "metrics", "images"]
    assert len(names) == len(set(names))


def test_a_migrated_run_derives_the_keys_that_it_logged_and_can_be_stored_again(tmp_path):
    old = mlflow_xai.load(VERSION_1)
    storage.write(old, tmp_path)
    assert mlflow_xai.load(tmp_path).record == old.record
    derived = {name: value for analysis in old.analyses for name, value in analysis.metrics(old).items()}
    assert {name: value for name, value in derived.items() if value is not None} == old.metrics
    assert set(old.findings["topic"]) == {"fairness", "performance", "explainer", "explanation_gap"}


def test_a_stored_run_opens_without_torch():
    script = f"import sys, mlflow_xai; repr(mlflow_xai.load({str(VERSION_1)!r})); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=VERSION_1.parents[2]).returncode == 0
