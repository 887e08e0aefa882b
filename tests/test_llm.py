import asyncio
import json
import math
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Literal

import numpy as np
import pydantic
import pytest

from cpuinfer import LLM, CpuinferError, SamplingParams
from cpuinfer.model.run.batch import Failure
from cpuinfer.mpi.launcher import launcher_command
from tests.support.models import SMOL
from tests.support.serving import wait_until

GREEDY = SamplingParams(temperature=0, max_tokens=8, logprobs=2, ignore_eos=True)
PROMPTS = ["Once upon a time", "é", "A longer prompt, of more than one page of tokens."]
QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}},
    "required": ["city"],
}


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, quiet=True, max_model_len=256) as llm:
        yield llm


@pytest.fixture(scope="module")
def real():
    with LLM(SMOL, quiet=True, max_model_len=512) as llm:
        yield llm


def answers(results):
    return [result.outputs for result in results]


def assert_idle(llm):
    engine = llm._models.generator.engine
    assert not engine.busy and engine.stats().pages_used == 0


def test_a_batch_gives_what_each_prompt_gives_alone_in_order(llm):
    batch = llm.generate(PROMPTS, GREEDY)
    assert [result.prompt for result in batch] == PROMPTS
    assert answers(batch) == [llm.generate(prompt, GREEDY)[0].outputs for prompt in PROMPTS]
    as_ids = [np.array(result.prompt_token_ids) for result in batch]
    assert answers(llm.generate(as_ids, GREEDY)) == answers(batch)
    assert llm.generate([]) == []


def test_a_drawn_seed_replays_every_choice(llm):
    (first,) = llm.generate("a", SamplingParams(n=3))
    (again,) = llm.generate("a", SamplingParams(n=3, seed=first.seed))
    assert first.outputs == again.outputs
    assert len({tuple(output.token_ids) for output in first.outputs}) == 3


def test_score_returns_the_floats_of_generation(llm):
    (result,) = llm.generate(PROMPTS[2], GREEDY)
    (output,) = result.outputs
    (score,) = llm.score(result.prompt_token_ids, output.token_ids)
    assert score.token_ids == output.token_ids
    assert score.logprobs == [next(iter(table.values())).logprob for table in output.logprobs]
    assert score.perplexity == math.exp(-output.cumulative_logprob / 8)


def test_score_without_a_continuation_equals_prompt_logprobs(llm):
    (result,) = llm.generate(PROMPTS[0], SamplingParams(prompt_logprobs=1))
    (score,) = llm.score(PROMPTS[0])
    first, *tables = result.prompt_logprobs
    assert first is None and score.token_ids == result.prompt_token_ids[1:]
    assert score.logprobs == [t[i].logprob for t, i in zip(tables, score.token_ids, strict=True)]


def test_calls_from_several_threads_give_what_one_batch_gives(llm):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda prompt: llm.generate(prompt, GREEDY)[0], PROMPTS))
    assert answers(results) == answers(llm.generate(PROMPTS, GREEDY))


@pytest.mark.parametrize("prompt", [PROMPTS[0], QUESTION])
def test_a_stream_adds_up_to_the_whole_result(llm, prompt):
    params = SamplingParams(n=2, seed=1, logprobs=1, stop="ab")
    (whole,) = (llm.generate if isinstance(prompt, str) else llm.chat)(prompt, params)
    pieces = list(llm.stream(prompt, params))
    assert [piece.result for piece in pieces[:-1]] == [None] * (len(pieces) - 1)
    assert pieces[-1].result.outputs == whole.outputs
    for output in whole.outputs:
        own = [piece for piece in pieces if piece.index == output.index]
        assert "".join(piece.text for piece in own) == output.text
        assert [table for piece in own for table in piece.logprobs] == output.logprobs
        assert own[-1].finish_reason == output.finish_reason


def test_a_stream_survives_calls_in_its_loop_and_stops_when_it_is_left(llm):
    expected = llm.generate(PROMPTS[0], GREEDY)[0].outputs[0].token_ids
    ids = []
    for piece in llm.stream(PROMPTS[0], replace(GREEDY, max_tokens=200)):
        ids += piece.token_ids
        assert llm.generate(PROMPTS[0], GREEDY)[0].outputs[0].token_ids == expected
        if len(ids) == len(expected):
            break
    assert ids == expected
    assert_idle(llm)


def test_tasks_share_batches_and_a_cancelled_one_stops(llm):
    long = replace(GREEDY, max_tokens=200)

    async def last(prompt):
        return [piece async for piece in llm.astream(prompt, long)][-1].result

    async def ask():
        doomed = asyncio.create_task(llm.agenerate("a", replace(long, n=2000)))
        calls = [last(PROMPTS[0]), llm.agenerate(PROMPTS[1:], long), llm.achat(QUESTION, long)]
        streamed, generated, chatted = await asyncio.gather(*calls)
        assert doomed.cancel()
        await asyncio.wait([doomed])
        return [streamed, *generated, *chatted]

    results = asyncio.run(ask())
    wait_until(lambda: not llm._models.generator.engine.busy, 10)
    assert answers(results) == answers(llm.generate(PROMPTS, long) + llm.chat(QUESTION, long))


def test_a_pydantic_class_is_enforced_and_parsed(llm):
    class Trip(pydantic.BaseModel, extra="forbid"):
        city: Literal["Oslo", "Zürich"]
        by_train: bool

    (output,) = llm.chat(QUESTION, response_format=Trip)[0].outputs
    assert output.parsed == Trip(**json.loads(output.text))
    (cut,) = llm.generate("a", SamplingParams(max_tokens=2), response_format=Trip)[0].outputs
    with pytest.raises(CpuinferError, match="cut off"):
        cut.parsed  # noqa: B018


def test_a_program_written_for_vllm_runs(llm, tiny_model, capsys):
    with LLM(tiny_model, tensor_parallel_size=1, trust_remote_code=True) as other:
        results = other.generate(
            [{"prompt_token_ids": [1]}, {"prompt": "a"}], GREEDY, use_tqdm=False
        )
    assert "trust_remote_code is ignored" in capsys.readouterr().err
    assert answers(results) == answers(llm.generate([[1], "a"], GREEDY))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate(["a", [10**6]]), "Prompt 1: Token id"),
        (lambda llm: llm.generate("a " * 300), "maximum context length"),
        (lambda llm: llm.generate([[]]), "empty"),
        (lambda llm: llm.generate(None), "not NoneType"),
        (lambda llm: llm.generate([b"a"]), "not bytes"),
        (lambda llm: llm.generate(PROMPTS, [GREEDY] * 2), "2 sampling_params for 3 prompts"),
        (lambda llm: llm.generate("a", {"n": 2}), "must be SamplingParams"),
        (lambda llm: llm.chat("a"), "list of at least one message"),
        (lambda llm: llm.score("abc", ""), "a token to score"),
        (lambda llm: next(llm.stream(PROMPTS)), "one prompt or one conversation"),
        (lambda llm: LLM(tensor_parallel_size=2), "python -m cpuinfer.mpi.local 2 python"),
        (lambda llm: LLM(tensor_parallel_size=0), "at least 1"),
        (lambda llm: LLM(gpus=2), "no setting `gpus`"),
    ],
)
def test_a_wrong_argument_is_refused_before_anything_runs(llm, call, cause):
    steps = llm._models.generator.engine.stats().steps
    with pytest.raises(CpuinferError, match=cause):
        call(llm)
    assert llm._models.generator.engine.stats().steps == steps
    assert_idle(llm)


@pytest.mark.parametrize("fault", [KeyboardInterrupt, CpuinferError])
def test_an_interrupted_or_failed_batch_leaves_the_engine_clean(llm, monkeypatch, fault):
    expected = answers(llm.generate(PROMPTS, GREEDY))
    runner, finished = llm._models.generator.runner, []
    run = runner.run

    def third_step_goes_wrong(*batch):
        if len(finished) == 2 and fault is KeyboardInterrupt:
            signal.raise_signal(signal.SIGINT)
        finished.append(run(*batch))
        if len(finished) == 3 and fault is CpuinferError:
            return [*finished[-1][:-1], Failure("not finite")]
        return finished[-1]

    with monkeypatch.context() as patch, pytest.raises(fault):
        patch.setattr(runner, "run", third_step_goes_wrong)
        llm.generate(PROMPTS, GREEDY)
    assert len(finished) == 3  # The step was not torn, and no other followed.
    assert_idle(llm)
    assert answers(llm.generate(PROMPTS, GREEDY)) == expected


def test_closing_ends_its_threads_and_leaves_other_llms_working(llm, tiny_model):
    llm.generate("a")
    threads = len(os.listdir("/proc/self/task"))
    with LLM(tiny_model, quiet=True, threads=3, max_model_len=256) as other:
        results = other.generate([[1, 2, 3]], GREEDY)
        assert len(os.listdir("/proc/self/task")) > threads
    other.close()
    wait_until(lambda: len(os.listdir("/proc/self/task")) <= threads, 5)  # They outlive `join`.
    with pytest.raises(CpuinferError, match="closed"):
        other.generate("a")
    assert answers(llm.generate([[1, 2, 3]], GREEDY)) == answers(results)


def test_under_mpirun_rank_0_alone_goes_on_and_gives_the_same_bits(llm, tiny_model):
    script = f"""
from cpuinfer import LLM, CpuinferError, SamplingParams
llm = LLM({str(tiny_model)!r}, quiet=True, max_model_len=256)
print(ascii(llm.generate("a", {GREEDY!r})[0].outputs))
try:
    LLM()
except CpuinferError as error:
    print(error)
"""
    command = [*launcher_command(2), sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        ascii(llm.generate("a", GREEDY)[0].outputs),
        "On several ranks, a program can make only one LLM",
    ]


def test_a_real_model_completes_stops_and_scores(real):
    params = SamplingParams(temperature=0, max_tokens=400, stop=["is."])
    (output,) = real.generate("The capital of France is", params)[0].outputs
    assert (output.text, output.finish_reason, output.stop_reason) == (" Par", "stop", "is.")
    assert_idle(real)
    paris, rome = real.score("The capital of France is ", ["Paris", "Rome"])
    assert paris.token_ids == output.token_ids[:1]
    assert paris.cumulative_logprob > rome.cumulative_logprob


def test_structured_output_is_valid_and_the_same_in_a_batch(real):
    form = {"type": "json_schema", "json_schema": {"schema": CITY}}
    params = SamplingParams(seed=1, n=2, max_tokens=60, logprobs=0)
    other = [{"role": "user", "content": "Hi"}]
    _, batched = real.chat([other, QUESTION], params, response_format=form)
    assert batched.outputs == real.chat(QUESTION, params, response_format=form)[0].outputs
    assert all(json.loads(output.text).keys() == {"city"} for output in batched.outputs)


@pytest.mark.parametrize("choice", ["required", {"function": {"name": "weather"}}])
def test_a_model_with_no_tool_format_can_be_made_to_call(real, choice):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    params = SamplingParams(temperature=0, max_tokens=60)
    (output,) = real.chat(QUESTION, params, tools=tools, tool_choice=choice)[0].outputs
    assert (output.text, output.finish_reason) == ("", "tool_calls")
    (call,) = output.tool_calls
    assert call["function"]["name"] == "weather"
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}
