"""The sentences and tables about other tools' rollouts: what scored them, and the audit of their reward."""

import re
from collections.abc import Sequence
from typing import Any

from phasetrace.analysis.rollouts.reward_audit import RewardAudit, audit_reward
from phasetrace.analysis.rollouts.scores import by_training
from phasetrace.console import Table, join_and, plural
from phasetrace.report.formatting import shortened, with_interval
from phasetrace.runs.storage.rollouts import Rollouts
from phasetrace.stats.mean_intervals import share_estimate

_LONGEST_EXAMPLE = 90


def scoring_sentences(many: Sequence[Rollouts]) -> list[str]:
    """Return for each training what decided which rollouts are right, and the findings of its reward's audit."""
    sentences = []
    for name, steps in by_training(many).items():
        count, audit = sum(len(rollouts.problem) for rollouts in steps), audit_reward(steps)
        at = f" at {len(steps):,} steps" if len(steps) > 1 else f" of {plural(len(steps[0].keys), 'problem')}"
        scored = (
            f"scored by {steps[0].scored_by}" if steps[0].scored_by else "with neither scores nor reference answers"
        )
        sentences.append(
            " ".join([f"{name}: {plural(count, 'rollout')}{at}, {scored}.", *(_audit(audit) if audit else ())])
        )
    return sentences


def accuracy_sentences(many: Sequence[Rollouts]) -> list[str]:
    """Return a sentence with the accuracy of each training that has rollouts of one step only, and so no curve."""
    lone = {name: steps[0] for name, steps in by_training(many).items() if len(steps) == 1 and steps[0].scored_by}
    values = [f"{with_interval(share_estimate(each.right, each.drawn))} for {name}" for name, each in lone.items()]
    advice = " For the paired change between two, give their files to `phasetrace compare`." if len(lone) > 1 else ""
    return [f"Accuracy, with its 95% interval, is {join_and(values, 8)}.{advice}"] if lone else []


def disagreement_table(many: Sequence[Rollouts]) -> Table:
    """Return examples of the rollouts on which a source's own scores and the grader disagree."""
    lines, trainings = [], by_training(many)
    for name, steps in trainings.items():
        for sample in audit.examples if (audit := audit_reward(steps)) else ():
            texts = [str(sample["answer"]), _with_decimals(sample["given"]), sample["completion"][-_LONGEST_EXAMPLE:]]
            place = f"{name}, {sample['place']}" if len(trainings) > 1 else sample["place"]
            cells = [
                shortened(" ".join(text.split()), size)
                for text, size in zip(texts, (30, 30, _LONGEST_EXAMPLE), strict=True)
            ]
            lines.append([place, "the file" if sample["stored"] else "the grader", *cells])
    return Table(["Disagreement at", "Right only for", "Reference", "Answer found", "The completion's end"], lines)


def _with_decimals(answer: str | None) -> str:
    """Return an answer as the grader spells it. That makes a fraction of 14.036, so its decimals are given too."""
    if parts := re.fullmatch(r"(-?\d{1,15})/([1-9]\d{0,14})", answer or ""):
        return f"{answer} ({int(parts[1]) / int(parts[2]):.8g})"
    return answer or "none"


def _audit(audit: RewardAudit) -> list[str]:
    sentences = []
    if audit.compared:
        which = "all" if audit.compared == audit.total else f"a random {audit.compared:,}"
        subject = f"On {which} of them, {audit.stored_score} and the {audit.grader} grader"
        sentences.append(
            f"{subject} differ {plural(audit.only_stored + audit.only_grader, 'time')}: {audit.only_stored:,} "
            f"right only for the file, and {audit.only_grader:,} only for the grader."
            if audit.only_stored or audit.only_grader
            else f"{subject} agree."
        )
    if audit.with_length:
        sentences.append(f"Within a group, {_direction(audit.with_length)}.")
    if audit.with_length_alike:
        sentences.append(f"Among answers that are equally right, {_direction(audit.with_length_alike)}.")
    return sentences


def _direction(correlation: dict[str, Any]) -> str:
    way = "rises" if correlation["low"] > 0 else "falls" if correlation["high"] < 0 else "does not clearly change"
    return f"reward {way} with length: a correlation of {with_interval(correlation)}"
