"""`--audit`: checks that a batch's results are what the model writes for its requests.

Each request runs again, from the seed that its result reports, with the saved answer as its
prediction. So a right answer is verified many tokens a step, and a wrong one misleads nothing.
"""

import json
import reprlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from datetime import UTC, datetime
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from cpuinfer.cb_check.report import Report
from cpuinfer.cb_check.results import Result
from cpuinfer.checkpoint.files.text import unreadable
from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError
from cpuinfer.loading.registry import ChatModel
from cpuinfer.loading.start import start_models
from cpuinfer.mpi.world import World
from cpuinfer.server import limits
from cpuinfer.server.apis.context import Context
from cpuinfer.server.batch import replies
from cpuinfer.server.batch.input import Line, read_lines
from cpuinfer.server.batch.result import SavedResult, context_length, parse_result
from cpuinfer.server.batch.runner import BatchRunner
from cpuinfer.server.config import ApiConfig
from cpuinfer.server.wire import Json, parse_object, to_json
from cpuinfer.terminal import progress
from cpuinfer.text.tokenizer.tokenizer import Tokenizer

# What the same request does not repeat. Of `usage`, the count of generated tokens is compared.
_VARYING = {"id", "created", "created_at", "completed_at", "model", "max_model_len", "usage"}
_SEEDS = ("seed", "sampling_seed", "random_seed")
_LAST_SECOND = 2**33  # In the year 2242.
_ABSENT: Any = object()


class _Saved(NamedTuple):
    result: SavedResult
    body: Json


def audit(
    requests: Path, results: Path, config: EngineConfig, world: World, report: Report
) -> None:
    """Add a result to rank 0's report for each request, and for each result without one."""
    lines: list[Line] = []
    saved: list[_Saved] = []
    with world.together():
        if world.rank == 0:
            lines, saved = read_lines(requests), _read_results(results)
    with start_models(config, world, quiet=report.as_json) as models:
        if models is None:
            return
        report.settings({"model": config.model, "fingerprint": models.fingerprints})
        with closing(Context.open(ApiConfig(**asdict(config)), models)) as context:
            report.results += _check(BatchRunner(context), lines, saved, not report.as_json)


def _read_results(path: Path) -> list[_Saved]:
    try:
        texts = path.read_bytes().splitlines()
    except OSError as error:
        raise unreadable(path, error) from None
    saved = []
    for number, data in enumerate(texts, 1):
        if data.strip():
            if not (result := parse_result(data, number, 0)):
                raise CpuinferError(f"Line {number} of {path} is not a result of run-batch.")
            saved.append(_Saved(result, json.loads(data)["response"]["body"]))
    return saved


def _check(
    runner: BatchRunner, lines: list[Line], saved: list[_Saved], shown: bool
) -> list[Result]:
    by_id = {repr(line.custom_id): line for line in reversed(lines)}
    verdicts: dict[int, Result] = {}  # By the line of the results.
    reruns = []
    for each in saved:
        result, line = each.result, by_id.get(repr(each.result.custom_id))
        if reason := _why_not_checkable(runner.context, line, each):
            verdicts[result.number] = Result(str(result.custom_id), "not checkable", reason)
        elif line:
            reruns.append(replace(_rerun(runner, line, each.body), number=result.number))
    by_number = {each.result.number: each for each in saved}
    with progress("Auditing", len(reruns), shown) as advance:
        for line, again in runner.results(reruns):
            verdicts[line.number] = _verdict(runner, by_number[line.number], again)
            advance(1)
    answered = {repr(each.result.custom_id) for each in saved}
    missing = [line for line in lines if repr(line.custom_id) not in answered]
    return [verdicts[number] for number in sorted(verdicts)] + [
        Result(str(line.custom_id), "not checkable", "it has no result") for line in missing
    ]


def _why_not_checkable(context: Context, line: Line | None, saved: _Saved) -> str | None:
    result = saved.result
    if result.failed or not isinstance(saved.body, dict):
        return "its result is an error"
    if line is None or line.fault or result.request not in (None, line.digest):
        return "its request is not among the requests, or has changed"
    model = {m.fingerprint: m for m in context.served().values()}.get(result.fingerprint or "")
    if model is None:
        return f"it has another fingerprint, {result.fingerprint}"
    if result.origin and result.cut_off and result.origin.max_model_len != context_length(model):
        return f"it ended with its context; give --max-model-len {result.origin.max_model_len}"
    return None


def _rerun(runner: BatchRunner, line: Line, reply: Json) -> Line:
    """Return the request with all that its reply tells: the seed, the date and the answer."""
    sent = parse_object(line.data)
    if not isinstance(sent.get("body"), dict):
        return line
    is_adapter = str(sent["body"].get("model")) in runner.context.models.adapters
    body = sent["body"] | ({} if is_adapter else {"model": None})
    if not runner.is_for_encoder(line):
        answers = replies.all_answers(reply)[: limits.PREDICTION_CHARACTERS]
        body["prediction"] = {"type": "content", "content": answers}
        if all(body.get(name) in (None, -1) for name in _SEEDS):
            body["seed"] = reply.get("seed")
        created = reply.get("created", reply.get("created_at"))
        kwargs = body.get("chat_template_kwargs") or {}
        conversation = "messages" in body or "input" in body
        if conversation and isinstance(created, int) and isinstance(kwargs, dict):
            body["chat_template_kwargs"] = _pinned_date(runner.context.model, created) | kwargs
    return replace(line, data=to_json(sent | {"body": body}))


def _pinned_date(model: ChatModel, created: int) -> Json:
    pinned_by_flag = "current_date" in (model.config.default_chat_template_kwargs or {})
    if model.template.reads_date and not pinned_by_flag and created in range(_LAST_SECOND):
        return {"current_date": datetime.fromtimestamp(created, UTC).isoformat()}
    return {}


def _verdict(runner: BatchRunner, saved: _Saved, again: Json) -> Result:
    name = str(saved.result.custom_id)
    if again["error"]:
        return Result(name, "not checkable", again["response"]["body"]["error"]["message"])
    body = json.loads(to_json(again["response"]["body"]))
    tokens = replies.completion_tokens(body)
    differences = [*_differences("", saved.body, body)]
    if (claimed := replies.completion_tokens(saved.body)) != tokens:
        differences.append(("usage", claimed, tokens))
    if not differences:
        return Result(name, "pass", f"{tokens} tokens" if tokens else "")
    generator = runner.context.models.generator
    if body.get("type") == "message" and generator and generator.template.reads_date:
        return Result(
            name, "not checkable", "it differs, but does not say on which day it was made"
        )
    path, found, expected = differences[0]
    if generator and isinstance(found, str) and isinstance(expected, str):
        return Result(
            name, "differs", f"{path}: {_first_token(generator.tokenizer, found, expected)}"
        )
    found, expected = ("nothing" if x is _ABSENT else reprlib.repr(x) for x in (found, expected))
    return Result(name, "differs", f"{path} has {found}, where the model gives {expected}")


def _differences(path: str, found: Any, expected: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield each place at which a saved value is not the model's, in the model's order."""
    if isinstance(found, dict) and isinstance(expected, dict):
        for name in expected | found:
            if name not in _VARYING or ".input" in path:  # A call's arguments may have any names.
                both = found.get(name, _ABSENT), expected.get(name, _ABSENT)
                yield from _differences(f"{path}.{name}".lstrip("."), *both)
    elif isinstance(found, list) and isinstance(expected, list):
        for index, both in enumerate(zip_longest(found, expected, fillvalue=_ABSENT)):
            yield from _differences(f"{path}[{index}]", *both)
    elif found != expected:
        yield path, found, expected


def _first_token(tokenizer: Tokenizer, found: str, expected: str) -> str:
    """Name the first token of a saved text that the model does not write, counting from 0."""
    texts = (text.encode(errors="replace").decode() for text in (found, expected))
    pairs = zip_longest(*(tokenizer.encode(text, add_special_tokens=False) for text in texts))
    for index, pair in enumerate(pairs):
        if pair[0] != pair[1]:
            theirs, ours = ("the end" if t is None else repr(tokenizer.token_text(t)) for t in pair)
            return f"token {index} is {theirs}, where the model writes {ours}"
    return f"{reprlib.repr(found)}, where the model writes {reprlib.repr(expected)}"
