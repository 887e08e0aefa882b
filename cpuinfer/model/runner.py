"""Runs one batch through the model, on every rank, in one native call."""

from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np

from cpuinfer.kernels.ops.gather import make_link
from cpuinfer.kernels.ops.step import encode
from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.kernels.runtime.plan import Plan
from cpuinfer.kernels.runtime.pool import Pool
from cpuinfer.model.batch import Draw, Failure, Score, Span, StateGroup, Token
from cpuinfer.model.decoder import Decoder
from cpuinfer.model.sampler import Sampler
from cpuinfer.model.sizing import Limits
from cpuinfer.model.weights import DecoderWeights
from cpuinfer.mpi.world import World

_OWN_THREADS = 0  # In a message: each rank keeps the threads that it started with.


class Runner:
    """Rank 0 calls `run`; the other ranks are inside `follow`."""

    def __init__(self, weights: DecoderWeights, limits: Limits, pool: Pool, world: World) -> None:
        self.weights, self.spec = weights, weights.spec
        self.max_rows, self.max_outputs = limits.max_rows, limits.max_outputs
        self.context_length, self.pages = limits.context_length, limits.pages
        self.groups = (StateGroup(limits.pages),)
        page_bytes = limits.page_bytes(self.spec, weights.shard)
        self.kv_pool = allocate((len(self.spec.layers), limits.pages, page_bytes))
        self.most_bytes = (
            weights.bytes + self.kv_pool.size + limits.buffer_bytes(self.spec, world.size)
        )
        self.pool = self._own_pool = pool
        self._world, self._threads = world, _OWN_THREADS

        link = None
        if world.size > 1:
            widest = limits.widest_gather(self.spec, world.size)
            link = make_link(world.rank, world.size, world.native, widest)
        self._decoder = decoder = Decoder(weights, limits, self.kv_pool, link)
        self._sampler = Sampler(decoder.logits)
        self.plan = Plan([*decoder.operations, *self._sampler.operations])

    @property
    def threads(self) -> int:
        return len(self.pool.cores)

    @threads.setter
    def threads(self, count: int) -> None:
        self._use_threads(_OWN_THREADS if count == len(self._own_pool.cores) else count)

    @property
    def logits(self) -> np.ndarray:
        """The last step's [rows, vocabulary]. The next step overwrites them."""
        logits = self._decoder.logits
        return logits.data[: logits.count[0], : logits.width]

    def run(
        self, spans: Sequence[Span], picks: Sequence[Draw | Score] = ()
    ) -> list[Token | Failure]:
        """One pick for each row of logits, in the order of the spans, or none at all."""
        outputs = sum(span.outputs for span in spans)
        assert sum(len(span.tokens) for span in spans) <= self.max_rows
        assert outputs <= self.max_outputs and len(picks) in (0, outputs)
        assert all(span.position + len(span.tokens) <= self.context_length for span in spans)
        words = encode(spans)
        words.append(self._threads)
        message = np.array(words, np.int32)
        if picks:
            self._sampler.ask(picks)
        self._world.send(message)
        self._step(message, sample=bool(picks))
        return self._sampler.answers() if picks else []

    def follow(self) -> None:
        while (message := self._world.receive()) is not None:
            self._use_threads(int(message[-1]))
            self._step(message, sample=False)

    def close(self) -> None:
        self._use_threads(_OWN_THREADS)

    def _step(self, message: np.ndarray, sample: bool) -> None:
        self._decoder.step.message[: len(message)] = message
        with self._world.stepping():
            self.pool.run(self.plan, None if sample else len(self._decoder.operations))

    def _use_threads(self, count: int) -> None:
        if count != self._threads:
            own, self._threads = self._own_pool, count
            if self.pool is not own:
                self.pool.close()
            self.pool = Pool(tuple(islice(cycle(own.cores), count)), own.pinned) if count else own
