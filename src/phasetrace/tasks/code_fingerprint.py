"""A fingerprint of users' own code, so that a result is never reused after what made it has changed."""

import ast
import dis
import hashlib
import inspect
import re
import sys
import sysconfig
import textwrap
import tokenize
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_PREFIX = "v2-"
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
# By id, each with the object itself, so that the id is not given to another.
_tables_first_seen: dict[int, tuple[Any, str | None]] = {}


def code_fingerprint(*parts: Any) -> str | None:
    """A digest of these functions, classes and objects, or None if they are all phasetrace's.

    It covers their modules whole, with the user's other modules that those import, and the plain values that they
    hold. A script or a notebook also holds the call that is running, so of that only what they use counts.
    """
    own = [part for part in parts if _package_of(getattr(part, "func", part)) != "phasetrace"]
    if not own:
        return None
    found = _Fingerprint({_package_of(getattr(part, "func", part)) for part in own})
    for part in own:
        found.add(part)
    texts = [*found.texts, *sorted(source_of(file)[0] for file in found.files)]
    return _PREFIX + hashlib.sha256("\0".join(texts).encode(errors="replace")).hexdigest()[:13]


def has_changed(stored: str | None, now: str | None) -> bool:
    """A stored digest without the prefix covered only a function's own text, and so says nothing either way."""
    return stored != now and (stored is None or now is None or stored.startswith(_PREFIX))


def imported_files(file: Path, packages: frozenset[str] = frozenset()) -> set[Path]:
    """The file, and the user's modules that it imports, directly or not. No code is run to find them."""
    found, waiting = set[Path](), [file.resolve()]
    while waiting:
        if (file := waiting.pop()) not in found:
            found.add(file)
            for level, name in source_of(file)[1]:
                waiting += _files_named(name, level, file, packages)
    return found


def source_of(file: Path) -> tuple[str, list[tuple[int, str]], list[int]]:
    """Its text without comments or layout, its imports with their leading dots counted, and hashes of its bytecode."""
    try:
        with tokenize.open(file) as stream:
            return _parsed(stream.read())
    except (OSError, SyntaxError, ValueError):
        return "", [], []


@lru_cache(maxsize=4096)
def _parsed(text: str) -> tuple[str, list[tuple[int, str]], list[int]]:
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text)
        compiled = [hash(_bytecode(one)) for one in _nested(compile(tree, "", "exec", dont_inherit=True))]
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, one.name) for one in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.level, ".".join(filter(None, [node.module, one.name]))) for one in node.names]
    return ast.unparse(tree), imports, compiled


def _files_named(name: str, level: int, importer: Path, packages: frozenset[str]) -> Iterator[Path]:
    """Those of each package along a dotted name, if it is the user's."""
    first = name.partition(".")[0]
    if not level and (first == "phasetrace" or first in sys.stdlib_module_names):
        return
    places = [str(importer.parents[level - 1])] if level else [*sys.path, str(importer.parent)]
    if not level and (file := getattr(sys.modules.get(first), "__file__", None)):
        places.insert(0, str(Path(file).parents[Path(file).stem == "__init__"]))
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, places)) is None:
            return
        if spec.origin and spec.origin.endswith(".py"):
            if not (level or first in packages or _is_users(Path(spec.origin))):
                return
            yield Path(spec.origin).resolve()
        # A namespace package's list would look its parent up among the loaded modules.
        places = [str(Path(place) / part) for place in places if (Path(place) / part).is_dir()]


def _is_users(file: Path) -> bool:
    """Installed libraries are not, nor are their checkouts of thousands of files."""
    checkouts = (one for one in file.parents if one.name in ("torch", "transformers"))
    is_library = {"site-packages", "dist-packages"} & set(file.parts) or any(
        (one / "__init__.py").exists() for one in checkouts
    )
    return not is_library and not file.resolve().is_relative_to(_STANDARD_LIBRARY)


def _package_of(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    return str(name).partition(".")[0]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _nested(constant) if isinstance(constant, CodeType) else ()


class _Fingerprint:
    """`packages` count as the user's even where they are installed, since the named code lies in them."""

    def __init__(self, packages: set[str]) -> None:
        self.texts: list[str] = []
        self.files: set[Path] = set()
        self._packages, self._seen = frozenset(packages - sys.stdlib_module_names), dict[int, Any]()

    def add(self, thing: Any, name: str = "", *, is_constant: bool = False) -> None:
        if (text := _spelled(thing, tables=False)) is not None:
            self.texts.append(f"{name}={text}")
        elif isinstance(thing, tuple | list | dict | set):
            self._add_table(thing, name, is_constant or name.isupper())
        elif id(thing) not in self._seen:
            self._seen[id(thing)] = thing
            self._add_object(thing)

    def _add_table(self, table: Any, name: str, is_constant: bool) -> None:
        """Functions keep caches and logs in tables, so only a constant counts, and as it was when first seen."""
        if is_constant:
            if id(table) not in _tables_first_seen:
                _tables_first_seen[id(table)] = table, _spelled(table, tables=True)
            self.texts.append(f"{name}={_tables_first_seen[id(table)][1]}")
        for item in list(table.values() if isinstance(table, dict) else table)[:1000]:
            if isinstance(item, FunctionType | partial) and not isinstance(table, set):
                self.add(item)

    def _add_object(self, thing: Any) -> None:
        if isinstance(thing, partial):
            self._add_each({"": thing.func, **dict(enumerate(thing.args)), **thing.keywords})
        elif isinstance(thing, MethodType):
            self._add_each({"": thing.__func__, "self": thing.__self__})
        elif isinstance(thing, property):
            self.add(thing.fget)
        elif isinstance(thing, FunctionType):
            self._add_function(thing)
        elif inspect.isclass(thing):
            for kind in filter(self._is_own, thing.__mro__):
                self._add_each({name: one for name, one in vars(kind).items() if name[:2] != "__" or callable(one)})
        elif isinstance(thing, ModuleType):
            self._is_own(thing)
        elif self._is_own(type(thing)):
            self._add_each({"": type(thing), **getattr(thing, "__dict__", {})})
        elif isinstance(thing, classmethod | staticmethod):
            self.add(thing.__func__)
        else:
            # What a decorator such as `cache` or `cached_property` holds.
            held = (inspect.getattr_static(thing, name, None) for name in ("__wrapped__", "func"))
            self.add(next(filter(inspect.isfunction, held), None))

    def _add_each(self, named: dict[Any, Any]) -> None:
        for name, value in list(named.items()):
            self.add(value, str(name))

    def _add_function(self, function: FunctionType) -> None:
        self.add(vars(function).get("__wrapped__"))
        if not self._is_own(function):
            return
        codes = list(_nested(function.__code__))
        self.texts.append(_text_of(function))
        steps = [step for code in codes for step in dis.get_instructions(code)]
        assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
        names = dict.fromkeys(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        held = {name: function.__globals__[name] for name in names if name in function.__globals__}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):
                held[name] = cell.cell_contents
        held |= {f"default {at}": value for at, value in enumerate(function.__defaults__ or ())}
        held |= function.__kwdefaults__ or {}
        for name, value in list(held.items()):
            if name not in assigned:
                self._add_held(name, value, function.__globals__)
        attributes = dict.fromkeys(name for code in codes for name in code.co_names)
        for module in (one for one in list(held.values()) if isinstance(one, ModuleType)):
            self._add_attributes(module, attributes, set())
        for step in (step for step in steps if step.opname == "IMPORT_NAME" and function.__module__ == "__main__"):
            for file in _files_named(step.argval, 0, Path(sys.argv[0]).absolute(), self._packages):
                self.files |= imported_files(file, self._packages)

    def _add_attributes(self, module: ModuleType, names: Iterable[str], entered: set[str]) -> None:
        """What a function may read as `module.name`."""
        if module.__name__ in entered or not self._is_own(module):
            return
        for name, value in [(name, vars(module)[name]) for name in names if name in vars(module)]:
            if isinstance(value, ModuleType):
                self._add_attributes(value, names, entered | {module.__name__})
            elif not _is_changed_in(name, vars(module)):
                self._add_held(name, value, vars(module))

    def _add_held(self, name: str, value: Any, module: dict[str, Any]) -> None:
        is_table = isinstance(value, list | dict | set) and module.get(name) is value and "__file__" in module
        self.add(value, name, is_constant=is_table and not _is_changed_in(name, module))

    def _is_own(self, thing: Any) -> bool:
        """Whether it is the user's. If so, its module is taken in."""
        package = _package_of(thing)
        module = thing if isinstance(thing, ModuleType) else sys.modules.get(getattr(thing, "__module__", ""))
        file = getattr(module, "__file__", None)
        if package == "__main__" or not file:
            return package in ("__main__", *self._packages)
        if package == "phasetrace" or not (package in self._packages or _is_users(Path(file))):
            return False
        if Path(file).resolve() not in self.files:
            self.files |= imported_files(Path(file), self._packages)
        return True


def _is_changed_in(name: str, module: dict[str, Any]) -> bool:
    """Whether the module's functions assign to this name or add to its table, as to a counter or a cache."""
    changing = r"\[.*\] *\S?= |\.(append|extend|add|update|setdefault|insert|pop|clear|remove|discard)\("
    source = source_of(Path(module.get("__file__") or ""))[0]
    return bool(re.search(rf"(?m)^ +(global .*\b{name}\b|.*\b{name}({changing}))", source))


def _text_of(function: FunctionType) -> str:
    """Its source, if that is what runs. A file may have been edited since it was imported, or there may be none."""
    code = function.__code__
    if (own := hash(_bytecode(code))) in (in_file := source_of(Path(code.co_filename))[2]):
        if function.__module__ != "__main__":
            # Its module counts whole, so its place there is enough.
            return str(in_file.index(own))
        with suppress(OSError, SyntaxError):
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code))))
    return _bytecode(code)


def _bytecode(code: CodeType) -> str:
    constants = [_spelled(value, tables=False) for one in _nested(code) for value in one.co_consts]
    return repr([constants, *((one.co_code, one.co_names) for one in _nested(code))])


def _spelled(value: Any, *, tables: bool, depth: int = 20) -> str | None:
    """The same in every process. None unless the value is plain throughout."""
    if value is None or isinstance(value, bool | int | float | str | bytes):
        return repr(value)
    if isinstance(value, re.Pattern):
        return repr((value.pattern, value.flags))
    if not (depth and isinstance(value, tuple | frozenset | list | set | dict if tables else tuple | frozenset)):
        return None
    items = [
        _spelled(one, tables=tables, depth=depth - 1) for one in (value.items() if isinstance(value, dict) else value)
    ]
    if None in items:
        return None
    return f"({', '.join(sorted(map(str, items)) if isinstance(value, set | frozenset) else map(str, items))})"
