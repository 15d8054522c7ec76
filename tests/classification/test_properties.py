"""Generated calls hold each engine equal to the oracle, and so to the other engine.

CP_EXAMPLES is the number of calls, each with its options and schema. CP_BATCHED_EXAMPLES is the
number of small examples that run 200 to a call, as its groups. CP_SEED seeds Hypothesis.
"""

import os
from collections import Counter
from functools import cached_property

import oracle
import polars as pl
import pytest
from engines import ENGINES, POLARS, SQL
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st
from samples import get_strata
from strategies import draw_call, draw_from, draw_random

BATCH_SIZE = 200
SEED = int(os.environ.get("CP_SEED", 0))
CALL_COUNT = int(os.environ.get("CP_EXAMPLES", 30))
BATCH_COUNT = int(os.environ.get("CP_BATCHED_EXAMPLES", 1000)) // BATCH_SIZE
CALIBRATED_METHODS = ["raps", "lac", "aps", "saps", "margin", "top_k"]
METHODS = [*CALIBRATED_METHODS, "naive"]

pytestmark = pytest.mark.filterwarnings("ignore::cp_frames.CalibrationWarning")


def run_examples(assertion, example_count, *strategies, name=""):
    """Call `assertion` on drawn arguments: seeded by `name`, with no database and no deadline."""

    @seed(f"{SEED} {name}")
    @settings(
        max_examples=max(round(example_count), 1),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(st.tuples(*strategies))
    def run_example(arguments):
        assertion(*arguments)

    run_example()


class Expected:
    """The oracle's results for a call, which all engines are compared with."""

    def __init__(self, call):
        self.call = call
        self.calibrations = [
            oracle.Calibration(call.rows, alpha, **call.score_options, **call.stratum_options)
            for alpha in call.alphas
        ]
        self.sets = [
            [calibration.predict_set(row, **call.set_options) for row in call.new_rows]
            for calibration in self.calibrations
        ]
        last_label = call.set_options.get("include_last_label") or True
        self.p_options = {"smoothed": bool(call.draw_options), "include_last_label": last_label}

    @cached_property
    def p_values(self):
        calibration = self.calibrations[0]
        return [calibration.compute_p_values(row, **self.p_options) for row in self.call.new_rows]


# A run for each method: within one run, Hypothesis spends most examples on variants of a few.
@pytest.mark.parametrize("method", METHODS)
def test_engines_equal_oracle(method):
    run_examples(
        assert_engines_equal_oracle,
        CALL_COUNT / len(METHODS),
        draw_call(method),
        st.booleans(),
        name=method,
    )


@pytest.mark.parametrize("method", CALIBRATED_METHODS)
def test_engines_equal_oracle_on_batched_examples(method):
    calls, example_count = draw_call(method, BATCH_SIZE), BATCH_COUNT / len(CALIBRATED_METHODS)
    run_examples(
        assert_engines_equal_oracle, example_count, calls, st.booleans(), name=f"{method} batch"
    )


def assert_engines_equal_oracle(call, prefers_p_values):
    expected, tables, effects = Expected(call), [], []
    for engine in ENGINES.values():
        note(f"engine: {engine.name}")
        calibration = engine.calibrate(call.holdout, **call.options)
        assert_thresholds(calibration, call, expected)
        tables.append(calibration.to_dicts())
        # The order of summation differs between engines, so design effects agree to 1e-9 only.
        effects.append([row.pop("cp_design_effect") for row in tables[-1]])
        assert tables[-1] == tables[0]
        assert effects[-1] == approximate_values(effects[0])
        assert_sets(engine, calibration, call, expected)
        # Only one further call for each example, since each costs a query plan.
        if prefers_p_values and has_p_values(call, expected):
            assert_p_values(engine, call, expected)
        else:
            assert_scores(engine, call, expected)


def assert_thresholds(table, call, expected):
    for calibration in expected.calibrations:
        actual = table.filter(pl.col("alpha") == calibration.alpha)
        (stored,) = actual["cp_settings"].drop_nulls()
        assert stored["classes"] == calibration.classes
        assert (stored["penalty"], stored["k_reg"]) == (calibration.penalty, calibration.k_reg)
        # A weighted threshold depends on the new row, so only its sets can be compared.
        if "weight" not in call.options:
            assert get_strata(actual, call.by) == calibration.get_strata()


def assert_sets(engine, calibration, call, expected):
    is_randomized = call.set_options.get("include_last_label") == "randomized"
    options = call.set_options | (call.draw_options if is_randomized else {})
    scored = engine.sets(call.new, calibration, **options)
    assert scored.columns[: call.new.width] == call.new.columns
    assert [column.to_list() for column in scored[:, call.new.width :]] == expected.sets


def assert_scores(engine, call, expected):
    calibration, schema = expected.calibrations[0], call.schema
    options = schema.class_options | call.score_options | call.draw_options
    options |= {"alpha": calibration.alpha, "name": "actual"}
    actual = engine.scores(call.holdout, schema.label, schema.probs, **options)["actual"]
    scores_by_row = dict(zip(map(id, call.rows), actual, strict=True))
    assert [scores_by_row[id(row)] for row, _ in calibration.scored] == [
        score for _, score in calibration.scored
    ]


def has_p_values(call, expected):
    is_supported = call.stratum_options.get("per_class") in (True, False)
    return is_supported and expected.calibrations[0].scored


def assert_p_values(engine, call, expected):
    options = call.options | {"alpha": call.alphas[0]}
    del options["delta"]
    scores = engine.calibration_scores(call.holdout, **options)
    actual = engine.p_values(call.new, scores, **expected.p_options, **call.draw_options)
    assert [list(row.values()) for row in actual["p_values"]] == expected.p_values
    assert actual["credibility"].to_list() == [max(row) for row in expected.p_values]
    assert actual["confidence"].to_list() == [1 - sorted(row)[-2] for row in expected.p_values]


@st.composite
def draw_gate_example(draw):
    """Regions that span one to three strata, with coverage around the lowest passing value."""
    alpha, delta = draw(draw_from(0.1, 0.05, 0.3)), draw(draw_from(None, None, 0.2))
    # Region 0 has 100 rows of site 0, whose threshold is finite, so that a run is checked.
    sizes = [draw(draw_from(99, 300)), *(draw(draw_from(99, 5, 40, 300)) for _ in range(5))]
    options = {
        "rule": draw(draw_from("test", "test", "test", "observed", "certified")),
        "tolerance": draw(draw_from(None, None, 0.0, 0.02, 0.2)),
        "false_alarm": draw(draw_from(0.01, 0.01, 0.2)),
        "min_rows": draw(draw_from(30, 1)),
    }
    is_calibrated = draw(draw_from(True, True, True, False))
    random, rows, groups = draw(draw_random()), [], []
    for region in range(draw(draw_from(5, 1, 2, 25))):
        coverage = 1 - alpha * random.choice([0, 0.5, 1, 1.2, 1.5, 2, 2.5])
        strata = {}
        sites = random.sample(range(len(sizes)), random.choice([1, 1, 2, 3]))
        for site in sites if region else sorted({0, *sites[1:]}):
            row_count = random.choice([1, 10, 30, 100, 400]) if region else 100
            hits = [int(random.random() < coverage) for _ in range(row_count)]
            strata[site] = (sum(hits), row_count, sizes[site] if is_calibrated else None)
            rows += [(region, site, 1, [hit]) for hit in hits]
        groups.append(strata)
    scored = pl.DataFrame(rows, ["region", "site", "label", "prediction_set"], orient="row")
    expected = oracle.evaluate_gate(groups, alpha, **options, delta=delta)
    if not is_calibrated:
        return scored, None, options | {"label": "label", "alpha": alpha}, expected
    sites = [site for site, size in enumerate(sizes) for _ in range(size)]
    holdout = pl.DataFrame({"site": sites}).with_columns(label=1, p=0.5)
    calibration = POLARS.calibrate(holdout, "label", "p", alpha=alpha, by="site", delta=delta)
    return scored, calibration, options, expected


def approximate_values(values):
    return [None if x is None else pytest.approx(x, rel=1e-9, abs=1e-12) for x in values]


def test_gate_equals_oracle():
    run_examples(assert_gate_equals_oracle, CALL_COUNT / 2, draw_gate_example())


def assert_gate_equals_oracle(example):
    scored, calibration, options, expected = example
    scopes, statuses, p_values, shortfall_p_values = map(list, zip(*expected, strict=True))
    for engine in ENGINES.values():
        note(f"engine: {engine.name}")
        report = engine.check(scored, calibration, by="region", **options)
        assert report["scope"].to_list() == scopes
        assert report["status"].to_list() == statuses
        assert report["p_value"].to_list() == approximate_values(p_values)
        if options["rule"] == "test":
            assert report["shortfall_p_value"].to_list() == approximate_values(shortfall_p_values)
        assert report["blocks"].to_list() == [
            status == "fail" or scope == "run" for scope, status, *_ in expected
        ]
        for row in report.filter(pl.col("p_value").is_not_null()).iter_rows(named=True):
            passes = row["lowest_passing"] is not None and row["coverage"] >= row["lowest_passing"]
            assert passes == (row["status"] != "fail")


GATE_OPTIONS = st.fixed_dictionaries(
    {
        "per_class": st.booleans(),
        "rule": draw_from("test", "test", "observed", "certified"),
        "min_rows": draw_from(1, 5, 30),
        "strict": draw_from(False, False, True),
        "max_mean_size": draw_from(None, None, 2),
    }
)


@pytest.mark.parametrize("method", METHODS)
def test_sql_report_equals_polars(method):
    strategies = (draw_call(method), GATE_OPTIONS, draw_random())
    example_count = CALL_COUNT / 2 / len(METHODS)
    run_examples(assert_reports_equal, example_count, *strategies, name=f"{method} report")


def assert_reports_equal(call, options, random):
    """Any calibration, with unseen and absent groups, missing labels and any grouping."""
    calibration, label = POLARS.calibrate(call.holdout, **call.options), call.schema.label
    # The checked rows reuse calibration rows, which the fingerprints would reject.
    stored = pl.col("cp_settings")
    cleared = stored.struct.with_fields(fingerprints=pl.lit(None, pl.List(pl.Float64)))
    calibration = calibration.with_columns(pl.when(stored.is_not_null()).then(cleared))
    reused = call.holdout.sample(fraction=random.random(), seed=random.getrandbits(32))
    rows = pl.concat(
        [call.new, pl.DataFrame([reused.get_column(name) for name in call.new.columns])] * 2
    )
    labels = rows.get_column(label).scatter(random.sample(range(rows.height), 3), None)
    scored = POLARS.sets(rows.with_columns(labels), calibration, alpha=call.alphas[0])
    by = random.sample(call.by, random.randint(0, len(call.by)))
    options = options | {"alpha": call.alphas[0], "by": by}
    keys = ["scope", *by, "for_class"]
    expected, actual = (
        {tuple(row[name] for name in keys): row for row in report.to_dicts()}
        for report in (engine.check(scored, calibration, **options) for engine in (POLARS, SQL))
    )
    assert actual == {key: pytest.approx(row, abs=1e-9) for key, row in expected.items()}
    covered_counts = Counter(
        (*(row[name] for name in by), row[label] if options["per_class"] else None)
        for row in scored.to_dicts()
        if row[label] in row["prediction_set"]
    )
    groups = {key[1:]: row["covered"] for key, row in expected.items() if row["scope"] == "group"}
    assert covered_counts == Counter(groups)
