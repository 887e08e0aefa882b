"""A conversation as token ids, through the model's chat template."""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from cpuinfer.checkpoint.files.text import read_json, read_text
from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.terminal import notice
from cpuinfer.text.dialect import find_dialect
from cpuinfer.text.habits import Habits, Tools
from cpuinfer.text.messages import normalise
from cpuinfer.text.tokenizer import Tokenizer, check_characters
from cpuinfer.text.tools import ReplyOptions

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# Without it, a model that would write prose finds only a call to be likely, again and again.
# Small models overlook it in a system message, and take any mention of tools as a cue to call.
REMINDER = "\n\nIf that is enough, write the final answer in JSON."


class ChatTemplate:
    """`sources` holds the `default` template and perhaps one for `tool_use`.

    `kwargs` are variables for every request; `dialect` has the arguments of `find_dialect`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        sources: Mapping[str, str],
        fault: str | None = None,
        kwargs: Mapping[str, Any] | None = None,
        **dialect: Any,
    ) -> None:
        self.tokenizer = tokenizer
        self.source = sources.get("default")
        self.tool_source = sources.get("tool_use", self.source)
        self.dialect = find_dialect(tokenizer, self.tool_source or "", **dialect)
        self._fault = fault or "This model has no chat template"
        self._variables = {**tokenizer.named, "documents": None, **_checked(kwargs)}
        self._compiled: dict[str, tuple[Any, Habits]] = {}
        self._notice = cache(notice)  # Each is given once.

    @property
    def notices(self) -> tuple[str, ...]:
        return self.dialect.notices

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Tools = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        call_or_json: bool = False,
        limit: int | None = None,
    ) -> list[int]:
        """The prompt's ids. Special-token text in user and tool messages stays text.

        `call_or_json` says that a grammar leaves the answer that choice. A prompt that is well
        over `limit` tokens is refused.
        """
        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "`continue_final_message` needs `add_generation_prompt` to be false.",
                "continue_final_message",
            )
        ReplyOptions.checked(tools=tools)
        source = self.tool_source if tools else self.source
        template, habits = self.compiled(source)
        variables = self._variables | _effort(reasoning_effort, source or "") | _checked(kwargs)
        disguise = _Disguise(self.tokenizer, limit)
        try:
            chat = list(map(disguise.message, normalise(messages)))
        except RecursionError:
            raise RequestError("`messages` is nested too deeply.", "messages") from None
        self._tell_of_losses(habits, chat, tools)
        if continue_final_message:
            _append(chat[-1], disguise.end)
        elif call_or_json and chat[-1]["role"] == "tool":
            _append(chat[-1], REMINDER)
        try:
            text = template.render(
                variables,
                messages=habits.messages(chat),
                tools=habits.tools(tools),
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            cause = disguise.show(_one_line(error))
            raise RequestError(
                f"The chat template refused the messages: {cause}", "messages"
            ) from None
        if continue_final_message:
            text = disguise.cut(text)
        self.tokenizer.check_length(disguise.show(text), limit, "messages")
        parts = [disguise.show(p) if isinstance(p, str) else p for p in self.tokenizer.split(text)]
        return self.tokenizer.encode_parts(parts, "messages")

    def compiled(self, source: str | None) -> tuple[Any, Habits]:
        """The Jinja template for one of the sources; RequestError if it is missing or broken."""
        if source is None:
            raise RequestError(f"{self._fault}; give one with --chat-template.", "messages")
        if source not in self._compiled:
            from cpuinfer.text.sandbox import compile_template

            try:
                template = compile_template(source)
            except Exception as error:
                raise RequestError(
                    f"The chat template does not compile: {_one_line(error)}", "messages"
                ) from None
            render = partial(template.render, self._variables, add_generation_prompt=True)
            habits = Habits(lambda chat, tools: render(messages=chat, tools=tools))
            self._compiled[source] = template, habits
        return self._compiled[source]

    def _tell_of_losses(self, habits: Habits, chat: list[dict[str, Any]], tools: Tools) -> None:
        if tools and not habits.shows_tools:
            self._notice(
                "Note: the chat template leaves out `tools`, so the model does not see them; "
                "describe them in a message, or give another --chat-template"
            )
        if not habits.shows_calls and any("tool_calls" in message for message in chat):
            self._notice(
                "Note: the chat template leaves out `tool_calls`, so the model does not see its "
                "earlier calls; repeat them in `content`, or give another --chat-template"
            )


def _append(message: dict[str, Any], text: str) -> None:
    if isinstance(message["content"], str):
        message["content"] += text
    else:
        message["content"][-1] += text


def _checked(kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    for name in _OWN_VARIABLES:
        if name in (kwargs or {}):
            raise RequestError(
                f"`chat_template_kwargs` cannot set `{name}`.", "chat_template_kwargs"
            )
    return dict(kwargs or {})


def _effort(effort: str | None, source: str) -> dict[str, Any]:
    """The variables by which templates switch thinking, with the nearest level that it knows."""
    if effort is None:
        return {}
    if effort not in EFFORTS:
        raise RequestError(
            f"`reasoning_effort` must be one of {', '.join(EFFORTS)}.", "reasoning_effort"
        )
    thinks = effort != "none"
    levels = [level for level in EFFORTS if re.search(f"['\"]{level}['\"]", source)]
    if len(levels) < 2 or "high" not in levels:
        levels = ["low", "medium", "high"]
    level = min(
        (level for level in levels if level != "none" or not thinks),
        key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)),
    )
    return {"enable_thinking": thinks, "thinking": thinks, "reasoning_effort": level}


class _Disguise:
    """Carries text through a template as digits, which no filter alters and no sender can guess."""

    def __init__(self, tokenizer: Tokenizer, limit: int | None) -> None:
        self._tokenizer, self._limit = tokenizer, limit
        self._characters = 0
        self._mark = str(10**30 + secrets.randbelow(10**30))
        self.end = f"{self._mark}x "  # The space shows whether the template trims.

    def message(self, message: dict[str, Any]) -> dict[str, Any]:
        if message["role"] not in ("user", "tool"):
            return message
        message = self._hide(message)
        parts, special = message["content"], self._tokenizer.special_text
        if isinstance(parts, list) and special.search("".join(map(str.strip, parts))):
            message["content"] = "\n".join(parts)  # Or they would together spell a special token.
        return message

    def _hide(self, value: Any) -> Any:
        if isinstance(value, str):
            self._characters += len(value)
            check_characters(self._characters, self._limit, "messages")
            ids = self._tokenizer.added
            return self._tokenizer.special_text.sub(lambda m: f"{self._mark}{ids[m[0]]:09}", value)
        if isinstance(value, Mapping):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hide(item) for item in value]
        return value

    def show(self, text: str) -> str:
        first, *rest = text.split(self._mark)
        if not rest:
            return text
        names = {f"{token:09}": name for name, token in self._tokenizer.added.items()}
        return first + "".join(names.get(part[:9], "") + part[9:] for part in rest)

    def cut(self, text: str) -> str:
        """The text up to the end of the final message."""
        before, found, after = text.rpartition(self.end.rstrip())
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
    model_type: str = "",
    default_kwargs: Mapping[str, Any] | None = None,
    **dialect: Any,
) -> ChatTemplate:
    """A fault in `override` is raised now; one in the model's template, when it is used."""
    if override is None:
        try:
            sources = _model_sources(tokenizer)
        except CpuinferError as error:
            return ChatTemplate(tokenizer, {}, str(error).rstrip("."))
        return ChatTemplate(tokenizer, sources, kwargs=default_kwargs, **dialect)
    source = override if re.search(r"\{[{%]", override) else _file_source(Path(override))
    template = ChatTemplate(tokenizer, {"default": source}, kwargs=default_kwargs, **dialect)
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


def _one_line(error: Exception) -> str:
    line = " ".join(str(error).split())[:500].encode(errors="replace").decode()
    return line or type(error).__name__
