import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from adapter_cases import expect_input_error
from expected_errors import ExpectedError
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, TimeSeriesSplit, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.svm import LinearSVC

import cp_frames as cp
from cp_frames.integrations.sklearn import add_predictions, add_probabilities


def make_rows(labels):
    rng = np.random.default_rng(0)
    class_indices = rng.integers(len(labels), size=120)
    return pl.DataFrame(
        {
            "x": class_indices + rng.normal(size=120),
            "z": rng.normal(size=120),
            "town": rng.choice(["north", "south"], 120),
            "label": [labels[each] for each in class_indices],
        }
    )


@pytest.mark.parametrize("labels", [["pear", "fig", "plum"], [10, 2, 33], [True, False]])
@pytest.mark.parametrize("lazy", [False, True])
def test_pipeline_probabilities_are_matched_by_class(labels, lazy):
    rows = make_rows(labels)
    columns = make_column_transformer((StandardScaler(), ["x"]), (OneHotEncoder(), ["town"]))
    model = make_pipeline(columns, LogisticRegression()).fit(rows["x", "town"], rows["label"])
    shuffled = rows.select("label", "town", "z", "x")
    added = add_probabilities(shuffled.lazy() if lazy else shuffled, model)
    assert isinstance(added, pl.LazyFrame) == lazy
    scores = cp.scores(added.lazy(), "label", cs.starts_with("p_"), prefix="p_").collect()
    truth = np.searchsorted(model.classes_, rows["label"].to_numpy())
    expected = 1 - model.predict_proba(rows["x", "town"])[np.arange(120), truth]
    np.testing.assert_allclose(scores["score"], expected, rtol=0, atol=1e-12)
    assert scores.select(shuffled.columns).equals(shuffled)


def test_model_without_column_names_needs_features():
    rows = make_rows([0, 1])
    model = LogisticRegression().fit(rows["z", "x"].to_numpy(), rows["label"])
    with expect_input_error("missing_feature_names"):
        add_probabilities(rows, model)
    added = add_probabilities(rows, model, ["z", "x"])
    np.testing.assert_allclose(added["p_0", "p_1"], model.predict_proba(rows["z", "x"].to_numpy()))
    assert add_probabilities(rows.clear(), model, ["z", "x"]).schema == added.schema


def test_errors_name_the_cause():
    rows = make_rows([0, 1])
    model = LogisticRegression().fit(rows["x", "z"], rows["label"])
    with expect_input_error("missing_column", role="feature", missing=["z"]):
        add_probabilities(rows.drop("z"), model)
    with expect_input_error("probability_columns_exist", columns=["p_0", "p_1"]):
        add_probabilities(add_probabilities(rows, model), model)
    for unusable in (LogisticRegression(), LinearSVC().fit(rows["x", "z"], rows["label"])):
        with expect_input_error("unsupported_model", model_type=type(unusable).__name__):
            add_probabilities(rows, unusable)


def make_rows_with_nulls():
    """The nulls of `town` and `street` predict the label."""
    rows = make_rows([0, 1])
    return rows.select(
        "x",
        "label",
        town=pl.when((pl.col("label") == 0) | (pl.col("z") > 1)).then("town"),
        street=pl.when((pl.col("label") == 1) | (pl.col("z") < 0)).then("town"),
    )


def convert_to_objects(rows, names):
    """A pandas frame in which the missing values of the columns `names` are None."""
    frame = rows.to_pandas()
    for name in names:
        frame[name] = frame[name].astype(object).where(frame[name].notna(), None)
    return frame


TRAINING_FORMATS = {
    "polars": lambda rows: rows,
    "pandas": pl.DataFrame.to_pandas,
    "pandas categories": lambda rows: rows.to_pandas().astype({"town": "category"}),
    "pandas None": lambda rows: convert_to_objects(rows, ["town", "street"]),
    "pandas None and NaN": lambda rows: convert_to_objects(rows, ["town"]),
    "numpy": lambda rows: rows.to_pandas().to_numpy(),
}
ENCODERS = {
    "one-hot": lambda: OneHotEncoder(handle_unknown="ignore"),
    "ordinal": lambda: OrdinalEncoder(
        handle_unknown="use_encoded_value", unknown_value=9, encoded_missing_value=-1
    ),
    "imputed": lambda: make_pipeline(
        SimpleImputer(strategy="constant"), OneHotEncoder(handle_unknown="ignore")
    ),
}


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("training_format", TRAINING_FORMATS)
def test_null_text_is_the_missing_value_that_the_model_was_fitted_on(training_format, encoder):
    rows = make_rows_with_nulls()
    features = ["x", "town", "street"]
    inputs = TRAINING_FORMATS[training_format](rows[features])
    columns = make_column_transformer((StandardScaler(), [0]), (ENCODERS[encoder](), [1, 2]))
    model = GridSearchCV(make_pipeline(columns, LogisticRegression()), {}, cv=2)
    model.fit(inputs, rows["label"].to_numpy())
    added = add_probabilities(rows.lazy(), model, features).collect()
    np.testing.assert_allclose(added["p_0", "p_1"], model.predict_proba(inputs), atol=1e-12)


@pytest.mark.parametrize("training_format", ["polars", "pandas"])
def test_null_categories_reach_gradient_boosting_as_missing_values(training_format):
    rows = make_rows_with_nulls().cast({"town": pl.Enum(["north", "south"])})
    inputs = TRAINING_FORMATS[training_format](rows["x", "town"])
    model = HistGradientBoostingClassifier(max_iter=5).fit(inputs, rows["label"].to_numpy())
    added = add_probabilities(rows, model)
    np.testing.assert_allclose(added["p_0", "p_1"], model.predict_proba(inputs), atol=1e-12)


def fit_regressor(rows):
    return LinearRegression().fit(rows.select("x", "z"), rows["label"])


def fit_classifier(rows):
    return LogisticRegression().fit(rows.select("x", "z"), rows["label"])


@pytest.mark.parametrize("is_lazy", [False, True])
def test_predictions_equal_the_regressor_output(is_lazy):
    rows = make_rows([1.5, 2.5, 7.0])
    model, reordered = fit_regressor(rows), rows.select("z", "label", "x")
    result = add_predictions(reordered.lazy() if is_lazy else reordered, model)
    assert isinstance(result, pl.LazyFrame) == is_lazy
    predictions = result.lazy().collect()["prediction"].to_numpy()
    assert predictions == pytest.approx(model.predict(rows.select("x", "z")))
    assert add_predictions(rows.clear(), model, name="low").schema["low"] == pl.Float64


@pytest.mark.parametrize("is_lazy", [False, True])
def test_out_of_fold_outputs_equal_cross_val_predict(is_lazy):
    rows, folds = make_rows([1, 2, 7]), KFold(4, shuffle=True, random_state=0)
    frame, features = rows.lazy() if is_lazy else rows, rows.select("x", "z").to_numpy()
    for add_outputs, model, method in [
        (add_predictions, fit_regressor(rows), "predict"),
        (add_probabilities, fit_classifier(rows), "predict_proba"),
    ]:
        coefficients = model.coef_.copy()
        expected = cross_val_predict(model, features, rows["label"], cv=folds, method=method)
        result = add_outputs(frame, model, cv=4, label="label").lazy().head(50).collect()
        assert result.drop(rows.columns).to_numpy().squeeze() == pytest.approx(expected[:50])
        assert np.array_equal(model.coef_, coefficients)


def test_class_absent_from_a_training_fold_gets_probability_zero():
    rows = make_rows(["b", "c"])
    rows[0, "label"] = "a"
    typed = rows.with_columns(pl.col("label").cast(pl.Enum(["c", "b", "a"])))
    result = add_probabilities(typed, fit_classifier(rows), cv=3, label="label")
    assert result["p_a"][0] == 0 < result["p_a"].max()
    assert result.select(pl.sum_horizontal(cs.starts_with("p_"))).to_numpy() == pytest.approx(1)


def test_unit_keeps_duplicate_rows_in_one_fold():
    rows = pl.concat([make_rows([0.0]).with_row_index("patient")] * 3)
    rows = rows.with_columns(label=pl.col("patient").cast(pl.Float64))
    model = KNeighborsRegressor(1).fit(rows.select("x", "z"), rows["label"])
    is_memorized = (pl.col("prediction") == pl.col("label")).mean()
    assert add_predictions(rows, model, cv=5, label="label").select(is_memorized).item() > 0.9
    grouped = add_predictions(rows, model, cv=5, label="label", unit="patient")
    assert grouped.select(is_memorized).item() == 0


@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"name": "x"}, "prediction_column_exists"),
        ({"label": "label"}, "option_without_cv"),
        ({"cv": 5}, "cv_needs_label"),
        ({"cv": 5, "label": "x"}, "cv_needs_label"),
        ({"cv": 1, "label": "label"}, "invalid_cv"),
        ({"cv": "5", "label": "label"}, "invalid_cv"),
        ({"cv": 5, "label": "town"}, "invalid_cv_label"),
        ({"cv": 5, "label": "label", "unit": "town"}, "too_many_folds"),
        ({"cv": TimeSeriesSplit(), "label": "label"}, "folds_not_a_partition"),
        ({"cv": KFold(), "label": "label", "unit": "town"}, "folds_not_a_partition"),
    ],
    ids=str,
)
def test_invalid_prediction_option_is_rejected(options, code):
    rows = make_rows([1.0, 2.0])
    with ExpectedError(code).assert_raised():
        add_predictions(rows, fit_regressor(rows), **options)


def test_unsuitable_regressor_is_rejected():
    rows = make_rows([1, 2])
    for model in (LinearRegression(), fit_classifier(rows), StandardScaler()):
        with ExpectedError("not_a_fitted_regressor").assert_raised():
            add_predictions(rows, model, ["x", "z"])
    with ExpectedError("several_targets", target_count=2).assert_raised():
        add_predictions(rows, LinearRegression().fit(rows.select("x"), rows.select("z", "label")))
    with ExpectedError("frozen_model").assert_raised():
        add_predictions(rows, FrozenEstimator(fit_regressor(rows)), cv=3, label="label")
