"""`phasetrace spectrum`: the spectrum metrics of a matrix of features in a file."""

from pathlib import Path
from typing import Annotated

from phasetrace.cli.options import AlphaWindow, Convention, Json, argument, option, parse_alpha_window
from phasetrace.cli.output import print_json, print_table
from phasetrace.console import Table, number


def spectrum(
    features: Annotated[Path, argument("FEATURES", "A .npy, .safetensors, .parquet or .csv file. A row is a sample.")],
    key: Annotated[str | None, option("--key NAME", "The tensor or list column to read, if there are several.")] = None,
    convention: Convention = None,
    alpha_window: AlphaWindow = None,
    json: Json = False,
) -> None:
    """Compute RankMe and alpha-ReQ, with confidence intervals, for features that were extracted elsewhere."""
    from phasetrace.data.formats.feature_matrices import read_features
    from phasetrace.runs.records import COLUMNS
    from phasetrace.stats.geometry.summary import spectrum_rows

    window = parse_alpha_window(alpha_window)
    rows = spectrum_rows(read_features(features, key=key), convention=convention or "default", alpha_window=window)
    if json:
        labels = {"checkpoint": str(features), "measure": "geometry", "variant": key or "features"}
        print_json({column: (labels | row).get(column) for column in COLUMNS} for row in rows)
        return
    cells = []
    for row in rows:
        interval = "" if row["low"] is None else f"{number(row['low'])} to {number(row['high'])}"
        cells.append([row["metric"], number(row["value"]), interval, f"{row['n']:,}"])
    print_table(Table(["Metric", "Value", "95% interval", "Samples"], cells))
