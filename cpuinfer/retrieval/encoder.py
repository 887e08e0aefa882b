"""A loaded embedder or reranker, which turns texts into its inputs and its rows into results."""

import math
import reprlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Context, Decimal
from typing import Any, Literal

import numpy as np

from cpuinfer.checkpoint.encoders.pipeline import PoolingConfig
from cpuinfer.checkpoint.open import Checkpoint
from cpuinfer.engine.encoding import EncodingQueue
from cpuinfer.errors import ErrorKind, RequestError
from cpuinfer.kernels.ops.pooling import Marks
from cpuinfer.model.encoder import EncoderInput
from cpuinfer.model.run.runner import Runner
from cpuinfer.sampling_params import is_integer
from cpuinfer.text.tokenizer.encoder_tokenizer import EncoderTokenizer, first_tokens

TextOrIds = str | Sequence[int]
_LANGCHAIN = "LangChain sends OpenAI's ids unless check_embedding_ctx_length=False."


@dataclass(frozen=True)
class Encoder:
    """An embedder or a reranker. Only `queue` and `runner` belong to the engine's thread.

    `truncate` is the most tokens to keep of an input, -1 for the model's limit, or None to refuse
    a longer one. `check` gets the number of tokens read so far, and may raise to give up.
    """

    name: str
    checkpoint: Checkpoint
    runner: Runner
    queue: EncodingQueue
    tokenizer: EncoderTokenizer
    pooling_config: PoolingConfig
    auto_truncate: bool
    fingerprint: str
    fingerprint_parts: dict[str, str]

    @property
    def role(self) -> Literal["embedder", "reranker"]:
        return "reranker" if self.pooling_config.scores else "embedder"

    @property
    def limit(self) -> int:
        return self.runner.context_length

    @property
    def dimensions(self) -> int:
        return self.runner.outputs.shape[1]

    def truncation(self, tokens: int | None, allowed: bool | None = None) -> int | None:
        """Return `truncate` for a request's `truncate_prompt_tokens` and its `truncate` switch."""
        if tokens is not None:
            return tokens
        if allowed is None:
            allowed = self.auto_truncate
        return -1 if allowed else None

    def texts(
        self,
        inputs: Sequence[TextOrIds],
        prompt_name: str | None = None,
        truncate: int | None = None,
        check: Callable[[int], None] = lambda tokens: None,
        add_special_tokens: bool = True,
        field: str = "input",
    ) -> list[EncoderInput]:
        """Return an input for each text or list of token ids. Errors call them `field`.

        Ids must have the model's special tokens, unless `add_special_tokens` is off.
        """
        prompt = self._prompt(prompt_name)
        limit = self._limit(truncate, 1)
        skipped = self._unpooled_tokens(prompt)
        encoded = []
        read = 0
        for index, text in enumerate(inputs):
            name = f"{field}[{index}]"
            if not isinstance(text, str):
                part = text
                encoded.append(self._given_ids(text, limit, truncate, name, add_special_tokens))
            elif add_special_tokens:
                part = self._read(prompt + text, truncate is not None, name)
                encoded.append(self._join([part], limit, truncate, name, skipped))
            else:
                message = f"add_special_tokens may be false only for token ids; {name} is text."
                raise RequestError(message, "add_special_tokens")
            read += len(part)
            check(read)
        return encoded

    def pairs(
        self,
        queries: Sequence[str],
        documents: Sequence[str],
        truncate: int | None = None,
        check: Callable[[int], None] = lambda tokens: None,
        max_tokens_per_doc: int | None = None,
        field: str = "documents",
    ) -> list[EncoderInput]:
        """Pair each document with its query, or with the only one. An embedder reads them apart.

        `max_tokens_per_doc` cuts each document to so many tokens, or to fewer if no more fit, and
        never cuts a query. Errors call the documents `field`.
        """
        _check_texts(queries, "query")
        _check_texts(documents, field)
        _check_count(max_tokens_per_doc, "max_tokens_per_doc")
        is_reranker = self.pooling_config.scores
        texts_per_input = 2 if is_reranker else 1
        limit = self._limit(truncate, texts_per_input)
        room = limit - self.tokenizer.frame_tokens(texts_per_input)
        prompt = self.pooling_config.default_prompt
        if is_reranker:
            encoded = []
            document_prompt = ""
        else:
            encoded = self.texts(queries, None, truncate, check, field="query")
            document_prompt = prompt
        prompt_tokens = len(self.tokenizer.read(document_prompt, "prompt"))
        skipped = self._unpooled_tokens(document_prompt)
        read = sum(len(query.tokens) for query in encoded)
        query = []
        for index, text in enumerate(documents):
            if is_reranker and index < len(queries):
                query = [self._read(prompt + queries[index], truncate is not None, "query")]
            name = f"{field}[{index}]"
            may_cut = truncate is not None or bool(max_tokens_per_doc)
            document = self._read(document_prompt + text, may_cut, name)
            read += sum(map(len, query)) + len(document)
            if max_tokens_per_doc:
                kept = min(prompt_tokens + max_tokens_per_doc, len(document))
                if truncate is None:
                    kept = min(kept, max(room - sum(map(len, query)), 1))
                document = first_tokens(document, kept)
            encoded.append(self._join([*query, document], limit, truncate, name, skipped))
            check(read)
        return encoded

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None and not 1 <= dimensions <= self.dimensions:
            wanted = f"from 1 to this model's {self.dimensions}"
            raise RequestError(f"dimensions must be {wanted}, not {dimensions}.", "dimensions")

    def vectors(
        self, rows: np.ndarray, dimensions: int | None = None, normalize: bool | None = None
    ) -> np.ndarray:
        """Return the first `dimensions` of each row. By default, the model's files say whether to
        `normalize` them to length one."""
        rows = _finite(rows)[:, :dimensions]
        if normalize is None:
            normalize = self.pooling_config.normalize
        if not normalize:
            return rows
        lengths = [max(math.sqrt(_dot(row, row)), 1e-12) for row in rows]
        return (rows / np.array(lengths)[:, None]).astype(np.float32)

    def scores(self, rows: np.ndarray, queries: int, sigmoid: bool | None = None) -> list[float]:
        """Return a score for each of `pairs`, from its rows. An embedder's scores are cosines.

        By default, a reranker's config says whether its logits go through a `sigmoid`.
        """
        if not self.pooling_config.scores:
            vectors = _finite(rows)
            return [_cosine(vectors[i % queries], v) for i, v in enumerate(vectors[queries:])]
        logits = _finite(rows)[:, 0].tolist()
        if sigmoid is None:
            sigmoid = self.pooling_config.sigmoid
        return list(map(_sigmoid, logits)) if sigmoid else logits

    def _unpooled_tokens(self, prompt: str) -> int:
        return 0 if self.pooling_config.pools_prompt else self.tokenizer.prompt_tokens(prompt)

    def _prompt(self, name: str | None) -> str:
        prompts = self.pooling_config.prompts
        if name is not None and name not in prompts:
            known = ", ".join(prompts) or "none"
            message = f"The model has no prompt named {reprlib.repr(name)}; it has {known}."
            raise RequestError(message, "prompt_name")
        return self.pooling_config.default_prompt if name is None else prompts[name]

    def _limit(self, truncate: int | None, texts: int) -> int:
        if truncate is None or truncate == -1:
            return self.limit
        if not (least := self.tokenizer.frame_tokens(texts) + texts) <= truncate <= self.limit:
            wanted = f"-1, or from {least} to this model's {self.limit}"
            param = "truncate_prompt_tokens"
            raise RequestError(f"{param} must be {wanted}, not {truncate}.", param)
        return truncate

    def _read(self, text: str, may_cut: bool, name: str) -> Any:
        most = self.tokenizer.most_characters(self.limit)
        if len(text) > most and not may_cut:
            raise self._too_long(name, f"{len(text)} characters")
        return self.tokenizer.read(text[:most], _param(name))

    def _join(
        self, parts: Sequence[Any], limit: int, truncate: int | None, name: str, skipped: int
    ) -> EncoderInput:
        frame = self.tokenizer.frame_tokens(len(parts))
        if (length := frame + sum(map(len, parts))) > limit and truncate is None:
            with_query = " with the query" if len(parts) > 1 else ""
            raise self._too_long(name, f"{length} tokens{with_query}")
        ids, second = self.tokenizer.join(parts, limit - frame, _param(name))
        if not ids:
            raise RequestError(f"{name} has no tokens.", _param(name))
        return EncoderInput(array("i", ids), Marks(second, min(skipped, len(ids) - 1)))

    def _given_ids(
        self, ids: Sequence[int], limit: int, truncate: int | None, name: str, framed: bool
    ) -> EncoderInput:
        vocabulary = self.runner.spec.vocab_size
        if not isinstance(ids, list) or not all(map(is_integer, ids)):
            raise RequestError(f"{name} must be text or a list of token ids.", _param(name))
        if not ids or not 0 <= min(ids) <= max(ids) < vocabulary:
            wanted = f"text, or this model's token ids from 0 to {vocabulary - 1}"
            raise RequestError(f"{name} must be {wanted}. {_LANGCHAIN}", _param(name))
        if framed and not self.tokenizer.is_framed(ids):
            raise self._foreign_ids(name)
        if len(ids) > limit:
            if truncate is None:
                raise self._too_long(name, f"{len(ids)} tokens")
            suffix = self.tokenizer.suffix if framed else []
            ids = ids[: limit - len(suffix)] + suffix
        return EncoderInput(array("i", ids), Marks(limit, 0))

    def _foreign_ids(self, name: str) -> RequestError:
        prefix, suffix = self.tokenizer.prefix, self.tokenizer.suffix
        shape = ", ".join(map(str, [*prefix, "...", *suffix]))
        why = f"which gives [{shape}]" if prefix or suffix else "which adds no special tokens"
        return RequestError(
            f"{name} has token ids that may not be from this model's tokenizer, {why}. Send text. "
            f"{_LANGCHAIN} To have ids taken as they are, set add_special_tokens to false.",
            _param(name),
        )

    def _too_long(self, name: str, size: str) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self.limit} tokens, and {name} has {size}. "
            "Shorten it, or have it cut: for every client by starting with --auto-truncate "
            "(LLM: auto_truncate=True), or in this request with truncate_prompt_tokens of -1.",
            _param(name),
        )


def ranking(scores: Sequence[float], top_n: int | None) -> list[int]:
    """Return the indices of the best `top_n` (None or 0: all), with ties in the order given."""
    _check_count(top_n, "top_n")
    return sorted(range(len(scores)), key=lambda index: -scores[index])[: top_n or None]


def _check_count(count: int | None, param: str) -> None:
    if count is not None and not (is_integer(count) and count >= 0):
        raise RequestError(f"{param} must be an integer of at least 0, not {count!r}.", param)


def _check_texts(texts: Sequence[object], param: str) -> None:
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise RequestError(f"{param}[{index}] must be text.", param)


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    """Return a dot product that is rounded once: products of fp32 are exact in fp64."""
    return math.fsum((a.astype(np.float64) * b).tolist())


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    return _dot(a, b) / max(math.sqrt(_dot(a, a) * _dot(b, b)), 1e-24)


def _param(name: str) -> str:
    return name.partition("[")[0]


def _finite(rows: np.ndarray) -> np.ndarray:
    if not np.isfinite(rows).all():
        raise RequestError("The model produced non-finite values.", kind=ErrorKind.INTERNAL)
    return rows


def _sigmoid(logit: float) -> float:
    """Compute the sigmoid through `decimal`, since libm's exp differs between machines."""
    return 1 / (1 + float(Context(prec=20, traps=[]).exp(Decimal.from_float(-logit))))
