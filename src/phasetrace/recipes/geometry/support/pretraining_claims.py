"""The claims of the recipe `pretraining-phases`: on the phases, their robustness, and how behaviour follows them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from phasetrace import keys
from phasetrace.console import join_and
from phasetrace.recipes.framework.claim_rules import four_in_five, in_order, most, most_above, within
from phasetrace.recipes.framework.curves import ALPHA, LOSS, RANKME, CurveKey, list_values
from phasetrace.recipes.framework.recipe import OUR_TEST, Evidence
from phasetrace.recipes.geometry.support.pretraining_paper_scale import PretrainingPaperSettings
from phasetrace.recipes.geometry.support.pretraining_series import PretrainingSeries
from phasetrace.stats.curves.correlation import SIGNIFICANCE, correlation

MEM, MEM_BY_PAPER = ("zeros-last", "mem", "alignment"), ("paper", "mem", "alignment")
SCIQ, TRIVIAQA = (keys.CHOICES, "accuracy", "sciq"), (keys.GREEDY, "accuracy", "triviaqa")
# The correlations of SciQ accuracy with alpha and with RankMe.
_PAPER_CORRELATIONS = {
    "pythia-1b": (0.810, -0.759),
    "pythia-6.9b": (0.837, -0.885),
    "pythia-12b": (0.836, -0.839),
    "olmo-2-1b": (0.540, -0.616),
}
# A smaller fall is of the size of one checkpoint's jitter at a high learning rate.
_MIN_COMPRESSION = 0.1
_PHASES_RULE = f"warm-up, expansion, and a compression of {_MIN_COMPRESSION:.0%} or more, in most"


def judge(results: dict[str, PretrainingSeries], settings: object) -> list[Evidence]:
    """Return the evidence for each claim. Those that name Pythia, OLMo or a task are not run at laptop scale."""
    large, small, olmo, narrow = list[PretrainingSeries](), [], [], list(results.values())
    if isinstance(settings, PretrainingPaperSettings):
        large, small = (
            [results[f"pythia-{size}"] for size in sizes] for sizes in (settings.pythia, settings.small_pythia)
        )
        olmo, narrow = [results[f"olmo-2-{size}"] for size in settings.olmo], []
    main = large + olmo + narrow
    evidence = [
        *([_judge_small_model(narrow)] if narrow else []),
        *_judge_any_model(main),
        *(_judge_robustness(main, choice) for choice in ("layer", "text count", "text length", "probe")),
        _judge_alignment(main),
        *_judge_published(large, small, olmo),
        _judge_text_count(large + olmo),
        *_judge_triviaqa(large),
        *(judge_correlations(name, paper, results.get(name)) for name, paper in _PAPER_CORRELATIONS.items()),
    ]
    duplicates = [f"{series.duplicates} of {name}" for name, series in results.items() if series.duplicates]
    warning = f". Some checkpoints repeat another's weights: {join_and(duplicates, 12)}" if duplicates else ""
    return [replace(item, measured=item.measured and item.measured + warning) for item in evidence]


def _compression(series: PretrainingSeries) -> float:
    """Return the share of RankMe that a series loses in its largest compression phase."""
    falls = [1 - phase.rankme_end / phase.rankme_start for phase in series.phases if phase.name == "compression"]
    return max(falls, default=0)


def _has_three_phases(series: PretrainingSeries) -> bool:
    return in_order(series.phase_names, ["warmup", "expansion", "compression"])


def _list_phases(models: list[PretrainingSeries]) -> str:
    return "; ".join(f"{', '.join(series.phase_names) or 'none'} ({_compression(series):.0%})" for series in models)


def _change_during(series: PretrainingSeries, phase_name: str, key: CurveKey) -> float:
    """Return the change in a curve over the first phase of that name, or NaN if there is none."""
    if phase_name not in series.phase_names:
        return math.nan
    phase = series.phases[series.phase_names.index(phase_name)]
    start, end = np.interp([phase.start, phase.end], series.curves.tokens, series.curves.curve(*key))
    return float(end - start)


def _share_falling(curve: Sequence[float]) -> float:
    """Return the share of a curve's total movement that is downwards."""
    changes = np.diff(curve)
    return float(-changes[changes < 0].sum() / np.abs(changes).sum()) if changes.any() else math.nan


def _judge_small_model(seeds: list[PretrainingSeries]) -> Evidence:
    found = [_has_three_phases(series) and all(phase.alpha_agrees for phase in series.phases[:3]) for series in seeds]
    return Evidence(
        "A small transformer passes through all three phases on real text",
        OUR_TEST,
        _list_phases(seeds),
        f"warm-up, expansion and compression, with alpha agreeing, in four seeds of five, and a median fall of "
        f"{_MIN_COMPRESSION:.0%}",
        four_in_five(found) and bool(np.median(list(map(_compression, seeds))) >= _MIN_COMPRESSION),
    )


def _judge_any_model(models: list[PretrainingSeries]) -> list[Evidence]:
    """Judge how the loss and alpha move through whatever phases there are."""
    opposed = [bool(phase.alpha_agrees) for series in models for phase in series.phases]
    falling = [_share_falling(series.curves.curve(*LOSS)) for series in models]
    return [
        Evidence(
            "The loss falls steadily while the geometry turns",
            "in its figures",
            f"falls make up {list_values(falling)} of the loss's movement",
            "over 0.95, with two phases or more, in most series",
            most(share > 0.95 and len(series.phases) > 1 for share, series in zip(falling, models, strict=True)),
        ),
        Evidence(
            "Alpha moves against RankMe",
            "in every phase",
            f"in {sum(opposed)} of {len(opposed)} phases",
            "in four phases of five",
            four_in_five(opposed),
        ),
    ]


def _judge_published(
    large: list[PretrainingSeries], small: list[PretrainingSeries], olmo: list[PretrainingSeries]
) -> list[Evidence]:
    """Judge which phases the larger Pythias, the smaller Pythias and OLMo-2 pass through, and when."""

    def three_phases(claim: str, models: list[PretrainingSeries]) -> Evidence:
        holds = most(_has_three_phases(series) and _compression(series) >= _MIN_COMPRESSION for series in models)
        paper = "warm-up, expansion, compression"
        return Evidence(claim, paper, _list_phases(models) or None, _PHASES_RULE, holds if models else None)

    peaks = [next((phase.end for phase in series.phases if phase.name == "expansion"), math.nan) for series in large]
    expands_again = [in_order(series.phase_names, ["compression", "expansion"]) for series in olmo]
    return [
        three_phases("Pythia, from 1B to 12B, passes through three phases", large),
        three_phases("Pythia below 1B does too", small),
        three_phases("OLMo-2 does too", olmo),
        Evidence(
            "Late OLMo-2 hints at a second expansion",
            "a hint",
            f"in {sum(expands_again)} of {len(olmo)}" if olmo else None,
            "in some series",
            any(expands_again) if olmo else None,
        ),
        Evidence(
            "The phases' timing shifts with the model's size",
            "it shifts",
            f"expansion ends at {list_values(peaks)} tokens" if peaks else None,
            "the latest end is 1.5 times the earliest",
            bool(np.max(peaks) >= 1.5 * np.min(peaks)) if len(peaks) > 1 else None,
        ),
    ]


def _judge_robustness(models: list[PretrainingSeries], choice: str) -> Evidence:
    """Judge whether the phases stay the same when one choice, such as the layer, is varied.

    The phases are compared, and not the curves, since any two curves that mostly rise have a high correlation.
    """
    matches = []
    for series in models:
        # The embeddings are no intermediate layer: they see the last token alone.
        varied = [item for item in series.variations if item.changed == choice and keys.parse_layer(item.setting) != 0]
        if phase_names := [[phase.name for phase in variation.phases] for variation in varied]:
            matches.append([bool(names) and names == series.phase_names for names in phase_names])
    counts = ", ".join(f"{sum(same)} of {len(same)}" for same in matches)
    return Evidence(
        f"The shape survives another {choice}",
        "it persists",
        f"the main curve's phases in {counts}" if matches else None,
        "in half of the variations or more, in most series",
        most(2 * sum(same) >= len(same) for same in matches) if matches else None,
    )


def _judge_text_count(models: list[PretrainingSeries]) -> Evidence:
    """Judge how many texts RankMe needs to converge. That takes thousands, so a small probe gives no evidence."""
    shares = []
    for series in models:
        by_count = {
            count: curve[-1]
            for (_, variant, metric), curve in series.curves.values.items()
            if variant == keys.LAST and (count := keys.parse_text_count(metric, "rankme")) is not None
        }
        if by_count and max(by_count) >= 5000:
            shares.append([by_count[count] / series.curves.final(*RANKME) for count in (min(by_count), max(by_count))])
    return Evidence(
        "A spectrum needs about 10,000 texts",
        "roughly",
        "; ".join(f"{few:.0%} with the fewest texts and {half:.0%} with half" for few, half in shares) or None,
        "RankMe passes 90% of its full value between those, in most series",
        most(few < 0.9 < half for few, half in shares) if shares else None,
    )


def _with_alignment(models: list[PretrainingSeries]) -> list[PretrainingSeries]:
    return [series for series in models if not math.isnan(series.curves.final(*MEM))]


def _judge_alignment(models: list[PretrainingSeries]) -> Evidence:
    rises, by_paper = (
        [_change_during(series, "expansion", key) for series in _with_alignment(models)] for key in (MEM, MEM_BY_PAPER)
    )
    return Evidence(
        "∞-gram alignment rises in expansion",
        "from about 0.25 to 0.34",
        f"Mem∞ by {list_values(rises)}; by the paper's rule, {list_values(by_paper)}" if rises else None,
        "Mem∞, with lengths held fixed and zeros last, by 0.03 in most series",
        most_above(rises, 0.03) if rises else None,
    )


def _judge_triviaqa(models: list[PretrainingSeries]) -> list[Evidence]:
    """Judge how TriviaQA's alignment and accuracy move with the phases, in the series that measured them."""
    aligned = _with_alignment(models)
    evaluated = [series for series in models if not math.isnan(series.curves.final(*TRIVIAQA))]
    short_shares = [series.curves.final("ngram", "short_suffix_share", "alignment") for series in aligned[:1]]
    early_gains = [_change_during(series, "expansion", TRIVIAQA) for series in evaluated]
    late_gains = [_change_during(series, "compression", TRIVIAQA) for series in evaluated]
    at_peak = [_accuracy_at_peak(series) for series in aligned if series in evaluated]
    return [
        Evidence(
            "Most matched suffixes have 5 tokens or fewer",
            "88.73% on TriviaQA",
            list_values(short_shares) or None,
            "within 0.05",
            within(short_shares, 0.8873, 0.05) if short_shares else None,
        ),
        Evidence(
            "Alignment peaks before TriviaQA rises",
            "before",
            f"at its peak, accuracy is {list_values(at_peak)} of its last" if at_peak else None,
            "it rises by 0.03 to a peak, where accuracy is under half, in most series",
            most(share < 0.5 for share in at_peak) if at_peak else None,
        ),
        Evidence(
            "TriviaQA accuracy grows mostly in compression",
            "mostly",
            f"by {list_values(late_gains)}, against {list_values(early_gains)} in expansion" if evaluated else None,
            "more than in expansion, in most series",
            most(late > early for early, late in zip(early_gains, late_gains, strict=True)) if evaluated else None,
        ),
    ]


def _accuracy_at_peak(series: PretrainingSeries) -> float:
    """Return TriviaQA accuracy where alignment peaks, as a share of its last value. NaN if alignment never rose."""
    mem, accuracy = np.array(series.curves.curve(*MEM)), series.curves.curve(*TRIVIAQA)
    peak = int(np.nanargmax(mem))
    has_risen = mem[peak] > np.nanmin(mem[: peak + 1]) + 0.03
    return accuracy[peak] / accuracy[-1] if has_risen and accuracy[-1] else math.nan


def judge_correlations(name: str, paper: tuple[float, float], series: PretrainingSeries | None) -> Evidence:
    """Compare SciQ's correlations with alpha and RankMe to the paper's. Only significant ones give any verdict."""
    ours = [
        correlation(series.curves.curve(*SCIQ), series.curves.curve(*key), ranks=False, times=series.curves.tokens)
        or (math.nan, 1.0)
        for key in (ALPHA, RANKME)
        if series
    ]
    significant = bool(ours) and all(p < SIGNIFICANCE for _, p in ours)
    caveat = "" if significant else ", which unrelated curves could give"
    return Evidence(
        f"In {name}, SciQ correlates with alpha and with RankMe",
        list_values(paper),
        ", ".join(f"{list_values([r])} (p {p:.2g})" for r, p in ours) + caveat if ours else None,
        f"each within 0.2, if both have p < {SIGNIFICANCE}; the slides do not say over which checkpoints, "
        "and ours are all",
        within([r for r, _ in ours], paper, 0.2) if significant else None,
    )
