"""A generation request as plain data, whichever API it came through."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from cpuinfer.errors import FieldNames
from cpuinfer.sampling_params import SamplingParams

if TYPE_CHECKING:
    from cpuinfer.model.weights.adapter import Adapter

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]  # Messages, as in Chat Completions.


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """How conversations are rendered, and their answers read. Shapes are Chat Completions'."""

    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # By default, unless a message is continued.
    template_kwargs: Mapping[str, Any] | None = None
    reasoning_effort: str | None = None
    thinking_budget: int | None = None  # Tokens, after which reasoning is closed.
    inline_reasoning: bool = False  # Answers, new and earlier, hold their reasoning in the text.


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """A request for one or more prompts. `Preparer.prepare` makes it a `Generation`."""

    prompts: Sequence[Prompt] | Sequence[Conversation]  # Conversations if there is `chat`.
    # One for all the prompts, which then share a seed; or one for each.
    params: SamplingParams | Sequence[SamplingParams]
    chat: ChatOptions | None = None
    response_format: Mapping[str, Any] | None = None
    structured_outputs: Mapping[str, Any] | None = None  # As vLLM's field.
    add_special_tokens: bool = True  # To a prompt in text.
    echo: bool = False  # Spell out each prompt, and count its answers' offsets from its end.
    cache_salt: str | None = None
    adapters: "Sequence[Adapter | None]" = ()  # One for each prompt. None is the model's own.
    max_prompt_tokens: int | None = None  # Of all the prompts together.
    field_names: FieldNames = field(default_factory=FieldNames)
