"""Applying a stored adapter to its base model, with every tensor accounted for."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from phasetrace.console import listed
from phasetrace.errors import CheckpointError, InputError, first_line
from phasetrace.models.loading.device_map import is_offloaded
from phasetrace.models.loading.weight_checks import is_harmless, left_out
from phasetrace.models.modes import restoring_model_state
from phasetrace.models.precision import float32_products
from phasetrace.models.self_check import tolerance, trial_ids

# With these, peft cannot merge every adapter, or not exactly.
_BEYOND_PLAIN_LORA = ("lora_bias", "trainable_token_indices", "layer_replication")
_KEEPS_EMBEDDINGS = "_keeps_embeddings"


def keep_embeddings(adapted: Any) -> None:
    """Mark an adapter whose embeddings are not its base's, so that its checkpoints hold them."""
    vars(adapted)[_KEEPS_EMBEDDINGS] = True


def keeps_embeddings(adapted: Any) -> bool:
    return _KEEPS_EMBEDDINGS in vars(adapted)


def merged(adapted: Any) -> Any:
    """The whole model. Tied embeddings are parted first, so that neither takes the other's update."""
    model = adapted.get_base_model()
    ends = _ends(model)
    if any(type(end).__module__.startswith("peft") for end in ends):
        shared = {id(weight) for weight in ends[0].parameters()}
        for module in ends[1].modules():
            if id(weight := module._parameters.get("weight")) in shared:
                module.weight = torch.nn.Parameter(weight.detach().clone())
    ids = torch.tensor(trial_ids(model.config.get_text_config().vocab_size, [8]), device=model.device)
    with restoring_model_state(adapted), float32_products(tf32=False):
        before = adapted(input_ids=ids).logits.float()
        try:
            model = adapted.merge_and_unload()
        except (RuntimeError, ValueError, AttributeError) as error:
            raise InputError(f"peft cannot merge this adapter: {first_line(error)}. Train it as it is.") from error
        declare_untied(model)
        if not (model(input_ids=ids).logits.float() - before).abs().max() <= 10 * tolerance(model) * before.abs().max():
            raise InputError("Merging this adapter changes the model's output. Train it as it is.")
    vars(model).pop("peft_config", None)
    return model


def declare_untied(model: Any) -> None:
    """transformers keeps a saved head that the config calls tied, but would overwrite it at the next `tie_weights`."""
    head = model.get_output_embeddings()
    if not hasattr(head, "weight") or head.weight is model.get_input_embeddings().weight:
        return
    for config in (model.config, model.config.get_text_config()):
        if getattr(config, "tie_word_embeddings", False):
            config.tie_word_embeddings = False


def _ends(model: Any) -> list[Any]:
    return [model.get_input_embeddings(), model.get_output_embeddings()]


def with_adapter(model: Any, folder: Path, to_train: bool) -> tuple[Any, list[str]]:
    """The adapted model, and notes for the user."""
    import peft

    config = peft.PeftConfig.from_pretrained(str(folder))
    if config.is_prompt_learning:
        raise CheckpointError(f"{config.peft_type.value} adapters change the input, not the weights, and are not read.")
    if getattr(config, "alora_invocation_tokens", None):
        raise CheckpointError("Activated LoRA applies only after certain tokens, and is not read.")
    if getattr(config, "lora_alpha", None) == 0:
        raise CheckpointError(
            "Its adapter_config.json has a lora_alpha of 0, which switches the adapter off. "
            "Write the value there that it was trained with."
        )
    stored = peft.load_peft_weights(str(folder), device="cpu")
    _grow_vocabulary(model, stored)
    _grow_for_trained_tokens(model, getattr(config, "trainable_token_indices", None) or [])
    base = (config.base_model_name_or_path, config.revision)
    config.inference_mode = not to_train
    away = [name for name, weight in model.named_parameters() if weight.is_meta]
    _require_plain_lora(config, stored, away)
    adapted = peft.get_peft_model(model, config)
    for name, module in adapted.named_modules():
        # peft puts an adapter's weights where its base layer's are, which for an offloaded layer is nowhere.
        if name.endswith(("lora_A", "lora_B")) and is_offloaded(module):
            module.to_empty(device=model.device)
    config.base_model_name_or_path, config.revision = base
    # peft passes over tensors that it cannot place, which would leave the base model measured in silence.
    expected = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    if missing := sorted(expected.keys() - stored.keys()):
        raise CheckpointError(f"The adapter lacks {listed(missing, 2)}, which its config calls for.")
    unplaced = peft.set_peft_model_state_dict(adapted, stored).unexpected_keys
    if dropped := sorted(name for name in unplaced if not (is_harmless(name) or _is_second_copy(name, stored))):
        raise CheckpointError(f"The adapter has {listed(dropped, 2)}, for which its base model has no place.")
    if to_train:
        names = [f"{name}.weight" for name, module in model.named_modules() if module in _ends(model)]
        if any(_unwrapped(key).endswith(tuple(names)) and key not in expected for key in stored):
            keep_embeddings(adapted)
        return adapted, left_out(unplaced)
    # Merging would round small updates away in half precision, and would change both of two tied embeddings.
    is_plain = config.peft_type == "LORA" and not any(getattr(config, name, None) for name in _BEYOND_PLAIN_LORA)
    ends = any(hasattr(end, "base_layer") for end in _ends(model))
    apart = ends or not is_plain or model.dtype.itemsize < 4 or is_offloaded(model)
    return adapted.get_base_model() if apart else adapted.merge_and_unload(), left_out(unplaced)


def _unwrapped(name: str) -> str:
    """The name that a weight has in the base model."""
    return name.replace(".token_adapter", "").replace(".base_layer", "")


def _is_second_copy(name: str, stored: dict[str, torch.Tensor]) -> bool:
    """peft saves enlarged embeddings that are among the `modules_to_save` under two names, and a tied head's tokens."""
    if name.endswith("trainable_tokens_delta") and name in stored:
        return any(key != name and torch.equal(tensor, stored[name]) for key, tensor in stored.items())
    plain = name.replace(".modules_to_save.", ".")
    return plain != name and name in stored and plain in stored and torch.equal(stored[name], stored[plain])


def _require_plain_lora(config: Any, stored: Iterable[str], offloaded: list[str]) -> None:
    """Any other kind reads or replaces a base layer's weights, which an offloaded layer has only during its turn."""
    layers = tuple(name.rpartition(".")[0] + "." for name in offloaded)
    touching = [key for key in stored if key.removeprefix("base_model.model.").startswith(layers)]
    is_plain = getattr(config, "init_lora_weights", None) in (True, False, "gaussian")
    is_plain &= not getattr(config, "target_parameters", None)
    if touching and not (is_plain and all(key.endswith(("lora_A.weight", "lora_B.weight")) for key in touching)):
        raise CheckpointError("Only plain LoRA can be applied to an offloaded model. Merge this adapter first.")


def _grow_vocabulary(model: Any, adapter: dict[str, torch.Tensor]) -> None:
    """Make room where the adapter brings whole embeddings with added tokens."""
    embeddings, head = _ends(model)
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    size = next((len(one) for key, one in adapter.items() if _unwrapped(key).endswith(names[embeddings])), None)
    if size in (None, len(embeddings.weight)):
        return
    is_apart = head is not None and head.weight is not embeddings.weight and size > len(head.weight)
    if is_apart and not any(_unwrapped(key).endswith(names[head]) for key in adapter):
        raise CheckpointError(
            f"The adapter was trained with added tokens, but holds no {names[head]} for them. "
            "Give the enlarged model as --base, or save the adapter with save_embedding_layers=True."
        )
    model.resize_token_embeddings(size, mean_resizing=False)


def _grow_for_trained_tokens(model: Any, indices: list[int] | dict[str, list[int]]) -> None:
    """With `trainable_token_indices`, peft may save those rows alone. Any other added row was random, and is lost."""
    embeddings, head = _ends(model)
    names = {module: name for name, module in model.named_modules()}
    by_layer = indices if isinstance(indices, dict) else {names[embeddings]: indices}
    size = max((token + 1 for own in by_layer.values() for token in own), default=0)
    if size <= len(embeddings.weight):
        return
    for end in [embeddings] if head.weight is embeddings.weight else [embeddings, head]:
        saved = {token for layer, own in by_layer.items() if names[end].endswith(layer) for token in own}
        if not saved >= set(range(len(embeddings.weight), size)):
            raise CheckpointError(
                f"The adapter was trained with added tokens, but holds no row of {names[end]} for some of them. "
                "Give the enlarged model as --base, or save the adapter with save_embedding_layers=True."
            )
    model.resize_token_embeddings(size, mean_resizing=False)
