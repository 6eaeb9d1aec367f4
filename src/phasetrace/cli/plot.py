"""`phasetrace plot`: a figure for a paper."""

from functools import partial
from pathlib import Path
from typing import Annotated

import phasetrace
from phasetrace.cli.options import Force, Metrics, argument, option
from phasetrace.cli.output import print_lines

_layout_option = partial(option, panel="Layout")


def plot(
    runs: Annotated[list[Path], argument("RUN...", "The runs to draw. `import` makes one from another tool's log.")],
    out: Annotated[Path, option("--out FILE", "The figure: .pdf, .svg or .png. Its data go beside it, as .csv.")],
    metrics: Metrics = None,
    labels: Annotated[
        list[str] | None,
        option("--label TEXT", "A name for each run, in order. Runs of one name are drawn as their mean and range."),
    ] = None,
    x: Annotated[
        str | None, _layout_option("--x NAME", "steps, tokens or checkpoints. Default: tokens if they are known.")
    ] = None,
    log_x: Annotated[
        bool | None,
        _layout_option("--log-x/--linear-x", "The scale of that axis. Default: by the checkpoints' spacing."),
    ] = None,
    width: Annotated[
        str, _layout_option("--width LENGTH", "The whole figure's, such as 3.25in, 8.5cm, 85mm or 234pt.")
    ] = "3.25in",
    height: Annotated[str | None, _layout_option("--height LENGTH", "Likewise. Default: by the panels.")] = None,
    font_size: Annotated[float, _layout_option("--font-size POINTS", "The size of all its text.")] = 8,
    columns: Annotated[int | None, _layout_option("--columns N", "Panels side by side. Default: by the width.")] = None,
    phases: Annotated[
        bool, _layout_option("--phases", "Shade the first run's phases: where its RankMe falls, rises and falls again.")
    ] = False,
    force: Force = False,
) -> None:
    """Draw chosen metrics as a figure for a paper, at an exact size.

    Each metric gets a panel, and each run a colour. Shading is the 95% interval. RankMe is the effective number of
    directions that the hidden states use, and alpha is how steeply their variance falls.

    Examples:
        phasetrace plot runs/mine --metric rankme --metric loss --width 3.25in --out figure.pdf
        phasetrace plot runs/mine runs/other --label ours --label baseline --metric rankme --x steps --out both.svg
    """
    figure = phasetrace.plot(
        runs,
        metrics or (),
        labels=labels or (),
        x=x,
        log_x=log_x,
        width=width,
        height=height,
        font_size=font_size,
        columns=columns,
        phases=phases,
    )
    saved = figure.save(out, force=force)
    print_lines([str(saved), str(saved.with_suffix(".csv"))])
