"""Read the training stage and step from the name of a checkpoint's folder or revision."""

import re
from pathlib import Path
from typing import Any

from phasetrace.data.folder_files import natural_order

_DATE = r"(?:19|20)\d\d-?(?:0[1-9]|1[0-2])-?(?:0[1-9]|[12]\d|3[01])(?:\d{4}|\d{6})?(?!\d)|1[5-9]\d{8}(?:\d{3})?(?!\d)"
# Settings that a folder is named after, as in max_steps500.
_SETTINGS = "".join(
    rf"(?<!{word}[-_.])" for word in ("warmup", "max", "eval", "save", "accum", "accumulation", "decay")
)
_STEP = re.compile(
    rf"(?:(?P<stage>.+?)[-_.])??{_SETTINGS}(?P<word>global[-_]?steps?|steps?|checkpoint|ckpt|"
    # In iter2_step50, the iteration is a stage.
    rf"iter(?:ation)?(?!.*(?:step|checkpoint|ckpt)[-_=]?\d))[-_=]?(?!{_DATE})"
    r"(?:(?P<scaled>\d{1,6}(?:\.\d+)?)(?P<unit>[km])|(?P<step>\d{1,3}(?:[_,]\d{3}){1,4}|\d{1,15}))"
    # Not a size, a rate, a share or a count of something else: 7b, 1e-4, 0.5, 3-epochs.
    r"(?![a-z\d%]|\.\d|[-_](?:tokens?|epochs?|samples|params|bit|shots?)(?![-_=]?\d|[a-z]))",
    re.IGNORECASE,
)
_NUMBERED = re.compile(r"(?:model|weights|state|params|snapshot|features|feats|hidden|acts|activations)[-_]?(\d{1,12})")
STATE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
_INSIDE_A_STEP = ("actor", "huggingface", "hf", "hf_model", "merged", "model", "policy", "lora_adapter")
_STAGE_ORDER = (r"base|pre-?train.*", r"stage\d.*", r"mid-?train.*|anneal.*", r"sft.*", r"dpo.*", r"rl.*|grpo.*|ppo.*")


def stage_and_step(name: str) -> tuple[str | None, int | None]:
    """Return the stage and the step in a checkpoint's name, each None if the name has none.

    `stage2-ingredient1-step500-tokens3B` is step 500 of `stage2-ingredient1`. `checkpoint-30` has no stage.
    """
    if name.isascii() and name.isdigit():
        return None, None if re.fullmatch(_DATE, name) else int(name)
    match = _STEP.match(name)
    # In checkpoint-70m, the number is the model's size.
    if not match or (match["unit"] in ("m", "M") and match["word"].lower() in ("checkpoint", "ckpt")):
        return None, None
    # The step goes on counting from one epoch to the next, so an epoch is no stage.
    stage = re.sub(r"[-_]?epoch[-_=]?[\d.]+", "", match["stage"] or "", flags=re.IGNORECASE)
    if match["step"]:
        return stage or None, int(match["step"].replace(",", ""))
    return stage or None, round(float(match["scaled"]) * {"k": 1e3, "m": 1e6}[match["unit"].lower()])


def stage_and_step_of_file(path: Path) -> tuple[str | None, int | None]:
    """Return the stage and the step in a file's name, as in `ckpt_500.pt`, `sft-step500.pt` or `model_000500.pt`."""
    stem = re.sub(r"(\.[a-z]\w*)+$", "", path.name)
    return (None, int(match[1])) if (match := _NUMBERED.fullmatch(stem)) else stage_and_step(stem)


def stage_order(stage: str | None) -> tuple[int, list[Any]]:
    """Return a sort key that puts the usual stages in training order, and any others after them by name."""
    positions = (index for index, pattern in enumerate(_STAGE_ORDER) if re.fullmatch(pattern, stage or "base", re.I))
    return next(positions, len(_STAGE_ORDER)), natural_order(stage or "")


def model_and_step(address: str) -> tuple[str, int | None]:
    """Split a checkpoint's path or hub name into what its training's checkpoints share, and its step if it has one.

    `org/model@step500` gives `org/model`, and `out/global_step_500/actor/huggingface` gives `out`.
    """
    parts = re.split(r"[/\\@]", address.rstrip("/\\"))
    if parts[-1].endswith(STATE_SUFFIXES):
        stage, step = stage_and_step_of_file(Path(parts[-1]))
        # A file with no step of its own may lie in a folder that has one.
        parts[-1:] = [] if step is None and parts[1:] else [f"{stage}-step{step}" if stage else f"step{step}"]
    while len(parts) > 1 and parts[-1] in _INSIDE_A_STEP:
        parts.pop()
    stage, step = stage_and_step(parts[-1])
    return (address, None) if step is None else ("/".join([*parts[:-1], *filter(None, [stage])]), step)
