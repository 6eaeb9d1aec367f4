"""SciQ survives the loss of the top directions, and not the loss of the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from phasetrace.console import listed
from phasetrace.measures.behaviour.ablation import Ablation
from phasetrace.recipes.framework.claim_rules import every, within
from phasetrace.recipes.framework.curves import Results, each_of, line
from phasetrace.recipes.framework.recipe import SCALES, Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.runs.claims import Figure, Panel
from phasetrace.settings import Count, ValidatedSettings
from phasetrace.sweep.trace import trace
from phasetrace.tasks.catalogue import load_task

_VARIANTS = ("original", "remove-10", "keep-10", "remove-50", "keep-50")
_IN_THE_PAPER = {
    "EleutherAI/pythia-1b": (0.838, 0.849, 0.225, 0.835, 0.318),
    "EleutherAI/pythia-1.4b": (0.866, 0.855, 0.232, 0.859, 0.324),
    "EleutherAI/pythia-2.8b": (0.884, 0.880, 0.219, 0.873, 0.317),
    "EleutherAI/pythia-6.9b": (0.896, 0.893, 0.202, 0.906, 0.327),
    "allenai/OLMo-2-0425-1B": (0.953, 0.943, 0.199, 0.954, 0.326),
    "allenai/OLMo-2-1124-7B": (0.970, 0.966, 0.155, 0.970, 0.308),
}


@dataclass(kw_only=True)
class Settings(ValidatedSettings):
    models: Annotated[Sequence[str], Field(min_length=1)]
    questions: Count
    texts: Count
    max_tokens: Count


def describe(s: Settings) -> list[str]:
    return [
        f"{s.questions:,} SciQ questions are put to {listed(s.models, 6)}, with the top 10 and 50 directions removed "
        f"or kept. The directions are those of {s.texts:,} texts of up to {s.max_tokens} tokens. The paper gives no "
        "recipe for the projection, so that is ours."
    ]


def run(lab: Workspace, s: Settings) -> dict[str, Results]:
    task = load_task("sciq", lab.data["sciq"], limit=s.questions)
    measure = Ablation(task, lab.data["probe"], top=(10, 50), probe_limit=s.texts, max_tokens=s.max_tokens)
    return {model: Results.of(trace(model, measure, lab.out(_short(model)), device=lab.device)) for model in s.models}


def judge(runs: dict[str, Results], s: Settings) -> list[Evidence]:
    ours = {model: [one.last(variant, measure="ablation") for variant in _VARIANTS] for model, one in runs.items()}
    found = [
        Evidence(
            "The top 10 directions can be removed, but do not suffice",
            "accuracy within 0.011 without them, and at most 0.232 with them alone",
            "; ".join(
                f"{_short(model)}: {each_of(values[:3])} (original, removed, kept)" for model, values in ours.items()
            ),
            "a loss of under 0.05 without them, and under 0.35 left with them alone, in every model",
            every(
                removed > original - 0.05 and kept < 0.35 < original for original, removed, kept, *_ in ours.values()
            ),
            large=True,
        )
    ]
    for model, theirs in _IN_THE_PAPER.items():
        claim = f"{_short(model)} on SciQ: original; top 10 removed, kept; top 50 removed, kept"
        measured, holds = (each_of(ours[model]), within(ours[model], theirs, 0.05)) if model in ours else (None, None)
        found.append(Evidence(claim, each_of(theirs), measured, "each within 0.05", holds, large=True))
    return found


def draw(runs: dict[str, Results], s: Settings) -> list[Figure]:
    def panel(way: str, title: str) -> Panel:
        lines = []
        for model, one in runs.items():
            for suffix in ("", "-random"):
                names = {0: "original"} if way == "remove" else {}
                names |= {k: f"{way}-{k}{suffix}" for k in (10, 50)}
                values = [one.last(name, measure="ablation") for name in names.values()]
                lines.append(line(_short(model), names, values, guide=bool(suffix), dots=not suffix))
        ends = [0, 50]
        lines += [
            line(f"{_short(model)}, whole", ends, [one.last("original", measure="ablation")] * 2)
            for model, one in runs.items()
            if len(runs) == 1
        ]
        return Panel(title, "SciQ accuracy", [*lines, line("guessing", ends, [0.25, 0.25])])

    panels = [panel("remove", "Top directions removed"), panel("keep", "Top directions kept")]
    return [Figure("SciQ with directions removed or kept", "Dashed lines use as many random directions.", panels)]


def _short(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2]


RECIPE = Recipe(
    {
        "laptop": Settings(models=("EleutherAI/pythia-70m",), questions=500, texts=1000, max_tokens=64),
        "paper": Settings(models=tuple(_IN_THE_PAPER), questions=1000, texts=15_000, max_tokens=512),
    },
    describe,
    run,
    judge,
    draw,
    seeds=dict.fromkeys(SCALES, ()),
    data=lambda _: ("sciq", "probe"),
    downloads=lambda s: [(model, None) for model in s.models],
)
