"""Apply a saved peft adapter to its base model, checking that every saved tensor is used, and merge adapters."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from phasetrace.console import join_and
from phasetrace.errors import CheckpointError, InputError, first_line
from phasetrace.models.loading.device_map import is_offloaded
from phasetrace.models.loading.weight_checks import is_harmless, left_out
from phasetrace.models.precision import matmul_precision
from phasetrace.models.self_check import tolerance, trial_ids
from phasetrace.models.temporary_modes import plain_inference

# With these, peft cannot merge every adapter, or not exactly.
_BEYOND_PLAIN_LORA = ("lora_bias", "trainable_token_indices", "layer_replication")
_KEEPS_EMBEDDINGS = "_keeps_embeddings"


def keep_embeddings(adapted: Any) -> None:
    """Mark a peft model whose embeddings differ from its base's, so that its checkpoints save them too."""
    vars(adapted)[_KEEPS_EMBEDDINGS] = True


def keeps_embeddings(adapted: Any) -> bool:
    """Return whether `keep_embeddings` has marked this peft model."""
    return _KEEPS_EMBEDDINGS in vars(adapted)


def merge_adapter(adapted: Any) -> Any:
    """Merge a peft model's adapter into its base, and return the plain model.

    Tied embeddings are untied first, so that neither takes the other's update. Raises `InputError` if the merge changes
    the model's output.
    """
    model = adapted.get_base_model()
    embeddings, head = _embedding_layers(model)
    if any(type(layer).__module__.startswith("peft") for layer in (embeddings, head)):
        shared = {id(weight) for weight in embeddings.parameters()}
        for module in head.modules():
            if id(dict(module.named_parameters(recurse=False)).get("weight")) in shared:
                module.weight = torch.nn.Parameter(module.weight.detach().clone())
    ids = torch.tensor(trial_ids(model.config.get_text_config().vocab_size, [8]), device=model.device)
    with plain_inference(adapted), matmul_precision(tf32=False):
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
    """Set `tie_word_embeddings` to False in the config if the head does not share the input embeddings.

    transformers loads a saved head that the config calls tied, but would overwrite it at the next `tie_weights`.
    """
    head = model.get_output_embeddings()
    if not hasattr(head, "weight") or head.weight is model.get_input_embeddings().weight:
        return
    for config in (model.config, model.config.get_text_config()):
        if getattr(config, "tie_word_embeddings", False):
            config.tie_word_embeddings = False


def _embedding_layers(model: Any) -> list[Any]:
    """Return the input embeddings and the LM head, which is None in a reward model."""
    return [model.get_input_embeddings(), model.get_output_embeddings()]


def apply_adapter(model: Any, folder: Path, to_train: bool) -> tuple[Any, list[str]]:
    """Apply the adapter in `folder` to a base model, and return the adapted model and notes for the user.

    With `to_train` the result is a peft model whose adapter is trainable. Otherwise it is a transformers model, with
    the adapter merged in where that is exact.
    """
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
    _resize_embeddings(model, stored, getattr(config, "trainable_token_indices", None) or [])
    base = (config.base_model_name_or_path, config.revision)
    config.inference_mode = not to_train
    _require_plain_lora(config, stored, [name for name, weight in model.named_parameters() if weight.is_meta])
    adapted = peft.get_peft_model(model, config)
    for name, module in adapted.named_modules():
        # peft puts an adapter's weights where its base layer's are, which for an offloaded layer is nowhere.
        if name.endswith(("lora_A", "lora_B")) and is_offloaded(module):
            module.to_empty(device=model.device)
    config.base_model_name_or_path, config.revision = base
    # peft passes over tensors that it cannot place, which would leave the base model measured in silence.
    expected = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    if missing := sorted(expected.keys() - stored.keys()):
        raise CheckpointError(f"The adapter lacks {join_and(missing, 2)}, which its config calls for.")
    unplaced = peft.set_peft_model_state_dict(adapted, stored).unexpected_keys
    if dropped := sorted(name for name in unplaced if not (is_harmless(name) or _is_second_copy(name, stored))):
        raise CheckpointError(f"The adapter has {join_and(dropped, 2)}, for which its base model has no place.")
    if to_train:
        names = [f"{name}.weight" for name, module in model.named_modules() if module in _embedding_layers(model)]
        if any(_base_name(key).endswith(tuple(names)) and key not in expected for key in stored):
            keep_embeddings(adapted)
        return adapted, left_out(unplaced)
    # Merging would round small updates away in half precision, and would change both of two tied embeddings.
    is_plain = config.peft_type == "LORA" and not any(getattr(config, name, None) for name in _BEYOND_PLAIN_LORA)
    adapts_embeddings = any(hasattr(layer, "base_layer") for layer in _embedding_layers(model))
    can_merge = is_plain and not adapts_embeddings and model.dtype.itemsize >= 4 and not is_offloaded(model)
    return adapted.merge_and_unload() if can_merge else adapted.get_base_model(), left_out(unplaced)


def _base_name(name: str) -> str:
    """Return the name that a tensor of the adapter's file has in the base model."""
    return name.replace(".token_adapter", "").replace(".base_layer", "")


def _is_second_copy(name: str, stored: dict[str, torch.Tensor]) -> bool:
    """Return whether a tensor only repeats another in the adapter's file.

    peft saves enlarged embeddings that are among the `modules_to_save` under two names, and also saves the trainable
    tokens of a tied head.
    """
    if name.endswith("trainable_tokens_delta") and name in stored:
        return any(key != name and torch.equal(tensor, stored[name]) for key, tensor in stored.items())
    plain = name.replace(".modules_to_save.", ".")
    return plain != name and name in stored and plain in stored and torch.equal(stored[name], stored[plain])


def _require_plain_lora(config: Any, stored: Iterable[str], offloaded: list[str]) -> None:
    """Refuse any adapter but plain LoRA on offloaded layers.

    Other kinds read or replace a base layer's weights, which an offloaded layer has only while it runs.
    """
    layers = tuple(name.rpartition(".")[0] + "." for name in offloaded)
    touching = [key for key in stored if key.removeprefix("base_model.model.").startswith(layers)]
    is_plain = getattr(config, "init_lora_weights", None) in (True, False, "gaussian")
    is_plain &= not getattr(config, "target_parameters", None)
    if touching and not (is_plain and all(key.endswith(("lora_A.weight", "lora_B.weight")) for key in touching)):
        raise CheckpointError("Only plain LoRA can be applied to an offloaded model. Merge this adapter first.")


def _resize_embeddings(model: Any, stored: dict[str, torch.Tensor], trained: list[int] | dict[str, list[int]]) -> None:
    """Resize the base model's embeddings and head to the vocabulary that the adapter was trained with.

    peft saves an added token's rows in a whole matrix, or alone if the token is among the `trained` ones, which are its
    `trainable_token_indices`. Any other added row was random and is lost, so that is an error.
    """
    embeddings, head = _embedding_layers(model)
    names = {module: name for name, module in model.named_modules()}
    by_layer = trained if isinstance(trained, dict) else {names[embeddings]: trained}

    def whole_rows(layer: Any) -> int:
        matrices = (tensor for key, tensor in stored.items() if _base_name(key).endswith(f"{names[layer]}.weight"))
        return len(next(matrices, layer.weight))

    size = max([whole_rows(embeddings), *(token + 1 for tokens in by_layer.values() for token in tokens)])
    if size == len(embeddings.weight):
        return
    for layer in [embeddings] if head is None or head.weight is embeddings.weight else [embeddings, head]:
        saved_alone = {token for name, tokens in by_layer.items() if names[layer].endswith(name) for token in tokens}
        if not saved_alone.issuperset(range(whole_rows(layer), size)):
            raise CheckpointError(
                f"The adapter was trained with added tokens, but holds no row of {names[layer]} for some of them. "
                "Give the enlarged model as --base, or save the adapter with save_embedding_layers=True."
            )
    model.resize_token_embeddings(size, mean_resizing=False)
