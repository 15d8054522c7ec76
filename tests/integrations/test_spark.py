"""The Spark calls against the Polars calls, on a cluster of two executor processes."""

import datetime as dt
import os
import re
import shutil
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from adapter_cases import expect_input_error
from polars.testing import assert_frame_equal

import cp_frames as cp

pytest.importorskip("pyspark", reason="needs the 'spark' extra")
if not (shutil.which("java") or os.environ.get("JAVA_HOME")):
    pytest.skip("Spark needs Java 17 or later, which is not installed", allow_module_level=True)

import pyspark
from pyspark.ml.functions import array_to_vector
from pyspark.sql import SparkSession
from pyspark.sql import functions as sf

from cp_frames._calibration.fingerprints import FINGERPRINT_COUNT
from cp_frames._gate.counts import SAMPLE_ROWS
from cp_frames.integrations import spark as cps
from cp_frames.integrations.spark import _order_statistics, _table_building, _tables

pytestmark = [
    pytest.mark.filterwarnings("ignore::cp_frames.CalibrationWarning"),
    pytest.mark.filterwarnings("ignore:PySpark does not yet fully support pandas"),
    pytest.mark.xdist_group("spark"),
]

CLASSES = ["cat", "dog", "lion", "owl"]


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    # Workers write their logs under SPARK_HOME, and the JVM keeps the directory that it starts in.
    home = tmp_path_factory.mktemp("spark")
    for name in ("bin", "jars", "python"):
        (home / name).symlink_to(Path(pyspark.__file__).parent / name)
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "OFF",
        "spark.task.maxFailures": "1",
        "spark.locality.wait": "0",
        "spark.scheduler.minRegisteredResourcesRatio": "1",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.session.timeZone": "America/New_York",
        # Short jobs never repay the optimising compiler.
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",
        "spark.executor.extraJavaOptions": "-XX:TieredStopAtLevel=1",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        patch.setenv("SPARK_HOME", str(home))
        builder = SparkSession.builder.master("local-cluster[2,1,1024]")
        session = builder.config(map=settings).getOrCreate()
    yield session
    session.stop()


def make_rows(count, seed=0, decimals=None):
    random = np.random.default_rng(seed)
    p = random.dirichlet(np.full(len(CLASSES), 0.4), count)
    label = (p.cumsum(axis=1) < random.random((count, 1))).sum(axis=1).clip(max=len(CLASSES) - 1)
    regions = pl.Series(["north", "south", None, "tiny"])
    return pl.DataFrame(p if decimals is None else p.round(decimals), CLASSES).with_columns(
        id=pl.int_range(count),
        label=pl.Series(CLASSES).gather(label),
        region=regions.gather(np.where(np.arange(count) < 3, 3, random.integers(0, 3, count))),
        u=random.random(count),
    )


ROWS, NEW = make_rows(3_000), make_rows(2_000, seed=1)
BY_REGION = cp.calibrate(ROWS.filter(pl.col("id") > 2), "label", CLASSES, by="region")


@pytest.fixture(scope="module")
def to_spark(spark):
    """A Polars frame as a Spark one, in a partition for each executor."""
    return lambda rows: spark.createDataFrame(rows.to_arrow()).repartition(2)


def collect_sorted(frame):
    return pl.DataFrame(frame.toArrow()).sort("id")


def assert_tables_equal(actual, expected):
    assert_frame_equal(actual, expected, check_exact=True)


def assert_reports_equal(actual, expected):
    # Sums of floats over a report row's strata depend on the order of those strata.
    assert_frame_equal(actual, expected, rel_tol=1e-9, abs_tol=1e-12)


def test_the_cluster_has_two_executor_processes(spark):
    def get_executor_pid(batches):
        yield pl.DataFrame({"pid": [os.getppid()]}).to_arrow().to_batches()[0]

    workers = spark.range(2, numPartitions=2).mapInArrow(get_executor_pid, "pid long", barrier=True)
    assert len(set(workers.collect())) == 2


@pytest.mark.parametrize(
    "options", [{}, {"by": "region", "per_class": True, "alpha": [0.1, 0.3]}], ids=str
)
def test_design_effects_and_large_ids_match_polars(to_spark, options):
    rows = ROWS[np.arange(3_000) // 3].with_columns(
        pl.col(CLASSES).cast(pl.Float32), patient="id", id=pl.int_range(3_000) * 2**33
    )
    options = options | {"unit": "patient", "method": "aps", "id": "id"}
    expected = cp.calibrate(rows, "label", CLASSES, **options)
    assert expected["cp_design_effect"].max() > 1.5
    assert_tables_equal(cps.calibrate(to_spark(rows), "label", CLASSES, **options), expected)


def test_a_wrong_class_order_is_rejected(to_spark):
    with expect_input_error("worse_than_chance"):
        cps.calibrate(to_spark(ROWS), "label", CLASSES, classes=CLASSES[::-1])


@pytest.mark.parametrize(
    "options",
    [
        {"method": "aps", "id": "id", "seed": 7, "by": "region", "per_class": True},
        {"method": "raps", "id": "id", "alpha": [0.02, 0.2], "by": "region"},
        {"method": "saps", "id": "id", "u": "u", "per_class": "max", "delta": 0.1},
        {"method": "top_k", "ties": "break", "alpha": [0.05, 0.5]},
        {"method": "naive", "alpha": [0.1, 0.3]},
    ],
    ids=lambda options: options["method"],
)
def test_the_calibration_equals_that_of_polars(to_spark, options):
    actual = cps.calibrate(to_spark(ROWS), "label", CLASSES, **options)
    assert_tables_equal(actual, cp.calibrate(ROWS, "label", CLASSES, **options))


def test_groups_of_unusual_types(spark):
    rows = spark.range(600).selectExpr(
        "id % 3 = 0 as y",
        "float(id * 7919 % 1009 / 1009) as p",
        "array(double('nan'), -0.0d, 0.0d, null)[int(id % 4)] as number",
        "collate(if(id % 5 = 0, 'a', 'A'), 'UTF8_LCASE') as text",
        "timestamp_seconds(0) as moment",
        "null as nothing",
    )
    by, same = rows.columns[2:], pl.DataFrame(rows.toArrow())
    calibration = cps.calibrate(rows, "y", "p", by=by)
    assert_tables_equal(calibration, cp.calibrate(same, "y", "p", by=by))
    assert_reports_equal(
        cps.coverage(cps.sets(rows, calibration), calibration),
        cp.coverage(cp.sets(same, calibration), calibration),
    )


def test_several_rounds_find_negative_and_tied_scores(to_spark, monkeypatch):
    monkeypatch.setattr(_order_statistics, "_BUCKET_BITS", 6)
    monkeypatch.setattr(_order_statistics, "_RANGES_PER_ROUND", 12)
    rows = pl.concat([make_rows(3_000, decimals=2), ROWS])
    options = {"method": "margin", "alpha": [0.001, 0.1, 0.5, 0.9], "by": "region"}
    with pytest.warns(cp.CalibrationWarning, match="region='tiny'"):
        actual = cps.calibrate(to_spark(rows), "label", CLASSES, **options)
    assert_tables_equal(actual, cp.calibrate(rows, "label", CLASSES, **options))
    assert actual["threshold"].min() < 0 < actual["threshold"].median()


def test_rows_that_change_between_rounds_are_rejected(spark, monkeypatch):
    monkeypatch.setattr(_table_building, "persist_frame", nullcontext)  # As if the cache were lost.
    rows = spark.range(10_000).selectExpr("id % 2 as y", "id % 20 as g", "id / 1e4 as p")
    nondeterministic = rows.where("double(reflect('java.lang.Math', 'random')) < 0.5")
    with expect_input_error("nondeterministic_rows"):
        cps.calibrate(nondeterministic, "y", "p", by="g")


def test_the_driver_receives_only_aggregates_and_a_sample(spark, monkeypatch):
    p = (sf.col("id") * 7_919 % 100_003) / 100_003
    rows = spark.range(100_000, numPartitions=3).withColumns({"p": p, "y": sf.col("id") % 2})
    expected = cp.calibrate(collect_sorted(rows), "y", "p")
    heights, to_arrow = [], type(rows).toArrow

    def record_row_count(frame):
        table = to_arrow(frame)
        heights.append(len(table))
        return table

    monkeypatch.setattr(type(rows), "toArrow", record_row_count)
    calibration = cps.calibrate(rows, "y", "p")
    scored = cps.sets(rows, calibration)
    assert cps.assert_coverage(scored, calibration) is scored
    assert_tables_equal(calibration, expected)
    # Besides a row for each order statistic: the fingerprints, and the gate's sample.
    assert [height for height in heights if height > 4] == [FINGERPRINT_COUNT, SAMPLE_ROWS]
    assert not spark.sparkContext._jsc.getPersistentRDDs()


def test_grouping_by_an_id_is_rejected_before_the_strata_are_collected(to_spark, monkeypatch):
    monkeypatch.setattr(_tables, "_MAX_UNCHECKED_STRATA", 2)
    scored = cp.sets(NEW, BY_REGION)
    with expect_input_error("nearly_unique_groups", by=["id"], row_count=2_000) as caught:
        cps.calibrate(to_spark(scored), "label", CLASSES, by="id")
    assert caught.traceback[-2].name == "collect_strata"
    assert_reports_equal(cps.coverage(to_spark(scored), BY_REGION), cp.coverage(scored, BY_REGION))


APS = {"method": "aps", "id": "id", "by": "region", "alpha": [0.1, 0.3]}


@pytest.mark.parametrize(
    ("calibration_options", "options"),
    [
        (APS, {"include_last_label": "randomized", "id": "id", "non_empty": True}),
        (APS, {"output": "mask", "alpha": 0.3, "probs": cs.by_index(0, 1, 2, 3)}),
        ({"weight": "u"}, {}),
        ({"per_class": "clustered"}, {"name": "u"}),
    ],
    ids=["randomized", "mask", "weighted", "clustered"],
)
def test_sets_equal_those_of_polars(to_spark, calibration_options, options):
    calibration = cp.calibrate(ROWS, "label", CLASSES, **calibration_options)
    actual = cps.sets(to_spark(NEW), calibration, **options)
    assert_tables_equal(collect_sorted(actual), cp.sets(NEW, calibration, **options))


@pytest.mark.parametrize("dtype", [pl.Enum(["0", "1"]), pl.UInt8])
def test_classes_of_a_type_that_spark_lacks(to_spark, dtype):
    label = (pl.col("label") == "cat").cast(pl.Int8).cast(pl.String).cast(dtype)
    calibration = cp.calibrate(ROWS.with_columns(label), "label", "cat", classes=["0", "1"])
    actual = collect_sorted(cps.sets(to_spark(NEW), calibration))["prediction_set"]
    assert actual.to_list() == cp.sets(NEW, calibration)["prediction_set"].to_list()


def test_a_calibration_survives_the_parquet_of_spark(spark, to_spark, tmp_path):
    calibration = cp.calibrate(ROWS, "label", CLASSES, per_class=True, **APS)
    assert calibration["threshold"].is_infinite().any()
    to_spark(calibration).write.parquet(str(tmp_path / "cal"))
    stored = pl.read_parquet(tmp_path / "cal" / "*.parquet")
    assert_tables_equal(stored.sort("alpha", "region", "for_class", nulls_last=True), calibration)
    actual = cps.sets(to_spark(NEW), spark.read.parquet(str(tmp_path / "cal")))
    assert_tables_equal(collect_sorted(actual), cp.sets(NEW, calibration))


def test_vectors_of_spark_ml_and_columns_that_polars_cannot_read(to_spark):
    rows = to_spark(NEW).select(
        "id",
        "label",
        array_to_vector(sf.array(*CLASSES)).alias("probability"),
        sf.expr("interval 1 month as wait"),
        sf.expr("make_interval(1, 2, 3) as span"),
        sf.expr("map('a', id) as tags"),
        sf.expr("parse_json('{}') as extra"),
    )
    packed, options = NEW.with_columns(probability=pl.concat_list(CLASSES)), {"classes": CLASSES}
    assert_tables_equal(
        cps.calibrate(rows, "label", "probability", **options),
        cp.calibrate(packed, "label", "probability", **options),
    )
    holdout = ROWS.with_columns(probability=pl.concat_list(CLASSES))
    calibration = cp.calibrate(holdout, "label", "probability", **options)
    scored = cps.sets(rows, calibration)
    assert scored.schema[:-1] == rows.schema
    expected = cp.sets(packed, calibration)
    assert_reports_equal(cps.check(scored, calibration), cp.check(expected, calibration))
    with expect_input_error("nested_group_column", name="wait"):
        cps.coverage(scored, calibration, by="wait")
    with expect_input_error("unreadable_spark_column", name="probability"):
        cps.coverage(scored.withColumn("probability", sf.col("wait")), calibration)


def test_odd_names_and_an_empty_partition(spark, to_spark):
    names = {"cat": "p.a`t", "dog": "p.D g", "lion": "p.d g", "owl": "p.*", "region": "^r.*`$"}
    classes = {old: names[old][2:] for old in CLASSES}
    rows = ROWS.with_columns(pl.col("label").replace(classes)).rename(names | {"label": "a.b"})
    frame = to_spark(rows.clear()).union(to_spark(rows))
    arguments = ("A.B", cs.starts_with("p."))
    options = {"prefix": "p.", "by": names["region"]}
    calibration = cps.calibrate(frame, *arguments, **options)
    assert_tables_equal(calibration, cp.calibrate(rows, *arguments, **options))
    scored = cps.sets(frame, calibration, name="s.`", output="mask")
    expected = cp.sets(rows, calibration, name="s.`", output="mask")
    assert_tables_equal(collect_sorted(scored), expected)
    assert_reports_equal(
        cps.coverage(scored, calibration, sets="s.`"),
        cp.coverage(expected, calibration, sets="s.`"),
    )


def test_reports_equal_those_of_polars(to_spark):
    start = dt.datetime(2024, 3, 9, tzinfo=dt.UTC)
    scored = cp.sets(NEW, BY_REGION).with_columns(
        pl.when(pl.col("id") % 50 > 0).then(pl.col("label").replace("owl", "yeti")),
        at=start + pl.duration(minutes=pl.col("id") * 2),
        odd=pl.col("id") % 2 == 1,
    )
    options = {"by": "odd", "per_class": True, "time": "at", "rule": "certified", "min_rows": 50}
    report = cps.check(to_spark(scored), BY_REGION, **options)
    assert_reports_equal(report, cp.check(scored, BY_REGION, **options))
    assert report.filter(scope="group")["n_uncalibrated"].sum() == 3
    with pytest.raises(cp.CoverageError, match="Coverage fails in 1 of 1 group"):
        cps.assert_coverage(to_spark(scored), label="label", alpha=0.01)


def test_a_history_is_dated_applied_and_monitored_as_in_polars(spark, to_spark):
    rows = NEW.with_columns(day=pl.date(2025, 3, pl.col("id") % 10 + 1))
    options = {"by": "region", "time": "day", "valid_from": "2025-03-06"}
    latest = cps.calibrate(to_spark(ROWS), "label", CLASSES, **options)
    assert_tables_equal(latest, cp.calibrate(ROWS, "label", CLASSES, **options))
    options["valid_from"] = "2025-03-01"
    history = pl.concat([cp.calibrate(make_rows(300, 2), "label", CLASSES, **options), latest])
    scored, expected = cps.sets(to_spark(rows), history), cp.sets(rows, history)
    assert_tables_equal(collect_sorted(scored), expected)
    previous = cp.monitor_coverage(expected.filter(pl.col("day").dt.day() < 4), history)
    assert_reports_equal(
        cps.monitor_coverage(
            scored.where("day(day) >= 4"),
            history,
            previous=spark.createDataFrame(previous.to_arrow()),
        ),
        cp.monitor_coverage(expected, history),
    )


@pytest.mark.parametrize(
    "options",
    [
        {"prediction": "cat", "method": "signed", "grouping_sets": ["region"], "unit": "patient"},
        {"lower": "low", "upper": "u", "alpha": [0.1, 0.3], "lower_limit": -1},
    ],
    ids=["signed", "cqr"],
)
def test_intervals_equal_those_of_polars(to_spark, options):
    holdout, rows = (
        frame.with_columns(
            y=pl.when(pl.col("id") % 9 > 0).then(pl.col("cat") - pl.col("dog")),
            low=pl.col("owl") - 0.5,
            patient=pl.col("id") // 3,
        )
        for frame in (ROWS, NEW)
    )
    calibration = cps.calibrate_intervals(to_spark(holdout), "y", **options)
    assert_tables_equal(calibration, cp.calibrate_intervals(holdout, "y", **options))
    scored = cps.predict_intervals(to_spark(rows), calibration)
    expected = cp.predict_intervals(rows, calibration)
    assert_tables_equal(collect_sorted(scored), expected)
    assert_reports_equal(cps.check(scored, calibration), cp.check(expected, calibration))


TRUE_LABELS = pl.concat_list(
    pl.when(pl.col(name) > pl.col("u")).then(pl.lit(name)) for name in CLASSES
)


@pytest.mark.parametrize(
    ("label", "probs", "options"),
    [
        (pl.col("label"), CLASSES, {"by": "region"}),
        (pl.col("label") == "cat", "cat", {"risk": "false_positive_rate", "by": "region"}),
        (pl.col("label") == "cat", "cat", {"risk": "false_negative_rate", "delta": None}),
        (TRUE_LABELS.list.drop_nulls(), CLASSES, {"risk": "false_negative_rate", "by": "region"}),
    ],
    ids=["selective error", "false positives", "false negatives", "label lists"],
)
def test_risk_calibrations_equal_those_of_polars(to_spark, label, probs, options):
    rows = pl.concat([make_rows(1_500, decimals=2), ROWS]).with_columns(label=label)
    expected = cp.calibrate_risk(rows, "label", probs, alpha=[0.3, 0.15], **options)
    assert expected["threshold"].is_between(0, 1, "none").any()
    actual = cps.calibrate_risk(to_spark(rows), "label", probs, alpha=[0.3, 0.15], **options)
    assert_tables_equal(actual, expected)


def test_decisions_equal_those_of_polars_and_great_expectations_gates_them(spark, to_spark):
    import great_expectations as gx

    from cp_frames.integrations.great_expectations import ExpectCoverageToHold

    calibration = cp.calibrate_risk(ROWS, "label", CLASSES, alpha=0.2, by="region")
    scored = cps.predict_decisions(to_spark(NEW), calibration)
    expected = cp.predict_decisions(NEW, calibration)
    assert_tables_equal(collect_sorted(scored), expected)
    source = gx.get_context(mode="ephemeral").data_sources.add_spark("spark", persist=False)
    definition = source.add_dataframe_asset("scored").add_batch_definition_whole_dataframe("all")
    outcome = definition.get_batch({"dataframe": scored}).validate(
        ExpectCoverageToHold(calibration)
    )
    assert outcome.success
    assert outcome.result["details"]["explanation"] == cp.explain(cp.check(expected, calibration))


def test_overlapping_groups_equal_those_of_polars(to_spark):
    holdout, rows = (frame.with_columns(is_even=pl.col("id") % 2 == 0) for frame in (ROWS, NEW))
    options = {"grouping_sets": [["region"], ["is_even"]]}
    calibration = cps.calibrate(to_spark(holdout), "label", CLASSES, **options)
    assert_tables_equal(calibration, cp.calibrate(holdout, "label", CLASSES, **options))
    assert_reports_equal(
        cps.check(cps.sets(to_spark(rows), calibration), calibration),
        cp.check(cp.sets(rows, calibration), calibration),
    )


def test_sets_of_another_alpha_do_not_pass(to_spark):
    wider = cp.calibrate(ROWS, "label", CLASSES, by="region", alpha=0.01)
    scored = to_spark(cp.sets(NEW, wider))
    with expect_input_error("sets_of_another_calibration", sample_size=1_000):
        cps.check(scored, BY_REGION)
    with pytest.warns(cp.CalibrationWarning, match="another alpha"):
        cps.coverage(scored, BY_REGION)


def test_an_empty_frame_is_treated_as_in_polars(to_spark):
    empty = to_spark(ROWS.clear())
    for options in ({"by": "region"}, {"method": "raps", "id": "id"}):
        with expect_input_error("empty_calibration_data"):
            cps.calibrate(empty, "label", CLASSES, **options)
    scored, expected = cps.sets(empty, BY_REGION), cp.sets(ROWS.clear(), BY_REGION)
    assert_tables_equal(collect_sorted(scored), expected)
    assert_reports_equal(cps.check(scored, BY_REGION), cp.check(expected, BY_REGION))
    assert_reports_equal(cps.coverage(scored, label="label"), cp.coverage(expected, label="label"))
    with pytest.raises(cp.CoverageError):
        cps.assert_coverage(scored, label="label", alpha=0.1)


@pytest.mark.parametrize(
    "call",
    [
        lambda api, rows: api.calibrate(rows, "label", CLASSES),
        lambda api, rows: api.check(api.sets(rows, BY_REGION), BY_REGION),
    ],
    ids=["calibrate", "check"],
)
def test_a_bad_value_on_an_executor_gives_the_error_of_polars(to_spark, call):
    rows = NEW.with_columns(dog=pl.when(pl.col("id") != 1_500).then("dog"))
    with expect_input_error("invalid_probability") as expected:
        call(cp, rows)
    with pytest.raises(cp.InputError) as actual:
        call(cps, to_spark(rows))
    assert str(actual.value) == str(expected.value)
    assert actual.value.code == expected.value.code
    assert actual.value.parameters == expected.value.parameters


@pytest.mark.parametrize(
    ("options", "code", "parameters"),
    [
        ({"method": "aps"}, "spark_draws_need_id", {"method": "aps"}),
        ({"method": "raps", "u": "u"}, "spark_tuning_needs_id", {"method": "raps"}),
        ({"weight": "u"}, "unsupported_on_spark", {"weight": "u"}),
        ({"time": "day", "window": 7}, "unsupported_on_spark", {"window": 7}),
        ({"per_class": "clustered"}, "unsupported_on_spark", {"per_class": "clustered"}),
        ({"by": "regoin"}, "missing_column", {"missing": ["regoin"]}),
    ],
)
def test_calibrate_rejects_invalid_options(to_spark, options, code, parameters):
    with expect_input_error(code, **parameters):
        cps.calibrate(to_spark(ROWS.clear()), "label", CLASSES, **options)


def test_wrong_tables_are_rejected_without_a_job(spark, to_spark):
    rows = to_spark(ROWS.clear())
    with expect_input_error("not_a_spark_frame"):
        cps.sets(ROWS, BY_REGION)
    with expect_input_error("wrong_table_kind", kind="calibration"):
        cps.sets(rows, spark.range(10**12))
    with expect_input_error("duplicate_spark_columns", columns=["cat"]):
        cps.sets(rows.select("*", "cat"), BY_REGION)
    with expect_input_error("input_overwritten", overwritten=["label"]):
        cps.sets(rows, BY_REGION, name="label")
    stream = spark.readStream.format("rate").load().withColumn("p", sf.lit(0.5))
    with expect_input_error("streaming_frame"):
        cps.calibrate(stream, "value", "p")


def test_the_example_in_the_docs(spark, capsys):
    page = (Path(__file__).parents[2] / "docs" / "spark.md").read_text(encoding="utf-8")
    blocks = re.findall(r"^```(python|text)\n(.*?)^```", page, re.S | re.M)
    namespace = {"spark": spark}
    with warnings.catch_warnings(action="error", category=cp.CalibrationWarning):
        exec("".join(code for kind, code in blocks if kind == "python"), namespace)
    expected_output = "".join(text for kind, text in blocks if kind == "text")
    assert expected_output
    assert capsys.readouterr().out == expected_output
