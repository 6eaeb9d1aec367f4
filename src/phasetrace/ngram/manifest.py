"""What phasetrace records beside the shards that it builds: the tokenizer, the corpus, and each file's checksum."""

import json
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

from phasetrace.errors import InputError
from phasetrace.folder_kinds import INDEX_MANIFEST
from phasetrace.runs.storage.atomic_files import write_json

FORMAT = 1
MANIFEST = INDEX_MANIFEST
TOKENIZER_FOLDER = "tokenizer"


@dataclass(frozen=True)
class ShardRecord:
    """`corpus` digests all texts up to this shard's last. `files` has each part's size and CRC-32."""

    documents: int
    tokens: int
    corpus: str
    files: dict[str, list[int]]

    def fault(self, folder: Path, *, checksums: bool) -> str | None:
        for name, (size, checksum) in self.files.items():
            if not (path := folder / name).is_file():
                return f"{name} is missing"
            if (found := path.stat().st_size) != size:
                return f"{name} has {found:,} bytes, not {size:,}"
            if checksums and _checksum(path) != checksum:
                return f"{name} has changed since it was written"
        return None


@dataclass
class Manifest:
    tokenizer: str
    tokenizer_digest: str
    corpus: list[str]
    finished: bool = False
    shards: list[ShardRecord] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        """None where the folder has none, as in an index that infini-gram built."""
        if not (folder / MANIFEST).exists():
            return None
        try:
            content = json.loads((folder / MANIFEST).read_bytes())
            if (version := content.pop("format")) > FORMAT:
                raise InputError(
                    f"The index {folder} has format {version}, from a later phasetrace. Upgrade to open it."
                )
            return cls(**content | {"shards": [ShardRecord(**one) for one in content["shards"]]})
        except (AttributeError, KeyError, TypeError, json.JSONDecodeError, UnicodeError, RecursionError):
            raise without_record(folder, "is not as phasetrace wrote it") from None

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, {"format": FORMAT, **asdict(self)})


def without_record(folder: Path, fault: str) -> InputError:
    return InputError(f"The index {folder} is damaged: its {MANIFEST} {fault}. Build it again in a new folder.")


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as stream:
        while chunk := stream.read(2**20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
