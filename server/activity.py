"""The throughput line that is logged while the server is busy."""

import asyncio
import time
from contextlib import suppress

from cpuinfer.server.metrics import Metrics
from cpuinfer.terminal import notice

SECONDS = 5


async def log_activity(metrics: Metrics) -> None:
    before, since = metrics.stats, time.monotonic()
    while True:
        await asyncio.sleep(SECONDS)
        stats, now = metrics.stats, time.monotonic()
        if stats.steps > before.steps or stats.running or stats.waiting:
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
            with suppress(OSError):  # A full or closed log must not stop the streams.
                await asyncio.to_thread(notice, line)
        before, since = stats, now
