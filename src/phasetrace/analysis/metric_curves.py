"""Finds the curves that a user means by a name such as `rankme`, `loss` or `gsm8k/greedy/accuracy`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from phasetrace import keys
from phasetrace.analysis.behaviour_curves import MEM, Curve, leading_curves
from phasetrace.analysis.imported_scores import ImportedCurve, imported_in, leading_scores, score_title
from phasetrace.analysis.rollouts.run_warnings import in_order_of_interest
from phasetrace.analysis.rollouts.warning_signs import role_of
from phasetrace.analysis.shared_probe_size import common_text_count, row_at_text_count
from phasetrace.analysis.traces import Point, Stage, Trace, read_behaviour, read_traces, run_names
from phasetrace.analysis.training.losses import EVALUATION_LOSS, POLICY_GRADIENTS
from phasetrace.analysis.warnings import overlay_warnings
from phasetrace.console import join_and
from phasetrace.errors import InputError, warn
from phasetrace.runs.records import Row, digest
from phasetrace.runs.run import Run, outdated_warnings
from phasetrace.runs.storage.manifest import training_of
from phasetrace.runs.storage.scores import read_training_logs
from phasetrace.runs.storage.step_log import AXES

TRAINING = "training"
_MOST_BY_DEFAULT = 6
_COUNTS = ("step", "tokens")


@dataclass(frozen=True, eq=False)
class MetricCurve:
    """One measure, variant and metric of one run.

    Attributes:
        is_leading: Whether it sums its measure up, and so is what the measure's name alone stands for.
        stages: The run's stages, which say where each started.
        trace: The trace that it is from. A logged or an imported curve has none, and has `logged` rows instead.
        text_count: For a geometry beside others of more or fewer texts, the number that they share.
    """

    run: Run
    measure: str
    variant: str
    metric: str
    is_leading: bool
    stages: Sequence[Stage]
    trace: Trace | None = None
    logged: Sequence[Row] = ()
    text_count: int | None = None

    def row(self, point: Point) -> Row | None:
        """Return a measured curve's row at one checkpoint, if it has one."""
        if self.text_count:
            return row_at_text_count(point, self.metric, self.text_count)
        return point.row(self.metric, self.variant)

    @property
    def is_main_variant(self) -> bool:
        """Whether a name that gives no variant means it. Inner layers and breakdowns must be asked for."""
        if self.trace is None or self.trace.kind is None:
            return True
        last = self.trace.points[-1]
        if self.trace.kind == "geometry":
            return self.variant == last.headline
        if self.trace.kind == "change":
            return self.variant in (keys.ALL, keys.LAST, last.details["layers"][-1])
        if self.trace.kind == "alignment" and self.metric == MEM[1]:
            return self.variant == MEM[0]
        return not keys.is_breakdown(self.variant)


def choose_curves(runs: Sequence[Run], names: Sequence[str]) -> list[list[MetricCurve]]:
    """Return for each name the curves of these runs that it means, and warn where they cannot be compared.

    With no names, each of the first few leading metrics gets a list of its own.
    """
    behaviour = read_behaviour(runs)
    every = {run: list(_curves_of(run, behaviour)) for run in runs}
    for text in dict.fromkeys(text for run in runs for text in outdated_warnings(run)):
        warn(text)
    groups = [_named(name, every) for name in dict.fromkeys(names)] if names else _leading(every)
    return [_comparable(curves, behaviour) for curves in groups]


def _curves_of(run: Run, behaviour: Sequence[Trace]) -> Iterator[MetricCurve]:
    geometry = [trace for trace in read_traces([run]) if not trace.superseded]
    traces = [*geometry, *(trace for trace in behaviour if trace.run is run)]
    for trace in traces:
        leading = _leading_keys(trace)
        for key in trace.row_keys:
            yield MetricCurve(run, trace.series.measure, *key, key in leading, trace.stages, trace)
    logs: dict[tuple[str, str, str], list[Row]] = {}
    if training := training_of(run):
        has_loss = (training.get("objective") or {}).get("name") not in POLICY_GRADIENTS
        for step in run.steps():
            place = {"stage": training["stage"], **{name: step.get(name) for name in _COUNTS}}
            for metric, value in step.items():
                if metric not in AXES and isinstance(value, int | float) and (has_loss or metric != "loss"):
                    logs.setdefault((TRAINING, "train", metric), []).append(place | {"value": value})
    elif traces and read_training_logs(run):
        for stage, row in traces[0].training_logs:
            logs.setdefault((TRAINING, "train", row["metric"]), []).append(
                row | ({"stage": stage.name} if stage else {})
            )
    imported = imported_in(run).current
    leading_titles = set(map(score_title, leading_scores(imported)))
    for row in imported:
        # Rollouts have their file's name as their task too, which would keep two files off one panel.
        variant = keys.ALL if row["run"].rpartition("/")[2] == row["variant"] else row["variant"]
        logs.setdefault((keys.IMPORTED, variant, row["metric"]), []).append(row)
    for (measure, variant, metric), rows in logs.items():
        is_leading = score_title(rows[0]) in leading_titles if measure == keys.IMPORTED else metric == "loss"
        yield MetricCurve(run, measure, variant, metric, is_leading, traces[0].stages if traces else (), logged=rows)


def _leading_keys(trace: Trace) -> list[tuple[str, str]]:
    if trace.kind == "geometry":
        return [(trace.points[-1].headline, metric) for metric in ("rankme", "alpha")]
    if trace.kind == "alignment":
        return [MEM]
    if trace.kind == "change":
        return [(trace.points[-1].details["layers"][-1], "cka"), (keys.LAST, "kl")]
    if trace.kind in ("ablation", "intervention"):
        return [key for key in trace.row_keys if key[1] == "accuracy"]
    return [(curve.variant, curve.metric) for curve in leading_curves(trace)]


def _named(name: str, every: dict[Run, list[MetricCurve]]) -> list[MetricCurve]:
    found = {run: _matches(name.strip().lower(), curves) for run, curves in every.items()}
    if not any(found.values()):
        curves = [curve for curves in every.values() for curve in curves if curve.is_main_variant]
        curves = [curve for curve in curves if curve.is_leading or not curve.metric.rpartition("@")[2].isdigit()]
        known = dict.fromkeys(curve.metric for curve in sorted(curves, key=lambda curve: not curve.is_leading))
        raise InputError(f"There is no metric {name!r:.60}. There are: {join_and(list(known), 24) or 'none yet'}.")
    if lacking := [label for run, label in run_names(list(every)).items() if not found[run]]:
        warn(f"There is no {name} in {join_and(lacking)}.")
    return [curve for curves in found.values() for curve in curves]


def _matches(name: str, curves: list[MetricCurve]) -> list[MetricCurve]:
    """Return the curves that fit a name best. What was measured goes before what a training logged by that name."""

    def spellings(curve: MetricCurve) -> list[list[str]]:
        measure, variant, metric = curve.measure, curve.variant, curve.metric
        short = "loss" if EVALUATION_LOSS.fullmatch(metric) else metric.rpartition("/")[2]
        return [
            [f"{measure}/{variant}/{metric}", f"{variant}/{metric}"],
            [metric, f"{measure}/{metric}"] if curve.is_main_variant and measure != TRAINING else [],
            [f"{measure}/{metric}", metric, short] if measure == TRAINING else [],
            [measure, variant, f"{measure}/{variant}"] if curve.is_leading else [],
            [metric, short] if curve.is_main_variant else [metric],
            [role, role.removeprefix("held-out ")] if (role := role_of(metric)) and not curve.trace else [],
        ]

    closeness = {
        curve: next((rank for rank, texts in enumerate(spellings(curve)) if name in map(str.lower, texts)), None)
        for curve in curves
    }
    best = min((rank for rank in closeness.values() if rank is not None), default=-1)
    return [curve for curve, rank in closeness.items() if rank == best]


def _leading(every: dict[Run, list[MetricCurve]]) -> list[list[MetricCurve]]:
    groups: dict[tuple[str, str, str], list[MetricCurve]] = {}
    for curves in every.values():
        leading = [curve for curve in curves if curve.is_leading]
        for curve in [curve for curve in leading if curve.measure != TRAINING] or leading:
            groups.setdefault((curve.measure, curve.variant, curve.metric), []).append(curve)
    if not groups:
        raise InputError("Nothing has been measured or imported yet.")
    chosen = [curves for curves in groups.values() if curves[0].trace]
    logs = {
        ImportedCurve("", curves[0].variant, curves[0].metric, list(curves[0].logged)): curves
        for curves in groups.values()
        if not curves[0].trace
    }
    imported = [logs[curve] for curve in in_order_of_interest(list(logs))]
    # A value that never moves is not worth a panel, if others do.
    imported.sort(key=lambda curves: len({row["value"] for curve in curves for row in curve.logged}) == 1)
    if len(imported) > _MOST_BY_DEFAULT:
        warn(f"These are only {_MOST_BY_DEFAULT} of {len(imported):,} imported metrics. Choose with --metric.")
    return chosen + imported[:_MOST_BY_DEFAULT]


def _comparable(curves: list[MetricCurve], behaviour: Sequence[Trace]) -> list[MetricCurve]:
    """Return the curves at a shared number of texts, and losses by the byte if their tokenizers differ."""
    traces = list(dict.fromkeys(curve.trace for curve in curves if curve.trace))
    geometry = [trace for trace in traces if trace.kind == "geometry"]
    for text in overlay_warnings(geometry):
        warn(text)
    if stale := [point.name for trace in traces for point in trace.measured if point.stale]:
        warn(f"Left out as stale copies of other checkpoints: {join_and(list(dict.fromkeys(stale)))}.")
    examples: dict[str, set[str]] = {}
    for trace in (trace for trace in traces if trace.kind != "geometry"):
        about = [trace.series.settings.get(name) for name in ("task", "problems", "data")]
        examples.setdefault(trace.series.measure, set()).add(digest(about))
    if differing := [measure for measure, digests in examples.items() if len(digests) > 1]:
        warn(f"The runs measured {join_and(differing)} on different examples, so their levels cannot be compared.")
    count, adjusted = common_text_count(geometry), []
    for curve in curves:
        if curve.trace in geometry and curve.is_main_variant and curve.metric in ("rankme", "alpha"):
            adjusted.append(replace(curve, text_count=count))
        elif curve.trace and Curve(curve.trace, curve.variant, curve.metric).is_loss:
            by_byte = any(each.metric == "bits_per_byte" for each in leading_curves(curve.trace, behaviour))
            adjusted.append(replace(curve, metric="bits_per_byte") if by_byte else curve)
        else:
            adjusted.append(curve)
    return adjusted
