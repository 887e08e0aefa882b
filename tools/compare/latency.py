"""A serving run's figures, from the times of its tokens."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

_MILLISECONDS = ", ms"


def serving_figures(starts: Sequence[float], times: Sequence[Sequence[float]]) -> dict[str, float]:
    firsts = [token_times[0] - start for start, token_times in zip(starts, times, strict=True)]
    gaps = [later - earlier for token_times in times for earlier, later in pairwise(token_times)]
    seconds = max(token_times[-1] for token_times in times) - starts[0]
    figures = {"Output tokens/s": sum(map(len, times)) / seconds}
    for name, values in (("First token", firsts), ("Inter-token", gaps)):
        for title, percent in (("median", 50), ("p99", 99)) if values else ():
            figures[f"{name} {title}{_MILLISECONDS}"] = 1000 * float(np.percentile(values, percent))
    return figures


def is_latency(title: str) -> bool:
    return title.endswith(_MILLISECONDS)
