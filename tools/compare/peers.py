"""The peers' environments and converted models, made on first use and then kept."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL

from cpuinfer.errors import CpuinferError
from cpuinfer.terminal import notice

from .random_model import CONFIGS

GGUF_TYPES = ("Q4_K_M", "Q4_0", "Q8_0", "IQ4_XS", "IQ3_S")  # Every engine reads the same file.
_HERE = Path(__file__).resolve().parent
_TELEMETRY_OFF = (
    ("OPENVINO_TELEMETRY_OPTOUT", "1"),
    ("NNCF_CI", "1"),
    ("ORT_DISABLE_TELEMETRY", "1"),
    ("HF_HUB_DISABLE_TELEMETRY", "1"),
    ("DO_NOT_TRACK", "1"),
)


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cpuinfer-compare"


def child_variables(is_peer: bool = True) -> dict[str, str]:
    """The variables of every process that the tool starts, so they hold before any import."""
    # With the repository on its path, transformers would take `kernels/` for PyPI's package.
    inherited = None if is_peer else os.environ.get("PYTHONPATH")
    path = os.pathsep.join(filter(None, [str(_HERE.parent), inherited]))
    return {**os.environ, **dict(_TELEMETRY_OFF), "PYTHONPATH": path, "PYTHONSAFEPATH": "1"}


def module_command(python: Path, module: str) -> list[str]:
    return [str(python), "-m", f"{_HERE.name}.{module}"]


def last_line(log: Path) -> str:
    lines = log.read_text(errors="replace").strip().splitlines()
    return f"{lines[-1].strip() if lines else 'it printed nothing'} (see {log})"


@dataclass(frozen=True)
class Store:
    cache: Path
    given: dict[str, Path | None]  # Environments that the user named, which are never changed.

    def log(self, name: str) -> Path:
        (self.cache / "logs").mkdir(parents=True, exist_ok=True)
        return self.cache / "logs" / f"{name.replace('/', '-')}.log"

    def python(self, name: str) -> Path:
        """The interpreter of the environment that `requirements-NAME.txt` describes."""
        if given := self.given.get(name):
            python = given.absolute() / "bin" / "python"
            if not python.exists():
                raise CpuinferError(f"{given} is not an environment: it has no bin/python")
            return python
        folder, wanted = self.cache / name, _HERE / f"requirements-{name}.txt"
        python, installed = folder / "bin" / "python", folder / wanted.name
        if not installed.exists() or installed.read_text() != wanted.read_text():
            what = f"Installing {wanted.name} into {folder}"
            pip = [str(python), "-m", "pip"]
            self._run(
                what,
                name,
                [sys.executable, "-m", "venv", str(folder)],
                [*pip, "install", "-r", str(wanted)],
                # Text models never use it, and a CUDA build beside a CPU torch breaks transformers.
                [*pip, "uninstall", "--yes", "torchvision"],
            )
            shutil.copy(wanted, installed)
        return python

    def converted(self, checkpoint: Path, form: str, dtype: str) -> Path:
        """The folder that holds `checkpoint` in a peer's format. It is whole if it exists."""
        target = self.cache / "models" / _identity(checkpoint) / f"{form}-{dtype}"
        if not target.exists():
            source, converter = checkpoint, f"to_{form}"
            if dtype in GGUF_TYPES and checkpoint.name in CONFIGS:
                converter = "random_gguf"
            elif dtype != "fp16":
                source = self.converted(checkpoint, form, "fp16")
            command = module_command(self.python("peers"), f"convert.{converter}")
            partial = target.with_suffix(f".{os.getpid()}")
            partial.mkdir(parents=True, exist_ok=True)
            try:
                words = [*command, dtype, str(source), str(partial)]
                self._run(f"Converting the model to {form} {dtype}", target.name, words)
                if not target.exists():
                    partial.rename(target)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        return target

    def _run(self, what: str, name: str, *commands: Sequence[str]) -> None:
        notice(what)
        path, variables = self.log(name), child_variables()
        with path.open("w") as log:
            for command in commands:
                if subprocess.call(command, stdin=DEVNULL, stdout=log, stderr=log, env=variables):
                    raise CpuinferError(f"{what} failed: {last_line(path)}")


def _identity(checkpoint: Path) -> str:
    files = [*sorted(checkpoint.glob("*.safetensors")), checkpoint / "config.json"]
    facts = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
