"""The state of a request while it is in the engine."""

from collections.abc import Sequence

import numpy as np

from cpuinfer.engine.cache.prefix import page_key
from cpuinfer.engine.request import Constraint, Request
from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.model.batch import Draw, Token


class Job:
    """What the choices of one request have in common.

    One choice runs the prompt, and scores it if asked. The others follow once it is through, and
    find its pages in the prefix cache.
    """

    def __init__(
        self, request: Request, number: int, eos_ids: frozenset[int], max_model_len: int
    ) -> None:
        params, prompt_length = request.params, len(request.prompt)
        self.request = request
        self.number = number  # In order of arrival.
        self.prompt_length = prompt_length
        self.max_length = max_model_len
        if params.max_tokens is not None:
            self.max_length = min(max_model_len, prompt_length + params.max_tokens)
        self.generates = self.max_length > prompt_length

        self.stop_ids = frozenset(params.stop_token_ids)
        self.early_bans = tuple(sorted(self.stop_ids | eos_ids))
        # Nothing can follow the EOS that completes a constraint.
        heeds_eos = not params.ignore_eos or request.constraint is not None
        self.end_ids = self.stop_ids | eos_ids if heeds_eos else self.stop_ids

        self.scores: list[Token] = []  # scores[i] is of prompt[i + 1], from the row at position i.
        self.unscored = 0 if params.prompt_logprobs is None else prompt_length - 1
        self.choices = {index: Choice(self, index) for index in range(params.n)}  # Those not ended.
        self.followers: dict[int, Choice] = {}
        self.cached_tokens = 0
        self.scheduled_at: float | None = None
        self.prompt_counted = False


class Choice:
    """One sequence. The keys and values of `tokens[:computed]` are in `pages`."""

    __slots__ = (
        "computed",
        "constraint",
        "index",
        "job",
        "keys",
        "mask",
        "order",
        "pages",
        "published",
        "tokens",
    )

    def __init__(self, job: Job, index: int) -> None:
        self.job = job
        self.index = index
        self.order = (job.number, index)
        self.tokens: list[int] = []  # Filled when it first runs: a queue holds no copies.
        self.computed = 0
        self.pages: list[int] = []
        self.keys: list[bytes] = []  # The chain's root, then a key a page; empty if not cached.
        self.published = 0  # Pages that the prefix cache has been offered.
        self.constraint: Constraint | None = None
        self.mask: np.ndarray | None = None  # The constraint's, for the next token.

    def __lt__(self, other: "Choice") -> bool:
        return self.order < other.order

    def key(self, page: int) -> bytes:
        """The cache key of a full page."""
        keys = self.keys
        while len(keys) <= page + 1:
            end = len(keys) * PAGE_TOKENS
            keys.append(page_key(keys[-1], self.tokens[end - PAGE_TOKENS : end]))
        return keys[page + 1]

    def draw(self, history: Sequence[int], mask: np.ndarray | None) -> Draw:
        """How to choose the token that follows `history`."""
        job = self.job
        request = job.request
        banned: tuple[int, ...] = ()
        early = len(history) - job.prompt_length < request.params.min_tokens
        # A complete constraint wins over min_tokens.
        if early and (mask is None or _allows_others(mask, job.early_bans)):
            banned = job.early_bans
        return Draw(
            request.params, request.seed, self.index, history, job.prompt_length, banned, mask
        )


def allows(mask: np.ndarray, token: int) -> bool:
    return token >> 5 < len(mask) and bool(int(mask[token >> 5]) >> (token & 31) & 1)


def _allows_others(mask: np.ndarray, tokens: Sequence[int]) -> bool:
    return int.from_bytes(mask.tobytes()).bit_count() > sum(allows(mask, t) for t in tokens)
