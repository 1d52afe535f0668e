import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from mlflow_xai.cli import main
from tests import zoo

MAPS, MASKS = zoo.normal(12, 3, 12, 12), zoo.boxes(12)
POOLINGS = {
    "sum,abs": lambda a: abs(a.sum(0)),
    "sum,pos": lambda a: np.maximum(a.sum(0), 0),
    "max-norm": lambda a: np.linalg.norm(a, np.inf, axis=0),
    "l1-norm": lambda a: np.linalg.norm(a, 1, axis=0),
    "l2-norm": lambda a: np.linalg.norm(a, axis=0),
    "l2-norm,sq": lambda a: np.linalg.norm(a, axis=0) ** 2,
}
FORMULAS = {
    "rank": lambda pooled, mask: mask.ravel()[pooled.ravel().argsort()[-mask.sum() :]].mean(),
    "mass": lambda pooled, mask: pooled[mask].sum() / pooled.sum(),
}


@pytest.fixture(autouse=True)
def _pairs(_own_folder):
    for folder, arrays in (("maps", MAPS), ("masks", MASKS)):
        Path(folder).mkdir()
        for index, array in enumerate(arrays):
            np.save(f"{folder}/{index}.npy", array)


def run(*more):
    return CliRunner().invoke(main, ["ground-truth", "maps", "masks", "new/out", "--name", "lrp", *more])


def written(suffix):
    return Path(f"new/out/lrp_{suffix}").read_text()


@pytest.mark.parametrize("metric", FORMULAS)
def test_the_four_files_hold_the_plain_formulas_scores_in_their_layout(metric):
    assert run("--metric", metric).exit_code == 0
    expected = {
        name: [FORMULAS[metric](pool(a.astype(float)), m) for a, m in zip(MAPS, MASKS)]
        for name, pool in POOLINGS.items()
    }
    points, statistics = json.loads(written("datapoint")), json.loads(written("statistic"))
    assert list(points) == [str(index) for index in range(12)]
    for name, scores in expected.items():
        np.testing.assert_allclose([point[name] for point in points.values()], scores, rtol=1e-12)
        seven = [np.mean(scores), np.std(scores), *np.percentile(scores, [0, 100, 50, 80, 20])]
        np.testing.assert_allclose(list(statistics[name].values()), seven, rtol=1e-12)
    ordered, fixed = written("ORDERED.txt").splitlines(), written("FIXED.txt").splitlines()
    assert ordered[0] == "".join(
        f"{word:17}" for word in ["pooling_type", "mean", "std", "min", "max", "median", "perc-80", "perc-20"]
    )
    assert [statistics[line.split()[0]]["mean"] for line in ordered[1:7]] == sorted(
        (s["mean"] for s in statistics.values()), reverse=True
    )
    assert [line.split()[0] for line in fixed[1:7]] == [
        "max-norm",
        "l2-norm,sq",
        "l2-norm",
        "l1-norm",
        "sum,abs",
        "sum,pos",
    ]
    first = statistics["max-norm"]
    cells = ["max-norm", f"{first['mean']:.2f}", f"({first['std']:.2f})", f"{first['median']:.2f}"]
    assert fixed[1] == "".join(f"{cell:17}" for cell in cells)
    footer = ["", "", f"Relevance accuracy metric:            {metric}", "", "Statistics computed over data points: 12"]
    assert ordered[7:] == fixed[7:] == footer


def test_one_metrics_results_do_not_overwrite_the_others():
    assert run().exit_code == run().exit_code == 0
    before, refused = written("datapoint"), run("--metric", "mass")
    assert (refused.exit_code, "--name lrp_mass" in refused.output, written("datapoint")) == (2, True, before)


def test_a_zero_map_and_an_empty_mask_are_undefined_and_counted(store):
    np.save("maps/1.npy", np.zeros((3, 12, 12)))
    np.save("masks/2.npy", np.zeros((12, 12), bool))
    Path("indices.txt").write_bytes("\ufeff2\r\n1\r\n\r\n7\r\n".encode())
    printed = run("--indices", "indices.txt", "--log").output
    assert "2 under l2-norm" in printed
    points = json.loads(written("datapoint"))
    assert [point["l1-norm"] is None for point in points.values()] == [True, True, False]
    logged = store.get_run(printed.split()[-1].strip(".")).data.metrics
    assert logged["ground_truth/relevance_rank_accuracy/l2-norm_sq/mean"] == points["7"]["l2-norm,sq"]


@pytest.mark.parametrize(
    ("spoil", "name"),
    [
        (lambda: Path("masks/11.npy").unlink(), "masks/11.npy"),
        (lambda: np.save("maps/11.npy", np.ones((12, 12))), "maps/11.npy"),
        (lambda: np.save("masks/11.npy", np.ones((12, 9), bool)), "masks/11.npy"),
        (lambda: np.save("maps/11.npy", np.array([{}])), "maps/11.npy"),
        (lambda: np.save("maps/11.npy", MAPS[0] * np.nan), "maps/11.npy"),
        (lambda: Path("maps/11.npy").write_bytes(Path("maps/0.npy").read_bytes()[:300]), "maps/11.npy"),
    ],
)
def test_a_missing_or_misshapen_file_is_named_and_nothing_is_written(spoil, name):
    spoil()
    refused = run()
    assert refused.exit_code == 2
    assert name in refused.output
    assert not list(Path().glob("new/out/*"))
