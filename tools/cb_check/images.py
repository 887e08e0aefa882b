"""Scenarios for a model that takes images. The pictures are noise, equal on every machine."""

import math

from cpuinfer.cb_check.cases import Case, Cases, Picture, greedy
from cpuinfer.cb_check.results import Result, judge
from cpuinfer.cb_check.rig import CACHING, Arrival, Rig, Schedule
from cpuinfer.images.resize import Size
from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.model.run.sizing import pages_for

_SIZES = (Size(96, 160), Size(96, 160), Size(130, 70))  # By seed.
_ANSWER_TOKENS = PAGE_TOKENS + 4


def image_cases(rig: Rig, cases: Cases) -> list[Case]:
    """Two prompts that differ only in their pixels, and one with two images; or else none."""
    if rig.vision is None:
        return []
    processor = rig.vision.processor

    def case(name: str, *seeds: int) -> Case:
        prompt, pictures = list(cases.prose[: PAGE_TOKENS + 3]), []
        for seed in seeds:
            tile = processor.layout(_SIZES[seed]).tile
            pictures.append(Picture(len(prompt), *tile, seed))
            prompt += [0] * math.prod(processor.grid(tile)) + [*cases.prose[:PAGE_TOKENS]]
        return Case(name, tuple(prompt), greedy(_ANSWER_TOKENS), pictures=tuple(pictures))

    made = [case("image", 0), case("another image", 1), case("two images", 2, 0)]
    return made if len(made[-1].prompt) + 2 * _ANSWER_TOKENS <= cases.context else []


def image_scenarios(rig: Rig, cases: Cases) -> list[Result]:
    if not (pictured := image_cases(rig, cases)):
        return [Result("images", "skipped", "the context is too small")] if rig.vision else []
    return [
        _batched(rig, cases, pictured),
        _cached(rig, cases, pictured),
        _preempted(rig, pictured),
    ]


def _batched(rig: Rig, cases: Cases, pictured: list[Case]) -> Result:
    arrivals = [Arrival(cases.short[0]), *(Arrival(case, 1) for case in pictured)]
    outcome = rig.play(Schedule(arrivals, {"max_num_batched_tokens": 7}))
    batch, passes = outcome.stats.largest_batch, outcome.stats.tower_passes
    evidence = f"{passes} passes of the tower; chunks of 7 tokens; largest batch {batch}"
    return judge("images in batches and chunks", outcome.differences, batch > 1, evidence)


def _cached(rig: Rig, cases: Cases, pictured: list[Case]) -> Result:
    first, other, _ = pictured
    history = rig.next_turn(first, cases)
    follow_up = Case("follow-up", history, greedy(4), pictures=first.pictures)
    later = (rig.solo(first).last_step or 0) + 1
    arrivals = [Arrival(first), Arrival(other, later), Arrival(follow_up, later)]
    outcome = rig.play(Schedule(arrivals, CACHING))
    _, shared, hit = (run.cached_tokens for run in outcome.runs)
    passes = outcome.stats.tower_passes
    evidence = f"tokens cached: another image {shared}, a follow-up {hit}; {passes} tower passes"
    happened = shared <= first.pictures[0].start and hit >= len(first.prompt) and passes == 2
    return judge("images in the prefix cache", outcome.differences, happened, evidence)


def _preempted(rig: Rig, pictured: list[Case]) -> Result:
    """The pool holds both prompts, but not both answers."""
    first, other, _ = pictured
    pages = 2 * pages_for(len(first.prompt) + _ANSWER_TOKENS - 1) - 1
    outcome = rig.play(Schedule([Arrival(first), Arrival(other)], pages=pages))
    count = outcome.stats.preemptions
    return judge("preempted images", outcome.differences, count > 0, f"{count} preemptions")
