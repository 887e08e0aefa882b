"""Runs requests on a model: each step schedules, executes and commits."""

import time
from collections.abc import Callable, Iterable
from itertools import count
from typing import TYPE_CHECKING, Literal

import numpy as np

from cpuinfer.config import EngineConfig
from cpuinfer.engine.cache.states import StateCache
from cpuinfer.engine.request import EngineRequest, Stats, Update
from cpuinfer.engine.scheduler import Budget, Scheduler
from cpuinfer.engine.sequence import Caller, ScheduledChunk, Seq, SequenceGroup
from cpuinfer.engine.speculation.draft_model import ModelDrafter
from cpuinfer.engine.speculation.drafts import Drafter, add_drafts
from cpuinfer.engine.speculation.ngram import NgramDrafter
from cpuinfer.engine.speculation.pacer import Pacer
from cpuinfer.engine.throttle import Throttle
from cpuinfer.engine.validator import RequestValidator
from cpuinfer.errors import CpuinferError, ErrorKind, RequestError
from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.model.run.batch import Failure, Token

if TYPE_CHECKING:
    from cpuinfer.model.run.runner import Runner

# A pool sized from free memory is an upper bound, not a wish to fill it with old prompts. What no
# sequence holds may take up this share of it, or this many tokens if that is more.
IDLE_CACHE_SHARE = 0.25
IDLE_CACHE_TOKENS = 160 * 1024
# Seconds that a step sleeps when all its choices are waiting for masks: first, and at most.
_NAPS = (0.0002, 0.005)

# Sees (request, choice, position, logits) for every row that scores or chooses a token.
LogitsObserver = Callable[[EngineRequest, int, int, np.ndarray], None]


class Engine:
    """Continuous batching over token ids. Only `request` may be called from other threads.

    Engines may use one runner in turn, but each takes the runner's pages for its own: an engine is
    spent once another has stepped. `draft` is the runner of `config.draft_model`.
    """

    def __init__(
        self,
        runner: "Runner",
        config: EngineConfig,
        eos_ids: Iterable[int],
        *,
        pages: int | None = None,
        draft: "Runner | None" = None,
        watcher: LogitsObserver | None = None,
    ) -> None:
        pages = runner.pages if pages is None else min(pages, runner.pages)
        self.max_model_len = min(runner.context_length, pages * PAGE_TOKENS)
        self.vocab_size = runner.spec.vocab_size
        self.eos_ids = frozenset(token for token in eos_ids if 0 <= token < self.vocab_size)

        validator = RequestValidator(config, self.vocab_size, self.max_model_len, self.eos_ids)
        self.request = validator.request

        idle_pages = max(int(pages * IDLE_CACHE_SHARE), IDLE_CACHE_TOKENS // PAGE_TOKENS)
        if not config.enable_prefix_caching:
            idle_pages = self.max_model_len // PAGE_TOKENS  # A prompt waits there for its choices.
        elif config.kv_cache_tokens:
            idle_pages = pages
        cache = StateCache(runner.groups, pages, idle_pages, runner.max_outputs)
        sequences, tokens = config.batch_limits()
        budget = Budget(min(tokens, runner.max_rows), runner.max_outputs)
        self.scheduler = Scheduler(cache, budget, sequences, Throttle(runner.cost))

        self.drafter: Drafter | None = None
        if draft is not None:
            self.drafter = ModelDrafter(draft, self.vocab_size)
        elif config.speculate == "ngram":
            self.drafter = NgramDrafter()
        self.pacer: Pacer | None = Pacer()

        self._runner = runner
        self._watcher = watcher
        self._caching = config.enable_prefix_caching
        self._numbers = count()
        self._jobs: dict[EngineRequest, SequenceGroup] = {}
        self._updates: list[Update] = []
        self._nap = _NAPS[0]
        self.steps = self._last_step_tokens = self._largest_batch = 0
        self._prompt_tokens = self._generation_tokens = 0
        self._drafts = self._drafted_tokens = self._accepted_tokens = 0

    def ignore_timing(self) -> None:
        """Verify every guess and throttle no prompt, so that a schedule can be repeated."""
        self.pacer = self.scheduler.throttle = None

    def add(self, *requests: EngineRequest, caller: Caller | None = None) -> None:
        """They take turns with others as one, with any earlier ones that were given `caller`."""
        caller = caller or Caller()
        for request in requests:
            job = SequenceGroup(request, next(self._numbers), caller, self.max_model_len)
            self._jobs[request] = job
            self.scheduler.add(job)
            if not (job.generates or job.unscored):
                job.scheduled_at = time.monotonic()
                self._finish_prompt(job)

    def cancel(self, request: EngineRequest, choice: int | None = None) -> None:
        """Drop one choice or all, without a last update. One that has ended is ignored."""
        if job := self._jobs.get(request):
            for index in list(job.choices) if choice is None else [choice]:
                if index in job.choices:
                    self._remove(job.choices[index])
        self._updates = [
            update
            for update in self._updates
            if update.request is not request or choice not in (None, update.choice)
        ]

    def abort(self, message: str) -> list[Update]:
        """Fail every request."""
        for job in list(self._jobs.values()):
            self._end(job, RequestError(message, kind=ErrorKind.UNAVAILABLE))
        return self._take_updates()

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._updates)

    def stats(self) -> Stats:
        scheduler = self.scheduler
        return Stats(
            running=len(scheduler.running),
            waiting=scheduler.waiting,
            pages_used=scheduler.cache.pages_used,
            pages_total=scheduler.cache.pages,
            steps=self.steps,
            last_step_tokens=self._last_step_tokens,
            largest_batch=self._largest_batch,
            prompt_tokens=self._prompt_tokens,
            generation_tokens=self._generation_tokens,
            preemptions=scheduler.preemptions,
            prefix_cache_queries=scheduler.admitted_tokens if self._caching else 0,
            prefix_cache_hits=scheduler.cached_tokens,
            drafts=self._drafts,
            drafted_tokens=self._drafted_tokens,
            accepted_tokens=self._accepted_tokens,
        )

    def step(self) -> list[Update]:
        """Run one batch. If all that remains is waiting for masks, sleep briefly instead."""
        self._poll_constraints()
        try:
            chunks = self.scheduler.schedule()
            if chunks:
                if self.drafter:
                    add_drafts(chunks, self.drafter, self.pacer, self.scheduler)
                self._commit(chunks, self._execute(chunks))
        except BaseException:  # Such as Ctrl-C, after which a Python caller may go on.
            self.scheduler.restart()
            raise
        if chunks:
            self._nap = _NAPS[0]
        elif self._jobs and not self._updates:
            time.sleep(self._nap)
            self._nap = min(2 * self._nap, _NAPS[1])
        return self._take_updates()

    def _poll_constraints(self) -> None:
        for choice in [c for c in self.scheduler.running if c.job.request.constraint is not None]:
            job = choice.job
            if choice.mask is None and job.generates and job.choices:
                assert job.request.constraint is not None
                try:
                    if choice.constraint is None:
                        choice.constraint = job.request.constraint.fork()
                    choice.mask = choice.constraint.allowed()
                except CpuinferError as error:
                    self._end(job, error)

    def _execute(self, chunks: list[ScheduledChunk]) -> list[Token | Failure]:
        spans = [chunk.span() for chunk in chunks]
        picks = [pick for chunk in chunks for pick in chunk.picks()]
        started = time.perf_counter()
        results = self._runner.run(spans, picks)
        seconds, rows = time.perf_counter() - started, sum([len(span.tokens) for span in spans])
        if throttle := self.scheduler.throttle:
            throttle.observe([(chunk.start, chunk.end - chunk.start) for chunk in chunks], seconds)
        if self.drafter and self.pacer:
            decodes = len(chunks) if self.scheduler.scheduled_rows == len(chunks) else 0
            self.pacer.observe(decodes, rows, seconds)
        self.steps += 1
        self._last_step_tokens = rows
        self._largest_batch = max(self._largest_batch, len(chunks))
        return results

    def _commit(self, chunks: list[ScheduledChunk], results: list[Token | Failure]) -> None:
        next_row = 0
        for chunk in chunks:
            choice, job, row = chunk.choice, chunk.choice.job, next_row
            next_row += chunk.scores + chunk.draws + len(chunk.drafts)
            if not job.choices:  # Another of its choices has just failed.
                continue
            try:
                for index in range(row, row + chunk.scores):
                    job.scores.append(self._read(choice, len(job.scores), results, index))
                    job.unscored -= 1
                if not chunk.draws:
                    chunk.state.commit(chunk.end)
                if not job.prompt_counted and chunk.end >= job.prompt_length - 1:
                    self._finish_prompt(job)
                if chunk.draws:
                    self._append(chunk, results, row + chunk.scores)
            except CpuinferError as error:
                self._end(job, error)

    def _read(self, choice: Seq, position: int, results: list[Token | Failure], row: int) -> Token:
        if self._watcher:
            self._watcher(choice.job.request, choice.index, position, self._runner.logits[row])
        result = results[row]
        if isinstance(result, Failure):
            raise RequestError(result.message, kind=result.kind)
        return result

    def _finish_prompt(self, job: SequenceGroup) -> None:
        job.prompt_counted = True
        if job.request.params.prompt_logprobs is not None:
            job.prompt_logprobs = tuple(job.scores)
        self._prompt_tokens += job.prompt_length
        self.scheduler.release_followers(job)
        if not job.generates:
            self._end(job)

    def _append(self, chunk: ScheduledChunk, results: list[Token | Failure], row: int) -> None:
        """Take a token from each row, for as long as the guess that led to the row was right.

        Each token is an update of its own, so that readers see no sign of speculation.
        """
        choice, drafts = chunk.choice, chunk.drafts
        job, tokens = choice.job, choice.tokens
        if drafts:
            self._drafts += 1
            self._drafted_tokens += len(drafts)
        reason: Literal["stop", "length"] | None = None
        for ahead in range(len(drafts) + 1):
            token = self._read(choice, len(tokens) - 1, results, row + ahead)
            if token.id in job.end_ids:
                reason = "stop"
            elif len(tokens) + 1 == job.max_length:
                reason = "length"
            self._updates.append(choice.update((token,), reason))
            choice.append(token.id)
            self._generation_tokens += 1
            if choice.constraint is not None and not reason:
                choice.mask = None
                choice.constraint.advance(token.id)
            if reason or ahead == len(drafts) or drafts[ahead].history[-1] != token.id:
                break
            if choice.constraint is not None:
                # Its own constraint is asked, so that it fails on the same token without guesses.
                choice.mask = choice.constraint.allowed()
                if choice.mask is None:
                    break
            self._accepted_tokens += 1
        chunk.state.commit(len(tokens) - 1)
        if reason:
            self._remove(choice)

    def _end(self, job: SequenceGroup, cause: CpuinferError | None = None) -> None:
        """Without a cause, the job had no tokens to generate."""
        kind = cause.kind if isinstance(cause, RequestError) else ErrorKind.INVALID
        error = RequestError(str(cause), kind=kind) if cause else None
        for choice in list(job.choices.values()):
            self._updates.append(choice.update((), "error" if error else "length", error))
            self._remove(choice)

    def _remove(self, choice: Seq) -> None:
        self.scheduler.remove(choice)
        if self.drafter:
            self.drafter.forget(choice)
        if not choice.job.choices:
            del self._jobs[choice.job.request]

    def _take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates
