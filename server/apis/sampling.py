"""The fields that every route that generates takes: OpenAI's, and those of other servers."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import BeforeValidator, Field, SkipValidation, model_validator

from cpuinfer import sampling_params as ranges
from cpuinfer.errors import FieldNames, RequestError
from cpuinfer.generation.request import ChatOptions, Conversation, GenerationRequest, Prompt
from cpuinfer.sampling_params import SamplingParams, expects
from cpuinfer.server import limits
from cpuinfer.server.apis.arguments import check_arguments
from cpuinfer.server.apis.body import Body, Ids, RequestBody, Texts, option
from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.samplers import sampler_settings
from cpuinfer.server.apis.unsupported import DECODING_FIELDS, PROMPT_FIELDS, NeutralValues
from cpuinfer.server.wire import Json, check_embedded_json
from cpuinfer.text.chat.tools import ResponseFormat, StructuredOutputs
from cpuinfer.text.chat.validation import FAIL_FAST

MaxTokens = Annotated[int, Field(ge=-1, description="Per choice; -1 is the rest of the context.")]
TopPField = (
    Annotated[float, Field(ge=0, le=0, description="Only the likeliest token.")] | ranges.TopP
)
_Schema = Annotated[Json | str | None, expects("a JSON schema")]
Stops = Annotated[str | Texts | None, expects("a string or a list of strings")]

# vLLM's older fields, llama.cpp's and SGLang's, with their keys in `structured_outputs`.
_CONSTRAINTS = {
    **{f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")},
    "json_schema": "json",
    "grammar": "grammar",
    "regex": "regex",
    "ebnf": "grammar",
}
# Other servers' and APIs' names, which count where ours are absent.
_SYNONYMS = {
    **dict.fromkeys(("max_completion_tokens", "max_output_tokens", "max_new_tokens"), "max_tokens"),
    **dict.fromkeys(("n_predict", "num_predict"), "max_tokens"),
    **dict.fromkeys(("sampling_seed", "random_seed"), "seed"),
    "min_new_tokens": "min_tokens",
    "repeat_penalty": "repetition_penalty",
    "n_cmpl": "n",
    "extra_key": "cache_salt",
}
# Those of Ollama's `options` that say only how to load a model.
_LOAD_OPTIONS = {"num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap"}


def _only_load_options(sent: Any) -> Any:
    for name in sent if isinstance(sent, dict) else ():
        if name not in _LOAD_OPTIONS and sent[name] is not None:
            raise ValueError(f"{name[:64]} is not read here; give it at the top of the request")
    return sent


class StreamOptions(Body):
    include_usage: bool | None = option("End with a chunk that has the usage and no choices.")
    continuous_usage_stats: bool | None = option("With include_usage: usage in every chunk.")


class PredictedPart(Body):
    type: Literal["text"]
    text: str


class PredictedOutput(Body):
    type: Literal["content"]
    content: Annotated[
        str | Annotated[list[PredictedPart], FAIL_FAST], expects("text, or a list of text parts")
    ]

    @property
    def text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else "".join(part.text for part in content)


class SamplingBody(RequestBody):
    """The body of a route that generates. It makes a `GenerationRequest`."""

    UNSUPPORTED: ClassVar[NeutralValues] = {**PROMPT_FIELDS, **DECODING_FIELDS}
    # Whether `max_tokens` may pass the context. Agents send the most that a hosted model allows.
    CAPS_MAX_TOKENS: ClassVar[bool] = True

    n: ranges.Choices | None = None
    best_of: int | None = option("At most n.", ge=0)
    max_tokens: MaxTokens | None = None
    min_tokens: ranges.TokenCount | None = option("EOS is masked until then.")
    temperature: ranges.Temperature | None = None
    top_p: Annotated[TopPField | None, expects("from 0 to 1")] = None
    top_k: ranges.TopK | None = None
    min_p: ranges.MinP | None = None
    seed: ranges.Seed | None = None
    presence_penalty: ranges.Penalty | None = None
    frequency_penalty: ranges.Penalty | None = None
    repetition_penalty: ranges.RepetitionPenalty | None = None
    logit_bias: Json | None = option("Token id to bias, within +-100.")
    ignore_eos: bool | None = option("Go on after EOS.")
    stop: Stops = option("Text that ends a choice; the earliest match wins.")
    stop_token_ids: Ids | None = option(
        "Tokens that end a choice; their text is left out.", max_length=limits.STOP_TOKEN_IDS
    )
    include_stop_str_in_output: bool | None = option("Keep the matched stop string.")
    skip_special_tokens: bool | None = option("False keeps the text of special tokens.")
    allowed_token_ids: Ids | None = option("No other token is chosen.")
    bad_words: Texts | None = option("Words that the answer never has as their usual tokens.")
    truncate_prompt_tokens: ranges.KeptTokens | None = None
    response_format: SkipValidation[ResponseFormat | None] = option("Enforced while decoding.")
    structured_outputs: SkipValidation[StructuredOutputs | None] = option("One constraint.")
    stream: bool | None = option("Send the answer as it is generated.")
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = option("Add the prompt's and each choice's token ids.")
    cache_salt: str | None = option(
        "The prefix cache is shared only under an equal salt.", max_length=limits.SALT_CHARACTERS
    )
    prediction: PredictedOutput | None = option("Text that the answer may repeat; it saves time.")
    user: str | None = option("Not used.")

    guided_json: _Schema = None
    guided_regex: str | None = None
    guided_choice: Texts | None = None
    guided_grammar: str | None = None
    json_schema: _Schema = None
    grammar: str | None = option("In GBNF or Lark.")
    regex: str | None = None
    ebnf: str | None = None
    max_completion_tokens: MaxTokens | None = None
    max_output_tokens: MaxTokens | None = None
    max_new_tokens: MaxTokens | None = None
    n_predict: MaxTokens | None = None
    num_predict: MaxTokens | None = None
    min_new_tokens: ranges.TokenCount | None = None
    sampling_seed: ranges.Seed | None = None
    random_seed: ranges.Seed | None = None
    do_sample: bool | None = option("False is temperature 0.")
    stop_sequences: Texts | None = option("Added to stop.")
    extra_key: str | None = option("SGLang's cache_salt.", max_length=limits.SALT_CHARACTERS)
    options: Annotated[Json | None, BeforeValidator(_only_load_options)] = option("Not used.")
    n_cmpl: ranges.Choices | None = None
    repeat_penalty: ranges.RepetitionPenalty | None = None
    repeat_last_n: ranges.PenaltyWindow | None = None
    suppress_tokens: Ids | None = option("Never chosen.", max_length=limits.STOP_TOKEN_IDS)
    begin_suppress_tokens: Ids | None = option(
        "Never chosen first.", max_length=limits.STOP_TOKEN_IDS
    )
    samplers: Texts | None = option("The steps that are on, such as top_k. Default: all.")
    _format_field: str = "response_format"  # Where the client put it.

    @model_validator(mode="after")
    def _take_synonyms(self) -> Self:
        for synonym, name in _SYNONYMS.items():
            if getattr(self, name) is None:
                setattr(self, name, getattr(self, synonym))
        if self.samplers:
            for name, value in sampler_settings(self.samplers).items():
                setattr(self, name, value)
        if self.do_sample is False:
            self.temperature = 0
        return self

    def set_format(self, name: str, response_format: Json) -> None:
        """Take the answer's format from the API's field `name`."""
        if self.response_format:
            message = f"{name} cannot be combined with response_format."
            raise RequestError(message, "response_format")
        self._format_field = name
        self.response_format = cast(Any, response_format)

    @property
    def is_slow(self) -> bool:
        return bool(self.response_format or self._constraints())

    def field_names(self) -> FieldNames:
        """Return this body's names for the fields that the generation layer calls otherwise."""
        names = FieldNames(response_format=self._format_field)
        if constraints := self._constraints():
            names["structured_outputs"] = next(iter(constraints))
        return names

    def generation_request(
        self,
        context: Context,
        prompts: Sequence[Prompt] | Sequence[Conversation],
        params: SamplingParams,
        *,
        chat: ChatOptions | None = None,
        add_special_tokens: bool = True,
        echo: bool = False,
    ) -> GenerationRequest:
        """Build the request, from this body and from what its route has decided."""
        if chat:
            check_arguments(prompts[0])
        adapter = context.model.adapter
        return GenerationRequest(
            prompts=prompts,
            params=params,
            chat=chat,
            response_format=cast(Json | None, self.response_format),
            structured_outputs=self._only_constraint(),
            add_special_tokens=add_special_tokens,
            echo=echo,
            cache_salt=context.identity.cache_salt(self.cache_salt),
            adapters=[adapter.weights] * len(prompts) if adapter else (),
            max_prompt_tokens=context.max_prompt_tokens,
            field_names=self.field_names(),
        )

    def params(
        self, context: Context, prompts: int, usual_length: int | None = None, **overrides: Any
    ) -> SamplingParams:
        """Build the sampling params. `overrides` are the fields that the route decides itself.

        Without `max_tokens`, a served default or a `usual_length`, an answer may fill the context.
        """
        if len(self.logit_bias or ()) > context.model.engine.vocab_size:
            raise RequestError("logit_bias has more entries than the vocabulary.", "logit_bias")
        sent = {name: getattr(self, name) for name in _SHARED} | overrides
        given = {name: value for name, value in sent.items() if value is not None}
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        given["stop"] = _limited("stop", [*stops, *(self.stop_sequences or ())])
        given["bad_words"] = _limited("bad_words", self.bad_words or [])
        given.pop("structured_outputs", None)  # It goes with the other servers' fields for it.
        given["prediction"] = self.prediction and self.prediction.text
        if len(given["prediction"] or "") > limits.PREDICTION_CHARACTERS:
            message = f"prediction may have at most {limits.PREDICTION_CHARACTERS} characters."
            raise RequestError(message, "prediction")
        if given.get("top_p") == 0:
            given |= {"top_p": 1, "top_k": 1}
        if given.get("max_tokens") == -1:
            given["max_tokens"] = None
        if self.CAPS_MAX_TOKENS and given.get("max_tokens"):
            given["max_tokens"] = min(given["max_tokens"], context.model.engine.max_model_len)
        params = context.preparer.params(given, max_tokens=usual_length)
        if params.n * prompts > limits.CHOICES:
            message = f"n times the number of prompts may be at most {limits.CHOICES}."
            raise RequestError(message, "n" if params.n > 1 else "prompt")
        if (self.best_of or 0) > params.n:
            message = "best_of may pass n only in a completion that is not streamed."
            raise RequestError(message, "best_of")
        return params

    def _only_constraint(self) -> Json | None:
        constraints = self._constraints()
        if not constraints:
            return None
        name, *others = constraints
        if others:
            raise RequestError(f"{name} cannot be combined with {others[0]}.", name)
        constraint = constraints[name]
        if isinstance(constraint, dict) and isinstance(constraint.get("json"), str):
            check_embedded_json([constraint["json"]], name, name)
        return constraint

    def _constraints(self) -> dict[str, Json]:
        """Return each field that constrains the answer, in the form of `structured_outputs`."""
        constraints = {
            name: {kind: getattr(self, name)}
            for name, kind in _CONSTRAINTS.items()
            if getattr(self, name) not in (None, "")
        }
        if self.structured_outputs not in (None, {}):
            constraints["structured_outputs"] = cast(Json, self.structured_outputs)
        return constraints


def _limited(name: str, strings: list[str]) -> list[str]:
    if len(strings) > limits.STOP_STRINGS or sum(map(len, strings)) > limits.STOP_CHARACTERS:
        raise RequestError(
            f"{name} may have at most {limits.STOP_STRINGS} strings, "
            f"of {limits.STOP_CHARACTERS} characters together.",
            name,
        )
    return [string for string in strings if string]


_SHARED = [each.name for each in fields(SamplingParams) if each.name in SamplingBody.model_fields]
