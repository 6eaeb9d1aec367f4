"""Warnings about answers that were cut off: how many, by what, what to do, and the most that accuracy could be."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from phasetrace import keys
from phasetrace.analysis.traces import Point, Trace
from phasetrace.analysis.variant_labels import decoding_label, edit_label
from phasetrace.console import join_and, number, plural
from phasetrace.grading.truncation import BY_CONTEXT, BY_LIMIT, UNKNOWN, Truncation, count_truncations
from phasetrace.runs.storage.manifest import training_of
from phasetrace.runs.storage.results import read_samples
from phasetrace.runs.storage.step_log import Step

_ADVICE = {
    BY_LIMIT: "Raise max_new_tokens to see how they end.",
    BY_CONTEXT: "The context leaves no room for more: shorten the prompts, or use a model with a longer context.",
    UNKNOWN: "Check both the limit on new tokens and the context that they were sampled with.",
}


def truncation_warnings(trace: Trace) -> list[str]:
    """Return a measure's warnings about cut-off answers: one for each variant and set of causes.

    Each gives the figures of the checkpoint that is affected most, and names the others.
    """
    affected: dict[tuple[str, frozenset[str]], list[tuple[Point, Truncation]]] = {}
    for point in _points_expected_to_stop(trace):
        for variant, truncation in _truncations_at(trace, point).items():
            affected.setdefault((variant, frozenset(truncation.causes)), []).append((point, truncation))
    warnings = []
    for (variant, _), points in affected.items():
        point, worst = max(reversed(points), key=lambda pair: pair[1].cut / pair[1].answers)
        sentence = truncation_sentence(variant, worst, _max_new_tokens(trace, point), point.details.get("context"))
        if others := [other.name for other, _ in points if other is not point]:
            sentence += f" As many or fewer were cut off at {join_and(others)}."
        warnings.append(f"{trace.series.measure}, {point.name}: {sentence}")
    return warnings


def truncation_sentence(variant: str, truncation: Truncation, max_new_tokens: int | None, context: int | None) -> str:
    """Return a warning such as `3 of 8 greedy answers were cut off by max_new_tokens (64)`, its effect and advice."""
    counts = {cause: f"{count:,}" for cause, count in truncation.causes.items()}
    accuracy = number(truncation.accuracy)
    if truncation.undecided:
        effect = f"Accuracy is {accuracy}, and could be at most {number(truncation.accuracy_at_most)}."
    else:
        effect = f"Each had given the right answer by then, so accuracy is at most the {accuracy} shown."
    answers, verb = _answers_of(variant, truncation.answers), "was" if truncation.cut == 1 else "were"
    causes = _describe_causes(counts, max_new_tokens, context)
    return f"{truncation.cut:,} of {answers} {verb} cut off{causes}. {effect} {_advice(counts)}"


def cause_and_advice(trace: Trace, point: Point, variant: str) -> str:
    """Return sentences on what cut a variant's answers off and what to do, to follow one that says how many were."""
    if (truncation := _truncations_at(trace, point).get(variant)) is None:
        return ""
    counts = {cause: f"{count:,}" for cause, count in truncation.causes.items()}
    limit = _max_new_tokens(trace, point)
    return f"They were cut{_describe_causes(counts, limit, point.details.get('context'))}. {_advice(counts)}"


def all_cut_reason(causes: Sequence[str], max_new_tokens: int, context: int | None) -> str:
    """Return the note for a training step that has nothing to learn from because all its samples were cut off.

    It holds no counts, so that steps with the same causes have the same note and can be counted together.
    """
    present = dict.fromkeys(sorted(causes), "some")
    return (
        f"every sample was cut off before its EOS{',' if len(present) == 1 else ''}"
        f"{_describe_causes(present, max_new_tokens, context)}. {_advice(present)} "
        "If the model never stops, teach it to with SFT."
    )


def training_truncation_warnings(name: str, steps: Sequence[Step]) -> list[str]:
    """Return a warning about the rollouts that a training learned from, if any of them was cut off."""
    sampling = [step for step in steps if "truncated" in step]
    if not any(step["truncated"] for step in sampling):
        return []
    totals = dict.fromkeys((BY_LIMIT, BY_CONTEXT, UNKNOWN), 0.0)
    for step in sampling:
        if "truncated_by_context" in step:
            totals[BY_CONTEXT] += step["truncated_by_context"]
            totals[BY_LIMIT] += step["truncated"] - step["truncated_by_context"]
        else:
            totals[UNKNOWN] += step["truncated"]
    shares = {cause: _percent(total / len(sampling)) for cause, total in totals.items() if total}
    context = next((int(step["context"]) for step in sampling if "context" in step), None)
    cut = _percent(sum(totals.values()) / len(sampling))
    warning = f"{name}: {cut} of the samples were cut off{_describe_causes(shares, None, context)}."
    if graded := [step for step in sampling if "accuracy_at_most" in step]:
        accuracy, most = (number(fmean(step[key] for step in graded)) for key in ("accuracy", "accuracy_at_most"))
        warning += f" The samples' accuracy over all steps is {accuracy}, and could be at most {most}."
    return [f"{warning} {_advice(shares)}"]


def _answers_of(variant: str, count: int) -> str:
    if variant in (keys.GREEDY, keys.SAMPLED, keys.GIVEN):
        return plural(count, f"{variant} answer")
    return f"{plural(count, 'answer')} ({decoding_label(edit_label(variant))})"


def _truncations_at(trace: Trace, point: Point) -> dict[str, Truncation]:
    """Return the counts of cut-off answers by variant. A measurement that stored none still has them in its samples."""
    if "truncations" in point.details:
        return {variant: Truncation(**counts) for variant, counts in point.details["truncations"].items()}
    if not (point.kind and any(metric == "truncated" and row["value"] for (_, metric), row in point.rows.items())):
        return {}
    samples = (sample for sample in read_samples(point.run, point.key) if {"variant", "correct"} <= sample.keys())
    return count_truncations(samples, _max_new_tokens(trace, point))


def _points_expected_to_stop(trace: Trace) -> list[Point]:
    """Return the points worth a warning. A model trained from scratch has yet to learn to stop, until its last step."""
    model = training_of(trace.run).get("model")
    if not (isinstance(model, Mapping) and "architecture" in model):
        return trace.points
    in_training = [point for point in trace.points if point.entry.sequences is not None]
    return [point for point in trace.points if point.entry.sequences is None or point is in_training[-1]]


def _max_new_tokens(trace: Trace, point: Point) -> int | None:
    settings = trace.series.settings
    sources = (point.details, settings, settings.get("task") or {})
    return next((int(source["max_new_tokens"]) for source in sources if source.get("max_new_tokens")), None)


def _describe_causes(amounts: Mapping[str, str], max_new_tokens: int | None, context: int | None) -> str:
    """Return the words to follow `cut off`. `amounts` says, for each cause, how many answers it cut."""
    names = {
        BY_LIMIT: f"max_new_tokens ({max_new_tokens:,})" if max_new_tokens else "max_new_tokens",
        BY_CONTEXT: f"the model's context of {plural(context, 'token')}" if context else "the model's context",
        UNKNOWN: "a limit that was not recorded",
    }
    present = [cause for cause in names if cause in amounts]
    if len(present) == 1:
        return f" by {names[present[0]]}"
    return ": " + join_and([f"{amounts[cause]} by {names[cause]}" for cause in present])


def _advice(causes: Mapping[str, str]) -> str:
    if BY_LIMIT in causes and BY_CONTEXT in causes:
        return "Raise max_new_tokens for the former; the latter need shorter prompts, or a model with a longer context."
    return " ".join(advice for cause, advice in _ADVICE.items() if cause in causes)


def _percent(share: float) -> str:
    """Return a share as a percentage, with enough digits that it is never rounded to 0% or 100%."""
    return f"{share:.0%}" if 0.01 <= share <= 0.99 or share == 1 else f"{100 * share:.4g}%"
