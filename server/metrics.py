"""Prometheus metrics under vLLM's names. Only the event loop's thread touches them."""

from collections.abc import Iterator, Sequence
from itertools import count, takewhile

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest

from cpuinfer.engine.request import Stats
from cpuinfer.server.job import Choice, Job

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
FINISH_REASONS = ("stop", "length", "abort", "error")
LABELS = ("model_name", "engine")


def _ladder(exponent: int, highest: float) -> list[float]:
    """1, 2, 5, 10, 20, ... times 10**exponent, up to `highest`."""
    steps = (float(f"{digit}e{power}") for power in count(exponent) for digit in (1, 2, 5))
    return list(takewhile(lambda step: step <= highest, steps))


class Metrics:
    """As in vLLM, a "request" in a name is one choice of one prompt."""

    def __init__(self, model_name: str, max_model_len: int, stats: Stats) -> None:
        disable_created_metrics()
        self.stats = stats
        self._max_model_len = max_model_len
        self._labels = (model_name, "0")
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts that were run.")
        self.generation_tokens = self._counter("generation_tokens", "Tokens generated.")
        finished = Counter(
            "vllm:request_success",
            "Choices that ended.",
            (*LABELS, "finished_reason"),
            registry=self._registry,
        )
        self.finished = {why: finished.labels(*self._labels, why) for why in FINISH_REASONS}

        def seconds(name: str, text: str) -> Histogram:
            return self._histogram(f"{name}_seconds", text, _ladder(-3, 5000))

        def sizes(name: str, text: str, highest: int = max_model_len) -> Histogram:
            return self._histogram(name, text, _ladder(0, highest))

        self.first_token = seconds("time_to_first_token", "From arrival to the first token.")
        self.inter_token = seconds("inter_token_latency", "From one token to the next.")
        self._latency = seconds("e2e_request_latency", "From arrival to the last token.")
        self._queue_time = seconds("request_queue_time", "From being queued to first running.")
        self._prefill_time = seconds("request_prefill_time", "From running to the first token.")
        self._decode_time = seconds("request_decode_time", "From the first token to the last.")
        self._inference_time = seconds("request_inference_time", "From running to the last token.")
        self._token_time = seconds("request_time_per_output_token", "Decode time per token.")
        self._prompt_length = sizes("request_prompt_tokens", "The length of a prompt.")
        self._answer_length = sizes("request_generation_tokens", "The length of a choice.")
        self._longest_answer = sizes(
            "request_max_num_generation_tokens", "The length of a prompt's longest choice."
        )
        self._max_tokens = sizes("request_params_max_tokens", "The max_tokens asked for.")
        self._n = sizes("request_params_n", "The n asked for.", 20)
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

    def record_finish(self, job: Job, choice: Choice, reason: str, scheduled_at: float) -> None:
        prompt, params = choice.prompt, choice.prompt.request.params
        first, last = choice.first_token_at or choice.last_token_at, choice.last_token_at
        self.finished[reason].inc()
        self._latency.observe(last - job.arrived_at)
        self._queue_time.observe(scheduled_at - job.queued_at)
        self._prefill_time.observe(first - scheduled_at)
        self._decode_time.observe(last - first)
        self._inference_time.observe(last - scheduled_at)
        if choice.tokens > 1:
            self._token_time.observe((last - first) / (choice.tokens - 1))
        self._prompt_length.observe(len(prompt.request.prompt))
        self._answer_length.observe(choice.tokens)
        room = self._max_model_len - len(prompt.request.prompt)
        self._max_tokens.observe(room if params.max_tokens is None else params.max_tokens)
        prompt.finished_choices += 1
        prompt.longest_answer = max(prompt.longest_answer, choice.tokens)
        if prompt.finished_choices == params.n:
            self._n.observe(params.n)
            self._longest_answer.observe(prompt.longest_answer)

    def collect(self) -> Iterator[Metric]:
        """The figures that the engine keeps itself."""
        stats, gauge, counter = self.stats, GaugeMetricFamily, CounterMetricFamily
        usage = stats.pages_used / stats.pages_total
        for kind, name, text, value in (
            (gauge, "num_requests_running", "Sequences in the batch.", stats.running),
            (gauge, "num_requests_waiting", "Sequences in the queue.", stats.waiting),
            (gauge, "kv_cache_usage_perc", "The share of KV pages in use, 0 to 1.", usage),
            (counter, "prefix_cache_queries", "Tokens looked up.", stats.prefix_cache_queries),
            (counter, "prefix_cache_hits", "Tokens found.", stats.prefix_cache_hits),
            (counter, "num_preemptions", "Sequences set back for pages.", stats.preemptions),
            (counter, "spec_decode_num_drafts", "Runs of guessed tokens.", stats.drafts),
            (counter, "spec_decode_num_draft_tokens", "Tokens guessed.", stats.drafted_tokens),
            (counter, "spec_decode_num_accepted_tokens", "Right guesses.", stats.accepted_tokens),
        ):
            family = kind(f"vllm:{name}", text, labels=LABELS)
            family.add_metric(self._labels, value)
            yield family

    def render(self) -> bytes:
        return generate_latest(self._registry)
