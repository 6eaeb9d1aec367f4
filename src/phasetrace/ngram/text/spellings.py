"""Find every sequence of tokens in an index that spells a phrase.

A phrase's first and last token depend on the text beside it, and its white space may differ. So the search does not
tokenize the phrase. It follows its bytes through the vocabulary, and drops each sequence that the corpus lacks.
"""

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

from phasetrace.errors import InputError
from phasetrace.ngram.text.token_bytes import SortedPieces

if TYPE_CHECKING:
    from phasetrace.ngram.index import NgramIndex

MAX_PHRASE_CHARACTERS = 100_000

_SPACES = frozenset(chr(code).encode() for code in range(0x3001) if chr(code).isspace())
_BLANK = ord(" ")

# How many of the phrase's bytes are matched, and the bytes so far of a white-space character that has several.
State = tuple[int, bytes]


def find_spellings(index: "NgramIndex", phrase: str) -> list[tuple[int, ...]]:
    """Return the token sequences that hold a phrase and occur in the corpus. Any white space matches any other.

    Each place in the corpus where the phrase begins is an occurrence of exactly one of them. A sequence is listed
    twice if the phrase begins twice within its first token.
    """
    if len(phrase) > MAX_PHRASE_CHARACTERS:
        raise InputError(f"The phrase has {len(phrase):,} characters, and the limit is {MAX_PHRASE_CHARACTERS:,}.")
    vocabulary = index.token_bytes
    if not (pattern := " ".join(vocabulary.as_indexed(" ".join(phrase.split())).split()).encode()):
        raise InputError("The phrase is empty, or only white space.")

    @cache
    def next_tokens(state: State) -> list[tuple[int, State]]:
        return list(_matching_tokens(vocabulary.whole_tokens, pattern, state))

    first_tokens = _matching_tokens(vocabulary.endings_from(pattern[0]), pattern, (0, b""))
    paths: list[tuple[tuple[int, ...], State]] = [((token,), state) for token, state in first_tokens]
    spellings = []
    while paths:
        counts = index.counts([ids for ids, _ in paths]).tolist()
        paths = [path for path, count in zip(paths, counts, strict=True) if count]
        spellings += [ids for ids, (matched, _) in paths if matched == len(pattern)]
        unfinished = [path for path in paths if path[1][0] < len(pattern)]
        paths = [((*ids, token), after) for ids, state in unfinished for token, after in next_tokens(state)]
    return spellings


def _matching_tokens(pieces: SortedPieces, pattern: bytes, start: State) -> Iterator[tuple[int, State]]:
    """Yield each token that goes on with the pattern from `start`, with the state after it."""
    stack = [(b"", start)]
    while stack:
        prefix, state = stack.pop()
        for byte, after in _next_bytes(pattern, state):
            longer = prefix + bytes([byte])
            if not (positions := pieces.starting_with(longer)):
                continue
            # Once the phrase is complete, the token may go on in any way.
            for position in positions:
                if after[0] < len(pattern) and pieces.texts[position] != longer:
                    stack.append((longer, after))
                    break
                yield pieces.tokens[position], after


def _next_bytes(pattern: bytes, state: State) -> Iterator[tuple[int, State]]:
    """Yield each byte that may come next, with the state after it."""
    matched, begun = state
    needs_space = pattern[matched] == _BLANK
    if not begun and not needs_space:
        yield pattern[matched], (matched + 1, b"")
    if needs_space or (matched and pattern[matched - 1] == _BLANK):
        for longer in _space_continuations(begun):
            yield longer[-1], (matched + needs_space, b"") if longer in _SPACES else (matched, longer)


@cache
def _space_continuations(begun: bytes) -> list[bytes]:
    return sorted({space[: len(begun) + 1] for space in _SPACES if space.startswith(begun)})
