"""Telling the folders of runs, indexes and models, and the files that belong to them."""

import re
from pathlib import Path

from phasetrace.errors import InputError

RUN_MANIFEST, INDEX_MANIFEST = "run.json", "phasetrace.json"

_OF_A_RUN = re.compile(
    r"run\.json|report\.html|steps\.jsonl|\.locks"
    r"|arrays|base|cache|checkpoints|claims|details|earlier|inputs|metrics|resume|samples|scores"
)
_OF_AN_INDEX = re.compile(r"phasetrace\.json|\.lock|tokenizer|(tokenized|table|offset|metadata|metaoff|unigram)\.\d+")
_OF_A_MODEL = re.compile(
    r"(\w+_)?config\.json|.*\.index\.json|(tokenizer|vocab|merges|chat_template)\.\w+"
    r"|(special_tokens_map|added_tokens|trainer_state|progress)\.json|.*\.(safetensors|bin|pth?|model|tiktoken|py)"
)
_PARTS = {"run": _OF_A_RUN, "index": _OF_AN_INDEX, "model": _OF_A_MODEL}
_WITH_ARTICLE = {"run": "a run", "index": "an index that phasetrace built"}
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")


def store_kind(folder: Path) -> str | None:
    """`run`, `index`, `model`, or None for any other folder."""
    if (folder / RUN_MANIFEST).is_file() and any((folder / name).is_dir() for name in (".locks", "metrics", "claims")):
        return "run"
    if (folder / INDEX_MANIFEST).is_file() or (folder / "tokenized.0").is_file():
        return "index"
    has_config = any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))
    has_weights = has_config and any(any(folder.glob(pattern)) for pattern in _WEIGHTS)
    return "model" if has_weights or (folder / "tokenizer_config.json").is_file() else None


def refuse_parts(path: Path) -> None:
    if held := store_holding(path):
        raise InputError(f"{path} belongs to the {held[0]} {held[1]}, and is never written over. Name another place.")


def check_folder(folder: Path, kind: str) -> None:
    """Refuse a place at which there is no `run` or `index` of ours, and none may be made."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a new or empty folder for the {kind}.")
    # In this order, because another process may be creating the same run.
    occupied = folder.is_dir() and any(not child.name.startswith(".") for child in folder.iterdir())
    if not (folder / (RUN_MANIFEST if kind == "run" else INDEX_MANIFEST)).is_file():
        if occupied:
            raise InputError(
                f"{folder} holds other files and is not {_WITH_ARTICLE[kind]}. Name a new or empty folder."
            )
        refuse_parts(folder)


def store_holding(path: Path) -> tuple[str, Path] | None:
    """The kind and the folder of the run, index or model that this path is a part of, or would become a part of."""
    # A model in the hub's cache is a folder of links, so both ends of a link count.
    for spelling in (path.absolute().parent.resolve() / path.name, path.resolve()):
        for part in (spelling, *spelling.parents[:-1]):
            kinds = [kind for kind, names in _PARTS.items() if names.fullmatch(part.name.casefold())]
            if kinds and (kind := store_kind(part.parent)) in kinds:
                return str(kind), part.parent
    return None
