"""Checks that a model is the one in its files: each saved tensor is used or harmless, and each weight was saved."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor

from phasetrace.console import listed
from phasetrace.errors import CheckpointError
from phasetrace.models.loading.weight_files import StoredTensors, counterpart, is_tied_copy, same_values

# Masks and position tables that older versions of transformers saved, and that a model now computes.
_BUFFERS = re.compile(
    r"(^|\.)((attn|attention|crossattention)\.bias|masked_bias|causal_mask|(original_)?inv_freq|(cos|sin)_cached"
    r"|position_ids|token_type_ids|embed_positions\.(weights|_float_tensor)|_extra_state)$"
)
# Modules beside the language model: heads that read its states, and encoders of other input than text.
_BESIDE = re.compile(
    r"(^|\.)(v_head|value_head|reward_head|critic_head|score|classifier|qa_outputs|multiple_choice_head|pooler"
    r"|medusa_head|mtp|mtp_layers|visual|vision_tower|vision_model|audio_tower|multi_modal_projector|mm_projector)\."
)
_LM_HEAD = re.compile(r"(lm_head|embed_out|cls)\.")


def is_harmless(name: str) -> bool:
    """Whether a language model gives the same output for text without this tensor, if it has no place for it."""
    return bool(_BUFFERS.search(name) or _BESIDE.search(name))


def left_out(unused: Iterable[str]) -> list[str]:
    """A note for the user, where whole modules go unused."""
    modules = sorted({found[2] for name in unused if (found := _BESIDE.search(name))})
    return [f"Only its language model is loaded, without {listed(modules)}."] * bool(modules)


def require_accounted(model: Any, report: Mapping[str, Any], stored: Collection[str], *, scores: bool) -> list[str]:
    """Returns notes for the user. `report` is transformers' loading info. A model that `scores` needs no LM head."""
    unused = sorted(report["unexpected_keys"])
    if missing := sorted({*report["missing_keys"], *_excused(model, stored)}):
        hint = f" It has these instead: {listed(unused)}." if unused else ""
        raise CheckpointError(f"Its weights lack {listed(missing)}, and random ones are never filled in.{hint}")
    if mismatched := sorted(name for name, *_ in report["mismatched_keys"]):
        raise CheckpointError(f"The shapes of {listed(mismatched)} do not match its config.")
    if dropped := [name for name in unused if not is_harmless(name) and not (scores and _LM_HEAD.match(name))]:
        raise CheckpointError(
            f"Its config has no place for {listed(dropped)}, so it describes another model than was saved. Restore "
            "the config.json that belongs to these weights, or remove the tensors if they are no part of the model."
        )
    return left_out(unused)


def _excused(model: Any, stored: Collection[str]) -> list[str]:
    """Weights that no file has, and that the model's class keeps out of transformers' report."""
    patterns = model._keys_to_ignore_on_load_missing or ()
    names: dict[int, list[str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False) if patterns else ():
        names.setdefault(id(weight), []).append(name)
    return [
        tied[0]
        for tied in names.values()
        if any(re.search(pattern, name) for pattern in patterns for name in tied)
        and not any(counterpart(name, stored, model.base_model_prefix) for name in tied)
    ]


def require_named_once(stored: Mapping[str, Tensor], prefix: str) -> None:
    """transformers reads `h.0.weight` and `transformer.h.0.weight` into one place, and keeps one of them."""
    for name in stored:
        if (longer := f"{prefix}.{name}") in stored and not same_values(stored[name], stored[longer]):
            raise CheckpointError(f"It has both {name} and {longer}, with different values.")


def require_same_weights(single: StoredTensors, shards: StoredTensors, prefix: str) -> None:
    """Saving into a used folder can leave either set behind, so nothing says which of two different ones is meant."""
    if name := _first_difference(single, shards, prefix):
        file, shard = single.files[0], shards.files[0]
        raise CheckpointError(
            f"Its {file.name} and the shards beside it are different models: see {name}. Delete the stale files, or "
            f"choose --weights {file.suffix[1:]}, which transformers loads, or --weights {shard.suffix[1:]}-sharded."
        )


def _first_difference(one_set: Mapping[str, Tensor], other_set: Mapping[str, Tensor], prefix: str) -> str | None:
    """The name of a tensor that makes two sets of weights two models."""
    for first, second in ((one_set, other_set), (other_set, one_set)):
        for name in (one for one in first if not _BUFFERS.search(one)):
            if (other := counterpart(name, second, prefix)) is None:
                if not (is_harmless(name) or is_tied_copy(name, first)):
                    return name
            elif first is one_set and not same_values(first[name], second[other]):
                return name
    return None
