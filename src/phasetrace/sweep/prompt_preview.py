"""Showing one real example exactly as a model gets it, for a dry run."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from phasetrace.checkpoints.downloads import Downloads
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.console import join_and, plural
from phasetrace.data.training_rows import Example
from phasetrace.errors import CheckpointError
from phasetrace.measures.base import Measure
from phasetrace.measures.behaviour import answers
from phasetrace.measures.behaviour.loss import Loss
from phasetrace.models.from_files import load_without_weights
from phasetrace.models.lm import LM
from phasetrace.models.tokenization.tokens import Tokens
from phasetrace.runs.run import Run
from phasetrace.sweep.plan import Plan
from phasetrace.sweep.shared_tokenization import RunTokenizers
from phasetrace.sweep.store import stage_uses_chat
from phasetrace.tasks.problem import Problem
from phasetrace.tasks.task import Task

LEGEND = "Scored tokens stand between ⟦ and ⟧, and ⟦…⟧ is where the model writes."
UNDECIDED = " (in the chat template instead, if its weights show that it has learned that)"
_ROWS_TRIED = 50


@dataclass(frozen=True)
class Preview:
    """One example under a title. `sequences` are pairs of a label and a text whose scored tokens are marked."""

    title: str
    sequences: list[tuple[str, str]]
    unused_columns: Sequence[str]

    def lines(self) -> list[str]:
        """Return the lines to print."""
        lines = [f"{self.title}:"]
        for label, text in self.sequences:
            lines += [f"  {label}", *(f"    | {line}" for line in text.split("\n"))]
        return [*lines, f"  Columns not used: {', '.join(self.unused_columns) or 'none'}.", ""]


def previews_of_plan(plan: Plan, measures: Sequence[Measure], run: Run | None, options: LoadOptions) -> list[Preview]:
    """Return a preview of each loss and task, as the first checkpoint of each stage gets it. Repeats are left out."""
    located = {item.checkpoint: item.files for item in plan.items if item.files}
    previews: list[Preview] = []
    with Downloads() as downloads:
        formats = RunTokenizers(run, options, downloads).shared_formats(located)
        for _, (checkpoint, *_) in groupby(formats, lambda checkpoint: checkpoint.stage):
            try:
                lm = load_without_weights(located[checkpoint], options, downloads)
            except CheckpointError:
                continue
            formats[checkpoint].apply(lm)
            if run and (in_chat := stage_uses_chat(run, checkpoint)) is not None:
                lm.uses_chat_template = in_chat
            for measure in measures:
                preview = _preview_of_measure(lm, measure, checkpoint.stage)
                if preview and all(preview.sequences != earlier.sequences for earlier in previews):
                    previews.append(preview)
    return previews


def _preview_of_measure(lm: LM, measure: Measure, stage: str | None) -> Preview | None:
    if not isinstance(measure, Loss | answers.TaskMeasure) or (isinstance(measure, Loss) and not measure.rows):
        return None
    title = f"{measure.name}, as {stage} gets it"
    if isinstance(measure, Loss):
        return preview_of_rows(lm, title, measure.rows, measure.max_tokens, measure.unused_columns, measure.is_paired)
    if lm.uses_chat_template is None and lm.tokenizer.chat_template and measure.task.has_chat_prompts:
        title += UNDECIDED
    return preview_of_problem(lm, title, measure.task, measure.problems[0], measure.max_new_tokens)


def preview_of_rows(
    lm: LM,
    title: str,
    rows: Sequence[Example],
    max_tokens: int,
    unused: Sequence[str],
    paired: bool = False,
    score_prompts: bool = False,
) -> Preview:
    """Return a preview of the first row that has tokens to score. `unused` are the columns that nothing reads."""
    renderer, limit, rows = lm.renderer(), lm.token_limit(max_tokens), rows[:_ROWS_TRIED]
    rendered = renderer.pairs(rows) if paired else renderer.answers(rows, score_prompts=score_prompts)
    row = next((row for row in rendered if row.first(limit).is_trainable), rendered[0])
    sides = {"Chosen": row.chosen, "Rejected": row.rejected or []} if paired else {"Sequence": row.chosen}
    shown = []
    for side, sequences in sides.items():
        for number, whole in enumerate(sequences, 1):
            kept = whole.first(limit)
            name = f"{side} {number} of {len(sequences)}" if len(sequences) > 1 else side
            cut = f", cut from {len(whole.ids):,}" if kept != whole else ""
            shown.append((f"{name}, {_scored_count(kept)}{cut}", _mark_scored(lm, kept)))
    return Preview(title, shown, unused)


def preview_of_problem(lm: LM, title: str, task: Task, problem: Problem, max_new_tokens: int | None) -> Preview:
    """Return a preview of a problem's prompt, with its right choice or its right answer."""
    (problem,) = answers.format_problems(lm, [problem])
    format = "Plain text" if isinstance(problem.prompt, str) else "Chat template"
    if problem.choices:
        (whole,) = lm.renderer().choices([(problem.prompt, problem.answer)], [problem.chat_template_options])
        kept = lm.fit_to_context(whole)
        label = f"{format}, with the right one of {plural(len(problem.choices), 'choice')}, {_scored_count(kept)}"
        return Preview(title, [(label, _mark_scored(lm, kept))], task.unused_columns)
    (ids,) = answers.encode_prompts(lm, [problem])
    limit = max_new_tokens or answers.default_max_new_tokens(lm, task)
    label = f"{format}, {plural(len(ids), 'token')} and at most {limit:,} more"
    if stops := answers.answer_stop_strings(task, problem).strings:
        label += f", up to {join_and(list(map(repr, stops)))}"
    shown = [(label, _mark_scored(lm, Tokens(ids, ())) + "⟦…⟧")]
    if problem.answer is not None:
        shown.append(("Right answer", str(problem.answer)))
    return Preview(title, shown, task.unused_columns)


def _scored_count(sequence: Tokens) -> str:
    return f"{len(sequence.scored):,} of {plural(len(sequence.ids), 'token')} scored"


def _mark_scored(lm: LM, sequence: Tokens) -> str:
    scored, parts, decoded = set(sequence.scored), [], ""
    for is_scored, positions in groupby(range(len(sequence.ids)), scored.__contains__):
        # From the start, since a span that is decoded alone may lose its leading space.
        text = lm.tokenizer.decode(sequence.ids[: max(positions) + 1], clean_up_tokenization_spaces=False)
        parts.append(f"⟦{text[len(decoded) :]}⟧" if is_scored else text[len(decoded) :])
        decoded = text
    return "".join(parts)
