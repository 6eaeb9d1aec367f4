"""The manifest of an index that phasetrace built: its tokenizer, its corpus, and each file's checksum."""

import json
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

from phasetrace.errors import InputError
from phasetrace.folder_kinds import INDEX_MANIFEST
from phasetrace.runs.storage.atomic_files import write_json

# Format 2 added each shard's file of sources. A shard of format 1 is the same without it.
FORMAT = 2
TOKENIZER_FOLDER = "tokenizer"


@dataclass(frozen=True)
class ShardRecord:
    """What the manifest says of one shard.

    Attributes:
        documents: The number of documents in it.
        tokens: The number of tokens in it, without separators.
        corpus: A digest of all texts of the corpus up to this shard's last.
        files: The size and the CRC-32 of each of its files, by name.
    """

    documents: int
    tokens: int
    corpus: str
    files: dict[str, list[int]]

    def find_damage(self, folder: Path, *, checksums: bool, without: str = "") -> str | None:
        """Say what is wrong with the shard's files, or return None.

        Their content is read only with `checksums`, and the file named `without` is not looked at.
        """
        for name, (size, checksum) in self.files.items():
            if name == without:
                continue
            if not (path := folder / name).is_file():
                return f"{name} is missing"
            if (actual_size := path.stat().st_size) != size:
                return f"{name} has {actual_size:,} bytes, not {size:,}"
            if checksums and _checksum(path) != checksum:
                return f"{name} has changed since it was written"
        return None


@dataclass
class IndexManifest:
    """The content of an index's phasetrace.json.

    Attributes:
        tokenizer: The name that the tokenizer was given by.
        tokenizer_digest: A digest of how that tokenizer encodes.
        corpus: The names of the corpus's sources.
        finished: Whether the building reached the end of the corpus.
        shards: The shards that have been written.
    """

    tokenizer: str
    tokenizer_digest: str
    corpus: list[str]
    finished: bool = False
    shards: list[ShardRecord] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "IndexManifest | None":
        """Read a folder's manifest. Returns None if it has none, like an index that infini-gram built."""
        if not (folder / INDEX_MANIFEST).exists():
            return None
        try:
            content = json.loads((folder / INDEX_MANIFEST).read_bytes())
            if (version := content.pop("format")) > FORMAT:
                raise InputError(
                    f"The index {folder} has format {version}, from a later phasetrace. Upgrade to open it."
                )
            return cls(**content | {"shards": [ShardRecord(**shard) for shard in content["shards"]]})
        except (AttributeError, KeyError, TypeError, json.JSONDecodeError, UnicodeError, RecursionError):
            raise bad_manifest_error(folder, "is not as phasetrace wrote it") from None

    def write(self, folder: Path) -> None:
        """Write the manifest into the index's folder, atomically."""
        write_json(folder / INDEX_MANIFEST, {"format": FORMAT, **asdict(self)})


def bad_manifest_error(folder: Path, fault: str) -> InputError:
    """Return the error for an index whose manifest is missing or cannot be read."""
    return InputError(f"The index {folder} is damaged: its {INDEX_MANIFEST} {fault}. Build it again in a new folder.")


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as stream:
        while chunk := stream.read(2**20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
