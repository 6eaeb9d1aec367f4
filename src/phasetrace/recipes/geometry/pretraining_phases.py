"""Pretraining collapses, expands and compresses the representations, and behaviour changes with those phases."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from phasetrace.console import amount, counted, listed
from phasetrace.recipes.framework.claim_rules import in_order, most, most_above, within
from phasetrace.recipes.framework.curves import each_of, line
from phasetrace.recipes.framework.recipe import Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.geometry.phase_sweeps import CONDITIONS, Published, Swept, Trained, published, trained
from phasetrace.runs.claims import Figure, Panel
from phasetrace.stats.curves.correlation import LEVEL, correlation

Sweeps = dict[str, Swept]
Key = tuple[str, str, str]

RANKME, ALPHA, LOSS = ("last", "rankme", "geometry"), ("last", "alpha", "geometry"), ("held-out", "loss", "loss")
MEM, BY_PAPER = ("zeros-last", "mem", "alignment"), ("paper", "mem", "alignment")
BY_LENGTH = ("length-only", "baseline", "alignment")
SCIQ, TRIVIAQA = ("choices", "accuracy", "sciq"), ("greedy", "accuracy", "triviaqa")
_CORRELATIONS = {
    "pythia-1b": (0.810, -0.759),
    "pythia-6.9b": (0.837, -0.885),
    "pythia-12b": (0.836, -0.839),
    "olmo-2-1b": (0.540, -0.616),
}
# A smaller fall is of the size of one checkpoint's jitter at a high rate.
_COMPRESSED = 0.1
_PHASES_RULE = f"warm-up, expansion, and a compression of {_COMPRESSED:.0%} or more, in most"


def describe(s: Trained | Published) -> list[str]:
    if isinstance(s, Published):
        return [
            f"{s.checkpoints} checkpoints each of {listed(list(s.series()), 12)} are probed with {s.probe_texts:,} "
            f"texts of up to {s.max_tokens} tokens, and asked SciQ and TriviaQA.",
            "Pythia's alignment is measured if the data pile-index is given: a folder, or api:v4_piletrain_llama for "
            "the web API.",
        ]
    return [
        f"A GPT-NeoX of 2 layers and width {s.narrow} is pretrained for {s.steps:,} steps of 1,024 tokens on up to "
        f"{amount(s.characters)} characters.",
        f"One control has width {s.wide}, and another sees an eighth of the text eight times as often. "
        f"Each has {counted(s.control_seeds, 'seed')}.",
        f"The probe is {s.probe_texts:,} held-out passages, which also give the continuations for alignment.",
    ]


def run(lab: Workspace, s: Trained | Published) -> Sweeps:
    return published(lab, s) if isinstance(s, Published) else trained(lab, s)


def compression(one: Swept) -> float:
    """The share of RankMe that its largest compression takes away."""
    return max(
        (1 - phase.rankme_end / phase.rankme_start for phase in one.phases if phase.name == "compression"), default=0
    )


def has_three_phases(one: Swept) -> bool:
    return (
        in_order([phase.name for phase in one.phases], ["warmup", "expansion", "compression"])
        and compression(one) >= _COMPRESSED
    )


def gain_in(one: Swept, name: str, key: Key) -> float:
    """The change in a curve over the first phase of that name."""
    phase = next((phase for phase in one.phases if phase.name == name), None)
    if phase is None:
        return math.nan
    start, end = np.interp([phase.start, phase.end], one.results.tokens, one.results.curve(*key))
    return float(end - start)


def judge(found: Sweeps, s: Trained | Published) -> list[Evidence]:
    twins = [f"{one.twins} of {name}" for name, one in found.items() if one.twins]
    caution = f". Some checkpoints repeat another's weights: {listed(twins, 12)}" if twins else ""
    return [replace(one, measured=one.measured and one.measured + caution) for one in _claims(found, s)]


def _claims(found: Sweeps, s: Trained | Published) -> list[Evidence]:
    def named(*prefixes: str) -> list[Swept]:
        return [one for name, one in found.items() if name.startswith(prefixes)]

    is_published = isinstance(s, Published)
    large = [found[f"pythia-{size}"] for size in s.pythia] if isinstance(s, Published) else named("narrow")
    small = [found[f"pythia-{size}"] for size in s.small_pythia] if isinstance(s, Published) else []
    main, olmo = [*large, *named("olmo")], named("olmo")
    peaks = [next((phase.end for phase in one.phases if phase.name == "expansion"), math.nan) for one in large]
    mirrored = [bool(phase.alpha_agrees) for one in main for phase in one.phases]
    falling = [_share_falling(one.results.curve(*LOSS)) for one in main]
    again = [in_order([phase.name for phase in one.phases], ["compression", "expansion"]) for one in olmo]
    return [
        Evidence(
            "The loss falls steadily while the geometry turns",
            "in its figures",
            f"falls make up {each_of(falling)} of the loss's movement",
            "over 0.95, with two phases or more, in most series",
            most(share > 0.95 and len(one.phases) > 1 for share, one in zip(falling, main, strict=True)),
            large=True,
        ),
        _three_phases("Pythia, from 1B to 12B, passes through three phases", large),
        _three_phases("Pythia below 1B does too", small),
        _three_phases("OLMo-2 does too", olmo),
        Evidence(
            "Alpha moves against RankMe",
            "in every phase",
            f"in {sum(mirrored)} of {len(mirrored)} phases",
            "in most",
            most(mirrored),
            large=True,
        ),
        Evidence(
            "Late OLMo-2 hints at a second expansion",
            "a hint",
            f"in {sum(again)} of {len(olmo)}" if olmo else None,
            "in some series",
            any(again) if olmo else None,
            large=True,
        ),
        Evidence(
            "The phases' timing shifts with the model's size",
            "it shifts",
            f"expansion ends at {each_of(peaks)} tokens" if is_published else None,
            "the latest end is 1.5 times the earliest",
            bool(np.max(peaks) >= 1.5 * np.min(peaks)) if is_published and peaks else None,
            large=True,
        ),
        *(_robust(main, choice) for choice in ("layer", "text count", "text length", "probe")),
        _convergence(main),
        *_behaviour(large),
        *(_correlations(name, theirs, found.get(name)) for name, theirs in _CORRELATIONS.items()),
        *([] if is_published else _causes(*(named(condition) for condition in CONDITIONS))),
    ]


def _share_falling(curve: Sequence[float]) -> float:
    """Of the summed sizes of its changes."""
    changes = np.diff(curve)
    return float(-changes[changes < 0].sum() / np.abs(changes).sum()) if changes.any() else math.nan


def _three_phases(claim: str, series: Sequence[Swept]) -> Evidence:
    told = [f"{', '.join(phase.name for phase in one.phases) or 'none'} ({compression(one):.0%})" for one in series]
    holds = most(map(has_three_phases, series)) if series else None
    return Evidence(claim, "warm-up, expansion, compression", "; ".join(told) or None, _PHASES_RULE, holds, large=True)


def _robust(series: Sequence[Swept], choice: str) -> Evidence:
    """Judged by the phases, since any two curves that mostly rise have a high correlation."""
    own = [
        [
            bool(swept.phases) and [phase.name for phase in one.phases] == [phase.name for phase in swept.phases]
            for one in swept.variations
            # The embeddings are no intermediate layer: they see the last token alone.
            if one.changed == choice and one.setting != "layer-0"
        ]
        for swept in series
    ]
    varied = [same for same in own if same]
    counts = ", ".join(f"{sum(same)} of {len(same)}" for same in varied)
    return Evidence(
        f"The shape survives another {choice}",
        "it persists",
        f"the main curve's phases in {counts}" if varied else None,
        "in half of the variations or more, in most series",
        most(2 * sum(same) >= len(same) for same in varied) if varied else None,
        large=True,
    )


def _convergence(series: Sequence[Swept]) -> Evidence:
    """Needs thousands of texts, so no small probe is an analogue."""
    shares = []
    for one in series:
        by_count = {
            int(metric[7:]): curve[-1]
            for (_, variant, metric), curve in one.results.values.items()
            if variant == "last" and metric.startswith("rankme@")
        }
        if by_count and max(by_count) >= 5000:
            shares.append([by_count[count] / one.results.last(*RANKME) for count in (min(by_count), max(by_count))])
    measured = "; ".join(f"{few:.0%} with the fewest texts and {half:.0%} with half" for few, half in shares) or None
    holds = most(few < 0.9 < half for few, half in shares) if shares else None
    return Evidence(
        "A spectrum needs about 10,000 texts",
        "roughly",
        measured,
        "RankMe passes 90% of its full value between those, in most series",
        holds,
        large=True,
    )


def _behaviour(series: Sequence[Swept]) -> list[Evidence]:
    aligned = [one for one in series if not math.isnan(one.results.last(*MEM))]
    asked = [one for one in series if not math.isnan(one.results.last(*TRIVIAQA))]
    short = [one.results.last("ngram", "short_suffix_share", "alignment") for one in aligned[:1]]
    rises, other = ([gain_in(one, "expansion", key) for one in aligned] for key in (MEM, BY_PAPER))
    early, late = ([gain_in(one, phase, TRIVIAQA) for one in asked] for phase in ("expansion", "compression"))
    at_peak = [_accuracy_at_peak(one) for one in aligned if one in asked]
    return [
        Evidence(
            "Most matched suffixes have 5 tokens or fewer",
            "88.73% on TriviaQA",
            each_of(short) or None,
            "within 0.05",
            within(short, 0.8873, 0.05) if short else None,
            large=True,
        ),
        Evidence(
            "∞-gram alignment rises in expansion",
            "from about 0.25 to 0.34",
            f"Mem∞ by {each_of(rises)}; by the paper's rule, {each_of(other)}" if aligned else None,
            "Mem∞, with lengths held fixed and zeros last, by 0.03 in most series",
            most_above(rises, 0.03) if aligned else None,
            large=True,
        ),
        Evidence(
            "Alignment peaks before TriviaQA rises",
            "before",
            f"at its peak, accuracy is {each_of(at_peak)} of its last" if at_peak else None,
            "it rises by 0.03 to a peak, where accuracy is under half, in most series",
            most(one < 0.5 for one in at_peak) if at_peak else None,
            large=True,
        ),
        Evidence(
            "TriviaQA accuracy grows mostly in compression",
            "mostly",
            f"by {each_of(late)}, against {each_of(early)} in expansion" if asked else None,
            "more than in expansion, in most series",
            most(b > a for a, b in zip(early, late, strict=True)) if asked else None,
            large=True,
        ),
    ]


def _accuracy_at_peak(one: Swept) -> float:
    mem, accuracy = np.array(one.results.curve(*MEM)), one.results.curve(*TRIVIAQA)
    peak = int(np.nanargmax(mem))
    has_risen = mem[peak] > np.nanmin(mem[: peak + 1]) + 0.03
    return accuracy[peak] / accuracy[-1] if has_risen and accuracy[-1] else math.nan


def _correlations(name: str, theirs: tuple[float, float], swept: Swept | None) -> Evidence:
    """Only correlations that pass their test give a verdict, either way."""
    ours = [
        correlation(swept.results.curve(*SCIQ), swept.results.curve(*key), ranks=False, times=swept.results.tokens)
        or (math.nan, 1.0)
        for key in (ALPHA, RANKME)
        if swept
    ]
    passes = bool(ours) and all(p < LEVEL for _, p in ours)
    measured = ", ".join(f"{each_of([r])} (p {p:.2g})" for r, p in ours)
    return Evidence(
        f"In {name}, SciQ correlates with alpha and with RankMe",
        each_of(theirs),
        measured + ", which unrelated curves could give" * (not passes) if ours else None,
        f"each within 0.2, if both have p < {LEVEL}; the slides do not say over which checkpoints, and ours are all",
        within([r for r, _ in ours], theirs, 0.2) if passes else None,
        large=True,
    )


def _causes(narrow: list[Swept], repeated: list[Swept], wide: list[Swept]) -> list[Evidence]:
    """Our own questions about the small model."""
    own, more_often, wider = ([compression(one) for one in group] for group in (narrow, repeated, wide))
    ours = "no figure; the test is ours"
    return [
        Evidence(
            "A narrow model shows all three phases on a laptop",
            ours,
            f"in {sum(map(has_three_phases, narrow))} of {len(narrow)} seeds",
            f"{_PHASES_RULE} seeds",
            most(map(has_three_phases, narrow)),
        ),
        Evidence(
            "Its bottleneck makes it compress",
            ours,
            f"by {each_of(own)}, against {each_of(wider)} when wider",
            "by 0.05 more, in most pairs of runs",
            most(a > b + 0.05 for a, b in product(own, wider)),
        ),
        Evidence(
            "Repeating the text makes it compress more",
            ours,
            f"by {each_of(more_often)}, against {each_of(own)}",
            "by 0.05 more, in most pairs of runs",
            most(a > b + 0.05 for a, b in product(more_often, own)),
        ),
    ]


def draw(found: Sweeps, s: Trained | Published) -> list[Figure]:
    groups = {name: [one] for name, one in found.items()}
    if isinstance(s, Trained):
        groups = {
            title: [one for name, one in found.items() if name.startswith(key)] for key, title in CONDITIONS.items()
        }

    def panels(titles: dict[Key, str]) -> list[Panel]:
        drawn = []
        for key, title in titles.items():
            lines = [
                line(name, own[0].results.tokens, [one.results.curve(*key) for one in own])
                for name, own in groups.items()
            ]
            drawn.append(Panel("Training tokens", title, [one for one in lines if one.x], log_x=True))
        return [panel for panel in drawn if panel.lines]

    caption = "With several seeds, lines are medians and bands span them. Each run's own report has its phase bands."
    behaviour = {
        MEM: "Mem∞",
        BY_PAPER: "Alignment by the paper's rule",
        BY_LENGTH: "Alignment from length alone",
        SCIQ: "SciQ accuracy",
        TRIVIAQA: "TriviaQA accuracy",
    }
    return [
        Figure("Geometry over pretraining", caption, panels({RANKME: "RankMe", ALPHA: "Alpha-ReQ", LOSS: "Loss"})),
        Figure("Behaviour over pretraining", caption, panels(behaviour)),
    ]


RECIPE = Recipe(
    {"laptop": Trained(), "paper": Published()},
    describe,
    run,
    judge,
    draw,
    seeds={"laptop": (0, 1, 2), "paper": ()},
    data=lambda s: (
        ("corpus",)
        if isinstance(s, Trained)
        else ("probe", "other-probe", "sciq", "triviaqa", "pile-index", "pile-tokenizer")
    ),
    downloads=lambda s: [(model, s.checkpoints) for model in s.series().values()] if isinstance(s, Published) else [],
)
