"""Check settings against their type annotations, whether they come from Python or from a file."""

import dataclasses
import difflib
import inspect
import re
import typing
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from phasetrace.console import join_and
from phasetrace.errors import InputError

T = TypeVar("T")

MAX_COUNT = 10**9
# The widest features that are accepted. Their covariance alone takes 8.6 GB.
MAX_WIDTH = 32_768

# Annotations for settings, each with the range that it allows.
Count = Annotated[int, Field(ge=1, le=MAX_COUNT)]
BatchSize = Annotated[int, Field(ge=1, le=10**6)]
Whole = Annotated[int, Field(ge=0, le=MAX_COUNT)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Share = Annotated[float, Field(ge=0, le=1)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,15})?) *([kmgt])(i?)b?")


def parse_size(size: int | str) -> int:
    """Return the bytes in a size such as `8GB` or `512MiB`. An integer already counts bytes."""
    if isinstance(size, int):
        return size
    if not (match := _SIZE.fullmatch(str(size).strip().lower())):
        raise InputError(f"The memory is a size with its unit, such as 8GB or 900MB; not {size!r:.40}.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1))


class ValidatedSettings:
    """A base for dataclasses that checks each field against its annotation when an instance is made."""

    def __post_init__(self) -> None:
        cls: Any = type(self)
        for name, hint in _hints(cls).items():
            if name in getattr(self, "__dataclass_fields__", ()):
                setattr(self, name, _validate(hint, getattr(self, name), f"{cls.__name__}: {name}"))


def build(target: Callable[..., T], values: Mapping[str, Any], where: str, *leading: Any) -> T:
    """Call `target` with the settings that a user wrote, after checking their names and types against its signature.

    `where` says where the user wrote them, for messages. The `leading` arguments are passed first, and are not checked.
    """
    parameters = list(inspect.signature(target).parameters.values())[len(leading) :]
    named = {parameter.name: parameter for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD}
    if len(named) == len(parameters):
        refuse_unknown(values, list(named), where)
    required = [name for name, parameter in named.items() if parameter.default is parameter.empty]
    if missing := [name for name in required if name not in values]:
        raise InputError(f"{where} needs {join_and(missing)}.")
    hints = _hints(target)
    keywords = {name: _validate(hints.get(name, Any), value, f"{where}: {name}") for name, value in values.items()}
    return target(*leading, **keywords)


def refuse_unknown(given: Collection[str], known: Collection[str], where: str) -> None:
    """Raise an `InputError` for the first given name that is not known, and suggest the closest known one."""
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, list(known), 1)
            hint = f"Did you mean {close[0]}?" if close else f"It takes: {', '.join(known) or 'none'}."
            raise InputError(f"{where} has no setting {name[:60]!r}. {hint}")


def plain_values(settings: Any, *left_out: str) -> dict[str, Any]:
    """Return a dataclass's fields but those `left_out`, with tuples and ranges as the lists that JSON holds."""
    names = [field.name for field in dataclasses.fields(settings) if field.name not in left_out]
    values = {name: getattr(settings, name) for name in names}
    return {name: list(value) if isinstance(value, tuple | range) else value for name, value in values.items()}


@cache
def _hints(target: Any) -> dict[str, Any]:
    """Return the annotations of a function's arguments or a class's settings, or none if they cannot be resolved."""
    annotated = target.__init__ if inspect.isclass(target) and not dataclasses.is_dataclass(target) else target
    try:
        hints = typing.get_type_hints(annotated, include_extras=True)
    except NameError:
        return {}
    return {name: hint for name, hint in hints.items() if typing.get_origin(hint) is not typing.ClassVar}


@cache
def _adapter(hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(tuple[hint], config=ConfigDict(arbitrary_types_allowed=True))


def _validate(hint: Any, value: Any, what: str) -> Any:
    """Return the value, with NumPy's types made Python's, or raise an `InputError` if it does not fit the hint."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    try:
        _adapter(hint).validate_python((value,), strict=True)
    except ValidationError as error:
        expected = [problem["msg"].removeprefix("Input should be ") for problem in error.errors()]
        raise InputError(f"{what} should be {', or '.join(dict.fromkeys(expected))}; not {value!r:.80}.") from None
    return value
