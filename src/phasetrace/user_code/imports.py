"""Importing a user's function or class from a reference such as `file.py:name` or `module:name`."""

import importlib
import importlib.util
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from phasetrace.errors import InputError, first_line
from phasetrace.runs.records import digest
from phasetrace.user_code.fingerprint import imported_files, parse_file

# The folders of the files that have been loaded.
_folders: list[str] = []
# The source of each module of the user's that those files import, as it was then.
_imported_sources: dict[Path, str] = {}


def import_object(reference: str, folder: Path) -> Any:
    """Import and return what `file.py:name` or `module:name` refers to. A file is looked for in `folder` first."""
    location, _, name = reference.rpartition(":")
    try:
        file = Path(resolve_in_folder(location, folder))
        module = _import_file(file) if location.endswith(".py") else importlib.import_module(location)
    except Exception as error:
        raise InputError(f"{location} cannot be imported: {type(error).__name__}: {first_line(error)}") from error
    if not hasattr(module, name):
        raise InputError(f"{location} has nothing named {name!r}.")
    return getattr(module, name)


def resolve_in_folder(name: Any, folder: Path) -> Any:
    """Return the path of `name` within a folder if it exists there, and any other value as it is."""
    try:
        return str(folder / name) if isinstance(name, str) and name and (folder / name).exists() else name
    except (OSError, ValueError):
        return name


def _import_file(path: Path) -> Any:
    """Import a file as a module. It is run anew whenever it, or a module of the user's that it imports, has changed."""
    folder = str(path.resolve(strict=True).parent)
    # As for a script, the modules beside it can be imported. They hide no library, but do hide another task's.
    for other in _folders:
        if other in sys.path and other != folder:
            sys.path.append(sys.path.pop(sys.path.index(other)))
    if folder not in sys.path:
        positions = [sys.path.index(other) for other in _folders if other in sys.path]
        sys.path.insert(min(positions, default=len(sys.path)), folder)
        _folders.append(folder)
    importlib.invalidate_caches()
    _forget_outdated(Path(folder))
    sources = {file: parse_file(file).text for file in imported_files(path)}
    name = f"_user_{digest([str(path.resolve()), sorted(sources.values())])}"
    _imported_sources.update({file: source for file, source in sources.items() if file != path.resolve()})
    if name not in sys.modules:
        sys.modules[name] = module = ModuleType(name)
        module.__file__ = str(path.resolve())
        try:
            exec(compile(path.read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _forget_outdated(folder: Path) -> None:
    """Unload the user's imported modules if any has changed, or has the same name as a module in this folder."""
    changed = [file for file, source in _imported_sources.items() if parse_file(file).text != source]
    for file in changed:
        # Python trusts cached bytecode if its file has the same size and was changed in the same second.
        with suppress(OSError):
            Path(importlib.util.cache_from_source(str(file))).unlink()
    elsewhere = [file for file in _imported_sources if folder not in file.parents]
    names = {file.parent.name if file.stem == "__init__" else file.stem for file in elsewhere}
    if changed or any((folder / name).is_dir() or (folder / f"{name}.py").is_file() for name in names):
        for name, module in list(sys.modules.items()):
            origin = vars(module).get("__file__") if isinstance(module, ModuleType) else None
            if isinstance(origin, str) and Path(origin).resolve() in _imported_sources:
                del sys.modules[name]
        _imported_sources.clear()
