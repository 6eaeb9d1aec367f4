"""Checks of a run's checkpoints and measurements. Each warning is something to know before trusting its numbers."""

from collections import Counter
from collections.abc import Iterable, Sequence

from phasetrace import keys
from phasetrace.analysis.collapse import collapse_warnings
from phasetrace.analysis.shared_probe_size import common_text_count
from phasetrace.analysis.traces import Point, Trace, read_traces
from phasetrace.analysis.training.seed_groups import Study
from phasetrace.analysis.truncation_warnings import training_truncation_warnings, truncation_warnings
from phasetrace.console import join_and, plural
from phasetrace.runs.checkpoint_labels import short_names
from phasetrace.runs.duplicate_weights import Copies, copies_in
from phasetrace.runs.earlier_curves import earlier_rows
from phasetrace.runs.records import Entry
from phasetrace.runs.run import Run, every_series, read_measurements
from phasetrace.runs.storage.manifest import read_entries

# RankMe has not converged if the second half of the texts raises it by more than this share.
_MOST_GROWTH = 0.05
_LEAST_R2 = 0.9
_MOST_NAMED = 3
# The settings that must be equal for the levels of two geometries to be compared.
_LEVEL_SETTINGS = ("probe", "max_tokens", "pooling", "final_norm", "convention", "alpha_window", "dtype", "method")


def run_warnings(run: Run) -> list[str]:
    """Return the warnings about a run's checkpoints, and about its geometry under the latest settings."""
    of_geometry = [text for trace in read_traces([run]) if not trace.superseded for text in geometry_warnings(trace)]
    return list(dict.fromkeys([*checkpoint_warnings(run), *of_geometry]))


def checkpoint_warnings(run: Run) -> list[str]:
    """Return the warnings about a run's checkpoints: those that failed, repeat others, or have been replaced."""
    warnings = weight_warnings(read_entries(run), copies_in(run))
    if earlier_rows(run):
        warnings.append(
            "The run also keeps the curves of weights that have been replaced, or were tokenised otherwise. "
            "`export --all-series` gives them."
        )
    return warnings


def weight_warnings(entries: Sequence[Entry], copies: Copies) -> list[str]:
    """Return warnings for the checkpoints that failed, that have another's weights, or whose files have notes."""
    names = short_names([entry.checkpoint for entry in entries])

    def describe_copy(address: str, original: str) -> str:
        likeness = "The same weights as"
        if address in copies.partial | copies.resaved:
            likeness = "Some of the same weight files as" if address in copies.partial else "The very same spectrum as"
        return f"{likeness} {names[original]}. As a stale copy, it is left out of phases, changes and correlations."

    named = [(names[entry.checkpoint.address], entry) for entry in entries]
    warnings = merge_notes((name, f"Failed. {entry.error}") for name, entry in named if entry.error)
    warnings += merge_notes((names[copy], describe_copy(copy, original)) for copy, original in copies.stale.items())
    if pairs := [f"{names[original]} and {names[copy]}" for copy, original in copies.unchanged.items()]:
        warnings.append(f"{join_and(pairs, 3)} have the same weights, at least below the output head.")
    return warnings + merge_notes(
        (name, note) for name, entry in named if entry.weights for note in entry.weights.notes
    )


def geometry_warnings(trace: Trace) -> list[str]:
    """Return the warnings about a geometry: dominant texts, low precision, poor fits, too few texts and the like."""
    points = trace.points
    warnings = merge_notes(((point.name, note) for point in points for note in point.notes), len(points))
    warnings += collapse_warnings(trace) + _dominant_text_warnings(points)
    if trace.series.settings["dtype"] in ("float16", "bfloat16"):
        warnings.append(f"The model ran in {trace.series.settings['dtype']}, which can move RankMe by a few percent.")
    if others := [point.name for point in points if point.details["token_ids"] != points[0].details["token_ids"]]:
        warnings.append(
            f"The probe is tokenised differently at {join_and(others)} than at {points[0].name}, so no phase or "
            "verdict spans the two."
        )
    if len({point.alpha_window for point in points} - {None}) > 1:
        warnings.append(
            "Alpha was fitted over different ranks at different checkpoints, so no phase or verdict rests on it there. "
            "Set the ranks with --alpha-window."
        )
    if poor := [point.name for point in points if (fit := point.headline_details["fit"]) and fit["r2"] < _LEAST_R2]:
        warnings.append(
            f"A power law fits poorly (R² under {_LEAST_R2}) at {join_and(poor)}, so alpha says little there."
        )
    if growth := {point.name: gain for point in points if (gain := _gain_of_last_doubling(point)) > _MOST_GROWTH}:
        where = "" if len(growth) == len(points) else f" at {join_and(list(growth))}"
        warnings.append(
            f"RankMe has not converged in the number of texts{where}: the last doubling added up to "
            f"{max(growth.values()):.0%}. Compare it only with values from as many texts."
        )
    return warnings


def overlay_warnings(traces: Sequence[Trace]) -> list[str]:
    """Return the warnings about geometries that share a chart although their settings differ."""
    differing = [
        name for name in _LEVEL_SETTINGS if len({str(trace.series.settings.get(name)) for trace in traces}) > 1
    ]
    warnings = []
    if count := common_text_count(traces):
        differing.remove("probe")
        warnings.append(
            f"The probes differ in size, so RankMe and alpha are drawn at {count:,} texts. That holds if their "
            "texts are of one kind. The report's tables give each probe's value over all its texts."
        )
    if differing:
        warnings.append(f"The curves differ in {join_and(differing, 9)}, so compare their shapes and not their levels.")
    return warnings


def behaviour_warnings(trace: Trace) -> list[str]:
    """Return the warnings about a measure other than geometry: missing checkpoints, its own notes, cut-off answers."""
    measure, notes = trace.series.measure, dict[str, list[str]]()
    current = {point.checkpoint.address for point in trace.measured}
    every = [series for series in every_series(trace.run) if series.measure == measure]
    addresses = dict.fromkeys(
        entry.checkpoint.address for series in every for entry, *_ in read_measurements(trace.run, series)
    )
    if trace.kind == "change":
        # A change from the previous checkpoint has no row at the first.
        current |= {point.details["reference"] for point in trace.measured}
    if left_out := [address for address in addresses if address not in current]:
        notes["It has scores under earlier settings only, and so is left out. Evaluate it with the new ones."] = (
            left_out
        )
    for point in trace.points:
        for note in point.notes:
            notes.setdefault(note, []).append(point.name)
    warnings = [f"{measure}, {first}{' and others' if rest else ''}: {note}" for note, (first, *rest) in notes.items()]
    return warnings + truncation_warnings(trace)


def study_warnings(study: Study) -> list[str]:
    """Return the warnings about a study's trainings: idle steps, cut-off samples, lost parents, unequal settings."""
    warnings = []
    for training in study.trainings:
        name = training.name
        if notes := Counter(step["note"] for step in training.steps if "note" in step):
            reason = notes.most_common(1)[0][0]
            counts = f"{notes.total():,} of {plural(len(training.steps), 'step')}"
            warnings.append(f"{name}: {counts} had nothing to learn from, most often because {reason}")
        warnings += training_truncation_warnings(name, training.steps)
        warnings += training.signs
        if training.start.get("run") and training.parent is None:
            warnings.append(f"{name}: its parent {training.start['run']} is gone or replaced. Name it to draw it too.")
    for group in study.groups:
        if len({tuple(member.measured_steps) for member in group.members}) > 1:
            warnings.append(f"{group.name}: only the steps that every seed has measured are drawn.")
    measures = {series.curve: series.measure for training in study.trainings for series in training.series}
    if differing := [measure for measure, count in Counter(measures.values()).items() if count > 1]:
        names = join_and(sorted(differing))
        warnings.append(f"{study.subject}: the runs differ in their settings for {names}, so each has its own panel.")
    return warnings


def merge_notes(notes: Iterable[tuple[str, str]], total: int | None = None) -> list[str]:
    """Turn pairs of a name and a note into one line for each note, which starts with the names that it applies to.

    The names are left out of a note that applies to all `total` of them.
    """
    by_note: dict[str, list[str]] = {}
    for name, note in notes:
        by_note.setdefault(note, []).append(name)
    return [note if len(names) == total else f"{join_and(names)}: {note}" for note, names in by_note.items()]


def _gain_of_last_doubling(point: Point) -> float:
    """Return the relative change in RankMe from half of the texts to all of them, or 0 if that is not known."""
    rows = point.rows_by_text_count("rankme")
    return point.rankme / rows[max(rows)]["value"] - 1 if rows else 0.0


def _dominant_text_warnings(points: list[Point]) -> list[str]:
    dominated = [point for point in points if point.headline_details["dominant"]]
    dominated.sort(key=lambda point: -point.headline_details["dominant_share"])
    warnings = []
    for point in dominated[:_MOST_NAMED]:
        details, without = point.headline_details, point.value(keys.without_dominant("rankme"))
        places, count = join_and([text["place"] for text in details["dominant"]], 5), details["dominant_count"]
        subject = f"the text at {places} holds" if count == 1 else f"{count} texts (at {places}) hold"
        warnings.append(
            f"{point.name}: {subject} {details['dominant_share']:.1%} of the variance. Without "
            f"{'it' if count == 1 else 'them'} RankMe is {point.rankme_text(without)}, not {point.rankme_text()}."
        )
    if rest := len(dominated[_MOST_NAMED:]):
        warnings.append(f"A few texts dominate the spectrum at {plural(rest, 'more checkpoint')}; see the report.")
    return warnings
