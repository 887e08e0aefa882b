"""Compiles each kernel once per machine, under a name that changes with its sources."""

import ast
import functools
import inspect
import pickle
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from numba.core import serialize
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult

from cpuinfer.kernels.runtime import cache
from cpuinfer.kernels.simd import target
from cpuinfer.kernels.simd.native import Function, native_type

_PACKAGE = "cpuinfer.kernels."
_ROOT = Path(__file__).parents[1]


class Watcher:
    """Is told what makes a start slow. This one keeps silent."""

    def compiling(self) -> None:
        """One more kernel is about to be compiled."""

    def cannot_keep(self, error: OSError) -> None:
        """The cache cannot be written."""


_watcher: ContextVar[Watcher] = ContextVar("watcher")


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


@functools.cache
def sources_digest() -> str:
    """Of every kernel's source."""
    return cache.digest(map(Path.read_bytes, sorted(_ROOT.rglob("*.py"))))


@functools.cache
def compiled(function: Function, owner: type | None = None, made_for: tuple[Any, ...] = ()) -> Any:
    """`function` as a C function, typed by its annotations; `self` is an `owner`."""
    target.instruction_set()
    declared = inspect.signature(function)
    parameters = tuple(
        native_type(owner if name == "self" else parameter.annotation)
        for name, parameter in declared.parameters.items()
    )
    signature = (parameters, native_type(declared.return_annotation))
    kernel = CFunc(function, signature, locals={}, options={"error_model": "numpy"})
    defined: list[Any] = [function, *map(type, made_for)]
    files = map(Path, map(inspect.getfile, defined))
    sources = cache.digest(map(Path.read_bytes, sorted(_reached(files))))
    name = f"{function.__qualname__}-{sources}.kernel"
    kernel._cache = _KernelFile(name)
    with cache.alone(name):
        kernel.compile()
    return kernel


def specialised(closure: Function, key: str, *made_for: Any) -> int:
    """The address of a closure over the objects `made_for`, which `key` tells from all others."""
    closure.__qualname__ = re.sub(r"\W", "_", f"{closure.__name__} {key}")
    return int(compiled(closure, None, made_for).address)


def keep(name: str, data: bytes) -> None:
    """Write to the cache, or tell the watcher why not."""
    try:
        cache.write(name, data)
    except OSError as error:
        _watcher.get(Watcher()).cannot_keep(error)


class _KernelFile:
    """What Numba asks of a cache."""

    def __init__(self, name: str) -> None:
        self._name = name

    def load_overload(self, _signature: Any, context: Any) -> Any:
        code = cache.read(self._name)
        if code is None:
            _watcher.get(Watcher()).compiling()
            return None
        context.refresh()
        return CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, _signature: Any, result: Any) -> None:
        keep(self._name, serialize.dumps(result._reduce()))


def _reached(sources: Iterable[Path]) -> set[Path]:
    """These files, this one, and the kernel modules that they import, directly or not."""
    found, waiting = set(), [*sources, Path(__file__)]
    while waiting:
        if (file := waiting.pop()) not in found:
            found.add(file)
            waiting += _imported(file)
    return found


@functools.cache
def _imported(source: Path) -> list[Path]:
    names = [
        name
        for node in ast.parse(source.read_bytes()).body
        if isinstance(node, ast.ImportFrom)
        for name in (str(node.module), *(f"{node.module}.{alias.name}" for alias in node.names))
    ]
    inside = (name.removeprefix(_PACKAGE) for name in names if name.startswith(_PACKAGE))
    return [file for name in inside if (file := _ROOT / f"{name.replace('.', '/')}.py").is_file()]
