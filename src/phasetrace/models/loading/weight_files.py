"""The tensors in a folder's weight files, read one at a time, and whether two folders hold the same ones."""

import zipfile
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from phasetrace.errors import CheckpointError


class StoredTensors(Mapping[str, Tensor]):
    """By the names that they have in the files."""

    def __init__(self, folder: Path) -> None:
        self.files = sorted(path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin"))
        self._places: dict[str, Path] = {}
        self._types: dict[str, str] = {}
        self._unpickled: tuple[Path, dict[str, Any]] | None = None
        for path in self.files:
            for name, kind in self._types_in(path).items():
                # transformers would take whichever comes last, whatever the index says.
                if name in self._places and not same_values(self[name], self._read(path, name)):
                    raise CheckpointError(
                        f"It has {name} in both {self._places[name].name} and {path.name}, with different values."
                    )
                self._places[name], self._types[name] = path, kind

    def __getitem__(self, name: str) -> Tensor:
        return self._read(self._places[name], name)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def float8(self) -> list[str]:
        return [name for name, kind in self._types.items() if kind.startswith(("F8", "torch.float8"))]

    def integers(self) -> list[str]:
        return [name for name, kind in self._types.items() if kind.startswith(("I", "U", "torch.int", "torch.uint"))]

    def _types_in(self, path: Path) -> dict[str, str]:
        if path.suffix == ".bin":
            return {name: str(one.dtype) for name, one in self._pickle(path).items() if isinstance(one, Tensor)}
        with safe_open(path, "pt") as file:
            return {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118

    def _read(self, path: Path, name: str) -> Tensor:
        if path.suffix == ".bin":
            tensor: Tensor = self._pickle(path)[name]
            return tensor
        with safe_open(path, "pt") as file:
            tensor = file.get_tensor(name)
        return tensor

    def _pickle(self, path: Path) -> dict[str, Any]:
        if not self._unpickled or self._unpickled[0] != path:
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            self._unpickled = path, content
        return self._unpickled[1]


def same_values(first: Tensor, second: Tensor) -> bool:
    """A tensor that was rounded to another type is still the same."""
    if first.shape != second.shape:
        return False
    return torch.equal(first.to(second.dtype), second) or torch.equal(first, second.to(first.dtype))


def counterpart(name: str, others: Container[str], prefix: str) -> str | None:
    """Files are saved with or without the `prefix` under which a model keeps its blocks, such as `transformer`."""
    spellings = (name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}")
    return next((one for one in spellings if one in others), None)


def is_tied_copy(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """Of two tied embeddings, some files hold both and others one."""
    tensor = tensors[name]
    return tensor.ndim == 2 and any(other != name and same_values(tensor, tensors[other]) for other in tensors)
