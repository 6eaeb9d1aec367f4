"""Read the tensors in a folder's weight files one at a time, compare tensors, and save a changed copy in shards."""

import json
import shutil
import zipfile
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import cast

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from phasetrace.errors import CheckpointError
from phasetrace.runs.storage.atomic_files import explain_write_errors

_INDEX = "model.safetensors.index.json"
_SHARD_BYTES = 2**28


class StoredTensors(Mapping[str, Tensor]):
    """A mapping from names to the tensors in a folder's .safetensors and .bin files. Each is read on access."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = sorted(path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin"))
        self._paths: dict[str, Path] = {}
        self._dtypes: dict[str, str] = {}
        self._unpickled: tuple[Path, dict[str, Tensor]] | None = None
        for path in self.files:
            for name, dtype in self._dtypes_in(path).items():
                # transformers would take whichever comes last, whatever the index says.
                if name in self._paths and not same_values(self[name], self._read(path, name)):
                    raise CheckpointError(
                        f"It has {name} in both {self._paths[name].name} and {path.name}, with different values."
                    )
                self._paths[name], self._dtypes[name] = path, dtype

    def __getitem__(self, name: str) -> Tensor:
        return self._read(self._paths[name], name)

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def float8_names(self) -> list[str]:
        """Return the names of the tensors that are stored in an FP8 format."""
        return [name for name, dtype in self._dtypes.items() if dtype.startswith(("F8", "torch.float8"))]

    def integer_names(self) -> list[str]:
        """Return the names of the tensors that are stored as integers."""
        return [name for name, dtype in self._dtypes.items() if dtype.startswith(("I", "U", "torch.int", "torch.uint"))]

    def release_pickle(self) -> None:
        """Free the .bin file that was read last, which may be held in memory whole."""
        self._unpickled = None

    def add_missing_index(self) -> None:
        """Write an index for safetensors shards that have none, since transformers cannot load them without it."""
        if any(self.folder.glob("*-of-*.safetensors")) and not (self.folder / _INDEX).exists():
            _write_index(self.folder, {name: path.name for name, path in self._paths.items()})

    def _dtypes_in(self, path: Path) -> dict[str, str]:
        if path.suffix == ".bin":
            return {name: str(value.dtype) for name, value in self._pickle(path).items() if isinstance(value, Tensor)}
        with safe_open(path, "pt") as file:
            return {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118

    def _read(self, path: Path, name: str) -> Tensor:
        if path.suffix == ".bin":
            return self._pickle(path)[name]
        with safe_open(path, "pt") as file:
            return cast(Tensor, file.get_tensor(name))

    def _pickle(self, path: Path) -> dict[str, Tensor]:
        if not self._unpickled or self._unpickled[0] != path:
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            self._unpickled = path, content
        return self._unpickled[1]


def save_model_copy(source: Path, target: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Copy the model folder `source` to `target`, with `tensors` in place of its weights.

    They are written a shard at a time, so that this works for a model that is larger than the memory.
    """
    with explain_write_errors(target):
        target.mkdir(parents=True)
        for path in source.iterdir():
            if not path.name.endswith((".safetensors", ".bin", ".index.json")):
                shutil.copyfile(path, target / path.name)
        weight_map: dict[str, str] = {}
        for index, shard in enumerate(_shards(tensors)):
            save_file(shard, target / (file_name := f"model-{index}.safetensors"), {"format": "pt"})
            weight_map |= dict.fromkeys(shard, file_name)
        _write_index(target, weight_map)


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if size > _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        # A copy, since safetensors saves no two tensors that share memory.
        shard[name], size = tensor.clone(memory_format=torch.contiguous_format), size + tensor.nbytes
    yield shard


def _write_index(folder: Path, weight_map: dict[str, str]) -> None:
    (folder / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def same_values(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors are equal, or one is the other rounded to another dtype."""
    if first.shape != second.shape:
        return False
    return torch.equal(first.to(second.dtype), second) or torch.equal(first, second.to(first.dtype))


def counterpart(name: str, others: Container[str], prefix: str) -> str | None:
    """Return the name that the same tensor has among `others`, or None if it is not there.

    Files are saved with or without the `prefix` under which a model keeps its blocks, such as `transformer`.
    """
    spellings = (name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}")
    return next((spelling for spelling in spellings if spelling in others), None)


def is_tied_copy(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """Return whether a matrix equals another in `tensors`. Some files hold both of two tied embeddings."""
    tensor = tensors[name]
    return tensor.ndim == 2 and any(other != name and same_values(tensor, tensors[other]) for other in tensors)
