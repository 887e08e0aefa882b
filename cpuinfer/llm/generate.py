"""The methods of `LLM` that generate and score text."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from contextlib import aclosing, closing
from typing import Any, Unpack

from cpuinfer import terminal
from cpuinfer.errors import RequestError
from cpuinfer.generation.deltas import logprob_of
from cpuinfer.generation.request import ChatOptions, Conversation, GenerationRequest, Prompt
from cpuinfer.llm import arguments
from cpuinfer.llm.arguments import Adapters, ChatArguments, FormatArguments, FormatOrModel, Params
from cpuinfer.llm.base import LLMBase
from cpuinfer.llm.outputs import OutputCollector, RequestOutput, ScoreOutput, StreamOutput
from cpuinfer.llm.tokenizer import ScriptTokenizer
from cpuinfer.sampling_params import SamplingParams


class GenerateMixin(LLMBase):
    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        response_format: FormatOrModel = None,
        structured_outputs: Mapping[str, Any] | None = None,
        lora_request: Adapters = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continue each prompt, which is text or token ids. The results are in the same order."""
        self._check_thread()
        results = self._completions(
            prompts, sampling_params, response_format, structured_outputs, lora_request
        )
        return self._run(results, "Generating", use_tqdm).outputs()

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        response_format: FormatOrModel = None,
        structured_outputs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        thinking_token_budget: int | None = None,
        lora_request: Adapters = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Answer a conversation, or each of a list of them. Arguments are as in the HTTP API."""
        self._check_thread()
        results = self._chats(
            messages,
            sampling_params,
            response_format,
            structured_outputs,
            lora_request,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
            reasoning_effort=reasoning_effort,
            thinking_token_budget=thinking_token_budget,
        )
        return self._run(results, "Chatting", use_tqdm).outputs()

    def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: Params = None,
        **options: Unpack[ChatArguments],
    ) -> Generator[StreamOutput, None, None]:
        """Yield one prompt's or conversation's answer as it grows. Leaving the loop stops it.

        `options` are those of `generate` or of `chat`.
        """
        self._check_thread()
        results = self._single(prompt, sampling_params, options)
        with closing(self._client.deltas(results.generation)) as steps:
            for deltas in steps:
                yield from map(results.streamed, deltas)

    async def agenerate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        **options: Unpack[FormatArguments],
    ) -> list[RequestOutput]:
        """Run `generate` without blocking the event loop. Cancelling the task stops the work."""
        self._check_thread()
        results = await asyncio.to_thread(self._completions, prompts, sampling_params, **options)
        return await self._arun(results)

    async def achat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        **options: Unpack[ChatArguments],
    ) -> list[RequestOutput]:
        """Run `chat` without blocking the event loop."""
        self._check_thread()
        results = await asyncio.to_thread(self._chats, messages, sampling_params, **options)
        return await self._arun(results)

    async def astream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: Params = None,
        **options: Unpack[ChatArguments],
    ) -> AsyncGenerator[StreamOutput, None]:
        """Run `stream` without blocking the event loop."""
        self._check_thread()
        results = await asyncio.to_thread(self._single, prompt, sampling_params, options)
        async with aclosing(self._client.deltas_async(results.generation)) as steps:
            async for deltas in steps:
                for delta in deltas:
                    yield results.streamed(delta)

    def score(
        self,
        prompts: Prompt | Sequence[Prompt],
        continuations: Prompt | Sequence[Prompt] | None = None,
        *,
        lora_request: Adapters = None,
        use_tqdm: bool = True,
    ) -> list[ScoreOutput]:
        """Return the logprobs of each continuation after its prompt, or else of the prompts.

        One prompt may go with many continuations.
        """
        self._check_thread()
        cases = arguments.scored_sequences(
            self._get_models().get_generator().tokenizer, prompts, continuations
        )
        params = SamplingParams(max_tokens=0, prompt_logprobs=0)
        results = self._run(
            self._completions([ids for ids, _ in cases], params, lora_request=lora_request),
            "Scoring",
            use_tqdm,
        )
        outputs = []
        for prompt, (_, first) in zip(results.generation.prompts, cases, strict=True):
            scored = (prompt.scores or ())[first - 1 :]
            outputs.append(ScoreOutput([t.id for t in scored], [logprob_of(t) for t in scored]))
        return outputs

    def get_default_sampling_params(self) -> SamplingParams:
        """Return the values of the fields that a call to `generate` leaves unset."""
        return self._get_preparer().params({}, max_tokens=SamplingParams.max_tokens)

    def get_tokenizer(self) -> ScriptTokenizer:
        return ScriptTokenizer(self._get_models().get_generator())

    def reset_prefix_cache(self) -> bool:
        """Forget the prompts that are cached in memory. No answer depends on it."""
        self._check_thread()
        self._client.between_steps(self._get_models().get_generator().engine.reset_prefix_cache)
        return True

    def _completions(
        self,
        prompts: Any,
        params: Params,
        response_format: FormatOrModel = None,
        structured_outputs: Mapping[str, Any] | None = None,
        lora_request: Adapters = None,
    ) -> OutputCollector:
        params = params or self.get_default_sampling_params()
        listed = arguments.listed_prompts(prompts)
        return self._results(
            listed, params, None, response_format, structured_outputs, lora_request
        )

    def _chats(
        self,
        messages: Any,
        params: Params,
        response_format: FormatOrModel = None,
        structured_outputs: Mapping[str, Any] | None = None,
        lora_request: Adapters = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        thinking_token_budget: int | None = None,
        **options: Any,
    ) -> OutputCollector:
        params = params or self._get_preparer().params({})
        chat = ChatOptions(
            template_kwargs=chat_template_kwargs, thinking_budget=thinking_token_budget, **options
        )
        listed = arguments.listed_conversations(messages)
        return self._results(
            listed, params, chat, response_format, structured_outputs, lora_request
        )

    def _single(self, prompt: Any, params: Params, options: Mapping[str, Any]) -> OutputCollector:
        if arguments.is_conversation(prompt):
            results = self._chats(prompt, params, **options)
        else:
            results = self._completions(prompt, params, **options)
        if len(results.generation.prompts) != 1:
            raise RequestError("A stream takes one prompt or one conversation.", "prompt")
        return results

    def _results(
        self,
        prompts: Sequence[Any],
        params: Params,
        chat: ChatOptions | None,
        response_format: FormatOrModel,
        structured_outputs: Mapping[str, Any] | None,
        lora_request: Adapters,
    ) -> OutputCollector:
        """Prepare a generation, and the collector of its results."""
        model = self._get_models().get_generator()
        preparer = self._get_preparer()
        served = preparer.params({})
        defaults = {name: getattr(served, name) for name in model.sampling_defaults}
        named = arguments.listed_adapters(lora_request, len(prompts))
        distinct = {id(each): each for each in named}
        adapters = {key: self._adapters.get(model, each) for key, each in distinct.items()}
        request = GenerationRequest(
            prompts=prompts,
            params=arguments.listed_params(params, len(prompts), defaults),
            chat=chat,
            response_format=arguments.plain_format(response_format),
            structured_outputs=structured_outputs,
            adapters=[adapters[id(each)] for each in named],
        )
        generation = preparer.prepare(request)
        request_ids = [str(next(self._request_ids)) for _ in prompts]
        return OutputCollector(
            generation,
            prompts,
            request_ids,
            model.tokenizer,
            arguments.model_class(response_format),
        )

    def _run(self, results: OutputCollector, activity: str, shown: bool) -> OutputCollector:
        sequences = len(results.generation.prompt_of)
        shown = shown and sequences > 1 and not self._quiet
        with (
            terminal.progress(activity, sequences, shown) as advance,
            closing(self._client.deltas(results.generation)) as steps,
        ):
            for deltas in steps:
                results.add(deltas)
                advance(sum(delta.finish is not None for delta in deltas))
        return results

    async def _arun(self, results: OutputCollector) -> list[RequestOutput]:
        async with aclosing(self._client.deltas_async(results.generation)) as steps:
            async for deltas in steps:
                results.add(deltas)
        return await asyncio.to_thread(results.outputs)
