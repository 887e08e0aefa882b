"""llama.cpp's /infill, which completes code at a cursor."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import ConfigDict

from cpuinfer.errors import RequestError
from cpuinfer.generation.deltas import Delta, Finish
from cpuinfer.generation.generation import Generation
from cpuinfer.sampling_params import SamplingParams
from cpuinfer.server import limits
from cpuinfer.server.apis.body import Body, Texts, option
from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.openai import OPENAI
from cpuinfer.server.apis.route import Route
from cpuinfer.server.apis.sampling import SamplingBody
from cpuinfer.server.apis.writer import EVENT_STREAM, Writer
from cpuinfer.server.wire import Json, event
from cpuinfer.text.chat.validation import FAIL_FAST
from cpuinfer.text.infill import InfillTemplate, SourceFile, find_infill_template
from cpuinfer.text.output.dedent import StopAtDedent
from cpuinfer.text.output.events import Text, joined

# Kept free for the answer. It is the same for any `n_predict`, so a warm-up has the same prompt.
_ANSWER_TOKENS = 512


def routes() -> list[Route]:
    return [Route("POST", "/infill", infill, OPENAI, InfillBody, EVENT_STREAM)]


class ExtraChunk(Body):
    text: str
    filename: str | None = None


class InfillBody(SamplingBody):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"input_prefix": "def add(", "input_suffix": "):"}]}
    )

    input_prefix: str
    input_suffix: str
    prompt: str | None = option("The text between input_prefix and the cursor.")
    input_extra: Annotated[list[ExtraChunk], FAIL_FAST] | None = option(
        "Text from other files, the most useful last.", max_length=limits.INFILL_CHUNKS
    )
    n_indent: int | None = option("Stop at a line with fewer leading blanks than this.", ge=0)
    t_max_predict_ms: int | None = option("Not used: no answer depends on the clock.")
    response_fields: Texts | None = option(
        "Give only these, such as content or timings/prompt_n.", max_length=limits.INFILL_FIELDS
    )


def infill(context: Context, body: InfillBody) -> Writer:
    """Fill in the code between a prefix and a suffix."""
    template = infill_template(context, "input_suffix")
    max_model_len = context.model.engine.max_model_len
    params = with_fim_stops(body.params(context, 1), template)
    if params.max_tokens == 0:  # The engine would not even compute the prompt.
        params = replace(params, max_tokens=1)
    prompt, truncated = template.fit(
        body.input_prefix + (body.prompt or ""),
        body.input_suffix,
        [SourceFile(chunk.filename or "snippet", chunk.text) for chunk in body.input_extra or ()],
        limit=max_model_len - min(_ANSWER_TOKENS, max_model_len // 4),
    )
    request = body.generation_request(context, [prompt], params)
    generation = context.preparer.prepare(request, context.gone)
    if body.n_indent:
        generation.prompts[0].stops = StopAtDedent(params.stop, body.n_indent)
    return InfillWriter(context, body, generation, truncated)


def infill_template(context: Context, param: str) -> InfillTemplate:
    """Return the model's template, or refuse the field `param` that asks for one."""
    template = find_infill_template(context.model.tokenizer)
    if template is None:
        raise RequestError(
            f"`{param}` needs a model with fill-in-the-middle tokens, such as Qwen2.5-Coder; "
            "this one has none.",
            param,
        )
    return template


def with_fim_stops(params: SamplingParams, template: InfillTemplate) -> SamplingParams:
    """Add the tokens that end a middle, which `ignore_eos` ignores too."""
    if params.ignore_eos:
        return params
    return replace(params, stop_token_ids=(*params.stop_token_ids, *template.stop_ids))


class InfillWriter(Writer):
    """Writes llama.cpp's reply: an object, or a list of them for several choices."""

    def __init__(
        self, context: Context, body: InfillBody, generation: Generation, truncated: bool
    ) -> None:
        super().__init__(body, generation)
        self._only_warms_cache = body.max_tokens == 0
        self._fields = body.response_fields
        self._shared = {
            "model": context.model_name,
            "system_fingerprint": context.model.fingerprint,
            "seed": generation.seed,
            "generation_settings": {"n_ctx": context.model.engine.max_model_len},
            "truncated": truncated,
            "tokens_evaluated": generation.prompt_tokens,
        }
        self._started_at = self._first_at = self._last_at = time.monotonic()

    def collect(self, deltas: Sequence[Delta]) -> None:
        super().collect(self._received(deltas))

    def write_all(self, deltas: Sequence[Delta]) -> bytes:
        return super().write_all(self._received(deltas))

    def whole(self) -> Any:
        results = [self._result(index, answer.text) for index, answer in enumerate(self.answers)]
        return results if len(results) > 1 else results[0]

    def write(self, delta: Delta) -> bytes:
        self.answers[delta.choice].add(delta)
        text = joined(delta.events, Text)
        if delta.finish:
            return event(self._result(delta.choice, text))
        return event({"index": delta.choice, "content": text, "stop": False})

    def ending(self, error: Exception | None) -> bytes:
        return b"" if error is None else event(OPENAI.error_body(error))

    def _received(self, deltas: Sequence[Delta]) -> Sequence[Delta]:
        """Note the time of these deltas, and drop the token of a warm-up."""
        self._last_at = time.monotonic()
        if any(delta.first and delta.choice == 0 for delta in deltas):
            self._first_at = self._last_at
        if self._only_warms_cache:
            return [Delta(delta.choice, first=True, finish=Finish("length")) for delta in deltas]
        return deltas

    def _result(self, index: int, content: str) -> Json:
        answer = self.answers[index]
        assert answer.finish
        stop = answer.finish.stop
        if answer.finish.reason == "length" or stop == "":  # The empty one is `n_indent`'s.
            stop_type = "limit"
        else:
            stop_type = "word" if isinstance(stop, str) else "eos"
        cached = self.generation.cached_tokens
        computed = self.generation.prompt_tokens - cached
        result = {
            "index": index,
            "content": content,
            "stop": True,
            "stop_type": stop_type,
            "stopping_word": stop if stop_type == "word" else "",
            "tokens_predicted": len(answer.token_ids),
            "tokens_cached": cached,
            "timings": {
                "cache_n": cached,
                **_timings("prompt", computed, self._first_at - self._started_at),
                **_timings("predicted", len(answer.token_ids), self._last_at - self._first_at),
            },
            **self._shared,
        }
        if self.with_ids:
            result["prompt_token_ids"] = self.generation.prompts[0].request.prompt
            result["token_ids"] = answer.token_ids.tolist()
        return _selected(result, self._fields) if self._fields else result


def _timings(phase: str, tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }


def _selected(result: Json, paths: Sequence[str]) -> Json:
    """Keep the values at paths such as `timings/prompt_n`, each under its whole path."""
    values = dict(result)
    for name, value in result.items():
        if isinstance(value, dict):
            values |= {f"{name}/{key}": item for key, item in value.items()}
    return {path: values[path] for path in paths if path in values}
