"""Conversions. ml_dtypes is the oracle for the small floats."""

import ml_dtypes
import numpy as np
import pytest
from harness import F16, F32, F64, I32, I64, check, model, node, reference, run_any, session

from onnx import helper

FLOAT8 = [
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e4m3fnuz,
    ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e5m2fnuz,
]
FLOAT4, POWER = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu
SMALL_INTEGERS = [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2]
PLAIN = [bool, np.int8, np.uint8, np.int16, np.uint16, I32, np.uint32, I64, np.uint64, F16, F32, F64]


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def convert(x, *targets, op="Cast", make=session):
    """Each target is a type and attributes."""
    names = [f"y{i}" for i in range(len(targets))]
    nodes = [node(op, "x", y, to=code_of(to), **more) for y, (to, more) in zip(names, targets, strict=True)]
    return run_any(make(model(nodes, [{"x": x}], " ".join(names), opset=26, ir_version=13)), {"x": x})


def all_values(dtype):
    return np.arange(16 if dtype == FLOAT4 else 256, dtype=np.uint8).view(dtype)


def assert_same_floats(actual, wanted):
    actual, wanted = actual.astype(F64), wanted.astype(F64)
    np.testing.assert_array_equal(actual, wanted)
    np.testing.assert_array_equal(np.signbit(actual[wanted == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize("source", [bool, np.int8, np.uint32, I64, F16, F32, F64])
def test_between_plain_types(random, source):
    if np.dtype(source).kind in "iu":
        x = random.integers(np.iinfo(source).min, np.iinfo(source).max, 200, source)
        x >>= random.integers(0, 8 * x.itemsize, 200).astype(source)
    else:
        x = np.maximum(random.uniform(-9, 127, 200), 0).astype(source)
    for actual, to in zip(convert(x, *[(to, {}) for to in PLAIN]), PLAIN, strict=True):
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(actual, x.astype(to), strict=True)


@pytest.mark.parametrize("dtype", [*FLOAT8, FLOAT4, POWER])
def test_every_code_decodes(dtype):
    x = all_values(dtype)
    assert_same_floats(convert(x, (F32, {}))[0], x.astype(F32))


@pytest.mark.parametrize("dtype", [*FLOAT8, FLOAT4])
def test_encoding_around_every_tie(dtype):
    known = np.unique(np.abs(all_values(dtype).astype(F32)))
    known = known[np.isfinite(known)]
    known = np.append(known, 2 * known[-1] - known[-2])
    ties = (known[1:] + known[:-1]) / 2
    x = np.concatenate(
        [known, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e-44, 3e38, np.inf]]
    )
    x = np.concatenate([x, -x, [] if dtype == FLOAT4 else [np.nan]]).astype(F32)
    saturated, plain = convert(x, (dtype, {}), (dtype, {"saturate": 0}))
    largest = float(ml_dtypes.finfo(dtype).max)
    assert_same_floats(saturated, np.clip(x, -largest, largest).astype(dtype))
    assert_same_floats(plain, x.astype(dtype))


def test_float64_is_rounded_once():
    x = np.array([1.0625, 1.0625 + 1e-12, 2**-10, 2**-10 + 1e-15, -1e300])
    assert convert(x, (FLOAT8[0], {}))[0].astype(F64).tolist() == [1, 1.125, 0, 2**-9, -448]


@pytest.mark.parametrize("source", [F32, F64])
def test_powers_of_two(source):
    x = np.outer(2.0 ** np.arange(-130, 128), [1, 1.001, 1.499, 1.5, 1.99]).ravel()
    x = np.append(x, [0, np.inf, np.nan]).astype(source)
    modes = {
        "up": np.ceil,
        "down": np.floor,
        "nearest": lambda power: np.floor(power + np.log2(4 / 3) + 1e-9),
    }
    cases = [(mode, saturate) for mode in modes for saturate in (0, 1)]
    results = convert(x, *[(POWER, {"round_mode": mode, "saturate": each}) for mode, each in cases])
    for (mode, saturate), actual in zip(cases, results, strict=True):
        inside = np.clip(x.astype(F64), 2.0**-127, 2.0**127)
        wanted = np.where(saturate or inside == x, 2 ** modes[mode](np.log2(inside)), np.nan)
        np.testing.assert_array_equal(actual.astype(F64), wanted, f"{mode} {saturate}")


@pytest.mark.parametrize("x", [np.arange(-20, 21, dtype=I64), np.arange(-20, 21, dtype=F32) * 0.6])
def test_small_integers_wrap_as_on_the_cpu(x):
    targets = [(dtype, {}) for dtype in SMALL_INTEGERS]
    for actual, wanted in zip(convert(x, *targets), convert(x, *targets, make=reference), strict=True):
        np.testing.assert_array_equal(actual.astype(I32), wanted.astype(I32))
        np.testing.assert_array_equal(convert(actual, (F16, {}))[0], wanted.astype(F16))


@pytest.mark.parametrize(
    ("source", "targets"),
    [(I32, [F32, np.uint32]), (F64, [I64]), (np.uint16, [np.int16, F16]), (np.int8, [np.uint8, FLOAT8[2]])],
)
def test_bit_cast(random, source, targets):
    x = (random.uniform(0, 100, (3, 5)) * (1 if source == np.int8 else 300)).astype(source)
    for actual, to in zip(convert(x, *[(to, {}) for to in targets], op="BitCast"), targets, strict=True):
        assert (actual.dtype, actual.tobytes()) == (np.dtype(to), x.tobytes())


def test_cast_like(random):
    feeds = [{"x": random.uniform(-99, 99, shape), "like": np.zeros(0, I32)} for shape in ((2, 3), (), (0,))]
    check([node("CastLike", "x like", "y")], feeds)
