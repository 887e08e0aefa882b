"""Command-line flags from `Settings` classes."""

import argparse
from collections.abc import Collection, Sequence
from dataclasses import fields
from typing import Any, NoReturn, TypeVar, get_args, get_origin, get_type_hints

from cpuinfer.config import Settings
from cpuinfer.errors import CpuinferError

S = TypeVar("S", bound=Settings)


class Parser(argparse.ArgumentParser):
    """Takes `_` for `-` in every flag, and reports a usage error in one line, with status 2."""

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
    hints = get_type_hints(settings)
    for declared in fields(settings):
        if declared.name in skip:
            continue
        hint, rules = hints[declared.name], declared.metadata
        text = rules["help"].replace("%", "%%")
        options: dict[str, Any] = {"dest": declared.name, "default": argparse.SUPPRESS}
        if hint is bool:
            options["action"] = argparse.BooleanOptionalAction if declared.default else "store_true"
        else:
            options["type"] = (get_args(hint) or (hint,))[0]
            if get_origin(hint) is tuple:
                options["nargs"] = "+"
            if rules["choices"]:
                options["metavar"] = "|".join(rules["choices"])
        if declared.default not in (None, (), False):
            text += f" Default: {declared.default}."
        flags = ("--" + declared.name.replace("_", "-"), *(also or {}).get(declared.name, ()))
        parser.add_argument(*flags, help=text, **options)


def add_positional_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("named_model", nargs="?", metavar="MODEL", help="The same as --model.")


def read_settings(arguments: argparse.Namespace, settings: type[S]) -> S:
    """Build `settings` from the flags that were given."""
    given = {f.name: getattr(arguments, f.name) for f in fields(settings) if f.name in arguments}
    named = getattr(arguments, "named_model", None)
    if named is not None and given.setdefault("model", named) != named:
        raise CpuinferError(f"two models were given: {named} and --model {given['model']}")
    return settings(**{k: tuple(v) if isinstance(v, list) else v for k, v in given.items()})
