"""A run's raw samples, as a file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from cpuinfer.errors import CpuinferError


@dataclass(frozen=True)
class Sample:
    engine: str
    dtype: str
    cell: str  # A title.
    turn: int  # Samples of one run with the same turn were taken one after another.
    value: float
    busy_cores: float  # Just before it.

    @property
    def label(self) -> str:
        return f"{self.engine}/{self.dtype}"


@dataclass
class Run:
    model: str
    cpu: str
    threads: int
    workload: str
    command: list[str]
    engines: dict[str, dict[str, Any]] = field(default_factory=dict)  # By label, as the rest.
    failures: dict[str, str] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    arrivals: list[Any] = field(default_factory=list)
    token_times: dict[str, list[Any]] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        partial = path.with_name(path.name + ".partial")
        partial.write_text(json.dumps(asdict(self)) + "\n")
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Run":
        try:
            run = cls(**json.loads(path.read_text(encoding="utf-8-sig")))
            run.samples = [Sample(**sample) for sample in run.samples]  # type: ignore[arg-type]
        except (ValueError, TypeError) as error:
            raise CpuinferError(f"{path} does not hold a run's samples: {error}") from None
        return run
