"""A tiny config for each family and feature, from the `CASES` of every file here.

`MISREADINGS` are a case, and a change to its config that the comparison with transformers notices.
"""

from importlib import import_module
from pkgutil import iter_modules

_FILES = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]
CASES = {name: case for file in _FILES for name, case in file.CASES.items()}
MISREADINGS = {name: change for file in _FILES for name, change in file.MISREADINGS.items()}

TOKENS = [(index * index * 7 + index * 13 + 5) % 290 for index in range(70)]
