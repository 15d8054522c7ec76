"""Seeded simulations of each guarantee, at alpha = 0.1.

A trial is a fresh calibration with fresh test rows. Trials run together as the groups of one
call, and standard errors are taken over them.

    python benchmarks/guarantees.py
"""

import warnings

import numpy as np
import polars as pl

import cp_frames as cp

ALPHA = 0.1
RANDOMIZED = {"include_last_label": "randomized", "id": "id"}
METHODS = {
    "lac": ({}, {}),
    "margin": ({"method": "margin"}, {}),
    "aps, randomized": ({"method": "aps"}, RANDOMIZED),
    "raps, randomized": ({"method": "raps", "penalty": 0.05, "k_reg": 2}, RANDOMIZED),
    "saps, randomized": ({"method": "saps", "penalty": 0.1}, RANDOMIZED),
    "aps": ({"method": "aps"}, {}),
    "raps, tuned": ({"method": "raps"}, {}),
    "saps, tuned": ({"method": "saps"}, {}),
    "top_k": ({"method": "top_k"}, {}),
    "naive": ({"method": "naive"}, {}),
}


def make_overconfident_rows(random, label, signal, classes):
    """Rows of a model whose true logit stands `signal` above the noise."""
    logits = random.normal(size=(len(label), classes))
    logits[np.arange(len(label)), label] += signal
    p = np.exp(4 * logits)
    rows = {"p": p / p.sum(axis=1, keepdims=True), "label": label, "id": np.arange(len(label))}
    return pl.DataFrame(rows)


def make_trial_rows(random, trial_count, size, classes=5):
    """Class 0 and a fifth of the rows, which are marked `hard`, are harder than the rest."""
    label, hard = (
        random.integers(classes, size=trial_count * size),
        random.random(trial_count * size) < 0.2,
    )
    rows = make_overconfident_rows(random, label, 2.5 - 1.5 * hard - 1.0 * (label == 0), classes)
    return rows.with_columns(trial=np.repeat(np.arange(trial_count), size), hard=hard)


def summarize_trials(scored, by=()):
    """Coverage with its standard error over the trials, and the mean set size."""
    counts = scored.group_by("trial", *by).agg(
        rows=pl.len(),
        covered=cp.covers("prediction_set", "label").sum(),
        labels=pl.col("prediction_set").list.len().sum(),
    )
    rows, covered = pl.col("rows"), pl.col("covered")
    coverage = covered.sum() / rows.sum()
    columns = {
        "coverage": coverage,
        "error": ((covered - coverage * rows) ** 2).sum().sqrt() / rows.sum(),
        "size": pl.col("labels").sum() / rows.sum(),
    }
    return counts.group_by(by).agg(**columns).sort(by) if by else counts.select(**columns)


def calibrate_rows(rows, **options):
    return rows.cp.calibrate("label", "p", classes=range(rows["p"].dtype.size), **options)


def simulate_marginal_coverage(trial_count, n=50):
    random, results = np.random.default_rng(0), []
    holdout, new = make_trial_rows(random, trial_count, n), make_trial_rows(random, trial_count, 20)
    for name, (options, set_options) in METHODS.items():
        calibration = calibrate_rows(holdout, by=None if name == "naive" else "trial", **options)
        results.append(
            summarize_trials(new.cp.sets(calibration, **set_options)).with_columns(
                name=pl.lit(name)
            )
        )
    return pl.concat(results)


def simulate_conditional_coverage(trial_count, n=500):
    """LAC's coverage of each group and each class, under each conditioning."""
    random, results = np.random.default_rng(1), []
    holdout, new = (
        make_trial_rows(random, trial_count, n),
        make_trial_rows(random, trial_count, 200),
    )
    for name, options in {
        "pooled": {"by": "trial"},
        "by": {"by": ["trial", "hard"]},
        "per_class": {"by": "trial", "per_class": True},
        "max": {"by": "trial", "per_class": "max"},
    }.items():
        scored = new.cp.sets(calibrate_rows(holdout, **options))
        for by in ("hard", "label"):
            subgroup = pl.format(f"{by}={{}}", by)
            results.append(
                summarize_trials(scored, [by])
                .with_columns(name=pl.lit(name), subgroup=subgroup)
                .drop(by)
            )
    return pl.concat(results)


def simulate_undercoverage_rate(trial_count, delta, n=200):
    """The fraction of calibrations whose true coverage is below 1 − alpha.

    Scores are uniform here, so a threshold is its true coverage.
    """
    p = np.random.default_rng(2).random(trial_count * n)
    rows = pl.DataFrame({"p": p, "label": 1, "trial": np.repeat(np.arange(trial_count), n)})
    calibration = rows.cp.calibrate("label", "p", by="trial", delta=delta)
    return (calibration["threshold"] < 1 - ALPHA).mean()


def simulate_true_label_p_values(trial_count, method, smoothed, n=10):
    """One independent p-value of a true label for each trial."""
    random = np.random.default_rng(3)
    holdout, new = make_trial_rows(random, trial_count, n), make_trial_rows(random, trial_count, 1)
    scores = holdout.cp.calibration_scores(
        "label", "p", classes=range(5), by="trial", method=method
    )
    options = {"smoothed": True, "id": "id"} if smoothed else {}
    if method == "aps":
        options |= RANDOMIZED
    results = new.cp.p_values(scores, **options)["p_values"].struct.unnest().to_numpy()
    return results[np.arange(trial_count), new["label"].to_numpy()]


def simulate_covariate_shift(trial_count, n=500):
    """A feature moves from N(0, 1) to N(1, 1), and the model is weaker where it is large."""
    random = np.random.default_rng(4)

    def make_rows(size, centre):
        x, label = (
            random.normal(centre, size=trial_count * size),
            random.integers(5, size=trial_count * size),
        )
        return make_overconfident_rows(random, label, np.clip(2 - x, 0, 4), 5).with_columns(
            trial=np.repeat(np.arange(trial_count), size), ratio=np.exp(x - 0.5)
        )

    holdout, new = make_rows(n, 0), make_rows(100, 1)
    return pl.concat(
        summarize_trials(
            new.cp.sets(calibrate_rows(holdout, by="trial", weight=weight))
        ).with_columns(name=pl.lit("weighted" if weight else "plain"))
        for weight in (None, "ratio")
    )


def simulate_many_classes(trial_count, rows_per_class, classes=100):
    """Coverage, its mean distance from 1 − alpha over the classes, and the set size."""
    random, results = np.random.default_rng(5), []
    signal = np.linspace(1.5, 4.5, classes)
    for trial in range(trial_count):
        labels = (
            random.integers(classes, size=classes * rows_per_class),
            np.arange(50_000) % classes,
        )
        holdout, new = (
            make_overconfident_rows(random, label, signal[label], classes) for label in labels
        )
        for per_class in (False, True, "clustered"):
            seed = {"seed": trial} if per_class == "clustered" else {}
            calibration = calibrate_rows(holdout, per_class=per_class, **seed)
            report = new.cp.sets(calibration).cp.coverage(calibration, per_class=True)
            results.append(
                report.select(
                    pl.col("coverage").mean(),
                    name=pl.lit(str(per_class)),
                    gap=(pl.col("coverage") - (1 - ALPHA)).abs().mean(),
                    size=pl.col("mean_size").mean(),
                )
            )
    error = pl.col("coverage").std() / trial_count**0.5
    by_name = pl.concat(results).group_by("name", maintain_order=True)
    return by_name.agg(pl.all().mean(), error=error)


def main():
    warnings.simplefilter("ignore", cp.CalibrationWarning)
    pl.Config(
        tbl_rows=-1, float_precision=4, tbl_formatting="MARKDOWN", tbl_hide_dataframe_shape=True
    )
    print("50 calibration rows, 20,000 trials", simulate_marginal_coverage(20_000), sep="\n")
    print("500 calibration rows, 2,000 trials", simulate_conditional_coverage(2_000), sep="\n")
    for delta in (None, 0.1, 0.01):
        print(
            f"delta={delta}: {simulate_undercoverage_rate(20_000, delta):.2%} of 20,000 fall short"
        )
    for method, smoothed in [("top_k", False), ("top_k", True), ("lac", True), ("aps", True)]:
        p = simulate_true_label_p_values(100_000, method, smoothed)
        fractions = ", ".join(f"P(p ≤ {level}) = {(p <= level).mean():.4f}" for level in (0.1, 0.5))
        print(f"{method}, smoothed={smoothed}, 100,000 trials: {fractions}")
    print("covariate shift, 2,000 trials", simulate_covariate_shift(2_000), sep="\n")
    for rows in (10, 30, 100):
        print(
            f"100 classes, {rows} rows each, 20 trials", simulate_many_classes(20, rows), sep="\n"
        )


if __name__ == "__main__":
    main()
