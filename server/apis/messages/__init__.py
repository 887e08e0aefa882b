"""Anthropic's /v1/messages."""

from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.messages.body import ConversationBody, MessagesBody
from cpuinfer.server.apis.messages.writer import ANTHROPIC, MessageWriter
from cpuinfer.server.apis.route import Route
from cpuinfer.server.apis.writer import EVENT_STREAM, Writer
from cpuinfer.server.wire import Json


def routes() -> list[Route]:
    return [
        Route("POST", "/v1/messages", messages, ANTHROPIC, MessagesBody, EVENT_STREAM),
        Route("POST", "/v1/messages/count_tokens", count_tokens, ANTHROPIC, ConversationBody),
    ]


def messages(context: Context, body: MessagesBody) -> Writer:
    """Answer a conversation, or go on in its last message if that is the assistant's."""
    params = body.params(context, 1)
    request = body.generation_request(
        context, [body.conversation(context.takes_images)], params, chat=body.chat_options()
    )
    return MessageWriter(context, body, context.preparer.prepare(request, context.gone))


def count_tokens(context: Context, body: ConversationBody) -> Json:
    """How many tokens a conversation has, with its system prompt and tools."""
    chat = body.chat_options()
    answer_format = next(iter(body.formats().values()), None)
    ids = context.preparer.render(
        body.conversation(context.takes_images), chat, context.max_prompt_tokens, answer_format
    )
    return {"input_tokens": len(ids)}
