"""Route rows between automatic handling and review, with at most 3% errors among the automatic.

The data is scikit-learn's handwritten digits. The model is trained on few rows, so that it errs.
"""

import polars as pl
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import cp_frames as cp

ALPHA = 0.03
CLASSES = range(10)


def main():
    pixels, digits = load_digits(return_X_y=True)
    rows = pl.DataFrame({"pixels": pixels / 16, "digit": digits})
    rows = rows.sample(fraction=1, shuffle=True, seed=0)
    training, rest = rows[:300], rows[300:]
    model = LogisticRegression().fit(training["pixels"].to_numpy(), training["digit"].to_numpy())
    scored = rest.with_columns(p=pl.Series(model.predict_proba(rest["pixels"].to_numpy())))
    holdout, new_rows = scored[:1000], scored[1000:]

    calibration = holdout.cp.calibrate_risk(
        "digit", "p", classes=CLASSES, risk="selective_error", alpha=ALPHA
    )
    print(
        f"A row is handled automatically from a probability of {calibration['threshold'][0]:.3f}."
    )

    decided = new_rows.cp.predict_decisions(calibration)
    route = pl.when(pl.col("decision").is_null()).then(pl.lit("review"))
    is_error = pl.col("p").arr.arg_max() != pl.col("digit")
    routes = decided.group_by(route=route.otherwise(pl.lit("automatic"))).agg(
        row_count=pl.len(), error_rate=is_error.mean()
    )
    for name, row_count, error_rate in routes.sort("route").rows():
        print(f"{name}: {row_count} rows, and the model is wrong in {error_rate:.1%}")

    # The gate needs labels of automatic rows: those of reviewed rows say nothing about this risk.
    print(cp.explain(decided.cp.check(calibration)))


if __name__ == "__main__":
    main()
