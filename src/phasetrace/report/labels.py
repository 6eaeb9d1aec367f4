"""Words for readers in place of the names under which runs store variants and metrics."""

import re

from phasetrace import keys
from phasetrace.analysis.behaviour_curves import Curve
from phasetrace.analysis.imported_scores import ImportedCurve
from phasetrace.analysis.metric_curves import MetricCurve
from phasetrace.analysis.variant_labels import decoding_label, edit_label
from phasetrace.console import upper_first
from phasetrace.stats.geometry.metrics import SPECTRUM_METRICS

# What a training step logs, in the order in which it is drawn. A user's own value keeps the name that they gave it.
LOGGED_LABELS = {
    "loss": "Training loss",
    "eval_loss": "Evaluation loss",
    "held-out loss": "Held-out loss",
    "reward": "Reward",
    "reward_margin": "Implicit reward margin",
    "accuracy": "Accuracy of samples",
    "length": "Length of samples",
    "entropy": "Entropy a token",
    "kl": "KL from the start, a token",
    "groups_all_wrong": "Groups all wrong",
    "groups_all_right": "Groups all right",
    "groups_equal": "Groups with equal rewards",
    "groups_truncated": "Groups with a cut sample",
    "share_long": "Share of long samples",
    "truncated": "Share of samples cut off",
    "unscored": "Share of samples with no reward",
    "prompts_too_long": "Prompts too long for the model",
    "length_reasoning": "Length of the reasoning",
    "length_answer": "Length after the reasoning",
    "kept": "Samples kept",
    "kept_long": "Share of kept samples that are long",
    "clipped": "Tokens clipped",
    "reward_accuracy": "Share of pairs ranked rightly",
    "reward_chosen": "Implicit reward of chosen answers",
    "reward_rejected": "Implicit reward of rejected answers",
    "batch_rankme": "RankMe of the batch",
    "rank_penalty": "Penalty on RankMe",
    "grad_norm": "Gradient norm",
    "learning_rate": "Learning rate",
}
_OF_ROLLOUTS = {
    "groups_equal": "groups with equal rewards",
    "truncated": "share cut off",
    "characters": "length in characters",
}
_OF_FEATURES = {
    **{name: metric.title for name, metric in SPECTRUM_METRICS.items()},
    "alpha": "Alpha-ReQ",
    "alpha_r2": "R² of alpha's fit",
    "cka": "CKA",
    "kl": "KL from the reference",
}


def layer_label(variant: str) -> str:
    """Return a layer or a block as an axis of layers names it: its number, `last`, or `last, before norm`."""
    return "last, before norm" if variant == keys.LAST_PRENORM else re.sub("^(layer|block)-", "", variant)


def imported_label(curve: ImportedCurve) -> str:
    """Return the title of an imported curve. Another tool's metric keeps its name, by which its users know it."""
    return curve.title.removesuffix(curve.metric) + _OF_ROLLOUTS.get(curve.metric, curve.metric)


def curve_label(curve: MetricCurve) -> str:
    """Return what a curve is, for an axis or a column: `RankMe`, `Held-out loss` or `gsm8k greedy accuracy`."""
    trace, measure, variant, metric = curve.trace, curve.measure, curve.variant, curve.metric
    if trace is None:
        if measure == keys.IMPORTED:
            return ("" if variant == keys.ALL else f"{variant} ") + _OF_ROLLOUTS.get(metric, metric)
        return LOGGED_LABELS.get(metric, metric)
    if trace.kind in ("geometry", "change"):
        name, _, count = metric.partition("@")
        parts = [_OF_FEATURES.get(name) or upper_first(name.replace("_", " ").replace("rankme", "RankMe"))]
        parts += [] if measure == trace.kind else [measure]
        parts += [] if variant in (keys.LAST, keys.ALL) else [_variant_words(variant)]
        texts = int(count) if count else curve.text_count
        return ", ".join([*parts, f"{texts:,} texts"] if texts else parts)
    if trace.kind in ("ablation", "intervention"):
        return f"{upper_first(metric.replace('_', ' '))}, {edit_label(variant)}"
    title = Curve(trace, variant, metric).title
    if trace.kind is None:
        return title
    title = decoding_label(title).replace(":", ", ")
    title = title.removeprefix("accuracy ") if measure == "accuracy" else title
    title = f"held-out {title}" if measure == "loss" and title.startswith("loss") else title
    # A task's name stays as its user spelt it.
    return title if title.startswith(measure) and measure not in ("accuracy", "loss") else upper_first(title)


def _variant_words(variant: str) -> str:
    if variant == keys.LAST_PRENORM:
        return "before the final norm"
    return variant.removeprefix(f"{keys.LAST}:").removeprefix("kind:").replace(":", ", ").replace("-", " ")
