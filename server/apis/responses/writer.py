"""The writer of a response, whole or as OpenAI's events."""

import time
from collections.abc import Sequence
from itertools import count

from cpuinfer.errors import ErrorKind
from cpuinfer.generation.deltas import Delta
from cpuinfer.generation.generation import Generation
from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.openai import OPENAI
from cpuinfer.server.apis.parts import Events, PartsWriter
from cpuinfer.server.apis.responses.body import ResponsesBody
from cpuinfer.server.apis.responses.logprobs import TextLogprobs
from cpuinfer.server.apis.responses.store import Keep, item_id, new_id
from cpuinfer.server.apis.responses.tools import Offered, call_item
from cpuinfer.server.wire import Json
from cpuinfer.text.output.events import Call, Event, Reasoning, Text

_EVENT_NAMES = {Text: "output_text", Reasoning: "reasoning_text", Call: "function_call_arguments"}


class ResponseWriter(PartsWriter):
    def __init__(
        self, context: Context, body: ResponsesBody, generation: Generation, keep: Keep | None
    ) -> None:
        super().__init__(context, body, generation)
        params = generation.prompts[0].request.params
        self._id = new_id()
        self._keep = keep
        self._tools: dict[str | None, Offered] = {t.function.name: t for t in body.offered()}
        self._open_item_type = ""
        self._sequence_numbers = count()
        self._logprobs = TextLogprobs(context.model.tokenizer)
        self._initial_response: Json = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            "temperature": params.temperature,
            "top_p": params.top_p,
            **body.repeated(),
            **self.extra_fields(),
        }

    def collect(self, deltas: Sequence[Delta]) -> None:
        super().collect(deltas)
        for delta in deltas:
            self._logprobs.add(delta)

    def events(self, delta: Delta) -> Events:
        self.check_logprobs(self.usage.completion_tokens)  # The last events repeat them all.
        self._logprobs.add(delta)
        return super().events(delta)

    def whole(self) -> Json:
        parts, status = self.parts, self._status()
        response = self._response(parts, status)
        if status == "completed":
            response["completed_at"] = int(time.time())
        else:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._keep:
            self._keep(response, parts)
        return response

    def framed(self, events: Events) -> bytes:
        return super().framed(
            each | {"sequence_number": next(self._sequence_numbers)} for each in events
        )

    def opening(self) -> bytes:
        names = "response.created", "response.in_progress"
        return self.framed({"type": name, "response": self._initial_response} for name in names)

    def opened(self, index: int, part: Event) -> Events:
        item = self._item(index, part, "in_progress")
        item |= {} if isinstance(part, Call) else {"content": []}
        self._open_item_type = item["type"]
        yield {"type": "response.output_item.added", "output_index": index, "item": item}
        if not isinstance(part, Call):
            yield self._part_event(
                index, part, "content_part.added", part=self._content(index, part)
            )

    def grown(self, index: int, piece: Event) -> Events:
        # The input of these calls is known only once their arguments can be parsed.
        if self._open_item_type not in ("custom_tool_call", "tool_search_call"):
            yield self._text_event(index, piece, "delta", delta=piece.text)

    def closed(self, index: int, part: Event) -> Events:
        item = self._item(index, part, self._status())
        if item["type"] == "function_call":
            yield self._text_event(index, part, "done", name=item["name"], arguments=part.text)
        elif item["type"] == "custom_tool_call":
            yield self._part_event(index, part, "custom_tool_call_input.delta", delta=item["input"])
            yield self._part_event(index, part, "custom_tool_call_input.done", input=item["input"])
        elif not isinstance(part, Call):
            yield self._text_event(index, part, "done", text=part.text)
            yield self._part_event(
                index, part, "content_part.done", part=self._content(index, part)
            )
        yield {"type": "response.output_item.done", "output_index": index, "item": item}

    def keep_alive(self) -> bytes:
        # Codex's idle timer ignores comments. Later on, this event would erase a client's items.
        if self.answer.parts:
            return super().keep_alive()
        return self.framed([{"type": "response.in_progress", "response": self._initial_response}])

    def ending(self, error: Exception | None) -> bytes:
        return self.framed(self._last_events(error))

    def _last_events(self, error: Exception | None) -> Events:
        if error is None:
            response = self.whole()
        else:
            body = OPENAI.error_body(error)
            fault = body["error"]
            code = "invalid_prompt" if fault["code"] == ErrorKind.INVALID else "server_error"
            summary = {"code": code, "message": fault["message"]}
            # OpenAI's types have the fields flat, and its SDK raises only for a nested `error`.
            yield {"type": "error", **summary, "param": fault["param"], **body}
            response = self._response(self.answer.parts, "incomplete")
            response |= {"status": "failed", "error": summary}
        yield {"type": f"response.{response['status']}", "response": response}

    def _status(self) -> str:
        cut = self.answer.finish and self.answer.finish.reason == "length"
        return "incomplete" if cut else "completed"

    def _response(self, parts: Sequence[Event], status: str) -> Json:
        usage, cached = self.usage, self.generation.cached_tokens
        return self._initial_response | {
            "status": status,
            "output": [
                self._item(index, part, status if index == len(parts) - 1 else "completed")
                for index, part in enumerate(parts)
            ],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
            **self.extra_fields(),
        }

    def _item(self, index: int, part: Event, status: str) -> Json:
        item = {"id": item_id(self._id, index, part), "status": status}
        if isinstance(part, Call):
            return call_item(part, self._tools.get(part.name)) | item
        if isinstance(part, Reasoning):
            return {
                "type": "reasoning",
                **item,
                "summary": [],
                "content": [self._content(index, part)],
            }
        return {
            "type": "message",
            **item,
            "role": "assistant",
            "content": [self._content(index, part)],
        }

    def _text_event(self, index: int, part: Event, stage: str, **fields: object) -> Json:
        entries = self._logprobs.unsent if stage == "delta" else self._logprobs.of
        logprobs: Json = {"logprobs": entries(index)} if isinstance(part, Text) else {}
        return self._part_event(
            index, part, f"{_EVENT_NAMES[type(part)]}.{stage}", **fields, **logprobs
        )

    def _part_event(self, index: int, part: Event, name: str, /, **fields: object) -> Json:
        place = {"item_id": item_id(self._id, index, part), "output_index": index}
        within = {} if isinstance(part, Call) else {"content_index": 0}
        return {"type": f"response.{name}", **place, **within, **fields}

    def _content(self, index: int, part: Text | Reasoning) -> Json:
        content: Json = {"type": _EVENT_NAMES[type(part)], "text": part.text}
        if isinstance(part, Text):
            content |= {
                "annotations": [],
                "logprobs": self._logprobs.of(index) if part.text else [],
            }
        return content
