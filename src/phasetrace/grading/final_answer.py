"""Extracting the one final answer from a completion to a mathematical question.

A hedge between several answers gives none, and nor does the answer to a question that the model invents.
"""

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

# What stands before the final answer in GSM8K, and in our own tasks.
ANSWER_MARKER = "####"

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
_MARKED = re.compile(rf"(?<!#){ANSWER_MARKER}(?!#)\s{{0,9}}([^\n]*)")
_STATED = re.compile(r"\banswer(?: is\b ?:?| ?[:=])\s{0,9}", re.IGNORECASE)
_CLOSING_QUESTION = re.compile(r"(?:^|(?<=[.!?\n]))[^.!?\n]*\?\s*$")
# An answer that is not marked is looked for in this many characters at the end.
_TAIL_CHARACTERS = 2000
_MAX_BOXES = 100


def final_answer(completion: str, *, finished: bool = True) -> str | None:
    """Return a completion's final answer, or None.

    It is read from the last box; else after `####`; else after `answer is`; else it is the last amount or formula. A
    completion that was cut off counts only if it had closed a box, or ended the line of its `####`.
    """
    text, finished = answer_section(completion, finished)
    if has_box(text):
        return boxed_answer(text)
    for match in _MARKED.finditer(text):
        # A Markdown heading is followed by text, and is no number.
        is_last, has_number = not text[match.end() :].strip(), re.search(r"\d", match[1])
        if (is_last and finished) or (not is_last and has_number and not is_prose(match[1]) and ":" not in match[1]):
            return value_in(match[1][:_TAIL_CHARACTERS], stated=True)
    if not finished:
        return None
    tail = text if len(text) <= _TAIL_CHARACTERS else text[-_TAIL_CHARACTERS:].partition(" ")[2]
    for stated in reversed(list(_STATED.finditer(tail))):
        rest = tail[stated.end() :]
        sentence = SENTENCE_END.split(rest, maxsplit=1)[0]
        # `Answer:` also opens a whole worked solution.
        is_last = not rest[len(sentence) + 1 :].strip()
        is_final = " is" in stated[0] or is_last or re.fullmatch(r"\S+( [a-z]+){0,2}", sentence)
        if is_final and (has_value(sentence) or not is_prose(sentence) or not has_value(tail)):
            return value_in(sentence, stated=True)
    return value_in(_CLOSING_QUESTION.sub("", tail))


def answer_of_solution(solution: str) -> str | None:
    """Return the final answer of a worked reference solution, or None.

    Such a solution is trusted: it invents no question, and a second form of its answer is no hedge.
    """
    return boxed_answer(solution, trusted=True) if has_box(solution) else final_answer(solution)


def has_box(text: str) -> bool:
    """Whether the text has a LaTeX box, such as `boxed` or `fbox`, that is not empty."""
    return bool(_BOX.search(text))


def is_bare_answer(completion: str) -> bool:
    """Whether a completion is nothing but a final answer, with no reasoning or working."""
    if reasoning_end(completion) != 0:
        return False
    text, _ = answer_section(completion)
    rest = _STATED.split(text)[-1] if len(text) < 200 and _STATED.search(text[:30]) else text
    has_working = rest.count("=") > 1 or rest.strip().find(ANSWER_MARKER) > 0
    return not ("\n" in rest.strip() or is_prose(rest) or has_working)


def answer_section(completion: str, finished: bool = True) -> tuple[str, bool]:
    """Return the part of a completion in which to look for the answer, and whether that part came to its end.

    It follows the reasoning, and stops at any next question that the model invents. Where it has `<answer>` tags, it is
    what they hold; and tags that differ leave nothing.
    """
    text = _BOLD.sub(r"\1", _CALCULATOR_NOTE.sub("", after_reasoning(completion) or ""))
    section, *invented = _NEXT_QUESTION.split(text.strip(), maxsplit=1)
    if tagged := tagged_answers(section):
        return tagged[0] if len(tagged) == 1 else "", True
    section = section.rpartition("<answer>")[2].replace("</answer>", "")
    return section.strip(), finished or bool(invented or END_OF_TEXT.search(completion))


def boxed_answer(text: str, *, trusted: bool = False) -> str | None:
    """Return what the last box holds, or None if it is never closed. The text must have a box.

    Boxes that stand side by side are one list, so that two guesses never pass for one. Unless the text is `trusted`, a
    box that is denied, or followed by another guess, gives None too.
    """
    contents: list[str] = []
    start = end = [box.start() for box in _BOX.finditer(text)][-_MAX_BOXES:][0]
    while match := _BOX.search(text, end):
        content, after = _latex_argument(text, match.end())
        if content is None:
            return None
        content = without_working(content) if len(content) < _TAIL_CHARACTERS else content
        gap = text[end : match.start()]
        if not (len(gap) < 40 and _BETWEEN_BOXES.fullmatch(gap)):
            contents = []
        if not any(same_number(content, earlier) for earlier in contents[-3:]):
            contents = [*contents, content]
        start, end = match.start(), after
    answer = ", ".join(contents)
    if trusted:
        return answer or None
    other = _ALTERNATIVE.match(text[end : end + 200])
    if _DENIED.search(text[max(0, start - 30) : start]) or (other and not same_number(other[1].rstrip(".,"), answer)):
        return None
    scale = SCALE.match(text, end)
    return answer + f" {scale[1]}" if scale and "llion" in scale[1].lower() else answer or None


def _latex_argument(text: str, start: int) -> tuple[str | None, int]:
    """Return the argument of the LaTeX command that ends at `start` (None if unclosed), and the index after it."""
    if not text.startswith("{", start):
        word = re.split(r"[\s$]", text[start : start + _TAIL_CHARACTERS], maxsplit=1)[0]
        return word.rstrip(".,") or None, start + len(word)
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start + 1 : brace.start()].strip(), brace.end()
    return None, len(text)
