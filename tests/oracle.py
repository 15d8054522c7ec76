"""The definitions in docs/methods.md and docs/gate.md, slowly and exactly.

Nothing here comes from `cp_frames`. Arithmetic is in Fractions, with `round_to_float64` wherever
the definition has a Float64 operation, so results can be compared to the bit.
"""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from functools import cache
from itertools import accumulate
from operator import mul

from scipy import stats

INF = math.inf
PRIME = 2**31 - 1
CALIBRATION, PREDICTION, SPLIT, SMOOTHING = range(4)
PENALTIES = {"raps": (0.001, 0.01, 0.1, 0.2, 0.5), "saps": (0.02, 0.05, 0.1, 0.2, 0.5)}
RANDOMIZED = ("aps", "raps", "saps")
ROUNDING_FACTOR = 1 + 1e-9


@dataclass
class Row:
    p: dict
    label: object = None
    group: tuple = ()
    u: float | None = None
    id: int | None = None
    weight: float | None = None


def round_to_float64(value):
    return Fraction(float(value))


def quantize_probability(p):
    return Fraction(round(Fraction(p) * 2**50), 2**50)


def to_exact_fraction(fraction):
    """A fraction such as alpha, to nine decimals."""
    return Fraction(math.floor(fraction * 1e9 + 0.5), 10**9)


def sort_classes(classes):
    def get_sort_key(name):
        text = str(name).lower() if isinstance(name, bool) else str(name)
        number = re.fullmatch(r"-?[0-9]+", text)
        return (not number, int(text) if number else 0, text.encode())

    return sorted(classes, key=get_sort_key)


def compute_draw(row_id, seed, stream):
    quotient = row_id // PRIME
    row_id += (quotient * 1_103_515_245 + quotient // PRIME * 506_952_113) ** 5
    total = 0
    for power in range(4):
        coefficient = seed * 1_103_515_245 + (4 * stream + power + 1) * 506_952_113
        for _ in range(3):
            coefficient = (coefficient**2 + 1_234_567_891) % PRIME
        total += coefficient * row_id**power
    return (total % PRIME + 0.5) / 2**31


def compute_rank(p, label, ties="keep"):
    preceding_count = sum(other > p[label] for other in p.values())
    if ties == "break":
        preceding_count += sort_classes(name for name in p if p[name] == p[label]).index(label)
    return 1 + preceding_count


def compute_score(p, label, method="lac", u=0.0, penalty=None, k_reg=None, ties="keep"):
    probability, rank = Fraction(p[label]), compute_rank(p, label, ties)
    if method == "lac":
        return float(1 - probability)
    if method == "top_k":
        return float(rank)
    if method == "margin":
        return float(Fraction(max(p[name] for name in p if name != label)) - probability)
    if method == "saps":
        top = Fraction(max(p.values()))
        if rank == 1:
            return float(Fraction(u) * top)
        return float(
            top + round_to_float64(round_to_float64(rank - 2 + Fraction(u)) * Fraction(penalty))
        )
    mass_above = sum(quantize_probability(other) for other in p.values() if other > p[label])
    if method == "naive":
        return float(mass_above)
    aps = round_to_float64(
        mass_above + round_to_float64(Fraction(u) * quantize_probability(probability))
    )
    if method == "aps":
        return float(aps)
    return float(aps + round_to_float64(Fraction(penalty) * max(0, rank - k_reg)))


@cache
def compute_threshold_rank(n, alpha, delta=None):
    miss = to_exact_fraction(alpha)
    if delta is None:
        return math.ceil((n + 1) * (1 - miss))
    k, risk = n + 1, 0
    for misses in range(n):
        risk += math.comb(n, misses) * miss**misses * (1 - miss) ** (n - misses)
        if risk > delta * ROUNDING_FACTOR:
            break
        k = n - misses
    return k


def compute_quantile(scores, alpha, delta=None):
    k = compute_threshold_rank(len(scores), alpha, delta)
    return sorted(scores)[k - 1] if k <= len(scores) else INF


def compute_weighted_quantile(scores, weights, new_weight, alpha):
    """The 1 − alpha quantile of the weighted scores, with the new row's weight at +inf."""
    required_weight, cumulative_weight = (
        (1 - to_exact_fraction(alpha)) * (sum(weights) + new_weight),
        0,
    )
    for value, weight in sorted(zip(scores, weights, strict=True)):
        cumulative_weight += weight
        if cumulative_weight >= required_weight and cumulative_weight > 0:
            return value
    return INF


@dataclass
class Calibration:
    rows: list
    alpha: float = 0.1
    method: str = "lac"
    per_class: object = False
    seed: int = 0
    penalty: float | None = None
    k_reg: int | None = None
    ties: str = "keep"
    delta: float | None = None
    scored: list = field(init=False)

    def __post_init__(self):
        self.classes = sort_classes(self.rows[0].p)
        self.groups = {row.group for row in self.rows}
        needs_tuning = self.method in PENALTIES and self.penalty is None
        needs_tuning |= self.method == "raps" and self.k_reg is None
        self.max_weight = max(row.weight or 0 for row in self.rows)
        drawn = []
        for position, row in enumerate(self.rows):
            row_id = position if row.id is None else row.id
            u = compute_draw(row_id, self.seed, CALIBRATION) if row.u is None else row.u
            drawn.append((row, u, compute_draw(row_id, self.seed, SPLIT) if needs_tuning else 1.0))
        if needs_tuning:
            self._tune_parameters([entry for entry in drawn if entry[2] < 0.2])
        self.scored = [
            (row, self.compute_score(row, row.label, u)) for row, u, split in drawn if split >= 0.2
        ]
        self._strata, self._weights = defaultdict(list), defaultdict(list)
        for row, value in self.scored:
            self._weights[row.group].append(row.weight)
            for group in (row.group, "pooled"):
                self._strata[group, row.label if self.per_class else None].append(value)

    def _tune_parameters(self, tuning):
        if self.method == "raps" and self.k_reg is None:
            ranks = [compute_rank(row.p, row.label) for row, _, _ in tuning]
            self.k_reg = min(compute_quantile(ranks, self.alpha), len(self.classes))
        sizing = [row for row, _, split in tuning if split * len(self.rows) < 1000]
        sizes = {}
        for penalty in PENALTIES[self.method] if self.penalty is None else [self.penalty]:
            self.penalty = penalty
            threshold = compute_quantile(
                [self.compute_score(row, row.label, u) for row, u, _ in tuning], self.alpha
            )
            sizes[penalty] = sum(
                self.compute_score(row, label, 0.0) <= threshold
                for row in sizing
                for label in self.classes
            )
        self.penalty = min(sizes, key=sizes.get)

    def compute_score(self, row, label, u):
        return compute_score(row.p, label, self.method, u, self.penalty, self.k_reg, self.ties)

    def get_scores(self, group, label):
        return self._strata[group, label if self.per_class else None]

    def compute_threshold(self, group, label):
        if self.method == "naive":
            return float(1 - to_exact_fraction(self.alpha))
        labels = self.classes if self.per_class == "max" else [label]
        return max(
            compute_quantile(self.get_scores(group, name), self.alpha, self.delta)
            for name in labels
        )

    def compute_weighted_threshold(self, group, weight):
        def to_weight_units(value):
            return math.floor(min(value / self.max_weight * 2**32 + 0.5, 2**62))

        weights = [to_weight_units(value) for value in self._weights[group]]
        return compute_weighted_quantile(
            self.get_scores(group, None), weights, to_weight_units(weight), self.alpha
        )

    def get_strata(self):
        """{(group, class or None): (n, threshold)}"""
        return {
            (group, label): (
                len(self.get_scores(group, label)),
                self.compute_threshold(group, label),
            )
            for group in self.groups
            for label in (self.classes if self.per_class else [None])
        }

    def _get_draw(self, row, stream):
        return compute_draw(row.id, self.seed, stream) if row.u is None else row.u

    def _get_last_label_draw(self, row, include_last_label):
        if include_last_label == "randomized":
            return self._get_draw(row, PREDICTION)
        return 0.0 if include_last_label else 1.0

    def predict_set(self, row, include_last_label=True, non_empty=False, unseen="all"):
        u = self._get_last_label_draw(row, include_last_label)
        group = "pooled" if row.group not in self.groups and unseen == "pooled" else row.group
        kept = set()
        for label in self.classes:
            value = self.compute_score(row, label, u)
            if row.weight is None:
                threshold = self.compute_threshold(group, label)
            else:
                threshold = self.compute_weighted_threshold(group, row.weight)
            if value < threshold or (value == threshold and self.method != "naive"):
                kept.add(label)
        if include_last_label is False or (non_empty and not kept):
            kept |= {label for label in self.classes if compute_rank(row.p, label, self.ties) == 1}
        return sort_classes(kept)

    def compute_p_values(self, row, smoothed=False, include_last_label=True):
        u = self._get_last_label_draw(row, include_last_label)
        stream = SMOOTHING if include_last_label == "randomized" else PREDICTION
        fraction = Fraction(self._get_draw(row, stream)) if smoothed else 1
        row_p_values = []
        for label in self.classes:
            value, others = self.compute_score(row, label, u), self.get_scores(row.group, label)
            greater, equal = sum(other > value for other in others), others.count(value)
            row_p_values.append(
                float(
                    round_to_float64(greater + round_to_float64(fraction * (equal + 1)))
                    / (len(others) + 1)
                )
            )
        return row_p_values


def apply_holm(p_values, level):
    """Which tests Holm's step-down procedure rejects."""
    rejected = [False] * len(p_values)
    for step, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        if p_values[index] > level * ROUNDING_FACTOR / (len(p_values) - step):
            break
        rejected[index] = True
    return rejected


def compute_beta_binomial_cdf(covered, m, a, b):
    """To 28 digits: SciPy's loses the ninth where a + b is in the millions."""

    def compute_rising_factorials(start):
        start = Decimal(start.numerator) / start.denominator
        return list(accumulate((start + step for step in range(m)), mul, initial=Decimal(1)))

    hits, misses, combinations, total = (
        compute_rising_factorials(a),
        compute_rising_factorials(b),
        Decimal(1),
        0,
    )
    for count in range(covered + 1):
        total += combinations * hits[count] * misses[m - count]
        combinations = combinations * (m - count) / (count + 1)
    return float(total / compute_rising_factorials(a + b)[m])


def compute_guarantee_p_value(covered, strata, alpha, delta=None):
    """`strata` has (checked rows, calibration rows or None) for each stratum of the group."""
    m, mean, skew = sum(rows for rows, _ in strata), 0, 0
    for rows, n in strata:
        k = INF if n is None else compute_threshold_rank(n, alpha, delta)
        finite = n is not None and k <= n
        mean += Fraction(rows, m) * (Fraction(k, n + 1) if finite else 1 - to_exact_fraction(alpha))
        skew += Fraction(rows, m) ** 3 / (n + 2) ** 2 if finite else 0
    if not skew:
        return stats.binom.cdf(covered, m, float(mean))
    size = 1 / Fraction(math.sqrt(skew)) - 1
    return compute_beta_binomial_cdf(covered, m, mean * size, (1 - mean) * size)


def evaluate_gate(groups, alpha, delta=None, false_alarm=0.01, min_rows=30, **rule_options):
    """The (scope, status, p-value, shortfall p-value) of each report row.

    A group is {stratum: (covered rows, rows, calibration rows or None)}. Some group must have
    `min_rows` checked rows.
    """

    def count_checked_rows(strata):
        covered_count, checked = 0, []
        for covered, rows, n in strata:
            is_infinite = n is not None and compute_threshold_rank(n, alpha, delta) > n
            covered_count += 0 if is_infinite else covered
            checked.append((rows - covered if is_infinite else rows, n))
        return covered_count, sum(rows for rows, _ in checked), checked

    totals = {}
    for group in groups:
        for stratum, (covered, rows, n) in group.items():
            total_covered, total_rows, _ = totals.get(stratum, (0, 0, n))
            totals[stratum] = (total_covered + covered, total_rows + rows, n)
    counts = [count_checked_rows(group.values()) for group in groups]
    tested = [count for count in counts if count[1]]
    results = iter(apply_rule(tested, alpha, delta, 0.9 * false_alarm, **rule_options))
    report = []
    for covered, m, _ in counts:
        fails, *p_values = next(results) if m else (False, None, None)
        if fails:
            status = "fail"
        elif m < min_rows:
            status = "too_few_rows"
        else:
            status = "within_noise" if covered < (1 - to_exact_fraction(alpha)) * m else "pass"
        report.append(("group", status, *p_values))
    overall, fails, p_values = count_checked_rows(totals.values()), False, (None, None)
    if len(tested) > 1:
        ((fails, *p_values),) = apply_rule(
            [overall], alpha, delta, 0.1 * false_alarm, **rule_options
        )
    if fails or 2 * overall[1] < sum(rows for _, rows, _ in totals.values()):
        report.append(("run", "fail" if fails else "too_few_rows", *p_values))
    return report


def apply_rule(counts, alpha, delta, false_alarm, rule="test", tolerance=None):
    """The (fails, p-value, shortfall p-value) of each (covered rows, checked rows, strata)."""
    if tolerance is None:
        tolerance = 0.05 if rule == "test" else 0.0
    target = 1 - to_exact_fraction(alpha)
    level = max(0, target - to_exact_fraction(tolerance))
    p_values = [
        compute_guarantee_p_value(covered, strata, alpha, delta) for covered, _, strata in counts
    ]
    shortfall_p_values = [stats.binom.cdf(covered, m, float(level)) for covered, m, _ in counts]
    rejections = zip(
        apply_holm(p_values, false_alarm), apply_holm(shortfall_p_values, false_alarm), strict=True
    )
    failures = []
    for (covered, m, _), is_rejected in zip(counts, rejections, strict=True):
        if rule == "test":
            failures.append(any(is_rejected) and covered < target * m)
        elif rule == "observed":
            failures.append(covered < level * m)
        else:
            lower_bound = stats.beta.ppf(false_alarm / len(counts), covered, m - covered + 1)
            failures.append(not covered or lower_bound * ROUNDING_FACTOR < level)
    return list(zip(failures, p_values, shortfall_p_values, strict=True))


def compute_design_effect(outcomes):
    """From a (unit, weight, is_miss) for each row."""
    residuals = dict.fromkeys((unit for unit, _, _ in outcomes), 0.0)
    if len(residuals) == 1:
        return len(outcomes)
    if len({is_miss for _, _, is_miss in outcomes}) < 2:
        return 1
    weights = [weight for _, weight, _ in outcomes]
    rate = sum(weight * is_miss for _, weight, is_miss in outcomes) / sum(weights)
    for unit, weight, is_miss in outcomes:
        residuals[unit] += weight * (is_miss - rate)
    variance = sum(value**2 for value in residuals.values()) * len(residuals) / (len(residuals) - 1)
    return max(1, variance / (sum(weight**2 for weight in weights) * rate * (1 - rate)))
