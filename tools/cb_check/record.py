"""Records: solo runs in a file, to be checked on another machine."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from cpuinfer.cb_check.cases import Case, Cases
from cpuinfer.cb_check.prompts import read_saved_text
from cpuinfer.cb_check.results import Result, Row, Trace, first_difference, judge
from cpuinfer.cb_check.rig import Rig
from cpuinfer.errors import CpuinferError
from cpuinfer.sampling_params import SamplingParams

FORMAT = "cb_check record"
VERSION = 1  # Raise it when a field is removed or changes its meaning.


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)


class Sampling(_Strict):
    model_config = ConfigDict(extra="forbid")  # An unknown setting would change the tokens.

    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int | None
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float


class Recorded(_Strict):
    name: str
    prompt: list[int] = Field(min_length=1)
    sampling: Sampling
    tokens: list[int] = Field(min_length=1)
    logprobs: list[float]
    digests: list[Annotated[str, Field(pattern="^[0-9a-f]{16}$")]]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not len(self.tokens) == len(self.logprobs) == len(self.digests):
            raise ValueError("tokens, logprobs and digests must be equally long")
        if self.case().params.seed is None and self.sampling.temperature:
            raise ValueError("a sampled sequence needs a seed")
        return self

    def case(self) -> Case:
        params = SamplingParams(
            **self.sampling.model_dump(), max_tokens=len(self.tokens), ignore_eos=True, logprobs=0
        )
        return Case(self.name, tuple(self.prompt), params)

    def trace(self) -> Trace:
        rows = zip(self.tokens, self.logprobs, self.digests, strict=True)
        return {
            position: Row(token, logprob, None, digest)
            for position, (token, logprob, digest) in enumerate(rows, len(self.prompt))
        }


class Record(_Strict):
    format: str = FORMAT
    version: int = VERSION
    fingerprint: str
    model: str | None  # None for a folder, whose path means nothing elsewhere.
    dtype: str
    kv_cache_dtype: str
    target: str
    instruction_set: str
    ranks: int
    sequences: list[Recorded] = Field(min_length=1)


def make_record(rig: Rig, cases: Cases, settings: dict) -> Record:
    sequences = []
    for case in (cases.input, *cases.prompts, *cases.sampled, cases.long):
        rows = list(rig.solo(case).traces[0].values())
        sequences.append(
            {
                "name": case.name,
                "prompt": list(case.prompt),
                "sampling": {name: getattr(case.params, name) for name in Sampling.model_fields},
                "tokens": [row.token for row in rows],
                "logprobs": [row.logprob for row in rows],
                "digests": [row.digest for row in rows],
            }
        )
    model = None if Path(settings["model"]).expanduser().exists() else settings["model"]
    return Record.model_validate({**settings, "model": model, "sequences": sequences})


def check_fingerprint(record: Record, settings: dict) -> None:
    if record.fingerprint == settings["fingerprint"]:
        return
    changed = [
        f"{name} is {settings[name]} here and {getattr(record, name)} there"
        for name in ("dtype", "kv_cache_dtype")
        if settings[name] != getattr(record, name)
    ]
    cause = ", ".join(changed) or (
        "the weights, config, tokenizer, chat template or numerics version differ"
    )
    raise CpuinferError(
        f"The fingerprint is {settings['fingerprint']}, but the record's is {record.fingerprint}: "
        f"{cause}. Their bits are not meant to be equal, so nothing was compared."
    )


def verify(rig: Rig, record: Record) -> Result:
    traces = [rig.solo(sequence.case()).traces[0] for sequence in record.sequences]
    return compare("against the record", record, traces)


def compare(scenario: str, record: Record, traces: Sequence[Trace]) -> Result:
    found = [
        first_difference(f"{index} ({sequence.name})", sequence.trace(), trace)
        for index, (sequence, trace) in enumerate(zip(record.sequences, traces, strict=True))
    ]
    evidence = (
        f"{sum(map(len, traces))} rows of logits, against {record.ranks} "
        f"rank{'s' * (record.ranks > 1)} on {record.target} ({record.instruction_set})"
    )
    return judge(scenario, [difference for difference in found if difference], True, evidence)


def read_record(path: Path) -> Record:
    document = _document(path)
    if document.get("version") != VERSION:
        raise CpuinferError(
            f"{path} is a record of version {document.get('version')!r}; this cb_check reads "
            f"version {VERSION}. Use the same release on both machines."
        )
    try:
        return Record.model_validate(document)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise CpuinferError(f"{path} is a damaged record: {place}: {fault['msg']}.") from None


def check_destination(path: Path) -> None:
    """Refuse, before any work, a place that cannot be written or that holds something else."""
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise CpuinferError(f"Cannot write {path}: {path.parent} is not a writable folder.")
    if path.exists() and not path.is_file():
        raise CpuinferError(f"Cannot write {path}: it is not a regular file.")
    if path.exists() and path.stat().st_size:
        try:
            _document(path)
        except CpuinferError:
            raise CpuinferError(
                f"{path} exists and is not a record; choose another name."
            ) from None


def write_record(record: Record, path: Path) -> None:
    """A line for each field and each sequence. The old file stays until the new one is whole."""
    head = record.model_dump()
    sequences = ",\n".join(f"    {json.dumps(sequence)}" for sequence in head.pop("sequences"))
    lines = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in head.items())
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_text(f'{{\n{lines}  "sequences": [\n{sequences}\n  ]\n}}\n')
        draft.replace(target)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise CpuinferError(f"Cannot write {path}: {error.strerror}.") from None


def _document(path: Path) -> dict:
    try:
        document = json.loads(read_saved_text(path))
    except (ValueError, RecursionError) as error:
        raise CpuinferError(f"{path} is not a record: it is not JSON ({error}).") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise CpuinferError(f"{path} is not a record; make one with cb_check --record.")
    return document
