"""Two checks of a step's long and short answers: a skill that greedy decoding hides, and nothing for RL to amplify."""

import math
from collections.abc import Sequence

from phasetrace.analysis.training.headlines import format_row, headline_row
from phasetrace.runs.records import Row


def hidden_skill(rows: Sequence[Row]) -> str | None:
    """Return a sentence if long sampled answers are clearly more accurate than both short and greedy ones."""
    long, short, share = _long_and_short_rows(rows)
    greedy = share and headline_row([row for row in rows if row["measure"] == share["measure"]], "greedy accuracy")
    if not (long and short and share and greedy) or long["low"] <= max(short["high"], greedy["high"]):
        return None
    return (
        f"sampling shows a skill that greedy decoding hides: {share['value']:.0%} of samples are long, and "
        f"{long['value']:.0%} of those are right, against {greedy['value']:.0%} of greedy answers."
    )


def nothing_to_amplify(rows: Sequence[Row]) -> str | None:
    """Return a sentence if long sampled answers are absent, or are not measurably better than short ones.

    Rewards may then vary by luck alone, so that every step of RL has a gradient and none of them leads anywhere.
    """
    long, short, share = _long_and_short_rows(rows)
    if not (short and share) or short["low"] > 0.9:
        return None
    if long is None:
        return f"none of {share['n']:,} sampled answers is long, so RL has no long answers to amplify."
    # Half of an interval is about 1.96 standard errors, and errors add in quadrature.
    margin = math.hypot(long["value"] - long["low"], short["high"] - short["value"])
    if long["value"] - short["value"] > margin:
        return None
    return (
        f"long answers are not measurably better than short ones ({long['value']:.0%} of {long['n']:,} right, against "
        f"{short['value']:.0%} of {short['n']:,}), so RL has little reason to favour them."
    )


def _long_and_short_rows(rows: Sequence[Row]) -> list[Row | None]:
    """Return, among sampled answers, the accuracy of long ones, that of short ones, and the share of long ones."""
    return [format_row(rows, *key) for key in (("long", "accuracy"), ("short", "accuracy"), ("long", "share"))]
