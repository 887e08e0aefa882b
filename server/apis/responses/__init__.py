"""OpenAI's Responses API."""

from starlette.responses import Response

from cpuinfer.errors import RequestError
from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.errors import client_params
from cpuinfer.server.apis.openai import OPENAI
from cpuinfer.server.apis.responses.body import ResponsesBody
from cpuinfer.server.apis.responses.items import (
    conversation,
    refuse_media_in_question,
    with_instructions,
)
from cpuinfer.server.apis.responses.store import ResponseStore, StoreView, check_repeated
from cpuinfer.server.apis.responses.writer import ResponseWriter
from cpuinfer.server.apis.route import Route
from cpuinfer.server.apis.writer import EVENT_STREAM, Writer
from cpuinfer.server.wire import Json
from cpuinfer.text.chat.messages import MAX_MESSAGES


def routes() -> list[Route]:
    store = ResponseStore()

    def create_response(context: Context, body: ResponsesBody) -> Writer:
        """Answer input items, perhaps after those of a stored response."""
        view = StoreView(store, context.identity)
        previous = None
        if body.previous_response_id:
            previous = view.find(body.previous_response_id, "previous_response_id")
        refuse_media_in_question(body.input or (), context.takes_images)
        earlier = previous.conversation() if previous else []
        messages = [*earlier, *conversation(body.input or (), view)]
        prompt = with_instructions(body.system_texts(), messages)
        if not (messages or body.instructions):
            raise RequestError("input must have at least one item.", "input")
        if len(prompt) > MAX_MESSAGES:
            message = f"input makes a conversation of over {MAX_MESSAGES} messages."
            raise RequestError(message, "input")
        keep = None
        if body.store is not False:
            check_repeated(body.repeated())
            keep = view.keeper(messages, previous)
        with client_params(body.field_names()):
            params = body.params(context, 1, logprobs=body.alternatives)
            request = body.generation_request(context, [prompt], params, chat=body.chat_options())
            generation = context.preparer.prepare(request, context.gone)
        return ResponseWriter(context, body, generation, keep)

    def get_response(context: Context, response_id: str) -> Response:
        """A stored response."""
        stored = StoreView(store, context.identity).find(response_id)
        return Response(stored.reply, media_type="application/json")

    def delete_response(context: Context, response_id: str) -> Json:
        """Forget a stored response."""
        StoreView(store, context.identity).delete(response_id)
        return {"id": response_id, "object": "response.deleted", "deleted": True}

    return [
        Route("POST", "/v1/responses", create_response, OPENAI, ResponsesBody, EVENT_STREAM),
        Route("GET", "/v1/responses/{response_id}", get_response, OPENAI),
        Route("DELETE", "/v1/responses/{response_id}", delete_response, OPENAI),
    ]
