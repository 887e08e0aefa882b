"""Prometheus metrics under vLLM's names, and the log's throughput line.

Only the event loop's thread touches them.
"""

import asyncio
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, takewhile

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest

from cpuinfer.engine.request import Stats, Update
from cpuinfer.errors import ErrorKind, RequestError
from cpuinfer.generation.deltas import Delta
from cpuinfer.generation.generation import Generation, PreparedPrompt
from cpuinfer.server.log import log

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
FINISH_REASONS = ("stop", "length", "abort", "error")
LABELS = ("model_name", "engine")
LOG_SECONDS = 5


def _buckets(exponent: int, highest: float) -> list[float]:
    """Histogram buckets at 1, 2, 5, 10, 20, ... times 10**exponent, up to `highest`."""
    steps = (float(f"{digit}e{power}") for power in count(exponent) for digit in (1, 2, 5))
    return list(takewhile(lambda step: step <= highest, steps))


class Metrics:
    """The server's metrics. As in vLLM, a "request" in a name is one choice of one prompt."""

    def __init__(self, model_name: str, max_model_len: int, stats: Stats) -> None:
        disable_created_metrics()
        self.stats = stats
        self.max_model_len = max_model_len
        self._labels = (model_name, "0")
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.generation_tokens = self._counter("generation_tokens", "Tokens generated.")
        finished = Counter(
            "vllm:request_success",
            "Choices that ended.",
            (*LABELS, "finished_reason"),
            registry=self._registry,
        )
        self.finished = {why: finished.labels(*self._labels, why) for why in FINISH_REASONS}

        def seconds(name: str, text: str) -> Histogram:
            return self._histogram(f"{name}_seconds", text, _buckets(-3, 5000))

        def sizes(name: str, text: str, highest: int = max_model_len) -> Histogram:
            return self._histogram(name, text, _buckets(0, highest))

        self.first_token = seconds("time_to_first_token", "From arrival to the first token.")
        self.inter_token = seconds("inter_token_latency", "From one token to the next.")
        self.latency = seconds("e2e_request_latency", "From arrival to the last token.")
        self.queue_time = seconds("request_queue_time", "From being queued to first running.")
        self.prefill_time = seconds("request_prefill_time", "From running to the first token.")
        self.decode_time = seconds("request_decode_time", "From the first token to the last.")
        self.inference_time = seconds("request_inference_time", "From running to the last token.")
        self.token_time = seconds("request_time_per_output_token", "Decode time per token.")
        self.prompt_length = sizes("request_prompt_tokens", "The length of a prompt.")
        self.answer_length = sizes("request_generation_tokens", "The length of a choice.")
        self.longest_answer = sizes(
            "request_max_num_generation_tokens", "The length of a prompt's longest choice."
        )
        self.max_tokens = sizes("request_params_max_tokens", "The max_tokens asked for.")
        self.n = sizes("request_params_n", "The n asked for.", 20)
        self._step_tokens = sizes("iteration_tokens_total", "Tokens in a step.", 20000)

    def _counter(self, name: str, text: str) -> Counter:
        return Counter(f"vllm:{name}", text, LABELS, registry=self._registry).labels(*self._labels)

    def _histogram(self, name: str, text: str, buckets: Sequence[float]) -> Histogram:
        family = Histogram(f"vllm:{name}", text, LABELS, registry=self._registry, buckets=buckets)
        return family.labels(*self._labels)

    def record(self, stats: Stats) -> None:
        if stats.steps > self.stats.steps:
            self._step_tokens.observe(stats.last_step_tokens)
        self.stats = stats

    def collect(self) -> Iterator[Metric]:
        """Give Prometheus the figures that the engine keeps itself."""
        stats = self.stats
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        usage = stats.pages_used / stats.pages_total
        for kind, name, text, value in (
            (gauge, "num_requests_running", "Sequences in the batch.", stats.running),
            (gauge, "num_requests_waiting", "Sequences in the queue.", stats.waiting),
            (gauge, "kv_cache_usage_perc", "The share of KV pages in use, 0 to 1.", usage),
            (counter, "prompt_tokens", "Tokens of prompts that were run.", stats.prompt_tokens),
            (counter, "prefix_cache_queries", "Tokens looked up.", stats.prefix_cache_queries),
            (counter, "prefix_cache_hits", "Tokens found.", stats.prefix_cache_hits),
            (counter, "num_preemptions", "Sequences set back for pages.", stats.preemptions),
            (counter, "spec_decode_num_drafts", "Runs of draft tokens.", stats.drafts),
            (counter, "spec_decode_num_draft_tokens", "Tokens drafted.", stats.drafted_tokens),
            (counter, "spec_decode_num_accepted_tokens", "Drafts accepted.", stats.accepted_tokens),
        ):
            family = kind(f"vllm:{name}", text, labels=LABELS)
            family.add_metric(self._labels, value)
            yield family

    def render(self) -> bytes:
        return generate_latest(self._registry)


@dataclass(slots=True)
class _Timing:
    """The times and the number of one choice's tokens so far."""

    first_at: float
    last_at: float
    tokens: int = 0


class RequestTimer:
    """Times one generation for the metrics."""

    def __init__(self, metrics: Metrics, generation: Generation, arrived_at: float) -> None:
        self._metrics = metrics
        self._generation = generation
        self._arrived_at = arrived_at
        self._queued_at = time.monotonic()
        self._timings: dict[int, _Timing] = {}
        self._lengths: dict[PreparedPrompt, list[int]] = {}  # Of each prompt's finished choices.

    def observe(self, delta: Delta, update: Update, now: float) -> None:
        metrics = self._metrics
        prompt = self._generation.prompt_of[delta.choice]
        if delta.first:
            self._timings[delta.choice] = _Timing(now, now)
            metrics.first_token.observe(now - self._arrived_at)
        else:
            metrics.inter_token.observe(now - self._timings[delta.choice].last_at)
        timing = self._timings[delta.choice]
        timing.last_at = now
        timing.tokens += len(delta.tokens)
        metrics.generation_tokens.inc(len(delta.tokens))
        if delta.finish:
            metrics.finished["length" if delta.finish.reason == "length" else "stop"].inc()
            self._finish(prompt, timing, update.scheduled_at)

    def stop(self, error: RequestError | None) -> None:
        """Count the choices that did not finish."""
        failed = error is not None and error.kind != ErrorKind.UNAVAILABLE
        self._metrics.finished["error" if failed else "abort"].inc(len(self._generation.unfinished))

    def _finish(self, prompt: PreparedPrompt, timing: _Timing, scheduled_at: float) -> None:
        metrics = self._metrics
        params = prompt.request.params
        first, last = timing.first_at, timing.last_at
        metrics.latency.observe(last - self._arrived_at)
        metrics.queue_time.observe(scheduled_at - self._queued_at)
        metrics.prefill_time.observe(first - scheduled_at)
        metrics.decode_time.observe(last - first)
        metrics.inference_time.observe(last - scheduled_at)
        if timing.tokens > 1:
            metrics.token_time.observe((last - first) / (timing.tokens - 1))
        metrics.prompt_length.observe(len(prompt.request.prompt))
        metrics.answer_length.observe(timing.tokens)
        room = metrics.max_model_len - len(prompt.request.prompt)
        metrics.max_tokens.observe(room if params.max_tokens is None else params.max_tokens)
        lengths = self._lengths.setdefault(prompt, [])
        lengths.append(timing.tokens)
        if len(lengths) == params.n:
            metrics.n.observe(params.n)
            metrics.longest_answer.observe(max(lengths))


async def log_activity(metrics: Metrics) -> None:
    """Log a line of throughput every few seconds, while the engine is busy."""
    before, since = metrics.stats, time.monotonic()
    while True:
        await asyncio.sleep(LOG_SECONDS)
        stats, now = metrics.stats, time.monotonic()
        if stats.steps == before.steps and (stats.running or stats.waiting):
            continue  # A long step's tokens count over all of its time.
        if stats.steps > before.steps:
            prompt = (stats.prompt_tokens - before.prompt_tokens) / (now - since)
            generation = (stats.generation_tokens - before.generation_tokens) / (now - since)
            line = (
                f"Prompt {prompt:.1f} tokens/s, generation {generation:.1f} tokens/s, "
                f"{stats.running} running, {stats.waiting} waiting, "
                f"KV cache {stats.pages_used / stats.pages_total:.1%} used"
            )
            if drafted := stats.drafted_tokens - before.drafted_tokens:
                accepted = stats.accepted_tokens - before.accepted_tokens
                line += f", {accepted / drafted:.0%} of {drafted} drafted tokens accepted"
            log(line)
        before, since = stats, now
