"""Many queries against a dense or paged cache, against float64 around the edges of tiles."""

import harness
import numpy as np
import pytest
from harness import F16, F32, F64, I32, MICROSOFT, ON_GPU, node, normal
from ml_dtypes import bfloat16

KEY_HEADS, PAGE = 2, 48


def attend(query, keys, values, local_window_size=10**6, softcap=0, causal=1, sinks=None):
    """The last tokens of one sequence. All are [tokens, heads, size]."""
    q, k, v = (
        x.astype(F64).swapaxes(0, 1).repeat(query.shape[1] // x.shape[1], 0) for x in (query, keys, values)
    )
    scores = q @ k.swapaxes(1, 2) * q.shape[2] ** -0.5
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    behind = np.arange(len(keys) - len(query), len(keys))[:, None] - np.arange(len(keys))
    weights = np.exp(scores) * ((behind < local_window_size) & ((behind >= 0) | (not causal)))
    total = weights.sum(2, keepdims=True) + (0 if sinks is None else np.exp(sinks.astype(F64))[:, None, None])
    return (weights / total @ v).swapaxes(0, 1).reshape(len(query), q.shape[0] * q.shape[2])


def sequences(random, dtype, group, size, sizes):
    """The new queries, and all keys and values, of sequences with these new and cached tokens."""
    return [
        [normal(random, new, group * KEY_HEADS, size, dtype=dtype, scale=2)]
        + [normal(random, held + new, KEY_HEADS, size, dtype=dtype) for _ in "kv"]
        for new, held in sizes
    ]


def new_rows(batch):
    return {
        name: np.concatenate([each[i][len(each[i]) - len(each[0]) :] for each in batch])
        for i, name in enumerate("qkv")
    }


def check(made, batches, feeds, sinks, attributes):
    ours = harness.session(
        harness.model([made], feeds, "y nk nv", None if sinks is None else {"sinks": sinks})
    )
    for batch, feed in zip(batches, feeds, strict=True):
        wanted = np.concatenate([attend(*each, sinks=sinks, **attributes) for each in batch])
        result = harness.run_any(ours, feed)[0]
        harness.assert_close(result, wanted.astype(result.dtype).reshape(feed["q"].shape))


@pytest.mark.parametrize(
    ("dtype", "group", "size", "has_sinks", "attributes"),
    [
        (F16, 7, 64, False, {}),
        (bfloat16, 4, 128, True, {"local_window_size": 70}),
        (F16, 1, 256, False, {"softcap": 3.0, "causal": 0}),
        (F32, 2, 80, True, {"local_window_size": 33, "softcap": 5.0}),
    ],
)
def test_a_dense_cache(random, dtype, group, size, has_sinks, attributes):
    steps = [(17, [47, 0, 112]), (19, [0])] + [(130, [1, 700]), (33, [1600]), (300, [0, 0])] * ON_GPU
    batches = [sequences(random, dtype, group, size, [(new, n) for n in held]) for new, held in steps]
    feeds = []
    for batch, (new, held) in zip(batches, steps, strict=True):
        feed = {name: x.reshape(len(held), new, -1) for name, x in new_rows(batch).items()}
        for i, name in [(1, "pk"), (2, "pv")]:
            feed[name] = np.full((len(held), KEY_HEADS, max(held) + new + 3, size), np.nan, dtype)
            for cache, each, n in zip(feed[name], batch, held, strict=True):
                cache[:, :n] = each[i][:n].swapaxes(0, 1)
        feeds.append(feed | {"last": I32(held) + new - 1, "total": np.array(max(held) + new, I32)})
    heads = {"num_heads": group * KEY_HEADS, "kv_num_heads": KEY_HEADS}
    inputs = "q k v pk pv last total" + " _ _ _ _ sinks" * has_sinks
    made = node("GroupQueryAttention", inputs, "y nk nv", domain=MICROSOFT, **heads, **attributes)
    sinks = normal(random, group * KEY_HEADS, dtype=dtype, scale=3) if has_sinks else None
    check(made, batches, feeds, sinks, attributes)


@pytest.mark.parametrize(
    ("dtype", "group", "size", "attributes"),
    [(F16, 4, 128, {}), (bfloat16, 3, 64, {"local_window_size": 50})],
)
def test_a_paged_cache(random, dtype, group, size, attributes):
    steps = [[(70, 26), (1, 47), (0, 9), (2, 130)], [(1, 48), (1, 0)], [(9, 100), (1, 3)]]
    steps += [[(400, 600), (65, 0), (1, 1700)]] * ON_GPU
    batches, feeds = [sequences(random, dtype, group, size, sizes) for sizes in steps], []
    for batch, sizes in zip(batches, steps, strict=True):
        new, held = I32(sizes).T
        feed = {name: x.reshape(len(x), -1) for name, x in new_rows(batch).items()}
        table = I32(random.permutation(len(new) * (max(new + held) // PAGE + 1))).reshape(len(new), -1)
        for i, name in [(1, "pk"), (2, "pv")]:
            feed[name] = np.full((table.size, PAGE, KEY_HEADS, size), np.nan, dtype)
            for row, each, n in zip(table, batch, held, strict=True):
                feed[name][row[np.arange(n) // PAGE], np.arange(n) % PAGE] = each[i][:n]
        feeds.append(feed | {"bounds": I32([0, *new.cumsum()]), "held": held.copy(), "table": table})
    heads = {"num_heads": group * KEY_HEADS, "kv_num_heads": KEY_HEADS}
    inputs = "q k v pk pv bounds held table"
    made = node("PagedAttention", inputs, "y nk nv", domain=MICROSOFT, **heads, **attributes)
    check(made, batches, feeds, None, attributes)
