"""Read the scores in a log of the UK AI Security Institute's Inspect: a .json file, or an .eval archive.

Inspect's own reader would bring in its whole framework, and a log is plain JSON.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from phasetrace.data.folder_files import natural_order
from phasetrace.data.formats.text_files import MAX_LINE
from phasetrace.data.logs.score import Score, ScoreFile, evaluated_checkpoint, interval, is_finite
from phasetrace.errors import InputError, first_line, warn

# Recent logs are compressed with Zstandard.
if sys.version_info >= (3, 14):
    import zipfile
else:
    from backports.zstd import zipfile

_SPREADS = ("stderr", "bootstrap_stderr", "bootstrap_std", "std", "var")


def is_inspect_log(content: dict[str, Any]) -> bool:
    """Return whether a JSON object is an Inspect log, or the header of one."""
    return isinstance(content.get("eval"), dict) and "task" in content["eval"]


def read_eval_archive(path: Path) -> ScoreFile:
    """Read an .eval file. One whose evaluation is still running has no header yet, and so no scores."""
    with _open_archive(path) as archive:
        header = _member(archive, "header.json" if "header.json" in archive.namelist() else "_journal/start.json")
    return read_inspect_log(path, header)


def samples_in_archive(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the samples of an .eval file. A sample that was retried is in it twice, and the later one counts."""
    with _open_archive(path) as archive:
        names = {name for name in archive.namelist() if name.startswith("samples/") and name.endswith(".json")}
        for name in sorted(names, key=natural_order):
            yield _member(archive, name)


@contextmanager
def _open_archive(path: Path) -> Iterator[Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except Exception as error:
        raise InputError(f"{path} is not a whole Inspect log: {first_line(error)}") from None


def _member(archive: Any, name: str) -> Any:
    if archive.getinfo(name).file_size > MAX_LINE:
        raise ValueError(f"its {name} is longer than the limit of {MAX_LINE:,} bytes")
    return json.loads(archive.read(name))


def read_inspect_log(path: Path, content: dict[str, Any]) -> ScoreFile:
    """Read each scorer's metrics. An evaluation that did not finish gives none, since it covers only some samples."""
    about, results, status = content["eval"], content.get("results") or {}, content.get("status", "started")
    arguments = about.get("model_args") or {}
    model = str(arguments.get("model_path") or about.get("model") or "")
    run, step = evaluated_checkpoint(f"{model}@{arguments['revision']}" if "revision" in arguments else model, path)
    task, count = str(about["task"]).rpartition("/")[2], results.get("completed_samples")
    setup = ", ".join(f"{name}={value}" for name, value in (about.get("task_args") or {}).items())[:80]
    setup = ", ".join(filter(None, [setup, f"{results.get('total_samples')} samples"]))
    scorers, scores = (results.get("scores") or []) if status == "success" else [], []
    for scorer in scorers:
        values = {name: metric.get("value") for name, metric in (scorer.get("metrics") or {}).items()}
        prefix = "/".join(filter(None, [scorer.get("name"), scorer.get("reducer")])) + "/" if scorers[1:] else ""
        for name in (name for name in values if name not in _SPREADS and is_finite(values[name])):
            bounds = interval(values[name], values.get("stderr")) if name in ("accuracy", "mean") else {}
            scores.append(
                Score(run, prefix + name, float(values[name]), step, task=task, n=count, setup=setup, **bounds)
            )
    if not scores:
        reason = f"its {count} samples were not scored" if status == "success" else f"its status is {status}"
        warn(f"{path} has no scores: {reason}.")
    created = datetime.fromisoformat(about["created"]).timestamp() if about.get("created") else 0.0
    return ScoreFile(str(path.resolve()), scores, created, f"{run} {step}")
