"""Loads a model's chat template, and encodes conversations with it."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cpuinfer.checkpoint.files.text import read_json, read_text
from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.images.conversation import ConversationImages
from cpuinfer.text.calls.formats import CallFormat
from cpuinfer.text.chat.capabilities import Tools
from cpuinfer.text.chat.dates import date_variables
from cpuinfer.text.chat.effort import effort_variables
from cpuinfer.text.chat.escaping import ESCAPE, Escaper, count_characters
from cpuinfer.text.chat.images import encode_with_images, mark_images, take_images
from cpuinfer.text.chat.messages import normalise
from cpuinfer.text.chat.renderer import Renderer
from cpuinfer.text.chat.tools import ReplyOptions
from cpuinfer.text.output.formats import find_output_format
from cpuinfer.text.tokenizer.tokenizer import Tokenizer, check_characters

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
# Follows a tool's result when a grammar allows only a call or JSON. Without it, a model that would
# write prose repeats its call.
# Small models overlook it in a system message, and take any mention of tools as a cue to call.
REMINDER = "\n\nIf that is enough, write the final answer in JSON."
# Marks the end of a message that is continued. The space shows whether the template trims.
_END = f"{ESCAPE}x "


class ChatTemplate:
    """A model's chat templates, which encode conversations as token ids.

    `sources` holds the `default` template and perhaps one for `tool_use`. `load_error` says why
    there is none. `kwargs` are the template's variables for every request.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        sources: Mapping[str, str],
        load_error: str | None = None,
        kwargs: Mapping[str, Any] | None = None,
        eos_ids: Collection[int] = (),
        reasoning_parser: str | None = None,
        tool_call_parser: str | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.source = sources.get("default")
        self.tool_source = sources.get("tool_use", self.source)
        self.output_format = find_output_format(
            tokenizer, self.tool_source or "", reasoning_parser, tool_call_parser
        )
        self._load_error = load_error or "This model has no chat template"
        self._defaults = _checked_kwargs(kwargs)
        date_variables(self._defaults, self.source or "")  # A wrong date is refused at start-up.
        self._eos_ids = eos_ids
        self._compiled: dict[str, Renderer] = {}

    @property
    def call_format(self) -> CallFormat | None:
        """The model's own format for calls, or the one that the prompt teaches it."""
        return self.output_format.calls or self.compiled(self.tool_source).fallback.call_format

    @property
    def reads_date(self) -> bool:
        return "strftime_now" in f"{self.source} {self.tool_source}"

    @property
    def notices(self) -> tuple[str, ...]:
        return self.output_format.notices

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        limit: int | None = None,
        images: ConversationImages | None = None,
        **options: Any,
    ) -> list[int]:
        """Return the prompt's ids. The text of a control token in any argument stays text."""
        text, escaper = self._render(messages, limit=limit, images=images, **options)

        def encode(text: str) -> list[int]:
            return self.tokenizer.encode_parts(escaper.parts(text), "messages")

        if not (images and images.count):
            return encode(text)
        # The tower's rows replace its embedding, so any id will do where a file has dropped it.
        placeholder = self.tokenizer.token_id(images.processor.placeholder) or 0
        return encode_with_images(text, images, encode, placeholder, limit)

    def text(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        """Return the prompt's text, in which control tokens cannot be told from users' text."""
        text, escaper = self._render(messages, **options)
        return escaper.unescape(text)

    def _render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Tools = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        call_or_json: bool = False,
        inline_reasoning: bool = False,
        limit: int | None = None,
        images: ConversationImages | None = None,
    ) -> tuple[str, Escaper]:
        """Return the prompt's text, with the arguments' control tokens escaped.

        `call_or_json` says that a grammar allows only a tool call or JSON. `inline_reasoning` says
        that the content of earlier answers holds their reasoning. A prompt that is well over
        `limit` tokens is refused. `images` reads the messages' images, and learns their places.
        """
        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "`continue_final_message` needs `add_generation_prompt` to be false.",
                "continue_final_message",
            )
        ReplyOptions.checked(tools=tools)
        source = self.tool_source if tools else self.source
        renderer = self.compiled(source)
        escaper = renderer.escaper
        kwargs = _checked_kwargs(kwargs)
        if reasoning_effort is not None:
            kwargs = effort_variables(reasoning_effort, renderer.effort_levels) | kwargs
        with _refusing_deep_nesting("tools"):
            check_characters(count_characters(tools), limit, "tools")
            tools = renderer.fit_tools(escaper.escape(tools))
        with _refusing_deep_nesting("chat_template_kwargs"):
            check_characters(count_characters(kwargs), limit, "chat_template_kwargs")
            kwargs = escaper.escape(kwargs)
        with _refusing_deep_nesting("messages"):
            chat = normalise(messages, images is not None)
            parts, places = take_images(chat) if images else ([], [])
            *earlier, last = chat
            check_characters(count_characters(chat), limit, "messages")
            chat = [renderer.escape(message, inline_reasoning) for message in earlier]
            chat.append(renderer.escape(last, inline_reasoning, continue_final_message))
        images = images if parts else None
        if images:
            images.read(parts)
            mark_images(chat, places)
        if continue_final_message:
            _append(chat[-1], _END)
        elif call_or_json and chat[-1]["role"] == "tool":
            _append(chat[-1], REMINDER)
        text = renderer.render(
            chat, tools, kwargs, add_generation_prompt, images.processor.marker if images else None
        )
        if continue_final_message:
            text = _cut_after_final_message(text)
        self.tokenizer.check_length(escaper.unescape(text), limit, "messages")
        return text, escaper

    def compiled(self, source: str | None) -> Renderer:
        """Return the renderer for a source. Raises RequestError if it is missing or broken."""
        if source is None:
            raise RequestError(f"{self._load_error}; give one with --chat-template.", "messages")
        if source not in self._compiled:
            self._compiled[source] = Renderer(
                source, self.tokenizer, self.output_format, self._defaults, self._eos_ids
            )
        return self._compiled[source]


@contextmanager
def _refusing_deep_nesting(param: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise RequestError(f"`{param}` is nested too deeply.", param) from None


def _append(message: dict[str, Any], text: str) -> None:
    if isinstance(message["content"], str):
        message["content"] += text
    else:
        message["content"][-1] += text


def _checked_kwargs(kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    for name in _RESERVED_VARIABLES:
        if name in (kwargs or {}):
            raise RequestError(
                f"`chat_template_kwargs` cannot set `{name}`.", "chat_template_kwargs"
            )
    return dict(kwargs or {})


def _cut_after_final_message(text: str) -> str:
    before, found, after = text.rpartition(_END.rstrip())
    if not found:
        raise RequestError(
            "The chat template leaves out the final message, so it cannot be continued.",
            "continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()


def load_template(
    tokenizer: Tokenizer,
    override: str | None = None,
    *,
    default_kwargs: Mapping[str, Any] | None = None,
    eos_ids: Collection[int] = (),
    reasoning_parser: str | None = None,
    tool_call_parser: str | None = None,
) -> ChatTemplate:
    """Load the model's template, or `override`, which is a path or a template's source.

    An error in `override` is raised now; one in the model's template, when it is used.
    """
    if override is None:
        try:
            sources = _model_sources(tokenizer)
        except CpuinferError as error:
            return ChatTemplate(tokenizer, {}, str(error).rstrip("."))
    else:
        is_source = re.search(r"\{[{%]", override)
        sources = {"default": override if is_source else _file_source(Path(override))}
    template = ChatTemplate(
        tokenizer,
        sources,
        kwargs=default_kwargs,
        eos_ids=eos_ids,
        reasoning_parser=reasoning_parser,
        tool_call_parser=tool_call_parser,
    )
    if override is not None:
        template.compiled(template.source)
    return template


def _file_source(path: Path) -> str:
    source = read_text(path.expanduser())
    if not source.strip():
        raise CpuinferError(f"The chat template {path} is empty")
    return source


def _model_sources(tokenizer: Tokenizer) -> dict[str, str]:
    folder = tokenizer.folder
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    found = {name: read_text(path) for name, path in files.items() if path.is_file()}
    found = found or tokenizer.config.get("chat_template") or {}
    if not found and (folder / "chat_template.json").is_file():
        found = read_json(folder / "chat_template.json").get("chat_template") or {}
    return _by_name(found)


def _by_name(found: Any) -> dict[str, str]:
    if isinstance(found, str):
        return {"default": found}
    if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        found = {str(entry.get("name")): entry.get("template") for entry in found}
    if not isinstance(found, dict) or not all(isinstance(text, str) for text in found.values()):
        raise CpuinferError("The model's `chat_template` is not text")
    return found
