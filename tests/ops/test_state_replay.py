"""The operators that rebuild a state for speculative decoding, and the causal convolution's forms
that the CPU provider lacks. The oracles are the schemas' formulas, and the operators that capture."""

import harness
import numpy as np
import pytest
from harness import F16, F32, I32, MICROSOFT, check, ints, node, normal


def replay(op, feeds):
    return harness.model([node(op, "source capture target fields", "y", domain=MICROSOFT)], feeds)


def backings(random, dtype, source, capture, target):
    sizes = {"source": source, "capture": capture, "target": target}
    return {name: normal(random, size, dtype=dtype) for name, size in sizes.items()}


def section(backing, offset, *shape):
    return backing[offset : offset + np.prod(shape)].reshape(shape)


@pytest.mark.parametrize("dtype", [F16, F32])
def test_a_convolution_state_is_replayed(random, dtype):
    def expected(feed):
        source, target, capture = feed["fields"][:3] // size
        batch, channels, width, capacity, kept = feed["fields"][3:]
        inputs = section(feed["capture"], capture, batch, capacity, channels).swapaxes(1, 2)
        samples = np.concatenate([section(feed["source"], source, batch, channels, width), inputs], 2)
        y = feed["target"].copy()
        section(y, target, batch, channels, width)[...] = samples[..., kept : kept + width]
        return [y]

    size, arrays = np.dtype(dtype).itemsize, backings(random, dtype, 50, 70, 60)
    geometries = [(2, 5, 3, 6, kept) for kept in (2, 0, 3, 6)] + [(2, 5, 3, 0, 0), (0, 5, 3, 6, 1)]
    feeds = [
        {**arrays, "fields": ints(3 * size, (20 + i) * size, size, *geometry)}
        for i, geometry in enumerate(geometries)
    ]
    harness.compare(replay("ConvStateReplay", feeds), feeds, 0, expected)


def test_a_replay_gives_the_state_after_the_kept_tokens(random):
    shapes = {"q": (2, 8), "k": (2, 8), "v": (4, 6), "decay": (4,), "beta": (4,)}
    tokens = {name: -random.random((1, 5, *shape), F32) for name, shape in shapes.items()}
    rest = {"state": normal(random, 1, 4, 6, 8), "counts": np.array([5], I32)}
    prefixes = [{**{name: x[:, :n] for name, x in tokens.items()}, **rest} for n in range(1, 6)]
    inputs, outputs = "q k v _ decay beta state _ _ counts", "y new captured"
    nodes = [node("GatedDeltaNet", inputs, outputs, domain=MICROSOFT, state_update_capacity=5, qk_l2_norm=1)]
    theirs = harness.reference(harness.model(nodes, prefixes, outputs))
    arrays = {
        "source": rest["state"].ravel(),
        "capture": theirs.run(None, prefixes[-1])[2].ravel(),
        "target": normal(random, 400),
    }

    def expected(feed):
        y = feed["target"].copy()
        y[feed["fields"][1] :][:192] = theirs.run(None, prefixes[feed["fields"][-1] - 1])[1].ravel()
        return [y]

    feeds = [{**arrays, "fields": ints(0, 40 * n, 0, 20, 100, 4, 6, 8, 2, 5, n)} for n in (2, 3, 4, 5, 1)]
    counting = harness.Counting()
    harness.compare(replay("GatedDeltaNetStateReplay", feeds), feeds, 1e-5, expected)
    assert counting.lowerings <= 3


def test_a_replay_with_a_gate_for_each_channel(random):
    def expected(feed):
        state, capture = section(feed["source"], 1, 3, 2, 4), feed["capture"]
        for t in range(2):
            keys = section(capture, 38, 3, 2, 1, 4)[t, [0, 0, 1]]
            state = state * section(capture, 2, 3, 3, 1, 4)[t] + keys * section(capture, 62, 3, 3, 2, 1)[t]
        return [np.concatenate([feed["target"][:5], state.ravel(), feed["target"][29:]])]

    feeds = [{**backings(random, F32, 25, 80, 31), "fields": ints(1, 5, 2, 38, 62, 3, 2, 4, 2, 3, 2)}]
    harness.compare(replay("GatedDeltaNetStateReplay", feeds), feeds, 1e-5, expected)


@pytest.mark.parametrize(
    ("op", "fields", "message"),
    [
        ("ConvStateReplay", (0, 2, 0, 1, 2, 3, 4, 1), "destination_offset_bytes is 2, inside"),
        ("ConvStateReplay", (0, 0, 0, 1, 0, 3, 4, 1), "channels is 0"),
        ("ConvStateReplay", (0, 0, 0, 1, 2, 3, 4, 5), "kept_count is 5, and capacity only 4"),
        ("ConvStateReplay", (0, 100, 0, 1, 2, 3, 4, 1), "end of the destination backing"),
        ("ConvStateReplay", (0, 0, 0, *[2**32 - 1] * 4, 1), "end of the source backing"),
        ("GatedDeltaNetStateReplay", (-1, 0, 0, 2, 6, 1, 2, 2, 1, 2, 1), "source_offset is -1"),
        ("GatedDeltaNetStateReplay", (0, 0, 0, 2, 6, 1, 2, 2, 1, 2, 0), "kept_count is 0"),
        ("GatedDeltaNetStateReplay", (0, 0, 0, 2, 27, 1, 2, 2, 1, 2, 1), "end of the capture backing"),
    ],
)
def test_a_bad_descriptor(random, op, fields, message):
    feed = {**backings(random, F32, 30, 30, 30), "fields": ints(*fields)}
    with pytest.raises(Exception, match=message):
        harness.session(replay(op, [feed])).run(None, feed)


@pytest.mark.parametrize("state_last", [0, 1])
def test_a_longer_history_of_some_channels(random, state_last):
    def laid_out(state):
        return np.ascontiguousarray(state if state_last else state.swapaxes(1, 2))

    def expected(feed):
        x = feed["x"][..., 2:8]
        samples = np.concatenate([laid_out(feed["state"]), x], 1)
        y = sum(samples[:, 3 + 2 * j :][:, : x.shape[1]] * weight[:, 0, j] for j in range(3))
        return [y, laid_out(samples[:, -7:]), np.concatenate([x, np.zeros((2, 3, 6), F32)], 1)[:, :3]]

    attributes = {"channels_last": 1, "state_channels_last": state_last, "state_length": 7, "dilation": 2}
    attributes |= {"input_channels": 6, "input_channel_offset": 2, "state_update_capacity": 3}
    weight, state = normal(random, 6, 1, 3), laid_out(normal(random, 2, 7, 6))
    feeds = [{"x": normal(random, 2, length, 9), "state": state} for length in (9, 2)]
    nodes = [node("CausalConvWithState", "x w _ state", "y new first", domain=MICROSOFT, **attributes)]
    check(nodes, feeds, "y new first", {"w": weight}, expected=expected)


def takes_deltas():
    """Builds of ONNX Runtime 1.32 differ in this."""
    schemas = harness.ort.capi.onnxruntime_pybind11_state.get_all_operator_schema()
    return any(each.name == "VarlenCausalConvWithState" and len(each.inputs) > 6 for each in schemas)


@pytest.mark.skipif(not takes_deltas(), reason="this ONNX Runtime's schema lacks kernel_delta")
def test_taps_that_vary_by_token_round_at_each_step(random):
    def expected(feed):
        x, state, deltas = feed["x"], feed["state"][..., 0], feed["deltas"].repeat(3, 2)
        previous = np.vstack([state[:1], x[:19], state[2:], x[20:-1]])
        earlier = (weight[:, 0, 0] + deltas[:, 2]) * previous * feed["mask"]
        return [(weight[:, 0, 1] + deltas[:, 1]) * x + earlier, np.stack([x[19], state[1], x[-1]])[..., None]]

    shapes = {"x": (33, 6), "state": (3, 6, 1), "deltas": (33, 4, 2), "mask": (33, 1), "w": (6, 1, 2)}
    feed = {name: normal(random, *shape, dtype=F16) for name, shape in shapes.items()}
    weight, feed["bounds"] = feed.pop("w"), np.array([0, 20, 20, 33], I32)
    inputs, attributes = "x w bounds _ state _ deltas mask", {"group_size": 3, "delta_offset": 1}
    nodes = [node("VarlenCausalConvWithState", inputs, "y new", domain=MICROSOFT, **attributes)]
    check(nodes, [feed], "y new", {"w": weight}, tolerance=0, expected=expected)
