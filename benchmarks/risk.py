"""Risk control: each guarantee against the true risk, and decisions and times beside MAPIE.

A population is a finite table that calibration rows are drawn from with replacement, so the true
risk of a threshold is exact. Trials run together as the groups of one call.

    python -m benchmarks.risk
"""

import warnings
from functools import partial

import numpy as np
import polars as pl

import cp_frames as cp
from benchmarks.timing import format_ratio, measure_milliseconds, print_header, print_row

ALPHA, DELTA = 0.1, 0.05
RISKS = ("selective_error", "false_discovery_rate", "false_positive_rate", "false_negative_rate")
POPULATION_SIZE = 100_000
# Each scenario's calibration size, the Beta distribution of its scores, and the true probability.
SCENARIOS = {
    "calibrated": (1000, (0.4, 0.4), lambda p: p),
    "small": (100, (0.2, 0.2), lambda p: p),
    "tied": (1000, (0.4, 0.4), lambda p: p),
    "rare positives": (2000, (0.01, 0.2), lambda p: p),
    "overconfident": (1000, (0.2, 0.2), lambda p: 0.07 + 0.86 * p),
    "not monotone": (1000, (0.4, 0.4), lambda p: np.where(p > 0.995, 0.8, p)),
    "constant risk of 0.101": (1000, (1, 1), lambda p: np.full(len(p), 0.899)),
}


def make_population(random, scenario):
    """Scores, and each one's true probability of the positive class."""
    _, shape, get_truth = SCENARIOS[scenario]
    p = random.beta(*shape, POPULATION_SIZE)
    p = p.round(1) if scenario == "tied" else p
    return p, get_truth(p)


def sum_from_threshold(scores, values, thresholds):
    """For each threshold, the sum of the `values` whose score reaches it."""
    order = scores.argsort()
    sums = np.append(values[order][::-1].cumsum()[::-1], 0)
    return sums[scores[order].searchsorted(thresholds)]


def compute_true_risk(risk, p, truth, thresholds):
    """The risk, which is 0 without decisions, and the fraction decided."""
    scores, errors = p, 1 - truth
    if risk == "selective_error":
        scores, errors = np.maximum(p, 1 - p), np.where(p > 0.5, 1 - truth, truth)
    decided = sum_from_threshold(scores, np.ones(len(p)), thresholds)
    error_sums = sum_from_threshold(scores, errors, thresholds)
    if risk == "false_negative_rate":
        risks = (1 - (decided - error_sums) / truth.sum()) * np.isfinite(thresholds)
    else:
        risks = error_sums / (errors.sum() if risk == "false_positive_rate" else decided.clip(1))
    return risks, decided / len(p)


def simulate_two_classes(scenario, trial_count, risks=RISKS):
    """For each risk, each trial's true risk and fraction decided."""
    random, size = np.random.default_rng(0), SCENARIOS[scenario][0]
    p, truth = make_population(random, scenario)
    indices = random.integers(len(p), size=trial_count * size)
    rows = pl.DataFrame(
        {
            "p": p[indices],
            "label": random.random(len(indices)) < truth[indices],
            "trial": np.arange(trial_count).repeat(size),
        }
    )
    results = {}
    for risk in risks:
        table = cp.calibrate_risk(
            rows, "label", "p", risk=risk, alpha=ALPHA, delta=DELTA, by="trial"
        )
        results[risk] = compute_true_risk(risk, p, truth, table["threshold"].to_numpy())
    return results


def make_label_lists(random, row_count, class_count):
    """A frame, and its probabilities and true labels as matrices. Each row has a label."""
    p = random.beta(0.5, 1.5, (row_count, class_count))
    truth = random.random(p.shape) < p
    truth[np.arange(row_count), p.argmax(axis=1)] |= ~truth.any(axis=1)
    indices = pl.Series(np.where(truth, np.arange(class_count), -1)).arr.to_list()
    return pl.DataFrame({"p": p, "labels": indices.list.filter(pl.element() >= 0)}), p, truth


def calibrate_lists(rows, delta, by=None):
    classes = range(rows.schema["p"].size)
    options = {"risk": "false_negative_rate", "alpha": ALPHA, "delta": delta, "by": by}
    return cp.calibrate_risk(rows, "labels", "p", classes=classes, **options)


def simulate_label_lists(size, delta, trial_count):
    """Each trial's true risk."""
    random = np.random.default_rng(0)
    population, p, truth = make_label_lists(random, POPULATION_SIZE // 5, 6)
    rows = population[random.integers(len(p), size=trial_count * size)]
    rows = rows.with_columns(trial=np.arange(trial_count).repeat(size))
    thresholds = calibrate_lists(rows, delta, "trial")["threshold"].to_numpy()
    weights = truth / truth.sum(axis=1, keepdims=True) / len(p)
    return 1 - sum_from_threshold(p.ravel(), weights.ravel(), thresholds)


def simulate_guarantees(trial_count=2000):
    title = f"Calibrations with a true risk above {ALPHA}, of {trial_count:,} at delta={DELTA}"
    print_header(title, "scenario", "rows", *RISKS)
    for scenario, (size, *_) in SCENARIOS.items():
        results = simulate_two_classes(scenario, trial_count).values()
        print_row(scenario, size, *(f"{(risks > ALPHA).mean():.1%}" for risks, _ in results))
    print_header("Label lists", "rows", "above alpha", "mean risk", "mean risk with delta=None")
    for size in (50, 500):
        risks, conformal = (
            simulate_label_lists(size, delta, trial_count) for delta in (DELTA, None)
        )
        print_row(
            size, f"{(risks > ALPHA).mean():.1%}", f"{risks.mean():.4f}", f"{conformal.mean():.4f}"
        )


def calibrate_mapie(p, labels, metric):
    """MAPIE's threshold with its defaults, or +inf where it finds none."""
    from mapie.risk_control import BinaryClassificationController

    controller = BinaryClassificationController(lambda x: x, metric, 1 - ALPHA, 1 - DELTA)
    threshold = controller.calibrate(p, labels).best_predict_param
    return np.inf if threshold is None else threshold


def calibrate_mapie_lists(p, truth, **options):
    from mapie.risk_control import MultiLabelClassificationController

    controller = MultiLabelClassificationController(lambda x: x, target_level=1 - ALPHA, **options)
    # One call would hold rows × classes × 100 thresholds in memory.
    for start in range(0, len(p), 10_000):
        controller.compute_risks(p[start : start + 10_000], truth[start : start + 10_000])
    return controller.compute_best_predict_param().best_predict_param[0]


def compare_decisions(trial_count=40):
    """With precision controlled, more decided rows are better; with recall, fewer."""
    random = np.random.default_rng(1)
    print_header(
        f"Fraction decided positive, cp_frames / MAPIE, and MAPIE's wins in {trial_count} trials",
        *("scenario", "precision ≥ 0.9", "MAPIE has more", "recall ≥ 0.9", "MAPIE has fewer"),
    )
    for scenario, (size, *_) in SCENARIOS.items():
        (p, truth), fields = make_population(random, scenario), []
        for risk, metric in (
            ("false_discovery_rate", "precision"),
            ("false_negative_rate", "recall"),
        ):
            thresholds = []
            for _ in range(trial_count):
                indices = random.integers(len(p), size=size)
                scores, labels = p[indices], (random.random(size) < truth[indices]).astype(int)
                rows = pl.DataFrame({"p": scores, "label": labels})
                ours = cp.calibrate_risk(rows, "label", "p", risk=risk, alpha=ALPHA)["threshold"][0]
                thresholds.append(
                    (ours, calibrate_mapie(np.c_[1 - scores, scores], labels, metric))
                )
            decided = compute_true_risk(risk, p, truth, np.array(thresholds))[1]
            if metric == "recall":  # Without a threshold, every row has to be treated as positive.
                decided = np.where(np.isinf(thresholds), 1.0, decided)
            gains = (decided[:, 1] - decided[:, 0]) * (1 if metric == "precision" else -1)
            fields += ["{:.1%} / {:.1%}".format(*decided.mean(axis=0)), int((gains > 0).sum())]
        print_row(scenario, *fields)
    print_header(
        "Labels in a row, of 10, at recall ≥ 0.9", "rows", "MAPIE's method", "cp_frames", "MAPIE"
    )
    population, p, truth = make_label_lists(random, POPULATION_SIZE // 5, 10)
    for size in (200, 2000):
        for bound in (None, "hoeffding", "bernstein", "wsr"):
            options = {"method": "rcps", "rcps_bound": bound, "confidence_level": 1 - DELTA}
            sizes = []
            for indices in np.random.default_rng(2).integers(len(p), size=(5, size)):
                ours = calibrate_lists(population[indices], DELTA if bound else None)["threshold"][
                    0
                ]
                theirs = calibrate_mapie_lists(
                    p[indices], truth[indices], **(options if bound else {})
                )
                sizes.append([(p >= threshold).sum() / len(p) for threshold in (ours, theirs)])
            print_row(size, bound or "crc", *map(float, np.mean(sizes, axis=0)))


def time_risk():
    random = np.random.default_rng(0)
    print_header("Risk control, in ms", "work", "cp_frames", "MAPIE", "speed-up")

    def print_times(name, ours, theirs):
        times = measure_milliseconds(ours), measure_milliseconds(theirs)
        print_row(name, *times, format_ratio(times[1] / times[0]))

    for size in (100_000, 1_000_000):
        p = random.beta(0.4, 0.4, size)
        labels = (random.random(size) < p).astype(int)
        rows = pl.DataFrame({"p": p, "label": labels, "group": random.integers(1000, size=size)})
        for risk, metric in (
            ("false_discovery_rate", "precision"),
            ("false_negative_rate", "recall"),
        ):
            print_times(
                f"{metric}, {size:,} rows",
                partial(cp.calibrate_risk, rows, "label", "p", risk=risk, alpha=ALPHA),
                partial(calibrate_mapie, np.c_[1 - p, p], labels, metric),
            )
    for size, class_count in ((10_000, 10), (100_000, 50)):
        lists, p, truth = make_label_lists(random, size, class_count)
        print_times(
            f"label lists, {size:,} × {class_count}",
            partial(calibrate_lists, lists, None),
            partial(calibrate_mapie_lists, p, truth),
        )
    print_header("Risk control on 1,000,000 rows, in ms", "risk", "pooled", "1,000 groups", "ratio")
    for risk in RISKS:
        pooled, grouped = (
            measure_milliseconds(partial(cp.calibrate_risk, rows, "label", "p", risk=risk, by=by))
            for by in (None, "group")
        )
        print_row(risk, pooled, grouped, format_ratio(grouped / pooled))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    simulate_guarantees()
    compare_decisions()
