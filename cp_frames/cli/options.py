"""Options that several commands share."""

import csv
import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import typer

from cp_frames._classification.options import Method, Ties
from cp_frames.errors import InputError

OUTPUT_PANEL, _HISTORY_PANEL = "Output", "History"


def define_option(
    help: str, metavar: str | None = None, *names: str, panel: str | None = None
) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel)


def define_flag(name: str, help: str, panel: str | None = None) -> Any:
    return define_option(help, " ", name, panel=panel)


def split_items(values: list[str] | None) -> list[str] | None:
    """Split the values of a repeatable option, each of which is a CSV row.

    >>> split_items(['a, b', '"c,d"']), split_items([""]), split_items(None)
    (['a', 'b', 'c,d'], [], None)
    """
    if values is None:
        return None
    return [item for row in csv.reader(values, skipinitialspace=True) for item in row]


def join_items(names: Iterable[str]) -> str:
    """Join `names` into one option value: the inverse of `split_items`."""
    row = io.StringIO()
    csv.writer(row).writerow(names)
    return row.getvalue().removesuffix("\r\n")


def parse_alphas(values: list[str] | None) -> list[float] | None:
    texts = split_items(values)
    try:
        return None if texts is None else [float(item) for item in texts]
    except ValueError as error:
        raise InputError(
            "alpha_not_numeric",
            t"{'alpha':option} takes numbers such as 0.1 or 0.05,0.1; got "
            t"{','.join(values or [])!r}.",
        ) from error


StringList = list[str] | None
Source = Annotated[
    str,
    typer.Argument(metavar="TABLE", help="A .parquet, .csv or .jsonl file, or db.duckdb:table."),
]
Label = Annotated[str, define_option("The column of true labels.", "COLUMN")]
By = Annotated[
    StringList, define_option("Group columns. The guarantee holds in each group.", "COLUMNS")
]
CalibrationPath = Annotated[str, define_option("The calibration, or a history.", "TABLE")]
Out = Annotated[str, define_option("The table to write.", "TABLE", panel=OUTPUT_PANEL)]
OptionalOut = Annotated[
    str | None, define_option("Also write the table here.", "TABLE", panel=OUTPUT_PANEL)
]
MaxRows = Annotated[
    int,
    typer.Option(
        min=0, help="Rows to print, or 0 for all.", metavar="N", rich_help_panel=OUTPUT_PANEL
    ),
]
Name = Annotated[str, define_option("The new column.", "COLUMN")]
U = Annotated[str | None, define_option("A column of uniform draws.", "COLUMN", "--u")]
Id = Annotated[
    str | None, define_option("An integer or text column that seeds the draws.", "COLUMN", "--id")
]
Weight = Annotated[
    str | None, define_option("The column of weights, for covariate shift.", "COLUMN")
]
Unit = Annotated[
    str | None,
    define_option("The column that identifies dependent rows, such as a user id.", "COLUMN"),
]
AllowWorseThanChance = Annotated[
    bool, define_flag("--allow-worse-than-chance", "Accept a model that is far worse than chance.")
]
Alphas = Annotated[
    StringList, define_option("One or more miscoverage rates. Default: 0.1.", "LEVELS")
]
CalibratedAlphas = Annotated[
    StringList, define_option("Which of the calibration's alphas. Default: all.", "LEVELS")
]
Delta = Annotated[
    float | None, define_option("Reach 1 - alpha with probability 1 - delta over these rows.")
]
_UNSEEN_HELP = "What a group without calibration gets."
Unseen = Annotated[Literal["all", "error", "pooled"], define_option(_UNSEEN_HELP)]
UnseenWithoutPooling = Annotated[Literal["all", "error"], define_option(_UNSEEN_HELP)]
Every = Annotated[
    str | None, define_option("hour, day (the default), week, month, quarter or year.", "PERIOD")
]
TimeFormat = Annotated[
    str | None, define_option("The format of times, such as %d/%m/%Y.", "FORMAT", panel="Reading")
]
CalibratedUnit = Annotated[
    str | None,
    define_option(
        "The column that identifies dependent rows. Default: the calibration's.", "COLUMN"
    ),
]


@dataclass
class TableOptions:
    out: OptionalOut = None
    max_rows: MaxRows = 40


@dataclass
class GroupOptions:
    by: By = None
    grouping_sets: Annotated[
        StringList,
        define_option(
            "The columns of one of several overlapping groupings. Repeat it for each.",
            "COLUMNS",
            "--grouping-set",
        ),
    ] = None

    @property
    def columns(self) -> list[str]:
        return split_items([*(self.by or []), *(self.grouping_sets or [])]) or []

    def get_arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {"by": split_items(self.by)}
        if self.grouping_sets:
            arguments["grouping_sets"] = [split_items([names]) for names in self.grouping_sets]
        return arguments


@dataclass
class TimeOptions:
    time: Annotated[
        str | None, define_option("The time column. Default: the history's.", "COLUMN")
    ] = None
    time_format: TimeFormat = None


def _define_history_option(help: str, metavar: str) -> Any:
    return define_option(help, metavar, panel=_HISTORY_PANEL)


@dataclass
class DatingOptions:
    time: Annotated[
        str | None, _define_history_option("The column by which rows find thresholds.", "COLUMN")
    ] = None
    valid_from: Annotated[
        str | None, _define_history_option("When this calibration starts to apply.", "ISO_TIME")
    ] = None
    previous: Annotated[
        str | None, _define_history_option("A history to extend. It may also be --out.", "TABLE")
    ] = None
    time_format: TimeFormat = None


@dataclass
class RollingOptions(DatingOptions):
    window: Annotated[
        int | None, _define_history_option("Calibrate each period on this many before it.", "N")
    ] = None
    every: Every = None
    learning_rate: Annotated[
        float | None, _define_history_option("How fast alpha adapts. Default: 0.1.", "RATE")
    ] = None
    label_time: Annotated[
        str | None, _define_history_option("The column of each label's arrival time.", "COLUMN")
    ] = None


@dataclass
class IntervalColumnOptions:
    prediction: Annotated[
        str | None, define_option("The column of point predictions.", "COLUMN")
    ] = None
    lower: Annotated[
        str | None, define_option("The column of predicted lower quantiles.", "COLUMN")
    ] = None
    upper: Annotated[
        str | None, define_option("The column of predicted upper quantiles.", "COLUMN")
    ] = None
    scale: Annotated[
        str | None, define_option("The column that predicts the size of the error.", "COLUMN")
    ] = None


@dataclass
class ReadOptions:
    encoding: Annotated[
        str | None,
        define_option("The encoding of a text file, such as cp1252.", "NAME", panel="Reading"),
    ] = None
    decimal_comma: Annotated[
        bool, define_flag("--decimal-comma", "The decimal separator is a comma.", "Reading")
    ] = False
    percent: Annotated[
        bool, define_flag("--percent", "Probabilities run from 0 to 100.", "Reading")
    ] = False
    time_zone: Annotated[
        str | None,
        define_option(
            "For times with an offset, as Europe/Berlin. Default: the column's zone, or UTC.",
            "ZONE",
            panel="Reading",
        ),
    ] = None


@dataclass
class OutputOptions:
    out: Out
    spreadsheet: Annotated[
        bool,
        define_flag(
            "--spreadsheet",
            "Put ' before text in a CSV file that a spreadsheet would run as a formula.",
            OUTPUT_PANEL,
        ),
    ] = False


@dataclass
class LayoutOptions:
    probs: Annotated[
        StringList,
        define_option("A column for each class, or one column with them all.", "COLUMNS"),
    ] = None
    classes: Annotated[
        StringList, define_option("The classes, in the order of --probs.", "NAMES")
    ] = None
    prefix: Annotated[
        str | None,
        define_option("The prefix of the class columns. Without --probs, it selects them.", "TEXT"),
    ] = None


@dataclass
class LabelledLayoutOptions(LayoutOptions):
    transform: Annotated[
        Literal["softmax", "sigmoid", "normalize"] | None,
        define_option("Turns logits or raw scores into probabilities."),
    ] = None


@dataclass
class ScoringOptions:
    alpha: Alphas = None
    method: Annotated[
        Method, define_option(f"The score: {', '.join(get_args(Method))}.", "NAME")
    ] = "lac"
    u: U = None
    id: Id = None
    seed: Annotated[int, define_option("Seeds the draws.")] = 0
    penalty: Annotated[float | None, define_option("For raps and saps. Tuned unless given.")] = None
    k_reg: Annotated[int | None, define_option("For raps. Tuned unless given.")] = None
    ties: Annotated[Ties, define_option("What top_k does with labels tied at rank k.")] = "keep"

    def get_arguments(self) -> dict[str, Any]:
        return vars(self) | {"alpha": parse_alphas(self.alpha or ["0.1"])}
