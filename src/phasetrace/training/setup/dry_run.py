"""What a training would be fed, without loading its weights or writing anything."""

from pathlib import Path
from typing import Any

from phasetrace.checkpoints.downloads import Downloads
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import locate
from phasetrace.data.examples import Examples
from phasetrace.models.from_scratch import Scratch
from phasetrace.models.lm import load_without_weights
from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.tokenizer_settings import declared_chat
from phasetrace.sweep.prompt_preview import UNDECIDED, Preview, preview_of_problem, preview_of_rows
from phasetrace.training.objectives.dpo import DPO
from phasetrace.training.objectives.supervised import NTP
from phasetrace.training.options import Options
from phasetrace.training.setup.chat_format import choose_format
from phasetrace.training.setup.inheritance import task_of
from phasetrace.training.setup.initial_model import chosen, set_template, starting


def preview_of_training(model: Any, objective: Any, options: Options, load: LoadOptions, out: Path) -> Preview:
    title, task = f"{type(objective).__name__} trains on rows such as", task_of(objective)
    if isinstance(model, Scratch):
        lm = starting(model, objective, options, load, out).lm
    else:
        with Downloads() as downloads:
            lm = load_without_weights(locate(checkpoint := chosen(model), load), load, downloads)
        lm.model.name_or_path = checkpoint.source
        set_template(lm.tokenizer, options.chat_template)
        declared = declared_chat(lm.tokenizer, tokens.eos_ids(lm.model, lm.tokenizer), checkpoint.source)
        choose_format(lm, objective, options, out, from_scratch=False)
        title += UNDECIDED * bool(declared is None and not lm.uses_chat_template and task and task._follows_the_model)
    if task and not hasattr(objective, "data"):
        return preview_of_problem(lm, title, task, task.training_problems(0, 1)[0], objective.max_new_tokens)
    data, is_packed = objective.data, isinstance(objective, NTP) and objective._packs()
    rows = data.rows if isinstance(data, Examples) else data.examples(0, 8, options.seed, bool(lm.uses_chat_template))
    title += f" this, joined and cut into blocks of {objective.block_tokens:,} tokens" if is_packed else ""
    whole = is_packed or getattr(objective, "score_prompts", False)
    return preview_of_rows(
        lm, title, rows, objective.max_tokens, (task or data)._unused, isinstance(objective, DPO), whole
    )
