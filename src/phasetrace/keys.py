"""How the `variant` and `metric` of the built-in measures' rows are spelt: functions that build and parse each.

A parser returns None for a name of any other form. Only the rows of built-in measures carry these meanings: a user's
own measure may spell its rows as it likes, so check `builtin_kind` before parsing a row from a run. The spellings are
stored in runs, and so must never change.
"""

import re
from collections.abc import Mapping
from typing import Any

# The variants of an accuracy: by greedy decoding, by sampling at temperature 1, and by the likelihoods of choices.
GREEDY, SAMPLED, CHOICES = "greedy", "sampled", "choices"
# The only variant of a loss, and the only variant of a win rate.
HELD_OUT, JUDGED = "held-out", "judged"
# The variants of copying, beside `HELD_OUT`: on the texts that a model was trained on, and on those that it wrote.
TRAINING, GENERATED = "training", "generated"
# The metrics of an accuracy on the problems that a corpus lacks, and on those that it holds.
ACCURACY_CLEAN, ACCURACY_IN_CORPUS = "accuracy_clean", "accuracy_in_corpus"
# The variants of a geometry at the input of the output head, and at the last block's output before the final norm.
LAST, LAST_PRENORM = "last", "last-prenorm"
# The variant of an ablation or an intervention in which nothing is edited.
ORIGINAL = "original"
# The variant of a forecast's figures that belong to no one round, format or group size.
FORECAST = "forecast"
# The variant of pass@k beyond the samples that were drawn.
EXTRAPOLATED = "forecast:extrapolated"
# The measure of another tool's rollouts that are in no run, and the variant of any that phasetrace did not sample.
ROLLOUTS, GIVEN = "rollouts", "given"

# The measure of the rows that were imported from other tools.
IMPORTED = "imported"
# The variant of features that were saved with no name.
FEATURES = "features"
# The variant of a row that needs none.
ALL = "all"

_TASK_SETTINGS = {"task", "problems", "max_new_tokens", "seed"}
# For each kind of built-in measure, the settings that its series have always had.
_REQUIRED_SETTINGS = {
    "geometry": {"probe", "texts", "max_tokens", "layers", "pooling", "final_norm", "convention", "alpha_window"},
    "accuracy": {*_TASK_SETTINGS, "temperatures", "samples"},
    "forecast": {*_TASK_SETTINGS, "temperatures", "samples", "forecast"},
    "ablation": {*_TASK_SETTINGS, "probe", "controls", "ranks"},
    "intervention": {*_TASK_SETTINGS, "probe", "controls", "scales"},
    "loss": {"data", "rows", "max_tokens"},
    "win rate": {"against", "judge", "prompts", "problems"},
    "alignment": {"data", "rows"},
    "copying": {"corpus", "data", "prefix_tokens", "span_tokens"},
    "change": {"probe", "texts", "against", "layers"},
}


def builtin_kind(settings: Mapping[str, Any], details: Mapping[str, Any]) -> str | None:
    """Return which built-in measure made a measurement, such as `geometry` or `accuracy`, or None for a user's own.

    A user's measure may have a `kind` or a `headline` among its details too, so the settings of the series must also
    be those of that kind. A subclass of a built-in measure counts as that measure.
    """
    kind = "geometry" if {"headline", "variants"} <= details.keys() else details.get("kind")
    if not isinstance(kind, str) or (kind == "alignment" and not settings.keys() & {"ngram", "api"}):
        return None
    return kind if kind in _REQUIRED_SETTINGS and _REQUIRED_SETTINGS[kind] <= settings.keys() else None


def pass_at(k: int) -> str:
    """Return the metric for the chance that one of k samples is right: `pass@16`."""
    return f"pass@{k}"


def parse_pass_at(metric: str) -> int | None:
    """Return the k of a metric such as `pass@16`."""
    return _number_after("pass@", metric)


def majority_at(k: int) -> str:
    """Return the metric for the accuracy of a majority vote among k samples: `majority@8`."""
    return f"majority@{k}"


def parse_majority_at(metric: str) -> int | None:
    """Return the k of a metric such as `majority@8`."""
    return _number_after("majority@", metric)


def at_text_count(metric: str, count: int | None) -> str:
    """Return the name of a spectrum metric over a probe's first `count` texts: `rankme@250`. None means all texts."""
    return metric if count is None else f"{metric}@{count}"


def parse_text_count(name: str, metric: str) -> int | None:
    """Return the number of texts in a name such as `rankme@250`, if that is a name for `metric`."""
    return _number_after(f"{metric}@", name)


def without_dominant(metric: str) -> str:
    """Return the name of a spectrum metric without the texts that dominate it: `rankme_without_dominant`."""
    return f"{metric}_without_dominant"


def without_massive(metric: str) -> str:
    """Return the name of a spectrum metric without the coordinates of massive activations: `rankme_without_massive`."""
    return f"{metric}_without_massive"


def decoding_variant(temperature: float) -> str:
    """Return the variant of answers written at a temperature: `greedy`, `sampled`, or such as `sampled-0.7`."""
    return GREEDY if temperature == 0 else SAMPLED if temperature == 1 else f"{SAMPLED}-{temperature:g}"


def is_sampled(variant: str) -> bool:
    """Return whether a variant is that of all the answers sampled at some temperature, such as `sampled-0.7`."""
    return variant.partition("-")[0] == SAMPLED and not is_breakdown(variant)


def is_breakdown(variant: str) -> bool:
    """Return whether a variant is a detail that summaries leave out: `sampled:long`, `round:3`, `last:64-tokens`."""
    return ":" in variant


def format_variant(variant: str, answer_format: str) -> str:
    """Return the variant of those of a variant's answers that have one format: `sampled:long`."""
    return f"{variant}:{answer_format}"


def parse_format(variant: str) -> str | None:
    """Return the answer format in a variant such as `sampled:long` or `format:long`."""
    return variant.partition(":")[2] if is_breakdown(variant) else None


def layer_variant(layer: int) -> str:
    """Return the variant of a geometry after this many blocks: `layer-3`. Layer 0 is the embeddings."""
    return f"layer-{layer}"


def parse_layer(variant: str) -> int | None:
    """Return the layer in a variant such as `layer-3`."""
    return _number_after("layer-", variant)


def block_variant(block: int) -> str:
    """Return the variant of a change in the weights of the block, counted from 1, that gives this layer: `block-3`."""
    return f"block-{block}"


def parse_block(variant: str) -> int | None:
    """Return the block in a variant such as `block-3`."""
    return _number_after("block-", variant)


def kind_variant(kind: str) -> str:
    """Return the variant of a change in all the matrices of one kind: `kind:mlp.up_proj`."""
    return f"kind:{kind}"


def length_variant(variant: str, tokens: int) -> str:
    """Return the variant of a layer's geometry when the texts are cut shorter: `last:64-tokens`."""
    return f"{variant}:{tokens}-tokens"


def probe_variant(variant: str, number: int) -> str:
    """Return the variant of a layer's geometry on another probe: `last:probe-2`. The main probe is number 1."""
    return f"{variant}:probe-{number}"


def verdict_variant(verdict: str) -> str:
    """Return the variant that holds a forecast's verdict: `verdict:ready`."""
    return f"verdict:{verdict}"


def forecast_format_variant(answer_format: str) -> str:
    """Return the variant of a forecast's figures for one answer format: `format:long`."""
    return format_variant("format", answer_format)


def round_variant(rounds: int) -> str:
    """Return the variant of a forecast after this many rounds of STaR: `round:3`."""
    return f"round:{rounds}"


def parse_round(variant: str) -> int | None:
    """Return the number of rounds in a variant such as `round:3`."""
    return _number_after("round:", variant)


def group_variant(size: int) -> str:
    """Return the variant of a forecast for GRPO groups of this size: `group:8`."""
    return f"group:{size}"


def parse_group(variant: str) -> int | None:
    """Return the group size in a variant such as `group:8`."""
    return _number_after("group:", variant)


def suffix_variant(first: int, last: int | None) -> str:
    """Return an alignment's variant for n-gram suffix lengths `first` to `last`: `suffix:4`, `suffix:8-15`.

    A `last` of None leaves the range open: `suffix:32+`.
    """
    if last is None:
        return f"suffix:{first}+"
    return f"suffix:{first}" if last == first else f"suffix:{first}-{last}"


def parse_suffix(variant: str) -> str | None:
    """Return the suffix lengths in a variant such as `suffix:8-15`, as the text `8-15`."""
    return variant.removeprefix("suffix:") if variant.startswith("suffix:") else None


def ablation_variant(first: int, last: int, *, keep: bool) -> str:
    """Return the variant that keeps or removes the eigendirections `first` to `last`: `keep-10`, `remove-11-50`."""
    verb = "keep" if keep else "remove"
    return f"{verb}-{last}" if first == 1 else f"{verb}-{first}-{last}"


def parse_kept_ranks(variant: str) -> tuple[int, int] | None:
    """Return the first and last rank that a variant such as `keep-10` or `keep-11-50` keeps. A control gives None."""
    match = re.fullmatch(r"keep-(?:([0-9]+)-)?([0-9]+)", variant)
    return (int(match[1] or 1), int(match[2])) if match else None


def scale_variant(part: str, scale: float) -> str:
    """Return the variant that rescales the `head` or `tail` of a spectrum: `head-scale-2`, or at 0 `head-remove`."""
    return f"{part}-scale-{scale:g}" if scale else f"{part}-remove"


def noise_variant(part: str, level: float) -> str:
    """Return the variant that adds noise to the `head` or `tail` of a spectrum: `tail-noise-0.25`."""
    return f"{part}-noise-{level:g}"


def control_variant(variant: str) -> str:
    """Return the variant of an edit's control, which makes the same edit in random directions: `keep-10-random`."""
    return f"{variant}-random"


def _number_after(prefix: str, name: str) -> int | None:
    match = re.fullmatch(f"{re.escape(prefix)}([0-9]+)", name)
    return int(match[1]) if match else None
