"""The Python API: the server's engine, run in the caller's own process."""

import os
import signal
import threading
import traceback
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields
from typing import Any, Self

from cpuinfer import terminal
from cpuinfer.config import DEFAULT_MODEL, EngineConfig
from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.generation.driver import Driver
from cpuinfer.generation.events import Answer
from cpuinfer.generation.generation import PreparedPrompt
from cpuinfer.generation.outputs import RequestOutput, ScoreOutput, logprob_of, request_output
from cpuinfer.generation.prepare import Preparer
from cpuinfer.generation.request import ChatOptions, Conversation, GenerationRequest, Prompt
from cpuinfer.mpi.launcher import detect
from cpuinfer.mpi.world import World
from cpuinfer.sampling_params import SamplingParams, is_integer
from cpuinfer.startup import Loaded, start

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model. `settings` are the engine's flags, such as `dtype="int8"`.

    Under mpirun every rank constructs it, and only rank 0 returns: the others do their share of
    its work, and exit when it is closed.
    """

    _ranks_spent = False  # MPI starts once in a process's life.

    def __init__(
        self, model: str | os.PathLike[str] = DEFAULT_MODEL, *, quiet: bool = False, **settings: Any
    ) -> None:
        config = _config({"model": model, **settings})
        with ExitStack() as stack:
            loaded = stack.enter_context(start(config, stack.enter_context(_world()), quiet=quiet))
            if loaded is not None:
                self._preparer, self._driver = Preparer(loaded), Driver(loaded.engine)
                stack.callback(self._preparer.close)
                stack.callback(self._driver.close)
                self._release = weakref.finalize(self, stack.pop_all().close)
        if loaded is None:
            raise SystemExit(0)
        self._loaded: Loaded | None = loaded
        self._quiet = quiet
        self._thread = threading.get_ident() if loaded.world.size > 1 else None
        self.fingerprint: str = loaded.fingerprint
        self.max_model_len: int = loaded.engine.max_model_len

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        response_format: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Continue each prompt, which is text or token ids. The results are in the same order."""
        given = _prompts(prompts)
        params = _params(sampling_params or self._preparer.params({}, max_tokens=16), len(given))
        request = GenerationRequest(prompts=given, params=params, response_format=response_format)
        return self._complete(request, "Generating")

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        response_format: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer a conversation, or each of a list of them. Arguments are as in OpenAI's API."""
        given = _conversations(messages)
        params = _params(sampling_params or self._preparer.params({}), len(given))
        chat = ChatOptions(
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            continue_final_message=continue_final_message,
            template_kwargs=chat_template_kwargs,
            inline_thoughts=True,
        )
        request = GenerationRequest(
            prompts=given, params=params, chat=chat, response_format=response_format
        )
        return self._complete(request, "Chatting")

    def score(
        self,
        prompts: Prompt | Sequence[Prompt],
        continuations: Prompt | Sequence[Prompt] | None = None,
    ) -> list[ScoreOutput]:
        """The logprobs of each continuation after its prompt, or else of each prompt's own tokens.

        One prompt may go with many continuations.
        """
        loaded, heads = self._open(), _prompts(prompts)
        tails: Sequence[Prompt | None] = [None] * len(heads)
        if continuations is not None:
            tails = _prompts(continuations)
            heads = _one_each(heads, len(tails), "prompts", "continuations")
        cases = [_scored(loaded, *pair) for pair in zip(heads, tails, strict=True)]
        params = _params(SamplingParams(max_tokens=0, prompt_logprobs=0), len(cases))
        request = GenerationRequest(prompts=[ids for ids, _ in cases], params=params)
        done, _ = self._run(request, "Scoring")
        scores = [(p.scores or ())[at - 1 :] for p, (_, at) in zip(done, cases, strict=True)]
        return [ScoreOutput([t.id for t in s], list(map(logprob_of, s))) for s in scores]

    def close(self) -> None:
        """Free the model's memory and threads. This also happens when the LLM is collected."""
        self._check_thread()
        self._loaded = None
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *fault: object) -> None:
        self.close()

    def _check_thread(self) -> None:
        if self._thread not in (None, threading.get_ident()):
            raise CpuinferError("Under mpirun, only the thread that made an LLM may use it")

    def _open(self) -> Loaded:
        self._check_thread()
        if self._loaded is None:
            raise CpuinferError("This LLM is closed")
        return self._loaded

    def _complete(self, request: GenerationRequest, activity: str) -> list[RequestOutput]:
        tokenizer = self._open().tokenizer
        prompts, answers = self._run(request, activity)
        return [
            request_output(prompt, given if isinstance(given, str) else None, answers, tokenizer)
            for prompt, given in zip(prompts, request.prompts, strict=True)
        ]

    def _run(
        self, request: GenerationRequest, activity: str
    ) -> tuple[Sequence[PreparedPrompt], list[Answer]]:
        generation = self._preparer.prepare(request)
        answers = [Answer() for _ in generation.prompt_of]
        shown = len(answers) > 1 and not self._quiet
        with (
            terminal.progress(activity, len(answers), shown) as advance,
            closing(self._driver.deltas(generation)) as deltas,
        ):
            for delta in deltas:
                answers[delta.choice].add(delta)
                if delta.finish:
                    advance(1)
        return generation.prompts, answers


def _config(settings: dict[str, Any]) -> EngineConfig:
    known = [declared.name for declared in fields(EngineConfig)]
    for name in settings:
        if name not in known:
            raise CpuinferError(f"LLM has no setting `{name}`; it has {', '.join(known)}")
    return EngineConfig(
        **{k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in settings.items()}
    )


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


def _prompts(given: Any) -> list[Prompt]:
    """One prompt or several, as a list."""
    if isinstance(given, str):
        return [given]
    prompts = _items(given)
    if prompts and is_integer(prompts[0]):
        return [prompts]
    return [prompt if isinstance(prompt, str) else _items(prompt) for prompt in prompts]


def _items(given: Any) -> list[Any]:
    if isinstance(given, bytes | Mapping) or not hasattr(given, "__iter__"):
        kind = type(given).__name__
        raise RequestError(f"A prompt must be text or a list of token ids, not {kind}.", "prompt")
    return list(given)


def _conversations(given: Any) -> Sequence[Conversation]:
    is_batch = isinstance(given, list | tuple) and given and isinstance(given[0], list | tuple)
    return given if is_batch else [given]


def _one_each(items: list[Any], count: int, name: str, other: str) -> list[Any]:
    if len(items) not in (1, count):
        raise RequestError(f"There are {len(items)} {name} for {count} {other}.", name)
    return items * count if len(items) == 1 else items


def _scored(loaded: Loaded, prompt: Prompt, continuation: Prompt | None) -> tuple[list[int], int]:
    """A sequence's ids, and the first position to score."""
    head = loaded.tokenizer.encode(prompt) if isinstance(prompt, str) else list(prompt)
    if continuation is None:
        ids, first = head, 1
    elif not isinstance(continuation, str):
        ids, first = [*head, *continuation], len(head)
    elif isinstance(prompt, str):
        # A token that spans the seam belongs to the continuation.
        ids = loaded.tokenizer.encode(prompt + continuation)
        first = next((i for i, token in enumerate(head) if ids[i : i + 1] != [token]), len(head))
    else:
        raise RequestError("A continuation in text needs a prompt in text.", "continuations")
    if not 0 < first < len(ids):
        raise RequestError("Scoring needs a token to score, and one before it.", "prompt")
    return ids, first


def _params(given: Any, prompts: int) -> list[SamplingParams]:
    each = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(params, SamplingParams) for params in each):
        raise RequestError("`sampling_params` must be SamplingParams.", "sampling_params")
    return _one_each(each, prompts, "sampling_params", "prompts")
