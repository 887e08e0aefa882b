"""How a request's tokens are chosen, and when it stops."""

import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from cpuinfer.errors import RequestError

MAX_LOGPROBS = 20
_MAX_BIAS = 100.0
_INT32_MAX = 2**31 - 1
_INT64_MAX = 2**63 - 1


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Checked and normalised as it is made; a wrong type or range raises `RequestError`."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    max_tokens: int | None = 16  # None is the rest of the context.
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    logprobs: int | None = None  # The number of alternatives beside each generated token.
    prompt_logprobs: int | None = None

    def __post_init__(self) -> None:
        def check(name: str, rule: Callable[..., Any], *limits: Any) -> None:
            object.__setattr__(self, name, rule(name, getattr(self, name), *limits))

        check("n", _integer, 1)
        check("temperature", _number, "at least 0", lambda x: x >= 0)
        check("top_p", _number, "above 0 and at most 1", lambda x: 0 < x <= 1)
        check("top_k", _top_k)
        check("min_p", _number, "from 0 to 1", lambda x: 0 <= x <= 1)
        check("seed", _seed)
        for name in ("presence_penalty", "frequency_penalty"):
            check(name, _number, "from -2 to 2", lambda x: -2 <= x <= 2)
        check("repetition_penalty", _number, "above 0", lambda x: x > 0)
        check("logit_bias", _biases)
        check("min_tokens", _integer, 0)
        check("ignore_eos", _flag)
        check("stop", _strings)
        check("stop_token_ids", _token_ids)
        check("include_stop_str_in_output", _flag)
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                check(name, _integer, 0, MAX_LOGPROBS)
        if self.max_tokens is not None:
            check("max_tokens", _integer, 0)
            if self.min_tokens > self.max_tokens:
                wanted = f"at most max_tokens ({_shown(self.max_tokens)})"
                raise _refusal("min_tokens", self.min_tokens, wanted)


def is_integer(value: object) -> bool:
    """True for Python's and NumPy's integers, but not for booleans."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def _shown(value: object) -> str:
    return reprlib.repr(value).encode(errors="backslashreplace").decode()


def _refusal(name: str, value: object, wanted: str) -> RequestError:
    return RequestError(f"{name} must be {wanted}, not {_shown(value)}", name)


def _integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    if is_integer(value) and value >= low and (high is None or value <= high):
        return int(value)
    limits = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise _refusal(name, value, f"an integer {limits}")


def _float(value: Any) -> float:
    """NaN for what is not a number."""
    if not isinstance(value, Real) or isinstance(value, bool):
        return math.nan
    try:
        return float(value)
    except OverflowError:
        return -math.inf if value < 0 else math.inf


def _number(name: str, value: Any, limits: str, within: Callable[[float], bool]) -> float:
    number = _float(value)
    if math.isfinite(number) and within(number):
        return number
    raise _refusal(name, value, f"a finite number, {limits}")


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise _refusal(name, value, "true or false")
    return value


def _top_k(name: str, value: Any) -> int:
    return min(max(_integer(name, value, -1), 0), _INT32_MAX)


def _seed(name: str, value: Any) -> int | None:
    seed = -1 if value is None else _integer(name, value, -_INT64_MAX - 1, _INT64_MAX)
    return None if seed == -1 else seed


def _biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping | None):
        raise _refusal(name, value, "a mapping from token ids to numbers")
    biases = {}
    for key, bias in (value or {}).items():
        # JSON has only strings for keys.
        spelled = isinstance(key, str) and key.isascii() and key.isdigit() and len(key) < 20
        token = int(key) if spelled else key
        if not is_integer(token) or token < 0:
            raise _refusal(name, key, "keyed by token ids")
        if math.isnan(number := _float(bias)):
            raise _refusal(name, bias, "a number for each token")
        biases[int(token)] = min(max(number, -_MAX_BIAS), _MAX_BIAS)
    return biases


def _items(name: str, value: Any, wanted: str) -> tuple[Any, ...]:
    if isinstance(value, str | bytes) or not isinstance(value, Sequence | set | frozenset | None):
        raise _refusal(name, value, wanted)
    return tuple(value or ())


def _strings(name: str, value: Any) -> tuple[str, ...]:
    wanted = "a non-empty string or a list of them"
    strings = (value,) if isinstance(value, str) else _items(name, value, wanted)
    for string in strings:
        if not isinstance(string, str) or not string:
            raise _refusal(name, string, wanted)
        try:
            string.encode()
        except UnicodeEncodeError:
            raise _refusal(name, string, "text without lone surrogates") from None
    return strings


def _token_ids(name: str, value: Any) -> tuple[int, ...]:
    wanted = "a list of token ids"
    tokens = _items(name, value, wanted)
    for token in tokens:
        if not is_integer(token) or token < 0:
            raise _refusal(name, token, wanted)
    return tuple(map(int, tokens))
