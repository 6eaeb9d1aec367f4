"""Grading a run's stored samples again, with no model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from phasetrace.analysis.forecast.forecast import Filtering, add_forecast
from phasetrace.analysis.traces import read_traces
from phasetrace.console import StatusLine, counted, log
from phasetrace.errors import InputError, warn
from phasetrace.grading import GRADER_VERSION
from phasetrace.report.page import write_report
from phasetrace.report.sections.truncation import truncation_warnings
from phasetrace.runs import manifest_updates
from phasetrace.runs.records import Entry, Measurement, Row, Series
from phasetrace.runs.run import Run, every_series, finished_keys, latest_series, measured, store
from phasetrace.runs.storage.results import read_details, read_samples
from phasetrace.runs.storage.samples import SampleFile
from phasetrace.tasks.builtin.questions import Mathematics, Questions
from phasetrace.tasks.catalogue import grader_of, load_task
from phasetrace.tasks.code_fingerprint import code_fingerprint
from phasetrace.tasks.fingerprint import describe_task
from phasetrace.tasks.problem import Problem
from phasetrace.tasks.scores import Sample, measurement_of, with_grade
from phasetrace.tasks.task import Task


def regrade_run(run: Run, wanted: str | Task | None) -> list[Row]:
    """Another grader's scores are a new series. The earlier ones stay in the run."""
    plans = [(series, found) for series in latest_series(run) if (found := _new_grading(series, wanted))]
    if isinstance(wanted, str) and len(kinds := {series.settings["task"].get("kind") for series, _ in plans}) > 1:
        # One grader cannot be meant for tasks of several kinds, so it goes to those that are already its own.
        plans = [plan for plan in plans if plan[0].settings["task"].get("kind") == grader_of(wanted).kind]
        log.info("The run has tasks of %d kinds. Only those of this grader's kind are graded again.", len(kinds))
    if not plans:
        raise InputError(f"{run.path} has no written answers that this grader can grade.")
    fresh = [Series(series.measure, {**series.settings, "task": about}) for series, (_, about) in plans]
    status, results = run.status, []
    for (series, (task, _)), new in zip(plans, fresh, strict=True):
        again = [(entry, *_regraded(run, key, task, new)) for entry, key, _ in measured(run, series)]
        total, changed = sum(len(result.samples) for _, result, _ in again), sum(count for _, _, count in again)
        results += [(new, entry, result) for entry, result, _ in again]
        log.info("%s: %s graded again, of which %s changed.", series.measure, counted(total, "sample"), f"{changed:,}")
    manifest_updates.begin(run, [], fresh, {"graded_again": True})
    for series, entry, result in results:
        if entry.weights and series.key(entry.checkpoint, entry.weights) not in finished_keys(run):
            store(run, series, entry.checkpoint, entry.weights, result)
    manifest_updates.end(run, status)
    write_report(run)
    for trace in read_traces([run], geometry=False):
        if trace.series in fresh:
            for caution in truncation_warnings(trace):
                warn(caution)
    return [row for series in fresh for _, _, rows in measured(run, series) for row in rows]


def regrade_unloadable(run: Run, measures: Sequence[tuple[Series, Any]], *, in_training: bool = False) -> None:
    """Carry the checkpoints that will not be loaded again over to each series that differs only in its grading.

    Those are the steps that were not saved or are gone, and `in_training` all that the training has passed.
    """

    def is_wanted(entry: Entry, new: Series) -> bool:
        assert entry.weights
        is_missing = new.key(entry.checkpoint, entry.weights) not in finished_keys(run)
        return is_missing and (in_training or not entry.saved or entry.is_gone())

    for new, measure in (
        pair for pair in measures if pair[0].settings.get("temperatures") and "task" in pair[0].settings
    ):
        alike = [one for one in reversed(every_series(run)) if _but_grading(one) == _but_grading(new) and one != new]
        limit = new.settings["max_new_tokens"] or measure.task.max_new_tokens
        for entry, key, _ in (found for series in alike for found in measured(run, series)):
            if not (entry.weights and is_wanted(entry, new)):
                continue
            details = read_details(run, key)[0]
            if "chat" in new.settings if details.get("chat_by_model") else limit in (None, details["max_new_tokens"]):
                store(run, new, entry.checkpoint, entry.weights, _regraded(run, key, measure.task, new)[0])


def _but_grading(series: Series) -> tuple[str, Mapping[str, Any]]:
    task = series.settings.get("task")
    task = (
        {name: value for name, value in task.items() if name not in ("code", "grader")}
        if isinstance(task, dict)
        else task
    )
    return series.measure, {**series.settings, "task": task, "chat": None}


def _regraded(run: Run, key: str, task: Task, series: Series) -> tuple[Measurement, int]:
    """The measurement under this task's grades, and how many of them changed."""
    status, changed = StatusLine(10), 0

    def graded() -> Iterator[Sample]:
        nonlocal changed
        for count, before in enumerate(read_samples(run, key), 1):
            yield (after := with_grade(task, _problem_of(task, before), before))
            changed += before["correct"] != after["correct"]
            if not count % 100:
                status.show(f"  {series.measure}: {count:,} samples of a checkpoint graded again")
        status.show("")

    details = read_details(run, key)[0]
    result = measurement_of(SampleFile(graded()), details.get("max_new_tokens"), details.get("context"))
    if "forecast" in series.settings:
        add_forecast(result, Filtering(**series.settings["forecast"]))
    result.details = details | result.details
    return result, changed


def _new_grading(series: Series, wanted: str | Task | None) -> tuple[Task, dict[str, Any]] | None:
    about = series.settings.get("task")
    if not about or "temperatures" not in series.settings or about.get("kind") == "multiple-choice":
        return None
    if isinstance(wanted, Task):
        own = describe_task(wanted, training=False) | {"code": code_fingerprint(type(wanted))}
        return (wanted, own) if own["test_problems"] == about["test_problems"] else None
    if about["name"] in ("Parity", "Multiplication") and not about.get("code"):
        size = {name: about[name] for name in ("bits", "digits", "seed") if name in about}
        return None if wanted else (load_task(about["name"], test_size=about["tests"], **size), about)
    if not (wanted or about.get("kind")):
        return None
    kind = grader_of(wanted or about["kind"])
    # Only its grading is used, which needs no data.
    return kind.__new__(kind), about | {"kind": kind.kind, "grader": GRADER_VERSION}


def _problem_of(task: Task, sample: Sample) -> Problem:
    if "_name" in vars(task) or not isinstance(task, Questions):
        return task.test_problems[int(sample["problem"])]
    answer = sample["answer"]
    stored_trace = sample["completion"] if sample["trace_correct"] else None
    return Problem(
        sample["prompt"],
        answer[0] if isinstance(answer, list) and isinstance(task, Mathematics) else answer,
        stored_trace,
        question=sample["prompt"] if isinstance(sample["prompt"], str) else None,
    )
