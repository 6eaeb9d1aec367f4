"""The `builtin` texts: English prose from the docstrings of Python's standard library, which needs no download."""

import ast
import hashlib
import re
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

BUILTIN = "builtin"

_PACKAGES = (
    "asyncio",
    "collections",
    "concurrent",
    "email",
    "http",
    "importlib",
    "json",
    "logging",
    "multiprocessing",
    "unittest",
    "urllib",
    "wsgiref",
    "xml",
    "xmlrpc",
)
_MIN_WORDS = 30
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def standard_library_prose() -> list[tuple[str, str]]:
    """Return distinct texts, each after its file and line. Their order is a fixed shuffle, so any prefix is fair."""
    root = Path(sysconfig.get_path("stdlib"))
    files = sorted([*root.glob("*.py"), *(file for name in _PACKAGES for file in (root / name).rglob("*.py"))])
    places = {
        text: f"{file.relative_to(root).as_posix()}, line {line}" for file in files for line, text in _prose(file)
    }
    return [(places[text], text) for text in sorted(places, key=lambda text: hashlib.sha256(text.encode()).digest())]


def _prose(file: Path) -> Iterator[tuple[int, str]]:
    """Yield the line and the prose of each docstring in a file that has enough of it."""
    # Parsed rather than imported: importing some modules has effects.
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes: list[ast.AST] = [ast.parse(file.read_bytes())]
    except (SyntaxError, OSError):
        return
    for node in nodes:
        assert isinstance(node, _DOCUMENTED)
        nodes.extend(child for child in node.body if isinstance(child, _DOCUMENTED))
        paragraphs = re.split(r"\n\s*\n", ast.get_docstring(node) or "")
        words = [word for paragraph in paragraphs if _is_prose(paragraph) for word in paragraph.split()]
        if len(words) >= _MIN_WORDS:
            yield node.body[0].lineno, " ".join(words)


def _is_prose(paragraph: str) -> bool:
    letters = sum(character.isalpha() or character.isspace() for character in paragraph)
    return paragraph.isascii() and ">>>" not in paragraph and "--" not in paragraph and letters > 0.9 * len(paragraph)
