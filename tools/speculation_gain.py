"""Measure what speculation gains or costs, and what `top_p` costs, in alternating pairs.

Each pair answers one prompt with and without the feature. The first token is not timed, but a draft
model's reading of the prompt is.
"""

import argparse
import time
from dataclasses import replace
from statistics import median

from cpuinfer.bench.workloads import Workloads
from cpuinfer.config import DEFAULT_MODEL, EngineConfig
from cpuinfer.engine.engine import Engine
from cpuinfer.loading.registry import ChatModel
from cpuinfer.loading.start import start
from cpuinfer.model.run.batch import Token
from cpuinfer.mpi.world import World
from cpuinfer.sampling_params import SamplingParams

QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "Give me a recipe for a quick vegetarian dinner.",
    "Write a short poem about a train at night.",
    "A shop sells pens at 3 for $2. How much do 18 pens cost? Show your steps.",
    "Draft a polite email asking my landlord to fix the heating.",
    "What were the main causes of the First World War?",
    "Explain the difference between TCP and UDP to a beginner.",
    "Plan a weekend in Lisbon for a family with two children.",
    "Tell me a story about a fox who wanted to fly.",
)
EDIT = """Rename the variable `total` to `amount` in this function, and print the whole function.

```python
def invoice_lines(orders, tax_rate):
    lines = []
    for order in sorted(orders, key=lambda order: order.date):
        if order.cancelled or not order.items:
            continue
        total = sum(item.price * item.quantity for item in order.items)
        if order.customer.discount:
            total -= total * order.customer.discount
        tax = round(total * tax_rate, 2)
        lines.append(f"{order.date:%d %b} {order.customer.name}: {total + tax:.2f}")
    return lines
```"""
GREEDY = SamplingParams(temperature=0, max_tokens=128, logprobs=0)
SAMPLED = replace(GREEDY, temperature=0.8, top_p=0.95, seed=1)
# For each workload, its batches of questions and their settings.
WORKLOADS = {
    "chat": ([[question] for question in QUESTIONS], GREEDY),
    "chat-sampled": ([[question] for question in QUESTIONS], SAMPLED),
    "chat-x4": ([list(QUESTIONS[first : first + 4]) for first in range(7)], GREEDY),
    "chat-x10": ([list(QUESTIONS)] * 3, GREEDY),
    "edit": ([[EDIT]] * 7, GREEDY),
}


def answer(
    engine: Engine, prompts: list[list[int]], params: SamplingParams
) -> tuple[float, list[list[Token]]]:
    tokens: dict[object, list[Token]] = {}
    for prompt in prompts:
        request = engine.request(prompt, params)
        engine.add(request)
        tokens[request] = []
    began = time.perf_counter()
    while engine.busy:
        started = all(tokens.values())
        for update in engine.step():
            tokens[update.request] += update.tokens
        began = began if started else time.perf_counter()
    return time.perf_counter() - began, list(tokens.values())


def speculation_ratios(loaded: ChatModel, name: str) -> list[float]:
    engine, (batches, params) = loaded.engine, WORKLOADS[name]
    drafter, ratios = engine.drafter, []
    for index, questions in enumerate(batches):
        prompts = [loaded.template.encode([{"role": "user", "content": q}]) for q in questions]
        runs = {}
        for drafting in (True, False) if index % 2 else (False, True):
            engine.drafter = drafter if drafting else None
            runs[drafting] = answer(engine, prompts, params)
        if runs[True][1] != runs[False][1]:
            raise SystemExit(f"Speculation changed the answer to {questions}.")
        ratios.append(runs[False][0] / runs[True][0])
    engine.drafter = drafter
    return ratios


def top_p_ratios(loaded: ChatModel) -> list[float]:
    workloads = Workloads(loaded)
    return [workloads.decode(1, top_p=0.9) / workloads.decode(1) for _ in range(31)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="fp16")
    parser.add_argument("--draft-model", help="without one, drafts are n-grams")
    names = [*WORKLOADS, "top-p"]
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    options = parser.parse_args()
    config = EngineConfig(
        model=options.model,
        dtype=options.dtype,
        draft_model=options.draft_model,
        enable_prefix_caching=False,
    )
    with start(config, World.solo(), quiet=True) as loaded:
        assert loaded is not None
        print("workload      pairs  median speed ratio  (lowest, highest)")
        for name in options.workloads:
            ratios = top_p_ratios(loaded) if name == "top-p" else speculation_ratios(loaded, name)
            spread = f"({min(ratios):.3f}, {max(ratios):.3f})"
            print(f"{name:13} {len(ratios):5}  {median(ratios):18.3f}  {spread}", flush=True)


if __name__ == "__main__":
    main()
