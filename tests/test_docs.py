"""The manual's programs run and print what it shows, and its tables are the code's. Run this to rewrite the tables."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from click.testing import CliRunner
from PIL import Image

from mlflow_xai.cli import main
from mlflow_xai.config import Options
from mlflow_xai.engine.catalogue import tables
from mlflow_xai.metrics.registry import METRICS
from tests import zoo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
WHOLE_PROGRAMS = ("README.md", "image-model.md", "credit-model.md", "release-gate.md")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def run(page, **names):
    exec("\n".join(blocks(page, "python")), names | {"__name__": "snippet"})


def assert_shown(page, printed):
    """Each excerpt on the page was printed, apart from its figures, which vary a little between machines."""

    def words(text):
        return " ".join(re.sub(r"-?\d[\d.,]*", " ", text).split())

    for excerpt in "…".join(blocks(page, "text")).split("…"):
        assert words(excerpt) in words(printed)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def with_current_tables(text):
    for name, (header, *rows) in tables().items():
        lines = [
            [word.capitalize() for word in header],
            ["---"] * len(header),
            *([f"`{row[0]}`", *row[1:]] for row in rows),
        ]
        table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        text = re.sub(rf"<!-- {name} -->\n(\|.*\n)*", f"<!-- {name} -->\n{table}", text)
    return text


@pytest.fixture
def names(store):
    """What the snippets take the reader to have."""
    table, images, labels = zoo.normal(80, 6), zoo.normal(3, 3, 12, 12), np.arange(80) % 2
    frame = pd.DataFrame(table).add_prefix("x").assign(label=labels)
    people = frame.assign(sex=np.where(table[:, 0] > 0, "male", "female"))
    for row, mask in enumerate(zoo.boxes(3)):
        Image.fromarray(mask).save(f"{row}.png")
        Image.fromarray(2 - mask.astype(np.uint8)).save(f"trimap{row}.png")
    models = {"table": (zoo.mlp(2), table), "new": (zoo.mlp(2, seed=1), table), "image": (zoo.cnn(), images)}
    return {f"{name}_model_uri": zoo.log_model(*given).model_uri for name, given in models.items()} | {
        "frame": frame,
        "people": people,
        "audit": people[["label", "sex"]].assign(guess=table[:, 1] > 0, age=np.arange(80)),
        "images": images,
        "heatmaps": images,
        "labels": labels[:3],
        "masks": zoo.boxes(3),
        "race": list("aab"),
        "image_files": [f"{row}.png" for row in range(3)],
        "trimap_files": [f"trimap{row}.png" for row in range(3)],
    }


@pytest.fixture
def data(shared):
    Path("data").symlink_to(shared)


def test_the_readme_runs_as_it_is_pasted(store, capsys):
    run(page := ROOT / "README.md")
    assert_shown(page, capsys.readouterr().err)


@pytest.mark.parametrize("name", ["image-model.md", "credit-model.md"])
def test_a_walk_through_prints_what_it_shows(name, data, capsys):
    run(page := ROOT / "docs" / name)
    assert_shown(page, "".join(capsys.readouterr()))


def test_the_release_job_stops_the_candidate(data, store):
    run(page := ROOT / "docs/release-gate.md")
    config, workflow = blocks(page, "yaml")
    Path("xai.yaml").write_text(config)
    script = yaml.safe_load(workflow)["jobs"]["gate"]["steps"][-1]["run"].replace("\\\n", "").replace("$", "")
    done = [CliRunner().invoke(main, shlex.split(line)[1:], catch_exceptions=False) for line in script.splitlines()]
    assert [command.exit_code for command in done] == [0, 0, 1]
    assert_shown(page, done[-1].output)
    assert Path("GITHUB_STEP_SUMMARY").read_text(encoding="utf-8").startswith("### Keep “champion”")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name not in WHOLE_PROGRAMS and blocks(page, "python")], ids=lambda p: p.name
)
def test_the_snippets_run_and_give_results(page, names, capsys):
    run(page, **names)
    assert "xai: " in capsys.readouterr().err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_tables_are_current_and_the_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    assert text == with_current_tables(text)
    for target, anchor in re.findall(r'(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)', text):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), (target, anchor)


def test_every_option_is_listed_with_its_default():
    listed = dict(
        re.findall(r"^\| `(\w+)` \| ?`?([^|`]*?)`? \|", (ROOT / "docs/options.md").read_text(encoding="utf-8"), re.M)
    )
    del listed["heatmaps"]  # it stands among the limits too
    empty = (None, {}, [], "")
    assert listed == {k: "" if v in empty else repr(v) for k, v in Options() if k != "heatmaps"}


def test_every_metric_is_defined_and_every_quantus_class_is_placed():
    from mlflow_xai.metrics.quantus import classes

    assert all((ROOT / "docs/metrics.md").read_text(encoding="utf-8").count(f"| `{name}` |") == 3 for name in METRICS)
    assert all(
        re.search(rf"\b{name}\b", (ROOT / "docs/extending.md").read_text(encoding="utf-8")) for name in classes()
    )


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_current_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
