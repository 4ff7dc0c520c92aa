"""Quantized, sliding and paged caches."""

import harness
import numpy as np
import pytest
from harness import F16, F32, F64, I32, MICROSOFT, check, node, normal
from ml_dtypes import float8_e4m3fn

HEADS = {"domain": MICROSOFT, "num_heads": 4, "kv_num_heads": 2}


def step(random, new, lengths, caches):
    rows = {
        name: normal(random, len(lengths), new, width) for name, width in (("q", 64), ("k", 32), ("v", 32))
    }
    sizes = {"last": np.array(lengths, I32) - 1, "total": np.array(max(lengths), I32)}
    return {**rows, **dict(zip(("pk", "pv"), caches, strict=True)), **sizes}


def follow(random, nodes, constants, cache, news, tolerance=None, filled=lambda total: total, bias=False):
    """Both providers take each step from the caches that the CPU provider has made."""
    feeds = [
        step(random, new, [total], [cache] * 2) for new, total in zip(news, np.cumsum(news), strict=True)
    ]
    for feed in feeds * bias:
        feed["bias"] = normal(random, 1, 4, feed["q"].shape[1], feed["total"])
    proto = harness.model(nodes, feeds, "y nk nv", constants)
    ours, theirs, wanted = harness.session(proto), harness.reference(proto), [None, cache, cache]
    for feed in feeds:
        feed |= {"pk": wanted[1], "pv": wanted[2]}
        actual, wanted, rows = ours.run(None, feed), theirs.run(None, feed), filled(feed["total"])
        harness.assert_close(actual[0], wanted[0], tolerance)
        for i in (1, 2):
            harness.assert_close(actual[i][:, :, :rows], wanted[i][:, :, :rows])


@pytest.mark.parametrize(("bits", "kind"), [(8, "PER_TENSOR"), (4, "PER_CHANNEL")])
def test_quantized_cache(random, bits, kind):
    shape = (1,) if kind == "PER_TENSOR" else (1, 2, 1, 16)
    constants = {name: (random.uniform(3, 6, shape) / 2**bits).astype(F32) for name in ("ks", "vs")}
    attributes = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits, **HEADS}
    nodes = [node("GroupQueryAttention", "q k v pk pv last total _ _ _ _ _ ks vs", "y nk nv", **attributes)]
    follow(
        random,
        nodes,
        constants,
        np.zeros((1, 2, 9, 2 * bits), np.int8 if bits == 8 else np.uint8),
        [4, 1, 3],
        0.03,
    )


@pytest.mark.parametrize("capacity", [4, 6])
def test_sliding_cache(random, capacity):
    def filled(total):
        return total - max(total - 4, 0) // (capacity - 3) * (capacity - 3)

    attributes = {"sliding_window_cache": 1, "local_window_size": 4, "do_rotary": 1, **HEADS}
    nodes = [node("GroupQueryAttention", "q k v pk pv last total cos sin _ bias", "y nk nv", **attributes)]
    constants = {"cos": normal(random, 30, 8), "sin": normal(random, 30, 8)}
    cache = np.zeros((1, 2, capacity, 16), F32)
    follow(random, nodes, constants, cache, [7, 1, 1, 1, 2, 9, 1], filled=filled, bias=True)


@pytest.mark.parametrize("stage", [1, 2])
def test_scores_as_an_output(random, stage):
    feeds = [
        step(random, new, [held + new], normal(random, 2, 1, 2, held, 16)) for new, held in ((3, 0), (2, 3))
    ]
    attributes = {"qk_output": stage, "softcap": 2.0, "local_window_size": 3, **HEADS}
    check(
        [node("GroupQueryAttention", "q k v pk pv last total", "y nk nv qk", **attributes)],
        feeds,
        "y nk nv qk",
    )


def paged_feed(random, counts, past, latent=False, dtype=F16):
    """Unused rows hold NaN, and unused entries of the table -1."""
    feed = {
        name: normal(random, sum(counts), width, dtype=F16)
        for name, width in (("q", 64), ("k", 32), ("v", 32))
    }
    table = random.permutation(20)[: 4 * len(counts)].reshape(-1, 4).astype(I32)
    table[np.arange(4) * 8 >= np.add(counts, past)[:, None]] = -1
    for name in ("kc", "vc"):
        feed[name] = np.full((20, 8, 2, 16), np.nan, dtype)
        for row, length in zip(table, past, strict=True):
            feed[name][row[np.arange(length) // 8], np.arange(length) % 8] = normal(random, length, 2, 16)
    if latent:
        feed = {"q": feed["q"], "k": feed["k"][:, :16].copy(), "kc": feed["kc"][:, :, :1].copy()}
    return {**feed, "bounds": np.cumsum([0, *counts], dtype=I32), "past": np.array(past, I32), "table": table}


def paged_oracle(feed, angles, window=99, causal=True, offset=0, value_size=16, scale=1):
    def heads(name, token, position=None):
        x = feed[name][token].astype(F64).reshape(-1, 16)
        if position is not None:
            turned = (x[:, offset : offset + 4] + 1j * x[:, offset + 4 : offset + 8]) * np.exp(
                1j * angles[position]
            )
            x[:, offset : offset + 8] = np.hstack([turned.real, turned.imag])
        return x

    caches, y = [feed[name].copy() for name in ("kc", "vc") if name in feed], []
    for b, past in enumerate(feed["past"]):
        tokens = range(*feed["bounds"][b : b + 2])
        positions = np.arange(past + len(tokens))
        places = feed["table"][b, positions // 8], positions % 8
        for p, token in enumerate(tokens, past):
            for cache, name in zip(caches, "kv", strict=False):
                cache[places[0][p], places[1][p]] = heads(name, token, p if name == "k" else None) / scale
        keys, values = (
            scale * c[places].astype(F64).repeat(4 // c.shape[2], 1) for c in (caches[0], caches[-1])
        )
        for p, token in enumerate(tokens, past):
            weights = np.exp(np.einsum("hd,khd->hk", heads("q", token, p), keys) / 4)
            weights *= (positions > p - window) & ((positions <= p) | (not causal))
            y.append(
                np.einsum(
                    "hk,khd->hd", weights / weights.sum(1, keepdims=True), values[..., :value_size]
                ).ravel()
            )
    return [np.array(y, F16), *caches]


def paged_session(random, feeds, extra="", constants=None, **attributes):
    angles = random.uniform(0, 6, (32, 4))
    latent = "vc" not in feeds[0]
    inputs = f"{'q k _ kc _' if latent else 'q k v kc vc'} bounds past table cos sin {extra}"
    outputs = "y nk" if latent else "y nk nv"
    nodes = [node("PagedAttention", inputs, outputs, do_rotary=1, scale=0.25, **HEADS | attributes)]
    tables = {"cos": np.cos(angles).astype(F16), "sin": np.sin(angles).astype(F16)}
    return harness.session(harness.model(nodes, feeds, outputs, tables | (constants or {}))), angles


@pytest.mark.parametrize(
    ("attributes", "meaning"),
    [
        ({}, {}),
        ({"local_window_size": 5, "is_causal": 0}, {"window": 5, "causal": False}),
        (
            {"kv_cache_layout": "LATENT", "kv_num_heads": 1, "v_head_size": 8, "rotary_offset": 8},
            {"offset": 8, "value_size": 8},
        ),
    ],
)
def test_paged_attention(random, attributes, meaning):
    steps = [([17, 1, 0, 2], [3, 8, 5, 30]), ([1, 1, 1], [7, 0, 20]), ([9], [0])]
    feeds = [paged_feed(random, *each, latent="offset" in meaning) for each in steps]
    ours, angles = paged_session(random, feeds, **attributes)
    for feed in feeds:
        for pair in zip(ours.run(None, feed), paged_oracle(feed, angles, **meaning), strict=True):
            harness.assert_close(*pair)


def test_paged_float8_cache(random):
    feed = paged_feed(random, [3, 1], [2, 9], dtype=float8_e4m3fn)
    kinds = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR"}
    ours, angles = paged_session(random, [feed], "_ _ _ _ s s", {"s": np.array([0.5], F32)}, **kinds)
    (y, _, values), wanted = harness.run_any(ours, feed), paged_oracle(feed, angles, scale=0.5)
    harness.assert_close(y, wanted[0], 0.05)
    assert values.tobytes() == wanted[2].tobytes()


def test_slots_override_the_table(random):
    feed = {**paged_feed(random, [3], [2]), "slots": np.array([-1, 0, 77], I32)}
    ours, _ = paged_session(random, [feed], "slots")
    wanted = feed["vc"].copy()
    np.testing.assert_array_equal(ours.run(None, {**feed, "slots": np.full(3, -1, I32)})[2], wanted)
    wanted.reshape(160, 32)[[0, 77]] = feed["v"][1:]
    np.testing.assert_array_equal(ours.run(None, feed)[2], wanted)
    with pytest.raises(Exception, match="slot_mapping names a row"):
        ours.run(None, {**feed, "slots": np.array([1, 160, 2], I32)})


def test_bad_pages_are_errors_and_write_nothing(random):
    feed = paged_feed(random, [3, 1], [2, 9])
    ours, _ = paged_session(random, [feed])
    faults = [
        ("table", [[20, 0, 0, 0], [1, 2, 0, 0]], "block that is not in the cache"),
        ("table", [[0, 0, 0, 0], [1, -1, 0, 0]], "block that is not in the cache"),
        ("past", [-1, 0], "past_seqlens"),
        ("past", [30, 0], "longer than its row|position"),
        ("bounds", [0, 5, 4], "do not rise"),
    ]
    for name, values, message in faults:
        given, binding = {**feed, name: np.array(values, I32), "vc": feed["vc"].copy()}, ours.io_binding()
        for each in given.items():
            binding.bind_cpu_input(*each)
        binding.bind_output("nv", "cpu", 0, F16, given["vc"].shape, given["vc"].ctypes.data)
        with pytest.raises(Exception, match=f"PagedAttention.*({message})"):
            ours.run_with_iobinding(binding)
        np.testing.assert_array_equal(given["vc"], feed["vc"])
