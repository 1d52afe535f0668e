import html.parser
import io
import json
import re

import jinja2
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import mlflow_xai
from mlflow_xai import storage
from mlflow_xai.report import page
from mlflow_xai.report.style import legible
from tests import zoo

NASTY = ["<script>alert(1)</script>", '"><img src=//x>', r"$\frac{a$", "../../up", "性别", "{{ 7*7 }}"]


class Tags(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_users_names_stay_text_in_pages_plots_keys_and_file_names(store, tmp_path):
    frame, groups = pd.DataFrame(zoo.normal(90, 6), columns=NASTY), np.resize(NASTY[:3], 90)
    sensitive = {NASTY[0]: groups, NASTY[3]: groups, ".._.._up": np.resize(NASTY[3:], 90)}
    data = mlflow_xai.dataset(
        frame, np.resize(NASTY[:3], 90), sensitive=sensitive, ids=[f"{NASTY[n % 6]}{n}" for n in range(90)]
    )
    explainers = {name: {"method": "input_x_gradient"} for name in NASTY[:4]}
    options = {"classes": NASTY[:3], "favorable_label": NASTY[1], "slice_by": NASTY[3], "metrics": ["pixel_flipping"]}
    results = zoo.evaluate(zoo.mlp(), data, explainers=explainers, **options)
    run_id = mlflow_xai.log(results)
    assert store.get_run(run_id).data.metrics == pytest.approx(results.metrics)
    assert results.fairness["key"].is_unique
    assert mlflow_xai.load(run_id).samples.equals(results.samples)
    assert len(list(tmp_path.glob("artifacts/*/artifacts/xai/heatmaps/*.png"))) == 12
    for text in (page.report(results), mlflow_xai.compare([run_id, run_id]).html()):
        found = Tags(text)
        assert text.count("<script") == 1
        assert all(source.startswith(("data:image/", "#")) for source in found.sources)
        assert NASTY[0] in found.text
    assert legible("性别")[0] != legible("年龄")[0]


def test_the_page_and_the_terminal_show_the_one_list_of_findings():
    groups, truth = np.repeat(["a", "b"], 200), np.arange(400) % 2
    data = mlflow_xai.dataset(targets=truth, predictions=truth * (groups == "a"), sensitive={"g": groups})
    for accept in ([], {"fairness": "g=b"}):
        results = zoo.evaluate(None, data, favorable_label=1, accept=accept)
        for text in (Tags(page.report(results)).text, " ".join(repr(results).split())):
            places = [text.index(claim) for claim in results.findings["claim"]]
            assert places == sorted(places)
            assert ("accepted by g" in text.lower()) == bool(accept)


@pytest.mark.parametrize("text", ["{% if row.clear %}{% endif %}", "{{ row['values'] }}", "{{ row.misspelled }}"])
def test_a_template_cannot_take_a_dicts_method_or_a_missing_entry_for_a_value(text):
    with pytest.raises(jinja2.UndefinedError):
        page._templates().from_string(text).render(row={})
    assert page._templates().from_string("{{ row.clear }}").render(row={"clear": False}) == "False"


def test_only_the_explanation_gaps_that_the_table_shows_to_be_clear_are_called_so():
    second = np.arange(200) % 2 == 1
    maps = {"even": zoo.normal(200, 4), "uneven": zoo.normal(200, 4) * np.where(second[:, None], [9, 1, 1, 1], 1)}
    results = zoo.evaluate(None, mlflow_xai.dataset(attributions=maps, sensitive={"g": second}), metrics="sparseness")
    assert (results.fairness["p_value"] < 0.05).tolist() == [False, True]
    rows = re.findall(r"<tr><th>sparseness/(\w+)</th>(.*?)</tr>", page.report(results), re.S)
    assert {name: "clear" in cells for name, cells in rows} == {"even": False, "uneven": True}


@pytest.mark.parametrize(("size", "approved"), [(0, 0), (3, 0), (6, 0.7), (29, 0), (29, 0.8), (400, 0.8), (400, 0.5)])
def test_the_pages_sentences_on_groups_agree_with_its_tables(size, approved):
    guess = np.r_[np.arange(2000) % 5 > 0, np.arange(size) < approved * size]
    groups = np.repeat(list("abc"), [1000, 1000, size])
    data = mlflow_xai.dataset(targets=np.ones_like(guess), predictions=guess, sensitive={"g": groups})
    results = zoo.evaluate(None, data, favorable_label=1)
    text, gaps = Tags(page.report(results)).text, results.fairness.set_index("metric")
    (rule,), rates = re.findall(r"four-fifths rule: ([a-z ]*)", text), results.groups.set_index("group")
    assert rule == gaps.loc["disparate_impact", "four_fifths"]
    assert (rule == "met") == (size == 0 or (size, approved) == (400, 0.8))
    (finding,) = results.findings.query("topic == 'fairness'").itertuples()
    assert (finding.level == "ok", finding.level == "problem") == (rule == "met", rule == "not met")
    if size >= 29 and approved < 0.8:
        assert f"than “c”: 80% against {rates.loc['c', 'selection_rate']:.0%}. In the labels it is 100%" in text
    shown = re.findall(r"([\d.]+)% for “(\w)” \((?:a group of )?([\d,]+)", text)
    assert len(shown) >= 2
    for rate, group, rows in shown:
        assert float(rate) / 100 == pytest.approx(rates.loc[group, "selection_rate"], abs=0.005)
        assert rows == f"{rates.loc[group, 'n']:,}"


def test_a_report_of_large_noisy_images_stays_under_5_mb():
    images = zoo.normal(12, 3, 300, 300)
    maps = {name: images[:, channel % 3] for channel, name in enumerate("abcd")}
    assert len(page.report(zoo.evaluate(None, mlflow_xai.dataset(images, attributions=maps)))) < 5e6


def test_heatmaps_show_the_worst_the_best_and_samples_that_the_seed_alone_chooses():
    options = {"explainers": "saliency", "metrics": "localisation", "heatmaps": 6, "batch_size": 5}
    first, second = (zoo.evaluate(zoo.cnn(seed=seed), zoo.image_data(40), **options) for seed in (0, 1))
    shown, others = (
        pd.DataFrame(found.record["heatmaps"]).groupby("role")["sample"].agg(list) for found in (first, second)
    )
    ranked = zoo.scores(first, "relevance_mass_accuracy").argsort().tolist()
    assert (shown["worst"], shown["best"]) == (ranked[:2], ranked[:-3:-1])
    assert set(shown["typical"]) & set(others.sum())
    everything = zoo.evaluate(zoo.cnn(), zoo.image_data(6), **options)
    worst = [entry["sample"] for entry in everything.record["heatmaps"] if entry["role"] == "worst"]
    assert worst == zoo.scores(everything, "relevance_mass_accuracy").argsort()[:2].tolist()


def test_named_samples_are_drawn_with_their_own_scores_and_move_no_mean(tmp_path):
    data = zoo.image_data(20, ids=[f"photo {n}" for n in range(20)])
    options = {"explainers": "saliency", "metrics": "relevance_mass_accuracy", "heatmaps": 0}
    whole, few = (zoo.evaluate(zoo.cnn(), data, max_samples=count, **options) for count in (None, 4))
    scores = whole.samples.query("explainer == 'saliency'").set_index("sample")["value"]
    name = scores.index.difference(few.samples["sample"])[0]
    named = zoo.evaluate(zoo.cnn(), data, max_samples=4, show=name, **options)
    assert named.metrics == few.metrics
    storage.write(named, tmp_path)
    text = Tags(page.report(mlflow_xai.load(tmp_path))).text
    assert f"Sample {name} (named)" in text and f"on the object {scores[name]:.3f}" in text
    with pytest.raises(mlflow_xai.InputError, match="`show` names 'photo 20'"):
        zoo.evaluate(zoo.cnn(), data, show="photo 20")


def test_the_description_keeps_the_users_text_and_holds_the_last_findings_as_text(store):
    def described(own, *names):
        run_id = store.create_run("0", tags={"mlflow.note.content": own}).info.run_id
        for name in names:
            truth, groups = np.arange(400) % 2, np.repeat(["a", name], 200)
            data = mlflow_xai.dataset(targets=truth, predictions=truth * (groups == "a"), sensitive={"g": groups})
            mlflow_xai.log(zoo.evaluate(None, data, favorable_label=1), run_id=run_id)
        return store.get_run(run_id).data.tags["mlflow.note.content"]

    text = described("My *own* words.", "earlier", name := "![x](y) <b> --> @ann")
    assert text.startswith("My *own* words.\n\n") and "earlier" not in text
    assert name not in text and f"“{name}” gets the good outcome" in html.unescape(text)
    assert text.count("/artifacts/xai/evaluation-2/report.html)") == text.count("Open the report") == 1
    assert "more in the report" in described("x" * 4650, "b")
    assert described("x" * 4990, "b") == "x" * 4990


@pytest.mark.parametrize("shape", [(1, 30), (3, 30), (2, 5, 400), (1, 4, 6, 6)])
def test_each_kind_of_grid_gets_its_picture(shape, tmp_path):
    x = zoo.normal(3, *shape)
    storage.write(zoo.evaluate(None, mlflow_xai.dataset(x, attributions={"a": x}, masks=x[:, 0] > 0)), tmp_path)
    image = Image.open(io.BytesIO(next(tmp_path.glob("heatmaps/*.png")).read_bytes()))
    assert len(image.getcolors(10**6)) > 20


def test_without_heatmaps_no_input_and_no_rows_group_is_stored(tmp_path):
    x = np.full((70, 6), 123.456789, np.float32) + zoo.normal(70, 6) * (np.arange(6) > 0)
    storage.write(
        zoo.evaluate(zoo.mlp(), mlflow_xai.dataset(x, sensitive={"g": ["secret", "other"] * 35}), heatmaps=0), tmp_path
    )
    assert not (tmp_path / "heatmaps").exists()
    assert json.loads((tmp_path / "samples.json").read_text())["columns"] == ["sample", "explainer", "metric", "value"]
    assert not [path for path in tmp_path.glob("*.*") if "123.45" in path.read_text()]
