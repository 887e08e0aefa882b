"""A prepared request, which turns the engine's updates into deltas."""

from collections.abc import Sequence
from dataclasses import dataclass

from cpuinfer.engine.prediction import PredictionCursor
from cpuinfer.engine.request import EngineRequest, Update
from cpuinfer.errors import RequestError
from cpuinfer.generation.deltas import Delta, Finish
from cpuinfer.generation.detokenizer import Detokenizer
from cpuinfer.model.run.batch import Token
from cpuinfer.text.output.parser import ReplyParser
from cpuinfer.text.output.plan import ReplyPlan
from cpuinfer.text.output.stops import StopStrings
from cpuinfer.text.tokenizer.tokenizer import Tokenizer


@dataclass(eq=False, slots=True)
class PreparedPrompt:
    """One prompt of a generation, with its request to the engine."""

    request: EngineRequest
    plan: ReplyPlan
    stops: StopStrings
    choices: range
    echo: str = ""
    echo_offsets: Sequence[int] = ()
    # Known from its first delta on:
    scores: tuple[Token, ...] | None = None  # Of every token but the first, if asked for.
    cached_tokens: int = 0
    # Its prediction's tokens that came true and that did not, over the choices that have finished.
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0


class Generation:
    """A request that is ready to run, once. `EngineClient` brings it the engine's updates."""

    def __init__(self, prompts: Sequence[PreparedPrompt], tokenizer: Tokenizer) -> None:
        self.prompts = prompts
        self.prompt_of = [prompt for prompt in prompts for _ in prompt.choices]
        self.prompt_tokens = sum(len(prompt.request.prompt) for prompt in prompts)
        self.cached_tokens = 0  # Of the prompts that have run.
        self.unfinished = set(range(len(self.prompt_of)))
        self._numbers = {prompt.request: number for number, prompt in enumerate(prompts)}
        self._tokenizer = tokenizer
        self._running: dict[int, tuple[Detokenizer, ReplyParser]] = {}
        self._predicted: dict[int, tuple[PredictionCursor, set[int]]] = {}  # With what came true.

    @property
    def requests(self) -> list[EngineRequest]:
        return list(self._numbers)

    @property
    def seed(self) -> int:
        return self.prompts[0].request.seed

    @property
    def repeated_tokens(self) -> int:
        """The prompts' tokens, counted once for each choice."""
        return sum(len(prompt.request.prompt) for prompt in self.prompt_of)

    def read(self, update: Update) -> Delta | None:
        """Turn an update into a delta, or None if its choice has finished. A failure is raised.

        If the delta finishes its choice and the update does not, a stop string matched, and the
        caller cancels the choice.
        """
        number = self._numbers[update.request]
        prompt = self.prompts[number]
        choice = prompt.choices[update.choice]
        if choice not in self.unfinished:
            return None
        if update.error:
            raise about_prompt(update.error, number, len(self.prompts))
        first = choice not in self._running
        if first:
            self._begin(prompt, choice, update)
        detokenizer, parser = self._running[choice]
        piece = detokenizer.read(update)
        reasoning_before = parser.reasoning_tokens
        cut = piece.finish_reason != "stop"
        ids = [token.id for token in piece.tokens]
        events = parser.feed(piece.text, detokenizer.finished, cut=cut, tokens=ids)
        if choice in self._predicted:
            self._follow_prediction(prompt, choice, update, detokenizer.finished)
        finish = None
        if detokenizer.finished:
            finish = Finish(parser.finish_reason(piece.finish_reason), piece.stop_reason)
            self.unfinished.remove(choice)
            del self._running[choice]
        return Delta(
            choice=choice,
            first=first,
            events=events,
            tokens=piece.tokens,
            offsets=piece.offsets,
            reasoning_tokens=parser.reasoning_tokens - reasoning_before,
            finish=finish,
            last=not self.unfinished,
        )

    def _begin(self, prompt: PreparedPrompt, choice: int, update: Update) -> None:
        self.cached_tokens += update.cached_tokens - prompt.cached_tokens
        prompt.cached_tokens = update.cached_tokens
        prompt.scores = update.prompt_logprobs
        detokenizer = Detokenizer(
            self._tokenizer,
            prompt.request,
            prompt.stops,
            markers=prompt.plan.markers,
            offset=len(prompt.echo),
        )
        self._running[choice] = detokenizer, prompt.plan.parser(prompt.request, update.choice)
        if prompt.request.prediction:
            self._predicted[choice] = PredictionCursor(prompt.request.prediction), set()

    def _follow_prediction(
        self, prompt: PreparedPrompt, choice: int, update: Update, finished: bool
    ) -> None:
        """Count from the answer, not from the drafts that ran, which depend on other traffic."""
        cursor, accepted = self._predicted[choice]
        for token in update.tokens:
            accepted.update(cursor.advance(token.id))
        if finished:
            prompt.accepted_prediction_tokens += len(accepted)
            prompt.rejected_prediction_tokens += len(cursor.prediction.tokens) - len(accepted)
            del self._predicted[choice]


def about_prompt(error: RequestError, number: int, prompts: int) -> RequestError:
    """Say which prompt is at fault, where there are several."""
    if prompts == 1:
        return error
    return RequestError(f"Prompt {number}: {error}", error.param, error.kind)
