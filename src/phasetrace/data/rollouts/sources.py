"""Tell which format a file of rollouts has, and read it as plain rows."""

import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from phasetrace.console import log
from phasetrace.data.formats.file_kinds import JSON
from phasetrace.data.formats.json_values import read_json_values
from phasetrace.data.formats.number_parsing import looks_numeric
from phasetrace.data.logs.inspect_logs import is_inspect_log, samples_in_archive
from phasetrace.data.records import DataFile, file_values
from phasetrace.data.rollouts import (
    harness_outputs,
    inspect_samples,
    lm_eval_samples,
    openai_batch,
    reasoning_gym,
    score_lists,
    trl_completions,
)
from phasetrace.data.rollouts.columns import ALL, QUESTION, Layout
from phasetrace.data.step_names import model_and_step, stage_and_step
from phasetrace.errors import InputError, PhasetraceWarning, first_line

# Rows, each after its place in its source, such as `line 3`.
Values = Iterator[tuple[str, Any]]
ONLY_ROLLOUTS, IN_A_LOG = "only rollouts", "in a log"

_SHARD = re.compile(
    r"[-_.]?(?:(?:shard|part|rank|chunk|worker|gpu|proc)[-_]?\d+(?:-of-\d+)?|\d+-of-\d+)", re.IGNORECASE
)
_STEP = re.compile(r"[-_.]?(?:global[-_]?steps?|steps?|checkpoint|ckpt|iter(?:ation)?)[-_=]?\d[\d_]*[km]?[-_.]?", re.I)
# lm-eval and Inspect put the time of an evaluation in its name.
_TIME = re.compile(r"_\d{4}-\d\d-\d\dT[\d.-]+$|^\d{4}-\d\d-\d\dT[\d+-]+_")
_EXTENSIONS = re.compile(r"(\.(jsonl?|ndjson|csv|tsv|parquet|arrow|feather|eval|txt))?(\.(gz|bz2|xz|zstd?))?$", re.I)


def rollout_values(file: DataFile, wanted: Collection[str]) -> Values:
    """Yield the rows of a file of rollouts. `wanted` are the columns by which a table's header is known."""
    try:
        if file.path.suffix == ".eval":
            yield from inspect_samples.rows(samples_in_archive(file.path))
            return
        document = next((value for _, value in read_json_values(file.path)), None) if file.kind == JSON else None
        document = document if isinstance(document, dict) else {}
        if is_inspect_log(document):
            yield from inspect_samples.rows(document.get("samples") or ())
        elif reasoning_gym.matches(document):
            yield from reasoning_gym.rows(document)
        elif score_lists.matches(document):
            yield from score_lists.rows(document, str(file.path))
        else:
            del document
            yield from plain_rows(file_values(file, wanted), str(file.path))
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{file.path} is damaged: it is not laid out as its tool writes it ({first_line(error)})."
        ) from None


def plain_rows(values: Iterable[tuple[str, Any]], source: str) -> Values:
    """Return rows under the usual columns, if the first one shows that they have some tool's own."""
    values = iter(values)
    first = list(islice(values, 1))
    row, values = first[0][1] if first and isinstance(first[0][1], dict) else {}, chain(first, values)
    if lm_eval_samples.matches(row):
        return lm_eval_samples.rows(values, source)
    for reader in (openai_batch, trl_completions, harness_outputs):
        if reader.matches(row):
            # A closing row of totals is left as it is.
            return ((place, reader.flatten(row) if reader.matches(row) else row) for place, row in values)
    return values


@contextmanager
def peeking() -> Iterator[None]:
    """Silence the notes and warnings of a look at a file's first rows, since reading it whole gives them again."""
    was_disabled, log.disabled = log.disabled, True
    try:
        with warnings.catch_warnings(action="ignore", category=PhasetraceWarning):
            yield
    finally:
        log.disabled = was_disabled


def first_layout(file: DataFile, wanted: Collection[str] = ALL) -> Layout:
    """Return the layout of a file's first row."""
    with peeking():
        row = next((row for _, row in rollout_values(file, wanted)), None)
    return Layout(row if isinstance(row, dict) else ())


def kind_of_rollouts(file: DataFile) -> str | None:
    """Return `ONLY_ROLLOUTS`, `IN_A_LOG` for Inspect's samples beside its scores, or None for any other file."""
    with suppress(InputError), peeking():
        place, row = next(rollout_values(file, ALL), ("", None))
        if place.startswith(inspect_samples.PLACE):
            return IN_A_LOG
        return ONLY_ROLLOUTS if isinstance(row, dict) and are_rollouts(row) else None
    return None


def are_rollouts(row: dict[str, Any]) -> bool:
    """Return whether a table's first row is one of rollouts, and not one of a log."""
    layout = Layout(row)
    completion = row.get(str(layout.fields.get("completion")))
    # A log may count its `responses`.
    is_count = isinstance(completion, int | float) or (isinstance(completion, str) and looks_numeric(completion))
    return layout.is_surely_rollouts and not (is_count and not layout.among(("answer", "gts", *QUESTION)))


def training_and_step(path: Path) -> tuple[str, int | None]:
    """Return the name that a file shares with its other shards and steps, and the step that its path gives.

    `out/step_400_amc23.json` is step 400 of `out/amc23`, and `out/checkpoint-50/eval.jsonl` step 50 of `out/eval`.
    """
    # A link's own name may be what gives its step.
    stem, folder = _TIME.sub("", _EXTENSIONS.sub("", path.name, count=1)), path.absolute().parent.resolve()
    if not stem.isdigit() and (step := stage_and_step(stem)[1]) is not None:
        stem = _STEP.sub("_", stem, count=1).strip("_")
    elif not folder.name.isdigit() and (found := model_and_step(str(folder)))[1] is not None:
        folder, step = Path(found[0]), found[1]
    else:
        step = None
    return str(folder / _SHARD.sub("", stem).strip("_")), step
