"""The engines that can be named, and how each one's worker is started."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from cpuinfer.errors import CpuinferError
from cpuinfer.mpi.launcher import launcher_command

from .machine import multiplies_bf16
from .peers import GGUF_TYPES, Store, child_variables, module_command
from .workers.protocol import Setup

OWN = "cpuinfer"
REFERENCE = "sentence-transformers"  # Other embedders' vectors are compared with its.
# cpuinfer's types, each with the weights that a peer takes beside it unless `weights` says others.
PEER_WEIGHTS = {
    **dict.fromkeys(("auto", "fp16", "bf16", "w16a16"), "fp16"),
    **dict.fromkeys(("int8", "w8a8"), "int8"),
    "int4": "int4",
    **{name: name for name in GGUF_TYPES},
}
_USUAL = ("fp16", "int8", "int4")
_IN_GGUF = (*_USUAL, "bf16", *GGUF_TYPES)


@dataclass(frozen=True)
class Kind:
    name: str
    worker: str
    environment: str | None = None  # None is the tool's own.
    form: str | None = None  # None reads the checkpoint as it is.
    weights: tuple[str, ...] = _USUAL
    serves: bool = False
    openmp: bool = False
    program: str = ""  # The path of a `llama-bench`.


KINDS = (
    Kind(OWN, "own", weights=(*_USUAL, *GGUF_TYPES), serves=True),
    Kind("llama.cpp", "llama", "peers", "gguf", _IN_GGUF, openmp=True),
    Kind("openvino", "genai", "peers", "openvino", serves=True),
    Kind("transformers", "eager", "peers", weights=("fp16",), openmp=True),
    Kind("ipex", "ipex", "ipex", weights=("fp16",), openmp=True),
)
EMBEDDERS = (
    Kind(OWN, "embedders"),
    Kind(REFERENCE, "embedders", "peers", weights=("fp16",), openmp=True),
    Kind("onnxruntime", "embedders", "peers", "onnx", ("fp16", "int8")),
    Kind("openvino", "embedders", "peers", "openvino_encoder", ("fp16", "int8")),
)
VISION_ENGINES = (Kind(OWN, "vision"), Kind("llama.cpp", "vision", "peers", openmp=True))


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
        dtype = self.dtype if kind.name == OWN else options.pop("weights", PEER_WEIGHTS[self.dtype])
        if kind.form:
            model = store.converted(model, kind.form, dtype)
        elif dtype in GGUF_TYPES:  # The file has no tokenizer.
            options = {"tokenizer": str(model), **options}
            model, dtype = store.converted(model, "gguf", dtype) / "model.gguf", "auto"
        setup = replace(common, model=str(model), dtype=dtype, threads=threads)
        setup = replace(setup, options=options, engine=kind.name, program=kind.program)
        argument = json.dumps(asdict(setup))
        launcher = launcher_command(ranks) if ranks > 1 else []
        # cpuinfer and OpenVINO pin their own threads.
        pinning = {"OMP_PLACES": "cores", "OMP_PROC_BIND": "close"} if kind.openmp else {}
        command = [*launcher, *module_command(python, f"workers.{kind.worker}"), argument]
        return command, pinning | child_variables(kind.name != OWN)


def bench_program(name: str, path: Path) -> Kind:
    """Make a peer of a `llama-bench` program."""
    if name in (kind.name for kind in KINDS):
        raise CpuinferError(f"{name} is an engine already; give {path} another name")
    if not (path.is_file() and os.access(path, os.X_OK)):
        raise CpuinferError(f"{path} is not a program")
    program = str(path.absolute())
    return Kind(name, "bench_program", None, "gguf", _IN_GGUF, openmp=True, program=program)


def is_peer(engine: str) -> bool:
    return engine.partition(":")[0] != OWN


def entrants(engines: list[str], dtypes: list[str], kinds: Sequence[Kind] = KINDS) -> list[Entrant]:
    """Each of `engines` (NAME[:OPTION=VALUE]...) in each of `dtypes` that it has."""
    parsed = {engine: _parse(engine, {kind.name: kind for kind in kinds}) for engine in engines}
    field = []
    for dtype in dict.fromkeys(dtypes):
        able = [
            Entrant(engine, dtype, kind, options)
            for engine, (kind, options) in parsed.items()
            if PEER_WEIGHTS.get(dtype) in kind.weights
        ]
        if not able:
            raise CpuinferError(f"none of these engines has the dtype {dtype!r}")
        field += [each for entrant in able for each in _with_bf16(entrant)]
    return list({entrant.label: entrant for entrant in field}.values())


def _with_bf16(entrant: Entrant) -> list[Entrant]:
    """Where the CPU multiplies bf16, a peer that has both 16-bit types enters with each."""
    has_both = "bf16" in entrant.kind.weights and PEER_WEIGHTS[entrant.dtype] == "fp16"
    if not (has_both and multiplies_bf16()) or "weights" in entrant.options:
        return [entrant]
    options = entrant.options | {"weights": "bf16"}
    return [entrant, replace(entrant, engine=f"{entrant.engine}:weights=bf16", options=options)]


def _parse(engine: str, kinds: dict[str, Kind]) -> tuple[Kind, dict[str, Any]]:
    name, *words = engine.split(":")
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
    if "ranks" in options and kinds[name].worker != "own":
        raise CpuinferError(f"only {OWN} runs on several ranks, and only to generate")
    if "weights" in options and (name == OWN or options["weights"] not in kinds[name].weights):
        raise CpuinferError(f"{name} has no weights={options['weights']}")
    return kinds[name], options
