"""One real row as a model gets it, for a dry run."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from phasetrace.checkpoints.downloads import Downloads
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.console import counted, listed
from phasetrace.data.row_shapes import Example
from phasetrace.errors import CheckpointError
from phasetrace.measures.behaviour.answers import answer_room, posed, prompts_of, stops_of
from phasetrace.measures.behaviour.loss import Loss
from phasetrace.models.lm import LM, load_without_weights
from phasetrace.models.tokenization.tokens import Tokens
from phasetrace.runs.run import Run
from phasetrace.sweep.plan import Plan
from phasetrace.sweep.shared_tokenization import Tokenizers
from phasetrace.sweep.store import format_of_stage
from phasetrace.tasks.problem import Problem
from phasetrace.tasks.task import Task

LEGEND = "Scored tokens stand between ⟦ and ⟧, and ⟦…⟧ is where the model writes."
UNDECIDED = " (in the chat template instead, if its weights show that it has learned that)"
_ROWS_TRIED = 50


@dataclass(frozen=True)
class Preview:
    """`sequences` are texts with their scored tokens marked, each under a label."""

    title: str
    sequences: list[tuple[str, str]]
    unused_columns: Sequence[str]

    def lines(self) -> list[str]:
        found = [f"{self.title}:"]
        for label, text in self.sequences:
            found += [f"  {label}", *(f"    | {line}" for line in text.split("\n"))]
        return [*found, f"  Columns not used: {', '.join(self.unused_columns) or 'none'}.", ""]


def previews_of_plan(plan: Plan, measures: Sequence[Any], run: Run | None, options: LoadOptions) -> list[Preview]:
    """For the first checkpoint of each stage, without repeats."""
    located = {item.checkpoint: item.files for item in plan.items if item.files}
    found: list[Preview] = []
    with Downloads() as downloads:
        formats = Tokenizers(run, options, downloads).shared_formats(located)
        for checkpoint in (next(own) for _, own in groupby(formats, lambda one: one.stage)):
            try:
                lm = load_without_weights(located[checkpoint], options, downloads)
            except CheckpointError:
                continue
            formats[checkpoint].apply(lm)
            if run and (stored := format_of_stage(run, checkpoint)) is not None:
                lm.uses_chat_template = stored
            is_undecided = lm.uses_chat_template is None and bool(lm.tokenizer.chat_template)
            for measure in measures:
                title = f"{measure.name}, as {checkpoint.stage} gets it"
                if isinstance(measure, Loss):
                    own = preview_of_rows(
                        lm, title, measure._rows, measure.max_tokens, measure._unused, measure._paired
                    )
                elif isinstance(task := getattr(measure, "task", None), Task):
                    title += UNDECIDED * (is_undecided and task._follows_the_model)
                    own = preview_of_problem(lm, title, task, measure._problems[0], measure.max_new_tokens)
                else:
                    continue
                found += [own] * all(own.sequences != other.sequences for other in found)
    return found


def preview_of_rows(
    lm: LM,
    title: str,
    rows: Sequence[Example],
    max_tokens: int,
    unused: Sequence[str],
    paired: bool = False,
    score_prompts: bool = False,
) -> Preview:
    """The first row that has anything to score."""
    renderer, limit, rows = lm.renderer(), lm.token_limit(max_tokens), rows[:_ROWS_TRIED]
    rendered = renderer.pairs(rows) if paired else renderer.answers(rows, score_prompts=score_prompts)
    whole = next((row for row in rendered if row.first(limit).teaches), rendered[0])
    sides = {"Chosen": whole.chosen, "Rejected": whole.rejected or []} if paired else {"Sequence": whole.chosen}
    sequences = []
    for side, own in sides.items():
        for at, one in enumerate(own, 1):
            cut = one.first(limit)
            label = side + f" {at} of {len(own)}" * (len(own) > 1) + f", {_sizes(cut)}"
            sequences.append((label + f", cut from {len(one.ids):,}" * (cut != one), _marked(lm, cut)))
    return Preview(title, sequences, unused)


def preview_of_problem(lm: LM, title: str, task: Task, problem: Problem, max_new_tokens: int | None) -> Preview:
    (asked,) = posed(lm, [problem])
    format = "Plain text" if isinstance(asked.prompt, str) else "Chat template"
    if asked.choices:
        (whole,) = lm.renderer().choices([(asked.prompt, asked.answer)], [asked._options])
        one = lm.fit_to_context(whole)
        label = f"{format}, with the right one of {counted(len(asked.choices), 'choice')}, {_sizes(one)}"
        return Preview(title, [(label, _marked(lm, one))], task._unused)
    (ids,) = prompts_of(lm, [asked])
    stops = "".join(f", up to {listed(list(map(repr, own)))}" for own in [stops_of(task, asked).strings] if own)
    room = max_new_tokens or answer_room(lm, task)
    label = f"{format}, {counted(len(ids), 'token')} and at most {room:,} more{stops}"
    sequences = [(label, _marked(lm, Tokens(ids, ())) + "⟦…⟧")]
    return Preview(title, sequences + [("Right answer", str(asked.answer))] * (asked.answer is not None), task._unused)


def _sizes(sequence: Tokens) -> str:
    return f"{len(sequence.scored):,} of {counted(len(sequence.ids), 'token')} scored"


def _marked(lm: LM, sequence: Tokens) -> str:
    scored, parts, done = set(sequence.scored), [], ""
    for is_scored, places in groupby(range(len(sequence.ids)), scored.__contains__):
        # From the start, since a span that is decoded alone may lose its leading space.
        text = lm.tokenizer.decode(sequence.ids[: max(places) + 1], clean_up_tokenization_spaces=False)
        parts.append(f"⟦{text[len(done) :]}⟧" if is_scored else text[len(done) :])
        done = text
    return "".join(parts)
