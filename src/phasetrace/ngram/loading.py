"""Opening the shards and the tokenizer in an index's folders, and checking that they are whole and belong together."""

import os
from collections.abc import Sequence
from pathlib import Path

from phasetrace.errors import InputError
from phasetrace.ngram import file_format
from phasetrace.ngram.index_tokenizer import TOKENIZER_FILE, IndexTokenizer
from phasetrace.ngram.manifest import TOKENIZER_FOLDER, IndexManifest, bad_manifest_error
from phasetrace.ngram.shards import Shard, damage_error

# Checksums of this much take about a second.
MAX_BYTES_VERIFIED = 2 * 10**9


def open_folders(
    folders: Sequence[Path], tokenizer: str | os.PathLike[str] | None, verify: bool | None
) -> tuple[list[Shard], IndexTokenizer | None]:
    """Return all the folders' shards, and their tokenizer if it is known. The arguments are `NgramIndex.open`'s."""
    if len({folder.resolve() for folder in folders}) < len(folders) or not folders:
        raise InputError("Name each folder of an index once, and at least one: twice would double its counts.")
    manifests = {folder: _read_manifest(folder) for folder in folders}
    # An index that infini-gram built has no manifest.
    ours = {folder: manifest for folder, manifest in manifests.items() if manifest}
    records = [(folder, record) for folder, manifest in ours.items() for record in manifest.shards]
    texts = [(manifest.shards[-1].corpus, manifest.tokenizer_digest) for manifest in ours.values() if manifest.shards]
    if len(set(texts)) < len(texts):
        names = ", ".join(map(str, folders))
        raise InputError(f"Two of {names} are indexes of the same text, which would count twice.")
    if verify is None:
        verify = sum(size for _, record in records for size, _ in record.files.values()) <= MAX_BYTES_VERIFIED
    for folder, record in records:
        if damage := record.find_damage(folder, checksums=verify):
            raise damage_error(folder, damage)
    shards = {folder: _open_shards(folder, ours.get(folder)) for folder in folders}
    all_shards = [shard for folder in folders for shard in shards[folder]]
    if len({shard.width for shard in all_shards}) > 1:
        raise InputError(f"The shards of {' and '.join(map(str, folders))} have tokens of different sizes.")
    encoder = _load_tokenizer(ours, tokenizer)
    for folder in (folder for folder in folders if folder not in ours):
        if encoder and (largest := int(shards[folder][0].sample().max(initial=0))) >= encoder.vocab_size:
            raise InputError(
                f"{folder} was not built with the tokenizer {encoder.name}: it holds the id {largest:,}, "
                f"and that one has {encoder.vocab_size:,} tokens."
            )
    return all_shards, encoder


def _read_manifest(folder: Path) -> IndexManifest | None:
    """Read a folder's manifest, if it has one, and refuse an index that is unfinished or of a later format."""
    if not folder.is_dir():
        raise InputError(f"There is no index {folder}: it is not a folder. Build one with `phasetrace index`.")
    manifest = IndexManifest.read(folder)
    if manifest and not manifest.finished:
        raise InputError(f"The index {folder} is unfinished. Run its `phasetrace index` command again to resume.")
    if manifest is None and (folder / TOKENIZER_FOLDER).is_dir() and (folder / ".lock").exists():
        raise bad_manifest_error(folder, "is missing")
    if manifest is None and folder.resolve().name.startswith(("v5_", "v6_")):
        raise InputError(f"By its name, {folder} has a later version of infini-gram's format. Only version 4 is read.")
    return manifest


def _open_shards(folder: Path, manifest: IndexManifest | None) -> list[Shard]:
    """Open the shards that the manifest lists; or without one, those in the folder, among which may be no gap."""
    if manifest:
        return [Shard(folder, number) for number in range(len(manifest.shards))]
    if not (numbers := file_format.shard_numbers(folder)):
        raise InputError(f"{folder} is not an index: it has no tokenized.0. Build one with `phasetrace index`.")
    if numbers[-1] >= len(numbers):
        missing = next(index for index, number in enumerate(numbers) if index != number)
        raise InputError(
            f"{folder} has no shard {missing}, so its counts would be those of a part of the corpus. Fetch that "
            "shard; or, to use a part, number the others' files from 0."
        )
    return [Shard(folder, number) for number in numbers]


def _load_tokenizer(manifests: dict[Path, IndexManifest], name: str | os.PathLike[str] | None) -> IndexTokenizer | None:
    """Load the named tokenizer, or else the first folder's copy, and check that every folder was built with it."""
    encoder = None if name is None else IndexTokenizer.load(name)
    for folder, manifest in manifests.items():
        if encoder is None:
            file = folder / TOKENIZER_FOLDER / TOKENIZER_FILE
            try:
                encoder = IndexTokenizer.load(file if file.is_file() else file.parent, manifest.tokenizer)
            except InputError:
                raise damage_error(folder, "its copy of the tokenizer cannot be read") from None
            if encoder.digest != manifest.tokenizer_digest:
                raise damage_error(folder, "its copy of the tokenizer has changed")
        if encoder.digest != manifest.tokenizer_digest:
            raise InputError(
                f"{folder} was built with the tokenizer {manifest.tokenizer}, and {encoder.name} encodes differently."
            )
    return encoder
