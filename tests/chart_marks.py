"""Render a chart with Vega, and read its SVG."""

from xml.etree import ElementTree

import vl_convert


def render_svg(chart):
    return ElementTree.fromstring(vl_convert.vegalite_to_svg(chart.to_dict()))


def get_texts(svg):
    return [text for text in svg.itertext() if text.strip()]


def get_marks(svg, kind="point"):
    """Parse the ARIA label of each mark, such as `{"coverage": "0.9"}`."""
    labels = [
        mark.get("aria-label") for mark in svg.iter() if mark.get("aria-roledescription") == kind
    ]
    return [dict(pair.split(": ", 1) for pair in label.split("; ")) for label in labels]
