"""The fields that Completions and Chat Completions share: OpenAI's, vLLM's and llama.cpp's."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, ClassVar

from pydantic import Field

from cpuinfer import sampling_params as ranges
from cpuinfer.errors import RequestError
from cpuinfer.sampling_params import SamplingParams, expects
from cpuinfer.server import limits
from cpuinfer.server.apis.body import Body, Ids, RequestBody, Texts, option
from cpuinfer.server.apis.route import Context
from cpuinfer.server.wire import Json

MaxTokens = Annotated[int, Field(ge=-1, description="Per choice; -1 is the rest of the context.")]
TopP = Annotated[float, Field(ge=0, le=0, description="Only the likeliest token.")] | ranges.TopP
Stops = Annotated[str | Texts | None, expects("a string or a list of strings")]


def sampling_params(
    context: Context, usual_length: int | None = None, **given: Any
) -> SamplingParams:
    """From fields as APIs spell them: None is absent, `top_p` may be 0 and `max_tokens` -1.

    Without `max_tokens`, a served default or a `usual_length`, an answer may fill the context.
    """
    given = {name: value for name, value in given.items() if value is not None}
    if given.get("top_p") == 0:
        given |= {"top_p": 1, "top_k": 1}
    if given.get("max_tokens") == -1:
        given["max_tokens"] = None
    stops = [stop] if isinstance(stop := given.pop("stop", ()), str) else stop
    if len(stops) > limits.STOP_STRINGS or sum(map(len, stops)) > limits.STOP_CHARACTERS:
        raise RequestError(
            f"stop may have at most {limits.STOP_STRINGS} strings, "
            f"of {limits.STOP_CHARACTERS} characters together.",
            "stop",
        )
    return context.preparer.params(
        given | {"stop": [*filter(None, stops)]}, max_tokens=usual_length
    )


class StreamOptions(Body):
    include_usage: bool | None = option("End with a chunk that has the usage and no choices.")
    continuous_usage_stats: bool | None = option("With include_usage: usage in every chunk.")


class SamplingBody(RequestBody):
    UNSUPPORTED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **RequestBody.UNSUPPORTED,
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
        **dict.fromkeys(("prompt_embeds", "prompt_logprobs", "truncate_prompt_tokens"), ()),
        **dict.fromkeys(("allowed_token_ids", "bad_words", "logits_processors"), ([],)),
        **dict.fromkeys(("use_beam_search", "return_tokens_as_token_ids"), (False,)),
        "skip_special_tokens": (True,),
        "structured_outputs": ({},),
        "suffix": ("",),
    }

    n: ranges.Choices | None = None
    best_of: int | None = option("At most n.", ge=0)
    max_tokens: MaxTokens | None = None
    min_tokens: ranges.TokenCount | None = option("EOS is masked until then.")
    temperature: ranges.Temperature | None = None
    top_p: Annotated[TopP | None, expects("from 0 to 1")] = None
    top_k: ranges.TopK | None = None
    min_p: ranges.MinP | None = None
    seed: ranges.Seed | None = None
    presence_penalty: ranges.Penalty | None = None
    frequency_penalty: ranges.Penalty | None = None
    repetition_penalty: ranges.RepetitionPenalty | None = None
    logit_bias: Json | None = option("Token id to bias, within +-100.", max_length=limits.BIASES)
    ignore_eos: bool | None = option("Go on after EOS.")
    stop: Stops = option("Text that ends a choice; the earliest match wins.")
    stop_token_ids: Ids | None = option(
        "Tokens that end a choice; their text is left out.", max_length=limits.STOP_TOKEN_IDS
    )
    include_stop_str_in_output: bool | None = option("Keep the matched stop string.")
    response_format: Json | None = option("Enforced while decoding.")
    stream: bool | None = option("Send the answer as it is generated.")
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = option("Add the prompt's and each choice's token ids.")
    cache_salt: str | None = option(
        "The prefix cache is shared only under an equal salt.", max_length=limits.SALT_CHARACTERS
    )
    user: str | None = option("Not used.")

    @property
    def has_grammar(self) -> bool:
        return bool(self.response_format)

    def params(self, context: Context, prompts: int, **own: Any) -> SamplingParams:
        """`own` holds what the route decides itself."""
        shared = (each.name for each in fields(SamplingParams) if each.name in _FIELDS)
        params = sampling_params(context, **{name: getattr(self, name) for name in shared} | own)
        if params.n * prompts > limits.CHOICES:
            message = f"n times the number of prompts may be at most {limits.CHOICES}."
            raise RequestError(message, "n" if params.n > 1 else "prompt")
        if (self.best_of or 0) > params.n:
            message = "best_of may pass n only in a completion that is not streamed."
            raise RequestError(message, "best_of")
        return params


_FIELDS = SamplingBody.model_fields.keys()
