"""The Python API: the server's engine, run in the caller's own process."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from contextlib import ExitStack, aclosing, closing
from typing import Any, Self

import numpy as np

from cpuinfer import terminal
from cpuinfer.config import DEFAULT_MODEL
from cpuinfer.errors import CpuinferError
from cpuinfer.generation.deltas import logprob_of
from cpuinfer.generation.driver import Driver
from cpuinfer.generation.request import Conversation, Prompt
from cpuinfer.llm import arguments
from cpuinfer.llm.arguments import Params, ResponseFormat
from cpuinfer.llm.intake import Intake
from cpuinfer.llm.outputs import RequestOutput, Results, ScoreOutput, StreamOutput
from cpuinfer.llm.ranks import program_world
from cpuinfer.model.encoder import Passage
from cpuinfer.retrieval.encoder import Encoder, ranking
from cpuinfer.retrieval.outputs import EmbeddingOutput, EmbeddingRequestOutput, RerankOutput
from cpuinfer.sampling_params import SamplingParams
from cpuinfer.startup import Loaded, Models, start_models


class LLM:
    """A loaded model. `settings` are the engine's flags, such as `dtype="int8"`.

    Calls that overlap, from threads or tasks, share batches. Under mpirun every rank constructs
    it, and only rank 0 returns: the others do their share of its work, and exit when it is closed.
    """

    def __init__(
        self, model: str | os.PathLike[str] = DEFAULT_MODEL, *, quiet: bool = False, **settings: Any
    ) -> None:
        config = arguments.engine_config({"model": model, **settings}, quiet)
        with ExitStack() as stack:
            world = stack.enter_context(program_world())
            if models := stack.enter_context(start_models(config, world, quiet=quiet)):
                if generator := models.generator:
                    self._own_intake = stack.enter_context(closing(Intake(generator)))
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
        results = self._intake.texts(prompts, sampling_params, response_format, structured_outputs)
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
        results = self._intake.chats(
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
        results = self._intake.one(prompt, sampling_params, options)
        with closing(self._driver.deltas(results.generation)) as steps:
            for deltas in steps:
                yield from map(results.streamed, deltas)

    async def agenerate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, **options: Any
    ) -> list[RequestOutput]:
        """`generate`, without blocking the event loop. Cancelling the task stops the work."""
        self._check_thread()
        results = await asyncio.to_thread(self._intake.texts, prompts, sampling_params, **options)
        return await self._arun(results)

    async def achat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        **options: Any,
    ) -> list[RequestOutput]:
        """`chat`, likewise."""
        self._check_thread()
        results = await asyncio.to_thread(self._intake.chats, messages, sampling_params, **options)
        return await self._arun(results)

    async def astream(
        self, prompt: Prompt | Conversation, sampling_params: Params = None, **options: Any
    ) -> AsyncGenerator[StreamOutput, None]:
        """`stream`, likewise."""
        self._check_thread()
        results = await asyncio.to_thread(self._intake.one, prompt, sampling_params, options)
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
        results = self._run(
            self._intake.texts([ids for ids, _ in cases], params), "Scoring", use_tqdm
        )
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
        add_special_tokens: bool = True,
        use_tqdm: bool = True,
    ) -> list[EmbeddingRequestOutput]:
        """A vector for each text or list of token ids. Arguments are as in the HTTP API."""
        self._check_thread()
        (encoder,) = self._open().encoders_of("embedder")
        encoder.check_dimensions(dimensions)
        texts = arguments.listed_prompts(prompts)
        passages = encoder.texts(
            texts, prompt_name, truncate_prompt_tokens, add_special_tokens=add_special_tokens
        )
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
        """The values of the fields that a call to `generate` leaves unset."""
        return self._intake.default_params()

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
    def _intake(self) -> Intake:
        assert self._loaded
        return self._own_intake

    def _encode(self, encoder: Encoder, passages: list[Passage], shown: bool) -> np.ndarray:
        if not passages:
            return np.empty((0, encoder.dimensions), np.float32)
        shown = shown and len(passages) > 1 and not self._quiet
        with terminal.progress("Encoding", len(passages), shown) as advance:
            encoding = self._driver.begin(encoder.queue, passages)
            return self._driver.finish(encoder.queue, encoding, advance)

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
