"""Choose each row's token and give its logprobs, once `Adjust` and `Weigh` have run.

Logprobs are the raw model's. A draw applies bias, penalties, masks, temperature, min-p, top-k and
top-p, in that order, then walks the remaining tokens by id to a random point in their mass.
"""

import numpy as np

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.runtime.plan import Operation, row
from cpuinfer.kernels.sampling.picks import (
    BLOCK,
    MAX_ALTERNATIVES,
    NONE_ALLOWED,
    NOT_FINITE,
    Sampling,
    drawn_logits,
    row_peaks,
)
from cpuinfer.kernels.sampling.selection import DIGITS, cutoff, keep_from, key_token, make_key
from cpuinfer.kernels.simd.functions import INFINITY, log
from cpuinfer.kernels.simd.native import Bytes, Floats, Ints, Longs, as_longs, helper
from cpuinfer.kernels.simd.vectors import any_lane, load

_REACH = 4.0  # Filters look this many nats below the best token first, then ever further.
_MASSLESS = 28.0  # exp(-28) is less than 2**-40.


class Sample(Operation):
    sampling: Sampling

    def tasks(self, threads: int) -> int:
        return self.sampling.logits.count[0]

    def run(self, task: int, scratch: Bytes) -> None:
        sampling, pick = self.sampling, self.sampling.picks + task
        logits, vocab = row(sampling.logits, task), sampling.logits.width
        tokens = sampling.tokens + task * (1 + MAX_ALTERNATIVES)
        logprobs = sampling.logprobs + task * (1 + MAX_ALTERNATIVES)
        finite, raw_peak, peak = row_peaks(sampling, task)
        if not finite or peak == -INFINITY:
            tokens[0] = NONE_ALLOWED if finite else NOT_FINITE
            return
        if pick.known >= 0:
            tokens[0] = pick.known
        elif pick.temperature == 0:
            tokens[0] = _greedy(sampling, task, peak)
        else:
            tokens[0] = _draw(sampling, task, peak, as_longs(scratch))
        if pick.alternatives >= 0:
            count, sum_exp = min(pick.alternatives, vocab), 0.0
            _best(logits, vocab, count, tokens + 1)
            sampling.ranks[task] = _rank(logits, vocab, tokens[0])
            for block in range(task * sampling.row_blocks, (task + 1) * sampling.row_blocks):
                sum_exp += (sampling.blocks + block).sum_exp
            log_sum = log(sum_exp)
            for index in range(1 + count):
                logprobs[index] = np.float64(logits[tokens[index]]) - raw_peak - log_sum

    def scratch_bytes(self) -> int:
        return 8 * (3 * self.sampling.logits.width + DIGITS)


@helper
def _best(logits: Floats, vocab: int, count: int, best: Ints) -> None:
    """List the tokens of the `count` largest logits, by insertion; ties go to the lowest id."""
    found, floor = 0, -INFINITY
    for start in range(0, vocab if count else 0, LANES):
        if any_lane(load(logits, start) > floor):
            for token in range(start, min(vocab, start + LANES)):
                if logits[token] > floor:
                    place = min(found, count - 1)
                    while place and logits[best[place - 1]] < logits[token]:
                        best[place] = best[place - 1]
                        place -= 1
                    best[place], found = token, found + 1
                    if found >= count:
                        floor = logits[best[count - 1]]


@helper
def _rank(logits: Floats, vocab: int, token: int) -> int:
    """Return a token's place in the order of `_best`."""
    rank, logit = 1, logits[token]
    for other in range(token):
        rank += logits[other] >= logit
    for other in range(token + 1, vocab):
        rank += logits[other] > logit
    return rank


@helper
def _greedy(sampling: Sampling, index: int, peak: float) -> int:
    logits, token = drawn_logits(sampling, index), 0
    block = sampling.blocks + index * sampling.row_blocks
    while block.peak < peak:
        block, token = block + 1, token + BLOCK
    while logits[token] < peak:
        token += 1
    return token


@helper
def _draw(sampling: Sampling, index: int, peak: float, room: Longs) -> int:
    pick, vocab = sampling.picks + index, sampling.logits.width
    block, whole = sampling.blocks + index * sampling.row_blocks, 0
    for number in range(sampling.row_blocks):
        whole += (block + number).mass
    point = _uniform(pick.seed, pick.choice, pick.position)
    top_k = pick.top_k if pick.top_k < vocab else 0

    if top_k or pick.top_p < 1:
        keys, masses, room = room, room + vocab, room + 2 * vocab
        count, mass, reach = 0, 0, 0.0
        while mass < whole and (count < top_k if top_k else mass < _share(pick.top_p, whole)):
            reach += _REACH
            floor = peak - reach * pick.temperature if reach < _MASSLESS else -INFINITY
            count, mass = _candidates(sampling, index, floor, keys, masses)
        if 0 < top_k < count:
            smallest = cutoff(keys, masses, count, top_k, False, room)
            count, mass = keep_from(keys, masses, count, smallest)
        if pick.top_p < 1:
            goal = _share(pick.top_p, mass if top_k else whole)
            count, mass = keep_from(
                keys, masses, count, cutoff(keys, masses, count, goal, True, room)
            )
        left, place = min(mass - 1, int(point * mass)), 0
        while left >= masses[place]:
            left, place = left - masses[place], place + 1
        return key_token(keys[place])

    weights, left, token = row(sampling.masses, index), min(whole - 1, int(point * whole)), 0
    while left >= block.mass:
        left, block, token = left - block.mass, block + 1, token + BLOCK
    while left >= int(weights[token]):
        left, token = left - int(weights[token]), token + 1
    return token


@helper
def _share(part: float, mass: int) -> int:
    return max(1, int(np.float64(part) * mass))


@helper
def _candidates(
    sampling: Sampling, index: int, floor: float, keys: Longs, masses: Longs
) -> tuple[int, int]:
    """List, by id, the tokens that have mass and a logit above `floor`. Gives count and mass."""
    logits, weights = drawn_logits(sampling, index), row(sampling.masses, index)
    vocab, bound = sampling.logits.width, np.float32(floor)
    count = mass = 0
    for start in range(0, vocab, LANES):
        if any_lane(load(logits, start) > bound):
            for token in range(start, min(vocab, start + LANES)):
                if logits[token] > bound and weights[token] >= 1:
                    keys[count], masses[count] = make_key(logits[token], token), weights[token]
                    count, mass = count + 1, mass + masses[count]
    return count, mass


@helper
def _uniform(seed: int, choice: int, position: int) -> float:
    """Return a number in [0, 1), by passing each input through SplitMix64's mixing function."""
    state = np.uint64(0)
    for value in (seed, choice, position):
        state = (state ^ np.uint64(value)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return np.float64(state >> np.uint64(11)) * 2.0**-53
