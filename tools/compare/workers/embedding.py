"""What the workers that embed share: their texts, and how they are timed."""

import math
import random
import time
from collections.abc import Callable
from itertools import cycle, islice
from statistics import median
from typing import Any

import numpy as np

Embed = Callable[[list[str], int], Any]  # Texts and a batch size, to a vector for each.

BATCH_SIZES = (4, 8, 16, 32)
_QUERY, _QUERIES = "How long does the night train to the coast take?", 30
_PASSAGE = (
    "The night train leaves the capital at ten and reaches the coast soon after sunrise. Sleeping "
    "cars were added in 1974, when the line was electrified, and most passengers now book them "
    "months ahead. A small kitchen serves soup, bread and coffee until midnight. Bicycles travel "
    "free in the last carriage, but dogs need a ticket of their own. In winter, snow on the pass "
    "sometimes holds the train for hours, and the company refunds half the fare if it arrives "
    "after nine. Engineers expect a new tunnel to shorten the journey by ninety minutes."
)


def mixed_texts(count: int) -> list[str]:
    """Of 4 to 160 words, log-uniformly, and the same in every process."""
    generator, words, texts = random.Random(0), _PASSAGE.split(), []
    for _ in range(count):
        first = generator.randrange(len(words))
        length = round(4 * math.exp(generator.uniform(0, math.log(40))))
        texts.append(" ".join(islice(cycle(words), first, first + length)))
    return texts


class Embedder:
    def __init__(self, embed: Embed, facts: dict[str, Any], sizes: tuple[int, ...]) -> None:
        self._embed, self._facts, self._sizes = embed, facts, sizes
        self._size = sizes[0]

    def describe(self) -> dict[str, Any]:
        return self._facts

    def warm_up(self, count: int) -> dict[str, Any]:
        """Keep the batch size that is fastest on these texts, and give their vectors."""
        texts = mixed_texts(count)
        vectors = np.asarray(self._embed(texts, self._size)).tolist()
        self._size = min(self._sizes, key=lambda size: self._seconds(texts, size))
        self.query()
        return {"batch_size": self._size, "vectors": vectors}

    def batch(self, count: int) -> float:
        """Texts/s in one call, tokenising included."""
        return count / self._seconds(mixed_texts(count), self._size)

    def query(self) -> float:
        """Milliseconds for one short text."""
        return 1000 * median(self._seconds([_QUERY], 1) for _ in range(_QUERIES))

    def _seconds(self, texts: list[str], size: int) -> float:
        start = time.perf_counter()
        self._embed(texts, size)
        return time.perf_counter() - start


def padded_batches(folder: str, run: Callable[[dict[str, np.ndarray]], np.ndarray]) -> Embed:
    """For a graph from ids and a mask to vectors. Texts of like lengths share a batch."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    pad = (tokenizer.padding or {}).get("pad_id", 0)
    tokenizer.no_padding()

    def embed(texts: list[str], size: int) -> np.ndarray:
        rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order = np.argsort([len(row) for row in rows])
        batches = (order[first : first + size] for first in range(0, len(rows), size))
        vectors = [run(as_inputs([rows[index] for index in batch], pad)) for batch in batches]
        return np.concatenate(vectors)[np.argsort(order)]

    return embed


def as_inputs(rows: list[list[int]], pad: int) -> dict[str, np.ndarray]:
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, pad, np.int64)
    ids[mask] = np.concatenate(rows)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
