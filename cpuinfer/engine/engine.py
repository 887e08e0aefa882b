"""Runs requests on a model: each step schedules, executes and commits."""

import random
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import TYPE_CHECKING, Literal

import numpy as np

from cpuinfer.config import EngineConfig
from cpuinfer.engine.cache.pages import PagePool
from cpuinfer.engine.checks import checked_prompt
from cpuinfer.engine.choice import Choice, Job
from cpuinfer.engine.request import Constraint, Request, Stats, Update
from cpuinfer.engine.scheduler import Limits, Scheduler, Slot
from cpuinfer.engine.speculation.draft_model import ModelDrafter
from cpuinfer.engine.speculation.drafts import Drafter, add_drafts
from cpuinfer.engine.speculation.ngram import NgramDrafter
from cpuinfer.engine.speculation.pacer import Pacer
from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.model.batch import Draw, Failure, Score, Span, Token
from cpuinfer.sampling_params import SamplingParams

if TYPE_CHECKING:
    from cpuinfer.model.runner import Runner

# A pool sized from free memory is an upper bound, not a wish to fill it with old prompts. Past this
# many tokens that no sequence holds, the prefix cache gives up pages before new ones are touched.
IDLE_CACHE_TOKENS = 32768
# Seconds that a step sleeps when all its choices are waiting for masks: first, and at most.
_NAPS = (0.0002, 0.005)

# Sees (request, choice, position, logits) for every row that scores or chooses a token.
Watcher = Callable[[Request, int, int, np.ndarray], None]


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
        watcher: Watcher | None = None,
    ) -> None:
        pages = runner.pages if pages is None else min(pages, runner.pages)
        self.max_model_len = min(runner.context_length, pages * PAGE_TOKENS)
        self.vocab_size = runner.spec.vocab_size
        self.eos_ids = frozenset(token for token in eos_ids if 0 <= token < self.vocab_size)

        idle_limit = pages if config.kv_cache_tokens else IDLE_CACHE_TOKENS // PAGE_TOKENS
        pool = PagePool(pages, idle_limit if config.enable_prefix_caching else 0)
        tokens = min(config.max_num_batched_tokens, runner.max_rows)
        limits = Limits(tokens, runner.max_outputs, config.max_num_seqs)
        self.scheduler = Scheduler(pool, limits, config.enable_prefix_caching)

        # Checks may put in a drafter of their own, or no pacer, so that every guess is verified.
        self.drafter: Drafter | None = None
        if draft is not None:
            self.drafter = ModelDrafter(draft, self.vocab_size)
        elif config.speculate == "ngram":
            self.drafter = NgramDrafter()
        self.pacer: Pacer | None = Pacer()

        self._runner = runner
        self._watcher = watcher
        self._seeds = random.Random(config.seed)
        self._numbers = count()
        self._jobs: dict[Request, Job] = {}
        self._updates: list[Update] = []
        self._nap = _NAPS[0]
        self._steps = self._last_step_tokens = self._largest_batch = 0
        self._prompt_tokens = self._generation_tokens = 0
        self._drafts = self._drafted_tokens = self._accepted_tokens = 0

    def request(
        self,
        prompt: Iterable[int],
        params: SamplingParams,
        *,
        cache_salt: str | None = None,
        constraint: Constraint | None = None,
    ) -> Request:
        """Check a request against the model, and draw its seed if it has none."""
        tokens = checked_prompt(prompt, params, cache_salt, self.vocab_size, self.max_model_len)
        # 53 bits pass unharmed through clients that hold every JSON number as a double.
        seed = self._seeds.getrandbits(53) if params.seed is None else params.seed
        return Request(tokens, params, seed, cache_salt, constraint)

    def add(self, request: Request) -> None:
        job = Job(request, next(self._numbers), self.eos_ids, self.max_model_len)
        self._jobs[request] = job
        self.scheduler.add(job)
        if not (job.generates or job.unscored):
            job.scheduled_at = time.monotonic()
            self._finish_prompt(job)

    def cancel(self, request: Request, choice: int | None = None) -> None:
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
            self._end(job, "error", message)
        return self._take_updates()

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._updates)

    def stats(self) -> Stats:
        scheduler = self.scheduler
        return Stats(
            running=len(scheduler.running),
            waiting=scheduler.waiting,
            pages_used=len(scheduler.pool.holders),
            pages_total=scheduler.pool.size,
            steps=self._steps,
            last_step_tokens=self._last_step_tokens,
            largest_batch=self._largest_batch,
            prompt_tokens=self._prompt_tokens,
            generation_tokens=self._generation_tokens,
            preemptions=scheduler.preemptions,
            prefix_cache_queries=scheduler.cache_queries,
            prefix_cache_hits=scheduler.cache_hits,
            drafts=self._drafts,
            drafted_tokens=self._drafted_tokens,
            accepted_tokens=self._accepted_tokens,
        )

    def step(self) -> list[Update]:
        """Run one batch. If all that remains is waiting for masks, sleep briefly instead."""
        self._poll_constraints()
        try:
            slots = self.scheduler.schedule()
            if slots:
                if self.drafter:
                    add_drafts(slots, self.drafter, self.pacer, self.scheduler)
                self._commit(slots, self._execute(slots))
        except BaseException:  # Such as Ctrl-C, after which a Python caller may go on.
            self.scheduler.restart()
            raise
        if slots:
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
                    self._end(job, "error", str(error))

    def _execute(self, slots: list[Slot]) -> list[Token | Failure]:
        spans: list[Span] = []
        picks: list[Draw | Score] = []
        rows = 0
        for choice, end, scores, draws, drafts in slots:
            tokens, start = choice.tokens, choice.computed
            inputs = drafts[-1].history[start:] if drafts else tokens[start:end]
            spans.append(Span(inputs, start, [choice.pages], scores + draws + len(drafts)))
            rows += len(inputs)
            if scores:
                job = choice.job
                first, alternatives = len(job.scores) + 1, job.request.params.prompt_logprobs or 0
                picks += [Score(token, alternatives) for token in tokens[first : first + scores]]
            if draws:
                picks.append(choice.draw(tokens, choice.mask))
                picks += drafts
        started = time.perf_counter()
        results = self._runner.run(spans, picks)
        if self.drafter and self.pacer:
            decodes = len(slots) if self.scheduler.scheduled_rows == len(slots) else 0
            self.pacer.observe(decodes, rows, time.perf_counter() - started)
        self._steps += 1
        self._last_step_tokens = rows
        self._largest_batch = max(self._largest_batch, len(slots))
        return results

    def _commit(self, slots: list[Slot], results: list[Token | Failure]) -> None:
        next_row = 0
        for choice, end, scores, draws, drafts in slots:
            job, row = choice.job, next_row
            next_row += scores + draws + len(drafts)
            if not job.choices:  # Another of its choices has just failed.
                continue
            choice.computed = end
            try:
                for index in range(row, row + scores):
                    job.scores.append(self._read(choice, len(job.scores), results, index))
                    job.unscored -= 1
                if not job.prompt_counted and end >= job.prompt_length - 1:
                    self._finish_prompt(job)
                if draws:
                    self._append(choice, drafts, results, row + scores)
            except CpuinferError as error:
                self._end(job, "error", str(error))

    def _read(
        self, choice: Choice, position: int, results: list[Token | Failure], row: int
    ) -> Token:
        if self._watcher:
            self._watcher(choice.job.request, choice.index, position, self._runner.logits[row])
        result = results[row]
        if isinstance(result, Failure):
            raise CpuinferError(result.message)
        return result

    def _finish_prompt(self, job: Job) -> None:
        job.prompt_counted = True
        self._prompt_tokens += job.prompt_length
        self.scheduler.release_followers(job)
        if not job.generates:
            self._end(job, "length")

    def _append(
        self, choice: Choice, drafts: Sequence[Draw], results: list[Token | Failure], row: int
    ) -> None:
        """Take a token from each row, for as long as the guess that led to the row was right.

        Each token is an update of its own, so that readers see no sign of speculation.
        """
        job, tokens = choice.job, choice.tokens
        if drafts:
            self._drafts += 1
            self._drafted_tokens += len(drafts)
        for ahead in range(len(drafts) + 1):
            token = self._read(choice, len(tokens) - 1, results, row + ahead)
            reason: Literal["stop", "length"] | None = None
            if token.id in job.end_ids:
                reason = "stop"
            elif len(tokens) + 1 == job.max_length:
                reason = "length"
            self._report(choice, (token,), reason)
            tokens.append(token.id)
            self._generation_tokens += 1
            if reason:
                self._remove(choice)
                return
            if choice.constraint is not None:
                choice.mask = None
                choice.constraint.advance(token.id)
            if ahead == len(drafts) or drafts[ahead].history[-1] != token.id:
                return
            choice.computed += 1
            self._accepted_tokens += 1

    def _report(
        self,
        choice: Choice,
        tokens: Sequence[Token],
        reason: Literal["stop", "length", "error"] | None,
        error: str | None = None,
    ) -> None:
        """Queue an update; `tokens` are not yet among the choice's."""
        job = choice.job
        scored = job.request.params.prompt_logprobs is not None and error is None
        first = len(choice.tokens) <= job.prompt_length
        stopped = reason == "stop" and tokens[-1].id in job.stop_ids
        self._updates.append(
            Update(
                job.request,
                choice.index,
                tuple(tokens),
                tuple(job.scores) if scored and first else None,
                reason,
                tokens[-1].id if stopped else None,
                error,
                job.cached_tokens,
                job.scheduled_at or time.monotonic(),
            )
        )

    def _end(self, job: Job, reason: Literal["length", "error"], error: str | None = None) -> None:
        for choice in list(job.choices.values()):
            self._report(choice, (), reason, error)
            self._remove(choice)

    def _remove(self, choice: Choice) -> None:
        self.scheduler.remove(choice)
        if self.drafter:
            self.drafter.forget(choice)
        if not choice.job.choices:
            del self._jobs[choice.job.request]

    def _take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates
