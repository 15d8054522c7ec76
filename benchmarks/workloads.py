"""Seeded probabilities and labels, in each form that the benchmarks pass to a library."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

ALPHA = 0.1
SHAPES = [(1_000_000, 7), (100_000, 100), (20_000, 1_000)]
METHODS = ["lac", "aps", "raps", "top_k"]


@dataclass
class Rows:
    p: np.ndarray
    y: np.ndarray

    @property
    def shape(self):
        return f"{len(self.p):,} × {self.p.shape[1]:,}"

    @cached_property
    def names(self):
        return [str(index) for index in range(self.p.shape[1])]

    @cached_property
    def array(self):
        return pl.DataFrame({"p": self.p, "y": self.y})

    @cached_property
    def wide(self):
        columns = pl.from_numpy(np.asfortranarray(self.p), schema=self.names, orient="row")
        return columns.with_columns(y=self.y)

    @property
    def as_array(self):
        """The arguments of `calibrate` for `array`."""
        return {"label": "y", "probs": "p", "classes": range(self.p.shape[1]), "alpha": ALPHA}


def make_softmax_rows(rows, classes, *, seed=0, sharpness=3.0):
    """softmax(sharpness · normal), with labels drawn from these probabilities."""
    rng = np.random.default_rng(seed)
    p = np.exp(sharpness * rng.standard_normal((rows, classes)))
    p /= p.sum(axis=1, keepdims=True)
    return Rows(p, _draw_labels(p, rng))


def make_vote_rows(rows, classes, *, votes, seed=0):
    """Fractions of a forest's votes, full of ties and zeros. One vote gives one-hot rows."""
    smooth = make_softmax_rows(rows, classes, seed=seed)
    return Rows(np.random.default_rng(seed).multinomial(votes, smooth.p) / votes, smooth.y)


def _draw_labels(p, rng):
    below = (p.cumsum(axis=1) < rng.random((len(p), 1))).sum(axis=1)
    return below.clip(max=p.shape[1] - 1)


def make_group_codes(rows, groups):
    return np.random.default_rng(1).integers(groups, size=rows)
