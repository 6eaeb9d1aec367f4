"""From what a user names to an ordered list of checkpoints."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from phasetrace.checkpoints import hub
from phasetrace.checkpoints.names import stage_and_step, stage_order
from phasetrace.checkpoints.published_series import PublishedSeries, published_series_named, published_series_of
from phasetrace.checkpoints.trainer_restarts import apart_by_training
from phasetrace.console import listed
from phasetrace.data.formats.score_tables import TRAINER_STATE
from phasetrace.errors import CheckpointError, InputError, warn
from phasetrace.runs.lineage import PROGRESS_FILE
from phasetrace.runs.records import Checkpoint
from phasetrace.runs.run import Run, is_run
from phasetrace.runs.storage.atomic_files import read_json

Model = str | os.PathLike[str] | Checkpoint

_MARKERS = ("config.json", "adapter_config.json", "lora_adapter/adapter_config.json")
# Where verl and similar trainers put the model inside a step's folder.
_INSIDE_A_STEP = (
    "",
    "actor",
    "actor/huggingface",
    "actor/model/huggingface",
    "huggingface",
    "hf",
    "hf_model",
    "policy",
    "model",
)
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def checkpoints(*models: Model | Iterable[Model], count: int | None = None) -> list[Checkpoint]:
    """The checkpoints of each model in turn. `count` thins each series to that many, evenly on a log axis.

    A model is a folder, a folder of checkpoints, a run, a family such as `pythia-1b`, or a hub name with an optional
    `@revision`, `@first,second` or `@pattern*`. Put `stage=` before any of them to name its stage.
    """
    if count is not None and count < 1:
        raise InputError(f"The number of checkpoints must be at least 1, not {count}.")
    found: dict[str, Checkpoint] = {}
    flat = [
        one for model in models for one in ([model] if isinstance(model, str | os.PathLike | Checkpoint) else model)
    ]
    series = [[model] if isinstance(model, Checkpoint) else _named(os.fspath(model)) for model in flat]
    # Steps that are named one by one, as by a shell's `checkpoint-*`, are a series too.
    steps = _in_order([one[0] for one in series if len(one) == 1 and one[0].step is not None])
    thinned_out = set(steps) - set(log_spaced(steps, count))
    for each in series:
        for checkpoint in [one for one in log_spaced(each, count) if len(each) > 1 or one not in thinned_out]:
            if found.setdefault(checkpoint.address, checkpoint) is not checkpoint:
                warn(f"{checkpoint.address} is named more than once, and is measured once.")
    if not found:
        raise InputError("Name at least one model.")
    return list(found.values())


def one_checkpoint(model: Model) -> Checkpoint:
    """The model itself, even where it is a folder with checkpoints inside."""
    if not isinstance(model, Checkpoint) and _is_model(folder := Path(model).expanduser()):
        return _in_folder(folder)
    first, *others = checkpoints(model)
    if others:
        raise InputError(f"{model} is a series of {len(others) + 1} checkpoints, but one model is needed here.")
    return first


def log_spaced(series: Sequence[Checkpoint], count: int | None) -> list[Checkpoint]:
    """Keeps the first checkpoint and each stage's last, and shares the rest among stages by their logarithmic span."""
    if count is None or count >= len(series):
        return list(series)
    stages = [[one for one in series if one.stage == stage] for stage in dict.fromkeys(one.stage for one in series)]
    shares = [0] * len(stages)
    for at in [0, *reversed(range(1, len(stages)))][:count]:
        shares[at] = 1
    spans = [(positions := _log_positions(stage))[-1] - positions[0] for stage in stages]
    while sum(shares) < count:
        with_room = [at for at, stage in enumerate(stages) if shares[at] < len(stage)]
        shares[max(with_room, key=lambda at: spans[at] / shares[at])] += 1
    chosen = {stage[at] for stage, share in zip(stages, shares, strict=True) for at in _spread(stage, share)}
    return [checkpoint for checkpoint in series if checkpoint in chosen]


def _log_positions(stage: Sequence[Checkpoint]) -> list[float]:
    values = [one.tokens if one.tokens is not None else one.step for one in stage]
    if None in values or values != sorted(values, key=lambda value: value or 0):
        return [float(at) for at in range(len(stage))]
    smallest = min(filter(None, values), default=1)
    return [math.log(value or smallest / 2) for value in values]


def _spread(stage: Sequence[Checkpoint], count: int) -> list[int]:
    if count < 2:
        return [len(stage) - 1] * count
    positions, chosen = _log_positions(stage), [0]
    # Spaced anew after each choice, so that a gap in the series costs no checkpoint.
    for left in range(count - 1, 1, -1):
        target = positions[chosen[-1]] + (positions[-1] - positions[chosen[-1]]) / left
        chosen.append(min(range(chosen[-1] + 1, len(stage) - left + 1), key=lambda at: abs(positions[at] - target)))
    return [*chosen, len(stage) - 1]


def _named(name: str) -> list[Checkpoint]:
    path = Path(name).expanduser()
    if name and os.path.exists(path):  # noqa: PTH110 - Path.exists raises for an overlong name
        try:
            return _local(path)
        except OSError as error:
            raise InputError(f"{name} cannot be read: {error.strerror}.") from None
    stage, is_staged, model = name.partition("=")
    if is_staged and stage and "/" not in stage:
        series = _named(model)
        several = len({checkpoint.stage for checkpoint in series}) > 1
        return [replace(one, stage=f"{stage}/{one.stage}" if several else stage) for one in series]
    repo, _, revisions = name.partition("@")
    if not _HUB_NAME.fullmatch(repo):
        raise InputError(f"There is no folder {name!r}, and it is not a hub name.")
    if family := published_series_named(repo):
        earlier = [] if revisions else [Checkpoint(source, stage=stage) for stage, source in family.before]
        return [*earlier, *_revisions(family, revisions or "*")]
    family = replace(published_series_of(repo), repo=repo)
    return _revisions(family, revisions) if revisions else [_at_revision(family, None)]


def _revisions(family: PublishedSeries, patterns: str) -> list[Checkpoint]:
    series = []
    for pattern in filter(None, patterns.split(",")):
        if not set(pattern) & set("*?["):
            series.append(_at_revision(family, pattern))
            continue
        try:
            names = [name for name in hub.list_revisions(family.repo) if fnmatchcase(name, pattern)]
        except CheckpointError as error:
            raise InputError(f"{error} To skip the listing, name revisions: {family.repo}@first,second.") from error
        matching = [one for name in names if (one := _at_revision(family, name)).step is not None]
        if not matching:
            raise InputError(f"{family.repo} has no revision that matches {pattern!r} and has a step in its name.")
        series += _in_order(matching)
    return series


def _at_revision(family: PublishedSeries, revision: str | None) -> Checkpoint:
    stage, step = stage_and_step(revision or "")
    name = family.repo.rpartition("/")[2]
    if step is None:
        return Checkpoint(family.repo, revision, f"{name}@{revision}" if revision else name)
    return Checkpoint(family.repo, revision, stage or family.stage or name, step, family.tokens(stage, step))


def _in_order(series: list[Checkpoint]) -> list[Checkpoint]:
    return sorted(series, key=lambda one: (stage_order(one.stage), math.inf if one.step is None else one.step))


def _local(path: Path) -> list[Checkpoint]:
    if path.is_file():
        if path.name not in _MARKERS:
            raise InputError(f"{path} is a file. Name the folder that holds the model, or its config.json.")
        return [_in_folder(path.parent)]
    if is_run(path):
        if (
            found := _local(path / "checkpoints")
            if any(path.glob("checkpoints/[!.]*"))
            else Run.open(path).checkpoints()
        ):
            return found
        raise InputError(f"{path} is a run that has no saved checkpoints.")
    if steps := _steps_in(path):
        others = [child.name for child in _subfolders(path) if _is_model(child) and not _in_series(child, steps)]
        if left_out := [*(["the model at its top"] if _has_weights(path) else []), *others]:
            mend = "To add one, name its config.json."
            warn(f"Left out of {path}, having no step of their own: {listed(left_out)}. {mend}")
        return steps
    if _is_model(path) or stage_and_step(path.name)[1] is not None:
        return [_in_folder(path)]
    stages = [_steps_in(child) or [_in_folder(child)] * _is_model(child) for child in _subfolders(path)]
    if not any(stages):
        raise InputError(f"{path} holds no model: no config.json, and no folders such as checkpoint-500 or step500.")
    return _in_order([checkpoint for stage in stages for checkpoint in stage])


def _subfolders(path: Path) -> list[Path]:
    # A Trainer writes to tmp-checkpoint-N and renames it when it is whole.
    return sorted(child for child in path.iterdir() if child.is_dir() and not child.name.startswith((".", "tmp-")))


def _steps_in(path: Path) -> list[Checkpoint]:
    # DeepSpeed keeps optimizer state in a global_stepN folder inside a checkpoint.
    inside_a_checkpoint = _is_model(path) and stage_and_step(path.name)[1] is not None
    found = {} if inside_a_checkpoint else {child: _in_folder(child) for child in _subfolders(path)}
    named = {one.step for child, one in found.items() if stage_and_step(child.name)[1] is not None}
    # A link or copy such as `best` has a step in its trainer state, which a numbered folder may have too.
    own = [one for child, one in found.items() if stage_and_step(child.name)[1] is not None or one.step not in named]
    return _in_order(apart_by_training([one for one in own if one.step is not None]))


def _in_series(folder: Path, series: list[Checkpoint]) -> bool:
    return any(Path(one.source).is_relative_to(_absolute(folder)) for one in series)


def _is_model(folder: Path) -> bool:
    return any(os.path.isfile(folder / marker) for marker in _MARKERS)  # noqa: PTH113


def _has_weights(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or any(folder.glob("*model*.bin"))


def _absolute(path: Path) -> Path:
    # Not resolved to the end: a link's own name may be what says the step.
    return path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name


def _in_folder(path: Path) -> Checkpoint:
    folder = _absolute(path)
    stage, step = stage_and_step(folder.name)
    inside = [folder / part for part in _INSIDE_A_STEP] if step is not None else []
    source = next((candidate for candidate in inside if _is_model(candidate)), folder)
    tokens = None
    # The state file only adds labels, so a damaged one does not stop the measuring.
    with suppress(InputError, AttributeError, TypeError, ValueError):
        state = read_json(source / TRAINER_STATE)
        tokens = int(state.get("num_input_tokens_seen") or 0) or None
        if folder.name.isdigit() and int(state.get("global_step")) != step:
            # The name is a seed or a job's number.
            step = None
        elif step is None and any(stage_and_step(other.name)[1] is not None for other in _subfolders(folder.parent)):
            step = int(state.get("global_step"))
    if step is None:
        return Checkpoint(str(source), stage=folder.name)
    with suppress(InputError, KeyError, TypeError, ValueError):
        progress = read_json(source / PROGRESS_FILE)
        stage, tokens = str(progress["stage"]), int(progress["tokens"])
    owner = folder.parent.parent if folder.parent.name == "checkpoints" else folder.parent
    return Checkpoint(str(source), None, stage or owner.name, step, 0 if step == 0 else tokens)
