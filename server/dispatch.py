"""Hands jobs to the engine, and its updates to their jobs. It runs on the event loop's thread."""

import time
from collections.abc import Sequence

from cpuinfer.engine.loop import EngineLoop
from cpuinfer.engine.request import Request, Stats, Update
from cpuinfer.errors import CpuinferError
from cpuinfer.server import limits
from cpuinfer.server.errors import HttpError
from cpuinfer.server.job import Choice, Job, News
from cpuinfer.server.metrics import Metrics


class Dispatcher:
    """Updates are read as they come, not as the client reads, so a stop string always stops."""

    def __init__(self, engine_loop: EngineLoop, metrics: Metrics, capacity: int) -> None:
        self._loop = engine_loop
        self._metrics = metrics
        self._capacity = capacity
        self._open: dict[tuple[Request, int], tuple[Job, Choice]] = {}
        self._closed_because: str | None = None

    def check_health(self) -> None:
        if self._closed_because or not self._loop.alive:
            raise HttpError(503, self._closed_because or "The engine has stopped.")

    def check_room(self) -> None:
        self.check_health()
        if len(self._open) >= self._capacity:
            message = "The queue is full (--max-queued-seqs); try again later."
            raise HttpError(429, message, headers={"Retry-After": "1"})

    def submit(self, job: Job) -> None:
        self.check_room()
        job.queued_at = time.monotonic()
        try:
            self._loop.submit(prompt.request for prompt in job.prompts)
        except CpuinferError as error:
            raise HttpError(503, str(error)) from None
        for choice in job.choices:
            self._open[choice.prompt.request, choice.sample] = job, choice

    def end(self, job: Job, error: Exception | None = None, reason: str = "abort") -> None:
        """Stop what is left of a job, if anything is."""
        if not job.open_choices:
            return
        for prompt in job.prompts:
            self._loop.cancel(prompt.request)
        for choice in job.choices:
            if self._open.pop((choice.prompt.request, choice.sample), None):
                self._metrics.finished[reason].inc()
        job.end(error)

    def refuse_new(self, why: str) -> None:
        self._closed_because = why

    def end_all(self, why: str) -> None:
        self.refuse_new(why)
        for job in {job for job, _ in self._open.values()}:
            self.end(job, HttpError(503, why))

    def deliver(self, updates: Sequence[Update], stats: Stats, now: float) -> None:
        """Take what a step made at the time `now`."""
        self._metrics.record(stats)
        for update in updates:
            # A cancelled choice's updates keep coming until the engine has seen the cancellation.
            if entry := self._open.get((update.request, update.choice)):
                job, choice = entry
                if update.finish_reason == "error":
                    self.end(job, self._fault(update), "error")
                else:
                    self._read(job, choice, update, now)

    def _fault(self, update: Update) -> HttpError:
        message, request = update.error or "Generation failed.", update.request
        if not self._loop.alive:
            return HttpError(503, message)
        # Unless the model broke down, the request's own rules left no token to choose.
        restricted = request.constraint is not None or request.params.min_tokens > 0
        return HttpError(400 if restricted and "finite" not in message else 500, message)

    def _read(self, job: Job, choice: Choice, update: Update, now: float) -> None:
        metrics, prompt = self._metrics, choice.prompt
        piece, first = choice.reader.read(update), choice.first_token_at is None
        if not prompt.counted:
            prompt.counted, prompt.cached_tokens = True, update.cached_tokens
            prompt.scores = update.prompt_logprobs or ()
            metrics.prompt_tokens.inc(len(prompt.request.prompt))
        if first:
            choice.first_token_at = now
            metrics.first_token.observe(now - job.arrived_at)
        else:
            metrics.inter_token.observe(now - choice.last_token_at)
        choice.last_token_at = now
        choice.tokens += len(piece.tokens)
        metrics.generation_tokens.inc(len(piece.tokens))
        if piece.finish_reason:
            if not update.finish_reason:
                self._loop.cancel(update.request, update.choice)
            del self._open[update.request, update.choice]
            job.open_choices -= 1
            metrics.record_finish(job, choice, piece.finish_reason, update.scheduled_at)
        job.add(News(choice, piece, first))
        if job.streamed and len(job.unread) > limits.UNREAD_TOKENS and job.open_choices:
            job.unread.clear()
            message = f"The stream's reader fell {limits.UNREAD_TOKENS} tokens behind."
            self.end(job, HttpError(400, message))
