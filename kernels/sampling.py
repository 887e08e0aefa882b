"""From a row of logits to a token and logprobs.

Logprobs are the raw model's. A draw applies, in order: bias, penalties, masks, temperature, min-p,
top-k, top-p. Probabilities then become 40-bit integers, whose sums are exact in any order.
"""

import numpy as np

from cpuinfer.kernels.functions import INFINITY, exp, load_until, log
from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.native import (
    Bytes,
    Floats,
    Ints,
    Longs,
    Struct,
    as_floats,
    as_ints,
    as_longs,
    copy,
    helper,
    present,
)
from cpuinfer.kernels.plan import Operation, Rows, row
from cpuinfer.kernels.selection import DIGITS, cutoff, keep_from, key_token, make_key
from cpuinfer.kernels.vectors import any_lane, at_least, fma, largest, load, splat, store, total

MAX_ALTERNATIVES = 20
NOT_FINITE, NONE_ALLOWED = -1, -2  # In place of a token.
_SUM_BLOCK = 4096  # A block is summed down 16 lanes, then by the tree; blocks are added in order.
_FULL_MASS = 2.0**40
_LARGEST = np.finfo(np.float32).max


class Pick(Struct):
    """What to do with one row."""

    known: int  # The token to score, or -1 to draw one.
    alternatives: int  # -1 if no logprobs are wanted.
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    choice: int
    position: int
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    history: Ints  # [position], under penalties
    prompt_length: int
    biased: Ints
    biases: Floats
    bias_count: int
    banned: Ints
    banned_count: int
    allowed: Ints  # A bit a token, or none.


class Sample(Operation):
    logits: Rows
    picks: Pick
    tokens: Ints  # [row][1 + MAX_ALTERNATIVES]: the token, then the best ones
    logprobs: Floats  # Likewise.

    def tasks(self, threads: int) -> int:
        return self.logits.count[0]

    def run(self, task: int, scratch: Bytes) -> None:
        pick, logits, vocab = self.picks + task, row(self.logits, task), self.logits.width
        tokens = self.tokens + task * (1 + MAX_ALTERNATIVES)
        logprobs = self.logprobs + task * (1 + MAX_ALTERNATIVES)
        peak, finite = _peak(logits, vocab)
        if not finite:
            tokens[0] = NOT_FINITE
            return
        tokens[0] = pick.known if pick.known >= 0 else _draw(pick, logits, vocab, peak, scratch)
        if tokens[0] >= 0 and pick.alternatives >= 0:
            count = min(pick.alternatives, vocab)
            _best(logits, vocab, count, tokens + 1)
            log_sum = log(_sum_exp(logits, vocab, peak))
            for index in range(1 + count):
                logprobs[index] = np.float64(logits[tokens[index]]) - peak - log_sum

    def scratch_bytes(self) -> int:
        return 28 * (self.logits.width + 2 * LANES) + 8 * DIGITS


@helper
def _peak(logits: Floats, vocab: int) -> tuple[float, bool]:
    peaks, poison = splat(-INFINITY), splat(0.0)
    for index in range(0, vocab, LANES):
        x = load_until(logits, index, vocab, logits[0])
        peaks, poison = at_least(peaks, x), poison + x * 0.0
    return largest(peaks), total(poison) == 0


@helper
def _sum_exp(logits: Floats, vocab: int, peak: float) -> float:
    result = 0.0
    for start in range(0, vocab, _SUM_BLOCK):
        sums = splat(0.0)
        for index in range(start, min(vocab, start + _SUM_BLOCK), LANES):
            sums = sums + exp(load_until(logits, index, vocab, -INFINITY) - peak)
        result += total(sums)
    return result


@helper
def _best(logits: Floats, vocab: int, count: int, best: Ints) -> None:
    """The `count` largest of the logits above minus infinity, by insertion; ties to the lowest id."""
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
def _draw(pick: Pick, logits: Floats, vocab: int, peak: float, scratch: Bytes) -> int:
    size = (vocab + 2 * LANES) // LANES * LANES
    keys = as_longs(scratch + 4 * size)
    masses, room = keys + size, keys + 2 * size
    if pick.bias_count or pick.banned_count or present(pick.history) or present(pick.allowed):
        copy(as_floats(scratch), logits, vocab)
        logits = as_floats(scratch)
        _adjust(pick, logits, vocab, as_ints(keys))
        peak, _ = _peak(logits, vocab)
        if peak == -INFINITY:
            return NONE_ALLOWED
    if pick.temperature == 0:
        _best(logits, vocab, 1, as_ints(keys))
        return as_ints(keys)[0]

    count, mass = _candidates(pick, logits, vocab, peak, keys, masses, as_floats(room))
    for by_mass in (False, True):
        goal = max(1, int(np.float64(pick.top_p) * mass)) if by_mass else pick.top_k
        if pick.top_p < 1 if by_mass else 0 < goal < count:
            smallest = cutoff(keys, masses, count, goal, by_mass, room)
            count, mass = keep_from(keys, masses, count, smallest)
    left = min(mass - 1, int(_uniform(pick.seed, pick.choice, pick.position) * mass))
    index = 0
    while left >= masses[index]:
        left -= masses[index]
        index += 1
    return key_token(keys[index])


@helper
def _adjust(pick: Pick, logits: Floats, vocab: int, seen: Ints) -> None:
    for index in range(pick.bias_count):
        logits[pick.biased[index]] += pick.biases[index]
    if present(pick.history):
        history = pick.history
        for index in range(pick.position):
            seen[history[index]] = 0
        for index in range(pick.prompt_length, pick.position):
            seen[history[index]] += 1
        for index in range(pick.position):
            token = history[index]
            if seen[token] >= 0:
                x, penalty = logits[token], pick.repetition_penalty
                x = x / penalty if x > 0 else x * penalty
                if seen[token]:
                    x = x - pick.frequency_penalty * np.float32(seen[token]) - pick.presence_penalty
                logits[token], seen[token] = min(max(x, -_LARGEST), _LARGEST), -1
    for index in range(pick.banned_count):
        logits[pick.banned[index]] = -INFINITY
    if present(pick.allowed):
        for token in range(vocab):
            if not pick.allowed[token >> 5] >> (token & 31) & 1:
                logits[token] = -INFINITY


@helper
def _candidates(
    pick: Pick, logits: Floats, vocab: int, peak: float, keys: Longs, masses: Longs, spare: Floats
) -> tuple[int, int]:
    """List, by id, the tokens that min-p leaves and that have mass. The best one always does."""
    count = mass = 0
    floor = np.float32(max(1.0, pick.min_p * _FULL_MASS))
    for start in range(0, vocab, LANES):
        x = load_until(logits, start, vocab, -INFINITY)
        weights = exp((x - peak) / pick.temperature) * _FULL_MASS
        if any_lane(weights > floor * 0.5):
            store(spare, 0, weights)
            for lane in range(LANES):
                keep = spare[lane] >= floor
                keys[count], masses[count] = (
                    make_key(logits[start + lane], start + lane),
                    spare[lane],
                )
                mass += masses[count] * keep
                count += keep
    return count, mass


@helper
def _uniform(seed: int, choice: int, position: int) -> float:
    """In [0, 1). Each input goes through SplitMix64's mixing function in turn."""
    state = np.uint64(0)
    for value in (seed, choice, position):
        state = (state ^ np.uint64(value)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return np.float64(state >> np.uint64(11)) * 2.0**-53
