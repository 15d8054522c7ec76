"""A new score changes one SQL file."""

import re
from pathlib import Path

import duckdb
import numpy as np
import pytest
from samples import make_synthetic_rows

from cp_frames.integrations.duckdb import read_macro_definitions

METHODS_PATH = Path(__file__).parents[2] / "sql" / "110_score_methods.sql"
CLASSES = [f"c{index:02}" for index in range(12)]


def compute_ranks(p):
    return 1 + (p[:, None, :] > p[:, :, None]).sum(axis=2)


@pytest.mark.parametrize(
    ("traits", "formula", "compute_scores"),
    [
        (["max_probability"], "1 - p / max_probability", lambda p: 1 - p / p.max(1, keepdims=True)),
        (["rank"], "rank - p", lambda p: compute_ranks(p) - p),
    ],
)
def test_new_score_needs_only_its_traits_and_formula(traits, formula, compute_scores):
    original = METHODS_PATH.read_text()
    extended = original.replace("'lac': [],", f"'lac': [], 'new': {traits},")
    extended = extended.replace("WHEN 'lac'", f"WHEN 'new' THEN {formula} WHEN 'lac'")
    rows = make_synthetic_rows(99, CLASSES)
    with duckdb.connect() as connection:
        connection.execute(read_macro_definitions().replace(original, extended))
        connection.register("rows", rows.to_arrow())
        connection.execute(f"""
            CREATE TABLE calibration AS
            FROM cp_calibrate('rows', 'label', {CLASSES}, method := 'new', alpha := 0.3)
        """)
        actual = connection.sql(f"FROM cp_sets('rows', 'calibration', {CLASSES})").pl()
    scores = compute_scores(rows.select(CLASSES).to_numpy())
    label_scores = scores[np.arange(99), [CLASSES.index(label) for label in rows["label"]]]
    is_member = scores <= np.sort(label_scores)[69]
    assert actual["prediction_set"].to_list() == [list(np.array(CLASSES)[row]) for row in is_member]


def test_other_files_name_methods_only_as_default_or_fast_path():
    methods = "|".join(re.findall(r"(?m)^    '(\w+)': \[", METHODS_PATH.read_text()))
    other_files = read_macro_definitions().replace(METHODS_PATH.read_text(), "")
    mentions = re.findall(rf"\b(?:{methods})\b", re.sub("--.*|method := 'lac'", "", other_files))
    assert mentions == ["lac", "lac", "top_k", "aps", "aps", "lac", "lac"]
