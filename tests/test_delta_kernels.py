"""The CUDA kernels of the gated delta rule against float64, at the edges of their chunks and ranges."""

import itertools
import re

import harness
import numpy as np
import pytest
from harness import F16, F32, F64, I32, MICROSOFT, ON_GPU, node, normal
from ml_dtypes import bfloat16
from stand_in import StandIn

ERRORS = {F16: 1.5e-3, bfloat16: 3e-3, F32: 1e-5}


def operands(random, bounds, dtype=F16, heads=(1, 2), sizes=(128, 128), channels=()):
    """A few gates are exactly 0, exactly 1 or tiny, and a few keys are zeros."""
    tokens, odd = bounds[-1], random.choice([-np.inf, -1e30, -80, 0], (bounds[-1], heads[1], *channels))
    decay = np.where(random.random(odd.shape) < 0.01, odd, -0.05 * random.random(odd.shape))
    return {
        "q": normal(random, tokens, heads[0], sizes[0], dtype=dtype),
        "k": normal(
            random, tokens, heads[0], sizes[0], scale=random.random((tokens, 1, 1)) > 0.02, dtype=dtype
        ),
        "v": normal(random, tokens, heads[1], sizes[1], dtype=dtype),
        "bounds": np.array(bounds, I32),
        "decay": decay.astype(F32),
        "beta": random.random((tokens, heads[1]), F32),
        "state": normal(random, len(bounds) - 1, heads[1], *sizes[::-1]),
    }


def recur(feed, rule="gated_delta", normalizes=True):
    """Outputs, final states and updates."""
    q, k, v, decay, beta, states = (
        feed[name].astype(F64) for name in ("q", "k", "v", "decay", "beta", "state")
    )
    q, k = (x.repeat(v.shape[1] // x.shape[1], 1) for x in (q, k))
    if normalizes:
        q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-12) for x in (q, k))
    outputs, updates = np.zeros_like(v), v.copy()
    for state, span in zip(states, itertools.pairwise(feed["bounds"]), strict=True):
        for t in range(*span):
            if "gated" in rule:
                state *= np.exp(decay[t]).reshape(len(state), 1, -1)
            if "delta" in rule:
                updates[t] = beta[t, :, None] * (v[t] - (state @ k[t, :, :, None])[..., 0])
            state += updates[t, :, :, None] * k[t, :, None]
            outputs[t] = (state @ q[t, :, :, None])[..., 0] / q.shape[-1] ** 0.5
    return outputs, states, updates


def network(feeds, is_ragged=False, rule="gated_delta", normalizes=True, captured=0):
    gates = f"{'decay' if 'gated' in rule else '_'} {'beta' if 'delta' in rule else '_'}"
    inputs = f"q k v {'bounds' if is_ragged else '_'} {gates} state" + " _ _ counts" * bool(captured)
    outputs = "y new" + " captured" * bool(captured)
    attributes = {"update_rule": rule, "qk_l2_norm": int(normalizes), "state_update_capacity": captured}
    return harness.model(
        [node("GatedDeltaNet", inputs, outputs, domain=MICROSOFT, **attributes)], feeds, outputs
    )


def assert_near(actual, wanted, dtype):
    assert np.linalg.norm(actual.astype(F64) - wanted) <= ERRORS[dtype] * np.linalg.norm(wanted)


def check(feeds, is_ragged=False, **form):
    ours = harness.session(network(feeds, is_ragged, **form))
    for feed in feeds:
        results = harness.run_any(ours, feed)
        for actual, wanted in zip(results, recur(feed, **form), strict=False):
            assert_near(actual, wanted, feed["v"].dtype.type)
    for again, first in zip(harness.run_any(ours, feeds[-1]), results, strict=True):
        assert again.tobytes() == first.tobytes()


@pytest.mark.parametrize(
    ("dtype", "heads", "sizes", "rule"),
    [
        (F16, (2, 4), (128, 128), "gated_delta"),
        (bfloat16, (1, 3), (40, 72), "delta"),
        (F16, (2, 2), (96, 16), "gated"),
        (F32, (1, 2), (70, 35), "gated_delta"),
    ],
)
def test_lengths_around_the_chunks(random, dtype, heads, sizes, rule):
    spans = [(1, 1), (2, 9), (1, 31), (1, 32), (2, 64), (1, 65), (3, 191), (1, 450)]
    spans += [(1, 6200)] * ON_GPU
    check([operands(random, range(0, b * n + 1, n), dtype, heads, sizes) for b, n in spans], rule=rule)


def test_a_decay_for_each_key_channel(random):
    check([operands(random, [0, n], sizes=(256, 40), channels=(256,)) for n in (1, 70)])


@pytest.mark.parametrize("rule", ["gated_delta", "linear"])
def test_sequences_side_by_side(random, rule):
    all_bounds = [[0, 1, 1, 4], [0, 0, 130, 131, 131, 195, 460, 460], [0, 63, 128, 256]]
    check([operands(random, bounds, sizes=(64, 64)) for bounds in all_bounds], is_ragged=True, rule=rule)


def test_captured_updates(random):
    feeds = [operands(random, bounds, sizes=(64, 64)) for bounds in ([0, 2, 2, 7], [0, 200, 203, 203])]
    feeds = [{**feed, "counts": np.full(3, 4, I32)} for feed in feeds]
    ours = harness.session(network(feeds, is_ragged=True, captured=4))
    for feed in feeds:
        (_, state, captured), (_, states, updates) = ours.run(None, feed), recur(feed)
        assert_near(state, states, F16)
        for row, (start, end) in zip(captured, itertools.pairwise(feed["bounds"]), strict=True):
            wanted = np.concatenate([updates[start:end], np.zeros((4, 2, 64))])[:4]
            assert_near(row[-wanted.size :], wanted.ravel(), F32)


@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "values"),
    [(F16, 1e-5, 300, 300), (F16, 1e4, 1e-4, 1e-3), (bfloat16, 1, 1e5, 1e20), (bfloat16, 1, 1e-6, 1e-9)],
)
def test_states_outside_the_range_of_float16(random, dtype, queries, keys, values):
    feed = operands(random, [0, 200], F32, sizes=(64, 64))
    scales = {"q": queries, "k": keys, "v": values * np.geomspace(1e-2, 1, 200)[:, None, None]}
    feed |= {name: (feed[name] * scale).astype(dtype) for name, scale in scales.items()}
    check([{**feed, "state": feed["state"] * F32(keys * values / 100)}], rule="gated", normalizes=False)


def test_what_is_not_finite_spoils_only_what_follows_from_it(random):
    feeds = [operands(random, [0, n], sizes=(64, 64)) for n in (200, 201, 202, 203)]
    feeds[0]["v"][70, :, 0] = feeds[0]["state"][..., 1, :] = np.inf
    feeds[1]["k"][100, 0, 5] = feeds[2]["decay"][130, 1] = feeds[3]["q"][9, 0, 0] = np.nan
    ours = harness.session(network(feeds))
    for feed in feeds:
        with np.errstate(invalid="ignore"):
            wanted = recur(feed)[0]
        is_finite = np.isfinite(wanted)
        assert_near(ours.run(None, feed)[0][is_finite], wanted[is_finite], F16)


@pytest.mark.parametrize("rule", ["gated_delta", "gated"])
def test_gates_above_one(random, rule):
    """A burst that is taken back, one that grows from almost nothing, and a gate barely above 1."""
    feeds = [operands(random, [0, n], sizes=(64, 64)) for n in (200, 201, 202) + (6200,) * ON_GPU]
    for feed in feeds[0], *feeds[3:]:
        feed["decay"][-60:-50, 0], feed["decay"][-50:-30, 0], feed["q"][-60:-40] = 3, -2, 0
    feeds[1]["v"][:100] = 0
    feeds[1]["decay"][:100], feeds[1]["decay"][30] = 0.4, -40
    feeds[2]["decay"][:] = 0.005
    check(feeds, rule=rule)


def test_corrections_that_overshoot(random):
    feeds = [operands(random, [0, n], sizes=(64, 64)) for n in (200, 201)]
    for feed in feeds:
        feed["k"][70:90], feed["beta"][70:90], feed["q"][70:91], feed["decay"][90] = 1, 3, 0, -np.inf
    check(feeds)


@pytest.mark.parametrize("dtype", [F16, F32])
def test_norms_before_linear_attention_join_it(random, dtype):
    def flat(feed):
        arrays = {name: feed[name][None].astype(dtype) for name in ("q", "k", "v", "decay", "beta")}
        return {**arrays, "v": arrays["v"].reshape(1, -1, 128), "state": feed["state"].swapaxes(2, 3).copy()}

    feeds = [operands(random, [0, n], dtype, sizes=(64, 64)) for n in (1, 100)]
    for feed in feeds:
        feed["k"] *= dtype(1e-6)
        feed["decay"], feed["beta"] = (feed[name].clip(-99).astype(dtype) for name in ("decay", "beta"))
    nodes = [node("LpNormalization", name, f"{name}1") for name in "qk"]
    nodes += [node("Reshape", f"{name}1 rows", f"{name}2") for name in "qk"] + [
        node("Mul", "q2 eighth", "q3")
    ]
    attributes = {"q_num_heads": 1, "kv_num_heads": 2, "scale": 1.0}
    nodes.append(node("LinearAttention", "q3 k2 v state decay beta", "y new", domain=MICROSOFT, **attributes))
    constants = {"rows": harness.ints(1, -1, 64), "eighth": dtype(1 / 8)}
    proto = harness.model(nodes, [flat(feed) for feed in feeds], "y new", constants)
    ours = harness.session(proto)
    for feed in feeds:
        y, state = ours.run(None, flat(feed))
        outputs, states, _ = recur({**feed, "k": feed["k"].astype(F64) * 1e6})
        assert_near(y.reshape(outputs.shape), outputs, dtype)
        assert_near(state.swapaxes(2, 3), states, dtype)
    assert "normalizes=1" in harness.lowered(proto, flat(feeds[0]))


@pytest.mark.parametrize(("dtype", "channels", "taps", "dilation"), [(F16, 520, 4, 1), (F32, 7, 3, 5)])
def test_convolution_around_its_runs(random, dtype, channels, taps, dilation):
    feeds = [
        {
            "x": normal(random, bounds[-1], channels, dtype=dtype),
            "bounds": np.array(bounds, I32),
            "state": normal(random, len(bounds) - 1, channels, (taps - 1) * dilation, dtype=dtype),
        }
        for bounds in ([0, 1, 2], [0, 0, 2, 18, 35, 35, 40, 103])
    ]
    attributes = {"dilation": dilation, "activation": "silu"}
    nodes = [node("VarlenCausalConvWithState", "x w bounds _ state", "y new", domain=MICROSOFT, **attributes)]
    harness.check(nodes, feeds, "y new", {"w": normal(random, channels, 1, taps, dtype=dtype)})


def print_steps():
    feeds = [operands(harness.seeded("steps"), [0, n], sizes=(64, 64)) for n in (1, 64)]
    print(*(harness.lowered(network(feeds), feed) for feed in feeds))


@pytest.mark.skipif(ON_GPU, reason="the real driver is in use")
@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_compile(tmp_path, architecture):
    code = "from test_delta_kernels import *; print_steps()"
    text = StandIn(tmp_path).run(code, STAND_IN_ARCHITECTURE=architecture)
    assert re.findall(r"^step (\w+)", text, re.MULTILINE) == ["delta_steps", "delta_terms", "delta_chunks"]
