from unittest.mock import Mock

import pytest

from cpuinfer.engine.request import Request, Stats, Update
from cpuinfer.generation.reader import ChoiceReader
from cpuinfer.model.batch import Token
from cpuinfer.sampling_params import SamplingParams
from cpuinfer.server import limits
from cpuinfer.server.dispatch import Dispatcher
from cpuinfer.server.errors import HttpError
from cpuinfer.server.job import Choice, Job, Prompt
from cpuinfer.server.metrics import Metrics
from cpuinfer.server.reply import floored
from cpuinfer.text.stops import StopStrings
from cpuinfer.text.tokenizer import load_tokenizer

STATS = Stats(**dict.fromkeys(Stats.__dataclass_fields__, 0))


@pytest.fixture
def loop():
    return Mock(alive=True)


@pytest.fixture
def dispatcher(loop):
    return Dispatcher(loop, Metrics("tiny", 64, STATS), capacity=4)


@pytest.fixture
def job(tiny_model, dispatcher):
    prompt = Prompt(Request((5,), SamplingParams(), seed=0))
    reader = ChoiceReader(load_tokenizer(tiny_model, 256), prompt.request, StopStrings())
    made = Job([prompt], [Choice(0, prompt, 0, reader)], streamed=True)
    dispatcher.submit(made)
    return made


def test_a_stream_that_falls_too_far_behind_is_ended_and_dropped(loop, dispatcher, job):
    update = Update(job.prompts[0].request, 0, (Token(70),))
    dispatcher.deliver([update] * limits.UNREAD_TOKENS, STATS, 0.0)
    assert (job.error, len(job.unread)) == (None, limits.UNREAD_TOKENS)
    dispatcher.deliver([update] * 2, STATS, 0.0)
    assert "behind" in str(job.error)
    assert job.unread == []
    loop.cancel.assert_called_once_with(update.request)


def test_logits_that_are_not_finite_are_the_servers_fault(dispatcher, job):
    failed = Update(job.prompts[0].request, 0, finish_reason="error", error="not finite")
    dispatcher.deliver([failed], STATS, 0.0)
    assert job.error.status == 500


def test_a_dead_engine_is_not_healthy(loop, dispatcher):
    dispatcher.check_health()
    loop.alive = False
    with pytest.raises(HttpError) as caught:
        dispatcher.check_health()
    assert caught.value.status == 503


def test_logprobs_are_floored():
    assert [floored(x) for x in (-1.5, -1e30, float("-inf"), None)] == [-1.5, -9999, -9999, None]
