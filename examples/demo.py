"""Train on scikit-learn's digits, calibrate, predict sets, and gate with Great Expectations."""

import os

import polars as pl
import polars.selectors as cs
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import cp_frames  # noqa: F401
from cp_frames.integrations.great_expectations import explain, validate
from cp_frames.integrations.sklearn import add_probabilities

TRAINING_ROWS = 100  # Few, so that the model is uncertain enough for sets to be interesting.
CALIBRATION_ROWS = 900


def main():
    digits = load_digits()
    rows = pl.from_numpy(digits.data, schema=digits.feature_names, orient="row")
    rows = rows.with_columns(digit=digits.target).sample(fraction=1, shuffle=True, seed=0)
    train, test_rows = rows[:TRAINING_ROWS], rows[TRAINING_ROWS:]
    model = make_pipeline(StandardScaler(), LogisticRegression())
    model.fit(train.drop("digit"), train["digit"])
    test_rows = add_probabilities(test_rows, model).select("digit", cs.starts_with("p_"))
    holdout, new_rows = test_rows[:CALIBRATION_ROWS], test_rows[CALIBRATION_ROWS:]

    # With no penalty or k_reg given, RAPS tunes them on a fifth of the holdout rows.
    calibration = holdout.cp.calibrate(
        "digit", cs.starts_with("p_"), prefix="p_", alpha=0.1, method="raps", per_class=True
    )
    scored = new_rows.cp.sets(calibration)
    report = scored.cp.coverage(calibration)

    tuned = calibration["cp_settings"][0]
    print(f"RAPS at alpha 0.1, tuned to penalty {tuned['penalty']} and k_reg {tuned['k_reg']}")
    with pl.Config(tbl_rows=10, float_precision=3, fmt_table_cell_list_len=10):
        print("\nPrediction sets", scored.select("digit", "prediction_set").head(8), sep="\n")
        summary = report.select("for_class", "n_rows", cs.starts_with("coverage"), "mean_size")
        print("\nCoverage of each digit", summary, sep="\n")

    result = validate(scored, calibration, max_mean_size=5)
    print("\nGreat Expectations suite", explain(result), sep="\n")
    return 0 if result.success else 1


if __name__ == "__main__":
    os.environ.setdefault("GX_ANALYTICS_ENABLED", "false")
    raise SystemExit(main())
