"""Random schedules. Each is a function of its seed alone, so that it can be repeated alone."""

import random

from cpuinfer.cb_check.cases import Cases
from cpuinfer.cb_check.drafts import ScriptedDrafter
from cpuinfer.cb_check.results import Result, judge
from cpuinfer.cb_check.rig import Arrival, Rig, Schedule
from cpuinfer.engine.speculation.ngram import NgramDrafter
from cpuinfer.model.run.sizing import pages_for


def fuzz(rig: Rig, cases: Cases, seed: int) -> Result:
    outcome = rig.play(_schedule(rig, cases, seed))
    stats = outcome.stats
    compared = sum(len(t) for run in outcome.runs if run.expected for t in run.traces)
    cancelled = sum(run.cancelled is not None for run in outcome.runs)
    evidence = (
        f"{compared} tokens; largest batch {stats.largest_batch}, {stats.preemptions} preempted, "
        f"{stats.prefix_cache_hits} cached, {cancelled} cancelled, {stats.accepted_tokens} guessed"
    )
    return judge(f"fuzz, seed {seed}", outcome.differences, compared > 0, evidence)


def _schedule(rig: Rig, cases: Cases, seed: int) -> Schedule:
    rng = random.Random(seed)
    choices = [*cases.short, *cases.sampled, cases.choices]
    if rng.random() < 0.6:  # Without these the pool can be small, and preemption is common.
        choices += [cases.input, cases.medium, cases.medium, cases.branch]
        choices += rng.sample(cases.prompts, min(3, len(cases.prompts)))
    arrivals = []
    for index in range(rng.randint(3, 9)):
        case = rng.choice(choices)
        at = rng.randint(0, 20)
        expendable = index > 0  # One is always compared in full.
        arrivals.append(
            Arrival(
                case,
                at,
                tokens=rng.choice((case.tokens, rng.randint(1, case.tokens))),
                cancel_at=at + rng.randint(0, 12) if expendable and rng.random() < 0.2 else None,
                salt=rng.choice((None, None, "salt")),
                logprobs=rng.random() < 0.8,
                score=rng.random() < 0.2,
                echo=case.params.n == 1 and rng.random() < 0.1,
                unseeded=expendable and case.params.seed is not None and rng.random() < 0.3,
            )
        )
    longest = max(len(arrival.case.prompt) + arrival.case.tokens for arrival in arrivals)
    settings = {
        "max_num_batched_tokens": rng.choice((rng.randint(2, 24), rng.randint(25, 256))),
        "max_num_seqs": rng.randint(2, 10),
        "enable_prefix_caching": rng.random() < 0.6,
    }
    pages = pages_for(longest) + rng.choice((0, 1, 1, 2, 64))
    scripted = ScriptedDrafter(rig, [arrival.case for arrival in arrivals], seed)
    drafter = rng.choice((None, None, NgramDrafter(), scripted))
    return Schedule(arrivals, settings, pages, rng.randint(1, 3), drafter)
