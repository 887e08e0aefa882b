"""Command-line flags from `Settings` classes."""

import argparse
import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import Field, fields
from typing import Any, NoReturn, TypeVar, get_args, get_origin

from cpuinfer.errors import CpuinferError
from cpuinfer.settings import Settings, flag_of

S = TypeVar("S", bound=Settings)


class Parser(argparse.ArgumentParser):
    """A parser that takes `_` for `-` in flags, and reports an error in one line, with status 2."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        return super().parse_known_args(None if args is None else _dashed(args), namespace)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def _dashed(words: Sequence[str]) -> list[str]:
    def dashed(word: str) -> str:
        flag, equals, value = word.partition("=")
        return flag.replace("_", "-") + equals + value if flag.startswith("--") else word

    return [dashed(word) for word in words]


def add_settings(
    parser: argparse.ArgumentParser,
    settings: type[Settings],
    *,
    skip: Collection[str] = (),
    also: dict[str, tuple[str, ...]] | None = None,
) -> None:
    """Add a flag for each field; `also` gives further spellings, such as `-m` for `model`."""
    for declared in fields(settings):
        if declared.name in skip:
            continue
        text = declared.metadata["help"].replace("%", "%%")
        if declared.default not in (None, (), False):
            text += f" Default: {declared.default}."
        flags = (flag_of(declared.name), *(also or {}).get(declared.name, ()))
        parser.add_argument(
            *flags,
            dest=declared.name,
            default=argparse.SUPPRESS,
            help=text,
            **_argparse_options(declared),
        )


def _argparse_options(declared: Field) -> dict[str, Any]:
    """Return the options with which argparse reads the field's words."""
    hint = declared.type
    rules = declared.metadata
    if hint is bool:
        return {"action": argparse.BooleanOptionalAction if declared.default else "store_true"}
    if rules["choices"]:
        shown = [choice for choice in rules["choices"] if choice not in rules["hidden_choices"]]
        return {"metavar": "|".join(shown)}
    if rules["parse"]:
        return {}
    kind = (get_args(hint) or (hint,))[0]
    if get_origin(kind) is dict:
        return {"type": _json_object, "metavar": "JSON"}
    return {"type": kind, "nargs": "+" if get_origin(hint) is tuple else None}


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"""expected a JSON object, as in '{{"a": 1}}', not {text}""")


def add_positional_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("named_model", nargs="?", metavar="MODEL", help="The same as --model.")


def read_settings(arguments: argparse.Namespace, settings: type[S]) -> S:
    """Build `settings` from the flags that were given."""
    given = {f.name: getattr(arguments, f.name) for f in fields(settings) if f.name in arguments}
    named = getattr(arguments, "named_model", None)
    if named is not None and given.setdefault("model", named) != named:
        raise CpuinferError(f"two models were given: {named} and --model {given['model']}")
    return settings(**given)
