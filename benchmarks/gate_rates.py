"""How often the gate fails a correct predictor, and how often it detects a drop in coverage.

With continuous scores, a stratum's true coverage is Beta(k, n + 1 − k) and its covered
rows are binomial. A run fails as soon as one group is below the `lowest_passing` that `cp.check`
reports for it, or all rows together are below theirs. So the rates come from many drawn counts
against those minimums, and fewer runs on rows, through calibrate, sets and check, confirm that the
minimums give the gate's verdict.
Weights, dependent rows and many small groups are simulated on rows only.

    python benchmarks/gate_rates.py
"""

import argparse
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import polars as pl
from scipy import special

import cp_frames as cp

ALPHA, TOLERATED_COVERAGE, DROPPED_COVERAGE = 0.1, 0.85, 0.8
BATCH_SIZE = 10_000
RUNS_PER_CALL = 250


@dataclass
class Design:
    """Each stratum has `n` calibration rows and `m[group, stratum]` checked rows of each group."""

    name: str
    n: np.ndarray
    m: np.ndarray
    per_class: bool = False

    def make_rows(self, stratum, scores):
        label = stratum % 2 if self.per_class else np.ones_like(stratum)
        site = stratum // 2 if self.per_class else stratum
        p = np.where(label, 1 - scores, scores)
        return pl.DataFrame({"site": site, "label": label, "p": p})

    def calibrate(self, random):
        stratum = np.repeat(np.arange(len(self.n)), self.n)
        rows = self.make_rows(stratum, random.random(len(stratum)) / 2)
        return rows.cp.calibrate("label", "p", alpha=ALPHA, by="site", per_class=self.per_class)

    def check(self, calibration, random, max_scores, **options):
        """Check rows whose scores are uniform up to each stratum's `max_scores`."""
        group, stratum = (np.repeat(index, self.m[self.m > 0]) for index in self.m.nonzero())
        rows = self.make_rows(
            stratum, random.random(len(stratum)) * max_scores[stratum]
        ).with_columns(group=group)
        options = {"by": "group", "per_class": False} | options
        return rows.cp.sets(calibration).cp.check(calibration, **options)

    @cached_property
    def min_covered_counts(self):
        """The fewest covered rows with which each group passes, and with which all rows do."""
        random = np.random.default_rng(0)
        calibration, covering = self.calibrate(random), np.zeros(len(self.n))
        options = {
            "test": {},
            "observed": {"rule": "observed"},
            # As the only group, all rows get nine tenths of this: the overall test's level.
            "overall": {"by": [], "false_alarm": 0.001 / 0.9},
        }
        min_covered = (pl.col("lowest_passing") * pl.col("n_rows")).round()
        return {
            name: self.check(calibration, random, covering, **check_options)
            .select(min_covered)
            .to_numpy()[:, 0]
            for name, check_options in options.items()
        }

    def find_failures(self, covered):
        """For each run's covered rows by group, whether the default rule fails it."""
        fails_overall = covered.sum(axis=1) < self.min_covered_counts["overall"]
        return (covered < self.min_covered_counts["test"]).any(axis=1) | fails_overall

    def simulate_from_counts(self, runs, has_drop=False):
        """For each run: the verdict of each rule, and whether a group truly is short."""
        random, (group, stratum) = np.random.default_rng(1), self.m.nonzero()
        k = self.calibrate(random)["cp_rank"].to_numpy()
        starts, m = np.searchsorted(group, np.arange(len(self.m))), self.m[group, stratum]
        batches = []
        for start in range(0, runs, BATCH_SIZE):
            true_coverage = random.beta(k, self.n + 1 - k, (min(BATCH_SIZE, runs - start), len(k)))
            if has_drop:
                true_coverage[:, 0] = DROPPED_COVERAGE
            covered = np.add.reduceat(random.binomial(m, true_coverage[:, stratum]), starts, axis=1)
            expected = np.add.reduceat(m * true_coverage[:, stratum], starts, axis=1)
            dropped_group_fails = covered[:, 0] < self.min_covered_counts["test"][0]
            outcomes = {
                "test": dropped_group_fails if has_drop else self.find_failures(covered),
                "observed": (covered < self.min_covered_counts["observed"]).any(axis=1),
                "short": (expected < TOLERATED_COVERAGE * self.m.sum(axis=1)).any(axis=1),
            }
            batches.append(pl.DataFrame(outcomes))
        return pl.concat(batches)

    def simulate_from_rows(self, runs, has_drop=False):
        """The fraction of runs on rows that the gate fails. Verdicts must match the minimums."""
        random, failed = np.random.default_rng(2), 0
        for _ in range(runs):
            calibration, max_scores = self.calibrate(random), np.full(len(self.n), 0.5)
            if has_drop:
                max_scores[0] = calibration["threshold"][0] / DROPPED_COVERAGE
            report = self.check(calibration, random, max_scores)
            covered = report.filter(scope="group")["covered"].to_numpy()
            assert cp.holds(report) != self.find_failures(covered[None, :]).item()
            failed += not cp.holds(report)
        return failed / runs


def make_one_stratum_design(groups, n, m):
    name = f"{groups} × ({n:,} calibration, {m:,} checked)"
    return Design(name, np.full(groups, n), np.eye(groups, dtype=int) * m)


def make_multi_stratum_design(name, groups, n, m, per_class=False):
    """Each group spans separate strata of these sizes."""
    return Design(name, np.tile(n, groups), np.kron(np.eye(groups, dtype=int), m), per_class)


LARGE = [
    *(make_one_stratum_design(groups, 1_000, 1_000) for groups in (1, 10, 50, 200)),
    make_one_stratum_design(10, 1_000, 100),
    make_one_stratum_design(10, 1_000, 20_000),
    make_one_stratum_design(10, 10_000, 1_000),
    Design(
        "10 groups × 2 classes, of 1,000 and 4,000 rows in both tables",
        np.tile([1_000, 4_000], 10),
        np.diag(np.tile([1_000, 4_000], 10)),
        per_class=True,
    ),
    make_multi_stratum_design(
        "10 groups that pool those two classes", 10, [1_000, 4_000], [1_000, 4_000], True
    ),
    make_multi_stratum_design(
        "1 group over 50 strata of (1,000, 1,000)", 1, [1_000] * 50, [1_000] * 50
    ),
    make_multi_stratum_design(
        "10 groups over strata of (1,000, 9,000) and (9,000, 1,000)",
        10,
        [1_000, 9_000],
        [9_000, 1_000],
    ),
    make_multi_stratum_design(
        "1 group over (1,000, 20,000) and 20 strata of (10,000, 4,000)",
        1,
        [1_000] + [10_000] * 20,
        [20_000] + [4_000] * 20,
    ),
    Design(
        "50 groups of 1,000 in one stratum of 1,000", np.array([1_000]), np.full((50, 1), 1_000)
    ),
]
SMALL = [
    make_one_stratum_design(1, 19, 1_000),
    make_one_stratum_design(1, 99, 100),
    make_one_stratum_design(1, 99, 10_000),
    make_one_stratum_design(10, 99, 1_000),
    make_one_stratum_design(50, 200, 200),
    make_one_stratum_design(10, 500, 1_000),
    make_multi_stratum_design("1 group over 50 strata of (19, 200)", 1, [19] * 50, [200] * 50),
    make_multi_stratum_design(
        "1 group over strata of (19, 100) and (5,000, 900)", 1, [19, 5_000], [100, 900]
    ),
]
COVERAGE_DROPS = [
    make_one_stratum_design(10, 1_000, 1_000),
    make_one_stratum_design(200, 1_000, 1_000),
    make_one_stratum_design(10, 1_000, 300),
    make_one_stratum_design(10, 1_000, 100),
    make_one_stratum_design(10, 99, 1_000),
]


def make_rows(scores, **columns):
    """Two-class rows whose LAC scores rise with these standard normal `scores`."""
    return pl.DataFrame({"label": 1, "p": 1 - special.ndtr(scores) / 2, **columns})


def draw_dependent_rows(random, run_count, *, is_new, user_count=100, rows_per_user=20):
    """Users explain 30% of the variance of the scores."""
    user = np.repeat(np.arange(run_count * user_count), rows_per_user)
    scores = 0.3**0.5 * random.normal(size=user[-1] + 1)[user]
    scores += 0.7**0.5 * random.normal(size=len(user))
    return make_rows(scores, run=user // user_count, user=user)


def draw_shifted_rows(random, run_count, *, is_new, shift=0.5, row_count=1_000):
    """A feature that makes rows harder moves from N(0, 1) to N(shift, 1). Weights are exact."""
    run = np.repeat(np.arange(run_count), row_count)
    feature = random.normal(shift * is_new, size=len(run))
    scores = (1.5 * feature + random.normal(size=len(run))) / 2
    return make_rows(scores, run=run, weight=np.exp(shift * feature))


def measure_single_group_runs(draw_rows, options, run_count):
    """The fraction of one-group runs that fail. Each run is a group of one large call."""
    random, failure_count = np.random.default_rng(3), 0
    for _ in range(run_count // RUNS_PER_CALL):
        holdout, new_rows = (draw_rows(random, RUNS_PER_CALL, is_new=new) for new in (False, True))
        calibration = holdout.cp.calibrate("label", "p", alpha=ALPHA, by="run", **options)
        report = new_rows.cp.sets(calibration).cp.check(calibration).filter(scope="group")
        # On its own, a group is tested at nine tenths of false_alarm, with no Holm correction.
        is_rejected = pl.min_horizontal("p_value", "shortfall_p_value") <= 0.009
        failure_count += report.filter(is_rejected, pl.col("coverage") < 1 - ALPHA).height
    return failure_count / run_count


def measure_grouped_runs(draw_rows, options, run_count):
    """The fraction of runs of ten groups that fail, each through its own calls."""
    random, failure_count = np.random.default_rng(4), 0
    for _ in range(run_count):
        holdout, new_rows = (draw_rows(random, 10, is_new=new) for new in (False, True))
        calibration = holdout.cp.calibrate("label", "p", alpha=ALPHA, by="run", **options)
        failure_count += not cp.holds(new_rows.cp.sets(calibration).cp.check(calibration))
    return failure_count / run_count


def measure_spread_shortfall(design, coverages, run_count):
    """The fraction of runs that fail when each calibration stratum has this true coverage."""
    random, failure_count = np.random.default_rng(5), 0
    for _ in range(run_count):
        calibration = design.calibrate(random)
        max_scores = calibration["threshold"].to_numpy() / coverages
        failure_count += not cp.holds(design.check(calibration, random, max_scores))
    return failure_count / run_count


SIMULATED_ON_ROWS = {
    "weights, shift 0.5": (draw_shifted_rows, {"weight": "weight"}),
    "weights, shift 0.5, 5,000 rows": (
        partial(draw_shifted_rows, row_count=5_000),
        {"weight": "weight"},
    ),
    "weights, shift 1, 5,000 rows": (
        partial(draw_shifted_rows, shift=1, row_count=5_000),
        {"weight": "weight"},
    ),
    "100 users of 20 rows, without unit=": (draw_dependent_rows, {}),
    "100 users of 20 rows": (draw_dependent_rows, {"unit": "user"}),
    "100 users of 200 rows": (partial(draw_dependent_rows, rows_per_user=200), {"unit": "user"}),
    "500 users of 4 rows": (
        partial(draw_dependent_rows, user_count=500, rows_per_user=4),
        {"unit": "user"},
    ),
}
SPREAD_SHORTFALLS = [
    (
        Design(
            "1 good group of 200 rows, 399 of 4 at 50%",
            np.full(400, 100),
            np.diag([200] + [4] * 399),
        ),
        np.array([0.9] + [0.5] * 399),
    ),
    (make_one_stratum_design(100, 50, 50), 0.84),
    (
        Design(
            "720 hours of 40 rows, one stratum of 1,000", np.array([1_000]), np.full((720, 1), 40)
        ),
        0.84,
    ),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--drawn", type=int, default=400_000, help="runs on drawn counts")
    parser.add_argument("--real", type=int, default=20, help="runs on rows")
    parser.add_argument("--single", type=int, default=10_000, help="one-group runs on rows")
    parser.add_argument("--grouped", type=int, default=500, help="many-group runs on rows")
    runs = parser.parse_args()
    print("correct predictor | fails | with no group truly short | literal rule | fails on rows")
    for design in LARGE + SMALL:
        drawn = design.simulate_from_counts(runs.drawn)
        rates = [drawn["test"], drawn["test"] & ~drawn["short"], drawn["observed"]]
        formatted = " | ".join(f"{rate.mean():.2%}" for rate in rates)
        print(
            f"{design.name} | {formatted} | {design.simulate_from_rows(runs.real):.1%}", flush=True
        )
    print("one group falls to 80% | detected | fails on rows")
    for design in COVERAGE_DROPS:
        detection_rate = design.simulate_from_counts(runs.drawn, has_drop=True)["test"].mean()
        real = design.simulate_from_rows(runs.real, has_drop=True)
        print(f"{design.name} | {detection_rate:.2%} | {real:.1%}", flush=True)
    print("a shortfall spread over small groups | detected")
    for design, coverages in SPREAD_SHORTFALLS:
        detection_rate = measure_spread_shortfall(design, coverages, runs.grouped)
        print(f"{design.name} | {detection_rate:.1%}", flush=True)
    print("correct predictor, on rows | fails with 1 group | fails with 10 groups")
    for name, (draw_rows, options) in SIMULATED_ON_ROWS.items():
        single = measure_single_group_runs(draw_rows, options, runs.single)
        grouped = measure_grouped_runs(draw_rows, options, runs.grouped)
        print(f"{name} | {single:.2%} | {grouped:.1%}", flush=True)


if __name__ == "__main__":
    main()
