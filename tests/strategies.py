"""Hypothesis strategies for calls: edge-case rows, in any layout and dtype, with any options.

Hypothesis draws and shrinks the schema, the options and the row counts. The values come from a
drawn generator, because thousands of rows exceed the size limit of an example.
"""

import datetime
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import pairwise
from random import Random

import numpy as np
import oracle
import polars as pl
from hypothesis import assume
from hypothesis import strategies as st

SPECIAL_NAMES = [
    *("class", "method", "n", "rank", "score", "label", "select", "order by", "key", "level"),
    *("it's", 'say "hi"', "größe", "^a$", "*", "a.b", " padded ", "x;y", "[0]", "50%", "p", "u"),
]
_TEXT_CLASSES = ["cat", "Dog", "é", "10", "9", "-1", "a b", "o'k", 'q"', "x,y", "NA", "日本", "007"]
_TEXT_CLASSES += [f"kind {number}" for number in range(30)]
_ALPHAS = [0.25, 0.05, 0.1, 0.18, 1 / 3, 0.5, 0.9]
_GROUP_VALUES = {
    pl.String: lambda number: ["null", "NA", "007", "é"][number] if number < 4 else f"g'{number}",
    pl.Categorical: "site {}".format,
    pl.Int64: lambda number: number - 2,
    pl.UInt16: int,
    pl.Float64: lambda number: number / 4,
    pl.Date: lambda number: datetime.date(2020, 1, 1) + datetime.timedelta(number),
}


def draw_from(*values):
    return st.sampled_from(values)


def draw_distinct(values, count):
    return st.lists(st.sampled_from(values), min_size=count, max_size=count, unique=True)


@st.composite
def draw_random(draw):
    """A seeded generator. Rejecting seed 0 skips the minimal example that starts every run."""
    seed = draw(st.integers(0, 2**32))
    assume(seed)
    return Random(seed)


@dataclass
class Schema:
    """The columns of a call. `auxiliary_columns` maps u, id and weight to column names."""

    label: str
    classes: list
    label_type: pl.DataType
    layout: str
    dtype: pl.DataType
    probs: str | list | dict
    probability_columns: list
    class_options: dict
    group_types: dict
    auxiliary_columns: dict


@dataclass
class Call:
    """Calibration rows, new rows and options, as DataFrames and as the oracle's rows."""

    schema: Schema
    alphas: list
    score_options: dict
    stratum_options: dict
    set_options: dict
    rows: list = field(repr=False)
    new_rows: list = field(repr=False)
    holdout: pl.DataFrame = field(repr=False)
    new: pl.DataFrame = field(repr=False)

    @property
    def by(self):
        return list(self.schema.group_types)

    @property
    def options(self):
        """All arguments of `calibrate` after the frame."""
        schema = self.schema
        options = schema.class_options | schema.auxiliary_columns
        options |= self.score_options | self.stratum_options
        return dict(options, label=schema.label, probs=schema.probs, alpha=self.alphas, by=self.by)

    @property
    def draw_options(self):
        """The `u=` or `id=` option, if the rows have either column."""
        columns = self.schema.auxiliary_columns
        return {role: name for role, name in columns.items() if role != "weight"}


@st.composite
def draw_call(draw, method, batch_size=None):
    """With `batch_size`, the call has that many groups, each an independent small example."""
    score_options, set_options, roles = draw(_draw_method_options(method))
    stratum_options, key_count = {}, 0
    if method != "naive":
        key_count = draw(draw_from(1, 2) if batch_size else draw_from(1, 0, 0, 2))
        if draw(draw_from(False, False, False, False, True)):
            roles.append("weight")
        else:
            stratum_options["per_class"] = draw(draw_from(False, False, True, True, "max"))
            stratum_options["delta"] = draw(draw_from(None, None, None, 0.1, 0.5))
            set_options["unseen"] = draw(draw_from("all", "pooled"))
    set_options["non_empty"] = draw(draw_from(False, False, True))
    alphas = sorted(draw(draw_distinct(_ALPHAS, draw(draw_from(1, 1, 2)))))
    class_count = draw(draw_from(3, 2, 2, 4, 5, *([] if batch_size else [7, 13, 20])))
    schema = draw(_draw_schema(class_count, key_count, roles))

    random = draw(draw_random())
    keys = _make_group_keys(schema, batch_size or draw(st.integers(1, 4)), random)
    if batch_size:
        row_counts = random.choices([1, 2, 3, 5, 9, 9, 19], k=len(keys) - 1)
    else:
        row_counts = [draw(draw_from(19, 1, 2, 9, 30, 60)) for _ in keys[1:]]
    rows = [
        _make_row(schema, key, random)
        for key, row_count in zip(keys[1:], row_counts, strict=True)
        for _ in range(row_count)
    ]
    if "weight" in roles:
        rows[0].weight = 1.0
    new_rows = [_make_row(schema, key, random) for key in keys * (2 if batch_size else 4)]
    # Calibration rows have scores that tie with the threshold.
    new_rows += random.sample(rows, min(len(rows), batch_size or 8))
    random.shuffle(rows)
    random.shuffle(new_rows)
    frames = (_make_frame(schema, some_rows, random) for some_rows in (rows, new_rows))
    options = (score_options, stratum_options, set_options)
    return Call(schema, alphas, *options, rows, new_rows, *frames)


@st.composite
def _draw_method_options(draw, method):
    """The score options, the options of `sets`, and the roles of the auxiliary columns."""
    score_options, set_options, roles = {"method": method}, {}, []
    if method in oracle.RANDOMIZED:
        roles = list(draw(draw_from(["id"], ["u"], [])))
        score_options["seed"] = draw(draw_from(0, 1, -5, 2**40))
        rules = ["randomized"] * 2 * len(roles) + [True, False]
        set_options["include_last_label"] = draw(draw_from(*rules))
    if method in oracle.PENALTIES:
        score_options["penalty"] = draw(draw_from(None, 0.01, 0.3, 2))
    if method == "raps":
        score_options["k_reg"] = draw(draw_from(None, 1, 2, 5))
    if method == "top_k":
        score_options["ties"] = draw(draw_from("keep", "break"))
    return score_options, set_options, roles


@st.composite
def _draw_classes(draw, class_count):
    """The classes and the dtype of the label column."""
    kind = draw(draw_from("text", "text", "integer", "index", "boolean"))
    if kind == "text":
        classes = draw(st.permutations(_TEXT_CLASSES[: max(13, class_count)]))[:class_count]
        label_type = draw(draw_from(pl.String, pl.Categorical, pl.Enum(classes)))
    elif kind == "boolean":
        classes, label_type = draw(st.permutations([False, True])), pl.Boolean
    else:
        values = range(class_count) if kind == "index" else range(-9, 120)
        classes = draw(draw_distinct(values, class_count))
        label_type = draw(draw_from(pl.Int8, pl.Int32, pl.Int64))
    is_sorted = draw(draw_from(False, False, True))
    return oracle.sort_classes(classes) if is_sorted else classes, label_type


@st.composite
def _draw_schema(draw, class_count, key_count, roles):
    classes, label_type = draw(_draw_classes(class_count))
    layouts = ["columns", "prefix", "mapping", "struct", "array", "list"]
    layout = draw(draw_from(*layouts, *["binary"] * 2 * (len(classes) == 2)))
    dtype = draw(draw_from(pl.Float64, pl.Float64, pl.Float32, pl.Decimal(9, 6)))
    label, probs, *names = draw(draw_distinct(SPECIAL_NAMES, 2 + key_count + len(roles)))
    columns, class_options = [str(name) for name in classes], {}
    if layout in ("array", "list", "binary"):
        class_options = {"classes": classes}
    elif layout == "prefix":
        columns, class_options = [f"prob {name}" for name in columns], {"prefix": "prob "}
    elif layout == "mapping":
        columns = [f"output {index}" for index in range(len(classes))]
        probs = dict(zip(classes, columns, strict=True))
    if layout in ("columns", "prefix"):
        probs = draw(st.permutations(columns))
    return Schema(
        *(label, classes, label_type, layout, dtype, probs, columns, class_options),
        group_types={name: draw(draw_from(*_GROUP_VALUES)) for name in names[:key_count]},
        auxiliary_columns=dict(zip(roles, names[key_count:], strict=True)),
    )


def _make_group_keys(schema, group_count, random):
    """Distinct keys, some with nulls. The first has no calibration rows."""
    if not schema.group_types:
        return [(), ()]
    *others, last = (_GROUP_VALUES[dtype] for dtype in schema.group_types.values())
    keys = [
        (*(random.choice([None, other(0), other(1)]) for other in others), value)
        for value in [None, *map(last, range(group_count))]
    ]
    return random.sample(keys, len(keys))


def _make_probabilities(schema, random):
    style = random.choice(["smooth", "smooth", "peaked", "tied", "tied", "one-hot", "rounded"])
    mass = [random.random() ** (40 if style == "peaked" else 2) + 1e-300 for _ in schema.classes]
    if style in ("tied", "one-hot"):
        mass = [random.randint(0, 3) * (style == "tied") for _ in schema.classes]
        mass[random.randrange(len(mass))] += 1
    p = [value / sum(mass) for value in mass]
    if style == "rounded" or isinstance(schema.dtype, pl.Decimal):
        p = [round(value, 2 if style == "rounded" else 6) for value in p]
    if schema.dtype == pl.Float32:
        p = np.float32(p).tolist()
    return [1 - p[1], p[1]] if schema.layout == "binary" else p


def _make_row(schema, key, random):
    p = _make_probabilities(schema, random)
    (label,) = random.choices(schema.classes, [value + 0.1 for value in p])
    candidates = {
        "u": [0.0, 1.0, 0.5, random.random(), random.random(), random.random()],
        "id": [random.randrange(99), random.randrange(-(2**63), 2**63)],
        "weight": [0.0, 1.0, 1.0, 0.25, random.random(), random.expovariate(0.2)],
    }
    values = {role: random.choice(candidates[role]) for role in schema.auxiliary_columns}
    return oracle.Row(dict(zip(schema.classes, p, strict=True)), label, key, **values)


def _make_frame(schema, rows, random):
    columns = [pl.Series(schema.label, [row.label for row in rows], schema.label_type)]
    for index, (name, dtype) in enumerate(schema.group_types.items()):
        columns.append(pl.Series(name, [row.group[index] for row in rows], dtype))
    for role, name in schema.auxiliary_columns.items():
        columns.append(pl.Series(name, [getattr(row, role) for row in rows]))
    columns += _make_probability_columns(schema, [list(row.p.values()) for row in rows])
    frame = pl.DataFrame(random.sample(columns, len(columns)))
    # Concatenated slices give chunks with offsets into their buffers.
    offsets = sorted([0, len(rows), *random.choices(range(len(rows) + 1), k=random.randint(0, 3))])
    return pl.concat((frame[start:end] for start, end in pairwise(offsets)), rechunk=False)


def _make_probability_columns(schema, p):
    if isinstance(schema.dtype, pl.Decimal):
        p = [[Decimal(f"{value:.6f}") for value in row] for row in p]
    if schema.layout == "binary":
        return [pl.Series(schema.probs, [row[1] for row in p], schema.dtype)]
    if schema.layout in ("array", "list"):
        lists = pl.Series(schema.probs, p, pl.List(schema.dtype))
        return [lists if schema.layout == "list" else lists.list.to_array(len(schema.classes))]
    wide = pl.DataFrame(p, dict.fromkeys(schema.probability_columns, schema.dtype), orient="row")
    return [wide.to_struct(schema.probs)] if schema.layout == "struct" else wide.get_columns()
