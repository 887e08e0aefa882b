"""An AArch64 Python with cpuinfer's dependencies, run by qemu. It needs apt, but not root."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
QEMU = shutil.which("qemu-aarch64-static") or shutil.which("qemu-aarch64")
MISSING = None if QEMU and shutil.which("apt-get") else "needs apt and qemu-user-static"
# For each instruction, the CPU that has it and no later one.
CPUS = {"smlal": "cortex-a72", "sdot": "neoverse-n1", "i8mm": "max,sve=off,sme=off,pauth=off"}


def home():
    """The folder that holds it, made on first use and then kept."""
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cpuinfer-arm")
    folder = cache / hashlib.sha256(repr(needed).encode()).hexdigest()[:16]
    if not folder.exists():
        print(f"Installing an AArch64 Python into {folder}", flush=True)
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            partial = Path(scratch, "root")
            _unpack_python(Path(scratch), partial)
            _install(needed, partial)
            partial.rename(folder)
    return folder


def python(cpu, folder):
    """Write into `folder` a program that is Python on this qemu CPU, to its own children too."""
    root, program = home(), folder / "python"
    words = [QEMU, "-cpu", cpu, "-L", root, "-0", program, "-E", f"PYTHONHOME={root / 'usr'}"]
    words += ["-E", f"PYTHONPATH={ROOT}:{root / 'packages'}", _interpreter(root)]
    program.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
    program.chmod(0o755)
    return program


def _interpreter(root):
    return (root / "usr/bin/python3").resolve()


def _unpack_python(scratch, root):
    """From this machine's own sources of packages, with a state that leaves its apt alone."""
    for name in ("lists/partial", "archives/partial"):
        (scratch / name).mkdir(parents=True)
    (scratch / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "APT::Sandbox::User": "root",
        "Dir::State": scratch,
        "Dir::State::status": scratch / "status",
        "Dir::Cache": scratch,
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    fetch = ["install", "--download-only", "--no-install-recommends", "python3", "libstdc++6"]
    subprocess.run([*apt, *fetch], check=True)
    for package in scratch.glob("archives/*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, root], check=True)
    if not (root / "lib").exists():
        (root / "lib").symlink_to("usr/lib")


def _install(needed, root):
    version = _interpreter(root).name.removeprefix("python")
    tags = ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 37)))
    words = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:"]
    words += ["--target", root / "packages", "--python-version", version]
    subprocess.run([*words, *(f"--platform={tag}_aarch64" for tag in tags), *needed], check=True)
    # An emulated Python takes long over this. One of another version ignores the result.
    compile_all = [sys.executable, "-m", "compileall", "-qq", root / f"usr/lib/python{version}"]
    subprocess.run(compile_all, check=False)
