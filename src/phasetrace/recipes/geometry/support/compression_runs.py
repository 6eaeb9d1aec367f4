"""The settings of the recipe `compression-causes`, and its training loop, which a `Monitor` watches."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from phasetrace import Geometry, Monitor, Run, compare_stages
from phasetrace.analysis.traces import latest_geometry
from phasetrace.models.loading.device_map import choose_device
from phasetrace.models.temporary_modes import fork_random_state
from phasetrace.recipes.framework.curves import RANKME
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.geometry.support.class_language import (
    CLASSES,
    SEQUENCE_TOKENS,
    ClassLanguage,
    OneBlockTransformer,
)
from phasetrace.recipes.geometry.support.pretraining_series import PretrainingSeries, read_series
from phasetrace.settings import Count, Positive, ValidatedSettings
from phasetrace.sweep.setup import existing_run
from phasetrace.sweep.step_schedule import scheduled_steps

MAIN = "as it is"
UNIFORM, NO_BOTTLENECK, SQUARED_ERROR = "uniform tokens", "no bottleneck", "squared error"
DECAY, FROZEN_NORM = "weight decay", "frozen final norm"
CONDITIONS = (MAIN, UNIFORM, NO_BOTTLENECK, SQUARED_ERROR, DECAY, FROZEN_NORM)
WIDTH, VOCABULARY, BATCH_SIZE = 32, 256, 32
# RankMe is averaged over this many checkpoints, since a constant learning rate makes it jitter.
_WINDOW = 3


@dataclass(kw_only=True)
class CompressionCausesSettings(ValidatedSettings):
    """The settings of `compression-causes`. Only one control has the `weight_decay`; the others have none."""

    steps: Count = 5000
    learning_rate: Positive = 3e-3
    weight_decay: Positive = 0.1
    probe_texts: Count = 2000
    checkpoints: Count = 40


@dataclass(frozen=True)
class CompressionCurves:
    """What was measured of one training. Its peak is the highest RankMe after the lowest.

    Attributes:
        series: Its curves and phases.
        class_share: At each checkpoint, the share of the features' variance that the next class explains.
        peak: The index of the checkpoint at the peak.
        parts: The change in RankMe from the peak to the end, split among bands of ranks.
    """

    series: PretrainingSeries
    class_share: list[float]
    peak: int
    parts: dict[str, float]

    @property
    def rise(self) -> float:
        """RankMe at the peak, as a multiple of the lowest before it."""
        rankme = _running_mean(self.series.curves.curve(*RANKME))
        return float(rankme[self.peak] / rankme[: self.peak + 1].min())

    @property
    def fall(self) -> float:
        """The share of RankMe that is lost from the peak to the end."""
        rankme = _running_mean(self.series.curves.curve(*RANKME))
        return float(1 - rankme[-1] / rankme[self.peak])


def run_condition(
    workspace: Workspace, settings: CompressionCausesSettings, condition: str, seed: int
) -> CompressionCurves:
    """Train the model under one of the `CONDITIONS`, unless that is done already, and read its run."""
    out = workspace.out(*condition.split(), "seed", seed)
    if not ((earlier := existing_run(out)) and earlier.status == "finished"):
        _train(settings, condition, seed, choose_device(workspace.device), out)
    run = Run.open(out)
    series, points = read_series(run), latest_geometry(run).points
    peak = peak_of(series.curves.curve(*RANKME))
    changes = compare_stages(run, points[peak].checkpoint, points[-1].checkpoint) if peak < len(points) - 1 else []
    class_share = [step["class_share"] for step in run.steps() if "class_share" in step]
    return CompressionCurves(series, class_share, peak, next((change.parts for change in changes if change.parts), {}))


def peak_of(rankme: list[float]) -> int:
    """Return the index at which the running mean of RankMe is highest, after it has been lowest."""
    means = _running_mean(rankme)
    return int(means.argmin() + means[means.argmin() :].argmax())


def _running_mean(values: list[float]) -> NDArray[np.float64]:
    return np.array([np.mean(values[max(0, end - _WINDOW) : end]) for end in range(1, len(values) + 1)])


def _train(settings: CompressionCausesSettings, condition: str, seed: int, device: torch.device, out: Path) -> None:
    # Fewer tokens remove the bottleneck and leave the model as it is. A wider one would also learn at another pace.
    vocabulary = WIDTH if condition == NO_BOTTLENECK else VOCABULARY
    language = ClassLanguage(vocabulary, condition != UNIFORM, seed)
    probe = language.draw(settings.probe_texts, SEQUENCE_TOKENS)
    with fork_random_state(torch.device("cpu"), seed):
        model = OneBlockTransformer(vocabulary, WIDTH, learns_norm=condition != FROZEN_NORM).to(device)
    decay = settings.weight_decay if condition == DECAY else 0.0
    optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate, weight_decay=decay, fused=True)
    measured = scheduled_steps(f"log:{settings.checkpoints}", settings.steps, "checkpoints")

    def class_share() -> float:
        with torch.no_grad():
            features = model.features(torch.as_tensor(probe, device=device))[:, -1].cpu().numpy()
        return _share_between(features, language.next_class(probe))

    options: dict[str, Any] = {"out": out, "start": 0, "stage": "pretraining", "settings": {"seed": seed}}
    with Monitor(model, Geometry(probe), sorted(measured), **options) as monitor:
        monitor.log(0, {"class_share": class_share()})
        for step in range(1, settings.steps + 1):
            ids = torch.as_tensor(language.draw(BATCH_SIZE, SEQUENCE_TOKENS + 1), device=device)
            logits, targets = model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()
            if condition == SQUARED_ERROR:
                loss = (logits - functional.one_hot(targets, vocabulary)).square().sum(dim=1).mean()
            else:
                loss = functional.cross_entropy(logits, targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step in measured:
                monitor.step(step, tokens=step * len(targets), loss=loss, class_share=class_share())


def _share_between(features: NDArray[Any], classes: NDArray[Any]) -> float:
    """Return the share of the features' variance that lies between the classes' means."""
    groups = [features[classes == label] for label in range(CLASSES) if label in classes]
    within = sum(len(group) * group.var(axis=0).sum() for group in groups) / len(features)
    return float(1 - within / features.var(axis=0).sum())
