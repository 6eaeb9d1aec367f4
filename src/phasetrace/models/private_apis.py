"""Every use that phasetrace makes of private names in torch, transformers and accelerate.

None of them has a public equivalent. Each has a test in `tests/models/test_private_apis.py` that fails when the library
changes, so this is the file to look at after an upgrade.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from accelerate.utils import patch_environment
from torch import Tensor, nn
from transformers import masking_utils
from transformers.integrations import hub_kernels


def attention_implementation(config: Any) -> str:
    """Return the name of the attention kernel that a config names, such as "sdpa", "eager" or "flash_attention_2"."""
    return str(getattr(config, "_attn_implementation", None))


def model_from_config(model_class: Any, config: Any) -> Any:
    """Build a model of exactly this class in the config's dtype. The public `from_config` would choose the class."""
    return model_class._from_config(config)


def optional_weight_patterns(model: Any) -> Sequence[str]:
    """Return regular expressions for the weights that transformers does not report when a checkpoint lacks them."""
    return list(model._keys_to_ignore_on_load_missing or ())


def forwards_without_autocast(model: nn.Module) -> dict[nn.Module, Any]:
    """Return the original `forward` of each module that accelerate has wrapped for mixed precision."""
    return {module: module._original_forward for module in model.modules() if "_original_forward" in vars(module)}


def remove_distributed_hooks(model: nn.Module) -> None:
    """Take off the hooks with which FSDP 2 and tensor parallelism gather and split. The caller must restore them."""
    for hooks in (hooks for module in model.modules() for hooks in (module._forward_pre_hooks, module._forward_hooks)):
        for key, hook in list(hooks.items()):
            if str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.distributed."):
                del hooks[key]


def onednn_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """Apply a float32 linear layer with oneDNN's CPU kernel, which supports no gradients."""
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, layer.weight, layer.bias, "none", [], "")
    return outputs


def saving_on_any_rank(model: Any) -> AbstractContextManager[Any]:
    """Make `model.save_pretrained` write its files in this process. Recent transformers silently skips ranks but 0."""
    return mock.patch.object(model, "should_save_on_this_rank", lambda _: True, create=True)


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Stop transformers from downloading compiled GPU layers while a model loads. Some have no backward pass."""
    with ExitStack() as stack:
        stack.enter_context(patch_environment(USE_HUB_KERNELS="NO"))
        # Earlier versions read that variable only as they are imported.
        for name in ("_kernels_enabled", "_kernels_available"):
            if getattr(hub_kernels, name, None) is True:
                stack.enter_context(mock.patch.object(hub_kernels, name, False))
        yield


def _never_packed(_: Callable[..., Any], *__: Any, **___: Any) -> None:
    return None


def _skip_mask_unless_padded(original: Callable[..., bool], padding_mask: Any, *args: Any, **kwargs: Any) -> bool:
    return padding_mask is None and original(padding_mask, *args, **kwargs)


_MASK_PATCHES: dict[str, Any] = {
    "find_packed_sequence_indices": _never_packed,
    "_ignore_causal_mask_sdpa": _skip_mask_unless_padded,
}


@contextmanager
def without_mask_syncs(device: torch.device) -> Iterator[None]:
    """Stop transformers from reading its inputs to choose an attention mask, which waits for the GPU in every pass.

    The caller promises that no texts are packed into one row, and that it passes a mask only if there is padding.
    Other threads and other devices than CUDA see no change.
    """
    thread = threading.get_ident()

    def in_this_thread(original: Callable[..., Any], patch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return patch(original, *args, **kwargs) if threading.get_ident() == thread else original(*args, **kwargs)

    with ExitStack() as stack:
        for name, patch in _MASK_PATCHES.items():
            if device.type == "cuda" and (original := getattr(masking_utils, name, None)):
                stack.enter_context(mock.patch.object(masking_utils, name, partial(in_this_thread, original, patch)))
        yield
