"""Measure a draft head's cost and gain on random weights, in alternating pairs.

Such a head is always wrong. So it runs its three rounds, and its guesses are then replaced with
the model's own tokens, as many of them as a published rate of acceptance says.
"""

import argparse
import random
import time
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count

from pairs import report

from cpuinfer.bench.workloads import Workloads
from cpuinfer.config import EngineConfig
from cpuinfer.engine.engine import Engine
from cpuinfer.engine.speculation.drafts import DraftRequest, DraftToken
from cpuinfer.engine.speculation.head import HeadDrafter
from cpuinfer.engine.speculation.pacer import Pacer
from cpuinfer.loading.registry import ChatModel
from cpuinfer.loading.start import start
from cpuinfer.mpi.world import World
from cpuinfer.sampling_params import SamplingParams

GUESSES = 3
PROMPT = random.Random(0).choices(range(256), k=32)


class ScriptedHead(HeadDrafter):
    def __init__(self, model: ChatModel, answer: list[int], acceptance: float) -> None:
        super().__init__(model.runner)
        self._tokens = PROMPT + answer
        self._acceptance = acceptance
        self._owed = 0.0

    def propose(
        self, requests: Sequence[DraftRequest], pacer: Pacer | None
    ) -> list[list[DraftToken]]:
        ((seq, length),) = requests
        super().propose([DraftRequest(seq, min(length, GUESSES))], None)
        right, self._owed = divmod(self._owed + GUESSES * self._acceptance, 1)
        ahead = self._tokens[len(seq.tokens) :][: min(length, GUESSES)]
        return [[DraftToken(token ^ (index >= right), 1) for index, token in enumerate(ahead)]]


def decode(engine: Engine, tokens: int) -> tuple[float, int, list[int]]:
    """Return the seconds and the steps after the first token, and the answer."""
    params = SamplingParams(temperature=1, seed=0, max_tokens=tokens, ignore_eos=True)
    engine.add(engine.request(PROMPT, params))
    answer = [token.id for update in engine.step() for token in update.tokens]
    began, first_step = time.perf_counter(), engine.steps
    while engine.busy:
        answer += [token.id for update in engine.step() for token in update.tokens]
    return time.perf_counter() - began, engine.steps - first_step, answer


def measure(model: ChatModel, plain: ChatModel, pairs: int, acceptance: float) -> None:
    engine, tokens = model.engine, 39
    answer = decode(plain.engine, 2 * tokens)[2]

    def seconds(chosen: Engine, length: int) -> float:
        taken, _, written = decode(chosen, length)
        if written != answer[:length]:
            raise SystemExit("Speculation changed the answer.")
        return taken

    seconds(engine, 2 * tokens)  # The pacer learns that the head is wrong.
    longer = (lambda e=each: seconds(e, 2 * tokens) for each in (engine, plain.engine))
    report("A head that is always wrong", pairs, *longer)

    engine.drafter = ScriptedHead(model, answer, acceptance)
    engine.ignore_timing()
    steps = decode(engine, tokens)[1]
    name = f"{GUESSES} guesses, {(tokens - 1) / steps:.2f} tokens a step"
    report(name, pairs, lambda: seconds(engine, tokens), lambda: seconds(plain.engine, tokens))

    salts, without = count(), Workloads(plain)

    def prefill() -> float:
        params, began = SamplingParams(max_tokens=1), time.perf_counter()
        engine.add(engine.request(PROMPT * 8, params, cache_salt=str(next(salts))))
        while engine.busy:
            engine.step()
        return (time.perf_counter() - began) / 256

    report("A prompt of 256 tokens", pairs, prefill, lambda: 1 / without.prefill(256))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokenizer")
    parser.add_argument("--pairs", type=int, default=7)
    parser.add_argument("--acceptance", type=float, default=0.72)
    options = parser.parse_args()
    with ExitStack() as stack:
        models = []
        for speculate in ("auto", "off"):
            config = EngineConfig(
                options.model, options.tokenizer, speculate=speculate, kv_cache_tokens=1024
            )
            models.append(stack.enter_context(start(config, World.solo(), quiet=True)))
        model, plain = models
        if not (model and plain and model.runner.head):
            raise SystemExit(f"{options.model} has no draft head.")
        measure(model, plain, options.pairs, options.acceptance)


if __name__ == "__main__":
    main()
