"""The engine's settings, declared once for the command line, the Python API and the docs."""

from dataclasses import dataclass, field, fields
from typing import Any

from cpuinfer.errors import CpuinferError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def setting(
    default: Any,
    text: str,
    *,
    choices: tuple[str, ...] = (),
    aliases: dict[str, str] | None = None,
    minimum: float | None = None,
) -> Any:
    """Declare a field of a `Settings` class; `aliases` maps other spellings to `choices`."""
    rules = {"help": text, "choices": choices, "aliases": aliases or {}, "minimum": minimum}
    return field(default=default, metadata=rules)


@dataclass(frozen=True)
class Settings:
    """Checks and normalises the fields that a subclass declares with `setting`."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            value, rules = getattr(self, declared.name), declared.metadata
            if value is None and declared.default is None:
                continue
            flag = "--" + declared.name.replace("_", "-")
            if rules["choices"]:
                value = rules["aliases"].get(value, value)
                if value not in rules["choices"]:
                    choices = ", ".join(rules["choices"])
                    raise CpuinferError(f"{flag} must be one of {choices}, not {value!r}")
                object.__setattr__(self, declared.name, value)
            minimum = rules["minimum"]
            if minimum is not None and not (
                isinstance(value, int | type(minimum)) and value >= minimum
            ):
                raise CpuinferError(f"{flag} must be a number of at least {minimum}, not {value!r}")


@dataclass(frozen=True)
class EngineConfig(Settings):
    model: str = setting(DEFAULT_MODEL, "A Hugging Face name or a folder.")
    tokenizer: str | None = setting(
        None, "A tokenizer file, folder or Hugging Face name. Default: the model's."
    )
    revision: str | None = setting(None, "The model's branch, tag or commit on Hugging Face.")
    download_dir: str | None = setting(
        None, "Where downloads are kept. Default: Hugging Face's cache."
    )
    chat_template: str | None = setting(
        None, "A Jinja chat template, as a file or as text. Default: the model's."
    )
    dtype: str = setting(
        "auto",
        "How weights are held. auto keeps a 16-bit checkpoint's type and rounds fp32 to fp16.",
        choices=("auto", "fp16", "bf16", "int8", "int4"),
        aliases={"float16": "fp16", "half": "fp16", "bfloat16": "bf16"},
    )
    kv_cache_dtype: str = setting(
        "fp16",
        "How keys and values are held. fp8 selects int8.",
        choices=("fp16", "int8", "fp8"),
        aliases={
            **dict.fromkeys(("auto", "float16", "half"), "fp16"),
            **dict.fromkeys(("fp8_e4m3", "fp8_e5m2"), "fp8"),
        },
    )
    quantization: str | None = setting(
        None, "The scheme of a quantised checkpoint. It is detected; this only checks it."
    )
    max_model_len: int | None = setting(
        None,
        "The longest prompt plus answer, in tokens. Default: the model's, or what fits in memory.",
        minimum=2,
    )
    max_num_seqs: int = setting(128, "The most sequences that run at once.", minimum=1)
    max_num_batched_tokens: int = setting(
        256, "An upper bound on one step's tokens; longer prompts run in chunks.", minimum=1
    )
    kv_cache_tokens: int | None = setting(
        None,
        "The KV pool's size in tokens. Default: from free memory, touched only as used.",
        minimum=1,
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
