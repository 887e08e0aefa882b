"""The Python API's arguments, in all the shapes that it takes, as plain data."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, TypedDict

from pydantic import BaseModel

from cpuinfer import terminal
from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.generation.request import Conversation, Prompt
from cpuinfer.llm.adapters import LoRARequest
from cpuinfer.mpi.launcher import detect
from cpuinfer.sampling_params import SamplingParams, is_integer
from cpuinfer.settings import flag_of
from cpuinfer.text.tokenizer.tokenizer import Tokenizer
from cpuinfer.vllm_options import ALWAYS_TRUE, IGNORED

Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
FormatOrModel = Mapping[str, Any] | type[BaseModel] | None

_ACCEPTED = (*IGNORED, *ALWAYS_TRUE, "--disable-log-stats")


class FormatArguments(TypedDict, total=False):
    """The keyword arguments of `LLM.generate` that shape the answer."""

    response_format: FormatOrModel
    structured_outputs: Mapping[str, Any] | None
    lora_request: Adapters


class ChatArguments(FormatArguments, total=False):
    """The keyword arguments of `LLM.chat` that shape the prompt and the answer."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    add_generation_prompt: bool | None
    continue_final_message: bool
    chat_template_kwargs: Mapping[str, Any] | None
    reasoning_effort: str | None
    thinking_token_budget: int | None


def engine_config(settings: dict[str, Any], quiet: bool) -> EngineConfig:
    known = [declared.name for declared in fields(EngineConfig)]
    launcher = detect(os.environ)
    ranks = launcher.size if launcher else 1
    asked = settings.pop("tensor_parallel_size", None)
    if asked is not None and not (is_integer(asked) and asked >= 1):
        raise CpuinferError(f"tensor_parallel_size must be a number of at least 1, not {asked!r}")
    if asked is not None and ranks not in (None, asked):
        raise CpuinferError(
            f"tensor_parallel_size is {asked}, but this program runs on {ranks}; leave it out, or "
            f"start the program with `python -m cpuinfer.mpi.local {asked} python SCRIPT`"
        )
    for name, value in settings.items():
        if name not in known and flag_of(name) not in _ACCEPTED:
            raise CpuinferError(f"LLM has no setting `{name}`; it has {', '.join(known)}")
        if value and flag_of(name) in IGNORED and not quiet:
            terminal.notice(f"{name} is ignored: {IGNORED[flag_of(name)]}.")
    return EngineConfig(**{name: settings[name] for name in known if name in settings})


def listed_prompts(given: Any) -> list[Prompt]:
    """Return one prompt or several as a list."""
    if isinstance(given, str | Mapping):
        return [_prompt(given)]
    prompts = _items(given)
    return [prompts] if prompts and is_integer(prompts[0]) else list(map(_prompt, prompts))


def listed_conversations(given: Any) -> Sequence[Conversation]:
    is_batch = isinstance(given, list | tuple) and given and isinstance(given[0], list | tuple)
    return given if is_batch else [given]


def is_conversation(given: Any) -> bool:
    first = given[0] if isinstance(given, list | tuple) and given else None
    return isinstance(first, Mapping) and "role" in first


def listed_params(given: Any, prompts: int, defaults: Mapping[str, Any]) -> list[SamplingParams]:
    """Return the parameters of each prompt, with `defaults` in the fields that were left unset."""
    each = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(params, SamplingParams) for params in each):
        raise RequestError("`sampling_params` must be SamplingParams.", "sampling_params")
    each = [params.with_defaults(defaults) for params in each]
    return _one_each(each, prompts, "sampling_params", "prompts")


def listed_adapters(given: Any, prompts: int) -> list[Any]:
    each = list(given) if isinstance(given, list | tuple) else [given]
    return _one_each(each, prompts, "lora_request", "prompts")


def model_class(form: Any) -> type[BaseModel] | None:
    return form if isinstance(form, type) and issubclass(form, BaseModel) else None


def plain_format(form: Any) -> Mapping[str, Any] | None:
    kind = model_class(form)
    if kind is None:
        return form
    schema = {"name": kind.__name__, "schema": kind.model_json_schema()}
    return {"type": "json_schema", "json_schema": schema}


def scored_sequences(
    tokenizer: Tokenizer, prompts: Any, continuations: Any
) -> list[tuple[list[int], int]]:
    """Return each sequence's ids, and the first position to score."""
    heads = listed_prompts(prompts)
    tails: Sequence[Prompt | None] = [None] * len(heads)
    if continuations is not None:
        tails = listed_prompts(continuations)
        heads = _one_each(heads, len(tails), "prompts", "continuations")
    return [_scored(tokenizer, *pair) for pair in zip(heads, tails, strict=True)]


def _scored(
    tokenizer: Tokenizer, prompt: Prompt, continuation: Prompt | None
) -> tuple[list[int], int]:
    head = tokenizer.encode(prompt) if isinstance(prompt, str) else list(prompt)
    if continuation is None:
        ids, first = head, 1
    elif not isinstance(continuation, str):
        ids, first = [*head, *continuation], len(head)
    elif isinstance(prompt, str):
        # A token that spans the seam belongs to the continuation.
        ids = tokenizer.encode(prompt + continuation)
        first = next((i for i, token in enumerate(head) if ids[i : i + 1] != [token]), len(head))
    else:
        raise RequestError("A continuation in text needs a prompt in text.", "continuations")
    if not 0 < first < len(ids):
        raise RequestError("Scoring needs a token to score, and one before it.", "prompt")
    return ids, first


def _prompt(given: Any) -> Prompt:
    if isinstance(given, Mapping) and given.keys() in ({"prompt"}, {"prompt_token_ids"}):
        (given,) = given.values()  # As vLLM takes it.
    return given if isinstance(given, str) else _items(given)


def _items(given: Any) -> list[Any]:
    if isinstance(given, bytes | Mapping) or not hasattr(given, "__iter__"):
        kind = type(given).__name__
        raise RequestError(f"A prompt must be text or a list of token ids, not {kind}.", "prompt")
    return list(given)


def _one_each(items: list[Any], count: int, name: str, other: str) -> list[Any]:
    if len(items) not in (1, count):
        raise RequestError(f"There are {len(items)} {name} for {count} {other}.", name)
    return items * count if len(items) == 1 else items
