"""Files just past each stated limit, and a command that reads each under a cap on its memory."""

import gzip
import subprocess
import sys
import time
from dataclasses import dataclass

CAP = 2 * 10**9
_CAPPED = f"import resource, sys; resource.setrlimit(resource.RLIMIT_AS, ({CAP}, {CAP})); "
_COMMAND = "from phasetrace.cli import main; main(sys.argv[1:])"
_FUNCTION = """import phasetrace.data.probes.probe_texts
try: phasetrace.{}
except phasetrace.PhasetraceError as error: print(error, file=sys.stderr); sys.exit(2)"""


@dataclass
class Case:
    """A gzip of `start` and then `count` times `piece`. `reader` is a command, or a call with {} for the file."""

    file: str
    start: bytes
    piece: bytes
    count: int
    reader: str
    cause: str


_ROW, _EXAMPLES = b'{"text": "a"}', "Examples({})"
CASES = {
    "a line": Case("a.txt", b"", b"a", 13 * 10**8, _EXAMPLES.replace(")", ", limit=9)"), "longer than the limit"),
    "a line of wide characters": Case(
        "a.jsonl", '{"a": "😀'.encode(), b"a", 13 * 10**8, "grade", "longer than the limit"
    ),
    "a list of empty rows": Case("a.json", b"[", b"{},", 433 * 10**6, "grade", "no column"),
    "a list of empty rows, as a probe": Case(
        "a.json", b"[", b"{},", 433 * 10**6, "data.probes.probe_texts.read_probe({})", "no column"
    ),
    "a list of empty rows, held": Case("a.json", b"[", b"{},\n", 325 * 10**6, _EXAMPLES, "more rows than the limit"),
    "a JSON value's length": Case(
        "a.json", b'{\n"a": "', b"a" * 99 + b"\n", 13 * 10**6, "grade", "longer than the limit"
    ),
    "a JSON value's parts": Case("a.json", b'{\n"a": [', b"{},", 433 * 10**6, "grade", "limit"),
    "a JSON line's parts": Case("a.jsonl", b'{"a": [', b"{},", 80 * 10**6, "grade", "commas, colons and brackets"),
    "JSON nesting": Case("a.json", b"", b"[", 13 * 10**8, "grade", "nested deeper"),
    "a CSV cell": Case("a.csv", b'answer,completion\n1,"', b"a\n", 6 * 10**8, "grade", "limit"),
    "a CSV line's cells": Case("a.csv", b"answer,completion\n", b",", 250 * 10**6, "grade", "more cells than"),
    "rows of JSON Lines": Case("a.jsonl", b"", _ROW + b"\n", 9 * 10**7, _EXAMPLES, "more rows than the limit"),
    "rows of text": Case("a.txt", b"", b"a\n", 6 * 10**8, _EXAMPLES, "more rows than the limit"),
    "rows of questions": Case(
        "a.csv", b"question,answer\n", b"a,1\n", 3 * 10**8, "load_task('math-answer', {})", "more rows"
    ),
    "bytes that are held": Case("a.txt", b"", b"a" * 9999 + b"\n", 21 * 10**4, _EXAMPLES, "the most that is held"),
    "rows of scores": Case("a.csv", b"step,rankme\n", b"1,2\n", 3 * 10**8, "phases", "more rows than the limit"),
    "width of features": Case("a.csv", b"", b"0.5," * 39_999 + b"0.5\n", 8000, "spectrum", "exceed the limit"),
    "a settings file": Case("a.toml", b"", b"# a\n", 3 * 10**8, "train --out run", "longer than the limit"),
}


def refusal(name, folder):
    """The finished process, and the seconds that it took."""
    case = CASES[name]
    together = max(1, 2**22 // len(case.piece))
    # Members of a gzip follow one another, so one of them is compressed once and written many times.
    members = gzip.compress(case.piece * together) * -(-case.count // together)
    (path := folder / f"{case.file}.gz").write_bytes(gzip.compress(case.start) + members)
    is_call = "(" in case.reader
    program = _CAPPED + (_FUNCTION.format(case.reader.format(repr(str(path)))) if is_call else _COMMAND)
    arguments = [] if is_call else [*case.reader.split(), str(path)]
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True, cwd=folder, timeout=300
    )
    return done, time.perf_counter() - started
