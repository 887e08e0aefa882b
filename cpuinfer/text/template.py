"""A conversation as token ids, through the model's chat template."""

import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cpuinfer.checkpoint.files.text import read_json, read_text
from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.text.messages import normalise
from cpuinfer.text.tokenizer import Tokenizer

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")


class ChatTemplate:
    """`sources` holds the `default` template and perhaps one for `tool_use`."""

    def __init__(
        self, tokenizer: Tokenizer, sources: Mapping[str, str], fault: str | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.source = sources.get("default")
        self.tool_source = sources.get("tool_use", self.source)
        self._fault = fault or "This model has no chat template"
        self._compiled: dict[str, Any] = {}

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The prompt's ids. Special-token text in user and tool messages stays text."""
        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "`continue_final_message` needs `add_generation_prompt` to be false.",
                "continue_final_message",
            )
        for name in _OWN_VARIABLES:
            if name in (kwargs or {}):
                raise RequestError(
                    f"`chat_template_kwargs` cannot set `{name}`.", "chat_template_kwargs"
                )
        disguise = _Disguise(self.tokenizer)
        try:
            chat = [
                disguise.hide(message) if message["role"] in ("user", "tool") else message
                for message in normalise(messages)
            ]
        except RecursionError:
            raise RequestError("`messages` is nested too deeply.", "messages") from None
        if continue_final_message:
            chat[-1]["content"] += disguise.end
        variables = {
            **self.tokenizer.named,
            "documents": None,
            **(kwargs or {}),
            "messages": chat,
            "tools": tools or None,
            "add_generation_prompt": add_generation_prompt,
        }
        template = self.compiled(self.tool_source if tools else self.source)
        try:
            text = template.render(variables)
        except Exception as error:  # A template is a program, and may raise anything.
            cause = disguise.show(_one_line(error))
            raise RequestError(
                f"The chat template refused the messages: {cause}", "messages"
            ) from None
        if continue_final_message:
            text = disguise.cut(text)
        parts = [disguise.show(p) if isinstance(p, str) else p for p in self.tokenizer.split(text)]
        return self.tokenizer.encode_parts(parts, "messages")

    def compiled(self, source: str | None) -> Any:
        """The Jinja template for one of the sources; RequestError if it is missing or broken."""
        if source is None:
            raise RequestError(f"{self._fault}; give one with --chat-template.", "messages")
        if source not in self._compiled:
            from cpuinfer.text.sandbox import compile_template

            try:
                self._compiled[source] = compile_template(source)
            except Exception as error:
                raise RequestError(
                    f"The chat template does not compile: {_one_line(error)}", "messages"
                ) from None
        return self._compiled[source]


class _Disguise:
    """Carries text through a template as digits, which no filter alters and no sender can guess."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._mark = str(10**30 + secrets.randbelow(10**30))
        self.end = f"{self._mark}x "  # The space shows whether the template trims.

    def hide(self, value: Any) -> Any:
        if isinstance(value, str):
            ids = self._tokenizer.added
            return self._tokenizer.special_text.sub(lambda m: f"{self._mark}{ids[m[0]]:09}", value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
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


def load_template(tokenizer: Tokenizer, override: str | None = None) -> ChatTemplate:
    """A fault in `override` is raised now; one in the model's template, when it is used."""
    if override is None:
        try:
            return ChatTemplate(tokenizer, _model_sources(tokenizer))
        except CpuinferError as error:
            return ChatTemplate(tokenizer, {}, str(error).rstrip("."))
    source = override if re.search(r"\{[{%]", override) else _file_source(Path(override))
    template = ChatTemplate(tokenizer, {"default": source})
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
