import numpy as np
import polars as pl
import pytest
from expected_errors import ExpectedError
from polars.testing import assert_frame_equal

import cp_frames as cp

pytestmark = pytest.mark.filterwarnings("error::cp_frames.CalibrationWarning")


def simulate_rows(rows, classes, groups=3):
    """Accurate probabilities, which are flatter in group 0."""
    rng = np.random.default_rng(0)
    group = np.arange(rows) % groups
    p = np.exp(rng.normal(size=(rows, classes)) * np.where(group == 0, 1, 4)[:, None])
    p /= p.sum(axis=1, keepdims=True)
    label = (p.cumsum(axis=1)[:, :-1] < rng.random((rows, 1))).sum(axis=1)
    return pl.DataFrame({"p": p, "label": label, "g": group})


def call_with_columns(call, frame, **options):
    return call(frame, "label", "p", classes=range(frame["p"].dtype.size), **options)


def get_row_by_name(table, name):
    return table.row(by_predicate=pl.col("name") == name, named=True)


@pytest.mark.parametrize(
    ("shape", "options", "expected", "guarantee", "expected_text"),
    [
        ((600, 4), {}, {"method": "lac"}, "overall", "smallest"),
        ((5, 4), {}, {"method": "lac"}, "overall", "only 5 rows, sets hold every label"),
        (
            (600, 4),
            {"need": "fixed_size"},
            {"method": "top_k", "ties": "break"},
            "overall",
            "fixed",
        ),
        ((600, 49), {"need": "adaptive"}, {"method": "aps"}, "overall", "49 classes"),
        ((600, 50), {"need": "adaptive"}, {"method": "raps"}, "overall", "50 classes"),
        ((600, 4), {"by": "g"}, {"method": "lac", "by": ["g"]}, "per group", "has 200"),
        ((90, 4, 10), {"by": "g"}, {"method": "lac", "by": ["g"]}, "per group", "10 of the 10"),
        ((80, 4, 10), {"by": "g"}, {"method": "lac"}, "overall", "Merge groups"),
        ((600, 4), {"by": "g", "need": "smallest"}, {"method": "lac"}, "overall", "no guarantee"),
        ((600, 4), {"need": "per_class"}, {"method": "lac", "per_class": True}, "per class", "All"),
        ((100, 20), {"need": "per_class"}, {"method": "lac"}, "overall", "Merge classes"),
        ((5000, 50), {"need": "per_class"}, {"method": "lac", "per_class": True}, "per class", ""),
        (
            (2000, 50),
            {"need": "per_class"},
            {"method": "lac", "per_class": "clustered"},
            "per cluster of classes",
            "not each class",
        ),
        (
            (600, 4),
            {"need": ["fixed_size", "per_class"]},
            {"method": "top_k", "ties": "break", "per_class": "max"},
            "per class",
            "largest",
        ),
        (
            (3000, 4),
            {"need": ["adaptive", "per_group", "per_class"], "by": "g"},
            {"method": "aps", "by": ["g"], "per_class": True},
            "per group and class",
            "pairs of group and class",
        ),
    ],
)
def test_recommend_follows_the_guide(shape, options, expected, guarantee, expected_text):
    choice = call_with_columns(cp.recommend, simulate_rows(*shape), **options)
    assert choice.options == expected | {"alpha": 0.1, "classes": range(shape[1])}
    assert choice.guarantee == guarantee
    assert expected_text in str(choice)


def test_smaller_alpha_needs_more_rows():
    rows = simulate_rows(240, 4)
    assert call_with_columns(cp.recommend, rows, by="g", alpha=0.1).guarantee == "per group"
    assert call_with_columns(cp.recommend, rows, by="g", alpha=0.01).guarantee == "overall"
    assert "deviate" not in call_with_columns(cp.recommend, rows, by="g", alpha=0.1).reason
    assert "deviate" in call_with_columns(cp.recommend, rows, by="g", alpha=0.05).reason


def test_rare_group_is_named_and_keeps_per_group_guarantee():
    rows = simulate_rows(600, 4).with_columns(g=pl.when(pl.int_range(600) >= 3).then("g"))
    choice = call_with_columns(cp.recommend, rows, by="g")
    assert choice.guarantee == "per group"
    assert "g=null, has 3" in choice.reason
    assert "sets hold every label" in choice.reason


def test_fixed_size_options_give_constant_size_with_ties():
    p = np.array([[0.5, 0.25, 0.25], [0.5, 0.375, 0.125]] * 50)
    rows = pl.DataFrame({"p": p, "label": [0, 1] * 50})
    calibration = rows.cp.calibrate(
        "label", "p", **call_with_columns(cp.recommend, rows, need="fixed_size").options
    )
    assert rows.cp.sets(calibration)["prediction_set"].list.len().unique().to_list() == [2]


@pytest.fixture(scope="module")
def table():
    return call_with_columns(cp.compare, simulate_rows(6000, 5), by="g")


def test_every_method_is_tried_and_one_is_recommended(table):
    assert set(table["method"]) == {"lac", "aps", "raps", "saps", "margin", "top_k", "naive"}
    assert table["recommended"].to_list() == [True] + [False] * 8
    assert (
        table["reason"][0] == call_with_columns(cp.recommend, simulate_rows(6000, 5), by="g").reason
    )
    assert get_row_by_name(table, "naive")["guarantee"] == "none"


def test_each_guarantee_shows_in_the_measurements(table):
    assert table["coverage"].min() > 0.89
    assert get_row_by_name(table, "lac")["worst_group"] == "g=0"
    assert get_row_by_name(table, "lac")["worst_group_coverage"] < 0.86
    assert get_row_by_name(table, "lac, by group")["worst_group_coverage"] > 0.89
    assert get_row_by_name(table, "lac, per class")["worst_class_coverage"] > 0.89
    assert (
        get_row_by_name(table, "lac, by group")["mean_size"]
        < get_row_by_name(table, "aps, by group")["mean_size"]
    )


def test_metrics_equal_reference_cross_validation():
    rows = simulate_rows(500, 3)
    actual = get_row_by_name(call_with_columns(cp.compare, rows, by="g", methods=[], seed=7), "lac")
    shuffled = rows[np.random.default_rng(7).permutation(500)]
    scores, label = 1 - shuffled["p"].to_numpy(), shuffled["label"].to_numpy()
    true, fold = scores[np.arange(500), label], np.arange(500) // 100
    thresholds = np.array([np.sort(true[fold != k])[360] for k in range(5)])[fold]
    hit, size = true <= thresholds, (scores <= thresholds[:, None]).sum(axis=1)

    def compute_mean_coverages(keys):
        return [hit[keys == key].mean() for key in np.unique(keys)]

    expected = {
        "coverage": hit.mean(),
        "coverage_min": min(compute_mean_coverages(fold)),
        "coverage_max": max(compute_mean_coverages(fold)),
        "mean_size": size.mean(),
        "worst_group_coverage": min(compute_mean_coverages(shuffled["g"].to_numpy())),
        "worst_class_coverage": min(compute_mean_coverages(label)),
    }
    assert {name: actual[name] for name in expected} == pytest.approx(expected)
    assert actual["worst_class"] == str(np.argmin(compute_mean_coverages(label)))
    bands = [band["coverage"] for band in actual["coverage_by_size"]]
    assert bands == pytest.approx(compute_mean_coverages(size.clip(1)))


@pytest.mark.parametrize("splits", [1, 5, 12])
def test_each_split_tests_a_fifth(splits):
    actual = call_with_columns(cp.compare, simulate_rows(500, 3), methods=[], splits=splits)
    assert sum(band["n_rows"] for band in actual["coverage_by_size"][0]) == 100 * splits
    assert actual["worst_group"].null_count() == actual.height


def test_compare_is_determined_by_seed_for_eager_and_lazy():
    rows = simulate_rows(300, 3)
    eager = rows.cp.compare("label", "p", classes=range(3), methods="aps")
    lazy = rows.lazy().cp.compare("label", "p", classes=range(3), methods="aps")
    assert_frame_equal(lazy.collect(), eager, check_exact=True)
    assert not call_with_columns(cp.compare, rows, methods="aps", seed=1).equals(eager)


def test_worst_group_ignores_groups_below_min_rows():
    rows = simulate_rows(600, 3)
    uncovered = pl.DataFrame({"p": np.array([[1.0, 0, 0]]), "label": [2], "g": [9]})
    options = {"by": "g", "need": "smallest", "methods": []}
    assert (
        call_with_columns(cp.compare, rows.vstack(uncovered), **options)["worst_group"][0] == "g=0"
    )
    assert (
        call_with_columns(cp.compare, rows.vstack(uncovered), min_rows=1, **options)["worst_group"][
            0
        ]
        == "g=9"
    )


def test_reason_names_method_with_smaller_sets_than_lac():
    # The top label is always right, but half of the rows hardly show it.
    p = np.array([[0.26, 0.25, 0.25, 0.24], [0.6, 0.4, 0, 0]] * 100)
    rows = pl.DataFrame({"p": p, "label": [0] * 200})
    assert (
        "top_k gave smaller sets"
        in call_with_columns(cp.compare, rows, methods="top_k")["reason"][0]
    )


def test_clustered_thresholds_are_tried_when_recommended():
    actual = call_with_columns(
        cp.compare, simulate_rows(2000, 50), need="per_class", methods=[], splits=1
    )
    assert actual["per_class"].to_list() == ["clustered", "none", "class"]


@pytest.mark.parametrize("group", ["fold", "band", "status", "label ", "^a.*$", "prediction_set"])
def test_compare_accepts_wide_columns_text_labels_and_special_names(group):
    rows = simulate_rows(300, 3)
    wide = pl.DataFrame(rows["p"].to_numpy(), ["p_a", "p_b", "p_c"]).with_columns(
        rows["g"].alias(group), Label=pl.Series(["a", "b", "c"]).gather(rows["label"])
    )
    actual = wide.cp.compare("label", pl.col("^p_.$"), prefix="p_", by=group, methods=[])
    expected = call_with_columns(cp.compare, rows, by="g", methods=[])
    assert_frame_equal(actual.select(pl.col(pl.Float64)), expected.select(pl.col(pl.Float64)))
    assert actual["worst_group"][0].startswith(f"{group}=")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"need": "best"}, ExpectedError("invalid_choice", need="best")),
        ({"need": ["smallest", "adaptive"]}, ExpectedError("conflicting_needs")),
        ({"need": "per_group"}, ExpectedError("by_required", need="per_group")),
        ({"methods": ["apss"]}, ExpectedError("invalid_choice", methods="apss")),
        ({"alpha": [0.1, 0.2]}, ExpectedError("invalid_fraction", alpha=[0.1, 0.2])),
        ({"splits": 0}, ExpectedError("invalid_integer", splits=0, minimum=1)),
        ({"splits": 5000}, ExpectedError("over_limit", count=5000)),
        ({"seed": -1}, ExpectedError("invalid_integer", seed=-1, minimum=0)),
        ({"by": "nope"}, ExpectedError("missing_column", role="group", missing=["nope"])),
    ],
)
def test_compare_rejects_invalid_options(options, error):
    with error.assert_raised():
        call_with_columns(cp.compare, simulate_rows(100, 3), **options)


@pytest.mark.parametrize(
    ("rows", "error"),
    [
        (simulate_rows(100, 3).clear(), ExpectedError("empty_calibration_data")),
        (simulate_rows(4, 3), ExpectedError("too_few_rows_to_split", row_count=4)),
        (
            simulate_rows(100, 3).with_columns(pl.col("label").shift()),
            ExpectedError("null_label", name="label"),
        ),
    ],
)
def test_compare_rejects_invalid_rows(rows, error):
    with error.assert_raised():
        call_with_columns(cp.compare, rows)
