"""Decide whether a training uses the chat template, and make the token that ends a turn an EOS if it does."""

from pathlib import Path
from typing import Any

from phasetrace.console import log
from phasetrace.data.examples import Examples
from phasetrace.errors import InputError
from phasetrace.models.lm import LM
from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.chat_detection import is_chat_model
from phasetrace.models.tokenization.chat_template import PLAIN_TEMPLATE, turn_ends
from phasetrace.runs.storage.manifest import read_entries, training_of
from phasetrace.sweep.setup import existing_run
from phasetrace.training.job import TrainingJob
from phasetrace.training.objectives.training_data import TrainingData, task_of


def set_chat_template(tokenizer: Any, template: str | None) -> None:
    """Give the tokenizer the template that the `chat_template` setting names: `"plain"`, a Jinja file, or None."""
    if template == "plain":
        tokenizer.chat_template = PLAIN_TEMPLATE
    elif template is not None:
        try:
            tokenizer.chat_template = Path(template).expanduser().read_text("utf-8-sig")
        except (OSError, ValueError):
            raise InputError(f'chat_template is "plain" or a Jinja file. {template!r:.80} cannot be read.') from None


def choose_chat_format(lm: LM, job: TrainingJob, *, from_scratch: bool) -> None:
    """Set `lm.uses_chat_template`. One choice holds for a training's problems and measures from first step to last."""
    learns_turns = bool(lm.tokenizer.chat_template) and _has_conversations(job.objective.data)
    if (run := existing_run(job.out)) and any(entry.checkpoint.step for entry in read_entries(run)):
        lm.uses_chat_template = bool(training_of(run).get("chat"))
    else:
        is_asked_for = learns_turns or bool(job.options.chat_template)
        lm.uses_chat_template = is_asked_for or (not from_scratch and is_chat_model(lm))
    if learns_turns or lm.uses_chat_template:
        # Other samplers stop only at the tokens that a checkpoint declares.
        declared = tokens.eos_ids(lm.model, lm.tokenizer)
        if ends := [token for token in turn_ends(lm.tokenizer) if token not in declared]:
            lm.model.generation_config.eos_token_id = [*declared, *ends]
            log.info(
                "The chat template ends a turn with %s, which now counts as an EOS.", lm.tokenizer.decode(ends[:1])
            )


def _has_conversations(data: TrainingData) -> bool:
    if task := task_of(data):
        return not isinstance(task.training_problems(0, 1)[0].prompt, str)
    return isinstance(data, Examples) and any(not isinstance(row.completion, str) for row in data.rows)
