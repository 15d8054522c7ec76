"""What a coverage expectation shows in Data Docs."""

from collections.abc import Mapping
from html import escape
from typing import Any

from great_expectations.render.components import RenderedStringTemplateContent, RenderedTableContent

from cp_frames.errors import format_values
from cp_frames.integrations._report_rows import MAX_DISPLAYED_ROWS

# A report's column: its heading, and the format of its values. Each report has only some.
_COLUMNS = {
    "status": ("Status", ""),
    "n_rows": ("Rows", ","),
    "n_checked": ("Checked", ","),
    "coverage": ("Coverage", ".1%"),
    "target": ("Target", ".1%"),
    "lowest_passing": ("Lowest passing", ".1%"),
    "mean_size": ("Mean size", ".2f"),
    "mean_width": ("Mean width", ".6g"),
    "n_below": ("Below", ","),
    "n_above": ("Above", ","),
    "risk": ("Risk", ".2%"),
    "fraction_decided": ("Decided", ".1%"),
    "since": ("Since", ""),
    "reason": ("Reason", ""),
}


def format_scope(options: Mapping[str, Any]) -> str:
    """The groups that an expectation with these options tests."""
    by, dimensions = options.get("by"), []
    if by is None and options.get("calibration"):
        dimensions.append("calibrated group")
    elif by:
        dimensions.append(f"group of {format_values(by)}")
    if options.get("per_class"):
        dimensions.append("class")
    if options.get("time"):
        dimensions.append(f"{options.get('every', 'day')} of {options['time']!r}")
    elif options.get("monitor"):
        dimensions.append("period")
    return f"for each {' and '.join(dimensions)}" if dimensions else "over all rows"


def render_requirement(options: Mapping[str, Any]) -> RenderedStringTemplateContent:
    text = f"Predictions must keep their guarantee {format_scope(options)}"
    for measure in ("size", "width"):
        if (maximum := options.get(f"max_mean_{measure}")) is not None:
            text += f", with a mean {measure} of at most {maximum:g}"
    if options.get("monitor"):
        text += ", monitored over time"
    return _render_text(f"{text}.", "strong")


def render_result(result: Mapping[str, Any]) -> list[Any]:
    """The verdict text, and a table with a row for each group."""
    if "details" not in result:
        return []
    details = result["details"]
    verdict, *remaining_lines = details["explanation"].splitlines()
    blocks: list[Any] = [_render_text(verdict)]
    groups, rows = details["groups"], details["report"][:MAX_DISPLAYED_ROWS]
    if rows:
        names = [name for name in _COLUMNS if name in rows[0] and name not in groups]
        headings = [*groups, *(_COLUMNS[name][0] for name in names)]
        table = RenderedTableContent(
            header_row=[f'<div class="px-1">{escape(heading)}</div>' for heading in headings],
            table=[_format_cells(row, groups, names) for row in rows],
            styling={"body": {"classes": ["table-bordered", "table-sm", "my-2"]}},
        )
        blocks.append(table)
    if len(rows) < result.get("element_count", 0):
        caption = f"The first {len(rows)} of {result['element_count']:,} rows, blocking ones first."
        blocks.append(_render_text(caption))
    # The indented lines list failing groups, as the table does.
    return blocks + [
        _render_text(line) for line in remaining_lines if not (rows and line.startswith("  "))
    ]


def _format_cells(row: Mapping[str, Any], groups: list[str], names: list[str]) -> list[str]:
    """Table cells are written into the page as they are, so they are escaped here."""
    cells = ["<i>null</i>" if row[name] is None else escape(str(row[name])) for name in groups]
    # Data Docs also renders stored results, whose rows may lack `scope` and `n_checked`.
    if row.get("scope") == "run":
        cells = [
            "<i>all</i>" if row[name] is None else cell
            for name, cell in zip(groups, cells, strict=True)
        ]
    cells += [escape(_format_value(row[name], _COLUMNS[name][1])) for name in names]
    return [f'<b class="text-danger">{cell}</b>' for cell in cells] if row["blocks"] else cells


def _format_value(value: object, style: str) -> str:
    """An infinite width is stored as text."""
    return "" if value is None else value if isinstance(value, str) else format(value, style)


def _render_text(text: str, tag: str = "div") -> RenderedStringTemplateContent:
    """Great Expectations escapes a template's parameters, but not the template."""
    return RenderedStringTemplateContent(
        string_template={"template": "$text", "params": {"text": text}, "tag": tag}
    )
