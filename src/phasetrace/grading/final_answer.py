"""The one final answer that a completion gives. A hedge gives none, and nor does a question that it invents."""

import re

from phasetrace.grading.reasoning import END_OF_TEXT, after_reasoning, reasoning_end, tagged_answers
from phasetrace.grading.value_in_sentence import (
    SCALE,
    SENTENCE_END,
    has_value,
    is_prose,
    same_number,
    value_in,
    without_working,
)

MARKER = "####"

_CALCULATOR_NOTE = re.compile(r"<<[^<>]{0,200}>>")
_BOLD = re.compile(r"(?<![\w)])\*\*(?=\S)([^\n]{1,500}?)\*\*")
_NEXT_QUESTION = re.compile(
    r"(?:^|(?<=[.!?\d}] ))[ \t]{0,9}(?:#{1,3} )?(?:(?:Question|Problem|Exercise)(?: ?#?\d{1,4}[:.]|:)|(?:Q|Human|User):"
    r"|\[(?:Question|Problem)\])|^user$",
    re.MULTILINE,
)
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])(?!\{\})\s{0,9}")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[()\[\], ]|\\q?quad|[a-z] ?=)*|[^.\n]*\b(?:and|or|maybe|perhaps)\b[^.\n]*")
_DENIED = re.compile(r"\b(?:not|\w+n't)(?: be)? [$\\(]*$")
_ALTERNATIVE = re.compile(r"[$\\)]*(?: \w+)?,? or (?:(?:maybe|perhaps|possibly) )?(\$[^$\n]{1,80}\$|\S*\d\S*)")
_MARKED = re.compile(rf"(?<!#){MARKER}(?!#)\s{{0,9}}([^\n]*)")
_STATED = re.compile(r"\banswer(?: is\b ?:?| ?[:=])\s{0,9}", re.IGNORECASE)
_ASKING = re.compile(r"(?:^|(?<=[.!?\n]))[^.!?\n]*\?\s*$")
# An answer that is not marked is looked for in this many characters at the end.
_TAIL = 2000
_MOST_BOXES = 100


def final_answer(completion: str, *, finished: bool = True) -> str | None:
    """From the last box; else after `####`; else after `answer is`; else the last amount or formula.

    A completion that was cut off counts only if it had closed a box, or ended the line of its `####`.
    """
    text, finished = own_part(completion, finished)
    if has_box(text):
        return boxed(text)
    for found in _MARKED.finditer(text):
        # A Markdown heading is followed by text, and is no number.
        is_last, has_number = not text[found.end() :].strip(), re.search(r"\d", found[1])
        if (is_last and finished) or (not is_last and has_number and not is_prose(found[1]) and ":" not in found[1]):
            return value_in(found[1][:_TAIL], stated=True)
    if not finished:
        return None
    tail = text if len(text) <= _TAIL else text[-_TAIL:].partition(" ")[2]
    for stated in reversed(list(_STATED.finditer(tail))):
        rest = tail[stated.end() :]
        sentence = SENTENCE_END.split(rest, maxsplit=1)[0]
        # `Answer:` also opens a whole worked solution.
        is_final = (
            " is" in stated[0] or not rest[len(sentence) + 1 :].strip() or re.fullmatch(r"\S+( [a-z]+){0,2}", sentence)
        )
        if is_final and (has_value(sentence) or not is_prose(sentence) or not has_value(tail)):
            return value_in(sentence, stated=True)
    return value_in(_ASKING.sub("", tail))


def solutions_answer(solution: str) -> str | None:
    """A worked reference is trusted: it invents no question, and a second form of its answer is no hedge."""
    return boxed(solution, wary=False) if has_box(solution) else final_answer(solution)


def has_box(text: str) -> bool:
    return bool(_BOX.search(text))


def is_bare(completion: str) -> bool:
    """Whether there is nothing but a final answer."""
    if reasoning_end(completion) != 0:
        return False
    text, _ = own_part(completion)
    rest = _STATED.split(text)[-1] if len(text) < 200 and _STATED.search(text[:30]) else text
    return "\n" not in rest.strip() and not is_prose(rest) and rest.count("=") < 2 and rest.strip().find(MARKER) <= 0


def own_part(completion: str, finished: bool = True) -> tuple[str, bool]:
    """The part in which an answer is looked for, and whether that part came to its end.

    It follows the reasoning, and stops at any next question that the model invents. Where it has `<answer>` tags, it is
    what they hold; and tags that differ leave nothing.
    """
    text = _BOLD.sub(r"\1", _CALCULATOR_NOTE.sub("", after_reasoning(completion) or ""))
    own, *invented = _NEXT_QUESTION.split(text.strip(), maxsplit=1)
    if tagged := tagged_answers(own):
        return tagged[0] if len(tagged) == 1 else "", True
    own = own.rpartition("<answer>")[2].replace("</answer>", "")
    return own.strip(), finished or bool(invented or END_OF_TEXT.search(completion))


def boxed(text: str, *, wary: bool = True) -> str | None:
    """Boxes that stand side by side are one list, so that two guesses never pass for one."""
    contents: list[str] = []
    start = end = [box.start() for box in _BOX.finditer(text)][-_MOST_BOXES:][0]
    while found := _BOX.search(text, end):
        content, after = _argument(text, found.end())
        if content is None:
            return None
        content, gap = without_working(content) if len(content) < _TAIL else content, text[end : found.start()]
        if not (len(gap) < 40 and _BETWEEN_BOXES.fullmatch(gap)):
            contents = []
        if not any(same_number(content, earlier) for earlier in contents[-3:]):
            contents = [*contents, content]
        start, end = found.start(), after
    answer = ", ".join(contents)
    if not wary:
        return answer or None
    other = _ALTERNATIVE.match(text[end : end + 200])
    if _DENIED.search(text[max(0, start - 30) : start]) or (other and not same_number(other[1].rstrip(".,"), answer)):
        return None
    scale = SCALE.match(text, end)
    return answer + f" {scale[1]}" if scale and "llion" in scale[1].lower() else answer or None


def _argument(text: str, start: int) -> tuple[str | None, int]:
    if not text.startswith("{", start):
        word = re.match(r"[^\s$]*", text[start : start + _TAIL])
        assert word
        return word[0].rstrip(".,") or None, start + word.end()
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start + 1 : brace.start()].strip(), brace.end()
    return None, len(text)
