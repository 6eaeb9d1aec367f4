"""Checkpoints and tensors on disk. Each appears by rename, so that a kill leaves the old state or the new one."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from phasetrace.errors import InputError
from phasetrace.models.loading.adapters import keeps_embeddings
from phasetrace.models.loading.loader import quiet
from phasetrace.runs.lineage import PROGRESS_FILE
from phasetrace.runs.storage.atomic_files import write_json, writing

_SCRATCH = ".unfinished"


def clear_unfinished(run: Path) -> None:
    """What a kill left of a write. Only for the one process that is training into this run."""
    for scratch in [run / _SCRATCH, *run.glob(f"*/{_SCRATCH}")]:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _appearing(path: Path) -> Iterator[Path]:
    # One name, so that what a kill leaves behind is cleared by the next write.
    scratch = path.with_name(_SCRATCH)
    with writing(path):
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        try:
            yield scratch / path.name
            for file in filter(Path.is_file, scratch.rglob("*")):
                with file.open("rb+") as stream:
                    os.fsync(stream.fileno())
            (scratch / path.name).replace(path)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with _appearing(path) as temporary:
        safetensors.torch.save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, temporary)


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{path} is damaged or missing, so this training cannot go on. Branch from one of its checkpoints instead."
        ) from error


def write_checkpoint(
    folder: Path, model: Any, tokenizer: Any, progress: Mapping[str, Any] | None = None, **options: Any
) -> None:
    with _appearing(folder) as temporary, quiet():
        # Left to itself, peft asks the hub whether the vocabulary has changed, at every save.
        options |= {"save_embedding_layers": keeps_embeddings(model)} if hasattr(model, "peft_config") else {}
        _make_savable(model)
        # In a launch, transformers would silently write nothing for a process that trains a model of its own.
        vars(model)["should_save_on_this_rank"] = lambda _: True
        try:
            model.save_pretrained(temporary, **options)
        finally:
            del vars(model)["should_save_on_this_rank"]
        model.generation_config.save_pretrained(temporary)
        tokenizer.save_pretrained(temporary)
        if progress:
            write_json(temporary / PROGRESS_FILE, progress)


def _make_savable(model: Any) -> None:
    """transformers loads, but refuses to save, a generation config that has a temperature and does not sample."""
    holder = model.get_base_model() if hasattr(model, "get_base_model") else model
    try:
        holder.generation_config.validate(strict=True)
    except ValueError:
        ids = {name: getattr(holder.generation_config, name) for name in ("bos_token_id", "eos_token_id")}
        holder.generation_config = type(holder.generation_config)(**ids)
