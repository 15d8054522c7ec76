"""Where the definitions agree, so do the sets: on Float64 rows without ties or tiny values."""

import numpy as np
import polars as pl
import pytest
from mapie.classification import SplitConformalClassifier
from sklearn.base import BaseEstimator, ClassifierMixin

CLASS_COUNT = 6


class PassThrough(ClassifierMixin, BaseEstimator):
    def fit(self, p, labels):
        self.classes_, self.n_features_in_ = np.arange(CLASS_COUNT), CLASS_COUNT
        return self

    def predict_proba(self, p):
        return p

    def predict(self, p):
        return p.argmax(axis=1)


def make_rows(row_count, seed):
    random = np.random.default_rng(seed)
    p = 0.001 + (1 - 0.001 * CLASS_COUNT) * random.dirichlet(np.full(CLASS_COUNT, 0.4), row_count)
    labels = random.multinomial(1, p).argmax(axis=1)
    # MAPIE draws from its seed anew for each table, and counts u from the other end.
    return pl.DataFrame(
        {"p": p, "label": labels, "u": 1 - np.random.RandomState(1).rand(row_count)}
    )


@pytest.mark.parametrize(
    ("method", "last_label"),
    [("lac", True), ("top_k", True), ("aps", True), ("aps", "randomized")],
)
def test_sets_equal_mapies(engine, method, last_label):
    holdout, new = make_rows(500, 0), make_rows(400, 1)
    p, labels = holdout["p"].to_numpy(), holdout["label"].to_numpy()
    mapie_model = SplitConformalClassifier(
        PassThrough().fit(p, labels), confidence_level=0.9, conformity_score=method, random_state=1
    ).conformalize(p, labels)
    _, expected = mapie_model.predict_set(new["p"].to_numpy(), {"include_last_label": last_label})

    draws = {"u": "u"} if method == "aps" else {}
    calibration = engine.calibrate(
        holdout, "label", "p", classes=range(CLASS_COUNT), method=method, **draws
    )
    options = {} if last_label is True else {"include_last_label": last_label, **draws}
    masks = engine.sets(new, calibration, output="mask", **options)
    assert np.array_equal(masks[:, new.width :].to_numpy(), expected[:, :, 0])
