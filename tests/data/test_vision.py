"""Vision data as teams keep it: folders, boxes, their own preprocessing, and models that give more than classes."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageOps
from torch import nn

import mlflow_xai
from mlflow_xai.config import parse
from mlflow_xai.data import images
from mlflow_xai.data.files import read_data
from tests import zoo

QUICK = {"explainers": ["saliency"], "metrics": ["relevance_mass_accuracy", "sparseness"]}


def photo(path, height=24, width=36, seed=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 255, (height, width, 3), dtype=np.uint8)).save(path)
    return path


def to_tensor(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


def as_read(files, image, **parts):
    """The pixels and the masks that the engine gets."""
    samples, rows = mlflow_xai.dataset(files, **parts).samples, np.arange(len(files))
    source = samples.inputs.resized(parse({"image": image}).image, 3, None)
    (pixels,) = source.read(rows)
    return pixels, samples.masks and samples.masks.read(rows, pixels.shape[2:], None, source)


@pytest.fixture
def folder():
    for seed, name in enumerate(["dog/b.png", "dog/a.PNG", "dog/more/a.png", "Cat/1.jpg", "bird/1.png"]):
        photo(f"pets/{name}", seed=seed)
    photo("pets/.ipynb_checkpoints/a.png")
    for stray in (".DS_Store", "dog/.DS_Store", "dog/._a.png", "dog/notes.txt", "README.md"):
        Path("pets", stray).write_text("stray")
    return Path("pets")


def test_a_folder_gives_its_images_and_classes_in_sorted_order(folder):
    samples = mlflow_xai.dataset(folder).samples
    names = [path.relative_to(folder.absolute()).as_posix() for path in samples.inputs.paths]
    assert names == ["Cat/1.jpg", "bird/1.png", "dog/a.PNG", "dog/b.png", "dog/more/a.png"]
    model = zoo.cnn()
    with torch.no_grad():
        predicted = model(torch.stack([to_tensor(Image.open(folder / name)) for name in names])).argmax(1)
    results = zoo.evaluate(model, "pets", **QUICK)
    assert results.metrics["model/accuracy"] == pytest.approx(np.mean(predicted.numpy() == [0, 1, 2, 2, 2]))
    by_name = mlflow_xai.explain(model, folder, "saliency", target="dog")
    torch.testing.assert_close(by_name, mlflow_xai.explain(model, samples.inputs.paths, "saliency", target=2))


def test_the_command_line_takes_a_folder(folder, store):
    from click.testing import CliRunner

    from mlflow_xai.cli import main

    uri = zoo.log_model(zoo.cnn(), zoo.normal(2, 3, 12, 12)).model_uri
    options = ["-o", "image={size: 14, crop: 12}", "-o", "metrics=sparseness", "--require", "model/accuracy>=0"]
    assert CliRunner().invoke(main, ["evaluate", uri, "pets", *options], catch_exceptions=False).exit_code == 0


def test_a_broken_image_and_folders_that_do_not_fit_the_model_are_named(folder):
    with pytest.raises(mlflow_xai.InputError, match=r"'Cat', 'bird', 'dog', outside the 4 classes"):
        zoo.evaluate(zoo.cnn(4), folder, **QUICK)
    (folder / "dog/b.png").write_bytes((folder / "dog/b.png").read_bytes()[:200])
    with pytest.raises(mlflow_xai.InputError, match=r"b\.png, cannot be read"):
        zoo.evaluate(zoo.cnn(), folder, **QUICK)


def test_folders_find_a_models_own_names_though_two_of_those_are_alike(folder):
    model = zoo.cnn(5)
    model[-1].bias.data[3] = 100
    model.config = SimpleNamespace(id2label=dict(enumerate(["crane", "cat", "crane", "dog", "bird"])))
    assert zoo.evaluate(model, folder, **QUICK).metrics["model/accuracy"] == 3 / 5
    model.config.id2label[4] = "songbird, warbler"
    with pytest.raises(mlflow_xai.InputError, match=r"hold 'bird', .* or write 'songbird, warbler' for 'bird'"):
        zoo.evaluate(model, folder, **QUICK)


def test_boxes_follow_the_resizing_and_the_crop():
    file = photo("a.png", 40, 80)
    boxes = [[(20, 4, 40, 20), (60, 30, 200, 40)], None]
    pixels, masks = as_read([file, file], {"size": 20, "crop": (16, 24)}, boxes=boxes)
    expected = np.zeros((2, 20, 40), dtype=bool)
    expected[0, 2:10, 10:20] = expected[0, 15:, 30:] = True
    np.testing.assert_array_equal(masks, expected[:, 2:18, 8:32])
    resized = to_tensor(Image.open(file).resize((40, 20), Image.Resampling.BILINEAR))
    np.testing.assert_array_equal(pixels[0], resized[:, 2:18, 8:32])


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_boxes_are_in_the_pixels_of_the_upright_image(suffix):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (30, 10)).save(f"turned.{suffix}", exif=exif)
    _, masks = as_read([f"turned.{suffix}"], {}, boxes=[(0, 20, 5, 30)])
    assert (masks.shape, masks.sum(), masks[0, 20:, :5].all()) == ((1, 30, 10), 50, True)


def test_a_column_of_boxes_scores_as_the_same_masks_do():
    files, masks = [photo(f"{row}.png", seed=row) for row in range(3)], np.zeros((2, 24, 36), dtype=bool)
    masks[0, 2:9, 1:20] = masks[1, :4, :4] = masks[1, 10:, 30:] = True
    cells = ["[1, 2, 20, 9]", "[(0, 0, 4, 4), (30, 10, 36, 24)]", None]
    pd.DataFrame({"file": files, "where": cells}).to_csv("data.csv", index=False)
    expected = zoo.evaluate(zoo.cnn(), mlflow_xai.dataset(files, masks=[*masks, None]), **QUICK)
    zoo.assert_same_scores(zoo.evaluate(zoo.cnn(), "data.csv", boxes="where", **QUICK), expected)
    padded = np.full((3, 2, 4), np.nan)
    padded[0, 0], padded[1] = (1, 2, 20, 9), [(0, 0, 4, 4), (30, 10, 36, 24)]
    np.savez("data.npz", inputs=as_read(files, {})[0], boxes=padded)
    zoo.assert_same_scores(zoo.evaluate(zoo.cnn(), "data.npz", **QUICK), expected)


@pytest.mark.parametrize(
    ("box", "message"),
    [
        ((10, 10, 5, 5), "COCO"),
        ((1, 2, 3), "left, top"),
        ("near the top", "left, top"),
        ((0.1, 0.1, 0.5, 0.5), "between 0 and 1"),
        ((50, 1, 60, 5), "outside its image"),
    ],
)
def test_bad_boxes_are_refused(box, message):
    with pytest.raises(mlflow_xai.InputError, match=message):
        as_read([photo("a.png")], {}, boxes=[box])


def test_masks_follow_a_function_that_turns_crops_pads_and_standardises():
    def prepare(image):
        return (to_tensor(ImageOps.expand(ImageOps.mirror(image).crop((6, 0, 30, 24)), 2, "grey")) - 0.6) / -0.2

    file, expected = photo("a.png"), np.zeros((28, 28), dtype=bool)
    pixels, masks = as_read([file], prepare, boxes=[(0, 3, 12, 9)])
    expected[5:11, 20:26] = True
    np.testing.assert_array_equal(masks[0], expected)
    np.testing.assert_array_equal(pixels[0], prepare(Image.open(file)))
    results = zoo.evaluate(zoo.cnn(), mlflow_xai.dataset([file], boxes=[(0, 3, 12, 9)]), image=prepare, **QUICK)
    assert 0 < results.metrics["xai/relevance_mass_accuracy/saliency"] < 1


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda image: to_tensor(image.crop(image.getbbox()).resize((12, 12))), "cannot follow"),
        (lambda image: to_tensor(image) / to_tensor(image).std(), "cannot follow"),
        (lambda image: to_tensor(image) + torch.rand(()), "random"),
        (lambda image: image, "returns a"),
        (lambda image: image.float(), "fails"),
    ],
)
def test_a_function_that_masks_cannot_follow_or_that_gives_no_steady_tensor_is_refused(prepare, message):
    with pytest.raises(mlflow_xai.InputError, match=message):
        as_read([photo("a.png")], prepare, boxes=[(0, 3, 12, 9)])


def test_files_are_decoded_once_and_ahead_of_their_batch(monkeypatch):
    decoded, upright = [], images.upright
    monkeypatch.setattr(images, "upright", lambda path, row: decoded.append(row) or upright(path, row))
    files = [photo(f"{row}.png", seed=row) for row in range(6)]
    zoo.evaluate(zoo.cnn(), mlflow_xai.dataset(files, [0] * 6, boxes=[(0, 0, 5, 5)] * 6), batch_size=2, **QUICK)
    assert sorted(decoded) == list(range(6))

    monkeypatch.setattr(images, "_MOST_KEPT_BYTES", 0)
    source = read_data(Path(), parse({})).inputs.resized(None, 3, None)
    first, second, _ = source.batches(np.arange(6), 2)
    source.read(first)
    ahead = [source._decoded.coming[row].result() for row in second]
    np.testing.assert_array_equal(source.read(second)[0], ahead)
    assert not source._decoded.kept


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.out = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU()), nn.Conv2d(4, 3, 1)

    def forward(self, x):
        return {"out": self.out(self.body(x)), "more": (x.mean(1), None)}


class Pooled(Segmenter):
    def forward(self, x):
        return super().forward(x)["out"][..., :6].mean((2, 3))


@pytest.mark.parametrize("exported", [False, True])
def test_a_function_as_output_explains_a_segmenter(exported):
    def left_half(returned):
        assert returned["more"][1] is None
        return returned["out"][..., :6].mean((2, 3))

    model, data = zoo.seeded(Segmenter), zoo.image_data(4)
    model = zoo.pt2(model, zoo.normal(2, 3, 12, 12)) if exported else model
    options = QUICK | {"explainers": ["integrated_gradients", "guided_backprop"]}
    found = zoo.evaluate(model, data, output=left_half, **options)
    zoo.assert_same_scores(found, zoo.evaluate(zoo.seeded(Pooled), data, **options))
    assert not len(found.skipped)
    for output, message in ((None, "must be a function"), (lambda o: o["out"], "returns shape"), (len, "returns a")):
        with pytest.raises(mlflow_xai.InputError, match=message):
            zoo.evaluate(model, data, output=output)
