"""Where constant-width intervals undercover, and what fixes it, on diamond prices.

The input is a Parquet file derived from ggplot2's diamonds data (MIT licence), with the columns
`price`, `split` ("calibration" or "test"), and the outputs of models that were trained on other
rows: `prediction`, the expected absolute error `scale`, and the quantiles `q_low` and `q_high`.
"""

import argparse
from pathlib import Path

import polars as pl

import cp_frames as cp

BAND_EDGES = [1_000, 2_500, 5_000, 10_000]
CONFIGURATIONS = {
    "absolute": {"prediction": "prediction"},
    "cqr": {"lower": "q_low", "upper": "q_high"},
    "normalized": {"prediction": "prediction", "scale": "scale"},
    "absolute by band": {"prediction": "prediction", "by": "band"},
    "normalized by band": {"prediction": "prediction", "scale": "scale", "by": "band"},
}


def read_diamonds(path):
    """The rows with `band`: the lower edge of the predicted price, which new rows have too."""
    edges = (pl.when(pl.col("prediction") >= edge).then(edge) for edge in BAND_EDGES)
    return pl.read_parquet(path).with_columns(band=pl.max_horizontal(0, *edges))


def evaluate_configuration(holdout, test, options):
    calibration = cp.calibrate_intervals(holdout, "price", lower_limit=0, **options)
    intervals = cp.predict_intervals(test, calibration)
    overall = cp.coverage(intervals, calibration, by=[]).row(0, named=True)
    report = cp.check(intervals, calibration, by="band")
    return {
        "overall": f"{overall['coverage']:.1%}",
        **{
            f"${band:,}+": f"{value:.1%}"
            for band, value in report.select("band", "coverage").rows()
        },
        "mean width": f"${overall['mean_width']:,.0f}",
        "gate": "holds" if cp.holds(report) else "blocks",
    }


def main(path):
    rows = read_diamonds(path)
    holdout, test = rows.filter(split="calibration"), rows.filter(split="test")
    table = pl.DataFrame(
        {"method": name, **evaluate_configuration(holdout, test, options)}
        for name, options in CONFIGURATIONS.items()
    )
    print("Coverage by predicted price, for a target of 90%\n")
    with pl.Config(
        tbl_formatting="ASCII_MARKDOWN",
        tbl_hide_column_data_types=True,
        tbl_hide_dataframe_shape=True,
        tbl_cols=-1,
        tbl_width_chars=200,
    ):
        print(table, end="\n\n")
    print(
        cp.recommend(
            holdout,
            "price",
            prediction="prediction",
            scale="scale",
            lower="q_low",
            upper="q_high",
            by="band",
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the scored diamonds file")
    path = parser.parse_args().path
    if not path.is_file():
        parser.error(f"no diamonds file at {path}.\n\n{__doc__}")
    main(path)
