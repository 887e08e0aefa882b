"""The Python API: the server's engine, run in the caller's own process."""

import asyncio
import os
import signal
import threading
import traceback
import weakref
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, aclosing, closing, contextmanager
from typing import Any, Self

import numpy as np

from cpuinfer import terminal
from cpuinfer.config import DEFAULT_MODEL
from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.generation import arguments
from cpuinfer.generation.arguments import ResponseFormat
from cpuinfer.generation.driver import Driver
from cpuinfer.generation.outputs import (
    RequestOutput,
    Results,
    ScoreOutput,
    StreamOutput,
    logprob_of,
)
from cpuinfer.generation.prepare import Preparer
from cpuinfer.generation.request import ChatOptions, Conversation, GenerationRequest, Prompt
from cpuinfer.model.encoder import Passage
from cpuinfer.mpi.launcher import detect
from cpuinfer.mpi.world import World
from cpuinfer.retrieval.encoder import Encoder, ranking
from cpuinfer.retrieval.outputs import EmbeddingOutput, EmbeddingRequestOutput, RerankOutput
from cpuinfer.sampling_params import SamplingParams
from cpuinfer.startup import Loaded, Models, start_models

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model. `settings` are the engine's flags, such as `dtype="int8"`.

    Calls that overlap, from threads or tasks, share batches. Under mpirun every rank constructs
    it, and only rank 0 returns: the others do their share of its work, and exit when it is closed.
    """

    _ranks_spent = False  # MPI starts once in a process's life.

    def __init__(
        self, model: str | os.PathLike[str] = DEFAULT_MODEL, *, quiet: bool = False, **settings: Any
    ) -> None:
        config = arguments.engine_config({"model": model, **settings}, quiet)
        with ExitStack() as stack:
            world = stack.enter_context(_world())
            if models := stack.enter_context(start_models(config, world, quiet=quiet)):
                if generator := models.generator:
                    self._own_preparer = stack.enter_context(closing(Preparer(generator)))
                self._driver = Driver(generator.engine if generator else None)
                stack.callback(self._driver.close)
                self._release = weakref.finalize(self, stack.pop_all().close)
        if models is None:
            raise SystemExit(0)
        self._models: Models | None = models
        self._quiet = quiet
        self._thread = threading.get_ident() if world.size > 1 else None
        self.fingerprint: str = models.main.fingerprint
        self.max_model_len: int = models.main.runner.context_length

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        response_format: ResponseFormat = None,
        structured_outputs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continue each prompt, which is text or token ids. The results are in the same order."""
        self._check_thread()
        results = self._texts(prompts, sampling_params, response_format, structured_outputs)
        return self._run(results, "Generating", use_tqdm).outputs()

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        response_format: ResponseFormat = None,
        structured_outputs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        thinking_token_budget: int | None = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Answer a conversation, or each of a list of them. Arguments are as in the HTTP API."""
        self._check_thread()
        results = self._chats(
            messages,
            sampling_params,
            response_format,
            structured_outputs,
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
        self, prompt: Prompt | Conversation, sampling_params: Params = None, **options: Any
    ) -> Generator[StreamOutput, None, None]:
        """One prompt's or conversation's answer, as it grows. Leaving the loop stops it.

        `options` are those of `generate` or of `chat`.
        """
        self._check_thread()
        results = self._one(prompt, sampling_params, options)
        with closing(self._driver.deltas(results.generation)) as steps:
            for deltas in steps:
                yield from map(results.streamed, deltas)

    async def agenerate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, **options: Any
    ) -> list[RequestOutput]:
        """`generate`, without blocking the event loop. Cancelling the task stops the work."""
        self._check_thread()
        results = await asyncio.to_thread(self._texts, prompts, sampling_params, **options)
        return await self._arun(results)

    async def achat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        **options: Any,
    ) -> list[RequestOutput]:
        """`chat`, likewise."""
        self._check_thread()
        results = await asyncio.to_thread(self._chats, messages, sampling_params, **options)
        return await self._arun(results)

    async def astream(
        self, prompt: Prompt | Conversation, sampling_params: Params = None, **options: Any
    ) -> AsyncGenerator[StreamOutput, None]:
        """`stream`, likewise."""
        self._check_thread()
        results = await asyncio.to_thread(self._one, prompt, sampling_params, options)
        async with aclosing(self._driver.deltas_async(results.generation)) as steps:
            async for deltas in steps:
                for delta in deltas:
                    yield results.streamed(delta)

    def score(
        self,
        prompts: Prompt | Sequence[Prompt],
        continuations: Prompt | Sequence[Prompt] | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[ScoreOutput]:
        """The logprobs of each continuation after its prompt, or else of each prompt's own tokens.

        One prompt may go with many continuations.
        """
        self._check_thread()
        cases = arguments.scored_sequences(self._loaded.tokenizer, prompts, continuations)
        params = SamplingParams(max_tokens=0, prompt_logprobs=0)
        results = self._run(self._texts([ids for ids, _ in cases], params), "Scoring", use_tqdm)
        done = zip(results.generation.prompts, cases, strict=True)
        scores = [(prompt.scores or ())[first - 1 :] for prompt, (_, first) in done]
        return [ScoreOutput([t.id for t in s], list(map(logprob_of, s))) for s in scores]

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[EmbeddingRequestOutput]:
        """A vector for each text or list of token ids. Arguments are as in the HTTP API."""
        self._check_thread()
        (encoder,) = self._open().encoders_of("embedder")
        encoder.check_dimensions(dimensions)
        texts = arguments.listed_prompts(prompts)
        passages = encoder.texts(texts, prompt_name, truncate_prompt_tokens)
        vectors = encoder.vectors(self._encode(encoder, passages, use_tqdm), dimensions)
        return [
            EmbeddingRequestOutput(list(passage.tokens), EmbeddingOutput(vector))
            for passage, vector in zip(passages, vectors.tolist(), strict=True)
        ]

    def rerank(
        self,
        query: str,
        documents: str | Sequence[str],
        *,
        top_n: int | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[RerankOutput]:
        """The documents, most relevant first: by the reranker, or else by the embedder."""
        self._check_thread()
        encoder = self._open().encoders_of("reranker", "embedder")[0]
        texts = [documents] if isinstance(documents, str) else list(documents)
        passages = encoder.pairs([query], texts, truncate_prompt_tokens)
        scores = encoder.scores(self._encode(encoder, passages, use_tqdm), 1)
        return [RerankOutput(i, scores[i], texts[i]) for i in ranking(scores, top_n)]

    def get_default_sampling_params(self) -> SamplingParams:
        """What `generate` takes without `sampling_params`."""
        return self._preparer.params({}, max_tokens=SamplingParams.max_tokens)

    def close(self) -> None:
        """Free the model's memory and threads. This also happens when the LLM is collected."""
        self._check_thread()
        self._models = None
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *fault: object) -> None:
        self.close()

    def _check_thread(self) -> None:
        if self._thread not in (None, threading.get_ident()):
            raise CpuinferError("Under mpirun, only the thread that made an LLM may use it")

    def _open(self) -> Models:
        if self._models is None:
            raise CpuinferError("This LLM is closed")
        return self._models

    @property
    def _loaded(self) -> Loaded:
        return self._open().generating()

    @property
    def _preparer(self) -> Preparer:
        assert self._loaded
        return self._own_preparer

    def _encode(self, encoder: Encoder, passages: list[Passage], shown: bool) -> np.ndarray:
        if not passages:
            return np.empty((0, encoder.dimensions), np.float32)
        shown = shown and len(passages) > 1 and not self._quiet
        with terminal.progress("Encoding", len(passages), shown) as advance:
            encoding = self._driver.begin(encoder.queue, passages)
            return self._driver.finish(encoder.queue, encoding, advance)

    def _texts(
        self,
        prompts: Any,
        params: Params,
        response_format: ResponseFormat = None,
        structured_outputs: Mapping[str, Any] | None = None,
    ) -> Results:
        given = arguments.listed_prompts(prompts)
        params = params or self.get_default_sampling_params()
        return self._prepare(given, params, None, response_format, structured_outputs)

    def _chats(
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
            inline_thoughts=True,
            **options,
        )
        return self._prepare(given, params, chat, response_format, structured_outputs)

    def _one(self, prompt: Any, params: Params, options: Mapping[str, Any]) -> Results:
        prepare = self._chats if arguments.is_conversation(prompt) else self._texts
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
        tokenizer = self._loaded.tokenizer
        request = GenerationRequest(
            prompts=given,
            params=arguments.listed_params(params, len(given)),
            chat=chat,
            response_format=arguments.plain_format(form),
            structured_outputs=structured_outputs,
        )
        return Results(
            self._preparer.prepare(request), given, tokenizer, arguments.model_class(form)
        )

    def _run(self, results: Results, activity: str, shown: bool) -> Results:
        choices = len(results.generation.prompt_of)
        shown = shown and choices > 1 and not self._quiet
        with (
            terminal.progress(activity, choices, shown) as advance,
            closing(self._driver.deltas(results.generation)) as steps,
        ):
            for deltas in steps:
                results.add(deltas)
                advance(sum(delta.finish is not None for delta in deltas))
        return results

    async def _arun(self, results: Results) -> list[RequestOutput]:
        async with aclosing(self._driver.deltas_async(results.generation)) as steps:
            async for deltas in steps:
                results.add(deltas)
        return await asyncio.to_thread(results.outputs)


@contextmanager
def _world() -> Iterator[World]:
    launcher = detect(os.environ)
    if not launcher or launcher.size == 1:
        yield World.solo()
        return
    if LLM._ranks_spent:
        raise CpuinferError("Under mpirun, a program can make only one LLM")
    LLM._ranks_spent = True
    if launcher.rank and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Rank 0's program decides what it means.
    world = World.join()
    fault = None
    try:
        yield world
    except CpuinferError as error:
        fault = str(error)
    except BaseException as error:  # The other ranks cannot know, and would wait.
        traceback.print_exc()
        world.fail(f"rank {world.rank} failed with {type(error).__name__}: {error}")
    _, fault = world.leave(0, fault)
    if fault:
        raise SystemExit(0) if world.rank else CpuinferError(fault)
