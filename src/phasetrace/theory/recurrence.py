"""How keeping only correct answers raises the share of long answers to parity (Tsilivis et al., section 4).

A long answer works through every step and is right; a short one is a guess, and is right half of the time. `p_long`
is the share of long answers among the pretraining demonstrations.
"""

# Greedy decoding gives long answers once their share is above this.
GREEDY_THRESHOLD = 1 / 3


def sampled_accuracy(p_long: float) -> float:
    """Return the accuracy of sampling from a model that has learned its demonstrations: (1 + p_long) / 2."""
    return (1 + p_long) / 2


def next_share(share: float) -> float:
    """Return the share of long answers after one round of training on correct samples: 2p / (1 + p).

    That doubles their odds. It is also the chance that an answer goes on after a first token equal to the first bit.
    """
    return 2 * share / (1 + share)


def ideal_shares(p_long: float, rounds: int) -> list[float]:
    """Return the share of long answers that theory predicts after 0, 1, ..., `rounds` rounds."""
    shares = [p_long]
    for _ in range(rounds):
        shares.append(next_share(shares[-1]))
    return shares


def rounds_to_switch(p_long: float) -> int:
    """Return how many rounds it takes until greedy decoding gives long answers. `p_long` must be above 0."""
    rounds = 0
    while p_long <= GREEDY_THRESHOLD:
        p_long, rounds = next_share(p_long), rounds + 1
    return rounds
