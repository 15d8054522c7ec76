"""False alarms, delays and speed of the monitor, drift detection and rolling histories."""

import tempfile
import time
from datetime import date
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from crepes.martingales import SimpleJumper, semi_online_p_values
from mapie.exchangeability_testing import RiskMonitoring

import cp_frames as cp
from benchmarks.libraries import fit_mapie
from benchmarks.scale import make_python_arguments
from benchmarks.timing import (
    describe_process,
    format_ratio,
    measure_milliseconds,
    print_header,
    print_row,
)
from benchmarks.workloads import ALPHA, make_group_codes, make_softmax_rows
from cp_frames._gate.evaluation import GROUP_FRACTION, OVERALL_FRACTION
from cp_frames._gate.rules import parse_rule
from cp_frames._gate.sequential_tests import apply_sequential_tests

DAYS, GROUPS, HOLDOUT_ROWS, FALSE_ALARM = 365, 10, 1_000, 0.01
RANK = 901
CHANGE_DAY = 30
START = date(2025, 1, 1)
_GROUP_SIGNIFICANCE = FALSE_ALARM * GROUP_FRACTION / GROUPS
_YEARS_PER_BATCH = 100


def simulate_monitor(years=1_000, row_level_years=100, peer_streams=10):
    random = np.random.default_rng(0)
    _print_count_simulations(random, years)
    _print_rolling_false_alarms(random, row_level_years)
    _print_drift_rates(random, row_level_years)
    _print_peer_comparison(random, peer_streams)


def _find_alarms(misses, rows_per_day, significance, *, interval=DAYS, pooled_groups=1):
    """Whether the tests reject, for series × days of `misses`, recalibrated each `interval`."""
    series, day = np.indices(misses.shape).reshape(2, -1)
    row_count = rows_per_day * pooled_groups
    rows = pl.DataFrame(
        {"cp_series": series, "day": day, "covered": row_count - misses.ravel()}
    ).with_columns(
        **dict.fromkeys(("n_rows", "n_checked"), row_count),
        **dict.fromkeys(("cp_valid_from", "cp_restarted"), pl.col("day") // interval),
        alpha=ALPHA,
        design_effect=1.0,
        cp_mean=RANK / (HOLDOUT_ROWS + 1),
        cp_spread=1 / (HOLDOUT_ROWS + 2) / pooled_groups,
    )
    tested = apply_sequential_tests(parse_rule(), rows, "day", pl.lit(significance))
    return tested["cp_rejection"].is_not_null().to_numpy().reshape(misses.shape)


def _draw_miss_rates(random, series_count, interval=DAYS):
    """Each calibration's true miss rate, as series × days."""
    shape = (series_count, -(-DAYS // interval))
    return random.beta(HOLDOUT_ROWS + 1 - RANK, RANK, shape)[:, np.arange(DAYS) // interval]


def _count_false_alarms(random, years, rows_per_day, interval):
    misses = random.binomial(rows_per_day, _draw_miss_rates(random, years * GROUPS, interval))
    find_alarms = partial(_find_alarms, rows_per_day=rows_per_day, interval=interval)
    groups = find_alarms(misses, significance=_GROUP_SIGNIFICANCE)
    overall = find_alarms(
        misses.reshape(years, GROUPS, DAYS).sum(axis=1),
        significance=FALSE_ALARM * OVERALL_FRACTION,
        pooled_groups=GROUPS,
    )
    return np.count_nonzero(groups.reshape(years, -1).any(axis=1) | overall.any(axis=1))


def _compute_delays(alarms, change_index):
    """The periods from the change through the first alarm after it; +inf without one."""
    after = alarms[:, change_index:]
    return np.where(after.any(axis=1), after.argmax(axis=1) + 1, np.inf)


def _format_median(delays):
    median = np.median(delays)
    return f"{median:,g}" if np.isfinite(median) else "never"


def _print_count_simulations(random, years):
    print_header(
        f"The monitor on {GROUPS} groups, over {years:,} simulated years",
        "rows a day in each group",
        "years with a false alarm",
        "the same, recalibrated every 30 days",
        "median days to detect 80%",
        "to detect 85%",
    )
    batches = np.diff([*range(0, years, _YEARS_PER_BATCH), years])
    for rows_per_day in (20, 100, 1_000):
        false_alarms = [
            sum(_count_false_alarms(random, size, rows_per_day, interval) for size in batches)
            for interval in (DAYS, 30)
        ]
        delays = []
        for miss_rate in (0.2, 0.15):
            rates = _draw_miss_rates(random, years)
            rates[:, CHANGE_DAY:] = miss_rate
            misses = random.binomial(rows_per_day, rates)
            alarms = _find_alarms(misses, rows_per_day, _GROUP_SIGNIFICANCE)
            delays.append(_format_median(_compute_delays(alarms, CHANGE_DAY)))
        print_row(f"{rows_per_day:,}", *(f"{n / years:.1%}" for n in false_alarms), *delays)


def _make_stream(random, groups, days, rows_per_day, shift=0.0):
    """Rows of label 1 whose score is continuous. `shift` applies from `CHANGE_DAY`."""
    day, group, _ = np.indices((days, groups, rows_per_day)).reshape(3, -1)
    logits = random.normal(shift * (day >= CHANGE_DAY))
    return pl.DataFrame({"g": group, "p": 0.5 + 0.5 / (1 + np.exp(-logits))}).with_columns(
        y=1, day=pl.lit(START) + pl.duration(days=pl.Series(day))
    )


def _calibrate_stream(rows, **options):
    return cp.calibrate(rows, "y", "p", classes=[0, 1], by="g", **options)


def _print_rolling_false_alarms(random, years):
    """Each threshold depends on the earlier rows, so these years run through the public calls."""
    print_header(
        f"A rolling history (window=30) at 20 rows a day, over {years:,} simulated years",
        "learning_rate",
        "years with a false alarm",
    )
    for learning_rate in (0, 0.1):
        alarm_count = 0
        for _ in range(years):
            rows = _make_stream(random, GROUPS, DAYS, 20)
            history = _calibrate_stream(rows, time="day", window=30, learning_rate=learning_rate)
            alarm_count += "fail" in cp.monitor_coverage(cp.sets(rows, history), history)["status"]
        print_row(str(learning_rate), f"{alarm_count} of {years}")


def _print_drift_rates(random, years):
    print_header(
        f"Drift in {GROUPS} groups at 100 rows a day, over {years:,} simulated years",
        "shift in standard deviations",
        "years with drift",
        "median rows to detect it in a group",
    )
    for shift, days, runs in ((0, DAYS, years), (0.3, 90, years // 5), (1, 90, years // 5)):
        alarms = []
        for _ in range(runs):
            calibration = _calibrate_stream(_make_stream(random, GROUPS, 1, HOLDOUT_ROWS))
            rows = _make_stream(random, GROUPS, days, 100, shift)
            status = cp.detect_drift(rows, calibration, time="day")["status"]
            alarms.append((status == "drift").to_numpy().reshape(GROUPS, days))
        delays = 100 * _compute_delays(np.concatenate(alarms), CHANGE_DAY)
        print_row(
            str(shift),
            f"{np.any(alarms, axis=(1, 2)).sum()} of {runs}",
            _format_median(delays) if shift else "",
        )


def _run_cp_frames(holdout, scores):
    misses = (scores > np.sort(holdout)[RANK - 1]).sum(axis=1)
    days, row_index = np.indices(scores.shape).reshape(2, -1)
    calibration = cp.calibrate(
        pl.DataFrame({"p": 1 - holdout / 2, "y": 1}), "y", "p", classes=[0, 1]
    )
    rows = pl.DataFrame({"y": (row_index >= misses[days]).astype(np.int64)}).with_columns(
        prediction_set=pl.lit([1]), day=pl.lit(START) + pl.duration(days=pl.Series(days))
    )
    report = cp.monitor_coverage(rows, calibration, time="day", false_alarm=FALSE_ALARM / GROUPS)
    return (report.filter(scope="group")["status"] == "fail").to_numpy()


def _run_mapie(holdout, scores):
    """One update with all rows gives the bound after each. The threshold is the target's."""
    is_covered = (scores <= np.sort(holdout)[RANK - 1]).ravel().astype(int)
    monitor = RiskMonitoring("accuracy", FALSE_ALARM / GROUPS, threshold=ALPHA, warn=False)
    bounds = monitor.update(np.ones_like(is_covered), is_covered)
    lower_bounds = bounds.online_risk_lower_bound_sequence_history.reshape(scores.shape)
    return lower_bounds[:, -1] > ALPHA


def _run_crepes(holdout, scores):
    p_values = semi_online_p_values(np.concatenate([holdout, scores.ravel()]), seed=0)
    index = SimpleJumper().apply(p_values[len(holdout) :], c=GROUPS / FALSE_ALARM)
    return np.arange(len(scores)) >= index // scores.shape[1]


def _print_peer_comparison(random, stream_count):
    days = 90
    print_header(
        f"One group for {days} days at 100 rows a day, in {stream_count} streams",
        "monitor",
        "streams with a false alarm",
        "median days to detect 80%",
        "to detect 85%",
        "ms for a stream",
    )
    scenarios = []
    for coverage in (1 - ALPHA, 0.8, 0.85):
        scores = random.random((stream_count, days, 100))
        # This power of a uniform score is below the 90% quantile with probability `coverage`.
        scores[:, CHANGE_DAY:] **= np.log(1 - ALPHA) / np.log(coverage)
        scenarios.append((random.random((stream_count, HOLDOUT_ROWS)), scores))
    monitors = {
        "`monitor_coverage`": _run_cp_frames,
        "MAPIE `RiskMonitoring`": _run_mapie,
        "crepes `SimpleJumper`": _run_crepes,
    }
    for name, run in monitors.items():
        start = time.perf_counter()
        correct, *shifted = (
            np.array(list(map(run, *scenario, strict=True))) for scenario in scenarios
        )
        milliseconds = 1000 * (time.perf_counter() - start) / len(scenarios) / stream_count
        delays = (_format_median(_compute_delays(alarms, CHANGE_DAY)) for alarms in shifted)
        print_row(name, f"{correct.any(axis=1).sum()} of {stream_count}", *delays, milliseconds)


def _measure_mapie_loop(rows, groups, days, group_count, window):
    """Milliseconds to conformalize each window of each group, extrapolated from two groups."""
    start = time.perf_counter()
    for group in range(2):
        p, y, group_days = (values[groups == group] for values in (rows.p, rows.y, days))
        for day in range(1, DAYS + 1):
            window_rows = slice(*group_days.searchsorted([day - window, day]))
            fit_mapie(p[window_rows], y[window_rows], "lac").predict_set(p[:1])
    return 1000 * (time.perf_counter() - start) * group_count / 2


def time_monitoring(row_count=10_000_000, group_count=1_000):
    rows, groups = make_softmax_rows(row_count, 3), make_group_codes(row_count, group_count)
    days, history_groups = np.arange(row_count) * DAYS // row_count, group_count // 10
    frame = rows.array.with_columns(g=groups, day=pl.lit(START) + pl.duration(days=pl.Series(days)))
    calibrate = partial(cp.calibrate, **rows.as_array, by="g")
    print_header(
        f"Monitoring {row_count:,} rows over {DAYS} days", "work", "ms", "against", "ms", "ratio"
    )

    def print_comparison(work, call, baseline, baseline_milliseconds):
        milliseconds = measure_milliseconds(call)
        ratio = milliseconds / baseline_milliseconds
        verdict = (
            f"{format_ratio(ratio)} the time" if ratio > 1 else f"{format_ratio(1 / ratio)} faster"
        )
        print_row(work, milliseconds, baseline, baseline_milliseconds, verdict)

    holdout = make_softmax_rows(row_count // 10, 3, seed=1).array
    holdout = holdout.with_columns(g=pl.int_range(pl.len()) % group_count)
    calibration = calibrate(holdout)
    scored = cp.sets(frame, calibration)
    print_comparison(
        f"`monitor_coverage`, {group_count:,} groups",
        partial(cp.monitor_coverage, scored, calibration, time="day"),
        "`check` by day",
        measure_milliseconds(partial(cp.check, scored, calibration, time="day")),
    )
    del scored
    frame, holdout = (table.with_columns(pl.col("g") // 10) for table in (frame, holdout))
    build_history = partial(calibrate, frame, time="day", window=30)
    print_comparison(
        f"a history of {history_groups:,} groups, window 30",
        build_history,
        "a loop of MAPIE, extrapolated from 2 groups",
        _measure_mapie_loop(rows, groups // 10, days, history_groups, 30),
    )
    print_comparison(
        "`sets` under that history",
        partial(cp.sets, frame, build_history()),
        "one calibration",
        measure_milliseconds(partial(cp.sets, frame, calibrate(holdout))),
    )
    _print_memory(frame)


def _print_memory(frame):
    print_header("A history from a Parquet file", "work", "time, peak memory")
    calibrate = (
        "rows.cp.calibrate('y', 'p', classes=range(3), by='g', time='day', window={})"
        ".collect().write_parquet('cal.parquet')"
    )
    jobs = {f"`calibrate`, window {window}": calibrate.format(window) for window in (120, 7, 30)}
    jobs["`sets`"] = "rows.cp.sets(pl.read_parquet('cal.parquet')).sink_parquet('out.parquet')"
    with tempfile.TemporaryDirectory() as directory:
        frame.write_parquet(Path(directory) / "rows.parquet", row_group_size=250_000)
        for name, job in jobs.items():
            print_row(name, describe_process(directory, make_python_arguments(job)))
