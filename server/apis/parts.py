"""Code that Responses and Messages share. Their answer is a list of reasoning, texts and calls."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, WrapValidator, field_validator

from cpuinfer.generation.deltas import Delta
from cpuinfer.generation.generation import Generation
from cpuinfer.server.apis.body import option
from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.reasoning import ReasoningBody, ReasoningOptions
from cpuinfer.server.apis.sampling import SamplingBody
from cpuinfer.server.apis.writer import Writer
from cpuinfer.server.wire import Json, event
from cpuinfer.text.chat.tools import ToolFunction
from cpuinfer.text.chat.validation import FAIL_FAST
from cpuinfer.text.output.events import Call, Event, Reasoning, Text, continues, joined

Events = Iterable[Json]  # Of a stream. Each has its name as its `type`.


def by_type(*kinds: type[BaseModel]) -> WrapValidator:
    """Read an object as the kind that has its `type`, and refuse other types by name.

    Without a `type` it is of the first kind.
    """
    named = {name: k for k in kinds for name in get_args(k.model_fields["type"].annotation)}
    default = next(iter(named))

    def validate(sent: Any, _: object) -> BaseModel:
        if not isinstance(sent, dict):
            raise ValueError("must be an object")
        name = sent.get("type") or default
        if not isinstance(name, str) or name not in named:
            raise ValueError(f"the type {name!r:.64} is not served here, only {', '.join(named)}")
        return named[name].model_validate(sent | {"type": name})

    return WrapValidator(validate)


def text_as(item: Any, field: str, **others: str) -> BeforeValidator:
    """Let a string stand for a list of one `item`, which has it as its `field`."""
    return BeforeValidator(
        lambda sent: [{field: sent, **others}] if isinstance(sent, str) else sent,
        json_schema_input_type=str | Annotated[list[item], FAIL_FAST],
    )


def message(role: str, texts: Sequence[str], **more: str) -> Json:
    """Build a message in the form of Chat Completions."""
    parts = [{"type": "text", "text": text} for text in texts]
    return {"role": role, **more, "content": parts if len(parts) > 1 else "".join(texts)}


def assistant_message(parts: Sequence[Event]) -> Json:
    """Build the message that Chat Completions would have given for these parts."""
    return {
        "role": "assistant",
        "content": joined(parts, Text),
        "reasoning": joined(parts, Reasoning) or None,
        "tool_calls": [part.as_dict() for part in parts if isinstance(part, Call)] or None,
    }


def chat_tools(tools: Sequence[ToolFunction] | None) -> list[Json] | None:
    """Write tools in the form of Chat Completions."""
    written = []
    for tool in tools or ():
        function = {name: value for name, value in tool if name in ToolFunction.model_fields}
        function = {name: value for name, value in function.items() if value is not None}
        written.append({"type": "function", "function": function})
    return written or None


class PartsBody(SamplingBody, ReasoningBody):
    n: Literal[1] | None = None
    n_cmpl: Literal[1] | None = None
    chat_template_kwargs: Json | None = option("Further variables for the template.")

    @field_validator("reasoning")
    @classmethod
    def _keeps_reasoning(cls, reasoning: ReasoningOptions | None) -> ReasoningOptions | None:
        if reasoning and reasoning.exclude:
            raise ValueError("exclude is supported only in Chat Completions")
        return reasoning


class PartsWriter(Writer):
    """Streams each part as its opening, its pieces and its closing. There is always a part."""

    def __init__(self, context: Context, body: PartsBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self.answer = self.answers[0]
        self.model = context.model_name
        self._fingerprint = context.model.fingerprint
        self._with_ids = bool(body.return_token_ids)
        self._index = -1
        self._open: list[Event] = []  # The pieces of the part at `_index`.

    @abstractmethod
    def opened(self, index: int, part: Event) -> Events: ...

    @abstractmethod
    def grown(self, index: int, piece: Event) -> Events: ...

    @abstractmethod
    def closed(self, index: int, part: Event) -> Events: ...

    @property
    def parts(self) -> list[Event]:
        return self.answer.parts or [Text("")]

    def extra_fields(self) -> Json:
        """Return the fields that this server adds to a reply."""
        written: Json = {"system_fingerprint": self._fingerprint, "seed": self.generation.seed}
        if self._with_ids:
            written["prompt_token_ids"] = self.generation.prompts[0].request.prompt
            written["token_ids"] = self.answer.token_ids.tolist()
        return written

    def framed(self, events: Events) -> bytes:
        return b"".join([event(each, each["type"]) for each in events])

    def write(self, delta: Delta) -> bytes:
        return self.framed(self.events(delta))

    def events(self, delta: Delta) -> Events:
        pieces = delta.events
        if delta.finish and not pieces and not self._open:
            pieces = [Text("")]
        for piece in pieces:
            if not (self._open and continues(piece, self._open[0])):
                yield from self._close()
                self._index += 1
                yield from self.opened(self._index, replace(piece, text=""))
            self._open.append(piece)
            if piece.text:
                yield from self.grown(self._index, piece)
        self.answer.add(delta)  # Only now, so that `closed` sees a finish for the last part alone.
        if delta.finish:
            yield from self._close()

    def _close(self) -> Events:
        if pieces := self._open:
            self._open = []
            text = "".join(piece.text for piece in pieces)
            yield from self.closed(self._index, replace(pieces[0], text=text))
