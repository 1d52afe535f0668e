"""The shortcut search and the object test, on models whose reasons are known because they are written by hand."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import mlflow_xai
from mlflow_xai import storage
from tests import zoo

ROWS, SIDE = 48, 32
LABELS = np.arange(ROWS) % 2
LOGO = torch.from_numpy(np.sign(zoo.normal(1, 3, 6, 6, seed=5)))


def scenes(seed=0):
    coarse = torch.from_numpy(zoo.normal(ROWS, 3, 6, 6, seed=seed))
    smooth = functional.interpolate(coarse, (SIDE, SIDE), mode="bilinear")
    return 0.3 * smooth + 0.05 * torch.from_numpy(zoo.normal(ROWS, 3, SIDE, SIDE, seed=seed + 1))


def stamped(rows=LABELS == 1, roaming=False, strength=1.0):
    images = scenes()
    for row in np.flatnonzero(rows):
        top, left = np.random.default_rng(row).integers(0, SIDE - 6, 2) if roaming else (24, 3)
        images[row, :, top : top + 6, left : left + 6].lerp_(LOGO[0], strength)
    return images


class Reads(nn.Module):
    def __init__(self, logit):
        super().__init__()
        self.logit = logit

    def forward(self, images):
        return 20 * self.logit(images)


def logo_reader(level=0.5):
    return Reads(lambda images: functional.conv2d(images, LOGO / LOGO.numel()).amax((1, 2, 3)) - level)


def search(model, images, masks=None, **options):
    options = {"metrics": "shortcut", "classes": ["cat", "dog"]} | options
    return zoo.evaluate(model, mlflow_xai.dataset(images, masks=masks), **options)


def finding(results, topic="shortcut"):
    return results.findings.query("topic == @topic").iloc[0]


def centre(rows=ROWS):
    masks = torch.zeros(rows, SIDE, SIDE, dtype=torch.bool)
    masks[:, 12:20, 12:20] = True
    return masks


def small_objects():
    """Each has its own texture, and is brighter in one class."""
    textures = 0.4 * torch.from_numpy(zoo.normal(ROWS, 3, SIDE, SIDE, seed=7))
    return torch.where(centre()[:, None], textures + torch.tensor(LABELS - 0.5)[:, None, None, None].float(), scenes())


OBJECT_READER = Reads(lambda images: images[..., 12:20, 12:20].mean((1, 2, 3)))


@pytest.mark.parametrize(
    ("images", "level"),
    [
        (stamped(), 0.5),
        (stamped(roaming=True), 0.5),
        (stamped(np.arange(ROWS) % 6 == 1), 0.5),
        (stamped(strength=0.5), 0.3),
    ],
)
def test_a_logo_is_found_with_no_masks_and_its_rate_is_the_models_own(images, level):
    model = logo_reader(level)
    results = search(model, images)
    assert tuple(results.findings.iloc[0][["topic", "level", "subject"]]) == ("shortcut", "problem", "class=dog")
    window = results.shortcuts.iloc[0]
    (left, top, right, bottom), cats = window["box"], images[model(images) < 0]
    cats[..., top:bottom, left:right] = images[window["sample"], :, top:bottom, left:right]
    assert window["flip_rate"] == pytest.approx(float((model(cats) > 0).float().mean()), abs=0.1)
    assert window["ci_low"] < window["flip_rate"] <= window["ci_high"]
    assert window["control_rate"] < 0.2
    assert results.metrics["xai/headline/shortcut"] > 0.9


def test_a_frame_and_a_patch_of_the_baselines_colour_are_found():
    framed, patched = scenes(), scenes()
    framed[1::2] = functional.pad(framed[1::2, :, 1:-1, 1:-1], (1, 1, 1, 1), value=1)
    results = search(
        Reads(lambda x: torch.cat([x[..., 0, :], x[..., -1], x[..., -1, :], x[..., 0]], 2).mean((1, 2)) - 0.7), framed
    )
    assert (finding(results)["level"], results.shortcuts["border"][0]) == ("problem", 1)
    patched[1::2, :, 4:10, 20:26] = 0
    assert (
        finding(search(Reads(lambda x: 0.03 - x[..., 4:10, 20:26].abs().mean((1, 2, 3))), patched))["level"]
        == "problem"
    )


def test_a_logo_that_the_model_ignores_is_no_shortcut_and_the_finding_says_what_it_cannot_see():
    tint = torch.tensor(LABELS - 0.5).float()[:, None, None, None]
    found = finding(search(Reads(lambda x: x.mean((1, 2, 3))), stamped() + tint))
    assert (found["level"], found["claim"]) == ("ok", "No small mark or frame was found.")
    assert "tint" in found["evidence"]


def test_a_small_true_object_is_unclear_until_masks_settle_it():
    found = finding(search(OBJECT_READER, small_objects()))
    assert (found["level"], found["claim"]) == ("unclear", "This region decides. Is it the object?")
    assert finding(search(OBJECT_READER, small_objects(), centre()))["level"] == "ok"
    assert finding(search(OBJECT_READER, small_objects(), ~centre()))["level"] == "problem"


def test_a_logo_is_a_problem_even_where_it_happens_to_cover_the_object():
    masks = torch.ones(ROWS, SIDE, SIDE, dtype=torch.bool)
    masks[1::4, 16:] = False
    assert finding(search(logo_reader(), stamped(), masks))["level"] == "problem"


def test_copies_of_one_photo_are_not_taken_for_a_stamp():
    images = small_objects()[:12].repeat(4, 1, 1, 1)
    assert finding(search(OBJECT_READER, images))["level"] == "unclear"


def test_a_span_of_a_series_is_found():
    series = scenes()[:, :1].flatten(2)[..., :96].clone()
    series[1::2, 0, 40:46] = torch.tensor([2.0, -2] * 3)
    results = search(Reads(lambda x: (x[:, 0, 40:46:2] - x[:, 0, 41:46:2]).mean(1) - 2), series)
    start, stop = results.shortcuts["box"][0]
    assert (finding(results)["level"], 37 <= start < stop <= 49) == ("problem", True)


@pytest.mark.parametrize(
    ("options", "images", "why"),
    [
        ({"metrics": "sparseness"}, stamped(), "Add `shortcut`"),
        ({}, scenes(), "one class"),
        ({"task": "regression", "classes": None}, stamped(), "classifier"),
    ],
)
def test_a_search_that_was_not_made_is_unchecked(options, images, why):
    results = search(logo_reader(), images, **options)
    assert finding(results)["level"] == "unchecked"
    assert why in finding(results)["evidence"]
    assert "xai/headline/shortcut" not in results.metrics


def test_a_search_that_runs_out_of_time_makes_the_run_partial():
    results = search(logo_reader(), stamped(), time_budget=1e-9)
    assert "time_budget" in results.partial
    assert "xai/headline/problems" not in results.metrics


@pytest.mark.parametrize("heatmaps", [0, 3])
def test_the_windows_are_stored_and_shown_unless_inputs_are_kept_out(heatmaps, tmp_path):
    results = search(logo_reader(), stamped(), heatmaps=heatmaps)
    storage.write(results, tmp_path)
    assert ("data:image/png" in (tmp_path / "report.html").read_text()) == bool(heatmaps)
    assert bool(list(tmp_path.rglob("*.png"))) == bool(heatmaps)
    assert mlflow_xai.load(tmp_path).shortcuts.equals(results.shortcuts)


@pytest.mark.parametrize(("reads_object", "level"), [(True, "ok"), (False, "problem")])
def test_decisions_follow_the_object_or_the_background(reads_object, level):
    images = small_objects() + ~centre()[:, None] * torch.tensor(LABELS - 0.5).float()[:, None, None, None]
    model = OBJECT_READER if reads_object else Reads(lambda x: x[..., :10, :].mean((1, 2, 3)))
    options = {"metrics": "localisation", "explainers": "saliency"}
    results = search(model, images, centre(), **options)
    assert finding(results, "object")["level"] == level
    assert results.metrics["xai/object/follows_object"] == reads_object
    assert results.metrics["xai/object/follows_background"] == (not reads_object)
    assert finding(search(model, images[:3], centre(3), **options), "object")["level"] == "unclear"
    assert finding(search(model, images, **options), "object")["level"] == "unchecked"
