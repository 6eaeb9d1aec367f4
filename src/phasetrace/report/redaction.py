"""Removes from a page what should not be shared: absolute paths, credentials in URLs, and quoted texts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from phasetrace.credentials import public_address, public_url, without_credentials, without_logins
from phasetrace.runs.run import Run, every_series, read_measurements
from phasetrace.runs.storage.manifest import read_manifest
from phasetrace.runs.storage.results import read_details

# The folders of any absolute path without spaces, for paths that the run's records do not hold.
_FOLDERS = re.compile(r"""(?<![^\s"'(=,])(?:/|[A-Za-z]:\\+)(?:[^\s/\\"',]+[/\\]+)+(?=[^\s/\\])""")
_QUOTED = re.compile(r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?)""")


class Redaction:
    """Shortens each absolute path to `…/name`, and removes the credentials that the records of some runs hold."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._secrets: dict[str, str] = {}
        folders = {str(Path.home()), str(Path.cwd())}
        for name, text in (pair for run in runs for pair in _texts_in(_records_of(run))):
            path = PureWindowsPath(text) if re.match(r"[A-Za-z]:\\|\\\\", text) else PurePosixPath(text)
            if path.is_absolute() and "\n" not in text:
                folders |= {str(folder) for folder in path.parents[:-1]}
            elif (public := _without_secrets(name, text)) != text and len(text) > 3:
                self._secrets[text] = public
        # In a table of settings, backslashes are doubled.
        spellings = {text for folder in folders if len(folder) > 1 for text in (folder, folder.replace("\\", "\\\\"))}
        known = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"
        self._known_folders = re.compile(rf"(?<![\w…./])(?:{known})[/\\]+", re.IGNORECASE)

    def __call__(self, value: Any) -> Any:
        """Return a redacted copy of a text, or of tables, charts and containers of them."""
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, Mapping):
            return {self(key): self(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self(inner) for inner in value]
        if is_dataclass(value) and not isinstance(value, type):
            return replace(value, **{field.name: self(getattr(value, field.name)) for field in fields(value)})
        return value

    def _text(self, text: str) -> str:
        for secret, public in self._secrets.items():
            text = re.sub(re.escape(secret), public.replace("\\", ""), text, flags=re.IGNORECASE)
        if "@" in text:
            # How Python's HTTP client quotes a password that it takes for a port.
            text = re.sub(r"(?<=nonnumeric port: ')[^']*@", "", text)
        if "/" in text or "\\" in text:
            text = _FOLDERS.sub("…/", self._known_folders.sub("…/", without_logins(text)))
        return text


def without_quotations(warning: str) -> str:
    """Return a warning without what it quotes, which may be a question or a completion."""
    return _QUOTED.sub("…", warning)


def _records_of(run: Run) -> list[Any]:
    last_keys = [results[-1][1] for series in every_series(run) if (results := read_measurements(run, series))]
    return [str(run.path.resolve()), read_manifest(run), *(read_details(run, key)[0] for key in last_keys)]


def _without_secrets(name: str, text: str) -> str:
    if name in ("url", "api", "server"):
        return public_url(text) if "://" in text else public_address(text)
    return str(without_credentials(text, name))


def _texts_in(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield every text in a JSON value, with the key that it is stored under."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, Mapping | list):
        for key, inner in value.items() if isinstance(value, Mapping) else ((name, item) for item in value):
            yield from _texts_in(inner, key)
