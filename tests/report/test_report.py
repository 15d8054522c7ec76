import re
from datetime import date

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from report_page import Page

import cp_frames as cp
from cp_frames._io.atomic import replace_atomically

MARKUP = "</td><script>a</script>&\"'{{1}}"


def simulate_rows(rows, seed, groups=3):
    rng = np.random.default_rng(seed)
    p = rng.random(rows)
    label = (rng.random(rows) < p).astype(int)
    return pl.DataFrame({"p": p, "label": label, "g": np.arange(rows) % groups, "w": 1 + p})


def flip_labels(rows, group):
    return rows.with_columns(label=pl.when(g=group).then(1 - pl.col("label")).otherwise("label"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "report.html"


@pytest.fixture(scope="module")
def calibration():
    return simulate_rows(3000, 0).cp.calibrate("label", "p", by="g")


@pytest.fixture(scope="module")
def scored(calibration):
    return simulate_rows(3000, 1).cp.sets(calibration)


def test_the_verdict_comes_first_then_failing_groups_charts_and_calibration(
    scored, calibration, path
):
    rows = flip_labels(scored, 1)
    report = rows.lazy().cp.report(calibration.lazy(), path)
    assert_frame_equal(report, rows.cp.check(calibration))
    text = Page(path).text
    sections = [
        "Coverage fails All rows together fail the overall test. 1 of 3 groups fails",
        "Failing groups",
        f"1 × broken guarantee {report['coverage'][1]:.1%}",
        "run calibrate on recent rows",
        "Charts",
        "Calibration Method lac",
        f"{calibration['threshold'][0]:.6g}",
    ]
    indices = [text.index(section) for section in sections]
    assert indices == sorted(indices)


def test_single_passing_group(scored, calibration, path):
    report = cp.report(scored, calibration, str(path), by=[])
    text = Page(path).text
    assert f"Coverage holds Coverage is {report['coverage'][0]:.1%}" in text
    assert "Failing" not in text


@pytest.mark.parametrize("by", [[], ["g"]])
def test_nothing_to_check_never_holds(scored, calibration, path, by):
    for rows in (scored.clear(), scored.with_columns(label=pl.lit(None, pl.Int64))):
        assert not cp.holds(rows.cp.report(calibration, path, by=by))
        assert "Coverage is unverified" in Page(path).text
        assert "Coverage holds" not in Page(path).source


def test_the_options_of_check_apply_and_are_stated(scored, path):
    options = {"label": "label", "alpha": 0.1, "rule": "observed", "tolerance": 0.03}
    assert not cp.holds(scored.cp.report(None, path, max_mean_size=1.0, **options))
    text = Page(path).text
    for expected in ("sets too large", "less 3 points", "size over 1.0", "None was given"):
        assert expected in text


def test_verdict_counts_unseen_groups(calibration, path):
    simulate_rows(4000, 1, groups=4).cp.sets(calibration).cp.report(calibration, path)
    assert "Not calibrated: 1,000 rows" in Page(path).text.partition("Charts")[0]


def test_sets_of_another_alpha_are_named_as_the_cause(calibration, path):
    other = simulate_rows(3000, 0).cp.calibrate("label", "p", by="g", alpha=0.3)
    with pytest.warns(cp.CalibrationWarning):
        simulate_rows(3000, 1).cp.sets(other).cp.report(calibration, path)
    assert "These rows do not fit the calibration" in Page(path).text


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"method": "raps", "penalty": 0.5, "k_reg": 1}, "0.1 (penalty 0.5, k_reg 1)"),
        ({"method": "naive"}, "naive, which has no guarantee"),
        ({"per_class": True, "by": "g", "delta": 0.05}, "6 thresholds"),
        ({"per_class": "clustered"}, "a threshold per cluster"),
        ({"per_class": "max"}, "the largest of their thresholds"),
        ({"weight": "w"}, "Effective rows"),
        pytest.param(
            {"alpha": 0.0001},
            "3,000 (needs 9,999)",
            marks=pytest.mark.filterwarnings("ignore::cp_frames.CalibrationWarning"),
        ),
    ],
)
def test_calibration_details(options, expected, path):
    calibration = simulate_rows(3000, 0).cp.calibrate("label", "p", **options)
    simulate_rows(3000, 1).cp.sets(calibration).cp.report(calibration, path)
    assert expected in Page(path).text


def test_time_and_alphas_add_their_charts(path):
    calibration = simulate_rows(3000, 0).cp.calibrate("label", "p", alpha=[0.05, 0.1, 0.2])
    day = date(2026, 1, 1) + pl.duration(days=pl.col("g"))
    rows = simulate_rows(3000, 1).with_columns(day=day).cp.sets(calibration)
    rows.cp.report(calibration, path, time="day")
    page = Page(path)
    assert {"Coverage over time", "Coverage against alpha"} <= set(page.captions)
    assert "95%, 90% or 80% of rows" in page.text
    assert "3,000 of 3,000 rows were checked" in page.text


def test_only_failing_groups_are_expanded(path):
    calibration = simulate_rows(50_000, 0).cp.calibrate("label", "p")
    rows = flip_labels(simulate_rows(500_000, 1, groups=2500), 2499).cp.sets(calibration)
    rows.cp.report(calibration, path, by="g")
    page = Page(path)
    expanded = re.sub(r"<details>.*?</details>", "", page.source, flags=re.DOTALL)
    assert re.findall(r'<th scope="row">(.*?)</th>', expanded) == ["2499"]
    assert "Only the first 2,000 of 2,500" in page.text
    assert "Coverage against group size" in page.captions


def test_users_text_stays_text_and_nothing_is_fetched(path):
    values = pl.col("g").replace_strict({0: MARKUP[:16], 1: "\x00\ufffe", 2: "https://a.invalid"})
    rows = simulate_rows(900, 0).with_columns(
        values.alias(MARKUP), label=pl.col("label").replace_strict({0: "<b>", 1: MARKUP})
    )
    calibration = rows[:450].cp.calibrate("label", "p", classes=["<b>", MARKUP], by=MARKUP)
    rows[450:].cp.sets(calibration).cp.report(calibration, path, title=MARKUP, max_mean_size=0.5)
    page = Page(path)
    assert "<script" not in page.source
    assert "\x00" not in page.source
    assert page.text.startswith(MARKUP)
    assert f"Classes 2 ({MARKUP}, <b>)" in page.text
    assert all(link.startswith("data:") for link in page.links)
    assert "url(" not in page.source
    assert MARKUP[:16] in page.charts[0].itertext()
    for chart in page.charts:
        tags = {element.tag.rpartition("}")[2] for element in chart.iter()}
        assert tags <= {"svg", "g", "path", "line", "rect", "text", "tspan"}


def test_invalid_input_preserves_existing_page(scored, calibration, path):
    path.write_text("earlier")
    with pytest.raises(cp.InputError) as raised:
        scored.drop("label").cp.report(calibration, path)
    assert raised.value.code == "missing_column"
    assert raised.value.parameters["missing"] == ["label"]
    with pytest.raises(TypeError, match="Unknown option 'group'"):
        scored.cp.report(calibration, path, group="g")
    assert [file.read_text() for file in path.parent.iterdir()] == ["earlier"]


def test_interrupted_write_preserves_existing_file(path):
    def write_and_interrupt():
        with replace_atomically(path) as temporary_path:
            temporary_path.write_text("half")
            raise KeyboardInterrupt

    path.write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert [file.read_text() for file in path.parent.iterdir()] == ["earlier"]


def test_replacing_follows_a_link_and_keeps_permissions(path):
    path.touch(0o600)
    link = path.with_name("latest.html")
    link.symlink_to(path)
    with replace_atomically(link) as temporary_path:
        temporary_path.write_text("new")
    assert (link.is_symlink(), path.read_text(), path.stat().st_mode & 0o777) == (
        True,
        "new",
        0o600,
    )


def test_unusable_paths_are_rejected(scored, calibration, tmp_path):
    with pytest.raises(cp.InputError) as raised:
        scored.cp.report(calibration, tmp_path)
    assert raised.value.code == "output_not_writable"
    assert raised.value.parameters["address"] == str(tmp_path)
    with pytest.raises(cp.InputError) as raised:
        scored.cp.report(calibration, tmp_path / "missing" / "report.html")
    assert raised.value.code == "output_directory_not_found"
