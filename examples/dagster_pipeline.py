"""A Dagster pipeline in which a blocking coverage check precedes publishing.

Run `python examples/dagster_pipeline.py` for one run on ordinary rows and one after a drift.
"""

import dagster as dg
import numpy as np
import polars as pl

import cp_frames as cp
from cp_frames.integrations.dagster import coverage_check

CLASSES = ["cat", "dog", "lion"]


class Batch(dg.Config):
    drifted: bool = False


def simulate_rows(row_count: int, seed: int, *, drifted: bool = False) -> pl.DataFrame:
    """A model's probabilities and the true labels. A drift makes it uninformative in the south."""
    random = np.random.default_rng(seed)
    probs = random.dirichlet([0.3, 0.3, 0.3], row_count)
    region = random.choice(["north", "south"], row_count)
    true_probs = np.where(drifted & (region == "south")[:, None], 1 / 3, probs)
    label = pl.Series(CLASSES).gather(random.multinomial(1, true_probs).argmax(axis=1))
    return pl.DataFrame(probs, CLASSES).with_columns(region=region, label=label)


@dg.asset
def calibration() -> pl.DataFrame:
    return cp.calibrate(simulate_rows(4000, seed=0), "label", CLASSES, by="region")


@dg.asset
def scored(config: Batch, calibration: pl.DataFrame) -> pl.DataFrame:
    return cp.sets(simulate_rows(2000, seed=1, drifted=config.drifted), calibration)


@dg.asset
def published(scored: pl.DataFrame) -> pl.DataFrame:
    return scored.select("region", "prediction_set")


assets = [calibration, scored, published]
checks = [coverage_check(scored, calibration, max_mean_size=2.5)]
defs = dg.Definitions(assets=assets, asset_checks=checks)

if __name__ == "__main__":
    for drifted in (False, True):
        config = dg.RunConfig(
            ops={"scored": Batch(drifted=drifted)},
            loggers={"console": {"config": {"log_level": "CRITICAL"}}},
        )
        # The instance of `materialize` is a temporary one, which sends no telemetry.
        run = dg.materialize([*assets, *checks], run_config=config, raise_on_error=False)
        (evaluation,) = run.get_asset_check_evaluations()
        is_published = bool(run.asset_materializations_for_node("published"))
        print(f"drifted: {drifted}, published: {is_published}")
        print(evaluation.metadata["verdict"].value, end="\n\n")
