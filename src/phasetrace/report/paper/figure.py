"""A figure for a paper: chosen metrics of chosen runs, at an exact width and font size, with its data beside it."""

import io
import math
import os
import re
from codecs import BOM_UTF8
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

from phasetrace.analysis.metric_curves import choose_curves
from phasetrace.analysis.traces import run_names
from phasetrace.data.formats.text_files import start_of
from phasetrace.errors import InputError
from phasetrace.outputs.output_file import OutputFile, input_files_of
from phasetrace.outputs.tables import write_table
from phasetrace.report.paper.drawing import draw_panels
from phasetrace.report.paper.lines import figure_lines
from phasetrace.runs.records import Row
from phasetrace.runs.run import Run

PathLike = str | os.PathLike[str]

_FORMATS = ("pdf", "svg", "png")
# A point is TeX's, so that \the\columnwidth can be given as it is printed.
_PER_INCH = {"in": 1, "cm": 2.54, "mm": 25.4, "pt": 72.27}
_MOST_PANELS = 36
# Publishers refuse matplotlib's default Type 3 fonts. Text in an SVG stays text, and the same figure the same file.
_SAVING: Any = {"pdf.fonttype": 42, "svg.fonttype": "none", "svg.hashsalt": "phasetrace", "savefig.bbox": None}


class PaperFigure(Figure):
    """A matplotlib figure that knows the numbers that it shows. Change it as any other, and then `save` it.

    Attributes:
        data: A dictionary for each point, with its `label`, its place `x`, its `value`, `low` and `high`, what those
            two are in `band`, and the other columns of a run's rows.
    """

    data: list[Row]
    inputs: list[Path]

    def save(self, path: PathLike, *, force: bool = False) -> Path:
        """Write the figure, and its data beside it under the same name with `.csv`. Return the figure's path.

        Args:
            path: The file, which ends in `.pdf`, `.svg` or `.png`.
            force: Whether to replace a file that is not an earlier, unedited figure. No other table is ever replaced.
        """
        path = Path(path).expanduser()
        if (extension := path.suffix.lower().lstrip(".")) not in _FORMATS:
            raise InputError(f"A figure is saved as .pdf, .svg or .png, so {path} must end in one of those.")
        image = OutputFile(path, "chart", inputs=self.inputs, force=force)
        beside = path.with_suffix(".csv")
        # The user has not named this file, so even `force` must not replace one of theirs.
        if beside.is_file() and not start_of(beside, 64).removeprefix(BOM_UTF8).startswith(b"label,curve,x,"):
            raise InputError(f"{beside} exists, and the figure's data would go there. Give the figure another name.")
        table = OutputFile(beside, "plotted data", inputs=self.inputs, force=force)
        undated = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}.get(extension)
        self.savefig(content := io.BytesIO(), format=extension, dpi=300, metadata=undated)
        write_table(self.data, table)
        return image.write(content.getvalue())

    def savefig(self, *arguments: Any, **options: Any) -> None:
        """Write the figure alone, as matplotlib does, with fonts that publishers accept."""
        with mpl.rc_context(_SAVING):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        self.savefig(content := io.BytesIO(), format="png", dpi=160)
        return content.getvalue()


def plot(
    runs: PathLike | Sequence[PathLike],
    metrics: str | Sequence[str] = (),
    *,
    labels: str | Sequence[str] = (),
    x: str | None = None,
    log_x: bool | None = None,
    width: str | float = "3.25in",
    height: str | float | None = None,
    font_size: float = 8,
    columns: int | None = None,
    phases: bool = False,
) -> PaperFigure:
    """Draw metrics over training, with a panel for each metric and a colour for each run.

    Args:
        runs: A run or its folder, or several. A branch goes on from where it left its parent, if that is among them.
        metrics: Names such as `rankme`, `loss`, `pass@16` or a task's. More of `measure/variant/metric` narrows one,
            as in `gsm8k/greedy/accuracy` or `layer-6/rankme`. By default, each measure's main ones.
        labels: A name for each run in the legend. Runs with the same label are drawn as their mean and range.
        x: `steps`, `tokens` or `checkpoints`. By default tokens if they are known, or else steps.
        log_x: Whether that axis is logarithmic, with 0 kept in view. By default it is if the checkpoints are so spaced.
        width: The whole figure's, such as `3.25in`, `8.5cm`, `85mm` or `234pt`. A number is in inches.
        height: Likewise. By default it follows from the panels.
        font_size: The size of all its text, in points.
        columns: How many panels stand side by side. By default, as many as have room.
        phases: Whether to shade the phases of the first run.

    Returns:
        A matplotlib `Figure`, with one of its `axes` for each metric. Its `save(path)` also writes its `data`.
    """
    given = [
        run if isinstance(run, Run) else Run.open(run)
        for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)
    ]
    labels, metrics = ([names] if isinstance(names, str) else list(names) for names in (labels, metrics))
    if not given or len({run.path.resolve() for run in given}) < len(given):
        raise InputError("Name at least one run, and each only once.")
    if labels and len(labels) != len(given):
        raise InputError(f"There are {len(given)} runs but {len(labels)} labels. Give one for each, in the same order.")
    if not 4 <= font_size <= 48 or (columns is not None and columns < 1):
        raise InputError("The font size is between 4 and 48 points, and there is at least one column.")
    size = _inches(width, "width"), None if height is None else _inches(height, "height")
    groups = choose_curves(given, metrics)
    if len(groups) > _MOST_PANELS:
        raise InputError(f"That would be {len(groups)} panels, and the most is {_MOST_PANELS}. Choose with --metric.")
    lines = figure_lines(groups, dict(zip(given, labels, strict=False)) or run_names(given), x, log_x)
    figure = PaperFigure(layout="constrained")
    figure.inputs = [source for run in given for source in input_files_of(run)]
    figure.data = [
        {"label": line.name, "curve": line.title, "x": row["x"], **{key: row[key] for key in row if key != "name"}}
        for panel in lines.panels
        for line in panel
        for row in line.rows
    ]
    draw_panels(figure, lines, *size, font_size, columns, phases_of=given[0] if phases else None)
    return figure


def _inches(length: str | float, name: str) -> float:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(in|cm|mm|pt)?\s*", str(length).lower())
    inches = float(match[1]) / _PER_INCH[match[2] or "in"] if match else math.nan
    if not 0.75 <= inches <= 40:
        raise InputError(
            f"The {name} is a length from 0.75 to 40 inches, such as 3.25in, 8.5cm, 85mm or 234pt; not {length!r:.40}."
        )
    return inches
