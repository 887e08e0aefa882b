"""Scenarios for a model that takes adapters. Two have seeded random weights."""

from dataclasses import replace

from cpuinfer.cb_check.cases import Case, Cases, greedy
from cpuinfer.cb_check.results import Result, judge
from cpuinfer.cb_check.rig import CACHING, Arrival, Rig, Schedule


def adapter_cases(rig: Rig, cases: Cases) -> list[Case]:
    """One prompt under each of the two adapters, if the model takes any."""
    seeds = (1, 2) if rig.runner.adapters else ()
    return [Case(f"adapter {seed}", cases.medium.prompt, greedy(8), adapter=seed) for seed in seeds]


def adapter_scenarios(rig: Rig, cases: Cases) -> list[Result]:
    if not (adapted := adapter_cases(rig, cases)):
        return []
    adapted += [replace(adapted[0], name=name, adapter=name) for name in rig.served_adapters]
    mixed = [*adapted, replace(adapted[0], name="base", adapter=None)]
    later = 4 * len(mixed) + 16
    arrivals = [Arrival(case, at) for at in (0, later) for case in mixed]
    outcome = rig.play(Schedule(arrivals, CACHING))
    hits = [run.cached_tokens for run in outcome.runs]
    cold, warm = max(hits[: len(mixed)]), min(hits[len(mixed) :])
    own = (*mixed[:2], mixed[-1])
    distinct = len({rig.solo(case).traces[0][len(case.prompt)].digest for case in own})
    batch = outcome.stats.largest_batch
    evidence = f"{len(adapted)} adapters and the base, largest batch {batch}; "
    evidence += f"tokens cached: cold {cold}, warm {warm}"
    happened = distinct == len(own) and batch >= len(own) and cold == 0 < warm
    return [judge("adapters beside the base", outcome.differences, happened, evidence)]
