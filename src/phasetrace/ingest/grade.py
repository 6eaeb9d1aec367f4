"""Grading completions that were made elsewhere, with no model."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from phasetrace import keys
from phasetrace.analysis.forecast.readiness import labelled
from phasetrace.analysis.rollouts.scores import checkpoint_of, rollout_scores
from phasetrace.analysis.truncation_warnings import truncation_sentence
from phasetrace.data.formats.file_kinds import VERDICT_COLUMNS
from phasetrace.data.records import column_key
from phasetrace.errors import InputError, warn
from phasetrace.grading.truncation import Truncation
from phasetrace.ingest.regrade import regrade_run
from phasetrace.ingest.rollouts.options import RolloutOptions
from phasetrace.ingest.rollouts.problem_index import Origin
from phasetrace.ingest.rollouts.reader import RolloutReader
from phasetrace.ingest.rollouts.verdicts import unless_still_reasoning
from phasetrace.runs.checkpoint_labels import short_names
from phasetrace.runs.records import Checkpoint, Row, Sample
from phasetrace.runs.run import Run
from phasetrace.runs.storage.manifest import is_run
from phasetrace.runs.storage.rollouts import UNKNOWN, Rollouts
from phasetrace.runs.storage.samples import SampleFile
from phasetrace.tasks.scores import score_samples
from phasetrace.tasks.task import Task

_FEWEST_ANSWERS = 5


def grade(
    source: Any,
    task: str | Task | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    score_by: str | None = None,
    right_from: float | None = None,
    answers: Any = None,
) -> list[Row]:
    """Grade completions that were generated elsewhere, or grade a run's stored samples again. No model is needed.

    Args:
        source: A file or a folder of rollouts, a DataFrame or a list of rows; or a run.
        task: The grader: `math-answer`, `short-answer` or `multiple-choice`, or for a run also a `Task`. By default it
            is the one that suits a file's answers, and for a run the one that each task had.
        columns: The names of the file's columns, where they are not the usual ones: `{"completion": "text"}`.
        score_by: `"file"` to use the file's own scores. By default they are used only if it has no reference answers.
        right_from: The least of those scores that counts as right, if they do not make that plain.
        answers: A file of reference answers, for rollouts that have none.

    Returns:
        The scores, as rows with the same columns as a run's.
    """
    if isinstance(source, str | os.PathLike) and is_run(Path(source).expanduser()):
        return regrade_run(Run.open(source), task)
    if isinstance(task, Task):
        raise InputError("A file is graded by name: math-answer, short-answer or multiple-choice.")
    given: dict[str, Any] = {"score_by": score_by, "right_from": right_from, "answers": answers}
    return Grading(source, RolloutOptions(task=task, columns=columns, **given)).run()


class Grading:
    """The grading of one source. Its constructor reads only the first rows.

    Attributes:
        files: The source's files.
        rollouts: Each checkpoint's rollouts, once it has run.
    """

    def __init__(self, source: Any, options: RolloutOptions, *, keeps_cells: bool = False) -> None:
        self._reader, self._keeps_cells = RolloutReader(source, options, prefers_grader=True), keeps_cells
        self.files, self.rollouts = self._reader.source.files, list[Rollouts]()
        self._samples, self._types = SampleFile(), defaultdict[str, set[type]](set)
        if keeps_cells and not self._reader.uses_grader:
            raise InputError(f"--out writes the grader's verdicts, and {self._reader.source.name} is not scored by it.")

    def run(self) -> list[Row]:
        """Read and score every rollout, and return the rows of each checkpoint."""
        name, self.rollouts = self._reader.source.name, self._reader.read(self._keep)
        if not self.rollouts[0].scored_by:
            raise InputError(
                f"{name} has no column 'answer', and no scores of its own. Name the right one with `columns` or "
                "--column, or give a file of answers with --answers."
            )
        by_checkpoint = (
            self._graded_rows() if self._reader.uses_grader else {each: rollout_scores(each) for each in self.rollouts}
        )
        rows = []
        for rollouts, scores in by_checkpoint.items():
            checkpoint = checkpoint_of(rollouts) if len(by_checkpoint) > 1 else Checkpoint(name, step=rollouts.step)
            rows += labelled(scores, checkpoint, "grade")
        return rows

    def verdicts(self, *, plain_cells: bool = False) -> Sequence[Sample]:
        """Return each rollout's verdict and its row's own cells. With `plain_cells`, a column has one plain type."""
        kinds = {name: types - {type(None)} for name, types in self._types.items()}
        as_text = {
            name for name, types in kinds.items() if not any(types <= plain for plain in ({int, float}, {str}, {bool}))
        }

        origins = list(self._reader.problems.origins)
        names = short_names([Checkpoint(origin.source) for origin in origins])
        # Where the files' names told the checkpoints apart, the verdicts must still do so.
        is_unlabelled = len(self.files) > 1 and len(origins) > 1 and "checkpoint" not in self._types

        def with_cells(sample: Sample) -> Sample:
            cells = sample.pop("cells", {})
            if is_unlabelled:
                origin = origins[self._reader.problems.origin_of[sample["problem"]]]
                sample["checkpoint"] = names[origin.source] + ("" if origin.step is None else f"@step{origin.step}")
            for name in self._types:
                cell = cells.get(name)
                if plain_cells and cell is not None:
                    cell = (
                        json.dumps(cell, ensure_ascii=False) if name in as_text and not isinstance(cell, str) else cell
                    )
                    cell = float(cell) if kinds[name] == {int, float} else cell
                sample[name] = cell
            return sample

        return SampleFile(map(with_cells, self._corrected()))

    def _keep(self, sample: Sample, problem: int, users_cells: Callable[[], dict[str, Any]]) -> None:
        cells, row = {}, users_cells() if self._keeps_cells else {}
        is_ours = {"variant", "place", "answer"} <= row.keys()
        for name, cell in row.items():
            is_taken = (key := column_key(name)) in VERDICT_COLUMNS
            if not (is_taken and (is_ours or key in ("answer", "completion") or (key == "choices" and key in sample))):
                cells[name := f"{name}_in_file" if is_taken else name] = cell
                self._types[name].add(type(cell))
        self._samples.append(
            {"variant": keys.GIVEN, "problem": problem, **sample, **({"cells": cells} if cells else {})}
        )

    def _corrected(self) -> Iterator[Sample]:
        # A share of 0 cut off would claim more than the file says.
        omitted = (
            [] if any((rollouts.finished != UNKNOWN).any() for rollouts in self.rollouts) else ["finished", "cut_by"]
        )
        omitted += [] if self._reader.grader.has_seen_reasoning else ["characters", "reasoning_characters"]
        samples = map(unless_still_reasoning, self._samples) if self._reader.grader.never_closed else self._samples
        return ({name: sample[name] for name in sample if name not in omitted} for sample in samples)

    def _graded_rows(self) -> dict[Rollouts, list[Row]]:
        """Return each checkpoint's scores, and warn of answers that were cut off."""
        leaders, problems = self._pooled(), self._reader.problems
        variants = {
            problems.origins[Origin(each.source, each.step)]: str(self.rollouts.index(leaders[each]))
            for each in leaders
        }
        result = score_samples(
            SampleFile(
                sample | {"variant": variants[problems.origin_of[sample["problem"]]]} for sample in self._corrected()
            )
        )
        for note in result.notes:
            warn(note)
        if cut := sorted(result.details["truncations"].items(), key=lambda item: -Truncation(**item[1]).cut):
            step, counts = self.rollouts[int(cut[0][0])].step, Truncation(**cut[0][1])
            where = f", step {step}" if step is not None and len(self.rollouts) > 1 else ""
            warn(f"{self._reader.source.name}{where}: {truncation_sentence(keys.GIVEN, counts, None, None)}")
        rows: dict[Rollouts, list[Row]] = {leader: [] for leader in leaders.values()}
        for row in result.rows:
            rows[self.rollouts[int(row["variant"])]].append(row | {"variant": keys.GIVEN})
        return rows

    def _pooled(self) -> dict[Rollouts, Rollouts]:
        """Return for each file's rollouts the first of those that it is scored with.

        Files of one step that share no question are parts of one test set, such as its subjects, unless they have the
        very same answers.
        """
        by_step, leaders = defaultdict[int | None, list[Rollouts]](list), dict[Rollouts, Rollouts]()
        for rollouts in self.rollouts:
            by_step[rollouts.step].append(rollouts)
        for parts in by_step.values():
            problems = np.concatenate([rollouts.keys for rollouts in parts])
            numbers = (
                [self._reader.problems.origins[Origin(each.source, each.step)] for each in parts] if parts[1:] else []
            )
            answers = [
                tuple(found) for found in map(self._reader.references_of, numbers) if len(found) >= _FEWEST_ANSWERS
            ]
            is_one_set = len(np.unique(problems)) == len(problems) and len(set(answers)) == len(answers)
            leaders |= {rollouts: parts[0] if is_one_set else rollouts for rollouts in parts}
        return leaders
