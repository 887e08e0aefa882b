"""From a request's body to its job and reply. Any thread may call this."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

from cpuinfer.engine.request import Constraint
from cpuinfer.errors import RequestError
from cpuinfer.generation.reader import ChoiceReader
from cpuinfer.sampling_params import SamplingParams
from cpuinfer.server import limits
from cpuinfer.server.chat_reply import ChatReply
from cpuinfer.server.completion_reply import CompletionReply, GenerateReply
from cpuinfer.server.job import Choice, Job, Prompt
from cpuinfer.server.protocol import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    PromptBody,
    TemplateBody,
    TokenizeBody,
)
from cpuinfer.server.reply import Reply
from cpuinfer.server.wire import to_json
from cpuinfer.startup import Loaded
from cpuinfer.text.grammar import Grammars
from cpuinfer.text.schema import response_grammar
from cpuinfer.text.stops import StopStrings
from cpuinfer.text.tools import plan_reply

DEFAULT_MAX_TOKENS = 16
# The fields that mean the same in a body and in `SamplingParams`.
_SAMPLING = tuple(f.name for f in fields(SamplingParams) if f.name in GenerationBody.model_fields)


class Intake:
    def __init__(self, loaded: Loaded, model_name: str) -> None:
        self._engine = loaded.engine
        self._tokenizer = loaded.tokenizer
        self._template = loaded.template
        self._fingerprint = loaded.fingerprint
        self._model_name = model_name
        self._grammars = Grammars(loaded.tokenizer, loaded.engine.eos_ids)

    def close(self) -> None:
        self._grammars.close()

    def completion(self, body: CompletionBody) -> Reply:
        scored = body.logprobs if body.echo else None
        job = self._prompt_job(
            body, bool(body.echo), logprobs=body.logprobs, prompt_logprobs=scored
        )
        return CompletionReply(job, body, self._model_name, self._fingerprint, self._tokenizer)

    def generate(self, body: PromptBody) -> Reply:
        return GenerateReply(self._prompt_job(body, echo=True), self._fingerprint)

    def chat(self, body: ChatBody) -> Reply:
        limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        max_tokens = getattr(body, limit)
        if max_tokens is not None and max_tokens < 1:
            raise RequestError(f"{limit} must be at least 1.", limit)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        alternatives = (body.top_logprobs or 0) if body.logprobs else None
        with _renamed(prompt="messages", max_tokens=limit, logprobs="top_logprobs"):
            params = _params(body, 1, max_tokens=max_tokens, logprobs=alternatives)
            plan = plan_reply(
                self._template,
                response_format=body.as_sent("response_format"),
                tools=body.as_sent("tools"),
                tool_choice=body.as_sent("tool_choice"),
                parallel_tool_calls=body.parallel_tool_calls is not False,
            )
            ids = self._conversation(body, plan.tools)
            constraint = self._constraint(plan.grammar, plan.grammar_param)
            request = self._engine.request(
                ids, params, cache_salt=body.cache_salt, constraint=constraint
            )
        job = self._job([Prompt(request)], body, plan.markers)
        return ChatReply(job, body, self._model_name, self._fingerprint, self._tokenizer, plan)

    def tokenize(self, body: TokenizeBody) -> bytes:
        if (body.prompt is None) == (body.messages is None):
            raise RequestError("Give either prompt or messages.", "prompt")
        if body.prompt is None:
            ids = self._conversation(body, body.as_sent("tools"))
        else:
            ids = self._tokenizer.encode(body.prompt, body.add_special_tokens is not False)
        names = list(map(self._tokenizer.token_name, ids)) if body.return_token_strs else None
        context = self._engine.max_model_len
        return to_json(
            {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": names}
        )

    def detokenize(self, body: DetokenizeBody) -> bytes:
        return to_json({"prompt": self._tokenizer.decode(body.tokens)})

    def _conversation(self, body: TemplateBody, tools: Any) -> list[int]:
        continues, opens = bool(body.continue_final_message), body.add_generation_prompt
        return self._template.encode(
            body.as_sent("messages"),
            tools=tools,
            add_generation_prompt=not continues if opens is None else opens,
            continue_final_message=continues,
            kwargs=body.chat_template_kwargs,
        )

    def _constraint(self, grammar: str | None, param: str) -> Constraint | None:
        return None if grammar is None else self._grammars.compile(grammar, param)

    def _prompt_job(self, body: PromptBody, echo: bool, **own: Any) -> Job:
        if body.max_tokens == 0 and not (isinstance(body, CompletionBody) and body.echo):
            raise RequestError("max_tokens must be at least 1, or 0 with echo.", "max_tokens")
        given: Any = body.prompt
        sources = [given] if isinstance(given, str) or not given or type(given[0]) is int else given
        if body.max_tokens is None:
            own["max_tokens"] = min(DEFAULT_MAX_TOKENS, self._engine.max_model_len)
        params = _params(body, len(sources), **own)
        grammar = response_grammar(body.as_sent("response_format"))
        constraint = self._constraint(grammar, "response_format")
        copies = params.n * (1 + (params.prompt_logprobs or 0))
        prompts, echoed = [], 0
        for source in sources:
            text = source if isinstance(source, str) else None
            if text:  # An empty text stays empty, and is refused, even where BOS would be added.
                source = self._tokenizer.encode(text, body.add_special_tokens is not False)
            request = self._engine.request(
                source, params, cache_salt=body.cache_salt, constraint=constraint
            )
            echoed += copies * len(request.prompt) if echo or body.return_token_ids else 0
            if echoed > limits.ECHOED_TOKENS:
                raise RequestError(
                    f"The reply would repeat over {limits.ECHOED_TOKENS} prompt tokens and "
                    "alternatives; send fewer prompts at a time, or lower n or logprobs.",
                    "prompt",
                )
            if params.seed is None:  # A reply has one seed, which must replay all its prompts.
                params = replace(params, seed=request.seed)
            prompts.append(prompt := Prompt(request))
            if echo:
                prompt.echo, prompt.echo_offsets = self._tokenizer.echo(request.prompt, text)
        return self._job(prompts, body)

    def _job(
        self, prompts: Sequence[Prompt], body: GenerationBody, markers: frozenset[int] = frozenset()
    ) -> Job:
        params = prompts[0].request.params
        stops = StopStrings(params.stop)
        choices: list[Choice] = []
        for prompt in prompts:
            for sample in range(params.n):
                reader = ChoiceReader(
                    self._tokenizer, prompt.request, stops, markers=markers, offset=len(prompt.echo)
                )
                choices.append(Choice(len(choices), prompt, sample, reader))
        return Job(prompts, choices, bool(body.stream))


def _params(body: GenerationBody, prompts: int, **own: Any) -> SamplingParams:
    """`own` holds what the route decides itself."""
    given = {name: value for name in _SAMPLING if (value := getattr(body, name)) is not None}
    stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
    if len(stops) > limits.STOP_STRINGS or sum(map(len, stops)) > limits.STOP_CHARACTERS:
        raise RequestError(
            f"stop may have at most {limits.STOP_STRINGS} strings, "
            f"of {limits.STOP_CHARACTERS} characters together.",
            "stop",
        )
    params = SamplingParams(**given | own)
    if params.n * prompts > limits.CHOICES:
        param = "n" if params.n > 1 else "prompt"
        raise RequestError(f"n times the number of prompts may be at most {limits.CHOICES}.", param)
    if body.best_of is not None and not 1 <= body.best_of <= params.n:
        raise RequestError("best_of must be from 1 to n; more is not supported.", "best_of")
    return params


@contextmanager
def _renamed(**names: str) -> Iterator[None]:
    """Blame a refusal on the field that the client sent, where the engine has another name."""
    try:
        yield
    except RequestError as error:
        error.param = names.get(error.param or "", error.param)
        raise
