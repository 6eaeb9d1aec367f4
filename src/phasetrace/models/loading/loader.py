"""From a checkpoint's files to a model in memory, with every weight accounted for."""

import json
import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from accelerate.utils import patch_environment
from safetensors import safe_open
from transformers.integrations import hub_kernels

from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.console import log
from phasetrace.errors import CheckpointError, InputError, first_line, is_disk_full
from phasetrace.machine import launch_rank, launched_here
from phasetrace.models.device_memory import is_out_of_memory
from phasetrace.models.loading.adapters import declare_untied, merged, with_adapter
from phasetrace.models.loading.dequantize import dequantized
from phasetrace.models.loading.device_map import ModelShape, Placement, free_on_gpus, place
from phasetrace.models.loading.merged_adapters import includes_adapter
from phasetrace.models.loading.peft_wrapped_weights import unwrapped
from phasetrace.models.loading.weight_checks import require_accounted, require_named_once, require_same_weights
from phasetrace.models.loading.weight_files import StoredTensors


def choose_device(name: str) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, present in available.items() if present)
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"There is no device {name!r}. Choose auto, cpu, cuda, cuda:N or mps.") from None
    if not available.get(device.type) or (device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()):
        raise InputError(f"The device {name} is not available here. Choose auto or cpu.")
    if name != "cuda":
        return device
    here = launched_here()
    return torch.device("cuda", here[0] % torch.cuda.device_count() if here else torch.cuda.current_device())


def load(
    folder: Path, scratch: Callable[[], Path], options: LoadOptions, *, to_train: bool = False
) -> tuple[Any, Any, list[str]]:
    """The model, its tokenizer, and notes for the user, from a folder that `Downloads.staged` laid out.

    A model that is offloaded goes on reading from there, and from `scratch`. `to_train` keeps it on one device, and
    leaves an adapter apart from its base, and trainable.
    """
    device = choose_device(options.device)
    with _explaining(folder, options):
        empty = skeleton(folder / "model", options)
        whole, adapter, notes = _parts(folder, empty.base_model_prefix, options, to_train)
        whole, adapter = (parted := unwrapped(whole, folder / "lora" / "settings.json", scratch)) or (whole, adapter)
        device_map: Any = None if device.type == "cpu" else {"": device}
        if not to_train and (placement := placement_of(empty, options)).devices:
            log.info("  It does not fit on %s. %s", device, placement)
            device_map = placement.device_map(empty)
        model, more = _model(whole, empty.base_model_prefix, scratch, options, device_map)
        if adapter:
            model, beside = with_adapter(model, adapter, to_train)
            more += beside
        if parted and to_train:
            # Its base is in no folder that a new adapter could name.
            model = merged(model).requires_grad_(True)
        return model.eval(), _tokenizer(folder, options), notes + more


def load_reward_model(folder: Path, scratch: Callable[[], Path], options: LoadOptions) -> tuple[Any, Any]:
    """A sequence classifier that gives one score, and its tokenizer."""
    with _explaining(folder, options):
        with torch.device("meta"):
            empty = transformers.AutoModelForSequenceClassification.from_config(
                _config(folder / "model", options), trust_remote_code=options.trust_remote_code
            )
        whole, adapter, _ = _parts(folder, empty.base_model_prefix, options, to_train=False)
        head = {name.removeprefix("base_model.model.") for name in (StoredTensors(adapter) if adapter else ())}
        model, _ = _model(whole, empty.base_model_prefix, scratch, options, None, head_in_adapter=head)
        if adapter:
            model, _ = with_adapter(model, adapter, to_train=False)
        return model.to(choose_device(options.device)).eval(), _tokenizer(folder, options)


def _parts(folder: Path, prefix: str, options: LoadOptions, to_train: bool) -> tuple[Path, Path | None, list[str]]:
    """The folder of the whole weights, that of an adapter which is still to be applied, and notes for the user."""
    whole, shards, adapter, original = (folder / part for part in ("model", "shards", "adapter", "original"))
    if options.allow_pickle:
        _keep_tensors_only(folder)
    if shards.is_dir():
        require_same_weights(StoredTensors(whole), StoredTensors(shards), prefix)
    if original.is_dir() and includes_adapter(whole, original, adapter, prefix):
        # A training goes on with the adapter, and its checkpoints name the base that this one names.
        if to_train:
            return original, adapter, []
        return whole, None, ["Its whole weights have the adapter beside them merged in, so it is not applied again."]
    return whole, adapter if adapter.is_dir() else None, []


def load_weightless(folder: Path, options: LoadOptions) -> tuple[Any, Any]:
    """A model that has only its shapes and its stop tokens, and the tokenizer."""
    with _explaining(folder, options):
        model = skeleton(folder / "model", options)
        if (folder / "model" / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder / "model")
        return model, _tokenizer(folder, options)


def skeleton(folder: Path, options: LoadOptions) -> Any:
    trust = {"trust_remote_code": options.trust_remote_code}
    with _explaining(folder.parent, options), torch.device("meta"):
        config = _config(folder, options)
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=getattr(torch, options.weights_dtype), **trust
        )


def placement_of(model: Any, options: LoadOptions) -> Placement:
    """In a launch, the other GPUs are other processes'."""
    device = choose_device(options.device)
    gpus = free_on_gpus(device, spread=options.device in ("auto", "cuda") and launch_rank() is None)
    return place(ModelShape.of(model), device, gpus, options)


def _config(folder: Path, options: LoadOptions) -> Any:
    # A saved config may name an attention kernel on the hub, which transformers would download and run.
    return transformers.AutoConfig.from_pretrained(
        folder, trust_remote_code=options.trust_remote_code, attn_implementation=None
    )


def _tokenizer(folder: Path, options: LoadOptions) -> Any:
    return transformers.AutoTokenizer.from_pretrained(folder / "tokenizer", trust_remote_code=options.trust_remote_code)


@contextmanager
def _explaining(folder: Path, options: LoadOptions) -> Iterator[None]:
    try:
        with quiet(), in_every_process(), _without_hub_kernels():
            yield
    except Exception as error:
        if isinstance(error, CheckpointError) or is_disk_full(error):
            raise
        raise CheckpointError(_explained(error, folder, choose_device(options.device))) from error


def _explained(error: Exception, folder: Path, device: torch.device) -> str:
    if is_out_of_memory(error):
        return f"It does not fit in the memory of {device}. Try --dtype bfloat16, --memory, or another --device."
    if isinstance(error, pickle.UnpicklingError):
        return "Its weights are a pickle with more than tensors in it, which can run code. Opt in with --allow-pickle."
    if "trust_remote_code" in str(error):
        return "It needs to run its own Python code. If you trust its authors, opt in with --trust-remote-code."
    return f"It cannot be loaded: {first_line(error).replace(f'{folder}/', '')}"


def in_every_process() -> AbstractContextManager[None]:
    """Under accelerate's FSDP settings, transformers would leave the weights empty in all processes but the first."""
    patched: AbstractContextManager[None] = patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="False")
    return patched


@contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """On a GPU, transformers would download compiled layers and run them, and some have no backward pass."""
    with ExitStack() as stack:
        stack.enter_context(patch_environment(USE_HUB_KERNELS="NO"))
        # Earlier versions read that variable only as they are imported.
        for name in ("_kernels_enabled", "_kernels_available"):
            if getattr(hub_kernels, name, None) is True:
                stack.enter_context(mock.patch.object(hub_kernels, name, False))
        yield


@contextmanager
def quiet() -> Iterator[None]:
    """We report what matters about loading ourselves, under the checkpoint's real name."""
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


def _model(
    folder: Path,
    prefix: str,
    scratch: Callable[[], Path],
    options: LoadOptions,
    device_map: Any,
    head_in_adapter: set[str] | None = None,
) -> tuple[Any, list[str]]:
    """With `head_in_adapter`, it is a reward model, whose files may lack the tensors named there."""
    config, dtype, stored = _config(folder, options), getattr(torch, options.weights_dtype), StoredTensors(folder)
    scores, names = head_in_adapter is not None, set(stored)
    require_named_once(stored, prefix)
    _index_loose_shards(folder)
    folder, notes = dequantized(folder, stored, config, dtype, scratch)
    # It may hold a whole pickle in memory.
    del stored
    if head_in_adapter:
        config.num_labels = 1
    kind = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModelForCausalLM
    model, report = kind.from_pretrained(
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
    if head_in_adapter is not None:
        report["missing_keys"] = set(report["missing_keys"]) - head_in_adapter
        if config.num_labels != 1 or any(not name.startswith(f"{prefix}.") for name in report["missing_keys"]):
            raise CheckpointError("It is no reward model: it has no trained head that gives one score.")
    notes += require_accounted(model, report, names, scores=scores)
    declare_untied(model)
    return model, notes


def _keep_tensors_only(folder: Path) -> None:
    """transformers opens no other kind of pickle, whatever its `weights_only` says."""
    for link in folder.glob("*/*.bin"):
        content = torch.load(link, map_location="cpu", weights_only=False)
        # The link first, or saving would write through it into the user's file.
        link.unlink()
        torch.save({name: value for name, value in content.items() if isinstance(value, torch.Tensor)}, link)


def _index_loose_shards(folder: Path) -> None:
    index, shards = folder / "model.safetensors.index.json", sorted(folder.glob("*-of-*.safetensors"))
    if shards and not index.exists():
        weight_map = {}
        for shard in shards:
            with safe_open(shard, "pt") as tensors:
                weight_map.update(dict.fromkeys(tensors.keys(), shard.name))
        index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
