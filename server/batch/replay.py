"""Checks results from before 0.3.0, which record no `Origin`, by running some of them again.

Their fingerprints can no longer be computed, and a model's name proves nothing. But each result
has its seed, and under the defaults of its time the same model gives the same tokens.
"""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from datetime import datetime
from itertools import permutations
from pathlib import PurePath

from cpuinfer.checkpoint.config.generation_config import sampling_defaults
from cpuinfer.errors import CpuinferError
from cpuinfer.loading.resolve import resolve_models
from cpuinfer.mpi.world import World
from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.writer import Writer
from cpuinfer.server.batch import replies
from cpuinfer.server.batch.input import Line
from cpuinfer.server.batch.output import BatchOutput
from cpuinfer.server.batch.result import SavedResult, result_id
from cpuinfer.server.batch.resume import NOT_REQUESTED, Pair
from cpuinfer.server.batch.runner import BatchRunner
from cpuinfer.server.config import ApiConfig
from cpuinfer.server.wire import Json, parse_object, to_json

_MAX_MODELS = 3
_REPLAYED_RESULTS = 32
_REPLAYED_TOKENS = 32
_TOKENS_FOR_A_NEW_NAME = 64  # That must agree before a model may go by another name.
_TOKEN_ROUTES = ("/tokenize", "/detokenize", "/v1/messages/count_tokens")
_TOOL_FIELDS = ("tools", "tool_choice", "functions", "function_call")
_FREE_CHOICES = (None, "auto", "none", {"type": "auto"}, {"type": "none"})
_EARLIER_CALLS = (b'"tool_calls"', b'"function_call"', b'"tool_use"')
_VARYING_FIELDS = ("id", "created", "model", "system_fingerprint", "max_model_len")


def earlier_config(config: ApiConfig, world: World) -> ApiConfig | None:
    """The settings to replay with, if `--dtype auto` then chose another type. Collective."""
    if (
        config.dtype == "auto"
        and resolve_models(config, world, world.rank > 0).main.dtype == "w16a16"
    ):
        return replace(config, dtype="bf16")
    return None


def check_by_replay(context: Context, output: BatchOutput, pairs: Sequence[Pair]) -> set[int]:
    """Refuse results of other requests or models. Give the lines that a smaller context cut off."""
    if not pairs:
        return set()
    runner = BatchRunner(context)
    generated: list[Pair] = []
    others: dict[str | None, list[Pair]] = {}
    for line, saved in pairs:
        if runner.is_for_encoder(line) or line.url in _TOKEN_ROUTES:
            others.setdefault(saved.fingerprint, []).append((line, saved))
        else:
            generated.append((line, saved))

    if _check_ids(context, output, pairs):
        others.pop(None, None)  # Counts of tokens, which are the generator's.
        for group in others.values():
            if not any(_repeats(runner, output, pair) for pair in _sample(group)):
                raise _other_model(output, group[0][1])
    else:
        for pair in (pair for group in others.values() for pair in group):
            if not _repeats(runner, output, pair):
                raise _other_model(output, pair[1])
        for line, saved in generated:
            body = output.read(saved)
            writer = _prepare(runner, line, body)
            if not writer or replies.prompt_tokens(body) not in (None, writer.usage.prompt_tokens):
                raise output.refusal(saved.number, NOT_REQUESTED)
    return _check_generated(context, output, generated) if generated else set()


def _check_ids(context: Context, output: BatchOutput, pairs: Sequence[Pair]) -> bool:
    """Refuse a result whose request has changed. False if the ids cannot tell.

    An id covers the fingerprint of each model that was served, also of one that gave no result.
    """
    seen = {saved.fingerprint for _, saved in pairs if saved.fingerprint}
    for order in permutations(seen) if len(seen) <= _MAX_MODELS else ():
        changed = [saved for line, saved in pairs if saved.id != result_id(line, " ".join(order))]
        if not changed:
            return True
        if len(changed) < len(pairs):
            raise output.refusal(changed[0].number, NOT_REQUESTED)
    if len(seen) >= len(context.models.encoders) + bool(context.models.generator):
        reason = f"{NOT_REQUESTED}, or its run served more models"
        raise output.refusal(pairs[0][1].number, reason)
    return False


def _repeats(runner: BatchRunner, output: BatchOutput, pair: Pair) -> bool:
    """Whether a request that generates nothing gets exactly its saved reply."""
    line, saved = pair
    body = output.read(saved)
    for _, result in runner.results(_variants(line, {})):
        again = json.loads(to_json(result["response"]["body"]))
        if all(again.get(name) == body[name] for name in body.keys() - _VARYING_FIELDS):
            return True
    return False


def _check_generated(context: Context, output: BatchOutput, pairs: Sequence[Pair]) -> set[int]:
    first = pairs[0][1]
    if context.models.generator is None:
        raise _other_model(output, first)
    served = {PurePath(name).name for name in context.names_of(context.model)}
    sample = [(line, output.read(saved)) for line, saved in _sample(pairs)]
    same_name = all(PurePath(body["model"]).name in served for _, body in sample if "model" in body)
    for earlier in _possible_contexts(context):
        with closing(earlier):
            runner = BatchRunner(earlier)
            if _is_same_model(runner, sample, same_name):
                return {s.number for line, s in pairs if _was_cut(runner, line, output.read(s))}
    raise _other_model(output, first)


def _possible_contexts(context: Context) -> Iterator[Context]:
    """The served models without `generation_config.json`, which took a flag then, and with it."""
    model = context.model
    flagless = replace(model.config, generation_config="vllm")
    earlier = sampling_defaults(model.checkpoint.folder, flagless)
    for defaults in [earlier] if earlier == model.sampling_defaults else [earlier, None]:
        generator = model if defaults is None else replace(model, sampling_defaults=defaults)
        models = replace(context.models, main=generator, generator=generator)
        yield Context.open(context.config, models)


def _is_same_model(
    runner: BatchRunner, sample: Sequence[tuple[Line, Json]], same_name: bool
) -> bool:
    """Whether the answers begin as the saved ones do. One in 16 may differ, by a correction."""
    prepared = [(_prepare(runner, line, body), line, body) for line, body in sample]
    replays = [(writer, line, body) for writer, line, body in prepared if writer]
    lengths = {}
    for writer, _, body in replays:
        tokens = replies.completion_tokens(body) or _REPLAYED_TOKENS
        lengths[writer] = min(_REPLAYED_TOKENS, tokens // len(writer.answers))
    runner.run_prefixes(lengths)

    agreed_tokens = other_answers = other_prompts = 0
    for writer, line, body in replays:
        if _begins_as_saved(writer, body, lengths[writer]):
            agreed_tokens += len(writer.answers[0].token_ids)
        elif _may_differ(runner, writer, line, body):
            continue
        elif replies.prompt_tokens(body) in (None, writer.usage.prompt_tokens):
            other_answers += 1
        else:
            other_prompts += 1
    if other_answers > len(replays) // 16 or other_prompts > len(replays) // 2:
        return False
    return same_name or agreed_tokens >= _TOKENS_FOR_A_NEW_NAME


def _begins_as_saved(writer: Writer, body: Json, length: int) -> bool:
    """Whether the saved answer holds each replayed part, wherever a parser then put it."""
    answer = writer.answers[0]
    stopped = not (answer.finish and answer.finish.reason == "length")
    if stopped and len(writer.answers) == 1 and "usage" in body and len(answer.token_ids) < length:
        return False
    saved = _without_spaces(replies.first_answer(body))
    return all(_without_spaces(part.text) in saved for part in answer.parts)


def _may_differ(runner: BatchRunner, writer: Writer, line: Line, body: Json) -> bool:
    """Whether the same model, too, may fail to repeat this saved reply."""
    if len(body.get("choices", writer.answers)) < len(writer.answers):  # Chosen by `best_of`.
        return True
    if body.get("type") == "message" and runner.context.model.template.reads_date:
        return True  # It does not say when it was made.
    same_prompt = replies.prompt_tokens(body) == writer.usage.prompt_tokens
    if not same_prompt and any(word in line.data for word in _EARLIER_CALLS):
        return True  # Some templates dropped them.
    sent = parse_object(line.data)["body"]
    has_grammar = writer.generation.prompts[0].request.constraint is not None
    if not has_grammar and sent.get("tool_choice") not in _FREE_CHOICES:
        return True  # A call was forced, of tools that the prompt did not show.
    if writer.answers[0].reasoning and body.get("object") == "chat.completion":
        if sent.get("include_reasoning") is False or (sent.get("reasoning") or {}).get("exclude"):
            return True
        # A grammar forbade reasoning, unless reasoning was given apart from the answer.
        return has_grammar and "reasoning" not in body["choices"][0]["message"]
    return False


def _was_cut(runner: BatchRunner, line: Line, body: Json) -> bool:
    """Whether a saved reply ended at a limit, with fewer tokens than its request may have now."""
    ended = replies.ended_by_length(body)
    writer = _prepare(runner, line, body) if any(ended) else None
    if writer is None:
        return False
    max_model_len = runner.context.model.engine.max_model_len
    least = 0
    for prompt, by_length in zip(writer.generation.prompt_of, ended, strict=False):
        room = max_model_len - len(prompt.request.prompt)
        asked = prompt.request.params.max_tokens
        longest = room if asked is None else min(room, asked)
        least += longest if by_length else 1
    return (replies.completion_tokens(body) or 0) < least


def _prepare(runner: BatchRunner, line: Line, body: Json) -> Writer | None:
    """Prepare a saved reply's request, with its seed, its date and if possible as long a prompt."""
    fields = {"seed": body.get("seed"), "model": None}
    created = body.get("created", body.get("created_at"))
    if created and runner.context.model.template.reads_date:
        local_time = datetime.fromtimestamp(created).isoformat()
        fields["chat_template_kwargs"] = {"current_date": local_time}
    writers = []
    for variant in _variants(line, fields):
        with suppress(CpuinferError):
            writers.append(runner.handle(variant))
    tokens = replies.prompt_tokens(body)
    return min(writers, key=lambda writer: writer.usage.prompt_tokens != tokens, default=None)


def _variants(line: Line, fields: Json) -> list[Line]:
    """The line with `fields`, and also without its tools, which some templates once ignored."""
    sent = {} if line.fault else parse_object(line.data)
    if not isinstance(sent.get("body"), dict):
        return []
    body = sent["body"] | fields
    kwargs = sent["body"].get("chat_template_kwargs")
    if isinstance(kwargs, dict):
        body["chat_template_kwargs"] = fields.get("chat_template_kwargs", {}) | kwargs
    bodies = [body]
    if body.keys() & _TOOL_FIELDS:
        bodies.append({name: value for name, value in body.items() if name not in _TOOL_FIELDS})
    return [replace(line, data=to_json(sent | {"body": each})) for each in bodies]


def _sample(pairs: Sequence[Pair]) -> Sequence[Pair]:
    stride = math.ceil(len(pairs) / _REPLAYED_RESULTS)
    return pairs[::stride]


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _other_model(output: BatchOutput, saved: SavedResult) -> CpuinferError:
    reason = (
        "is another model's result: this one answers the same requests differently. If only the "
        "flags or the model's name differ, give that run's to resume"
    )
    return output.refusal(saved.number, reason)
