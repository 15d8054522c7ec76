"""Quick versions of the seeded simulations in benchmarks/gate_rates.py."""

import pytest

from benchmarks import gate_rates

RUNS = 10_000


def get_max_false_alarm_rate(runs):
    """The nominal 1%, plus three standard errors of this many runs."""
    return 0.01 + 3 * (0.01 * 0.99 / runs.height) ** 0.5


def get_design_name(design):
    return design.name


@pytest.mark.parametrize("design", gate_rates.LARGE, ids=get_design_name)
def test_correct_predictor_rarely_fails(design):
    runs = design.simulate_from_counts(100_000 if len(design.m) == 1 else RUNS)
    assert 0 < runs["test"].mean() < get_max_false_alarm_rate(runs)
    assert runs["observed"].mean() > 0.4


@pytest.mark.parametrize("design", gate_rates.SMALL, ids=get_design_name)
def test_small_calibrations_fail_more_only_under_true_undercoverage(design):
    runs = design.simulate_from_counts(RUNS)
    assert (runs["test"] & ~runs["short"]).mean() < get_max_false_alarm_rate(runs)


def test_drop_to_80_percent_in_one_of_ten_groups_is_detected():
    design = gate_rates.make_one_stratum_design(10, 1_000, 1_000)
    assert design.simulate_from_counts(RUNS, has_drop=True)["test"].mean() > 0.99
    assert design.simulate_from_rows(10, has_drop=True) == 1


def test_runs_on_rows_agree_with_drawn_counts():
    design = gate_rates.make_one_stratum_design(10, 19, 300)
    expected = design.simulate_from_counts(RUNS)["test"].mean()
    assert 0.2 < expected < 0.8
    assert design.simulate_from_rows(40) == pytest.approx(expected, abs=0.25)
