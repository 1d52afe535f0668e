import numpy as np
import pytest
from click.testing import CliRunner
from scipy import stats

import mlflow_xai
from mlflow_xai.cli import main
from tests import zoo

X, GROUPS = zoo.normal(600, 6), np.arange(600) % 2
X[:, 5] = GROUPS
DATA = mlflow_xai.dataset(X, X[:, 0] > 0, sensitive={"sex": GROUPS, "old": X[:, 4] > 0})
OPTIONS = {"metrics": ["pixel_flipping", "sparseness"], "max_samples": 40, "heatmaps": 3, "favorable_label": 1}
OPTIONS |= {"privileged": {"sex": 0}, "slice_by": "old"}
FAIR, BIASED = zoo.linear([3, 0.5, 0.1, 0.1, 0.1, 0]), zoo.linear([3, 1, 1, 1, 1, 3])


def logged(model, data=DATA, **options):
    return mlflow_xai.log(zoo.evaluate(model, data, **OPTIONS | options))


def test_scores_are_paired_by_sample_and_fairness_is_judged_by_its_distance_from_parity(store):
    runs = [logged(BIASED), logged(FAIR, max_samples=30), logged(BIASED)]
    comparison = mlflow_xai.compare(runs)
    table = comparison.table.set_index(["run", "key"])
    before, after = (mlflow_xai.load(run).scores["input_x_gradient", "sparseness"] for run in runs[:2])
    paired = stats.ttest_rel(after.values, before.values[np.isin(before.samples, after.samples)])
    row = table.loc[runs[1], "xai/sparseness/input_x_gradient"]
    assert [row["ci_low"], row["ci_high"]] == pytest.approx(list(paired.confidence_interval()))
    parity = table.loc[runs[1], "fairness/sex/statistical_parity_difference"]
    assert parity["ci_low"] < parity["difference"] < parity["ci_high"] < 0
    assert parity["verdict"] == table.loc[(runs[1], "fairness/sex/disparate_impact"), "verdict"] == "better"
    assert table.loc[(runs[1], "fairness/sex/by_old/True/statistical_parity_difference"), "p_value"] < 0.05
    assert (table.loc[runs[2], "difference"] == 0).all()
    assert set(table.loc[runs[2], "verdict"]) == {"", "no clear change"}
    assert comparison.html().count('<figure class="sample"') >= 3


def test_a_gap_that_only_changes_its_sign_is_no_better(store):
    runs = [logged(zoo.linear([3, 0, 0, 0, 0, 3 * sign], bias=-1.5 * sign), metrics="fairness") for sign in (1, -1)]
    row = mlflow_xai.compare(runs).table.set_index("key").loc["fairness/sex/statistical_parity_difference"]
    assert (row["p_value"] < 1e-6, row["verdict"]) == (True, "no clear change")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": mlflow_xai.dataset(X + 1, X[:, 0] > 0, sensitive=DATA.samples.sensitive)}, "data differ in `inputs`"),
        ({"baseline": 0}, "`baseline` is 'mean' against 0"),
        ({"metrics": {"pixel_flipping": {"steps": 2}}}, "`metrics.pixel_flipping`"),
        ({"explainers": {"integrated_gradients": {"n_steps": 2}}}, "`explainers.integrated_gradients`"),
    ],
)
def test_runs_that_differ_in_what_changes_a_score_are_refused(changes, message, store):
    with pytest.raises(mlflow_xai.InputError, match=message):
        mlflow_xai.compare([logged(FAIR), logged(FAIR, **changes)])


def test_the_command_compares_an_experiment_and_fails_on_a_change_for_the_worse(store, tmp_path):
    runs = [logged(FAIR), logged(BIASED)]
    experiment = store.get_experiment(store.get_run(runs[0]).info.experiment_id).name
    worse = CliRunner().invoke(
        main, ["compare", "--experiment", experiment, "--fail-on-worse", "--output", "page.html"]
    )
    assert worse.exit_code == 1
    assert "fairness/sex/disparate_impact is worse" in worse.output
    assert "clearly worse" in (tmp_path / "page.html").read_text()
    assert CliRunner().invoke(main, ["compare", *runs]).exit_code == 0
    assert CliRunner().invoke(main, ["compare", *runs[::-1], "--only", "fairness/sex/*"]).exit_code == 0
    assert CliRunner().invoke(main, ["compare", runs[0], "nothing"]).exit_code == 2
