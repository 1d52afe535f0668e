"""Every example runs, on real data."""

import runpy
import sys
from pathlib import Path

import mlflow
import numpy as np
import pytest
from PIL import Image

from benchmarks.validity import orderings
from tests.conftest import ROOT


@pytest.fixture
def example(store, monkeypatch):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return {run.info.run_name: run for run in mlflow.search_runs(output_format="list")}

    return run


def test_each_example_has_a_test():
    names = {path.name for path in (ROOT / "examples").glob("*.py")} - {"fitting.py"}
    assert all(f'"{name}"' in Path(__file__).read_text() for name in names)


def test_adult(example, shared):
    found = example("adult.py", shared / "adult" / "adult.data")["adult"].data.metrics
    assert found["model/accuracy"] > 0.83
    assert found["xai/completeness/integrated_gradients"] < 0.05
    assert found["fairness/sex/proxy_share/integrated_gradients"] > 0.1


def test_credit(example, shared, capsys):
    found = example("credit.py", shared / "german" / "german.data")["credit"].data.metrics
    assert found["model/roc_auc"] > 0.75
    assert found["xai/faithfulness_correlation/shapley"] > 0.9
    assert found["xai/completeness/shapley"] < 1e-4
    assert found["fairness/sex/swap_rate"] > 0
    assert "all paid here" in capsys.readouterr().out


def test_gunpoint(example, shared):
    found = example("gunpoint.py", shared / "gunpoint")["gunpoint"].data.metrics
    assert found["model/accuracy"] > 0.8
    assert found["xai/road_gain/gradcam"] > 0


def test_pets(example, shared):
    found = example("pets.py", shared / "pets", "--samples", 3)["pets"].data.metrics
    assert found["xai/relevance_mass_accuracy/gradcam"] > found["xai/relevance_mass_accuracy/random"] + 0.1


def test_sentiment(example, shared):
    found = example("sentiment.py", shared / "sst2" / "dev.tsv", "--samples", 3)["sentiment"].data.metrics
    assert found["model/accuracy"] == pytest.approx(0.91, abs=0.005)
    assert found["xai/pixel_flipping_gain/integrated_gradients"] > 0


def test_segmenter(example, shared):
    found = example("segmenter.py", shared / "pets", "--samples", 3)["segmenter"].data.metrics
    assert found["xai/relevance_mass_accuracy/saliency"] > found["xai/relevance_mass_accuracy/random"]


def test_detector(example, shared):
    found = example("detector.py", shared / "pets", "--samples", 2)["detector"].data.metrics
    assert found["model/accuracy"] == 1
    assert found["xai/relevance_mass_accuracy/gradcam"] > found["xai/relevance_mass_accuracy/random"]
    assert "xai/pointing_game/attnlrp" in found


def test_during_training(example, shared, store, capsys):
    run = example("during_training.py", shared / "adult" / "adult.data")["during-training"]
    assert [entry.step for entry in store.get_metric_history(run.info.run_id, "fairness/sex/disparate_impact")] == [
        2,
        4,
        6,
    ]
    assert "held back" in capsys.readouterr().out


def test_reweighing_narrows_the_gap_on_adult(example, shared):
    runs = example("reweighing.py", shared / "adult" / "adult.data", "--epochs", 3)
    before, after = (
        runs[name].data.metrics["fairness/sex/statistical_parity_difference"] for name in ("plain", "reweighed")
    )
    assert before < after - 0.04 < 0


def test_reweighing_on_a_generated_folder_of_faces(example, store, capsys):
    generator = np.random.default_rng(0)
    Path("faces").mkdir()
    for number in range(90):
        race = generator.choice([0, 0, 4, 4, 2])
        gender = int(generator.random() < (0.7 if race else 0.3))
        pixels = generator.integers(0, 128, (20, 20, 3), dtype=np.uint8) + np.uint8(100 * gender)
        Image.fromarray(pixels).save(f"faces/{generator.integers(1, 90)}_{gender}_{race}_{number}.jpg.chip.jpg")
    Path("faces/61_1_20170109.jpg").touch()
    runs = example("reweighing.py", "faces", "--epochs", 1, "--samples", 4)
    printed = capsys.readouterr().out
    assert "61_1_20170109.jpg" in printed
    assert "0.0000 after reweighing" in printed
    assert {file.path for file in store.list_artifacts(runs["reweighing"].info.run_id)} == {
        "comparison.html",
        "equal_opportunity_by_age.png",
    }


def test_the_metrics_that_the_docs_advise_order_noisy_maps_rightly():
    for world in orderings(4).values():
        assert min(world["faithfulness_correlation"], world["relevance_mass_accuracy"], world["pixel_flipping"]) > 0.75
