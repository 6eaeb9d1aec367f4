"""Turn imported scores into rows: one value for each step of a curve, joined to a run's checkpoints by step."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from phasetrace import keys
from phasetrace.console import amount, join_and, plural
from phasetrace.data.folder_files import natural_order
from phasetrace.data.logs.score import Score, ScoreFile
from phasetrace.runs.checkpoint_labels import short_names
from phasetrace.runs.records import Checkpoint, Row

# The run and the stage that a source gives for a score.
_Owner = tuple[str, str | None]


@dataclass
class ImportedRows:
    """Imported scores as rows.

    Attributes:
        current: The rows. Beside the usual columns each has the `source` and its short form `run`, which name
            its training, and `joined`, which says whether it belongs to the `stage` of some checkpoints.
            Otherwise `stage` is only the name of its curve.
        replaced: The values that were logged at a step before a restart logged it again.
        warnings: What was ambiguous, and what was done about it.
    """

    current: list[Row] = field(default_factory=list)
    replaced: list[Row] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def imported_rows(files: Sequence[ScoreFile], checkpoints: Sequence[Checkpoint]) -> ImportedRows:
    """Merge the scores of some sources, and join them to these checkpoints."""
    result = ImportedRows()
    latest, replaced, repeats = _merge(files)
    names = short_names([Checkpoint(run) for run in dict.fromkeys(score.run for score in latest)])
    for run, steps in repeats.items():
        span = f"step {amount(min(steps))}" + (f" to {amount(max(steps))}" if len(steps) > 1 else "")
        result.warnings.append(
            f"{names[run]} has {plural(len(steps), 'step')} more than once ({span}), as after a restart. "
            "The last values count."
            if steps != {-1}
            else f"{names[run]} was evaluated more than once. The last values count."
        )
    stages, rivals = _stages_to_join(latest, names, checkpoints)
    if rivals:
        result.warnings.append(
            f"{join_and([names[run] for run in rivals])} give different values at the same steps, so none is joined to "
            "the checkpoints. To join one, import it again with --only NAME and --stage."
        )
    setups: dict[str | None, set[str | None]] = {}
    for score in latest:
        setups.setdefault(score.task, set()).add(score.setup)
    sharing = Counter(stage for _, stage in {(score.run, score.stage) for score in latest})
    by_place: dict[tuple[Any, ...], Checkpoint] = {}
    for checkpoint in checkpoints:
        by_place |= {(checkpoint.stage, axis, getattr(checkpoint, axis)): checkpoint for axis in ("step", "tokens")}

    def row_of(score: Score) -> Row:
        name, axis = names[score.run], "tokens" if score.step is None else "step"
        own_name = f"{name}/{score.stage}" if sharing[score.stage] > 1 else score.stage
        stage, joined = stages.get((score.run, score.stage), own_name if score.stage else name), None
        if getattr(score, axis) is None:
            joined = next((other for other in checkpoints if f"/{score.run}".endswith(f"/{other.address}")), None)
        elif (score.run, score.stage) in stages:
            joined = by_place.get((stage, axis, getattr(score, axis)))
        counts = {name: getattr(score, name) for name in ("step", "tokens")}
        counts = {name: getattr(joined, name, None) if count is None else count for name, count in counts.items()}
        task = f"{score.task} ({score.setup})" if len(setups[score.task]) > 1 and score.setup else score.task
        return {
            "checkpoint": joined and joined.address,
            "stage": joined.stage if joined else stage,
            **{name: int(count) if count is not None and count % 1 == 0 else count for name, count in counts.items()},
            **{"measure": keys.IMPORTED, "variant": task or keys.ALL, "metric": score.metric, "value": score.value},
            **{"low": score.low, "high": score.high, "n": score.n and round(score.n)},
            **{
                "source": score.run,
                "run": name,
                "joined": (score.run, score.stage) in stages and getattr(score, axis) is not None,
            },
        }

    result.current, result.replaced = list(map(row_of, latest)), list(map(row_of, replaced))
    return result


def _merge(files: Sequence[ScoreFile]) -> tuple[list[Score], list[Score], dict[str, set[float]]]:
    """Return the last value at each step of each curve, the other values that it replaced, and the repeated steps."""
    latest: dict[tuple[Any, ...], tuple[Score, ScoreFile]] = {}
    replaced, repeats, copies = [], dict[str, set[float]](), set()
    for file in sorted(files, key=lambda file: (file.time, natural_order(file.source))):
        # The same file in another folder adds nothing.
        content = tuple(score._replace(run=score.run.rpartition("/")[2]) for score in file.scores)
        restarted = set[tuple[Any, ...]]()
        for score in () if content in copies else file.scores:
            place = score.step if score.step is not None else score.tokens
            key = (score.run, score.stage, score.task, score.setup, score.metric, place)
            earlier, earlier_file = latest.get(key, (score, None))
            if earlier.value != score.value:
                replaced.append(earlier)
            # A Trainer's every checkpoint holds the log so far, which is no restart.
            if earlier.value != score.value or earlier_file is file:
                repeats.setdefault(score.run, set()).add(-1 if place is None else place)
            # TensorBoard's next file after a restart ends the earlier attempt, whose later steps were abandoned.
            if earlier_file and 0 < earlier_file.time < file.time and not score.setup and key[:-1] not in restarted:
                restarted.add(key[:-1])
                later = [old for old in latest if old[:-1] == key[:-1] and old[-1] > (place or 0)]
                for old in (old for old in later if latest[old][1] is not file):
                    replaced.append(latest.pop(old)[0])
                    repeats.setdefault(score.run, set()).add(old[-1])
            latest[key] = score, file
        copies.add(content)
    runs = dict.fromkeys(key[:2] for key in sorted(latest, key=lambda key: latest[key][1].order))
    order = {run: index for index, run in enumerate(runs)}
    ordered = sorted(latest, key=lambda key: (order[key[:2]], key[-1] or 0))
    return [latest[key][0] for key in ordered], replaced, repeats


def _stages_to_join(
    scores: Sequence[Score], names: dict[str, str], checkpoints: Sequence[Checkpoint]
) -> tuple[dict[_Owner, str | None], list[str]]:
    """Return the stage that each run's scores belong to, and the runs that are left out since they contradict others.

    A run belongs to the stage that the user named, or else to the one that it is named after, or else to the first.
    Of several runs that contradict each other, only one whose name fits better than the others' is joined.
    """
    aliases: dict[str | None, set[str]] = {}
    for checkpoint in (
        checkpoint for checkpoint in checkpoints if (checkpoint.step, checkpoint.tokens) != (None, None)
    ):
        model = checkpoint.source.rpartition("/")[2] if checkpoint.revision else None
        aliases.setdefault(checkpoint.stage, set()).update(filter(None, [checkpoint.stage, model]))
    choices: dict[_Owner, tuple[float, str | None]] = {}
    for run, named in dict.fromkeys((score.run, score.stage) for score in scores):
        if named in aliases and named:
            choices[run, named] = 2, named
        elif aliases and not named:
            fits = {stage: max((likeness(names[run], name) for name in aliases[stage]), default=0) for stage in aliases}
            choices[run, named] = max(fits.values()), max(fits, key=lambda stage: fits[stage])
    values: dict[tuple[Any, ...], dict[_Owner, float]] = {}
    for score in scores:
        if (owner := (score.run, score.stage)) in choices and (score.step, score.tokens) != (None, None):
            place = (choices[owner][1], score.task, score.setup, score.metric, score.step or score.tokens or 0)
            values.setdefault(place, {})[owner] = score.value
    beaten, tied = set[_Owner](), dict[str, None]()
    for owners in {tuple(by_owner) for by_owner in values.values() if len(set(by_owner.values())) > 1}:
        best = [owner for owner in owners if choices[owner][0] == max(choices[other][0] for other in owners)]
        beaten |= set(owners) - set(best if len(best) == 1 else ())
        tied |= dict.fromkeys(run for run, _ in best if len(best) > 1)
    return {owner: stage for owner, (_, stage) in choices.items() if owner not in beaten}, sorted(tied)


def likeness(first: str, second: str) -> float:
    """Return the share of words that two names have in common, or 0 unless one has all the words of the other."""
    words = [set(re.findall(r"[^\W_]+(?:\.\d+\w*)?", name.lower())) for name in (first, second)]
    fewer, more = sorted(words, key=len)
    return len(fewer) / len(more) if fewer and fewer <= more else 0.0
