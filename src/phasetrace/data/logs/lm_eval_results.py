"""Read the results file of EleutherAI's lm-evaluation-harness, in its form before version 0.4 and since."""

import re
from pathlib import Path
from typing import Any

from phasetrace.data.logs.score import Score, ScoreFile, evaluated_checkpoint, interval, is_finite
from phasetrace.errors import warn

_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[+-]?\d+)?")
_LABELS = ("", "alias", "name", "samples", "sample_len", "sample_count")


def is_lm_eval(content: dict[str, Any]) -> bool:
    """Return whether a JSON object has lm-eval's table of metrics for each task."""
    results = content.get("results")
    is_by_task = isinstance(results, dict) and all(isinstance(metrics, dict) for metrics in results.values())
    return is_by_task and bool(content.keys() & {"versions", "config", "configs"})


def read_lm_eval(path: Path, content: dict[str, Any]) -> ScoreFile:
    """Read each task's metrics, with the intervals that their standard errors give."""
    config = content.get("config") or {}
    run, step = evaluated_checkpoint(_model_name(content, config), path)
    scores = []
    for task, stored in content["results"].items():
        # lm-eval writes a number of a type that JSON lacks as text.
        metrics = {name: float(cell) if _NUMBER.fullmatch(str(cell)) else cell for name, cell in stored.items()}
        shots = (content.get("n-shot") or {}).get(task, config.get("num_fewshot")) or 0
        setup = f"{shots}-shot" + (f", limit {config['limit']}" if config.get("limit") else "")
        setup += ", chat" if content.get("chat_template") else ""
        count = ((content.get("n-samples") or {}).get(task) or {}).get("effective")
        # Since 0.4 a metric is named with its filter, as in `acc,none`, and a name without one is no metric.
        names = [name for name in metrics if "," in name] or [name for name in metrics if name.strip() not in _LABELS]
        for name in (name for name in names if "_stderr" not in name):
            if not is_finite(metrics[name]):
                warn(f"{path}: {name} of {task} is no number, and is left out.")
                continue
            metric, comma, filter_name = name.partition(",")
            bounds = interval(metrics[name], metrics.get(f"{metric}_stderr{comma}{filter_name}"))
            value = float(metrics[name])
            scores.append(
                Score(run, name.removesuffix(",none"), value, step, task=task, n=count, setup=setup, **bounds)
            )
    # A script may write every checkpoint's results to the same path.
    part = f"{run} {step}"
    return ScoreFile(str(path.resolve()), scores, content["date"] if is_finite(content.get("date")) else 0.0, part)


def _model_name(content: dict[str, Any], config: dict[str, Any]) -> str:
    """Return the evaluated model as `name` or `name@revision`. An adapter counts in place of its base."""
    arguments = config.get("model_args") or {}
    if isinstance(arguments, str):
        arguments = {name.strip(): value for name, _, value in (pair.partition("=") for pair in arguments.split(","))}
    names = [arguments.get(key) for key in ("peft", "delta", "pretrained", "model", "path")]
    name = str(next(filter(None, names), content.get("model_name") or ""))
    revision = arguments.get("revision") or config.get("model_revision")
    return name if revision in (None, "", "main") else f"{name}@{revision}"
