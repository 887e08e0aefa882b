"""Decides which tokens each step computes. It handles integers only."""

import math
import time
from bisect import insort
from dataclasses import dataclass, replace

from cpuinfer.engine.cache.disk import DiskCache, Fetch
from cpuinfer.engine.cache.states import State, StateCache
from cpuinfer.engine.queue import Queue
from cpuinfer.engine.sequence import ScheduledChunk, Seq, SequenceGroup
from cpuinfer.engine.throttle import Throttle
from cpuinfer.engine.tower import TowerQueue

_MOST_FETCHES = 8  # Prompts that are read from disk at once.
_OVERTAKING_RATIO = 4
_OVERTAKING_DEPTH = 64  # How far into the queue a step looks for short prompts.


@dataclass(slots=True)
class Budget:
    """The tokens, rows of logits and cost that a step may still take."""

    tokens: int
    outputs: int
    cost: float = math.inf  # Of chunks of prompts.

    @property
    def spent(self) -> bool:
        return min(self.tokens, self.outputs, self.cost) <= 0


class Scheduler:
    """Fills one token budget a step: decodes first, then prompts in chunks.

    Every request ends. A caller with nothing running gets to the head of the queue, and its
    sequence then has priority 0. Such a sequence loses its state only to an older one, and the
    pools hold any one sequence. No more sequences run than a step has tokens and outputs, so every
    decode is in every step, and none starts while a prompt that runs goes without. Short prompts
    overtake only while a far longer one is running, and those that follow it in that role are
    shorter each time.
    """

    def __init__(
        self, cache: StateCache, budget: Budget, sequences: int, throttle: Throttle | None
    ) -> None:
        self.cache = cache
        self.throttle = throttle
        self.disk: DiskCache | None = None
        self.tower: TowerQueue | None = None
        self.fetching: dict[Seq, Fetch] = {}  # They wait for the disk, outside the queue.
        self.queue = Queue()
        self.running: list[Seq] = []  # The last is the first to be preempted.
        self.waiting = 0  # Sequences in the queue, and followers.
        self.preemptions = 0
        self.admitted_tokens = self.cached_tokens = 0  # Of prompts, when they first ran.
        self._budget = self._left = budget
        self._max_running = min(budget.tokens, budget.outputs, sequences)
        self._chunks: list[ScheduledChunk] = []

    def add(self, group: SequenceGroup) -> None:
        first, *others = group.seqs.values()
        group.followers = {seq.index: seq for seq in others}
        self.waiting += len(group.seqs)
        self.queue.push(first)

    def release_followers(self, group: SequenceGroup) -> None:
        for follower in group.followers.values():
            self.queue.push(follower)
        group.followers = {}

    def remove(self, seq: Seq) -> None:
        """End a sequence at any stage. If others were following it, one of them takes over."""
        group = seq.group
        del group.seqs[seq.index]
        follows = group.followers.pop(seq.index, None)
        if seq.state:
            self._stop(seq, served=True).release()
        else:
            self.waiting -= 1
            if fetch := self.fetching.pop(seq, None):
                fetch.cancel()
            elif not follows:
                self.queue.remove(seq)
        if group.followers and not follows:
            self.queue.push(group.followers.popitem()[1])

    def restart(self) -> None:
        """Forget all state, after a step that may not have stored what it promised."""
        self.cache.clear()
        for seq in list(self.running):
            self._requeue(seq)

    def schedule(self) -> list[ScheduledChunk]:
        for seq in [seq for seq, fetch in self.fetching.items() if fetch.done]:
            del self.fetching[seq]
            self.queue.push(seq)
        self._preempt_for_fairness()
        self._left = Budget(self._budget.tokens, self._budget.outputs)
        self._chunks = []
        preemptions = self.preemptions
        prompts, streams = [], []
        # Preemption shortens the list from its end, so it never takes a sequence that has a chunk.
        for seq in self.running:
            state = self._reserve(seq)
            if not state:
                break
            if len(seq.tokens) > state.computed + 1:
                prompts.append(seq)
                continue
            streams.append(state.computed)
            if seq.may_draw:  # One row, which scores nothing.
                end = state.grow(state.computed + 1)
                self._chunks.append(ScheduledChunk(seq, state, end - 1, end, 0, True))
        self._left.tokens -= len(self._chunks)
        self._left.outputs -= len(self._chunks)
        admitting = preemptions == self.preemptions
        if self.throttle and (prompts or self.waiting) and self._is_shared():
            self._left.cost = self.throttle.allowance(streams, bool(self._chunks))
        if prompts and self._outlasts_step(prompts[0]):
            prompts = self._overtake(prompts, admitting)
        for seq in prompts:
            self._schedule_prefill(seq)
        while admitting:
            heads = self.queue.heads(1)
            if heads and self._admit(heads[0]):
                self._schedule_prefill(heads[0])
            elif not (heads and heads[0] in self.fetching):
                break
        return self._chunks

    @property
    def scheduled_rows(self) -> int:
        return self._budget.tokens - self._left.tokens

    @property
    def spare_rows(self) -> int:
        """The rows that the last schedule left for drafts."""
        return min(self._left.tokens, self._left.outputs)

    def _preempt_for_fairness(self) -> None:
        """Free room for the head of the queue, at the cost of callers that have more running."""
        for head in self.queue.heads(1):
            while self.running:
                last = max(self.running, key=lambda seq: (seq.group.caller.running, seq))
                if last.group.caller.running < head.group.caller.running + 2 or self._match(head):
                    break
                self._preempt(last)

    def _is_shared(self) -> bool:
        return len({seq.group.caller for seq in [*self.running, *self.queue.heads(2)]}) > 1

    def _outlasts_step(self, seq: Seq) -> bool:
        cost = self.throttle.cost(seq.computed, seq.remaining) if self.throttle else 0
        return seq.remaining > self._left.tokens or cost > self._left.cost

    def _overtake(self, prompts: list[Seq], admitting: bool) -> list[Seq]:
        """Give up to half the budget to prompts much shorter than the first; return the others."""
        longest = prompts[0].remaining // _OVERTAKING_RATIO
        whole = self._left
        half = Budget(whole.tokens // 2, whole.outputs // 2, whole.cost / 2)
        left = self._left = replace(half)
        others = []
        for seq in prompts:
            if seq.remaining > longest or not self._schedule_prefill(seq):
                others.append(seq)
        for seq in self.queue.heads(_OVERTAKING_DEPTH) if admitting else ():
            if seq.remaining <= longest and self._admit(seq):
                self._schedule_prefill(seq)
        left.tokens += whole.tokens - half.tokens
        left.outputs += whole.outputs - half.outputs
        left.cost += half.cost
        return others

    def _schedule_prefill(self, seq: Seq) -> bool:
        """Give a sequence as much of what it has not computed as the budget allows, if any."""
        left, throttle = self._left, self.throttle
        start = seq.computed
        end = len(seq.tokens) if seq.may_draw else len(seq.tokens) - 1
        end = min(end, start + left.tokens, seq.first_output + left.outputs)
        if end <= start or left.cost <= 0:
            return False
        if left.cost == math.inf:
            throttle = None
        if throttle and throttle.cost(start, end - start) > left.cost:
            end = start + throttle.tokens_within(left.cost, start, end - start)
        if seq.group.request.images and (end := self._end_among_images(seq, end)) <= start:
            return False
        if throttle:
            left.cost = max(left.cost - throttle.cost(start, end - start), 0)
        self._add_chunk(seq, end)
        return True

    def _end_among_images(self, seq: Seq, end: int) -> int:
        """Move a chunk's end out of an image that sees itself, and wait for the tower's rows.

        Such an image may overrun the step's budget; the runner has rows to spare for one.
        """
        images, state = seq.group.request.images, seq.state
        assert images and state and self.tower
        if state.computed < images.text_start:
            end = min(end, images.text_start)
        image = images.indivisible(min(end, state.reach()))
        end = image.stop if image.stop <= state.reach() else image.start
        return end if self.tower.has_features(seq, state.computed, end) else state.computed

    def _add_chunk(self, seq: Seq, end: int) -> None:
        assert seq.state
        start, end = seq.state.computed, seq.state.grow(end)
        outputs = max(end - seq.first_output, 0)
        draws = end == len(seq.tokens)
        self._left.tokens -= end - start
        self._left.outputs -= outputs
        scores = outputs - 1 if draws else outputs
        self._chunks.append(ScheduledChunk(seq, seq.state, start, end, scores, draws))

    def _reserve(self, seq: Seq) -> State | None:
        """Hold room to go on, by preempting from the end. None if that took `seq` too."""
        while seq.state and not seq.state.reserve(seq.least_step):
            self._preempt(self.running[-1])
        return seq.state

    def _match(self, seq: Seq) -> State | None:
        if len(self.running) >= self._max_running:
            return None
        chain = seq.open()
        # A position whose logits are wanted must be computed, cached or not.
        return self.cache.match(chain, seq.first_output, len(self.running))

    def _admit(self, seq: Seq) -> bool:
        """Start a sequence of the queue, if there is room."""
        state = None if self._left.spent else self._match(seq)
        if not state or self._waits_for_disk(seq, state.computed):
            return False
        group = seq.group
        state.start()
        self.queue.remove(seq)
        self.waiting -= 1
        seq.state = state
        seq.priority = group.caller.running
        self.queue.count_running(group.caller, 1)
        insort(self.running, seq)
        if group.scheduled_at is None:
            group.scheduled_at = time.monotonic()
            group.cached_tokens = state.computed
            self.admitted_tokens += group.prompt_length
            self.cached_tokens += state.computed
        return True

    def _waits_for_disk(self, seq: Seq, cached: int) -> bool:
        """Look on disk for more of a prompt, once. If it is there, `seq` leaves the queue."""
        if not self.disk or seq.group.looked_on_disk:
            return False
        if len(self.fetching) >= _MOST_FETCHES:
            return True

        def seconds(tokens: int) -> float:
            return self.throttle.seconds(cached, tokens) if self.throttle else math.inf

        seq.group.looked_on_disk = True
        if fetch := self.disk.fetch(seq.open(), cached, seq.first_output, seconds):
            self.queue.remove(seq)
            self.fetching[seq] = fetch
        return fetch is not None

    def _stop(self, seq: Seq, served: bool = False) -> State:
        state = seq.state
        assert state
        seq.state = None
        seq.priority = 0
        self.running.remove(seq)
        self.queue.count_running(seq.group.caller, -1, served)
        return state

    def _requeue(self, seq: Seq) -> State:
        state = self._stop(seq)
        self.queue.push(seq)
        self.waiting += 1
        return state

    def _preempt(self, seq: Seq) -> None:
        self._requeue(seq).release()
        self.preemptions += 1
