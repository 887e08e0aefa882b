"""Runs requests on a model: each step schedules, executes and commits."""

import math
import time
from collections.abc import Callable, Iterable
from itertools import count
from typing import Literal

import numpy as np

from cpuinfer.config import EngineConfig
from cpuinfer.engine.cache.disk import DiskCache, DiskStore
from cpuinfer.engine.cache.states import StateCache
from cpuinfer.engine.request import EngineRequest, Stats, Update
from cpuinfer.engine.scheduler import Budget, Scheduler
from cpuinfer.engine.sequence import Caller, ScheduledChunk, Seq, SequenceGroup
from cpuinfer.engine.speculation.draft_model import ModelDrafter
from cpuinfer.engine.speculation.drafts import Drafter, add_drafts
from cpuinfer.engine.speculation.head import HeadDrafter
from cpuinfer.engine.speculation.ngram import NgramDrafter
from cpuinfer.engine.speculation.pacer import Pacer
from cpuinfer.engine.throttle import Throttle
from cpuinfer.engine.tower import TowerQueue
from cpuinfer.engine.validator import RequestValidator
from cpuinfer.errors import ENGINE_STOPPED, CpuinferError, ErrorKind, RequestError
from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.model.run.batch import Failure, Span, Token
from cpuinfer.model.run.images import image_inputs, is_leading
from cpuinfer.model.run.lane import Inputs
from cpuinfer.model.run.runner import Runner
from cpuinfer.model.weights.adapter import Adapter

# A pool sized from free memory is an upper bound, not a wish to fill it with old prompts. What no
# sequence holds may take up this share of it, or this many tokens if that is more.
IDLE_CACHE_SHARE = 0.25
IDLE_CACHE_TOKENS = 160 * 1024
# Seconds that a step sleeps when all its sequences are waiting for masks: first, and at most.
_SLEEP_SECONDS = (0.0002, 0.005)

# After a step, the vision tower works for as long as the step took, but at least this long.
_LEAST_TOWER_SECONDS = 0.02
_TOWER_SECONDS = 0.1  # Its turn while no step runs.

# Sees (request, choice, position, logits) for every row that scores or chooses a token.
LogitsObserver = Callable[[EngineRequest, int, int, np.ndarray], None]


class Engine:
    """Continuous batching. Other threads may call only `request` and `prompt_progress`.

    Engines may use one runner in turn, but each takes the runner's pages for its own: an engine is
    spent once another has stepped. `draft` is the runner of `config.draft_model`, and
    `adapter` is that of the requests that name none.
    """

    def __init__(
        self,
        runner: Runner,
        config: EngineConfig,
        eos_ids: Iterable[int],
        *,
        pages: int | None = None,
        draft: Runner | None = None,
        tower: Runner | None = None,
        adapter: Adapter | None = None,
        disk_store: DiskStore | None = None,
        logits_observer: LogitsObserver | None = None,
    ) -> None:
        pages = runner.pages if pages is None else min(pages, runner.pages)
        self.max_model_len = min(runner.context_length, pages * PAGE_TOKENS)
        self.vocab_size = runner.spec.vocab_size
        self.eos_ids = frozenset(token for token in eos_ids if 0 <= token < self.vocab_size)

        validator = RequestValidator(
            config, self.vocab_size, self.max_model_len, self.eos_ids, runner.images, adapter
        )
        self.request = validator.request

        idle_pages = max(int(pages * IDLE_CACHE_SHARE), IDLE_CACHE_TOKENS // PAGE_TOKENS)
        if not config.enable_prefix_caching:
            idle_pages = self.max_model_len // PAGE_TOKENS  # A prompt waits there for followers.
        elif config.kv_cache_tokens:
            idle_pages = pages
        cache = StateCache(runner.groups, pages, idle_pages, runner.max_outputs)
        sequences, tokens = config.batch_limits()
        budget = Budget(min(tokens, runner.max_rows), runner.max_outputs)
        self.scheduler = Scheduler(cache, budget, sequences, Throttle(runner.cost))

        self._disk = self.scheduler.disk = disk_store and DiskCache(disk_store, runner, cache)
        self._tower = self.scheduler.tower = TowerQueue(tower, budget.tokens) if tower else None
        self.drafter: Drafter | None = None
        if draft is not None:
            self.drafter = ModelDrafter(draft, self.vocab_size)
        elif runner.head and (config.speculate == "auto" or config.draft_model):
            self.drafter = HeadDrafter(runner)
        elif config.speculate != "off":
            self.drafter = NgramDrafter()
        self.pacer: Pacer | None = Pacer()

        self._runner = runner
        self._logits_observer = logits_observer
        self._caching = config.enable_prefix_caching
        self._numbers = count()
        self._groups: dict[EngineRequest, SequenceGroup] = {}
        self._updates: list[Update] = []
        self._sleep_seconds = _SLEEP_SECONDS[0]
        self.steps = self._last_step_tokens = self._largest_batch = 0
        self._prompt_tokens = self._generation_tokens = 0
        self._drafts = self._drafted_tokens = self._accepted_tokens = 0

    def ignore_timing(self) -> None:
        """Verify every draft token and throttle no prompt, so that a schedule can be repeated."""
        self.pacer = self.scheduler.throttle = None

    def add(self, *requests: EngineRequest, caller: Caller | None = None) -> None:
        """Queue requests. They share one turn with any earlier ones of the same `caller`."""
        caller = caller or Caller()
        for request in requests:
            group = SequenceGroup(request, next(self._numbers), caller, self.max_model_len)
            self._groups[request] = group
            self.scheduler.add(group)
            if not (group.generates or group.unscored):
                group.scheduled_at = time.monotonic()
                self._finish_prompt(group)

    def cancel(self, request: EngineRequest, choice: int | None = None) -> None:
        """Drop one choice or all, without a last update. One that has ended is ignored."""
        if group := self._groups.get(request):
            for index in list(group.seqs) if choice is None else [choice]:
                if index in group.seqs:
                    self._remove(group.seqs[index])
        self._updates = [
            update
            for update in self._updates
            if update.request is not request or choice not in (None, update.choice)
        ]

    def abort(self, message: str) -> list[Update]:
        """Fail every request."""
        for group in list(self._groups.values()):
            self._end(group, RequestError(message, kind=ErrorKind.UNAVAILABLE))
        return self._take_updates()

    def reset_prefix_cache(self) -> None:
        """Forget what is cached in memory. Running sequences compute their state again."""
        self.scheduler.restart()
        if self._tower:
            self._tower.clear()

    def close(self) -> None:
        """Save what the disk's cache has yet to get, the state of unfinished requests included."""
        if self._disk:
            self._disk.stop_threads()
            self.abort(ENGINE_STOPPED)
            while self._disk.busy:
                self._disk.work(0, 0)

    @property
    def busy(self) -> bool:
        aside = (self._disk and self._disk.busy) or (self._tower and self._tower.busy)
        return bool(self._groups or self._updates or aside)

    def prompt_progress(self, request: EngineRequest) -> tuple[int, int]:
        """Count a running request's prompt tokens that are done, and the cached among them."""
        group = self._groups.get(request)
        return (group.counted_tokens, group.cached_tokens) if group else (0, 0)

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
            tower_passes=self._tower.passes if self._tower else 0,
        )

    def step(self) -> list[Update]:
        """Run one batch. If all that remains is waiting for masks, sleep briefly instead."""
        started = time.perf_counter()
        self._poll_constraints()
        try:
            chunks = self.scheduler.schedule()
            if chunks:
                if self.drafter or any(chunk.seq.cursor for chunk in chunks):
                    add_drafts(chunks, self.drafter, self.pacer, self.scheduler)
                self._commit(chunks, self._execute(chunks))
                if isinstance(self.drafter, HeadDrafter):
                    self.drafter.read_step(chunks)
            worked = self._work_aside(time.perf_counter() - started if chunks else 0)
        except BaseException:  # Such as Ctrl-C, after which a Python caller may go on.
            self.scheduler.restart()
            raise
        if chunks or worked:
            self._sleep_seconds = _SLEEP_SECONDS[0]
        elif self._groups and not self._updates:
            time.sleep(self._sleep_seconds)
            self._sleep_seconds = min(2 * self._sleep_seconds, _SLEEP_SECONDS[1])
        return self._take_updates()

    def _work_aside(self, step_seconds: float) -> bool:
        """Give the tower and the disk their turns, and say whether either had work."""
        running, worked = self.scheduler.running, False
        if self._tower:
            timed = self.pacer is not None
            seconds = max(step_seconds, _LEAST_TOWER_SECONDS) if step_seconds else _TOWER_SECONDS
            alone = not (timed and step_seconds)
            worked = self._tower.work(running, seconds if timed else math.inf, alone)
        if self._disk and self._disk.busy:
            self._disk.work(step_seconds, len(running))
            worked = True
        return worked

    def _poll_constraints(self) -> None:
        for seq in [s for s in self.scheduler.running if s.group.request.constraint is not None]:
            group = seq.group
            if seq.mask is None and group.generates and group.seqs:
                assert group.request.constraint is not None
                try:
                    if seq.constraint is None:
                        seq.constraint = group.request.constraint.fork()
                    seq.mask = seq.constraint.allowed()
                except CpuinferError as error:
                    self._end(group, error)

    def _execute(self, chunks: list[ScheduledChunk]) -> list[Token | Failure]:
        spans = [chunk.span() for chunk in chunks]
        picks = [pick for chunk in chunks for pick in chunk.picks()]
        inputs = self._inputs(chunks, spans)
        started = time.perf_counter()
        results = self._runner.run(spans, picks, inputs)
        seconds = time.perf_counter() - started
        rows = sum([len(span.tokens) for span in spans])
        if throttle := self.scheduler.throttle:
            throttle.observe([(chunk.start, chunk.end - chunk.start) for chunk in chunks], seconds)
        if self.pacer:
            decodes = len(chunks) if self.scheduler.scheduled_rows == len(chunks) else 0
            self.pacer.observe(decodes, rows, seconds)
        self.steps += 1
        self._last_step_tokens = rows
        self._largest_batch = max(self._largest_batch, len(chunks))
        return results

    def _inputs(self, chunks: list[ScheduledChunk], spans: list[Span]) -> Inputs:
        inputs = {}
        if self._tower and self._runner.images:
            images = [self._tower.take(chunk.seq, chunk.end) for chunk in chunks]
            if any(images):
                inputs = image_inputs(self._runner.images, spans, images)
                text = [i for i, span in enumerate(spans) if not is_leading(span, images[i])]
                chunks, spans = [chunks[i] for i in text], [spans[i] for i in text]
        if self._runner.adapters:
            adapters = [chunk.seq.group.request.adapter for chunk in chunks]
            inputs |= self._runner.adapters.inputs(spans, adapters)
        return inputs

    def _commit(self, chunks: list[ScheduledChunk], results: list[Token | Failure]) -> None:
        next_row = 0
        for chunk in chunks:
            seq, group = chunk.seq, chunk.seq.group
            row = next_row
            next_row += chunk.outputs
            if not group.seqs:  # Another of its sequences has just failed.
                continue
            try:
                for index in range(row, row + chunk.scores):
                    group.scores.append(self._read(seq, len(group.scores), results, index))
                    group.unscored -= 1
                if not chunk.draws:
                    chunk.state.commit(chunk.end)
                if not group.prompt_done:
                    if chunk.end >= group.prompt_length - 1:
                        self._finish_prompt(group)
                    else:
                        self._count_prompt(group, chunk.end)
                if self._disk:
                    self._disk.passed(seq.open(), chunk.start, chunk.end)
                if chunk.draws:
                    self._append(chunk, results, row + chunk.scores)
            except CpuinferError as error:
                self._end(group, error)

    def _read(self, seq: Seq, position: int, results: list[Token | Failure], row: int) -> Token:
        if self._logits_observer:
            self._logits_observer(seq.group.request, seq.index, position, self._runner.logits[row])
        result = results[row]
        if isinstance(result, Failure):
            raise RequestError(result.message, kind=result.kind)
        return result

    def _count_prompt(self, group: SequenceGroup, end: int) -> None:
        """Count the prompt's tokens up to `end` once each, be they cached or recomputed."""
        if end > group.counted_tokens:
            self._prompt_tokens += end - group.counted_tokens
            group.counted_tokens = end

    def _finish_prompt(self, group: SequenceGroup) -> None:
        group.prompt_done = True
        if group.request.params.prompt_logprobs is not None:
            group.prompt_logprobs = tuple(group.scores)
        self._count_prompt(group, group.prompt_length)
        self.scheduler.release_followers(group)
        if not group.generates:
            self._end(group)

    def _append(self, chunk: ScheduledChunk, results: list[Token | Failure], row: int) -> None:
        """Take a token from each row, for as long as the draft token before the row was right.

        Each token is an update of its own, so that readers see no sign of speculation.
        """
        seq, drafts = chunk.seq, chunk.drafts
        group, tokens = seq.group, seq.tokens
        if drafts:
            self._drafts += 1
            self._drafted_tokens += len(drafts)
        reason: Literal["stop", "length"] | None = None
        for ahead in range(len(drafts) + 1):
            token = self._read(seq, len(tokens) - 1, results, row + ahead)
            if token.id in group.end_ids:
                reason = "stop"
            elif len(tokens) + 1 == group.max_length:
                reason = "length"
            self._updates.append(seq.update((token,), reason))
            seq.append(token.id)
            self._generation_tokens += 1
            if seq.constraint is not None and not reason:
                seq.mask = None
                seq.constraint.advance(token.id)
            if reason or ahead == len(drafts) or drafts[ahead].history[-1] != token.id:
                break
            if seq.constraint is not None:
                # Its own constraint is asked, so that it fails on the same token without drafts.
                seq.mask = seq.constraint.allowed()
                if seq.mask is None:
                    break
            self._accepted_tokens += 1
        chunk.state.commit(len(tokens) - 1)
        if reason:
            self._remove(seq)

    def _end(self, group: SequenceGroup, cause: CpuinferError | None = None) -> None:
        """End all of a group's sequences. Without a cause, it had no tokens to generate."""
        kind = cause.kind if isinstance(cause, RequestError) else ErrorKind.INVALID
        error = RequestError(str(cause), kind=kind) if cause else None
        for seq in list(group.seqs.values()):
            self._updates.append(seq.update((), "error" if error else "length", error))
            self._remove(seq)

    def _remove(self, seq: Seq) -> None:
        if self._disk and seq.state:
            self._disk.save(seq.open(), seq.computed // PAGE_TOKENS)
        self.scheduler.remove(seq)
        if self.drafter:
            self.drafter.forget(seq)
        if not seq.group.seqs:
            del self._groups[seq.group.request]

    def _take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates
