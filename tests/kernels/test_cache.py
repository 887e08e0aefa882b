import ctypes
import errno
import os
import platform
import sys
import time

import pytest

from cpuinfer.kernels.runtime import cache, compiler, workers
from cpuinfer.kernels.runtime.compiler import CompileObserver, KernelSource, observed_by
from tests.support.kernel_cache import python
from tests.support.serving import wait_until


class Log(CompileObserver):
    def __init__(self):
        self.events = []

    def compiling(self):
        self.events.append("compiling")

    def cannot_keep(self, error):
        self.events.append(errno.errorcode[error.errno])


def triple(x: int) -> int:
    return 3 * x


def start():
    """What a process that needs the kernel goes through."""
    with observed_by(log := Log()):
        kernel = compiler.compiled.__wrapped__(triple)
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(kernel.address)(14) == 42
    return log.events


@pytest.fixture
def folder(tmp_path, monkeypatch):
    path = tmp_path / "kernels" / "cpu"
    monkeypatch.setattr(cache, "cache_folder", lambda: path)
    return path


def flip(data, place):
    return data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: flip(data, 3),
        lambda data: flip(data, data.index(b"ELF") + 70),
        lambda data: data[:512] + bytes(512) + data[1024:],
        lambda data: data[:100],
        lambda data: b"",
    ],
    ids=["checksum's bit", "code's bit", "zeroed block", "cut off", "empty"],
)
def test_a_damaged_kernel_is_noticed_and_compiled_again(folder, damage):
    assert (start(), start()) == (["compiling"], [])
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert (start(), start()) == (["compiling"], [])


def test_a_file_under_anothers_name_is_not_taken(folder):
    with cache.locked("one"):
        cache.write("one", b"code")
    assert cache.read("one") == b"code"
    (folder / "one").rename(folder / "two")
    assert cache.read("two") is None


def test_an_unwritable_home_compiles_again_and_leaves_nothing(folder, tmp_path):
    folder.parent.touch()
    assert start() == start() == ["compiling", "ENOTDIR"]
    assert list(tmp_path.iterdir()) == [folder.parent]


def test_files_unused_for_a_month_go_when_another_is_written(folder):
    start()
    (used,) = folder.iterdir()
    (folder.parent / "gone").mkdir()
    old, recent = [folder / "old", folder.parent / "gone" / "old"], folder / "recent"
    for path, days in [(used, 31), (old[0], 31), (old[1], 31), (recent, 29)]:
        path.touch()
        os.utime(path, (0, time.time() - days * 24 * 3600))
    assert start() == []
    cache._prune.cache_clear()
    cache.write("new", b"")
    assert set(folder.parent.rglob("*")) == {folder, used, recent, folder / "new"}


def negate(x: int) -> int:
    return -x


def square(x: int) -> int:
    return x * x


def together(log, tmp_path, monkeypatch):
    """What two kernels that `log` sees compiled, with room for a worker, make of 5."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "cache_folder", cache.cache_folder.__wrapped__)
    monkeypatch.setattr(workers, "compiled", compiler.compiled.__wrapped__)
    monkeypatch.setattr(workers, "_KERNELS_PER_WORKER", 1)
    log.processes = 2
    with observed_by(log):
        kernels = workers.compiled_together([KernelSource(negate), KernelSource(square)])
    return [ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(own.address)(5) for own in kernels]


def test_a_worker_compiles_one_kernel_while_this_process_is_at_another(tmp_path, monkeypatch):
    class Slow(Log):
        def compiling(self):
            super().compiling()
            wait_until(lambda: cache.read(KernelSource(square).file))

    assert together(log := Slow(), tmp_path, monkeypatch) == [-5, 25]
    assert log.events == ["compiling"]


@pytest.mark.parametrize("interpreter", ["/bin/false", "/absent"])
def test_what_a_failed_worker_leaves_is_compiled_here(tmp_path, monkeypatch, interpreter):
    monkeypatch.setattr(sys, "executable", interpreter)
    assert together(log := Log(), tmp_path, monkeypatch) == [-5, 25]
    assert log.events == ["compiling"] * 2


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 CPU")
def test_each_cpu_has_a_cache_of_its_own(tmp_path):
    code = "from cpuinfer.kernels.runtime.cache import cache_folder; print(cache_folder())"
    folders = {python(code, tmp_path, cpu).stdout for cpu in (None, "haswell")}
    assert len(folders) == 2 and all(folder.startswith(str(tmp_path)) for folder in folders)
