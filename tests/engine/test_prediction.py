from dataclasses import replace

import pytest

from cpuinfer import LLM
from cpuinfer.config import EngineConfig
from cpuinfer.engine.engine import Engine
from cpuinfer.engine.prediction import Prediction, PredictionCursor
from cpuinfer.sampling_params import SamplingParams
from tests.engine.test_state_machine import KINDS, groups_of
from tests.support.ledger import EOS, Ledger, drain, expected, tokens_of
from tests.support.models import SMOL

TEXT = list(range(100, 140))


def followed(prediction, answer):
    cursor = PredictionCursor(Prediction(prediction))
    return sorted({place for token in answer for place in cursor.advance(token)})


@pytest.mark.parametrize(
    ("answer", "unused"),
    [
        (TEXT, []),
        ([*TEXT[:10], 1, *TEXT[11:]], [10]),
        ([*TEXT[:10], 1, 2, 3, *TEXT[10:]], []),
        (TEXT[:10] + TEXT[25:], [*range(10, 25)]),
        (TEXT[20:] + TEXT[:20], []),
        ([1, 2, *TEXT, 3, 4], []),
        (TEXT[::-1], [*range(40)]),
    ],
    ids=["same", "replaced", "inserted", "deleted", "moved", "wrapped", "unrelated"],
)
def test_a_cursor_finds_its_place_after_an_edit(answer, unused):
    assert followed(TEXT, answer) == [place for place in range(40) if place not in unused]


def test_among_equal_places_a_cursor_takes_the_next():
    assert followed([1, 2, 3, 9, 1, 2, 4, 1, 2, 5], [1, 2, 3, 7, 1, 2, 4]) == [0, 1, 2, 4, 5, 6]


@pytest.mark.parametrize("kinds", KINDS)
@pytest.mark.parametrize("edited", [False, True])
def test_a_prediction_fills_steps_and_changes_no_token(kinds, edited):
    ledger = Ledger(groups=groups_of(kinds, 64, 256, room=140))
    engine = Engine(ledger, EngineConfig(speculate="off"), [EOS])
    engine.ignore_timing()
    request = engine.request((1, 2, 3), SamplingParams(ignore_eos=True, max_tokens=200, seed=1))
    answer = expected(request, 0, 1024)[0]
    ids = [token.id for token in answer]
    request = replace(request, prediction=Prediction(ids[:70] + ids[90:] if edited else ids))
    engine.add(request)
    assert tokens_of(drain(engine), request) == answer
    assert engine.stats().steps <= (50 if edited else 10)


def test_a_real_model_repeats_its_answer_in_a_few_steps():
    params = SamplingParams(max_tokens=60, seed=3, logprobs=1, ignore_eos=True)
    with LLM(SMOL, quiet=True, speculate="off") as llm:
        (plain,) = llm.generate("Once upon a time", params)
        engine = llm._get_models().generator.engine
        engine.ignore_timing()
        steps = engine.steps
        (again,) = llm.generate(
            "Once upon a time", replace(params, prediction=plain.outputs[0].text)
        )
    assert again.outputs == plain.outputs and engine.steps - steps < 10
    assert again.accepted_prediction_tokens > 55 and again.rejected_prediction_tokens < 5
