"""Measure how much of the bare engine's decode rate is left when it is streamed over HTTP.

The engine in this process and a server in another take turns on the same prompts. A rate counts
the tokens made after every stream has had its first.
"""

import argparse
import json
import re
import selectors
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from cpuinfer.config import DEFAULT_MODEL, EngineConfig
from cpuinfer.engine.engine import Engine
from cpuinfer.engine.request import Update
from cpuinfer.loading.start import start
from cpuinfer.mpi.world import World
from cpuinfer.sampling_params import SamplingParams

CHUNK = b'"text_completion"'  # Once in each chunk, and a chunk is a token.
READ_BYTES = 2**16


def prompt(stream: int) -> list[int]:
    return list(range(32 + stream, 40 + stream))


def bare_rate(engine: Engine, streams: int, tokens: int) -> float:
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    for stream in range(streams):
        engine.add(engine.request(prompt(stream), params))
    early: list[Update] = []
    while len({update.request for update in early}) < streams:
        early += engine.step()
    made, began = 0, time.perf_counter()
    while engine.busy:
        made += sum(len(update.tokens) for update in engine.step())
    return made / (time.perf_counter() - began)


def http_rate(port: int, streams: int, tokens: int) -> float:
    received = {socket.create_connection(("127.0.0.1", port)): b"" for _ in range(streams)}
    with selectors.DefaultSelector() as selector:
        for stream, connection in enumerate(received):
            fields = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True, "stream": True}
            body = json.dumps({"prompt": prompt(stream), **fields})
            head = f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
            connection.sendall((head + body).encode())
            selector.register(connection, selectors.EVENT_READ)

        def read() -> None:
            for key, _ in selector.select():
                assert isinstance(key.fileobj, socket.socket)
                data = key.fileobj.recv(READ_BYTES)
                received[key.fileobj] += data
                if not data:
                    selector.unregister(key.fileobj)

        def count() -> int:
            return sum(data.count(CHUNK) for data in received.values())

        while selector.get_map() and not all(CHUNK in data for data in received.values()):
            read()
        early, began = count(), time.perf_counter()
        for connection in received:  # This client shares the cores, so it wakes only rarely.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, READ_BYTES // 2)
        while selector.get_map():
            read()
        seconds = time.perf_counter() - began
    for connection in received:
        connection.close()
    if count() != streams * tokens:
        raise SystemExit(f"The server sent {count()} tokens instead of {streams * tokens}.")
    return (count() - early) / seconds


@contextmanager
def server(config: EngineConfig) -> Iterator[int]:
    """Yield the port of a running server."""
    flags = ["--dtype", config.dtype, "--kv-cache-tokens", str(config.kv_cache_tokens)]
    flags += ["--speculate", config.speculate]
    words = [sys.executable, "-m", "cpuinfer", "serve", config.model, "--port", "0", *flags]
    with subprocess.Popen([*words, "--disable-log-stats"], stderr=subprocess.PIPE) as process:
        try:
            log = b""
            for line in process.stderr or ():
                log += line
                if found := re.search(rb" at http://127.0.0.1:(\d+)", line):
                    yield int(found[1])
                    return
            raise SystemExit(log.decode())
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="fp16")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=64, help="per stream")
    parser.add_argument("--pairs", type=int, default=9)
    options = parser.parse_args()
    pool = 2 * max(options.streams) * (options.tokens + 32)
    config = EngineConfig(
        model=options.model, dtype=options.dtype, kv_cache_tokens=pool, speculate="off"
    )
    # The server starts first, or it would inherit the one core that this thread gets pinned to.
    with server(config) as port, start(config, World.solo(), quiet=True) as loaded:
        assert loaded is not None
        print("streams  bare tokens/s  HTTP tokens/s  median ratio  (lowest, highest)")
        for streams in options.streams:
            work = (streams, options.tokens)
            pairs = [
                (bare_rate(loaded.engine, *work), http_rate(port, *work))
                for _ in range(1 + options.pairs)
            ][1:]  # The first pair warms up.
            bare, http = (median(rates) for rates in zip(*pairs, strict=True))
            ratios = [served / alone for alone, served in pairs]
            spread = f"({min(ratios):.3f}, {max(ratios):.3f})"
            print(f"{streams:7}  {bare:13.1f}  {http:13.1f}  {median(ratios):12.3f}  {spread}")


if __name__ == "__main__":
    main()
