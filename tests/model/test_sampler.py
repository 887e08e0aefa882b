import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from scipy.stats import chisquare

from cpuinfer.errors import ErrorKind
from cpuinfer.model.run.batch import Biases, Draw, Failure, Score, Tally
from cpuinfer.model.run.sampler import Sampler
from cpuinfer.sampling_params import SamplingParams
from tests.support.runners import rows_of, run

VOCAB = 9001  # Three blocks, the last one ragged.
LOGITS = np.random.default_rng(1).normal(0, 3, VOCAB).astype(np.float32)
RANKED = np.argsort(-LOGITS, kind="stable")


def answers(logits, picks):
    sampler = Sampler(rows_of(np.broadcast_to(logits, (len(picks), logits.shape[-1]))))
    sampler.set_picks(picks)
    run(*sampler.operations)
    return sampler.results()


def draws(logits, count=1, history=(), prompt_length=0, banned=(), allowed=None, **params):
    params = SamplingParams(**params)
    rules = (Biases.of(params.logit_bias), np.array(banned, np.int32), allowed)
    tally = Tally.of(history[:prompt_length], params.repeat_last_n)
    tally.advance(history, prompt_length)
    picks = [Draw(params, s, 0, history, tally, *rules) for s in range(count)]
    return [token.id for token in answers(logits, picks)]


def exact(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    p = softmax(LOGITS.astype(np.float64) / temperature)[RANKED]
    p[p < min_p * p[0]] = 0
    p[top_k or VOCAB :] = 0
    p /= p.sum()
    p[np.cumsum(p) - p >= top_p] = 0
    return (p / p.sum())[np.argsort(RANKED)]


def assert_distributed(tokens, p):
    counts, expected = np.bincount(tokens, minlength=len(p)), p * len(tokens)
    assert not counts[p == 0].any()
    # Rare tokens are pooled by id, so that every part of the vocabulary is tested.
    bins = np.where(expected >= 10, 3 + np.arange(len(p)), np.arange(len(p)) * 3 // len(p))
    counts, expected = np.bincount(bins, counts), np.bincount(bins, expected)
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.001


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"temperature": 0.6},
        {"temperature": 3.0, "top_k": 40},
        {"top_p": 0.8},
        {"temperature": 2.0, "top_p": 0.99},
        {"min_p": 0.05},
        {"temperature": 1.5, "top_k": 100, "top_p": 0.7, "min_p": 0.01},
    ],
)
def test_frequencies_match_the_exact_distribution(params):
    assert_distributed(draws(LOGITS, 3000, **params), exact(**params))


def test_choices_and_positions_draw_independently():
    params, logits = SamplingParams(), np.zeros(5, np.float32)
    picks = [Draw(params, 7, c, range(n)) for c in range(50) for n in range(50)]
    tokens = np.array([token.id for token in answers(logits, picks)]).reshape(50, 50)
    for pairs in (tokens[::2] * 5 + tokens[1::2], tokens[:, ::2] * 5 + tokens[:, 1::2]):
        assert_distributed(pairs.ravel(), np.full(25, 1 / 25))


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0},
        {"temperature": 1e-30},
        {"temperature": 1e-30, "top_p": 0.5},
        {"temperature": 1e-300},
        {"temperature": 1e300, "top_k": 1},
        {"top_p": 1e-9},
        {"top_p": 1e-300},
        {"min_p": 1.0},
    ],
)
def test_the_tightest_settings_are_greedy(params):
    assert set(draws(LOGITS, 20, **params)) == {RANKED[0]}


def test_ties_go_to_the_lowest_id():
    logits = np.zeros(VOCAB, np.float32)
    logits[[8500, 4100, 4099]] = 5
    assert draws(logits, temperature=0) == [4099]
    assert set(draws(logits, 200, top_k=2)) == {4099, 4100}
    assert set(draws(logits, 300, top_k=5, temperature=100.0)) == {0, 1, 4099, 4100, 8500}
    assert [token for token, _ in answers(logits, [Score(0, 4)])[0].top] == [4099, 4100, 8500, 0]


def test_logprobs_are_the_raw_models():
    expected = log_softmax(LOGITS.astype(np.float64))
    params = SamplingParams(temperature=0.1, logprobs=20)
    drawn, scored = answers(
        LOGITS, [Draw(params, 0, 0, (), None, Biases.of({5000: 100})), Score(5000, 20)]
    )
    assert drawn == scored
    assert drawn.logprob == pytest.approx(expected[5000], abs=2e-6)
    assert [token for token, _ in drawn.top] == RANKED[:20].tolist()
    assert [value for _, value in drawn.top] == pytest.approx(expected[RANKED[:20]], abs=2e-6)


def test_bias_and_penalties_follow_their_formulas():
    rng, shifted = np.random.default_rng(2), LOGITS - LOGITS[RANKED[4]]
    for _ in range(60):
        history, bias = rng.choice(RANKED[:12], 25).tolist(), {int(rng.choice(RANKED[:12])): 0.7}
        presence, frequency, repetition = *rng.uniform(-1, 1, 2).tolist(), rng.uniform(0.3, 4)
        x, counts = shifted.astype(np.float64), np.bincount(history[15:], minlength=VOCAB)
        x[list(bias)] += 0.7
        x[history] = np.where(x > 0, x / repetition, x * repetition)[history]
        x -= frequency * counts + presence * (counts > 0)
        penalties = {
            "presence_penalty": presence,
            "frequency_penalty": frequency,
            "repetition_penalty": repetition,
        }
        chosen = draws(shifted, 1, history, 15, temperature=0, logit_bias=bias, **penalties)
        assert chosen == [x.argmax()]


@pytest.mark.parametrize("token", [0, 4095, 4096, 8191, 8192, VOCAB - 1])
def test_a_token_of_prompt_and_answer_is_penalised_once_in_each_block(token):
    logits, history = np.zeros(VOCAB, np.float32), [0, 4095, 4096, 8191, 8192, VOCAB - 1] * 3
    params = {"temperature": 0, "repetition_penalty": 2.0, "frequency_penalty": 1.0}
    logits[token] = 8  # Halved, less its two repeats.
    for logits[5], winner in ((1.99, token), (2.01, 5)):
        assert draws(logits, 1, history, 6, **params) == [winner]


def test_a_bias_on_every_token_reaches_each_block():
    for token in (0, 4095, 4096, 8191, 8192, VOCAB - 1):
        bias = {other: 100 if other == token else -1 for other in reversed(range(VOCAB))}
        assert draws(LOGITS, temperature=0, logit_bias=bias) == [token]


def test_masks_and_bans_exclude_tokens():
    allowed = np.zeros(-(-VOCAB // 32) * 32, bool)
    allowed[[31, 32, 4096, 9000]] = True
    words = np.packbits(allowed, bitorder="little").view(np.int32)
    assert set(draws(LOGITS, 200, banned=[32], allowed=words, temperature=1e3)) == {31, 4096, 9000}
    nothing = Draw(SamplingParams(), 0, 0, (), None, None, np.int32([31, 32, 4096, 9000]), words)
    (failure,) = answers(LOGITS, [nothing])
    assert "No token is allowed" in failure.message and failure.kind == ErrorKind.INVALID


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_non_finite_logit_fails_its_row_alone(value):
    logits, draw = np.tile(LOGITS, (3, 1)), Draw(SamplingParams(top_p=0.9, logprobs=1), 0, 0, ())
    logits[1, -1] = value
    first, broken, last = answers(logits, [draw] * 3)
    assert isinstance(broken, Failure) and "non-finite" in broken.message
    assert first == last == answers(LOGITS, [draw])[0]
