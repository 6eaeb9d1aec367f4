"""A language in which the context that a word needs is set by the text's first word."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from phasetrace.tasks.problem import Problem
from phasetrace.tasks.task import Task

LAGS = (1, 2, 4, 8, 16)
_WORDS = [f"w{at}" for at in range(64)]
# Skewed frequencies over more words than the model is wide: what the paper's toy model needs to compress.
_WEIGHTS = [1 / rank for rank in range(1, len(_WORDS) + 1)]
_LENGTH, _PROMPT, _ECHOED, _CHOICES = 32, 6, 0.75, 4


@dataclass(eq=False, kw_only=True)
class Echoes(Task):
    """After `back-4`, each word is most often the one four places before it, and otherwise a fresh one."""

    vocabulary = (*_WORDS, *(f"back-{lag}" for lag in LAGS))

    def draw(self, rng: random.Random) -> Problem:
        lag = rng.choice(LAGS)
        words = _text(rng, lag, _LENGTH)
        # Test problems are told apart by their prompts.
        return Problem(" ".join([f"back-{lag}", *words[:_PROMPT]]), long=" ".join(words[_PROMPT:]))


@dataclass(eq=False, kw_only=True)
class NextEcho(Echoes):
    """Which of four words comes next. The wrong ones are from the text too where it has enough."""

    lag: int

    def draw(self, rng: random.Random) -> Problem:
        words = _text(rng, self.lag, rng.randrange(max(LAGS), _LENGTH))
        others = [*rng.sample(words, len(words)), *rng.sample(_WORDS, _CHOICES)]
        choices = list(dict.fromkeys([words[-self.lag], *others]))[:_CHOICES]
        return Problem(" ".join([f"back-{self.lag}", *words]), choices[0], choices=rng.sample(choices, _CHOICES))


def _text(rng: random.Random, lag: int, length: int) -> Sequence[str]:
    words = rng.choices(_WORDS, _WEIGHTS, k=length)
    for at in range(lag, length):
        if rng.random() < _ECHOED:
            words[at] = words[at - lag]
    return words
