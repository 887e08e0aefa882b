"""The real server on several ranks: its answers, its shutdown and its failures."""

import json
import os
import re
import signal
import time
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.support.jobs import OVER_TCP, QUICK_WATCHDOG, Job, cpu_seconds, mpirun, run, two_hosts
from tests.support.serving import serve_command, serving
from tests.support.tiny import write_llama

REQUEST = {"prompt": "Once upon a time " * 20, "max_tokens": 20, "seed": 1, "logprobs": 3}


def answer(server):
    reply = server.http.post("/v1/completions", json=REQUEST).json()
    return reply["system_fingerprint"], reply["choices"]


def survey(server):
    return Job(server.process, server.log_path).survey()


@contextmanager
def stream_held_by(rank, server):
    """Freeze the rank, and start a request, which cannot finish without it."""
    rank.suspend()
    request = {"prompt": "a", "max_tokens": 20, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=request, timeout=25) as reply:
        assert reply.status_code == 200
        yield (line.removeprefix("data: ") for line in reply.iter_lines() if line)


@pytest.fixture(scope="module")
def lone_answer(tiny_model):
    with serving(tiny_model) as server:
        return answer(server)


def test_two_hosts_give_the_same_bits_and_stop_on_ctrl_c(tiny_model, lone_answer):
    with serving(tiny_model, env=OVER_TCP, command=lambda words: two_hosts() + words) as server:
        running = survey(server)
        links = [{c.laddr for c in rank.net_connections("tcp")} for rank in running.ranks]
        assert any(c.raddr in links[1] for c in running.ranks[0].net_connections("tcp"))
        assert "Ranks gather through MPI, as they are on several hosts" in server.log()
        assert answer(server) == lone_answer
        server.process.send_signal(signal.SIGINT)
        assert running.wait() == 0, server.log()


def test_self_launched_ranks_outnumber_cores_idle_quietly_and_drain(tiny_model, lone_answer):
    two_cpus = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))]
    with serving(tiny_model, "-tp", 3, command=lambda words: two_cpus + words) as server:
        running = survey(server)
        assert answer(server) == lone_answer
        assert running.listening() == [("127.0.0.1", httpx.URL(server.url).port)]

        time.sleep(0.5)
        before = [cpu_seconds(rank) for rank in running.ranks]
        time.sleep(3)
        used = [cpu_seconds(r) - b for r, b in zip(running.ranks, before, strict=True)]
        assert max(used) < 0.02 * 3

        with stream_held_by(running.ranks[1], server) as events:
            server.process.terminate()
            time.sleep(0.5)  # Rank 0 has the signal, and acts on it when the held step ends.
            running.ranks[1].resume()
            *_, last, done = events
        assert (json.loads(last)["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
        assert not _admits(server)
        assert running.wait() == 0, server.log()


def _admits(server):
    with suppress(httpx.TransportError):
        return httpx.get(f"{server.url}/health", trust_env=False).status_code == 200
    return False


def test_a_frozen_rank_fails_the_clients_and_ends_the_job(tiny_model):
    with serving(tiny_model, ranks=2, env=QUICK_WATCHDOG) as server:
        running = survey(server)
        with stream_held_by(running.ranks[1], server) as events:
            errors = [json.loads(event) for event in events if event.startswith('{"error"')]
        assert "has not heard from rank 1" in errors[0]["error"]["message"]
        assert not _admits(server)
        assert running.wait() != 0


@pytest.mark.parametrize("victim", ["rank", "launcher"])
def test_a_killed_process_drops_the_clients_and_ends_the_job(tiny_model, victim):
    with serving(tiny_model, ranks=2) as server:
        running = survey(server)
        with stream_held_by(running.ranks[1], server) as events:
            (running.ranks[1] if victim == "rank" else server.process).kill()
            with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
                list(events)
        assert running.wait() != 0


@pytest.mark.parametrize("difference", ["the checkpoint", "--max-num-seqs"])
def test_ranks_that_differ_are_refused(tiny_model, tmp_path, difference):
    other = serve_command(tiny_model, "--max-num-seqs", 3)
    if difference == "the checkpoint":
        other = serve_command(write_llama(tmp_path, rope_theta=500.0))
    status, log = run([*mpirun(1), *serve_command(tiny_model), ":", "-n", 1, *other])
    assert status == 1
    assert re.fullmatch(f"cpuinfer serve: error: ranks differ in {difference}: .*\n", log), log
