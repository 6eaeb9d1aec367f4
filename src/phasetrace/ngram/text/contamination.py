"""Find which test questions a corpus holds, and in which documents. What many of the questions share is ignored."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, dropwhile, groupby
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np

from phasetrace.ngram.text.documents import Source, documents_at, sources_of
from phasetrace.ngram.text.overlap import (
    LETTERS,
    MIN_EXACT_WORDS,
    MIN_SHARED_WORDS,
    RUN,
    Question,
    SoughtQuestion,
    runs_of,
    words_of,
)
from phasetrace.ngram.text.passages import likely_passages

if TYPE_CHECKING:
    from phasetrace.ngram.index import NgramIndex

# What this many different questions share is boilerplate.
_MANY = 5
_MOST_DOCUMENTS = 5
_QUESTIONS_AT_ONCE = 10_000

_SPACED_WORD = re.compile(rf"(?<= ){LETTERS}(?=[ ?.,!]|$)")
_SENTENCE_END = re.compile(r"(?<=[.?!:])\s+|(?<=[。？！：])\s*|\s*\n\s*")


@dataclass(frozen=True)
class Overlap:
    """How a corpus holds one question.

    Attributes:
        share: The largest share of its words that one passage has. It is 1 for a whole question.
        with_answer: Whether its answer follows it in any of the documents.
        documents: Up to five documents that hold it, the best first.
    """

    share: float
    with_answer: bool
    documents: list[Source]


def find_overlaps(index: "NgramIndex", questions: Sequence[Question]) -> list[Overlap | None]:
    """Return how the corpus holds each question, or None where it does not."""
    sought, overlaps = _without_boilerplate(questions), dict[int, Overlap]()
    numbers = [number for number, item in enumerate(sought) if item.words]
    for start in range(0, len(numbers), _QUESTIONS_AT_ONCE):
        part = numbers[start : start + _QUESTIONS_AT_ONCE]
        overlaps |= {part[at]: overlap for at, overlap in _search(index, [sought[number] for number in part]).items()}
    return [overlaps.get(number) for number in range(len(questions))]


def _without_boilerplate(questions: Sequence[Question]) -> list[SoughtQuestion]:
    sentences = {question.text: _SENTENCE_END.split(question.text.strip()) for question in questions}
    uses = Counter(chain.from_iterable(map(set, sentences.values())))
    inner = {
        text: " ".join(" ".join(_without_ends(parts, lambda part: uses[part] >= _MANY)).split())
        for text, parts in sentences.items()
    }
    while instruction := _instruction_of(list(inner.values())):
        inner = {text: rest.removeprefix(f"{instruction}, ") for text, rest in inner.items()}
    # One stem, such as "Which of these is true?", may stand for several problems.
    answer_sets = defaultdict[str, list[set[str]]](list)
    for question in questions:
        if len(answer_sets[question.text]) < 2 and all(
            map(set(question.answers).isdisjoint, answer_sets[question.text])
        ):
            answer_sets[question.text] += [set(question.answers)] if question.answers else []
    sought = []
    for question in questions:
        if len(words := words_of(text := inner[question.text])) < MIN_EXACT_WORDS:
            # Too little is left to go by, so only the whole question will do.
            words = words_of(text := " ".join(question.text.split()))
        sought.append(SoughtQuestion(question, text, words, len(answer_sets[question.text]) > 1, []))
    runs = {item.text: runs_of(item.words) for item in sought}
    run_uses = Counter(chain.from_iterable(map(set, runs.values())))
    common = {run for run, count in run_uses.items() if count >= _MANY}
    for item in sought:
        starts = [start for start, run in enumerate(runs[item.text]) if run in common]
        item.own = sorted(set(range(len(item.words))) - {start + step for start in starts for step in range(RUN)})
    return sought


def _instruction_of(texts: list[str]) -> str | None:
    """Return an opening clause that a quarter of the texts share. A rarer one, like "In Greek myth", is content."""
    clauses = (text.partition(", ")[0] for text in texts if ", " in text)
    counts = Counter(clause for clause in clauses if clause.count(" ") >= 2)
    return next((clause for clause, count in counts.most_common(1) if count >= max(_MANY, len(texts) / 4)), None)


def _without_ends(parts: list[str], is_shared: Callable[[str], bool]) -> list[str]:
    return list(dropwhile(is_shared, reversed(list(dropwhile(is_shared, parts)))))[::-1]


def _search(index: "NgramIndex", sought: list[SoughtQuestion]) -> dict[int, Overlap]:
    spaced = [_SPACED_WORD.findall(item.text) for item in sought]
    telling = [_telling_words(item, words) for item, words in zip(sought, spaced, strict=True)]
    # A token has a few characters at least, so this many reach past the choices.
    extra = [sum(map(len, item.question.choices)) // 2 for item in sought]
    passages = list(likely_passages(index, [item.text for item in sought], spaced, telling, extra))
    places = np.array(passages, np.int64).reshape(-1, 4)
    documents = documents_at(index.shards, places[:, 1], places[:, 2]).tolist()
    found: dict[int, dict[int, tuple[float, bool]]] = {}
    for number, group in groupby(zip(passages, documents, strict=True), lambda pair: pair[0][0]):
        held: dict[int, tuple[float, bool]] = {}
        for (_, shard, start, end), document in dict.fromkeys(group):
            if len(held) >= _MOST_DOCUMENTS and document not in held:
                break
            if held.get(document) != (1, True):
                text = index.token_bytes.text(index.shards[shard].tokens[start:end].tolist())
                if overlap := sought[number].overlap(text):
                    held[document] = max(overlap, held.get(document, overlap))
        if held:
            found[number] = dict(sorted(held.items(), key=itemgetter(1), reverse=True))
    named = sorted(set(chain.from_iterable(found.values())))
    sources = dict(zip(named, sources_of(index.shards, named), strict=True))
    return {
        number: Overlap(
            max(held.values())[0], any(answered for _, answered in held.values()), [sources[n] for n in held]
        )
        for number, held in found.items()
    }


def _telling_words(item: SoughtQuestion, spaced: list[str]) -> list[str]:
    """Return the words of which any copy has most: its own if a part can count, and otherwise all."""
    if len(item.own) < MIN_SHARED_WORDS or len(item.own) == len(item.words):
        return spaced
    own = {item.words[position] for position in item.own}
    return [word for word in spaced if word.casefold() in own]
