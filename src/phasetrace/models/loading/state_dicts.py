"""Find a Hugging Face model's weights in a bare state dict or a torch.distributed.checkpoint folder."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from phasetrace.checkpoints.state_files import DCP_METADATA
from phasetrace.console import join_and
from phasetrace.errors import CheckpointError

# torch.compile, activation checkpointing, FSDP 1 and Lightning Fabric put these into names, at any depth.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_forward_module)\.")
# What a loop saves beside the weights, when those are at the top level.
_TRAINING_STATE = re.compile(
    r"[^.]*(optim|sched|scaler|rng|random|train_state|data_?loader|step|iter|epoch|loss|ema|tokens_seen)[^.]*(\.|$)"
)
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|averaged|teacher|ref|reference)(?![a-z])")
# All that the pickle in a .metadata file needs. Any other name in it could run code.
_METADATA_NAMES = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata\.\w*(Metadata|Properties|Index|Meta|ENCODING)|filesystem\._StorageInfo)"
    r"|torch\.(Size|b?float\w+|u?int\d+|bool|complex\d+|serialization\._get_layout)"
    r"|pathlib(\._local)?\.(Pure)?(Posix|Windows)Path|collections\.OrderedDict"
)


def read_state_dict(folder: Path, empty_model: Any, allow_pickle: bool) -> Iterator[tuple[str, Tensor]]:
    """Yield the model's tensors under its own names, from the links to a checkpoint's files in `folder`.

    Nothing is filled in or dropped here. The caller loads them as any other weights, and checks them against the model.
    """
    if (folder / DCP_METADATA).exists():
        names, read = _open_distributed(folder, allow_pickle)
    else:
        names, read = _open_file(next(folder.iterdir()), allow_pickle)
    plain = {name: _WRAPPERS.sub("", name) for name in names}
    prefix = _prefix_of_model(plain.values(), empty_model)
    own = {name.partition(".")[0] for name in empty_model.state_dict()}
    for name in (name for name in names if plain[name].startswith(prefix)):
        short = plain[name].removeprefix(prefix)
        if short.partition(".")[0] in own or not _TRAINING_STATE.match(short):
            yield short, read(name)


def _prefix_of_model(names: Collection[str], model: Any) -> str:
    """Return what stands before the model's own names, such as `state_dict.module.`, judged by its token embeddings."""
    embeddings = model.get_input_embeddings().weight
    anchor = next(name for name, weight in model.named_parameters(remove_duplicate=False) if weight is embeddings)
    prefixes = [name.removesuffix(anchor) for name in names if f".{name}".endswith(f".{anchor}")]
    if not prefixes:
        raise CheckpointError(
            f"It has no {anchor}, so it is not a state dict of the model that --base names. It has "
            f"{join_and(list(names), 3) or 'no tensors'}. For a model of your own, give --loader."
        )
    trained = [prefix for prefix in prefixes if not _AVERAGED.search(prefix) and "optim" not in prefix] or prefixes
    if len(trained) > 1:
        raise CheckpointError(f"It holds several models, under {join_and(trained)}. Choose one with a --loader.")
    return trained[0]


def _open_file(path: Path, allow_pickle: bool) -> tuple[list[str], Callable[[str], Tensor]]:
    if path.suffix == ".safetensors":
        content: Any = load_file(path)
    else:
        content = torch.load(path, map_location="cpu", weights_only=not allow_pickle, mmap=zipfile.is_zipfile(path))
    tensors = dict(_flatten(content.state_dict() if isinstance(content, torch.nn.Module) else content, ""))
    if any(hasattr(tensor, "full_tensor") for tensor in tensors.values()):
        raise CheckpointError(
            "It holds one process's shards. Save the whole state, or use torch.distributed.checkpoint."
        )
    return list(tensors), tensors.__getitem__


def _flatten(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(inner, f"{name}.{key}" if name else str(key))


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not _METADATA_NAMES.fullmatch(f"{module}.{name}"):
            raise pickle.UnpicklingError(f"{module}.{name}")
        return super().find_class(module, name)


def _open_distributed(folder: Path, allow_pickle: bool) -> tuple[list[str], Callable[[str], Tensor]]:
    """Each tensor is put together from its shards when it is asked for, so the optimizer's are never read."""
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import load

    with (folder / DCP_METADATA).open("rb") as stream:
        metadata = (pickle.Unpickler if allow_pickle else _MetadataUnpickler)(stream).load()
    tensors = {name: about for name, about in metadata.state_dict_metadata.items() if hasattr(about, "size")}
    if missing := sorted(
        {info.relative_path for info in metadata.storage_data.values()} - {*(p.name for p in folder.iterdir())}
    ):
        raise CheckpointError(f"Its {DCP_METADATA} names {join_and(missing)}, which it does not have.")

    class Reader(FileSystemReader):
        def read_metadata(self, *_: Any, **__: Any) -> Any:
            return metadata

    def read(name: str) -> Tensor:
        wanted = {name: torch.empty(tensors[name].size, dtype=tensors[name].properties.dtype)}
        try:
            with warnings.catch_warnings(action="ignore"):
                load(wanted, storage_reader=Reader(folder), no_dist=True)
        except CheckpointException as error:
            # That class is no `Exception`, and would end the whole sweep.
            raise CheckpointError(
                f"Its shards of {name} cannot be read: {next(iter(error.failures.values()))[0]}"
            ) from None
        return wanted[name]

    return list(tensors), read
