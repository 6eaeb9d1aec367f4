"""A shard's file `sources.N`, which says where each of its documents came from.

It is a ZIP archive of gzipped JSON lists, so that one document's source is read without the rest.
"""

import gzip
import io
import json
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

from phasetrace.ngram.shards import damage_error

# The file, the place in it such as `line 3`, and the row's id if it has one.
DocumentSource = tuple[str, str, str | int | None]

_DOCUMENTS_PER_MEMBER = 4096


def sources_name(shard: int) -> str:
    """Return the name of a shard's file of sources."""
    return f"sources.{shard}"


class SourcesWriter:
    """Collects the sources of one shard's documents, compressed, in memory."""

    def __init__(self) -> None:
        self._members, self._pending = list[bytes](), list[DocumentSource]()

    def add(self, source: DocumentSource) -> None:
        """Append the next document's source."""
        self._pending.append(source)
        if len(self._pending) == _DOCUMENTS_PER_MEMBER:
            self._flush()

    def finish(self) -> bytes:
        """Return the content of the file."""
        self._flush()
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for number, content in enumerate(self._members):
                # A ZipInfo has a fixed date, so the same sources give the same bytes.
                archive.writestr(zipfile.ZipInfo(f"{number}.json.gz"), content)
        return buffer.getvalue()

    def _flush(self) -> None:
        self._members.append(gzip.compress(json.dumps(self._pending).encode(), 1, mtime=0))
        self._pending.clear()


def read_sources(folder: Path, shard: int, documents: Iterable[int]) -> dict[int, DocumentSource]:
    """Return the sources of some of a shard's documents, by their number in it. An older index has none."""
    if not (path := folder / sources_name(shard)).is_file():
        return {}
    sources, member, rows = {}, -1, []
    try:
        with zipfile.ZipFile(path) as archive:
            for document in sorted(documents):
                if document // _DOCUMENTS_PER_MEMBER != member:
                    member = document // _DOCUMENTS_PER_MEMBER
                    rows = json.loads(gzip.decompress(archive.read(f"{member}.json.gz")))
                file, place, identifier = rows[document % _DOCUMENTS_PER_MEMBER]
                sources[document] = (file, place, identifier)
    except (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, LookupError, ValueError):
        raise damage_error(folder, f"{path.name} cannot be read") from None
    return sources
