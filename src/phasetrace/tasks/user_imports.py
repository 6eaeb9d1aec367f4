"""Users' own functions and classes, named in a settings file as `file.py:name` or `module:name`."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from phasetrace.errors import InputError, first_line
from phasetrace.runs.records import digest
from phasetrace.settings import build
from phasetrace.tasks.code_fingerprint import imported_files, source_of
from phasetrace.tasks.task import Task

# The folders of the files that have been loaded, and the sources of the modules that those import.
_folders: list[str] = []
_helpers: dict[Path, str] = {}


def named_object(reference: str, beside: Path) -> Any:
    home, _, name = reference.rpartition(":")
    try:
        module = _from_file(Path(near(home, beside))) if home.endswith(".py") else importlib.import_module(home)
    except Exception as error:
        raise InputError(f"{home} cannot be imported: {type(error).__name__}: {first_line(error)}") from error
    if not hasattr(module, name):
        raise InputError(f"{home} has nothing named {name!r}.")
    return getattr(module, name)


def own_task(reference: str, settings: Mapping[str, Any], beside: Path) -> Task:
    kind = named_object(reference, beside)
    if not (inspect.isclass(kind) and issubclass(kind, Task)):
        raise InputError(f"{reference} is not a subclass of Task.")
    return build(kind, settings, reference)


def near(name: Any, beside: Path) -> Any:
    """A path that exists beside the settings file; anything else as it is."""
    try:
        return str(beside / name) if isinstance(name, str) and name and (beside / name).exists() else name
    except (OSError, ValueError):
        return name


def _from_file(path: Path) -> Any:
    """Loaded anew whenever it, or a module of the user's that it imports, has changed."""
    folder = str(path.resolve(strict=True).parent)
    # As for a script, the modules beside it can be imported. They hide no library, but do hide another task's.
    for other in _folders:
        if other in sys.path and other != folder:
            sys.path.append(sys.path.pop(sys.path.index(other)))
    if folder not in sys.path:
        sys.path.insert(
            min((sys.path.index(one) for one in _folders if one in sys.path), default=len(sys.path)), folder
        )
        _folders.append(folder)
    importlib.invalidate_caches()
    _forget_outdated(Path(folder))
    sources = {file: source_of(file)[0] for file in imported_files(path)}
    name = f"_user_{digest([str(path.resolve()), sorted(sources.values())])}"
    _helpers.update({file: source for file, source in sources.items() if file != path.resolve()})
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
    """If one helper has changed, or has the name of one in this folder, all are imported anew."""
    changed = [file for file, source in _helpers.items() if source_of(file)[0] != source]
    for file in changed:
        # Python trusts cached bytecode if its file has the same size and was changed in the same second.
        with suppress(OSError):
            Path(importlib.util.cache_from_source(str(file))).unlink()
    names = {
        file.parent.name if file.stem == "__init__" else file.stem for file in _helpers if folder not in file.parents
    }
    if changed or any((folder / name).is_dir() or (folder / f"{name}.py").is_file() for name in names):
        for name, module in list(sys.modules.items()):
            origin = vars(module).get("__file__") if isinstance(module, ModuleType) else None
            if isinstance(origin, str) and Path(origin).resolve() in _helpers:
                del sys.modules[name]
        _helpers.clear()
