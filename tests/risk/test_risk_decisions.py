"""Decisions for new rows, the gate on them, and the errors of both."""

import re
from datetime import date

import numpy as np
import polars as pl
import pytest
from expected_errors import ExpectedError

import cp_frames as cp
from benchmarks.risk import RISKS, calibrate_lists, make_label_lists
from cp_frames._risk.curves import compute_risk_curve

pytestmark = pytest.mark.filterwarnings("ignore::cp_frames.CalibrationWarning")

CLASSES = ["ok", "fraud"]


def make_rows(seed, row_count=3000):
    random = np.random.default_rng(seed)
    p = random.beta(0.3, 0.3, row_count)
    columns = {
        "ok": 1 - p,
        "fraud": p,
        "label": np.where(random.random(row_count) < p, "fraud", "ok"),
        "group": random.choice(["a", "b"], row_count),
    }
    return pl.DataFrame(columns).with_columns(day=pl.date(2025, 1, pl.int_range(pl.len()) % 20 + 1))


HOLDOUT, NEW_ROWS = make_rows(0), make_rows(1)
LISTS = make_label_lists(np.random.default_rng(0), 2000, 5)[0]


def calibrate(risk="selective_error", rows=HOLDOUT, **options):
    return cp.calibrate_risk(rows, "label", CLASSES, risk=risk, **options)


def pack_layouts(rows):
    return rows.with_columns(
        struct=pl.struct(CLASSES), list=pl.concat_list(CLASSES), array=pl.concat_arr(CLASSES)
    )


@pytest.mark.parametrize("risk", ["selective_error", "false_discovery_rate"])
@pytest.mark.parametrize(
    ("probs", "classes"),
    [(CLASSES, None), ("struct", None), ("list", CLASSES), ("array", CLASSES), ("fraud", CLASSES)],
)
def test_decisions_follow_threshold_in_every_layout(risk, probs, classes):
    table = cp.calibrate_risk(pack_layouts(HOLDOUT), "label", probs, classes=classes, risk=risk)
    threshold, fraud, ok = calibrate(risk)["threshold"].item(), pl.lit("fraud"), pl.lit("ok")
    expected = pl.when(pl.col("fraud") >= threshold).then(fraud)
    expected = (
        expected.when(pl.col("ok") >= threshold).then(ok)
        if risk == "selective_error"
        else expected.otherwise(ok)
    )
    decided = cp.predict_decisions(pack_layouts(NEW_ROWS).lazy(), table).collect()
    assert decided["decision"].to_list() == NEW_ROWS.select(expected).to_series().to_list()
    assert cp.holds(cp.check(decided, table))


def test_positive_class_is_stored_and_survives_another_layout():
    table = calibrate("false_negative_rate", positive="ok")
    assert table["for_class"].item() == "ok"
    moved = NEW_ROWS.select(q="fraud")
    decisions = cp.predict_decisions(moved, table, probs="q", classes=CLASSES)["decision"]
    assert ((decisions == "ok") == (NEW_ROWS["ok"] >= table["threshold"].item())).all()
    numbered = HOLDOUT.with_columns(label=pl.col("label") == "fraud")
    table = cp.calibrate_risk(
        numbered, "label", {True: "fraud", False: "ok"}, risk="false_negative_rate"
    )
    assert table["for_class"].item() is True


def test_tied_top_labels_give_first_class():
    rows = pl.DataFrame({"p": [[0.4, 0.2, 0.4]] * 50, "label": "a"})
    table = cp.calibrate_risk(rows, "label", "p", classes=["c", "b", "a"])
    assert cp.predict_decisions(rows, table)["decision"].unique().to_list() == ["a"]


@pytest.mark.parametrize("risk", RISKS)
def test_tied_scores_keep_their_decisions_in_float32(risk):
    rows = HOLDOUT.with_columns(pl.col(CLASSES).round(1))
    table = calibrate(risk, rows, alpha=[0.05, 0.1, 0.2])
    narrow = cp.predict_decisions(rows.cast(dict.fromkeys(CLASSES, pl.Float32)), table)
    assert narrow.drop(CLASSES).equals(cp.predict_decisions(rows, table).drop(CLASSES))


def test_unseen_group_and_earlier_row_are_not_decided():
    history = pl.concat(
        calibrate(
            "false_negative_rate", rows, by="group", time="day", valid_from=date(2025, 1, day)
        )
        for rows, day in ((HOLDOUT[:500], 5), (HOLDOUT[500:], 10))
    )
    rows = NEW_ROWS.with_columns(pl.col("group").replace("b", "c"))
    thresholds, day = history.filter(group="a")["threshold"], pl.col("day").dt.day()
    threshold = pl.when(day >= 10).then(thresholds[1]).when(day >= 5).then(thresholds[0])
    expected = pl.when(group="a").then(pl.col("fraud") >= threshold)
    decided = cp.predict_decisions(rows, history)
    assert decided.select((pl.col("decision") == "fraud").eq_missing(expected).all()).item()
    assert not cp.holds(cp.check(decided, history))
    assert compute_risk_curve(rows, history).filter("is_chosen")["threshold"].equals(thresholds)
    with ExpectedError("unseen_group").assert_raised():
        cp.predict_decisions(rows, history, unseen="error")


def test_label_lists_get_every_label_that_reaches_threshold():
    names = ["e", "d", "c", "b", "a"]
    rows = LISTS.with_columns(
        pl.col("labels").list.eval(pl.lit(pl.Series(names)).gather(pl.element()))
    )
    table = cp.calibrate_risk(rows[:1000], "labels", "p", classes=names, risk="false_negative_rate")
    threshold, decided = table["threshold"].item(), cp.predict_decisions(rows[1000:], table)
    expected = [
        sorted(c for c, p in zip(names, row, strict=True) if p >= threshold) for row in decided["p"]
    ]
    assert decided["decision"].to_list() == expected
    losses = [len(set(truth) - set(found)) / len(truth) for _, truth, found in decided.rows()]
    report = cp.check(decided, table).row(0, named=True)
    assert (report["risk"], report["status"]) == (pytest.approx(np.mean(losses)), "pass")
    assert compute_risk_curve(decided, table).filter("is_chosen")["risk"].item() == pytest.approx(
        report["risk"]
    )
    assert not cp.holds(cp.check(decided.with_columns(pl.col("labels").shuffle(0)), table))
    assert not cp.holds(cp.check(decided.with_columns(pl.col("labels").list.head(0)), table))
    unknown = decided.with_columns(pl.col("labels").list.concat(pl.lit("z")))
    risk = cp.coverage(unknown, table)["risk"].item()
    assert compute_risk_curve(unknown, table).filter("is_chosen")["risk"].item() == pytest.approx(
        risk
    )
    assert risk > 0.3


def test_empty_frames_keep_decision_type():
    assert cp.predict_decisions(NEW_ROWS.clear(), calibrate()).schema["decision"] == pl.String
    decided = cp.predict_decisions(LISTS.clear(), calibrate_lists(LISTS, 0.05))
    assert decided.schema["decision"] == LISTS.schema["labels"]


@pytest.mark.parametrize(
    ("risk", "applies"),
    [
        ("selective_error", pl.col("decision").is_not_null()),
        ("false_discovery_rate", pl.col("decision") == "fraud"),
        ("false_positive_rate", pl.col("label") == "ok"),
        ("false_negative_rate", pl.col("label") == "fraud"),
    ],
    ids=RISKS,
)
def test_gate_tests_risk_on_rows_that_it_applies_to(risk, applies):
    table = calibrate(risk, unit="day")
    decided = cp.predict_decisions(NEW_ROWS, table)
    counted, report = decided.filter(applies), cp.check(decided, table).row(0, named=True)
    assert report["n_rows"] == counted.height
    assert report["risk"] == pytest.approx((counted["label"] != counted["decision"]).mean())
    assert report["n_unlabelled"] == 0
    table = calibrate(risk)
    assert cp.holds(cp.check(decided, table))
    assert cp.holds(cp.monitor_coverage(decided, table, time="day"))
    shuffled = decided.with_columns(pl.col("label").shuffle(0))
    assert cp.check(shuffled, table)["status"].to_list() == ["fail"]
    assert not cp.holds(cp.monitor_coverage(shuffled, table, time="day"))


@pytest.mark.parametrize("risk", RISKS)
def test_run_without_decisions_or_their_labels_is_unverified(risk):
    table = calibrate(risk)
    decided = cp.predict_decisions(NEW_ROWS, table).drop(CLASSES)
    runs = [
        decided.clear(),
        decided.with_columns(decision=None),
        decided.with_columns(label=pl.when(pl.col("decision").is_null()).then("label")),
        decided.with_columns(label=pl.lit("")),
    ]
    if risk in ("false_discovery_rate", "false_positive_rate"):
        runs.append(decided.with_columns(decision=pl.lit("ok")))
    for rows in runs:
        report = cp.check(rows, table, max_unchecked=1)
        assert (cp.holds(report), set(report["status"])) == (False, {"too_few_rows"})


def test_gate_compares_labels_of_another_type():
    rows = HOLDOUT.with_columns(label=(pl.col("label") == "fraud").cast(pl.Int64))
    table = cp.calibrate_risk(rows[:1500], "label", "fraud", risk="false_discovery_rate")
    decided = cp.predict_decisions(rows[1500:], table)
    expected = cp.check(decided, table).drop("for_class")
    for dtype in (pl.Boolean, pl.Float64, pl.String, pl.UInt8):
        assert cp.check(decided.cast({"label": dtype}), table).drop("for_class").equals(expected)


def test_drift_is_detected_without_labels():
    table, rows = calibrate(), NEW_ROWS.drop("label")
    assert cp.detect_drift(rows, table)["status"].to_list() == ["stable"]
    uncertain = rows.with_columns(pl.col(CLASSES) * 0.8 + 0.1)
    assert cp.detect_drift(uncertain, table)["status"].to_list() == ["drift"]


@pytest.mark.parametrize(
    ("code", "change"),
    [
        (
            "sets_of_another_calibration",
            {"decision": pl.when(decision=pl.col("label")).then("decision")},
        ),
        (
            "unknown_decision",
            {
                "decision": pl.when(pl.int_range(pl.len()) == 0)
                .then(pl.lit("review"))
                .otherwise("decision")
            },
        ),
        ("near_match", {"label": pl.col("label").str.to_uppercase()}),
        ("invalid_decision_type", {"decision": pl.concat_list("decision")}),
    ],
)
def test_gate_refuses_invalid_decisions(code, change):
    table = calibrate()
    with ExpectedError(code).assert_raised():
        cp.check(cp.predict_decisions(NEW_ROWS, table).with_columns(**change), table)


def test_gate_refuses_calibration_rows():
    table = calibrate()
    with ExpectedError("calibration_rows_checked").assert_raised():
        cp.check(cp.predict_decisions(HOLDOUT, table), table)


THREE_CLASSES = pl.DataFrame({"a": 0.5, "b": 0.3, "c": 0.2, "label": ["a"]})
INVALID_CALLS = {
    "risk_needs_two_classes": lambda: cp.calibrate_risk(
        THREE_CLASSES, "label", list("abc"), risk="false_positive_rate"
    ),
    "alpha_for_each_class": lambda: calibrate(alpha={"ok": 0.1, "fraud": 0.01}),
    "invalid_choice": lambda: calibrate("precision"),
    "risk_needs_delta": lambda: calibrate(delta=None),
    "unused_positive": lambda: calibrate(positive="ok"),
    "unknown_positive": lambda: calibrate("false_positive_rate", positive="spam"),
    "label_selects_threshold": lambda: calibrate(by="label"),
    "empty_calibration_data": lambda: calibrate(rows=HOLDOUT.clear()),
    "null_label": lambda: calibrate(rows=HOLDOUT.with_columns(pl.col("label").shift())),
    "invalid_probability": lambda: calibrate(rows=HOLDOUT.lazy().with_columns(ok=np.nan)).collect(),
    "invalid_probability_sum": lambda: cp.predict_decisions(
        NEW_ROWS.with_columns(ok=1.0), calibrate()
    ),
    "label_lists_unsupported": lambda: cp.calibrate_risk(LISTS, "labels", "p", classes=range(5)),
    "unknown_label": lambda: calibrate_lists(LISTS.with_columns(labels=[0, 7]), 0.05),
    "repeated_true_label": lambda: calibrate_lists(
        LISTS.with_columns(labels=[0, 1, 0, 0, 1]), 0.05
    ),
    "class_mismatch": lambda: cp.predict_decisions(NEW_ROWS, calibrate(), classes=["x", "y"]),
    "wrong_task": lambda: cp.sets(NEW_ROWS, calibrate()),
}


def test_probabilities_of_label_lists_must_be_in_range():
    with ExpectedError("invalid_probability", cause=re.compile("sigmoid")).assert_raised():
        calibrate_lists(LISTS.with_columns(pl.col("p") * 2), 0.05)


@pytest.mark.parametrize("code", INVALID_CALLS)
def test_invalid_call_raises(code):
    with ExpectedError(code).assert_raised():
        INVALID_CALLS[code]()
