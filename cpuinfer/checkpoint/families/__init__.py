"""Each file here has a line of models: its config reader, tensor names and defaults."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from cpuinfer.checkpoint.config.model_config import Family


@cache
def families() -> dict[str, Family]:
    """By the config's `model_type`, from the `FAMILIES` of every file."""
    modules = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
    return {name: family for module in modules for name, family in module.FAMILIES.items()}
