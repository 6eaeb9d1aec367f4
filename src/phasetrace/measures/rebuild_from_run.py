"""Rebuilding a built-in measure from its series' settings and a run's stored inputs, for a branch to inherit."""

import json
from collections.abc import Sequence

from phasetrace.data.examples import Examples, digest_of
from phasetrace.data.probes.probe_texts import Probe
from phasetrace.data.training_rows import Example
from phasetrace.measures.behaviour.accuracy import Accuracy
from phasetrace.measures.behaviour.forecast import Forecast
from phasetrace.measures.behaviour.intervention import Ablation, Intervention
from phasetrace.measures.behaviour.loss import Loss
from phasetrace.measures.change.change import Change
from phasetrace.measures.geometry.geometry import GEOMETRY_SETTINGS, Geometry
from phasetrace.measures.stored_probe import stored_probe
from phasetrace.runs.records import Series
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.tasks.stored_tasks import rebuild_task

BuiltIn = Geometry | Change | Loss | Accuracy | Ablation | Intervention


def keep_examples(inputs: Inputs, rows: Sequence[Example]) -> None:
    """Store the examples of a `Loss` among a run's inputs, where `measure_from_settings` looks for them."""
    lines = "".join(json.dumps(vars(row), default=str) + "\n" for row in rows)
    inputs.put(f"examples {digest_of(rows)}", lines.encode(), {})


def measure_from_settings(series: Series, inputs: Inputs) -> BuiltIn | None:
    """Return the measure of a series, or None if it needs more than a run holds: a user's code, a judge, an index."""
    settings = series.settings
    if settings.keys() >= {"probe", "other_probes", *GEOMETRY_SETTINGS}:
        return _geometry(series, inputs)
    if settings.keys() >= {"probe", "against", "raw_cut"}:
        return _change(series, inputs)
    if settings.keys() >= {"data", "rows", "max_tokens"} and (stored := inputs.get(f"examples {settings['data']}")):
        rows = [Example(**json.loads(line)) for line in stored[0].splitlines()]
        return Loss(
            Examples.from_rows(rows, "the parent's examples"), max_tokens=settings["max_tokens"], name=series.measure
        )
    if settings.keys() >= {"task", "problems", "max_new_tokens", "seed"}:
        return _task_measure(series, inputs)
    return None


def _find_probe(inputs: Inputs, digest: str, size: int, *roles: str) -> Probe | None:
    """Return the first `size` texts of the probe stored under one of these roles, if they have this digest."""
    probes = (probe.first(size) for role in roles if (probe := stored_probe(inputs, role)))
    return next((probe for probe in probes if probe.digest == digest), None)


def _geometry(series: Series, inputs: Inputs) -> Geometry | None:
    name, settings, size = series.measure, series.settings, series.settings["texts"]
    main = _find_probe(inputs, settings["probe"], size, f"{name} probe")
    numbered = enumerate(settings["other_probes"], 2)
    others = [_find_probe(inputs, digest, size, f"{name} probe {number}") for number, digest in numbered]
    if main is None or None in others:
        return None
    options = {setting: settings[setting] for setting in (*GEOMETRY_SETTINGS, "robustness")}
    return Geometry(main, other_texts=list(filter(None, others)), name=name, **options)


def _change(series: Series, inputs: Inputs) -> Change | None:
    """Return a change that counts from the branch's own first or previous step, or from the same named model."""
    name, settings = series.measure, series.settings
    if not (probe := _find_probe(inputs, settings["probe"], settings["texts"], f"{name} probe", "geometry probe")):
        return None
    options = {setting: settings[setting] for setting in ("max_tokens", "layers", "pooling", "final_norm")}
    geometry = Geometry(probe, convention="authors" if settings["raw_cut"] else None, name=name, **options)
    return Change(geometry, against=settings["against"], name=name)


def _task_measure(series: Series, inputs: Inputs) -> BuiltIn | None:
    name, settings = series.measure, series.settings
    if (task := rebuild_task(inputs, settings["task"])) is None:
        return None
    # These settings are keywords as they stand.
    keywords = (
        ["samples"] if "temperatures" in settings else ["max_tokens", "layer", "controls", "head", "scales", "noise"]
    )
    options = {key: settings[key] for key in settings.keys() & {"max_new_tokens", "seed", *keywords}}
    options |= {"name": name, "limit": settings["problems"]}
    if "forecast" in settings:
        return Forecast(task, temperature=settings["temperatures"][-1], **settings["forecast"], **options)
    if "temperatures" in settings:
        return Accuracy(task, temperatures=settings["temperatures"] or [0], **options)
    if "controls" not in settings:
        return None
    if not (probe := _find_probe(inputs, settings["probe"], settings["texts"], f"{name} probe", "geometry probe")):
        return None
    if "ranks" in settings:
        return Ablation(task, probe, top=[], bands=settings["ranks"], **options)
    return Intervention(task, probe, **options)
