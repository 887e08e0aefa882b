"""The replies of /v1/completions and /generate."""

from collections.abc import Iterator, Sequence

from cpuinfer.generation.reader import Piece
from cpuinfer.model.batch import Token
from cpuinfer.server.errors import error_body
from cpuinfer.server.job import Choice, Job, News
from cpuinfer.server.protocol import CompletionBody
from cpuinfer.server.reply import Json, OpenAIReply, Reply, floored, joined, token_ids
from cpuinfer.server.wire import to_json
from cpuinfer.text.tokenizer import Tokenizer


class CompletionReply(OpenAIReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, job: Job, body: CompletionBody, model: str, fingerprint: str, tokenizer: Tokenizer
    ) -> None:
        super().__init__(job, body, model, fingerprint)
        self._text = tokenizer.token_text
        self._echo = bool(body.echo)
        self._with_logprobs = body.logprobs is not None

    def whole_choice(self, choice: Choice, piece: Piece) -> Json:
        return self._choice(choice, piece, first=True)

    def chunks(self, news: News) -> Iterator[Json]:
        yield {"choices": [self._choice(*news)]}

    def _choice(self, choice: Choice, piece: Piece, first: bool) -> Json:
        prompt = choice.prompt
        text, tokens, offsets = piece.text, piece.tokens, piece.offsets
        if first and self._echo:
            text = prompt.echo + text
            tokens = (Token(prompt.request.prompt[0]), *prompt.scores, *tokens)
            offsets = (*prompt.echo_offsets, *offsets)
        written = {
            "index": choice.index,
            "text": text,
            "logprobs": self._logprobs(tokens, offsets) if self._with_logprobs else None,
            "finish_reason": piece.finish_reason,
            "stop_reason": piece.stop_reason,
        }
        if self.with_ids:
            written["prompt_token_ids"] = prompt.request.prompt if first else None
            written["token_ids"] = token_ids(piece.tokens)
        return written

    def _logprobs(self, tokens: Sequence[Token], offsets: Sequence[int]) -> Json:
        return {
            "tokens": [self._text(token.id) for token in tokens],
            "token_logprobs": [floored(token.logprob) for token in tokens],
            "top_logprobs": [self._top(token) for token in tokens],
            "text_offset": offsets,
        }

    def _top(self, token: Token) -> Json | None:
        if token.logprob is None:
            return None
        top: Json = {}
        # Best first, so of two tokens with one text the larger logprob stays.
        for candidate, logprob in (*token.top, (token.id, token.logprob)):
            top.setdefault(self._text(candidate), floored(logprob))
        return top


class GenerateReply(Reply):
    """vLLM's legacy format, in which each line of a stream holds the whole text so far."""

    stream_type = b"application/x-ndjson"

    def __init__(self, job: Job, fingerprint: str) -> None:
        super().__init__(job)
        self._texts = [choice.prompt.echo for choice in job.choices]
        self._replay = {"system_fingerprint": fingerprint, "seed": job.prompts[0].request.seed}

    def size(self, news: Sequence[News]) -> int:
        return super().size(news) + sum(map(len, self._texts))

    def whole(self, news: Sequence[News]) -> bytes:
        pieces = joined(self.job, news)
        texts = [echo + piece.text for echo, piece in zip(self._texts, pieces, strict=True)]
        return to_json({"text": texts, **self._replay})

    def part(self, news: Sequence[News]) -> bytes:
        for choice, piece, _ in news:
            self._texts[choice.index] += piece.text
        return to_json({"text": self._texts, **self._replay}) + b"\n" if news else b""

    def ending(self, error: Exception | None) -> bytes:
        return b"" if error is None else to_json(error_body(error)) + b"\n"
