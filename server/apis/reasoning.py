"""The fields that switch and limit reasoning. Every API for conversations takes them all."""

from typing import Annotated, ClassVar, Literal, TypeVar

from pydantic import Field

from cpuinfer.errors import RequestError
from cpuinfer.sampling_params import TokenCount, expects
from cpuinfer.server.apis.body import Body, RequestBody, option
from cpuinfer.server.apis.unsupported import NeutralValues
from cpuinfer.server.wire import Json
from cpuinfer.text.chat.effort import EFFORTS

T = TypeVar("T")

_Budget = Annotated[int, Field(ge=-1, description="Close reasoning after this many; -1 is never.")]
_Think = Annotated[
    bool | Literal["low", "medium", "high", "max"] | None,
    expects("true, false, low, medium, high or max"),
]


class ReasoningOptions(Body):
    """The `reasoning` object of Responses and OpenRouter."""

    UNSUPPORTED: ClassVar[NeutralValues] = {"mode": ("standard",), "context": ("auto",)}

    effort: str | None = option("From none to max; it sets the template's switch.")
    max_tokens: TokenCount | None = None
    enabled: bool | None = None
    exclude: bool | None = option("Leave the reasoning out, in Chat Completions.")


class Thinking(Body):
    """The `thinking` object of Messages, which DeepSeek and GLM also take in Chat Completions."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: TokenCount | None = option("Close reasoning after this many.")


class ReasoningBody(RequestBody):
    chat_template_kwargs: Json | None = option("Further variables for the template.")
    reasoning_effort: str | None = option("From none to max; it sets the template's switch.")
    reasoning: ReasoningOptions | None = None
    thinking: Thinking | None = option("Default: as the model's template has it.")
    think: _Think = option("Ollama's switch or level.")
    enable_thinking: bool | None = None
    thinking_token_budget: _Budget | None = None
    thinking_budget: _Budget | None = None
    thinking_budget_tokens: _Budget | None = None
    reasoning_budget: _Budget | None = None
    reasoning_budget_tokens: _Budget | None = None

    def effort_fields(self) -> dict[str, str | None]:
        """Return each field that can name a level of effort, with its value."""
        return {
            "reasoning_effort": self.reasoning_effort,
            "reasoning.effort": self.reasoning.effort if self.reasoning else None,
            "think": self.think if isinstance(self.think, str) else None,
        }

    def effort(self) -> str | None:
        """Return the level that the fields ask for. A switch that is off wins over a level."""
        levels = {name: value for name, value in self.effort_fields().items() if value}
        for name, value in levels.items():
            if value not in EFFORTS:
                message = f"`{name}` must be one of {', '.join(EFFORTS)}."
                raise RequestError(message, name.partition(".")[0])
        level = _agreed(levels)
        switches = {
            "thinking": self.thinking.type != "disabled" if self.thinking else None,
            "reasoning.enabled": self.reasoning.enabled if self.reasoning else None,
            "think": bool(self.think) if self.think is not None else None,
            "enable_thinking": self.enable_thinking,
            "reasoning effort": False if level == "none" else None,
        }
        enabled = _agreed({name: on for name, on in switches.items() if on is not None})
        if enabled is None:
            return level
        return (level or "medium") if enabled else "none"

    def budget(self) -> int | None:
        """Return the smallest limit that any field sets on reasoning tokens."""
        budgets = (
            self.thinking_token_budget,
            self.thinking_budget,
            self.thinking_budget_tokens,
            self.reasoning_budget,
            self.reasoning_budget_tokens,
            self.reasoning.max_tokens if self.reasoning else None,
            self.thinking.budget_tokens if self.thinking else None,
        )
        return min((n for n in budgets if n is not None and n != -1), default=None)


def _agreed(given: dict[str, T]) -> T | None:
    """Return the one value of these fields, which are refused if they differ."""
    first = next(iter(given), "")
    for name, value in given.items():
        if value != given[first]:
            raise RequestError(f"{first} contradicts {name}; give one.", first.partition(".")[0])
    return given.get(first)
