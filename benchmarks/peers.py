"""Calibrate + sets beside MAPIE and crepes."""

import secrets
from functools import partial

import numpy as np
import polars as pl

import cp_frames as cp
from benchmarks.chart import draw_speed_ups
from benchmarks.libraries import (
    Database,
    fit_mapie,
    measure_mapie_agreement,
    run_crepes,
    run_mapie,
    run_polars,
    validate_agreement,
)
from benchmarks.timing import (
    compute_geometric_mean,
    format_ratio,
    measure_milliseconds,
    print_header,
    print_row,
)
from benchmarks.workloads import (
    ALPHA,
    METHODS,
    SHAPES,
    Rows,
    make_group_codes,
    make_softmax_rows,
    make_vote_rows,
)


def benchmark_grid(chart=None):
    """Four methods on three shapes, from an Array column, from wide columns and in SQL."""
    table = _benchmark_shapes("Calibrate + sets (ms)", SHAPES, seed=0)
    print_header("Floors (ms)", "rows × classes", "NumPy reads each value", "DuckDB checks twice")
    for shape in SHAPES:
        rows = make_softmax_rows(*shape)
        checks = measure_milliseconds(partial(Database(rows.array).check_twice, shape[1]))
        print_row(rows.shape, measure_milliseconds(rows.p.max), checks)
    if chart:
        draw_speed_ups(table, chart)


def benchmark_shapes(seed=None):
    """The grid's work on shapes that nothing was tuned to: few, more and many classes."""
    seed = secrets.randbelow(10**6) if seed is None else seed
    random, shapes = np.random.default_rng(seed), []
    for class_range in ((3, 20), (20, 200), (200, 1_500)):
        class_count = round(np.exp(random.uniform(*np.log(class_range))))
        shapes.append((int(random.integers(4 * 10**6, 12 * 10**6)) // class_count, class_count))
    _benchmark_shapes(f"Calibrate + sets on the shapes of `--seed {seed}` (ms)", shapes, seed)


def _benchmark_shapes(title, shapes, seed):
    print_header(
        title,
        *("rows × classes", "method", "MAPIE", "Array", "", "MAPIE, wide", "wide", ""),
        *("SQL", "", "sets equal"),
    )
    results = []
    for shape in shapes:
        rows = make_softmax_rows(*shape, seed=seed)
        database = Database(rows.array)
        for method in METHODS:
            results += _benchmark_method(rows, database, method)
    table = pl.DataFrame(results)
    print()
    for (interface,), interface_rows in table.group_by("interface", maintain_order=True):
        ratios = interface_rows["speed_up"]
        mean, minimum = format_ratio(compute_geometric_mean(ratios)), format_ratio(ratios.min())
        print(f"- {interface}: {mean} as a geometric mean, and at least {minimum}")
    return table


def _benchmark_method(rows, database, method):
    def run_array():
        return run_polars(rows.array, **rows.as_array, method=method)

    def run_wide():
        return run_polars(rows.wide, label="y", probs=rows.names, alpha=ALPHA, method=method)

    def run_sql():
        database.calibrate_and_sets(len(rows.names), method)

    def run_mapie_wide():
        model = fit_mapie(rows.wide.select(rows.names).to_numpy(), rows.y, method)
        return model.predict_set(rows.wide.select(rows.names).to_numpy())

    agreement = measure_mapie_agreement(rows, method)
    run_sql()
    if not (run_array().equals(run_wide()) and run_array().equals(database.sets())):
        raise SystemExit(f"{method} on {rows.shape}: our interfaces disagree.")
    mapie_time = measure_milliseconds(lambda: run_mapie(rows.p, rows.y, method))
    mapie_wide_time = measure_milliseconds(run_mapie_wide)
    our_time = [measure_milliseconds(call) for call in (run_array, run_wide, run_sql)]
    ratios = [mapie_time / our_time[0], mapie_wide_time / our_time[1], mapie_time / our_time[2]]
    print_row(
        *(rows.shape, method, mapie_time, our_time[0], format_ratio(ratios[0])),
        *(
            mapie_wide_time,
            our_time[1],
            format_ratio(ratios[1]),
            our_time[2],
            format_ratio(ratios[2]),
            f"{agreement:.2%}",
        ),
    )
    return [
        {"interface": name, "shape": rows.shape, "method": method, "speed_up": ratio}
        for name, ratio in zip(("Array column", "Wide columns", "DuckDB SQL"), ratios, strict=True)
    ]


def benchmark_groups():
    """1,000 groups, against one MAPIE object for each."""
    rows = make_softmax_rows(*SHAPES[0])
    codes = make_group_codes(len(rows.y), 1_000)
    frame = rows.array.with_columns(g=codes)
    database = Database(frame)

    def run_mapie_by_group(method):
        mask = np.empty(rows.p.shape, bool)
        order = np.argsort(codes, kind="stable")
        for members in np.split(order, np.bincount(codes).cumsum()[:-1]):
            mask[members] = run_mapie(rows.p[members], rows.y[members], method)
        return mask

    def run_by_group(method):
        return run_polars(frame, **rows.as_array, method=method, by="g")

    def run_sql(method):
        database.calibrate_and_sets(7, method, shared_arguments=", group_by := 'g'")

    validate_agreement(run_by_group("lac"), run_mapie_by_group("lac"), "groups")
    print_header(f"{rows.shape} in 1,000 groups (ms)", "method", "MAPIE", "Polars", "", "SQL", "")
    for method in ("lac", "aps"):
        mapie_time, our_time, in_sql = (
            measure_milliseconds(lambda f=f, m=method: f(m))
            for f in (run_mapie_by_group, run_by_group, run_sql)
        )
        print_row(
            method,
            mapie_time,
            our_time,
            format_ratio(mapie_time / our_time),
            in_sql,
            format_ratio(mapie_time / in_sql),
        )


def benchmark_small():
    """Inputs so small that a query's fixed cost dominates."""
    rows = make_softmax_rows(1_000, 7)
    validate_agreement(
        run_polars(rows.array, **rows.as_array), run_crepes(rows.p, rows.y), "crepes"
    )
    model, calibration = (
        fit_mapie(rows.p, rows.y, "lac"),
        cp.calibrate(rows.array, **rows.as_array),
    )
    database, single_row = Database(rows.array), rows.array.head(1)
    print_header("Small inputs, LAC (ms)", "work", "MAPIE", "crepes", "Polars", "SQL")
    print_row(
        f"calibrate + sets, {rows.shape}",
        measure_milliseconds(lambda: run_mapie(rows.p, rows.y, "lac")),
        measure_milliseconds(lambda: run_crepes(rows.p, rows.y)),
        measure_milliseconds(lambda: run_polars(rows.array, **rows.as_array)),
        measure_milliseconds(lambda: database.calibrate_and_sets(7)),
    )
    database.run("one", "FROM holdout LIMIT 1")
    print_row(
        "sets, one row",
        measure_milliseconds(lambda: model.predict_set(rows.p[:1])),
        "",
        measure_milliseconds(lambda: cp.sets(single_row, calibration)),
        measure_milliseconds(lambda: database.run("result", "FROM cp_sets('one', 'cal', 'p')")),
    )
    print_header("One row (µs)", "method", "MAPIE", "`Predictor`", "", "with a group", "")
    grouped, row = rows.array.with_columns(g=make_group_codes(1_000, 4)), rows.p[0].tolist()
    for method in ("lac", "aps"):
        pooled, by_group = (
            cp.Predictor(cp.calibrate(grouped, **rows.as_array, method=method, by=by))
            for by in (None, "g")
        )
        mapie_time, *our_times = (
            1000 * measure_milliseconds(call)
            for call in (
                partial(fit_mapie(rows.p, rows.y, method).predict_set, rows.p[:1]),
                partial(pooled.predict_sets, row),
                partial(by_group.predict_sets, row, group={"g": 1}),
            )
        )
        pairs = [(time, format_ratio(mapie_time / time)) for time in our_times]
        print_row(method, mapie_time, *pairs[0], *pairs[1])


def benchmark_other_inputs():
    """Shapes, types and distributions outside the main grid: our time, and MAPIE's over ours."""
    print_header("Other inputs (ms, and speed-up over MAPIE)", "input", "lac", "aps", "top_k")
    usual = make_softmax_rows(300_000, 17)
    _benchmark_input("2 classes", make_softmax_rows(1_000_000, 2))
    _benchmark_input("17 classes", usual)
    _benchmark_input("5,000 classes", make_softmax_rows(10_000, 5_000))
    _benchmark_input("Float32", Rows(usual.p.astype(np.float32), usual.y))
    names = pl.Series([f"variety number {index}" for index in range(17)])
    _benchmark_input(
        "text labels", usual, usual.array.with_columns(y=names.gather(usual.y)), classes=names
    )
    _benchmark_input("List column", usual, usual.array.with_columns(pl.col("p").arr.to_list()))
    _benchmark_input("flat", make_softmax_rows(100_000, 100, sharpness=0.1))
    _benchmark_input("votes of 100 trees", make_vote_rows(100_000, 100, votes=100))
    _benchmark_input("one-hot", make_vote_rows(100_000, 100, votes=1))


def _benchmark_input(name, rows, frame=None, **options):
    frame, options = rows.array if frame is None else frame, rows.as_array | options
    fields = []
    for method in ("lac", "aps", "top_k"):
        our_time = measure_milliseconds(lambda m=method: run_polars(frame, **options, method=m))
        if method != "lac" and len(rows.names) == 2:
            fields.append(f"{our_time:.0f} (MAPIE refuses)")
            continue
        mapie_time = measure_milliseconds(lambda m=method: run_mapie(rows.p, rows.y, m))
        fields.append(f"{our_time:.0f} ({format_ratio(mapie_time / our_time)})")
    print_row(f"{name}, {rows.shape}", *fields)
