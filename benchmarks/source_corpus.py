"""Real text in quantity: the installed packages' Python source, with each line of any length kept once."""

import json
import sysconfig
import zlib
from pathlib import Path

_COMMON_LINE = 24
_LONGEST_FILE = 200_000


def documents():
    seen = set()
    for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
        kept = []
        for line in path.read_text(errors="replace").splitlines():
            if len(line.strip()) < _COMMON_LINE or line.strip() not in seen:
                seen.add(line.strip())
                kept.append(line)
        if (text := "\n".join(kept)[:_LONGEST_FILE]).strip() and text not in seen:
            seen.add(text)
            yield text


def write_corpus(path, characters):
    """Returns some documents that follow those written, and so are not in the corpus."""
    path.parent.mkdir(parents=True, exist_ok=True)
    every, size = sorted(documents(), key=lambda text: zlib.crc32(text.encode())), 0
    with path.open("w") as stream:
        for number, text in enumerate(every):
            if size >= characters:
                return every[number:]
            stream.write(json.dumps({"text": text}) + "\n")
            size += len(text)
    raise SystemExit(f"The installed packages have only {size:,} characters of source. Install the dev extra.")
