"""`cpuinfer chat` holds a conversation in the terminal."""

import argparse
import io
import re
import shlex
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cpuinfer.cli.flags import add_positional_model, add_settings, read_settings
from cpuinfer.cli.running import add_rank_flags
from cpuinfer.config import EngineConfig
from cpuinfer.errors import RequestError
from cpuinfer.generation.request import ChatOptions, GenerationRequest
from cpuinfer.mpi.world import World
from cpuinfer.sampling_params import SamplingParams
from cpuinfer.settings import setting
from cpuinfer.terminal import notice

if TYPE_CHECKING:
    from cpuinfer.loading.registry import ModelRegistry

_HELP = "/clear starts again, /exit or Ctrl-D leaves, Ctrl-C stops an answer, \\ continues a line."
_IMAGE_HELP = "/image FILE adds an image to the next message."
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A model must not steer the terminal.


@dataclass(frozen=True)
class ChatConfig(EngineConfig):
    system_prompt: str | None = setting(None, "The system message. Default: the template's own.")
    temperature: float | None = setting(
        None, "0 always takes the likeliest token. Default: the model's, or else 0.7.", minimum=0.0
    )
    top_p: float | None = setting(
        None,
        "Sample from the likeliest tokens that hold this much probability. "
        "Default: the model's, or else 0.9.",
    )
    max_tokens: int | None = setting(
        None, "The longest answer. Default: the rest of the context.", minimum=1
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_positional_model(parser)
    add_settings(parser, ChatConfig)
    add_rank_flags(parser)


def run(arguments: argparse.Namespace, world: World) -> int:
    with world.together():
        config = read_settings(arguments, ChatConfig)
        flags = {name: getattr(config, name) for name in ("temperature", "top_p", "max_tokens")}
        given = {name: value for name, value in flags.items() if value is not None}
        SamplingParams(**given)  # A wrong value is refused before the model loads.

    from cpuinfer.loading.start import start_models

    with start_models(config.generator_only(), world) as models:
        return 0 if models is None else _Chat(models, given, config.system_prompt).run()


class _Chat:
    """A conversation. Answers go to stdout and all else to stderr, so a pipe gets only answers."""

    def __init__(self, models: "ModelRegistry", given: dict[str, Any], system: str | None) -> None:
        from cpuinfer.generation.inproc import InprocClient
        from cpuinfer.generation.prepare import Preparer

        self._model = models.get_generator()
        self._preparer = Preparer(self._model)
        self._client = InprocClient(models)
        self._params = self._preparer.params(given, temperature=0.7, top_p=0.9)
        self._system_messages = [] if system is None else [{"role": "system", "content": system}]
        self._messages: list[dict[str, Any]] = list(self._system_messages)
        self._images: list[bytes] = []  # For the next message.
        self._help = f"{_HELP}\n{_IMAGE_HELP}" if self._model.vision else _HELP
        # mpirun hides the terminal behind pipes.
        self._interactive = sys.stdin.isatty() or models.world.size > 1
        self._editing = sys.stdin.isatty() and sys.stdout.isatty()

    def run(self) -> int:
        """Chat until the input ends. Return 1 if a message from a pipe got no answer."""
        self._model.template.compiled(self._model.template.source)
        if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
        if self._editing:
            with suppress(ImportError):
                import_module("readline")  # Gives `input` editing and history.
        if self._interactive:
            notice(self._help)
        status = 0
        while True:
            try:
                if not self._handle(self._read()):
                    return status
            except (EOFError, KeyboardInterrupt) as ending:
                if self._interactive:
                    print(file=sys.stderr)
                if isinstance(ending, EOFError):
                    return status
                if not self._interactive:
                    return 130
            except BrokenPipeError:
                sys.stdout = sys.stderr  # Or the flush at exit would fail too.
                return status
            except (RequestError, UnicodeError) as error:
                cure = (
                    " /clear starts again."
                    if len(self._messages) > len(self._system_messages)
                    else ""
                )
                notice(f"{error}{cure}")
                status = int(not sys.stdin.isatty())

    def _read(self) -> str:
        lines = [self._line(">>> ")]
        while lines[-1].endswith("\\"):
            lines[-1] = lines[-1][:-1]
            try:
                lines.append(self._line("... "))
            except EOFError:
                break
        return "\n".join(lines).strip()

    def _line(self, prompt: str) -> str:
        if self._interactive and not self._editing:
            print(prompt, end="", file=sys.stderr, flush=True)
        return input(prompt if self._editing else "")

    def _handle(self, line: str) -> bool:
        if line in ("/exit", "/quit"):
            return False
        if line == "/clear":
            self._messages, self._images = list(self._system_messages), []
        elif line.startswith("/image "):
            self._add_image(line.removeprefix("/image ").strip())
        elif re.fullmatch(r"/[a-z?]*", line):
            notice(self._help)
        elif line:
            self._answer({"role": "user", "content": self._content(line)})
        return True

    def _add_image(self, name: str) -> None:
        if not self._model.vision:
            raise RequestError("This model reads only text.")
        path = Path(name).expanduser()
        if not path.exists():  # A terminal quotes the name of a file that is dropped on it.
            with suppress(ValueError):
                path = Path(" ".join(shlex.split(name))).expanduser()
        try:
            self._images.append(path.read_bytes())
        except OSError as error:
            raise RequestError(f"Cannot read {path}: {error.strerror}.") from None

    def _content(self, text: str) -> str | list[dict[str, Any]]:
        images, self._images = self._images, []
        parts = [{"type": "input_image", "image": image} for image in images]
        return [*parts, {"type": "text", "text": text}] if parts else text

    def _answer(self, question: dict[str, Any]) -> None:
        from cpuinfer.generation.deltas import Answer
        from cpuinfer.text.output.events import Reasoning

        messages = [*self._messages, question]
        request = GenerationRequest(prompts=[messages], params=self._params, chat=ChatOptions())
        answer = Answer()
        first = 0.0  # When the first token came.
        shown: object = None
        try:
            with closing(self._client.deltas(self._preparer.prepare(request))) as steps:
                for delta in chain.from_iterable(steps):
                    first = first or time.monotonic()
                    answer.add(delta)
                    for event in delta.events:
                        file = sys.stderr if isinstance(event, Reasoning) else sys.stdout
                        if isinstance(shown, Reasoning) and file is sys.stdout:
                            print("\n", file=sys.stderr, flush=True)
                        print(_CONTROLS.sub("", event.text), end="", file=file, flush=True)
                        shown = event
        except RequestError:
            print(end="\n" if first else "", flush=True)
            raise
        finally:  # An interrupted answer stays in the conversation, as far as it was shown.
            if answer.text:
                self._messages = [*messages, {"role": "assistant", "content": answer.text}]
        print(flush=True)
        if answer.finish and answer.finish.reason == "length":
            notice("The answer was cut off by --max-tokens or the end of the context.")
        decoded = len(answer.token_ids) - 1
        if self._interactive and decoded:
            notice(f"[{decoded / (time.monotonic() - first):.1f} tokens/s]")
