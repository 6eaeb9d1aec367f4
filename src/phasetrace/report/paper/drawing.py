"""Draws a figure's lines with matplotlib, and fits its legend, titles and ticks to the room that they have."""

import math
import re
import textwrap
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator

from phasetrace.analysis.phases import phases_of_stage
from phasetrace.analysis.traces import read_traces
from phasetrace.console import printable, upper_first
from phasetrace.errors import InputError, warn
from phasetrace.report.charts.count_axes import short_count
from phasetrace.report.charts.phases import PHASE_COLOURS
from phasetrace.report.charts.vega_lite import CURVE_COLOURS
from phasetrace.report.formatting import PHASE_TITLES, evenly_spaced, shortened
from phasetrace.report.paper.lines import AVERAGED, ORDER, Line, Lines
from phasetrace.runs.run import Run

_DASHES: list[Any] = ["-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2))]
_MARKERS = "os^D"
# An average letter is this much of the font size wide.
_LETTER_WIDTH = 0.58
_MOST_MARKERS = 40
_MOST_NAME_LINES = 6
_UNCERTAIN = "Boundary uncertain"
_BAND_COLOURS = PHASE_COLOURS | {_UNCERTAIN: "#d9c36a"}
_LEGEND: Any = {"frameon": False, "handlelength": 1.5, "handletextpad": 0.4, "columnspacing": 1, "borderpad": 0}


class _NameWrapper(textwrap.TextWrapper):
    """Also ends a line after a slash or an underscore, as in `completions/mean_length`."""

    wordsep_re = re.compile(r"(\s+|(?<=\w[/_-]))")


def draw_panels(
    figure: Figure,
    lines: Lines,
    width: float,
    height: float | None,
    font_size: float,
    columns: int | None,
    phases_of: Run | None,
) -> None:
    """Draw a panel for each list of lines in an empty figure, which gets this size in inches."""
    count, letter = len(lines.panels), _LETTER_WIDTH * font_size / 72
    rows = math.ceil(count / (columns or max(1, min(4, int(width / (32 * letter))))))
    columns = min(columns or math.ceil(count / rows), count)
    panel_width = width / columns
    panel_height = height / rows if height else max(panel_width * (0.62 if rows == 1 else 0.42), 17 * letter)
    FigureCanvasAgg(figure)
    figure.set_size_inches(width, height or rows * panel_height + 6 * letter)
    colours = _colours(list(dict.fromkeys(line.name for panel in lines.panels for line in panel)))
    handles: dict[str, Any] = {
        name: Line2D([], [], color=colour) for name, colour in colours.items() if len(colours) > 1
    }
    extra = 0.0
    bands = _phase_bands(phases_of, lines) if phases_of else []
    for index, panel in enumerate(lines.panels):
        axes = figure.add_subplot(rows, columns, index + 1, sharex=figure.axes[0] if index else None)
        for name, start, end in bands:
            axes.axvspan(start, end, color=_BAND_COLOURS[name], alpha=0.22, linewidth=0)
        if kinds := _draw_lines(axes, panel, colours, lines.axis == ORDER):
            extra += _add_panel_legend(axes, kinds, font_size, int(panel_width / letter) - 8) / columns
        axes.set_ylabel(_text(_panel_title(panel), int(panel_height / letter) - 2), fontsize=font_size)
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.yaxis.get_offset_text().set_fontsize(font_size)
        axes.tick_params(labelsize=font_size, length=2.5, width=0.6, pad=2, labelbottom=index >= count - columns)
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_linewidth(0.6)
        if index >= count - columns and lines.axis != ORDER:
            axes.set_xlabel("Training tokens" if lines.axis == "tokens" else "Training steps", fontsize=font_size)
    if lines.axis == ORDER:
        extra += _name_ticks(figure.axes, lines.checkpoints, panel_width / letter - 9) * 1.2 * font_size / 72
    else:
        _set_x_axis(figure.axes[0], lines, letters=panel_width / letter - 9)
    handles |= {name: Patch(color=_BAND_COLOURS[name], alpha=0.35, linewidth=0) for name, _, _ in bands}
    shadings = dict.fromkeys(
        row["band"] for panel in lines.panels for line in panel for row in line.rows if row["band"]
    )
    if len(ranges := [name for name in shadings if name.startswith("range")]) > 1:
        # Whether over runs or over steps, each is that.
        shadings = dict.fromkeys(AVERAGED if name in ranges else name for name in shadings)
    if shadings:
        bar = Line2D([], [], color="#555555", linestyle="", marker="|", markersize=font_size)
        handles[upper_first(", or ".join(shadings))] = (
            bar if lines.axis == ORDER else Patch(color="#cccccc", linewidth=0)
        )
    if handles:
        extra += _add_legend(figure, handles, font_size, int(width / letter) - 8)
    if not height:
        figure.set_figheight(figure.get_figheight() + extra)
    elif (height - extra) / rows < 12 * letter:
        warn(f"A height of {height:g} inches is too little for these labels, and some may overlap.")


def _colours(names: Sequence[str]) -> dict[str, Any]:
    if len(names) <= len(CURVE_COLOURS):
        return dict(zip(names, CURVE_COLOURS, strict=False))
    return dict(zip(names, mpl.colormaps["turbo"](np.linspace(0.03, 0.97, len(names))), strict=True))


def _draw_lines(axes: Axes, lines: Sequence[Line], colours: dict[str, Any], is_by_order: bool) -> dict[str, Any]:
    """Draw one panel's lines. If it has several metrics, return the legend's entries for their kinds of line."""
    titles = list(dict.fromkeys(line.title for line in lines))
    # Imported results with no step need not follow from one another, so a line between them would invent a trend.
    apart = {line.title for line in lines if is_by_order and not line.is_measured}
    styles: dict[str, Any] = {
        title: {"linestyle": "", "marker": marker, "markersize": 3} if title in apart else {"linestyle": dash}
        for title, dash, marker in zip(titles, cycle(_DASHES), cycle(_MARKERS))
    }
    # With only one run, colour is free to tell the metrics apart too.
    own = _colours(titles) if len(colours) == 1 else {}
    if len(titles) > len(_DASHES) and not own:
        warn(f"{len(titles)} metrics share one panel, and only {len(_DASHES)} can be told apart. Narrow their name.")
    for line in lines:
        colour, rows = own.get(line.title, colours[line.name]), line.rows
        style = {"marker": "o" if len(rows) <= _MOST_MARKERS else "", "markersize": 2.2} | styles[line.title]
        x, y = ([row[name] for row in rows] for name in ("x", "value"))
        axes.plot(x, y, color=colour, linewidth=1.1, **style)
        if bounded := [row for row in rows if row["low"] is not None and row["high"] is not None]:
            x, low, high = ([row[name] for row in bounded] for name in ("x", "low", "high"))
            if is_by_order or len(bounded) == 1:
                axes.vlines(x, low, high, color=colour, linewidth=0.8)
            else:
                axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
    handles = {title: Line2D([], [], color=own.get(title, "black"), **styles[title]) for title in titles}
    return handles if len(titles) > 1 else {}


def _panel_title(lines: Sequence[Line]) -> str:
    """Return the title of a panel's one metric, or else the words that all of its titles share."""
    titles = list(dict.fromkeys(line.title for line in lines))
    words = [re.findall(r"[^\s,/_]+", title) for title in titles]
    shared = [word for word in words[0] if all(word.lower() in map(str.lower, others) for others in words)]
    return titles[0] if len(titles) == 1 else upper_first(" ".join(shared) or "value")


def _name_ticks(panels: Sequence[Axes], checkpoints: Sequence[str], letters: float) -> int:
    """Name as many checkpoints as fit in a width of so many letters. Return how many lines beyond two that takes."""
    shown = evenly_spaced(range(len(checkpoints)), 2 * max(2, int(letters / 6)))
    names, room = [checkpoints[index] for index in shown], int(letters / len(shown)) - 1
    # Few names have room to stand level, each on several lines.
    is_level = room >= 10 or max(map(len, names)) <= room
    fitted = [shortened(name, _MOST_NAME_LINES * room if is_level else 24) for name in names]
    if fitted != names:
        warn("Some names on the x axis are shortened. Make the figure wider, or give the checkpoints shorter names.")
    labels = [_text(name, room if is_level else None) for name in fitted]
    panels[0].set_xticks(shown, labels)
    panels[0].set_xlim(-0.4, len(checkpoints) - 0.6)
    for label in () if is_level else (label for axes in panels for label in axes.get_xticklabels()):
        label.set(rotation=45, horizontalalignment="right", rotation_mode="anchor")
    return max(0, *(label.count("\n") - 1 for label in labels))


def _set_x_axis(axes: Axes, lines: Lines, letters: float) -> None:
    """Give the shared axis of steps or tokens as many ticks as fit in a width of so many letters."""
    most = max(2, int(letters / 6))
    positions = [row["x"] for panel in lines.panels for line in panel for row in line.rows]
    if lines.is_log and (positive := list(filter(None, positions))):
        smallest, has_zero = min(positive), len(positive) < len(positions)
        if has_zero:
            axes.set_xscale("symlog", linthresh=smallest, linscale=0.6)
            axes.set_xlim(-smallest / 4, max(positive) * 1.3)
        else:
            axes.set_xscale("log")
        powers = range(math.ceil(math.log10(smallest)), math.floor(math.log10(max(positive))) + 1)
        ticks = [10.0**power for power in powers[:: -math.ceil(len(powers) / most) or 1]]
        ticks = [tick for tick in ticks if not has_zero or tick >= smallest * 10 ** (len(powers) / most - 0.9)]
        axes.set_xticks([*([0] if has_zero else []), *(sorted(ticks) if ticks[1:] else (smallest, max(positive)))])
        axes.minorticks_off()
    else:
        axes.xaxis.set_major_locator(MaxNLocator(min(most, 6), steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda count, _: short_count(count, digits=6)))


def _phase_bands(run: Run, lines: Lines) -> list[tuple[str, float, float]]:
    """Return the title, the start and the end of each phase of a run's first stage, and of each uncertain boundary."""
    traces = read_traces([run])
    if not traces or lines.axis == ORDER:
        raise InputError("Phases need a first run with RankMe, and an x axis of steps or tokens.")
    stage = traces[0].stages[0]
    phases = phases_of_stage(traces[0], stage, axis=lines.axis).phases
    if not phases:
        warn(f"{traces[0].label} has no phases to shade. `phasetrace phases` says why.")
    bands = [(PHASE_TITLES[phase.name], phase.start_high, phase.end_low) for phase in phases]
    ranges = {(each.start_low, each.start_high) for each in phases} | {(each.end_low, each.end_high) for each in phases}
    bands += [(_UNCERTAIN, *pair) for pair in sorted(ranges)]
    return [(name, lines.starts[run] + start, lines.starts[run] + end) for name, start, end in bands if start < end]


def _add_legend(figure: Figure, handles: dict[str, Any], font_size: float, letters: int) -> float:
    """Put a legend above the panels, in as many columns as fit. Return its height in inches."""
    labels = [_text(name, letters) for name in handles]
    for columns in range(min(len(labels), 6), 0, -1):
        legend = figure.legend(
            list(handles.values()), labels, loc="outside upper center", ncols=columns, fontsize=font_size, **_LEGEND
        )
        box = legend.get_window_extent()
        if box.width <= 0.98 * figure.bbox.width or columns == 1:
            break
        legend.remove()
    return float(box.height / figure.dpi + 0.1)


def _add_panel_legend(axes: Axes, handles: dict[str, Any], font_size: float, letters: int) -> float:
    """Put the legend of one panel's metrics above it. Return about its height in inches."""
    labels = [_text(name, letters - 4) for name in handles]
    columns = max(1, min(len(labels), letters // (max(map(len, labels)) + 3)))
    place: Any = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0.2}
    axes.legend(list(handles.values()), labels, ncols=columns, fontsize=font_size, **place, **_LEGEND)
    return math.ceil(len(labels) / columns) * 1.5 * font_size / 72


def _text(text: str, letters: int | None = None) -> str:
    """Return a user's text so that matplotlib shows it as it is, in lines of at most so many letters."""
    text = printable(text)
    if letters and len(text) > letters:
        # Lines of about equal length leave no word alone on the last.
        even = math.ceil(len(text) / math.ceil(len(text) / letters)) + 3
        text = _NameWrapper(max(min(even, letters), 8)).fill(text)
    # A legend skips a label that starts with an underscore, and two dollar signs would enclose a formula.
    return (f" {text}" if text.startswith("_") else text).replace("$", r"\$")
