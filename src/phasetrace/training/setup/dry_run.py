"""A training's dry run: show one row as the model would get it, without loading weights or writing anything."""

from phasetrace.checkpoints.downloads import Downloads
from phasetrace.checkpoints.model_files import locate
from phasetrace.models.from_files import load_without_weights
from phasetrace.models.from_scratch import Scratch
from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.tokenizer_settings import declares_chat_model
from phasetrace.sweep.prompt_preview import UNDECIDED, Preview
from phasetrace.training.job import TrainingJob
from phasetrace.training.objectives.training_data import task_of
from phasetrace.training.setup.chat_format import choose_chat_format, set_chat_template
from phasetrace.training.setup.initial_model import load_initial_model, starting_checkpoint


def preview_job(job: TrainingJob) -> Preview:
    """Return the first row or problem of a job's data, with the tokens that would be scored."""
    title, task = f"{type(job.objective).__name__} trains on rows such as", task_of(job.objective.data)
    if isinstance(job.model, Scratch):
        return job.objective.preview(load_initial_model(job).lm, title, job.options.seed)
    checkpoint = starting_checkpoint(job.model)
    with Downloads() as downloads:
        lm = load_without_weights(locate(checkpoint, job.load_options), job.load_options, downloads)
    lm.model.name_or_path = checkpoint.source
    set_chat_template(lm.tokenizer, job.options.chat_template)
    is_chat = declares_chat_model(lm.tokenizer, tokens.eos_ids(lm.model, lm.tokenizer), checkpoint.source)
    choose_chat_format(lm, job, from_scratch=False)
    if is_chat is None and not lm.uses_chat_template and task and task.has_chat_prompts:
        title += UNDECIDED
    return job.objective.preview(lm, title, job.options.seed)
