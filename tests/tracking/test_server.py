"""Against a real tracking server with proxied artifacts, and in its UI."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import mlflow
import numpy as np
import pytest

import mlflow_xai
from tests import zoo

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
QUIET += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
KEY = "xai/relevance_mass_accuracy/saliency"


def test_four_evaluations_of_an_alias_at_once_lose_nothing_and_mix_nothing(server):
    zoo.log_model(zoo.mlp(), zoo.normal(2, 6), registered_model_name="net")
    server.set_registered_model_alias("net", "champion", "1")
    processes = []
    for seed in range(4):
        np.savez(f"{seed}.npz", inputs=zoo.normal(20, 6, seed=seed), targets=np.arange(20) % 3)
        command = [
            sys.executable,
            "-m",
            "mlflow_xai",
            "evaluate",
            "models:/net@champion",
            f"{seed}.npz",
            "-o",
            "heatmaps=3",
        ]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    for seed, process in enumerate(processes):
        run_id = process.communicate()[0].split()[-1].strip(".")
        stored, run = mlflow_xai.load(run_id), server.get_run(run_id)
        assert run.info.artifact_uri.startswith("mlflow-artifacts:")
        zoo.assert_same_scores(stored, zoo.evaluate(zoo.mlp(), f"{seed}.npz"))
        assert run.data.metrics == pytest.approx(stored.metrics)
        assert len(stored.pictures) == 3


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not BROWSER:
        pytest.skip("There is no Chromium.")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=BROWSER, args=QUIET).new_page(
            viewport={"width": 2400, "height": 950}
        )
        page.set_default_timeout(60_000)
        page.route("**/assistant/**", lambda route: route.abort())  # it would look for a language model
        yield page


def test_mlflows_ui_shows_the_metrics_the_table_the_heatmaps_and_the_report(server, server_url, page):
    runs = []
    for seed in range(2):
        with mlflow.start_run() as run:
            example = zoo.normal(2, 3, 12, 12)
            model = mlflow.pytorch.log_model(zoo.cnn(seed=seed), name="cnn", input_example=example, pip_requirements=[])
            config = {"explainers": ["saliency"], "metrics": ["localisation"], "heatmaps": 1}
            mlflow.models.evaluate(
                model.model_uri, zoo.image_data(), model_type="classifier", evaluators="xai", evaluator_config=config
            )
        runs.append(run.info.run_id)
    experiment = f"experiments/{run.info.experiment_id}"

    def shows(name, path, find):
        page.goto("about:blank")
        page.goto(f"{server_url}/#/{path}")
        find().first.wait_for()
        if folder := os.environ.get("MLFLOW_XAI_SCREENSHOTS"):
            page.wait_for_timeout(2000)
            page.screenshot(path=Path(folder, f"{name}.png"))

    def column():
        from playwright.sync_api import TimeoutError

        page.get_by_role("link", name=run.info.run_name).first.wait_for()
        # The menu closes when a panel that loads late takes the focus, so it may need opening again.
        for _ in range(10):
            with suppress(TimeoutError):
                page.keyboard.press("Escape")
                page.get_by_role("button", name="Columns").click(timeout=5000)
                page.get_by_placeholder("Search columns").fill(KEY, timeout=5000)
                page.get_by_role("dialog").get_by_text(KEY).click(timeout=5000)
                break
        page.keyboard.press("Escape")
        return page.get_by_role("gridcell").filter(has_text=f"{server.get_run(runs[1]).data.metrics[KEY]:.6f}"[:5])

    artifacts = f"{experiment}/runs/{runs[1]}/artifacts/xai"
    heatmap = next(iter(mlflow_xai.load(runs[1]).pictures))
    shows("columns", f"{experiment}/runs", column)
    shows("charts", f"{experiment}/runs/{runs[1]}/model-metrics", lambda: page.get_by_text("xai/pointing_game"))
    shows(
        "comparison",
        f'compare-runs?runs=["{runs[0]}","{runs[1]}"]&experiments=["{run.info.experiment_id}"]',
        lambda: page.get_by_role("row").filter(has_text=KEY),
    )
    shows("model", f"{experiment}/models/{model.model_id}", lambda: page.get_by_text(KEY))
    shows("samples", f"{artifacts}/samples.json", lambda: page.get_by_role("cell").filter(has_text="pointing_game"))
    shows(
        "heatmap",
        f"{artifacts}/heatmaps/{heatmap}",
        lambda: page.get_by_role("img", name=heatmap),
    )
    shows(
        "report",
        f"{artifacts}/report.html",
        lambda: page.frame_locator("iframe").get_by_text("How good are the explanations?"),
    )

    page.set_viewport_size({"width": 380, "height": 700})
    page.goto("about:blank")
    page.set_content(mlflow.artifacts.load_text(f"runs:/{runs[1]}/xai/report.html"))
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
