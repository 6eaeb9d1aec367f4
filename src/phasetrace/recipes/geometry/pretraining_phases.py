"""The recipe `pretraining-phases`: pretraining collapses, expands and compresses the representations.

Behaviour changes with those phases. Paper scale measures published checkpoints, and laptop scale trains small models.
"""

from phasetrace.console import amount, join_and
from phasetrace.recipes.framework.curves import ALPHA, LOSS, RANKME, CurveKey
from phasetrace.recipes.framework.figures import ANY_SEEDS_CAPTION, runs_line
from phasetrace.recipes.framework.recipe import Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.geometry.support.pretraining_claims import MEM, MEM_BY_PAPER, SCIQ, TRIVIAQA, judge
from phasetrace.recipes.geometry.support.pretraining_laptop_scale import (
    PretrainingLaptopSettings,
    train_small_models,
)
from phasetrace.recipes.geometry.support.pretraining_paper_scale import PretrainingPaperSettings, measure_published
from phasetrace.recipes.geometry.support.pretraining_series import PretrainingSeries
from phasetrace.runs.claims import Figure, Panel

PretrainingSettings = PretrainingLaptopSettings | PretrainingPaperSettings

_PAPER_DATA = ("probe", "other-probe", "sciq", "triviaqa", "pile-index", "pile-tokenizer")


def describe(settings: PretrainingSettings) -> list[str]:
    if isinstance(settings, PretrainingPaperSettings):
        return [
            f"{settings.checkpoints} checkpoints each of {join_and(list(settings.series()), 12)} are probed with "
            f"{settings.probe_texts:,} texts of up to {settings.max_tokens} tokens, and asked SciQ and TriviaQA.",
            "Pythia's alignment is measured if the data pile-index is given: a folder, or api:v4_piletrain_llama for "
            "the web API.",
        ]
    return [
        f"A GPT-NeoX of 2 layers and width {settings.narrow} is pretrained for {settings.steps:,} steps of 512 "
        f"tokens on up to {amount(settings.characters)} characters.",
        f"The probe is {settings.probe_texts:,} held-out passages, which also give the continuations for alignment.",
    ]


def run(workspace: Workspace, settings: PretrainingSettings) -> dict[str, PretrainingSeries]:
    if isinstance(settings, PretrainingPaperSettings):
        return measure_published(workspace, settings)
    return train_small_models(workspace, settings)


def draw(results: dict[str, PretrainingSeries], settings: PretrainingSettings) -> list[Figure]:
    groups = {name: [series.curves] for name, series in results.items()}
    if isinstance(settings, PretrainingLaptopSettings):
        groups = {f"width {settings.narrow}": [series.curves for series in results.values()]}

    def figure(subject: str, titles: dict[CurveKey, str]) -> Figure:
        panels = []
        for key, title in titles.items():
            lines = [runs_line(name, runs, *key, x="tokens") for name, runs in groups.items()]
            if measured := [line for line in lines if line.x]:
                panels.append(Panel("Training tokens", title, measured, log_x=True))
        caption = f"{ANY_SEEDS_CAPTION} Each run's own report has its phase bands."
        return Figure(f"{subject} over pretraining", caption, panels)

    behaviour = {
        MEM: "Mem∞",
        MEM_BY_PAPER: "Alignment by the paper's rule",
        ("length-only", "baseline", "alignment"): "Alignment from length alone",
        SCIQ: "SciQ accuracy",
        TRIVIAQA: "TriviaQA accuracy",
    }
    return [figure("Geometry", {RANKME: "RankMe", ALPHA: "Alpha-ReQ", LOSS: "Loss"}), figure("Behaviour", behaviour)]


def _downloads(settings: PretrainingSettings) -> list[tuple[str, int]]:
    models = settings.series().values() if isinstance(settings, PretrainingPaperSettings) else []
    return [(model, settings.checkpoints) for model in models]


RECIPE = Recipe(
    {"laptop": PretrainingLaptopSettings(), "paper": PretrainingPaperSettings()},
    describe,
    run,
    judge,
    draw,
    seeds={"laptop": (0, 1, 2, 3, 4), "paper": ()},
    data=lambda settings: _PAPER_DATA if isinstance(settings, PretrainingPaperSettings) else ("corpus",),
    downloads=_downloads,
    version=2,
)
