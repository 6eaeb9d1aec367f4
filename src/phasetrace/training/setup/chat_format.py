"""Whether a training puts its problems in the chat template, and declaring the end of a turn if it learns turns."""

from pathlib import Path

from phasetrace.console import log
from phasetrace.data.examples import Examples
from phasetrace.models.lm import LM
from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.chat_detection import is_chat_model
from phasetrace.models.tokenization.chat_template import turn_ends
from phasetrace.runs.run import read_entries, training_of
from phasetrace.sweep.setup import existing_run
from phasetrace.training.objectives.base import Objective
from phasetrace.training.options import Options
from phasetrace.training.setup.inheritance import task_of


def choose_format(lm: LM, objective: Objective, options: Options, out: Path, *, from_scratch: bool) -> None:
    """One format holds from a training's first step to its last, for its problems and for its measures."""
    learns_turns = bool(lm.tokenizer.chat_template) and _has_conversations(objective)
    if (run := existing_run(out)) and any(entry.checkpoint.step for entry in read_entries(run)):
        lm.uses_chat_template = bool(training_of(run).get("chat"))
    else:
        lm.uses_chat_template = learns_turns or bool(options.chat_template) or (not from_scratch and is_chat_model(lm))
    declared = tokens.eos_ids(lm.model, lm.tokenizer)
    # Other samplers stop only at what a checkpoint declares.
    if (learns_turns or lm.uses_chat_template) and (
        ends := [one for one in turn_ends(lm.tokenizer) if one not in declared]
    ):
        lm.model.generation_config.eos_token_id = [*declared, *ends]
        log.info("The chat template ends a turn with %s, which now counts as an EOS.", lm.tokenizer.decode(ends[:1]))


def wraps_problems(lm: LM, objective: Objective) -> bool:
    return bool(lm.uses_chat_template and (task := task_of(objective)) and task._follows_the_model)


def _has_conversations(objective: Objective) -> bool:
    if task := task_of(objective):
        return not isinstance(task.training_problems(0, 1)[0].prompt, str)
    data = getattr(objective, "data", None)
    return isinstance(data, Examples) and any(not isinstance(row.completion, str) for row in data.rows)
