"""A request's large fields, in the forms that steps use."""

import numpy as np

from cpuinfer.engine.cache.prefix import root_key
from cpuinfer.model.run.batch import Biases
from cpuinfer.sampling_params import SamplingParams


class Rules:
    """Token sets and biases, made off the engine's thread and shared by a call's sequences."""

    def __init__(
        self, params: SamplingParams, salt: str | None = None, eos_ids: frozenset[int] = frozenset()
    ) -> None:
        self.params = params
        self.root_key = root_key(salt)
        self.biases = Biases.of(params.logit_bias) if params.logit_bias else None
        self.stop_ids = frozenset(params.stop_token_ids)
        self.end_ids = self.stop_ids | eos_ids
        self.early_bans = np.array(sorted(self.end_ids), np.int32)  # Until `min_tokens`.
        bits = np.packbits(np.bincount(self.early_bans), bitorder="little")
        self._other_bits = ~int.from_bytes(bits.tobytes(), "little")

    def may_go_on(self, mask: np.ndarray) -> bool:
        """Whether the mask allows a token that ends nothing."""
        return int.from_bytes(mask.tobytes(), "little") & self._other_bits != 0
