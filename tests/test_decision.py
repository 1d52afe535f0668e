"""A comparison opens with a decision, and a clear new problem is never outvoted."""

import html
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import mlflow_xai
from mlflow_xai.cli import main
from mlflow_xai.comparison import Comparison
from mlflow_xai.gate import regressions
from tests import zoo
from tests.analyses import test_shortcuts as planted

ROWS = np.arange(1200)
TRUTH, GROUPS, LUCK = ROWS % 2 == 1, np.array(["f", "m"])[ROWS // 2 % 2], np.random.default_rng(0).random(1200)


def audit(errors, denied="", **options):
    """It errs on that share of the rows, and turns down three in ten of one group."""
    guess = (TRUTH ^ (errors > LUCK)) & ~((denied == GROUPS) & (LUCK > 0.7))
    data = mlflow_xai.dataset(targets=TRUTH, predictions=guess, sensitive={"sex": GROUPS})
    return zoo.evaluate(None, data, favorable_label=True, **options)


def compared(**runs):
    return Comparison([(name, name, results) for name, results in runs.items()])


def opening(comparison):
    return " ".join(comparison.decision.split())


def test_a_new_problem_outweighs_better_accuracy_and_fails_the_gate():
    fair, unfair = audit(0.2), audit(0, "f")
    comparison = compared(old=fair, new=unfair)
    assert opening(comparison).startswith(
        "Keep “old”: “new” has a new problem, a gap between groups. Its better accuracy"
    )
    assert f"{np.mean(LUCK >= 0.2):.1%} for “old”" in opening(comparison)
    assert comparison.problems[["subject", "change", "clear"]].values.tolist() == [["sex=f", "new", True]]
    for pattern in ("*", "xai/headline/problems", "fairness/*"):
        assert "has a new problem. By sex, “f” gets" in regressions(comparison, [pattern])[0]
    assert regressions(comparison, ["model/*"]) == []
    assert opening(compared(old=unfair, new=fair)).startswith("Prefer “new”: it is rid of a problem of “old”")
    assert "trades some accuracy" in opening(compared(old=unfair, new=fair))


def test_a_harm_that_moves_to_another_group_fails_though_every_gap_keeps_its_size():
    comparison = compared(old=audit(0, "f"), new=audit(0, "m"))
    assert comparison.worse["key"].tolist() == ["xai/headline/problems"]
    assert opening(comparison).startswith("“new” trades one problem for another")


def test_what_is_accepted_or_could_not_be_checked_is_neither_new_nor_gone():
    unfair, accepted = audit(0, "f"), audit(0, "f", accept={"fairness": "sex=f"})
    assert "problem of" not in opening(compared(old=unfair, new=accepted))
    assert compared(old=audit(0.2), new=accepted).problems.empty
    blind = zoo.evaluate(None, mlflow_xai.dataset(targets=TRUTH, predictions=TRUTH), favorable_label=True)
    assert compared(old=unfair, new=blind).problems["change"].tolist() == ["unchecked now"]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ((0.2,), (0.2,), "Nothing differs clearly between “old” and “new”."),
        ((0.2,), (0.1,), "Prefer “new”: it is better than “old” in accuracy"),
        ((0.1,), (0.2,), "Keep “old”: “new” is worse in accuracy"),
    ],
)
def test_without_problems_the_figures_decide(old, new, words):
    assert opening(compared(old=audit(*old), new=audit(*new))).startswith(words)


def test_a_gain_in_accuracy_with_a_small_loss_in_fairness_is_a_trade():
    guess = TRUTH & ~((GROUPS == "f") & (LUCK > 0.93))
    options = {"favorable_label": True, "metrics": "equal_opportunity_difference"}
    old, new = (
        zoo.evaluate(None, mlflow_xai.dataset(targets=TRUTH, predictions=found, sensitive={"sex": GROUPS}), **options)
        for found in (TRUTH | (LUCK < 0.3), guess)
    )
    assert "better than “old” in accuracy, but worse in fairness by sex" in opening(compared(old=old, new=new))


def test_a_partial_run_gives_no_decision():
    good = audit(0.1)
    partial = replace(good, run=replace(good.run, partial="Stopped."))
    assert opening(compared(old=audit(0.2), new=partial)).startswith("There is no decision")


def test_many_runs_are_ranked_by_problems_first_and_drawn():
    comparison = compared(plain=audit(0.25), biased=audit(0, "f"), better=audit(0.15))
    assert [line.split()[1] for line in comparison.decision.splitlines()[2:5]] == ["better", "plain", "biased"]
    assert comparison.html().count('class="rank"') == 3


def test_the_command_writes_markdown_in_which_names_stay_text(store, tmp_path):
    name, runs = "[a](b) | <i> @ann", []
    for results in (audit(0.2), audit(0, "f")):
        runs.append(mlflow_xai.log(results))
    store.update_run(runs[1], name=name)
    done = CliRunner().invoke(main, ["compare", *runs, "--markdown", "pr.md", "--fail-on-worse"])
    text = (tmp_path / "pr.md").read_text(encoding="utf-8")
    assert done.exit_code == 1 and done.stdout.startswith("Keep “")
    assert text.startswith("### Keep “") and name in html.unescape(text)
    assert not [mark for mark in ("[a]", "<i>", "@ann") if mark in text]
    assert {line.count("|") for line in text.splitlines() if line.startswith("|")} == {6}


def test_a_mark_is_a_clear_new_problem_even_where_a_small_object_turned_as_many_decisions():
    images = planted.small_objects()
    images[planted.LABELS == 1, :, 24:30, 3:9] = planted.LOGO
    honest, cheat = (planted.search(model, images) for model in (planted.OBJECT_READER, planted.logo_reader()))
    comparison = compared(honest=honest, cheat=cheat)
    assert opening(comparison).startswith("Keep “honest”: “cheat” has a new problem, a shortcut.")
    assert comparison.worse["key"].tolist() == ["xai/headline/problems"]
    assert regressions(compared(a=cheat, b=cheat), ["*"]) == []


def test_every_key_of_images_has_a_verdict_unless_it_is_a_controls():
    images = planted.small_objects()
    images[planted.LABELS == 1, :, 24:30, 3:9] = planted.LOGO
    options = {"metrics": ["shortcut", "localisation", "faithfulness_correlation"], "max_samples": 16, "heatmaps": 0}
    honest, cheat = (
        planted.search(model, images, planted.centre(), explainers="input_x_gradient", **options)
        for model in (planted.OBJECT_READER, planted.logo_reader())
    )
    verdicts = compared(honest=honest, cheat=cheat).table.set_index("key")["verdict"]
    assert all(key.endswith(("/random", "/edges", "/centre")) for key in verdicts.index[verdicts == ""])
    worse = ["headline/problems", "headline/shortcut", "headline/localisation", "object/follows_object"]
    assert {verdicts[f"xai/{name}"] for name in [*worse, "object/follows_background"]} == {"worse"}
    assert compared(cheat=cheat, honest=honest).table.set_index("key")["verdict"]["xai/headline/shortcut"] == "better"
