"""What is asked of each row of logits, and the tables that the sampling kernels share."""

import numpy as np

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.kernels.runtime.plan import Rows, make_rows, row
from cpuinfer.kernels.simd.native import Floats, Ints, Struct, helper, present

MAX_ALTERNATIVES = 20
NOT_FINITE, NONE_ALLOWED = -1, -2  # In place of a token.
BLOCK = 256 * LANES  # Tokens. A block is summed down 16 lanes, then by the tree; blocks in order.


class Pick(Struct):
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
    prompted: Ints  # A `Tally`, under penalties. All lists of tokens ascend.
    prompted_count: int
    answered: Ints
    answered_count: int
    counts: Ints
    biased: Ints
    biases: Floats
    bias_count: int
    banned: Ints
    banned_count: int
    allowed: Ints  # A bit a token, or none.


class LogitSlice(Struct):
    """What one block of one row holds."""

    finite: bool
    raw_peak: float
    peak: float  # After bias, penalties and masks.
    sum_exp: float
    mass: int


class Sampling(Struct):
    logits: Rows
    adjusted: Rows  # Used for the rows that have bias, penalties or masks.
    masses: Rows  # A token's weight as a share of 2**40, the best one's; fractions do not count.
    picks: Pick
    blocks: LogitSlice  # [row][block]
    row_blocks: int
    tokens: Ints  # [row][1 + MAX_ALTERNATIVES]: the token, then the best ones
    logprobs: Floats  # Likewise.
    ranks: Ints  # [row]: the token's place by logit, from 1


def make_sampling(logits: Rows, picks: np.ndarray) -> Sampling:
    rows, row_blocks = len(picks), -(-logits.width // BLOCK)
    return Sampling(
        logits=logits,
        adjusted=make_rows(rows, logits.width, logits.count),
        masses=make_rows(rows, logits.width, logits.count),
        picks=Pick.array(picks),
        blocks=LogitSlice.array(allocate((rows, row_blocks), LogitSlice.dtype)),
        row_blocks=row_blocks,
        tokens=allocate((rows, 1 + MAX_ALTERNATIVES), np.int32),
        logprobs=allocate((rows, 1 + MAX_ALTERNATIVES), np.float32),
        ranks=allocate(rows, np.int32),
    )


@helper
def is_adjusted(pick: Pick) -> bool:
    listed = pick.prompted_count + pick.answered_count + pick.bias_count + pick.banned_count
    return listed > 0 or present(pick.allowed)


@helper
def drawn_logits(sampling: Sampling, index: int) -> Floats:
    return row(sampling.adjusted if is_adjusted(sampling.picks + index) else sampling.logits, index)


@helper
def row_peaks(sampling: Sampling, index: int) -> tuple[bool, float, float]:
    """Return whether the raw row is finite, its largest logit, and the largest adjusted one."""
    first = sampling.blocks + index * sampling.row_blocks
    finite, raw_peak, peak = first.finite, first.raw_peak, first.peak
    for number in range(1, sampling.row_blocks):
        block = first + number
        finite &= block.finite
        raw_peak, peak = max(raw_peak, block.raw_peak), max(peak, block.peak)
    return finite != 0, raw_peak, peak
