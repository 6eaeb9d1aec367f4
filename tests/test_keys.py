"""The spellings of variants and metrics, which stored runs depend on."""

import pytest

from phasetrace import keys

LOSS_SETTINGS = {"data": "0123", "rows": 9, "max_tokens": 64, "dtype": "float32"}


def test_the_spellings_are_those_that_runs_have_stored():
    assert [keys.pass_at(16), keys.majority_at(8)] == ["pass@16", "majority@8"]
    assert [keys.at_text_count("rankme", count) for count in (250, None)] == ["rankme@250", "rankme"]
    assert keys.without_dominant("alpha") == "alpha_without_dominant"
    assert list(map(keys.decoding_variant, (0, 1.0, 0.7))) == ["greedy", "sampled", "sampled-0.7"]
    assert keys.format_variant("sampled", "long") == "sampled:long"
    assert keys.length_variant(keys.LAST, 64) == "last:64-tokens"
    assert keys.probe_variant(keys.layer_variant(3), 2) == "layer-3:probe-2"
    assert [keys.verdict_variant("ready"), keys.forecast_format_variant("long")] == ["verdict:ready", "format:long"]
    assert [keys.round_variant(3), keys.group_variant(8)] == ["round:3", "group:8"]
    lengths = [(4, 4), (8, 15), (32, None)]
    assert [keys.suffix_variant(*pair) for pair in lengths] == ["suffix:4", "suffix:8-15", "suffix:32+"]
    assert keys.control_variant(keys.ablation_variant(1, 10, keep=True)) == "keep-10-random"
    assert keys.ablation_variant(11, 50, keep=False) == "remove-11-50"
    assert [keys.scale_variant("head", scale) for scale in (0.0, 2.0)] == ["head-remove", "head-scale-2"]
    assert keys.noise_variant("tail", 0.25) == "tail-noise-0.25"


@pytest.mark.parametrize(
    ("parse", "name", "meaning", "others"),
    [
        (keys.parse_pass_at, "pass@16", 16, ["pass@k", "pass@", "pass@1.5", "pass@²", "bypass@4", "majority@4"]),
        (keys.parse_majority_at, "majority@8", 8, ["majority@k", "pass@8"]),
        (lambda name: keys.parse_text_count(name, "rankme"), "rankme@250", 250, ["rankme", "rankme@x", "alpha@250"]),
        (keys.parse_format, "sampled-0.7:long", "long", ["sampled"]),
        (keys.parse_layer, "layer-0", 0, ["layer:3", "layer-3:64-tokens", "last"]),
        (keys.parse_round, "round:0", 0, ["round:x", "group:3"]),
        (keys.parse_group, "group:8", 8, ["round:8"]),
        (keys.parse_suffix, "suffix:32+", "32+", ["ngram"]),
        (keys.parse_kept_ranks, "keep-10", (1, 10), ["keep-10-random", "remove-10", "original"]),
        (keys.parse_kept_ranks, "keep-11-50", (11, 50), ["keep-11-50-random"]),
    ],
)
def test_a_parser_reads_its_own_form_and_no_other(parse, name, meaning, others):
    assert parse(name) == meaning
    assert [parse(other) for other in others] == [None] * len(others)


def test_sampled_answers_are_told_from_their_breakdowns():
    names = ["sampled", "sampled-0.7", "sampled-1e-05", "sampled:long", "sampled-0.7:long", "greedy"]
    assert list(filter(keys.is_sampled, names)) == names[:3]
    assert list(filter(keys.is_breakdown, names)) == names[3:5]


def test_a_measure_is_built_in_only_if_its_settings_and_details_agree():
    assert keys.builtin_kind(LOSS_SETTINGS, {"kind": "loss"}) == "loss"
    assert keys.builtin_kind(LOSS_SETTINGS | {"code": "a subclass"}, {"kind": "loss"}) == "loss"
    for details in ({}, {"kind": "alignment"}, {"kind": "accuracy"}, {"kind": ["loss"]}, {"kind": "mine"}):
        assert keys.builtin_kind(LOSS_SETTINGS, details) is None
    assert keys.builtin_kind({"data": "mine"}, {"kind": "loss"}) is None
    assert keys.builtin_kind({"probe": "mine", "texts": 9}, {"headline": "last", "variants": {}}) is None
