"""The sentences on where a gain in sampled accuracy came from."""

from typing import Any

from phasetrace.analysis.rollouts import gain
from phasetrace.analysis.rollouts.gain import GainSplit
from phasetrace.console import join_and, plural, rounded
from phasetrace.report.formatting import signed_with_interval, with_interval

_VERDICTS = {
    gain.NO_DIFFERENT: "In accuracy the two are no different, as far as these samples show.",
    gain.WORSE: "The second is worse.",
    gain.FORM: "Most of the gain is form: answers that were right already now count.",
    gain.AMPLIFIED: "The training mostly amplified what was there.",
    gain.SOMETHING_NEW: "The training also found something new: unsolved problems gained more than amplifying gives.",
    gain.CANNOT_TELL: "These samples cannot tell amplifying from finding something new.",
}


def gain_sentences(split: GainSplit) -> list[str]:
    """Return the verdict with the parts of the change, and the counts of problems gained and lost."""
    sentence = _VERDICTS[split.verdict]
    if split.verdict != gain.NO_DIFFERENT:
        parts = [f"form is {_signed(split.form)}"] if split.form else []
        if split.odds_factor and split.common:
            factor = with_interval(split.odds_factor)
            parts += [f"one factor of {factor} on every problem's odds is {_signed(split.common)}"]
        parts += [f"the rest is {_signed(split.rest)}"]
        (total,) = rounded([split.total["value"]], split.total["low"], split.total["high"], signed=True)
        sentence += f" Of {total} on {plural(split.problems, 'problem')}, {join_and(parts)}."
        if split.fewer_cut_off > abs(split.total["value"]) / 2:
            sentence += (
                f" The share that is cut off fell by {split.fewer_cut_off:.3f}, which alone could give much of that."
            )
    counts = [
        _beyond_noise(split.gained, split.gained_by_noise, "gained"),
        _beyond_noise(split.lost, split.lost_by_noise, "lost"),
    ]
    return [sentence, f"Problems {counts[0]}. Problems {counts[1]}."]


def _signed(part: dict[str, Any]) -> str:
    return signed_with_interval(part["value"], part["low"], part["high"])


def _beyond_noise(count: int, noise: dict[str, Any], verb: str) -> str:
    beyond = f"{count - noise['value']:,.0f}" if count > noise["high"] else "none clearly"
    return f"{verb}: {count:,}, where sampling noise alone gives about {noise['value']:,.0f}, so {beyond} beyond it"
