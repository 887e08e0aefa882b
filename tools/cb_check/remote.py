"""Checks an OpenAI-compatible server as a black box, through its completions or embeddings."""

import ipaddress
import secrets
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import httpx

from cpuinfer.cb_check.cases import ALTERNATIVES
from cpuinfer.cb_check.prompts import PROSE
from cpuinfer.cb_check.results import Difference, Result, Row, Trace, first_difference, judge
from cpuinfer.errors import CpuinferError
from cpuinfer.terminal import progress

_TOKENS = 24
_CONCURRENCY = 8
_TIMEOUT = httpx.Timeout(600, connect=10)
_PAUSES = (0.25, 0.5, 1, 2, 4, 8, 16)  # Seconds before a request that was cut off is asked again.
_CUTS = (httpx.NetworkError, httpx.RemoteProtocolError)
_AWAY = (502, 503, 504)  # A router has lost a replica, or a server is stopping.
# Every sampling field is sent, since a server takes those that are left out from the checkpoint.
_GREEDY = {"temperature": 0, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
_BEYOND_OPENAI = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}


class _BadRequestError(CpuinferError):
    """The server does not take a request as it is."""


class _CutOffError(CpuinferError):
    """A request got no answer, and another try may."""


class RemoteAnswer(NamedTuple):
    trace: Trace  # Positions count from the answer's start.
    has_logprobs: bool
    cached_tokens: int | None
    fingerprint: str | None
    sent: float
    received: float


class Server:
    def __init__(self, url: str, model: str | None, api_key: str | None) -> None:
        try:
            address = httpx.URL(url)
            usable = address.scheme in ("http", "https") and bool(address.host)
            usable = usable and 0 <= (address.port or 0) < 2**16
        except (httpx.InvalidURL, UnicodeError):
            usable = False
        if not usable:
            raise CpuinferError(f"--url must look like http://HOST:PORT, not {url!r}.")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise CpuinferError("--api-key must be printable ASCII.")
        path = address.path.rstrip("/")
        self.embeds = path.endswith("/embeddings")
        path = path.removesuffix("/embeddings").removesuffix("/completions").removesuffix("/chat")
        base = address.copy_with(path=path if path.endswith("/v1") else path + "/v1", query=None)
        self.url = str(base.copy_with(userinfo=b""))
        self._client = httpx.Client(
            base_url=base,
            params=address.params,
            headers={"Authorization": f"Bearer {api_key.strip()}"} if api_key else {},
            timeout=_TIMEOUT,
            trust_env=not _is_local(address.host),  # A proxy's loopback is not ours.
        )
        self.cuts: list[str] = []  # Why each request was asked again.
        self._has_answered = False
        self._sampling = _GREEDY | _BEYOND_OPENAI
        self.model = model or self._first_model()

    def close(self) -> None:
        self._client.close()

    def ask(self, text: str) -> RemoteAnswer:
        """Send a prompt. It is sent again if a server that has answered before is away."""
        once = self._embed if self.embeds else self._complete
        for pause in _PAUSES if self._has_answered else ():
            try:
                return once(text)
            except _CutOffError as error:
                self.cuts.append(str(error))
                time.sleep(pause)
        answer = once(text)
        self._has_answered = True
        return answer

    def _complete(self, prompt: str) -> RemoteAnswer:
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": _TOKENS,
            "logprobs": ALTERNATIVES,
        }
        sent = time.monotonic()
        try:
            reply = self._call("completions", body | self._sampling)
        except _BadRequestError:
            if self._has_answered:
                raise
            self._sampling = _GREEDY  # Some servers refuse all but OpenAI's fields.
            reply = self._call("completions", body | self._sampling)
        try:
            choice = reply["choices"][0]
            rows = _rows(choice.get("logprobs") or {})
            trace = dict(enumerate(rows or map(Row, choice["text"])))
            details = (reply.get("usage") or {}).get("prompt_tokens_details") or {}
            cached = details.get("cached_tokens")
            cached = None if cached is None else int(cached)
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
            raise CpuinferError(
                f"{self.url}/completions did not answer with a completion."
            ) from None
        return RemoteAnswer(trace, bool(rows), cached, _fingerprint(reply), sent, time.monotonic())

    def _embed(self, text: str) -> RemoteAnswer:
        """Embed a text. Each component of its vector stands as a token."""
        sent = time.monotonic()
        reply = self._call("embeddings", {"model": self.model, "input": text})
        try:
            rows = [Row(repr(float(value))) for value in reply["data"][0]["embedding"]]
        except (LookupError, TypeError, ValueError, OverflowError):
            raise CpuinferError(f"{self.url}/embeddings did not answer with a vector.") from None
        trace = dict(enumerate(rows))
        return RemoteAnswer(trace, False, None, _fingerprint(reply), sent, time.monotonic())

    def _first_model(self) -> str:
        try:
            return str(self._call("models", None)["data"][0]["id"])
        except (LookupError, TypeError):
            raise CpuinferError(f"{self.url}/models lists no model; give --model.") from None

    def _call(self, route: str, body: dict | None) -> Any:
        try:
            response = self._client.request("POST" if body else "GET", route, json=body)
        except httpx.HTTPError as error:
            cause = str(error) or type(error).__name__
            kind = _CutOffError if isinstance(error, _CUTS) else CpuinferError
            raise kind(f"No answer from {self.url}/{route}: {cause}.") from None
        if response.status_code == 200:
            try:
                return response.json()
            except (ValueError, RecursionError):
                raise CpuinferError(f"{self.url}/{route} did not answer with JSON.") from None
        text = "".join(filter(str.isprintable, " ".join(response.text[:300].split())))
        # vLLM's router says 500 for a lost replica too, but not in JSON, as a server would.
        lost = response.status_code == 500 and not text.startswith("{")
        message = f"{self.url}/{route} answered {response.status_code}: {text}"
        if lost or response.status_code in _AWAY:
            raise _CutOffError(message)
        raise (_BadRequestError if response.status_code in (400, 422) else CpuinferError)(message)


def check_server(server: Server, prompts: Sequence[str], quiet: bool) -> list[Result]:
    # The last prompt is new to the server, so that one reference at least is from a cold cache.
    prompts = [*prompts, f"Log {secrets.token_hex(4)}. {PROSE[:400]}"]
    crowd = [index % len(prompts) for index in range(max(len(prompts), _CONCURRENCY))]
    with progress("Checking", 2 * len(prompts) + len(crowd), enabled=not quiet) as advance:

        def ask(prompt: str) -> RemoteAnswer:
            answer = server.ask(prompt)
            advance(1)
            return answer

        alone = [ask(prompt) for prompt in prompts]
        warm = [ask(prompt) for prompt in prompts]
        gate = threading.Barrier(_CONCURRENCY)
        with ThreadPoolExecutor(_CONCURRENCY, initializer=gate.wait) as pool:
            together = list(pool.map(ask, [prompts[index] for index in crowd]))

    unlike: set[str | None] = set()  # The fingerprints of answers that differ from each other's.

    def differences(indices: Sequence[int], answers: list[RemoteAnswer]) -> list[Difference]:
        """Find the differences between answers that have the same fingerprint."""
        found = []
        for index, answer in zip(indices, answers, strict=True):
            name = f"{index} ({prompts[index][:24]!r})"
            reference = alone[index]
            if not (difference := first_difference(name, reference.trace, answer.trace)):
                continue
            if answer.fingerprint != reference.fingerprint:
                unlike.update((answer.fingerprint, reference.fingerprint))
            elif server.embeds:
                found.append(replace(difference, detail="the vectors differ"))
            else:
                found.append(difference)
        return found

    count = sum(len(answer.trace) for answer in alone)
    detailed = any(answer.has_logprobs for answer in alone)
    seen = f"{count} tokens with logprobs" if detailed else f"{count} characters, no logprobs"
    if server.embeds:
        seen = f"{count} components of vectors"
    peak = max(sum(b.sent <= a.sent < b.received for b in together) for a in together)
    results = [
        Result("alone", "measured" if count else "unproven", f"{len(prompts)} prompts: {seen}"),
        _warm(differences(range(len(prompts)), warm), warm[-1].cached_tokens),
        judge("concurrent", differences(crowd, together), peak > 1, f"{peak} requests in flight"),
    ]
    if unlike and not any(result.differences for result in results):
        raise CpuinferError(
            f"The answers differ under several fingerprints ({sorted(map(str, unlike))}), "
            "whose bits are not meant to be equal."
        )
    if cuts := server.cuts:
        results.append(Result("asked again", "measured", f"{len(cuts)} cut off, first: {cuts[0]}"))
    return results


def _warm(differences: list[Difference], cached: int | None) -> Result:
    if cached:
        return judge("warm cache", differences, True, f"{cached} tokens cached for the new prompt")
    evidence = "the server reports no cached tokens"
    if differences:
        return judge("warm cache", differences, False, evidence)
    return Result("warm cache", "skipped", f"repeats were equal, but {evidence}")


def _fingerprint(reply: dict) -> str | None:
    fingerprint = reply.get("system_fingerprint")
    return None if fingerprint is None else str(fingerprint)


def _rows(logprobs: dict) -> list[Row]:
    """Read the four lists of a completion, or `content`, which some servers send instead."""
    if logprobs.get("content"):
        return [
            _row(
                entry["token"],
                entry["logprob"],
                {other["token"]: other["logprob"] for other in entry.get("top_logprobs") or ()},
            )
            for entry in logprobs["content"]
        ]
    tokens = logprobs.get("tokens") or []
    tops = logprobs.get("top_logprobs") or [None] * len(tokens)
    rows = zip(tokens, logprobs.get("token_logprobs") or [], tops, strict=True)
    return [_row(*row) for row in rows]


def _row(token: Any, logprob: Any, top: dict | None) -> Row:
    others = tuple((text, float(value)) for text, value in (top or {}).items() if value is not None)
    return Row(str(token), None if logprob is None else float(logprob), others)


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
