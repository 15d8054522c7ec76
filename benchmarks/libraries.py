"""Calibrate + sets through each library, and the check that they agree."""

import duckdb
import numpy as np
import polars as pl
from crepes import ConformalClassifier
from mapie.classification import SplitConformalClassifier
from sklearn.base import BaseEstimator, ClassifierMixin

import cp_frames as cp
from benchmarks.workloads import ALPHA
from cp_frames.integrations.duckdb import install

_MAPIE_SEED = 1
# MAPIE compares with a tolerance of 1e-8, and takes its rank in floating point.
_MIN_AGREEMENT = 0.995


class IdentityClassifier(ClassifierMixin, BaseEstimator):
    """Returns the stored probabilities, so that no model is timed."""

    def fit(self, p, y=None):
        self.classes_ = np.arange(p.shape[1])
        return self

    def predict_proba(self, p):
        return p

    def predict(self, p):
        return p.argmax(axis=1)


def fit_mapie(p, y, method):
    model = SplitConformalClassifier(
        IdentityClassifier().fit(p), 1 - ALPHA, method, prefit=True, random_state=_MAPIE_SEED
    )
    return model.conformalize(p, y)


def run_mapie(p, y, method):
    return fit_mapie(p, y, method).predict_set(p)[1][:, :, 0]


def run_crepes(p, y):
    model = ConformalClassifier().fit(1 - p[np.arange(len(y)), y])
    return model.predict_set(1 - p, confidence=1 - ALPHA, smoothing=False)


def run_polars(frame, **options):
    return cp.sets(frame, cp.calibrate(frame, **options))["prediction_set"]


class Database:
    """The rows as a table in an in-memory DuckDB database."""

    def __init__(self, frame):
        self.connection = duckdb.connect()
        self.connection.execute("SET enable_progress_bar = false")
        install(self.connection)
        self.connection.from_arrow(frame.to_arrow()).create("holdout")

    def run(self, name, query):
        self.connection.execute(f"CREATE OR REPLACE TABLE {name} AS {query}")

    def calibrate_and_sets(self, classes, method="lac", calibrate="", shared_arguments=""):
        self.run(
            "cal",
            f"FROM cp_calibrate('holdout', 'y', 'p', classes := range({classes}), "
            f"alpha := {ALPHA}, method := '{method}' {calibrate} {shared_arguments})",
        )
        self.run(
            "result",
            f"SELECT prediction_set FROM cp_sets('holdout', 'cal', 'p' {shared_arguments})",
        )

    def check_twice(self, classes):
        """The least that calibrate + sets can take: each reads every row for its sum and range."""
        query = (
            f"SELECT max(list_dot_product(p::DOUBLE[], list_resize([]::DOUBLE[], {classes}, 1))), "
            "max(len(list_filter(p, lambda v: v NOT BETWEEN 0 AND 1))) FROM holdout"
        )
        return [self.connection.execute(query).fetchall() for _ in range(2)]

    def sets(self):
        return self.connection.table("result").pl()["prediction_set"]


def convert_to_mask(sets, classes):
    mask = np.zeros((len(sets), classes), bool)
    mask[np.repeat(np.arange(len(sets)), sets.list.len()), sets.explode().to_numpy()] = True
    return mask


def validate_agreement(sets, mask, name):
    agreement = (convert_to_mask(sets, mask.shape[1]) == mask).all(axis=1).mean()
    if agreement < _MIN_AGREEMENT:
        raise SystemExit(f"{name}: only {agreement:.2%} of the sets agree, so nothing was timed.")
    return agreement


def measure_mapie_agreement(rows, method):
    """The fraction of equal sets, given the same draws and, for RAPS, MAPIE's own tuning."""
    model = fit_mapie(rows.p, rows.y, method)
    expected = model.predict_set(rows.p)[1][:, :, 0]
    frame = rows.array.with_columns(u=1 - np.random.RandomState(_MAPIE_SEED).rand(len(rows.y)))
    options = {"u": "u"} if method in ("aps", "raps") else {}
    fitted = model._mapie_classifier.conformity_score_function_
    if method == "raps":
        # MAPIE penalises the label before the one it tests, which shifts k_reg by one.
        options |= {"penalty": fitted.lambda_star, "k_reg": int(fitted.k_star[0]) + 1}
    calibration = cp.calibrate(frame, **rows.as_array, method=method, **options)
    if method == "raps":
        calibration = calibration.with_columns(threshold=pl.lit(fitted.quantiles_[0]))
    sets = cp.sets(frame, calibration)["prediction_set"]
    return validate_agreement(sets, expected, f"{method} on {rows.shape}")
