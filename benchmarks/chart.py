"""The chart of docs/speed.md."""

import altair as alt


def draw_speed_ups(table, path):
    """One dot for each shape and method, by interface, on a logarithmic scale."""
    scale = alt.Scale(type="log", domain=[0.1, 30], nice=False)
    axis = alt.Axis(values=[0.2, 0.5, 1, 2, 3, 5, 10, 20], labelExpr="datum.value + '×'")
    shapes = table["shape"].unique(maintain_order=True).to_list()
    dots = (
        alt.Chart()
        .mark_point(filled=True, size=80, opacity=0.9)
        .encode(
            alt.X("speed_up:Q", scale=scale, axis=axis, title="Speed-up over MAPIE 1.6"),
            alt.Y("method:N", title=None, sort=None),
            alt.Color("shape:N", title="rows × classes", scale=alt.Scale(domain=shapes)),
            alt.Shape("shape:N", title="rows × classes", scale=alt.Scale(domain=shapes)),
        )
    )
    level = alt.Chart().mark_rule(color="gray").encode(x=alt.datum(1))
    rows = alt.Row(
        "interface:N", title=None, sort=table["interface"].unique(maintain_order=True).to_list()
    )
    alt.layer(level, dots, data=table, width=520).facet(row=rows).save(path)
