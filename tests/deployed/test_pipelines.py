"""Any model of a DataFrame, in its own columns."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import special
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import mlflow_xai
from mlflow_xai import InputError, cli, storage
from tests import zoo
from tests.deployed.credit import applicants, brute_force, labelled, log_odds, score

ROWS, BACKGROUND, DATA = applicants(4, seed=2), applicants(20), labelled()
QUICK = {"targets": "default", "max_samples": 8, "background": 10}
ONE_METRIC = QUICK | {"metrics": "completeness"}


def pipeline(frame=DATA):
    parts = (OneHotEncoder(), ["housing", "sex"]), (SimpleImputer(), ["income", "loans"])
    model = make_pipeline(make_column_transformer(*parts), LogisticRegression())
    return model.fit(frame.drop(columns="default"), frame["default"])


def shapley(model, rows=ROWS, **options):
    return mlflow_xai.explain(model, rows, "shapley", **{"background": BACKGROUND, "target": 1} | options).numpy()


EXPECTED = np.array([brute_force(log_odds, ROWS.iloc[[row]], BACKGROUND) for row in range(len(ROWS))])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (score, {}),
        (log_odds, {}),
        (log_odds, {"task": "regression", "target": None}),
        (log_odds, {"target": None}),
        (lambda rows: np.column_stack([1 - score(rows), score(rows)]), {}),
        (lambda rows: pd.DataFrame({"bad": score(rows), "good": 1 - score(rows)}), {"target": "bad"}),
        (
            lambda rows: pd.DataFrame({"bad": score(rows), "good": 1 - score(rows)}),
            {"target": "bad", "classes": ["good", "bad"]},
        ),
        (lambda rows: {"deny": score(rows) > 0.5, "p": score(rows)}, {"output": "p"}),
        (lambda rows: 1000 * score(rows), {"output": lambda points: points / 1000}),
        (lambda rows: np.column_stack([0 * score(rows), log_odds(rows)]), {"task": "regression"}),
    ],
)
def test_each_form_of_output_gives_the_shapley_values_of_the_definition(model, options):
    np.testing.assert_allclose(shapley(model, **options), EXPECTED, atol=1e-9)


def test_probabilities_are_clipped_and_three_classes_have_their_logarithms():
    def rule(rows):
        return np.where(rows["loans"] > 1, 1.0, score(rows) * rows["phone"])

    def three(rows):
        return special.softmax(np.outer(log_odds(rows), [1, 0, -0.5]), axis=1)

    clipped = brute_force(lambda rows: special.logit(rule(rows).clip(1e-4, 1 - 1e-4)), ROWS[:1], BACKGROUND)
    np.testing.assert_allclose(shapley(rule)[0], clipped, atol=1e-9)
    expected = brute_force(lambda rows: np.log(three(rows)[:, 2]), ROWS[:1], BACKGROUND)
    np.testing.assert_allclose(shapley(three, target=2)[0], expected, atol=1e-9)


def test_every_frame_keeps_the_types_and_holds_only_values_that_occur():
    data = DATA.assign(
        since=pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(DATA["loans"], "D"),
        cards=pd.array([None, 1, 500] * 40, "Int64"),
        note=pd.Series([None, "a", "b"] * 40, DATA.index, object),
        rate=zoo.normal(120),
        account=2**60 + np.arange(120),
    )
    inputs, seen = data.drop(columns="default"), []

    def model(rows):
        seen.append(rows.copy())
        found = score(rows)
        rows["loans"] = -1  # its frame is its own
        return found

    results = zoo.evaluate(model, data, **QUICK | {"background": 3, "max_samples": 4})
    assert all(frame.dtypes.equals(inputs.dtypes) for frame in seen)
    everything = pd.concat(seen)
    for name in inputs.columns.difference(["income", "rate"]):
        assert set(everything[name].dropna()) == set(inputs[name].dropna()), name
    assert everything.isna().any().equals(inputs.isna().any())
    graded = set(results.summary.query("explainer == 'shapley' and n > 0")["metric"])
    assert graded >= {"faithfulness_correlation", "pixel_flipping", "max_sensitivity", "sparseness", "completeness"}
    assert max(results.metrics[f"xai/{name}/shapley"] for name in ("completeness", "input_invariance")) < 1e-9
    assert results.metrics["model/accuracy"] == ((score(inputs) >= 0.5) == data["default"]).mean()


def test_by_default_only_a_few_rows_are_explained_again_for_robustness():
    results = zoo.evaluate(score, DATA, targets="default", metrics=["sparseness", "input_invariance"], heatmaps=0)
    assert results.summary.set_index("metric")["n"].to_dict() == {"sparseness": 120, "input_invariance": 64}


def test_a_column_takes_no_noise_if_the_model_refuses_new_values_in_it():
    def model(rows):
        return special.expit(log_odds(rows) + [{0.5: 0, 1.5: 1, 9.5: 2}[plan] for plan in rows["plan"]])

    results = zoo.evaluate(model, DATA.assign(plan=[0.5, 1.5, 9.5] * 40), **QUICK, metrics="max_sensitivity")
    assert results.metrics["xai/max_sensitivity/shapley"] > 0


class Scorer(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input):
        return score(model_input)


@pytest.mark.filterwarnings("ignore")
def test_a_logged_pyfunc_gives_one_result_through_every_door_and_stores_no_reference_row(store, tmp_path):
    data = DATA.astype({"sex": str}).assign(housing=DATA["housing"].fillna("free"), extra=1.5)
    example = data[["phone", "loans", "sex", "housing", "income"]].astype({"loans": float})
    with mlflow.start_run():
        signature = mlflow.models.infer_signature(example)
        uri = mlflow.pyfunc.log_model(
            name="m", python_model=Scorer(), signature=signature, pip_requirements=[]
        ).model_uri
    options = {
        "metrics": ["faithfulness_correlation", "swap_rate"],
        "max_samples": 8,
        "sensitive": "sex",
        "heatmaps": 0,
    }
    own = zoo.evaluate(uri, data, targets="default", background=data[:10], **options)
    assert own.run.options["background"].startswith("sha256:")
    assert list(own.importance["feature"]) == list(example)
    config = options | {"background": data[:10], "progress": False}
    logged = mlflow.models.evaluate(
        uri, data, targets="default", model_type="classifier", evaluators="xai", evaluator_config=config
    )
    assert logged.metrics == pytest.approx(own.metrics)
    data.to_csv(tmp_path / "data.csv", index=False)
    data[:10].to_csv(tmp_path / "few.csv", index=False)
    (tmp_path / "xai.yaml").write_text(str(options | {"targets": "default", "background": str(tmp_path / "few.csv")}))
    arguments = ["evaluate", uri, tmp_path / "data.csv", "--config", tmp_path / "xai.yaml"]
    done = CliRunner().invoke(cli.main, list(map(str, arguments)))
    assert done.exit_code == 0, done.output
    assert mlflow_xai.load(mlflow.last_active_run().info.run_id).metrics == pytest.approx(own.metrics)
    rows = data.drop(columns="default")
    np.testing.assert_allclose(
        shapley(uri, rows[:2], background=data[:10]), shapley(score, rows[:2], background=rows[:10]), atol=1e-9
    )


def test_a_linear_pipeline_has_the_closed_form_with_every_explainer_that_removes():
    model, background = pipeline(), BACKGROUND
    terms = [model[0].transform(rows) * model[1].coef_[0] for rows in (ROWS, background)]
    owners = [name.split("__")[1].split("_")[0] for name in model[0].get_feature_names_out()]
    expected = pd.DataFrame(terms[0] - terms[1].mean(0)).T.groupby(owners).sum().reindex(list(ROWS), fill_value=0).T
    for explainer in ("shapley", "feature_ablation", "occlusion", "kernel_shap"):
        found = mlflow_xai.explain(model, ROWS, explainer, background=background, target=1)
        np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=explainer)
    found = mlflow_xai.explain(model, ROWS, "lime", background=background, target=1)
    np.testing.assert_allclose(found, expected, atol=0.1)


def test_an_estimator_keeps_its_own_threshold():
    inputs = DATA.drop(columns="default")
    model = FixedThresholdClassifier(pipeline(), threshold=0.7).fit(inputs, DATA["default"])
    results = zoo.evaluate(model, DATA, **ONE_METRIC)
    (deployed,) = results.thresholds.query("deployed").itertuples()
    assert deployed.threshold == pytest.approx(0.7, abs=0.02)
    assert deployed.accuracy == results.metrics["model/accuracy"] == model.score(inputs, DATA["default"])
    assert (results.reasons["explained"] == model.predict(inputs)[results.reasons["sample"]]).all()


def test_a_baseline_is_given_in_the_columns_own_values():
    row = {"income": None, "housing": "boat", "sex": "x", "loans": 9, "phone": True}
    expected = brute_force(log_odds, ROWS[:1], pd.DataFrame([row]).astype(ROWS.dtypes))
    np.testing.assert_allclose(shapley(score, background=None, baseline=row)[0], expected, atol=1e-9)


def test_reasons_are_the_largest_pushes_with_the_rows_own_values():
    found = mlflow_xai.reasons(score, ROWS, background=BACKGROUND, target=1, k=2)
    assert list(found) == ["sample", "rank", "feature", "value", "attribution"]
    expected = [
        (row, rank + 1, ROWS.columns[column], ROWS.iat[row, column], pytest.approx(EXPECTED[row, column]))
        for row in range(len(ROWS))
        for rank, column in enumerate(np.argsort(-EXPECTED[row])[:2])
        if EXPECTED[row, column] > 0
    ]
    assert [tuple(map(str, row[:4])) for row in found.itertuples(index=False)] == [
        tuple(map(str, row[:4])) for row in expected
    ]
    assert list(found["attribution"]) == [row[4] for row in expected]


def test_an_applicant_who_is_typed_in_gets_the_types_of_the_reference_rows():
    def model(rows):
        assert rows.dtypes.equals(BACKGROUND.dtypes)
        return score(rows)

    applicant = pd.DataFrame([{"income": None, "housing": None, "sex": "f", "loans": 0, "phone": True}])
    found = mlflow_xai.reasons(model, applicant, background=BACKGROUND).set_index("feature")["value"]
    assert pd.isna(found["income"]) and found["sex"] == "f"
    for form in (applicant.iloc[0], applicant.iloc[0].to_dict(), applicant.to_dict("records")):
        assert mlflow_xai.reasons(model, form, background=BACKGROUND).set_index("feature")["value"].equals(found)


def test_the_report_has_reasons_for_bad_outcomes_but_no_rare_word_and_none_without_heatmaps(tmp_path):
    def model(rows):
        return special.expit(log_odds(rows) + 3 * (rows["name"].str[-1] > "4") - 1.5)

    data = DATA.assign(name=[f"Person {row}" for row in range(120)])
    results = zoo.evaluate(model, data, **ONE_METRIC, favorable_label=0, heatmaps=8)
    assert results.reasons["explained"].iloc[0] == 1 and "(rare)" in set(results.reasons["value"])
    storage.write(results, tmp_path)
    assert "Person" not in str(results.record) + str(results.pictures)
    assert "Why did these rows" in mlflow_xai.load(tmp_path)._repr_html_()
    assert zoo.evaluate(model, data, **ONE_METRIC, heatmaps=0).reasons.empty


def test_a_model_that_gives_labels_is_audited_and_told_how_to_give_scores():
    def model(rows):
        return (score(rows) > 0.5).astype(int)

    results = zoo.evaluate(model, DATA, **QUICK)
    assert "predict_proba" in results.skipped["remedy"][0] and "model/accuracy" in results.metrics
    with pytest.raises(InputError, match="predict_proba"):
        shapley(model)


def with_value(column, value):
    return DATA.assign(**{column: DATA[column].mask(np.arange(120) == 77, value)})


def refusing(rows):
    if (rows["loans"] < 0).any():
        raise ValueError("no")
    return score(rows)


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (pipeline(), with_value("housing", "boat"), {}, "row 77, where 'housing' is 'boat'"),
        (pipeline(), DATA, {"background": with_value("housing", "boat")}, "row 77 of `background`, where 'housing'"),
        (pipeline(), DATA.drop(columns="loans"), {}, "columns 'loans', which the data lacks"),
        (score, DATA.drop(columns="loans"), {}, "KeyError: 'loans'"),
        (score, DATA, {"background": DATA.drop(columns="sex")}, "`background` lacks the columns 'sex'"),
        (refusing, with_value("loans", -1), {}, "row 77, where 'loans' is -1"),
        (lambda rows: special.expit(rows["income"]), DATA, {}, "where 'income' is nan .*NaN"),
        (lambda rows: score(rows)[:1], DATA, {}, "one answer for each row"),
        (lambda rows: 300 + 500 * score(rows), DATA, {}, "task='regression'"),
        (lambda rows: pd.DataFrame({"y": score(rows) > 0.5, "p": score(rows)}), DATA, {}, "in `output`"),
        (score, DATA, {"baseline": 0}, "'housing', 'sex' are not numbers"),
        (score, DATA, {"background": 0}, "how many to draw"),
    ],
)
def test_bad_input_is_refused_with_its_row_or_column(model, data, options, message):
    with pytest.raises(InputError, match=message):
        zoo.evaluate(model, data, **QUICK | options)


def test_a_model_whose_answer_depends_on_the_other_rows_is_not_explained():
    with pytest.raises(InputError, match="other rows in its frame"):
        shapley(lambda rows: special.expit(log_odds(rows) - log_odds(rows).mean()))
