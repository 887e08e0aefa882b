"""The recurrent kernels against their equations in float64, and what they do to slots."""

import numpy as np
import pytest

from cpuinfer.kernels.layout import Element
from cpuinfer.kernels.ops.recurrent.convolution import Convolve
from cpuinfer.kernels.ops.recurrent.recurrence import STRIP, Decay, Recur, Slots
from cpuinfer.kernels.ops.step import ReadMessage, make_step
from cpuinfer.model.run.batch import Span, StateGroup
from cpuinfer.model.run.message import StepMessageWriter
from cpuinfer.model.run.sizing import Limits
from tests.support.runners import rows_of, run, same_bits

TOKENS, SLOTS = 40, 6
RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


class Recurrence:
    """Heads 1 to 4 of a model in which three share a key, as one of several ranks has them."""

    def __init__(self, delta, key_size, value_size):
        self.delta, self.sizes = delta, (key_size, value_size)
        self.slot_size = 4 * key_size * -(-value_size // STRIP) * STRIP
        self.queries, self.keys = noise(2, TOKENS, 2 * key_size) / np.float32(key_size**0.5)
        self.values, self.skips = noise(TOKENS, 4 * value_size), None if delta else noise(4)
        self.decays, self.strengths = RANDOM.uniform(0.7, 1, (2, TOKENS, 4)).astype(np.float32)

    def operation(self, slots, tokens):
        names = ("queries", "keys", "values", "decays", "strengths")
        return Recur(
            slots=slots, key_size=self.sizes[0], value_size=self.sizes[1], per_key=3, first_head=1,
            delta=self.delta, skips=self.skips, out=rows_of(self.values[tokens] * np.nan),
            **{name: rows_of(getattr(self, name)[tokens]) for name in names},
        )  # fmt: skip

    def expected(self):
        state, rows = np.zeros((4, *self.sizes)), []
        for token in range(TOKENS):
            q, k = (x[token].reshape(2, -1)[[0, 0, 1, 1]] for x in (self.queries, self.keys))
            v = self.values[token].reshape(4, -1)
            state *= self.decays[token, :, None, None]
            u = v - np.einsum("hkv,hk->hv", state, k) if self.delta else v
            state += np.einsum("hk,hv,h->hkv", k, u, self.strengths[token])
            skipped = 0 if self.delta else self.skips[:, None] * v
            rows.append((np.einsum("hkv,hk->hv", state, q) + skipped).ravel())
        return np.array(rows)


class Convolution:
    WIDTH = 304  # A whole task, and part of one.

    def __init__(self, taps, dilation):
        self.dilation, self.slot_size = dilation, (taps - 1) * dilation * self.WIDTH
        self.x, self.weights = noise(TOKENS, self.WIDTH), noise(taps, self.WIDTH)
        self.bias = noise(self.WIDTH)

    def operation(self, slots, tokens):
        x, taps = rows_of(self.x[tokens]), len(self.weights)
        weights = self.weights.reshape(taps, -1, 16).transpose(1, 0, 2).copy()
        return Convolve(
            slots=slots, x=x, weights=weights, bias=self.bias, taps=taps, dilation=self.dilation,
            silu=True, out=x,
        )  # fmt: skip

    def expected(self):
        y = np.tile(self.bias.astype(np.float64), (TOKENS, 1))
        for back, weight in enumerate(self.weights[::-1]):
            y[back * self.dilation :] += weight * self.x[: TOKENS - back * self.dilation]
        return y / (1 + np.exp(-y))


KERNELS = {
    "delta": Recurrence(True, 128, 128),
    "delta-ragged": Recurrence(True, 5, 20),
    "mamba": Recurrence(False, 128, 80),
    "mamba-ragged": Recurrence(False, 17, 3),
    "convolution": Convolution(4, 1),
    "dilated": Convolution(4, 3),
    "one-tap": Convolution(1, 1),
}


class Sequences:
    """Slots that hold NaN until they are written."""

    def __init__(self, kernel):
        self.kernel = kernel
        self.data = np.full((SLOTS, kernel.slot_size), np.nan, np.float32)

    def step(self, *spans):
        """Each span is a position and a table. Gives their outputs."""
        tokens = [range(position, position + len(table) - 1) for position, table in spans]
        step, groups = make_step(2 * TOKENS), [StateGroup(1), StateGroup(1, recurrent=True)]
        messages = StepMessageWriter(step, Limits(2 * TOKENS, 1, 1, 1024, Element.FP16), groups)
        words = messages.encode(
            [Span(t, t.start, [range(64), s[1]], 0) for t, s in zip(tokens, spans, strict=True)]
        )
        messages.words[: len(words)] = words
        slots = Slots(step=step, group=1, data=self.data, size=self.kernel.slot_size)
        operation = self.kernel.operation(slots, np.concatenate(tokens))
        run(ReadMessage(step=step), operation)
        return operation.out.data[:, : operation.out.width]


def straight(kernel):
    return Sequences(kernel).step((0, [-1] * TOKENS + [0]))


@pytest.mark.parametrize("name", KERNELS)
def test_outputs_follow_the_equations(name):
    np.testing.assert_allclose(straight(KERNELS[name]), KERNELS[name].expected(), atol=1e-5)


@pytest.mark.parametrize("name", KERNELS)
def test_a_sequence_goes_on_from_any_slot_that_was_written_with_the_same_bits(name):
    whole, sequences = straight(KERNELS[name]), Sequences(KERNELS[name])
    assert same_bits(sequences.step((0, [-1, -1, 1, *[-1] * 13, 2])), whole[:16])
    # Its own slot is written midway, and guesses follow. Another starts from the snapshot.
    both = sequences.step((16, [2, -1, 2, 3, 4]), (2, [1, 5]))
    assert same_bits(both, whole[[16, 17, 18, 19, 2]])
    assert np.isnan(sequences.data[0]).all()
    for slot, position in {1: 2, 2: 18, 3: 19, 4: 20, 5: 3}.items():
        rest = sequences.step((position, [slot, *[-1] * (TOKENS - position - 1), 0]))
        assert same_bits(rest, whole[position:])


def test_step_sizes_and_decays_are_accurate_over_their_whole_range():
    x = np.linspace(-60, 60, 4800, dtype=np.float32).reshape(-1, 48)
    dt, beta, out, rates = rows_of(x), rows_of(x), rows_of(x), noise(48)
    run(Decay(dt=dt, bias=np.zeros(48, np.float32), rates=rates, out=out, beta=beta))
    expected = np.logaddexp(0, x.astype(np.float64))
    np.testing.assert_allclose(dt.data[:, :48], expected, rtol=6e-7)
    np.testing.assert_allclose(out.data[:, :48], np.exp(-np.exp(rates) * expected), atol=3e-7)
    np.testing.assert_allclose(beta.data[:, :48], np.exp(x - expected), rtol=6e-7)
