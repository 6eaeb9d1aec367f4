"""Recognise the folders of runs, n-gram indexes and models, so that no output overwrites their files."""

import re
from pathlib import Path

from phasetrace.errors import InputError

RUN_MANIFEST, INDEX_MANIFEST = "run.json", "phasetrace.json"

_RUN_FILES = re.compile(
    r"run\.json|report\.html|steps\.jsonl|\.locks"
    r"|arrays|base|cache|checkpoints|claims|details|earlier|inputs|metrics|resume|rollouts|samples|scores"
)
_INDEX_FILES = re.compile(
    r"phasetrace\.json|\.lock|tokenizer|(tokenized|table|offset|metadata|metaoff|unigram|sources)\.\d+"
)
_MODEL_FILES = re.compile(
    r"(\w+_)?config\.json|.*\.index\.json|(tokenizer|vocab|merges|chat_template)\.\w+"
    r"|(special_tokens_map|added_tokens|trainer_state|progress)\.json|.*\.(safetensors|bin|pth?|model|tiktoken|py)"
)
_FILES_BY_KIND = {"run": _RUN_FILES, "index": _INDEX_FILES, "model": _MODEL_FILES}
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")


def folder_kind(folder: Path) -> str | None:
    """Return `run`, `index` or `model` by what a folder holds, or None for any other folder."""
    if (folder / RUN_MANIFEST).is_file() and any((folder / name).is_dir() for name in (".locks", "metrics", "claims")):
        return "run"
    if (folder / INDEX_MANIFEST).is_file() or (folder / "tokenized.0").is_file():
        return "index"
    has_config = any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))
    has_weights = has_config and any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES)
    return "model" if has_weights or (folder / "tokenizer_config.json").is_file() else None


def refuse_protected_path(path: Path) -> None:
    """Raise an `InputError` if the path is, or would become, part of a run, an index or a model."""
    # A model in the hub's cache is a folder of links, so both ends of a link count.
    for spelling in (path.absolute().parent.resolve() / path.name, path.resolve()):
        for part in (spelling, *spelling.parents[:-1]):
            kinds = [kind for kind, names in _FILES_BY_KIND.items() if names.fullmatch(part.name.casefold())]
            if kinds and (kind := folder_kind(part.parent)) in kinds:
                owner = f"the {kind} {part.parent}"
                raise InputError(f"{path} belongs to {owner}, and is never written over. Name another place.")


def check_output_folder(folder: Path, kind: str) -> None:
    """Raise an `InputError` unless the folder is new, empty, or already of this `kind`: `run` or `index`."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a new or empty folder for the {kind}.")
    # In this order, because another process may be creating the same run.
    occupied = folder.is_dir() and any(not child.name.startswith(".") for child in folder.iterdir())
    if not (folder / (RUN_MANIFEST if kind == "run" else INDEX_MANIFEST)).is_file():
        if occupied:
            expected = "a run" if kind == "run" else "an index that phasetrace built"
            raise InputError(f"{folder} holds other files and is not {expected}. Name a new or empty folder.")
        refuse_protected_path(folder)
