"""A synthetic language in which each word mostly repeats an earlier one, and a text's first word says how far back."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from phasetrace import Problem, Task

LAGS = (1, 2, 4, 8, 16)
_WORDS = [f"w{index}" for index in range(64)]
# Skewed frequencies over more words than the model is wide: what the paper's toy model needs to compress.
_WEIGHTS = [1 / rank for rank in range(1, len(_WORDS) + 1)]
_TEXT_WORDS, _PROMPT_WORDS, _ECHO_CHANCE, _CHOICES = 32, 6, 0.75, 4


# Runs store the name of a task's class, so these two must keep theirs.
@dataclass(eq=False, kw_only=True)
class Echoes(Task):
    """Texts to train on. In one that starts with `back-4`, most words repeat the word four places before."""

    vocabulary = (*_WORDS, *(f"back-{lag}" for lag in LAGS))

    def draw(self, rng: random.Random) -> Problem:
        lag = rng.choice(LAGS)
        words = _draw_words(rng, lag, _TEXT_WORDS)
        # Test problems are told apart by their prompts, so a prompt needs a few words.
        return Problem(" ".join([f"back-{lag}", *words[:_PROMPT_WORDS]]), long=" ".join(words[_PROMPT_WORDS:]))


@dataclass(eq=False, kw_only=True)
class NextEcho(Echoes):
    """A multiple-choice task: which of four words comes next in a text that repeats the word `lag` places before.

    The wrong choices come from the text too, where it has enough different words.
    """

    lag: int

    def draw(self, rng: random.Random) -> Problem:
        words = _draw_words(rng, self.lag, rng.randrange(max(LAGS), _TEXT_WORDS))
        others = [*rng.sample(words, len(words)), *rng.sample(_WORDS, _CHOICES)]
        choices = list(dict.fromkeys([words[-self.lag], *others]))[:_CHOICES]
        return Problem(" ".join([f"back-{self.lag}", *words]), choices[0], choices=rng.sample(choices, _CHOICES))


def _draw_words(rng: random.Random, lag: int, length: int) -> Sequence[str]:
    words = rng.choices(_WORDS, _WEIGHTS, k=length)
    for index in range(lag, length):
        if rng.random() < _ECHO_CHANCE:
            words[index] = words[index - lag]
    return words
