"""Check that a loaded model matches its files: every weight was saved, and every saved tensor is used or harmless."""

import re
from collections.abc import Container, Iterable, Mapping
from itertools import filterfalse
from typing import Any

from torch import Tensor

from phasetrace.console import join_and
from phasetrace.errors import CheckpointError
from phasetrace.models.loading.weight_files import StoredTensors, counterpart, is_tied_copy, same_values
from phasetrace.models.private_apis import optional_weight_patterns

# Masks and position tables that older versions of transformers saved, and that a model now computes.
_BUFFERS = re.compile(
    r"(^|\.)((attn|attention|crossattention)\.bias|masked_bias|causal_mask|(original_)?inv_freq|(cos|sin)_cached"
    r"|position_ids|token_type_ids|embed_positions\.(weights|_float_tensor)|_extra_state)$"
)
# Modules beside the language model: heads that read its states, and encoders of other input than text.
_OTHER_MODULES = re.compile(
    r"(^|\.)(v_head|value_head|reward_head|critic_head|score|classifier|qa_outputs|multiple_choice_head|pooler"
    r"|medusa_head|mtp|mtp_layers|visual|vision_tower|vision_model|audio_tower|multi_modal_projector|mm_projector)\."
)
_LM_HEAD = re.compile(r"(lm_head|embed_out|cls)\.")


def is_harmless(name: str) -> bool:
    """Return whether a saved tensor can go unused without changing the language model's output for text."""
    return bool(_BUFFERS.search(name) or _OTHER_MODULES.search(name))


def left_out(unused: Iterable[str]) -> list[str]:
    """Return a note for the user if the `unused` tensors include modules such as a value head, and else no notes."""
    modules = sorted({match[2] for name in unused if (match := _OTHER_MODULES.search(name))})
    return [f"Only its language model is loaded, without {join_and(modules)}."] if modules else []


def check_loaded_weights(model: Any, report: dict[str, Any], stored: Container[str], is_reward: bool) -> list[str]:
    """Raise `CheckpointError` for a missing, misshapen or unused tensor, and else return notes for the user.

    `report` is transformers' loading info, and `stored` the names in the files. A reward model may leave a saved LM
    head unused.
    """
    unused = sorted(report["unexpected_keys"])
    if missing := sorted({*report["missing_keys"], *_unreported_missing(model, stored)}):
        hint = f" It has these instead: {join_and(unused)}." if unused else ""
        raise CheckpointError(f"Its weights lack {join_and(missing)}, and random ones are never filled in.{hint}")
    if mismatched := sorted(name for name, *_ in report["mismatched_keys"]):
        raise CheckpointError(f"The shapes of {join_and(mismatched)} do not match its config.")
    if dropped := [name for name in unused if not is_harmless(name) and not (is_reward and _LM_HEAD.match(name))]:
        raise CheckpointError(
            f"Its config has no place for {join_and(dropped)}, so it describes another model than was saved. Restore "
            "the config.json that belongs to these weights, or remove the tensors if they are no part of the model."
        )
    return left_out(unused)


def _unreported_missing(model: Any, stored: Container[str]) -> list[str]:
    """Return the weights that no file has, and that the model's class hides from transformers' loading info."""
    patterns = optional_weight_patterns(model)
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
    """Refuse files that hold different values for a tensor under its names with and without `prefix`.

    transformers reads `h.0.weight` and `transformer.h.0.weight` into the same weight, and keeps one of them.
    """
    for name in stored:
        if (longer := f"{prefix}.{name}") in stored and not same_values(stored[name], stored[longer]):
            raise CheckpointError(f"It has both {name} and {longer}, with different values.")


def require_same_weights(single: StoredTensors, shards: StoredTensors, prefix: str) -> None:
    """Refuse a single weight file that differs from the shards beside it.

    Saving into a used folder can leave either set behind, so nothing says which of the two is meant.
    """
    if name := _first_difference(single, shards, prefix):
        file, shard = single.files[0], shards.files[0]
        raise CheckpointError(
            f"Its {file.name} and the shards beside it are different models: see {name}. Delete the stale files, or "
            f"choose --weights {file.suffix[1:]}, which transformers loads, or --weights {shard.suffix[1:]}-sharded."
        )


def _first_difference(single: Mapping[str, Tensor], shards: Mapping[str, Tensor], prefix: str) -> str | None:
    """Return the name of a tensor that makes two sets of weights different models, or None."""
    for first, second in ((single, shards), (shards, single)):
        for name in filterfalse(_BUFFERS.search, first):
            if (other := counterpart(name, second, prefix)) is None:
                if not (is_harmless(name) or is_tied_copy(name, first)):
                    return name
            elif first is single and not same_values(first[name], second[other]):
                return name
    return None
