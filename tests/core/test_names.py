"""Any column may have any name, and rows keep their order and their other columns."""

import polars as pl
import pytest
from engines import POLARS, SQL
from expected_errors import ExpectedError
from samples import ABC, get_sets, make_synthetic_rows
from strategies import SPECIAL_NAMES

import cp_frames as cp

ROWS, HOLDOUT = (
    make_synthetic_rows(200, seed=seed).rename(
        {"label": "truth", "u": "draw", "id": "row", "weight": "w"}
    )
    for seed in (0, 1)
)
PLAIN = POLARS.calibrate(HOLDOUT, "truth", ABC, by="region", method="aps", u="draw")
SCORED = POLARS.sets(ROWS, PLAIN)
NAMES = [*SPECIAL_NAMES, "len", "count", "index", "literal", "^.*$", "value", "source", "group_by"]
ROLES = ["region", "truth", "draw", "p", "prediction_set"]


def get_start_indices(engine):
    """SQL takes far longer to plan a query, so it gets all names in one role and some in each."""
    return range(0, len(NAMES), len(ROLES)) if engine is SQL else range(len(NAMES))


def test_special_column_names_work_in_every_role(engine):
    rows = pl.concat([HOLDOUT, ROWS]).with_columns(p=pl.concat_list(ABC)).select(ROLES[:-1])
    covered = POLARS.check(SCORED, PLAIN)["covered"].to_list()
    for start in get_start_indices(engine):
        by, label, u, probs, sets = names = (NAMES * 2)[start : start + len(ROLES)]
        renamed = pl.DataFrame(dict(zip(names, rows, strict=False)))
        holdout, new = renamed.iter_slices(HOLDOUT.height)
        calibration = engine.calibrate(holdout, label, probs, classes=ABC, by=by, method="aps", u=u)
        scored = engine.sets(new, calibration, name=sets)
        report = engine.check(scored, calibration, sets=sets)
        assert scored.columns == names
        assert scored.get_columns()[-1].to_list() == get_sets(SCORED), names
        assert (report.columns[0], report["covered"].to_list()) == (by, covered)


def test_special_names_work_as_group_columns(engine):
    holdout, rows = (
        pl.DataFrame({**frame.to_dict(), **dict.fromkeys(NAMES, frame["region"])})
        for frame in (HOLDOUT, ROWS)
    )
    calibration = engine.calibrate(holdout, "truth", ABC, by=NAMES, method="aps", u="draw")
    scored = engine.sets(rows, calibration)
    report = engine.check(scored, calibration)
    assert calibration.columns[: len(NAMES)] == report.columns[: len(NAMES)] == NAMES
    assert get_sets(scored) == get_sets(SCORED)
    assert report["status"].to_list() == ["pass", "pass"]


@pytest.mark.parametrize("layout", ["columns", "struct"])
def test_special_names_work_as_classes(engine, layout):
    classes = sorted(NAMES, key=str.encode)
    plain = make_synthetic_rows(60, range(len(classes)))
    wide = pl.DataFrame(dict(zip(classes, plain, strict=False)))
    rows = wide if layout == "columns" else pl.DataFrame([wide.to_struct("probs")])
    rows = rows.hstack([pl.Series("truth", classes).gather(plain["label"])])
    calibration = engine.calibrate(rows, "truth", rows.columns[:-1], method="aps")
    numbered = POLARS.calibrate(plain, "label", plain.columns[: len(classes)], method="aps")
    expected = [
        [classes[index] for index in kept] for kept in get_sets(POLARS.sets(plain, numbered))
    ]
    assert get_sets(engine.sets(rows, calibration)) == expected


def test_column_names_resolve_case_insensitively(engine):
    uppercase = ROWS.rename(str.upper)
    calibration = engine.calibrate(
        HOLDOUT.rename(str.upper), "truth", ABC, by="region", method="aps", u="draw"
    )
    assert calibration["threshold"].equals(PLAIN["threshold"])
    assert get_sets(engine.sets(uppercase, PLAIN)) == get_sets(SCORED)


UNRELATED_COLUMNS = [
    *NAMES,
    "alpha",
    "threshold",
    "for_class",
    "n_cal",
    "n_rows",
    "covered",
    "settings",
]
CALLS = {
    "scores": lambda engine, rows: engine.scores(rows, "truth", ABC, method="raps", name="result"),
    "sets": lambda engine, rows: engine.sets(rows, PLAIN, name="result"),
    "masks": lambda engine, rows: engine.sets(rows, PLAIN, output="mask"),
    "p_values": lambda engine, rows: engine.p_values(
        rows, POLARS.calibration_scores(ROWS, "truth", ABC, by="region")
    ),
    "assert_coverage": lambda engine, rows: engine.assert_coverage(rows, PLAIN),
}


def assert_input_preserved(result, rows):
    assert result.columns[: rows.width] == rows.columns
    assert [name for name in rows.columns if not result[name].equals(rows[name])] == []


@pytest.mark.parametrize("call", CALLS)
def test_other_columns_and_row_order_are_kept(engine, call):
    rows = pl.DataFrame({**SCORED.to_dict(), **dict.fromkeys(UNRELATED_COLUMNS, ROWS["row"])})
    assert_input_preserved(CALLS[call](engine, rows), rows)


@pytest.mark.parametrize("call", CALLS)
def test_column_named_like_a_working_column_is_kept_or_rejected(engine, call):
    names = ["cp_id", "cp_group", "cp_p", "cp_u", "cp_rank", "cp_key_0", "cp_result", "cp_passed"]
    for column_names in [names] if engine is SQL else [[name] for name in names]:
        rows = pl.DataFrame({**SCORED.to_dict(), **dict.fromkeys(column_names, ROWS["row"])})
        try:
            result = CALLS[call](engine, rows)
        except cp.InputError as error:
            if column_names[0] not in str(error):
                raise
        else:
            assert_input_preserved(result, rows)


def test_other_columns_do_not_change_a_calibration_or_a_report(engine):
    rows = pl.DataFrame({**SCORED.to_dict(), **dict.fromkeys(UNRELATED_COLUMNS, ROWS["row"])})
    options = {"by": "region", "method": "raps"}
    assert engine.calibrate(rows, "truth", ABC, **options).equals(
        POLARS.calibrate(ROWS, "truth", ABC, **options)
    )
    assert engine.check(rows, PLAIN).equals(engine.check(SCORED, PLAIN))


def test_sets_replaces_existing_set_column(engine):
    again = engine.sets(SCORED.with_columns(prediction_set=["a"]), PLAIN)
    assert again.equals(SCORED)


@pytest.mark.parametrize("name", ["a", "region", "truth"])
def test_new_column_never_replaces_an_input(engine, name):
    with ExpectedError("input_overwritten", "overwrite", overwritten=[name]).assert_raised(engine):
        engine.sets(ROWS, PLAIN, name=name)


@pytest.mark.parametrize("name", ["a", "truth"])
def test_scores_never_replace_an_input(engine, name):
    with ExpectedError("input_overwritten", "overwrite", overwritten=[name]).assert_raised(engine):
        engine.scores(ROWS, "truth", ABC, name=name)
