"""Groups and statuses as a reader of a chart or a page sees them."""

from collections.abc import Sequence
from datetime import datetime, time

import polars as pl

STATUS_NAMES = {
    "fail": "fail",
    "too_few_rows": "too few rows",
    "within_noise": "within noise",
    "pass": "pass",
}
_SEPARATOR = " · "
_RUN_LABEL = "all rows (overall)"


def is_first_midnight(value: object) -> bool:
    """Whether the date alone identifies `value`. A clock change can repeat midnight."""
    return isinstance(value, datetime) and value.time() == time() and not value.fold


def format_value(value: object) -> str:
    """A value as plain text, in quotes only where it could be misread or not be seen."""
    if value is None:
        return "null"
    if isinstance(value, datetime) and is_first_midnight(value):
        return str(value.date())
    text = str(value)
    unclear = text in ("", "null", _RUN_LABEL) or text[0] in "'\"" or _SEPARATOR.strip() in text
    return (
        text
        if text.isprintable() and text == " ".join(text.split()) and not unclear
        else repr(text)
    )


def format_group_heading(names: Sequence[str]) -> str:
    return _SEPARATOR.join("class" if name == "for_class" else format_value(name) for name in names)


def label_report_rows(report: pl.DataFrame, names: Sequence[str]) -> list[str]:
    """Like `format_group_labels`, but a run row's null keys are not shown as a null group."""
    labels = format_group_labels(report, names)
    if "scope" in report.columns:
        for index in (report["scope"] == "run").arg_true():
            alpha = [format_value(report["alpha"][index])] if "alpha" in names else []
            labels[index] = _SEPARATOR.join([_RUN_LABEL, *alpha])
    return labels


def format_group_labels(rows: pl.DataFrame, names: Sequence[str]) -> list[str]:
    """The values of these columns in each row. Different groups get different labels."""
    if not names:
        return ["all rows"] * rows.height
    groups = zip(*(rows[name] for name in names), strict=True)
    return [_SEPARATOR.join(map(format_value, group)) for group in groups]


def format_group(names: Sequence[str], values: Sequence[object]) -> str:
    """A group for a message, as in `region='north', size=3`."""
    texts = ("null" if v is None else repr(v) if isinstance(v, str) else str(v) for v in values)
    pairs = zip(names, texts, strict=True)
    return ", ".join(f"{name}={text}" for name, text in pairs) or "all rows"
