"""The recipe `ablation`: SciQ accuracy survives the loss of the top directions, and not the loss of the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from phasetrace import Ablation, load_task, trace
from phasetrace.console import join_and
from phasetrace.keys import ORIGINAL, ablation_variant, control_variant
from phasetrace.recipes.framework.claim_rules import every, within
from phasetrace.recipes.framework.curves import RunCurves, list_values, read_curves
from phasetrace.recipes.framework.figures import median_line
from phasetrace.recipes.framework.recipe import SCALES, Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.runs.claims import Figure, Panel
from phasetrace.settings import Count, ValidatedSettings

_TOP = (10, 50)
# The columns of the paper's table: unedited; the top 10 removed, and kept; the top 50 removed, and kept.
VARIANTS = (ORIGINAL, *(ablation_variant(1, k, keep=keep) for k in _TOP for keep in (False, True)))
PAPER_ACCURACIES = {
    "EleutherAI/pythia-1b": (0.838, 0.849, 0.225, 0.835, 0.318),
    "EleutherAI/pythia-1.4b": (0.866, 0.855, 0.232, 0.859, 0.324),
    "EleutherAI/pythia-2.8b": (0.884, 0.880, 0.219, 0.873, 0.317),
    "EleutherAI/pythia-6.9b": (0.896, 0.893, 0.202, 0.906, 0.327),
    "allenai/OLMo-2-0425-1B": (0.953, 0.943, 0.199, 0.954, 0.326),
    "allenai/OLMo-2-1124-7B": (0.970, 0.966, 0.155, 0.970, 0.308),
}


@dataclass(kw_only=True)
class AblationSettings(ValidatedSettings):
    """The models, the number of SciQ questions, and the number and length of the texts that give the directions."""

    models: Annotated[Sequence[str], Field(min_length=1)] = ("EleutherAI/pythia-70m",)
    questions: Count = 500
    texts: Count = 1000
    max_tokens: Count = 64


def describe(settings: AblationSettings) -> list[str]:
    return [
        f"{settings.questions:,} SciQ questions are put to {join_and(settings.models, 6)}, with the top 10 and 50 "
        f"directions removed or kept. The directions are those of {settings.texts:,} texts of up to "
        f"{settings.max_tokens} tokens. The paper gives no recipe for the projection, so that is ours."
    ]


def run(workspace: Workspace, settings: AblationSettings) -> dict[str, RunCurves]:
    task, probe = load_task("sciq", workspace.data["sciq"], limit=settings.questions), workspace.data["probe"]
    measure = Ablation(task, probe, top=_TOP, probe_limit=settings.texts, max_tokens=settings.max_tokens)
    return {
        model: read_curves(trace(model, measure, **workspace.trace_options(_short_name(model))))
        for model in settings.models
    }


def judge(runs: dict[str, RunCurves], settings: AblationSettings) -> list[Evidence]:
    ours = {model: [run.final(variant, measure="ablation") for variant in VARIANTS] for model, run in runs.items()}
    top_10 = {model: accuracies[:3] for model, accuracies in ours.items()}
    summaries = [f"{_short_name(model)}: {list_values(top_10[model])} (original, removed, kept)" for model in ours]
    evidence = [
        Evidence(
            "A pretrained model's top 10 directions can be removed, but do not suffice",
            "accuracy within 0.011 without them, and at most 0.232 with them alone",
            "; ".join(summaries),
            "a loss of under 0.05 without them, and under 0.35 left with them alone, in every model",
            every(removed > original - 0.05 and kept < 0.35 < original for original, removed, kept in top_10.values()),
        )
    ]
    for model, paper in PAPER_ACCURACIES.items():
        claim = f"{_short_name(model)} on SciQ: original; top 10 removed, kept; top 50 removed, kept"
        measured = list_values(ours[model]) if model in ours else None
        holds = within(ours[model], paper, 0.05) if model in ours else None
        evidence.append(Evidence(claim, list_values(paper), measured, "each within 0.05", holds))
    return evidence


def draw(runs: dict[str, RunCurves], settings: AblationSettings) -> list[Figure]:
    def panel(title: str, *, keep: bool) -> Panel:
        lines, ends = [], [0, 50]
        edits = {k: ablation_variant(1, k, keep=keep) for k in _TOP}
        controls = {k: control_variant(variant) for k, variant in edits.items()}
        for model, run in runs.items():
            for by_k, is_control in ((edits, False), (controls, True)):
                # Removing no direction leaves the original model.
                variants = by_k if keep else {0: ORIGINAL} | by_k
                values = [run.final(variant, measure="ablation") for variant in variants.values()]
                lines.append(median_line(_short_name(model), variants, values, guide=is_control, dots=not is_control))
            if len(runs) == 1:
                original = run.final(ORIGINAL, measure="ablation")
                lines.append(median_line(f"{_short_name(model)}, whole", ends, [original, original]))
        return Panel(title, "SciQ accuracy", [*lines, median_line("guessing", ends, [0.25, 0.25])])

    panels = [panel("Top directions removed", keep=False), panel("Top directions kept", keep=True)]
    return [Figure("SciQ with directions removed or kept", "Dashed lines use as many random directions.", panels)]


def _short_name(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2]


_PAPER = AblationSettings(models=tuple(PAPER_ACCURACIES), questions=1000, texts=15_000, max_tokens=512)
RECIPE = Recipe(
    {"laptop": AblationSettings(), "paper": _PAPER},
    describe,
    run,
    judge,
    draw,
    seeds=dict.fromkeys(SCALES, ()),
    data=lambda _: ("sciq", "probe"),
    downloads=lambda settings: [(model, None) for model in settings.models],
)
