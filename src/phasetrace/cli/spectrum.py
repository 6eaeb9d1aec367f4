"""`phasetrace spectrum`: the spectrum metrics of a matrix of features in a file."""

from pathlib import Path
from typing import Annotated

import typer

from phasetrace.cli.options import AlphaWindow, Convention, Json, argument, option, parse_alpha_window
from phasetrace.cli.output import print_json, print_table
from phasetrace.cli.sweep_output import print_geometry
from phasetrace.console import Table, log, number
from phasetrace.errors import InputError


def spectrum(
    files: Annotated[
        list[Path],
        argument(
            "FEATURES...", "A .npy, .safetensors, .parquet or .csv file, in which a row is a sample; or a series."
        ),
    ],
    out: Annotated[
        Path | None, option("--out RUN", "Make a run and a report of a series of files, such as step_*.npy.")
    ] = None,
    key: Annotated[str | None, option("--key NAME", "The tensor or list column to read, if there are several.")] = None,
    convention: Convention = None,
    alpha_window: AlphaWindow = None,
    json: Json = False,
) -> None:
    """Compute RankMe and alpha of hidden states that you saved yourself.

    RankMe is the effective number of directions that the rows of a matrix use. Alpha is how steeply their variance
    falls from the largest direction to the smaller ones.

    Examples:
        phasetrace spectrum features/step_0.npy
        phasetrace spectrum features/step_0.npy features/step_50.npy --out runs/features
    """
    from phasetrace.data.formats.feature_matrices import read_features
    from phasetrace.runs.records import COLUMNS
    from phasetrace.stats.geometry.summary import spectrum_rows

    window, features = parse_alpha_window(alpha_window), files[0]
    if out:
        from phasetrace.ingest.saved_features import feature_checkpoints, trace_features

        run = trace_features(files, out, key=key, convention=convention or "default", alpha_window=window)
        addresses = {checkpoint.address for checkpoint in feature_checkpoints(files)}
        print_geometry(run, addresses - run.failures().keys(), ["geometry"], json)
        log.info("Report: %s", run.path / "report.html")
        raise typer.Exit(int(bool(addresses & run.failures().keys())))
    if len(files) > 1 or features.is_dir():
        raise InputError("A series of files makes a run. Name its folder with --out.")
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
