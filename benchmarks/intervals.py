"""Prediction intervals: speed beside MAPIE and crepes, and simulated coverage at alpha = 0.1.

python -m benchmarks.intervals    # the simulations
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
from crepes import ConformalRegressor
from mapie.regression import SplitConformalRegressor
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.datasets import make_classification, make_friedman1
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor

import cp_frames as cp
from benchmarks.libraries import Database
from benchmarks.scale import make_python_arguments
from benchmarks.timing import (
    compute_geometric_mean,
    describe_process,
    format_ratio,
    measure_milliseconds,
    print_header,
    print_row,
)
from benchmarks.workloads import ALPHA, make_group_codes
from cp_frames.integrations.sklearn import add_predictions, add_probabilities

GROUP_COUNT = 1_000
METHODS = {
    "absolute": {"prediction": "prediction"},
    "normalized": {"prediction": "prediction", "scale": "scale"},
    "cqr": {"lower": "lower", "upper": "upper"},
    "signed": {"prediction": "prediction", "method": "signed"},
}
_BATCH_ROWS = 1_000_000
_PREDICT_JOB = (
    "rows.cp.predict_intervals(pl.read_parquet('{name}.parquet')).sink_parquet('out.parquet')"
)


class ColumnRegressor(RegressorMixin, BaseEstimator):
    """Predicts one column of its input, so that MAPIE does only the conformal work."""

    def __init__(self, index=0):
        self.index = index

    def fit(self, outputs=None, y=None):
        self.fitted_ = True
        return self

    def predict(self, outputs):
        return outputs[:, self.index]


def make_rows(row_count, seed=0):
    """Skewed errors of varying spread, with a noisy scale and quantiles that are too narrow."""
    random = np.random.default_rng(seed)
    prediction, spread = random.normal(100, 20, row_count), random.lognormal(0, 0.7, row_count)
    scale = spread * random.lognormal(0, 0.2, row_count)
    y = prediction + spread * (random.gamma(4, 0.5, row_count) - 2)
    return pl.DataFrame(
        {
            "y": y,
            "prediction": prediction,
            "scale": scale,
            "lower": prediction - scale,
            "upper": prediction + scale,
        }
    )


class _Workload:
    """The same rows for each library. Each `run_` method calibrates and predicts on all of them."""

    def __init__(self, row_count):
        self.frame = make_rows(row_count).select(
            "y", "prediction", g=make_group_codes(row_count, GROUP_COUNT)
        )
        self.y, self.prediction, self.codes = (values.to_numpy() for values in self.frame)
        self.database = Database(self.frame)

    def run_polars(self, by):
        calibration = cp.calibrate_intervals(self.frame, "y", "prediction", alpha=ALPHA, by=by)
        return cp.predict_intervals(self.frame, calibration)

    def run_sql(self, by):
        groups = f", group_by := '{by}'" if by else ""
        self.database.run(
            "cal",
            f"FROM cp_calibrate_intervals('holdout', 'y', 'prediction', alpha := {ALPHA}{groups})",
        )
        self.database.run(
            "result",
            "SELECT interval_lower, interval_upper "
            f"FROM cp_predict_intervals('holdout', 'cal', 'prediction'{groups})",
        )

    def run_crepes(self, by):
        bins = self.codes if by else None
        model = ConformalRegressor().fit(self.y - self.prediction, bins=bins)
        return model.predict_int(self.prediction, bins=bins, confidence=1 - ALPHA)

    def run_mapie(self, by):
        if not by:
            return self._run_mapie_on(slice(None))
        bounds, order = np.empty((len(self.y), 2)), np.argsort(self.codes, kind="stable")
        for members in np.split(order, np.bincount(self.codes).cumsum()[:-1]):
            bounds[members] = self._run_mapie_on(members)
        return bounds

    def _run_mapie_on(self, members):
        outputs = self.prediction[members, None]
        model = SplitConformalRegressor(ColumnRegressor().fit(), 1 - ALPHA, prefit=True)
        return model.conformalize(outputs, self.y[members]).predict_interval(outputs)[1][:, :, 0]

    def validate_agreement(self, by):
        """MAPIE's floating-point rank is one off in a few groups, so most rows must agree."""
        bounds = self.run_polars(by).select("interval_lower", "interval_upper").to_numpy()
        self.run_sql(by)
        sql_bounds = self.database.connection.table("result").pl().to_numpy()
        if not np.array_equal(np.sort(bounds[:, 0]), np.sort(sql_bounds[:, 0])):
            raise SystemExit(f"by={by}: the bounds of Polars and SQL differ.")
        if np.isclose(bounds, self.run_mapie(by)).mean() < 0.8:
            raise SystemExit(f"by={by}: the bounds differ from MAPIE's.")


def time_intervals(row_counts=(1_000_000, 10_000_000), file_row_counts=(5_000_000, 50_000_000)):
    """Calibrate + intervals, pooled and in groups; then the memory of `predict_intervals`."""
    print_header(
        "Calibrate + intervals (ms)",
        *(
            "rows",
            "groups",
            "MAPIE",
            "crepes",
            "Polars",
            "over MAPIE",
            "over crepes",
            "SQL",
            "over MAPIE",
        ),
    )
    pooled_ratios = []
    for row_count in row_counts:
        workload, is_smallest = _Workload(row_count), row_count == min(row_counts)
        for by in (None, "g"):
            if is_smallest:
                workload.validate_agreement(by)
            mapie_time, polars_time, sql_time = (
                measure_milliseconds(partial(run, by))
                for run in (workload.run_mapie, workload.run_polars, workload.run_sql)
            )
            # crepes scans all rows once for each group, which takes minutes on the largest input.
            crepes_time = (
                measure_milliseconds(partial(workload.run_crepes, by))
                if is_smallest or not by
                else None
            )
            pooled_ratios += [] if by else [crepes_time / polars_time]
            print_row(
                *(f"{row_count:,}", f"{GROUP_COUNT if by else 1:,}", mapie_time, crepes_time or ""),
                *(polars_time, format_ratio(mapie_time / polars_time)),
                format_ratio(crepes_time / polars_time) if crepes_time else "",
                *(sql_time, format_ratio(mapie_time / sql_time)),
            )
    mean_ratio = format_ratio(compute_geometric_mean(pooled_ratios))
    print(f"\n- Pooled: {mean_ratio} over crepes, as a geometric mean")
    _measure_memory(file_row_counts)


def _measure_memory(row_counts):
    print_header(
        "`predict_intervals`, Parquet to Parquet (time, peak memory)",
        "rows",
        "pooled",
        "1,000 groups",
    )
    batch_size = min(_BATCH_ROWS, *row_counts)
    batch = make_rows(batch_size).select(
        "y", "prediction", g=make_group_codes(batch_size, GROUP_COUNT)
    )
    table = batch.to_arrow()
    for row_count in row_counts:
        with tempfile.TemporaryDirectory() as directory:
            with pq.ParquetWriter(
                Path(directory) / "rows.parquet", table.schema, use_dictionary=False
            ) as writer:
                for _ in range(row_count // batch_size):
                    writer.write_table(table, row_group_size=250_000)
            fields = []
            for name, by in {"pooled": None, "grouped": "g"}.items():
                calibration = cp.calibrate_intervals(batch, "y", "prediction", by=by)
                calibration.write_parquet(Path(directory) / f"{name}.parquet")
                fields.append(
                    describe_process(
                        directory, make_python_arguments(_PREDICT_JOB.format(name=name))
                    )
                )
            print_row(f"{row_count:,}", *fields)


def simulate_coverage(
    method, side="both", *, trial_count, calibration_size, test_size=50, **options
):
    """Each trial's `coverage` and `width`. The trials run together, as the groups of one call."""
    holdout, test = (
        make_rows(trial_count * size, seed).with_columns(trial=pl.int_range(pl.len()) // size)
        for seed, size in enumerate((calibration_size, test_size))
    )
    unused = {"lower": "upper", "upper": "lower"}.get(side)
    columns = {role: name for role, name in METHODS[method].items() if role != unused}
    calibration = cp.calibrate_intervals(
        holdout, "y", **columns, side=side, alpha=ALPHA, by="trial", **options
    )
    width = pl.col("interval_upper") - pl.col("interval_lower")
    return (
        cp.predict_intervals(test, calibration)
        .group_by("trial")
        .agg(coverage=cp.interval_covers("y").mean(), width=width.mean())
    )


def _format_coverage(coverages):
    values = np.asarray(coverages)
    return f"{values.mean():.1%} ± {values.std(ddof=1) / np.sqrt(len(values)):.1%}"


def _simulate_cross_validation(model, row_count, cv, seed):
    """The coverage on new rows of a model that was fitted and calibrated on the same rows."""
    is_classifier, total_count = isinstance(model, LogisticRegression), row_count + 500
    if is_classifier:
        features, y = make_classification(
            total_count, 10, n_informative=5, n_classes=3, random_state=seed
        )
    else:
        features, y = make_friedman1(total_count, noise=1, random_state=seed)
    rows = pl.from_numpy(features, orient="row").with_columns(y=y)
    training, test = rows[:row_count], rows[row_count:]
    model.fit(training.drop("y"), training["y"])
    options = {"cv": cv, "label": "y"} if cv else {}
    if is_classifier:
        holdout = add_probabilities(training, model, **options)
        calibration = cp.calibrate(
            holdout, "y", pl.selectors.starts_with("p_"), prefix="p_", alpha=ALPHA
        )
        sets = cp.sets(add_probabilities(test, model), calibration)
        return sets.select(cp.covers("prediction_set", "y").mean()).item()
    holdout = add_predictions(training, model, **options)
    calibration = cp.calibrate_intervals(holdout, "y", "prediction", alpha=ALPHA)
    intervals = cp.predict_intervals(add_predictions(test, model), calibration)
    return intervals.select(cp.interval_covers("y").mean()).item()


def simulate_intervals(trial_count=2_000, model_trial_count=100):
    """Coverage with its standard error: of each method, and of the adapter's `cv`."""
    print_header(
        f"Intervals, {trial_count:,} calibrations of 199 rows",
        *("method", "coverage", "mean width", "upper bound only", "delta=0.1"),
    )
    for method in METHODS:
        simulate = partial(
            simulate_coverage, method, trial_count=trial_count, calibration_size=199, test_size=200
        )
        trials, variants = simulate(), (simulate("upper"), simulate(delta=0.1))
        print_row(
            *(method, _format_coverage(trials["coverage"]), trials["width"].mean()),
            *(_format_coverage(variant["coverage"]) for variant in variants),
        )
    print_header(
        f"Fitted and calibrated on the same 100 rows, {model_trial_count} trials",
        "model",
        "without `cv`",
        "`cv=5`",
        "`cv=10`",
    )
    models = (
        LogisticRegression(),
        Ridge(),
        KNeighborsRegressor(),
        DecisionTreeRegressor(random_state=0),
    )
    for model in models:
        coverages = (
            [_simulate_cross_validation(model, 100, cv, seed) for seed in range(model_trial_count)]
            for cv in (None, 5, 10)
        )
        print_row(type(model).__name__, *map(_format_coverage, coverages))


if __name__ == "__main__":
    simulate_intervals()
