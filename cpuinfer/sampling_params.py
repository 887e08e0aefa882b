"""How a request's tokens are chosen, and when it stops.

Each field's range and meaning are written once, in its type, which the HTTP bodies use too.
"""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from numbers import Integral, Real
from typing import Annotated, Any, Self, TypedDict

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from cpuinfer.errors import RequestError

MAX_LOGPROBS = 20
_MAX_BIAS = 100.0


def is_integer(value: object) -> bool:
    """Whether a value is an integer of Python or NumPy, and no boolean."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def expects(description: str) -> WrapValidator:
    """Give a union or a collection one error that says what it takes."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {description}") from None

    return WrapValidator(validate)


def _plain(value: Any) -> Any:
    return int(value) if type(value) is not int and is_integer(value) else value


def _items(value: Any) -> Any:
    if isinstance(value, str):
        return (value,)
    is_listed = isinstance(value, Sequence | set | frozenset | None)
    return tuple(map(_plain, value or ())) if is_listed and not isinstance(value, bytes) else value


def _biases(value: Any) -> Any:
    def token(key: Any) -> Any:  # JSON has only strings for keys.
        spelled = isinstance(key, str) and key.isascii() and key.isdigit() and len(key) < 20
        return int(key) if spelled else _plain(key)

    def clamped(bias: Any) -> Any:
        is_number = isinstance(bias, float | int | Real) and not isinstance(bias, bool)
        return float(min(max(bias, -_MAX_BIAS), _MAX_BIAS)) if is_number else bias

    if not isinstance(value, Mapping | None):
        return value
    return {token(key): clamped(bias) for key, bias in (value or {}).items()}


_NUMPY = BeforeValidator(_plain)
_TokenId = Annotated[int, Field(ge=0)]

Choices = Annotated[int, Field(ge=1, description="Choices per prompt."), _NUMPY]
Temperature = Annotated[float, Field(ge=0, description="0 is greedy.")]
TopP = Annotated[float, Field(gt=0, le=1, description="The probability mass to sample from.")]
TopK = Annotated[
    int,
    Field(ge=-1, description="The tokens to sample from; 0 and -1 are all."),
    _NUMPY,
    AfterValidator(lambda k: min(max(k, 0), 2**31 - 1)),
]
MinP = Annotated[float, Field(ge=0, le=1, description="The least share of the best's probability.")]
Seed = Annotated[
    int,
    Field(ge=-(2**63), le=2**63 - 1, description="Without one, or with -1, one is drawn."),
    _NUMPY,
    AfterValidator(lambda seed: None if seed == -1 else seed),
]
Penalty = Annotated[float, Field(ge=-2, le=2, description="Lowers the answer's earlier tokens.")]
RepetitionPenalty = Annotated[float, Field(gt=0, description="Counts the prompt too; 1 is off.")]
PenaltyWindow = Annotated[
    int,
    Field(ge=-1, description="Penalties count only so many last tokens; 0 is none, and -1 all."),
    _NUMPY,
]
TokenCount = Annotated[int, Field(ge=0), _NUMPY]
KeptTokens = Annotated[
    int,
    Field(ge=-1, description="Keep only so many last tokens of the prompt; -1 is what fits."),
    _NUMPY,
    AfterValidator(lambda count: count or None),
]
Alternatives = Annotated[
    int, Field(ge=0, le=MAX_LOGPROBS, description="Alternatives beside each token."), _NUMPY
]
_Biases = Annotated[
    dict[_TokenId, float], BeforeValidator(_biases), expects("a mapping from token ids to numbers")
]
_Stops = Annotated[
    str | Sequence[Annotated[str, Field(min_length=1)]],
    BeforeValidator(_items),
    expects("a non-empty string or a list of them, without lone surrogates"),
]
_TokenIds = Annotated[Sequence[_TokenId], BeforeValidator(_items), expects("a list of token ids")]
_AnyIds = Annotated[Sequence[int], BeforeValidator(_items), expects("a list of token ids")]


class _UnsetInt(int):
    """A field's default. Its type tells it from an equal value that the caller gave."""


class _UnsetFloat(float):
    """A float field's default, like `_UnsetInt`."""


class _UnsetIds(tuple[int, ...]):
    """The default of a list of ids, like `_UnsetInt`."""


_UNSET = (_UnsetInt, _UnsetFloat, _UnsetIds)
_NO_IDS = _UnsetIds()


class StructuredOutputsParams(TypedDict, total=False):
    """A constraint on the answer, as in vLLM: exactly one of these."""

    json: Mapping[str, Any] | str
    json_object: bool
    regex: str
    choice: Sequence[str]
    grammar: str


@dataclass(kw_only=True)
class SamplingParams:
    """A request's sampling settings. A wrong type or range raises `RequestError`.

    The model's `generation_config.json` stands in for the fields that are left unset.
    """

    n: Choices = 1
    temperature: Temperature = _UnsetFloat(1.0)
    top_p: TopP = _UnsetFloat(1.0)
    top_k: TopK = _UnsetInt(0)
    min_p: MinP = _UnsetFloat(0.0)
    seed: Seed | None = None
    presence_penalty: Penalty = _UnsetFloat(0.0)
    frequency_penalty: Penalty = _UnsetFloat(0.0)
    repetition_penalty: RepetitionPenalty = _UnsetFloat(1.0)
    repeat_last_n: PenaltyWindow = _UnsetInt(-1)
    logit_bias: _Biases = field(default_factory=dict)
    suppress_tokens: _AnyIds = _NO_IDS  # Never chosen.
    begin_suppress_tokens: _AnyIds = _NO_IDS  # Never chosen as an answer's first token.
    allowed_token_ids: _TokenIds = ()  # If any, no other is chosen.
    bad_words: _Stops = ()
    max_tokens: TokenCount | None = _UnsetInt(16)  # None is the rest of the context.
    min_tokens: TokenCount = 0
    ignore_eos: bool = False
    stop: _Stops = ()
    stop_token_ids: _TokenIds = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: KeptTokens | None = None
    structured_outputs: Mapping[str, Any] | None = None
    logprobs: Alternatives | None = None
    prompt_logprobs: Alternatives | None = None
    prediction: str | None = None  # Text that the answer may largely repeat. It only saves time.

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _adapters():
            raise AttributeError(f"SamplingParams has no field {name!r}")
        try:
            checked = (
                value if isinstance(value, _UNSET) else _adapters()[name].validate_python(value)
            )
        except ValidationError as error:
            rule = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise _refusal(name, rule.replace("Input should", "must"), value) from None
        object.__setattr__(self, name, checked)

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            rule = f"must be at most max_tokens ({reprlib.repr(self.max_tokens)})"
            raise _refusal("min_tokens", rule, self.min_tokens)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Return a copy in which `defaults` fill the fields that were left unset."""
        unset = [name for name in defaults if isinstance(getattr(self, name), _UNSET)]
        return replace(self, **{name: defaults[name] for name in unset})


@cache
def _adapters() -> dict[str, TypeAdapter[Any]]:
    strict = ConfigDict(strict=True, allow_inf_nan=False)
    return {
        k: TypeAdapter(kind, config=strict) for k, kind in SamplingParams.__annotations__.items()
    }


def _refusal(name: str, rule: str, value: object) -> RequestError:
    shown = reprlib.repr(value).encode(errors="backslashreplace").decode()
    return RequestError(f"{name} {rule}, not {shown}", name)
