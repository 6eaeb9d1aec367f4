"""A synthetic language in which each word mostly repeats an earlier one, and a text's first word says how far back."""

import random
from dataclasses import dataclass
from itertools import accumulate

from phasetrace import Problem, Task

LAGS = (1, 2, 4, 8, 16)
_WORDS = [f"w{index}" for index in range(512)]
# Skewed frequencies over more words than the model is wide: what the paper's toy model needs to compress.
# They fall so steeply that the rarest words are still being learned when the training ends.
_CUMULATIVE_WEIGHTS = list(accumulate(rank**-1.5 for rank in range(1, len(_WORDS) + 1)))
_TEXT_WORDS, _PROMPT_WORDS, _ECHO_CHANCE, _CHOICES = 32, 6, 0.75, 16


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
    """A multiple-choice task: which of 16 words comes next in a text that repeats the word `lag` places before.

    That word and the wrong choices are drawn evenly from the vocabulary, so most are rare. Common ones would be easy
    for every model, and leave no room for one to be better.
    """

    lag: int

    def draw(self, rng: random.Random) -> Problem:
        words = _draw_words(rng, self.lag, rng.randrange(max(LAGS), _TEXT_WORDS))
        choices = rng.sample(_WORDS, _CHOICES)
        words[-self.lag] = answer = rng.choice(choices)
        return Problem(" ".join([f"back-{self.lag}", *words]), answer, choices=choices)


def _draw_words(rng: random.Random, lag: int, length: int) -> list[str]:
    words = rng.choices(_WORDS, cum_weights=_CUMULATIVE_WEIGHTS, k=length)
    for index in range(lag, length):
        if rng.random() < _ECHO_CHANCE:
            words[index] = words[index - lag]
    return words
