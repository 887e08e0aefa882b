"""Records: solo runs in a file, to be checked on another machine."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError, model_validator

from cpuinfer.cb_check.adapters import adapter_cases
from cpuinfer.cb_check.cases import Case, Cases, Picture
from cpuinfer.cb_check.images import image_cases
from cpuinfer.cb_check.results import Result, Row, Trace, first_difference, judge
from cpuinfer.cb_check.rig import Rig
from cpuinfer.checkpoint.config.fields import read_optional
from cpuinfer.checkpoint.files.shards import INDEX
from cpuinfer.checkpoint.files.text import read_json
from cpuinfer.checkpoint.hub import commit_of
from cpuinfer.checkpoint.open import Checkpoint
from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.loading.fingerprint import LOGIT_PARTS, OPTIONAL_LOGIT_PARTS, PARTS, fingerprint_of
from cpuinfer.loading.registry import ChatModel
from cpuinfer.retrieval.encoder import Encoder
from cpuinfer.sampling_params import SamplingParams

FORMAT = "cb_check record"
VERSION = 1  # Raise it when a field is removed or changes its meaning.


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)


class RecordedSampling(_Strict):
    model_config = ConfigDict(extra="forbid")  # An unknown setting would change the tokens.

    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int | None
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float


Digest = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]


class Recorded(_Strict):
    name: str
    prompt: list[int] = Field(min_length=1)
    sampling: RecordedSampling
    tokens: list[int] = Field(min_length=1)
    logprobs: list[float]
    digests: list[Digest]
    pictures: list[Annotated[list[NonNegativeInt], Field(min_length=4, max_length=4)]] = []
    adapter: Literal[1, 2] | None = None  # The seed of a random adapter.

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
        pictures = tuple(Picture(*words) for words in self.pictures)
        return Case(self.name, tuple(self.prompt), params, None, pictures, self.adapter)

    def trace(self) -> Trace:
        rows = zip(self.tokens, self.logprobs, self.digests, strict=True)
        return {
            position: Row(token, logprob, None, digest)
            for position, (token, logprob, digest) in enumerate(rows, len(self.prompt))
        }


class RecordedInput(_Strict):
    name: str
    prompt: list[int] = Field(min_length=1)
    marks: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field(min_length=2, max_length=2)
    first: float  # Value of its row.
    digest: Digest

    def trace(self) -> Trace:
        return {0: Row(0, self.first, None, self.digest)}


class Record(_Strict):
    format: str = FORMAT
    version: int = VERSION
    cpuinfer: str | None = None  # The release that made it.
    fingerprint: str
    parts: dict[str, str] | None = None  # Of the fingerprint.
    model: str | None  # None for a folder, whose path means nothing elsewhere.
    commit: str | None = None
    dtype: str
    kv_cache_dtype: str
    hf_overrides: dict[str, Any] | None = None
    max_model_len: int | None = Field(None, ge=1)  # Some kinds of RoPE depend on it.
    target: str
    instruction_set: str
    ranks: int
    sequences: list[Recorded] = Field(min_length=1)

    def has_comparable_parts(self) -> bool:
        """False for an older record, whose fingerprint is not the hash of its parts."""
        if self.parts is None or not self.parts.keys() <= set(PARTS):
            return False
        return fingerprint_of(self.parts) == self.fingerprint


class EncoderRecord(Record):
    encoder: Literal[True] = True
    sequences: list[RecordedInput] = Field(min_length=1)  # type: ignore[assignment]


def recorded_sequences(rig: Rig, cases: Cases) -> list[dict]:
    sequences = []
    texts = (cases.input, *cases.prompts, *cases.sampled, cases.long)
    for case in (*texts, *image_cases(rig, cases), *adapter_cases(rig, cases)):
        rows = list(rig.solo(case).traces[0].values())
        sequences.append(
            {
                "name": case.name,
                "prompt": list(case.prompt),
                "sampling": {
                    name: getattr(case.params, name) for name in RecordedSampling.model_fields
                },
                "tokens": [row.token for row in rows],
                "logprobs": [row.logprob for row in rows],
                "digests": [row.digest for row in rows],
                **({"pictures": [*map(list, case.pictures)]} if case.pictures else {}),
                **({"adapter": case.adapter} if case.adapter else {}),
            }
        )
    return sequences


def make_record(
    sequences: list[dict], settings: dict, config: EngineConfig, model: ChatModel | Encoder
) -> Record:
    is_folder = Path(settings["model"]).expanduser().exists()
    folder = model.checkpoint.folder
    if isinstance(model, ChatModel) and model.adapter and not config.lora:  # --model names it.
        folder = Path(model.adapter.source)
    origin = {
        "cpuinfer": version("cpuinfer"),
        "parts": model.fingerprint_parts,
        "model": None if is_folder else settings["model"],
        "commit": commit_of(folder),
        "hf_overrides": config.hf_overrides,
        "max_model_len": config.max_model_len,
    }
    kind = EncoderRecord if isinstance(model, Encoder) else Record
    return kind.model_validate({**settings, **origin, "sequences": sequences})


def verify(
    replay: Callable[[Any], list[Trace]], record: Record, model: ChatModel | Encoder
) -> Result:
    """Replay a record. Equal bits pass; the fingerprint's parts only explain bits that differ."""
    causes = ", ".join(_changed_parts(record, model))
    other_model = CpuinferError(
        f"The record's bits are not meant to be equal here. The fingerprint is "
        f"{model.fingerprint}, but the record's is {record.fingerprint}: {causes}."
    )
    try:
        result = compare("against the record", record, replay(record))
    except RequestError as error:
        raise (other_model if causes else error) from None
    if result.failed and causes:
        raise other_model
    if result.failed and not record.has_comparable_parts():
        doubt = "the record is too old to show whether this is the same model"
        return replace(result, evidence=f"{result.evidence}; {doubt}")
    return result


def _changed_parts(record: Record, model: ChatModel | Encoder) -> list[str]:
    """A clause for each part that decides logits, and is known to be another here."""
    here = model.fingerprint_parts
    there = {"dtype": record.dtype, "kv_cache_dtype": record.kv_cache_dtype, **(record.parts or {})}
    if not record.has_comparable_parts():
        # An older record hashed the config another way. Its digest of the weights is shorter,
        # and may cover shards that hold only a vision tower.
        there.pop("config", None)
        weights = there.pop("weights", "")
        if not (here["weights"].startswith(weights) or _leaves_out_shards(model.checkpoint)):
            there["weights"] = weights
    absent = dict.fromkeys(OPTIONAL_LOGIT_PARTS, "absent")
    here, there = absent | here, absent | there
    if not any(isinstance(each, Recorded) and each.pictures for each in record.sequences):
        del there["vision"]  # It decides no bit of a text.
    return [
        f"{name} is {here[name]} here and {there[name]} there"
        for name in (*LOGIT_PARTS, *OPTIONAL_LOGIT_PARTS)
        if name in there and there[name] != here[name]
    ]


def _leaves_out_shards(checkpoint: Checkpoint) -> bool:
    shards = read_optional(checkpoint.folder / INDEX).section("weight_map").values.values()
    return len(set(shards)) > len(checkpoint.weight_files)


def compare(scenario: str, record: Record, traces: Sequence[Trace]) -> Result:
    found = [
        first_difference(f"{index} ({sequence.name})", sequence.trace(), trace)
        for index, (sequence, trace) in enumerate(zip(record.sequences, traces, strict=True))
    ]
    kind = "outputs" if isinstance(record, EncoderRecord) else "logits"
    evidence = (
        f"{sum(map(len, traces))} rows of {kind}, against {record.ranks} "
        f"{'ranks' if record.ranks > 1 else 'rank'} on {record.target} ({record.instruction_set})"
    )
    return judge(scenario, [difference for difference in found if difference], True, evidence)


def read_record(path: Path) -> Record:
    document = _document(path)
    if document.get("version") != VERSION:
        raise CpuinferError(
            f"{path} is a record of version {document.get('version')!r}; this cb_check reads "
            f"version {VERSION}. Upgrade cpuinfer here."
        )
    try:
        return (EncoderRecord if "encoder" in document else Record).model_validate(document)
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
    """Write a line for each field and sequence. The old file stays until the new one is whole."""
    head = record.model_dump(exclude={"sequences"})
    sequences = ",\n".join(
        f"    {json.dumps(each.model_dump(exclude_unset=True))}" for each in record.sequences
    )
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
    document = read_json(path)
    if document.get("format") != FORMAT:
        raise CpuinferError(f"{path} is not a record; make one with cb_check --record.")
    return document
