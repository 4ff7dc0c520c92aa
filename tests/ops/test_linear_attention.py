"""Linear attention, GatedDeltaNet, and the causal convolution with a state."""

import harness
import numpy as np
import pytest
from harness import F32, I32, MICROSOFT, check, node, normal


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
        for bounds in ([0, 3, 3, 8], [0, 1, 2], [0, 0, 4])
    ]
    ours = check(
        [node("GatedDeltaNet", "q k v bounds decay beta state", "y new", domain=MICROSOFT)], feeds, "y new"
    )
    for bounds in ([1, 3, 3, 8], [0, 5, 3, 8], [0, 3, 3, 9], [0, 3, 3, 7]):
        with pytest.raises(Exception, match="cu_seqlens does not rise"):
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
