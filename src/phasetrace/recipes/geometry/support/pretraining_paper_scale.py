"""The recipe `pretraining-phases` at paper scale: its settings, and its sweeps over Pythia and OLMo-2."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from phasetrace import Accuracy, Alignment, Geometry, InfiniGramAPI, Loss, NgramIndex, load_task, trace
from phasetrace.checkpoints.series import checkpoints
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.geometry.support.pretraining_series import PretrainingSeries, read_series
from phasetrace.settings import Count, ValidatedSettings


@dataclass(kw_only=True)
class PretrainingPaperSettings(ValidatedSettings):
    """The settings of `pretraining-phases` at paper scale, where the published Pythia and OLMo-2 are measured."""

    pythia: Sequence[str] = ("1b", "1.4b", "2.8b", "6.9b", "12b")
    small_pythia: Sequence[str] = ("70m", "160m", "410m")
    olmo: Sequence[str] = ("1b", "7b")
    checkpoints: Count = 30
    probe_texts: Count = 15_000
    max_tokens: Count = 512
    questions: Count = 20_000

    def series(self) -> dict[str, str]:
        """Return the MODEL argument that gives each series' pretraining checkpoints, by the name of its run."""
        pythia = {f"pythia-{size}": f"pythia-{size}" for size in (*self.small_pythia, *self.pythia)}
        return pythia | {f"olmo-2-{size}": f"olmo-2-{size}@stage1-*" for size in self.olmo}


def measure_published(workspace: Workspace, settings: PretrainingPaperSettings) -> dict[str, PretrainingSeries]:
    """Measure geometry, loss, SciQ and TriviaQA over each published series, and return the results by its name.

    If an index of the Pile is given, Pythia's alignment with it is measured too. OLMo was trained on another corpus.
    """
    data, texts, max_tokens = workspace.data, settings.probe_texts, settings.max_tokens
    measures: list[Any] = [
        Geometry(data["probe"], limit=texts, max_tokens=max_tokens, robustness=True, other_texts=[data["other-probe"]]),
        Loss(data["probe"], limit=min(500, texts), max_tokens=max_tokens),
    ]
    for name in ("sciq", "triviaqa"):
        measures.append(Accuracy(load_task(name, data[name], limit=settings.questions), temperatures=[0], name=name))
    pile = _open_pile(data["pile-index"], data["pile-tokenizer"])
    pythia_measures = [*measures, Alignment(pile, data["triviaqa"], limit=settings.questions)] if pile else measures
    results = {}
    for name, model in settings.series().items():
        series = checkpoints(model, count=settings.checkpoints)
        run = trace(series, pythia_measures if name.startswith("pythia") else measures, **workspace.trace_options(name))
        results[name] = read_series(run)
    return results


def _open_pile(index: str, tokenizer: str) -> NgramIndex | InfiniGramAPI | None:
    if index.startswith("api:"):
        return InfiniGramAPI(index.removeprefix("api:"), tokenizer=tokenizer or None)
    return NgramIndex.open(index, tokenizer=tokenizer or None) if index else None
