"""Checks requests against a model and prepares them, on any thread."""

import random
import reprlib
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

from cpuinfer.config import EngineConfig
from cpuinfer.engine.cache.prefix import adapted_key, prompt_keys
from cpuinfer.engine.request import Constraint, EngineRequest
from cpuinfer.engine.rules import Rules
from cpuinfer.errors import RequestError
from cpuinfer.model.run.batch import Tally
from cpuinfer.model.run.images import PromptImages, Tile
from cpuinfer.model.run.leading_images import LeadingImages
from cpuinfer.model.spec import ImageRows
from cpuinfer.model.weights.adapter import Adapter
from cpuinfer.sampling_params import SamplingParams, is_integer


class RequestValidator:
    def __init__(
        self,
        config: EngineConfig,
        vocab_size: int,
        max_model_len: int,
        eos_ids: frozenset[int],
        image_rows: ImageRows | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        self._vocab_size, self._max_model_len, self._eos_ids = vocab_size, max_model_len, eos_ids
        self._image_rows = image_rows
        self._adapter = adapter  # Of a request that names none.
        self._caching = config.enable_prefix_caching
        self._seeds = random.Random(config.seed)
        # By the salt and the identity of the params, which their rules keep alive.
        self._rules: WeakValueDictionary[tuple[int, str | None], Rules] = WeakValueDictionary()

    def request(
        self,
        prompt: Iterable[int],
        params: SamplingParams,
        *,
        cache_salt: str | None = None,
        constraint: Constraint | None = None,
        tiles: Callable[[], Sequence[Tile]] = tuple,
        adapter: Adapter | None = None,
    ) -> EngineRequest:
        """Make an engine request, with a drawn seed if it has none.

        `tiles` gives its images, and is called once all else has passed. Raises `RequestError`
        for what the model cannot serve.
        """
        tokens = tuple(prompt)
        if not tokens:
            raise RequestError("The prompt is empty; it needs at least one token.", "prompt")
        _check_lengths(len(tokens), params.max_tokens, self._max_model_len)
        if set(map(type, tokens)) != {int}:
            tokens = tuple(map(_token_id, tokens))
        _check_vocabulary("prompt", tokens, self._vocab_size)
        rules = self._shared_rules(params, cache_salt)
        images = self._images(tiles(), params, len(tokens))
        tokens = images.arranged(tokens) if images else tokens
        adapter = adapter or self._adapter
        keys: tuple[bytes, ...] = ()
        if self._caching or params.n > 1:  # Followers find the prompt under a private root.
            root = rules.root_key if self._caching else secrets.token_bytes(32)
            keys = prompt_keys(
                adapted_key(root, adapter.digest) if adapter else root, tokens, images
            )
        # 53 bits pass unharmed through clients that hold every JSON number as a double.
        seed = self._seeds.getrandbits(53) if params.seed is None else params.seed
        penalties = (params.presence_penalty, params.frequency_penalty, params.repetition_penalty)
        penalized = penalties != (0, 0, 1) and params.repeat_last_n != 0
        tally = Tally.of(tokens, params.repeat_last_n) if penalized else None
        return EngineRequest(
            tokens, params, seed, constraint, rules, keys, tally, images=images, adapter=adapter
        )

    def _images(
        self, tiles: Sequence[Tile], params: SamplingParams, length: int
    ) -> PromptImages | None:
        if not tiles:
            return None
        assert self._image_rows
        edges = [0, *(edge for tile in tiles for edge in (tile.start, tile.end)), length]
        if edges != sorted(edges):
            raise RequestError("The images' tokens do not lie within the prompt.", "prompt")
        kind = LeadingImages if self._image_rows.cross else PromptImages
        images = kind(tiles, self._image_rows)
        if (images.bidirectional or images.text_start) and params.prompt_logprobs is not None:
            message = "prompt_logprobs cannot go with images in this model."
            raise RequestError(message, "prompt_logprobs")
        return images

    def _shared_rules(self, params: SamplingParams, salt: str | None) -> Rules:
        if not isinstance(salt, str | None):
            raise RequestError("cache_salt must be a string.", "cache_salt")
        if (rules := self._rules.get((id(params), salt))) is None:
            _check_vocabulary("logit_bias", list(params.logit_bias), self._vocab_size)
            _check_vocabulary("stop_token_ids", params.stop_token_ids, self._vocab_size)
            _check_vocabulary("allowed_token_ids", params.allowed_token_ids, self._vocab_size)
            rules = Rules(params, salt, self._eos_ids, self._vocab_size)
            self._rules[id(params), salt] = rules
        return rules


def _check_lengths(prompt_length: int, max_tokens: int | None, max_model_len: int) -> None:
    # Clients recognise the error by these first words, or by "prompt is too long".
    context = f"This model's maximum context length is {max_model_len} tokens."
    shortest = prompt_length if max_tokens == 0 else prompt_length + 1
    if shortest > max_model_len:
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
