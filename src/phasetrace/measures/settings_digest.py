"""A digest of the data that a measure holds, for one that has no `prepare` to say what its result depends on."""

import dis
import hashlib
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from phasetrace.runs.records import digest
from phasetrace.user_code.fingerprint import is_user_file


def digest_held_values(measure: Any) -> str:
    """Return a digest of a measure's attributes, bound arguments, defaults, and the variables that its code reads.

    It follows the user's own functions. An object counts by all that pickle would save of it, or by its `repr` if it
    cannot be pickled. The code itself is left to `code_fingerprint`.
    """
    module = (measure.func if isinstance(measure, partial) else measure).__module__
    # The objects are kept with their ids, so that no id is given to another object meanwhile.
    seen: dict[int, Any] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = value.detach().cpu().double().numpy()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()]
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(value).hexdigest()
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if (parts := _parts(value, module)) is None:
            # The address in a default `repr` differs from one process to the next.
            return value if isinstance(value, str) else re.sub(r" at 0x\w+", "", repr(value))
        if id(value) in seen:
            return list(seen).index(id(value))
        seen[id(value)] = value
        return [describe(part) for part in parts]

    return digest(describe(measure))


def _parts(value: Any, module: str) -> list[Any] | None:
    """Return the values that a container, an object or a user's function holds. `module` is the measure's own."""
    if value is None or isinstance(value, str | int | float | complex | type | ModuleType):
        return None
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    if isinstance(value, list | tuple | np.ndarray):
        return list(value)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType) and (value.__module__ == module or _is_users(value)):
        variables = [value.__globals__[name] for name in _global_names(value.__code__) if name in value.__globals__]
        variables += [cell.cell_contents for cell in value.__closure__ or ()]
        data = [variable for variable in variables if not isinstance(variable, ModuleType)]
        return [*data, value.__defaults__, value.__kwdefaults__, vars(value)]
    if type(value).__module__ == module and hasattr(value, "__dict__"):
        members = [item for cls in type(value).__mro__ if cls.__module__ == module for item in vars(cls).items()]
        return [vars(value), *(member for name, member in members if name == "__call__" or name[:2] != "__")]
    try:
        saved = value.__reduce_ex__(4)
    except Exception:
        return None
    return None if isinstance(saved, str) else [list(part) if isinstance(part, Iterator) else part for part in saved]


def _is_users(function: FunctionType) -> bool:
    file = Path(function.__code__.co_filename)
    return not str(function.__module__).startswith("phasetrace.") and file.is_file() and is_user_file(file)


def _global_names(code: CodeType) -> Iterator[str]:
    """Yield the global names that some code reads, also in its inner functions and comprehensions."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)
