"""Properties of the query plans of LazyFrames."""

import subprocess
import sys
from itertools import pairwise

import polars as pl
import pytest
from polars.io.plugins import register_io_source
from samples import ABC, make_scored_rows, make_synthetic_rows

import cp_frames as cp

ROWS = make_synthetic_rows(300)
CALIBRATION = cp.calibrate(
    make_synthetic_rows(300, seed=1), "label", ABC, by="region", method="aps"
)
SCORED = cp.sets(ROWS, CALIBRATION)


def make_recording_source(frame):
    """A LazyFrame, and the list of the (columns, predicate) requests to it."""
    requests = []

    def read_batches(columns, predicate, n_rows, batch_size):
        requests.append((columns, predicate))
        rows = frame if predicate is None else frame.filter(predicate)
        yield rows.select(columns or frame.columns)

    return register_io_source(read_batches, schema=frame.schema), requests


@pytest.mark.parametrize(
    "call",
    [
        lambda rows: rows.cp.scores("label", ABC, method="raps"),
        lambda rows: rows.cp.calibrate("label", ABC, by="region", method="raps", per_class=True),
        lambda rows: rows.cp.calibration_scores("label", ABC, by="region"),
        lambda rows: rows.cp.sets(CALIBRATION.lazy(), name="again"),
        lambda rows: rows.cp.p_values(ROWS.cp.calibration_scores("label", ABC)),
        lambda rows: rows.cp.coverage(CALIBRATION),
        lambda rows: rows.cp.check(CALIBRATION),
        lambda rows: rows.cp.assert_coverage(CALIBRATION),
    ],
)
def test_source_is_not_read_until_collect(call):
    rows, requests = make_recording_source(SCORED)
    plan = call(rows)
    plan.collect_schema()
    assert requests == []
    assert plan.collect().equals(call(SCORED))
    assert plan.collect(engine="in-memory").equals(call(SCORED))


@pytest.mark.parametrize("output", ["list", "mask"])
def test_filters_and_projections_pass_through_sets(output):
    rows, requests = make_recording_source(ROWS)
    plan = rows.cp.sets(CALIBRATION, output=output).filter(pl.col("id") < 5).select("^pred.*$")
    expected = ROWS.cp.sets(CALIBRATION, output=output).filter(pl.col("id") < 5).select("^pred.*$")
    assert plan.collect().equals(expected)
    ((columns, predicate),) = requests
    assert set(columns) == {*ABC, "region", "id"}
    assert predicate.meta.root_names() == ["id"]


def test_sets_stream(tmp_path):
    ROWS.write_parquet(tmp_path / "rows.parquet", row_group_size=50)
    plan = pl.scan_parquet(tmp_path / "rows.parquet").cp.sets(CALIBRATION)
    graph = plan.show_graph(plan_stage="physical", engine="streaming", raw_output=True)
    assert "in-memory-map" not in graph
    assert "columnar-function" not in graph
    plan.sink_parquet(tmp_path / "scored.parquet")
    assert pl.read_parquet(tmp_path / "scored.parquet").equals(SCORED)


def test_filter_after_scores_does_not_change_draws():
    eager = ROWS.cp.scores("label", ABC, method="raps")
    plan = ROWS.lazy().cp.scores("label", ABC, method="raps")
    assert plan.filter(region="north").collect().equals(eager.filter(region="north"))
    assert plan.slice(100, 5).collect().equals(eager.slice(100, 5))


def test_filter_after_calibrate_or_check_does_not_change_their_rows():
    calibration = ROWS.lazy().cp.calibrate("label", ABC, by="region", method="aps")
    report = SCORED.lazy().cp.check(CALIBRATION)
    for plan in (calibration, report):
        assert plan.filter(region="south").collect().equals(plan.collect().filter(region="south"))


@pytest.mark.parametrize(
    "options",
    [
        {"method": "lac", "by": "region", "per_class": True},
        {"method": "aps", "alpha": [0.1, 0.2]},
        {"method": "raps", "id": "id"},
        {"method": "top_k", "ties": "break"},
        {"method": "margin", "weight": "weight"},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "layout_options", [{"probs": ABC}, {"probs": "p", "classes": ABC}], ids=str
)
def test_calibrate_passes_the_rows_to_one_python_kernel(options, layout_options):
    rows = ROWS.with_columns(p=pl.concat_arr(ABC)).lazy()
    top, *below = rows.cp.calibrate("label", **layout_options, **options).explain().splitlines()
    # The top node finishes the aggregated table. The screening of groups starts from no rows.
    assert "PYTHON" in top
    callbacks = {
        line.strip()
        for line, source in pairwise(below)
        if "python" in line.lower() and "cp_start" not in source
    }
    assert [callback.endswith('.alias("_cp_features")]') for callback in callbacks] == [True]


@pytest.mark.parametrize("options", [{}, {"by": "region"}, {"unit": "id"}], ids=str)
def test_calibrate_reads_the_probabilities_once(options):
    rows, requests = make_recording_source(ROWS)
    rows.cp.calibrate("label", ABC, **options).collect()
    assert sum("a" in columns for columns, _ in requests) == 1


FAILING = make_scored_rows({"north": (900, 1000), "south": (500, 1000)})


@pytest.mark.parametrize(
    "add_operation",
    [
        lambda rows: rows,
        lambda rows: rows.head(1),
        lambda rows: rows.tail(1),
        lambda rows: rows.filter(region="north"),
        lambda rows: rows.filter(region="nowhere"),
        lambda rows: rows.select(pl.len()),
        lambda rows: rows.select("region"),
        lambda rows: rows.group_by("region").len(),
        lambda rows: rows.select(pl.col("region").first()),
        lambda rows: FAILING.lazy().join(rows, on="region", how="semi"),
    ],
)
@pytest.mark.parametrize("mode", ["streaming", "in-memory"])
def test_lazy_assertion_survives_query_optimization(add_operation, mode):
    plan = add_operation(FAILING.lazy().cp.assert_coverage(label="label", alpha=0.1, by="region"))
    with pytest.raises(cp.CoverageError, match="region='south'"):
        plan.collect(engine=mode)


def test_lazy_assertion_fails_on_an_empty_file(tmp_path):
    FAILING.clear().write_parquet(tmp_path / "empty.parquet")
    plan = pl.scan_parquet(tmp_path / "empty.parquet").cp.assert_coverage(label="label", alpha=0.1)
    with pytest.raises(cp.CoverageError):
        plan.collect()
    with pytest.raises(cp.CoverageError):
        plan.select(pl.len()).collect()


def test_failed_lazy_assertion_writes_no_row_to_sink(tmp_path):
    plan, path = FAILING.lazy().cp.assert_coverage(label="label", alpha=0.1), tmp_path / "out.jsonl"
    with pytest.raises(cp.CoverageError):
        plan.sink_ndjson(path)
    assert not path.exists() or path.read_text() == ""


def test_lazy_assertion_checks_again_at_each_collect(tmp_path):
    path = tmp_path / "scored.parquet"
    FAILING.filter(region="north").write_parquet(path)
    plan = pl.scan_parquet(path).cp.assert_coverage(label="label", alpha=0.1)
    assert plan.collect().height == 1000
    FAILING.filter(region="south").write_parquet(path)
    with pytest.raises(cp.CoverageError):
        plan.collect()


def test_import_loads_only_polars_and_numpy():
    script = """
import sys, numpy, polars
before = set(sys.modules)
import cp_frames
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(loaded) - {"numpy", "polars"} == {"cp_frames"}
