"""Read a table of scores over training: wide, with a column for each metric, or long, with a row for each value."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from phasetrace.console import join_and, log, plural
from phasetrace.data.formats import number_parsing as numbers
from phasetrace.data.formats.number_parsing import is_missing
from phasetrace.data.logs.score import NotALogError, Score
from phasetrace.data.records import Record, quoted_columns, with_column_keys
from phasetrace.data.step_names import model_and_step
from phasetrace.errors import InputError, warn

# Where a table has several, the first counts. W&B's `_step` is the number of calls of its `log`.
STEP_COLUMNS = (
    *("global_step", "train/global_step", "trainer/global_step", "training_step", "step", "steps", "train/step"),
    *("iteration", "iter", "iter_num", "_step"),
)
TOKEN_COLUMNS = ("tokens", "tokens_seen", "num_tokens", "num_input_tokens_seen", "training_tokens", "train/tokens")
AXIS_COLUMNS = (*STEP_COLUMNS, *TOKEN_COLUMNS)
_CHECKPOINT_COLUMNS = ("checkpoint", "ckpt", "revision", "model", "model_name", "name")
_RUN_COLUMNS = ("run", "run_name", "run_id", "model", "model_name", "experiment", "condition", "seed")
_TASK_COLUMNS = ("task", "benchmark", "dataset", "split", "mode", "measure", "variant", "layer")
_METRIC_COLUMNS = ("metric", "tag", "key", "variable", "name")
_VALUE_COLUMNS = ("value", "score")
_BESIDE_A_VALUE = ("low", "high", "n")
# Weights & Biases writes these beside each curve.
_RANGES = ("__min", "__max")
_BOOKKEEPING = ("wall_time", "_timestamp", "timestamp", "_runtime", "epoch", "unnamed:_0", "__index_level_0__")
_ALIASES = {"rank_me": "rankme", **dict.fromkeys(("alpha_req", "alphareq", "α", "α_req"), "alpha")}
_GEOMETRY = ("rankme", "alpha", *_ALIASES)
# A line with one of these names is a table's header.
KNOWN_COLUMNS = (*AXIS_COLUMNS, "checkpoint", "ckpt", "revision", *_GEOMETRY)
_ROWS_TO_INSPECT = 1000


@dataclass(frozen=True)
class _Layout:
    """What each column of a table is for.

    Attributes:
        axes: The columns of the `step` and the `tokens`, as far as there are any.
        checkpoint: The column of names such as `step1000`.
        runs: The columns that together name a row's run, and `tasks` those that name its task.
        metric: In a long table, the column that names each row's metric.
        marks: The decimal mark of each column that holds numbers.
        values: Those of them that hold scores.
    """

    axes: dict[str, str]
    checkpoint: str | None
    runs: list[str]
    tasks: list[str]
    metric: str | None
    marks: dict[str, str | None]
    values: list[str]


def scores_in_table(records: Sequence[Record], source: str, run: str, *, geometry_only: bool = False) -> list[Score]:
    """Return the scores in a table's rows, and say what was left out.

    Args:
        records: The rows, with their columns' names as `column_key` gives them.
        source: How messages name the table.
        run: The name of its run, or the prefix of the names that its own columns give.
        geometry_only: Whether to ignore the columns of other metrics than RankMe and alpha.
    """
    records = _with_merged_cells([replace(record, value=dict(_flatten(record.value))) for record in records])
    layout, scores, unplaced = _layout_of(records, source, geometry_only), list[Score](), dict[str, None]()
    gaps, infinite = Counter[str](), set[str]()
    for record in records:
        if (row := _position(record, layout, run)) is None:
            unplaced[record.where] = None
            continue
        for column in layout.values:
            metric = _text(record, [layout.metric]) if layout.metric else column
            # TensorBoard's download of one curve names it only in the file's name.
            metric = run.rpartition("/")[2] if metric == "value" and not layout.metric else metric or column
            if is_missing(cell := record.value.get(column)):
                gaps[metric] += column in record.value
            elif str(cell).strip(" +-").lower() in ("inf", "infinity"):
                infinite.add(metric)
            else:
                beside = {name: _number(record, name, layout) for name in _BESIDE_A_VALUE if column in _VALUE_COLUMNS}
                value = _number(record, column, layout)
                scores.append(Score(metric=_ALIASES.get(metric.lower(), metric), value=value, **row, **beside))  # type: ignore[arg-type]
    if unplaced:
        first, *others = unplaced
        more = f" The same holds for {plural(len(others), 'more row')}." if others else ""
        warn(f"{first}: no step or token count, so the row is left out.{more}")
    if infinite:
        warn(f"{source}: infinite values of {join_and(sorted(infinite))} are left out.")
    if gaps.total():
        log.info("%s: %s, in %s.", source, plural(gaps.total(), "empty cell"), join_and(list(+gaps)))
    if not scores:
        raise NotALogError(f"{source} has no row with a step or a token count, and a number beside it.")
    _refuse_mixed_curves(scores, source)
    return scores


def _flatten(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a row's cells, with those of a nested object under names such as `train/loss`."""
    for name, cell in row.items():
        yield from (
            _flatten(with_column_keys(cell), f"{prefix}{name}/") if isinstance(cell, dict) else [(prefix + name, cell)]
        )


def _with_merged_cells(records: list[Record]) -> list[Record]:
    """Give each row that names no run the name above it. A spreadsheet saves merged cells that way."""
    above: dict[str, Any] = {}
    for record in records:
        above |= {name: cell for name in _RUN_COLUMNS if not is_missing(cell := record.value.get(name))}
        record.value.update(above)
    return records


def _layout_of(records: Sequence[Record], source: str, geometry_only: bool) -> _Layout:
    columns = list(dict.fromkeys(key for record in records for key in record.value))

    def cells(column: str) -> list[Any]:
        filled = (cell for record in records if not is_missing(cell := record.value.get(column)))
        return [cell for cell, _ in zip(filled, range(_ROWS_TO_INSPECT), strict=False)]

    def first_of(names: Sequence[str]) -> str | None:
        return next((name for name in names if name in columns and cells(name)), None)

    numeric = [name for name in columns if name in _GEOMETRY or _mostly(_looks_numeric, cells(name))]
    texts = [name for name in columns if name not in numeric and _mostly(lambda c: isinstance(c, str), cells(name))]
    named = [name for name in dict.fromkeys([*_CHECKPOINT_COLUMNS, *texts]) if name in columns]
    named = [name for name in named if name not in numeric or name in ("checkpoint", "ckpt", "revision")]
    checkpoint = next((name for name in named if _mostly(_names_a_step, cells(name))), None)
    axes = {"step": first_of(STEP_COLUMNS), "tokens": first_of(TOKEN_COLUMNS)}
    found = {axis: name for axis, name in axes.items() if name and name != checkpoint}
    if not found and not checkpoint:
        has = quoted_columns(columns) or "no rows"
        raise NotALogError(f"{source} needs a step or tokens column, or checkpoints such as step1000. It has {has}.")
    value = first_of(_VALUE_COLUMNS)
    metric = first_of([name for name in _METRIC_COLUMNS if name in texts and name != checkpoint]) if value else None
    tasks = [name for name in _TASK_COLUMNS if name in columns and name != checkpoint]
    runs = [name for name in _RUN_COLUMNS if name in columns and name != checkpoint]
    labels = [*found.values(), *filter(None, [checkpoint, metric]), "stage", *tasks]
    runs += _separating_columns(records, [*labels, *runs], [name for name in texts if name not in labels + runs])
    runs += _swept_column(
        records,
        [*labels, *runs],
        [name for name in numeric if name not in (*labels, *runs, value, *_BOOKKEEPING, *AXIS_COLUMNS)],
    )
    ignored = {*AXIS_COLUMNS, *_BOOKKEEPING, *labels, *runs, *(_BESIDE_A_VALUE if value else ())}
    values = (
        [value]
        if metric and value
        else [name for name in numeric if name not in ignored and not name.endswith(_RANGES)]
    )
    if geometry_only and not metric:
        values = [name for name in values if name.rpartition("/")[2] in (*_GEOMETRY, *_VALUE_COLUMNS)]
        if not values:
            raise InputError(f"{source} needs a rankme column. It has {quoted_columns(columns)}.")
    unread = [name for name in texts if name not in ignored and _mostly(_starts_as_a_number, cells(name))]
    if unread and not geometry_only:
        warn(f"{source}: left out, having more than a number in most cells: {quoted_columns(unread)}.")
    parsed = [*found.values(), *values, *(name for name in _BESIDE_A_VALUE if value and name in columns)]
    shared = numbers.decimal_mark(record.value.get(name) for record in records for name in parsed)
    shared = shared or numbers.mark_beside_grouping(record.value.get(found.get("step")) for record in records)
    marks = {name: numbers.decimal_mark(record.value.get(name) for record in records) or shared for name in parsed}
    return _Layout(found, checkpoint, runs, tasks, metric, marks, values)


def _mostly(test: Any, cells: list[Any]) -> bool:
    return bool(cells) and 2 * sum(map(test, cells)) >= len(cells)


def _looks_numeric(cell: Any) -> bool:
    return numbers.looks_numeric(str(cell).removesuffix("%"))


def _starts_as_a_number(cell: Any) -> bool:
    return bool(re.match(r"\s*[~≈<>]?-?\d*[.,]?\d+(\s|[%±(]|$)", str(cell)))


def _names_a_step(cell: Any) -> bool:
    return model_and_step(str(cell).strip())[1] is not None


def _separating_columns(records: Sequence[Record], known: list[str], candidates: list[str]) -> list[str]:
    """Return the columns of text that tell apart rows which agree in the `known` ones, and so name several runs."""
    distinct = partial(_count_distinct, records)
    chosen: list[str] = []
    for name in candidates:
        is_a_label = 2 * distinct([name]) <= len(records) and not any(is_missing(r.value.get(name)) for r in records)
        if is_a_label and distinct([*known, *chosen, name]) > distinct([*known, *chosen]):
            chosen.append(name)
    return chosen


def _swept_column(records: Sequence[Record], known: list[str], candidates: list[str]) -> list[str]:
    """Return a column of numbers, such as a learning rate, that has one value for each of several whole curves."""
    curves = len(records) / _count_distinct(records, known)
    for name in candidates if curves >= 1.5 else ():
        is_filled = not any(is_missing(record.value.get(name)) for record in records)
        is_a_label = is_filled and _count_distinct(records, [name]) <= min(2 * curves, len(records) / 3)
        if is_a_label and _count_distinct(records, [*known, name]) == len(records) and len(candidates) > 1:
            return [name]
    return []


def _count_distinct(records: Sequence[Record], columns: list[str]) -> int:
    return len({tuple(str(record.value.get(name)) for name in columns) for record in records})


def _position(record: Record, layout: _Layout, run: str) -> dict[str, Any] | None:
    """Return a row's run, stage, task, step and tokens, or None if it has neither of the last two."""
    # A label such as `Best` may stand where a step should.
    axes = {axis: name for axis, name in layout.axes.items() if any(map(str.isdigit, _text(record, [name])))}
    position: dict[str, Any] = {axis: _number(record, name, layout) for axis, name in axes.items()}
    model, step = model_and_step(_text(record, [layout.checkpoint])) if layout.checkpoint else ("", None)
    if step is not None:
        position.setdefault("step", step)
    if not position:
        return None
    names = [run, _label(record, layout.runs, " "), model if step is not None else ""]
    labels = {"stage": _text(record, ["stage"]) or None, "task": _label(record, layout.tasks, "/") or None}
    return {"run": "/".join(filter(None, names)), **labels, **position}


def _text(record: Record, columns: Sequence[str], separator: str = "") -> str:
    """Return the cells of some columns as one label."""
    return separator.join(str(cell).strip() for name in columns if not is_missing(cell := record.value.get(name)))


def _label(record: Record, columns: Sequence[str], separator: str) -> str:
    """Return what `_text` does, but with a bare number after its column's name, as in `seed 1`."""
    cells = {name: text for name in columns if (text := _text(record, [name]))}
    return separator.join(f"{name} {text}" if _looks_numeric(text) else text for name, text in cells.items())


def _number(record: Record, column: str, layout: _Layout) -> float | None:
    if is_missing(cell := record.value.get(column)):
        return None
    is_count = column in (*AXIS_COLUMNS, "n")
    try:
        value = numbers.parse_number(cell, layout.marks[column], count=is_count)
        if not math.isfinite(value) or (is_count and value < 0):
            raise ValueError(f"{cell!r} is out of range")
    except (ValueError, OverflowError) as error:
        raise InputError(f"{record.where}, column {column}: {error}.") from None
    return value


def _refuse_mixed_curves(scores: list[Score], source: str) -> None:
    """Refuse a curve that has several values in a row at most of its steps. A restart repeats them later."""
    last: dict[tuple[Any, ...], Score] = {}
    steps, clashes = Counter[tuple[Any, ...]](), Counter[tuple[Any, ...]]()
    for score in scores:
        before = last.get(curve := (score.run, score.stage, score.task, score.metric))
        if before and (before.step, before.tokens) == (score.step, score.tokens):
            clashes[curve] += before.value != score.value
        else:
            steps[curve] += 1
        last[curve] = score
    if mixed := [curve[-1] for curve, count in clashes.items() if 2 * count > steps[curve]]:
        raise InputError(
            f"{source} gives different values of {mixed[0]} for the same step, row after row. Keep one curve in a "
            "table, or tell the curves apart with a column named run or stage."
        )
