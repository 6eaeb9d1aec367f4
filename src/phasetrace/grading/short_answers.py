"""Grading a short answer in words against a list of aliases, which are the accepted ways to write it."""

import re
import unicodedata
from collections.abc import Sequence

from phasetrace.grading.equivalence import Verdict
from phasetrace.grading.final_answer import answer_section

_LEAD_IN = re.compile(r"^\W*(?:the )?(?:final )?answer(?: is\b|:)", re.IGNORECASE)
# Inside a number these carry meaning: 3.5 is not 35, nor -4 the same as 4.
_PUNCTUATION = re.compile(
    r"(?<![a-z])\.(?=\d)|(?<=\d)[/:](?=\d)|(?<!\w)-(?=\.?\d)|(?<=[a-z+])[+#]|(?<=\b[a-z])-$|([\W_])"
)
_MAX_CHARACTERS = 4000
# A full stop after an initial or a title ends no sentence.
_SENTENCE = re.compile(r"(?:\b(?:[A-Z]|St|Mt|Mrs?|Ms|Dr|Jr|Sr|No|vs)\.|[.!?](?=\S)|[^.!?\n])+[.!?]*")
_CLAUSE_END = re.compile(r"[;:()—]|,(?!\d)|\b(?:but|although|though|however|while|because|who|which|when)\b", re.I)
_DENIED_BEFORE = re.compile(
    r"(?:^| )(?:not(?! only)|never|neither|nor|cannot|\w+n t|rather than|instead of|other than|unlike|except"
    r"|(?<!no )doubt)"
    r"(?:(?: \S+){0,4}| (?:believe|think|sure)(?: \S+)*) $"
)
_DENIED_AFTER = re.compile(
    r" (?:(?:is|was|are|were|would be) (?:wrong|incorrect|false)\b|never\b"
    r"|(?:(?:is|was|are|were|did|does) (?:\w+ly )?not|(?:is|was|are|were|did|does)n t)\b(?! only))"
)
_NEGATIVE_QUESTION = re.compile(r"\b(?:not|never|except)\b|n['’]t\b", re.IGNORECASE)
_RETRACTED = re.compile(r"\W*(?:no\b[,.!]|wait\b|or\b|(?:actually|sorry),|(?:maybe|perhaps|possibly)\b)", re.IGNORECASE)
_GUESS_BEFORE = re.compile(
    r"\S (?:or|maybe|perhaps|possibly)(?: (?:maybe|perhaps|possibly|it|is|was|could|might|be))* $"
)
_GUESS_AFTER = re.compile(r" (?:or(?! (?:simply|just|more \w+ly|as)\b)|maybe|perhaps|possibly) ")
_CORRECTED_AFTER = re.compile(r" (?:\S+ ){0,6}but (?:it |this |that )?(?:(?:is|was) )?(?:actually|really|in fact) ")
_UNSURE = re.compile(r"\b(?:might|could|may) be\b|^\W*(?:maybe|perhaps|possibly)\b", re.IGNORECASE)
_FINAL = re.compile(r"\bfinal answer(?: is\b:?|:)", re.IGNORECASE)
_LIST_ITEM = re.compile(r"^\s*(?:[-*•]|\d+[.)]) +(.*)", re.MULTILINE)
_YES_OR_NO = ("yes", "no", "true", "false")
_SEPARATOR = re.compile(r",(?!\d{3})|[;/|&]| and | or ")
_VERB = re.compile(r"\b(?:is|was|are|were|has|have|had|by|in|it)\b")


def normalize_text(text: str) -> str:
    """Return a text in lower case and without punctuation or articles, as TriviaQA compares them. Accents go too."""
    letters = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold()))
    letters = re.sub(r"(?<=\d),(?=\d{3})", "", letters.replace("−", "-").strip())
    letters = re.sub(r"\b(?:[a-z]\.){2,}(?:[a-z]\b)?", lambda initials: initials[0].replace(".", "") + " ", letters)
    words = _PUNCTUATION.sub(lambda match: " " if match[1] else match[0], letters).split()
    # A last word is no article: hepatitis A.
    return " ".join([*(word for word in words[:-1] if word not in ("a", "an", "the")), *words[-1:]]) or text.strip()


def judge_short_answer(
    completion: str, aliases: Sequence[object], *, finished: bool = True, question: str = ""
) -> Verdict:
    """Judge whether a completion gives one of the aliases.

    The verdict is `exact` if the answer's first line is an alias. It is also `correct` if a sentence asserts one.
    `finished` is false for a completion that was cut off.
    """
    text, finished = answer_section(completion, finished)
    wanted = sorted({normalize_text(str(alias)) for alias in aliases}, key=len, reverse=True)
    text = _LEAD_IN.sub("", _FINAL.split(text)[-1]).strip()[:_MAX_CHARACTERS]
    line, ended, _ = text.partition("\n")
    first = normalize_text(line) if finished or ended else ""
    is_guessing = _is_list_of_guesses(text, wanted)
    if first in wanted and not is_guessing:
        return Verdict(True, first, exact=True)
    opening = re.match(r"\W*(\w+)[,.!;:] (?!(?:or |maybe )?(?:yes|no|true|false)\b)", text, re.IGNORECASE)
    if opening and not is_guessing and (word := opening[1].lower()) in _YES_OR_NO and set(wanted) & set(_YES_OR_NO):
        return Verdict(word in wanted, word, exact=False)
    sentences = [sentence.strip() for sentence in _SENTENCE.findall(text) if sentence.strip()]
    if not finished and sentences and not text.endswith((".", "!", "\n")):
        sentences.pop()
    # `Which did he never win?` is rightly answered with a `never`.
    asserted = None if is_guessing else _asserted_alias(sentences, wanted, bool(_NEGATIVE_QUESTION.search(question)))
    return Verdict(asserted is not None, asserted or first or None, exact=False)


def _asserted_alias(sentences: Sequence[str], wanted: Sequence[str], may_deny: bool) -> str | None:
    """Return the alias that the sentences assert, or None.

    The first mention decides, so that an alias which is denied, or is one of several guesses, earns nothing later.
    """
    for index, sentence in enumerate(sentences):
        words = f" {normalize_text(sentence)} "
        alias = next((alias for alias in wanted if _mentions(sentence, words, alias)), None)
        if alias is None:
            continue
        following = sentences[index + 1 : index + 2]
        if any(map(_RETRACTED.match, following)) and not _has_alias(following[0], wanted):
            return None
        if _UNSURE.search(sentence) and sum(bool(_UNSURE.search(other)) for other in sentences) > 1:
            return None
        if sentence.endswith("?") and len(sentences) > 1:
            # The question, said again.
            continue
        is_doubtful = _is_denied(sentence, alias, may_deny) or _is_one_of_several(sentence, alias, wanted)
        return None if is_doubtful else alias
    return None


def _has_alias(text: str, aliases: Sequence[str]) -> bool:
    """Whether the text holds any of these normalized aliases as whole words."""
    words = f" {normalize_text(text)} "
    return any(f" {alias} " in words for alias in aliases)


def _mentions(sentence: str, words: str, alias: str) -> bool:
    """Whether a sentence names an alias, perhaps in the plural. `words` is the normalized sentence between spaces."""
    if not (match := re.search(rf" {re.escape(alias)}(e?s)? (\w*)", words)) or (match[1] and len(alias) < 4):
        return False
    if alias[-1].isdigit():
        return match[2] not in ("hundred", "thousand", "million", "billion")
    # Short names are also plain words and letters, as US, I and No are.
    as_a_name = rf"(?<=[\w:]\s)\(?{re.escape(alias.upper())}(?![\w+#'-]|\s[a-z])|[\"“]{re.escape(alias)}\.?[\"”]"
    if len(alias) == 2:
        as_a_name += rf"|\b{re.escape(alias.upper())}\b|(?<=[a-z:] ){re.escape(alias.title())}\W*$"
    return len(alias) > 2 or bool(re.search(as_a_name, sentence))


def _words_around(text: str, alias: str) -> list[tuple[str, str]]:
    """Return the normalized words before the alias and those after it: one pair, or none if the text lacks it."""
    match = re.search(rf"(?<= ){re.escape(alias)}(?:e?s)?(?= )", words := f" {normalize_text(text)} ")
    return [(words[: match.start()], words[match.end() :])] if match else []


def _is_denied(sentence: str, alias: str, may_deny: bool) -> bool:
    """Whether the sentence denies or corrects the alias. With `may_deny`, only a `not` right before it is a denial."""
    clauses = [pair for clause in [*_CLAUSE_END.split(sentence), sentence] for pair in _words_around(clause, alias)]
    if any(_CORRECTED_AFTER.match(after) for _, after in clauses[-1:]):
        return True
    if may_deny:
        return any(re.search(r"(?:^| )(?:not|\w+n t)(?: be)? $", before) for before, _ in clauses[:1])
    return any(_DENIED_BEFORE.search(before) or _DENIED_AFTER.match(after) for before, after in clauses[:1])


def _is_one_of_several(sentence: str, alias: str, wanted: Sequence[str]) -> bool:
    """Whether the sentence offers the alias as one guess among others, as in `Poe or Twain` and `Poe, Twain`."""
    main = re.sub(r"\([^()]*\)", lambda aside: aside[0] if re.match(r"\((or|maybe)\b", aside[0]) else " ", sentence)
    for before, after in _words_around(main, alias):
        rest = f"{before}|{after}"
        is_other_name = any(f" {name} " in rest for name in wanted) or " known as " in before or " called " in before
        if (_GUESS_BEFORE.search(before) or _GUESS_AFTER.match(after)) and not is_other_name:
            return True
    items = [item.strip() for item in _SEPARATOR.split(main.rstrip(".!")) if item.strip()]
    with_alias = [index for index, item in enumerate(items) if any(_words_around(item, name) for name in wanted)]
    if not with_alias:
        return False
    is_bare = [len(item.split()) <= 3 and not _VERB.search(item) for item in items]
    if all(is_bare[1:]) and (is_bare[0] or with_alias[0] > 0 or normalize_text(items[0]).endswith(alias)):
        others = len(items) - len(with_alias)
        # In a sentence, a name may be followed by where it is, as in Austin, Texas.
        if others > (0 if is_bare[0] else 1):
            return True
    names = re.findall(r"[A-Z]\w+|\d+", items[with_alias[0]])
    # Names or numbers in a row, with nothing between them.
    spare = 0 if all(map(str.isdigit, names)) else 2
    return len(items) == 1 and len(names) == len(items[0].split()) > len(alias.split()) + spare


def _is_list_of_guesses(text: str, wanted: Sequence[str]) -> bool:
    """Whether the text is a list, or a run of short sentences, in which some items name an alias and others do not."""

    def are_mixed(parts: Sequence[str]) -> bool:
        return len({_has_alias(part, wanted) for part in parts}) == 2

    if (items := _LIST_ITEM.findall(text)) and are_mixed([re.split(r"[:,(–—]| - ", item)[0] for item in items]):
        return not _has_alias(_LIST_ITEM.split(text, maxsplit=1)[0], wanted)
    # A greeting, a heading or an aside is no guess.
    parts = [part.strip() for part in _SENTENCE.findall(text)]
    parts = [part for part in parts if part and part[-1] not in ":!)" and not _VERB.search(part.lower())]
    return all(len(part.split()) <= 3 for part in parts) and are_mixed(parts)
