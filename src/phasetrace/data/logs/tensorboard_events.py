"""Read the scalars in a TensorBoard event file, with TensorBoard's own reader."""

import math
from pathlib import Path

from phasetrace.console import byte_size, join_and
from phasetrace.data.logs.score import Score, ScoreFile
from phasetrace.errors import InputError, warn

# Each record has a length and two checksums around it.
_FRAME_BYTES = 16


def is_event_file(path: Path) -> bool:
    """Return whether a file is named as TensorBoard names its event files."""
    return "tfevents" in path.name


def read_event_file(path: Path) -> ScoreFile:
    """Read every scalar. As in TensorBoard, the files of one folder are one run."""
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.util.tensor_util import make_ndarray

    run, scores, plugins, not_finite = str(path.resolve().parent), [], dict[str, str](), set()
    unread, started = path.stat().st_size, None
    for record in RawEventFileLoader(str(path)).Load():
        event, unread = Event.FromString(record), unread - len(record) - _FRAME_BYTES
        started = event.wall_time if started is None else started
        for item in event.summary.value:
            # Only a tag's first event says what kind of summary it is.
            plugin = plugins.setdefault(item.tag, item.metadata.plugin_data.plugin_name)
            if item.HasField("simple_value") or (item.HasField("tensor") and plugin == "scalars"):
                value = item.simple_value if item.HasField("simple_value") else make_ndarray(item.tensor).item()
                if math.isfinite(value):
                    scores.append(Score(run, item.tag, float(value), event.step))
                else:
                    not_finite.add(item.tag)
    if unread > 0 and started is None:
        raise InputError(f"{path} is not a TensorBoard event file, or is damaged from its start.")
    if unread > 0:
        warn(f"{path}: its last {byte_size(unread)} are damaged or still being written, and are left out.")
    if not_finite:
        warn(f"{path}: values of {join_and(sorted(not_finite))} that are NaN or infinite are left out.")
    return ScoreFile(str(path.resolve()), scores, started or 0.0)
