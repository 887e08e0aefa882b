"""The Python API: the server's engine, run in the caller's own process."""

import os
import signal
import threading
import traceback
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields
from functools import cache
from typing import Any, Self

from cpuinfer import terminal
from cpuinfer.config import DEFAULT_MODEL, EngineConfig
from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.generation.driver import drive
from cpuinfer.generation.outputs import RequestOutput, ScoreOutput, Transcript, logprob_of
from cpuinfer.generation.reader import ChoiceReader
from cpuinfer.mpi.launcher import detect
from cpuinfer.mpi.world import World
from cpuinfer.sampling_params import SamplingParams, is_integer
from cpuinfer.startup import Loaded, start
from cpuinfer.text.grammar import Grammars
from cpuinfer.text.schema import response_grammar
from cpuinfer.text.stops import StopStrings
from cpuinfer.text.tools import ReplyPlan, plan_reply

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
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
                self._grammars = Grammars(loaded.tokenizer, loaded.engine.eos_ids)
                stack.callback(self._grammars.close)
                self._release = weakref.finalize(self, stack.pop_all().close)
        if loaded is None:
            raise SystemExit(0)
        self._loaded: Loaded | None = loaded
        self._quiet = quiet
        self._lock = threading.Lock()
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
        with self._turn() as loaded:
            given = _prompts(prompts)
            plan = ReplyPlan(grammar=response_grammar(response_format))
            ids = [loaded.tokenizer.encode(p) if isinstance(p, str) else p for p in given]
            done = self._run(loaded, ids, sampling_params or SamplingParams(), plan, "Generating")
            return [
                each.output(loaded.tokenizer, plan, prompt if isinstance(prompt, str) else None)
                for each, prompt in zip(done, given, strict=True)
            ]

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
        with self._turn() as loaded:
            plan = plan_reply(
                loaded.template,
                response_format=response_format,
                tools=tools,
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
            )
            ids = [
                loaded.template.encode(
                    conversation,
                    tools=plan.tools,
                    add_generation_prompt=not continue_final_message,
                    continue_final_message=continue_final_message,
                    kwargs=chat_template_kwargs,
                )
                for conversation in _conversations(messages)
            ]
            params = sampling_params or SamplingParams(max_tokens=None)
            done = self._run(loaded, ids, params, plan, "Chatting")
            return [each.output(loaded.tokenizer, plan, None) for each in done]

    def score(
        self,
        prompts: Prompt | Sequence[Prompt],
        continuations: Prompt | Sequence[Prompt] | None = None,
    ) -> list[ScoreOutput]:
        """The logprobs of each continuation after its prompt, or else of each prompt's own tokens.

        One prompt may go with many continuations.
        """
        with self._turn() as loaded:
            heads = _prompts(prompts)
            tails: Sequence[Prompt | None] = [None] * len(heads)
            if continuations is not None:
                tails = _prompts(continuations)
                heads = _one_each(heads, len(tails), "prompts", "continuations")
            cases = [_scored(loaded, *pair) for pair in zip(heads, tails, strict=True)]
            params = SamplingParams(max_tokens=0, prompt_logprobs=0)
            done = self._run(loaded, [ids for ids, _ in cases], params, ReplyPlan(), "Scoring")
            scores = [(t.scores or ())[at - 1 :] for t, (_, at) in zip(done, cases, strict=True)]
            return [ScoreOutput([t.id for t in s], list(map(logprob_of, s))) for s in scores]

    def close(self) -> None:
        """Free the model's memory and threads. This also happens when the LLM is collected."""
        self._check_thread()
        with self._lock:
            self._loaded = None
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *fault: object) -> None:
        self.close()

    def _check_thread(self) -> None:
        if self._thread not in (None, threading.get_ident()):
            raise CpuinferError("Under mpirun, only the thread that made an LLM may use it")

    @contextmanager
    def _turn(self) -> Iterator[Loaded]:
        self._check_thread()
        with self._lock:
            if self._loaded is None:
                raise CpuinferError("This LLM is closed")
            yield self._loaded

    def _run(
        self,
        loaded: Loaded,
        prompts: Sequence[Sequence[int]],
        given: SamplingParams | Sequence[SamplingParams],
        plan: ReplyPlan,
        activity: str,
    ) -> list[Transcript]:
        """Every request is checked before any runs."""
        each = list(given) if isinstance(given, list | tuple) else [given]
        constraint = None
        if plan.grammar is not None:
            constraint = self._grammars.compile(plan.grammar, plan.grammar_param)
        stops = cache(StopStrings)
        readers = {}
        for index, params in enumerate(_one_each(each, len(prompts), "sampling_params", "prompts")):
            if not isinstance(params, SamplingParams):
                raise RequestError("`sampling_params` must be SamplingParams.", "sampling_params")
            try:
                request = loaded.engine.request(prompts[index], params, constraint=constraint)
            except RequestError as error:
                raise RequestError(_about(index, prompts, error), error.param) from None
            readers[request] = [
                ChoiceReader(loaded.tokenizer, request, stops(params.stop), markers=plan.markers)
                for _ in range(params.n)
            ]

        transcripts = {request: Transcript(request) for request in readers}
        choices = sum(map(len, readers.values()))
        with (
            terminal.progress(activity, choices, choices > 1 and not self._quiet) as advance,
            closing(drive(loaded.engine, readers)) as pieces,
        ):
            for update, piece in pieces:
                if piece.error:
                    index = list(readers).index(update.request)
                    raise CpuinferError(_about(index, prompts, piece.error))
                transcripts[update.request].add(update, piece)
                if piece.finish_reason:
                    advance(1)
        return list(transcripts.values())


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


def _about(index: int, prompts: Sequence[object], message: object) -> str:
    return f"Prompt {index}: {message}" if len(prompts) > 1 else str(message)
