"""Compiles each kernel once per machine, into a cache that cannot go stale and is checked."""

import ast
import fcntl
import hashlib
import inspect
import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import serialize
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult

from cpuinfer.kernels.simd import target
from cpuinfer.kernels.simd.native import Function, native_type

_PACKAGE = "cpuinfer.kernels."
_ROOT = Path(__file__).parents[1]
_CHECKSUM_BYTES = 32


@cache
def cache_folder() -> Path:
    """Named after the CPU and the compiler. It may not exist, or be writable."""
    parts = (numba.__version__, llvmlite.__version__, target.cpu_features())
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    name = f"{target.cpu_name()}-{_digest(part.encode() for part in parts)}"
    return Path(home, "cpuinfer", "kernels", name)


def never_compiled() -> bool:
    return not any(cache_folder().glob("*.kernel"))


def sources_digest() -> str:
    """Of every kernel's source."""
    return _digest(map(Path.read_bytes, sorted(_ROOT.rglob("*.py"))))


@cache
def compiled(function: Function, owner: type | None = None) -> Any:
    """`function` as a C function, typed by its annotations; `self` is an `owner`.

    Its module and qualified name must tell it from every other, so a closure needs its own name.
    """
    target.instruction_set()
    declared = inspect.signature(function)
    parameters = tuple(
        native_type(owner if name == "self" else parameter.annotation)
        for name, parameter in declared.parameters.items()
    )
    signature = (parameters, native_type(declared.return_annotation))
    kernel = CFunc(function, signature, locals={}, options={"error_model": "numpy"})
    sources = _digest(map(Path.read_bytes, sorted(_reached(Path(inspect.getfile(function))))))
    path = cache_folder() / f"{function.__qualname__}-{sources}.kernel"
    kernel._cache = _KernelFile(path)
    with _alone(path):
        kernel.compile()
    return kernel


class _KernelFile:
    """What Numba asks of a cache: a checksum, then the pickled machine code."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def load_overload(self, _signature: Any, context: Any) -> Any:
        try:
            data = self._path.read_bytes()
        except OSError:
            return None
        checksum, code = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        if hashlib.sha256(code).digest() != checksum:
            return None
        context.refresh()
        return CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, _signature: Any, result: Any) -> None:
        code = serialize.dumps(result._reduce())
        with suppress(OSError):  # The next start compiles it again.
            self._path.write_bytes(hashlib.sha256(code).digest() + code)


@contextmanager
def _alone(path: Path) -> Iterator[None]:
    """One process compiles a kernel, and the others wait to read it."""
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(open(path, "ab")), fcntl.LOCK_EX)
        yield


def _reached(source: Path) -> set[Path]:
    """A file, this one, and the kernel modules that they import, directly or not."""
    found, waiting = set(), [source, Path(__file__)]
    while waiting:
        if (file := waiting.pop()) not in found:
            found.add(file)
            waiting += _imported(file)
    return found


@cache
def _imported(source: Path) -> list[Path]:
    names = [
        name
        for node in ast.parse(source.read_bytes()).body
        if isinstance(node, ast.ImportFrom)
        for name in (str(node.module), *(f"{node.module}.{alias.name}" for alias in node.names))
    ]
    inside = (name.removeprefix(_PACKAGE) for name in names if name.startswith(_PACKAGE))
    return [file for name in inside if (file := _ROOT / f"{name.replace('.', '/')}.py").is_file()]


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]
