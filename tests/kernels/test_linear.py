import ml_dtypes
import numpy as np
import pytest
from scipy.special import erf, expit

from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.matmul.linear import ACTIVATIONS, Linear
from cpuinfer.kernels.matmul.prepare import prepare, prepared_width
from cpuinfer.kernels.simd import target
from cpuinfer.model.loader import Loader, Part
from cpuinfer.model.tensors import Codes, Matrix, QuantizedMatrix
from tests.support.runners import pool, rows_of, run, same_bits

RNG = np.random.default_rng(0)
W = RNG.normal(0, 0.05, (149, 601)).astype(np.float32)
X = RNG.normal(0, 1, (200, 601)).astype(np.float32)


def pack(matrix, dtype="fp16"):
    if isinstance(matrix, np.ndarray):
        values = matrix
        matrix = Matrix("the.tensor", values.shape, values.dtype, lambda a, b: values[a:b])
    loader = Loader(target.instruction_set())
    weights = loader.reserve([[Part(matrix, range(matrix.shape[0]))]], dtype)
    loader.fill(pool(), lambda _: None)
    return weights


def multiply(values, weights, **then):
    x, out = rows_of(values), rows_of(np.zeros((len(values), 16 * weights.panels)))
    if weights.group:
        plain, x = x, rows_of(np.zeros((len(values), prepared_width(weights))))
        run(prepare(plain, x, weights))
    run(Linear(x=x, weights=weights, out=out, **then))
    return out.data[:, : out.width]


def stored(weights, shape=W.shape):
    return multiply(np.eye(shape[1]), weights).T[: shape[0]]


@pytest.mark.parametrize(("dtype", "kind"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
@pytest.mark.parametrize("source", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_weights_round_to_nearest_even(dtype, kind, source):
    values = W.astype(source)
    expected = values.astype(np.float32).astype(kind).astype(np.float32)
    assert np.array_equal(stored(pack(values, dtype)), expected)


def test_an_output_is_one_chain_over_ascending_inputs():
    # An fp16 weight times an fp16 input is exact in fp32, so fp32 addition is the FMA here.
    x, w = (values.astype(np.float16).astype(np.float32) for values in (X[:30], W))
    chain = np.zeros((30, len(w)), np.float32)
    for k in range(w.shape[1]):
        chain += np.outer(x[:, k], w[:, k])
    assert same_bits(multiply(x, pack(w))[:, : len(w)], chain)


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "int8", "int4"])
def test_the_row_count_changes_no_bit(dtype):
    weights = pack(W, dtype)
    whole = multiply(X, weights)
    rounding = {"int8": 5e-4, "int4": 0.04}.get(dtype, 1e-5)
    assert np.allclose(whole[:, : len(W)], X @ stored(weights).T, atol=rounding)
    for rows in [*range(1, 27), 95, 96, 97, 191, 192, 193]:
        assert same_bits(multiply(X[-rows:], weights), whole[-rows:]), rows


@pytest.mark.parametrize(("dtype", "steps"), [("int8", 2**14), ("int4", 127)])
@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_inputs_are_rounded_on_a_grid_of_their_own_group(dtype, steps, size):
    weights = pack(np.eye(256, dtype=np.float32), dtype)
    x = X[:, :256] * np.float32(size)
    x[:, 0] *= 1e4
    ours = multiply(x, weights) / np.diag(stored(weights, (256, 256)))
    error, peak = (np.abs(v).reshape(-1, weights.group).max(1) for v in (ours - x, x))
    assert (error <= peak / steps * 0.51).all()


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_codes_times_the_largest_inputs_do_not_overflow(dtype, sign):
    values = np.ones((16, 128), np.float32)
    values[:, ::32] = 0
    ours = multiply(np.full((12, 128), sign), pack(values, dtype))
    assert np.allclose(ours, sign * 124, rtol=1e-3)


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_rounding_inputs_hides_no_nan_and_spoils_no_other_row(dtype, value):
    weights, x = pack(W, dtype), X[:3].copy()
    x[1, 600], x[2] = value, 0
    ours = multiply(x, weights)
    assert same_bits(ours[:1], multiply(X[:1], weights))
    assert np.isnan(ours[1]).all() and not ours[2].any()


@pytest.mark.parametrize(("dtype", "top"), [("int8", 255), ("int4", 15)])
def test_quantising_beats_plain_rounding(dtype, top):
    weights = pack(W[:, :512], dtype)
    groups = W[:, :512].reshape(-1, weights.group)
    low, step = groups.min(1, keepdims=True), np.ptp(groups, 1, keepdims=True) / top
    plain = np.round((groups - low) / step) * step + low
    ours = stored(weights, (len(W), 512)).reshape(groups.shape)
    assert np.square(ours - groups).mean() < np.square(plain - groups).mean()


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("value", [0, -0.75, 300])
def test_a_constant_matrix_is_quantised_exactly(dtype, value):
    ours = stored(pack(np.full((16, 64), value, np.float32), dtype), (16, 64))
    assert np.allclose(ours, value, rtol=2e-7, atol=0)


@pytest.mark.parametrize("code", ["int4", "int8", "fp8"])
@pytest.mark.parametrize("group", [32, 48, 256, 601])
def test_given_codes_keep_their_values(code, group):
    rng = np.random.default_rng(group)
    codes = rng.integers(0, 16 if code == "int4" else 256, W.shape, np.uint8)
    if code == "fp8":
        codes[codes & 0x7F == 0x7F] = 1
    numbers = codes.view(ml_dtypes.float8_e4m3fn) if code == "fp8" else codes
    scales = rng.uniform(0.01, 0.02, (len(W), -(-601 // group))).astype("f2").astype("f4")
    matrix = QuantizedMatrix(
        "q", W.shape, code, group, lambda a, b: Codes(codes[a:b], scales[a:b], -3 * scales[a:b])
    )
    expected = (numbers.astype(np.float64) - 3) * scales[:, np.arange(601) // group]
    assert np.array_equal(stored(pack(matrix)), expected.astype(np.float32))


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "int8", "int4"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_weight_is_refused_by_name(dtype, value):
    broken = W.copy()
    broken[148, 600] = value
    with pytest.raises(CpuinferError, match=r"the\.tensor holds a NaN or an infinity"):
        pack(broken, dtype)


def test_a_weight_beyond_fp16_is_refused_with_the_cure():
    with pytest.raises(CpuinferError, match="--dtype bf16"):
        pack(W * 1e7)


@pytest.mark.parametrize(
    ("then", "expected"),
    [
        ({"activation": ACTIVATIONS["silu"]}, lambda x: x * expit(x)),
        ({"activation": ACTIVATIONS["gelu"]}, lambda x: x * (1 + erf(x / 2**0.5)) / 2),
        (
            {"activation": ACTIVATIONS["gelu_tanh"]},
            lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
        ),
        ({"scale": 0.5, "cap": 3.0}, lambda x: 3 * np.tanh(x / 6)),
    ],
)
def test_activations_are_accurate_everywhere(then, expected):
    x = np.concatenate([np.linspace(-20, 20, 1594), [-1e30, -1e4, -90, 90, 1e4, 1e30]])
    x = x.astype(np.float32).reshape(-1, 16)
    ours = multiply(x, pack(np.eye(16, dtype=np.float32)), **then)
    assert np.allclose(ours, expected(x.astype(np.float64)), rtol=1e-6, atol=1e-6)
