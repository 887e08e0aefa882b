"""The request bodies. Types are checked here, and ranges by `SamplingParams`.

Every optional field may be null, which means its default; unknown fields are dropped.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from cpuinfer.errors import RequestError


def _whole(value: Any) -> Any:
    """JSON has one type of number, so 16.0 is an integer."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _expects(description: str) -> WrapValidator:
    """Give a union one error that says what it takes, instead of one error per member."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {description}") from None

    return WrapValidator(validate)


def _option(text: str, **rules: Any) -> Any:
    """An optional field; `rules` are JSON Schema keywords that only describe it."""
    return Field(None, description=text, json_schema_extra=rules)


FAIL_FAST = Field(fail_fast=True)  # Or a long list of wrong items would make an error for each.
Integer = Annotated[int, BeforeValidator(_whole)]
Ids = Annotated[list[int], FAIL_FAST]
Texts = Annotated[list[str], FAIL_FAST]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)


class StreamOptions(Body):
    include_usage: bool | None = _option("End with a chunk that has the usage and no choices.")
    continuous_usage_stats: bool | None = _option("With include_usage: usage in every chunk.")


class JsonSchema(Body):
    name: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = _option("The schema is enforced either way.")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ModelBody(Body):
    # Options of OpenAI or vLLM that would change the answer, with the values that ask for nothing.
    UNSUPPORTED: ClassVar[Mapping[str, tuple[Any, ...]]] = {"chat_template": ()}

    model: str | None = _option("One of the served names. Default: the served model.")
    _sent: Mapping[str, Any]

    def as_sent(self, name: str) -> Any:
        """A field as plain JSON. Templates print keys in the sender's order, unknown ones too."""
        return self._sent.get(name)

    @classmethod
    def checked(cls, sent: Mapping[str, Any]) -> Self:
        for name, neutral in cls.UNSUPPORTED.items():
            if sent.get(name) not in (None, *neutral):
                raise RequestError(f"{name} is not supported by this server; leave it out.", name)
        try:
            body = cls.model_validate(sent)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in first["loc"])
            cause = first["msg"].removeprefix("Value error, ")
            if first["type"] == "model_type":
                cause = "must be an object"
            raise RequestError(f"{path[1:]}: {cause}", str(first["loc"][0])) from None
        body._sent = sent
        return body


class GenerationBody(ModelBody):
    UNSUPPORTED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **ModelBody.UNSUPPORTED,
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
        **dict.fromkeys(("prompt_embeds", "prompt_logprobs", "truncate_prompt_tokens"), ()),
        **dict.fromkeys(("allowed_token_ids", "bad_words", "logits_processors"), ([],)),
        **dict.fromkeys(("use_beam_search", "return_tokens_as_token_ids"), (False,)),
        "skip_special_tokens": (True,),
        "structured_outputs": ({},),
        "suffix": ("",),
    }

    n: Integer | None = _option("Choices per prompt. Default: 1.", minimum=1)
    best_of: Integer | None = _option("At most n.", minimum=1)
    max_tokens: Integer | None = _option("The most tokens per choice.", minimum=0)
    min_tokens: Integer | None = _option("EOS is masked until then. Default: 0.", minimum=0)
    temperature: float | None = _option("0 is greedy. Default: 1.", minimum=0)
    top_p: float | None = _option("Default: 1.", exclusiveMinimum=0, maximum=1)
    top_k: Integer | None = _option("0 and -1 are off. Default: 0.", minimum=-1)
    min_p: float | None = _option("Default: 0.", minimum=0, maximum=1)
    seed: Integer | None = _option("-1 is none. Default: one is drawn.", format="int64")
    presence_penalty: float | None = _option("Default: 0.", minimum=-2, maximum=2)
    frequency_penalty: float | None = _option("Default: 0.", minimum=-2, maximum=2)
    repetition_penalty: float | None = _option(
        "Counts the prompt too. Default: 1.", exclusiveMinimum=0
    )
    logit_bias: Annotated[
        dict[Annotated[str, Field(pattern=r"^-?[0-9]{1,18}$")], float] | None,
        _expects("an object that maps token ids to numbers"),
    ] = _option("Token id to bias, clamped to +-100.")
    ignore_eos: bool | None = _option("Go on after EOS.")
    stop: Annotated[str | Texts | None, _expects("a string or a list of strings")] = _option(
        "Text that ends a choice; the earliest match wins."
    )
    stop_token_ids: Ids | None = _option("Tokens that end a choice; their text is left out.")
    include_stop_str_in_output: bool | None = _option("Keep the matched stop string.")
    response_format: ResponseFormat | None = _option("Enforced while decoding.")
    stream: bool | None = _option("Send the answer as it is generated.")
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = _option("Add the prompt's and each choice's token ids.")
    cache_salt: str | None = _option("The prefix cache is shared only under an equal salt.")
    user: str | None = _option("Not used.")


class PromptBody(GenerationBody):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 8}]}
    )

    prompt: Annotated[
        str | Texts | Ids | Annotated[list[Ids], FAIL_FAST],
        _expects("a string, a list of strings, a list of token ids, or a list of such lists"),
    ]
    add_special_tokens: bool | None = _option("Add the tokenizer's BOS to text. Default: true.")


class CompletionBody(PromptBody):
    echo: bool | None = _option("Put the prompt, and its logprobs, before the answer.")
    logprobs: Integer | None = _option("Alternatives per token.", minimum=0, maximum=20)


class TextPart(Body):
    type: Literal["text"]
    text: str


class CalledFunction(Body):
    name: str
    arguments: Annotated[str | dict[str, Any] | None, _expects("JSON text or an object")] = None


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str | Annotated[list[TextPart], FAIL_FAST] | None,
        _expects('a string or a list of {"type": "text", "text": ...} parts; only text is served'),
    ] = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Annotated[list[ToolCall], FAIL_FAST] | None = None
    audio: None = None
    function_call: None = None


class Function(Body):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = _option("A JSON schema for the arguments.")


class Tool(Body):
    type: Literal["function"] | None = None
    function: Function


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] | None = None
    function: FunctionName


Messages = Annotated[list[Message], Field(min_length=1), FAIL_FAST]


class TemplateBody(ModelBody):
    tools: Annotated[list[Tool], FAIL_FAST] | None = None
    add_generation_prompt: bool | None = _option("Default: true, unless continuing a message.")
    continue_final_message: bool | None = _option("Leave the last message open, and go on in it.")
    chat_template_kwargs: dict[str, Any] | None = _option("Further variables for the template.")


class ChatBody(GenerationBody, TemplateBody):
    UNSUPPORTED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **GenerationBody.UNSUPPORTED,
        **dict.fromkeys(("audio", "web_search_options"), ()),
        **dict.fromkeys(("documents", "functions"), ([],)),
        **dict.fromkeys(("add_special_tokens", "echo"), (False,)),
        "function_call": ("none",),
        "modalities": (["text"],),
    }
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}]
        }
    )

    messages: Messages
    max_completion_tokens: Integer | None = _option(
        "Wins over max_tokens. Default: the rest of the context.", minimum=1
    )
    logprobs: bool | None = _option("Give each token's logprob.")
    top_logprobs: Integer | None = _option("Alternatives per token.", minimum=0, maximum=20)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedTool | None,
        _expects('"none", "auto", "required" or {"type": "function", "function": {"name": ...}}'),
    ] = _option("Default: auto.")
    parallel_tool_calls: bool | None = _option("Allow several calls in one answer. Default: true.")


class TokenizeBody(TemplateBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Hello"}]})

    prompt: str | None = _option("Give this or messages.")
    messages: Messages | None = None
    add_special_tokens: bool | None = _option("Add the tokenizer's BOS to a prompt. Default: true.")
    return_token_strs: bool | None = _option("Also give each token's name in the vocabulary.")


class DetokenizeBody(ModelBody):
    tokens: Ids


class Error(Body):
    message: str
    type: str
    param: str | None = Field(description="The field at fault.")
    code: int = Field(description="The HTTP status.")


class ErrorBody(Body):
    """Describes error replies in the OpenAPI spec."""

    error: Error
