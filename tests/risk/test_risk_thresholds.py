"""Thresholds against their definitions in plain Python, and the guarantees by simulation."""

import math
from fractions import Fraction
from itertools import count

import numpy as np
import polars as pl
import pytest
from scipy.stats import beta, binom

import cp_frames as cp
from benchmarks import risk as simulation
from cp_frames._risk.curves import compute_risk_curve

pytestmark = pytest.mark.filterwarnings("ignore::cp_frames.CalibrationWarning")


def find_tested_threshold(scores, is_error, alpha, delta):
    """Learn then Test as one pass, in which a valid candidate hands its level to the next."""
    ordered, grid_size = sorted(scores, reverse=True), math.ceil(math.sqrt(16 * len(scores)))
    first_rank = next(m for m in count(1) if (1 - alpha) ** m <= delta / 10)
    starts, start = {grid_size}, math.ceil(math.sqrt(16 * first_rank))
    while start < grid_size:
        starts.add(start)
        start = math.ceil(1.25 * start)
    chosen, level = math.inf, 0.0
    for j in range(1, grid_size + 1):
        threshold = ordered[min(len(scores), math.ceil(j * j / 16)) - 1]
        errors = is_error[scores >= threshold]
        level += (j in starts) * delta / len(starts)
        if level and binom.cdf(errors.sum(), len(errors), alpha) <= level:
            chosen = 0.0 if len(errors) == len(scores) else threshold
        else:
            level = 0.0
    return chosen


def find_expected_threshold(risk, p, label, alpha, delta):
    if risk == "selective_error":
        return find_tested_threshold(np.maximum(p, 1 - p), (p > 0.5) != label, alpha, delta)
    if risk == "false_discovery_rate":
        return find_tested_threshold(p, ~label, alpha, delta)
    scores = np.sort(p[label == (risk == "false_negative_rate")])
    allowed = np.count_nonzero(binom.cdf(range(len(scores)), len(scores), alpha) <= delta) - 1
    if allowed < 0:
        return math.inf
    if risk == "false_negative_rate":
        return scores[allowed]
    return math.nextafter(scores[-allowed - 1], math.inf)


@pytest.mark.parametrize("decimals", [1, 12])
@pytest.mark.parametrize("risk", simulation.RISKS)
def test_thresholds_equal_definition(risk, decimals):
    random, sizes = np.random.default_rng(decimals), [1, 2, 15, 40, 90, 200, 500]
    p = random.beta(0.3, 0.3, sum(sizes)).round(decimals)
    groups = np.arange(len(sizes)).repeat(sizes)
    rows = pl.DataFrame({"p": p, "label": random.random(len(p)) < p, "group": groups})
    rows = rows.sample(fraction=1, shuffle=True, seed=0)
    table = cp.calibrate_risk(rows, "label", "p", risk=risk, alpha=[0.1, 0.3], by="group")
    for group, alpha, threshold in table.select("group", "alpha", "threshold").rows():
        p, label = (rows.filter(group=group)[name].to_numpy() for name in ("p", "label"))
        assert threshold == find_expected_threshold(risk, p, label, alpha, 0.05), (group, alpha)
    assert 0 < table["threshold"].is_finite().sum() < table.height
    pooled = cp.calibrate_risk(rows.filter(group=6).lazy(), "label", "p", risk=risk, alpha=0.3)
    assert pooled.collect()["threshold"].item() == table["threshold"][-1]


def is_valid_loss(loss, row_count, alpha, delta):
    if delta is None:
        return (loss + 1) / (row_count + 1) <= Fraction(str(alpha))
    risk = min(float(loss) / row_count, alpha)
    divergence = (risk * math.log(risk / alpha) if risk else 0) + (1 - risk) * math.log(
        (1 - risk) / (1 - alpha)
    )
    bentkus = math.e * binom.cdf(math.ceil(loss), row_count, alpha)
    return min(math.exp(-row_count * divergence), bentkus) <= delta


@pytest.mark.parametrize("delta", [None, 0.05])
def test_label_list_thresholds_equal_definition(delta):
    rows, _, _ = simulation.make_label_lists(np.random.default_rng(0), 150, 4)
    rows = rows.with_columns(
        pl.col("p").arr.eval(pl.element().round(2)),
        pl.col("labels").list.head((pl.int_range(pl.len()) % 9).clip(0, 4)),
        group=pl.int_range(pl.len()).sqrt().cast(pl.Int64) // 3,
    )
    table = simulation.calibrate_lists(rows, delta, "group")
    for group, row_count, threshold in table.select("group", "n_cal", "threshold").rows():
        scores = [
            [p[i] for i in labels] for p, labels, _ in rows.filter(group=group).rows() if labels
        ]
        valid = [
            candidate
            for candidate in {score for row in scores for score in row}
            if is_valid_loss(
                sum(Fraction(sum(score < candidate for score in row), len(row)) for row in scores),
                len(scores),
                0.1,
                delta,
            )
        ]
        assert (row_count, threshold) == (len(scores), max(valid, default=math.inf))
    assert 0 < table["threshold"].is_finite().sum() < table.height


@pytest.mark.parametrize("scenario", simulation.SCENARIOS)
def test_true_risk_exceeds_alpha_in_at_most_delta_of_calibrations(scenario):
    trial_count = 300
    for risk, (risks, _) in simulation.simulate_two_classes(scenario, trial_count).items():
        assert (risks > 0.1).sum() <= binom.ppf(0.999, trial_count, 0.05), risk


def test_label_lists_bound_true_risk():
    assert (simulation.simulate_label_lists(200, 0.05, 300) > 0.1).mean() <= 0.05
    assert 0.09 < simulation.simulate_label_lists(200, None, 300).mean() <= 0.1


@pytest.mark.parametrize("scenario", ["calibrated", "tied", "overconfident"])
def test_decides_at_least_as_many_rows_as_mapie(scenario):
    pytest.importorskip("mapie")
    random = np.random.default_rng(0)
    p, truth = (values[:5000] for values in simulation.make_population(random, scenario))
    labels = (random.random(len(p)) < truth).astype(int)
    rows = pl.DataFrame({"p": p, "label": labels})
    ours = cp.calibrate_risk(rows, "label", "p", risk="false_discovery_rate")["threshold"].item()
    theirs = simulation.calibrate_mapie(np.c_[1 - p, p], labels, "precision")
    assert (p >= ours).sum() >= (p >= theirs).sum() > 0


@pytest.mark.parametrize("risk", simulation.RISKS)
def test_required_row_count_gives_valid_threshold(risk):
    row = pl.DataFrame(
        {"p": 0.1, "label": 0} if risk == "false_positive_rate" else {"p": 0.9, "label": 1}
    )
    with pytest.warns(cp.CalibrationWarning, match="28 rows, and alpha=0.1 needs about 29"):
        table = cp.calibrate_risk(row[[0] * 28], "label", "p", risk=risk)
    assert table.select("threshold", "cp_rows_needed").row(0) == (math.inf, 29)
    assert cp.predict_decisions(row, table)["decision"].item() is None
    table = cp.calibrate_risk(row[[0] * 29], "label", "p", risk=risk)
    assert table["cp_rows_needed"].item() is None
    assert cp.predict_decisions(row, table)["decision"].item() == row["label"].item()


def test_estimated_row_count_suffices_at_observed_risk():
    rows = pl.DataFrame({"p": 0.9, "label": [1] * 19 + [0]})
    required_count = cp.calibrate_risk(rows, "label", "p")["cp_rows_needed"].item()
    larger = pl.concat([rows] * math.ceil(required_count / 20))
    assert cp.calibrate_risk(larger, "label", "p")["threshold"].item() == 0
    with pytest.warns(cp.CalibrationWarning, match="below the observed risk at every threshold"):
        table = cp.calibrate_risk(rows, "label", "p", alpha=0.04)
    assert table.select("threshold", "cp_rows_needed").row(0) == (math.inf, None)


@pytest.mark.parametrize("risk", simulation.RISKS)
def test_curve_agrees_with_report_at_chosen_threshold(risk):
    random = np.random.default_rng(0)
    p = random.beta(0.3, 0.3, 4000)
    rows = pl.DataFrame({"p": p, "label": random.random(4000) < p, "group": ["a", "b"] * 2000})
    table = cp.calibrate_risk(rows[:2000], "label", "p", risk=risk, by="group")
    curve = compute_risk_curve(rows[2000:], table)
    report = cp.coverage(cp.predict_decisions(rows[2000:], table), table)
    chosen = curve.filter("is_chosen")
    assert chosen.select("group", "threshold").equals(table.select("group", "threshold"))
    for name in ("risk", "fraction_decided"):
        assert chosen[name].to_list() == pytest.approx(report[name].to_list())
    row_counts, covered = report["n_rows"].to_numpy(), report["covered"].to_numpy()
    assert chosen["risk_bound"].to_list() == pytest.approx(
        beta.ppf(0.95, row_counts - covered + 1, covered)
    )
    assert curve.filter(group="a")["fraction_decided"].is_sorted()
