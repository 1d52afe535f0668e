"""The manual's snippets run, and its tables are the code's. Run this module to rewrite those tables."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from mlflow_xai.config import Options
from mlflow_xai.engine.catalogue import tables
from mlflow_xai.metrics.registry import METRICS
from tests import zoo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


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


@pytest.mark.filterwarnings("ignore:The `mlflow.evaluate` API")
@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_the_snippets_run_and_give_results(page, names, capsys):
    exec("\n".join(snippets(page)), names | {"__name__": "snippet"})
    assert "xai: " in capsys.readouterr().err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_tables_are_current_and_the_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    assert text == with_current_tables(text)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", text):
        assert (page.parent / target).exists(), target
        assert (
            not anchor
            or f"# {anchor.replace('-', ' ')}\n" in (page.parent / target).read_text(encoding="utf-8").lower()
        )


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
