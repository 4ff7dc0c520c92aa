"""The gated delta rule on each of its paths: the device's kernels, Metal's, and the decomposition.

The oracles are the recurrence in float64, and ONNX Runtime's CPU kernel.
"""

import re

import harness
import ml_dtypes
import numpy as np
import pytest
from harness import F16, F32, F64, I32, MICROSOFT, node, normal
from test_host_caches import run_in_place

import metal

TOKENS = ("q", "k", "v", "decay", "beta")
WITHOUT_KERNEL = 260  # a key size
EDGES = (1, 2, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129)


@pytest.fixture(params=metal.PATHS)
def options(request, monkeypatch, tmp_path):
    dump = tmp_path / "ir.txt"
    dump.touch()
    yield {**metal.path_options(request.param, monkeypatch), "dump_ir": dump}
    if request.param == "metal" and request.node.callspec.params.get("size") != WITHOUT_KERNEL:
        assert "= loop " not in dump.read_text(), "a kernel has failed its check"


def draw(random, counts, heads=(1, 1, 2), size=16, width=8, by_channel=False, dtype=F32):
    """Sequences one after another. Some gates are exactly 0, exactly 1, or tiny."""
    tokens = sum(counts)
    gates = np.array([-np.inf, -80, -1e30, 0, -0.1], F32)
    decay = random.choice(gates, (tokens, heads[2], *[size] * by_channel), p=[0.02] * 3 + [0.47] * 2)
    return {
        "q": normal(random, tokens, heads[0], size, scale=size**-0.5, dtype=dtype),
        "k": normal(random, tokens, heads[1], size, scale=size**-0.5 / 2, dtype=dtype),
        "v": normal(random, tokens, heads[2], width, dtype=dtype),
        "decay": decay,
        "beta": random.uniform(0.5, 1, (tokens, heads[2])).astype(F32),
        "bounds": np.cumsum([0, *counts]).astype(I32),
        "state": normal(random, len(counts), heads[2], width, size),
    }


def alike(random, length, **sizes):
    """Nearly equal keys, and no decay."""
    feed = draw(random, [length], **sizes)
    return {**feed, "k": feed["k"] + 4, "decay": np.zeros_like(feed["decay"])}


def unit(x):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-12)


def recurrence(feed, normalizes=True, corrects=True):
    """The outputs, the last states, and each token's update."""
    q, k, v, decay, beta, states = (feed[name].astype(F64) for name in (*TOKENS, "state"))
    q, k = (unit(q), unit(k)) if normalizes else (q, k)
    heads, readers = v.shape[1], max(q.shape[1], v.shape[1])
    q = q.repeat(readers // q.shape[1], 1).reshape(len(q), heads, -1, q.shape[2]) / q.shape[2] ** 0.5
    k, gates = k.repeat(heads // k.shape[1], 1)[..., None], np.exp(decay).reshape(len(v), heads, 1, -1)
    y, updates = np.empty((*q.shape[:3], v.shape[2])), v[..., None].copy()
    for state, start, end in zip(states, feed["bounds"], feed["bounds"][1:], strict=False):
        for t in range(start, end):
            state *= gates[t]
            if corrects:
                updates[t] = beta[t, :, None, None] * (updates[t] - state @ k[t])
            state += updates[t] * k[t].mT
            y[t] = q[t] @ state.mT
    return y.reshape(len(y), readers, -1), states, updates[..., 0]


def net(feeds, outputs="y new", **attributes):
    inputs = "q k v bounds decay beta state" + " _ _ counts" * ("counts" in feeds[0])
    nodes = [node("GatedDeltaNet", inputs, outputs, domain=MICROSOFT, qk_l2_norm=1, **attributes)]
    return harness.model(nodes, feeds, outputs)


def assert_near(actual, exact, tolerance=2e-5):
    for ours, theirs in zip(actual, exact, strict=False):
        harness.assert_close(ours, theirs.astype(ours.dtype), tolerance)


@pytest.mark.parametrize("by_channel", [False, True])
def test_lengths_around_the_chunks_alone_and_mixed(random, options, by_channel):
    mixes = [[n] for n in EDGES] + [EDGES, [0, 70, 0, 0, 1, 9, 0], [1, 1, 0, 1], [0, 3]]
    feeds = [draw(random, counts, by_channel=by_channel) for counts in mixes]
    ours, theirs = harness.session(net(feeds), **options), harness.reference(net(feeds))
    for feed in feeds:
        results = ours.run(None, feed)
        assert_near(results, recurrence(feed))
        assert_near(results, theirs.run(None, feed))


def test_no_tokens_keep_the_states(random, options):
    feed = draw(random, [0, 0])
    y, states = harness.session(net([feed]), **options).run(None, feed)
    assert y.shape == (0, 2, 8)
    np.testing.assert_array_equal(states, feed["state"])


@pytest.mark.parametrize("length", [300, 32_000])
def test_keys_that_are_alike_without_decay(random, options, length):
    """Nothing is forgotten, so rounding adds up; ONNX Runtime's own error is the measure."""
    feeds = [alike(random, length, heads=(1, 1, 1)), draw(random, [length], heads=(1, 1, 1))]
    ours, theirs = harness.session(net(feeds), **options), harness.reference(net(feeds))
    for feed in feeds[: 1 + (length < 1000)]:
        results = ours.run(None, feed), theirs.run(None, feed), recurrence(feed)
        for actual, peer, exact in zip(*results, strict=False):
            assert np.abs(actual - exact).max() <= max(4 * np.abs(peer - exact).max(), 1e-5)


@pytest.mark.parametrize("first", [1, 64, 77, 199])
def test_a_sequence_split_over_two_runs(random, options, first):
    whole = alike(random, 200)
    parts = [{name: whole[name][part] for name in TOKENS} for part in (slice(first), slice(first, None))]
    ours = harness.session(net([whole, alike(random, 1)]), **options)
    state, outputs = whole["state"], []
    for part in parts:
        y, state = ours.run(None, {**part, "bounds": np.array([0, len(part["v"])], I32), "state": state})
        outputs.append(y)
    assert_near([np.concatenate(outputs), state], ours.run(None, whole))


@pytest.mark.parametrize(("dtype", "size", "width"), [(F16, 128, 128), (ml_dtypes.bfloat16, 24, 70)])
def test_half_precision_at_other_sizes(random, options, dtype, size, width):
    feeds = [draw(random, counts, size=size, width=width, dtype=dtype) for counts in ([66, 3], [1])]
    ours = harness.session(net(feeds), **options)
    for feed in feeds:
        (y, state), exact = harness.run_any(ours, feed), recurrence(feed)
        assert_near([y], exact, None)
        assert_near([state], exact[1:], harness.TOLERANCES[y.dtype.name] if harness.ON_GPU else 2e-5)


@pytest.mark.parametrize(
    ("rule", "heads", "size", "width"),
    [
        ("gated_delta", (6, 1, 2), 13, 5),
        ("gated", (2, 2, 4), 8, 67),
        ("gated_delta", (1, 1, 1), WITHOUT_KERNEL, 3),
    ],
)
def test_a_batch_with_the_state_by_keys(random, options, rule, heads, size, width):
    def batched(feed):
        arrays = {name: feed[name].reshape(2, len(feed["v"]) // 2, -1) for name in names}
        return {**arrays, "state": np.ascontiguousarray(feed["state"].mT)}

    names = TOKENS if rule == "gated_delta" else TOKENS[:-1]
    feeds = [draw(random, [n, n], heads, size, width) for n in (35, 1)]
    attributes = {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule}
    inputs = " ".join([*names[:3], "state", *names[3:]])
    nodes = [node("LinearAttention", inputs, "y new", domain=MICROSOFT, **attributes)]
    ours = harness.compare(
        harness.model(nodes, [*map(batched, feeds)], "y new"), map(batched, feeds), **options
    )
    for feed in feeds:
        y, states, _ = recurrence(feed, False, rule == "gated_delta")
        assert_near(ours.run(None, batched(feed)), [y.reshape(2, len(y) // 2, -1), states.mT])


def test_a_state_bound_as_past_and_present(random, options):
    feeds = [draw(random, counts, width=70) for counts in ([20, 0, 3], [1, 1, 1])]
    ours = harness.session(net(feeds), **options)
    for feed in feeds:
        exact = recurrence(feed)
        assert_near([run_in_place(ours, feed, {"new": "state"}), feed["state"]], exact)


@pytest.mark.skipif(harness.ON_GPU, reason="these are the CPU's kernels")
@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("by_channel", [False, True])
def test_each_instruction_set_on_any_number_of_threads(random, monkeypatch, lanes, by_channel):
    monkeypatch.setenv("ONNXRUNTIME_EP_MLX_TEST_LANES", str(lanes))
    for size, width in [(19, 1), (32, 23), (256, 41), (7, 64), (40, 131)]:
        feed = draw(random, [9, 0, 2], (2, 2, 4), size, width, by_channel)
        alone = harness.session(net([feed])).run(None, feed)
        assert_near(alone, recurrence(feed))
        settings = harness.ort.SessionOptions()
        settings.intra_op_num_threads = 3
        shared = harness.mlx_ep.InferenceSession(net([feed]).SerializeToString(), settings, device="cpu")
        assert_near(shared.run(None, feed), alone, 0)


def test_captured_updates(random, options):
    mixes = {(40, 0, 2, 5): (3, 3, 3, 1), (1, 4): (2, 0)}
    feeds = [{**draw(random, counts), "counts": np.array(wanted, I32)} for counts, wanted in mixes.items()]
    ours = harness.session(net(feeds, "y new captured", state_update_capacity=3), **options)
    for feed in feeds:
        y, states, updates = recurrence(feed)
        taken = np.arange(3) < np.minimum(feed["counts"], np.diff(feed["bounds"]))[:, None]
        rows = np.where(taken, feed["bounds"][:-1, None] + np.arange(3), 0)
        parts = [x.reshape(len(x), -1) for x in (np.exp(feed["decay"]), unit(feed["k"]), updates)]
        captured = np.hstack([(x[rows] * taken[..., None]).reshape(len(rows), -1) for x in parts])
        assert_near(ours.run(None, feed), [y, states, captured])


@pytest.mark.parametrize(
    "bounds", [[1, 3, 3, 40], [0, 5, 3, 40], [0, -7, 3, 40], [0, 3, 3, 39], [0, 3, 2**31 - 1, 40]]
)
def test_bad_offsets_are_an_error_and_spoil_nothing(random, options, bounds):
    feeds = [draw(random, counts) for counts in ([3, 0, 37], [1])]
    ours = harness.session(net(feeds), **options)
    with pytest.raises(Exception, match=r"INVALID_ARGUMENT.*GatedDeltaNet.*cumulative lengths do not rise"):
        ours.run(None, {**feeds[0], "bounds": np.array(bounds, I32)})
    assert_near(ours.run(None, feeds[0]), recurrence(feeds[0]))


@pytest.mark.parametrize("counts", [[1, -1], [4, 1], [1]])
def test_bad_capture_counts_are_an_error(random, options, counts):
    feeds = [{**draw(random, [1, 4]), "counts": np.array(each, I32)} for each in (counts, [1, 1, 1])]
    with pytest.raises(Exception, match=r"INVALID_ARGUMENT.*capture_count"):
        harness.session(net(feeds, "y new captured", state_update_capacity=3), **options).run(None, feeds[0])


@pytest.mark.skipif(harness.ON_GPU and not metal.ON_METAL, reason="these are the steps of Metal and the CPU")
@pytest.mark.parametrize(("length", "kernel"), [(40, "delta_chunks"), (1, "delta_steps")])
def test_one_kernel_gives_all_results(random, monkeypatch, length, kernel):
    feed = draw(random, [length])
    monkeypatch.delenv("ONNXRUNTIME_EP_MLX_TEST_CAPABILITIES", raising=False)
    assert harness.lowered(net([feed]), feed, device="cpu").count("cpu gated_delta") == 1
    metal.pose(monkeypatch)
    assert re.findall(r"= (?:native )?(delta_\w+|loop)", harness.lowered(net([feed]), feed)) == [kernel]


@pytest.mark.skipif(harness.ON_GPU, reason="it needs the emulator")
@pytest.mark.parametrize(
    ("size", "fault"),
    [
        (40, ("kept[j] *= gates[t];", "")),
        (48, ("threadgroup_barrier(", "(void)(")),
        (56, ("precise::", "vague::")),
    ],
)
def test_a_metal_kernel_that_fails_its_check_is_not_used(random, monkeypatch, capfd, size, fault):
    metal.pose(monkeypatch)
    feed = draw(random, [20], size=size)
    monkeypatch.setenv("METAL_FAULT", "=>".join(fault))
    ours = harness.mlx_ep.InferenceSession(net([feed]).SerializeToString(), device="cpu")
    assert_near(ours.run(None, feed), recurrence(feed))
    assert re.search(r'"delta_chunks .* fails its check', capfd.readouterr().err)
