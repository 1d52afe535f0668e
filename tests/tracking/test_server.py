"""Against a real tracking server with proxied artifacts, and in its UI."""

import os
import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import pytest

import mlflow_xai
from mlflow_xai.tracking import ui
from tests import zoo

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


def test_mlflows_ui_shows_the_metrics_the_table_the_heatmaps_and_the_report(server, server_url, page):
    runs = []
    for seed in range(2):
        with mlflow.start_run(description="My own words.") as run:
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

    artifacts = f"{experiment}/runs/{runs[1]}/artifacts/xai"
    heatmap = next(iter(mlflow_xai.load(runs[1]).pictures))
    value = f"{server.get_run(runs[1]).data.metrics[KEY]:.6f}"[:5]
    table = ui.runs_table(run.info.experiment_id, [KEY]).removeprefix("#/")
    shows("columns", table, lambda: page.get_by_role("gridcell").filter(has_text=value))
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
    shows("run", f"{experiment}/runs/{runs[1]}", lambda: page.get_by_text("My own words."))
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(f"{server_url}/{page.get_by_role('link', name='Open the report').get_attribute('href')}")
    report = page.frame_locator("iframe")
    assert report.get_by_role("heading", level=1).inner_text() == run.info.run_name
    assert model.model_id in report.locator("dl").inner_text()
    report.get_by_role("link", name="Find a sample").click()
    assert report.locator("#samples").evaluate("it => it.getBoundingClientRect().top < innerHeight")
    report.get_by_role("searchbox").fill("7")
    assert report.locator("#sample-scores tbody tr:visible").count() == 1
