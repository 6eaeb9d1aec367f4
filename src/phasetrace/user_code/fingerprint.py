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
from typing import Any, NamedTuple

_PREFIX = "v2-"
_LARGE_LIBRARIES = ("torch", "transformers")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
# The text of each constant list, dict or set when it was first seen, by its id. The object is kept too, so that its id
# is not given to another.
_tables_first_seen: dict[int, tuple[Any, str | None]] = {}


class ParsedSource(NamedTuple):
    """What a fingerprint needs of a Python file.

    Attributes:
        text: Its source, without comments or layout.
        imports: Each name that it imports, after the number of its leading dots.
        bytecode_hashes: A hash for the module's code, and for each function and class in it.
    """

    text: str
    imports: list[tuple[int, str]]
    bytecode_hashes: list[int]


def code_fingerprint(*parts: Any) -> str | None:
    """Return a digest of these functions, classes and objects, or None if they are all phasetrace's.

    It covers their modules whole, with the user's other modules that those import, and the plain values that they hold.
    A script or a notebook also holds the call that is running, so of that only what they use counts.
    """
    user_parts = [part for part in parts if _package_of(getattr(part, "func", part)) != "phasetrace"]
    if not user_parts:
        return None
    fingerprint = _Fingerprint({_package_of(getattr(part, "func", part)) for part in user_parts})
    for part in user_parts:
        fingerprint.add(part)
    texts = [*fingerprint.texts, *sorted(parse_file(file).text for file in fingerprint.files)]
    return _PREFIX + hashlib.sha256("\0".join(texts).encode(errors="replace")).hexdigest()[:13]


def has_changed(stored: str | None, now: str | None) -> bool:
    """Whether a stored fingerprint shows that the code was different then.

    An old one without the prefix covered only a function's own text, and so says nothing either way.
    """
    return stored != now and (stored is None or now is None or stored.startswith(_PREFIX))


def imported_files(file: Path, packages: frozenset[str] = frozenset()) -> set[Path]:
    """Return a file and the user's modules that it imports, directly or not. No code is run to find them.

    `packages` count as the user's even if they are installed.
    """
    files, waiting = set[Path](), [file.resolve()]
    while waiting:
        if (file := waiting.pop()) not in files:
            files.add(file)
            for level, name in parse_file(file).imports:
                waiting += _imported_paths(name, level, file, packages)
    return files


def parse_file(file: Path) -> ParsedSource:
    """Parse a Python file. One that cannot be read or parsed counts as empty."""
    try:
        with tokenize.open(file) as stream:
            return _parse_source(stream.read())
    except (OSError, SyntaxError, ValueError):
        return ParsedSource("", [], [])


@lru_cache(maxsize=4096)
def _parse_source(text: str) -> ParsedSource:
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text)
        compiled = [hash(_bytecode(code)) for code in _nested_code(compile(tree, "", "exec", dont_inherit=True))]
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.level, ".".join(filter(None, [node.module, alias.name]))) for alias in node.names]
    return ParsedSource(ast.unparse(tree), imports, compiled)


def _imported_paths(name: str, level: int, importer: Path, packages: frozenset[str]) -> Iterator[Path]:
    """Yield the file of each package and module along an imported dotted name, as far as they are the user's."""
    first = name.partition(".")[0]
    if not level and (first == "phasetrace" or first in sys.stdlib_module_names):
        return
    folders = [str(importer.parents[level - 1])] if level else [*sys.path, str(importer.parent)]
    if not level and (file := getattr(sys.modules.get(first), "__file__", None)):
        folders.insert(0, str(Path(file).parents[Path(file).stem == "__init__"]))
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return
        if spec.origin and spec.origin.endswith(".py"):
            if not (level or first in packages or is_user_file(Path(spec.origin))):
                return
            yield Path(spec.origin).resolve()
        # A namespace package's list would look its parent up among the loaded modules.
        folders = [str(Path(folder) / part) for folder in folders if (Path(folder) / part).is_dir()]


def is_user_file(file: Path) -> bool:
    """Whether a file is the user's: not installed, in the standard library, or in a checkout of a large library."""
    is_installed = {"site-packages", "dist-packages"} & set(file.parts)
    checkouts = (folder for folder in file.parents if folder.name in _LARGE_LIBRARIES)
    is_library = is_installed or any((folder / "__init__.py").exists() for folder in checkouts)
    return not is_library and not file.resolve().is_relative_to(_STANDARD_LIBRARY)


def _package_of(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    return str(name).partition(".")[0]


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and those of all functions and classes inside it."""
    yield code
    for constant in code.co_consts:
        yield from _nested_code(constant) if isinstance(constant, CodeType) else ()


class _Fingerprint:
    """Collects what a fingerprint is a digest of: `texts` for functions and values, and `files` that count whole.

    `packages` count as the user's even where they are installed, since the named code lies in them.
    """

    def __init__(self, packages: set[str]) -> None:
        self.texts: list[str] = []
        self.files: set[Path] = set()
        self._packages, self._seen = (
            frozenset(packages - {*sys.stdlib_module_names, *_LARGE_LIBRARIES}),
            dict[int, Any](),
        )

    def add(self, thing: Any, name: str = "", *, is_constant: bool = False) -> None:
        """Take in an object that goes by `name`, and all of the user's code and values that it refers to."""
        if (text := _stable_repr(thing, tables=False)) is not None:
            self.texts.append(f"{name}={text}")
        elif isinstance(thing, tuple | list | dict | set):
            self._add_table(thing, name, is_constant or name.isupper())
        elif id(thing) not in self._seen:
            self._seen[id(thing)] = thing
            self._add_object(thing)

    def _add_table(self, table: Any, name: str, is_constant: bool) -> None:
        """Take in a list, dict or set, and the functions in it.

        Functions keep caches and logs in such tables, so the content counts only for a constant, as it was when first
        seen.
        """
        if is_constant:
            if id(table) not in _tables_first_seen:
                _tables_first_seen[id(table)] = table, _stable_repr(table, tables=True)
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
            for kind in filter(self._is_user_code, thing.__mro__):
                members = vars(kind).items()
                self._add_each({name: member for name, member in members if name[:2] != "__" or callable(member)})
        elif isinstance(thing, ModuleType):
            self._is_user_code(thing)
        elif self._is_user_code(type(thing)):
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
        """Take in a function, with the globals, closure and defaults that it reads and does not assign to."""
        self.add(vars(function).get("__wrapped__"))
        if not self._is_user_code(function):
            return
        codes = list(_nested_code(function.__code__))
        self.texts.append(_function_text(function))
        instructions = [op for code in codes for op in dis.get_instructions(code)]
        assigned = {op.argval for op in instructions if op.opname in ("STORE_GLOBAL", "STORE_DEREF")}
        names = dict.fromkeys(op.argval for op in instructions if op.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        held = {name: function.__globals__[name] for name in names if name in function.__globals__}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):
                held[name] = cell.cell_contents
        held |= {f"default {index}": value for index, value in enumerate(function.__defaults__ or ())}
        held |= function.__kwdefaults__ or {}
        for name, value in list(held.items()):
            if name not in assigned:
                self._add_referenced(name, value, function.__globals__)
        attributes = dict.fromkeys(name for code in codes for name in code.co_names)
        for module in (candidate for candidate in list(held.values()) if isinstance(candidate, ModuleType)):
            self._add_attributes(module, attributes, set())
        for op in (op for op in instructions if op.opname == "IMPORT_NAME" and function.__module__ == "__main__"):
            for file in _imported_paths(op.argval, 0, Path(sys.argv[0]).absolute(), self._packages):
                self.files |= imported_files(file, self._packages)

    def _add_attributes(self, module: ModuleType, names: Iterable[str], entered: set[str]) -> None:
        """Take in what a function may read as `module.name`, for these names. Each module is `entered` once."""
        if module.__name__ in entered or not self._is_user_code(module):
            return
        entered.add(module.__name__)
        for name, value in [(name, vars(module)[name]) for name in names if name in vars(module)]:
            if isinstance(value, ModuleType):
                self._add_attributes(value, names, entered)
            elif not _is_changed_in(name, vars(module)):
                self._add_referenced(name, value, vars(module))

    def _add_referenced(self, name: str, value: Any, module: dict[str, Any]) -> None:
        """Take in a value that a function reads. A module's table is a constant unless the module changes it."""
        is_table = isinstance(value, list | dict | set) and module.get(name) is value and "__file__" in module
        self.add(value, name, is_constant=is_table and not _is_changed_in(name, module))

    def _is_user_code(self, thing: Any) -> bool:
        """Whether an object is the user's. If so, its module's file and those that it imports are taken in."""
        package = _package_of(thing)
        module = thing if isinstance(thing, ModuleType) else sys.modules.get(getattr(thing, "__module__", ""))
        file = getattr(module, "__file__", None)
        if package == "__main__" or not file:
            return package in ("__main__", *self._packages)
        if package == "phasetrace" or not (package in self._packages or is_user_file(Path(file))):
            return False
        if Path(file).resolve() not in self.files:
            self.files |= imported_files(Path(file), self._packages)
        return True


def _is_changed_in(name: str, module: dict[str, Any]) -> bool:
    """Whether the module's functions assign to this name or add to its table, as to a counter or a cache."""
    changing = r"\[.*\] *\S?= |\.(append|extend|add|update|setdefault|insert|pop|clear|remove|discard)\("
    source = parse_file(Path(module.get("__file__") or "")).text
    return bool(re.search(rf"(?m)^ +(global .*\b{name}\b|.*\b{name}({changing}))", source))


def _function_text(function: FunctionType) -> str:
    """Return a text that stands for a function: from its source if that is what runs, and otherwise its bytecode.

    A file may have been edited since it was imported, or there may be none.
    """
    code = function.__code__
    if (running := hash(_bytecode(code))) in (in_file := parse_file(Path(code.co_filename)).bytecode_hashes):
        if function.__module__ != "__main__":
            # Its module counts whole, so its place there is enough.
            return str(in_file.index(running))
        with suppress(OSError, SyntaxError):
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code))))
    return _bytecode(code)


def _bytecode(code: CodeType) -> str:
    """Return a text of the instructions, names and constants of some code, which comments and layout leave alone."""
    constants = [_stable_repr(value, tables=False) for inner in _nested_code(code) for value in inner.co_consts]
    return repr([constants, *((inner.co_code, inner.co_names) for inner in _nested_code(code))])


def _stable_repr(value: Any, *, tables: bool, depth: int = 20) -> str | None:
    """Return a text for a value that is the same in every process, or None unless it is plain data throughout.

    Lists, sets and dicts count as plain only with `tables`.
    """
    if value is None or isinstance(value, bool | int | float | str | bytes):
        return repr(value)
    if isinstance(value, re.Pattern):
        return repr((value.pattern, value.flags))
    if not (depth and isinstance(value, tuple | frozenset | list | set | dict if tables else tuple | frozenset)):
        return None
    members = value.items() if isinstance(value, dict) else value
    items = [_stable_repr(member, tables=tables, depth=depth - 1) for member in members]
    if None in items:
        return None
    return f"({', '.join(sorted(map(str, items)) if isinstance(value, set | frozenset) else map(str, items))})"
