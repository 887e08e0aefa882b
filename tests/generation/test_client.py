from unittest.mock import Mock

import pytest

from cpuinfer.engine.request import Update
from cpuinfer.errors import ErrorKind, RequestError
from cpuinfer.generation.client import AsyncClient
from cpuinfer.generation.generation import Generation, PreparedPrompt
from cpuinfer.model.run.batch import Token
from cpuinfer.sampling_params import SamplingParams
from cpuinfer.text.output.plan import plan_text
from cpuinfer.text.output.stops import StopStrings
from cpuinfer.text.tokenizer.tokenizer import load_tokenizer


@pytest.fixture
def loop():
    return Mock(alive=True)


@pytest.fixture
def client(loop):
    client = AsyncClient(Mock(encoders=()), 4, events=Mock(), on_stats=Mock(), on_crash=Mock())
    client.loop = loop
    return client


@pytest.fixture
def stream(tiny_model, client):
    request = Mock(prompt=(5,), params=SamplingParams(), seed=0)
    prompt = PreparedPrompt(request, plan_text(), StopStrings(), range(1))
    return client.submit(Generation([prompt], load_tokenizer(tiny_model, 256)))


def test_a_stream_that_falls_too_far_behind_is_ended_and_dropped(loop, client, stream):
    update = Update(*stream.generation.requests, 0, (Token(70),))
    client.deliver([update] * AsyncClient.max_unread_tokens, 0.0)
    assert (stream.error, len(stream.unread)) == (None, AsyncClient.max_unread_tokens)
    client.deliver([update] * 2, 0.0)
    assert "behind" in str(stream.error)
    assert not stream.unread
    loop.cancel.assert_called_once_with(update.request)


def test_logits_that_are_not_finite_are_the_servers_fault(client, stream):
    error = RequestError("not finite", kind=ErrorKind.INTERNAL)
    failed = Update(*stream.generation.requests, 0, finish_reason="error", error=error)
    client.deliver([failed], 0.0)
    assert stream.error.kind == ErrorKind.INTERNAL == 500


def test_a_dead_engine_is_not_healthy(loop, client):
    client.check_health()
    loop.alive = False
    with pytest.raises(RequestError) as caught:
        client.check_health()
    assert caught.value.kind == 503
