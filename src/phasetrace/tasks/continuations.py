"""Reading the pairs of a context and its continuation that `Alignment` scores.

They are questions with their answers, prompts with their completions, or texts cut in two.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from phasetrace.console import plural
from phasetrace.data.formats.text_files import UNSPACED
from phasetrace.data.probes.probe_texts import texts_in
from phasetrace.data.records import TEXT_COLUMNS, Record
from phasetrace.data.sources import Source, name_of, records_of
from phasetrace.data.training_rows import common_length
from phasetrace.errors import InputError, warn
from phasetrace.tasks.rows import cells, questions
from phasetrace.tasks.rows.answer_tables import normalize_answers
from phasetrace.tasks.rows.choices import ChoiceNumbering

PAPER_PROMPT = "Question: {question} Answer:"
WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
_ENDS_A_SENTENCE = re.compile(r"""[?.!:？。]["'’”)]*$""")


@dataclass(frozen=True)
class Continuation:
    """A context, and the text that follows it.

    Attributes:
        context: What the model and the n-gram index are given.
        text: What follows. A space between the two belongs here, as it does to the first token of a word.
        question: The row's own question or prompt within the context, if it has one.
        place: Where the row stands in its data, such as `line 7`.
    """

    context: str
    text: str
    question: str | None = field(default=None, compare=False)
    place: str = field(default="", compare=False)


def read_continuations(
    source: Source,
    limit: int,
    *,
    columns: Mapping[str, str] | None,
    prompt: str | None,
    context_words: int,
    continuation_words: int,
) -> tuple[list[Continuation], str]:
    """Read the distinct continuations in a sample of `limit` rows, and say if they are `answers` or `continuations`.

    `prompt` is the text around a question. A plain text is cut after `context_words`, and the next `continuation_words`
    follow.
    """
    if prompt is not None and "{question}" not in prompt:
        raise InputError("A prompt needs {question} where the question goes.")
    wanted = [*questions.COLUMNS, "completion", *TEXT_COLUMNS]
    records, name = list(records_of(source, wanted, limit, columns, "testing", sample=True)), name_of(source)
    # The columns of all rows count, or a first one that lacks its question would turn the answers into texts.
    keys = {key for record in records if isinstance(record.value, Mapping) for key in record.value}
    has_questions = "text" not in (columns or {}) and bool(keys & set(cells.QUESTION_COLUMNS))
    pairs: list[Continuation | None]
    if has_questions and "completion" in keys and not keys & set(cells.ANSWER_COLUMNS):
        pairs, kind = list(map(_prompt_with_completion, records)), "continuations"
    elif has_questions:
        numbering = ChoiceNumbering.of(records := list(normalize_answers(records, wanted, columns)))
        pairs, kind = [_question_with_answer(record, prompt, numbering) for record in records], "answers"
    else:
        _check_is_text(records)
        texts = (record for record, _ in texts_in(records, None))
        pairs, kind = [_split_text(text, context_words, continuation_words) for text in texts], "continuations"
    if prompt is not None and kind != "answers":
        raise InputError(f"A prompt is for questions with answers, and {name} has none.")
    usable = [pair for pair in pairs if pair]
    distinct = list(dict.fromkeys(usable))
    if short := len(pairs) - len(usable):
        warn(f"{plural(short, 'text')} of {name} left out, with no more than {plural(continuation_words, 'word')}.")
    if repeats := len(usable) - len(distinct):
        warn(f"{plural(repeats, 'repeated row')} of {name} left out, which would make the interval too narrow.")
    return distinct, kind


def encode_continuations(
    encode: Callable[[list[str]], list[list[int]]], pairs: Sequence[Continuation]
) -> tuple[list[list[int]], list[list[int]]]:
    """Return the token ids of the contexts, and those of the continuations.

    Each pair is tokenized whole, as a corpus would have it, and then cut in two. A token that spans both sides goes to
    the continuation.
    """
    wholes = [pair.context + pair.text for pair in pairs]
    texts = (wholes, [pair.context for pair in pairs], [pair.text for pair in pairs])
    contexts, continuations = [], []
    for whole, before, after in zip(*map(encode, texts), strict=True):
        # Alone, a context may end in other tokens than it does here, as a blank line does in GPT-2.
        is_apart = whole[: len(before)] != before and after and whole[-len(after) :] == after
        cut = len(whole) - len(after) if is_apart else common_length(before, whole)
        contexts.append(whole[:cut])
        continuations.append(whole[cut:])
    return contexts, continuations


def _check_is_text(records: list[Record]) -> None:
    """Refuse rows that have no column of text, with a message that lists all the shapes that would do."""
    try:
        next(texts_in(records, None), None)
    except InputError as error:
        if "no column" not in str(error):
            raise
        raise InputError(
            f"{records[0].where}: expected question and answer, prompt and completion, or text; but it has "
            f"{', '.join(repr(key[:40]) for key in records[0].value) or 'no columns'}. "
            "Name yours as in --column question=query."
        ) from None


def _question_with_answer(record: Record, prompt: str | None, numbering: ChoiceNumbering) -> Continuation:
    row = cells.row_of(record)
    has_choices = row.keys() & {"choices", "options"} or {"a", "b"} <= row.keys()
    question = (questions.choice_question if has_choices else questions.short_question)(record, numbering)
    answer = question.choices[question.answer] if question.choices else question.answer[0]
    asked = question.text.strip()
    if prompt is None and not _ENDS_A_SENTENCE.search(asked):
        asked += "?"
    context = (prompt or PAPER_PROMPT).replace("{question}", asked).rstrip(" ")
    space = "" if context[-1].isspace() else " "
    return Continuation(context, space + answer.strip(), question.text.strip(), record.place)


def _prompt_with_completion(record: Record) -> Continuation:
    prompt, completion = cells.find_text(record, cells.QUESTION_COLUMNS), cells.find_text(record, ("completion",))
    context = prompt.rstrip(" ")
    return Continuation(context, prompt[len(context) :] + completion, prompt.strip(), record.place)


def _split_text(record: Record, context_words: int, continuation_words: int) -> Continuation | None:
    """Cut a text into a context and the words that follow it, or return None if it is too short."""
    text = record.value
    words = list(islice(WORD.finditer(text), context_words + continuation_words))
    if len(words) <= continuation_words:
        return None
    cut = words[-continuation_words - 1].end()
    return Continuation(text[words[0].start() : cut], text[cut : words[-1].end()], place=record.place)
