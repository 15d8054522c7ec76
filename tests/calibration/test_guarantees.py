"""Quick versions of the seeded simulations in benchmarks/guarantees.py."""

import polars as pl
import pytest
from scipy import stats

from benchmarks import guarantees

STANDARD_ERRORS = 3.5
COVERAGE, MARGIN = pl.col("coverage"), STANDARD_ERRORS * pl.col("error")
REACHES_TARGET = COVERAGE + MARGIN >= 0.9

pytestmark = pytest.mark.filterwarnings("ignore:Too few calibration rows")


def get_names(results, *conditions):
    return set(results.filter(*conditions)["name"])


def test_marginal_coverage_is_within_its_bounds():
    results = guarantees.simulate_marginal_coverage(2_000, n=50)
    assert get_names(results, ~REACHES_TARGET) == {"naive"}
    # Scores without ties give exactly k/(n + 1), which is below 1 − alpha + 1/(n + 1).
    assert get_names(results, (COVERAGE - 46 / 51).abs() < MARGIN) == {
        "lac",
        "margin",
        *(f"{method}, randomized" for method in ("aps", "raps", "saps")),
    }


def test_conditioning_guarantees_coverage_only_in_its_strata():
    results = guarantees.simulate_conditional_coverage(300)
    of_groups = pl.col("subgroup").str.starts_with("hard")
    assert get_names(results, of_groups, ~REACHES_TARGET) == {"pooled", "per_class", "max"}
    assert get_names(results, ~of_groups, ~REACHES_TARGET) == {"pooled", "by"}
    # The smallest strata have about 100 rows.
    too_high = COVERAGE - MARGIN > 0.9 + 1 / 100
    assert "by" not in get_names(results, of_groups, too_high)
    assert "per_class" not in get_names(results, ~of_groups, too_high)


def test_delta_bounds_probability_of_undercoverage():
    assert guarantees.simulate_undercoverage_rate(3_000, None) > 0.4
    assert (
        0.06
        < guarantees.simulate_undercoverage_rate(3_000, 0.1)
        < 0.1 + STANDARD_ERRORS * (0.09 / 3_000) ** 0.5
    )


@pytest.mark.parametrize("method", ["lac", "aps", "top_k"])
def test_smoothed_p_values_are_uniform(method):
    results = guarantees.simulate_true_label_p_values(10_000, method, smoothed=True)
    assert stats.kstest(results, "uniform").pvalue > 0.001


def test_unsmoothed_p_values_are_conservative():
    results = guarantees.simulate_true_label_p_values(10_000, "top_k", smoothed=False)
    assert stats.kstest(results, "uniform", alternative="greater").pvalue > 0.001
    assert stats.kstest(results, "uniform", alternative="less").pvalue < 0.001


def test_weights_restore_coverage_under_shift():
    results = guarantees.simulate_covariate_shift(300)
    assert get_names(results, REACHES_TARGET, COVERAGE < 0.92) == {"weighted"}
    assert get_names(results, COVERAGE < 0.8) == {"plain"}


def test_clusters_narrow_the_gap_between_classes_at_little_cost_in_size():
    pooled, per_class, clustered = guarantees.simulate_many_classes(2, 30).iter_rows(named=True)
    assert clustered["coverage"] == pytest.approx(0.9, abs=0.02)
    assert clustered["gap"] < 0.7 * pooled["gap"]
    assert clustered["size"] < 0.9 * per_class["size"]
