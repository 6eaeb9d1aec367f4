"""Short answers in words: whether a completion is one of the aliases, and whether it gives one in a sentence."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

from phasetrace.grading.equivalence import Verdict
from phasetrace.grading.final_answer import own_part

_LEAD_IN = re.compile(r"^\W*(?:the )?(?:final )?answer(?: is\b|:)", re.IGNORECASE)
# Inside a number these carry meaning: 3.5 is not 35, nor -4 the same as 4.
_PUNCTUATION = re.compile(
    r"(?<![a-z])\.(?=\d)|(?<=\d)[/:](?=\d)|(?<!\w)-(?=\.?\d)|(?<=[a-z+])[+#]|(?<=\b[a-z])-$|([\W_])"
)
_MOST_READ = 4000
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


def normalised(text: str) -> str:
    """TriviaQA's rule: lower case, and no punctuation or articles. Accents go too."""
    letters = "".join(one for one in unicodedata.normalize("NFKD", text.casefold()) if not "\u0300" <= one <= "\u036f")
    letters = re.sub(r"(?<=\d),(?=\d{3})", "", letters.replace("−", "-").strip())
    letters = re.sub(r"\b(?:[a-z]\.){2,}(?:[a-z]\b)?", lambda initials: initials[0].replace(".", "") + " ", letters)
    words = _PUNCTUATION.sub(lambda found: " " if found[1] else found[0], letters).split()
    # A last word is no article: hepatitis A.
    return " ".join([*(word for word in words[:-1] if word not in ("a", "an", "the")), *words[-1:]]) or text.strip()


def judge_short(completion: str, aliases: Sequence[object], *, finished: bool = True, question: str = "") -> Verdict:
    """`exact` says that the answer's first line is an alias. It is `correct` too if a sentence asserts one."""
    text, finished = own_part(completion, finished)
    wanted = sorted({normalised(str(alias)) for alias in aliases}, key=len, reverse=True)
    text = _LEAD_IN.sub("", _FINAL.split(text)[-1]).strip()[:_MOST_READ]
    line, ended, _ = text.partition("\n")
    first = normalised(line) if finished or ended else ""
    is_guessing = _is_list_of_guesses(text, wanted)
    if first in wanted and not is_guessing:
        return Verdict(True, first, exact=True)
    opening = re.match(r"\W*(\w+)[,.!;:] (?!(?:or |maybe )?(?:yes|no|true|false)\b)", text, re.IGNORECASE)
    if opening and not is_guessing and (word := opening[1].lower()) in _YES_OR_NO and set(wanted) & set(_YES_OR_NO):
        return Verdict(word in wanted, word, exact=False)
    sentences = [one.strip() for one in _SENTENCE.findall(text) if one.strip()]
    if not finished and sentences and not text.endswith((".", "!", "\n")):
        sentences.pop()
    # `Which did he never win?` is rightly answered with a `never`.
    asserted = None if is_guessing else _asserted(sentences, wanted, bool(_NEGATIVE_QUESTION.search(question)))
    return Verdict(asserted is not None, asserted or first or None, exact=False)


def _asserted(sentences: Sequence[str], wanted: Sequence[str], may_deny: bool) -> str | None:
    """The first mention decides, so that an alias which is denied or one of several guesses earns nothing later."""
    for at, sentence in enumerate(sentences):
        words = f" {normalised(sentence)} "
        alias = next((one for one in wanted if _mentions(sentence, words, one)), None)
        if alias is None:
            continue
        following = sentences[at + 1 : at + 2]
        if any(map(_RETRACTED.match, following)) and not any(
            f" {one} " in f" {normalised(following[0])} " for one in wanted
        ):
            return None
        if _UNSURE.search(sentence) and sum(bool(_UNSURE.search(one)) for one in sentences) > 1:
            return None
        if sentence.endswith("?") and len(sentences) > 1:
            # The question, said again.
            continue
        is_sound = not (_is_denied(sentence, alias, may_deny) or _is_one_of_several(sentence, alias, wanted))
        return alias if is_sound else None
    return None


def _mentions(sentence: str, words: str, alias: str) -> bool:
    if not (found := re.search(rf" {re.escape(alias)}(e?s)? (\w*)", words)) or (found[1] and len(alias) < 4):
        return False
    if alias[-1].isdigit():
        return found[2] not in ("hundred", "thousand", "million", "billion")
    # Short names are also plain words and letters, as US, I and No are.
    as_a_name = rf"(?<=[\w:]\s)\(?{re.escape(alias.upper())}(?![\w+#'-]|\s[a-z])|[\"“]{re.escape(alias)}\.?[\"”]"
    if len(alias) == 2:
        as_a_name += rf"|\b{re.escape(alias.upper())}\b|(?<=[a-z:] ){re.escape(alias.title())}\W*$"
    return len(alias) > 2 or bool(re.search(as_a_name, sentence))


def _around(text: str, alias: str) -> Iterator[tuple[str, str]]:
    """The normalised words before the alias and after it, if the text has it."""
    if found := re.search(rf"(?<= ){re.escape(alias)}(?:e?s)?(?= )", words := f" {normalised(text)} "):
        yield words[: found.start()], words[found.end() :]


def _is_denied(sentence: str, alias: str, may_deny: bool) -> bool:
    clauses = [pair for clause in [*_CLAUSE_END.split(sentence), sentence] for pair in _around(clause, alias)]
    if any(_CORRECTED_AFTER.match(after) for _, after in clauses[-1:]):
        return True
    if may_deny:
        return any(re.search(r"(?:^| )(?:not|\w+n t)(?: be)? $", before) for before, _ in clauses[:1])
    return any(_DENIED_BEFORE.search(before) or _DENIED_AFTER.match(after) for before, after in clauses[:1])


def _is_one_of_several(sentence: str, alias: str, wanted: Sequence[str]) -> bool:
    main = re.sub(r"\([^()]*\)", lambda aside: aside[0] if re.match(r"\((or|maybe)\b", aside[0]) else " ", sentence)
    for before, after in _around(main, alias):
        rest = f"{before}|{after}"
        is_other_name = any(f" {one} " in rest for one in wanted) or " known as " in before or " called " in before
        if (_GUESS_BEFORE.search(before) or _GUESS_AFTER.match(after)) and not is_other_name:
            return True
    items = [one.strip() for one in _SEPARATOR.split(main.rstrip(".!")) if one.strip()]
    own = [at for at, item in enumerate(items) if any(True for one in wanted for _ in _around(item, one))]
    if not own:
        return False
    is_bare = [len(item.split()) <= 3 and not _VERB.search(item) for item in items]
    if all(is_bare[1:]) and (is_bare[0] or own[0] > 0 or normalised(items[0]).endswith(alias)):
        others = len(items) - len(own)
        # In a sentence, a name may be followed by where it is, as in Austin, Texas.
        if others > (0 if is_bare[0] else 1):
            return True
    names = re.findall(r"[A-Z]\w+|\d+", items[own[0]])
    # Names or numbers in a row, with nothing between them.
    spare = 0 if all(map(str.isdigit, names)) else 2
    return len(items) == 1 and len(names) == len(items[0].split()) > len(alias.split()) + spare


def _is_list_of_guesses(text: str, wanted: Sequence[str]) -> bool:
    """Short sentences one after another, or the items of a list, of which some name no alias."""

    def are_mixed(parts: Sequence[str]) -> bool:
        return len({any(f" {one} " in f" {normalised(part)} " for one in wanted) for part in parts}) == 2

    if (items := _LIST_ITEM.findall(text)) and are_mixed([re.split(r"[:,(–—]| - ", item)[0] for item in items]):
        start = _LIST_ITEM.split(text, maxsplit=1)[0]
        return not any(f" {one} " in f" {normalised(start)} " for one in wanted)
    # A greeting, a heading or an aside is no guess.
    parts = [one.strip() for one in _SENTENCE.findall(text)]
    parts = [one for one in parts if one and one[-1] not in ":!)" and not _VERB.search(one.lower())]
    return all(len(one.split()) <= 3 for one in parts) and are_mixed(parts)
