"""Decides which tokens each step computes. It handles integers only."""

import heapq
import time
from bisect import insort
from typing import NamedTuple

from cpuinfer.engine.cache.pages import PagePool
from cpuinfer.engine.cache.prefix import private_key, root_key
from cpuinfer.engine.choice import Choice, Job
from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.model.batch import Draw

_OVERTAKING_RATIO = 4
_OVERTAKING_DEPTH = 64  # How far into the queue a step looks for short prompts.


class Limits(NamedTuple):
    """What one step may hold."""

    tokens: int
    outputs: int
    sequences: int


class Slot(NamedTuple):
    """A choice's part of a step: its tokens from `computed` up to `end`, then any `drafts`."""

    choice: Choice
    end: int
    scores: int  # Rows that score the prompt.
    draws: bool  # Whether the row at `end - 1` chooses a token.
    drafts: tuple[Draw, ...] = ()  # Each one's history ends with a guessed token.


class Scheduler:
    """One budget a step: decodes first, then prompts in chunks, oldest first.

    Every request ends, because the queue is served in order of arrival, a choice loses its pages
    only to an older one, and the pool holds any one sequence. No more choices run than a step has
    tokens and outputs, so every decode is in every step and the oldest prompt always advances.
    Short prompts overtake only while a far longer one is running, and that cannot go on for ever:
    those that follow it in that role are shorter each time.
    """

    def __init__(self, pool: PagePool, limits: Limits, prefix_caching: bool) -> None:
        self.pool = pool
        self.limits = limits
        self.running: list[Choice] = []  # Oldest first.
        self.waiting = 0  # Choices in the queue, and followers.
        self.preemptions = 0
        self.cache_queries = 0
        self.cache_hits = 0
        self._queue: list[Choice] = []  # A heap; a choice that has ended is dropped at its top.
        self._prefix_caching = prefix_caching
        self._tokens_left = self._outputs_left = 0

    def add(self, job: Job) -> None:
        first, *others = job.choices.values()
        job.followers = {choice.index: choice for choice in others}
        self.waiting += len(job.choices)
        heapq.heappush(self._queue, first)

    def release_followers(self, job: Job) -> None:
        for follower in job.followers.values():
            heapq.heappush(self._queue, follower)
        job.followers = {}

    def remove(self, choice: Choice) -> None:
        """End a choice at any stage. If others were following it, one of them takes over."""
        job = choice.job
        del job.choices[choice.index]
        if choice.pages:
            self.running.remove(choice)
            self._release(choice)
        else:
            self.waiting -= 1
        if job.followers.pop(choice.index, None) is None and job.followers:
            heapq.heappush(self._queue, job.followers.popitem()[1])
        if len(self._queue) > 2 * self.waiting:
            self._queue = sorted(filter(_is_open, self._queue))

    def restart(self) -> None:
        """Forget all keys and values, after a step that may not have stored what it promised."""
        self.pool = PagePool(self.pool.size, self.pool.idle_limit)
        for choice in self.running:
            choice.pages, choice.computed = [], 0
            self._requeue(choice)
        self.running = []

    def schedule(self) -> list[Slot]:
        self._tokens_left, self._outputs_left = self.limits.tokens, self.limits.outputs
        preemptions = self.preemptions
        slots: list[Slot] = []
        prompts: list[Choice] = []
        # Preemption shortens the list from its end, so it never takes a choice that has a slot.
        for choice in self.running:
            end = len(choice.tokens)
            if end - choice.computed > 1:
                prompts.append(choice)
            elif _may_draw(choice) and (
                end <= len(choice.pages) * PAGE_TOKENS or self._grow(choice)
            ):
                slots.append(self._slot(choice, end, 0, True))
        admitting = preemptions == self.preemptions
        if prompts and _remaining(prompts[0]) > self._tokens_left:
            prompts = self._overtake(prompts, admitting, slots)
        for choice in prompts:
            self._chunk(choice, slots)
        while admitting and (head := self._head()) and self._admit(head):
            self._chunk(head, slots)
        return slots

    @property
    def scheduled_rows(self) -> int:
        return self.limits.tokens - self._tokens_left

    @property
    def spare_rows(self) -> int:
        """What the last schedule left for drafts."""
        return min(self._tokens_left, self._outputs_left)

    def reserve(self, choice: Choice, guesses: int) -> int:
        """How many guessed tokens have pages. They get only a page that nobody is about to need."""
        room = len(choice.pages) * PAGE_TOKENS - len(choice.tokens)
        if room < guesses and self.pool.available > len(self.running):
            choice.pages.append(self.pool.take())
            room += PAGE_TOKENS
        return min(room, guesses)

    def _overtake(self, prompts: list[Choice], admitting: bool, slots: list[Slot]) -> list[Choice]:
        """Give up to half the budget to prompts much shorter than the oldest; return the others."""
        longest = _remaining(prompts[0]) // _OVERTAKING_RATIO
        kept_tokens, kept_outputs = (self._tokens_left + 1) // 2, (self._outputs_left + 1) // 2
        self._tokens_left -= kept_tokens
        self._outputs_left -= kept_outputs
        others = []
        for choice in prompts:
            slotted = _remaining(choice) <= longest and self._chunk(choice, slots)
            if not slotted:
                others.append(choice)
        for choice in sorted(self._queue[:_OVERTAKING_DEPTH]) if admitting else ():
            if _remaining(choice) <= longest and _is_open(choice) and self._admit(choice):
                self._chunk(choice, slots)
        self._tokens_left += kept_tokens
        self._outputs_left += kept_outputs
        return others

    def _slot(self, choice: Choice, end: int, scores: int, draws: bool) -> Slot:
        self._tokens_left -= end - choice.computed
        self._outputs_left -= scores + draws
        # Offered before they are computed: a step stores all its keys before any span attends.
        while choice.keys and choice.published < end // PAGE_TOKENS:
            self.pool.cache.insert(choice.key(choice.published), choice.pages[choice.published])
            choice.published += 1
        return Slot(choice, end, scores, draws)

    def _chunk(self, choice: Choice, slots: list[Slot]) -> bool:
        """Give a choice as much of what it has not computed as the budget allows, if any."""
        job, length = choice.job, len(choice.tokens)
        first_output = len(job.scores) if job.unscored else length - 1
        end = min(
            length if _may_draw(choice) else length - 1,
            choice.computed + self._tokens_left,
            first_output + self._outputs_left,
        )
        if end > choice.computed:
            draws = end == length
            slots.append(self._slot(choice, end, max(end - first_output, 0) - draws, draws))
        return end > choice.computed

    def _grow(self, choice: Choice) -> bool:
        """Add a page, preempting the youngest choices for it; False if that includes this one."""
        while not self.pool.available:
            youngest = self.running.pop()
            self._release(youngest)
            self._requeue(youngest)
            self.preemptions += 1
            if youngest is choice:
                return False
        choice.pages.append(self.pool.take())
        return True

    def _head(self) -> Choice | None:
        queue = self._queue
        while queue and not _is_open(queue[0]):
            heapq.heappop(queue)
        return queue[0] if queue else None

    def _admit(self, choice: Choice) -> bool:
        """Start a choice of the queue, with pages for all the tokens it has, if there is room."""
        job, pool = choice.job, self.pool
        if len(self.running) >= min(self.limits) or not (self._tokens_left and self._outputs_left):
            return False
        if not choice.tokens:
            self._prepare(choice)
        # A position whose logits are wanted must be computed, cached or not.
        reusable = len(job.scores) if job.unscored else len(choice.tokens) - 1
        found = (
            pool.cache.match(map(choice.key, range(reusable // PAGE_TOKENS))) if choice.keys else []
        )
        fresh = -(-len(choice.tokens) // PAGE_TOKENS) - len(found)
        revived = sum(page not in pool.holders for page in found)
        # A spare page for each running choice, or this one would be preempted at once.
        if fresh + revived + len(self.running) > pool.available:
            return False

        if choice is self._queue[0]:
            heapq.heappop(self._queue)
        else:
            self._queue.remove(choice)
            heapq.heapify(self._queue)
        self.waiting -= 1
        insort(self.running, choice)
        pool.share(found)
        choice.pages = found + [pool.take() for _ in range(fresh)]
        choice.published = len(found)
        choice.computed = len(found) * PAGE_TOKENS
        if job.scheduled_at is None:
            job.scheduled_at = time.monotonic()
            job.cached_tokens = choice.computed
            if self._prefix_caching:
                self.cache_queries += job.prompt_length
                self.cache_hits += choice.computed
        return True

    def _prepare(self, choice: Choice) -> None:
        request = choice.job.request
        choice.tokens = list(request.prompt)
        if self._prefix_caching:
            choice.keys = [root_key(request.cache_salt)]
        elif request.params.n > 1:
            choice.keys = [private_key(choice.job.number)]

    def _release(self, choice: Choice) -> None:
        self.pool.release(choice.pages)
        choice.pages, choice.computed = [], 0

    def _requeue(self, choice: Choice) -> None:
        heapq.heappush(self._queue, choice)
        self.waiting += 1


def _is_open(choice: Choice) -> bool:
    return choice.index in choice.job.choices


def _remaining(choice: Choice) -> int:
    return (len(choice.tokens) or choice.job.prompt_length) - choice.computed


def _may_draw(choice: Choice) -> bool:
    job = choice.job
    return job.generates and (job.request.constraint is None or choice.mask is not None)
