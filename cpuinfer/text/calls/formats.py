"""How each family of models writes a tool call."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CallFormat:
    opener: str = ""
    closer: str = ""
    other_opener: str = ""  # One that the model also writes, though its template does not.
    bare: bool = False  # At the start of an answer, a call needs no opener.
    listed: bool = False  # The calls are one JSON array.
    separator: str = ""  # Between calls that are not listed; if empty, each has its opener.
    arguments_key: str = "arguments"
    # Where the name stands outside the JSON: what comes before the arguments, and before an id.
    arguments_marker: str = ""
    id_marker: str = ""
    parallel: bool = True  # The template can write several calls back.

    @property
    def markers(self) -> tuple[str, ...]:
        every = (self.opener, self.other_opener, self.closer, self.arguments_marker, self.id_marker)
        return tuple(filter(None, every))


HERMES = CallFormat("<tool_call>", "</tool_call>")
LLAMA3 = CallFormat(
    "<|python_tag|>", bare=True, separator=";", arguments_key="parameters", parallel=False
)
MISTRAL = CallFormat("[TOOL_CALLS]", listed=True)
MISTRAL_ARGS = CallFormat("[TOOL_CALLS]", arguments_marker="[ARGS]", id_marker="[CALL_ID]")
GRANITE = CallFormat("<|tool_call|>", other_opener="<tool_call>", listed=True)
# For forced calls from a model with no format of its own. It may end after any call, and seldom
# writes a semicolon by chance.
PLAIN = CallFormat(bare=True, separator=";")


def detect_format(template: str | None) -> CallFormat | None:
    source = template or ""
    if "[TOOL_CALLS]" in source:
        return MISTRAL_ARGS if "[ARGS]" in source else MISTRAL
    if "<tool_call>" in source:
        # Some models put XML between the same tags.
        return None if "<function=" in source or "<arg_key>" in source else HERMES
    if "<|start_header_id|>ipython" in source or "<|python_tag|>" in source:
        return LLAMA3
    if "<|tool_call|>" in source and "<|start_of_role|>" in source:
        return GRANITE
    return None
