"""Tools that a provider would run, such as web search. They are left out of the prompt.

Agents offer them by default, so only forcing one is an error.
"""

from typing import Any

from cpuinfer.errors import RequestError
from cpuinfer.server.apis.body import Body

# What only a tool of the client's has. With an unknown type, it is a mistake, and is refused.
_CLIENT_FIELDS = ("function", "custom", "parameters", "input_schema", "inputSchema", "tools")
_CLIENT_TYPES = ("", "function", "custom", "namespace")
_CHOICE_TYPES = ("none", "auto", "required", "any", "tool", "allowed_tools")


class HostedTool(Body):
    """A tool that only its provider can run. It is left out."""

    type: str


def is_hosted_tool(sent: Any) -> bool:
    """Tell a hosted tool by its shape, since providers keep adding types."""
    if not isinstance(sent, dict) or not isinstance(sent.get("type"), str):
        return False
    if sent["type"] in _CLIENT_TYPES or sent["type"] in _CHOICE_TYPES:
        return False
    return not any(map(sent.get, _CLIENT_FIELDS))


def forced_hosted_tool(name: str) -> RequestError:
    return RequestError(
        f"`tool_choice` forces {name!r:.64}, a hosted tool, which this server cannot run.",
        "tool_choice",
    )
