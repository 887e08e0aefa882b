"""The model families. Each file has one line of models: config readers, tensor names, defaults."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from cpuinfer.checkpoint.config.model_config import Family


@cache
def families() -> dict[str, Family]:
    """Returns the `FAMILIES` of every file here, by the config's `model_type`."""
    modules = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
    return {name: family for module in modules for name, family in module.FAMILIES.items()}
