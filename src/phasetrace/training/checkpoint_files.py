"""Write checkpoints and tensor files. Each appears by a rename, so that a kill leaves the old one or the new one."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from phasetrace.errors import InputError
from phasetrace.models.loading.adapters import keeps_embeddings
from phasetrace.models.loading.loader import quiet_transformers
from phasetrace.models.private_apis import saving_on_any_rank
from phasetrace.runs.lineage import PROGRESS_FILE
from phasetrace.runs.storage.atomic_files import explain_write_errors, write_json

# Always the same name, so that the next write clears whatever a kill has left.
_STAGING_FOLDER = ".unfinished"


def remove_unfinished_writes(run: Path) -> None:
    """Delete what a kill has left of any write. Only the process that is training into this run may call it."""
    for staging in [run / _STAGING_FOLDER, *run.glob(f"*/{_STAGING_FOLDER}")]:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def _staged(path: Path) -> Iterator[Path]:
    """Yield a path at which to write a file or a folder. Afterwards, sync it to disk and rename it to `path`."""
    staging = path.with_name(_STAGING_FOLDER)
    with explain_write_errors(path):
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        try:
            yield staging / path.name
            for file in filter(Path.is_file, staging.rglob("*")):
                with file.open("rb+") as stream:
                    os.fsync(stream.fileno())
            (staging / path.name).replace(path)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write a safetensors file."""
    with _staged(path) as temporary:
        safetensors.torch.save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, temporary)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file that a training needs in order to go on."""
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} is damaged or missing, so this training cannot go on. Branch from one of its checkpoints instead."
        ) from error


def write_checkpoint(folder: Path, model: Any, tokenizer: Any, progress: Any = None, **options: Any) -> None:
    """Write a Hugging Face checkpoint, with the training's `progress` as JSON. `options` go to `save_pretrained`."""
    with _staged(folder) as temporary, quiet_transformers(), saving_on_any_rank(model):
        if hasattr(model, "peft_config"):
            # Left to itself, peft asks the hub whether the vocabulary has changed, at every save.
            options["save_embedding_layers"] = keeps_embeddings(model)
        _repair_generation_config(model.get_base_model() if hasattr(model, "get_base_model") else model)
        model.save_pretrained(temporary, **options)
        model.generation_config.save_pretrained(temporary)
        tokenizer.save_pretrained(temporary)
        if progress:
            write_json(temporary / PROGRESS_FILE, progress)


def _repair_generation_config(model: Any) -> None:
    """Reduce a config that transformers loads but will not save, as with a temperature but no sampling, to its ids."""
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        ids = {name: getattr(model.generation_config, name) for name in ("bos_token_id", "eos_token_id")}
        model.generation_config = type(model.generation_config)(**ids)
