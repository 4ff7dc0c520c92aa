"""Attention in its standard and contrib forms, and rotary embeddings."""

import harness
import numpy as np
import pytest
from harness import F16, F32, I32, check, ms, node, normal

HEADS, SIZE = 2, 8
WIDTH = HEADS * SIZE


def check_against(nodes, feeds, outputs, oracle, translate, constants=None):
    """For forms that the CPU provider lacks: it runs `oracle`, whose feeds `translate` makes."""
    proto = harness.model(oracle, [translate(feed) for feed in feeds], outputs)
    theirs = harness.reference(proto)
    check(nodes, feeds, outputs, constants, expected=lambda feed: theirs.run(None, translate(feed)))


def tables(random, positions, pairs):
    return {"cos": normal(random, positions, pairs), "sin": normal(random, positions, pairs)}


@pytest.mark.parametrize(
    ("dtype", "mask", "attributes"),
    [
        (F32, bool, {"is_causal": 1}),
        (F16, F16, {"scale": 0.2}),
        (F32, F32, {"softcap": 2.0, "is_causal": 1}),
    ],
)
def test_standard_attention_with_past(random, dtype, mask, attributes):
    def feed(batch, new, past):
        shapes = {
            "q": (4, new, 8),
            "k": (2, new, 8),
            "v": (2, new, 12),
            "pk": (2, past, 8),
            "pv": (2, past, 12),
        }
        bias = normal(random, batch, 1, new, past + new)
        arrays = {name: normal(random, batch, *shape, dtype=dtype) for name, shape in shapes.items()}
        return {**arrays, "mask": bias > 0 if mask is bool else bias.astype(mask)}

    nodes = [node("Attention", "q k v mask pk pv", "y nk nv", **attributes)]
    check(nodes, [feed(2, 5, 0), feed(2, 1, 5), feed(3, 4, 19)], "y nk nv", opset=23)


def padding_mask(random, form, batch, new, total):
    ends = random.integers(2, total + 1, batch).astype(I32)
    if form in {"ends", "spans"}:
        return ends if form == "ends" else np.concatenate([ends, np.ones(batch, I32)])
    mask = random.integers(0, 2, (batch, total) if form == "keys" else (batch, new, total)).astype(I32)
    mask[..., 0] = 1
    return mask


def projection(random, width=3 * WIDTH):
    return {"w": normal(random, 12, width, scale=0.3), "b": normal(random, width)}


@pytest.mark.parametrize("form", ["ends", "spans", "keys", "pairs"])
def test_projected_attention(random, form):
    nodes = [ms("Attention", "x w b mask _ bias", num_heads=HEADS, qkv_hidden_sizes=[WIDTH, WIDTH, 8])]
    feeds = [
        {
            "x": normal(random, b, n, 12),
            "mask": padding_mask(random, form, b, n, n),
            "bias": normal(random, 1, 2, n, n),
        }
        for b, n in ((2, 5), (3, 18))
    ]
    check(nodes, feeds, "y", projection(random, 2 * WIDTH + 8))


@pytest.mark.parametrize("quantized", [False, True])
def test_projected_attention_with_past(random, quantized):
    feeds = [
        {
            "x": random.integers(0, 256, (2, n, 12), np.uint8) if quantized else normal(random, 2, n, 12),
            "mask": padding_mask(random, "keys", 2, n, n + past),
            "past": normal(random, 2, 2, HEADS, past, SIZE),
        }
        for n, past in ((4, 0), (1, 4), (3, 5))
    ]
    constants = projection(random)
    op, inputs = "Attention", "x w b mask past"
    if quantized:
        op, inputs = "QAttention", "x w b xs ws mask zero zero past"
        constants |= {"w": random.integers(0, 256, (12, 3 * WIDTH), np.uint8), "zero": np.uint8(128)}
        constants |= {"xs": F32(0.01), "ws": F32(0.005)}
    check([ms(op, inputs, "y present", num_heads=HEADS, unidirectional=1)], feeds, "y present", constants)


def test_rotary_attention_on_a_shared_cache(random):
    constants = projection(random)
    feeds = [
        {"x": normal(random, 2, n, 12), "past": normal(random, 2, 2, HEADS, 9, SIZE), "length": I32(past)}
        for n, past in ((3, 0), (1, 3), (2, 7))
    ]

    def expected(feed):
        past, new = int(feed["length"]), feed["x"].shape[1]
        qkv = (
            (feed["x"] @ constants["w"] + constants["b"])
            .reshape(2, new, 3, HEADS, SIZE)
            .transpose(2, 0, 3, 1, 4)
        )
        turns = np.exp(1j * np.outer(past + np.arange(new), 10000 ** -(np.arange(4) / 4)))
        turned = (qkv[:2, ..., :4] + 1j * qkv[:2, ..., 4:]) * turns
        qkv[:2] = np.concatenate([turned.real, turned.imag], -1)
        present = feed["past"].copy()
        present[:, :, :, past : past + new] = qkv[1:]
        weights = np.exp(qkv[0] @ present[0].swapaxes(2, 3) / SIZE**0.5) * np.tri(new, 9, past)
        y = weights / weights.sum(-1, keepdims=True) @ present[1]
        return [y.swapaxes(1, 2).reshape(2, new, WIDTH).astype(F32), present]

    attributes = {"num_heads": HEADS, "unidirectional": 1, "do_rotary": 1, "past_present_share_buffer": 1}
    nodes = [ms("Attention", "x w b _ past _ length", "y present", **attributes)]
    check(nodes, feeds, "y present", constants, expected=expected)


@pytest.mark.parametrize(("form", "causal"), [("ends", 0), ("keys", 1), ("pairs", 0)])
def test_multi_head_attention(random, form, causal):
    def feed(batch, new, past):
        return {
            **{name: normal(random, batch, new, WIDTH) for name in "qkv"},
            **{name: normal(random, batch, HEADS, past, SIZE) for name in ("pk", "pv")},
            "mask": padding_mask(random, form, batch, new, past + new),
            "bias": normal(random, batch, 1, new, past + new),
        }

    nodes = [
        ms("MultiHeadAttention", "q k v b mask bias pk pv", "y nk nv", num_heads=HEADS, unidirectional=causal)
    ]
    check(nodes, [feed(2, 5, 0), feed(2, 1, 5), feed(3, 4, 17)], "y nk nv", {"b": normal(random, 3 * WIDTH)})


def test_cross_attention_on_cached_heads_gives_its_scores(random):
    feeds = [
        {"q": normal(random, 2, n, WIDTH), **{name: normal(random, 2, HEADS, 7, SIZE) for name in "kv"}}
        for n in (1, 3)
    ]
    nodes = [ms("MultiHeadAttention", "q k v b", "y _ _ scores", num_heads=HEADS, scale=0.3)]
    proto = harness.model(nodes, feeds, "y", {"b": normal(random, 3 * WIDTH)})
    proto.graph.output.append(harness.tensor("scores", F32))
    harness.compare(proto, feeds)


def test_beams_read_each_others_cache(random):
    feeds = [
        {
            **{name: normal(random, 4, 1, WIDTH) for name in "qkv"},
            **{name: normal(random, 4, HEADS, 6, SIZE) for name in ("pk", "pv")},
            "length": np.array([past], I32),
            "beams": random.integers(0, 2, (2, 2, 6)).astype(I32),
        }
        for past in (2, 5)
    ]

    def reordered(feed):
        past = feed["length"][0]
        entries = (feed["beams"] + np.array([0, 2])[:, None, None]).reshape(4, 1, 6, 1)
        caches = {name: np.take_along_axis(feed[name], entries, 0)[:, :, :past] for name in ("pk", "pv")}
        return {**{name: feed[name] for name in "qkv"}, **caches}

    nodes = [ms("MultiHeadAttention", "q k v _ _ _ pk pv length beams", "y nk nv", num_heads=HEADS)]
    oracle = [ms("MultiHeadAttention", "q k v _ _ _ pk pv", "y nk nv", num_heads=HEADS)]
    check_against(nodes, feeds, "y", oracle, reordered)


@pytest.mark.parametrize("names", ["qkv", "kv"])
def test_heads_packed_in_one_tensor(random, names):
    feeds = [
        {"x": normal(random, 2, n, HEADS, len(names), SIZE), "q": normal(random, 2, 3, WIDTH)} for n in (4, 6)
    ]

    def separate(feed):
        return {"q": feed["q"]} | {
            name: feed["x"][:, :, :, i].reshape(2, -1, WIDTH) for i, name in enumerate(names)
        }

    nodes = [ms("MultiHeadAttention", "x" if names == "qkv" else "q x", num_heads=HEADS)]
    check_against(nodes, feeds, "y", [ms("MultiHeadAttention", "q k v", num_heads=HEADS)], separate)


@pytest.mark.parametrize("projects", [False, True])
def test_packed_sequences_match_padded_ones(random, projects):
    constants = projection(random) if projects else {"b": normal(random, 3 * WIDTH)}
    packed, padded = (
        ("PackedAttention", "Attention") if projects else ("PackedMultiHeadAttention", "MultiHeadAttention")
    )
    nodes = [
        ms("RemovePadding", "x lengths", "t offsets bounds longest"),
        ms(packed, ("t w b" if projects else "t t t b") + " offsets bounds", "packed", num_heads=HEADS),
        ms("RestorePadding", "packed offsets"),
    ]
    feeds = [
        {"x": normal(random, 3, 5, 12 if projects else WIDTH), "lengths": np.array(lengths, I32)}
        for lengths in ([2, 5, 1], [0, 3, 4])
    ]
    oracle = [ms(padded, "x w b lengths" if projects else "x x x b lengths", num_heads=HEADS)]
    theirs = harness.reference(harness.model(oracle, feeds, "y", constants))

    def expected(feed):
        return [theirs.run(None, feed)[0] * (np.arange(5) < feed["lengths"][:, None])[..., None]]

    check(nodes, feeds, "y", constants, expected=expected)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embeddings(random, interleaved):
    partial = {"interleaved": interleaved, "num_heads": HEADS, "rotary_embedding_dim": 4}
    nodes = [
        ms("RotaryEmbedding", "x positions cos sin", "whole", interleaved=interleaved, scale=2.0),
        ms("RotaryEmbedding", "heads first half half", "offset", **partial),
        ms(
            "MRotaryEmbedding",
            "x streams cos sin",
            "multimodal",
            num_heads=HEADS,
            mrope_section=[2, 1, 1],
            mrope_layout=interleaved,
            scale=1.5,
        ),
    ]
    feeds = [
        {
            **{
                "x": normal(random, 2, n, WIDTH),
                "heads": normal(random, 2, HEADS, n, SIZE),
                "first": harness.ints(n),
            },
            **{"positions": random.integers(0, 20, (2, n)), "streams": random.integers(0, 20, (3, 2, n))},
        }
        for n in (1, 6)
    ]
    check(nodes, feeds, "whole offset multimodal", {**tables(random, 20, 4), "half": normal(random, 20, 2)})


def decoder_feed(random, new, capacity, lengths, packed=False):
    batch = len(lengths)
    widths = {"q": 128} if packed else {"q": 64, "k": 32, "v": 32}
    is_past = (np.arange(capacity) < np.array(lengths)[:, None] - new)[:, None, :, None]
    return {
        **{name: normal(random, batch, new, width) for name, width in widths.items()},
        **{name: normal(random, batch, 2, capacity, 16) * is_past for name in ("pk", "pv")},
        **{"last": np.array(lengths, I32) - 1, "total": I32(max(lengths))},
    }


def decoder(inputs="", packed=False, **attributes):
    inputs = f"{'q _ _' if packed else 'q k v'} pk pv last total {inputs}"
    return ms("GroupQueryAttention", inputs, "y nk nv", num_heads=4, kv_num_heads=2, **attributes)


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ("cos sin", {"do_rotary": 1, "rotary_interleaved": 1, "packed": True}),
        ("cos sin positions", {"do_rotary": 1, "local_window_size": 3}),
        ("_ _ _ bias", {"softcap": 1.5, "scale": 0.4}),
        ("_ _ _ _ sinks", {"local_window_size": 4}),
        ("", {"smooth_softmax": 1}),
        ("", {"causal": 0}),
    ],
)
def test_group_query_attention(random, inputs, attributes):
    """Growing caches and ones with room to spare, in turn."""
    steps = [(5, 0, [5, 5]), (1, 5, [6, 3]), (1, 12, [2, 9, 7]), (3, 4, [7]), (4, 12, [4]), (2, 12, [12])]
    feeds = [decoder_feed(random, *step, attributes.get("packed")) for step in steps]
    for feed, (new, _, lengths) in zip(feeds, steps, strict=True):
        if "positions" in inputs:
            feed["positions"] = np.arange(new) + np.full((len(lengths), 1), random.integers(9))
        if "bias" in inputs:
            feed["bias"] = normal(random, len(lengths), 1, new, max(lengths))
    known = {**tables(random, 16, 8), "sinks": normal(random, 4)}
    constants = {name: known[name] for name in known if name in inputs}
    check([decoder(inputs, **attributes)], feeds, "y nk nv", constants)


def test_group_query_attention_normalizes_heads(random):
    constants = {"qn": normal(random, 16), "kn": normal(random, 16)}

    def normalized(feed):
        def apply(name):
            x = feed[name].reshape(*feed[name].shape[:2], -1, 16)
            return (x / np.sqrt((x * x).mean(-1, keepdims=True) + F32(0.1)) * constants[name + "n"]).reshape(
                feed[name].shape
            )

        return {**feed, "q": apply("q"), "k": apply("k")}

    feeds = [decoder_feed(random, 3, 0, [3]), decoder_feed(random, 1, 3, [4])]
    nodes = [decoder("_ _ _ _ _ _ _ qn kn", qk_norm_epsilon=0.1)]
    check_against(nodes, feeds, "y nk nv", [decoder()], normalized, constants)


def test_padded_chunks_match_each_entry_alone(random):
    feed = {**decoder_feed(random, 3, 8, [7, 3]), "counts": np.array([3, 1], I32)}
    constants = tables(random, 8, 8)
    nodes = [decoder("cos sin _ _ _ _ _ _ _ counts", do_rotary=1)]
    y, keys, _ = harness.session(harness.model(nodes, [feed], "y nk nv", constants)).run(
        None, {**feed, "total": np.array(7, I32)}
    )
    for i, count in enumerate(feed["counts"]):
        alone = {name: feed[name][i : i + 1, :count] for name in "qkv"}
        alone |= {name: feed[name][i : i + 1] for name in ("pk", "pv", "last")}
        alone["total"] = np.array(feed["last"][i] + 1)
        proto = harness.model([decoder("cos sin", do_rotary=1)], [alone], "y nk nv", constants)
        wanted = harness.reference(proto).run(None, alone)
        harness.assert_close(y[i, :count], wanted[0][0])
        harness.assert_close(keys[i, :, : alone["total"]], wanted[1][0, :, : alone["total"]])


def test_new_lengths_reuse_the_plan(random):
    feeds = [decoder_feed(random, 1, past, [past + 1, 2]) for past in range(5, 11)]
    feeds = [{name: np.asarray(value) for name, value in feed.items()} for feed in feeds]
    ours = harness.session(
        harness.model([decoder("cos sin", do_rotary=1)], feeds, "y nk nv", tables(random, 16, 8))
    )
    ours.run(None, feeds[0])
    counting = harness.Counting()
    for feed in feeds[1:]:
        ours.run(None, feed)
    assert counting.lowerings == 0


@pytest.mark.parametrize(
    ("last", "total", "message"),
    [
        (9, 5, "above total_sequence_length"),
        (-7, 5, "seqlens_k"),
        (7, 8, "not in the cache"),
        (0, 0, "new tokens"),
        (4, 5, "position or id"),
    ],
)
def test_bad_lengths_are_errors(random, last, total, message):
    feed = {**decoder_feed(random, 1, 4, [5]), "last": np.array([last], I32), "total": np.array(total, I32)}
    nodes = [decoder("cos sin", do_rotary=1)]
    ours = harness.session(harness.model(nodes, [feed], "y nk nv", tables(random, 4 if last == 4 else 16, 8)))
    with pytest.raises(Exception, match=f"GroupQueryAttention.*{message}"):
        ours.run(None, feed)


def test_a_cache_bound_as_both_past_and_present(random):
    steps = [(3, [3, 2]), (1, [4, 3]), (1, [5, 4])]
    feeds = [decoder_feed(random, new, 8, lengths) for new, lengths in steps]
    proto = harness.model([decoder("cos sin", do_rotary=1)], feeds, "y nk nv", tables(random, 8, 8))
    ours, theirs = harness.session(proto), harness.reference(proto)
    caches = {name: np.full((2, 2, 8, 16), np.nan, F32) for name in ("pk", "pv")}
    wanted = [None, *(np.zeros_like(cache) for cache in caches.values())]
    for feed in feeds:
        arrays = {name: np.asarray(value) for name, value in {**feed, **caches}.items()}
        wanted = theirs.run(None, {**arrays, "pk": wanted[1], "pv": wanted[2]})
        binding = ours.io_binding()
        for name, array in arrays.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("y")
        for name, cache in zip(("nk", "nv"), caches.values(), strict=True):
            binding.bind_output(name, "cpu", 0, F32, cache.shape, cache.ctypes.data)
        ours.run_with_iobinding(binding)
        harness.assert_close(binding.copy_outputs_to_cpu()[0][:, :2], wanted[0][:, :2])
        harness.assert_close(np.nan_to_num(caches["pk"]), wanted[1])


@pytest.mark.parametrize("trial", range(6))
def test_random_attention(random, trial):
    key_heads, group, size, value_size = (int(each) for each in random.integers(1, [4, 4, 20, 20]))
    attributes = {"q_num_heads": key_heads * group, "kv_num_heads": key_heads, "is_causal": trial % 2}
    attributes |= {"softcap": float(random.choice([0, 3])), "scale": random.uniform(0.1, 1)}

    def feed(batch, queries, keys):
        return {
            "q": normal(random, batch, queries, key_heads * group * size),
            "k": normal(random, batch, keys, key_heads * size),
            "v": normal(random, batch, keys, key_heads * value_size),
            "mask": random.random((queries, keys)) < 0.6,
        }

    feeds = [feed(*random.integers(1, [4, 40, 40])) for _ in range(2)]
    check([node("Attention", "q k v mask", "y", **attributes)], feeds, opset=23)
