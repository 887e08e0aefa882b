"""What a request must satisfy for a given model, before it is scheduled."""

import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

from cpuinfer.errors import RequestError
from cpuinfer.sampling_params import SamplingParams, is_integer


def checked_prompt(
    prompt: Iterable[int],
    params: SamplingParams,
    cache_salt: str | None,
    vocab_size: int,
    max_model_len: int,
) -> tuple[int, ...]:
    """The prompt as Python integers. Raises `RequestError` for what the model cannot serve."""
    tokens = tuple(prompt)
    if not tokens:
        raise RequestError("The prompt is empty; it needs at least one token.", "prompt")
    _check_lengths(len(tokens), params.max_tokens, max_model_len)
    if set(map(type, tokens)) != {int}:
        tokens = tuple(map(_token_id, tokens))
    _check_vocabulary("prompt", tokens, vocab_size)
    _check_vocabulary("logit_bias", list(params.logit_bias), vocab_size)
    _check_vocabulary("stop_token_ids", params.stop_token_ids, vocab_size)
    if not isinstance(cache_salt, str | None):
        raise RequestError("cache_salt must be a string.", "cache_salt")
    return tokens


def _check_lengths(prompt_length: int, max_tokens: int | None, max_model_len: int) -> None:
    # Clients recognise the error by these first words, or by "prompt is too long".
    context = f"This model's maximum context length is {max_model_len} tokens."
    if prompt_length + (max_tokens != 0) > max_model_len:
        room = ", which leaves no room for an answer" if prompt_length == max_model_len else ""
        raise RequestError(
            f"{context} The prompt is too long: it has {prompt_length} tokens{room}.", "prompt"
        )
    if max_tokens is not None and max_tokens > max_model_len:
        raise RequestError(
            f"{context} However, max_tokens asks for {reprlib.repr(max_tokens)}.", "max_tokens"
        )


def _token_id(value: Any) -> int:
    if not is_integer(value):
        raise RequestError(f"Token ids must be integers, not {type(value).__name__}.", "prompt")
    return int(value)


def _check_vocabulary(param: str, tokens: Sequence[int], vocab_size: int) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocab_size:
            raise RequestError(
                f"Token id {reprlib.repr(token)} in {param} is out of vocabulary: "
                f"ids run from 0 to {vocab_size - 1}.",
                param,
            )
