"""Arithmetic, logic and activations. Where the CPU provider approximates, numpy in float64 is the oracle."""

import math

import numpy as np
import pytest
from harness import F16, F32, F64, I32, I64, MICROSOFT, check, model, node, normal, run_any, session
from ml_dtypes import bfloat16

INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, I32, np.uint32, I64, np.uint64]
SPECIAL = [0.0, -0.0, 0.5, -0.5, 1, -1, 2.5, -1.5, 3, -7, np.inf, -np.inf, np.nan]
erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)


def sigmoid(x):
    return np.exp(-softplus(-x))


def softplus(x):
    return np.logaddexp(x, 0)


FUNCTIONS = {
    **{name: getattr(np, name.lower()) for name in ["Abs", "Floor", "Ceil", "Round", "Sqrt", "Exp", "Log"]},
    **{name: getattr(np, name.lower()) for name in ["Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Sign"]},
    **{name: getattr(np, "arc" + name[1:]) for name in ["Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"]},
    "Reciprocal": np.reciprocal,
    "Erf": erf,
    "Sigmoid": sigmoid,
    "Softplus": softplus,
    "Relu": lambda x: np.maximum(x, 0),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "Swish": lambda x: x * sigmoid(x),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Gelu": lambda x: x * erfc(-x / math.sqrt(2)) / 2,
}


def check_table(table, feeds, opset=24, tolerance=None, constants=None):
    """One model of many nodes. `table` holds (node, function of the feed's values, in float64 if floats)."""
    outputs = [f"y{i}" for i in range(len(table))]
    for (each, _), name in zip(table, outputs, strict=True):
        each.output[:] = [name]
    ours = session(model([each for each, _ in table], feeds, " ".join(outputs), constants, opset))
    for feed in feeds:
        wide = [x if x.dtype.kind in "iub" else x.astype(F64) for x in feed.values()]
        for (each, function), actual in zip(table, run_any(ours, feed), strict=True):
            with np.errstate(all="ignore"):
                wanted = np.asarray(function(*wide)).astype(actual.dtype)
            assert actual.shape == wanted.shape, each.op_type
            if tolerance is None:
                np.testing.assert_array_equal(actual, wanted, each.op_type)
            else:
                rtol, atol = (
                    tolerance[0],
                    tolerance[1] if each.op_type in ("Erf", "Gelu", "HardSwish") else tolerance[2],
                )
                np.testing.assert_allclose(
                    actual.astype(F64), wanted.astype(F64), rtol, atol, err_msg=each.op_type
                )


# Relative; absolute where the formula cancels; absolute, for subnormal results.
ACCURACY = {
    F16: (2e-3, 1e-6, 1e-7),
    bfloat16: (1e-2, 1e-6, 1e-35),
    F32: (4e-6, 1e-6, 1e-35),
    F64: (1e-13, 1e-14, 1e-300),
}


@pytest.mark.parametrize("dtype", [F16, bfloat16, F32, F64])
def test_functions_at_every_magnitude(random, dtype):
    sizes = 10 ** np.concatenate([random.uniform(-3, 2, 300), random.uniform(-30, 30, 200)])
    with np.errstate(over="ignore"):
        x = np.concatenate([SPECIAL, sizes, -sizes, [87.5, 89, -87, -104]]).astype(dtype)
    table = [(node(name, "x", "y"), function) for name, function in FUNCTIONS.items()]
    check_table(table, [{"x": x}], tolerance=ACCURACY[dtype])


@pytest.mark.parametrize("dtype", [F16, F32])
def test_activations_with_attributes(random, dtype):
    nodes = [
        node("LeakyRelu", "x", "a", alpha=1.5),
        node("Elu", "x", "b", alpha=0.3),
        node("Selu", "x", "c", alpha=0.7, gamma=0.9),
        node("HardSigmoid", "x", "d", alpha=0.4, beta=0.1),
        node("ThresholdedRelu", "x", "e", alpha=0.25),
        node("Shrink", "x", "f", lambd=1.25, bias=0.5),
        node("Gelu", "x", "g", approximate="tanh"),
        node("PRelu", "x slope", "h"),
        node("Selu", "x", "i"),
    ]
    feeds = [
        {"x": normal(random, n, 5, dtype=dtype, scale=scale)} for n, scale in ((9, 2), (3, 3000), (0, 1))
    ]
    check(nodes, feeds, "a b c d e f g h i", {"slope": normal(random, 5, dtype=dtype)})


def test_early_activations(random):
    names = ["Affine", "ScaledTanh", "ParametricSoftplus"]
    nodes = [node(name, "x", name, alpha=0.7, beta=1.5) for name in names]
    check(nodes, [{"x": normal(random, 40, scale=4)}], " ".join(names), opset=9)


def pairs(values):
    a, b = np.meshgrid(values, values)
    return {"a": a.ravel(), "b": b.ravel()}


COMMON = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum},
    **{"Equal": np.equal, "Less": np.less, "Greater": np.greater},
    **{"LessOrEqual": np.less_equal, "GreaterOrEqual": np.greater_equal},
}


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_at_their_limits(random, dtype):
    info = np.iinfo(dtype)
    values = [0, 1, 2, 7, info.bits - 1, info.bits, info.max, info.max - 1, info.max // 2 + 1]
    values += [-1, -2, -7, info.min, info.min + 1] if info.min else []
    feed = pairs(np.concatenate([np.array(values, dtype), random.integers(info.min, info.max, 4, dtype)]))
    feed["d"] = np.where(feed["b"] == 0, dtype(3), feed["b"])
    functions = {
        **COMMON,
        "BitwiseAnd": np.bitwise_and,
        "BitwiseOr": np.bitwise_or,
        "BitwiseXor": np.bitwise_xor,
    }
    table = [(node(name, "a b", "y"), lambda a, b, d, f=f: f(a, b)) for name, f in functions.items()]
    table += [
        (node("Div", "a d", "y"), lambda a, b, d: (a - np.fmod(a, d)) // d),
        (node("Mod", "a d", "y"), lambda a, b, d: a % d),
        (node("Mod", "a d", "y", fmod=1), lambda a, b, d: np.fmod(a, d)),
        (node("BitShift", "a b", "y", direction="LEFT"), lambda a, b, d: a << b),
        (node("BitShift", "a b", "y", direction="RIGHT"), lambda a, b, d: a >> b),
        (node("BitwiseNot", "a", "y"), lambda a, b, d: ~a),
        (node("Sign", "a", "y"), lambda a, b, d: np.sign(a)),
        (node("Abs", "a", "y"), lambda a, b, d: abs(a)),
        (node("Clip", "a low", "y"), lambda a, b, d: np.maximum(a, 2)),
    ]
    check_table(table, [feed], 28, constants={"low": dtype(2)})


@pytest.mark.parametrize("dtype", [F16, F32, F64])
def test_special_floats(dtype):
    functions = {**COMMON, "Div": np.divide, "Pow": np.power, "Mod": np.mod}
    table = [(node(name, "a b", "y"), function) for name, function in functions.items()]
    table += [
        (node("Mod", "a b", "y", fmod=1), np.fmod),
        (node("IsNaN", "a", "y"), lambda a, b: np.isnan(a)),
        (node("IsInf", "a", "y"), lambda a, b: np.isinf(a)),
        (node("IsInf", "a", "y", detect_negative=0), lambda a, b: a == np.inf),
        (node("IsInf", "a", "y", detect_positive=0), lambda a, b: a == -np.inf),
        (node("Clip", "a _ top", "y"), lambda a, b: np.clip(a, np.finfo(dtype).min, 2)),
    ]
    feeds = [pairs(np.array([*SPECIAL, 60000], dtype))]
    check_table(table, feeds, 28, ACCURACY[dtype], {"top": dtype(2)})


@pytest.mark.parametrize("dtype", [I32, I64])
def test_integer_powers_are_exact(dtype):
    cases = [
        (3, 19),
        (-2, 31),
        (0, 0),
        (7, 1),
        (-1, 2**31 - 1),
        (-1, 2**30),
        (0, 64),
        (1, -5),
        (-1, -3),
        (2, -1),
    ]
    cases += [(3, 39), (-2, 63)] if dtype == I64 else []
    base, exponent = np.array(cases, dtype).T.copy()
    wanted = np.array([b**e if e >= 0 else int(b**e) for b, e in cases], dtype)
    check([node("Pow", "a b", "y")], [{"a": base, "b": exponent}], expected=lambda _: [wanted])


def test_powers_of_mixed_types(random):
    feed = {
        "x": np.array([-1, -1, 1.5, -2, 0], F32),
        "n": np.array([2**24 + 1, 2**40, -3, 5, 0], I64),
        "i": np.array([2, 9, 1000, 5, 46340], I32),
        "f": np.array([3, 0.5, 2, -1, 2], F32),
    }
    nodes = [node("Pow", "x n", "a"), node("Pow", "i f", "b"), node("Pow", "x three", "c")]
    check(nodes, [feed], "a b c", {"three": np.full((1, 1), 3, F32)})


def test_variadic_operators_broadcast(random):
    feeds = []
    for _ in range(5):
        shape = random.integers(0, 5, 6) + 1
        shapes = [np.where(random.random(6) < 0.5, 1, shape)[first:] for first in (0, 6, 2, 4, 1)]
        feeds.append({name: normal(random, *each) for name, each in zip("abcde", shapes, strict=True)})
    nodes = [node(name, "a b c d e", name) for name in ("Max", "Min", "Sum")]
    nodes += [node("Mean", "a b c", "mean"), node("Mean", "c", "alone")]
    check(nodes, feeds, "Max Min Sum mean alone")


def test_half_precision_sums_do_not_overflow_on_the_way():
    feed = {"a": np.array([60000, 1], F16), "b": np.array([-60000, 2], F16)}
    wanted = [np.array([60000, 1], F16), np.array([60000, 4], F16)]
    check([node("Mean", "a a", "y"), node("Sum", "a a b", "z")], [feed], "y z", expected=lambda _: wanted)


def test_logic(random):
    feeds = [{"a": random.random((n, 1)) < 0.5, "b": random.random(7) < 0.5} for n in (9, 0, 1)]
    nodes = [node(name, "a b", name) for name in ("And", "Or", "Xor", "Equal")] + [node("Not", "a", "Not")]
    check(nodes, feeds, "And Or Xor Equal Not")


def test_broadcasting_before_opset_7(random):
    feed = {"x": normal(random, 2, 3, 4), "v": normal(random, 3)}
    table = [
        (node("Sub", "x v", "y", broadcast=1, axis=1), lambda x, v: x - v[:, None]),
        (node("PRelu", "x v", "y"), lambda x, v: np.where(x < 0, x * v[:, None], x)),
        (node("Clip", "x", "y", min=-0.5), lambda x, v: np.maximum(x, -0.5)),
    ]
    check_table(table, [feed], 6, ACCURACY[F32])


@pytest.mark.parametrize(
    ("opset", "axis", "dtype"), [(11, 1, F32), (13, 1, F32), (13, -1, F16), (13, 0, F32)]
)
def test_softmax_and_kin(random, opset, axis, dtype):
    nodes = [node(name, "x", name, axis=axis) for name in ("Softmax", "LogSoftmax", "Hardmax")]
    shapes = [(2, 3, 4), (1, 70, 5), (3, 0, 2), (4, 1, 1)]
    feeds = [{"x": (normal(random, *shape, scale=3).round() + 500).astype(dtype)} for shape in shapes]
    check(nodes, feeds, "Softmax LogSoftmax Hardmax", opset=opset)


@pytest.mark.parametrize("dtype", [F16, F32])
def test_log_softmax_keeps_small_losses(dtype):
    margin = 10 if dtype == F16 else 30
    x = np.array([[7, 7 - margin, -np.inf], [2, 2, 2]], dtype)
    nodes = [
        node("LogSoftmax", "x", "y"),
        node("ReduceMax", "x axes", "top"),
        node("Sub", "x top", "shifted"),
    ]
    nodes += [node("Exp", "shifted", "e"), node("ReduceSum", "e axes", "sum"), node("Log", "sum", "log")]
    y, log = session(model(nodes, [{"x": x}], "y log", {"axes": np.array([1])})).run(None, {"x": x})
    for actual in (-y[:, 0], log[:, 0]):
        np.testing.assert_allclose(actual, [np.exp(-margin), np.log(3)], rtol=2e-3)


def test_is_all_finite():
    modes = {"y": {}, "no_inf": {"isinf_only": 1}, "no_nan": {"isnan_only": 1}}
    nodes = [node("IsAllFinite", "a b", name, domain=MICROSOFT, **mode) for name, mode in modes.items()]
    feeds = [{"a": np.ones((2, 3), F32), "b": np.array(b, F32)} for b in ([1, 2], [1, np.nan], [-np.inf], [])]

    def expected(feed):
        return [np.isfinite(feed["b"]).all(), ~np.isinf(feed["b"]).any(), ~np.isnan(feed["b"]).any()]

    check(nodes, feeds, " ".join(modes), expected=expected)


@pytest.mark.parametrize(
    ("op", "inputs", "message"), [("Mod", "a b", "divided by zero"), ("Clip", "a b", "one element")]
)
def test_bad_operands(op, inputs, message):
    feeds = [{"a": np.ones(n, I32), "b": np.zeros(n, I32)} for n in (3, 4)]
    with pytest.raises(Exception, match=rf"\({op}\).*{message}"):
        session(model([node(op, inputs, "y")], feeds)).run(None, feeds[0])
