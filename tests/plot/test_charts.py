"""Charts are rendered by Vega, and the assertions inspect the SVG."""

import subprocess
import sys
from datetime import date, datetime

import numpy as np
import polars as pl
import pytest
from chart_marks import get_marks, get_texts, render_svg

import cp_frames as cp


def make_scored_rows(covered, name="g"):
    """Build 100 rows for each group, of which `covered[group]` are covered."""
    return pl.DataFrame(
        {
            name: [group for group in covered for _ in range(100)],
            "label": 1,
            "prediction_set": [[int(i < hits)] for hits in covered.values() for i in range(100)],
        }
    )


def check_rows(rows, **options):
    return rows.cp.check(label="label", alpha=0.1, **options)


def test_groups_are_sorted_worst_first_with_interval_status_and_target():
    report = check_rows(make_scored_rows({"a": 95, "b": 50, "c": 88}), by="g")
    svg = render_svg(cp.plot.coverage(report.lazy()))
    assert [(mark["group"], mark["coverage"], mark["status"]) for mark in get_marks(svg)] == [
        ("all rows (overall)", "0.776666666667", "fail"),
        ("b", "0.5", "fail"),
        ("c", "0.88", "within noise"),
        ("a", "0.95", "pass"),
    ]
    assert [text for text in get_texts(svg) if text in "abc"] == ["b", "c", "a"]
    *intervals, target = get_marks(svg, "rule mark")
    assert target == {"target": "0.9"}
    assert float(intervals[1]["coverage_high"]) == pytest.approx(report["coverage_high"][1])
    shapes = {mark.get("d") for mark in svg.iter() if mark.get("aria-roledescription") == "point"}
    assert len(shapes) == 3


def test_classes_without_a_target():
    rows = pl.DataFrame({"label": ["x", "y"], "prediction_set": [["x"], ["x"]]})
    svg = render_svg(cp.plot.coverage(rows.cp.coverage(label="label", per_class=True)))
    assert [mark["group"] for mark in get_marks(svg)] == ["y", "x"]
    assert "Coverage by class" in get_texts(svg)
    assert "target" not in " ".join(get_texts(svg))


@pytest.mark.parametrize(
    "name", ["a.b", "a[0]", "x:Q", 'it\'s \\ "q"', "^.*$", "group", "x_values"]
)
def test_column_names_with_special_characters(name):
    rows = make_scored_rows({"a": 100, "b": 75}, name).with_columns(
        pl.lit(date(2026, 1, 1)).alias("t.0:T")
    )
    report = check_rows(rows, by=name, time="t.0:T")
    for chart in (cp.plot.coverage, cp.plot.against_rows, cp.plot.over_time, cp.plot.against_alpha):
        statuses = {
            (mark["group"][0], mark["status"]) for mark in get_marks(render_svg(chart(report)))
        }
        assert statuses == {("a", "pass"), ("b", "fail")}


def test_similar_values_get_distinct_rows():
    values = [None, "null", "'null'", "", " ", "a b", "a  b", "a\x00", "__proto__", "constructor"]
    report = check_rows(make_scored_rows(dict.fromkeys(values, 90)), by="g")
    points = [
        mark
        for mark in render_svg(cp.plot.coverage(report)).iter()
        if mark.get("aria-roledescription") == "point"
    ]
    assert len({mark.get("transform") for mark in points}) == len(values)
    panels = get_marks(render_svg(cp.plot.against_alpha(report, most=len(values))))
    assert len({mark["group"] for mark in panels}) == len(values)


def test_many_groups_are_truncated_with_a_note():
    report = check_rows(
        make_scored_rows({group: 10 if group == 5500 else 90 for group in range(6000)}), by="g"
    )
    svg = render_svg(cp.plot.coverage(report))
    assert len(get_marks(svg)) == 30
    assert get_marks(svg)[0]["group"] == "5500"
    assert "The worst 30 of 6,000." in get_texts(svg)
    assert cp.plot.against_rows(report).layer[0].data["group"][-1] == "5500"
    assert "The worst 6 of 6,000 groups." in get_texts(render_svg(cp.plot.against_alpha(report)))


def test_time_axis_uses_the_column_time_zone():
    hours = {datetime(2026, 3, 1, hour): 90 - hour for hour in (3, 4, 5)}
    rows = make_scored_rows(hours, "t").with_columns(pl.col("t").dt.replace_time_zone("Asia/Tokyo"))
    svg = render_svg(cp.plot.over_time(check_rows(rows, time="t", every="hour")))
    assert [mark["coverage"] for mark in get_marks(svg)] == ["0.87", "0.86", "0.85"]
    assert {"03:00", "05:00"} <= set(get_texts(svg))


def test_several_alphas():
    rng = np.random.default_rng(0)
    p = rng.random(2000)
    rows = pl.DataFrame({"p": p, "label": rng.random(2000) < p})
    calibration = rows[:1000].cp.calibrate("label", "p", alpha=[0.05, 0.2, 0.4])
    masks = rows[1000:].cp.sets(calibration, output="mask")
    report = masks.cp.coverage(calibration)
    points = get_marks(render_svg(cp.plot.against_alpha(report)))
    assert [float(mark["coverage"]) for mark in points] == report["coverage"].to_list()
    assert len(get_marks(render_svg(cp.plot.coverage(report)), "tick")) == 3
    assert "alpha = 0.4" in get_texts(render_svg(cp.plot.set_sizes(masks, calibration)))


def test_set_sizes_need_no_labels():
    rows = pl.LazyFrame({"prediction_set": [[], [1], [1], [1, 2, 3]]})
    bars = get_marks(render_svg(cp.plot.set_sizes(rows)), "rect mark")
    assert [(mark["min_size"], mark["fraction"]) for mark in bars] == [
        ("0", "25%"),
        ("1", "50%"),
        ("3", "25%"),
    ]


def test_many_set_sizes_are_binned():
    rows = pl.select(prediction_set=pl.int_ranges(pl.int_range(1000)))
    bars = get_marks(render_svg(cp.plot.set_sizes(rows)), "rect mark")
    assert [(mark["min_size"], mark["max_size"]) for mark in bars[:2]] == [
        ("0", "19"),
        ("20", "39"),
    ]
    assert sum(int(mark["n_rows"]) for mark in bars) == 1000


def test_comparison():
    rows = pl.DataFrame({"p": [0.2, 0.7] * 100, "label": [0, 1] * 100})
    svg = render_svg(cp.plot.comparison(rows.cp.compare("label", "p", methods="top_k")))
    assert {"lac (recommended)", "top_k", "worst class", "1.00"} <= set(get_texts(svg))
    assert "worst group" not in get_texts(svg)


def test_empty_tables_get_a_subtitle():
    rows = make_scored_rows({date(2026, 1, 1): 90}, "t").clear()
    report = check_rows(rows, time="t")
    for chart in (cp.plot.coverage, cp.plot.against_rows, cp.plot.over_time, cp.plot.against_alpha):
        assert "There are no labelled rows." in " ".join(get_texts(render_svg(chart(report))))
    assert "There are no rows." in get_texts(render_svg(cp.plot.set_sizes(rows)))


def test_invalid_tables_are_rejected():
    rows = make_scored_rows({"a": 90})
    with pytest.raises(cp.InputError) as raised:
        cp.plot.coverage(rows)
    assert raised.value.code == "chart_columns_missing"
    assert raised.value.parameters["producer"] == "coverage or check"
    with pytest.raises(cp.InputError) as raised:
        cp.plot.comparison(rows)
    assert raised.value.code == "chart_columns_missing"
    assert raised.value.parameters["producer"] == "compare"
    with pytest.raises(cp.InputError) as raised:
        cp.plot.over_time(check_rows(rows, by="g"))
    assert raised.value.code == "chart_needs_time"
    with pytest.raises(cp.InputError) as raised:
        cp.plot.against_alpha(rows.cp.coverage(label="label"))
    assert raised.value.code == "chart_needs_alpha"
    with pytest.raises(cp.InputError) as raised:
        cp.plot.coverage(check_rows(rows), most=0)
    assert raised.value.code == "invalid_chart_group_count"
    assert raised.value.parameters["most"] == 0


@pytest.mark.parametrize("use", ["cp.plot", "cp.report(None, None, 'page.html')"])
def test_the_extra_loads_on_use_and_says_how_to_install_it(use, tmp_path):
    script = (
        "import sys, cp_frames as cp\n"
        "assert not {'altair', 'jinja2', 'vl_convert'} & set(sys.modules)\n"
        f"sys.modules['altair'] = None\n{use}"
    )
    completed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path
    )
    assert 'pip install ".[plot]"' in completed.stderr
