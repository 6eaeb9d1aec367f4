"""Store the scores that other tools made, in a file for each source."""

import json
from collections.abc import Sequence
from pathlib import Path

from phasetrace.data.logs.score import Score, ScoreFile
from phasetrace.runs.records import Row, digest
from phasetrace.runs.storage.atomic_files import read_json, write_file
from phasetrace.runs.storage.manifest import RunFolder


def store_imported(run: RunFolder, file: ScoreFile) -> None:
    """Store the scores that a user has imported. Importing the same source again replaces them."""
    rows = [{name: cell for name, cell in score._asdict().items() if cell is not None} for score in file.scores]
    order = {"order": file.order} if file.order else {}
    _store(run, {"source": file.source, "part": file.part, "time": file.time, **order, "rows": rows})


def store_training_log(run: RunFolder, origin: str, rows: Sequence[Row]) -> None:
    """Store the log of the training that made those of the run's checkpoints which have this `Checkpoint.origin`."""
    _store(run, {"source": origin, "rows": [{**row, "origin": origin} for row in rows]})


def _store(run: RunFolder, content: Row) -> None:
    name = digest(content["source"] + content.get("part", ""))
    path, encoded = Path(run) / "scores" / f"{name}.json", json.dumps(content).encode()
    if not path.is_file() or path.read_bytes() != encoded:
        write_file(path, encoded)


def read_imported(run: RunFolder, *, as_rows: bool = False) -> list[ScoreFile]:
    """Return the scores that users have imported.

    With `as_rows`, leave out those that the first release stored. It drew them, and they were never among a run's rows.
    """
    files = []
    for content in _read(run, of_trainings=False):
        # The first release stored no name for the run.
        unnamed: Row = {"run": str(Path(content["source"]).with_suffix(""))}
        rows = ({name: cell for name, cell in row.items() if name != "origin"} for row in content["rows"])
        if "time" in content or not as_rows:
            scores = [Score(**unnamed | row) for row in rows]
            known = {name: content[name] for name in ("time", "part", "order") if name in content}
            files.append(ScoreFile(content["source"], scores, **known))
    return files


def read_training_logs(run: RunFolder) -> list[Row]:
    """Return the logs of the checkpoints' trainings, as rows of `origin`, `step`, `tokens`, `metric` and `value`."""
    return [row for content in _read(run, of_trainings=True) for row in content["rows"]]


def _read(run: RunFolder, *, of_trainings: bool) -> list[Row]:
    contents = map(read_json, sorted((Path(run) / "scores").glob("*.json")))
    return [content for content in contents if any(row.get("origin") for row in content["rows"][:1]) == of_trainings]
