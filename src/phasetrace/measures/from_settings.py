"""Making a measure again from its series' settings and the inputs that a training kept."""

import json
from collections.abc import Sequence
from typing import Any

from phasetrace.data.examples import Examples, digest_of
from phasetrace.data.probes import Probe
from phasetrace.data.row_shapes import Example
from phasetrace.measures.base import Measure
from phasetrace.measures.behaviour.ablation import Ablation
from phasetrace.measures.behaviour.accuracy import Accuracy
from phasetrace.measures.behaviour.forecast import Forecast
from phasetrace.measures.behaviour.intervention import Intervention
from phasetrace.measures.behaviour.loss import Loss
from phasetrace.measures.geometry.geometry import Geometry
from phasetrace.measures.stored_probe import stored_probe
from phasetrace.runs.records import Series
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.tasks.stored_tasks import stored_task

GEOMETRY_SETTINGS = ("max_tokens", "layers", "pooling", "final_norm", "convention", "alpha_window")


def keep_examples(inputs: Inputs, rows: Sequence[Example]) -> None:
    lines = "".join(json.dumps(vars(row), default=str) + "\n" for row in rows)
    inputs.put(f"examples {digest_of(rows)}", lines.encode(), {})


def measure_from_settings(series: Series, inputs: Inputs) -> Measure | None:
    """None for a measure that needs more than a run holds, such as a user's code, a judge or an n-gram index."""
    settings = series.settings
    if settings.keys() >= {"probe", "other_probes", *GEOMETRY_SETTINGS}:
        return _geometry(series, inputs)
    if settings.keys() >= {"data", "rows", "max_tokens"} and (kept := inputs.get(f"examples {settings['data']}")):
        rows = [Example(**json.loads(line)) for line in kept[0].splitlines()]
        return Loss(Examples._of(rows, "the parent's examples"), max_tokens=settings["max_tokens"], name=series.measure)
    if settings.keys() >= {"task", "problems", "max_new_tokens", "seed"}:
        return _on_a_task(series, inputs)
    return None


def _probe(inputs: Inputs, digest: str, size: int, *requests: str) -> Probe | None:
    probes = (probe.first(size) for request in requests if (probe := stored_probe(inputs, request)))
    return next((probe for probe in probes if probe.digest == digest), None)


def _geometry(series: Series, inputs: Inputs) -> Geometry | None:
    name, settings, size = series.measure, series.settings, series.settings["texts"]
    main = _probe(inputs, settings["probe"], size, f"{name} probe")
    others = [
        _probe(inputs, digest, size, f"{name} probe {at}") for at, digest in enumerate(settings["other_probes"], 2)
    ]
    if main is None or None in others:
        return None
    given: dict[str, Any] = {setting: settings[setting] for setting in (*GEOMETRY_SETTINGS, "robustness")}
    return Geometry(main, other_texts=list(filter(None, others)), name=name, **given)


def _on_a_task(series: Series, inputs: Inputs) -> Measure | None:
    name, settings = series.measure, series.settings
    if (task := stored_task(inputs, settings["task"])) is None:
        return None
    common = {"name": name, "limit": settings["problems"], **_taken(series, "max_new_tokens", "seed")}
    if "forecast" in settings:
        sampling = {"samples": settings["samples"], "temperature": settings["temperatures"][-1]}
        return Forecast(task, **sampling, **settings["forecast"], **common)
    if "temperatures" in settings:
        return Accuracy(task, temperatures=settings["temperatures"] or [0], samples=settings["samples"], **common)
    if "controls" not in settings:
        return None
    if not (probe := _probe(inputs, settings["probe"], settings["texts"], f"{name} probe", "geometry probe")):
        return None
    common |= _taken(series, "max_tokens", "layer", "controls")
    if "ranks" in settings:
        return Ablation(task, probe, top=[], bands=settings["ranks"], **common)
    return Intervention(task, probe, **_taken(series, "head", "scales", "noise"), **common)


def _taken(series: Series, *names: str) -> dict[str, Any]:
    return {name: series.settings[name] for name in names}
