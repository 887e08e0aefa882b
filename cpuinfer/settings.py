"""Settings as fields of a dataclass, which declare a flag, its help and its checks at once."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, Literal, get_args

import pydantic

from cpuinfer.errors import CpuinferError

_STRICT = pydantic.ConfigDict(strict=True, allow_inf_nan=False)
# How to say what pydantic's errors of range ask for.
_RANGES = {
    "literal_error": "one of {expected}",
    "greater_than_equal": "a number of at least {ge}",
    "greater_than": "a number above {gt}",
    "less_than_equal": "at most {le}",
    "finite_number": "a finite number",
    "value_error": "{error}",
}


def setting(
    default: Any,
    text: str,
    *,
    choices: tuple[str, ...] = (),
    hidden_choices: tuple[str, ...] = (),
    aliases: Mapping[str, Any] | None = None,
    minimum: float | None = None,
    above: float | None = None,
    maximum: float | None = None,
    parse: Callable[[str], Any] | None = None,
) -> Any:
    """Declare a field of a `Settings` class, whose annotation gives its type.

    `hidden_choices` are the `choices` that `--help` leaves out. `aliases` maps other spellings to
    values. `parse` reads a value that is given as text; its ValueError says what it wants.
    """
    metadata = {
        "help": text,
        "choices": choices,
        "hidden_choices": hidden_choices,
        "aliases": aliases or {},
        "bounds": pydantic.Field(ge=minimum, gt=above, le=maximum),
        "parse": parse,
    }
    return field(default=default, metadata=metadata)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_count(text: str) -> int:
    """Parse a number of tokens or bytes. As in vLLM, 32k is 32,000 and 32K is 32,768."""
    found = re.fullmatch(r"(-?\d[\d_]{0,18}(?:\.\d{1,9})?)([kmgKMG]?)", text.strip())
    if found:
        number, suffix = found.groups()
        base = 1024 if suffix.isupper() else 1000
        count = Decimal(number) * base ** ("", "k", "m", "g").index(suffix.lower())
        if count == int(count):
            return int(count)
    raise ValueError("a whole number, such as 8192, 8K or 32k")


@dataclass(frozen=True)
class Settings:
    """Checks and normalises the fields that a subclass declares with `setting`."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            object.__setattr__(
                self, declared.name, _validate(declared, getattr(self, declared.name))
            )


def _validate(declared: Field, given: Any) -> Any:
    value = os.fspath(given) if isinstance(given, os.PathLike) else given
    if isinstance(value, list):
        value = tuple(value)
    if isinstance(value, str | int):
        value = declared.metadata["aliases"].get(str(value), value)
    if value is None:
        return declared.default
    if declared.type is bool and value in (0, 1):
        return bool(value)
    try:
        return _adapter(declared).validate_python(value)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
    if wanted := _RANGES.get(fault["type"]):
        wanted = wanted.format_map(fault.get("ctx", {})).replace("'", "")
        raise CpuinferError(f"{flag_of(declared.name)} must be {wanted}, not {given!r}")
    # Only Python can give a value of the wrong type.
    wanted = fault["msg"].removeprefix("Input should be ")
    raise CpuinferError(f"{declared.name} must be {wanted}, not {given!r}")


@cache
def _adapter(declared: Field) -> pydantic.TypeAdapter:
    rules = declared.metadata
    kind = declared.type
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    checked: Any = Literal[rules["choices"]] if rules["choices"] else kind
    checked = Annotated[checked, rules["bounds"]]
    if parse := rules["parse"]:
        read = pydantic.BeforeValidator(lambda v: parse(v) if isinstance(v, str) else v)
        checked = Annotated[checked, read]
    return pydantic.TypeAdapter(checked, config=_STRICT)
