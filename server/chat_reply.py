"""The replies of /v1/chat/completions."""

from collections.abc import Iterator, Sequence

from cpuinfer.generation.reader import Piece
from cpuinfer.model.batch import Token
from cpuinfer.server.job import Choice, Job, News
from cpuinfer.server.protocol import ChatBody
from cpuinfer.server.reply import Json, OpenAIReply, floored, token_ids
from cpuinfer.text.calls.parser import CallDelta, assemble
from cpuinfer.text.tokenizer import Tokenizer
from cpuinfer.text.tools import ReplyPlan


class ChatReply(OpenAIReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self,
        job: Job,
        body: ChatBody,
        model: str,
        fingerprint: str,
        tokenizer: Tokenizer,
        plan: ReplyPlan,
    ) -> None:
        super().__init__(job, body, model, fingerprint)
        self._tokenizer = tokenizer
        self._with_logprobs = bool(body.logprobs)
        self._parsers = [plan.parser(c.prompt.request, c.sample) for c in job.choices]

    def whole_fields(self) -> Json:
        return {"prompt_token_ids": self.job.prompts[0].request.prompt} if self.with_ids else {}

    def whole_choice(self, choice: Choice, piece: Piece) -> Json:
        content, calls = assemble(self._parsers[choice.index].feed(piece.text, final=True))
        message: Json = {"role": "assistant", "content": content if calls else content or ""}
        if calls:
            message["tool_calls"] = calls
        return self._choice(choice, piece, "message", message)

    def chunks(self, news: News) -> Iterator[Json]:
        choice, piece, first = news
        if first:
            opening = self._choice(choice, Piece(), "delta", {"role": "assistant", "content": ""})
            yield {"choices": [opening], **self.whole_fields()}
        events = self._parsers[choice.index].feed(piece.text, final=bool(piece.finish_reason))
        content = "".join(event for event in events if isinstance(event, str))
        calls = _call_deltas([event for event in events if not isinstance(event, str)])
        delta: Json = {"content": content} if content or not calls else {}
        if calls:
            delta["tool_calls"] = calls
        yield {"choices": [self._choice(choice, piece, "delta", delta)]}

    def _choice(self, choice: Choice, piece: Piece, key: str, said: Json) -> Json:
        reason = piece.finish_reason
        written = {
            "index": choice.index,
            key: said,
            "logprobs": None,
            "finish_reason": reason and self._parsers[choice.index].finish_reason(reason),
            "stop_reason": piece.stop_reason,
        }
        if self._with_logprobs and piece.tokens:
            written["logprobs"] = {"content": [self._scored(token) for token in piece.tokens]}
        if self.with_ids:
            written["token_ids"] = token_ids(piece.tokens)
        return written

    def _scored(self, token: Token) -> Json:
        top = [self._entry(*alternative) for alternative in token.top]
        return {**self._entry(token.id, token.logprob), "top_logprobs": top}

    def _entry(self, token: int, logprob: float | None) -> Json:
        return {
            "token": self._tokenizer.token_text(token),
            "logprob": floored(logprob),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


def _call_deltas(events: Sequence[CallDelta]) -> list[Json]:
    """One entry per call: some clients drop or duplicate an index that a chunk repeats."""
    calls: dict[int, Json] = {}
    for event in events:
        call = calls.setdefault(event.index, {"index": event.index, "function": {"arguments": ""}})
        if event.name is not None:
            call.update(id=event.id, type="function")
            call["function"]["name"] = event.name
        call["function"]["arguments"] += event.arguments
    return list(calls.values())
