"""What every worker offers, and its side of the JSON lines."""

import json
import random
import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from .embedding import Embedder
    from .vision import VisionWorker

REPLY = "reply: "


@dataclass(frozen=True)
class Setup:
    """A worker's only argument, as JSON."""

    model: str  # A folder, in the engine's own format.
    dtype: str
    threads: int
    vocab_size: int = 0  # These four are for workers that generate.
    context: int = 0  # No sequence is longer.
    held_tokens: int = 0  # The KV cache never needs to hold more.
    serving: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    engine: str = ""
    program: str = ""  # The path of a `llama-bench`.

    def prompt(self, seed: int | str, length: int) -> list[int]:
        return random.Random(seed).choices(range(self.vocab_size), k=length)


class Worker(Protocol):
    def describe(self) -> dict[str, Any]:
        """Versions, and the settings in force."""

    def greedy(self, prompt: list[int], steps: int) -> list[int] | None:
        """The next `steps` tokens, by the code that is timed. None if it cannot tell them."""

    def prefill(self, tokens: int) -> float:
        """Tokens/s up to the first generated token, with nothing taken from a cache."""

    def decode(self, batch: int, depth: int, steps: int) -> float | None:
        """Tokens/s of `steps` greedy steps, from the same distinct contexts. None if it cannot."""


def read_setup() -> Setup:
    return Setup(**json.loads(sys.argv[1]))


def assign(target: Any, options: dict[str, Any]) -> None:
    """Set attributes that exist: a ctypes structure would take a misspelt one in silence."""
    for name, value in options.items():
        if not hasattr(target, name):
            sys.exit(f"{type(target).__name__} has no setting {name}")
        setattr(target, name, value)


def answer(worker: "Worker | Embedder | VisionWorker") -> None:
    """Answer `[method, argument...]` lines until input ends. Waiting for one takes no CPU."""
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        result = getattr(worker, method)(*arguments)
        # Libraries print too, and not always whole lines.
        print(f"\n{REPLY}{json.dumps(result)}", flush=True)
