from pathlib import Path
from typing import Annotated

import typer

from phasetrace.cli import options
from phasetrace.cli.output import print_json, print_table
from phasetrace.console import Table, number


def spectrum(
    features: Annotated[Path, typer.Argument(help=".npy, .safetensors, .parquet or .csv, with one row a sample.")],
    key: Annotated[str | None, typer.Option(metavar="NAME", help="The tensor or list column, of several.")] = None,
    convention: options.Convention = None,
    alpha_window: options.AlphaWindow = None,
    json: options.Json = False,
) -> None:
    """RankMe, alpha-ReQ and their intervals for features computed elsewhere."""
    from phasetrace.data.formats.features import read_features
    from phasetrace.runs.records import COLUMNS
    from phasetrace.stats.geometry.summary import spectrum_rows

    window = options.parse_window(alpha_window)
    rows = spectrum_rows(read_features(features, key=key), convention=convention or "default", alpha_window=window)
    if json:
        labels = {"checkpoint": str(features), "measure": "geometry", "variant": key or "features"}
        print_json({column: (labels | row).get(column) for column in COLUMNS} for row in rows)
        return
    cells = [
        [
            row["metric"],
            number(row["value"]),
            "" if row["low"] is None else f"{number(row['low'])} to {number(row['high'])}",
            f"{row['n']:,}",
        ]
        for row in rows
    ]
    print_table(Table(["Metric", "Value", "95% interval", "Samples"], cells))
