"""Grading a run's stored samples again, with no model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from phasetrace.analysis.forecast.rows import ForecastSettings, add_forecast
from phasetrace.analysis.traces import read_traces
from phasetrace.analysis.truncation_warnings import truncation_warnings
from phasetrace.console import StatusLine, log, plural
from phasetrace.errors import InputError, warn
from phasetrace.grading import GRADER_VERSION
from phasetrace.report.page import write_report
from phasetrace.runs import manifest_updates
from phasetrace.runs.records import Measurement, Row, Sample, Series
from phasetrace.runs.run import Run, every_series, finished_keys, latest_series, read_measurements, store_measurement
from phasetrace.runs.storage.results import read_details, read_samples
from phasetrace.runs.storage.samples import SampleFile
from phasetrace.tasks.builtin.questions import Mathematics, Questions
from phasetrace.tasks.load_task import grader_class, load_task
from phasetrace.tasks.problem import Problem
from phasetrace.tasks.scores import grade_sample, score_samples
from phasetrace.tasks.stored_tasks import describe_task
from phasetrace.tasks.task import Task
from phasetrace.user_code.fingerprint import code_fingerprint


def regrade_run(run: Run, grader: str | Task | None) -> list[Row]:
    """Grade a run's written answers again, and return the rows. Other grades make a new series beside the old one."""
    plans = [(series, *grading) for series in latest_series(run) if (grading := _new_grading(series, grader))]
    if isinstance(grader, str) and len(kinds := {series.settings["task"].get("kind") for series, _, _ in plans}) > 1:
        # One grader cannot be meant for tasks of several kinds, so it goes to those of its own kind.
        plans = [plan for plan in plans if plan[0].settings["task"].get("kind") == grader_class(grader).kind]
        log.info("The run has tasks of %d kinds. Only those of this grader's kind are graded again.", len(kinds))
    if not plans:
        raise InputError(f"{run.path} has no written answers that this grader can grade.")
    status, new_series, results = run.status, [], []
    for old, task, record in plans:
        forecast = {"forecast": {"pass_at": [], **old.settings["forecast"]}} if "forecast" in old.settings else {}
        new_series.append(new := Series(old.measure, {**old.settings, "task": record, **forecast}))
        again = [(entry, *_regrade(run, key, task, new)) for entry, key, _ in read_measurements(run, old)]
        total, changed = sum(len(result.samples) for _, result, _ in again), sum(count for _, _, count in again)
        results += [(new, entry, result) for entry, result, _ in again]
        log.info("%s: %s graded again, of which %s changed.", old.measure, plural(total, "sample"), f"{changed:,}")
    manifest_updates.begin_command(run, [], new_series, {"graded_again": True})
    for series, entry, result in results:
        if entry.weights and series.key(entry.checkpoint, entry.weights) not in finished_keys(run):
            store_measurement(run, series, entry.checkpoint, entry.weights, result)
    manifest_updates.end_command(run, status)
    write_report(run)
    for trace in read_traces([run], geometry=False):
        for message in truncation_warnings(trace) if trace.series in new_series else ():
            warn(message)
    return [row for series in new_series for _, _, rows in read_measurements(run, series) for row in rows]


def regrade_unloadable(run: Run, tasks: Sequence[tuple[Series, Task | None]], *, in_training: bool = False) -> None:
    """Fill series that differ from earlier ones only in their grading, for the checkpoints that will not be loaded.

    Args:
        run: The run.
        tasks: Each series with the task that grades it, if it has one.
        in_training: Whether every step that the run has is past. Otherwise only unsaved and deleted ones are.
    """
    for new, task in tasks:
        if not (task and new.settings.get("temperatures") and "task" in new.settings):
            continue
        alike = [old for old in reversed(every_series(run)) if _without_grading(old) == _without_grading(new)]
        limit = new.settings["max_new_tokens"] or task.max_new_tokens
        for entry, key, _ in (measurement for old in alike for measurement in read_measurements(run, old)):
            is_loadable = not in_training and entry.saved and not entry.is_gone()
            if is_loadable or not entry.weights or new.key(entry.checkpoint, entry.weights) in finished_keys(run):
                continue
            details = read_details(run, key)[0]
            if "chat" in new.settings if details.get("chat_by_model") else limit in (None, details["max_new_tokens"]):
                store_measurement(run, new, entry.checkpoint, entry.weights, _regrade(run, key, task, new)[0])


def _without_grading(series: Series) -> tuple[str, Mapping[str, Any]]:
    if isinstance(task := series.settings.get("task"), dict):
        task = {name: value for name, value in task.items() if name not in ("code", "grader")}
    # A forecast is made anew from the samples, whatever its settings were.
    return series.measure, {**series.settings, "task": task, "chat": None, "forecast": "forecast" in series.settings}


def _regrade(run: Run, key: str, task: Task, series: Series) -> tuple[Measurement, int]:
    """Return a stored measurement under this task's grades, and how many of its grades changed."""
    status, changed = StatusLine(10), 0

    def regraded() -> Iterator[Sample]:
        nonlocal changed
        for count, before in enumerate(read_samples(run, key), 1):
            yield (after := grade_sample(task, _stored_problem(task, before), before))
            changed += before["correct"] != after["correct"]
            if not count % 100:
                status.show(f"  {series.measure}: {count:,} samples of a checkpoint graded again")
        status.show("")

    details = read_details(run, key)[0]
    result = score_samples(SampleFile(regraded()), details.get("max_new_tokens"), details.get("context"))
    if "forecast" in series.settings:
        add_forecast(result, ForecastSettings(**series.settings["forecast"]))
    result.details = details | result.details
    return result, changed


def _new_grading(series: Series, grader: str | Task | None) -> tuple[Task, dict[str, Any]] | None:
    """Return the task that grades a series again and its record for the settings, or None if `grader` does not fit."""
    record = series.settings.get("task")
    if not record or "temperatures" not in series.settings or record.get("kind") == "multiple-choice":
        return None
    if isinstance(grader, Task):
        new_record = describe_task(grader, training=False) | {"code": code_fingerprint(type(grader))}
        return (grader, new_record) if new_record["test_problems"] == record["test_problems"] else None
    if record["name"] in ("Parity", "Multiplication") and not record.get("code"):
        size = {name: record[name] for name in ("bits", "digits", "seed") if name in record}
        return None if grader else (load_task(record["name"], test_size=record["tests"], **size), record)
    if not (grader or record.get("kind")):
        return None
    task_class = grader_class(grader or record["kind"])
    # Only its grading is used, which needs no data.
    return task_class.__new__(task_class), record | {"kind": task_class.kind, "grader": GRADER_VERSION}


def _stored_problem(task: Task, sample: Sample) -> Problem:
    """Return a sample's problem. For a bare grader, which has no problems, it is rebuilt from the sample."""
    if vars(task) or not isinstance(task, Questions):
        return task.test_problems[int(sample["problem"])]
    answer, prompt = sample["answer"], sample["prompt"]
    answer = answer[0] if isinstance(answer, list) and isinstance(task, Mathematics) else answer
    right_trace = sample["completion"] if sample["trace_correct"] else None
    return Problem(prompt, answer, right_trace, question=prompt if isinstance(prompt, str) else None)
