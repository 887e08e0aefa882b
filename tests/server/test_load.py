import asyncio
import random

import psutil
import pytest

from tests.support.calling import (
    COMPLETIONS,
    ENDLESS,
    address,
    events,
    post,
    raw_request,
    read_reply,
    send,
    split_reply,
    wait_for_idle,
)
from tests.support.serving import serving, wait_until

STREAMS = 256
BAD = [{"prompt": [10**6]}, {"prompt": ""}, {"prompt": "Hi", "logit_bias": {"99999": 1}}]


def bodies(count):
    return [
        {
            "prompt": f"{'A shared beginning. ' * (i % 3)}Number {i}",
            "max_tokens": 4 + i % 13,
            "temperature": i % 2,
            "seed": i,
            "logprobs": 1,
            "stop": ["e"] * (i % 4 == 0),
            "stream": True,
        }
        for i in range(count)
    ]


async def call(server, body, leave_after=None):
    """The status and choices of a request, or None if it hangs up after that many bytes."""
    reader, writer = await asyncio.open_connection(*address(server))
    try:
        writer.write(raw_request(COMPLETIONS, body))
        if leave_after is not None:
            await reader.readexactly(leave_after)
            return None
        status, text = split_reply(await reader.read())
        return status, [chunk["choices"] for chunk in events(text)] if status == 200 else None
    finally:
        writer.close()


async def storm(server, good, chance):
    """Of each nine streams three hang up, one is bad, and five are from `good`."""
    leaving = ENDLESS | {"n": 1, "max_tokens": 4000, "stream": True}
    calls = [call(server, body) for body in good]
    calls += [call(server, leaving, chance.choice([0, 1, 900, 3000])) for _ in range(STREAMS // 3)]
    calls += [call(server, chance.choice(BAD)) for _ in range(STREAMS - len(calls))]
    order = chance.sample(range(STREAMS), STREAMS)
    tasks = {index: asyncio.ensure_future(calls[index]) for index in order}
    checks = 0
    while not all(task.done() for task in tasks.values()):
        assert (await asyncio.to_thread(server.http.get, "/health")).status_code == 200
        checks += 1
        await asyncio.sleep(0.05)
    assert checks
    return [tasks[index].result() for index in range(STREAMS)]


@pytest.fixture
def cramped(long_model):
    """The first storm touches its whole KV pool, so any later growth is a leak."""
    with serving(long_model, "--kv-cache-tokens", 4096) as server:
        yield server


def test_256_streams_with_hang_ups_get_their_solo_answers_in_flat_memory(cramped):
    server = cramped
    good, chance = bodies(STREAMS * 5 // 9), random.Random(0)
    solo = [asyncio.run(call(server, body)) for body in good]
    assert {status for status, _ in solo} == {200}
    bad = STREAMS - len(good) - STREAMS // 3
    process, resident = psutil.Process(server.process.pid), []
    for _ in range(10):
        results = asyncio.run(storm(server, good, chance))
        assert results == solo + [None] * (STREAMS // 3) + [(400, None)] * bad
        wait_for_idle(server)
        resident.append(process.memory_info().rss)
    assert server.metric("request_success_total", finished_reason="abort") > 500
    assert resident[-1] - resident[0] < 4 * 2**20
    assert "Traceback" not in server.log()


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_frees_running_and_queued_choices(server, stream):
    with send(server, COMPLETIONS, **ENDLESS | {"n": 200, "stream": stream}):
        wait_until(lambda: server.metric("num_requests_running") > 1)
        assert server.metric("num_requests_waiting") > 0
        assert server.metric("kv_cache_usage_perc") > 0
    wait_for_idle(server)


def test_a_stream_flows_during_a_long_prefill_whose_client_then_leaves(server):
    with send(server, COMPLETIONS, **ENDLESS | {"n": 1, "stream": True}) as flowing:
        wait_until(lambda: server.metric("num_requests_running") == 1)
        prefilled = server.metric("prompt_tokens_total")
        with send(server, COMPLETIONS, prompt="long" * 8000, max_tokens=1):
            wait_until(lambda: server.metric("num_requests_running") == 2)
            made = server.metric("generation_tokens_total")
            wait_until(lambda: server.metric("generation_tokens_total") > made + 3)
        wait_until(lambda: server.metric("num_requests_running") == 1)
        assert (
            server.metric("prompt_tokens_total") < prefilled + 8000
        )  # It was not read to its end.
        assert flowing.recv(15) == b"HTTP/1.1 200 OK"
    wait_for_idle(server)


def test_a_reader_that_stalls_holds_up_nobody_and_loses_nothing(server):
    # About 6 MB, which is more than the sockets' buffers take.
    body = {"messages": [{"role": "user", "content": "Hi"}], "n": 16, "max_tokens": 256}
    body |= {"ignore_eos": True, "logprobs": True, "top_logprobs": 20, "stream": True}
    finished = server.metric("request_success_total")
    stalled = send(server, "/v1/chat/completions", **body)
    wait_until(lambda: server.metric("request_success_total") == finished + 16)
    assert post(server, COMPLETIONS, prompt="Hi")["choices"]
    assert len(events(read_reply(stalled)[1])) == 16 * 257
