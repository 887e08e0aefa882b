"""The best tokens of a row without sorting it. A key orders tokens by logit, then by lowest id."""

from cpuinfer.kernels.simd.native import Longs, helper
from cpuinfer.kernels.simd.vectors import float_bits

_ID_MASK = (1 << 30) - 1
_KEY_BITS = 62
_DIGIT_BITS = 11
DIGITS = 1 << _DIGIT_BITS


@helper
def make_key(logit: float, token: int) -> int:
    bits = float_bits(logit)
    ordered = bits if bits >= 0 else -(bits & 0x7FFFFFFF)  # Both zeros become 0.
    return (ordered + (1 << 31)) << 30 | _ID_MASK - token


@helper
def key_token(key: int) -> int:
    return _ID_MASK - (key & _ID_MASK)


@helper
def cutoff(keys: Longs, masses: Longs, count: int, goal: int, by_mass: bool, room: Longs) -> int:
    """Find the largest key at which the keys from the top number `goal`, or have that mass.

    Each round sorts the remaining keys into bins by one digit and keeps one bin. Masses are
    integers, so their sums have no order. `room` holds DIGITS + count numbers.
    """
    bins, left = room, room + DIGITS
    for index in range(count):
        left[index] = index
    shift = _KEY_BITS
    while count > 1:
        shift = max(0, shift - _DIGIT_BITS)
        for digit in range(DIGITS):
            bins[digit] = 0
        for index in range(count):
            bins[keys[left[index]] >> shift & DIGITS - 1] += masses[left[index]] if by_mass else 1
        digit = DIGITS - 1
        while bins[digit] < goal:
            goal -= bins[digit]
            digit -= 1
        kept = 0
        for index in range(count):
            left[kept] = left[index]
            kept += keys[left[index]] >> shift & DIGITS - 1 == digit
        count = kept
    return keys[left[0]]


@helper
def keep_from(keys: Longs, masses: Longs, count: int, smallest: int) -> tuple[int, int]:
    """Drop the keys below `smallest`, in place. Returns the count and mass of the others."""
    kept = mass = 0
    for index in range(count):
        if keys[index] >= smallest:
            keys[kept], masses[kept] = keys[index], masses[index]
            mass += masses[index]
            kept += 1
    return kept, mass
