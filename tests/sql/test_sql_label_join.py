import duckdb
import polars as pl
import pytest

from cp_frames.integrations.duckdb import install

QUERY = "FROM cp_join_labels('rows', 'labels', ['id', 'shop'])"


@pytest.fixture(scope="module")
def connection():
    with duckdb.connect() as connection:
        install(connection)
        yield connection


@pytest.fixture(autouse=True)
def tables(connection):
    connection.execute("""
        CREATE OR REPLACE TABLE rows AS SELECT unnest([3, 1, 2, NULL, NULL]) AS id, 'a' AS shop;
        CREATE OR REPLACE TABLE labels AS
        SELECT 'a' AS shop, unnest([1, 3, 9, NULL])::BIGINT AS id, unnest([10, 30, 90, 0]) AS label
    """)


def test_rows_keep_their_order_and_a_null_key_matches_nothing(connection):
    expected = {"id": [3, 1, 2, None, None], "shop": "a", "label": [30, 10, None, None, None]}
    assert connection.sql(QUERY).pl().equals(pl.DataFrame(expected))


@pytest.mark.parametrize(
    ("statement", "code"),
    [
        ("INSERT INTO rows FROM rows WHERE id = 2", "duplicate_join_key"),
        ("INSERT INTO labels FROM labels WHERE id = 9", "duplicate_join_key"),
        ("ALTER TABLE rows ADD COLUMN Label INTEGER", "label_in_both_tables"),
    ],
)
def test_ambiguous_labels_are_an_error(connection, statement, code):
    connection.execute(statement)
    with pytest.raises(duckdb.InvalidInputException, match=code):
        connection.sql(QUERY).fetchall()
