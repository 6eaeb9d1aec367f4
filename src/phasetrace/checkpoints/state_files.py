"""Recognise the checkpoints that training loops save without transformers: single files, and sharded folders."""

import re
from pathlib import Path

from phasetrace.checkpoints.file_digests import LocalFile
from phasetrace.data.step_names import STATE_SUFFIXES
from phasetrace.errors import CheckpointError

# torch.distributed.checkpoint writes this file last.
DCP_METADATA = ".metadata"
# What trainers save beside the weights, under the same step.
_NOT_WEIGHTS = re.compile(
    r"optim|sched|rng|scaler|training_args|(^|_)(meta|train|val|test)(_|\d|$)|extra_state|^data", re.I
)
_DCP_INSIDE_A_STEP = ("", "model", "pytorch_model_fsdp_0", "model_and_optim", "dcp")


def is_state_file(path: Path) -> bool:
    """Return whether a file is named as weights are, and not as an optimizer's state or a temporary file."""
    is_named = path.suffix in STATE_SUFFIXES and not path.name.startswith((".", "tmp"))
    return is_named and not _NOT_WEIGHTS.match(path.stem) and not re.search("optim|sched", path.stem) and path.is_file()


def dcp_folder(source: Path) -> Path | None:
    """Return the folder, at or just inside `source`, that torch.distributed.checkpoint saved. None if there is none."""
    return next((source / name for name in _DCP_INSIDE_A_STEP if (source / name / DCP_METADATA).is_file()), None)


def all_files(source: Path) -> dict[str, LocalFile]:
    """Return a checkpoint's every file by its path from the folder above, since a loader may read any of them."""
    try:
        paths = sorted(path for path in source.rglob("*") if path.is_file()) if source.is_dir() else [source]
        files = [LocalFile(path, path.relative_to(source.parent).as_posix()) for path in paths]
    except OSError as error:
        raise CheckpointError(f"{source} cannot be read: {error.strerror}.") from None
    if not files:
        raise CheckpointError("It is an empty folder.")
    return {file.name: file for file in files}


def state_dict_files(source: Path) -> dict[str, LocalFile]:
    """Return by name the files of the one state dict that a checkpoint holds, or none if it has none or several."""
    if not source.is_absolute():
        return {}
    if folder := dcp_folder(source):
        paths = [folder / DCP_METADATA, *sorted(folder.glob("*.distcp"))]
    else:
        paths = [source] if source.is_file() else sorted(filter(is_state_file, source.glob("*")))
        paths = paths if len(paths) == 1 else []
    return {path.name: LocalFile(path, path.name) for path in paths}
