"""The routes that embed, rerank and score.

They are OpenAI's, vLLM's and Cohere's, and those of Hugging Face's Text Embeddings Inference (TEI).
"""

import base64
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import ConfigDict

from cpuinfer.errors import RequestError
from cpuinfer.model.encoder import EncoderInput
from cpuinfer.retrieval.encoder import Encoder, TextOrIds, ranking
from cpuinfer.server import limits
from cpuinfer.server.apis.body import RequestBody, option
from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.openai import OPENAI
from cpuinfer.server.apis.route import EncoderReply, Route
from cpuinfer.server.wire import Json


def routes() -> list[Route]:
    return [
        Route("POST", "/v1/embeddings", embeddings, OPENAI, EmbeddingsBody),
        Route("POST", "/embed", embed, OPENAI, EmbedBody),
        *(Route("POST", f"{v}/rerank", rerank, OPENAI, RerankBody) for v in ("", "/v1", "/v2")),
        *(Route("POST", f"{v}/score", score, OPENAI, ScoreBody) for v in ("", "/v1")),
    ]


class EncoderBody(RequestBody):
    GENERATES: ClassVar[bool] = False
    UNSUPPORTED: ClassVar = {
        **dict.fromkeys(("normalize", "use_activation", "add_special_tokens"), (True,)),
        **dict.fromkeys(("messages", "instruction", "max_chunks_per_doc"), ()),
        **dict.fromkeys(("max_tokens_per_doc", "max_tokens_per_query"), (0,)),
        "rank_fields": (["text"],),
        "truncation_side": ("right",),
        "truncation_direction": ("right", "Right"),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }

    truncate_prompt_tokens: int | None = option(
        "Keep this many tokens of a longer text, or with -1 the model's limit."
    )
    truncate: Literal[True, False, "END", "NONE"] | None = option(
        "Cut a longer text to the model's limit, or refuse it. Default: --auto-truncate."
    )

    def truncation(self, encoder: Encoder) -> int | None:
        allowed = None if self.truncate is None else self.truncate in (True, "END")
        return encoder.truncation(self.truncate_prompt_tokens, allowed)


class EmbeddingsBody(EncoderBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": ["Hello"]}]})
    UNSUPPORTED: ClassVar = {**EncoderBody.UNSUPPORTED, "add_special_tokens": (True, False)}

    input: str | list[Any]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = option("Keep the first so many. Default: all.")
    prompt_name: str | None = option("One of the model's prompts, such as query.")
    add_special_tokens: bool | None = option(
        "False takes token ids as they are. Default: they must have the model's special tokens."
    )


class EmbedBody(EncoderBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"inputs": ["Hello"]}]})

    inputs: str | list[Any]
    normalize: bool | None = option("Give vectors of length one. Default: true.")
    dimensions: int | None = option("Keep the first so many. Default: all.")
    prompt_name: str | None = option("One of the model's prompts, such as query.")


class PairsBody(EncoderBody):
    max_tokens_per_doc: int | None = option(
        "Cut each document to this many tokens, or to fewer if no more fit. Default, and 0: none.",
        ge=0,
    )


class RerankBody(PairsBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"query": "a", "documents": ["b"]}]})

    query: str
    documents: list[Any] | None = None
    top_n: int | None = option("How many results to give. Default, and 0: all.", ge=0)
    return_documents: bool | None = option("Give each document back. Default: true.")
    texts: list[Any] | None = option("TEI's name for documents. It selects TEI's reply, a list.")
    return_text: bool | None = option("With texts: give each back. Default: false.")
    raw_scores: bool | None = option("With texts: give logits, not their sigmoids. Default: false.")


class ScoreBody(PairsBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"text_1": "a", "text_2": ["b"]}]})

    text_1: str | list[Any] | None = option("One text, or one for each of text_2.")
    text_2: str | list[Any] | None = None
    queries: str | list[Any] | None = option("Another name for text_1.")
    documents: str | list[Any] | None = option("Another name for text_2.")


def embeddings(context: Context, body: EmbeddingsBody) -> EncoderReply:
    """A vector for each text or list of token ids."""
    encoder = context.pick(body.model, context.models.get_encoders("embedder"))
    encoder.check_dimensions(body.dimensions)
    inputs = encoder.texts(
        _inputs(body.input, "input"),
        body.prompt_name,
        body.truncation(encoder),
        check=_budget(context),
        add_special_tokens=body.add_special_tokens is not False,
    )

    def serialize(vector: np.ndarray) -> object:
        if body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    def write(rows: np.ndarray) -> Json:
        vectors = enumerate(encoder.vectors(rows, body.dimensions))
        data = ({"object": "embedding", "index": i, "embedding": serialize(v)} for i, v in vectors)
        return _envelope("embd", context, encoder, inputs) | {"object": "list", "data": data}

    return EncoderReply(encoder, inputs, write)


def embed(context: Context, body: EmbedBody) -> EncoderReply:
    """A plain list of vectors, as TEI gives it."""
    encoder = context.pick(body.model, context.models.get_encoders("embedder"))
    encoder.check_dimensions(body.dimensions)
    texts = _inputs(body.inputs, "inputs")
    inputs = encoder.texts(
        texts, body.prompt_name, body.truncation(encoder), _budget(context), field="inputs"
    )

    def write(rows: np.ndarray) -> Iterator[list[float]]:
        vectors = encoder.vectors(rows, body.dimensions, normalize=body.normalize is not False)
        return (vector.tolist() for vector in vectors)

    return EncoderReply(encoder, inputs, write)


def rerank(context: Context, body: RerankBody) -> EncoderReply:
    """The documents by their relevance to the query, ties in the order given."""
    if body.documents is None and body.texts is not None:
        return _rerank_as_tei(context, body)
    documents = _texts(body.documents, "documents")
    encoder, inputs = _scoring(context, body, [body.query], documents)

    def write(rows: np.ndarray) -> Json:
        scores = encoder.scores(rows, 1)
        shown = body.return_documents is not False
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": documents[index]}} if shown else {})
            for index in ranking(scores, body.top_n)
        ]
        return _envelope("rerank", context, encoder, inputs) | {"results": results}

    return EncoderReply(encoder, inputs, write)


def _rerank_as_tei(context: Context, body: RerankBody) -> EncoderReply:
    texts = _texts(body.texts, "texts")
    encoder, inputs = _scoring(context, body, [body.query], texts, "texts")

    def write(rows: np.ndarray) -> list[Any]:
        scores = encoder.scores(rows, 1, sigmoid=not body.raw_scores)
        return [
            {"index": index, "score": scores[index]}
            | ({"text": texts[index]} if body.return_text else {})
            for index in ranking(scores, body.top_n)
        ]

    return EncoderReply(encoder, inputs, write)


def score(context: Context, body: ScoreBody) -> EncoderReply:
    """A score for each pair of texts."""
    firsts = _texts(body.queries if body.text_1 is None else body.text_1, "text_1")
    seconds = _texts(body.documents if body.text_2 is None else body.text_2, "text_2")
    if len(firsts) not in (1, len(seconds)):
        raise RequestError(f"text_1 has {len(firsts)} texts for {len(seconds)}.", "text_1")
    encoder, inputs = _scoring(context, body, firsts, seconds)

    def write(rows: np.ndarray) -> Json:
        scores = enumerate(encoder.scores(rows, len(firsts)))
        data = [{"object": "score", "index": index, "score": value} for index, value in scores]
        return _envelope("score", context, encoder, inputs) | {"object": "list", "data": data}

    return EncoderReply(encoder, inputs, write)


def _scoring(
    context: Context,
    body: PairsBody,
    firsts: list[str],
    seconds: list[str],
    field: str = "documents",
) -> tuple[Encoder, list[EncoderInput]]:
    """Pick the reranker, or the embedder if it is named or alone, and tokenise the pairs."""
    encoder = context.pick(body.model, context.models.get_encoders("reranker", "embedder"))
    inputs = encoder.pairs(
        firsts, seconds, body.truncation(encoder), _budget(context), body.max_tokens_per_doc, field
    )
    return encoder, inputs


def _inputs(given: str | list[Any], param: str) -> list[TextOrIds]:
    """List the inputs of a request, which has one text or list of ids, or several."""
    several = isinstance(given, list) and not (given and type(given[0]) is int)
    return _counted(list(given) if several else [given], param)


def _texts(given: str | list[Any] | None, param: str) -> list[Any]:
    """List the texts of a field. Cohere's clients may send one as an object with a `text`."""
    items = _counted([given] if isinstance(given, str) else given or [], param)
    return [item.get("text") if isinstance(item, dict) else item for item in items]


def _counted(items: list[Any], param: str) -> list[Any]:
    if not 1 <= len(items) <= limits.ENCODER_INPUTS:
        message = f"{param} must have from 1 to {limits.ENCODER_INPUTS} texts, not {len(items)}."
        raise RequestError(message, param)
    return items


def _budget(context: Context) -> Callable[[int], None]:
    """Return a check that stops tokenising if the client has left or has sent too many tokens."""

    def check(tokens: int) -> None:
        if context.gone and context.gone.is_set():
            raise RequestError("The client has left.")
        if tokens > limits.PROMPT_TOKENS:
            raise RequestError(f"The request has over {limits.PROMPT_TOKENS} tokens; split it.")

    return check


def _envelope(
    prefix: str, context: Context, encoder: Encoder, inputs: Sequence[EncoderInput]
) -> Json:
    tokens = sum(len(item.tokens) for item in inputs)
    return {
        "id": f"{prefix}-{secrets.token_hex(16)}",
        "created": int(time.time()),
        "model": context.names_of(encoder)[0],
        "system_fingerprint": encoder.fingerprint,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
