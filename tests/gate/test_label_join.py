import polars as pl
import pytest

import cp_frames as cp

ROWS = pl.DataFrame({"id": [3, 1, 2, None, None], "shop": "a", "p": [0.3, 0.1, 0.2, 0.4, 0.5]})
LABELS = pl.DataFrame({"id": [1, 3, 9, None], "shop": "a", "label": [10, 30, 90, 0], "other": 1})


@pytest.mark.parametrize("key_type", [pl.Int64, pl.UInt8, pl.Float64, pl.String])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_rows_keep_their_order_and_unmatched_ones_are_counted(key_type, is_lazy):
    labels = LABELS.cast({"id": key_type})
    with pytest.warns(cp.CalibrationWarning) as warnings:
        joined = (ROWS.lazy() if is_lazy else ROWS).cp.join_labels(labels, ["id", "shop"])
    expected = ROWS.with_columns(label=pl.Series([30, 10, None, None, None]))
    assert (joined.collect() if is_lazy else joined).equals(expected)
    assert warnings[0].message.parameters == {"row_count": 3, "label_count": 2}


@pytest.mark.parametrize("table", ["predictions", "labels"])
def test_duplicate_key_is_an_error(table):
    tables = {"predictions": ROWS, "labels": LABELS}
    tables[table] = pl.concat([tables[table], tables[table].filter(id=3)])
    with pytest.raises(cp.InputError) as raised:
        cp.join_labels(*tables.values(), "id")
    assert raised.value.code == "duplicate_join_key"
    assert raised.value.parameters == {"table": table, "key": "id=3"}
