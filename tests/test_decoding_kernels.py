"""The kernels of a decoder's step, at sizes around their tiles' edges, beside plain formulas."""

import re

import harness
import numpy as np
import onnxruntime as ort
import pytest
from harness import F16, F32, F64, I32, MICROSOFT, node, normal
from ml_dtypes import bfloat16
from ops.test_packed import pack
from stand_in import StandIn
from test_binding import ON_DEVICE, run_bound

TOLERANCES = {F16: 4e-3, bfloat16: 3e-2, F32: 2e-5}


def check(nodes, feeds, outputs, constants, expected, dtype):
    ours = harness.session(harness.model(nodes, feeds, outputs, constants))
    for feed in feeds:
        first, *replays = (harness.run_any(ours, feed) for _ in range(3 if harness.ON_GPU else 1))
        for actual, wanted in zip(first, expected(feed), strict=True):
            harness.assert_close(actual, wanted.astype(dtype), TOLERANCES[dtype])
        assert all(again[0].tobytes() == first[0].tobytes() for again in replays)


# ---- Products


def product(random, constants, x, y, n, k, dtype, bits=4, block=32, zeros=None):
    """A node that multiplies `x`, and its weight as float64 [k, n]. 16 bits are not quantized."""
    if bits == 16:
        constants[f"{y}_w"] = normal(random, k, n, dtype=dtype, scale=k**-0.5)
        return node("MatMul", f"{x} {y}_w", y), constants[f"{y}_w"].astype(F64)
    blocks = -(-k // block)
    fields = random.integers(0, 2**bits, (n, blocks * block))
    scales = normal(random, n, blocks, dtype=dtype, scale=2 * k**-0.5 / 2**bits)
    points = random.integers(0, 2**bits, (n, blocks)) if zeros else np.full((n, blocks), 2 ** (bits - 1))
    constants |= {f"{y}_w": pack(fields, bits).reshape(n, blocks, -1), f"{y}_s": scales}
    if zeros == "float":
        points = (points + 0.5).astype(dtype)
    if zeros:
        constants[f"{y}_z"] = points if zeros == "float" else pack(points, bits)
    weight = (fields - points.astype(F64).repeat(block, 1)) * scales.astype(F64).repeat(block, 1)
    names = f"{x} {y}_w {y}_s" + f" {y}_z" * bool(zeros)
    sizes = {"K": k, "N": n, "bits": bits, "block_size": block}
    return node("MatMulNBits", names, y, domain=MICROSOFT, **sizes), weight[:, :k].T


@pytest.mark.parametrize(
    ("dtype", "bits", "block", "zeros", "rows", "n", "k"),
    [
        (F16, 4, 32, None, (1, 3), 33, 896),
        (F16, 4, 32, "packed", (9, 16), 40, 8200),
        (F16, 4, 16, "packed", (1,), 2200, 90),
        (F16, 4, 64, "packed", (1,), 2200, 570),
        (bfloat16, 4, 32, "float", (1,), 23, 5501),
        (F32, 4, 32, None, (1,), 23, 10700),
        (F16, 4, 256, None, (1, 5), 4400, 3000),
        (F16, 4, 128, "float", (5, 8), 17, 1100),
        (F16, 8, 64, "packed", (2,), 31, 330),
        (F16, 2, 16, "packed", (2,), 31, 704),
        (F16, 2, 256, None, (1,), 16, 600),
        (F16, 16, 0, None, (1, 13), 1001, 264),
        (bfloat16, 4, 32, "packed", (4,), 18, 1056),
        (bfloat16, 8, 16, "packed", (1,), 18, 48),
        (bfloat16, 16, 0, None, (7,), 24, 9032),
        (F32, 4, 32, None, (1, 16), 50, 2400),
        (F32, 2, 32, "float", (3,), 7, 317),
        (F32, 8, 32, None, (6,), 35, 96),
    ],
)
def test_a_few_rows_times_a_weight(dtype, bits, block, zeros, rows, n, k):
    random = harness.seeded("product")
    constants = {"bias": normal(random, n, dtype=dtype)}
    layer, weight = product(random, constants, "x", "p", n, k, dtype, bits, block, zeros)
    feeds = [{"x": normal(random, m, k, dtype=dtype)} for m in rows]

    def expected(feed):
        return [feed["x"].astype(F64) @ weight + constants["bias"].astype(F64)]

    check([layer, node("Add", "p bias", "y")], feeds, "y", constants, expected, dtype)


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 3e30, 0])
def test_an_extreme_activation(value):
    random, constants = harness.seeded("extreme"), {}
    layer, weight = product(random, constants, "x", "y", 40, 288, F32)
    x = normal(random, 1, 288) * bool(value)
    x[0, 77] = value
    (actual,) = harness.session(harness.model([layer], [{"x": x}], "y", constants)).run(None, {"x": x})
    counts = weight[77] != 0
    harness.assert_close(actual[:, counts], (value * weight[77:78, counts]).astype(F32))


def test_results_that_are_kept_stay_as_they_were():
    """A GPU writes to the caller's memory itself while that recurs, and stops when it does not."""
    random, constants = harness.seeded("kept"), {}
    layer, weight = product(random, constants, "x", "y", 40, 288, F32)
    feeds = [{"x": normal(random, 1, 288)} for _ in range(30)]
    ours, kept = harness.session(harness.model([layer], feeds, "y", constants)), {}
    for i, feed in enumerate(feeds):
        kept[i] = ours.run(None, feed)[0]
        for run, y in kept.items():
            harness.assert_close(y, (feeds[run]["x"] @ weight).astype(F32))
        del y
        if i % 10 < 7:
            del kept[i]


def rms_norm(x, gain):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain.astype(F64)


def feed_forward(dtype, bits, width, inner, is_joined):
    """The nodes, their constants, and what they make of x."""
    random = harness.seeded("feed forward")
    constants = {"gain": normal(random, width, dtype=dtype)}
    nodes = [node("SimplifiedLayerNormalization", "x gain", "normed", epsilon=1e-5)]
    if is_joined:
        both, weight = product(random, constants, "normed", "both", 2 * inner, width, dtype, bits)
        nodes += [both, node("Split", "both", "gate up", axis=-1, num_outputs=2)]
        weights = np.split(weight, 2, 1)
    else:
        layers = [product(random, constants, "normed", y, inner, width, dtype, bits) for y in ("gate", "up")]
        nodes += [layer for layer, _ in layers]
        weights = [weight for _, weight in layers]
    down, last = product(random, constants, "gated", "down", width, inner, dtype, bits)
    nodes += [node("Sigmoid", "gate", "s"), node("Mul", "gate s", "t"), node("Mul", "t up", "gated")]
    nodes += [down, node("Add", "x down", "y")]

    def expected(feed):
        x = feed["x"].astype(F64)
        gate, up = (rms_norm(x, constants["gain"]) @ weight for weight in weights)
        return [x + (gate / (1 + np.exp(-gate)) * up) @ last]

    return nodes, constants, expected


@pytest.mark.parametrize(
    ("dtype", "bits", "width", "inner", "is_joined", "rows"),
    [
        (F16, 4, 288, 100, False, (1, 11)),
        (F16, 4, 7200, 64, True, (1, 16)),
        (bfloat16, 16, 264, 256, False, (2,)),
        (F32, 4, 96, 1100, False, (1,)),
    ],
)
def test_a_gated_layer_with_its_norm_and_residual(dtype, bits, width, inner, is_joined, rows):
    nodes, constants, expected = feed_forward(dtype, bits, width, inner, is_joined)
    random = harness.seeded("rows")
    feeds = [{"x": normal(random, 1, m, width, dtype=dtype, scale=s)} for m in rows for s in (1, 1e4)]
    check(nodes, feeds, "y", constants, expected, dtype)


# ---- Attention


def rotate(x, positions, constants):
    cos, sin = (constants[name].astype(F64)[positions][:, None] for name in ("cos", "sin"))
    a, b, rest = np.split(x, [cos.shape[-1], 2 * cos.shape[-1]], -1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1)


def attend(feed, constants, heads, key_heads, local_window_size=2**30, softcap=0):
    keys, values = feed["keys"].astype(F64), feed["values"].astype(F64)
    (batch, count, _), size, results = feed["x"].shape, keys.shape[-1], []
    for i, x in enumerate(feed["x"].astype(F64).reshape(batch, count, -1, size)):
        length = feed["last"][i] + 1
        own, seen = np.arange(length - count, length), np.arange(length)
        query, key, value = np.split(x, [heads, heads + key_heads], 1)
        if "query_gain" in constants:
            query, key = rms_norm(query, constants["query_gain"]), rms_norm(key, constants["key_gain"])
        keys[i][:, own], values[i][:, own] = rotate(key, own, constants).swapaxes(0, 1), value.swapaxes(0, 1)
        key, value = (cache[i, :, :length].repeat(heads // key_heads, 0) for cache in (keys, values))
        scores = rotate(query, own, constants).swapaxes(0, 1) @ key.swapaxes(1, 2) / size**0.5
        scores = softcap * np.tanh(scores / softcap) if softcap else scores
        weights = np.exp(scores) * ((seen <= own[:, None]) & (seen > own[:, None] - local_window_size))
        sinks = np.exp(constants["sinks"].astype(F64))[:, None, None] if "sinks" in constants else 0
        results.append((weights / (weights.sum(-1, keepdims=True) + sinks) @ value).swapaxes(0, 1))
    return [np.reshape(results, (batch, count, -1)), keys, values]


def attention(dtype, heads, key_heads, size, room, extras="", **attributes):
    """The node, its constants, and a function that draws a feed for some lengths."""
    random = harness.seeded("attention")
    angles = random.uniform(0, 6, (room, size // 4 if "partial" in extras else size // 2))
    constants = {"cos": np.cos(angles).astype(dtype), "sin": np.sin(angles).astype(dtype)}
    if "sinks" in extras:
        constants["sinks"] = normal(random, heads, dtype=dtype, scale=3)
    if "norms" in extras:
        constants |= {name: normal(random, size, dtype=dtype) for name in ("query_gain", "key_gain")}
    names = "x _ _ keys values last total cos sin _ _ " + ("sinks" if "sinks" in extras else "_")
    names += " _ _ query_gain key_gain" * ("norms" in extras)
    attributes |= {"num_heads": heads, "kv_num_heads": key_heads, "do_rotary": 1, "qk_norm_epsilon": 1e-5}

    def draw(count, lengths):
        feed = {"x": normal(random, len(lengths), count, (heads + 2 * key_heads) * size, dtype=dtype)}
        for name in ("keys", "values"):
            feed[name] = normal(random, len(lengths), key_heads, room, size, dtype=dtype)
            for cache, length in zip(feed[name], lengths, strict=True):
                cache[:, length - count :] = np.nan
        return feed | {"last": np.array(lengths, I32) - 1, "total": np.array([max(lengths)], I32)}

    layer = node("GroupQueryAttention", names, "y new_keys new_values", domain=MICROSOFT, **attributes)
    return layer, constants, draw


@pytest.mark.parametrize(
    ("dtype", "heads", "key_heads", "size", "extras", "attributes", "steps"),
    [
        (F16, 14, 2, 64, "", {}, [(1, [n]) for n in (2, 16, 17, 18, 129, 1025, 1026, 2049, 2300)]),
        (F16, 4, 1, 128, "norms", {}, [(1, [1, 40, 700]), (1, [3, 500] * 9), (1, [9, 300] * 17)]),
        (F16, 6, 2, 32, "sinks partial", {"local_window_size": 37, "softcap": 2.0}, [(16, [16, 53, 200])]),
        (F16, 20, 1, 256, "sinks", {}, [(1, [2100])]),
        (bfloat16, 3, 3, 80, "norms", {"local_window_size": 3}, [(5, [6, 77]), (2, [33, 2])]),
        (F32, 9, 3, 64, "", {}, [(1, [35]), (3, [300]), (1, [2, 290, 17, 4, 33, 64] * 4)]),
    ],
)
def test_a_few_queries_attend_to_a_cache(dtype, heads, key_heads, size, extras, attributes, steps):
    room = max(max(lengths) for _, lengths in steps)
    layer, constants, draw = attention(dtype, heads, key_heads, size, room, extras, **attributes)

    def expected(feed):
        return attend(feed, constants, heads, key_heads, **attributes)

    check([layer], [draw(*step) for step in steps], "y new_keys new_values", constants, expected, dtype)


@pytest.mark.parametrize("last", [-2, -1, 30, 40, 2**31 - 1])
def test_a_length_out_of_range_is_an_error(last):
    layer, constants, draw = attention(F16, 2, 1, 16, 40)
    good = draw(1, [5, 30])
    ours = harness.session(harness.model([layer], [good], "y new_keys new_values", constants))
    with pytest.raises(Exception, match=r"GroupQueryAttention.*seqlens_k"):
        ours.run(None, good | {"last": np.array([4, last], I32)})
    harness.assert_close(ours.run(None, good)[0], attend(good, constants, 2, 1)[0].astype(F16))


def bad_lengths_on_the_device():
    layer, constants, draw = attention(F16, 2, 1, 16, 600)
    feed = draw(1, [5, 600])
    ours = harness.session(harness.model([layer], [feed], "y new_keys new_values", constants))
    values = {name: ort.OrtValue.ortvalue_from_numpy(x, *ON_DEVICE) for name, x in feed.items()}
    caches = {"new_keys": "keys", "new_values": "values"}
    values["last"].update_inplace(np.array([4, 600], I32))
    with pytest.raises(Exception, match="seqlens_k"):
        run_bound(ours, values, caches)
    np.testing.assert_array_equal(values["keys"].numpy(), feed["keys"])
    values["last"].update_inplace(feed["last"])
    run_bound(ours, values, caches)
    harness.assert_close(values["keys"].numpy(), attend(feed, constants, 2, 1)[1].astype(F16))


@pytest.mark.gpu
def test_a_bad_length_leaves_a_cache_on_the_device_as_it_was():
    code = "from test_decoding_kernels import *\nbad_lengths_on_the_device()"
    result = harness.run_python(code, ONNXRUNTIME_EP_MLX_DEVICE_TENSORS=1)
    assert result.returncode == 0, result.stderr


# ---- A whole layer


def print_layer(rows):
    layer, constants, draw = attention(F16, 2, 1, 32, 64, "norms")
    nodes, more, _ = feed_forward(F16, 4, 64, 64, False)
    random, constants = harness.seeded("layer"), constants | more
    layer.input[0], layer.output[0] = "qkv", "heads"
    first = [node("SimplifiedLayerNormalization", "input gain", "n")]
    first += [product(random, constants, "n", "qkv", 128, 64, F16)[0], layer]
    first += [product(random, constants, "heads", "out", 64, 64, F16)[0], node("Add", "input out", "x")]
    feed = draw(rows, [40]) | {"input": normal(random, 1, rows, 64, dtype=F16)}
    del feed["x"]
    print(harness.lowered(harness.model(first + nodes, [feed], "y new_keys new_values", constants), feed))


@pytest.mark.parametrize(("architecture", "rows", "kernel"), [(90, 1, "thin_row"), (80, 3, "thin_linear")])
def test_a_layer_takes_five_kernels(tmp_path, architecture, rows, kernel):
    """The maps are the rotary factors and lengths, which all layers share, and the caches' copies."""
    code = f"from test_decoding_kernels import *\nprint_layer({rows})"
    text = StandIn(tmp_path).run(code, STAND_IN_ARCHITECTURE=architecture)
    steps = [step for step in re.findall(r"^step (\w+)", text, re.MULTILINE) if step != "map"]
    assert steps == [kernel, "attend_few", kernel, kernel, kernel]
