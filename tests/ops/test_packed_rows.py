"""Many rows times packed weights, and mixtures of experts, against float64 around the edges of tiles."""

import harness
import numpy as np
import pytest
from harness import F16, F32, F64, MICROSOFT, ON_GPU, node, normal
from ml_dtypes import bfloat16
from ops.test_packed import pack

# Few enough to split the depth, up to several tiles for each block.
ROWS = [17, 33] + [64, 65, 129, 257, 1000, 9001] * ON_GPU


def quantized(random, name, shape, bits, block, zeros, dtype):
    """The constants NAME, NAME_s and NAME_z for a weight of this shape, and its value."""
    *outer, depth = shape
    fields = random.integers(0, 1 << bits, (*outer, depth // block, block))
    points = random.integers(0, 1 << bits, fields.shape[:-1]) if zeros else np.array(1 << bits - 1)
    points = (points + 0.25).astype(dtype) if zeros == "float" else points
    scales = normal(random, *fields.shape[:-1], dtype=dtype, scale=2.0 ** (1 - bits) / depth**0.5)
    constants = {name: pack(fields, bits), f"{name}_s": scales}
    if zeros:
        constants[f"{name}_z"] = pack(points, bits) if zeros == "packed" else points
    return constants, ((fields - points[..., None].astype(F64)) * scales[..., None].astype(F64)).reshape(
        shape
    )


def product(random, name, width, depth, bits=4, block=32, zeros=None, dtype=F16, has_bias=True):
    """The node that makes NAME_y of x, its constants, and the same as a function."""
    constants, weight = quantized(random, name, (width, depth), bits, block, zeros, dtype)
    bias = constants[f"{name}_b"] = normal(random, width, dtype=dtype, scale=0.3 * has_bias)
    inputs = f"x {name} {name}_s {f'{name}_z' if zeros else '_'}" + f" _ {name}_b" * has_bias
    sizes = {"K": depth, "N": width, "bits": bits, "block_size": block}
    made = node("MatMulNBits", inputs, f"{name}_y", domain=MICROSOFT, **sizes)
    return made, constants, lambda x: x.astype(F64) @ weight.T + bias.astype(F64)


def check(nodes, feeds, constants, expected):
    ours = harness.session(harness.model(nodes, feeds, "y", constants))
    for feed in feeds:
        (result,), (again,) = (harness.run_any(ours, feed) for _ in range(2))
        harness.assert_close(result, expected(feed).astype(feed["x"].dtype))
        assert result.tobytes() == again.tobytes()


@pytest.mark.parametrize(
    ("width", "depth", "bits", "block", "zeros", "dtype", "rows"),
    [
        (392, 1152, 4, 32, None, F16, ROWS),
        (2056, 2048, 4, 128, None, F16, [1800 if ON_GPU else 17]),
        (132, 576, 4, 64, "packed", F16, [70]),
        (124, 192, 4, 16, "packed", bfloat16, [300]),
        (64, 1280, 8, 256, "packed", F16, [17]),
        (200, 320, 2, 32, "float", bfloat16, [40]),
    ],
)
def test_many_rows_with_a_residual(random, width, depth, bits, block, zeros, dtype, rows):
    made, constants, apply = product(random, "w", width, depth, bits, block, zeros, dtype)
    feeds = [
        {"x": normal(random, n, depth, dtype=dtype), "r": normal(random, n, width, dtype=dtype)} for n in rows
    ]
    check([made, node("Add", "w_y r", "y")], feeds, constants, lambda f: apply(f["x"]) + f["r"].astype(F64))


@pytest.mark.parametrize(
    ("width", "depth", "zeros", "rows"),
    [(1000, 512, None, ROWS), (68, 192, "packed", [50]), (520, 256, "dense", [300])],
)
def test_a_gated_unit(random, width, depth, zeros, rows):
    nodes, constants, factors = [], {}, []
    for name in "gu":
        if zeros == "dense":
            weight = constants[name] = normal(random, depth, width, dtype=F16, scale=0.05)
            made, apply = node("MatMul", f"x {name}", f"{name}_y"), lambda x, w=weight: x.astype(F64) @ w
        else:
            made, parts, apply = product(random, name, width, depth, zeros=zeros, has_bias=False)
            constants |= parts
        nodes.append(made)
        factors.append(apply)

    def expected(feed):
        gate, linear = (apply(feed["x"]) for apply in factors)
        return gate / (1 + np.exp(-gate)) * linear

    nodes += [node("Sigmoid", "g_y", "s"), node("Mul", "g_y s", "a"), node("Mul", "a u_y", "y")]
    check(nodes, [{"x": normal(random, 1, n, depth, dtype=F16)} for n in rows], constants, expected)


def mixture(feed, chosen, up, down, biases):
    x, logits = feed["x"].astype(F64), feed["r"].astype(F64)
    choices = np.argsort(-logits, 1, kind="stable")[:, :chosen]
    shares = np.exp(np.take_along_axis(logits, choices, 1))
    shares /= shares.sum(1, keepdims=True)
    result = np.zeros_like(x)
    for expert in np.unique(choices):
        rows, places = np.nonzero(choices == expert)
        both = x[rows] @ up[expert].T + biases[0][expert].astype(F64)
        gate, linear = np.minimum(both[:, ::2], 0.8), np.clip(both[:, 1::2], -0.8, 0.8)
        inner = gate / (1 + np.exp(-1.7 * gate)) * (linear + 1)
        result[rows] += shares[rows, places, None] * (inner @ down[expert].T + biases[1][expert].astype(F64))
    return result


@pytest.mark.parametrize(
    ("experts", "bits", "block", "zeros", "dtype", "tokens"),
    [
        (37, 4, 32, None, F16, [1, 3, 40] + [700, 3000] * ON_GPU),
        (5, 0, 0, None, bfloat16, [1, 150]),
        (4, 8, 0, None, F16, [90]),
        (12, 4, 64, "packed", F32, [1, 30]),
    ],
)
def test_experts(random, experts, bits, block, zeros, dtype, tokens):
    hidden, inner, chosen, constants, weights = 192, 128, 3, {}, []
    for name, shape in [("up", (experts, 2 * inner, hidden)), ("down", (experts, hidden, inner))]:
        if bits:
            parts, weight = quantized(random, name, shape, bits, block or shape[2], zeros, dtype)
            constants |= parts | {name: parts[name].reshape(*shape[:2], -1)}
        else:
            weight = constants[name] = normal(random, *shape, dtype=dtype, scale=0.5 / shape[2] ** 0.5)
        constants[f"{name}_b"] = normal(random, *shape[:2], dtype=dtype, scale=0.3)
        weights.append(weight.astype(F64))
    attributes = {
        "k": chosen,
        "activation_type": "swiglu",
        "swiglu_fusion": 1,
        "normalize_routing_weights": 1,
    }
    attributes |= {"swiglu_limit": 0.8, "activation_alpha": 1.7, "activation_beta": 1.0}
    inputs = "x r up up_b down down_b"
    if bits:
        inputs = "x r up up_s up_b down down_s down_b" + " _ _ _ up_z down_z" * bool(zeros)
        attributes |= {"expert_weight_bits": bits, "weights_prepacked": 0, "block_size": block}
    nodes = [node("QMoE" if bits else "MoE", inputs, "y", domain=MICROSOFT, **attributes)]
    # Logits tie, one expert is crowded, and the last is seldom chosen.
    leaning = np.array([0, 3, *[0] * (experts - 3), -3])
    feeds = [
        {
            "x": normal(random, n, hidden, dtype=dtype),
            "r": (random.integers(-9, 9, (n, experts)) / 4 + leaning).astype(dtype),
        }
        for n in tokens
    ]
    biases = constants["up_b"], constants["down_b"]
    check(nodes, feeds, constants, lambda feed: mixture(feed, chosen, *weights, biases))
