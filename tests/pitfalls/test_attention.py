"""Attention and recurrence: graphs on which other providers have gone wrong."""

import numpy as np
from harness import F32, I32, I64, MICROSOFT, check, node, normal


def rope_tables(positions, half):
    angle = np.arange(positions)[:, None] * 100.0 ** (-np.arange(half) / half)
    return {"cos": np.cos(angle).astype(F32), "sin": np.sin(angle).astype(F32)}


def test_softmax_fully_masked_rows(random):
    """Softmax rows masked entirely: uniform under float-min, NaN under -inf (which the graph then zeroes)."""
    keep = random.random((2, 4, 6)) > 0.3
    keep[:, :, 0] = True
    keep[0, 1] = keep[1, 3] = False
    nodes = [
        node("Where", "keep x lowest", "a"),
        node("Softmax", "a", "finite"),
        node("Where", "keep x ninf", "b"),
        node("Softmax", "b", "p"),
        node("IsNaN", "p", "bad"),
        node("Where", "bad zero p", "guarded"),
    ]
    constants = {"lowest": np.finfo(F32).min, "ninf": F32(-np.inf), "zero": F32(0)}
    check(nodes, [{"x": normal(random, 2, 4, 6), "keep": keep}], "finite guarded bad", constants)


def test_attention_causal_short_query(random):
    """Causal Attention with grouped heads, fewer queries than keys and no past: top-left alignment."""
    feeds = [
        {"q": normal(random, 1, 4, s, 8), "k": normal(random, 1, 2, 6, 8), "v": normal(random, 1, 2, 6, 8)}
        for s in (6, 3, 2)
    ]
    check([node("Attention", "q k v", "y", is_causal=1)], feeds, "y", opset=23)


def gqa_feed(random, new, past, totals):
    """4 query heads, 2 kv heads, head size 16; totals are the real lengths including the new tokens."""
    b = len(totals)
    return {
        "q": normal(random, b, new, 64),
        "k": normal(random, b, new, 32),
        "v": normal(random, b, new, 32),
        "past_k": normal(random, b, 2, past, 16),
        "past_v": normal(random, b, 2, past, 16),
        "last": np.array(totals, I32) - 1,
        "total": np.array(max(totals), I32),
    }


def gqa_node(extra="", **attributes):
    return node(
        "GroupQueryAttention",
        "q k v past_k past_v last total " + extra,
        "y new_k new_v",
        domain=MICROSOFT,
        num_heads=4,
        kv_num_heads=2,
        **attributes,
    )


def test_gqa_right_padded_batch(random):
    """Rotary GroupQueryAttention on unequal lengths, prefill then decode; padded rows are zeroed."""
    feeds = [gqa_feed(random, 7, 0, [3, 7, 5]), gqa_feed(random, 1, 7, [4, 8, 6])]
    feeds[0]["real"] = (np.arange(7) <= feeds[0]["last"][:, None])[..., None]
    feeds[1]["real"] = np.ones((3, 1, 1), bool)
    nodes = [gqa_node("cos sin", do_rotary=1), node("Where", "real y zero", "out")]
    check(nodes, feeds, "out", {**rope_tables(16, 8), "zero": F32(0)})


def test_gqa_sliding_window(random):
    """GroupQueryAttention whose local window of 4 includes the current token."""
    feeds = [
        gqa_feed(random, 9, 0, [9]),
        gqa_feed(random, 1, 3, [4]),
        gqa_feed(random, 1, 4, [5]),
        gqa_feed(random, 1, 9, [10]),
    ]
    check([gqa_node(local_window_size=4)], feeds, "y new_k new_v")


def test_rotary_scattered_positions(random):
    """Partial RotaryEmbedding with position_ids that repeat and jump, in both pairings."""
    nodes = [
        node("RotaryEmbedding", "x cos sin pos", f"y{i}", interleaved=i, rotary_embedding_dim=8)
        for i in (0, 1)
    ]
    feed = {"x": normal(random, 2, 2, 5, 16), "pos": np.array([[1, 1, 0, 1, 2], [9, 3, 30, 4, 4]], I64)}
    check(nodes, [feed], "y0 y1", rope_tables(32, 4), opset=23)


def test_gated_delta_state(random):
    """CausalConvWithState and gated-delta LinearAttention from given states; one feed is run twice."""
    nodes = [
        node(
            "CausalConvWithState", "x w b conv_in", "c conv_out", domain=MICROSOFT, ndim=1, activation="silu"
        ),
        node("Transpose", "c", "v", perm=[0, 2, 1]),
        node(
            "LinearAttention",
            "q k v state_in decay beta",
            "y state_out",
            domain=MICROSOFT,
            q_num_heads=2,
            kv_num_heads=2,
            update_rule="gated_delta",
            scale=0.25,
        ),
    ]
    feeds = [
        {
            "x": normal(random, 1, 32, t),
            "conv_in": normal(random, 1, 32, 3),
            "q": normal(random, 1, t, 32),
            "k": normal(random, 1, t, 32, scale=0.25),
            "state_in": normal(random, 1, 2, 16, 16),
            "decay": -random.random((1, t, 2), F32),
            "beta": random.random((1, t, 2), F32),
        }
        for t in (70, 2, 1)
    ]
    constants = {"w": normal(random, 32, 1, 4, scale=0.5), "b": normal(random, 32)}
    check(nodes, feeds + feeds[-1:], "y conv_out state_out", constants)
