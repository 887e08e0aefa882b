"""Check that no request can harm the others, and exit with status 1 if one does.

costs:    each request, at its limit and past it, on a tiny model: memory, CPU time and /health.
growth:   the same requests at a hundredth and a tenth of the limit.
fairness: a real model's stream beside a long prompt, and one token behind many choices.
cache:    long conversations that take turns.

CPU time leaves out the engine's thread when the model has real work to do; then it is that work.
Run it from the repository's root, on an idle machine: python -m tools.request_costs
"""

import argparse
import json
import random
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import psutil

from cpuinfer.cb_check.prompts import PROSE
from cpuinfer.checkpoint.hub import locate
from cpuinfer.server import limits
from tests.support.models import SMOL
from tests.support.serving import Server, serving, wait_until
from tests.support.tiny import write_llama

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
VOCABULARY, CONTEXT, BODY = 49152, 32768, 16 * 2**20 - 1000
MEGABYTES, CPU_SECONDS, REFUSAL_SECONDS, HEALTH_SECONDS = 400, 2.0, 1.0, 0.5
GAP_RATIO, FEW_STEPS = 8, 8
NOISE = {"megabytes": 16, "cpu": 0.05}  # Below these, growth cannot be told.

Json = dict[str, Any]


@dataclass(frozen=True)
class Case:
    name: str
    path: str
    body: Callable[[int], Json]  # For a size of its field.
    served: int  # The largest size that is.
    refused: int
    models_work: bool = False


@dataclass(frozen=True)
class Cost:
    status: int
    seconds: float
    cpu: float
    megabytes: float  # Its peak, above what was resident before.
    resident: float  # What was.
    health: float


def prose(characters: int) -> str:
    return (PROSE * (characters // len(PROSE) + 1))[:characters]


def text(**fields: Any) -> Json:
    return {"prompt": "Hi", "max_tokens": 1, "seed": 1, **fields}


def chat(content: Any = "Hi", **fields: Any) -> Json:
    messages = [{"role": "user", "content": content}]
    return {"messages": messages, "max_tokens": 1, "seed": 1, **fields}


def responding(items: Any) -> Json:
    return {"input": items, "max_output_tokens": 1, "seed": 1}


def schema(names: int) -> Json:
    return {"type": "object", "required": [f"name{number}" for number in range(names)]}


def cases() -> list[Case]:
    many, tokens, values = limits.CHOICES, limits.PROMPT_TOKENS, limits.JSON_VALUES - 10
    scored = {"echo": True, "logprobs": 20, "max_tokens": 0}
    alternatives = {"n": 128, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    message = {"role": "user", "content": ""}

    thought, empty = {"type": "reasoning"}, {"type": "text", "text": ""}

    def item_parts(size: int) -> Json:
        return responding([message, {"role": "assistant", "content": [empty] * size}])

    def blocks(size: int) -> list[Json]:
        return [message, {"role": "assistant", "content": [empty] * size}, message]

    def called(size: int) -> Json:
        call = {"function": {"name": "f", "arguments": '{"a": [' + "[]," * size + "0]}"}}
        return {"messages": [message, {"role": "assistant", "tool_calls": [call]}]}

    def biases(size: int) -> Json:
        return {str(token): 0.5 for token in range(size)}

    def structured(size: int) -> Json:
        return chat(
            response_format={"type": "json_schema", "json_schema": {"schema": schema(size)}}
        )

    def tools(size: int) -> Json:
        listed = [{"function": {"name": f"f{i}", "parameters": schema(8)}} for i in range(size)]
        return chat(tools=listed, tool_choice="required")

    def stops(size: int) -> Json:
        return text(stop=[f"{number:016}"[::-1] for number in range(size)], n=many)

    def stop_ids(size: int) -> Json:
        return text(prompt=["Hi"] * many, stop_token_ids=list(range(size)))

    def scores(size: int) -> Json:
        return text(prompt=[7] * 500, n=size, **scored)

    return [
        Case("prose", COMPLETIONS, lambda n: text(prompt=prose(n)), 100000, BODY, True),
        Case("digits", COMPLETIONS, lambda n: text(prompt="1," * n), 12000, BODY // 2, True),
        Case("one word", COMPLETIONS, lambda n: text(prompt="a" * n), 24000, BODY, True),
        Case("a message", CHAT, lambda n: chat(prose(n)), 100000, BODY, True),
        Case("messages", CHAT, lambda n: chat(messages=[message] * n), 4000, 130000, True),
        Case("prompts", COMPLETIONS, lambda n: text(prompt=[prose(n)] * many), 1000, 8000, True),
        Case(
            "tokenize",
            "/tokenize",
            lambda n: {"prompt": prose(n)},
            limits.TOKENIZE_CHARACTERS,
            BODY,
        ),
        Case(
            "tokenize digits", "/tokenize", lambda n: {"prompt": "1," * n}, tokens // 2, BODY // 2
        ),
        Case("detokenize", "/detokenize", lambda n: {"tokens": [900] * n}, values, BODY // 4),
        Case("stop ids", COMPLETIONS, stop_ids, limits.STOP_TOKEN_IDS, VOCABULARY, True),
        Case("stop strings", COMPLETIONS, stops, limits.STOP_STRINGS, 500000, True),
        Case("biases", CHAT, lambda n: chat(logit_bias=biases(n), n=128), VOCABULARY, 10**6, True),
        Case("salt", CHAT, lambda n: chat(cache_salt="s" * n, n=256), 1024, BODY, True),
        Case("choices", CHAT, lambda n: chat(n=n), many, 10**9, True),
        Case("required names", CHAT, structured, 1000, 99000),
        Case("tools", CHAT, tools, 512, 20000),
        Case(
            "echo",
            COMPLETIONS,
            lambda n: text(prompt=[7] * 2048, echo=True, n=n),
            many,
            10**4,
            True,
        ),
        Case(
            "echoed logprobs", COMPLETIONS, scores, limits.REPLY_LOGPROBS // 21 // 500, many, True
        ),
        Case(
            "logprobs",
            CHAT,
            lambda n: chat(max_tokens=n, **alternatives),
            limits.REPLY_LOGPROBS // 21 // 128,
            4000,
            True,
        ),
        Case("large schema, n", CHAT, lambda n: structured(100) | {"n": n}, 256, many + 1, True),
        Case("regex", CHAT, lambda n: chat(guided_regex="[ab]" * n), 20000, BODY // 4),
        Case("options", CHAT, lambda n: chat(guided_choice=[*map(str, range(n))]), 10000, 10**6),
        Case(
            "template values", CHAT, lambda n: chat(chat_template_kwargs=biases(n)), 299000, 10**6
        ),
        Case(
            "parts", CHAT, lambda n: chat([{"type": "text", "text": ""}] * n), 10000, 140000, True
        ),
        Case("stored input", RESPONSES, lambda n: responding(prose(n)), 100000, BODY, True),
        Case("items", RESPONSES, lambda n: responding([thought] * n), 10000, 130000, True),
        Case("item parts", RESPONSES, item_parts, 130000, 140000, True),
        Case("blocks", MESSAGES, lambda n: chat(messages=blocks(n)), 130000, 140000, True),
        Case("count tokens", f"{MESSAGES}/count_tokens", lambda n: chat(prose(n)), 10**6, BODY),
        Case("arguments", "/tokenize", called, 100000, BODY // 3),
        Case("ignored keys", CHAT, lambda n: chat(x=biases(n)), 299000, 10**6),
        Case("ignored arrays", CHAT, lambda n: chat(x=[[]] * n), 131000, BODY // 3),
        Case("ignored values", CHAT, lambda n: chat(x=["ab"] * n), values - 10, BODY // 5),
    ]


def measure(server: Server, case: Case, size: int) -> Cost:
    data = json.dumps(case.body(size), separators=(",", ":")).encode()
    process = psutil.Process(server.process.pid)
    folder = Path(f"/proc/{process.pid}")

    def cpu() -> float:
        engine = [t for t in process.threads() if t.id == process.pid and case.models_work]
        return sum(process.cpu_times()[:2]) - sum(t.user_time + t.system_time for t in engine)

    def megabytes(name: str) -> float:
        lines = (folder / "status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(name)) / 1000

    def ask() -> tuple[int, float]:
        began = time.perf_counter()
        with httpx.Client(base_url=server.url, timeout=300, trust_env=False) as http:
            status = http.post(case.path, content=data).status_code
        return status, time.perf_counter() - began

    (folder / "clear_refs").write_text("5")  # Starts the peak of resident memory again.
    memory, spent, health = megabytes("VmRSS"), cpu(), 0.0
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(ask)
        while not asked.done():
            health = max(health, server.http.get("/health").elapsed.total_seconds())
            time.sleep(0.2)
    return Cost(*asked.result(), cpu() - spent, megabytes("VmHWM") - memory, memory, health)


class Report:
    def __init__(self) -> None:
        self.misses = 0

    def line(self, said: str, **checks: bool) -> None:
        missed = [name for name, held in checks.items() if not held]
        self.misses += len(missed)
        print(said, *(["MISSED:", *missed] if missed else []), flush=True)


def costs(report: Report, server: Server, chosen: list[Case]) -> None:
    """Memory counts from the start, since a request may use what an earlier one freed."""
    idle = measure(server, chosen[0], 1).resident
    print(f"{'':18}{'size':>9} status  seconds  CPU s     MB  /health s")
    for case in chosen:
        for size, statuses in (case.served, (200,)), (case.refused, (400, 413)):
            cost = measure(server, case, size)
            megabytes = cost.resident + cost.megabytes - idle
            report.line(
                f"{case.name:18}{size:9} {cost.status:6} {cost.seconds:8.2f} {cost.cpu:6.2f} "
                f"{megabytes:6.0f} {cost.health:10.2f}",
                status=cost.status in statuses,
                memory=megabytes < MEGABYTES,
                cpu=cost.cpu < CPU_SECONDS,
                refusal=cost.status == 200 or cost.seconds < REFUSAL_SECONDS,
                health=cost.health < HEALTH_SECONDS,
            )


def growth(report: Report, server: Server, chosen: list[Case]) -> None:
    print(f"{'':18}{'size':>9}   CPU s, then ten times   MB, then ten times")
    for case in chosen:
        size = max(case.served // 100, 1)
        usual, large = (measure(server, case, size * times) for times in (1, 10))
        report.line(
            f"{case.name:18}{size:9} {usual.cpu:7.2f} {large.cpu:7.2f} "
            f"{usual.megabytes:15.0f} {large.megabytes:7.0f}",
            status=usual.status == large.status == 200,
            **{k: getattr(large, k) <= 10 * getattr(usual, k) + 2 * NOISE[k] for k in NOISE},
        )


@contextmanager
def flowing(server: Server) -> Iterator[list[float]]:
    """The times of a running stream's tokens."""
    times: list[float] = []
    enough = threading.Event()

    def read() -> None:
        body = text(max_tokens=-1, ignore_eos=True, stream=True)
        with server.http.stream("POST", COMPLETIONS, json=body) as response:
            for _ in filter(None, response.iter_lines()):
                times.append(time.perf_counter())
                if enough.is_set():
                    return

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        try:
            wait_until(lambda: len(times) > 100 or reading.done())
            yield times
        finally:
            enough.set()
    reading.result()


def ids(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(100, VOCABULARY), k=count)


def fairness(report: Report, server: Server) -> None:
    with flowing(server) as times:
        calm = len(times)
        server.http.post(
            COMPLETIONS, json=text(prompt=ids(8000, 0)), timeout=600
        ).raise_for_status()
        gaps = [later - earlier for earlier, later in pairwise(times)]
    usual, longest = median(gaps[: calm - 1]), max(gaps[calm - 1 :])
    said = f"A stream's gaps: {usual * 1000:.0f} ms alone, at most {longest / usual:.1f} times that"
    report.line(f"{said} beside an 8,000-token prompt", gaps=longest < GAP_RATIO * usual)

    crowd = text(n=limits.CHOICES, max_tokens=64, ignore_eos=True, stream=True)
    with server.http.stream("POST", COMPLETIONS, json=crowd):
        wait_until(lambda: server.metric("num_requests_running") > 64)
        before = server.metric("iteration_tokens_total_count")
        server.http.post(COMPLETIONS, json=text(prompt="Quick")).raise_for_status()
        steps = server.metric("iteration_tokens_total_count") - before
    report.line(f"One token behind n 2048 took {steps:.0f} steps", steps=steps <= FEW_STEPS)


def cache(report: Report, server: Server) -> None:
    def cached(prompt: list[int]) -> int:
        usage = server.http.post(COMPLETIONS, json=text(prompt=prompt)).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    conversations = [ids(8192, seed) for seed in range(16)]
    first, second = (sum(cached(each + more) for each in conversations) for more in ([], [7] * 50))
    said = f"Sixteen conversations of 8k: {second / (16 * 8192):.1%} cached in the second turn"
    report.line(said, fresh=first == 0, hits=second >= 16 * (8192 - 16))


def tiny_model(folder: str) -> Path:
    """A real vocabulary, over as little arithmetic as will run."""
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "eos_token_id": 2}
    path = write_llama(
        folder, vocab_size=VOCABULARY, max_position_embeddings=CONTEXT, **small | heads
    )
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (path / name).write_bytes((locate(SMOL, quiet=True) / name).read_bytes())
    return path


def main() -> int:
    parts = ("costs", "growth", "cache", "fairness")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--cases", nargs="+", choices=[case.name for case in cases()], metavar="NAME"
    )
    options, report = parser.parse_args(), Report()
    chosen = [case for case in cases() if not options.cases or case.name in options.cases]
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(tiny_model(folder), "--threads", 1) as tiny,
    ):
        tiny.http.post(CHAT, json=chat(response_format={"type": "json_object"}))  # Warms it up.
        for part in (growth, costs):  # Small first, since freed memory is used again unseen.
            if part.__name__ in options.parts:
                part(report, tiny, chosen)
        if "cache" in options.parts:
            cache(report, tiny)
    if "fairness" in options.parts:
        with serving(SMOL, "--speculate", "off") as real:
            fairness(report, real)
    print(f"{report.misses} missed.")
    return int(report.misses > 0)


if __name__ == "__main__":
    raise SystemExit(main())
