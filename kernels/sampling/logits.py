"""The passes over the whole vocabulary. A task is one block of one row."""

import numpy as np

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.runtime.plan import Operation, row
from cpuinfer.kernels.sampling.picks import (
    BLOCK,
    Pick,
    Sampling,
    drawn_logits,
    is_adjusted,
    row_peaks,
)
from cpuinfer.kernels.simd.functions import INFINITY, exp, load_until
from cpuinfer.kernels.simd.native import Bytes, Floats, Ints, copy, helper, present
from cpuinfer.kernels.simd.vectors import at_least, largest, select, splat, store, total

_FULL_MASS = 2.0**40
_LARGEST = np.finfo(np.float32).max


class Adjust(Operation):
    """Apply bias, then penalties, then masks, and find each block's largest logit."""

    sampling: Sampling

    def tasks(self, threads: int) -> int:
        return self.sampling.logits.count[0] * self.sampling.row_blocks

    def run(self, task: int, scratch: Bytes) -> None:
        sampling, block = self.sampling, self.sampling.blocks + task
        index, start, stop = _extent(sampling, task)
        pick, logits = sampling.picks + index, row(sampling.logits, index)
        block.raw_peak, block.finite = _peak(logits, start, stop)
        block.peak = block.raw_peak
        if is_adjusted(pick):
            adjusted = row(sampling.adjusted, index)
            copy(adjusted + start, logits + start, stop - start)
            _adjust(pick, adjusted, start, stop)
            block.peak, _ = _peak(adjusted, start, stop)


class Weigh(Operation):
    """Sum the raw softmax for logprobs; apply temperature and min-p for a draw.

    Masses are integers, so their sums are exact in any order.
    """

    sampling: Sampling

    def tasks(self, threads: int) -> int:
        return self.sampling.logits.count[0] * self.sampling.row_blocks

    def run(self, task: int, scratch: Bytes) -> None:
        sampling, block = self.sampling, self.sampling.blocks + task
        index, start, stop = _extent(sampling, task)
        pick, (finite, raw_peak, peak) = sampling.picks + index, row_peaks(sampling, index)
        if finite and pick.alternatives >= 0:
            logits, sums = row(sampling.logits, index), splat(0.0)
            for token in range(start, stop, LANES):
                sums = sums + exp(load_until(logits, token, stop, -INFINITY) - raw_peak)
            block.sum_exp = total(sums)
        if finite and pick.temperature > 0 and peak > -INFINITY:
            logits, masses = drawn_logits(sampling, index), row(sampling.masses, index)
            temperature, floor = pick.temperature, pick.min_p * _FULL_MASS
            for token in range(start, stop, LANES):
                x = load_until(logits, token, stop, -INFINITY)
                weights = exp((x - peak) / temperature) * _FULL_MASS
                store(masses, token, select(weights < floor, 0.0, weights))
            mass = 0
            for token in range(start, stop):
                mass += int(masses[token])
            block.mass = mass


@helper
def _extent(sampling: Sampling, task: int) -> tuple[int, int, int]:
    start = task % sampling.row_blocks * BLOCK
    return task // sampling.row_blocks, start, min(start + BLOCK, sampling.logits.width)


@helper
def _peak(logits: Floats, start: int, stop: int) -> tuple[float, bool]:
    """Return the largest logit, and whether all are finite."""
    peaks, poison = splat(-INFINITY), splat(0.0)
    for token in range(start, stop, LANES):
        x = load_until(logits, token, stop, logits[start])
        peaks, poison = at_least(peaks, x), poison + x * 0.0
    return largest(peaks), total(poison) == 0


@helper
def _below(tokens: Ints, count: int, limit: int) -> int:
    """Count the ascending `tokens` that are below `limit`."""
    low, high = 0, count
    while low < high:
        middle = (low + high) // 2
        if tokens[middle] < limit:
            low = middle + 1
        else:
            high = middle
    return low


@helper
def _penalize(pick: Pick, logits: Floats, start: int, stop: int) -> None:
    """Walk the prompt's tokens and the answer's side by side, so that each is met once."""
    prompted, answered = pick.prompted, pick.answered
    p = _below(prompted, pick.prompted_count, start)
    a = _below(answered, pick.answered_count, start)
    while True:
        in_answer = answered[a] if a < pick.answered_count else stop
        in_prompt = prompted[p] if p < pick.prompted_count else stop
        token = min(in_answer, in_prompt)
        if token >= stop:
            return
        x = logits[token]
        x = x / pick.repetition_penalty if x > 0 else x * pick.repetition_penalty
        if token == in_answer:
            x = x - pick.frequency_penalty * np.float32(pick.counts[a]) - pick.presence_penalty
        logits[token] = min(max(x, -_LARGEST), _LARGEST)
        p, a = p + (token == in_prompt), a + (token == in_answer)


@helper
def _adjust(pick: Pick, logits: Floats, start: int, stop: int) -> None:
    biased, count = pick.biased, pick.bias_count
    for index in range(_below(biased, count, start), _below(biased, count, stop)):
        logits[biased[index]] += pick.biases[index]
    _penalize(pick, logits, start, stop)
    banned, count = pick.banned, pick.banned_count
    for index in range(_below(banned, count, start), _below(banned, count, stop)):
        logits[banned[index]] = -INFINITY
    if present(pick.allowed):
        for token in range(start, stop):
            if not pick.allowed[token >> 5] >> (token & 31) & 1:
                logits[token] = -INFINITY
