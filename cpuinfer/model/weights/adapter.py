"""A low-rank adapter (LoRA): by role, what it adds to a model's matrices."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

MAX_RANK = 512
Place = tuple[int | None, str]  # A layer, and a role in it.


class Factors(NamedTuple):
    """Adds b @ a to a matrix, in fp16. Roles that are fused in one module share the array `a`."""

    a: np.ndarray  # [experts, rank, inputs]; without experts, the first axis has one entry.
    b: np.ndarray  # [experts, outputs, rank], with the adapter's scale multiplied in.


class Adapter:
    def __init__(self, factors: Mapping[Place, Factors]) -> None:
        self.factors = factors
        digest = hashlib.sha256()
        for place in sorted(factors, key=repr):
            for matrix in factors[place]:
                digest.update(repr((place, matrix.shape)).encode())
                digest.update(np.ascontiguousarray(matrix).data)
        self.digest = digest.hexdigest()[:24]
