"""vLLM's routes to the tokenizer."""

from typing import Any, ClassVar, cast

from pydantic import ConfigDict

from cpuinfer.errors import RequestError
from cpuinfer.server import limits
from cpuinfer.server.apis.arguments import check_arguments
from cpuinfer.server.apis.body import Ids, RequestBody, option
from cpuinfer.server.apis.chat import ChatMessages, TemplateBody
from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.openai import OPENAI
from cpuinfer.server.apis.route import Route
from cpuinfer.server.apis.unsupported import PROMPT_FIELDS, NeutralValues
from cpuinfer.server.wire import Json


def routes() -> list[Route]:
    return [
        Route("POST", "/tokenize", tokenize, OPENAI, TokenizeBody),
        Route("POST", "/detokenize", detokenize, OPENAI, DetokenizeBody),
        Route("GET", "/tokenizer_info", tokenizer_info, OPENAI),
    ]


class TokenizeBody(TemplateBody):
    UNSUPPORTED: ClassVar[NeutralValues] = {
        **PROMPT_FIELDS,
        # llama.cpp's
        **dict.fromkeys(("add_special", "parse_special"), (True,)),
        "with_pieces": (False,),
    }
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Hello"}]})

    prompt: str | None = option("Give this or messages.")
    messages: ChatMessages | None = None
    add_special_tokens: bool | None = option("Add the tokenizer's BOS to a prompt. Default: true.")
    return_token_strs: bool | None = option("Also give each token's name in the vocabulary.")


class DetokenizeBody(RequestBody):
    UNSUPPORTED: ClassVar[NeutralValues] = {"skip_special_tokens": (False,)}

    tokens: Ids


def tokenize(context: Context, body: TokenizeBody) -> Json:
    """The token ids of a text or a conversation."""
    tokenizer = context.model.tokenizer
    limit = context.max_prompt_tokens
    if body.messages is not None and body.prompt is None:
        if body.add_special_tokens:
            message = "add_special_tokens goes with prompt; the template writes those of messages."
            raise RequestError(message, "add_special_tokens")
        check_arguments(body.messages)
        ids = context.preparer.render(cast(Any, body.messages), body.template_options(), limit)
    elif body.messages is None and body.prompt is not None:
        longest = max(limits.TOKENIZE_CHARACTERS, 8 * context.model.engine.max_model_len)
        if len(body.prompt) > longest:
            raise RequestError(f"prompt may have at most {longest} characters.", "prompt")
        try:
            ids = tokenizer.encode(body.prompt, body.add_special_tokens is not False, limit)
        except RequestError:  # It speaks of the context, which is no limit here.
            raise RequestError(f"At most {limit} tokens are given at a time.", "prompt") from None
    else:
        raise RequestError("Give either prompt or messages.", "prompt")
    return {
        "count": len(ids),
        "max_model_len": context.model.engine.max_model_len,
        "tokens": ids,
        "token_strs": map(tokenizer.token_name, ids) if body.return_token_strs else None,
    }


def detokenize(context: Context, body: DetokenizeBody) -> Json:
    """The text of token ids, special tokens included."""
    return {"prompt": context.model.tokenizer.decode(body.tokens)}


def tokenizer_info(context: Context) -> Json:
    """The tokenizer's special tokens, and the chat template."""
    tokenizer = context.model.tokenizer
    source = context.model.template.source
    named = {key: tokenizer.named.get(key) for key in ("bos_token", "eos_token", "pad_token")}
    return {"tokenizer_class": tokenizer.class_name, **named, "chat_template": source}
