"""From the arguments of a call to its generation, ready to run."""

from collections.abc import Mapping, Sequence
from typing import Any

from cpuinfer.errors import RequestError
from cpuinfer.generation.prepare import Preparer
from cpuinfer.generation.request import ChatOptions, GenerationRequest
from cpuinfer.llm import arguments
from cpuinfer.llm.arguments import Params, ResponseFormat
from cpuinfer.llm.outputs import Results
from cpuinfer.sampling_params import SamplingParams
from cpuinfer.startup import Loaded


class Intake:
    def __init__(self, loaded: Loaded) -> None:
        self._tokenizer = loaded.tokenizer
        self._preparer = Preparer(loaded)
        served = self._preparer.params({})
        self._defaults = {name: getattr(served, name) for name in loaded.sampling_defaults}

    def close(self) -> None:
        self._preparer.close()

    def default_params(self) -> SamplingParams:
        return self._preparer.params({}, max_tokens=SamplingParams.max_tokens)

    def texts(
        self,
        prompts: Any,
        params: Params,
        response_format: ResponseFormat = None,
        structured_outputs: Mapping[str, Any] | None = None,
    ) -> Results:
        given = arguments.listed_prompts(prompts)
        params = params or self.default_params()
        return self._prepare(given, params, None, response_format, structured_outputs)

    def chats(
        self,
        messages: Any,
        params: Params,
        response_format: ResponseFormat = None,
        structured_outputs: Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        thinking_token_budget: int | None = None,
        **options: Any,
    ) -> Results:
        given = arguments.listed_conversations(messages)
        params = params or self._preparer.params({})
        chat = ChatOptions(
            template_kwargs=chat_template_kwargs,
            thinking_budget=thinking_token_budget,
            **options,
        )
        return self._prepare(given, params, chat, response_format, structured_outputs)

    def one(self, prompt: Any, params: Params, options: Mapping[str, Any]) -> Results:
        prepare = self.chats if arguments.is_conversation(prompt) else self.texts
        results = prepare(prompt, params, **options)
        if len(results.generation.prompts) != 1:
            raise RequestError("A stream takes one prompt or one conversation.", "prompt")
        return results

    def _prepare(
        self,
        given: Sequence[Any],
        params: Params,
        chat: ChatOptions | None,
        form: ResponseFormat,
        structured_outputs: Mapping[str, Any] | None,
    ) -> Results:
        request = GenerationRequest(
            prompts=given,
            params=arguments.listed_params(params, len(given), self._defaults),
            chat=chat,
            response_format=arguments.plain_format(form),
            structured_outputs=structured_outputs,
        )
        return Results(
            self._preparer.prepare(request), given, self._tokenizer, arguments.model_class(form)
        )
