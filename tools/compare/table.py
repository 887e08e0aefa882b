"""A summary as Markdown."""

from collections.abc import Iterator, Sequence
from statistics import median

from .engines import REFERENCE, is_peer
from .machine import BUSY_CORES
from .summary import Row, Summary


def markdown(summary: Summary, baseline: str | None = None) -> str:
    header = ["Weights", "Engine", *summary.cells]
    counts = {len(summary.values(row, cell)) for row in summary.rows for cell in summary.cells}
    rounds = " to ".join(map(str, sorted({min(counts, default=0), max(counts, default=0)})))
    medians = [
        [row[1], row[0], *(_spread(summary.values(row, cell), 1) for cell in summary.cells)]
        for row in summary.rows
    ]
    parts = [
        f"### {summary.title}",
        f"{summary.runs[0].workload} Median (lowest to highest); rounds: {rounds}.",
        _table(header, medians),
    ]
    if ratios := list(_ratio_rows(summary, baseline)):
        caption = f"Times as fast as {baseline or 'the fastest peer'}, round by round:"
        parts += [caption, _table(header, ratios)]
    return "\n\n".join([*parts, "\n".join(_notes(summary))]) + "\n"


def figure(value: float, decimals: int) -> str:
    return f"{value:.{0 if value >= 100 else decimals}f}"


def _ratio_rows(summary: Summary, baseline: str | None) -> Iterator[list[str]]:
    for row in summary.rows:
        if baseline or not is_peer(row[0]):
            texts = [_ratio(summary, row, cell, baseline) for cell in summary.cells]
            if any(texts):
                yield [row[1], row[0], *texts]


def _ratio(summary: Summary, row: Row, cell: str, baseline: str | None) -> str:
    if baseline:
        engine, _, dtype = baseline.partition("/")
        other = (engine, dtype or row[1])
        return "" if other == row else _spread(summary.ratios(row, other, cell), 2)
    peer = summary.fastest_peer(row[1], cell)
    text = _spread(summary.ratios(row, peer, cell), 2)
    return f"{text} {peer[0]}" if peer and text else ""


def _spread(values: Sequence[float], decimals: int) -> str:
    if not values:
        return ""
    middle, low, high = (figure(pick(values), decimals) for pick in (median, min, max))
    return middle if len(values) == 1 else f"{middle} ({low}-{high})"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _notes(summary: Summary) -> Iterator[str]:
    engines = {label: facts for run in summary.runs for label, facts in run.engines.items()}
    yield from dict.fromkeys(
        f"- {label.partition('/')[0]}: {facts['version']}" for label, facts in engines.items()
    )
    for label, facts in engines.items():
        if "cosines" in facts:
            least, mean = facts["cosines"]
            yield f"- {label}: cosine with {REFERENCE}, least {least:.6f} and mean {mean:.6f}"
    for run in summary.runs:
        yield from (f"- {label} failed: {why}" for label, why in run.failures.items())
    samples = [sample for run in summary.runs for sample in run.samples]
    if busy := sum(sample.busy_cores >= BUSY_CORES for sample in samples):
        yield f"- The machine was not quiet before {busy} of {len(samples)} samples."
