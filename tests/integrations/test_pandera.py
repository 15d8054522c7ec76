import json
import pickle
from importlib import import_module
from inspect import signature
from pathlib import Path

import pandera.pandas
import pandera.polars as pa
import polars as pl
import pytest
from adapter_cases import CALIBRATION, DRIFTED, FORMS, GOOD, REASONS, UNCHECKABLE, run_script
from pandera.config import config_context
from pandera.errors import SchemaDefinitionError, SchemaError, SchemaErrors, SchemaWarning
from polars.testing import assert_frame_equal
from samples import ABC, make_scored_rows, make_synthetic_rows

import cp_frames as cp
from cp_frames.integrations._serialization import decode_calibration, encode_calibration
from cp_frames.integrations.pandera import (
    calibration_schema,
    coverage_check,
    prediction_set_schema,
    probability_schema,
)


@pytest.fixture(params=FORMS)
def form(request):
    return FORMS[request.param]


@pytest.fixture
def library(form):
    return pandera.pandas if form is FORMS["pandas"] else pa


def reload_schema(schema):
    return type(schema).from_yaml(schema.to_yaml())


def test_the_failure_cases_are_the_failing_groups(form, library):
    schema = library.DataFrameSchema(checks=[coverage_check(CALIBRATION)])
    assert type(schema.validate(form(GOOD))) is type(form(GOOD))
    with pytest.raises(SchemaErrors) as caught:
        schema.validate(form(DRIFTED), lazy=True)
    cases = caught.value.failure_cases
    overall, south = map(json.loads, cases["failure_case"])
    assert (overall["scope"], overall["n_checked"], south["region"]) == ("run", 2000, "south")
    expected = cp.check(DRIFTED, CALIBRATION).filter("blocks").select(list(south))
    assert [south, overall] == expected.to_dicts()
    assert list(cases["index"]) == [None, None]


SETS_ONLY = {"label": "label", "alpha": 0.1}


@pytest.mark.parametrize(
    ("subsample", "indices"),
    [
        ({"head": 4000}, range(4000)),
        ({"tail": 4000}, range(2000, 6000)),
        ({"head": 1000, "tail": 500}, [*range(1000), *range(5500, 6000)]),
        ({"head": 4000, "tail": 4000}, range(6000)),
    ],
)
def test_a_subsample_keeps_duplicate_rows(form, library, subsample, indices):
    def convert(rows):
        frame = form(rows)
        # As after pd.concat, the index values repeat.
        return frame.set_axis(frame.index % 10) if library is pandera.pandas else frame

    schema = library.DataFrameSchema(checks=coverage_check(**SETS_ONLY))
    good, bad = (
        make_scored_rows({"north": (covered, 6000)}).sample(fraction=1, shuffle=True, seed=0)
        for covered in (5500, 400)
    )
    schema.validate(convert(good), **subsample)
    with pytest.raises(SchemaError) as caught:
        schema.validate(convert(bad), **subsample)
    assert str(caught.value) == cp.explain(cp.check(bad[list(indices)], **SETS_ONLY))


def test_a_random_subsample_keeps_duplicate_rows():
    rows = make_scored_rows({"north": (400, 6000)})
    schema = pa.DataFrameSchema(checks=coverage_check(**SETS_ONLY))
    with pytest.raises(SchemaError) as caught:
        schema.validate(rows, sample=4000, random_state=3)
    assert str(caught.value) == cp.explain(cp.check(rows.sample(4000, seed=3), **SETS_ONLY))


@pytest.mark.parametrize("depth", [None, "SCHEMA_ONLY", "DATA_ONLY", "SCHEMA_AND_DATA"])
@pytest.mark.parametrize("lazy", [False, True])
def test_every_validation_depth_fails_with_the_verdict(form, library, depth, lazy):
    schema = library.DataFrameSchema(checks=coverage_check(CALIBRATION))
    with config_context(validation_depth=depth):
        schema.validate(form(GOOD), lazy=lazy)
        with pytest.raises(SchemaErrors if lazy else SchemaError, match="region='south': broken"):
            schema.validate(form(DRIFTED), lazy=lazy)


def test_a_schema_with_a_format_1_calibration_still_runs():
    schema = pa.DataFrameSchema.from_yaml(
        Path(__file__).parents[1] / "data" / "schema_format_1.yaml"
    )
    schema.validate(GOOD)
    with pytest.raises(SchemaError, match="region='south': broken guarantee"):
        schema.validate(DRIFTED)


def test_the_error_gives_the_verdict_as_text():
    with pytest.raises(SchemaError) as caught:
        pa.DataFrameSchema(checks=coverage_check(CALIBRATION)).validate(DRIFTED)
    assert str(caught.value) == cp.explain(cp.check(DRIFTED, CALIBRATION))
    assert caught.value.failure_cases["region"].to_list() == [None, "south"]


@pytest.mark.parametrize("case", UNCHECKABLE)
def test_what_cannot_be_checked_never_passes(form, library, case):
    with pytest.raises(SchemaError) as caught:
        library.DataFrameSchema(checks=coverage_check(CALIBRATION))(form(UNCHECKABLE[case]))
    assert caught.value.reason_code.name == "DATAFRAME_CHECK"
    assert REASONS[case] in str(caught.value)


def test_models_take_the_check_as_an_attribute_or_in_config(form, library):
    class Scored(library.DataFrameModel):
        label: str
        coverage = coverage_check(CALIBRATION)

    class Inherited(Scored):
        region: str

    class Configured(library.DataFrameModel):
        class Config:
            coverage_check = {"calibration": CALIBRATION, "by": "region"}  # noqa: RUF012

    for model in (Scored, Inherited, Configured, reload_schema(Scored.to_schema())):
        model.validate(form(GOOD))
        with pytest.raises(SchemaError, match="south"):
            model.validate(form(DRIFTED))


def test_a_lazy_frame_is_checked_beside_ordinary_checks():
    schema = pa.DataFrameSchema(
        {"a": pa.Column(float, pa.Check.lt(0.5))},
        checks=[pa.Check(lambda _: True), coverage_check(CALIBRATION)],
    )
    with pytest.raises(SchemaErrors) as eager:
        schema.validate(DRIFTED, lazy=True)
    numbered = eager.value.failure_cases.group_by("check").agg(pl.col("index").count() > 0)
    assert dict(numbered.rows()) == {"less_than(0.5)": True, "coverage_check": False}
    with pytest.raises(SchemaErrors) as lazy:
        schema.validate(DRIFTED.lazy(), lazy=True)
    assert lazy.value.failure_cases.select("check", "check_number").unique().rows() == [
        ("coverage_check", 1)
    ]


def test_options_survive_yaml_and_json(form, library):
    rows = form(make_scored_rows({"north": (95, 100), "south": (88, 100)}))
    options = {"label": "label", "alpha": 0.1, "by": ("region",)}
    reload_schema(library.DataFrameSchema(checks=coverage_check(**options))).validate(rows)
    literal = library.DataFrameSchema(checks=coverage_check(**options, rule="observed"))
    for schema in (
        reload_schema(reload_schema(literal)),
        type(literal).from_json(literal.to_json()),
    ):
        with pytest.raises(SchemaError, match="south"):
            schema.validate(rows)


def test_a_saved_calibration_keeps_its_types_and_infinite_thresholds():
    rows = make_synthetic_rows(200).with_columns(
        pl.col("label").cast(pl.Enum(ABC)),
        day=pl.when(pl.col("id") > 3).then(pl.date(2024, 2, 29)),
        level=pl.lit(7, pl.UInt8),
    )
    with pytest.warns(cp.CalibrationWarning):
        calibration = cp.calibrate(rows, "label", ABC, by=["day", "level"], per_class=True)
    assert calibration["threshold"].is_infinite().any()
    assert_frame_equal(
        decode_calibration(encode_calibration(calibration)), calibration, check_exact=True
    )


LOAD_AND_VALIDATE = """
import pandera.polars as pa, polars as pl
try:
    pa.DataFrameSchema.from_yaml("schema.yaml")
except AttributeError as error:
    print("rejected:", error)
validate = pa.DataFrameSchema.validate
import cp_frames.integrations.pandera
assert pa.DataFrameSchema.validate is validate
pa.DataFrameSchema.from_yaml("schema.yaml").validate(pl.scan_parquet("rows.parquet"))
"""


def test_a_fresh_process_rejects_a_saved_schema_until_it_can_check_it(tmp_path):
    pa.DataFrameSchema(checks=coverage_check(CALIBRATION)).to_yaml(tmp_path / "schema.yaml")
    DRIFTED.write_parquet(tmp_path / "rows.parquet")
    process = run_script(LOAD_AND_VALIDATE, tmp_path)
    assert "rejected:" in process.stdout
    assert "coverage_check" in process.stdout
    assert "SchemaError: Coverage fails overall and in 1 of 2 groups" in process.stderr


def test_dropping_invalid_rows_does_not_hide_a_failure():
    settings = {"checks": coverage_check(CALIBRATION), "drop_invalid_rows": True}
    with pytest.raises(SchemaDefinitionError, match="drop_invalid_rows"):
        pa.DataFrameSchema(**settings).validate(DRIFTED, lazy=True)
    for rows in (DRIFTED, GOOD.drop("label")):
        with pytest.raises(SchemaErrors, match="coverage_check"):
            pandera.pandas.DataFrameSchema(**settings)(rows.to_pandas(), lazy=True)
    assert len(pandera.pandas.DataFrameSchema(**settings)(GOOD.to_pandas(), lazy=True)) == 2000


def test_a_check_can_be_turned_into_a_warning(form, library):
    check = coverage_check(CALIBRATION)
    check.raise_warning = True
    with pytest.warns(SchemaWarning, match="south"):
        library.DataFrameSchema(checks=check).validate(form(DRIFTED))


@pytest.mark.filterwarnings("ignore:.*backend")
def test_switching_back_ends_does_not_skip_the_check():
    schema = pa.DataFrameSchema(checks=coverage_check(CALIBRATION))
    schema.validate(GOOD)
    pandera.set_config(use_narwhals_backend=True)
    try:
        with pytest.raises(SchemaDefinitionError, match="narwhals"):
            schema.validate(DRIFTED.lazy())
    finally:
        pandera.set_config(use_narwhals_backend=False)
    with pytest.raises(SchemaError, match="south"):
        schema.validate(DRIFTED.lazy())


def test_the_check_does_not_belong_on_a_column(form, library):
    schema = library.DataFrameSchema({"label": library.Column(str, coverage_check(CALIBRATION))})
    with pytest.raises(SchemaDefinitionError, match="table-level check"):
        schema.validate(form(GOOD))


@pytest.mark.parametrize(
    ("calibration", "options", "code", "message"),
    [
        (CALIBRATION.head(1), {}, "corrupt_table", "truncated"),
        ("calibration", {}, "invalid_serialized_calibration", "path of its"),
        (None, {"label": "label"}, "missing_label_or_alpha", "alpha="),
        (CALIBRATION, {"rule": "exact"}, "invalid_choice", "rule='exact'"),
    ],
)
def test_invalid_arguments_are_rejected_at_definition(calibration, options, code, message):
    with pytest.raises(cp.InputError, match=message) as caught:
        coverage_check(calibration, **options)
    assert caught.value.code == code


def test_an_unpickled_check_runs_on_a_lazy_frame_in_a_new_process(tmp_path):
    schema = pa.DataFrameSchema(checks=coverage_check(CALIBRATION))
    (tmp_path / "inputs.pickle").write_bytes(pickle.dumps((schema, DRIFTED)))
    source = "import pickle\nschema, rows = pickle.load(open('inputs.pickle', 'rb'))\n"
    process = run_script(source + "schema.validate(rows.lazy())", tmp_path)
    assert "SchemaError: Coverage fails" in process.stderr


@pytest.mark.parametrize("library_name", ["polars", "pandas"])
def test_library_contract_of_the_patch(library_name):
    """Review the patch, and raise the version cap, if this fails."""
    assert pandera.__version__.startswith("0.37.")
    backend = import_module(f"pandera.backends.{library_name}.container").DataFrameSchemaBackend
    expected_parameters = {
        "subsample": ["check_obj", "head", "tail", "sample", "random_state"],
        "run_checks": ["check_obj", "schema"],
        "run_check": ["check_obj", "schema", "check", "check_index", "args"],
        "failure_cases_metadata": ["schema_name", "schema_errors"],
        "drop_invalid_rows": ["check_obj", "error_handler"],
    }
    for name, expected in expected_parameters.items():
        assert list(signature(getattr(backend, name)).parameters)[1:] == expected


def test_pandera_still_skips_ordinary_checks_on_a_lazy_frame():
    schema = pa.DataFrameSchema(checks=pa.Check(lambda _: False))
    assert_frame_equal(schema.validate(GOOD.lazy()).collect(), GOOD)


PACKED = GOOD.with_columns(p=pl.concat_list(ABC), odds=pl.struct(ABC))


@pytest.mark.parametrize(
    ("schema", "rows"),
    [
        (probability_schema(ABC), GOOD),
        (probability_schema(ABC, label="label"), GOOD),
        (probability_schema({0: "a", 1: "b", 2: "c"}), GOOD),
        (probability_schema("p", classes=ABC, label="label"), PACKED),
        (probability_schema("p", classes=[3, 1, 2]), PACKED),
        (probability_schema("odds"), PACKED),
        (probability_schema("a"), GOOD),
        (calibration_schema(), CALIBRATION),
        (prediction_set_schema(CALIBRATION), GOOD),
        (prediction_set_schema(ABC, sets="m"), cp.sets(GOOD, CALIBRATION, output="mask", name="m")),
        (prediction_set_schema([0, 1]), pl.DataFrame({"prediction_set": [[], [1, 0]]})),
    ],
)
def test_ready_schemas_accept_what_cp_frames_does_but_no_empty_table(schema, rows):
    for each in (schema, reload_schema(schema)):
        assert_frame_equal(each.validate(rows), rows)
        with pytest.raises(SchemaError, match=r"no rows|empty"):
            each.validate(rows.clear().lazy())


UNKNOWN_METHOD = CALIBRATION.with_columns(
    pl.col("cp_settings").struct.with_fields(method=pl.lit("future"))
)


def make_rows_with_set(labels):
    return pl.DataFrame({"prediction_set": [["a"], labels]})


@pytest.mark.parametrize(
    ("schema", "rows", "message"),
    [
        (probability_schema(ABC), GOOD.with_columns(pl.col(ABC) * 100), "percentages"),
        (probability_schema(ABC), GOOD.with_columns(b=float("nan")), "NaN"),
        (probability_schema(ABC), GOOD.drop("c"), "no probability column 'c'"),
        (probability_schema(["a", "b"]), GOOD, "sum to"),
        (probability_schema(ABC, label="region"), GOOD, "north|south"),
        (probability_schema(ABC, label="label"), UNCHECKABLE["null labels"], "null"),
        (calibration_schema(), CALIBRATION.head(1), "truncated"),
        (calibration_schema(), UNKNOWN_METHOD, "method 'future'"),
        (calibration_schema(), GOOD, "no calibration"),
        (prediction_set_schema(ABC), make_rows_with_set(["d"]), r"\['d'\] in row 1"),
        (prediction_set_schema(ABC), make_rows_with_set(["b", "b"]), "in row 1"),
        (prediction_set_schema(ABC), make_rows_with_set([None]), "in row 1"),
        (prediction_set_schema(ABC), make_rows_with_set(None), "None in row 1"),
        (prediction_set_schema(ABC), GOOD.drop("prediction_set"), "no prediction-set column"),
    ],
)
def test_ready_schemas_name_the_cause_also_in_a_lazy_frame(schema, rows, message):
    with pytest.raises(SchemaError, match=message):
        schema.validate(rows)
    with pytest.raises(SchemaErrors):
        reload_schema(schema).validate(rows.lazy(), lazy=True)
