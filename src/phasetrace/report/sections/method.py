"""The paragraphs that say how each measure of a run was taken and on what data, in the words that a paper needs."""

from collections.abc import Sequence
from typing import Any

from phasetrace import keys
from phasetrace.analysis.behaviour_curves import uses_current_method
from phasetrace.analysis.traces import Trace
from phasetrace.analysis.training.seed_groups import SeedGroup
from phasetrace.console import join_and, plural
from phasetrace.report.change.movement import reference_names
from phasetrace.report.sections.training import OBJECTIVE_NAMES
from phasetrace.runs.records import SAVED_FEATURES, Row
from phasetrace.runs.run import Run
from phasetrace.runs.storage.manifest import read_manifest
from phasetrace.runs.storage.rollouts import Rollouts

_POOLING = {
    "last": "at each text's last token",
    "mean": "averaged over each text's tokens",
    "tokens": "at every token of each text",
}
_RANKME = {
    "default": "the normalised eigenvalues, with no cap and no epsilon",
    "authors": "the top 2,048 eigenvalues, with 1e-7 added to each share",
    "reptrix": "the top 2,048 eigenvalues, with 1e-7 added to each share",
    "garrido": "the normalised singular values of the uncentred features",
}
_SITES = {
    keys.LAST: "the input of the output head",
    keys.LAST_PRENORM: "the last block's output, before the final norm",
}
_PAIRED = "Intervals are at 95% over the choice of {}, and a change's is paired."


def method_sentences(trace: Trace) -> list[str]:
    """Return sentences on a measure's data and formulas."""
    return _METHODS[trace.kind](trace, trace.series.settings, trace.points[-1].details)


def software_sentences(run: Run) -> list[str]:
    """Return a sentence with the versions of the libraries that a run's commands used, if it records any."""
    commands = read_manifest(run)["commands"]
    versions = [f"{name} {version}" for command in commands for name, version in command["versions"].items()]
    return [f"Measured with {', '.join(dict.fromkeys(versions))}."] if versions else []


def training_method(group: SeedGroup) -> list[str]:
    """Return what a group of seeds was trained with. Its table of settings has the rest."""
    objective = group.first.record.get("objective") or {}
    if not (name := objective.get("name")):
        return ["The training ran in another program, which reported its steps and its log."]
    task = objective.get("task") or {}
    data = objective.get("source") or (f"the task {task['name']}" if "name" in task else "rows given in Python")
    seeds = [str(member.seeds[0]) for member in group.members]
    return [
        f"It was trained by {OBJECTIVE_NAMES.get(name, name)} on {data}, with AdamW and the "
        f"{'seeds' if seeds[1:] else 'seed'} {join_and(seeds, 12)}."
    ]


def imported_method(rows: Sequence[Row], rollouts: Sequence[Rollouts]) -> list[str]:
    """Return where a run's imported values come from, and how any rollouts among them were scored."""
    if not rows:
        return []
    sentences = [
        f"The values are read from {join_and(list(dict.fromkeys(row['source'] for row in rows)), 12)}.",
        "A logged value is given as its tool wrote it.",
    ]
    sampled = {each.source for each in rollouts}
    if any(row["low"] is not None and row["source"] not in sampled for row in rows):
        sentences.append("Its interval is 1.96 of that tool's standard errors.")
    if scorers := list(dict.fromkeys(each.scored_by for each in rollouts if each.scored_by)):
        sentences += [
            f"Rollouts count as right by {join_and(scorers)}.",
            "pass@k is the mean over problems of 1 − C(n − c, k) / C(n, k), for c right answers among n.",
            _PAIRED.format("problems"),
            "A gain is split by fitting one factor on every problem's odds, by conditional likelihood.",
        ]
    return sentences


def _geometry(trace: Trace, settings: Any, details: Any) -> list[str]:
    last, devices = trace.points[-1], join_and(sorted({point.details["device"] for point in trace.points}))
    if settings["probe"] == SAVED_FEATURES:
        sentences = [f"The features are {settings['texts']:,} rows that another program saved for each checkpoint."]
    else:
        sentences = [
            f"The probe is {_probe(settings, details)}, with no EOS or chat template added.",
            f"The feature is {_SITES.get(last.headline, f'the hidden state at {last.headline}')}, "
            f"{_POOLING[settings['pooling']]}, computed in {settings['dtype']} on {devices}.",
        ]
    sentences += [
        "The covariance is centred, divided by the sample count, and in float64.",
        f"RankMe is exp of the entropy of {_RANKME[settings['convention']]}.",
    ]
    if windows := sorted({"{} to {}".format(*point.alpha_window) for point in trace.points if point.alpha_window}):
        sentences.append(
            f"Alpha-ReQ is the slope of ln λ on -ln rank over ranks {join_and(windows)}, each squared residual "
            "weighted by 1/rank."
        )
    outcomes = (pair for point in trace.points for pair in point.details.get("shortcuts", {}).items())
    unused = {shortcut: outcome for shortcut, outcome in outcomes if outcome != "used"}
    return sentences + [f"It ran without {shortcut}, since {why.rstrip('.')}." for shortcut, why in unused.items()]


def _accuracy(trace: Trace, settings: Any, details: Any) -> list[str]:
    sentences = _task(trace, settings, details)
    if temperatures := [f"{value:g}" for value in settings["temperatures"] if value and not _has_choices(trace)]:
        sentences.append(
            f"Each problem has {plural(settings['samples'], 'sample')} at temperature {join_and(temperatures)}, from "
            f"the whole distribution, with the seed {settings['seed']}."
        )
        if settings["samples"] > 1:
            sentences.append("pass@k is the mean of 1 − C(n − c, k) / C(n, k), for c right answers among n.")
    if "index" in details:
        sentences.append(f"A problem is in the corpus {details['index']} if a passage has most of its words in order.")
    return [*sentences, _PAIRED.format("problems")]


def _forecast(trace: Trace, settings: Any, details: Any) -> list[str]:
    return [
        *_accuracy(trace, settings, details),
        "The forecast is phasetrace's own. It rests on the share of groups that have both right and wrong answers, "
        "and for long and short answers on the recurrence of Tsilivis et al. (arXiv:2510.11495).",
    ]


def _edit(trace: Trace, settings: Any, details: Any) -> list[str]:
    site = _SITES.get(settings["layer"], f"the output of block {settings['layer']}")
    edit = (
        "A state h becomes μ + UUᵀ(h − μ) to keep the directions U, and h − UUᵀ(h − μ) to remove them."
        if trace.kind == "ablation"
        else "A state's part in the top directions, or in the others, is rescaled about μ or given white noise."
    )
    return [
        *_task(trace, settings, details),
        f"At {site}, the mean μ and the principal directions are those of {_probe(settings, details)}.",
        f"{edit} A control is the mean over {plural(settings['controls'], 'random subspace')}.",
        _PAIRED.format("problems"),
    ]


def _loss(trace: Trace, settings: Any, details: Any) -> list[str]:
    sentences = [
        f"The loss is in nats a scored token, on {plural(settings['rows'], 'example')} {_source(details, 'data')}, "
        f"cut at {settings['max_tokens']:,} tokens."
    ]
    if (keys.HELD_OUT, "margin") in trace.row_keys:
        sentences.append("The margin is the mean of log p(chosen) − log p(rejected).")
    return [*sentences, _PAIRED.format("examples")]


def _win_rate(trace: Trace, settings: Any, details: Any) -> list[str]:
    return [
        f"Greedy answers to {plural(settings['problems'], 'prompt')} {_source(details, 'data')} are compared with "
        f"those of {details['against']}.",
        f"The judge is {settings['judge']['model']}, which sees each pair in both orders. A tie counts as half a win.",
        "Intervals are at 95% over the choice of prompts.",
    ]


def _alignment(trace: Trace, settings: Any, details: Any) -> list[str]:
    rule = "with their lengths held fixed and zero probabilities ranked last" if uses_current_method(trace) else "as is"
    return [
        f"On {settings['rows']:,} {details['items']} {_source(details, 'data')}, the model's summed log-probability "
        f"of each answer is set against that of the ∞-gram of {details['index']} (Liu et al., arXiv:2401.17377).",
        f"Their Spearman correlation is taken {rule}. Intervals are from 1,000 bootstrap resamples of the rows.",
    ]


def _copying(trace: Trace, settings: Any, details: Any) -> list[str]:
    return [
        f"The corpus is {details['index']}, and the held-out texts are {_source(details, 'data')}.",
        f"A text is recited if its first {settings['prefix_tokens']} tokens lead greedily to its next "
        f"{settings['continuation_tokens']}.",
        f"A token is copied if it lies in a span of {settings['span_tokens']} or more that the corpus holds.",
        "Intervals are at 95% over the choice of texts.",
    ]


def _change(trace: Trace, settings: Any, details: Any) -> list[str]:
    reference = "the one before it" if settings["against"] == "previous" else reference_names(trace)[trace.points[-1]]
    return [
        f"Each checkpoint is compared with {reference}, on {_probe(settings, details)}.",
        "CKA is linear and debiased (Nguyen et al., arXiv:2010.15327). Neighbours are each text's 10 nearest by the "
        "cosine of centred features. The KL is that of the next token, from the reference, in nats.",
        "A weight's change is ‖ΔW‖ / ‖W‖, and an update's rank is ‖ΔW‖² over its largest squared singular value.",
    ]


def _users_own(trace: Trace, settings: Any, details: Any) -> list[str]:
    metrics = list(dict.fromkeys(metric for _, metric in trace.row_keys))
    return [f"This measure is not phasetrace's: its own code gives {join_and(metrics)}, with any intervals."]


_METHODS = {
    "geometry": _geometry,
    "accuracy": _accuracy,
    "forecast": _forecast,
    "ablation": _edit,
    "intervention": _edit,
    "loss": _loss,
    "win rate": _win_rate,
    "alignment": _alignment,
    "copying": _copying,
    "change": _change,
    None: _users_own,
}


def _task(trace: Trace, settings: Any, details: Any) -> list[str]:
    """Return which problems were asked, in what prompt, and how an answer was scored."""
    task = settings["task"] if isinstance(settings["task"], dict) else {"name": settings["task"]}
    # A user's task records its own attributes, whose names mean nothing here.
    asks = task if {"kind", "grader", "shots"} <= task.keys() else {}
    sizes = [f"{task[unit]} {unit}" for unit in ("bits", "digits") if unit in task]
    origin = f" {_source(details, 'data')}" if asks or details.get("data") else ""
    sentence = f"The task is {' of '.join([task['name'], *sizes])}, with {plural(settings['problems'], 'problem')}"
    if "chat" in details:
        origin += f", asked in {'the chat template' if details['chat'] else 'plain text'}"
    sentence += f"{origin}, after {plural(asks['shots'], 'solved example')}." if asks.get("shots") else f"{origin}."
    if _has_choices(trace):
        return [
            sentence,
            "The answer is the choice with the highest summed log-probability, and ties share the credit.",
        ]
    limit = f"{settings['max_new_tokens']:,} tokens" if settings["max_new_tokens"] else "the task's usual length"
    grader = f"version {asks['grader']} of phasetrace's {asks['kind']} grader" if asks else "the task's rule"
    return [sentence, f"Answers of up to {limit} are graded by {grader}."]


def _has_choices(trace: Trace) -> bool:
    task = trace.series.settings["task"]
    return (keys.CHOICES, "accuracy") in trace.row_keys or (
        isinstance(task, dict) and task.get("kind") == "multiple-choice"
    )


def _probe(settings: Any, details: Any) -> str:
    items = "rows of token ids" if settings.get("token_ids") else "texts"
    return f"{settings['texts']:,} {items} {_source(details, 'probe')}, cut at {settings['max_tokens']} tokens"


def _source(details: Any, name: str) -> str:
    return f"from {details[name]}" if details.get(name) else "from a source that this run does not name"
