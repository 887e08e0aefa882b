"""Times two functions in pairs, alternating which runs first."""

from collections.abc import Callable
from statistics import median


def report(name: str, pairs: int, ours: Callable[[], float], plain: Callable[[], float]) -> None:
    ratios = []
    for pair in range(pairs):
        times = {run: run() for run in ((ours, plain) if pair % 2 else (plain, ours))}
        ratios.append(times[plain] / times[ours])
    print(f"{name}: {median(ratios):.3f} times the speed ({min(ratios):.3f} to {max(ratios):.3f})")
