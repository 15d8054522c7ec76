"""Small tables that several test files use."""

import numpy as np
import oracle
import polars as pl

ABC = ["a", "b", "c"]

# The true labels' LAC scores are 0.1, 0.2, ..., 0.9.
NINE = pl.DataFrame(
    [
        (0.90, 0.06, 0.04, "a"),
        (0.15, 0.80, 0.05, "b"),
        (0.10, 0.20, 0.70, "c"),
        (0.60, 0.30, 0.10, "a"),
        (0.30, 0.50, 0.20, "b"),
        (0.35, 0.25, 0.40, "c"),
        (0.30, 0.55, 0.15, "a"),
        (0.75, 0.20, 0.05, "b"),
        (0.50, 0.40, 0.10, "c"),
    ],
    schema=[*ABC, "label"],
    orient="row",
)


def make_table(*rows, columns=ABC):
    return pl.DataFrame(rows, schema=columns, orient="row")


def make_synthetic_rows(row_count, classes=ABC, seed=0):
    """A well-calibrated model's output, with columns for every option."""
    random = np.random.default_rng(seed)
    p = random.dirichlet(np.full(len(classes), 0.5), row_count)
    label_indices = (p.cumsum(axis=1)[:, :-1] < random.random((row_count, 1))).sum(axis=1)
    return pl.from_numpy(p, schema=[str(name) for name in classes], orient="row").with_columns(
        label=pl.Series(classes).gather(label_indices),
        region=pl.Series(random.choice(["north", "south"], row_count)),
        u=random.random(row_count),
        id=random.permutation(row_count),
        weight=random.uniform(0.2, 3, row_count),
    )


def to_oracle_rows(frame, classes=ABC, by=(), auxiliary_columns=()):
    """The rows of a wide table, as the oracle takes them."""
    return [
        oracle.Row(
            {name: row[str(name)] for name in classes},
            row.get("label"),
            tuple(row[name] for name in by),
            **{name: row[name] for name in auxiliary_columns},
        )
        for row in frame.iter_rows(named=True)
    ]


def get_strata(calibration, by=()):
    """A calibration table in the form of `oracle.Calibration.get_strata`."""
    return {
        (tuple(row[name] for name in by), row["for_class"]): (row["n_cal"], row["threshold"])
        for row in calibration.iter_rows(named=True)
    }


def get_sets(scored):
    return scored["prediction_set"].to_list()


def make_scored_rows(counts):
    """Scored rows of classes a and b, from {region: (covered, rows)}."""
    hits = np.concatenate([np.arange(rows) < covered for covered, rows in counts.values()])
    sizes = [rows for _, rows in counts.values()]
    return pl.DataFrame(
        {
            "region": pl.Series(list(counts)).gather(np.repeat(range(len(sizes)), sizes)),
            "label": "a",
            "prediction_set": pl.Series([["b"], ["a"]]).gather(hits.astype(int)),
        }
    )


def make_holdout_rows(sizes):
    """Labelled rows of classes a and b, from {region: rows}."""
    rows = make_scored_rows({region: (0, size) for region, size in sizes.items()}).drop(
        "prediction_set"
    )
    a = pl.Series(np.random.default_rng(0).random(rows.height))
    return rows.with_columns(a=a, b=1 - a)
