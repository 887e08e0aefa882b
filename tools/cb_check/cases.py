"""The requests that scenarios share, so that each is run alone only once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import NamedTuple

from cpuinfer.cb_check.prompts import DEFAULT_PROMPTS, PROSE
from cpuinfer.engine.request import Constraint
from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.layout import PAGE_TOKENS, SEGMENT_TOKENS, TASK_ROWS
from cpuinfer.sampling_params import SamplingParams
from cpuinfer.text.tokenizer.tokenizer import Tokenizer

ALTERNATIVES = 2
_SHORTEST_CONTEXT = 8 * PAGE_TOKENS


class Picture(NamedTuple):
    """A tile of noise, and where its tokens start."""

    start: int
    height: int  # In pixels.
    width: int
    seed: int


@dataclass(frozen=True, eq=False)
class Case:
    """A request of fixed length. Its solo run is the reference for any part of it."""

    name: str
    prompt: tuple[int, ...]
    params: SamplingParams
    constraint: Constraint | None = None  # It may fail, and must then do so on the same token.
    pictures: tuple[Picture, ...] = ()
    adapter: int | str | None = None  # The seed of one that is noise, or a served one's name.

    @property
    def tokens(self) -> int:
        return self.params.max_tokens or 0


def greedy(tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=ALTERNATIVES)


class Cases:
    def __init__(
        self,
        tokenizer: Tokenizer,
        context: int,
        text: str,
        prompts: Sequence[str],
    ) -> None:
        if context < _SHORTEST_CONTEXT:
            raise CpuinferError(
                f"cb_check needs a context and a KV pool of at least {_SHORTEST_CONTEXT} tokens, "
                f"not {context}."
            )

        self.tokenizer = tokenizer
        encode = tokenizer.encode

        def given(name: str, text: str, tokens: int) -> Case:
            prompt = tuple(encode(text))
            if not 0 < len(prompt) <= context - tokens:
                raise CpuinferError(
                    f"The {name} has {len(prompt)} tokens; it must have from 1 to "
                    f"{context - tokens}, to leave {tokens} of the context for the answer."
                )
            return Case(name, prompt, greedy(tokens))

        self.context = context
        self.prose = tuple(encode(PROSE))
        self.input = given("input", text, 32)
        self.prompts = [given(f"prompt {i}", text, 12) for i, text in enumerate(prompts, 1)]

        # Just under a page each with any tokenizer, so that events fall on the same steps.
        starts = [(*encode(text), *self.prose) for text in DEFAULT_PROMPTS[:4]]
        self.short = [
            Case(f"short {i}", start[: PAGE_TOKENS - i], greedy(PAGE_TOKENS + 6))
            for i, start in enumerate(starts, 1)
        ]
        scored = replace(greedy(4), prompt_logprobs=ALTERNATIVES)
        self.medium = Case("medium", self.passage(TASK_ROWS + 5), scored)
        # They leave `medium`, and each other, inside a page.
        trunk = self.medium.prompt[: 2 * PAGE_TOKENS + 5]
        self.branch = Case("branch", trunk + self.short[0].prompt, greedy(4))
        self.twig = Case("twig", trunk + self.short[1].prompt, greedy(4))
        # Its answer crosses into a third segment, if the context has one.
        length = min(2 * SEGMENT_TOKENS + 4, context) - 8
        self.long = Case("long", self.passage(length), greedy(8))

        base = replace(greedy(12), temperature=1.0)
        penalised = replace(
            base, repetition_penalty=1.2, presence_penalty=0.4, frequency_penalty=0.3
        )
        samplers = (
            replace(base, seed=0),
            replace(base, seed=1, temperature=0.8, top_p=0.9),
            replace(penalised, seed=2, temperature=1.3, top_k=40, min_p=0.02),
        )
        self.sampled = [
            Case(f"sampled {i}", self.short[i].prompt, params)
            for i, params in enumerate(samplers, 1)
        ]
        # Its answer is made of three tokens, so it soon repeats itself.
        biases = dict.fromkeys(list(dict.fromkeys(self.prose))[:3], 100.0)
        repetitive = replace(base, seed=4, temperature=2.0, max_tokens=32, logit_bias=biases)
        self.repetitive = Case("repetitive", self.short[0].prompt, repetitive)
        several = replace(base, seed=3, n=3, max_tokens=6)
        self.choices = Case("choices", self.passage(2 * PAGE_TOKENS + 3), several)

    def passage(self, length: int) -> tuple[int, ...]:
        return tuple(islice(cycle(self.prose), length))
