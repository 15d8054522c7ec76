"""Great Expectations, pandera and Dagster give the verdict of `check` on every kind of source."""

import re

import duckdb
import pandera.pandas
import pandera.polars
import polars as pl
import pytest
from adapter_cases import CALIBRATION, FORMS, GOOD, TASKS
from pandera.errors import SchemaError
from samples import ABC, make_scored_rows, make_synthetic_rows

import cp_frames as cp
from cp_frames._gate.explanation import count_checked_rows
from cp_frames.integrations import dagster, great_expectations
from cp_frames.integrations.pandera import coverage_check

SETS_ONLY = {"label": "label", "alpha": 0.1}
ROW_INDEX = pl.int_range(pl.len())
MOSTLY_UNLABELLED = GOOD.with_columns(pl.when(ROW_INDEX % 5 == 0).then("label"))
# Each user's 100 rows are all covered or all missed.
DEPENDENT = make_scored_rows({"north": (3400, 4000)}).with_columns(user=ROW_INDEX // 100)
UNIT_CALIBRATION = cp.calibrate(
    make_synthetic_rows(4000).with_columns(user=ROW_INDEX // 4), "label", ABC, unit="user"
)
WEIGHTED_CALIBRATION = cp.calibrate(make_synthetic_rows(4000), "label", ABC, weight="weight")
WIDER_SETS = cp.sets(
    make_synthetic_rows(9000, seed=2),
    cp.calibrate(make_synthetic_rows(4000), "label", ABC, by="region", alpha=0.01),
)
MIXED_SETS = pl.concat([GOOD.head(1000), WIDER_SETS])

# Each case has the rows, the calibration, the options and a pattern of the expected verdict.
CASES = {
    "small groups": (
        make_scored_rows({f"r{index}": (42, 50) for index in range(100)}),
        None,
        SETS_ONLY | {"by": "region"},
        "Coverage fails overall:",
    ),
    "unlabelled rows": (MOSTLY_UNLABELLED, CALIBRATION, {}, "too many unchecked rows"),
    "max_unchecked": (MOSTLY_UNLABELLED, CALIBRATION, {"max_unchecked": 1}, "(?s)holds.*400 of"),
    "unseen groups": (
        cp.sets(GOOD.with_columns(pl.when(ROW_INDEX < 200).then("region")), CALIBRATION),
        CALIBRATION,
        {},
        "too many unchecked rows",
    ),
    "group without labels": (
        GOOD.with_columns(pl.when(region="north").then("label")),
        CALIBRATION,
        {},
        "region='south': labels are missing",
    ),
    "NaN labels": (
        pl.DataFrame({"label": [1.0, 1.0, 1.0, float("nan")] * 100, "prediction_set": [[1]] * 400}),
        None,
        SETS_ONLY,
        "(?s)holds.*300 of 400",
    ),
    "NA labels": (
        GOOD.with_columns(pl.when(ROW_INDEX % 4 > 0).then("label").otherwise(pl.lit("NA"))),
        CALIBRATION,
        {},
        "(?s)holds.*1,500 of 2,000",
    ),
    "dependent rows without unit": (DEPENDENT, None, SETS_ONLY, "Coverage fails"),
    "dependent rows with unit": (DEPENDENT, None, SETS_ONLY | {"unit": "user"}, "Coverage holds"),
    "unit of the calibration": (
        cp.sets(GOOD, UNIT_CALIBRATION).with_columns(user=pl.lit(1)),
        UNIT_CALIBRATION,
        {},
        "too few independent units",
    ),
    "weights": (
        cp.sets(GOOD.with_columns(pl.col("weight") * 5000), WEIGHTED_CALIBRATION),
        WEIGHTED_CALIBRATION,
        {},
        "is unverified",
    ),
    "intervals": (*TASKS["intervals"], "intervals too wide"),
    "one-sided intervals": (*TASKS["one-sided intervals"], "holds"),
    "intervals of another tool": (*TASKS["intervals of another tool"], "broken guarantee"),
    "overlapping groups": (*TASKS["overlapping groups"], "holds in 4 groups"),
    "decisions": (*TASKS["decisions"], "holds"),
    "monitor": (*TASKS["monitor"], "region='south'.*broken guarantee since"),
}
MISMATCHES = {
    "other sets last": (MIXED_SETS, "is not what this calibration gives"),
    "other sets first": (MIXED_SETS.reverse(), "is not what this calibration gives"),
    "calibration rows": (
        cp.sets(make_synthetic_rows(4000), CALIBRATION),
        "model outputs of calibration rows",
    ),
}


def run_great_expectations(table, calibration, options):
    result = great_expectations.validate(table, calibration, **options)
    details = result.results[-1].result["details"]
    return result.success, details["explanation"], details.get("checked_rows")


def run_dagster(table, calibration, options):
    result = dagster.check_result(table, calibration, **options)
    metadata = {name: value.value for name, value in result.metadata.items()}
    return result.passed, metadata["verdict"], metadata.get("checked_rows")


def run_pandera(table, calibration, options):
    """The error message of a schema that was saved and loaded, or None if it passes."""
    library = pandera.polars if isinstance(table, pl.DataFrame | pl.LazyFrame) else pandera.pandas
    saved = library.DataFrameSchema(checks=coverage_check(calibration, **options)).to_yaml()
    try:
        library.DataFrameSchema.from_yaml(saved).validate(table)
    except SchemaError as error:
        return str(error)
    return None


@pytest.fixture(scope="module")
def connection():
    with duckdb.connect() as connection:
        yield connection


@pytest.fixture(params=[*FORMS, "duckdb"])
def make_source(request):
    """A function from rows to a table, and the options that a validator needs to read it."""
    if request.param in FORMS:
        return lambda rows: (FORMS[request.param](rows), {})
    connection = request.getfixturevalue("connection")
    return lambda rows: (connection.from_arrow(rows.to_arrow()), {"connection": connection})


@pytest.mark.parametrize("case", CASES)
def test_validators_give_the_verdict_of_check(make_source, case):
    rows, calibration, options, pattern = CASES[case]
    evaluate = cp.monitor_coverage if "monitor" in options else cp.check
    report = evaluate(rows, calibration, **{n: v for n, v in options.items() if n != "monitor"})
    passed, verdict = not report["blocks"].any(), cp.explain(report)
    assert re.search(pattern, verdict)
    expected = (
        passed,
        verdict,
        count_checked_rows(report)[0],
    )
    table, source_options = make_source(rows)
    for run_validator in (run_great_expectations, run_dagster):
        assert run_validator(table, calibration, options | source_options) == expected
    if not source_options:
        assert run_pandera(table, calibration, options) == (None if passed else verdict)


@pytest.mark.parametrize("case", MISMATCHES)
def test_validators_fail_on_a_mismatch(make_source, case):
    rows, message = MISMATCHES[case]
    table, source_options = make_source(rows)
    for run_validator in (run_great_expectations, run_dagster):
        passed, verdict, _ = run_validator(table, CALIBRATION, source_options)
        assert not passed
        assert message in verdict
    if not source_options:
        assert message in run_pandera(table, CALIBRATION, {})


@pytest.mark.parametrize(
    "make_check",
    [great_expectations.coverage_suite, great_expectations.ExpectCoverageToHold, coverage_check],
)
def test_an_invalid_max_unchecked_is_rejected_at_definition(make_check):
    with pytest.raises(cp.InputError) as caught:
        make_check(CALIBRATION, max_unchecked=50)
    assert caught.value.code == "invalid_max_unchecked"
    assert caught.value.parameters["max_unchecked"] == 50
