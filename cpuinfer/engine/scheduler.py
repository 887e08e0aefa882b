"""Decides which tokens each step computes. It handles integers only."""

import math
import time
from bisect import insort
from dataclasses import dataclass, replace

from cpuinfer.engine.cache.states import State, StateCache
from cpuinfer.engine.queue import Queue
from cpuinfer.engine.sequence import ScheduledChunk, Seq, SequenceGroup
from cpuinfer.engine.throttle import Throttle

_OVERTAKING_RATIO = 4
_OVERTAKING_DEPTH = 64  # How far into the queue a step looks for short prompts.


@dataclass(slots=True)
class Budget:
    """What a step may still take."""

    tokens: int
    outputs: int
    cost: float = math.inf  # Of chunks of prompts.

    @property
    def spent(self) -> bool:
        return min(self.tokens, self.outputs, self.cost) <= 0


class Scheduler:
    """One budget a step: decodes first, then prompts in chunks.

    Every request ends. A party with nothing running gets to the head of the queue, and its choice
    then has rank 0. Such a choice loses its state only to an older one, and the pools hold any one
    sequence. No more choices run than a step has tokens and outputs, so every decode is in every
    step, and none starts while a prompt that runs goes without. Short prompts overtake only while a
    far longer one is running, and those that follow it in that role are shorter each time.
    """

    def __init__(
        self, cache: StateCache, budget: Budget, sequences: int, throttle: Throttle | None
    ) -> None:
        self.cache = cache
        self.throttle = throttle
        self.queue = Queue()
        self.running: list[Seq] = []  # The last is the first to be preempted.
        self.waiting = 0  # Choices in the queue, and followers.
        self.preemptions = 0
        self.admitted_tokens = self.cached_tokens = 0  # Of prompts, when they first ran.
        self._budget = self._left = budget
        self._table_indices = min(budget.tokens, budget.outputs, sequences)
        self._chunks: list[ScheduledChunk] = []

    def add(self, job: SequenceGroup) -> None:
        first, *others = job.choices.values()
        job.followers = {choice.index: choice for choice in others}
        self.waiting += len(job.choices)
        self.queue.push(first)

    def release_followers(self, job: SequenceGroup) -> None:
        for follower in job.followers.values():
            self.queue.push(follower)
        job.followers = {}

    def remove(self, choice: Seq) -> None:
        """End a choice at any stage. If others were following it, one of them takes over."""
        job = choice.job
        del job.choices[choice.index]
        follows = job.followers.pop(choice.index, None)
        if choice.state:
            self._stop(choice, served=True).release()
        else:
            self.waiting -= 1
            if not follows:
                self.queue.remove(choice)
        if job.followers and not follows:
            self.queue.push(job.followers.popitem()[1])

    def restart(self) -> None:
        """Forget all state, after a step that may not have stored what it promised."""
        self.cache.clear()
        for choice in list(self.running):
            self._requeue(choice)

    def schedule(self) -> list[ScheduledChunk]:
        self._make_way()
        self._left, self._chunks = Budget(self._budget.tokens, self._budget.outputs), []
        preemptions = self.preemptions
        prompts, streams = [], []
        # Preemption shortens the list from its end, so it never takes a choice that has a portion.
        for choice in self.running:
            if not (state := self._reserve(choice)):
                break
            if len(choice.tokens) > state.computed + 1:
                prompts.append(choice)
                continue
            streams.append(state.computed)
            if choice.may_draw:  # One row, which scores nothing.
                end = state.grow(state.computed + 1)
                self._chunks.append(ScheduledChunk(choice, state, end - 1, end, 0, True))
        self._left.tokens -= len(self._chunks)
        self._left.outputs -= len(self._chunks)
        admitting = preemptions == self.preemptions
        if self.throttle and (prompts or self.waiting) and self._is_shared():
            self._left.cost = self.throttle.allowance(streams, bool(self._chunks))
        if prompts and self._outlasts_step(prompts[0]):
            prompts = self._overtake(prompts, admitting)
        for choice in prompts:
            self._chunk(choice)
        while admitting and (heads := self.queue.heads(1)) and self._admit(heads[0]):
            self._chunk(heads[0])
        return self._chunks

    @property
    def scheduled_rows(self) -> int:
        return self._budget.tokens - self._left.tokens

    @property
    def spare_rows(self) -> int:
        """What the last schedule left for drafts."""
        return min(self._left.tokens, self._left.outputs)

    def _make_way(self) -> None:
        """Free room for the head of the queue, at the cost of parties that have more running."""
        for head in self.queue.heads(1):
            while self.running:
                last = max(self.running, key=lambda choice: (choice.job.caller.running, choice))
                if last.job.caller.running < head.job.caller.running + 2 or self._match(head):
                    break
                self._preempt(last)

    def _is_shared(self) -> bool:
        return len({choice.job.caller for choice in [*self.running, *self.queue.heads(2)]}) > 1

    def _outlasts_step(self, choice: Seq) -> bool:
        cost = self.throttle.cost(choice.computed, choice.remaining) if self.throttle else 0
        return choice.remaining > self._left.tokens or cost > self._left.cost

    def _overtake(self, prompts: list[Seq], admitting: bool) -> list[Seq]:
        """Give up to half the budget to prompts much shorter than the first; return the others."""
        longest, whole = prompts[0].remaining // _OVERTAKING_RATIO, self._left
        half = Budget(whole.tokens // 2, whole.outputs // 2, whole.cost / 2)
        left = self._left = replace(half)
        others = [c for c in prompts if not (c.remaining <= longest and self._chunk(c))]
        for choice in self.queue.heads(_OVERTAKING_DEPTH) if admitting else ():
            if choice.remaining <= longest and self._admit(choice):
                self._chunk(choice)
        left.tokens += whole.tokens - half.tokens
        left.outputs += whole.outputs - half.outputs
        left.cost += half.cost
        return others

    def _chunk(self, choice: Seq) -> bool:
        """Give a choice as much of what it has not computed as the budget allows, if any."""
        left, start, throttle = self._left, choice.computed, self.throttle
        end = len(choice.tokens) - (not choice.may_draw)
        end = min(end, start + left.tokens, choice.first_output + left.outputs)
        if end <= start or left.cost <= 0:
            return False
        if throttle and left.cost < math.inf:
            cost = throttle.cost(start, end - start)
            if cost > left.cost:
                end = start + throttle.tokens_within(left.cost, start, end - start)
            left.cost = max(left.cost - cost, 0)
        self._give(choice, end)
        return True

    def _give(self, choice: Seq, end: int) -> None:
        assert choice.state
        start, end = choice.state.computed, choice.state.grow(end)
        outputs, draws = max(end - choice.first_output, 0), end == len(choice.tokens)
        self._left.tokens -= end - start
        self._left.outputs -= outputs
        self._chunks.append(
            ScheduledChunk(choice, choice.state, start, end, outputs - draws, draws)
        )

    def _reserve(self, choice: Seq) -> State | None:
        """Room for one more token, preempting the last choices; None if that includes this one."""
        while choice.state and not choice.state.reserve():
            self._preempt(self.running[-1])
        return choice.state

    def _match(self, choice: Seq) -> State | None:
        if len(self.running) >= self._table_indices:
            return None
        chain = choice.open()
        # A position whose logits are wanted must be computed, cached or not.
        return self.cache.match(chain, choice.first_output, len(self.running))

    def _admit(self, choice: Seq) -> bool:
        """Start a choice of the queue, if there is room."""
        if self._left.spent or not (state := self._match(choice)):
            return False
        job = choice.job
        state.start()
        self.queue.remove(choice)
        self.waiting -= 1
        choice.state, choice.rank = state, job.caller.running
        self.queue.count_running(job.caller, 1)
        insort(self.running, choice)
        if job.scheduled_at is None:
            job.scheduled_at, job.cached_tokens = time.monotonic(), state.computed
            self.admitted_tokens += job.prompt_length
            self.cached_tokens += state.computed
        return True

    def _stop(self, choice: Seq, served: bool = False) -> State:
        state, choice.state, choice.rank = choice.state, None, 0
        assert state
        self.running.remove(choice)
        self.queue.count_running(choice.job.caller, -1, served)
        return state

    def _requeue(self, choice: Seq) -> State:
        state = self._stop(choice)
        self.queue.push(choice)
        self.waiting += 1
        return state

    def _preempt(self, choice: Seq) -> None:
        self._requeue(choice).release()
        self.preemptions += 1
