"""The pages in Chromium, in a frame with the sandbox of MLflow's, as wide as its pane and as a phone."""

from dataclasses import replace

import numpy as np
from torch import nn

import mlflow_xai
from mlflow_xai.comparison import Comparison
from mlflow_xai.report.page import framed, report
from tests import zoo

OPTIONS = {"explainers": "input_x_gradient", "metrics": ["pixel_flipping", "sparseness"], "heatmaps": 3}
SMALLEST_TEXT = """() => Math.min(...[...document.querySelectorAll("body :not(script, title)")]
    .filter((it) => it.checkVisibility() && [...it.childNodes].some((node) => node.data?.trim()))
    .map((it) => parseFloat(getComputedStyle(it).fontSize) * (it.getScreenCTM?.().a ?? 1)))"""
UNMARKED_TABLES = """() => [...document.querySelectorAll(".wide")]
    .filter((it) => it.scrollWidth > it.clientWidth + 1 && !it.parentElement.matches(".cut")).length"""


def table(seed=0):
    x = zoo.normal(200, 6)
    data = mlflow_xai.dataset(x, x[:, 0] > 0, sensitive={"g": x[:, 1] > 0}, ids=[f"row {n}" for n in range(200)])
    return zoo.evaluate(zoo.linear([3, seed, 0.2, 0.1, 0, 0]), data, favorable_label=1, max_samples=20, **OPTIONS)


def opened(page, text, width):
    page.set_viewport_size({"width": width, "height": 700})
    page.set_content(f'<body style="margin:0">{framed(text)}')
    return page.frames[1]


def test_each_kind_of_page_fits_and_can_be_read_at_any_width(page):
    words = zoo.seeded(lambda: nn.Sequential(nn.Embedding(20, 4), nn.Flatten(), nn.Linear(48, 2)))
    runs = [table(), table(1), table(3), zoo.evaluate(zoo.cnn(), zoo.image_data(), **OPTIONS)]
    runs.append(zoo.evaluate(zoo.linear(zoo.normal(30)), zoo.normal(8, 1, 30), **OPTIONS))
    runs.append(zoo.evaluate(words, np.arange(96).reshape(8, 12) % 20, **OPTIONS))
    runs.append(replace(runs[0], run=replace(runs[0].run, partial="Stopped.")))
    comparison = Comparison([(str(n), f"run {n}", results) for n, results in enumerate(runs[:3])])
    troubles = []
    page.on("pageerror", troubles.append)
    page.on("request", troubles.append)
    for text in [*map(report, runs[2:]), comparison.html()]:
        for width in (484, 360):
            frame = opened(page, text, width)
            frame.evaluate("document.querySelectorAll('details').forEach((it) => it.open = true)")
            frame.wait_for_function(f"({UNMARKED_TABLES})() === 0", timeout=5000)
            assert frame.evaluate("document.documentElement.scrollWidth") <= width
            assert frame.evaluate(SMALLEST_TEXT) >= 11
            assert frame.evaluate("[...document.links].every((it) => document.getElementById(it.hash.slice(1)))")
    assert troubles == []
    assert opened(page, report(runs[5]), 484).locator(".words").first.locator("span").count() == 12


def test_a_finding_leads_to_its_evidence_and_samples_sort_in_a_page_that_follows_the_theme(page):
    results = table(3)
    frame = opened(page, report(results), 484)
    frame.locator("li.problem").first.get_by_role("link").click()
    assert abs(frame.get_by_role("heading", name="Fairness by g").evaluate("it => it.getBoundingClientRect().top")) < 2

    scores = results.samples.query("metric == 'sparseness' and explainer == 'input_x_gradient'")
    names = frame.locator("#sample-scores tbody th:visible")
    for end in (scores["value"].idxmin(), scores["value"].idxmax()):
        frame.get_by_role("button", name="sparseness").click()
        assert names.first.inner_text() == scores.loc[end, "sample"]
    assert sorted(names.all_inner_texts()) == sorted(scores["sample"])
    assert "draws 3 of the 20" in frame.locator("body").inner_text()

    def brightness():
        return int(frame.evaluate("getComputedStyle(document.documentElement).backgroundColor")[4:].split(",")[0])

    assert brightness() == 255
    page.emulate_media(color_scheme="dark")
    assert brightness() < 40
    page.emulate_media(media="print")
    assert brightness() == 255
    assert frame.locator("figure.sample").first.evaluate("it => getComputedStyle(it).breakInside") == "avoid"
