"""Settings checked against their annotations, whether they come from Python or from a file."""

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

from phasetrace.console import listed
from phasetrace.errors import InputError

T = TypeVar("T")

MOST = 10**9
# Of features. Their covariance alone then takes 8.6 GB.
MAX_WIDTH = 32_768
Count = Annotated[int, Field(ge=1, le=MOST)]
BatchSize = Annotated[int, Field(ge=1, le=10**6)]
Whole = Annotated[int, Field(ge=0, le=MOST)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Share = Annotated[float, Field(ge=0, le=1)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,15})?) *([kmgt])(i?)b?")


def parse_size(size: int | str) -> int:
    if isinstance(size, int):
        return size
    if not (match := _SIZE.fullmatch(str(size).strip().lower())):
        raise InputError(f"The memory is a size with its unit, such as 8GB or 900MB; not {size!r:.40}.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1))


class ValidatedSettings:
    """A base for dataclasses of settings."""

    def __post_init__(self) -> None:
        kind: Any = type(self)
        for name, hint in _hints(kind).items():
            if name in getattr(self, "__dataclass_fields__", ()):
                setattr(self, name, _checked(hint, getattr(self, name), f"{kind.__name__}: {name}"))


def build(target: Callable[..., T], values: Mapping[str, Any], where: str, *first: Any) -> T:
    """Call `target` with settings that a user wrote. `where` names their place, for messages."""
    parameters = list(inspect.signature(target).parameters.values())[len(first) :]
    if not any(one.kind is one.VAR_KEYWORD for one in parameters):
        refuse_unknown(values, [one.name for one in parameters], where)
    needed = [one.name for one in parameters if one.default is one.empty and one.kind is not one.VAR_KEYWORD]
    if missing := [name for name in needed if name not in values]:
        raise InputError(f"{where} needs {listed(missing)}.")
    hints = _hints(target)
    return target(*first, **{key: _checked(hints.get(key, Any), one, f"{where}: {key}") for key, one in values.items()})


def refuse_unknown(given: Collection[str], known: Collection[str], where: str) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, list(known), 1)
            mend = f"Did you mean {close[0]}?" if close else f"It takes: {', '.join(known) or 'none'}."
            raise InputError(f"{where} has no setting {name[:60]!r}. {mend}")


def plain_values(settings: Any, *left_out: str) -> dict[str, Any]:
    """A dataclass's fields, with tuples as the lists that they become in JSON."""
    values = {one.name: getattr(settings, one.name) for one in dataclasses.fields(settings) if one.name not in left_out}
    return {name: list(value) if isinstance(value, tuple | range) else value for name, value in values.items()}


@cache
def _hints(target: Any) -> dict[str, Any]:
    annotated = target.__init__ if inspect.isclass(target) and not dataclasses.is_dataclass(target) else target
    try:
        hints = typing.get_type_hints(annotated, include_extras=True)
    except NameError:
        return {}
    return {name: hint for name, hint in hints.items() if typing.get_origin(hint) is not typing.ClassVar}


@cache
def _adapter(hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(tuple[hint], config=ConfigDict(arbitrary_types_allowed=True))


def _checked(hint: Any, value: Any, what: str) -> Any:
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    try:
        _adapter(hint).validate_python((value,), strict=True)
    except ValidationError as error:
        needs = [one["msg"].removeprefix("Input should be ") for one in error.errors()]
        raise InputError(f"{what} should be {', or '.join(dict.fromkeys(needs))}; not {value!r:.80}.") from None
    return value
