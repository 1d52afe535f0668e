import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import sparse
from torch import nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset

import mlflow_xai
from mlflow_xai.data.sources import Array
from tests import zoo

X, LABELS, MASKS = zoo.normal(8, 3, 12, 12), np.arange(8) % 3, zoo.boxes(8)
QUICK = {"explainers": "input_x_gradient", "metrics": ["pixel_flipping", "localisation"]}


def memory_map(values):
    np.save("inputs.npy", values)
    return np.load("inputs.npy", mmap_mode="r")


def tensors():
    return TensorDataset(torch.from_numpy(X), torch.from_numpy(LABELS))


@pytest.mark.parametrize(
    "make",
    [
        lambda: (torch.from_numpy(X).requires_grad_(), torch.from_numpy(LABELS)),
        lambda: (memory_map(X), LABELS[:, None]),
        lambda: (list(X), np.eye(3)[LABELS]),
        lambda: (pd.DataFrame({"image": list(X)}), LABELS.astype(float)),
        lambda: (tensors(), None),
        lambda: (DataLoader(tensors(), 3, shuffle=True), None),
        lambda: (DataLoader(tensors(), 3, sampler=SubsetRandomSampler(range(8))), None),
    ],
)
def test_every_container_gives_the_arrays_result(make):
    expected = zoo.evaluate(zoo.cnn(), mlflow_xai.dataset(X, LABELS, masks=MASKS), **QUICK)
    assert zoo.evaluate(zoo.cnn(), mlflow_xai.dataset(*make(), masks=MASKS), **QUICK).metrics == expected.metrics


def test_a_slice_of_a_memory_map_travels_as_its_place_in_the_file():
    values = zoo.normal(300, 40, 9)
    sent = pickle.dumps(Array(memory_map(values)[250:10:-3, 2:]))
    assert len(sent) < 1000
    np.testing.assert_array_equal(pickle.loads(sent).read(np.arange(80))[0], values[250:10:-3, 2:])


def test_the_digest_covers_every_value():
    changed = X.copy()
    changed[-1, -1, -1, -1] += 1e-3
    digests = [
        mlflow_xai.dataset(x, LABELS, masks=m).digest
        for x, m in ((X, MASKS), (changed, MASKS), (X, ~MASKS), (X.copy(), MASKS))
    ]
    assert len(set(digests)) == 3
    assert digests[0] == digests[3]


class Permute(nn.Module):
    def forward(self, x):
        return x.permute(0, 3, 1, 2)


def test_channels_last_images_work_or_get_a_message_that_says_so():
    data = mlflow_xai.dataset(X.transpose(0, 2, 3, 1), masks=MASKS)
    expected = zoo.evaluate(zoo.cnn(), mlflow_xai.dataset(X, masks=MASKS))
    zoo.assert_same_scores(zoo.evaluate(nn.Sequential(Permute(), zoo.cnn()), data), expected, 2e-3)
    with pytest.raises(mlflow_xai.InputError, match="channels-last"):
        zoo.evaluate(zoo.cnn(), data)


@pytest.mark.parametrize("form", [list, dict, np.array])
def test_localisation_draws_from_the_rows_that_have_masks(form):
    x, marked = zoo.normal(60, 3, 12, 12), {7: MASKS[0], 31: MASKS[1], 44: MASKS[2], 59: np.zeros((12, 12))}
    missing = None if form is list else np.full((12, 12), np.nan)
    masks = marked if form is dict else form([marked.get(row, missing) for row in range(60)])
    results = zoo.evaluate(
        zoo.cnn(), mlflow_xai.dataset(x, masks=masks, ids=[f"r{row}" for row in range(60)]), max_samples=4, **QUICK
    )
    found = results.scores["input_x_gradient", "pointing_game"]
    assert dict(zip(found.samples, np.isnan(found.values))) == {"r7": False, "r31": False, "r44": False, "r59": True}
    assert len(zoo.scores(results, "pixel_flipping")) == 4


def read(path, channels=3, **image):
    """What the model is given for that file."""
    model = nn.Sequential(nn.Conv2d(channels, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return mlflow_xai.explain(model, [path], lambda model, inputs, target: inputs, image=image)[0].numpy()


def test_files_of_every_mode_read_as_a_viewer_shows_them():
    rgb = np.random.default_rng(0).integers(0, 2, (6, 4, 3), dtype=np.uint8) * 255
    image, grey, exif = Image.fromarray(rgb), rgb[..., 0] // 3, Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    image.convert("RGBA").save("alpha.png")
    image.convert("P").save("palette.PNG")
    for name in ("turned.png", "alpha.png", "palette.PNG"):
        np.testing.assert_array_equal(read(name, mean=0.5, std=[0.5] * 3), rgb.transpose(2, 0, 1) / 127.5 - 1)
    Image.fromarray(grey).save("grey.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    for name in ("grey.png", "deep.png"):
        for channels in (1, 3):
            np.testing.assert_allclose(read(name, channels), np.stack([grey / 255] * channels), atol=1e-6)
    assert read("deep.png", size=(3, 5)).shape == (3, 3, 5)


def test_a_mask_file_gets_its_images_geometry_and_a_trimap_needs_its_values():
    for row, scale in enumerate((2, 5)):
        mask = np.kron(MASKS[row], np.ones((scale, 2 * scale), np.uint8))
        Image.fromarray(mask * 255).convert("RGB").save(f"{row}.png")
        trimap = 2 - mask
        trimap[0, 0] = 3
        Image.fromarray(trimap).save(f"mask{row}.png")
    data = mlflow_xai.dataset(["0.png", "1.png"], masks=["mask0.png", "mask1.png"])
    options = {"explainers": {"bright": lambda model, inputs, target: inputs}, "metrics": "localisation"}
    logged = zoo.pt2(zoo.cnn(), X)  # it knows its size
    assert zoo.evaluate(logged, data, mask_values=[1], **options).metrics["xai/relevance_rank_accuracy/bright"] == 1
    with pytest.raises(mlflow_xai.InputError, match=r"values 1, 2, 3.*mask_values"):
        zoo.evaluate(logged, data, **options)
    with pytest.raises(mlflow_xai.InputError, match="Give the model's size"):
        zoo.evaluate(zoo.cnn(), data, **options)


@pytest.mark.parametrize("content", [None, b"no image", "cut"])
def test_a_missing_or_broken_image_names_its_file_and_row(content, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (12, 12, 3), dtype=np.uint8)).save("good.png")
    if content:
        (tmp_path / "bad.png").write_bytes((tmp_path / "good.png").read_bytes()[:200] if content == "cut" else content)
    with pytest.raises(mlflow_xai.InputError, match=r"row 1, .*bad.png"):
        zoo.evaluate(zoo.cnn(), mlflow_xai.dataset(["good.png", "bad.png", "good.png"]))


def test_a_block_is_one_feature_removed_to_its_mean_and_gets_no_noise():
    colour = np.eye(3)[[1, 1, 1, 0, 2, 1, 0, 1]]
    frame = pd.DataFrame(np.c_[zoo.normal(8), colour, [0, 1] * 4, [5, 7, 7, 9] * 2], columns=[*"xrgb", "flag", "code"])
    seen = []

    def spy(model, inputs, target, baseline):
        seen.append((inputs, baseline))
        return inputs + 1

    options = {
        "features": {"colour": list("rgb")},
        "categorical": ["code"],
        "metrics": ["max_sensitivity", "sparseness"],
    }
    results = zoo.evaluate(zoo.mlp(), frame, explainers=[spy], **options)
    assert list(results.importance["feature"]) == ["x", "colour", "flag", "code"]
    np.testing.assert_allclose(seen[0][1][0], [frame["x"].mean(), *colour.mean(0), 0.5, 7], atol=1e-6)
    inputs = torch.cat([inputs for inputs, _ in seen])
    assert [len(column.unique()) for column in inputs.T] == [88, 2, 2, 2, 2, 3]


class Augmented(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, row):
        return torch.rand(6)


TABLE = pd.DataFrame(zoo.normal(8, 6), columns=list("abcdef"))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (lambda: mlflow_xai.dataset(TABLE, LABELS[:7]), {}, "inputs has 8, targets has 7"),
        (lambda: mlflow_xai.dataset(TABLE, masks=np.ones((8, 5))), {}, r"mask of row \d has shape \(5,\)"),
        (
            lambda: mlflow_xai.dataset(TABLE, attributions={"a": np.ones((8, 5))}),
            {},
            r"attributions of 'a' have shape \(5,\)",
        ),
        (lambda: mlflow_xai.dataset(TABLE, attributions={"a": np.full((8, 6), np.nan)}), {}, "'a' hold NaN"),
        (lambda: TABLE.assign(c=[0, 1, 2, np.nan, 4, 5, 6, 7]), {}, "NaN.*rows 3, columns 'c'"),
        (lambda: TABLE.assign(c="Paris"), {}, "Columns 'c' are not numbers"),
        (lambda: TABLE[:0], {}, "empty"),
        (lambda: TABLE.drop(columns="a"), {}, r"does not run on samples of shape \(5,\)"),
        (lambda: mlflow_xai.dataset(TABLE, LABELS + 1), {}, "labels hold 3, outside the 3 classes"),
        (lambda: mlflow_xai.dataset(TABLE, list("xyzxyzxy")), {}, "Set `classes`"),
        (lambda: mlflow_xai.dataset(TABLE, [None, *LABELS[1:]]), {}, "`targets` is missing.*rows 0"),
        (lambda: mlflow_xai.dataset(TABLE, ids=[1] * 8), {}, "none twice"),
        (lambda: mlflow_xai.dataset(Augmented()), {}, "random transforms"),
        (lambda: np.broadcast_to(np.float32(0), (1, 1, 9000, 9000)), {}, "67,108,864 values"),
        (lambda: TABLE, {"max_sample": 3}, "Did you mean 'max_samples'"),
        (lambda: TABLE, {"max_samples": 0}, "`max_samples` cannot be 0"),
        (lambda: TABLE, {"metrics": ["sparsness"]}, "Did you mean 'sparseness'"),
        (lambda: TABLE, {"metrics": {"road": {"fraction": 0.5}}}, "Did you mean 'fractions'"),
        (lambda: TABLE, {"metrics": {"max_sensitivity": {"draws": 10**9}}}, "draws=1000000000 is not valid"),
        (lambda: TABLE, {"explainers": ["salency"]}, "Did you mean 'saliency'"),
        (lambda: TABLE, {"explainers": {"x": "os.system"}}, "cannot name code"),
        (lambda: TABLE, {"sensitive": "A"}, "Unknown column 'A'. Did you mean 'a'"),
        (lambda: TABLE, {"baseline": [1, 2]}, "`baseline` has shape"),
        (lambda: TABLE, {"threshold": 0.3}, "two classes"),
        (lambda: TABLE, {"target": 5}, "Unknown target class 5"),
        (lambda: TABLE, {"device": "abacus"}, "cannot be used"),
    ],
)
def test_bad_input_gets_an_error_that_names_the_cause(data, options, message):
    with pytest.raises(mlflow_xai.InputError, match=message):
        zoo.evaluate(zoo.mlp(), data(), **options)


def test_columns_are_matched_by_name_and_a_sparse_table_is_a_table():
    def scored(order):
        scores = pd.DataFrame(np.eye(3)[LABELS], columns=list("xyz"))[list("xyz")[::order]]
        maps, labels = TABLE.iloc[:, ::order] ** 3, np.array(list("xyz"))[LABELS]
        data = mlflow_xai.dataset(TABLE, labels, attributions={"a": maps}, predictions=scores)
        assert zoo.evaluate(None, data).metrics["model/accuracy"] == 1
        return zoo.evaluate(zoo.mlp(), data, baseline=TABLE.max()[::order], classes=list("xyz")).metrics

    assert scored(1) == scored(-1)
    assert zoo.evaluate(zoo.mlp(), sparse.csr_matrix(TABLE)).metrics == zoo.evaluate(zoo.mlp(), TABLE).metrics
