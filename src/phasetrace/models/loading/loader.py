"""Load a model and its tokenizer from a checkpoint's files, checking every weight and explaining any failure."""

import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import patch_environment
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.console import log
from phasetrace.errors import CheckpointError, first_line, is_disk_full
from phasetrace.machine import return_freed_pages
from phasetrace.models.device_memory import is_out_of_memory
from phasetrace.models.loading.adapters import apply_adapter, declare_untied, merge_adapter
from phasetrace.models.loading.dequantize import dequantize
from phasetrace.models.loading.device_map import choose_device, placement_of
from phasetrace.models.loading.merged_adapters import includes_adapter
from phasetrace.models.loading.peft_wrapped_weights import lora_factor_names, split_wrapped_weights
from phasetrace.models.loading.state_dicts import read_state_dict
from phasetrace.models.loading.weight_checks import check_loaded_weights, require_named_once, require_same_weights
from phasetrace.models.loading.weight_files import StoredTensors, save_model_copy
from phasetrace.models.private_apis import without_hub_kernels


def load_model(
    folder: Path, scratch: Callable[[], Path], options: LoadOptions, *, to_train: bool = False
) -> tuple[Any, Any, list[str]]:
    """Load a causal language model, and return it with its tokenizer and notes for the user.

    `folder` comes from `Downloads.linked_folder`, and `scratch` returns a new temporary folder at each call. An
    offloaded model goes on reading from both. With `to_train`, the model stays on one device, and an adapter is left
    unmerged and trainable.
    """
    device = choose_device(options.device)
    with _loading(folder, options):
        empty = empty_model(folder / "model", options)
        if (folder / "state").is_dir():
            # As a Hugging Face model's files, so that it is loaded, checked and offloaded as those are.
            tensors = read_state_dict(folder / "state", empty, options.allow_pickle)
            save_model_copy(folder / "model", converted := scratch() / "model", tensors)
            stored, adapter, notes = StoredTensors(converted), None, list[str]()
        else:
            stored, adapter, notes = _weights_and_adapter(folder, empty.base_model_prefix, options, to_train)
        if is_wrapped := bool(lora_factor_names(stored)):
            stored, adapter = split_wrapped_weights(stored, folder / "lora" / "settings.json", scratch())
        device_map: Any = None if device.type == "cpu" else {"": device}
        if not to_train and (placement := placement_of(empty, options)).devices:
            log.info("  It does not fit on %s. %s", device, placement)
            device_map = placement.device_map(empty)
        model, weight_notes = _load_weights(stored, empty.base_model_prefix, scratch, options, device_map)
        if device_map and device.type == "cpu":
            # Offloading leaves small objects among each block's freed activations, which glibc then cannot reuse. That
            # would add 2 GB to a 12B model, just where memory is short.
            for name in placement.devices:
                model.get_submodule(name).register_forward_hook(lambda *_: return_freed_pages())
        model, adapter_notes = apply_adapter(model, adapter, to_train) if adapter else (model, [])
        if is_wrapped and to_train:
            # Its base is in no folder that a new adapter could name.
            model = merge_adapter(model).requires_grad_(True)
        return model.eval(), load_tokenizer(folder, options), notes + weight_notes + adapter_notes


def load_reward_model(folder: Path, scratch: Callable[[], Path], options: LoadOptions) -> tuple[Any, Any]:
    """Load a sequence classifier that gives one score, and its tokenizer. The arguments are as in `load_model`."""
    with _loading(folder, options):
        prefix = empty_model(folder / "model", options, AutoModelForSequenceClassification).base_model_prefix
        stored, adapter, _ = _weights_and_adapter(folder, prefix, options, to_train=False)
        in_adapter = {name.removeprefix("base_model.model.") for name in (StoredTensors(adapter) if adapter else ())}
        model, _ = _load_weights(stored, prefix, scratch, options, None, in_reward_adapter=in_adapter)
        if adapter:
            model, _ = apply_adapter(model, adapter, to_train=False)
        return model.to(choose_device(options.device)).eval(), load_tokenizer(folder, options)


def _weights_and_adapter(
    folder: Path, prefix: str, options: LoadOptions, to_train: bool
) -> tuple[StoredTensors, Path | None, list[str]]:
    """Return the whole weights, the folder of an adapter that is still to be applied, and notes for the user."""
    if options.allow_pickle:
        _keep_tensors_only(folder)
    stored = StoredTensors(folder / "model")
    shards, adapter, original = folder / "shards", folder / "adapter", folder / "original"
    if shards.is_dir():
        require_same_weights(stored, StoredTensors(shards), prefix)
    if original.is_dir() and includes_adapter(stored, original, adapter, prefix):
        # A training goes on with the adapter, and its checkpoints name the base that this one names.
        if to_train:
            return StoredTensors(original), adapter, []
        return stored, None, ["Its whole weights have the adapter beside them merged in, so it is not applied again."]
    return stored, adapter if adapter.is_dir() else None, []


def load_weightless(folder: Path, options: LoadOptions) -> tuple[Any, Any]:
    """Return a model on the meta device, which has only its shapes and generation config, and its tokenizer."""
    with _loading(folder, options):
        model = empty_model(folder / "model", options)
        if (folder / "model" / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder / "model")
        return model, load_tokenizer(folder, options)


def empty_model(folder: Path, options: LoadOptions, auto_class: Any = AutoModelForCausalLM) -> Any:
    """Build the model that the config.json in `folder` describes on the meta device, so that it takes no memory."""
    with _loading(folder.parent, options), torch.device("meta"):
        config, dtype = _load_config(folder, options), getattr(torch, options.weights_dtype)
        return auto_class.from_config(config, dtype=dtype, trust_remote_code=options.trust_remote_code)


def _load_config(folder: Path, options: LoadOptions) -> Any:
    # A saved config may name an attention kernel on the hub, which transformers would download and run.
    return AutoConfig.from_pretrained(folder, trust_remote_code=options.trust_remote_code, attn_implementation=None)


def load_tokenizer(folder: Path, options: LoadOptions) -> Any:
    """Return the tokenizer among a checkpoint's linked files, or None if it has none."""
    if not (folder / "tokenizer").is_dir():
        return None
    with _loading(folder, options):
        return AutoTokenizer.from_pretrained(folder / "tokenizer", trust_remote_code=options.trust_remote_code)


@contextmanager
def _loading(folder: Path, options: LoadOptions) -> Iterator[None]:
    """Set transformers up for loading, and turn its errors into `CheckpointError`s that say what to do."""
    try:
        # Under accelerate's FSDP settings, transformers would leave the weights empty on every rank but the first.
        with quiet_transformers(), patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="False"), without_hub_kernels():
            yield
    except Exception as error:
        if isinstance(error, CheckpointError) or is_disk_full(error):
            raise
        raise CheckpointError(_explain_failure(error, folder, choose_device(options.device))) from error


def _explain_failure(error: Exception, folder: Path, device: torch.device) -> str:
    if is_out_of_memory(error):
        return f"It does not fit in the memory of {device}. Try --dtype bfloat16, --memory, or another --device."
    if isinstance(error, pickle.UnpicklingError):
        return "Its weights are a pickle with more than tensors in it, which can run code. Opt in with --allow-pickle."
    if "trust_remote_code" in str(error):
        return "It needs to run its own Python code. If you trust its authors, opt in with --trust-remote-code."
    return f"It cannot be loaded: {first_line(error).replace(f'{folder}/', '')}"


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence the logs, warnings and progress bars of transformers, peft and accelerate inside the block.

    They would name a temporary folder. We report what matters ourselves, under the checkpoint's real name.
    """
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    offloading = logging.get_logger("accelerate.big_modeling")
    offloading.disabled, was_disabled = True, offloading.disabled
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="peft|transformers")
            yield
    finally:
        offloading.disabled = was_disabled
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _load_weights(
    stored: StoredTensors,
    prefix: str,
    scratch: Callable[[], Path],
    options: LoadOptions,
    device_map: Any,
    in_reward_adapter: set[str] | None = None,
) -> tuple[Any, list[str]]:
    """Load the whole weights with transformers, check them, and return the model and notes for the user.

    With `in_reward_adapter`, it is a reward model. Its files may lack the tensors named there, which its adapter has.
    """
    config, dtype = _load_config(stored.folder, options), getattr(torch, options.weights_dtype)
    require_named_once(stored, prefix)
    stored.add_missing_index()
    folder, notes = dequantize(stored, config, dtype, scratch)
    stored.release_pickle()
    if in_reward_adapter:
        config.num_labels = 1
    auto_class = AutoModelForCausalLM if in_reward_adapter is None else AutoModelForSequenceClassification
    model, report = auto_class.from_pretrained(
        folder,
        config=config,
        dtype=dtype,
        device_map=device_map,
        offload_folder=scratch() if "disk" in (device_map or {}).values() else None,
        trust_remote_code=options.trust_remote_code,
        use_kernels=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    if in_reward_adapter is not None:
        report["missing_keys"] = set(report["missing_keys"]) - in_reward_adapter
        if config.num_labels != 1 or any(not name.startswith(f"{prefix}.") for name in report["missing_keys"]):
            raise CheckpointError("It is not a reward model: it has no trained head that gives one score.")
    notes += check_loaded_weights(model, report, stored, is_reward=in_reward_adapter is not None)
    declare_untied(model)
    return model, notes


def _keep_tensors_only(folder: Path) -> None:
    """Replace each link to a .bin file with a copy that holds only its tensors.

    transformers opens no other kind of pickle, whatever its `weights_only` says.
    """
    for link in folder.glob("*/*.bin"):
        content = torch.load(link, map_location="cpu", weights_only=False)
        # The link first, or saving would write through it into the user's file.
        link.unlink()
        torch.save({name: value for name, value in content.items() if isinstance(value, torch.Tensor)}, link)
