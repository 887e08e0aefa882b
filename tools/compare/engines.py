"""The engines that can be named, and how each one's worker is started."""

import json
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from cpuinfer.errors import CpuinferError
from cpuinfer.mpi.launcher import launcher_command

from .peers import Store, child_variables, module_command
from .workers.protocol import Setup

OWN = "cpuinfer"
DTYPES = ("fp16", "int8", "int4")


@dataclass(frozen=True)
class Kind:
    name: str
    worker: str
    environment: str | None = None  # None is the tool's own.
    form: str | None = None  # None reads the checkpoint as it is.
    dtypes: tuple[str, ...] = DTYPES
    serves: bool = False
    openmp: bool = False


KINDS = (
    Kind(OWN, "own", dtypes=(*DTYPES, "bf16"), serves=True),
    Kind("llama.cpp", "llama", "peers", "gguf", openmp=True),
    Kind("openvino", "genai", "peers", "openvino", serves=True),
    Kind("transformers", "eager", "peers", dtypes=("fp16",), openmp=True),
    Kind("ipex", "ipex", "ipex", dtypes=("fp16",), openmp=True),
)


@dataclass(frozen=True)
class Entrant:
    """An engine, with options, in one dtype."""

    engine: str  # As the user wrote it.
    dtype: str
    kind: Kind
    options: dict[str, Any]

    @property
    def label(self) -> str:
        return f"{self.engine}/{self.dtype}"

    def launch(self, common: Setup, store: Store) -> tuple[list[str], dict[str, str]]:
        """The worker's command and variables. Installs and converts whatever is missing."""
        kind, options, model = self.kind, dict(self.options), Path(common.model)
        ranks = options.pop("ranks", 1)
        threads = options.pop("threads", max(1, common.threads // ranks))
        python = store.python(kind.environment) if kind.environment else Path(sys.executable)
        if kind.form:
            model = store.converted(model, kind.form, self.dtype)
        setup = replace(common, model=str(model), dtype=self.dtype, threads=threads)
        argument = json.dumps(asdict(replace(setup, options=options)))
        launcher = launcher_command(ranks) if ranks > 1 else []
        # cpuinfer and OpenVINO pin their own threads.
        pinning = {"OMP_PLACES": "cores", "OMP_PROC_BIND": "close"} if kind.openmp else {}
        command = [*launcher, *module_command(python, f"workers.{kind.worker}"), argument]
        return command, pinning | child_variables()


def is_peer(engine: str) -> bool:
    return engine.partition(":")[0] != OWN


def entrants(engines: list[str], dtypes: list[str]) -> list[Entrant]:
    """Each of `engines` (NAME[:OPTION=VALUE]...) in each of `dtypes` that it has."""
    parsed = {engine: _parse(engine) for engine in engines}
    for dtype in dtypes:
        if not any(dtype in kind.dtypes for kind, _ in parsed.values()):
            raise CpuinferError(f"none of these engines has the dtype {dtype!r}")
    return [
        Entrant(engine, dtype, kind, options)
        for dtype in dict.fromkeys(dtypes)
        for engine, (kind, options) in parsed.items()
        if dtype in kind.dtypes
    ]


def _parse(engine: str) -> tuple[Kind, dict[str, Any]]:
    name, *words = engine.split(":")
    kinds = {kind.name: kind for kind in KINDS}
    if name not in kinds:
        raise CpuinferError(f"an engine is one of {', '.join(kinds)}, not {name!r}")
    options = {}
    for word in words:
        key, _, text = word.partition("=")
        if not key or not text:
            raise CpuinferError(f"an engine's option is written NAME=VALUE, not {word!r}")
        try:
            options[key] = json.loads(text)
        except ValueError:
            options[key] = text
        if key in ("ranks", "threads") and not (type(options[key]) is int and options[key] > 0):
            raise CpuinferError(f"{key} must be a number of at least 1, not {text!r}")
    if "ranks" in options and name != OWN:
        raise CpuinferError(f"only {OWN} runs on several ranks")
    return kinds[name], options
