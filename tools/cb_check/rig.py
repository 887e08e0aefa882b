"""Plays a schedule of requests on the engine, and compares each with its solo run."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from hashlib import sha256
from typing import TYPE_CHECKING, Any

import numpy as np

from cpuinfer.cb_check.cases import Case, Cases, Picture
from cpuinfer.cb_check.results import Difference, Row, Trace, first_difference
from cpuinfer.config import EngineConfig
from cpuinfer.engine.cache.disk import DiskStore
from cpuinfer.engine.engine import Engine, LogitsObserver
from cpuinfer.engine.request import EngineRequest, Stats, Update
from cpuinfer.engine.speculation.drafts import Drafter
from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.images.resize import Size
from cpuinfer.model.run.images import Tile, pixels_digest
from cpuinfer.model.weights.adapter import Adapter
from cpuinfer.model.weights.synthetic import synthetic_adapter, synthetic_pixels

if TYPE_CHECKING:
    from cpuinfer.loading.registry import Vision
    from cpuinfer.model.run.runner import Runner
CACHING = {"enable_prefix_caching": True}


@dataclass(frozen=True)
class Arrival:
    """A case's part in a schedule. Times count the engine's steps."""

    case: Case
    at: int = 0
    tokens: int | None = None  # Ask for only this many of the case's.
    cancel_at: int | None = None
    salt: str | None = None
    logprobs: bool = True
    score: bool = False  # Ask for the prompt's logprobs.
    echo: bool = False  # Score the solo run's answer instead of generating it.
    unseeded: bool = False  # Traffic only: it has no reference.


@dataclass(frozen=True)
class Schedule:
    arrivals: Sequence[Arrival]
    settings: Mapping[str, Any] = field(default_factory=dict)  # Fields of EngineConfig.
    pages: int | None = None
    threads: int | None = None
    drafter: Drafter | None = None
    disk_store: DiskStore | None = None
    timed: bool = False  # Whether step times steer chunks and drafts, as they do in service.


class Observed:
    """What one arrival got."""

    def __init__(self, arrival: Arrival, request: EngineRequest, expected: Sequence[Trace]) -> None:
        self.arrival = arrival
        self.request = request
        self.expected = expected  # These lists have an entry a choice.
        self.traces: list[dict[int, Row]] = [{} for _ in range(request.params.n)]
        self.answers: list[list[int]] = [[] for _ in range(request.params.n)]
        self.first_step: int | None = None  # The step of its first update, and of its last.
        self.last_step: int | None = None
        self.cancelled: str | None = None  # The stage that it was in.
        self.cached_tokens = 0
        self.error: CpuinferError | None = None
        # Logits are too large to keep, but for each choice's first row that is not as expected.
        self.suspects: dict[int, np.ndarray] = {}
        self._digests: dict[tuple[int, int], str] = {}

    def see(self, choice: int, position: int, logits: np.ndarray) -> None:
        digest = sha256(np.ascontiguousarray(logits, "<f4").data).hexdigest()[:16]
        self._digests[choice, position] = digest
        row = self.expected[choice].get(position) if self.expected else None
        if row and row.digest != digest and choice not in self.suspects:
            self.suspects[choice] = logits.copy()

    def take(self, update: Update, step: int) -> None:
        choice = update.choice
        trace, answer = self.traces[choice], self.answers[choice]
        for position, token in enumerate(update.prompt_logprobs or (), 1):
            trace[position] = Row(token.id, token.logprob, token.top, self._digests[0, position])
        for token in update.tokens:
            position = len(self.request.prompt) + len(answer)
            trace[position] = Row(
                token.id, token.logprob, token.top, self._digests[choice, position]
            )
            answer.append(token.id)
        if self.first_step is None:
            self.first_step = step
        self.last_step = step
        self.cached_tokens = update.cached_tokens
        self.error = self.error or update.error


@dataclass(frozen=True)
class Outcome:
    runs: list[Observed]
    stats: Stats
    step_tokens: list[int]  # These two have an entry a step.
    step_updates: list[int]
    threads: int
    differences: list[Difference]


class Rig:
    def __init__(
        self,
        runner: "Runner",
        draft: "Runner | None",
        config: EngineConfig,
        eos_ids: Iterable[int],
        vision: "Vision | None" = None,
        adapter: Adapter | None = None,
        served_adapters: Mapping[str, Adapter] | None = None,
    ) -> None:
        """`adapter` is the default for cases that name no adapter."""
        self.vision = vision
        self.served_adapters = served_adapters or {}
        self._adapter = adapter
        self._synthetic = cache(lambda seed: synthetic_adapter(runner.spec, seed, 4 + 8 * seed))
        self.runner = runner
        self.draft = draft
        self.config = config
        self.eos_ids = frozenset(eos_ids)
        self._solos: dict[Case, Observed] = {}

    def next_turn(self, first: Case, cases: Cases) -> tuple[int, ...]:
        """Return a prompt of `first`, its answer and a new question."""
        return (*first.prompt, *self.solo(first).answers[0], *cases.short[1].prompt[:5])

    def solo(self, case: Case) -> Observed:
        """The reference: the case alone on a new engine, with nothing cached or drafted."""
        if case not in self._solos:
            self._solos[case] = self._alone(case, ())
        return self._solos[case]

    def together(self, cases: Sequence[Case]) -> list[Trace]:
        """Each case's first choice, from one batch."""
        outcome = self._run(Schedule([Arrival(case) for case in cases]), [()] * len(cases))
        for run in outcome.runs:
            if run.error:
                name = run.arrival.case.name
                raise CpuinferError(f"Cannot run the sequence {name!r}: {run.error}")
        return [run.traces[0] for run in outcome.runs]

    def logits(self, case: Case) -> np.ndarray:
        """Every row of logits of a solo run."""
        rows: list[np.ndarray] = []
        engine = self._engine(Schedule(()), lambda *seen: rows.append(seen[-1].copy()))
        engine.add(engine.request(case.prompt, case.params))
        while engine.busy:
            for update in engine.step():
                if update.error:
                    raise CpuinferError(f"Cannot run the sequence {case.name!r}: {update.error}")
        return np.stack(rows)

    def play(self, schedule: Schedule) -> Outcome:
        expected = [() if a.unseeded else self._expected(a) for a in schedule.arrivals]
        outcome = self._run(schedule, expected)
        for index, run in enumerate(outcome.runs):
            for choice in range(len(run.expected)):
                name = f"{index} ({run.arrival.case.name})"
                name += f", choice {choice}" if len(run.expected) > 1 else ""
                if difference := self._compare(name, run, choice):
                    outcome.differences.append(difference)
        return outcome

    def _alone(self, case: Case, expected: Sequence[Trace]) -> Observed:
        arrival = Arrival(case, score=case.params.prompt_logprobs is not None)
        run = self._run(Schedule([arrival], {"max_num_seqs": 1}), [expected]).runs[0]
        if run.error and not case.constraint:
            raise CpuinferError(f"Cannot run the sequence {case.name!r}: {run.error}")
        return run

    def _expected(self, arrival: Arrival) -> list[Trace]:
        case = arrival.case
        start = 0 if arrival.score or arrival.echo else len(case.prompt)
        end = len(case.prompt) + (case.tokens if arrival.tokens is None else arrival.tokens)
        return [
            {position: row for position, row in trace.items() if start <= position < end}
            for trace in self.solo(case).traces
        ]

    def _engine(self, schedule: Schedule, watcher: LogitsObserver) -> Engine:
        plain = EngineConfig(enable_prefix_caching=False, speculate="off")
        config = replace(plain, **schedule.settings)
        draft = self.draft if config.draft_model else None
        engine = Engine(
            self.runner,
            config,
            self.eos_ids,
            pages=schedule.pages,
            draft=draft,
            tower=self.vision.tower if self.vision else None,
            adapter=self._adapter,
            disk_store=schedule.disk_store,
            logits_observer=watcher,
        )
        if schedule.drafter:
            engine.drafter = schedule.drafter
        if not schedule.timed:
            engine.ignore_timing()
        return engine

    def _request(self, engine: Engine, arrival: Arrival) -> EngineRequest:
        prompt, params = arrival.case.prompt, arrival.case.params
        tokens = arrival.case.tokens if arrival.tokens is None else arrival.tokens
        if arrival.echo:
            prompt, tokens = (*prompt, *self.solo(arrival.case).answers[0][:tokens]), 0
        params = replace(
            params,
            max_tokens=tokens,
            seed=None if arrival.unseeded else params.seed,
            logprobs=params.logprobs if arrival.logprobs else None,
            prompt_logprobs=params.logprobs if arrival.score or arrival.echo else None,
        )
        case, name = arrival.case, arrival.case.adapter
        adapter = (
            self._synthetic(name) if isinstance(name, int) else self.served_adapters.get(name or "")
        )
        return engine.request(
            prompt, params, cache_salt=arrival.salt, constraint=case.constraint,
            tiles=lambda: [self._tile(picture) for picture in case.pictures], adapter=adapter,
        )  # fmt: skip

    def _tile(self, picture: Picture) -> Tile:
        if self.vision is None:
            raise RequestError("This model takes no images.")
        processor, (start, height, width, seed) = self.vision.processor, picture
        rows, columns = processor.grid(Size(height, width))
        if not 0 < rows * columns <= processor.most_tile_tokens:
            raise RequestError("The image does not fit this model; see --image-max-tokens.")
        pixels = synthetic_pixels(seed, height, width)
        return Tile(start, rows, columns, pixels_digest(pixels), lambda: pixels)

    def _run(self, schedule: Schedule, expected: Sequence[Sequence[Trace]]) -> Outcome:
        runs: dict[EngineRequest, Observed] = {}

        def watch(request: EngineRequest, choice: int, position: int, logits: np.ndarray) -> None:
            runs[request].see(choice, position + 1, logits)

        engine = self._engine(schedule, watch)
        joining, leaving = defaultdict(list), defaultdict(list)
        for arrival, traces in zip(schedule.arrivals, expected, strict=True):
            request = self._request(engine, arrival)
            runs[request] = Observed(arrival, request, traces)
            joining[arrival.at].append(request)
            leaving[arrival.cancel_at].append(request)

        step = 0
        step_tokens = []
        step_updates = []
        usual_threads = self.runner.threads
        self.runner.threads = schedule.threads or usual_threads
        try:
            while engine.busy or joining:
                for request in joining.pop(step, ()):
                    engine.add(request)
                for request in leaving.pop(step, ()):
                    runs[request].cancelled = _cancel(engine, runs[request])
                if engine.busy:
                    updates = engine.step()
                    for update in updates:
                        runs[update.request].take(update, step)
                    step_tokens.append(engine.stats().last_step_tokens)
                    step_updates.append(len(updates))
                step += 1
            threads = self.runner.threads
            engine.close()
        finally:
            self.runner.threads = usual_threads
        return Outcome(list(runs.values()), engine.stats(), step_tokens, step_updates, threads, [])

    def _compare(self, name: str, run: Observed, choice: int) -> Difference | None:
        case = run.arrival.case
        expected = run.expected[choice]
        actual = run.traces[choice]
        if run.cancelled:
            last = max(actual, default=-1)
            expected = {position: row for position, row in expected.items() if position <= last}
        # A prompt may be scored here that its solo run did not score.
        actual = {p: row for p, row in actual.items() if p in expected or p >= len(case.prompt)}
        difference = first_difference(name, expected, actual)
        if difference and difference.what == "length" and run.error:
            return replace(difference, what="error", detail=f"it failed: {run.error}")
        if difference and difference.what == "logits":
            # Run it alone again, for the row that this one should have had.
            wanted = [{difference.position: Row(0)}] * len(run.expected)
            reference = self._alone(case, wanted).suspects[choice]
            return _sized(difference, reference, run.suspects[choice])
        return difference


def _cancel(engine: Engine, run: Observed) -> str | None:
    """Cancel a request and name the stage it was in; None if it had ended."""
    before = engine.stats()
    engine.cancel(run.request)
    after = engine.stats()
    if after.running < before.running:
        return "prefill" if run.first_step is None else "decode"
    return "queue" if after.waiting < before.waiting else None


def _sized(difference: Difference, expected: np.ndarray, actual: np.ndarray) -> Difference:
    changed = np.flatnonzero(expected.view(np.uint32) != actual.view(np.uint32))
    if not len(changed):
        return replace(difference, detail=f"{difference.detail}; two solo runs differ too")
    size = float(np.abs(expected[changed].astype(np.float64) - actual[changed]).max())
    detail = f"{len(changed)} of {len(expected)} logits differ, by up to {size:.3g}"
    return replace(difference, size=size, detail=detail)
