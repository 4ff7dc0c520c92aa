"""Linear attention, GatedDeltaNet, and the causal convolution with a state."""

import harness
import numpy as np
import pytest
from harness import F32, F64, I32, MICROSOFT, check, node, normal


@pytest.mark.parametrize(
    ("rule", "heads", "decays", "betas"),
    [
        ("linear", (4, 2, 2), 0, 0),
        ("gated", (2, 2, 2), 16, 0),
        ("delta", (2, 2, 2), 0, 1),
        ("gated_delta", (2, 2, 4), 4, 4),
    ],
)
def test_linear_attention(random, rule, heads, decays, betas):
    def feed(length):
        widths = {"q": heads[0] * 8, "k": heads[1] * 8, "v": heads[2] * 4}
        arrays = {name: normal(random, 2, length, width, scale=0.4) for name, width in widths.items()}
        gates = {
            "decay": -random.random((2, length, decays), F32),
            "beta": random.random((2, length, betas), F32),
        }
        return {
            **arrays,
            "state": normal(random, 2, heads[2], 8, 4),
            **{name: x for name, x in gates.items() if x.size},
        }

    inputs = f"q k v state {'decay' if decays else '_'} {'beta' if betas else '_'}"
    attributes = {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule}
    check(
        [node("LinearAttention", inputs, "y new", domain=MICROSOFT, **attributes)],
        [feed(9), feed(1), feed(3)],
        "y new",
    )


def delta_feed(random, tokens, batch, packed=False):
    shapes = {"q": (64,)} if packed else {"q": (2, 8), "k": (2, 8), "v": (4, 8)}
    return {
        **{name: normal(random, *tokens, *shape, scale=0.4) for name, shape in shapes.items()},
        **{"decay": -random.random((*tokens, 4), F32), "beta": random.random((*tokens, 4), F32)},
        "state": normal(random, batch, 4, 8, 8),
    }


@pytest.mark.parametrize("gate", ["none", "softplus", "sigmoid"])
def test_gated_delta_net(random, gate):
    packed = gate == "softplus"
    inputs = f"{'q _ _' if packed else 'q k v'} _ decay beta state {'' if gate == 'none' else 'rate shift'}"
    attributes = {
        "gate_activation": gate,
        "qk_l2_norm": int(packed),
        "beta_activation": "sigmoid" if packed else "none",
    }
    feeds = [delta_feed(random, (2 * n,) if gate == "none" else (2, n), 2, packed) for n in (5, 1)]
    nodes = [node("GatedDeltaNet", inputs, "y new", domain=MICROSOFT, **attributes)]
    check(nodes, feeds, "y new", {"rate": normal(random, 4), "shift": normal(random, 4)})


def test_ragged_sequences(random):
    feeds = [
        {**delta_feed(random, bounds[-1:], len(bounds) - 1), "bounds": np.array(bounds, I32)}
        for bounds in ([0, 3, 3, 8], [0, 1, 2], [0, 0, 4], [0, 1, 1, 150, 152, 153, 153])
    ]
    ours = check(
        [node("GatedDeltaNet", "q k v bounds decay beta state", "y new", domain=MICROSOFT)], feeds, "y new"
    )
    for bounds in ([1, 3, 3, 8], [0, 5, 3, 8], [0, 3, 3, 9], [0, 3, 3, 7]):
        with pytest.raises(Exception, match="cumulative lengths do not rise"):
            ours.run(None, {**feeds[0], "bounds": np.array(bounds, I32)})


@pytest.mark.parametrize(
    ("dilation", "channels_last", "activation"), [(1, 0, "silu"), (2, 0, "none"), (3, 1, "swish")]
)
def test_causal_convolution(random, dilation, channels_last, activation):
    def samples(length):
        return normal(random, 2, length, 6) if channels_last else normal(random, 2, 6, length)

    attributes = {"dilation": dilation, "channels_last": channels_last, "activation": activation}
    nodes = [node("CausalConvWithState", "x w b state", "y new", domain=MICROSOFT, **attributes)]
    feeds = [{"x": samples(length), "state": samples(3 * dilation)} for length in (11, 1, 2)]
    check(nodes, feeds, "y new", {"w": normal(random, 6, 1, 4), "b": normal(random, 6)})


def test_a_state_of_the_wrong_shape(random):
    feeds = [{"x": normal(random, 1, 6, 2), "state": normal(random, 1, 6, length)} for length in (2, 3)]
    nodes = [node("CausalConvWithState", "x w _ state", "y new", domain=MICROSOFT)]
    ours = harness.session(harness.model(nodes, feeds, "y new", {"w": normal(random, 6, 1, 4)}))
    with pytest.raises(Exception, match=r"past_state has shape \[1, 6, 2\] in place of \[1, 6, 3\]"):
        ours.run(None, feeds[0])


def recurrence(feed):
    """The outputs and the state after each token, in float64. Heads are an axis of their own."""
    q, k, v, decay, beta, state = (
        feed[name].astype(F64) for name in ("q", "k", "v", "decay", "beta", "state")
    )
    outputs, states = [], []
    for t in range(q.shape[1]):
        state = state * np.exp(decay[:, t]).reshape(*state.shape[:2], -1, 1)
        update = beta[:, t, :, None] * (v[:, t] - np.einsum("bhk,bhkv->bhv", k[:, t], state))
        state = state + k[:, t, :, :, None] * update[:, :, None]
        outputs.append(np.einsum("bhk,bhkv->bhv", q[:, t], state) / q.shape[-1] ** 0.5)
        states.append(state)
    return np.stack(outputs, 1).astype(F32), np.array(states, F32)


def hard_feed(random, length, channels=1, alike=False):
    """Gates of exactly 0 and 1 and tiny ones; or nearly equal keys without decay."""
    keys = normal(random, 1, length, 2, 8) + 30 * alike
    gates = np.array([-np.inf, -80, -1e30, 0, -0.1], F32)
    return {
        "q": normal(random, 1, length, 2, 8),
        "k": keys / np.linalg.norm(keys, axis=-1, keepdims=True),
        "v": normal(random, 1, length, 2, 4),
        "state": normal(random, 1, 2, 8, 4),
        "decay": random.choice(
            gates, (1, length, 2, channels), p=[0, 0, 0, 1, 0] if alike else [0.02] * 3 + [0.47] * 2
        ),
        "beta": random.uniform(0.8, 1, (1, length, 2)).astype(F32),
    }


def flat(feed):
    return {name: x if name == "state" else x.reshape(*x.shape[:2], -1) for name, x in feed.items()}


def linear_attention(feeds, **attributes):
    nodes = [
        node(
            "LinearAttention",
            "q k v state decay beta",
            "y new",
            domain=MICROSOFT,
            q_num_heads=2,
            kv_num_heads=2,
            **attributes,
        )
    ]
    return harness.model(nodes, [flat(feed) for feed in feeds], "y new")


@pytest.mark.parametrize("channels", [1, 8])
def test_lengths_around_the_chunks(random, channels):
    feeds = [hard_feed(random, length, channels) for length in (1, 2, 15, 16, 17, 31, 32, 33, 64, 65)]
    feeds.append(hard_feed(random, 300, channels, alike=True))
    ours, counting = harness.session(linear_attention(feeds)), harness.Counting()
    for feed in feeds:
        (y, state), (outputs, states) = ours.run(None, flat(feed)), recurrence(feed)
        harness.assert_close(y.reshape(outputs.shape), outputs, 2e-5)
        harness.assert_close(state, states[-1], 2e-5)
    assert counting.lowerings <= 4
    halves = [{name: x[:, part] for name, x in flat(feed).items()} for part in (slice(77), slice(77, None))]
    middle = ours.run(None, {**halves[0], "state": feed["state"]})[1]
    harness.assert_close(ours.run(None, {**halves[1], "state": middle})[1], state, 2e-5)


def test_one_loop_gives_all_results(random):
    feed = hard_feed(random, 70)
    text = harness.lowered(linear_attention([feed]), flat(feed), enable_compile=False)
    assert (text.count("= gated_delta "), text.count("= loop ")) == (1, 1)


def test_a_window_of_states(random):
    feeds = [hard_feed(random, length) for length in (7, 2)]
    windowed = [{**feed, "state": np.stack([feed["state"] * i for i in (3, 2, 1)])} for feed in feeds]
    ours = harness.session(linear_attention(windowed, state_window=3))
    for feed, given in zip(feeds, windowed, strict=True):
        (y, window), (outputs, states) = ours.run(None, flat(given)), recurrence(feed)
        harness.assert_close(y.reshape(outputs.shape), outputs)
        harness.assert_close(window, np.concatenate([0 * states, states])[-3:])


def test_captured_updates(random):
    bounds, counts = np.array([0, 5, 5, 7, 40], I32), np.array([2, 1, 3, 3], I32)
    feed = {**delta_feed(random, (40,), 4), "bounds": bounds, "counts": counts, "on": np.ones(1, I32)}
    inputs, outputs = "q k v bounds decay beta state _ _ counts on", "y new captured"
    nodes = [node("GatedDeltaNet", inputs, outputs, domain=MICROSOFT, state_update_capacity=3, qk_l2_norm=1)]
    proto = harness.model(nodes, [feed], outputs)
    ours = harness.session(proto)
    actual, wanted = ours.run(None, feed), harness.reference(proto).run(None, feed)
    taken = np.arange(3) < np.array([2, 0, 2, 3])[:, None]
    wanted[2] = np.where(np.hstack([taken.repeat(width, 1) for width in (4, 16, 32)]), wanted[2], 0)
    for pair in zip(actual, wanted, strict=True):
        harness.assert_close(*pair)
    assert not ours.run(None, {**feed, "on": np.zeros(1, I32)})[2].any()


def test_ragged_convolution(random):
    feeds = [
        {
            "x": normal(random, bounds[-1], 6),
            "bounds": np.array(bounds, I32),
            "state": normal(random, len(bounds) - 1, 6, 4),
            "counts": random.integers(0, 4, len(bounds) - 1, I32),
        }
        for bounds in ([0, 7, 7, 9], [0, 1, 2])
    ]
    attributes = {"dilation": 2, "activation": "silu", "state_update_capacity": 3}
    nodes = [
        node(
            "VarlenCausalConvWithState",
            "x w bounds b state counts",
            "y new first",
            domain=MICROSOFT,
            **attributes,
        )
    ]
    ours = check(nodes, feeds, "y new first", {"w": normal(random, 6, 1, 3), "b": normal(random, 6)})
    for bounds in ([0, 8, 7, 9], [0, -1, 7, 9], [0, 7, 7, 2**31 - 1]):
        with pytest.raises(Exception, match="cumulative lengths do not rise"):
            ours.run(None, {**feeds[0], "bounds": np.array(bounds, I32)})


def test_a_window_of_convolution_states(random):
    def expected(feed):
        samples = np.concatenate([feed["state"][-1], feed["x"]], -1)
        length = feed["x"].shape[-1]
        states = [
            samples[..., n : n + 2] if n > 0 else np.zeros((2, 6, 2), F32)
            for n in range(length - 2, length + 1)
        ]
        return [sum(samples[..., j : j + length] * weight[..., j] for j in range(3)), np.stack(states)]

    weight = normal(random, 6, 1, 3)
    nodes = [node("CausalConvWithState", "x w _ state", "y new", domain=MICROSOFT, state_window=3)]
    feeds = [{"x": normal(random, 2, 6, length), "state": normal(random, 3, 2, 6, 2)} for length in (5, 2)]
    check(nodes, feeds, "y new", {"w": weight}, expected=expected)
