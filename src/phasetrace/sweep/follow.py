"""`follow` measures each checkpoint that a running trainer saves, and keeps the report up to date."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from phasetrace.checkpoints.downloads import Downloads
from phasetrace.checkpoints.load_options import load_options_from
from phasetrace.checkpoints.watcher import Watcher
from phasetrace.console import duration, log
from phasetrace.data.logs.sources import ScoreSources, read_scores
from phasetrace.errors import InputError, warn
from phasetrace.folder_kinds import check_output_folder
from phasetrace.machine import launch_rank
from phasetrace.runs.run import Run, open_or_create

if TYPE_CHECKING:
    from phasetrace.measures.base import Measure

_POLL_SECONDS = 0.2


def follow(
    folder: str | os.PathLike[str],
    measures: "Measure | Sequence[Measure]",
    out: str | os.PathLike[str],
    *,
    stop_after: float | None = None,
    scores: ScoreSources = (),
    **options: Any,
) -> Run:
    """Measure each checkpoint in a folder as soon as it is whole, even if the trainer deletes it meanwhile.

    It returns once a Trainer or `train` has saved its last step, after `stop_after`, or on Ctrl-C while it waits.

    Args:
        folder: Where the trainer saves checkpoints with steps in their names. It need not exist yet.
        measures: One measure or a list.
        out: The run's folder, new or existing.
        stop_after: Return once there has been no new checkpoint for this many seconds.
        scores: Logs and results to import, which are read again with each new checkpoint.
        **options: The other keywords of `trace`.

    Returns:
        The run.
    """
    return follow_with(folder, lambda: measures, out, stop_after, scores, options)


def follow_with(
    folder: str | os.PathLike[str],
    make_measures: Callable[[], Any],
    out: str | os.PathLike[str],
    stop_after: float | None,
    scores: ScoreSources,
    options: dict[str, Any],
) -> Run:
    """Do what `follow` does. The watching starts before `make_measures` is called, since importing torch takes long."""
    stage, _, name = os.fspath(folder).rpartition("=") if not Path(folder).exists() else ("", "", os.fspath(folder))
    if (path := Path(name).expanduser().resolve()).is_file():
        raise InputError(f"{folder} is a file. To follow a training, name the folder that it saves into.")
    if options.get("distributed") or launch_rank() is not None:
        raise InputError("Follow a training from one process, without a launcher.")
    check_output_folder(Path(out).expanduser(), "run")
    of_sweep = {key: options.pop(key) for key in ("keep_downloads", "download_dir", "server") if key in options}
    load_options, run = load_options_from(options), open_or_create(out)
    with Downloads(run.path / "cache").scratch() as scratch, Watcher(path, scratch, load_options) as watcher:
        from phasetrace.analysis.imported_scores import import_scores
        from phasetrace.measures.base import SavesReference, requested_reference
        from phasetrace.sweep.setup import as_list
        from phasetrace.sweep.trace import run_sweep

        measures, said, last_news = as_list(make_measures()), set[str](), time.monotonic()
        in_memory = [measure for measure in measures if not isinstance(measure, SavesReference)]
        if any(requested_reference(measure) in ("first", "previous") for measure in in_memory):
            raise InputError(
                "A followed checkpoint's first or previous one may be gone. Name a model as the reference, or give "
                "the measure `save_reference`."
            )
        absent = "" if path.exists() else ", which does not exist yet"
        log.info("Following %s%s. Ctrl-C stops, and the same command goes on.", path, absent)
        has_ended = False
        while not has_ended:
            held, has_ended = watcher.take()
            messages = [f"{path.name} is left out. {reason}" for path, reason in watcher.unusable().items()]
            if held:
                files = {replace(item.checkpoint, stage=stage or item.checkpoint.stage): item.files for item in held}
                try:
                    import_scores(run, read_scores(scores))
                except InputError as error:
                    # The trainer may be amid a line of its log.
                    messages.append(f"The scores are tried again with the next checkpoint. {error}")
                run, warnings = run_sweep(list(files), measures, out, (), load_options, held=files, **of_sweep)
                # The others are about the series as it is so far, and the report has them.
                messages += [text for text in warnings if has_ended or "Failed." in text or "has collapsed" in text]
                for item in held:
                    item.release()
                last_news = time.monotonic()
            for message in (message for message in messages if message not in said):
                warn(message)
            said.update(messages)
            if not (held or has_ended):
                has_ended = _wait(last_news, stop_after)
    if not run.checkpoints():
        raise InputError(f"No whole checkpoint with a step in its name appeared in {path}.")
    return run


def _wait(last_news: float, stop_after: float | None) -> bool:
    """Sleep until the next look, and return whether to stop instead."""
    if stop_after is not None and time.monotonic() - last_news >= stop_after:
        log.info("No new checkpoint for %s.", duration(stop_after))
        return True
    try:
        time.sleep(_POLL_SECONDS)
    except KeyboardInterrupt:
        return True
    return False
