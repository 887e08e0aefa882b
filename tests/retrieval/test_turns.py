"""Long texts and large requests hold up neither queries nor streams."""

import shutil
import threading
from array import array
from itertools import pairwise

import numpy as np
import pytest

from cpuinfer import LLM
from cpuinfer.engine import timed_lane
from cpuinfer.engine.encoding import Encoding
from cpuinfer.kernels.ops.attention.attend import Attend
from cpuinfer.kernels.ops.pooling import Marks
from cpuinfer.kernels.runtime.slicing import PARTS
from cpuinfer.model.encoder import EncoderInput, spans_of
from tests.retrieval.tiny_encoders import edit_json
from tests.support.serving import serving

LONG = 4000


def passage(length):
    tokens = np.random.default_rng(length).integers(4, 400, length).tolist()
    return EncoderInput(array("i", [0, *tokens[2:], 2]), Marks(length, 0))


@pytest.fixture(scope="module")
def long_model(encoders, tmp_path_factory):
    def copied(name):
        folder = shutil.copytree(encoders(name)[0], tmp_path_factory.mktemp("long") / name)
        edit_json(folder / "config.json", max_position_embeddings=LONG)
        edit_json(folder / "tokenizer_config.json", model_max_length=LONG)
        return folder

    return copied


@pytest.fixture(scope="module", params=["qwen3", "modernbert", "qwen3-reranker"])
def encoder(long_model, request):
    with LLM(long_model(request.param), quiet=True, threads=2) as llm:
        yield llm._get_models().main


def begin(encoder, *lengths):
    request = Encoding([passage(length) for length in lengths])
    encoder.queue.add(request)
    return request


def turns_until_done(encoder, request):
    turns = 0
    while not request.done.done():
        encoder.queue.step(0)
        turns += 1
    return turns


def first_attention(lane):
    return [type(operation) for operation in lane.plan.operations].index(Attend)


def assert_bits_of_one_whole_run(encoder, *requests):
    for request in requests:
        turns_until_done(encoder, request)
    for request in requests:
        for text, row in zip(request.inputs, request.done.result(), strict=True):
            encoder.runner.run(spans_of([text]))
            assert row.tobytes() == encoder.runner.outputs.tobytes()


@pytest.mark.parametrize(
    ("ahead", "length"), [([LONG], 3), ([LONG], 500), ([LONG], 900), ([700] * 3, 3)]
)
def test_a_short_text_takes_no_more_turns_behind_longer_ones(encoder, ahead, length, monkeypatch):
    monkeypatch.setattr(timed_lane, "_SLICE_FLOPS", 1e7)
    alone = turns_until_done(encoder, begin(encoder, length))
    first = begin(encoder, *ahead)
    for _ in range(8):
        encoder.queue.step(0)
    second = begin(encoder, length)
    assert turns_until_done(encoder, second) == alone and not first.done.done()
    assert_bits_of_one_whole_run(encoder, first, second)


def test_rows_keep_the_order_of_a_request_whose_texts_take_different_lanes(encoder):
    assert_bits_of_one_whole_run(encoder, begin(encoder, 2000, 5, 900, 700, 100, 6))


def test_a_turn_runs_a_small_share_of_a_long_texts_attention(encoder, monkeypatch):
    monkeypatch.setattr(timed_lane, "_SLICE_FLOPS", 1e7)
    attention, request, tasks = first_attention(encoder.runner.lanes[0]), begin(encoder, LONG), []
    while not request.done.done():
        operation = encoder.queue._lanes[0]._timed._position // PARTS
        with encoder.runner.pool.timing_tasks(2) as times:
            encoder.queue.step(0)
        if operation == attention:
            tasks.append(len(times[0]) - 1)
    assert max(tasks) < sum(tasks) / 10


def test_a_request_cancelled_inside_attention_leaves_nothing_behind(encoder, monkeypatch):
    """On many threads, the tasks of a text's segments count their arrivals, and the last merges."""
    monkeypatch.setattr(timed_lane, "_SLICE_FLOPS", 1e5)
    monkeypatch.setattr(encoder.runner, "threads", 4)
    lane = encoder.queue._lanes[-2]
    operations = encoder.runner.lanes[-2].plan.operations
    attention = first_attention(encoder.runner.lanes[-2])
    for share in (0.3, 0.5, 0.7, 0.9):
        request = begin(encoder, 10, 400)
        while lane._timed._position < (attention + share) * PARTS:
            encoder.queue.step(0)
        request.done.cancel()
        while encoder.queue.busy:
            encoder.queue.step(1e-4)
        assert not request.rows and not operations[attention].partials.arrived.any()


def test_a_thread_that_embeds_lets_another_thread_have_every_other_turn(long_model, monkeypatch):
    monkeypatch.setattr("cpuinfer.engine.loop._ENCODER_SECONDS_ALONE", 0)
    with LLM(long_model("qwen3"), quiet=True) as llm:
        client, queue = llm._client, llm._get_models().main.queue
        query = threading.Thread(target=llm.embed, args=("the",))
        step, turns = queue.step, []

        def recording(seconds):
            if not turns:
                query.start()
            turns.append(threading.current_thread() is query)
            while query.is_alive() and len(turns) < 8 and not client._next_in_line.locked():
                pass
            step(seconds)

        monkeypatch.setattr(queue, "step", recording)
        llm.embed(passage(LONG).tokens.tolist())
        query.join()
    assert all(first != second for first, second in pairwise(turns[1:8]))


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_serve_a_stream_and_queries_during_long_texts_with_the_same_bits(
    tiny_model, long_model, ranks
):
    folder = long_model("qwen3")
    texts = [passage(length).tokens.tolist() for length in (LONG, 900, 3)]
    with LLM(folder, quiet=True) as llm:
        expected = [result.outputs.embedding for result in llm.embed(texts)]

    with serving(tiny_model, "--embedding-model", folder, ranks=ranks) as server:

        def embed(given):
            reply = server.http.post("/v1/embeddings", json={"input": given})
            return [item["embedding"] for item in reply.json()["data"]]

        indexed = []
        index = threading.Thread(target=lambda: indexed.extend(embed([texts[0]] * 6)))
        index.start()
        while index.is_alive():
            assert embed(texts[1:]) == expected[1:] and embed(texts[2:]) == expected[2:]
            assert server.http.post("/v1/completions", json={"prompt": "a"}).is_success
    assert indexed == expected[:1] * 6
