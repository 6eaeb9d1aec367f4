"""What filtering by correctness does to parity's share of long answers (Tsilivis et al., section 4)."""

GREEDY_THRESHOLD = 1 / 3


def sampled_accuracy(p_long: float) -> float:
    return (1 + p_long) / 2


def next_share(share: float) -> float:
    """The odds double. It is also the chance of going on after a first token that equals the first bit."""
    return 2 * share / (1 + share)


def ideal_shares(p_long: float, rounds: int) -> list[float]:
    shares = [p_long]
    for _ in range(rounds):
        shares.append(next_share(shares[-1]))
    return shares


def rounds_to_switch(p_long: float) -> int:
    """Until greedy decoding turns long. `p_long` must be above 0."""
    rounds = 0
    while p_long <= GREEDY_THRESHOLD:
        p_long, rounds = next_share(p_long), rounds + 1
    return rounds
