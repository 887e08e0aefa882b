"""Compiles each kernel once per machine, under a name that changes with its sources.

A kernel is kept as an object file, which LLVM loads without Numba.
"""

import functools
import inspect
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from llvmlite import binding

from cpuinfer.kernels.runtime import cache
from cpuinfer.kernels.simd import lowering, target
from cpuinfer.kernels.simd.native import Function, native_type

_ROOT = Path(__file__).parents[1]
_IMPORT = re.compile(r"^from cpuinfer\.kernels\.([\w.]+) import (\([^)]*|.*)", re.MULTILINE)


class CompileObserver:
    """Receives the events that make a start slow. This base class ignores them."""

    processes = 1  # How many may compile at once.

    def compiling(self) -> None:
        """One more kernel is about to be compiled."""

    def cannot_keep(self, error: OSError) -> None:
        """The cache cannot be written."""


_observer: ContextVar[CompileObserver] = ContextVar("observer")


@contextmanager
def observed_by(observer: CompileObserver) -> Iterator[None]:
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def observer() -> CompileObserver:
    return _observer.get(CompileObserver())


class KernelSource(NamedTuple):
    """A kernel's Python function, which is typed by its annotations."""

    function: Function
    owner: type | None = None  # The type of `self`.
    made_for: tuple[Any, ...] = ()  # What a closure depends on.

    @property
    def file(self) -> str:
        """The name of its machine code in the cache."""
        defined: list[Any] = [self.function, *map(type, self.made_for)]
        sources = sorted(_reached(map(Path, map(inspect.getfile, defined))))
        return f"{self.function.__qualname__}-{cache.digest(map(_text, sources))}.kernel"

    def optimised(self) -> Any:
        declared = inspect.signature(self.function)
        parameters = tuple(
            native_type(self.owner if name == "self" else parameter.annotation)
            for name, parameter in declared.parameters.items()
        )
        result = native_type(declared.return_annotation)
        return lowering.optimised(self.function, parameters, result)

    def build(self) -> bytes:
        """Compile it into the cache. Call this while `locked`."""
        observer().compiling()
        code = lowering.machine_code(self.optimised())
        keep(self.file, code)
        return code


class Kernel(NamedTuple):
    address: int  # The address of a C function, which lasts as long as the process.


@functools.cache
def compiled(
    function: Function, owner: type | None = None, made_for: tuple[Any, ...] = ()
) -> Kernel:
    target.instruction_set()
    source = KernelSource(function, owner, made_for)
    name = source.file
    with cache.locked(name):
        code = cache.read(name) or source.build()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target.machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    kernel = Kernel(engine.get_function_address(lowering.ENTRY))
    engine.detach()
    return kernel


def specialised(closure: Function, key: str, *made_for: Any) -> int:
    """Compile a closure over `made_for`, and return its address. `key` tells it from all others."""
    closure.__qualname__ = re.sub(r"\W", "_", f"{closure.__name__} {key}")
    return compiled(closure, None, made_for).address


def keep(name: str, data: bytes) -> None:
    """Write to the cache, or tell the observer why not."""
    try:
        cache.write(name, data)
    except OSError as error:
        observer().cannot_keep(error)


@functools.cache
def sources_digest() -> str:
    """Return a digest of every kernel's source."""
    return cache.digest(map(_text, sorted(_ROOT.rglob("*.py"))))


def _reached(sources: Iterable[Path]) -> set[Path]:
    """Return these files, this one, and the kernel modules that they import, directly or not."""
    found, waiting = set(), [*sources, Path(__file__)]
    while waiting:
        file = waiting.pop()
        if file not in found:
            found.add(file)
            waiting += _imported(file)
    return found


@functools.cache
def _imported(source: Path) -> list[Path]:
    names = [
        name
        for module, members in _IMPORT.findall(_text(source).decode())
        for name in (module, *(f"{module}.{member}" for member in re.findall(r"\w+", members)))
    ]
    files = [_ROOT / f"{name.replace('.', '/')}.py" for name in names]
    return [file for file in files if file.is_file()]


_text = functools.cache(Path.read_bytes)
