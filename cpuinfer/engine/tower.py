"""Runs the vision tower on the tiles that running prompts are about to reach, between steps."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cpuinfer.engine.sequence import Seq
from cpuinfer.engine.timed_lane import TimedLane
from cpuinfer.model.run.images import SpanImages
from cpuinfer.model.run.runner import Runner
from cpuinfer.model.tower import TowerBatch, TowerSpec, tower_batch

_CACHE_BYTES = 128 << 20  # Of rows, for prompts whose hit in the prefix cache ends in an image.
_LONGEST_WAIT_SECONDS = 1.0


class _Wanted(NamedTuple):
    seq: Seq
    tile: int

    @property
    def key(self) -> Hashable:
        """The tile's key in the cache of features, scoped by salt and adapter as prefixes are."""
        request = self.seq.group.request
        assert request.images
        scope = request.keys[0] if request.keys else self.seq.group.number
        return scope, request.images.tiles[self.tile].digest


@dataclass
class _Pass:
    key: Hashable
    batch: Future[TowerBatch]
    begun: bool = False


class TowerQueue:
    """Gives sequences their `features`. `lookahead` is the most tokens of one in a step."""

    def __init__(self, runner: Runner, lookahead: int) -> None:
        assert isinstance(runner.spec, TowerSpec)
        self.passes = 0
        self._spec = runner.spec
        self._lookahead = lookahead
        self._timed = TimedLane(runner, 0)
        self._cutter = ThreadPoolExecutor(1, "patches")
        self._pass: _Pass | None = None
        self._cache: OrderedDict[Hashable, np.ndarray] = OrderedDict()

    @property
    def busy(self) -> bool:
        return self._pass is not None

    def clear(self) -> None:
        self._cache.clear()

    def has_features(self, seq: Seq, start: int, end: int) -> bool:
        return not self._missing(seq, start, end)

    def take(self, seq: Seq, end: int) -> SpanImages | None:
        """Return a sequence's part of a step, and drop the rows that it then has behind it."""
        images, features = seq.group.request.images, seq.features
        if images is None:
            return None
        seq.features = {n: rows for n, rows in features.items() if images.tiles[n].end > end}
        return SpanImages(images, features)

    def work(self, running: Sequence[Seq], seconds: float, alone: bool) -> bool:
        """Work for about this long, and say whether there was any. `alone`, it may also wait."""
        wanted = self._wanted(running)
        abandoned = self._pass is None or all(each.key != self._pass.key for each in wanted)
        if abandoned and self._timed.may_begin:
            self._pass = self._begin(wanted[0]) if wanted else None
            abandoned = False
        if not (current := self._pass):
            return False
        if not current.begun:
            if not wait([current.batch], min(seconds, _LONGEST_WAIT_SECONDS) if alone else 0).done:
                return True
            self._timed.begin(current.batch.result().spans, current.batch.result().inputs)
            current.begun = True
        if self._timed.run(seconds, abandoned):
            self._keep(current.key, self._timed.lane.outputs[current.batch.result().token_rows])
            self._wanted(running)  # They take the rows now, before others push them out.
            self._pass = None
            self.passes += 1
        return True

    def _wanted(self, running: Sequence[Seq]) -> list[_Wanted]:
        return [
            wanted
            for seq in running
            if seq.group.request.images
            for wanted in self._missing(seq, seq.computed, seq.computed + self._lookahead)
        ]

    def _missing(self, seq: Seq, start: int, end: int) -> list[_Wanted]:
        """Give a sequence the cached rows of the tiles among these tokens, and list the others."""
        images, missing = seq.group.request.images, []
        for tile in images.within(start, end) if images else ():
            if tile not in seq.features:
                wanted = _Wanted(seq, tile)
                if wanted.key in self._cache:
                    self._cache.move_to_end(wanted.key)
                    seq.features[tile] = self._cache[wanted.key]
                else:
                    missing.append(wanted)
        return missing

    def _begin(self, wanted: _Wanted) -> _Pass:
        images = wanted.seq.group.request.images
        assert images
        pixels = images.tiles[wanted.tile].pixels
        return _Pass(wanted.key, self._cutter.submit(lambda: tower_batch(self._spec, pixels())))

    def _keep(self, key: Hashable, rows: np.ndarray) -> None:
        kept = sum(each.nbytes for each in self._cache.values())
        while self._cache and kept + rows.nbytes > _CACHE_BYTES:
            kept -= self._cache.popitem(last=False)[1].nbytes
        self._cache[key] = rows
