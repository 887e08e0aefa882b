import ml_dtypes
import numpy as np
import pytest
from scipy.special import erf, expit

from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.matmul.linear import ACTIVATIONS
from cpuinfer.model.weights.tensors import Codes, QuantizedMatrix
from tests.support.products import multiply, pack, read_back
from tests.support.runners import same_bits

RNG = np.random.default_rng(0)
W = RNG.normal(0, 0.05, (149, 601)).astype(np.float32)
X = RNG.normal(0, 1, (200, 601)).astype(np.float32)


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


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "w16a16", "int8", "int4", "w8a8"])
def test_the_row_count_changes_no_bit(dtype):
    weights = pack(W, dtype)
    whole = multiply(X, weights)
    rounding = {"w16a16": 0.01, "int8": 5e-4, "int4": 0.04, "w8a8": 0.06}.get(dtype, 1e-5)
    assert np.allclose(whole[:, : len(W)], X @ stored(weights).T, atol=rounding)
    for rows in [*range(1, 27), 95, 96, 97, 191, 192, 193]:
        assert same_bits(multiply(X[-rows:], weights), whole[-rows:]), rows


@pytest.mark.parametrize(
    ("dtype", "error"), [("fp16", 4e-4), ("int8", 0.006), ("int4", 0.08), ("w8a8", 0.01)]
)
@pytest.mark.parametrize("inputs", [2048, 3328, 14336])
def test_real_widths_are_blocked_without_changing_a_bit(dtype, error, inputs):
    rng = np.random.default_rng(inputs)
    w, x = (rng.standard_normal((rows, inputs), np.float32) for rows in (48, 30))
    weights = pack(w, dtype)
    blocked = multiply(x, weights)  # Many rows take a panel in blocks, and few take it whole.
    assert same_bits(blocked, np.concatenate([multiply(own, weights) for own in np.split(x, 3)]))
    assert np.linalg.norm(blocked - x @ w.T) < error * np.linalg.norm(blocked)


@pytest.mark.parametrize("dtype", ["w16a16", "int8", "int4", "w8a8"])
@pytest.mark.parametrize("inputs", [2048, 4160, 5001])
def test_threads_that_share_the_rounding_of_a_row_change_no_bit(dtype, inputs):
    rng = np.random.default_rng(inputs)
    w, x = (rng.standard_normal((rows, inputs), np.float32) for rows in (16, 3))
    weights = pack(w, dtype)
    whole = multiply(x, weights, threads=1)
    for rows in (1, 3):
        assert same_bits(multiply(x[:rows], weights, threads=16), whole[:rows])


@pytest.mark.parametrize(
    ("inputs", "group"), [(4096, 256), (960, 320), (576, 192), (896, 128), (704, 64), (250, 256)]
)
def test_rotation_keeps_an_outlier_from_spoiling_its_group(inputs, group):
    rng = np.random.default_rng(inputs)
    w, x = (rng.standard_normal((rows, inputs), np.float32) for rows in (32, 8))
    x[:, 5::group] = 100
    weights = pack(w, "w8a8")
    assert weights.group == group
    assert np.linalg.norm(multiply(x, weights) - x @ w.T) < 0.01 * np.linalg.norm(x @ w.T)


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


@pytest.mark.parametrize("dtype", ["w16a16", "int8", "int4", "w8a8"])
@pytest.mark.parametrize("value", [np.nan, np.inf, np.int32(2**31 - 1).view(np.float32)])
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
    assert np.array_equal(read_back(pack(matrix))[: len(W)], expected.astype(np.float32))
    rounded = multiply(X[:20], pack(matrix, "w8a8"))[:, : len(W)]
    error = np.linalg.norm(rounded - X[:20] @ expected.T) / np.linalg.norm(rounded)
    assert error < 1e-5 if code == "fp8" else 1e-3 < error < 0.01


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "w16a16", "int8", "int4", "w8a8"])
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
