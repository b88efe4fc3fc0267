"""Reads the data back out of a matplotlib figure, for a result's `chart`."""

import re
import sys
import warnings
from typing import Any

UNIT = re.compile(r"\s\((.*?)\)|\[(.*?)\]")
Chart = dict[str, Any]


def label_of(artist: Any, fallback: str) -> str:
    label = artist.get_label()
    return label if label and not label.startswith("_") else fallback


def converter_of(axis: Any) -> str:
    return type(axis.get_converter() if hasattr(axis, "get_converter") else axis.converter).__name__


def period_starts(axis: Any, positions: Any) -> list[Any]:
    """pandas plots a regular index as numbered periods: days, months, minutes and so on."""
    period = sys.modules["pandas"].Period
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about business days
        return [period(ordinal=round(at), freq=axis.freq).start_time.tz_localize("UTC") for at in positions]


def scale_of(axis: Any) -> str:
    converter = converter_of(axis)
    if "Date" in converter or "Period" in converter:
        return "datetime"
    return "categorical" if "Category" in converter else str(axis.get_scale())


def values_on(axis: Any, positions: Any) -> list[Any]:
    """Turns positions back into the dates or the names that they stand for."""
    from matplotlib.dates import num2date

    scale = scale_of(axis)
    if "Period" in converter_of(axis):
        return period_starts(axis, positions)
    if scale == "datetime":
        return [num2date(position) for position in positions]
    if scale == "categorical":
        return list(axis.get_major_formatter().format_ticks(positions))
    return [float(position) for position in positions]


def tick_names(axis: Any) -> dict[float, str]:
    return dict(zip(axis.get_ticklocs(), (label.get_text() for label in axis.get_ticklabels()), strict=False))


def axis_labels(axes: Any) -> Chart:
    chart = {}
    for name, label in (("x", axes.get_xlabel()), ("y", axes.get_ylabel())):
        unit = UNIT.search(label)
        chart[f"{name}_label"] = label or None
        chart[f"{name}_unit"] = unit and (unit[1] or unit[2])
    return chart


def point_chart(axes: Any, kind: str, series: list[tuple[str, Any]]) -> Chart:
    chart = {"type": kind, **axis_labels(axes), "elements": []}
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        ticks = tick_names(axis)
        chart[f"{name}_scale"] = scale_of(axis)
        chart[f"{name}_ticks"] = values_on(axis, ticks) if scale_of(axis) == "datetime" else list(ticks)
        chart[f"{name}_tick_labels"] = list(ticks.values())
    for label, points in series:
        columns = values_on(axes.xaxis, points[:, 0]), values_on(axes.yaxis, points[:, 1])
        chart["elements"].append({"label": label, "points": list(zip(*columns, strict=True))})
    return chart


def name_at(names: dict[float, str], position: float) -> str:
    """The label of the tick that a bar or a box belongs to, or else its position."""
    nearest = min(names, key=lambda tick: abs(tick - position), default=None)
    is_category = nearest is not None and abs(nearest - position) < 0.5 and nearest == round(nearest)
    return names[nearest] if nearest is not None and is_category else f"{position:g}"


def bar_chart(axes: Any, groups: list[Any]) -> Chart:
    elements = []
    for number, group in enumerate(groups):
        lying = group.orientation == "horizontal"
        axis = axes.yaxis if lying else axes.xaxis
        is_numeric = type(axis.get_major_locator()).__name__ == "AutoLocator"
        names = {} if is_numeric else tick_names(axis)
        for bar, value in zip(group, group.datavalues, strict=True):
            middle = bar.get_y() + bar.get_height() / 2 if lying else bar.get_x() + bar.get_width() / 2
            group_name = label_of(group, f"Group {number}")
            is_date = scale_of(axis) == "datetime"
            label = values_on(axis, [round(middle, 9)])[0] if is_date else name_at(names, middle)
            elements.append({"label": label, "group": group_name, "value": value})
    return {"type": "bar", **axis_labels(axes), "elements": elements}


def pie_chart(wedges: list[Any]) -> Chart:
    elements = [
        {"label": wedge.get_label(), "angle": abs(wedge.theta2 - wedge.theta1), "radius": wedge.r}
        for wedge in wedges
    ]
    return {"type": "pie", "elements": elements}


def box_chart(axes: Any) -> Chart | None:
    """boxplot leaves only lines: for each box its outline, unless that is a patch, then two whiskers from
    the quartiles outwards, two caps, the median and the outliers."""
    lines = [line.get_xydata() for line in axes.lines]
    step = 6 if axes.patches else 7
    boxes = [lines[start : start + step] for start in range(0, len(lines), step)]
    shape = [5, 2, 2, 2, 2, 2][7 - step :]
    if not boxes or any([len(line) for line in box[:-1]] != shape for box in boxes):
        return None
    elements = []
    for box in boxes:
        low, high, _, _, median, outliers = box[-6:]
        along = int(median[0][1] == median[1][1])
        if low[0][1 - along] != high[1][1 - along]:
            return None
        names = tick_names(axes.xaxis if along else axes.yaxis)
        elements.append(
            {
                "label": name_at(names, low[0][1 - along]),
                "min": low[1][along],
                "first_quartile": low[0][along],
                "median": median[0][along],
                "third_quartile": high[0][along],
                "max": high[1][along],
                "outliers": outliers[:, along],
            }
        )
    return {"type": "box_and_whisker", **axis_labels(axes), "elements": elements}


def line_series(axes: Any) -> list[tuple[str, Any]]:
    """Leaves out guides such as axhline, the empty lines behind some legends, and the parts of error bars and
    stems that are not the data."""
    from matplotlib.container import ErrorbarContainer, StemContainer

    owners, parts = {}, set()
    for group in axes.containers:
        if isinstance(group, ErrorbarContainer | StemContainer):
            owners[group[0]] = group
            parts.update(group.get_children())
    lines = [
        line
        for line in axes.lines
        if line.get_transform() is axes.transData
        and len(line.get_xydata())
        and (line in owners or line not in parts)
    ]
    return [
        (label_of(owners.get(line, line), f"Line {n}"), line.get_xydata()) for n, line in enumerate(lines)
    ]


def recognise(axes: Any) -> Chart | None:
    from matplotlib.collections import PathCollection
    from matplotlib.container import BarContainer
    from matplotlib.patches import Wedge

    if axes.name != "rectilinear":
        return None
    if wedges := [patch for patch in axes.patches if isinstance(patch, Wedge)]:
        return pie_chart(wedges)
    if groups := [group for group in axes.containers if isinstance(group, BarContainer)]:
        return bar_chart(axes, groups)
    if boxes := box_chart(axes):
        return boxes
    if clouds := [cloud for cloud in axes.collections if isinstance(cloud, PathCollection)]:
        series = [(label_of(cloud, f"Group {n}"), cloud.get_offsets()) for n, cloud in enumerate(clouds)]
        return point_chart(axes, "scatter", series)
    if series := line_series(axes):
        return point_chart(axes, "line", series)
    return None


def describe_axes(axes: Any) -> Chart:
    try:
        chart = recognise(axes)
    except Exception:  # Figures vary without end, and the picture must be shown in any case.
        chart = None
    return {"title": axes.get_title() or None, **(chart or {"type": "unknown", "elements": []})}


def describe_figure(figure: Any) -> Chart | None:
    charts = [describe_axes(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    if len(charts) <= 1:
        return charts[0] if charts else None
    title = figure.texts[0].get_text() if figure.texts else None
    return {"type": "superchart", "title": title, "elements": charts}
