"""The events that must not change a bit. Each scenario provokes one, and shows that it did."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

from cpuinfer.cb_check.adapters import adapter_scenarios
from cpuinfer.cb_check.cases import Case, Cases, greedy
from cpuinfer.cb_check.drafts import ScriptedDrafter
from cpuinfer.cb_check.images import image_scenarios
from cpuinfer.cb_check.results import Result, judge
from cpuinfer.cb_check.rig import CACHING, Arrival, Outcome, Rig, Schedule
from cpuinfer.cb_check.structured import exhausted_grammar, structured_output
from cpuinfer.config import EngineConfig
from cpuinfer.engine.cache.disk import DiskStore
from cpuinfer.engine.cache.entry_files import EntryFiles
from cpuinfer.engine.speculation.draft_model import ModelDrafter
from cpuinfer.engine.speculation.drafts import Drafter
from cpuinfer.engine.speculation.ngram import NgramDrafter
from cpuinfer.kernels.layout import PAGE_TOKENS, SEGMENT_TOKENS, TASK_ROWS
from cpuinfer.kernels.matmul.dots import tile_rows

Scenario = Callable[[Rig, Cases], Result | list[Result]]

_LARGEST_WINDOW = 1024  # That a scenario passes; longer prompts would take most of its time.


def demonstration(rig: Rig, cases: Cases) -> tuple[Result, list[list[int]]]:
    """Three copies of the input, and their answers."""
    case = cases.input
    # The later copies are timed from the first one's answer, however long its prompt takes.
    start = rig.solo(case).first_step or 0
    gap = start + 3
    arrivals = [Arrival(case, 0), Arrival(case, gap), Arrival(case, 2 * gap)]
    outcome = rig.play(Schedule(arrivals))
    result = _joined_and_left("three copies of the input", outcome, 2)
    return result, [run.answers[0] for run in outcome.runs]


def staggered(rig: Rig, cases: Cases) -> Result:
    joins, lengths = (0, 2, 3, 7), (22, 9, 16, 6)
    arrivals = [Arrival(*row) for row in zip(cases.short, joins, lengths, strict=True)]
    return _joined_and_left("staggered joins and leaves", rig.play(Schedule(arrivals)), 4)


def given_settings(rig: Rig, cases: Cases) -> Result:
    settings = {field.name: getattr(rig.config, field.name) for field in fields(EngineConfig)}
    outcome = rig.play(Schedule([Arrival(case) for case in cases.prompts], settings, timed=True))
    ran = sum(run.first_step is not None for run in outcome.runs)
    evidence = f"{ran} prompts, largest batch {outcome.stats.largest_batch}"
    name = "the prompts, with the given flags"
    return judge(name, outcome.differences, ran == len(cases.prompts), evidence)


def batch_sizes(rig: Rig, cases: Cases) -> Result:
    """One batch of one-token prompts that shrinks through every size."""
    runner = rig.runner
    room = min(runner.max_rows, runner.max_outputs, runner.pages // 3)
    tiles = _around(tile_rows())
    sizes = sorted({*tiles, *(size for size in _around([TASK_ROWS]) if size <= room)})
    for group in runner.groups:
        if group.window or group.recurrent:  # These may have room for fewer sequences.
            sizes = [size for size in sizes if size <= (group.size + 1) // 2]
    firsts = list(dict.fromkeys(cases.prose))[:5]
    kinds = [Case(f"token {token}", (token,), greedy(len(sizes))) for token in firsts]
    arrivals = [
        Arrival(case, tokens=sum(size > index for size in sizes))
        for index, case in zip(range(sizes[-1]), cycle(kinds))
    ]
    outcome = rig.play(Schedule(arrivals))
    seen = set(outcome.step_updates)
    return judge(
        "batch sizes", outcome.differences, seen >= set(sizes), f"batches of {_list(seen)}"
    )


def chunk_sizes(rig: Rig, cases: Cases) -> Result:
    sizes = [1, 7, PAGE_TOKENS + 1, *_around([TASK_ROWS])]
    differences, seen = [], []
    for size in sizes:
        arrival = Arrival(cases.medium, score=size <= rig.runner.max_outputs)
        outcome = rig.play(Schedule([arrival], {"max_num_batched_tokens": size}))
        differences += outcome.differences
        seen.append(max(outcome.step_tokens))
    return judge("chunk sizes", differences, seen == sizes, f"chunks of {_list(seen)} tokens")


def prefix_cache(rig: Rig, cases: Cases) -> Result:
    medium = cases.medium
    arrivals = [
        Arrival(medium),
        Arrival(medium, 8),
        Arrival(cases.branch, 9),
        Arrival(cases.branch, 10, salt="another"),
        Arrival(cases.twig, 11),  # A recurrent state is kept only once two prompts have parted.
    ]
    outcome = rig.play(Schedule(arrivals, CACHING))
    cold, warm, _, salted, branch = (run.cached_tokens for run in outcome.runs)
    evidence = f"tokens cached: cold {cold}, warm {warm}, shared start {branch}, new salt {salted}"
    happened = cold == salted == 0 and warm > branch > 0
    return judge("cold and warm prefix cache", outcome.differences, happened, evidence)


def next_turn(rig: Rig, cases: Cases) -> Result:
    """A next turn resumes inside an answer that had drafts, behind any window of moderate size."""
    first, window = _past_the_window(rig, cases)
    history = rig.next_turn(first, cases)
    later = (rig.solo(first).last_step or 0) + 1
    arrivals = [Arrival(first), Arrival(Case("next turn", history, greedy(4)), later)]
    drafter = ScriptedDrafter(rig, [first], seed=1)
    outcome = rig.play(Schedule(arrivals, CACHING, drafter=drafter))
    hit = outcome.runs[1].cached_tokens
    evidence = f"{hit} of {len(history)} tokens cached, {hit - len(first.prompt)} from the answer"
    evidence += f"; a window of {window}" if window else ""
    return judge(
        "a conversation's next turn", outcome.differences, hit > len(first.prompt), evidence
    )


def restart(rig: Rig, cases: Cases) -> Result:
    """One engine saves to disk, other text overwrites its state, and a new engine reads."""
    first, _ = _past_the_window(rig, cases)
    history = rig.next_turn(first, cases)
    later = [Arrival(cases.medium), Arrival(Case("next turn", history, greedy(4)))]
    later += [Arrival(cases.medium, salt="another"), Arrival(cases.short[2])]
    other = Case(
        "other text", (*cases.medium.prompt, *history)[::-1][: cases.context - 4], greedy(4)
    )
    with TemporaryDirectory(prefix="cb_check-") as folder:
        store = DiskStore(EntryFiles(Path(folder), sys.maxsize), "cb_check")
        saving = Schedule([Arrival(first), Arrival(cases.medium)], CACHING, disk_store=store)
        outcomes = [rig.play(saving), rig.play(Schedule([Arrival(other)], CACHING))]
        outcomes.append(rig.play(replace(saving, arrivals=later)))
    prompt, turn, salted, _ = (run.cached_tokens for run in outcomes[-1].runs)
    evidence = f"tokens from disk: a prompt {prompt}, a next turn {turn}, new salt {salted}"
    differences = [difference for outcome in outcomes for difference in outcome.differences]
    happened = prompt > 0 and turn > len(first.prompt) and not salted
    return judge("a restart with state on disk", differences, happened, evidence)


def shared_prompt(rig: Rig, cases: Cases) -> Result:
    case = cases.choices
    outcome = rig.play(Schedule([Arrival(case), Arrival(cases.short[0], tokens=4)]))
    separately = case.params.n * (len(case.prompt) + case.tokens - 1)
    computed = sum(outcome.step_tokens) - (len(cases.short[0].prompt) + 3)
    evidence = f"{case.params.n} choices computed {computed} tokens, not {separately}"
    return judge("choices share a prompt", outcome.differences, computed < separately, evidence)


def preemption(rig: Rig, cases: Cases) -> Result:
    arrivals = [Arrival(case) for case in (*cases.short[:2], cases.sampled[2], *cases.short[2:])]
    outcomes = [
        rig.play(Schedule(arrivals, {"enable_prefix_caching": caching}, pages=5))
        for caching in (False, True)
    ]
    plain, cached = (outcome.stats.preemptions for outcome in outcomes)
    evidence = f"preemptions: {plain} without the prefix cache, {cached} with it"
    differences = [difference for outcome in outcomes for difference in outcome.differences]
    return judge("forced preemption", differences, plain > 0 and cached > 0, evidence)


def cancellation(rig: Rig, cases: Cases) -> Result:
    arrivals = [
        Arrival(cases.short[0]),
        Arrival(cases.short[1], cancel_at=6),
        Arrival(cases.medium, 2, cancel_at=4),
        Arrival(cases.short[2], 2, cancel_at=3),
        Arrival(cases.branch, 7),  # It finds pages that the cancelled prompt left.
    ]
    settings = {"max_num_batched_tokens": 2 * PAGE_TOKENS, "enable_prefix_caching": True}
    outcome = rig.play(Schedule(arrivals, settings | {"max_num_seqs": 3}))
    stages = sorted(run.cancelled for run in outcome.runs if run.cancelled)
    held = outcome.stats.pages_used
    evidence = f"cancelled in {', '.join(stages) or 'no stage'}; {held} pages held after"
    happened = stages == ["decode", "prefill", "queue"] and not held
    return judge("cancelled neighbours", outcome.differences, happened, evidence)


def sampling(rig: Rig, cases: Cases) -> Result:
    arrivals = [Arrival(case, at, unseeded=True) for at, case in enumerate(cases.sampled[:2])]
    arrivals += [Arrival(case, at, logprobs=at != 1) for at, case in enumerate(cases.sampled)]
    outcome = rig.play(Schedule(arrivals))
    rows = [row for case in cases.sampled for row in rig.solo(case).traces[0].values()]
    unlikely = sum(bool(row.top and row.token != row.top[0][0]) for row in rows)
    batch = outcome.stats.largest_batch
    evidence = f"largest batch {batch}; {unlikely} of {len(rows)} tokens were not the likeliest"
    happened = batch == len(arrivals) and unlikely > 0
    return judge("seeded beside unseeded", outcome.differences, happened, evidence)


def scoring(rig: Rig, cases: Cases) -> Result:
    """Generated tokens are scored twice; the second time, the prefix cache has the text."""
    texts = [cases.short[0], cases.sampled[0]]
    arrivals = [Arrival(case, at, echo=True) for at in (0, 4) for case in texts]
    outcome = rig.play(Schedule(arrivals, CACHING))
    scored = sum(len(run.traces[0].keys() & run.expected[0].keys()) for run in outcome.runs)
    happened = scored == 2 * sum(case.tokens for case in texts)
    evidence = f"{scored} generated tokens scored"
    return judge("scoring against generating", outcome.differences, happened, evidence)


def thread_counts(rig: Rig, cases: Cases) -> Result:
    usual = rig.runner.threads
    counts = sorted({1, 2, 3, usual})
    arrivals = [Arrival(cases.branch), Arrival(cases.sampled[1], tokens=6)]
    outcomes = [rig.play(Schedule(arrivals, threads=count)) for count in counts]
    seen = [outcome.threads for outcome in outcomes]
    differences = [difference for outcome in outcomes for difference in outcome.differences]
    return judge("thread counts", differences, seen == counts, f"threads a rank: {_list(seen)}")


def segments(rig: Rig, cases: Cases) -> Result:
    name, case = "several attention segments", cases.long
    if len(case.prompt) + case.tokens <= SEGMENT_TOKENS + 1:
        return Result(name, "skipped", f"the context holds one segment of {SEGMENT_TOKENS} tokens")
    arrivals = [Arrival(cases.short[0], tokens=12), Arrival(case, 1)]
    outcome = rig.play(Schedule(arrivals, {"max_num_batched_tokens": 101}))
    depth = max(outcome.runs[1].traces[0], default=0)
    count = -(-depth // SEGMENT_TOKENS)
    return judge(name, outcome.differences, count > 1, f"{depth} tokens in {count} segments")


def scripted_drafts(rig: Rig, cases: Cases) -> Result:
    drafted = [cases.short[0], cases.sampled[1], cases.sampled[2]]
    drafter = ScriptedDrafter(rig, drafted, seed=0)
    return _speculation("drafts, right and wrong", rig, drafted, drafter, rejections=True)


def ngram_drafts(rig: Rig, cases: Cases) -> Result:
    return _speculation("n-gram drafts", rig, [cases.repetitive, cases.short[1]], NgramDrafter())


def model_drafts(rig: Rig, cases: Cases) -> Result:
    if rig.draft is None:
        return Result("draft model", "skipped", "--draft-model names no whole model")
    drafter = ModelDrafter(rig.draft, rig.runner.spec.vocab_size)
    return _speculation("draft model", rig, [cases.repetitive, cases.sampled[2]], drafter)


def head_drafts(rig: Rig, cases: Cases) -> list[Result]:
    """The head drafts for sequences that are preempted, and that resume from the cache."""
    if rig.runner.head is None:
        return []
    drafted = (cases.short[0], cases.sampled[2], cases.short[1], cases.repetitive)
    settings = {"speculate": "auto", "enable_prefix_caching": True}
    outcome = rig.play(Schedule([Arrival(case) for case in drafted], settings, pages=8))
    stats = outcome.stats
    rejected = stats.drafted_tokens - stats.accepted_tokens
    evidence = f"{stats.accepted_tokens} draft tokens accepted and {rejected} rejected"
    evidence += f"; {stats.preemptions} preemptions"
    return [judge("draft head", outcome.differences, stats.drafted_tokens > 0, evidence)]


SCENARIOS: tuple[Scenario, ...] = (
    staggered,
    given_settings,
    batch_sizes,
    chunk_sizes,
    prefix_cache,
    next_turn,
    restart,
    shared_prompt,
    preemption,
    cancellation,
    sampling,
    scoring,
    thread_counts,
    segments,
    scripted_drafts,
    ngram_drafts,
    model_drafts,
    head_drafts,
    structured_output,
    exhausted_grammar,
    image_scenarios,
    adapter_scenarios,
)


def _past_the_window(rig: Rig, cases: Cases) -> tuple[Case, int]:
    """Return a first turn that is longer than any window of moderate size, and that window."""
    most = min(_LARGEST_WINDOW, cases.context - 4 * PAGE_TOKENS)
    window = max((group.window for group in rig.runner.groups if group.window <= most), default=0)
    first = cases.short[0]
    if window:
        first = Case("first turn", cases.passage(window + PAGE_TOKENS), first.params)
    return first, window


def _speculation(
    name: str, rig: Rig, drafted: list[Case], drafter: Drafter, rejections: bool = False
) -> Result:
    outcome = rig.play(Schedule([Arrival(case) for case in drafted], drafter=drafter))
    accepted, guessed = outcome.stats.accepted_tokens, outcome.stats.drafted_tokens
    happened = accepted > 0 and (guessed > accepted or not rejections)
    return judge(
        name, outcome.differences, happened, f"{accepted} of {guessed} draft tokens accepted"
    )


def _joined_and_left(name: str, outcome: Outcome, batch: int) -> Result:
    joins = {run.first_step for run in outcome.runs if run.first_step is not None}
    leaves = {run.last_step for run in outcome.runs if run.last_step is not None}
    largest = outcome.stats.largest_batch
    evidence = f"joined at steps {_list(joins)}, left at {_list(leaves)}; largest batch {largest}"
    happened = len(joins) == len(leaves) == len(outcome.runs) and largest >= batch
    return judge(name, outcome.differences, happened, evidence)


def _around(sizes: Iterable[int]) -> list[int]:
    return sorted({size + step for size in sizes for step in (-1, 0, 1)} - {0})


def _list(numbers: Iterable[int]) -> str:
    """Write numbers as ranges, such as "1-7, 11, 12"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 2 else ", ".join(map(str, r)) for r in runs)
