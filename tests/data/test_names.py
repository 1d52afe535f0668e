"""Labels and groups as people spell them, in files and in DataFrames."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from mlflow_xai import InputError
from mlflow_xai.data.files import parse_yaml
from tests import zoo

COMPOSED, DECOMPOSED = "refus\u00e9", "refuse\u0301"
# Every second row is of the first group, which is granted 3 times in 4. The other is granted once in 4.
GRANTED = np.resize([1, 1, 1, 0, 1, 0, 0, 0], 80)
TRUTH = np.resize([1, 1, 1, 0, 1, 0, 0, 1], 80)
GAP = "fairness/group/statistical_parity_difference"


def table(classes=("denied", "granted"), groups=("male", "female")):
    names = np.array(classes, dtype=object)
    return pd.DataFrame({"label": names[TRUTH], "guess": names[GRANTED], "group": np.resize(groups, 80)})


def respelled(frame, column, old, new):
    frame.loc[frame.index[frame[column] == old][:3], column] = new
    return frame


@pytest.fixture(params=["frame", "file"])
def evaluate(request):
    def run(frame, **options):
        frame.to_csv("data.csv", index=False)
        given = {"targets": "label", "predictions": "guess", "sensitive": "group", "favorable_label": "granted"}
        return zoo.evaluate(None, "data.csv" if request.param == "file" else frame, **given | options)

    return run


@pytest.mark.parametrize("spelling", [f" {COMPOSED}", f"{COMPOSED}\u00a0", f"{COMPOSED}\u200b", DECOMPOSED])
@pytest.mark.parametrize("column", ["label", "guess", "group"])
def test_spellings_that_look_alike_are_one_name(spelling, column, evaluate):
    frame = respelled(table((COMPOSED, "granted"), (COMPOSED, "other")), column, COMPOSED, spelling)
    results = evaluate(frame, privileged={"group": DECOMPOSED})
    assert (results.metrics["model/accuracy"], results.metrics[GAP]) == (0.875, -0.5)


@pytest.mark.parametrize(("column", "name"), [("label", "denied"), ("guess", "denied"), ("group", "male")])
@pytest.mark.parametrize("respell", [str.title, "{}.".format, lambda name: name.replace("e", "\uff45")])
def test_spellings_that_look_different_are_named(column, name, respell, evaluate):
    with pytest.raises(InputError, match="spellings") as caught:
        evaluate(respelled(table(), column, name, respell(name)))
    assert repr(name) in str(caught.value)
    assert repr(respell(name)) in str(caught.value)


def test_classes_say_whether_case_matters(evaluate):
    frame = respelled(table(), "label", "denied", "Denied")
    assert evaluate(frame, classes=["denied", "granted"]).metrics["model/accuracy"] == 0.875
    assert evaluate(frame, classes=["denied", "Denied", "granted"]).metrics["model/accuracy"] == 67 / 80


@pytest.mark.parametrize("word", ["N/A", "#N/A", "NULL", "?", "-"])
@pytest.mark.parametrize("options", [{}, {"classes": ["denied", "granted"]}])
def test_a_word_for_no_value_is_no_class(word, options, evaluate):
    with pytest.raises(InputError, match="missing value") as caught:
        evaluate(respelled(table(), "label", "denied", word), **options)
    assert repr(word) in str(caught.value)


def test_such_a_word_is_quoted_among_numbers_and_may_be_declared_a_class(evaluate):
    for task in ("classification", "regression"):
        with pytest.raises(InputError, match="'N/A'"):
            evaluate(respelled(table((0, 1)), "label", 0, "N/A"), task=task, favorable_label=None)
    assert evaluate(table(("NA", "granted")), classes=["NA", "granted"]).metrics["model/accuracy"] == 0.875


@pytest.mark.parametrize("groups", [("07", "7"), ("1.10", "1.1"), ("01067", "10115"), ("010", "008"), ("no", "yes")])
def test_groups_keep_their_names_in_the_data_and_in_yaml(groups, evaluate):
    results = evaluate(table(groups=groups), privileged=parse_yaml(f"{{group: {groups[0]}}}", "The value"))
    assert (set(results.groups["group"]), results.metrics[GAP]) == (set(groups), -0.5)


@pytest.mark.parametrize("groups", [(1, 0), (1.0, 0.0), (True, False)])
@pytest.mark.parametrize("text", ["1", "1.0", "true", "yes"])
def test_a_value_still_finds_its_group_and_its_class(groups, text, evaluate):
    value = parse_yaml(text, "The value")
    results = evaluate(table((0, 1), groups), privileged={"group": value}, favorable_label=value)
    assert results.metrics[GAP] == -0.5


@pytest.mark.parametrize("classes", [("no", "yes"), (False, True), (0, 1)])
def test_yes_and_no_name_classes_in_yaml(classes, evaluate):
    options = parse_yaml("{classes: [no, yes], favorable_label: yes, privileged: {group: male}}", "The config")
    assert evaluate(table(classes), **options).metrics[GAP] == -0.5


def test_labels_that_are_equal_as_numbers_are_named():
    table(("1.1", "1.10")).to_csv("data.csv", index=False)
    with pytest.raises(InputError, match=r"'1\.10', '1\.1'"):
        zoo.evaluate(None, "data.csv", targets="label", predictions="guess")


def test_an_option_finds_its_column_in_either_form_of_an_accent(evaluate):
    frame = table(groups=("07", "7")).rename(columns={"group": DECOMPOSED})
    assert set(evaluate(frame, sensitive=COMPOSED).groups["group"]) == {"07", "7"}


def test_codes_can_be_binned_and_reach_a_model_as_numbers():
    frame = pd.DataFrame({"x": TRUTH, "age": np.resize([7, 40], 80), "label": GRANTED})
    frame.assign(age=frame["age"].map("{:03}".format), row=[f"{row:03}" for row in range(80)]).to_csv("data.csv")
    estimator = make_pipeline(OneHotEncoder(), LogisticRegression()).fit(frame[["x", "age"]], GRANTED)
    options = {"targets": "label", "sensitive": "age", "bins": {"age": [18]}, "favorable_label": 1}
    for model, given in ((estimator, {}), (zoo.mlp(2, 2), {"inputs": ["x", "age"], "metrics": ["sparseness"]})):
        results = zoo.evaluate(model, "data.csv", ids="row", **options, **given)
        assert results.metrics == zoo.evaluate(model, frame, **options, **given).metrics
    assert "007" in set(results.samples["sample"])
