"""Turn the model names that a user gives, such as a folder or `pythia-1b`, into an ordered list of checkpoints."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path

from phasetrace.checkpoints import hub
from phasetrace.checkpoints.published_series import PublishedSeries, published_series_named, published_series_of
from phasetrace.checkpoints.state_files import dcp_folder, is_state_file
from phasetrace.checkpoints.trainer_restarts import separate_restarts
from phasetrace.console import join_and
from phasetrace.data.formats.file_kinds import BY_EXTENSION
from phasetrace.data.formats.text_files import file_format
from phasetrace.data.logs.trainer_state import TRAINER_STATE
from phasetrace.data.step_names import stage_and_step, stage_and_step_of_file, stage_order
from phasetrace.errors import CheckpointError, InputError, warn
from phasetrace.runs.lineage import PROGRESS_FILE
from phasetrace.runs.records import Checkpoint
from phasetrace.runs.run import Run
from phasetrace.runs.storage.atomic_files import read_json
from phasetrace.runs.storage.manifest import is_run

ModelSource = str | os.PathLike[str] | Checkpoint

_CONFIG_FILES = ("config.json", "adapter_config.json", "lora_adapter/adapter_config.json")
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


def checkpoints(*models: ModelSource | Iterable[ModelSource], count: int | None = None) -> list[Checkpoint]:
    """List the checkpoints that some model names stand for, without downloading or loading any.

    Args:
        *models: Each is a model's folder or file, a folder of checkpoints, a run, a family such as `pythia-1b`, a
            hub name with an optional `@revision`, `@first,second` or `@pattern*`, a `Checkpoint`, or a list of these.
            Put `stage=` before a name to set its stage.
        count: Keep only this many checkpoints of each series, evenly spaced on a log axis.

    Returns:
        The checkpoints of each model in the order given, with each series in training order.
    """
    if count is not None and count < 1:
        raise InputError(f"The number of checkpoints must be at least 1, not {count}.")
    all_series = []
    for argument in models:
        for model in [argument] if isinstance(argument, str | os.PathLike | Checkpoint) else argument:
            all_series.append([model] if isinstance(model, Checkpoint) else _expand_name(os.fspath(model)))
    # Steps that are named one by one, as by a shell's `checkpoint-*`, are a series too.
    steps = _training_order([series[0] for series in all_series if len(series) == 1 and series[0].step is not None])
    thinned_out = set(steps) - set(log_spaced(steps, count))
    by_address: dict[str, Checkpoint] = {}
    for series in all_series:
        for checkpoint in log_spaced(series, count):
            is_kept = len(series) > 1 or checkpoint not in thinned_out
            if is_kept and by_address.setdefault(checkpoint.address, checkpoint) is not checkpoint:
                warn(f"{checkpoint.address} is named more than once, and is measured once.")
    if not by_address:
        raise InputError("Name at least one model.")
    named = list(by_address.values())
    # A shell lists ckpt_1000.pt before ckpt_200.pt.
    return in_training_order(named) if all(os.path.isfile(checkpoint.source) for checkpoint in named) else named  # noqa: PTH113


def one_checkpoint(model: ModelSource) -> Checkpoint:
    """Return the single checkpoint that a name stands for, or raise `InputError` if it is a series.

    A folder that holds a model stands for that model, even if it also has checkpoints inside.
    """
    if not isinstance(model, Checkpoint) and _is_model(folder := Path(model).expanduser()):
        return _local_checkpoint(folder)
    first, *others = checkpoints(model)
    if others:
        raise InputError(f"{model} is a series of {len(others) + 1} checkpoints, but one model is needed here.")
    return first


def log_spaced(series: Sequence[Checkpoint], count: int | None) -> list[Checkpoint]:
    """Choose `count` checkpoints of a series, evenly spaced on a log axis of tokens or steps.

    The first checkpoint and each stage's last are kept if `count` allows. The stages share the rest in proportion to
    their length on that axis.
    """
    if count is None or count >= len(series):
        return list(series)
    names = dict.fromkeys(checkpoint.stage for checkpoint in series)
    stages = [[checkpoint for checkpoint in series if checkpoint.stage == name] for name in names]
    shares = [0] * len(stages)
    for index in [0, *reversed(range(1, len(stages)))][:count]:
        shares[index] = 1
    spans = [(positions := _log_positions(stage))[-1] - positions[0] for stage in stages]
    while sum(shares) < count:
        with_room = [index for index, stage in enumerate(stages) if shares[index] < len(stage)]
        shares[max(with_room, key=lambda index: spans[index] / shares[index])] += 1
    chosen = set(chain.from_iterable(map(_thin_stage, stages, shares)))
    return [checkpoint for checkpoint in series if checkpoint in chosen]


def _log_positions(stage: Sequence[Checkpoint]) -> list[float]:
    """Return the logarithm of each checkpoint's tokens or step, or its index if those are missing or unordered."""
    values = [checkpoint.tokens if checkpoint.tokens is not None else checkpoint.step for checkpoint in stage]
    if None in values or values != sorted(values, key=lambda value: value or 0):
        return [float(index) for index in range(len(stage))]
    smallest = min(filter(None, values), default=1)
    return [math.log(value or smallest / 2) for value in values]


def _thin_stage(stage: Sequence[Checkpoint], count: int) -> list[Checkpoint]:
    """Choose `count` log-spaced checkpoints of one stage, ending with its last."""
    if count < 2:
        return [stage[-1]] if count else []
    positions, chosen = _log_positions(stage), [0]
    # Spaced anew after each choice, so that a gap in the series costs no checkpoint.
    for left in range(count - 1, 1, -1):
        target = positions[chosen[-1]] + (positions[-1] - positions[chosen[-1]]) / left
        candidates = range(chosen[-1] + 1, len(stage) - left + 1)
        chosen.append(min(candidates, key=lambda index: abs(positions[index] - target)))
    return [stage[index] for index in [*chosen, -1]]


def _expand_name(name: str) -> list[Checkpoint]:
    path = Path(name).expanduser()
    if name and os.path.exists(path):  # noqa: PTH110 - Path.exists raises for an overlong name
        try:
            return _expand_path(path)
        except OSError as error:
            raise InputError(f"{name} cannot be read: {error.strerror}.") from None
    stage, is_staged, model = name.partition("=")
    if is_staged and stage and "/" not in stage:
        series = _expand_name(model)
        several = len({checkpoint.stage for checkpoint in series}) > 1
        return [replace(checkpoint, stage=f"{stage}/{checkpoint.stage}" if several else stage) for checkpoint in series]
    repo, _, revisions = name.partition("@")
    if not _HUB_NAME.fullmatch(repo):
        raise InputError(f"There is no folder {name!r}, and it is not a hub name.")
    if family := published_series_named(repo):
        earlier = [] if revisions else [Checkpoint(source, stage=stage) for stage, source in family.earlier_stages]
        return [*earlier, *_expand_revisions(family, revisions or "*")]
    family = replace(published_series_of(repo), repo=repo)
    return _expand_revisions(family, revisions) if revisions else [_hub_checkpoint(family, None)]


def _expand_revisions(family: PublishedSeries, patterns: str) -> list[Checkpoint]:
    series = []
    for pattern in filter(None, patterns.split(",")):
        if not set(pattern) & set("*?["):
            series.append(_hub_checkpoint(family, pattern))
            continue
        try:
            names = [name for name in hub.list_revisions(family.repo) if fnmatchcase(name, pattern)]
        except CheckpointError as error:
            raise InputError(f"{error} To skip the listing, name revisions: {family.repo}@first,second.") from error
        matching = [_hub_checkpoint(family, name) for name in names if stage_and_step(name)[1] is not None]
        if not matching:
            raise InputError(f"{family.repo} has no revision that matches {pattern!r} and has a step in its name.")
        series += _training_order(matching)
    return series


def _hub_checkpoint(family: PublishedSeries, revision: str | None) -> Checkpoint:
    stage, step = stage_and_step(revision or "")
    name = family.repo.rpartition("/")[2]
    if step is None:
        return Checkpoint(family.repo, revision, f"{name}@{revision}" if revision else name)
    return Checkpoint(family.repo, revision, stage or family.stage or name, step, family.tokens(stage, step))


def _training_order(series: list[Checkpoint]) -> list[Checkpoint]:
    return sorted(series, key=lambda item: (stage_order(item.stage), math.inf if item.step is None else item.step))


def in_training_order(files: list[Checkpoint]) -> list[Checkpoint]:
    """Return checkpoints with each stage's in the order of their steps. The stages keep the order given."""
    stages = list(dict.fromkeys(checkpoint.stage for checkpoint in files))
    return sorted(files, key=lambda checkpoint: (stages.index(checkpoint.stage), checkpoint.step or 0))


def file_checkpoint(path: Path) -> Checkpoint:
    """Return the checkpoint that is one file, with the stage and the step that its name or its folder's gives."""
    file = _absolute(path)
    (stage, step), folder = stage_and_step_of_file(file), file.parent
    if step is None and _names_step(folder) and not folder.name.isdigit():
        (stage, step), folder = stage_and_step(folder.name), folder.parent
    if step is None:
        return Checkpoint(str(file), stage=file.stem)
    owner = folder.parent if folder.name == "checkpoints" else folder
    return Checkpoint(str(file), None, stage or owner.name, step, 0 if step == 0 else None)


def step_paths(folder: Path) -> list[Path]:
    """Return the subfolders that have a step in their names, or if there are none such files of weights, by step."""
    steps = {child: stage_and_step(child.name)[1] for child in _subfolders(folder)}
    if all(step is None for step in steps.values()):
        steps = {file: stage_and_step_of_file(file)[1] for file in folder.iterdir() if is_state_file(file)}
    return sorted((path for path in steps if steps[path] is not None), key=lambda path: steps[path] or 0)


def local_checkpoint(path: Path) -> Checkpoint:
    """Return the one checkpoint that a file or a folder is."""
    return file_checkpoint(path) if path.is_file() else _local_checkpoint(path)


def _expand_path(path: Path) -> list[Checkpoint]:
    if path.is_file():
        if path.name not in _CONFIG_FILES:
            is_part_of_a_model = _is_model(path.parent) and stage_and_step_of_file(path)[1] is None
            if not is_part_of_a_model and file_format(path) not in BY_EXTENSION:
                return [file_checkpoint(path)]
            raise InputError(f"{path} is a file. Name the folder that holds the model, or its config.json.")
        return [_local_checkpoint(path.parent)]
    if is_run(path):
        if any(path.glob("checkpoints/[!.]*")):
            return _expand_path(path / "checkpoints")
        if measured := Run.open(path).checkpoints():
            return measured
        raise InputError(f"{path} is a run that has no saved checkpoints.")
    if steps := _step_checkpoints(path):
        others = [child.name for child in _subfolders(path) if _is_model(child) and not _in_series(child, steps)]
        if left_out := [*(["the model at its top"] if _has_weights(path) else []), *others]:
            advice = "To add one, name its config.json."
            warn(f"Left out of {path}, having no step of their own: {join_and(left_out)}. {advice}")
        return steps
    if not _is_model(path) and (files := [child for child in step_paths(path) if child.is_file()]):
        return _training_order(list(map(file_checkpoint, files)))
    if _is_model(path) or _names_step(path) or dcp_folder(path):
        return [_local_checkpoint(path)]
    series = []
    for stage in _subfolders(path):
        series += _step_checkpoints(stage) or ([_local_checkpoint(stage)] if _is_model(stage) else [])
    if not series and any(map(is_state_file, path.iterdir())):
        return [_local_checkpoint(path)]
    if not series:
        raise InputError(f"{path} holds no model: no config.json, and no folders such as checkpoint-500 or step500.")
    return _training_order(series)


def _subfolders(path: Path) -> list[Path]:
    # A Trainer writes to tmp-checkpoint-N and renames it when it is whole.
    return sorted(child for child in path.iterdir() if child.is_dir() and not child.name.startswith((".", "tmp-")))


def _step_checkpoints(path: Path) -> list[Checkpoint]:
    """Return the checkpoints in those subfolders that have a step, in training order."""
    # DeepSpeed keeps optimizer state in a global_stepN folder inside a checkpoint.
    if _is_model(path) and _names_step(path):
        return []
    children = {child: _local_checkpoint(child) for child in _subfolders(path)}
    named_steps = {checkpoint.step for child, checkpoint in children.items() if _names_step(child)}
    # A link or copy such as `best` has a step in its trainer state, which a numbered folder may have too.
    distinct = [children[child] for child in children if _names_step(child) or children[child].step not in named_steps]
    return _training_order(separate_restarts([checkpoint for checkpoint in distinct if checkpoint.step is not None]))


def _names_step(folder: Path) -> bool:
    return stage_and_step(folder.name)[1] is not None


def _in_series(folder: Path, series: list[Checkpoint]) -> bool:
    return any(Path(checkpoint.source).is_relative_to(_absolute(folder)) for checkpoint in series)


def _is_model(folder: Path) -> bool:
    return any(os.path.isfile(folder / marker) for marker in _CONFIG_FILES)  # noqa: PTH113


def _has_weights(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or any(folder.glob("*model*.bin"))


def _absolute(path: Path) -> Path:
    # Not resolved to the end: a link's own name may be what says the step.
    return path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name


def _local_checkpoint(path: Path) -> Checkpoint:
    """Return the checkpoint in a folder, with the stage, step and tokens that its name and state files give."""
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
        elif step is None and any(map(_names_step, _subfolders(folder.parent))):
            step = int(state.get("global_step"))
    if step is None:
        return Checkpoint(str(source), stage=folder.name)
    with suppress(InputError, KeyError, TypeError, ValueError):
        progress = read_json(source / PROGRESS_FILE)
        stage, tokens = str(progress["stage"]), int(progress["tokens"])
    owner = folder.parent.parent if folder.parent.name == "checkpoints" else folder.parent
    return Checkpoint(str(source), None, stage or owner.name, step, 0 if step == 0 else tokens)
