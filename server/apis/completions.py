"""/v1/completions, and vLLM's legacy /generate."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import ConfigDict

from cpuinfer.errors import FieldNames, RequestError
from cpuinfer.generation.deltas import Answer, Delta, logprob_of
from cpuinfer.generation.generation import Generation, PreparedPrompt
from cpuinfer.model.run.batch import Token
from cpuinfer.sampling_params import Alternatives, expects
from cpuinfer.server import limits
from cpuinfer.server.apis.body import Ids, Texts, option
from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.errors import client_params
from cpuinfer.server.apis.infill import infill_template, with_fim_stops
from cpuinfer.server.apis.openai import (
    OPENAI,
    ChoicesBody,
    ChoicesWriter,
    finish_fields,
    floored,
    token_label,
)
from cpuinfer.server.apis.route import Route
from cpuinfer.server.apis.sampling import SamplingBody
from cpuinfer.server.apis.unsupported import NeutralValues
from cpuinfer.server.apis.writer import EVENT_STREAM, Writer
from cpuinfer.server.wire import Json, to_json
from cpuinfer.text.chat.validation import FAIL_FAST
from cpuinfer.text.output.events import Text, joined

_DEFAULT_MAX_TOKENS = 16
_LINES = "application/x-ndjson"


def routes() -> list[Route]:
    return [
        Route("POST", "/v1/completions", completions, OPENAI, CompletionBody, EVENT_STREAM),
        Route("POST", "/generate", generate, OPENAI, PromptBody, _LINES),
    ]


class PromptBody(SamplingBody):
    CAPS_MAX_TOKENS: ClassVar[bool] = False
    UNSUPPORTED: ClassVar[NeutralValues] = {
        **SamplingBody.UNSUPPORTED,
        # No template is applied here, and /generate always echoes.
        **dict.fromkeys(("raw", "echo"), (False, True)),
    }
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 8}]}
    )

    prompt: Annotated[
        str | Texts | Ids | Annotated[list[Ids], FAIL_FAST],
        expects("a string, a list of strings, a list of token ids, or a list of such lists"),
    ]
    add_special_tokens: bool | None = option("Add the tokenizer's BOS to text. Default: true.")


class CompletionBody(PromptBody, ChoicesBody):
    best_of: int | None = option("Generate this many choices, and give the likeliest n.", ge=0)
    echo: bool | None = option("Put the prompt, and its logprobs, before the answer.")
    logprobs: Alternatives | None = None
    suffix: str | None = option("The text after the answer, for a model that can fill in a middle.")


def completions(context: Context, body: CompletionBody) -> Writer:
    """Continue one or more prompts."""
    wanted = (body.prompt_logprobs, body.logprobs if body.echo else None)
    alternatives = max((count for count in wanted if count is not None), default=None)
    overrides = {"logprobs": body.logprobs, "prompt_logprobs": alternatives}
    ranked = not body.stream and (body.best_of or 0) > (body.n or 1)
    if ranked:
        overrides |= {"n": body.best_of, "logprobs": body.logprobs or 0}
    with client_params(FieldNames(n="best_of" if ranked else "n")):
        generation = _generation(context, body, bool(body.echo), overrides, body.suffix or "")
        return CompletionWriter(context, body, generation)


def generate(context: Context, body: PromptBody) -> Writer:
    """Continue a prompt, in vLLM's legacy format."""
    return GenerateWriter(context, body, _generation(context, body, echo=True, overrides={}))


def _generation(
    context: Context, body: PromptBody, echo: bool, overrides: Json, suffix: str = ""
) -> Generation:
    given: Any = body.prompt
    is_one_prompt = isinstance(given, str) or not given or isinstance(given[0], int)
    prompts = [given] if is_one_prompt else given
    characters = sum(len(prompt) + len(suffix) for prompt in prompts if isinstance(prompt, str))
    if len(prompts) > 1 and characters > limits.PROMPT_CHARACTERS:
        raise RequestError(
            f"The prompts have over {limits.PROMPT_CHARACTERS} characters together; "
            "send fewer at a time.",
            "prompt",
        )
    params = body.params(context, len(prompts), usual_length=_DEFAULT_MAX_TOKENS, **overrides)
    add_special_tokens = body.add_special_tokens is not False
    if suffix:
        template = infill_template(context, "suffix")
        if echo or not prompts or not all(isinstance(prompt, str) for prompt in prompts):
            raise RequestError("`suffix` needs a `prompt` in text, and no `echo`.", "suffix")
        limit = context.model.engine.max_model_len
        prompts = [template.encode(prompt, suffix, limit, add_special_tokens) for prompt in prompts]
        params = with_fim_stops(params, template)
    request = body.generation_request(
        context,
        # An empty text stays empty, and is refused, even where BOS would be added.
        prompts=[prompt or [] for prompt in prompts],
        params=params,
        add_special_tokens=add_special_tokens,
        echo=echo,
    )
    return context.preparer.prepare(request, context.gone)


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, context: Context, body: CompletionBody, generation: Generation) -> None:
        super().__init__(context, body, generation)
        self._n = body.n or 1
        self._echo = bool(body.echo)
        self._alternatives = body.logprobs

    def whole_fields(self) -> Json:
        kept = ((p, answer) for p in self.generation.prompts for answer in self._best(p))
        return {"choices": (self._whole(index, *each) for index, each in enumerate(kept))}

    def chunks(self, delta: Delta) -> Iterator[Json]:
        ids = [token.id for token in delta.tokens]
        text = joined(delta.events, Text)
        prompt = self.generation.prompt_of[delta.choice] if delta.first else None
        written = self._choice(prompt, text, ids, delta.tokens, delta.offsets)
        yield {"choices": [{"index": delta.choice, **written, **finish_fields(delta.finish)}]}

    def _best(self, prompt: PreparedPrompt) -> list[Answer]:
        def mean_loss(answer: Answer) -> float:
            return -math.fsum(map(logprob_of, answer.scores)) / (len(answer.scores) or 1)

        answers = [self.answers[choice] for choice in prompt.choices]
        return sorted(answers, key=mean_loss)[: self._n] if len(answers) > self._n else answers

    def _whole(self, index: int, prompt: PreparedPrompt, answer: Answer) -> Json:
        ids = answer.token_ids.tolist()
        written = self._choice(prompt, answer.text, ids, answer.scores, answer.offsets)
        return {
            "index": index,
            **written,
            **finish_fields(answer.finish),
            **self.prompt_logprobs(prompt),
        }

    def _choice(
        self,
        prompt: PreparedPrompt | None,  # Given at the start of a choice.
        text: str,
        ids: list[int],
        tokens: Sequence[Token],
        offsets: Sequence[int],
    ) -> Json:
        written: Json = {"text": prompt.echo + text if prompt else text, "logprobs": None}
        if self._alternatives is not None:
            if prompt and self._echo:
                tokens = (Token(prompt.request.prompt[0]), *(prompt.scores or ()), *tokens)
                offsets = (*prompt.echo_offsets, *offsets)
            written["logprobs"] = {
                "tokens": (self._label(token.id) for token in tokens),
                "token_logprobs": (floored(token.logprob) for token in tokens),
                "top_logprobs": map(self._top, tokens),
                "text_offset": offsets,
            }
        if self.with_ids:
            written |= {"prompt_token_ids": prompt and prompt.request.prompt, "token_ids": ids}
        return written

    def _label(self, token: int) -> str:
        return token_label(self.tokenizer, token, self.tokens_as_ids)

    def _top(self, token: Token) -> Json | None:
        if token.logprob is None:
            return None
        top: Json = {}
        # Best first, so of two tokens with one text the larger logprob stays.
        for candidate, logprob in (*token.top[: self._alternatives], (token.id, token.logprob)):
            top.setdefault(self._label(candidate), floored(logprob))
        return top


class GenerateWriter(Writer):
    """Writes /generate's reply. Each line of a stream holds the whole text so far."""

    stream_type = _LINES

    def __init__(self, context: Context, body: PromptBody, generation: Generation) -> None:
        super().__init__(body, generation)
        repeated = generation.repeated_tokens
        if body.stream and len(self.answers) > 1 and repeated > limits.LINE_TOKENS:
            raise RequestError(
                f"Each line would repeat over {limits.LINE_TOKENS} prompt tokens; "
                "stream from /v1/completions.",
                "prompt",
            )
        self._replay = {"system_fingerprint": context.model.fingerprint, "seed": generation.seed}

    def whole(self) -> Json:
        pairs = zip(self.generation.prompt_of, self.answers, strict=True)
        return {"text": (prompt.echo + answer.text for prompt, answer in pairs), **self._replay}

    def keep_alive(self) -> bytes:
        return b" "  # It leads the next line, where an empty line would be no JSON.

    def write(self, delta: Delta) -> bytes:
        return self.write_all([delta])

    def write_all(self, deltas: Sequence[Delta]) -> bytes:
        self.collect(deltas)
        return to_json(self.whole()) + b"\n"

    def size(self, deltas: Sequence[Delta] | None = None) -> int:
        return super().size()

    def ending(self, error: Exception | None) -> bytes:
        return b"" if error is None else to_json(OPENAI.error_body(error)) + b"\n"
