"""`trace_features` makes a run from a series of feature matrices that another program saved."""

import os
from collections.abc import Iterable
from pathlib import Path

from phasetrace import keys
from phasetrace.analysis.warnings import run_warnings
from phasetrace.checkpoints.file_digests import LocalFile
from phasetrace.checkpoints.series import file_checkpoint, in_training_order
from phasetrace.console import Progress, join_and
from phasetrace.data.formats.feature_matrices import FEATURE_SUFFIXES, read_features
from phasetrace.data.formats.text_files import file_format
from phasetrace.errors import InputError, warn
from phasetrace.folder_kinds import check_output_folder
from phasetrace.report.page import write_report
from phasetrace.runs import manifest_updates
from phasetrace.runs.records import METHOD, SAVED_FEATURES, Checkpoint, Measurement, Series, Weights, digest
from phasetrace.runs.run import Run, finished_keys, open_or_create, store_measurement
from phasetrace.runs.storage.spectra import add_spectrum
from phasetrace.stats.arrays import as_matrix
from phasetrace.stats.geometry.conventions import get_convention
from phasetrace.stats.geometry.feature_samples import RowSample
from phasetrace.stats.geometry.powerlaw import Window, check_window
from phasetrace.stats.geometry.summary import summarise

PathLike = str | os.PathLike[str]


def trace_features(
    files: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    key: str | None = None,
    convention: str = "default",
    alpha_window: Window | None = None,
) -> Run:
    """Add the geometry of saved features to a run, with a checkpoint for each file, and write its report.

    Every file must have a row for each of the same samples, in the same order. A file that the run has is skipped.

    Args:
        files: Files that `read_features` takes, or a folder of them. Each name gives a step, as `step_500.npy` does.
        out: The run's folder, new or existing.
        key: The tensor or list column to read, if a file has several.
        convention: The name of the rules by which the spectrum and its metrics are computed.
        alpha_window: The first and last rank of the eigenvalues to which alpha is fitted.

    Returns:
        The run.
    """
    get_convention(convention)
    if alpha_window:
        check_window(alpha_window)
    check_output_folder(Path(out).expanduser(), "run")
    checkpoints = feature_checkpoints(files)
    # Every file is read before anything is written, so that a wrong one changes nothing.
    counts = {Path(item.source).name: len(read_features(item.source, key=key)) for item in checkpoints}
    if len(set(counts.values())) > 1:
        sizes = [f"{name} has {count:,}" for count, name in {count: name for name, count in counts.items()}.items()]
        raise InputError(f"RankMe depends on the number of samples, so all files need as many: {join_and(sizes)}.")
    settings = {"probe": SAVED_FEATURES, "texts": max(counts.values()), "key": key, "convention": convention}
    settings |= {"alpha_window": alpha_window and list(alpha_window), "dtype": SAVED_FEATURES, **METHOD}
    series = Series("geometry", dict.fromkeys(("max_tokens", "layers", "pooling", "final_norm")) | settings)
    run, progress = open_or_create(out), Progress(len(checkpoints))
    manifest_updates.begin_command(run, checkpoints, [series], {"checkpoints": [item.address for item in checkpoints]})
    for index, checkpoint in enumerate(checkpoints):
        file = LocalFile(path := Path(checkpoint.source), path.name)
        weights = Weights(digest(file.digest), {"features": file.digest})
        manifest_updates.record_checkpoints(run, {checkpoint.address: weights})
        if series.key(checkpoint, weights) not in finished_keys(run):
            with progress.item(path.name, index):
                try:
                    store_measurement(run, series, checkpoint, weights, _measure(path, key, convention, alpha_window))
                except InputError as error:
                    manifest_updates.record_checkpoints(run, {}, {checkpoint.address: str(error)})
    manifest_updates.end_command(run, "incomplete" if run.failures() else "finished")
    write_report(run)
    for message in run_warnings(run):
        warn(message)
    return run


def feature_checkpoints(files: PathLike | Iterable[PathLike]) -> list[Checkpoint]:
    """Return a checkpoint for each file of features, in the order of their steps."""
    paths = []
    for name in [files] if isinstance(files, str | os.PathLike) else files:
        if (path := Path(name).expanduser()).is_dir():
            found = [file for file in sorted(path.iterdir()) if file_format(file) in FEATURE_SUFFIXES]
            paths += [file for file in found if file_checkpoint(file).step is not None]
        else:
            paths.append(path)
    if not paths:
        raise InputError("Name files of features, or a folder of them with steps in their names, as step_500.npy.")
    return in_training_order(list(dict.fromkeys(map(file_checkpoint, paths))))


def _measure(path: Path, key: str | None, convention: str, window: Window | None) -> Measurement:
    sample, variant = RowSample(as_matrix(read_features(path, key=key))), key or keys.FEATURES
    details = {"headline": variant, "probe": SAVED_FEATURES, "token_ids": SAVED_FEATURES, "device": "cpu"}
    result = Measurement(details={**details, "vocabulary": 1, "cut": None, "common_counts": {}, "variants": {}})
    about = {"varies": "layer", "probe": SAVED_FEATURES, "cut": None, "width": sample.width}
    add_spectrum(result, variant, summarise(sample, convention, window), lambda row: (f"row {row + 1}", ""), **about)
    return result
