"""Computes RoPE frequencies that are equal on every machine.

The steps and their fp32 roundings follow transformers, since models were trained with those. Powers
and logarithms come from `decimal`; every other operation is rounded exactly by IEEE 754.
"""

import math
from collections.abc import Callable
from decimal import ROUND_HALF_EVEN, Context, Decimal
from typing import NamedTuple

import numpy as np

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.model.spec import Rope

_ORIGINAL = "original_max_position_embeddings"


class _RopeConfig(NamedTuple):
    fields: ConfigFields
    theta: float
    size: int  # The number of rotary dimensions in a head.
    positions: int  # max_position_embeddings
    length: int  # The length that variants which depend on one are fixed at.

    @property
    def original(self) -> int:
        return self.fields.integer(_ORIGINAL, self.positions, minimum=2)


def rope_type(fields: ConfigFields) -> str:
    key = "rope_type" if fields.get("rope_type") is not None else "type"
    return str(fields.choice(key, *_VARIANTS, default="default"))


def read_rope(fields: ConfigFields, head_size: int, positions: int, length: int) -> Rope:
    """Computes a head's RoPE from `fields`, in the form of transformers 5's `rope_parameters`."""
    variant, keys = _VARIANTS[rope_type(fields)]
    part = 1.0 if variant is _proportional else fields.number("partial_rotary_factor", 1.0)
    for key, value in fields.values.items():
        if value is not None and key not in keys and key not in _COMMON_KEYS:
            raise fields.unsupported(key)
    size = int(head_size * part)
    if size % 2 or not 2 < size <= head_size:
        raise fields.invalid(
            "partial_rotary_factor", f"such that RoPE turns an even part of a head of {head_size}"
        )
    if (theta := fields.number("rope_theta")) <= 1:
        raise fields.invalid("rope_theta", "above 1")
    with np.errstate(all="ignore"):
        frequencies, amplitude = variant(_RopeConfig(fields, theta, size, positions, length))
    if not np.isfinite(frequencies).all():
        raise fields.invalid("factor", "such that RoPE's frequencies are finite")
    return Rope(tuple(frequencies.tolist()), float(np.float32(amplitude)))


def context_lengths(fields: ConfigFields, positions: int) -> tuple[int, int]:
    """Returns the context to serve by default, and the longest that may be asked for.

    Under linear and dynamic scaling, configs disagree on whether `positions` includes the factor.
    """
    kind = rope_type(fields)
    if kind == "yarn" and fields.get("factor") is not None:
        stretched = int(fields.integer(_ORIGINAL, positions) * fields.number("factor"))
        return max(positions, stretched), max(positions, stretched)
    if kind in ("linear", "dynamic"):
        return positions, max(positions, int(positions * fields.number("factor")))
    return positions, positions


def length_notices(fields: ConfigFields, positions: int, length: int) -> tuple[str, ...]:
    """Says when RoPE is fixed at its long-context frequencies.

    transformers switches them as a sequence grows, which would change the sequence's past.
    """
    trained = {"longrope": fields.integer(_ORIGINAL, positions), "dynamic": positions}
    limit = trained.get(rope_type(fields), length)
    if length <= limit:
        return ()
    return (
        f"RoPE uses its long-context frequencies at every position; for texts of up to {limit} "
        f"tokens, --max-model-len {limit} gives the short ones, as transformers does",
    )


def yarn_mscale(factor: float, weight: float) -> float:
    """Computes YaRN's attention scale for a context that is stretched by `factor`."""
    return 0.1 * weight * exact_log(factor) + 1 if factor > 1 else 1.0


def _context() -> Context:
    return Context(prec=34, rounding=ROUND_HALF_EVEN, traps=[])


def exact_log(value: float) -> float:
    return float(_context().ln(Decimal.from_float(value)))


def _power(base: float, exponent: float) -> float:
    return float(_context().power(Decimal.from_float(base), Decimal.from_float(exponent)))


def _periods(theta: float, size: int) -> np.ndarray:
    """Computes the positions per radian of each pair of dimensions."""
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    base = float(np.float32(theta))
    return np.array([_power(base, exponent) for exponent in exponents.tolist()], np.float32)


def _default(rope: _RopeConfig) -> tuple[np.ndarray, float]:
    return 1 / _periods(rope.theta, rope.size), 1.0


def _linear(rope: _RopeConfig) -> tuple[np.ndarray, float]:
    return 1 / _periods(rope.theta, rope.size) / rope.fields.number("factor"), 1.0


def _proportional(rope: _RopeConfig) -> tuple[np.ndarray, float]:
    """Computes a whole head's frequencies, and zeroes all but the fastest."""
    if (part := rope.fields.number("partial_rotary_factor", 1.0)) > 1:
        raise rope.fields.invalid("partial_rotary_factor", "at most 1")
    frequencies = 1 / _periods(rope.theta, rope.size) / rope.fields.number("factor", 1.0)
    frequencies[int(part * rope.size // 2) :] = 0
    return frequencies, 1.0


def _dynamic(rope: _RopeConfig) -> tuple[np.ndarray, float]:
    factor = rope.fields.number("factor")
    stretch = factor * max(rope.length, rope.positions) / rope.positions - (factor - 1)
    return 1 / _periods(rope.theta * _power(stretch, rope.size / (rope.size - 2)), rope.size), 1.0


def _llama3(rope: _RopeConfig) -> tuple[np.ndarray, float]:
    factor = rope.fields.number("factor")
    low, high = rope.fields.number("low_freq_factor"), rope.fields.number("high_freq_factor")
    if high < low:
        raise rope.fields.invalid("high_freq_factor", "at least low_freq_factor")
    plain = 1 / _periods(rope.theta, rope.size)
    wavelengths = 1 / plain * math.tau
    kept = (1 / wavelengths * rope.original - low) / (high - low)
    blended = (1 - kept) * plain / factor + kept * plain
    bands = [wavelengths > rope.original / low, wavelengths < rope.original / high]
    return np.select(bands, [plain / factor, plain], blended), 1.0


def _yarn(rope: _RopeConfig) -> tuple[np.ndarray, float]:
    factor = rope.fields.number("factor", rope.positions / rope.original)

    def correction_dim(key: str, default: float) -> float:
        rotations = rope.fields.number(key, default, zero=True) or default
        return (
            rope.size
            * exact_log(rope.original / (rotations * math.tau))
            / (2 * exact_log(rope.theta))
        )

    low, high = correction_dim("beta_fast", 32), correction_dim("beta_slow", 1)
    if rope.fields.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.size - 1)
    ramp = (np.arange(rope.size // 2, dtype=np.float32) - low) / (high - low or 0.001)
    kept = 1 - np.clip(ramp, 0, 1)
    periods = _periods(rope.theta, rope.size)
    mscale, all_dim = (
        rope.fields.number(key, 0, zero=True) for key in ("mscale", "mscale_all_dim")
    )
    amplitude = (
        yarn_mscale(factor, mscale) / yarn_mscale(factor, all_dim)
        if mscale and all_dim
        else yarn_mscale(factor, 1)
    )
    return (
        1 / (factor * periods) * (1 - kept) + 1 / periods * kept,
        rope.fields.number("attention_factor", amplitude),
    )


def _longrope(rope: _RopeConfig) -> tuple[np.ndarray, float]:
    factor = rope.fields.number("factor", rope.positions / rope.original)
    amplitude = math.sqrt(1 + exact_log(factor) / exact_log(rope.original)) if factor > 1 else 1.0
    key = "long_factor" if rope.length > rope.original else "short_factor"
    stretches = np.array(rope.fields.numbers(key, rope.size // 2), np.float32)
    return (
        1 / (stretches * _periods(rope.theta, rope.size)),
        rope.fields.number("attention_factor", amplitude),
    )


# The mrope keys say which dimensions follow an image's axes. In text, all axes are the position.
_COMMON_KEYS = (
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL),
    *("mrope_section", "mrope_interleaved"),
)
_YARN_KEYS = (
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("finetuned", "attn_factor"),  # transformers ignores these.
)
_VARIANTS: dict[str, tuple[Callable[[_RopeConfig], tuple[np.ndarray, float]], tuple[str, ...]]] = {
    "default": (_default, ()),
    "mrope": (_default, ()),
    "linear": (_linear, ("factor",)),
    "proportional": (_proportional, ("factor",)),
    "dynamic": (_dynamic, ("factor",)),
    "llama3": (_llama3, ("factor", "low_freq_factor", "high_freq_factor")),
    "yarn": (_yarn, ("factor", "attention_factor", *_YARN_KEYS)),
    "longrope": (_longrope, ("factor", "attention_factor", "short_factor", "long_factor")),
}
