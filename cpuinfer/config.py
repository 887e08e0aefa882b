"""The engine's settings, declared once for the command line, the Python API and the docs."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, get_args

import pydantic

from cpuinfer.errors import CpuinferError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

# xFasterTransformer's other types. A pair is one for prompts and one for answers.
NEAREST_DTYPES = {
    "nf4": "int4",
    "bf16_fp16": "w16a16",
    "bf16_int8": "int8",
    **dict.fromkeys(("bf16_w8a8", "w8a8_int8"), "w8a8"),
    **dict.fromkeys(("bf16_int4", "bf16_nf4", "w8a8_int4", "w8a8_nf4"), "int4"),
}

_DTYPES = ("auto", "fp16", "bf16", "w16a16", "int8", "w8a8", "int4")
_DTYPE_ALIASES = {"float16": "fp16", "half": "fp16", "bfloat16": "bf16"}
_STRICT = pydantic.ConfigDict(strict=True, allow_inf_nan=False)
# How to say what pydantic's errors of range ask for.
_RANGES = {
    "literal_error": "one of {expected}",
    "greater_than_equal": "a number of at least {ge}",
    "greater_than": "a number above {gt}",
    "less_than_equal": "at most {le}",
    "finite_number": "a finite number",
    "value_error": "{error}",
}


def setting(
    default: Any,
    text: str,
    *,
    choices: tuple[str, ...] = (),
    aliases: Mapping[str, Any] | None = None,
    minimum: float | None = None,
    above: float | None = None,
    maximum: float | None = None,
    parse: Callable[[str], Any] | None = None,
) -> Any:
    """Declare a field of a `Settings` class, whose annotation gives its type.

    `aliases` maps other spellings to values. `parse` reads a value that is given as text; its
    ValueError says what it wants.
    """
    bounds = pydantic.Field(ge=minimum, gt=above, le=maximum)
    rules = {"choices": choices, "aliases": aliases or {}, "bounds": bounds, "parse": parse}
    return field(default=default, metadata={"help": text, **rules})


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def token_count(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    found = re.fullmatch(r"(-?\d[\d_]{0,18}(?:\.\d{1,9})?)([kmgKMG]?)", text.strip())
    if found:
        base, power = 1024 if found[2].isupper() else 1000, " kmg".index(found[2].lower() or " ")
        count = Decimal(found[1]) * base**power
        if count == int(count):
            return int(count)
    raise ValueError("a whole number, such as 8192, 8K or 32k")


@dataclass(frozen=True)
class Settings:
    """Checks and normalises the fields that a subclass declares with `setting`."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            object.__setattr__(self, declared.name, _valid(declared, getattr(self, declared.name)))


def _valid(declared: Field, given: Any) -> Any:
    value = os.fspath(given) if isinstance(given, os.PathLike) else given
    if isinstance(value, str | int):
        value = declared.metadata["aliases"].get(str(value), value)
    if value is None:
        return declared.default
    if declared.type is bool and value in (0, 1):
        return bool(value)
    try:
        return _adapter(declared).validate_python(value)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
    if wanted := _RANGES.get(fault["type"]):
        wanted = wanted.format_map(fault.get("ctx", {})).replace("'", "")
        raise CpuinferError(f"{flag_of(declared.name)} must be {wanted}, not {given!r}")
    # Only Python can give a value of the wrong type.
    wanted = fault["msg"].removeprefix("Input should be ")
    raise CpuinferError(f"{declared.name} must be {wanted}, not {given!r}")


@cache
def _adapter(declared: Field) -> pydantic.TypeAdapter:
    rules, kind = declared.metadata, declared.type
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    checked: Any = Literal[choices] if (choices := rules["choices"]) else kind
    checked = Annotated[checked, rules["bounds"]]
    if parse := rules["parse"]:
        read = pydantic.BeforeValidator(lambda v: parse(v) if isinstance(v, str) else v)
        checked = Annotated[checked, read]
    return pydantic.TypeAdapter(checked, config=_STRICT)


class BatchLimits(NamedTuple):
    sequences: int
    tokens: int


@dataclass(frozen=True)
class EngineConfig(Settings):
    model: str = setting(DEFAULT_MODEL, "A Hugging Face name, a folder or a GGUF file.")
    tokenizer: str | None = setting(
        None, "A tokenizer file, folder or Hugging Face name. Default: the model's."
    )
    revision: str | None = setting(None, "The model's branch, tag or commit on Hugging Face.")
    hf_overrides: dict[str, Any] | None = setting(
        None, "Values that replace those in the model's config.json."
    )
    download_dir: str | None = setting(
        None, "Where downloads are kept. Default: Hugging Face's cache."
    )
    chat_template: str | None = setting(
        None, "A Jinja chat template, as a file or as text. Default: the model's."
    )
    default_chat_template_kwargs: dict[str, Any] | None = setting(
        None, "Variables for the chat template, as JSON; a request's own win."
    )
    reasoning_parser: str | None = setting(
        None,
        "How the model marks its reasoning, by vLLM's name. Default: as its template does.",
    )
    tool_call_parser: str | None = setting(
        None, "How the model writes calls, by vLLM's name. Default: as its template does."
    )
    generation_config: str = setting(
        "auto",
        "The generation_config.json that gives sampling defaults: auto for the model's, "
        "a file or folder, or vllm for none.",
    )
    override_generation_config: dict[str, Any] | None = setting(
        None, 'Sampling defaults as JSON, such as {"temperature": 0.6}.'
    )
    dtype: str = setting(
        "auto",
        "How weights are held. auto is w16a16 for a bf16 checkpoint that generates, bf16 for one "
        "that embeds or reranks, and fp16 for fp16 and fp32. "
        "xFasterTransformer's names, from nf4 on, select the nearest type.",
        choices=(*_DTYPES, *NEAREST_DTYPES),
        aliases=_DTYPE_ALIASES,
    )
    kv_cache_dtype: str = setting(
        "fp16",
        "How keys and values are held. bf16 selects fp16, and fp8 selects int8.",
        choices=("fp16", "int8", "bf16", "fp8"),
        aliases={
            "bfloat16": "bf16",
            **dict.fromkeys(("auto", "float16", "half"), "fp16"),
            **dict.fromkeys(("fp8_e4m3", "fp8_e5m2"), "fp8"),
        },
    )
    quantization: str | None = setting(
        None, "The scheme of a quantised checkpoint. It is detected; this only checks it."
    )
    max_model_len: int | None = setting(
        None,
        "The longest prompt plus answer, in tokens, such as 4096, 32k or 32K. "
        "Default, and auto or -1: the model's, or what fits in memory.",
        aliases={"auto": None, "-1": None},
        minimum=2,
        parse=token_count,
    )
    max_num_seqs: int | None = setting(
        None, "The most sequences that run at once. Default: 128 to 512, by the machine.", minimum=1
    )
    max_num_batched_tokens: int | None = setting(
        None,
        "The most tokens in a step. Default: 256 to 1024, by the machine, "
        "and at least twice --max-num-seqs.",
        minimum=1,
        parse=token_count,
    )
    kv_cache_tokens: int | None = setting(
        None,
        "The KV pool's size in tokens. Default: from free memory, touched only as used.",
        minimum=1,
        parse=token_count,
    )
    enable_prefix_caching: bool = setting(True, "Reuse the KV pages of equal prompt prefixes.")
    speculate: str = setting(
        "ngram",
        "Guess tokens ahead from a sequence's own text, and verify them. It changes no bit.",
        choices=("ngram", "off"),
    )
    draft_model: str | None = setting(
        None, "A small model with the same vocabulary, which guesses instead of --speculate ngram."
    )
    embedding_model: str | None = setting(None, "An embedder to serve beside the main model.")
    rerank_model: str | None = setting(None, "A reranker to serve beside the main model.")
    retrieval_dtype: str = setting(
        "auto", "--dtype for those two.", choices=_DTYPES, aliases=_DTYPE_ALIASES
    )
    runner: str = setting(
        "auto",
        "Whether the main model generates, or embeds or reranks. auto is all that it is made for.",
        choices=("auto", "generate", "pooling"),
    )
    threads: int | None = setting(
        None, "Threads per rank. Default: one per physical core that the rank has.", minimum=1
    )
    seed: int | None = setting(
        None, "Seeds the generator that draws seeds for requests that bring none."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.draft_model is not None and self.speculate == "off":
            raise CpuinferError("--draft-model cannot be combined with --speculate off")

    def batch_limits(self, scale: int = 1) -> BatchLimits:
        """Those that were not given are `scale` times a small machine's."""
        sequences = self.max_num_seqs or 128 * scale
        return BatchLimits(
            sequences, self.max_num_batched_tokens or max(256 * scale, 2 * sequences)
        )
